//! Notices that the config file has changed, however an editor saves it.

use std::fs;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use nix::sys::inotify::{AddWatchFlags as Event, InitFlags, Inotify};

/// Lets an editor finish saving, and bounds what a busy folder costs.
const SETTLE: Duration = Duration::from_millis(100);
/// inotify does not see a change that another machine makes on a network file system.
const RECHECK: Duration = Duration::from_secs(60);
const RECHECK_WITHOUT_INOTIFY: Duration = Duration::from_secs(5);

type Signature = Option<(u64, u64, i64, i64)>;

pub struct Watch {
    path: PathBuf,
    inotify: Option<Inotify>,
    signature: Signature,
    settling: bool,
    pub next_check: Instant,
}

impl Watch {
    /// Make this before reading the file, so that no change is missed.
    pub fn new(path: &Path) -> Self {
        let path = std::path::absolute(path).unwrap_or_else(|_| path.into());
        let inotify = Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK).ok();
        let mut watch =
            Self { path, inotify, signature: None, settling: false, next_check: Instant::now() };
        watch.has_changed();
        watch
    }

    /// What to wait for, besides `next_check`.
    pub fn events(&self) -> Option<BorrowedFd<'_>> {
        self.inotify.as_ref().filter(|_| !self.settling).map(AsFd::as_fd)
    }

    /// Whether the file differs from when this was last true.
    pub fn has_changed(&mut self) -> bool {
        let now = Instant::now();
        let reads = (0..256).map_while(|_| self.inotify.as_ref()?.read_events().ok());
        if reads.count() > 0 && !self.settling {
            (self.settling, self.next_check) = (true, now + SETTLE);
        }
        if now < self.next_check {
            return false;
        }
        let interval = if self.watch_folders() { RECHECK } else { RECHECK_WITHOUT_INOTIFY };
        (self.settling, self.next_check) = (false, now + interval);
        let status = fs::metadata(&self.path).ok();
        let signature = status.map(|s| (s.ino(), s.len(), s.ctime(), s.ctime_nsec()));
        std::mem::replace(&mut self.signature, signature) != signature
    }

    /// Watches the nearest folder that exists, and the one that a link leads to.
    fn watch_folders(&self) -> bool {
        let Some(inotify) = &self.inotify else { return false };
        let events = Event::IN_CLOSE_WRITE | Event::IN_MOVE | Event::IN_CREATE | Event::IN_DELETE;
        let events = events | Event::IN_ATTRIB | Event::IN_DELETE_SELF | Event::IN_MOVE_SELF;
        let paths = [Some(self.path.clone()), fs::canonicalize(&self.path).ok()];
        paths.iter().flatten().all(|path| {
            let folder = path.ancestors().skip(1).find(|folder| folder.is_dir());
            folder.is_some_and(|folder| inotify.add_watch(folder, events).is_ok())
        })
    }
}
