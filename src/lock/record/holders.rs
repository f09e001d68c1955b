//! The record of holds. Each pass works out the set of holders anew, and the holds that begin and
//! end are the difference between that set and the last one.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::holder::{Holder, HoldersInBrief};
use super::users::UserRecords;
use crate::lock::locks::{Lock, Owner, asked_by};
use crate::lock::observation::{EarlierHold, Process};
use crate::lock::protocol::{Resource, Resources};

/// The most named holders that the metrics and the status list. All others are still recorded.
const MAX_LISTED: usize = 256;
/// An owner that has no name after this long is listed without one, even if a scan is running.
pub const NAMING_LIMIT: Duration = Duration::from_secs(2);
/// A user who has been away for this long is logged even while others flood the log.
const LONG_AWAY: Duration = Duration::from_secs(10);

/// A named holder's pid and uid. `None` stands for all the holders that could not be named.
type HolderKey = Option<(i32, u32)>;

/// What is known in one pass about the locks that count.
pub struct Present {
    /// The locks that the kernel has shown, each with the last time at which it did.
    pub shown: Vec<(Lock, Instant)>,
    /// The processes that have locks.
    pub named: Vec<Named>,
    /// When the last scan of all processes began.
    pub searched_as_of: Option<Instant>,
    /// False if a lock that is shown for the first time may be older than the agent.
    pub are_new: bool,
}

pub struct Named {
    pub process: Arc<Process>,
    pub locks: Vec<Lock>,
    /// Whether a scan has looked for the process's job.
    pub is_scanned: bool,
}

pub enum HoldEvent {
    Began {
        holder: Holder,
        was_long_away: bool,
    },
    /// A lock caused a hand-over, and was gone after this time, before it could be named.
    EndedUnnamed(Duration),
}

/// What has been seen of one owner since its locks first showed.
struct OwnerHistory {
    resources: Resources,
    began: Instant,
    /// When the kernel last showed one of its locks.
    shown_as_of: Option<Instant>,
    /// Since when no named process has had its locks.
    unnamed_since: Option<Instant>,
    /// The user whose count of holds includes it, if any does. `Some(None)` is the unknown user.
    counted_for: Option<Option<u32>>,
    /// Whether the lock has had any holder while this owner was there.
    had_company: bool,
    /// Whether its pid may have passed to another process, so that only descriptors can name it.
    is_doubtful: bool,
}

/// One member of a pass's set of holders.
struct Member {
    process: Option<Arc<Process>>,
    resources: Resources,
    owners: Vec<Owner>,
    is_ready_to_log: bool,
}

struct Hold {
    holder: Holder,
    /// Set until the hold is logged, which waits for its job: how long its user was away before.
    unlogged: Option<Duration>,
}

impl Hold {
    fn log_once(&mut self) -> Option<HoldEvent> {
        let was_long_away = self.unlogged.take()? > LONG_AWAY;
        Some(HoldEvent::Began { holder: self.holder.clone(), was_long_away })
    }
}

#[derive(Default)]
pub struct Holders {
    holds: BTreeMap<HolderKey, Hold>,
    owners: BTreeMap<Owner, OwnerHistory>,
    pub users: UserRecords,
    /// The holds that an earlier agent knew of, until it is clear which of them go on.
    pub earlier: Vec<EarlierHold>,
    last_serial: u32,
}

