//! The users' end of the lock.

use std::collections::BTreeSet;
use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::sys::signal::SigSet;
use nix::unistd::Group;

use super::files::agent_file::{AgentFile, HolderStatus, LockStatus, MAX_MOVES, open_regular};
use super::locks::{Lock, LockKind, asked_by, by_pid};
use super::observation::{Extent, ScanRequest};
use super::observe::descriptors;
use super::observe::table::LockTable;
use super::observe::target::Target;
use super::protocol::{
    EVERYTHING_BYTE, FileRole, Inode, Resource, Resources, RevocationNotice, agent_file_path,
};
use super::record::inheritance::without_heirs;
use super::sys;
use super::ticket::Ticket;
use crate::os::thread;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}: {1}")]
    Lockfile(PathBuf, io::Error),
    #[error("{0}: {1}")]
    AgentFile(PathBuf, io::Error),
    #[error("only members of the group {0} may take the lock (lock.group)")]
    NotInGroup(String),
    #[error("the agent did not release the {} counters in time", .0.name())]
    TimedOut(Resource),
}

/// A hold, which lasts until this is dropped.
pub struct Hold {
    /// The agent file is closed first, or the agent would see a lock on that file alone.
    agent_file: Option<AgentFile>,
    lockfile: Arc<File>,
    resources: Resources,
}

enum LockAttempt {
    Held(Hold),
    /// The files were replaced meanwhile, or the agent uses others.
    Retry(PathBuf),
}

impl Hold {
    /// Asks for the counters, and waits until the agent has released them.
    pub fn take(
        path: &Path,
        only: Option<Resource>,
        deadline: Option<Instant>,
    ) -> Result<Self, Error> {
        let mut path = path.to_owned();
        for _ in 0..MAX_MOVES {
            path = match Self::attempt(&path, only, deadline) {
                Ok(LockAttempt::Held(hold)) => return Ok(hold),
                Ok(LockAttempt::Retry(next)) => next,
                Err(error @ (Error::Lockfile(..) | Error::NotInGroup(_))) => {
                    AgentFile::beside(&path).ok().and_then(|file| file.moved_to()).ok_or(error)?
                }
                Err(error) => return Err(error),
            };
        }
        Err(Error::Lockfile(path, io::Error::other("it keeps being moved or replaced")))
    }

    fn attempt(
        path: &Path,
        only: Option<Resource>,
        deadline: Option<Instant>,
    ) -> Result<LockAttempt, Error> {
        let failed = |error| Error::Lockfile(path.into(), error);
        let real = fs::canonicalize(path).map_err(failed)?;
        let lockfile = match open_regular(OpenOptions::new().read(true), 0, &real) {
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                return Err(group_of(&real).map_or(failed(error), Error::NotInGroup));
            }
            opened => Arc::new(opened.map_err(failed)?),
        };
        let resources = Resources::those(|resource| only.is_none_or(|only| only == resource));
        let ticket = Ticket::take(&lockfile, resources);
        let byte = only.map_or(EVERYTHING_BYTE, Resource::byte);
        if read_lock(&lockfile, byte, deadline).map_err(failed)? == LockWait::TimedOut {
            return Err(failed(io::Error::other("root has write-locked it")));
        }
        // The agent file is opened after locking, so an agent that makes it later will find our
        // lock first. Opening it also wakes the agent, at the moment when there is a lock to see.
        let failed = |error| Error::AgentFile(agent_file_path(&real), error);
        let agent_file = match AgentFile::beside(&real) {
            Ok(file) => Some(file),
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(failed(error)),
            Err(_) if sys::is_mount_point(&lockfile) => {
                let advice = "not visible here; mount the lockfile's directory, not the file alone";
                return Err(failed(io::Error::other(advice)));
            }
            Err(_) => None,
        };
        if let Some(agent_file) = &agent_file {
            let other_lockfile = || {
                let is_replaced = agent_file.is_replaced() || !Inode::is_at(&lockfile, &real);
                if is_replaced { Some(path.into()) } else { agent_file.moved_to() }
            };
            // The agent may never answer a lock on a file that it has left.
            if let Some(next) = other_lockfile() {
                return Ok(LockAttempt::Retry(next));
            }
            for resource in resources.iter() {
                let wait = read_lock(&agent_file.file, resource.byte(), deadline);
                if wait.map_err(failed)? == LockWait::TimedOut {
                    return Err(Error::TimedOut(resource));
                }
            }
            ticket.inspect(|ticket| ticket.wait_for_answer(&agent_file.file));
            // An agent that leaves a file gives up its bytes as well, but goes on counting.
            if let Some(next) = other_lockfile() {
                return Ok(LockAttempt::Retry(next));
            }
        }
        Ok(LockAttempt::Held(Self { agent_file, lockfile, resources }))
    }

    /// Whether an agent uses this lockfile, or did when it last ran.
    pub fn is_known_to_agent(&self) -> bool {
        self.agent_file.as_ref().is_some_and(|agent_file| {
            agent_file.is_agent_running() || agent_file.read::<LockStatus>().is_some()
        })
    }

    /// The revocations that concern this hold, in order, each cut down to the hold's resources.
    pub fn revocations(&self) -> Vec<RevocationNotice> {
        let mut notices = RevocationNotice::all_in(&self.lockfile);
        notices.retain_mut(|notice| {
            notice.revoked = notice.revoked.intersection(self.resources);
            notice.revoked.any()
        });
        notices
    }
}

