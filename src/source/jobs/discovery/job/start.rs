//! When a job started.

use std::fs;
use std::time::{Duration, SystemTime};

use nix::time::ClockId;
use nix::unistd::{SysconfVar, sysconf};

use super::owner::users_processes;
use crate::os::process::parse_stat;
use crate::os::sysroot::Sysroot;
use crate::source::jobs::discovery::scan::JobCgroups;

/// How much older than its cgroup a job's first process may be, since a launcher is moved in after
/// it has started.
const LAUNCHER_AGE: Duration = Duration::from_secs(10);

/// When a job started, by its cgroup's timestamps or else by its oldest process.
///
/// The kernel stamps a cgroup when it is first looked at, which is normally when it is made. While
/// nothing watches the cgroup, the kernel may drop it from its cache and stamp it again later. So
/// if it `was_unwatched`, a much older process is believed instead.
pub fn of_job(job: &JobCgroups, sysroot: &Sysroot, was_unwatched: bool) -> SystemTime {
    let metadata =
        job.directories.iter().filter_map(|directory| fs::metadata(&directory.path).ok());
    let stamps =
        metadata.flat_map(|status| [status.created(), status.accessed(), status.modified()]);
    let stamp = stamps.flatten().fold(SystemTime::now(), SystemTime::min);
    let may_be_late = was_unwatched && job.directories[0].identity.birth.is_none();
    let oldest = may_be_late.then(|| oldest_process(job, sysroot)).flatten();
    oldest.filter(|&oldest| oldest + LAUNCHER_AGE < stamp).unwrap_or(stamp)
}

fn oldest_process(job: &JobCgroups, sysroot: &Sysroot) -> Option<SystemTime> {
    let started = |pid| Some(parse_stat(&sysroot.read(format!("/proc/{pid}/stat"))?)?.start_time);
    let ticks = users_processes(job, sysroot).filter_map(|process| started(process.pid)).min()?;
    let ticks_per_second = sysconf(SysconfVar::CLK_TCK).ok()?? as f64;
    let boot = SystemTime::now().checked_sub(ClockId::CLOCK_BOOTTIME.now().ok()?.into())?;
    boot.checked_add(Duration::try_from_secs_f64(ticks as f64 / ticks_per_second).ok()?)
}
