//! Notices the end of a job's processes, since its cgroups may be removed just after that.

use std::os::fd::{AsFd, OwnedFd};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::epoll::{Epoll, EpollEvent, EpollFlags};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use crate::os::sysroot::Sysroot;
use crate::source::jobs::claims::JobId;
use crate::source::jobs::discovery::job::owner;
use crate::source::jobs::discovery::scan::JobCgroups;

pub struct ProcessExits {
    /// Has an event with a job's id when one of its watched processes has ended.
    pub epoll: Epoll,
    pub sysroot: Sysroot,
}

/// Any one process in or below some cgroups. It holds none if the process cannot be watched: Linux
/// before 5.3 has no pidfds, so there the timed readings have to do.
pub struct WatchedProcess(Option<OwnedFd>);

impl WatchedProcess {
    /// Whether the watch is still in place, and the process has not ended.
    pub fn is_waiting(&self) -> bool {
        self.0.as_ref().is_some_and(|pidfd| !has_exited(pidfd))
    }
}

impl ProcessExits {
    /// Watches for the end of one of the user's processes in these cgroups, if there is any.
    pub fn watch(&self, id: JobId, cgroups: &JobCgroups) -> Option<WatchedProcess> {
        owner::users_processes(cgroups, &self.sysroot).find_map(|process| {
            let pid = Pid::from_raw(process.pid.try_into().ok()?)?;
            match pidfd_open(pid, PidfdFlags::empty()) {
                Err(Errno::SRCH) => None,
                Ok(pidfd) if has_exited(&pidfd) => None,
                Err(_) => Some(WatchedProcess(None)),
                Ok(pidfd) => {
                    let event = EpollEvent::new(EpollFlags::EPOLLIN, id.into());
                    Some(WatchedProcess(self.epoll.add(&pidfd, event).ok().map(|()| pidfd)))
                }
            }
        })
    }
}

/// A pidfd becomes readable when its process ends.
fn has_exited(pidfd: &OwnedFd) -> bool {
    poll(&mut [PollFd::new(pidfd.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO) == Ok(1)
}
