//! The lockfiles and agent files that the watcher keeps open: users' locks on them, and our marks.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::sys::inotify::WatchDescriptor;

use super::access::GroupGrant;
use super::agent_file::WatchedLockfile;
use crate::lock::locks::{Lock, LockKind};
use crate::lock::observation::FileObservation;
use crate::lock::observe::inotify::{Events, Watches};
use crate::lock::observe::target::Target;
use crate::lock::protocol::{
    ALIVE_BYTE, ANSWERS_BYTE, EVERYTHING_BYTE, FileRole, Inode, Marks, Resource, Resources,
    own_link,
};
use crate::lock::sys;
use crate::lock::ticket::Tickets;
use crate::os::clock;
use crate::os::rate_limit::RateLimit;

/// Users decide how many locks the kernel walks past to find and answer tickets, so in the long
/// run that may take one part in this many of a core.
const TICKET_SHARE: u32 = 20;
const TICKET_BURST: Duration = Duration::from_secs(5);

pub(super) struct WatchedFile {
    pub file: Arc<File>,
    /// Where the file was found, or where a successor is going to be put.
    pub path: PathBuf,
    pub target: Target,
    watch: Option<WatchDescriptor>,
    /// False once the file is deleted, replaced or out of the config.
    pub is_current: bool,
    /// Whether the file was already not current before the files were last held against the config.
    pub was_obsolete: bool,
    /// What the notices that have been read from a lockfile, or posted in it, have revoked.
    pub noticed: Resources,
    /// What had been revoked in a lockfile before the agent started.
    pub revoked_earlier: Resources,
    pub grant: Option<GroupGrant>,
    /// Whether we hold the byte of an agent file that says that an agent lives.
    pub is_adopted: bool,
    /// Whether an agent file may be written, because no user can have put another in its place.
    pub is_trusted: bool,
}

impl WatchedFile {
    pub fn is_lockfile(&self) -> bool {
        self.target.role == FileRole::Lockfile
    }

    /// Takes an agent file as ours. Both resources are marked as in use in the same call, since
    /// the agent may be counting already.
    pub fn adopt(&mut self) {
        let take = |first| sys::try_write_lock(&self.file, first..ANSWERS_BYTE + 1);
        // Other errors mean that nobody can lock this file, so nobody waits on it.
        self.is_adopted = self.is_adopted
            || take(Resource::Cpu.byte()).or_else(|_| take(ALIVE_BYTE)) != Err(nix::Error::EAGAIN);
    }

    /// Sets the marks, and gives those that a user's lock is in the way of.
    fn mark(&self, marks: Resources) -> Resources {
        Resources::those(|resource| {
            self.is_adopted
                && marks.has(resource)
                && sys::try_write_lock(&self.file, sys::one(resource.byte()))
                    == Err(nix::Error::EAGAIN)
        })
    }

    /// One of the fcntl locks on each byte that has any.
    fn fcntl_locks(&self) -> Vec<Lock> {
        let Target { role, inode, .. } = self.target;
        let on_byte = |byte| {
            let resources = Some(Resources::of_range(role, byte, byte)).filter(|r| r.any())?;
            let lock = sys::conflict(&self.file, sys::one(byte))?;
            let kind = if lock.pid < 0 { LockKind::Ofd } else { LockKind::Posix };
            // Write locks on the agent file are another agent's.
            let is_a_users = self.is_lockfile() || !lock.is_write;
            is_a_users.then_some(Lock { inode, kind, pid: lock.pid.max(0), resources })
        };
        let bytes = [EVERYTHING_BYTE, Resource::Cpu.byte(), Resource::Gpu.byte()];
        bytes.into_iter().filter_map(on_byte).collect()
    }
}

pub struct WatchedFiles {
    pub watches: Watches,
    pub(super) all: Vec<WatchedFile>,
    ticket_limit: RateLimit,
    /// The tickets that were last answered, and the agent files through which they were.
    answered: (Tickets, Vec<Inode>),
}

impl WatchedFiles {
    pub fn new() -> Self {
        Self {
            watches: Watches::new(),
            all: Vec::new(),
            ticket_limit: RateLimit::new(TICKET_BURST),
            answered: Default::default(),
        }
    }

