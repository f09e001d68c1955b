//! The rules for the watched files: their counts of opens, their revocations, and when they close.
//!
//! Wherever these rules take `locks`, those are all the locks that are known of, revoked or not.

use std::time::Instant;

use super::file::{FileState, Opens};
use super::lookups::Lookups;
use crate::lock::locks::{Lock, LockKind, LockSet, asked_by};
use crate::lock::observation::FileObservation;
use crate::lock::protocol::{Inode, Resources};

/// The most files that are kept open although they are not current and no lock on them counts.
const MAX_UNUSED: usize = 64;

/// Every watched file, the oldest first.
#[derive(Default)]
pub struct Files(Vec<FileState>);

impl Files {
    pub fn iter(&self) -> impl Iterator<Item = &FileState> {
        self.0.iter()
    }

    pub fn get(&self, inode: Inode) -> Option<&FileState> {
        self.iter().find(|file| file.inode() == inode)
    }

    pub fn lockfiles(&self) -> impl Iterator<Item = &FileState> {
        self.iter().filter(|file| file.is_lockfile())
    }

    pub fn may_hide_lock(&self) -> bool {
        self.iter().any(FileState::may_hide_lock)
    }

    /// Whether a lock could come with no event to announce it.
    pub fn may_be_open(&self) -> bool {
        self.lockfiles().any(|file| !file.is_closed()) || self.iter().any(|f| !f.seen.is_watched)
    }

    pub fn is_on_lockfile(&self, lock: &Lock) -> bool {
        self.get(lock.inode).is_some_and(FileState::is_lockfile)
    }

    /// The part of a lock that has not been revoked.
    pub fn unrevoked(&self, lock: Lock) -> Option<Lock> {
        lock.cut_to(Resources::BOTH.without(self.get(lock.inode)?.revoked))
    }

    /// What the chosen locks ask for, unless they are revoked.
    pub fn asked(&self, locks: &[Lock], is_chosen: impl Fn(&Lock) -> bool) -> Resources {
        let unrevoked = locks.iter().filter(|l| is_chosen(l)).filter_map(|&l| self.unrevoked(l));
        unrevoked.map(|lock| lock.resources).collect()
    }

    /// Takes a pass's files. Returns the locks that were certainly taken since the last pass.
    pub fn update(
        &mut self,
        seen: Vec<FileObservation>,
        has_lost_events: bool,
        now: Instant,
    ) -> Vec<Lock> {
        let mut known = std::mem::take(&mut self.0);
        let mut new_locks = Vec::new();
        for file in seen {
            self.0.push(match known.iter().position(|own| own.inode() == file.inode) {
                Some(index) => {
                    let mut own = known.swap_remove(index);
                    new_locks.extend(own.update(file, has_lost_events, now));
                    own
                }
                None => FileState::new(file, now),
            });
        }
        new_locks
    }

    /// inotify can merge the events of two opens at the same instant. Gives up each count that is
    /// too low for the flocks in a table read as of `as_of`, and says whether there was one.
    pub fn check_counts(&mut self, table: &LockSet, as_of: Instant, now: Instant) -> bool {
        let mut has_lost_count = false;
        for file in self.0.iter_mut().filter(|file| file.used_at <= as_of) {
            let is_own_flock =
                |lock: &Lock| lock.inode == file.inode() && lock.kind == LockKind::Flock;
            let flocks = table.iter().filter(is_own_flock).count();
            if let Opens::Known(opens) = file.opens
                && flocks > 0
                && flocks + file.seen.tickets.found.len() > opens
            {
                file.lose_count(now);
                has_lost_count = true;
            }
        }
        has_lost_count
    }

    /// The one way for a count of opens to become known, or to be corrected: since the lockfile
    /// was last used, both look-ups have found no lock on it, and it is not among the `open_files`.
    pub fn recount(&mut self, locks: &[Lock], open_files: &[Inode], lookups: &Lookups) {
        for file in self.0.iter_mut().filter(|f| f.is_lockfile() && f.seen.is_watched) {
            // An agent without the privilege to see every process would never get a first count.
            let is_scanned = if file.has_been_counted {
                lookups.all_processes.has_seen_all(file.used_at)
            } else {
                lookups.all_processes.has_seen(file.used_at)
            };
            if is_scanned
                && lookups.table.has_seen(file.used_at)
                && !open_files.contains(&file.inode())
                && locks.iter().all(|lock| lock.inode != file.inode())
            {
                file.opens = Opens::Known(0);
                file.has_been_counted = true;
            }
        }
    }

    /// Revokes the holds of some resources on these lockfiles.
    pub fn revoke(&mut self, resources: Resources, lockfiles: &[Inode], now: Instant) {
        for file in &mut self.0 {
            if lockfiles.contains(&file.inode()) {
                file.revoked = file.revoked.union(resources);
                file.revoked_at = now;
            } else if !file.is_lockfile() && !file.seen.is_current {
                // An old agent file can be ignored: a hold that goes on is seen on its lockfile.
                file.revoked = Resources::BOTH;
            }
        }
    }

    /// Once its revoked locks are gone, a new one on a lockfile that was kept open is honoured.
    pub fn lift_revocations(&mut self, locks: &[Lock], lookups: &Lookups) {
        for file in self.0.iter_mut().filter(|f| f.is_lockfile() && f.revoked.any()) {
            if !file.may_hide_lock() || lookups.have_sought_flocks(file.revoked_at) {
                let left = asked_by(locks.iter().filter(|lock| lock.inode == file.inode()));
                file.revoked = file.revoked.intersection(left);
            }
        }
    }

    /// Anybody can lock an agent file, so that alone must not get round `lock.group`. Revokes such
    /// locks on old agent files, and returns the current ones, which have to be replaced first.
    pub fn disregard_agent_files(&mut self, locks: &[Lock]) -> Vec<Inode> {
        let on_lockfiles = self.asked(locks, |lock| self.is_on_lockfile(lock));
        let asks_for_more = |file: &&mut FileState| file.locked().without(on_lockfiles).any();
        let mut replace = Vec::new();
        for file in self.0.iter_mut().filter(|file| !file.is_lockfile()).filter(asks_for_more) {
            if file.seen.is_current {
                replace.push(file.inode());
            } else {
                file.revoked = Resources::BOTH;
            }
        }
        replace
    }

    /// The agent files on which nobody's lock counts. Whoever waits on one is let through, and
    /// then finds that it has been replaced.
    pub fn revoked_agent_files(&self) -> Vec<Inode> {
        let is_revoked = |file: &&FileState| !file.is_lockfile() && file.revoked == Resources::BOTH;
        self.iter().filter(is_revoked).map(FileState::inode).collect()
    }

    /// Picks the files to close among those that are no longer current, and forgets them.
    pub fn close(&mut self, locks: &[Lock], is_idle: bool, has_group: bool) -> Vec<Inode> {
        let obsolete = || self.iter().filter(|file| !file.seen.is_current);
        let is_unused = |&inode: &Inode| !self.asked(locks, |lock| lock.inode == inode).any();
        let mut closed: Vec<_> = obsolete().map(FileState::inode).filter(is_unused).collect();
        if !is_idle {
            closed.truncate(closed.len().saturating_sub(MAX_UNUSED));
        }
        // Under `lock.group` a revocation is never lifted, so such a lockfile is of no more use.
        let revoked =
            obsolete().filter(|file| file.is_lockfile() && file.revoked == Resources::BOTH);
        closed.extend(revoked.filter(|_| has_group).map(FileState::inode));
        self.0.retain(|file| !closed.contains(&file.inode()));
        closed
    }
}
