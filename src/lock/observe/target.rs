//! One of our files as `/proc` refers to it, and the lines in which `/proc` lists a lock.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;

use nix::sys::stat::{major, minor};

use crate::lock::locks::{Lock, LockKind};
use crate::lock::protocol::{FileRole, Inode, Resources};
use crate::lock::ticket::Ticket;
use crate::os::process::status_field;

#[derive(Clone, Debug)]
pub struct Target {
    pub role: FileRole,
    pub inode: Inode,
    pub name: OsString,
    /// `MAJOR:MINOR:INODE`, by the device that stat gives and by that of the mount. They differ
    /// on Btrfs and overlayfs.
    pub(super) keys: Vec<String>,
}

impl Target {
    pub fn new(file: &File, path: &Path, role: FileRole) -> io::Result<Self> {
        let inode = Inode::of(&file.metadata()?);
        let devices = [Some((major(inode.device), minor(inode.device))), mount_device(file)];
        let key = |(major, minor)| format!("{major:02x}:{minor:02x}:{}", inode.number);
        let keys = devices.into_iter().flatten().map(key).collect();
        Ok(Self { role, inode, name: path.file_name().unwrap_or_default().into(), keys })
    }
}

fn mount_device(file: &File) -> Option<(u64, u64)> {
    let info = fs::read_to_string(format!("/proc/self/fdinfo/{}", file.as_raw_fd())).ok()?;
    let mount = status_field(&info, "mnt_id")?;
    let mounts = fs::read("/proc/self/mountinfo").ok()?;
    let mounts = String::from_utf8_lossy(&mounts);
    let line = mounts.lines().find(|line| line.split(' ').next() == Some(mount))?;
    let (major, minor) = line.split(' ').nth(2)?.split_once(':')?;
    Some((major.parse().ok()?, minor.parse().ok()?))
}

/// Parses a line such as `1: POSIX  ADVISORY  READ 4242 fe:00:1234 0 EOF`, if it is a granted
/// lock that asks for something on one of `targets`.
pub(super) fn parse_lock(line: &str, targets: &[Target]) -> Option<Lock> {
    let mut words = line.split_ascii_whitespace().skip(1);
    let [class, _, access, pid, key, first, last] = std::array::from_fn(|_| words.next());
    let target = targets.iter().find(|target| target.keys.iter().any(|k| Some(&**k) == key))?;
    let first = first?.parse().ok()?;
    let last = last?.parse().unwrap_or(u64::MAX);
    let in_range = Resources::of_range(target.role, first, last);
    let ticket = Ticket::at(&(first..last.saturating_add(1)));
    let (kind, resources) = match (class?, target.role, ticket) {
        ("FLOCK", FileRole::Lockfile, _) => (LockKind::Flock, Resources::BOTH),
        ("POSIX", FileRole::Lockfile, Some(ticket)) => (LockKind::Ticket, ticket.resources()),
        // Write locks on the agent file are an agent's own.
        (_, FileRole::AgentFile, _) if access? == "WRITE" => return None,
        ("POSIX", ..) => (LockKind::Posix, in_range),
        ("OFDLCK", ..) => (LockKind::Ofd, in_range),
        _ => return None,
    };
    let pid = pid?.parse::<i32>().ok()?.max(0);
    resources.any().then_some(Lock { inode: target.inode, kind, pid, resources })
}
