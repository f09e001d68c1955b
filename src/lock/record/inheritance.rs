//! A lock that children have inherited is one hold, and so has to be given to one process.

use std::collections::{BTreeMap, BTreeSet};

use crate::lock::locks::Owner;
use crate::lock::observation::Sighting;

/// Leaves each inherited lock with one of the processes that were `found` to have it, and drops
/// the processes that are then left with none.
///
/// `known` are the holders so far. One of those keeps its flock. Otherwise a flock goes to its
/// taker, or else to a process whose parent is not among those found. Anonymous locks cannot be
/// told apart, so they count as inherited if the parent has any and is the same user's.
pub fn without_heirs<'a>(
    mut found: Vec<Sighting>,
    known: impl Iterator<Item = &'a Sighting>,
) -> Vec<Sighting> {
    let has_anonymous = |sighting: &&Sighting| sighting.locks.iter().any(|lock| lock.pid == 0);
    let anonymous_holders: BTreeSet<_> =
        found.iter().filter(has_anonymous).map(|s| (s.process.pid, s.process.uid)).collect();
    let found_pids: BTreeSet<_> = found.iter().map(|sighting| sighting.process.pid).collect();
    let mut known_pids = BTreeSet::new();
    let mut given = BTreeMap::new();
    for Sighting { process, locks, .. } in known {
        known_pids.insert(process.pid);
        if !found_pids.contains(&process.pid) {
            given.extend(locks.iter().map(|lock| (lock.owner(), process.pid)));
        }
    }
    found.sort_by_key(|Sighting { process, parent, locks }| {
        let is_taker = locks.iter().any(|lock| lock.pid == process.pid);
        (!known_pids.contains(&process.pid), !is_taker, found_pids.contains(parent), process.pid)
    });
    found.retain_mut(|Sighting { process, parent, locks }| {
        locks.retain(|lock| match lock.owner() {
            Owner::Anonymous(..) => !anonymous_holders.contains(&(*parent, process.uid)),
            owner => *given.entry(owner).or_insert(process.pid) == process.pid,
        });
        !locks.is_empty()
    });
    found
}
