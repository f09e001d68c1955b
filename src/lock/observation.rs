//! All that one pass of the watcher learns about the world, as plain data.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::locks::{Lock, LockSet};
use super::protocol::{FileRole, Inode, Resources, RevocationNotice};
use super::ticket::Tickets;

#[derive(Default)]
pub struct Observation {
    /// Every file that the watcher has open, the oldest first.
    pub files: Vec<FileObservation>,
    /// Whether some of inotify's events were dropped, or are still unread.
    pub has_lost_events: bool,
    /// Whether somebody may have opened an agent file, which is how `hwperf status` asks.
    pub is_status_asked: bool,
    /// The resources whose gates are closed, and whose sources have all stopped.
    pub vacated: Resources,
    /// How long the sources took to follow the gates in the last pass.
    pub switch_time: Duration,
    /// Whether another agent answers for one of the lockfiles.
    pub has_other_agent: bool,
    /// Whether `lock.group` is set.
    pub has_group: bool,
    pub max_hold: Option<Duration>,
    /// The revocations since the last pass.
    pub revocations: Vec<Revoked>,
    /// Why the revocation that the last pass asked for has failed, if it has.
    pub revocation_error: Option<String>,
    /// The holds that an earlier agent knew of.
    pub earlier_holds: Vec<EarlierHold>,
    pub table: Option<Answer<LockSet>>,
    pub scan: Option<Answer<Scan>>,
    /// The processes that the last pass asked to have identified.
    pub identified: Vec<Sighting>,
    /// The login names that the name service has given, by uid.
    pub user_names: Vec<(u32, Arc<str>)>,
}

/// One lockfile or agent file.
#[derive(Clone)]
pub struct FileObservation {
    pub inode: Inode,
    pub role: FileRole,
    /// False once the file is deleted, replaced or out of the config. Its holders still count.
    pub is_current: bool,
    /// Whether inotify tells of this file's opens and closes.
    pub is_watched: bool,
    /// How often others have opened the file since the last pass.
    pub opens: usize,
    /// How often others have closed the file since the last pass.
    pub closes: usize,
    /// The marks that the agent could not set in this file, because a user has locked their bytes.
    pub refused_marks: Resources,
    /// One fcntl lock for each byte that has any. They were read after the marks were set.
    pub locks: Vec<Lock>,
    pub tickets: Tickets,
    /// What had been revoked in this file before the agent started.
    pub revoked_earlier: Resources,
}

/// A revocation that has been carried out.
pub struct Revoked {
    pub notice: RevocationNotice,
    /// The lockfiles that it concerns, whose holders have been told.
    pub lockfiles: Vec<Inode>,
}

/// A hold as the status of an earlier agent gives it. The unnamed holder has no pid or uid.
#[derive(Clone, Copy)]
pub struct EarlierHold {
    pub pid: Option<i32>,
    pub uid: Option<u32>,
    pub began: Instant,
}

/// The outcome of a look-up.
pub struct Answer<T> {
    pub found: T,
    pub extent: Extent,
    pub cpu_time: Duration,
}

/// How much of what it was asked about a look-up could see, from the least to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Extent {
    /// It ran out of descriptors or memory, so it is worth another try.
    Failed,
    /// It saw all that it could, but that may not be everything.
    Restricted,
    Whole,
}

/// What a scan of descriptors is to look at.
#[derive(Clone)]
pub struct ScanRequest {
    /// The likely processes, each with the locks to take it to have if its descriptors are hidden.
    pub likely: BTreeMap<i32, Vec<Lock>>,
    /// Whether to go on to every other process.
    pub is_of_all: bool,
}

#[derive(Default)]
pub struct Scan {
    pub sightings: Vec<Sighting>,
    /// The likely processes that have no lock.
    pub without_lock: Vec<i32>,
    /// The files of which some other process has a descriptor.
    pub open_files: Vec<Inode>,
}

/// A process, and the locks that it was seen to have.
#[derive(Clone)]
pub struct Sighting {
    pub process: Arc<Process>,
    pub parent: i32,
    pub locks: Vec<Lock>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Process {
    pub pid: i32,
    pub uid: u32,
    pub command: String,
    pub job: Option<Arc<str>>,
}
