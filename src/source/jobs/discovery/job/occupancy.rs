//! Tells a cgroup that a dead job left behind from a job that has no process just now.

use std::time::{Duration, Instant};

use crate::source::jobs::discovery::cgroup;
use crate::source::jobs::discovery::scan::JobCgroups;
use crate::text::read_file;

/// How long a new job may be without its first process, while another job runs on its CPUs.
const CONTESTED_WAIT: Duration = Duration::from_secs(3);
/// How long any job may be without a process.
const LONGEST_WAIT: Duration = Duration::from_secs(30);

pub struct Occupancy {
    /// Since when the job has had no process. It is `None` while the job has one.
    empty_since: Option<Instant>,
    /// The job has had a process, or is older than the agent and so may have had one.
    has_started: bool,
    /// The directory is a kernel's cgroup, and not just laid out like one.
    is_cgroup: bool,
    is_abandoned: bool,
}

impl Occupancy {
    pub fn new(has_started: bool) -> Self {
        Self { empty_since: None, has_started, is_cgroup: false, is_abandoned: false }
    }

    pub fn read(&mut self, job: &JobCgroups, now: Instant) {
        let files = |name| job.directories.iter().map(move |directory| directory.path.join(name));
        let events = files("cgroup.events").find_map(|file| read_file(&file).ok());
        self.is_cgroup = self.is_cgroup || events.is_some() || files("tasks").any(|f| f.exists());
        let has_process = match events {
            Some(events) => !events.lines().any(|line| line == "populated 0"),
            None => cgroup::processes(job).next().is_some(),
        };
        self.empty_since = (!has_process).then(|| self.empty_since.unwrap_or(now));
        self.has_started |= has_process;
    }

    pub fn has_started(&self) -> bool {
        self.has_started
    }

    pub fn has_process(&self) -> bool {
        self.empty_since.is_none()
    }

    /// Decides whether the cgroup has been left behind. `is_contested` says whether a job that has
    /// processes may use one of its CPUs.
    pub fn judge(&mut self, is_contested: bool, now: Instant) {
        self.is_abandoned = self.empty_since.is_some_and(|since| {
            self.is_abandoned
                || is_contested && (self.has_started || now >= since + CONTESTED_WAIT)
                || self.is_cgroup && now >= since + LONGEST_WAIT
        });
    }

    /// When [`Self::judge`] may next decide otherwise, although nothing has changed.
    pub fn deadline(&self, now: Instant) -> Option<Instant> {
        let since = self.empty_since.filter(|_| !self.is_abandoned)?;
        [CONTESTED_WAIT, LONGEST_WAIT].into_iter().map(|wait| since + wait).find(|&end| end > now)
    }

    pub fn abandoned_since(&self) -> Option<Instant> {
        self.empty_since.filter(|_| self.is_abandoned)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cgroup_that_nobody_contests_is_given_longer() {
        let since = Instant::now();
        let is_abandoned = |has_started, is_contested, seconds| {
            let empty = Occupancy::new(has_started);
            let mut occupancy = Occupancy { empty_since: Some(since), is_cgroup: true, ..empty };
            occupancy.judge(is_contested, since + Duration::from_secs(seconds));
            occupancy.abandoned_since().is_some()
        };
        assert!(is_abandoned(true, true, 0));
        assert!(!is_abandoned(false, true, 2) && is_abandoned(false, true, 3));
        assert!(!is_abandoned(true, false, 29) && is_abandoned(true, false, 30));
    }
}
