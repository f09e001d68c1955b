//! What look-ups have reported. Each report keeps the time at which its look-up began, so that a
//! late answer never overrules what has been seen since.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use super::files::Files;
use super::lookups::Lookups;
use crate::lock::locks::{Lock, LockKind, LockSet, MAX_LOCKS};
use crate::lock::observation::{Scan, Sighting};
use crate::lock::protocol::Inode;
use crate::lock::record::inheritance::without_heirs;

/// The most processes that are known by name. The locks of any others count as unnamed.
const MAX_NAMED: usize = 2 * MAX_LOCKS;

pub struct Report {
    pub sighting: Sighting,
    as_of: Instant,
    /// Whether a scan has looked for the process's job.
    pub is_scanned: bool,
}

struct LeftFlock {
    lock: Lock,
    /// When the last scan that found the flock began.
    as_of: Instant,
    /// When the agent learnt that its holder no longer has it.
    left_at: Instant,
}

#[derive(Default)]
pub struct Evidence {
    table: Option<(LockSet, Instant)>,
    /// The processes that have locks, revoked or not, by pid.
    pub processes: BTreeMap<i32, Report>,
    /// The flocks that have left their holders, who may have passed them on to children.
    left_flocks: Vec<LeftFlock>,
    /// Those that a scan has since sought in vain. A table that began before they left, however
    /// late it answers, does not bring them back.
    ended_flocks: Vec<LeftFlock>,
    /// When a lock last joined those that are too many to follow, for as long as there are any.
    pub excess_grew_at: Option<Instant>,
    /// The files that the last scan of all processes found open.
    pub open_files: Vec<Inode>,
}

impl Evidence {
    /// Takes a reading of the lock table, and says whether it differs from the last.
    pub fn take_table(&mut self, table: LockSet, as_of: Instant, now: Instant) -> bool {
        let last = self.table.take().map(|(last, _)| last).unwrap_or_default();
        if table.beyond_limit > last.beyond_limit {
            self.excess_grew_at = Some(now);
        } else if table.beyond_limit == 0 {
            self.excess_grew_at = None;
        }
        let has_changed = table != last;
        self.table = Some((table, as_of));
        has_changed
    }

    pub fn take_scan(&mut self, scan: Scan, is_of_all: bool, as_of: Instant, now: Instant) {
        if is_of_all {
            self.open_files = scan.open_files;
        }
        let is_outdated = |pid| self.processes.get(&pid).is_some_and(|known| known.as_of > as_of);
        let mut found = scan.sightings;
        found.retain(|sighting| !is_outdated(sighting.process.pid));
        let gone: Vec<_> = scan.without_lock.into_iter().filter(|&pid| !is_outdated(pid)).collect();
        for Report { sighting, as_of, .. } in
            gone.iter().filter_map(|pid| self.processes.remove(pid))
        {
            let flocks = sighting.locks.into_iter().filter(|lock| lock.kind == LockKind::Flock);
            self.left_flocks.extend(flocks.map(|lock| LeftFlock { lock, as_of, left_at: now }));
        }

        let found_pids: Vec<_> = found.iter().map(|sighting| sighting.process.pid).collect();
        let holders = without_heirs(found, self.processes.values().map(|report| &report.sighting));
        let earlier: BTreeMap<_, _> =
            found_pids.iter().filter_map(|pid| self.processes.remove_entry(pid)).collect();
        for mut sighting in holders {
            // A job's cgroup can be gone before its last process is.
            if sighting.process.job.is_none()
                && let Some(known) = earlier.get(&sighting.process.pid)
                && known.sighting.process.uid == sighting.process.uid
            {
                let job = known.sighting.process.job.clone();
                Arc::make_mut(&mut sighting.process).job = job;
            }
            self.insert(Report { sighting, as_of, is_scanned: true });
        }
    }

    /// Takes a process that was named for the locks that it had just taken.
    pub fn take_identified(&mut self, mut sighting: Sighting, as_of: Instant) {
        if let Some(known) = self.processes.get(&sighting.process.pid) {
            sighting.locks.extend(&known.sighting.locks);
        }
        sighting.locks = LockSet::from_iter(sighting.locks).iter().collect();
        self.insert(Report { sighting, as_of, is_scanned: false });
    }

    fn insert(&mut self, report: Report) {
        let pid = report.sighting.process.pid;
        if self.processes.len() < MAX_NAMED || self.processes.contains_key(&pid) {
            self.processes.insert(pid, report);
        }
    }

    /// Forgets the locks that are known to have ended since they were reported. A flock that has
    /// left its holder is kept until it has been sought, so that an heir goes on with the same hold.
    pub fn forget_ended(&mut self, files: &Files, lookups: &Lookups) {
        self.left_flocks.retain(|&LeftFlock { lock, as_of, .. }| {
            files.get(lock.inode).and_then(|file| file.remaining(lock, as_of)).is_some()
        });
        let is_sought = |flock: &mut LeftFlock| lookups.have_sought_flocks(flock.left_at);
        self.ended_flocks.extend(self.left_flocks.extract_if(.., is_sought));
        self.ended_flocks.retain(|flock| !lookups.table.has_seen(flock.left_at));
        self.ended_flocks.truncate(MAX_LOCKS);
        self.processes.retain(|_, Report { sighting, as_of, .. }| {
            let remaining = |lock: &Lock| files.get(lock.inode)?.remaining(*lock, *as_of);
            sighting.locks = sighting.locks.iter().filter_map(remaining).collect();
            !sighting.locks.is_empty()
        });
    }

    /// The locks that the kernel has shown and that can still be there, revoked or not, each with
    /// the time at which it was shown.
    pub fn shown_locks(&self, files: &Files, now: Instant) -> Vec<(Lock, Instant)> {
        let present = files.iter().flat_map(|file| file.present_locks()).map(|lock| (lock, now));
        let listed = self.table.iter().flat_map(|(table, as_of)| {
            let remaining = |lock: Lock| files.get(lock.inode)?.remaining(lock, *as_of);
            let has_ended = |lock: &Lock| self.ended_flocks.iter().any(|flock| flock.lock == *lock);
            let locks = table.iter().filter(move |lock| !has_ended(lock));
            locks.filter_map(remaining).map(|lock| (lock, *as_of))
        });
        let left = self.left_flocks.iter().map(|flock| (flock.lock, flock.as_of));
        present.chain(listed).chain(left).collect()
    }

    /// As of when the flocks that have left their holders have to be sought.
    pub fn flocks_left_at(&self) -> impl Iterator<Item = Instant> {
        self.left_flocks.iter().map(|flock| flock.left_at)
    }

    /// The locks that were found among descriptors, revoked or not. The table can miss a lock
    /// while others come and go, but its holder's descriptor cannot.
    pub fn named_locks(&self) -> impl Iterator<Item = Lock> {
        self.processes.values().flat_map(|report| &report.sighting.locks).copied()
    }
}
