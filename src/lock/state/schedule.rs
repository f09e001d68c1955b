//! Works out which look-ups are wanted as of when, and when the next pass is.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::evidence::{Evidence, Report};
use super::file::FileState;
use super::files::Files;
use super::lookups::{Lookups, Wanted};
use super::poll::{self, Activity};
use crate::lock::locks::{Lock, LockKind, by_pid};
use crate::lock::observation::ScanRequest;
use crate::lock::protocol::Resources;
use crate::lock::record::holders::Holders;

/// Holders are scanned once more after this, when a job that has just begun is known. The table
/// is read once more too, in case inotify has merged two opens and so hidden a flock.
const SECOND_LOOK: Duration = Duration::from_secs(2);
/// Under fcntl locks on everything the table only names further holders. That is not worth jitter
/// once nothing has changed for this long.
const SETTLED_AFTER: Duration = Duration::from_secs(5);
const WHEN_SETTLED: Duration = Duration::from_secs(60);
/// How long a lockfile seems open and unlocked before a scan checks that.
const FIRST_RECOUNT: Duration = Duration::from_secs(5);
/// Further checks come ever more rarely, up to this interval.
const LONGEST_RECOUNT: Duration = Duration::from_secs(30);

/// When the files, or the locks on them, last changed.
pub struct Changes {
    last: Instant,
    /// The last change after which there could be a lock that only `/proc` shows.
    pub last_in_doubt: Instant,
}

impl Changes {
    pub fn new(now: Instant) -> Self {
        Self { last: now, last_in_doubt: now }
    }

    pub fn note(&mut self, files: &Files, now: Instant) {
        self.last = now;
        if files.may_hide_lock() {
            self.last_in_doubt = now;
        }
    }
}

pub struct Inputs<'a> {
    pub files: &'a Files,
    pub evidence: &'a Evidence,
    pub holders: &'a Holders,
    pub changes: &'a Changes,
    /// All the locks that are known of, revoked or not.
    pub locks: &'a [Lock],
    /// The locks that count and that the kernel itself has shown, not a scan.
    pub shown_locks: Vec<Lock>,
    pub asked: Resources,
    pub has_other_agent: bool,
    /// As of when flocks have to be sought before the agent may resume.
    pub awaits_flocks_since: Option<Instant>,
    /// As of when younger holds have to be sought before `lock.max_hold` may revoke.
    pub overdue_since: Option<Instant>,
}

pub struct Plan {
    pub reads_table: bool,
    pub scan: Option<ScanRequest>,
    pub next_pass: Instant,
}

pub fn plan(inputs: Inputs, lookups: &mut Lookups, now: Instant) -> Plan {
    let activity = if inputs.asked == Resources::BOTH {
        Activity::Held
    } else if inputs.asked.any() || inputs.files.may_be_open() || inputs.has_other_agent {
        Activity::Open
    } else {
        Activity::Idle
    };
    let quiet = now - inputs.changes.last;
    let mut wanted = Wanted::default();
    inputs.want_flocks(&mut wanted, lookups, activity, quiet);
    inputs.want_names(&mut wanted, lookups, activity, quiet);
    inputs.want_counts(&mut wanted, lookups);

    let started = lookups.start(wanted, now);
    let scans = started.all_processes || started.likely_processes;
    let request = || ScanRequest { likely: inputs.likely(), is_of_all: started.all_processes };
    let next_poll = now + poll::FCNTL.interval(activity, quiet);
    Plan {
        reads_table: started.table,
        scan: scans.then(request),
        next_pass: next_poll.min(started.next.unwrap_or(next_poll)),
    }
}

