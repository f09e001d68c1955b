//! Which processes have locks, by their own descriptors.
//!
//! The pid in the lock table proves nothing: a flock outlives the process that took it, and the
//! pid may be somebody else's by now.

use std::ffi::OsStr;
use std::fs;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustc_hash::FxHashSet;

use super::target::{Target, parse_lock};
use crate::lock::locks::{Lock, LockKind, LockSet, MAX_LOCKS};
use crate::lock::observation::{Extent, Process, Scan, ScanRequest, Sighting};
use crate::lock::protocol::JOB_THREAD_PREFIX;
use crate::os::process::{all_pids, read_name, read_status, status_field, status_number};

/// Children that inherit a lock are found too, so there is room for more processes than locks.
const MAX_SIGHTINGS: usize = 4 * MAX_LOCKS;

/// Gives a process's job id. It may be slow.
pub type JobOfProcess = dyn Fn(u32) -> Option<Arc<str>> + Send + Sync;

/// Names a process that is known to have `locks`. It reads only files that cannot block.
pub fn identify(pid: i32, locks: Vec<Lock>) -> io::Result<Sighting> {
    let directory = Path::new("/proc").join(pid.to_string());
    let status = read_status(pid)?;
    let number = |name| status_number(&status, name).ok_or(io::ErrorKind::InvalidData);
    let (uid, parent) = (number("Uid")?, number("PPid")? as i32);
    let mut process = Process { pid, uid, command: read_name(&directory)?, job: None };
    if locks.iter().any(|lock| lock.kind == LockKind::Ticket) {
        let threads = fs::read_dir(directory.join("task"))?.skip(1).take(2);
        let names = threads.map(|thread| read_name(thread?.path()));
        // A thread that has ended must not pass for the end of the holder.
        let names = names.filter(|name| !name.as_ref().is_err_and(has_ended));
        let mut names = names.collect::<io::Result<Vec<_>>>()?.into_iter();
        process.command = names.next().unwrap_or(process.command);
        process.job =
            names.next().and_then(|name| Some(name.strip_prefix(JOB_THREAD_PREFIX)?.into()));
    }
    Ok(Sighting { process: process.into(), parent, locks })
}

/// Looks at the descriptors of the likely processes, and then at all others if that is asked for.
pub fn scan(request: ScanRequest, targets: &[Target], job_of: &JobOfProcess) -> (Scan, Extent) {
    let mut scanner = Scanner { targets, job_of, scan: Scan::default(), extent: Extent::Whole };
    let mut scanned = FxHashSet::from_iter([std::process::id() as i32]);
    for (pid, locks_if_hidden) in request.likely {
        scanned.insert(pid);
        if scanner.add(pid, locks_if_hidden) == Some(false) {
            scanner.scan.without_lock.push(pid);
        }
    }
    if request.is_of_all {
        match all_pids() {
            Ok(pids) => {
                for pid in pids.filter(|pid| !scanned.contains(pid)) {
                    scanner.add(pid, Vec::new());
                }
            }
            Err(error) if is_shortage(&error) => scanner.extent = Extent::Failed,
            Err(_) => scanner.extent = scanner.extent.min(Extent::Restricted),
        }
    }
    (scanner.scan, scanner.extent)
}

struct Scanner<'a> {
    targets: &'a [Target],
    job_of: &'a JobOfProcess,
    scan: Scan,
    extent: Extent,
}