    /// Starts watching an open file, and gives its index.
    pub(super) fn add(&mut self, file: File, path: &Path, role: FileRole) -> io::Result<usize> {
        let target = Target::new(&file, path, role)?;
        let watch = self.watches.watch_file(&own_link(&file), role == FileRole::Lockfile);
        self.all.push(WatchedFile {
            file: file.into(),
            path: path.into(),
            target,
            watch,
            is_current: false,
            was_obsolete: true,
            noticed: Resources::NONE,
            revoked_earlier: Resources::NONE,
            grant: None,
            is_adopted: false,
            is_trusted: false,
        });
        Ok(self.all.len() - 1)
    }

    pub(super) fn close(&mut self, inodes: &[Inode]) {
        for file in self.all.extract_if(.., |file| inodes.contains(&file.target.inode)) {
            file.watch.inspect(|&watch| self.watches.remove(watch));
        }
    }

    pub(super) fn position(&self, inode: Inode) -> Option<usize> {
        self.all.iter().position(|file| file.target.inode == inode)
    }

    fn own_agent_files(&self) -> impl Iterator<Item = &WatchedFile> {
        self.all.iter().filter(|file| file.is_adopted)
    }

    pub fn targets(&self) -> Vec<Target> {
        self.all.iter().map(|file| file.target.clone()).collect()
    }

    pub fn lockfiles(&self) -> Vec<WatchedLockfile> {
        let describe = |file: &WatchedFile| WatchedLockfile {
            path: file.path.to_string_lossy().into_owned(),
            inode: file.target.inode,
        };
        self.all.iter().filter(|file| file.is_lockfile()).map(describe).collect()
    }

    /// Whether the files may change with no event to tell of it.
    pub fn lacks_events(&self) -> bool {
        self.watches.readiness().is_none() || self.all.iter().any(|file| file.watch.is_none())
    }

    /// Sets the marks and only then reads the locks. A user locks the lockfile and only then tests
    /// the marks, so at least one of the two sees the other.
    pub fn mark_and_observe(&mut self, marks: &Marks, events: &Events) -> Vec<FileObservation> {
        let refusals: Vec<_> =
            self.all.iter().map(|file| file.mark(marks.for_file(file.target.inode))).collect();
        let may_search = self.ticket_limit.is_ready(Instant::now());
        let observe = |(file, refused_marks): (&WatchedFile, Resources)| {
            let uses = file.watch.and_then(|watch| events.uses.get(&watch).copied());
            let searches = file.is_lockfile() && may_search;
            let tickets = if searches { Tickets::search(&file.file) } else { Tickets::default() };
            FileObservation {
                inode: file.target.inode,
                role: file.target.role,
                is_current: file.is_current,
                is_watched: file.watch.is_some(),
                opens: uses.unwrap_or_default().opens,
                closes: uses.unwrap_or_default().closes,
                refused_marks,
                locks: file.fcntl_locks(),
                tickets,
                revoked_earlier: file.revoked_earlier,
            }
        };
        self.charging_tickets(|files| files.all.iter().zip(refusals).map(observe).collect())
    }

    /// Removes every mark but `marks`, which acknowledges the hand-over of those resources.
    pub fn unmark_all_but(&self, marks: &Marks) {
        for file in self.own_agent_files() {
            for resource in Resources::BOTH.without(marks.for_file(file.target.inode)).iter() {
                sys::unlock(&file.file, sys::one(resource.byte())).ok();
            }
        }
    }

    pub fn answer_tickets(&mut self, tickets: Tickets) {
        let through = self.own_agent_files().map(|file| file.target.inode).collect();
        let answer = (tickets, through);
        if answer != self.answered {
            self.charging_tickets(|files| {
                files.own_agent_files().for_each(|file| answer.0.answer(&file.file));
            });
            self.answered = answer;
        }
    }

    fn charging_tickets<T>(&mut self, work: impl FnOnce(&Self) -> T) -> T {
        let before = clock::thread_cpu_time();
        let outcome = work(self);
        let cost = clock::thread_cpu_time().saturating_sub(before) * TICKET_SHARE;
        self.ticket_limit.spend(Instant::now(), cost.min(TICKET_BURST));
        outcome
    }
}
