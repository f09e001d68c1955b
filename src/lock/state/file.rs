//! What is known of one watched file: who may have it open, and which locks it can still have.

use std::time::Instant;

use crate::lock::locks::{Lock, LockKind, asked_by};
use crate::lock::observation::FileObservation;
use crate::lock::protocol::{FileRole, Inode, Resource, Resources};

/// How many times others have a lockfile open. A lock needs an open file, and inotify tells of a
/// close only once the last descriptor and mapping have gone, so this bounds what can be locked.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Opens {
    /// Only inotify's events change the number.
    Known(usize),
    /// The file is new to the agent, events were lost, or the number has proved wrong. It is known
    /// again once look-ups find the file neither open nor locked.
    Unknown,
}

pub struct FileState {
    pub seen: FileObservation,
    pub opens: Opens,
    /// Whether `opens` has ever been known.
    pub has_been_counted: bool,
    pub added_at: Instant,
    /// When the file was last opened or closed, or may have been.
    pub used_at: Instant,
    /// When the file was last known to be open nowhere, and so to have no flock.
    closed_at: Instant,
    /// When each resource was last seen to have no fcntl lock.
    unlocked_at: [Instant; 2],
    /// The resources for which locks on this file no longer count.
    pub revoked: Resources,
    pub revoked_at: Instant,
}

impl FileState {
    pub fn new(seen: FileObservation, now: Instant) -> Self {
        Self {
            revoked: seen.revoked_earlier,
            seen,
            opens: Opens::Unknown,
            has_been_counted: false,
            added_at: now,
            used_at: now,
            closed_at: now,
            unlocked_at: [now; 2],
            revoked_at: now,
        }
    }

    /// Takes a new observation. Returns the locks that were certainly taken since the last one,
    /// whose pids therefore cannot have passed to other processes.
    pub fn update(
        &mut self,
        seen: FileObservation,
        has_lost_events: bool,
        now: Instant,
    ) -> Vec<Lock> {
        let before = std::mem::replace(&mut self.seen, seen);
        if has_lost_events {
            self.lose_count(now);
        } else if self.seen.opens + self.seen.closes > 0 {
            self.used_at = now;
            if let Opens::Known(count) = self.opens {
                let count = (count + self.seen.opens).checked_sub(self.seen.closes);
                self.opens = count.map_or(Opens::Unknown, Opens::Known);
            }
        }
        if self.is_closed() {
            self.closed_at = now;
        }
        for resource in Resources::BOTH.without(self.locked()).iter() {
            self.unlocked_at[resource as usize] = now;
        }
        if !self.is_lockfile() {
            return Vec::new();
        }
        let is_new = |found| {
            before.tickets.is_complete && before.tickets.found.binary_search(found).is_err()
        };
        let tickets = self.tickets().zip(&self.seen.tickets.found);
        let new_tickets = tickets.filter(|(_, found)| is_new(found)).map(|(lock, _)| lock);
        let was_locked = asked_by(&before.locks);
        let new_locks = self.seen.locks.iter().filter(|l| l.resources.without(was_locked).any());
        new_tickets.chain(new_locks.copied()).filter(|lock| lock.pid > 0).collect()
    }

    pub fn lose_count(&mut self, now: Instant) {
        self.opens = Opens::Unknown;
        self.used_at = now;
    }

    pub fn inode(&self) -> Inode {
        self.seen.inode
    }

    pub fn is_lockfile(&self) -> bool {
        self.seen.role == FileRole::Lockfile
    }

    /// Whether this lockfile is known to be open nowhere.
    pub fn is_closed(&self) -> bool {
        self.opens == Opens::Known(0)
    }

    /// Whether there could be a lock that only `/proc` shows, because somebody other than
    /// `hwperf lock` may have this lockfile open.
    pub fn may_hide_lock(&self) -> bool {
        self.is_lockfile() && self.opens != Opens::Known(self.seen.tickets.found.len())
    }

    /// What fcntl locks ask for at this moment, revoked or not.
    pub fn locked(&self) -> Resources {
        asked_by(&self.seen.locks)
    }

    pub fn tickets(&self) -> impl Iterator<Item = Lock> {
        self.seen.tickets.found.iter().map(|&(ticket, pid)| Lock {
            inode: self.inode(),
            kind: LockKind::Ticket,
            pid: pid.max(0),
            resources: ticket.resources(),
        })
    }

    /// The locks that the last observation showed, revoked or not.
    pub fn present_locks(&self) -> impl Iterator<Item = Lock> {
        self.tickets().chain(self.seen.locks.iter().copied())
    }

    /// What can be left of a lock that was reported by a look-up that began at `as_of`. If the
    /// file has been seen without such a lock since, the report is out of date.
    pub fn remaining(&self, lock: Lock, as_of: Instant) -> Option<Lock> {
        match lock.kind {
            LockKind::Flock => (as_of >= self.closed_at).then_some(lock),
            LockKind::Ticket if self.seen.tickets.is_complete => {
                let own = self.tickets().filter(|ticket| ticket.pid == lock.pid);
                lock.cut_to(own.map(|ticket| ticket.resources).collect())
            }
            _ => {
                let was_never_unlocked = |r: Resource| as_of >= self.unlocked_at[r as usize];
                lock.cut_to(Resources::those(was_never_unlocked))
            }
        }
    }
}