impl Holders {
    /// Brings the record up to date, and says whether the list or the users' totals have changed.
    pub fn follow(&mut self, present: Present, now: Instant, events: &mut Vec<HoldEvent>) -> bool {
        let mut has_changed = self.follow_owners(&present, now, events);
        let members = self.members(present, now);

        let ended: Vec<_> =
            self.holds.extract_if(.., |key, _| !members.contains_key(key)).collect();
        for (key, member) in members {
            if !self.holds.contains_key(&key) {
                let hold = self.begin(key, &member, now);
                self.holds.insert(key, hold);
                has_changed = true;
            }
            let Some(hold) = self.holds.get_mut(&key) else { continue };
            let Member { process, resources, .. } = member;
            has_changed |= hold.holder.process != process || hold.holder.resources != resources;
            hold.holder.process = process;
            hold.holder.resources = resources;
            if member.is_ready_to_log {
                events.extend(hold.log_once());
            }
            for owner in member.owners {
                let counted_for = self.owners.get_mut(&owner).map(|h| &mut h.counted_for);
                counted_for.map(|user| user.get_or_insert(hold.holder.uid()));
            }
        }
        if !ended.is_empty() {
            let holding: BTreeSet<_> = self.all().map(Holder::uid).collect();
            for (_, mut hold) in ended {
                events.extend(hold.log_once());
                if !holding.contains(&hold.holder.uid()) {
                    self.users.stop(hold.holder.uid(), now);
                }
            }
            has_changed = true;
        }
        let has_holders = !self.holds.is_empty();
        self.owners.values_mut().for_each(|history| history.had_company |= has_holders);
        has_changed
    }

    /// Says whether a hold has been counted that ended before it had a name.
    fn follow_owners(
        &mut self,
        present: &Present,
        now: Instant,
        events: &mut Vec<HoldEvent>,
    ) -> bool {
        let named_locks = || present.named.iter().flat_map(|named| &named.locks);
        let shown = present.shown.iter().map(|(lock, as_of)| (lock, Some(*as_of)));
        self.owners.values_mut().for_each(|history| history.resources = Resources::NONE);
        for (lock, as_of) in shown.chain(named_locks().map(|lock| (lock, None))) {
            let owner = lock.owner();
            let history = self.owners.entry(owner).or_insert_with(|| OwnerHistory {
                resources: Resources::NONE,
                began: now,
                shown_as_of: None,
                unnamed_since: None,
                counted_for: None,
                had_company: false,
                is_doubtful: matches!(owner, Owner::OpenFile(..))
                    && !present.are_new
                    && self.earlier.iter().all(|hold| hold.pid != owner.pid()),
            });
            history.resources = history.resources.union(lock.resources);
            history.shown_as_of = history.shown_as_of.max(as_of);
        }
        let named: BTreeSet<_> = named_locks().map(Lock::owner).collect();
        for (owner, history) in &mut self.owners {
            if named.contains(owner) {
                history.unnamed_since = None;
            } else {
                history.unnamed_since.get_or_insert(now);
            }
        }
        let gone = self.owners.extract_if(.., |_, history| !history.resources.any());
        let unrecorded = gone.filter(|(_, history)| !history.had_company);
        let Some(began) = unrecorded.map(|(_, history)| history.began).min() else { return false };
        self.users.count(None, now);
        self.users.start(None, began, now);
        self.users.stop(None, now);
        events.push(HoldEvent::EndedUnnamed(now - began));
        true
    }

    /// The set of holders: every named process, and one more for the owners that have no name.
    fn members(&self, present: Present, now: Instant) -> BTreeMap<HolderKey, Member> {
        let named = present.named.into_iter().map(|Named { process, locks, is_scanned }| {
            let key = Some((process.pid, process.uid));
            let owners = locks.iter().map(Lock::owner).collect();
            let resources = asked_by(&locks);
            (key, Member { process: Some(process), resources, owners, is_ready_to_log: is_scanned })
        });
        let mut members: BTreeMap<_, _> = named.collect();

        // An owner that was last shown before it lost its name has most likely just ended.
        let cannot_be_named = |history: &OwnerHistory| {
            history.unnamed_since.is_some_and(|since| {
                history.shown_as_of >= Some(since)
                    && (present.searched_as_of >= Some(since) || now >= since + NAMING_LIMIT)
            })
        };
        let unnamed = self.owners.iter().filter(|(_, history)| cannot_be_named(history));
        let resources: Resources = unnamed.clone().map(|(_, history)| history.resources).collect();
        if resources.any() {
            let owners = unnamed.map(|(&owner, _)| owner).collect();
            members
                .insert(None, Member { process: None, resources, owners, is_ready_to_log: true });
        }
        members
    }

