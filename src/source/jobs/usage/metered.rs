//! Reads one job's cgroup often enough to have its figures when the job ends.
//!
//! A cgroup's files go with it, so they are read when one of its processes ends. The scheduler may
//! remove the cgroup first, so they are also read whenever the job's CPU time has grown by a
//! fiftieth.

use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::epoll::{Epoll, EpollEvent, EpollFlags};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use super::files::{CgroupUsage, UsageFiles};
use super::total::UsageTotal;
use crate::os::sysroot::Sysroot;
use crate::source::jobs::claims::JobId;
use crate::source::jobs::discovery::job::owner;
use crate::source::jobs::discovery::scan::{CgroupDir, JobCgroups};

/// How many times a busy job is read in the time that its CPU time would take to double.
const READINGS_PER_DOUBLING: f64 = 50.0;
const SHORTEST_INTERVAL: Duration = Duration::from_millis(20);
/// A recent job that is idle is read ten times in its age, but no more often than this.
const SHORTEST_IDLE_INTERVAL: Duration = Duration::from_millis(200);
/// A job whose interval is this long gets no timed readings, since each inspection reads it too.
const LONGEST_INTERVAL: Duration = Duration::from_secs(10);

pub struct ProcessExits {
    pub epoll: Epoll,
    pub sysroot: Sysroot,
}

pub struct MeteredCgroup {
    cgroups: JobCgroups,
    files: UsageFiles,
    pub appeared: Instant,
    /// The latest of each figure that any reading has had.
    last: CgroupUsage,
    /// The time of the last reading, if the job still had a process then. What the job used after
    /// that is missing from `last`.
    unread_since: Option<Instant>,
    read_at: Instant,
    interval: Duration,
    /// A pidfd for any one of the job's processes. When that process ends, the job is read and
    /// another is chosen.
    process: Option<OwnedFd>,
}

impl MeteredCgroup {
    pub fn new(appeared: Instant) -> Self {
        Self {
            cgroups: JobCgroups::default(),
            files: UsageFiles::default(),
            appeared,
            last: CgroupUsage::default(),
            unread_since: Some(appeared),
            read_at: appeared,
            interval: LONGEST_INTERVAL,
            process: None,
        }
    }

    pub fn locate(&mut self, cgroups: &JobCgroups, sysroot: &Sysroot) {
        self.cgroups.clone_from(cgroups);
        self.files.locate(cgroups, sysroot);
    }

    /// The figures so far, if the cgroup were to be found gone now.
    pub fn total(&self, now: Instant) -> UsageTotal {
        let unread = self.unread_since.map(|since| now.saturating_duration_since(since));
        UsageTotal { usage: self.last, unread: unread.unwrap_or_default() }
    }

    pub fn has_process(&self) -> bool {
        self.unread_since.is_some()
    }

    pub fn due(&self) -> Option<Instant> {
        (self.interval < LONGEST_INTERVAL).then(|| self.read_at + self.interval)
    }

    /// A cgroup is read up to half an interval early, so that several share one wake-up.
    pub fn is_nearly_due(&self, now: Instant) -> bool {
        self.due().is_some_and(|due| due <= now + self.interval / 2)
    }

    /// Gives only what could be read just now. A job that is idle gets further timed readings only
    /// if it `is_recent`.
    pub fn read(
        &mut self,
        id: JobId,
        is_recent: bool,
        exits: Option<&ProcessExits>,
    ) -> CgroupUsage {
        let (usage, now) = (self.files.read(), Instant::now());
        self.process.take_if(|process| has_exited(process));
        let is_unreadable = usage.cpu_time.is_none() && usage.memory.is_none();
        if is_unreadable || self.cgroups.directories.first().is_none_or(CgroupDir::is_replaced) {
            self.interval = LONGEST_INTERVAL;
            return CgroupUsage::default();
        }
        self.plan_next_reading(&usage, is_recent, now);
        self.last.update(&usage);
        let is_running =
            self.process.is_some() || exits.is_none_or(|exits| self.watch_process(id, exits));
        self.unread_since = is_running.then_some(now);
        CgroupUsage { memory_peak: usage.memory.and(self.last.memory_peak), ..usage }
    }