/// The group that a lockfile is kept to.
fn group_of(lockfile: &Path) -> Option<String> {
    let status = AgentFile::beside(lockfile).ok().and_then(|file| file.read::<LockStatus>());
    status.and_then(|status| status.lock_group).or_else(|| {
        let gid = lockfile.metadata().ok().filter(|s| s.mode() & libc::S_IRGRP != 0)?.gid();
        Some(Group::from_gid(gid.into()).ok().flatten().map_or(gid.to_string(), |group| group.name))
    })
}

/// The holders, as far as this user can see them without the agent.
pub fn visible_holders(lockfile: &Path) -> io::Result<Vec<HolderStatus>> {
    // O_PATH asks for no permission, which `lock.group` may deny.
    let target = |path: &Path, role| {
        Target::new(&open_regular(OpenOptions::new().read(true), libc::O_PATH, path)?, path, role)
    };
    let real = lockfile.canonicalize()?;
    let mut targets = vec![target(&real, FileRole::Lockfile)?];
    targets.extend(target(&agent_file_path(&real), FileRole::AgentFile));
    let (table, extent) = LockTable::open().read(&targets);
    let locks: Vec<_> = table.iter().collect();
    // A pid names the holder of a POSIX lock, which ends with its process, but not of a flock.
    let has_living_taker = |lock: &Lock| lock.pid > 0 && lock.kind != LockKind::Flock;
    let likely = by_pid(locks.iter().copied().filter(has_living_taker));
    let is_of_all = extent != Extent::Whole || !locks.iter().all(has_living_taker);
    let (scan, _) = descriptors::scan(ScanRequest { likely, is_of_all }, &targets, &|_| None);
    let named = without_heirs(scan.sightings, std::iter::empty());

    let owners: BTreeSet<_> =
        named.iter().flat_map(|found| &found.locks).map(Lock::owner).collect();
    let unnamed = asked_by(locks.iter().filter(|lock| !owners.contains(&lock.owner())));
    let named = named.iter().map(|s| HolderStatus::new(Some(&s.process), asked_by(&s.locks)));
    Ok(named.chain(unnamed.any().then(|| HolderStatus::new(None, unnamed))).collect())
}

#[derive(PartialEq)]
enum LockWait {
    Granted,
    TimedOut,
}

fn read_lock(file: &Arc<File>, byte: u64, deadline: Option<Instant>) -> io::Result<LockWait> {
    match sys::try_read_lock(file, byte) {
        Ok(()) => return Ok(LockWait::Granted),
        Err(nix::Error::EAGAIN | nix::Error::EACCES) => {}
        Err(error) => return Err(error.into()),
    }
    // fcntl has no timeout. The lock is the process's, so a thread can do the waiting.
    let file = file.clone();
    let (sender, receiver) = std::sync::mpsc::channel();
    thread::spawn("lock-wait", move || {
        // The thread may outlive this call for a moment, and must not take the command's signals.
        let blocked = SigSet::all().thread_block();
        sender.send(blocked.and_then(|()| sys::wait_for_read_lock(&file, byte))).ok();
    })?;
    let limit = deadline.map_or(Duration::MAX, |end| end.saturating_duration_since(Instant::now()));
    let Ok(outcome) = receiver.recv_timeout(limit) else { return Ok(LockWait::TimedOut) };
    outcome?;
    Ok(LockWait::Granted)
}