    fn begin(&mut self, key: HolderKey, member: &Member, now: Instant) -> Hold {
        let pid = key.map(|(pid, _)| pid);
        let uid = key.map(|(_, uid)| uid);
        let mut began = now;
        let mut is_counted = false;
        for owner in &member.owners {
            let Some(history) = self.owners.get(owner) else { continue };
            // An anonymous owner that has been counted stands for somebody else's lock as well.
            if owner.pid().is_some() || history.counted_for.is_none() || uid.is_none() {
                began = began.min(history.began);
                is_counted |= history.counted_for.is_some_and(|user| user == uid || uid.is_none());
            }
        }
        let unlogged = (!is_counted).then(|| self.users.count(uid, now));
        self.users.start(uid, began, now);

        // The age goes on from an earlier agent's, but the users' totals are this agent's alone.
        if let Some(index) = self.earlier.iter().position(|h| h.pid == pid && h.uid == uid) {
            began = began.min(self.earlier.swap_remove(index).began);
        }
        for owner in &member.owners {
            self.owners
                .entry(*owner)
                .and_modify(|history| history.began = history.began.min(began));
        }
        self.last_serial = (self.last_serial + 1) % (1 << 31);
        let Member { process, resources, .. } = member;
        let holder = Holder {
            serial: self.last_serial,
            process: process.clone(),
            resources: *resources,
            began,
        };
        Hold { holder, unlogged }
    }

    /// Notes that these processes have no lock, so that their pids no longer name an owner.
    pub fn doubt(&mut self, pids: &[i32]) {
        let pids: BTreeSet<_> = pids.iter().copied().collect();
        for (owner, history) in &mut self.owners {
            history.is_doubtful |= owner.pid().is_some_and(|pid| pids.contains(&pid));
        }
    }

    pub fn is_doubtful(&self, owner: Owner) -> bool {
        self.owners.get(&owner).is_some_and(|history| history.is_doubtful)
    }

    /// The owners that no named process accounts for, each with the time since when.
    pub fn unnamed(&self) -> impl Iterator<Item = (Owner, Instant)> {
        self.owners.iter().filter_map(|(&owner, history)| Some((owner, history.unnamed_since?)))
    }

    /// Whether some hold is not in the list yet.
    pub fn is_naming(&self) -> bool {
        self.owners.values().any(|history| history.counted_for.is_none())
    }

    /// When the youngest hold of a resource began, whether or not it has been named or listed.
    pub fn youngest(&self, resource: Resource) -> Option<Instant> {
        let owners = self.owners.values().map(|history| (history.resources, history.began));
        let holders = self.all().map(|holder| (holder.resources, holder.began));
        owners.chain(holders).filter(|(has, _)| has.has(resource)).map(|(_, began)| began).max()
    }

    fn all(&self) -> impl Iterator<Item = &Holder> {
        self.holds.values().map(|hold| &hold.holder)
    }

    /// The holders that the metrics and the status show, in the order in which they were seen.
    pub fn list(&self) -> Vec<Holder> {
        let mut holders: Vec<_> = self.all().collect();
        holders.sort_by_key(|holder| holder.serial);
        let mut named = 0;
        holders.retain(|holder| {
            named += usize::from(holder.process.is_some());
            named <= MAX_LISTED || holder.process.is_none()
        });
        holders.into_iter().cloned().collect()
    }

    pub fn in_brief(&self, resources: Resources) -> HoldersInBrief {
        let holders = || self.all().filter(|holder| holder.resources.intersection(resources).any());
        let first = holders().min_by_key(|holder| holder.serial).cloned();
        HoldersInBrief { first, count: holders().count() }
    }
}