    fn plan_next_reading(&mut self, usage: &CgroupUsage, is_recent: bool, now: Instant) {
        let passed = now - std::mem::replace(&mut self.read_at, now);
        let total = usage.cpu_time.unwrap_or_default();
        let grown = total.saturating_sub(self.last.cpu_time.unwrap_or(total));
        // The kernel adds to a running job's time at its tick, so a short step shows no rate.
        if passed < SHORTEST_INTERVAL / 2 && self.due().is_some() {
            return;
        }
        let doubling = total.as_secs_f64() * passed.as_secs_f64() / grown.as_secs_f64();
        let busy = Duration::try_from_secs_f64(doubling / READINGS_PER_DOUBLING);
        let by_age = ((now - self.appeared) / 10).max(SHORTEST_IDLE_INTERVAL);
        let idle = if is_recent { by_age } else { LONGEST_INTERVAL };
        self.interval = busy.map_or(idle, |busy| busy.clamp(SHORTEST_INTERVAL, by_age));
    }

    /// Watches for the end of one of the job's processes, and says whether it has any. Linux before
    /// 5.3 has no pidfds, so there the timed readings have to do.
    fn watch_process(&mut self, id: JobId, exits: &ProcessExits) -> bool {
        for process in owner::users_processes(&self.cgroups, &exits.sysroot) {
            let Some(pid) = process.pid.try_into().ok().and_then(Pid::from_raw) else { continue };
            match pidfd_open(pid, PidfdFlags::empty()) {
                Err(Errno::SRCH) => {}
                Ok(pidfd) if has_exited(&pidfd) => {}
                Err(_) => return true,
                Ok(pidfd) => {
                    let event = EpollEvent::new(EpollFlags::EPOLLIN, id.into());
                    self.process = exits.epoll.add(&pidfd, event).ok().map(|()| pidfd);
                    return true;
                }
            }
        }
        false
    }
}

/// A pidfd becomes readable when its process ends.
fn has_exited(pidfd: &OwnedFd) -> bool {
    poll(&mut [PollFd::new(pidfd.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO) == Ok(1)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The wait for the next reading of a job of this age, which has used so many seconds of CPU
    /// time by its last reading and by now, a second later.
    fn interval(is_recent: bool, age: u64, used_before: f64, used: f64) -> Duration {
        let usage = |seconds| CgroupUsage {
            cpu_time: Some(Duration::from_secs_f64(seconds)),
            ..CgroupUsage::default()
        };
        let mut job = MeteredCgroup::new(Instant::now());
        let now = job.appeared + Duration::from_secs(age);
        job.read_at = now - Duration::from_secs(1);
        job.last = usage(used_before);
        job.plan_next_reading(&usage(used), is_recent, now);
        job.interval
    }

    #[test]
    fn a_job_is_read_before_much_of_its_cpu_time_or_its_age_can_be_missed() {
        assert_eq!(interval(true, 1, 0.0, 0.0), SHORTEST_IDLE_INTERVAL);
        assert_eq!(interval(true, 3, 0.0, 0.0), Duration::from_millis(300));
        assert_eq!(interval(true, 3, 0.0, 0.5), SHORTEST_INTERVAL);
        assert_eq!(interval(true, 100, 49.0, 50.0), Duration::from_secs(1));
        assert_eq!(interval(true, 3, 49.0, 50.0), Duration::from_millis(300));
    }

    #[test]
    fn among_many_jobs_only_the_busy_and_the_recent_have_timed_readings() {
        assert_eq!(interval(false, 3, 1.0, 1.0), LONGEST_INTERVAL);
        assert_eq!(interval(false, 3, 0.0, 0.5), SHORTEST_INTERVAL);
    }
}
