//! inotify's events for the lock's files and their directories, read at a bounded rate.

use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::time::{Duration, Instant};

use nix::sys::inotify::{AddWatchFlags as Event, Inotify, WatchDescriptor};
use rustc_hash::FxHashMap;

use crate::os::inotify::WatchDenials;
use crate::os::rate_limit::RateLimit;

const OPEN_OR_CLOSE: Event = Event::IN_OPEN.union(Event::IN_CLOSE);
const PATH_CHANGE: Event = Event::IN_CREATE
    .union(Event::IN_DELETE)
    .union(Event::IN_MOVE)
    .union(Event::IN_ATTRIB)
    .union(Event::IN_DELETE_SELF)
    .union(Event::IN_MOVE_SELF);
/// Users decide how many events there are, so in the long run only 50,000 a second are read.
const EVENT_COST: Duration = Duration::from_micros(20);
const BURST: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Default)]
pub struct FileUses {
    pub opens: usize,
    pub closes: usize,
}

/// What has happened since the events were last read.
#[derive(Default)]
pub struct Events {
    pub uses: FxHashMap<WatchDescriptor, FileUses>,
    /// Whether a file may have been made, removed, renamed, written or given another mode.
    pub has_path_changed: bool,
    /// Whether the kernel has dropped events, or some are still unread.
    pub is_incomplete: bool,
}

pub struct Watches {
    inotify: Option<Inotify>,
    denials: WatchDenials,
    event_limit: RateLimit,
    /// Set while events come too fast, and so are left to queue up or overflow.
    is_flooded: bool,
}

impl Watches {
    pub fn new() -> Self {
        Self {
            inotify: None,
            denials: WatchDenials::new("locks"),
            event_limit: RateLimit::new(BURST),
            is_flooded: false,
        }
    }

    /// The descriptor that becomes readable with the next event, unless there is a flood.
    pub fn readiness(&self) -> Option<BorrowedFd<'_>> {
        self.inotify.as_ref().filter(|_| !self.is_flooded).map(AsFd::as_fd)
    }

    /// inotify merges an event into an identical one before it. With the directory watched too,
    /// each open raises two different events, and so every open can be counted.
    pub fn watch_directory(&mut self, path: &Path) {
        self.watch(path, OPEN_OR_CLOSE | PATH_CHANGE);
    }

    /// A lockfile is also watched for writes, since a notice of revocation is written into it.
    pub fn watch_file(&mut self, path: &Path, is_lockfile: bool) -> Option<WatchDescriptor> {
        let writes = if is_lockfile { Event::IN_MODIFY } else { Event::empty() };
        self.watch(path, OPEN_OR_CLOSE | Event::IN_ATTRIB | writes)
    }

    fn watch(&mut self, path: &Path, events: Event) -> Option<WatchDescriptor> {
        if self.inotify.is_none() {
            self.inotify = self.denials.init().ok();
        }
        self.denials.add_watch(self.inotify.as_ref()?, path, events).ok()
    }

    pub fn remove(&self, watch: WatchDescriptor) {
        if let Some(inotify) = &self.inotify {
            inotify.rm_watch(watch).ok();
        }
    }

    pub fn read(&mut self, now: Instant) -> Events {
        let mut events = Events::default();
        let Some(inotify) = &self.inotify else { return events };
        while self.event_limit.is_ready(now)
            && let Ok(batch) = inotify.read_events()
        {
            for event in batch {
                self.event_limit.spend(now, EVENT_COST);
                let has_overflowed = event.mask.contains(Event::IN_Q_OVERFLOW);
                events.is_incomplete |= has_overflowed;
                events.has_path_changed |=
                    has_overflowed || event.mask.intersects(PATH_CHANGE | Event::IN_MODIFY);
                // An event with a name is the directory's copy of a file's event.
                if event.name.is_none() && event.mask.intersects(OPEN_OR_CLOSE) {
                    let uses = events.uses.entry(event.wd).or_default();
                    if event.mask.contains(Event::IN_OPEN) {
                        uses.opens += 1;
                    } else {
                        uses.closes += 1;
                    }
                }
            }
        }
        self.is_flooded = !self.event_limit.is_ready(now);
        events.is_incomplete |= self.is_flooded;
        events
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;

    use super::*;

    #[test]
    fn a_flood_of_opens_is_left_unread_but_no_open_is_missed() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("perflock");
        File::create(&path).unwrap();
        let mut watches = Watches::new();
        watches.watch_directory(directory.path());
        let watch = watches.watch_file(&path, true).unwrap();
        let now = Instant::now();
        let mut open_files = 0;
        let mut read = |watches: &mut Watches, now| {
            let events = watches.read(now);
            let uses = events.uses.get(&watch).copied().unwrap_or_default();
            open_files += uses.opens as isize - uses.closes as isize;
            (events.is_incomplete, open_files)
        };
        let has_flooded = (0..100).any(|_| {
            (0..1000).for_each(|_| drop(File::open(&path).unwrap()));
            read(&mut watches, now).0
        });
        assert!(has_flooded);
        let _user = File::open(&path).unwrap();
        assert!(read(&mut watches, now).0 && watches.readiness().is_none());

        assert_eq!(read(&mut watches, now + BURST), (false, 1));
        assert!(watches.readiness().is_some());
    }
}
