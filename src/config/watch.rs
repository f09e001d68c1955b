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

fn signature(path: &Path) -> Signature {
    fs::metadata(path).ok().map(|s| (s.ino(), s.len(), s.ctime(), s.ctime_nsec()))
}

pub struct Watch {
    /// The config, and then the files that it names.
    files: Vec<(PathBuf, Signature)>,
    inotify: Option<Inotify>,
    settling: bool,
    pub next_check: Instant,
}

impl Watch {
    /// Make this before reading the file, so that no change is missed.
    pub fn new(path: &Path) -> Self {
        let files = vec![(path.into(), signature(path))];
        let inotify = Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK).ok();
        Self { files, inotify, settling: false, next_check: Instant::now() }
    }

    /// Watches these files too. Call it before reading them.
    pub fn set_companions(&mut self, paths: Vec<PathBuf>) {
        self.files.truncate(1);
        self.files.extend(paths.iter().map(|path| (path.clone(), signature(path))));
        self.next_check = Instant::now();
    }

    /// What to wait for, besides `next_check`.
    pub fn events(&self) -> Option<BorrowedFd<'_>> {
        self.inotify.as_ref().filter(|_| !self.settling).map(AsFd::as_fd)
    }

    /// Whether a file differs from when this was last true.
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
        let mut changed = false;
        for (path, known) in &mut self.files {
            changed |= std::mem::replace(known, signature(path)) != *known;
        }
        changed
    }

    /// Watches the nearest folder that exists, and the one that a link leads to.
    fn watch_folders(&self) -> bool {
        let Some(inotify) = &self.inotify else { return false };
        let events = Event::IN_CLOSE_WRITE | Event::IN_MOVE | Event::IN_CREATE | Event::IN_DELETE;
        let events = events | Event::IN_ATTRIB | Event::IN_DELETE_SELF | Event::IN_MOVE_SELF;
        let both_names = |(path, _): &(PathBuf, _)| [Ok(path.clone()), fs::canonicalize(path)];
        self.files.iter().flat_map(both_names).flatten().all(|path| {
            let folder = path.ancestors().skip(1).find(|folder| folder.is_dir());
            folder.is_some_and(|folder| inotify.add_watch(folder, events).is_ok())
        })
    }
}
