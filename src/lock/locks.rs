//! The kernel's locks on our files, and what each of them belongs to.

use std::collections::{BTreeMap, BTreeSet};

use super::protocol::{Inode, Resources};

/// A set keeps this many locks of one kind on one file, so that many of one hide none of another.
pub const MAX_LOCKS: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum LockKind {
    Posix,
    Ticket,
    Ofd,
    Flock,
}

/// All the locks of one kind that one process has taken on one file.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Lock {
    pub inode: Inode,
    pub kind: LockKind,
    /// The process that took the lock, or 0 if the kernel cannot say. A flock may outlive it.
    pub pid: i32,
    pub resources: Resources,
}

/// What the kernel says that a lock belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Owner {
    /// A POSIX lock or a ticket belongs to a process, and ends with it.
    Process(i32),
    /// A flock belongs to an open file, which children inherit. The pid is that of its taker.
    OpenFile(Inode, i32),
    /// The kernel gives no pid for an OFD lock, or for a taker in another PID namespace. All such
    /// locks of one kind on one file look alike.
    Anonymous(Inode, LockKind),
}

impl Owner {
    pub fn pid(self) -> Option<i32> {
        match self {
            Self::Process(pid) | Self::OpenFile(_, pid) => Some(pid),
            Self::Anonymous(..) => None,
        }
    }
}

impl Lock {
    pub fn owner(&self) -> Owner {
        match self.kind {
            _ if self.pid == 0 => Owner::Anonymous(self.inode, self.kind),
            LockKind::Flock => Owner::OpenFile(self.inode, self.pid),
            _ => Owner::Process(self.pid),
        }
    }

    /// The part of this lock that asks for some of `resources`.
    pub fn cut_to(self, resources: Resources) -> Option<Self> {
        let resources = self.resources.intersection(resources);
        resources.any().then_some(Self { resources, ..self })
    }
}

pub fn asked_by<'a>(locks: impl IntoIterator<Item = &'a Lock>) -> Resources {
    locks.into_iter().map(|lock| lock.resources).collect()
}

/// Groups locks by the pid of their taker.
pub fn by_pid(locks: impl IntoIterator<Item = Lock>) -> BTreeMap<i32, Vec<Lock>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    locks.into_iter().for_each(|lock| groups.entry(lock.pid).or_default().push(lock));
    groups
}

/// Locks as `/proc` lists them, with those of one process, kind and file merged.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct LockSet {
    locks: BTreeMap<(Inode, LockKind), BTreeMap<i32, Resources>>,
    with_ticket: BTreeSet<i32>,
    /// Anonymous locks are merged into one, so only their number shows that one has come or gone.
    anonymous: usize,
    /// How many locks were left out because of [`MAX_LOCKS`].
    pub beyond_limit: usize,
}

impl LockSet {
    pub fn add(&mut self, lock: Lock) {
        let alike = self.locks.entry((lock.inode, lock.kind)).or_default();
        if alike.len() >= MAX_LOCKS && !alike.contains_key(&lock.pid) {
            self.beyond_limit += 1;
            return;
        }
        let resources = alike.entry(lock.pid).or_default();
        *resources = resources.union(lock.resources);
        if lock.pid == 0 {
            self.anonymous += 1;
        } else if lock.kind == LockKind::Ticket {
            self.with_ticket.insert(lock.pid);
        }
    }

    /// A process's ticket stands for its other POSIX locks too, since the end of a ticket is seen
    /// at once, and that of the others only at the next look-up.
    pub fn iter(&self) -> impl Iterator<Item = Lock> {
        let all = self.locks.iter().flat_map(|(&(inode, kind), alike)| {
            alike.iter().map(move |(&pid, &resources)| Lock { inode, kind, pid, resources })
        });
        all.filter(|lock| lock.kind != LockKind::Posix || !self.with_ticket.contains(&lock.pid))
    }
}

impl FromIterator<Lock> for LockSet {
    fn from_iter<I: IntoIterator<Item = Lock>>(locks: I) -> Self {
        let mut set = Self::default();
        locks.into_iter().for_each(|lock| set.add(lock));
        set
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_locks_of_one_kind_hide_none_of_another() {
        let inode = Inode { device: 0, number: 7 };
        let lock = |kind, pid| Lock { inode, kind, pid, resources: Resources::BOTH };
        let many = (1..=MAX_LOCKS as i32 + 5).map(|pid| lock(LockKind::Posix, pid));
        let set: LockSet = many.chain([lock(LockKind::Flock, 9999)]).collect();
        assert_eq!((set.iter().count(), set.beyond_limit), (MAX_LOCKS + 1, 5));
        assert_eq!(set.iter().last(), Some(lock(LockKind::Flock, 9999)));
    }
}
