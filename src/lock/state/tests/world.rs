//! The simulated files, the kernel's locks on them, and the users who take those.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use crate::lock::locks::{Lock, LockKind, LockSet};
use crate::lock::observation::{Process, Scan, ScanRequest, Sighting};
use crate::lock::protocol::{FileRole, Inode, Resources};
use crate::lock::ticket::{Ticket, Tickets};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Way {
    /// `hwperf lock`, which takes a ticket and waits for the hand-over.
    Tool(Resources),
    /// A program that takes no ticket, but waits for the hand-over as `hwperf lock` does.
    Waiter(Resources),
    Posix(Resources),
    Ofd(Resources),
    Flock,
    /// A flock that only a mapping keeps, so that no descriptor shows it.
    MappedFlock,
}

impl Way {
    pub fn waits(self) -> bool {
        matches!(self, Self::Tool(_) | Self::Waiter(_))
    }

    pub fn takes_ticket(self) -> bool {
        matches!(self, Self::Tool(_))
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stage {
    Opened,
    /// The lockfile is locked. Only those who wait for the hand-over go further.
    Locked,
    /// The user waits for a read lock on this agent file.
    Waiting(Inode),
    /// The user has that read lock, and waits for the answer to the ticket.
    Granted(Inode),
    /// The hand-over is acknowledged, and the user's command runs.
    Running(Inode),
}

#[derive(Clone, Debug)]
pub struct User {
    pub pid: i32,
    /// The process that opened the file, of which `pid` may be a child.
    pub opener: i32,
    pub way: Way,
    pub stage: Stage,
    pub lockfile: Inode,
    pub locked_at: Instant,
    /// What has been revoked since the user locked.
    pub revoked: Resources,
}

impl User {
    /// What the user's lock asks for.
    pub fn resources(&self) -> Resources {
        match self.way {
            _ if self.stage == Stage::Opened => Resources::NONE,
            Way::Tool(resources)
            | Way::Waiter(resources)
            | Way::Posix(resources)
            | Way::Ofd(resources) => resources,
            Way::Flock | Way::MappedFlock => Resources::BOTH,
        }
    }

    pub fn ticket(&self) -> Ticket {
        Ticket::new(self.pid as u64, self.resources())
    }

    pub fn agent_file(&self) -> Option<Inode> {
        match self.stage {
            Stage::Waiting(file) | Stage::Granted(file) | Stage::Running(file) => Some(file),
            _ => None,
        }
    }

    pub fn locks(&self) -> Vec<Lock> {
        let lock = |inode, kind, pid| Lock { inode, kind, pid, resources: self.resources() };
        let own = |kind| lock(self.lockfile, kind, self.pid);
        let mut locks = match self.way {
            _ if self.stage == Stage::Opened => vec![],
            Way::Tool(_) => vec![own(LockKind::Ticket), own(LockKind::Posix)],
            Way::Waiter(_) | Way::Posix(_) => vec![own(LockKind::Posix)],
            Way::Ofd(_) => vec![lock(self.lockfile, LockKind::Ofd, 0)],
            Way::Flock | Way::MappedFlock => {
                vec![lock(self.lockfile, LockKind::Flock, self.opener)]
            }
        };
        if let Stage::Granted(file) | Stage::Running(file) = self.stage {
            locks.push(lock(file, LockKind::Posix, self.pid));
        }
        locks
    }

    /// Each user's uid is the pid of the opener.
    pub fn sighting(&self, locks: Vec<Lock>) -> Sighting {
        let process =
            Process { pid: self.pid, uid: self.opener as u32, command: "a".into(), job: None };
        Sighting { process: Arc::new(process), parent: 1, locks }
    }
}

pub struct World {
    pub now: Instant,
    pub users: Vec<User>,
    /// The files at the configured path.
    pub lockfile: Inode,
    pub agent_file: Inode,
    /// What the notices in each lockfile say has been revoked.
    notices: BTreeMap<Inode, Resources>,
    last_number: u64,
}

impl World {
    pub fn new() -> Self {
        Self {
            now: Instant::now(),
            users: Vec::new(),
            lockfile: Inode { device: 0, number: 0 },
            agent_file: Inode { device: 1, number: 0 },
            notices: BTreeMap::new(),
            last_number: 1,
        }
    }

    /// Lockfiles are on device 0, and agent files on device 1.
    pub fn role(inode: Inode) -> FileRole {
        if inode.device == 0 { FileRole::Lockfile } else { FileRole::AgentFile }
    }

    pub fn new_number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }

    pub fn is_current(&self, inode: Inode) -> bool {
        inode == self.lockfile || inode == self.agent_file
    }

    pub fn user(&mut self, pid: i32) -> &mut User {
        self.users.iter_mut().find(|user| user.pid == pid).unwrap()
    }

    pub fn noticed(&self, lockfile: Inode) -> Resources {
        self.notices.get(&lockfile).copied().unwrap_or_default()
    }

    pub fn post_notice(&mut self, lockfile: Inode, revoked: Resources) {
        self.notices.insert(lockfile, self.noticed(lockfile).union(revoked));
        for user in self.users.iter_mut().filter(|user| user.lockfile == lockfile) {
            user.revoked = user.revoked.union(revoked.intersection(user.resources()));
        }
    }

    pub fn locks_on(&self, inode: Inode) -> impl Iterator<Item = Lock> {
        self.users.iter().flat_map(User::locks).filter(move |lock| lock.inode == inode)
    }

    /// As `F_OFD_GETLK` does, this shows only the first lock on each byte.
    pub fn fcntl_locks(&self, inode: Inode) -> Vec<Lock> {
        let is_fcntl = |lock: &Lock| matches!(lock.kind, LockKind::Posix | LockKind::Ofd);
        let first = |bits| {
            let on_byte = |lock: &Lock| lock.resources == Resources::from_bits(bits);
            self.locks_on(inode).filter(is_fcntl).find(on_byte)
        };
        [3, 1, 2].into_iter().filter_map(first).collect()
    }

    pub fn tickets(&self, inode: Inode) -> Tickets {
        let has_ticket = |user: &&User| {
            user.lockfile == inode && user.way.takes_ticket() && user.resources().any()
        };
        let mut found: Vec<_> =
            self.users.iter().filter(has_ticket).map(|user| (user.ticket(), user.pid)).collect();
        found.sort();
        Tickets { found, is_complete: Self::role(inode) == FileRole::Lockfile }
    }

    pub fn table(&self, targets: &[Inode]) -> LockSet {
        targets.iter().flat_map(|&inode| self.locks_on(inode)).collect()
    }

    pub fn scan(&self, request: &ScanRequest, targets: &[Inode]) -> Scan {
        let mut scan = Scan::default();
        let is_seen = |user: &&User| {
            user.way != Way::MappedFlock
                && (request.is_of_all || request.likely.contains_key(&user.pid))
        };
        for user in self.users.iter().filter(is_seen) {
            scan.open_files.push(user.lockfile);
            let locks = user.locks().into_iter().filter(|lock| targets.contains(&lock.inode));
            let locks: Vec<_> = LockSet::from_iter(locks).iter().collect();
            if !locks.is_empty() {
                scan.sightings.push(user.sighting(locks));
            }
        }
        let has_lock = |pid: &i32| scan.sightings.iter().any(|found| found.process.pid == *pid);
        scan.without_lock = request.likely.keys().copied().filter(|pid| !has_lock(pid)).collect();
        scan
    }
}