impl Inputs<'_> {
    /// Flocks are sought only while somebody other than `hwperf lock` may have a lockfile open.
    fn want_flocks(
        &self,
        wanted: &mut Wanted,
        lookups: &Lookups,
        activity: Activity,
        quiet: Duration,
    ) {
        wanted.flocks.push(self.changes.last_in_doubt);
        wanted.flocks.extend(self.awaits_flocks_since);
        wanted.flocks.extend(self.evidence.flocks_left_at());
        if !self.files.may_hide_lock() {
            return;
        }
        wanted.flocks.extend(self.overdue_since);
        let is_flocked = self.locks.iter().any(|lock| lock.kind == LockKind::Flock);
        let interval = if activity == Activity::Held && !is_flocked && quiet > SETTLED_AFTER {
            WHEN_SETTLED
        } else {
            poll::LOCK_TABLE.interval(activity, quiet)
        };
        wanted.table.extend(lookups.table.as_of.map(|last| last + interval));
        // A flock that came while everything is handed over would change nothing.
        if activity != Activity::Held {
            let last = lookups.table.as_of.max(lookups.all_processes.as_of);
            wanted.flocks.extend(last.map(|last| last + interval));
        }
    }

    /// The likely processes are scanned for new holders' jobs, and to see when holders let go. All
    /// are scanned for an owner whose pid leads nowhere.
    fn want_names(
        &self,
        wanted: &mut Wanted,
        lookups: &Lookups,
        activity: Activity,
        quiet: Duration,
    ) {
        let mut has_likely = self.followed().next().is_some();
        for (owner, since) in self.holders.unnamed() {
            if owner.pid().is_some() && !lookups.likely_processes.has_seen(since) {
                wanted.likely_processes.push(since);
                has_likely = true;
            } else {
                wanted.all_processes.push(since);
                wanted.table.push(since);
            }
        }
        if has_likely {
            wanted.likely_processes.extend([self.changes.last, self.changes.last + SECOND_LOOK]);
        }
        // A flock can be dropped with no event, and fcntl does not show it.
        if self.evidence.named_locks().any(|lock| lock.kind == LockKind::Flock) {
            let interval = poll::LOCK_TABLE.interval(activity, quiet);
            wanted.likely_processes.extend(lookups.likely_processes.as_of.map(|at| at + interval));
        }
        // Anonymous locks look alike, so after any change there may be a new one.
        if self.shown_locks.iter().any(|lock| lock.pid == 0) {
            wanted.all_processes.push(self.changes.last_in_doubt);
            wanted.all_processes.extend(self.overdue_since);
        }
    }

    /// A lockfile that has no lock and seems open is checked, so that polling can come to an end.
    fn want_counts(&self, wanted: &mut Wanted, lookups: &Lookups) {
        for file in self.files.lockfiles().filter(|file| file.seen.is_watched) {
            if file.used_at > file.added_at {
                wanted.table.push(file.used_at + SECOND_LOOK);
            }
            if !file.is_closed() && self.locks.iter().all(|lock| lock.inode != file.inode()) {
                wanted.all_processes.push(next_recount(file, lookups));
            }
        }
    }

    /// The named processes that are worth scanning again. One with a ticket is not, once its job
    /// is known, since the end of its ticket is seen at once.
    fn followed(&self) -> impl Iterator<Item = i32> {
        let is_settled = |report: &Report| {
            let is_visible_ticket = |lock: &Lock| {
                lock.kind == LockKind::Ticket
                    && self.files.get(lock.inode).is_some_and(|file| file.seen.tickets.is_complete)
            };
            report.is_scanned
                && report.sighting.process.job.is_some()
                && report.sighting.locks.iter().all(is_visible_ticket)
        };
        self.evidence.processes.iter().filter(move |(_, r)| !is_settled(r)).map(|(&pid, _)| pid)
    }

    fn likely(&self) -> BTreeMap<i32, Vec<Lock>> {
        let is_trusted = |lock: &Lock| !self.holders.is_doubtful(lock.owner());
        let trusted = by_pid(self.shown_locks.iter().copied().filter(is_trusted));
        let unnamed = self.holders.unnamed().filter_map(|(owner, _)| owner.pid());
        let pids = self.followed().chain(unnamed);
        pids.map(|pid| (pid, trusted.get(&pid).cloned().unwrap_or_default())).collect()
    }
}

fn next_recount(file: &FileState, lookups: &Lookups) -> Instant {
    match lookups.all_processes.as_of {
        Some(last) if last >= file.used_at => {
            last + (last - file.used_at).clamp(FIRST_RECOUNT, LONGEST_RECOUNT)
        }
        _ if file.has_been_counted => file.used_at + FIRST_RECOUNT,
        _ => file.used_at,
    }
}
