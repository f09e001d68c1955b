//! Finds the user whom a job belongs to.

use std::path::Path;
use std::time::{Duration, Instant};

use crate::os::process::{status_field, status_number};
use crate::os::sysroot::Sysroot;
use crate::source::jobs::discovery::cgroup;
use crate::source::jobs::discovery::scan::{CgroupDir, JobCgroups};

/// The most processes of a job that are looked at. If all of these are root's, so is the job.
const MAX_PROCESSES: usize = 256;
/// The longest that a launcher is expected to run as root before it becomes the user.
const LAUNCH_TIME: Duration = Duration::from_millis(300);
/// The longest that another user's helper is expected to run in a job, as when it cleans up.
const HELPER_TIME: Duration = Duration::from_secs(5);

/// The owner by Slurm's v1 layout. The first `uid_N` from the top counts, since a user may be able
/// to name the directories further down.
pub fn by_path(cgroup: &Path) -> Option<u32> {
    cgroup.parent()?.iter().find_map(|name| name.to_str()?.strip_prefix("uid_")?.parse().ok())
}

/// The owner by the cgroup's path, or the user to whom the cgroup is delegated.
fn by_cgroup(job: &JobCgroups) -> Option<u32> {
    let named = job.directories.iter().find_map(|directory| by_path(&directory.path));
    named.or_else(|| job.directories.iter().filter_map(CgroupDir::owner).find(|&uid| uid != 0))
}

pub struct JobProcess {
    pub pid: u32,
    pub uid: u32,
    pub role: Role,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    BatchScript,
    Task,
    /// The process has slurmstepd's name, which anybody can take.
    Slurmstepd,
    /// The process is root's, and only keeps the job's cgroup in being.
    Placeholder,
}

/// The job's first processes.
pub fn processes(job: &JobCgroups, sysroot: &Sysroot) -> impl Iterator<Item = JobProcess> {
    cgroup::processes(job).take(MAX_PROCESSES).filter_map(|(pid, directory)| {
        let status = sysroot.read(format!("/proc/{pid}/status"))?;
        let uid = status_number(&status, "Uid")?;
        let is_in = |step: &str| directory.iter().any(|name| name == step);
        let role = match status_field(&status, "Name")? {
            "slurmstepd" => Role::Slurmstepd,
            _ if uid == 0 && is_in("step_extern") => Role::Placeholder,
            _ if is_in("step_batch") => Role::BatchScript,
            _ => Role::Task,
        };
        Some(JobProcess { pid, uid, role })
    })
}

/// The job's first processes, without Slurm's own.
pub fn users_processes(job: &JobCgroups, sysroot: &Sysroot) -> impl Iterator<Item = JobProcess> {
    processes(job, sysroot).filter(|process| process.role <= Role::Task)
}

/// The user of the job's processes: `preferred` if it has any, and root only if there is no other.
pub fn by_processes(job: &JobCgroups, sysroot: &Sysroot, preferred: Option<u32>) -> Option<u32> {
    let mut found = None;
    for JobProcess { uid, .. } in users_processes(job, sysroot) {
        if uid != 0 && preferred.is_none_or(|preferred| preferred == 0 || preferred == uid) {
            return Some(uid);
        }
        found = found.filter(|&earlier| earlier != 0).or(Some(uid));
    }
    found
}

#[derive(Clone, Copy)]
struct UserPeriod {
    uid: u32,
    since: Instant,
    until: Instant,
}

/// Follows the user of a job's processes. Another user's helper may run in a job before its owner
/// does, or after. So a new user becomes the owner only by being alone in the job for longer than
/// the last owner was, or than a helper would be.
#[derive(Default)]
pub struct Ownership {
    owner: Option<UserPeriod>,
    successor: Option<UserPeriod>,
}

impl Ownership {
    pub fn update(&mut self, job: &JobCgroups, sysroot: &Sysroot, now: Instant) -> Option<u32> {
        by_cgroup(job).or_else(|| self.see(by_processes(job, sysroot, self.uid()), now))
    }

    fn uid(&self) -> Option<u32> {
        self.owner.map(|owner| owner.uid)
    }

    fn see(&mut self, uid: Option<u32>, now: Instant) -> Option<u32> {
        let earlier = self.successor.take();
        let Some(uid) = uid else { return self.uid() };
        let continued = [self.owner, earlier].into_iter().flatten().find(|seen| seen.uid == uid);
        let seen = UserPeriod { uid, since: continued.map_or(now, |seen| seen.since), until: now };
        let wait = match self.owner {
            Some(owner) if owner.uid == uid || owner.uid == 0 => Duration::ZERO,
            Some(_) if uid == 0 => Duration::MAX,
            Some(owner) => (owner.until - owner.since).clamp(LAUNCH_TIME, HELPER_TIME),
            None if uid == 0 => LAUNCH_TIME,
            None => Duration::ZERO,
        };
        *if now - seen.since >= wait { &mut self.owner } else { &mut self.successor } = Some(seen);
        self.uid()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The owner after these users are seen, one a second.
    fn owner(uids: &[u32]) -> Option<u32> {
        let (mut ownership, start) = (Ownership::default(), Instant::now());
        let times = (0..).map(|second| start + Duration::from_secs(second));
        uids.iter().zip(times).map(|(&uid, now)| ownership.see(Some(uid), now)).last()?
    }

    #[test]
    fn a_helper_before_or_after_the_owner_does_not_get_the_job() {
        assert_eq!(owner(&[0]), None);
        assert_eq!(owner(&[0, 0]), Some(0));
        assert_eq!(owner(&[0, 0, 7]), Some(7));
        assert_eq!(owner(&[64030, 7, 7]), Some(7));
        assert_eq!(owner(&[7, 7, 7, 7, 64030, 64030]), Some(7));
        assert_eq!(owner(&[7, 0, 0, 0, 0, 0, 0, 0, 0]), Some(7));
    }
}
