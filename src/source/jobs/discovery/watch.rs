//! inotify watches that follow what the latest scan looked at.

use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use nix::errno::Errno;
use nix::sys::inotify::{AddWatchFlags as Event, Inotify, InotifyEvent};
use rustc_hash::FxHashMap;

use crate::os::inotify::{WatchDenials, WatchError};
use crate::source::jobs::settings::GlobLevel;

/// The events of entries that come and go.
pub const ENTRIES: Event = Event::IN_CREATE.union(Event::IN_DELETE).union(Event::IN_MOVE);
pub const NEW_ENTRIES: Event = Event::IN_CREATE.union(Event::IN_MOVED_TO);
/// The events of a file that is written. `IN_MODIFY` is left out, because the kernel also sends it
/// for each change of a cgroup's statistics.
pub const WRITES: Event = Event::IN_CLOSE_WRITE.union(Event::IN_ATTRIB);

/// For each watched directory, the names of the entries that matter. `None` stands for all of them.
type Interests = FxHashMap<nix::sys::inotify::WatchDescriptor, Vec<Option<GlobLevel>>>;

/// The watches of one kind of scan. The default value sets none, and serves for a single scan.
#[derive(Default)]
pub struct CgroupWatches {
    denials: Option<WatchDenials>,
    inotify: Option<Inotify>,
    current: Interests,
    previous: Interests,
    /// Why a change might go unnoticed, other than a denial.
    pub failure: Option<Errno>,
    is_denied: bool,
}

impl CgroupWatches {
    pub fn new(denials: WatchDenials) -> Self {
        Self { denials: Some(denials), ..Self::default() }
    }

    /// Starts a scan. Watches that are not added again before `end` are removed.
    pub fn begin(&mut self) {
        (self.failure, self.is_denied) = (None, false);
        if let (None, Some(denials)) = (&self.inotify, &self.denials) {
            self.inotify = denials.init().map_err(|error| self.record(error)).ok();
        }
        self.previous = std::mem::take(&mut self.current);
    }

    /// Whether every change since the latest scan will be reported.
    pub fn is_complete(&self) -> bool {
        self.failure.is_none() && !self.is_denied
    }

    fn record(&mut self, error: WatchError) {
        match error {
            WatchError::Denied => self.is_denied = true,
            WatchError::Failed(Errno::ENOENT | Errno::ENOTDIR | Errno::ENODEV) => {}
            WatchError::Failed(errno) => self.failure = Some(errno),
        }
    }

    /// Watches a directory for `events` on the `entries` that match, or on all. Call it before
    /// reading the directory, so that no change is missed.
    pub fn add(&mut self, directory: &Path, events: Event, entries: Option<&GlobLevel>) {
        let (Some(inotify), Some(denials)) = (&self.inotify, &self.denials) else { return };
        let flags = events | Event::IN_ONLYDIR | Event::from_bits_retain(libc::IN_MASK_ADD);
        match denials.add_watch(inotify, directory, flags) {
            Ok(watch) => {
                self.previous.remove(&watch);
                let interests = self.current.entry(watch).or_default();
                if !interests.iter().any(|known| known.as_ref() == entries) {
                    interests.push(entries.cloned());
                }
            }
            Err(error) => self.record(error),
        }
    }

    pub fn end(&mut self) {
        let Some(inotify) = &self.inotify else { return };
        for watch in std::mem::take(&mut self.previous).into_keys() {
            inotify.rm_watch(watch).ok();
        }
    }

    pub fn clear(&mut self) {
        *self = Self { denials: self.denials.take(), ..Self::default() };
    }

    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.inotify.as_ref().map(AsFd::as_fd)
    }

    /// Empties the queue, and says whether anything in it calls for a scan.
    pub fn take_changes(&self) -> bool {
        let batches = (0..256).map_while(|_| self.inotify.as_ref()?.read_events().ok());
        batches.flatten().filter(|event| self.matters(event)).count() > 0
    }

    fn matters(&self, event: &InotifyEvent) -> bool {
        let Some(interests) = self.current.get(&event.wd) else {
            return event.mask.contains(Event::IN_Q_OVERFLOW);
        };
        let Some(name) = &event.name else { return true };
        let name = name.to_string_lossy();
        interests.iter().any(|level| level.as_ref().is_none_or(|level| level.matches(&name)))
    }
}
