//! inotify watches, and what their events concern.

use std::collections::BTreeSet;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::sys::inotify::{AddWatchFlags as Event, Inotify, InotifyEvent, WatchDescriptor};
use rustc_hash::FxHashMap;

use crate::os::inotify::{WatchDenials, WatchError};
use crate::source::jobs::claims::JobId;
use crate::source::jobs::settings::GlobLevel;

/// The events of entries that come and go.
const ENTRIES: Event = Event::IN_CREATE.union(Event::IN_DELETE).union(Event::IN_MOVE);
const NEW_ENTRIES: Event = Event::IN_CREATE.union(Event::IN_MOVED_TO);
/// The events of a file that is written. `IN_MODIFY` is left out, because the kernel also sends it
/// for each change of a cgroup's statistics.
const WRITES: Event = Event::IN_CLOSE_WRITE.union(Event::IN_ATTRIB);

/// The levels of a pattern that lie below some directory.
#[derive(Clone, Debug, PartialEq)]
pub struct PatternTail {
    /// The pattern's place in the list of patterns.
    pub rank: usize,
    pub levels: Vec<GlobLevel>,
}

/// Why a directory is watched.
#[derive(Clone, Debug, PartialEq)]
pub enum Interest {
    /// Any new entry calls for a new scan.
    NewEntries,
    /// The entries that match the first of these levels lead to jobs, or to the mapping directory.
    Pattern(PatternTail),
    Mapping,
    /// The directory holds the prolog's records.
    Records,
    /// The directory is a job's cgroup, or one of its steps.
    Job(JobId),
    /// The directory has a cpuset that jobs inherit.
    InheritedCpuset,
}

/// The watches of one group are renewed together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum WatchGroup {
    Scan,
    Job(JobId),
    InheritedCpusets,
}

impl Interest {
    fn events(&self) -> Event {
        match self {
            Self::NewEntries => NEW_ENTRIES,
            Self::Pattern(_) => ENTRIES,
            Self::Mapping | Self::Records | Self::Job(_) => ENTRIES | WRITES,
            Self::InheritedCpuset => WRITES,
        }
    }

    fn group(&self) -> WatchGroup {
        match self {
            Self::Job(id) => WatchGroup::Job(*id),
            Self::InheritedCpuset => WatchGroup::InheritedCpusets,
            _ => WatchGroup::Scan,
        }
    }
}

/// A directory that has come or gone, and that a pattern matches down to its own level.
pub struct ChangedDirectory {
    pub path: PathBuf,
    pub tail: PatternTail,
    pub is_new: bool,
}

#[derive(Default)]
pub struct Changes {
    pub needs_scan: bool,
    /// Events have been lost, or something has changed that may concern every job.
    pub concerns_all_jobs: bool,
    pub directories: Vec<ChangedDirectory>,
    pub jobs: BTreeSet<JobId>,
    /// The numbers of the jobs whose records have come, gone or changed.
    pub records: BTreeSet<u32>,
    pub concerns_mapping: bool,
}

impl Changes {
    pub fn any(&self) -> bool {
        let has_lists = self.directories.len() + self.jobs.len() + self.records.len() > 0;
        has_lists || self.needs_scan || self.concerns_all_jobs || self.concerns_mapping
    }

    fn note(&mut self, event: &InotifyEvent, directory: &Path, interest: &Interest) {
        let name = event.name.as_deref().unwrap_or_default();
        let text = name.to_string_lossy();
        match interest {
            Interest::NewEntries => self.needs_scan = true,
            Interest::Pattern(PatternTail { rank, levels }) => match levels.split_first() {
                Some((level, _)) if !level.matches(&text) => {}
                Some((GlobLevel::Matching(_), below)) => self.directories.push(ChangedDirectory {
                    path: directory.join(name),
                    tail: PatternTail { rank: *rank, levels: below.to_vec() },
                    is_new: event.mask.contains(Event::IN_CREATE | Event::IN_ISDIR),
                }),
                // A level without a wildcard may be a link, and it seldom changes.
                _ => self.needs_scan = true,
            },
            Interest::Mapping => self.concerns_mapping = true,
            Interest::Records => match text.parse() {
                Ok(number) => _ = self.records.insert(number),
                Err(_) => self.needs_scan |= name.is_empty(),
            },
            Interest::Job(id) => _ = self.jobs.insert(*id),
            Interest::InheritedCpuset => self.concerns_all_jobs |= name == "cpuset.cpus",
        }
    }
}