impl Scanner<'_> {
    /// Says whether the process has a lock, unless a shortage keeps that from being known.
    fn add(&mut self, pid: i32, locks_if_hidden: Vec<Lock>) -> Option<bool> {
        let mut sighting = match self.sighting_of(pid, locks_if_hidden) {
            Ok(Some(sighting)) => sighting,
            Err(error) if is_shortage(&error) => {
                self.extent = Extent::Failed;
                return None;
            }
            Ok(None) | Err(_) => return Some(false),
        };
        if self.scan.sightings.len() < MAX_SIGHTINGS {
            if let Some(job) = (self.job_of)(pid as u32) {
                Arc::make_mut(&mut sighting.process).job = Some(job);
            }
            self.scan.sightings.push(sighting);
        }
        Some(true)
    }

    fn sighting_of(
        &mut self,
        pid: i32,
        locks_if_hidden: Vec<Lock>,
    ) -> io::Result<Option<Sighting>> {
        let locks = match self.locks_of(pid) {
            Ok(locks) => locks,
            Err(error) if has_ended(&error) || is_shortage(&error) => return Err(error),
            Err(_) => {
                if may_be_a_users(pid) {
                    self.extent = self.extent.min(Extent::Restricted);
                }
                locks_if_hidden
            }
        };
        (!locks.is_empty()).then(|| identify(pid, locks)).transpose()
    }

    fn locks_of(&mut self, pid: i32) -> io::Result<Vec<Lock>> {
        let mut locks = LockSet::default();
        let is_ours = |name: &OsStr| self.targets.iter().any(|target| target.name == name);
        for descriptor in descriptors_named(pid, is_ours)? {
            let descriptor = descriptor?;
            for Target { name, inode, .. } in self.targets {
                if descriptor.may_be(name, inode.number) && !self.scan.open_files.contains(inode) {
                    self.scan.open_files.push(*inode);
                }
            }
            let lines = descriptor.info.lines().filter_map(|line| line.strip_prefix("lock:"));
            lines.filter_map(|line| parse_lock(line, self.targets)).for_each(|l| locks.add(l));
        }
        Ok(locks.iter().collect())
    }
}

/// One descriptor of another process.
pub struct Descriptor {
    /// Its link in `/proc`, through which even a deleted file can be opened.
    pub link: PathBuf,
    name: Box<OsStr>,
    /// The content of its file in `/proc/PID/fdinfo`.
    info: String,
}

impl Descriptor {
    /// Kernels before 5.14 do not give the inode number, so there only the name is compared.
    pub fn may_be(&self, name: &OsStr, inode_number: u64) -> bool {
        let number = status_field(&self.info, "ino").and_then(|number| number.parse().ok());
        *self.name == *name && number.is_none_or(|number: u64| number == inode_number)
    }
}

/// A process's descriptors of files whose last name, deleted or not, passes `is_wanted`.
pub fn descriptors_named(
    pid: i32,
    is_wanted: impl Fn(&OsStr) -> bool,
) -> io::Result<impl Iterator<Item = io::Result<Descriptor>>> {
    let read = move |entry: io::Result<fs::DirEntry>| {
        let entry = entry?;
        // Only the link is read, since a stat could hang on a user's dead mount.
        let path = fs::read_link(entry.path())?;
        let name = path.file_name().unwrap_or_default().as_bytes();
        let name = OsStr::from_bytes(name.strip_suffix(b" (deleted)").unwrap_or(name));
        if !is_wanted(name) {
            return Ok(None);
        }
        let info = Path::new(&format!("/proc/{pid}/fdinfo")).join(entry.file_name());
        let info = fs::read_to_string(info)?;
        Ok(Some(Descriptor { link: entry.path(), name: name.into(), info }))
    };
    // A descriptor may be closed meanwhile, or lead to a path that is too long to be one of ours.
    let is_harmless =
        |error: &io::Error| matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ENAMETOOLONG));
    let found = fs::read_dir(format!("/proc/{pid}/fd"))?.map(read).filter_map(Result::transpose);
    Ok(found.filter(move |descriptor| !descriptor.as_ref().is_err_and(is_harmless)))
}

fn has_ended(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESRCH))
}

fn is_shortage(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM))
}

/// A security module may hide system services for good, which must not spoil every scan. The
/// descriptors of a process that has just ended are denied too.
fn may_be_a_users(pid: i32) -> bool {
    match read_status(pid) {
        Ok(status) => status_number(&status, "Uid") != Some(0),
        Err(error) => !has_ended(&error),
    }
}
