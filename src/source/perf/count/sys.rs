//! The system calls.

use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use nix::errno::Errno;
use perf_event_open_sys::{bindings, ioctls, perf_event_open};
use rustc_hash::FxHashMap;

use super::super::event::Encoding;

/// The words that come before the members' counts in a group read: the number of members, the time
/// enabled and the time running.
pub const HEADER: usize = 3;

/// Whether some cgroup has been given hardware counters beside the node's.
#[derive(Clone, Default)]
pub struct CgroupRivals(Arc<AtomicBool>);

impl CgroupRivals {
    pub fn set(&self, exist: bool) {
        self.0.store(exist, Ordering::Relaxed);
    }

    pub fn exist(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

/// Opens events, for every task or for one cgroup.
pub struct EventOpener<'a> {
    cgroup: Option<BorrowedFd<'a>>,
    /// Descriptors from here up are left for the lockfile, the config and the log.
    ceiling: u64,
    /// What to open in place of some events.
    substitutes: FxHashMap<Encoding, Encoding>,
    pub rivals: Option<CgroupRivals>,
}

impl<'a> EventOpener<'a> {
    pub fn new(cgroup: Option<BorrowedFd<'a>>) -> Self {
        let limit = crate::os::open_files::limit();
        Self {
            cgroup,
            ceiling: limit - (limit / 4).min(128),
            substitutes: FxHashMap::default(),
            rivals: None,
        }
    }

    pub fn with_substitutes(self, substitutes: FxHashMap<Encoding, Encoding>) -> Self {
        Self { substitutes, ..self }
    }

    pub fn beside(self, rivals: CgroupRivals) -> Self {
        Self { rivals: Some(rivals), ..self }
    }

    pub fn is_for_cgroup(&self) -> bool {
        self.cgroup.is_some()
    }

    /// A leader starts disabled and its members enabled, so that the leader alone switches them all.
    pub fn open(
        &self,
        encoding: Encoding,
        cpu: u32,
        leader: Option<&OwnedFd>,
    ) -> Result<OwnedFd, Errno> {
        let mut attr = self.substitutes.get(&encoding).unwrap_or(&encoding).to_attr();
        attr.set_disabled(leader.is_none().into());
        attr.read_format = (bindings::PERF_FORMAT_GROUP
            | bindings::PERF_FORMAT_TOTAL_TIME_ENABLED
            | bindings::PERF_FORMAT_TOTAL_TIME_RUNNING)
            .into();
        let (pid, scope) =
            self.cgroup.map_or((-1, 0), |fd| (fd.as_raw_fd(), bindings::PERF_FLAG_PID_CGROUP));
        let flags = (bindings::PERF_FLAG_FD_CLOEXEC | scope).into();
        let leader = leader.map_or(-1, AsRawFd::as_raw_fd);
        // SAFETY: `attr` is whole and states its own size, and a new descriptor is ours alone.
        let fd = unsafe {
            OwnedFd::from_raw_fd(Errno::result(perf_event_open(
                &raw mut attr,
                pid,
                cpu as i32,
                leader,
                flags,
            ))?)
        };
        // The kernel gives the lowest free number, so a high one means that few are left.
        if fd.as_raw_fd() as u64 >= self.ceiling { Err(Errno::EMFILE) } else { Ok(fd) }
    }
}

pub fn switch(leader: &OwnedFd, on: bool) -> Result<(), Errno> {
    let request = if on { ioctls::ENABLE } else { ioctls::DISABLE };
    // SAFETY: neither request takes a pointer.
    Errno::result(unsafe { request(leader.as_raw_fd(), 0) }).map(drop)
}

/// Reads a group into `words`. Fails unless the group has just the members to fill them.
pub fn read(leader: &OwnedFd, words: &mut [u64]) -> Option<()> {
    let size = size_of_val(words);
    // SAFETY: `words` is `size` bytes that we may write, and any bytes are valid in it.
    let bytes = unsafe { libc::read(leader.as_raw_fd(), words.as_mut_ptr().cast(), size) };
    (usize::try_from(bytes) == Ok(size)).then_some(())
}