#[derive(Default)]
struct Watch {
    directory: PathBuf,
    interests: Vec<Interest>,
}

/// The default value sets no watches, and serves for a single scan.
#[derive(Default)]
pub struct CgroupWatches {
    denials: Option<WatchDenials>,
    inotify: Option<Inotify>,
    watches: FxHashMap<WatchDescriptor, Watch>,
    groups: FxHashMap<WatchGroup, Vec<WatchDescriptor>>,
    /// The watches that may no longer be needed, since their group is being renewed.
    doubtful: Vec<WatchDescriptor>,
    /// Why a change might go unnoticed, other than a denial.
    pub failure: Option<Errno>,
    is_denied: bool,
}

impl CgroupWatches {
    pub fn new(denials: WatchDenials) -> Self {
        Self { denials: Some(denials), ..Self::default() }
    }

    /// Forgets past failures, for a caller that is about to add every watch again.
    pub fn start_over(&mut self) {
        (self.failure, self.is_denied) = (None, false);
        if let (None, Some(denials)) = (&self.inotify, &self.denials) {
            self.inotify = denials.init().map_err(|error| self.record(error)).ok();
        }
    }

    /// Those of a group's watches that are not added again before [`Self::prune`] are removed.
    pub fn renew(&mut self, group: WatchGroup) {
        for descriptor in self.groups.remove(&group).unwrap_or_default() {
            if let Some(watch) = self.watches.get_mut(&descriptor) {
                watch.interests.retain(|interest| interest.group() != group);
                self.doubtful.push(descriptor);
            }
        }
    }

    pub fn prune(&mut self) {
        let Some(inotify) = &self.inotify else { return };
        for descriptor in self.doubtful.drain(..) {
            if self.watches.get(&descriptor).is_some_and(|watch| watch.interests.is_empty()) {
                self.watches.remove(&descriptor);
                inotify.rm_watch(descriptor).ok();
            }
        }
    }

    /// Whether every change will be reported.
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

    /// Watches a directory. Call it before reading the directory, so that no change is missed.
    pub fn add(&mut self, directory: &Path, interest: Interest) {
        let (Some(inotify), Some(denials)) = (&self.inotify, &self.denials) else { return };
        let flags = Event::IN_ONLYDIR | Event::from_bits_retain(libc::IN_MASK_ADD);
        match denials.add_watch(inotify, directory, interest.events() | flags) {
            Ok(descriptor) => {
                let watch = self.watches.entry(descriptor).or_default();
                directory.clone_into(&mut watch.directory);
                if !watch.interests.contains(&interest) {
                    self.groups.entry(interest.group()).or_default().push(descriptor);
                    watch.interests.push(interest);
                }
            }
            Err(error) => self.record(error),
        }
    }

    pub fn clear(&mut self) {
        *self = Self { denials: self.denials.take(), ..Self::default() };
    }

    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.inotify.as_ref().map(AsFd::as_fd)
    }

    /// Empties the queue of events.
    pub fn take_changes(&self) -> Changes {
        let mut changes = Changes::default();
        for event in (0..256).map_while(|_| self.inotify.as_ref()?.read_events().ok()).flatten() {
            if event.mask.intersects(Event::IN_Q_OVERFLOW | Event::IN_UNMOUNT) {
                (changes.needs_scan, changes.concerns_all_jobs) = (true, true);
            }
            let Some(watch) = self.watches.get(&event.wd) else { continue };
            for interest in watch.interests.iter().filter(|i| i.events().intersects(event.mask)) {
                changes.note(&event, &watch.directory, interest);
            }
        }
        changes
    }
}
