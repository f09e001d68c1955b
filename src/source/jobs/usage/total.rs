//! A job's usage over several cgroups in turn. Slurm may remove a job's cgroup between its steps.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::files::CgroupUsage;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct UsageTotal {
    pub usage: CgroupUsage,
    /// The time in which the job may have used more than `usage` has.
    pub unread: Duration,
}

impl UsageTotal {
    /// The total of a job that is known to have run nothing yet.
    pub fn zero() -> Self {
        let usage = CgroupUsage { cpu_time: Some(Duration::ZERO), ..CgroupUsage::default() };
        Self { usage, unread: Duration::ZERO }
    }

    /// A reading of the job's present cgroup, as the figures of the whole job.
    pub fn with(&self, present: CgroupUsage) -> CgroupUsage {
        let earlier = self.usage.cpu_time.unwrap_or_default();
        CgroupUsage {
            cpu_time: present.cpu_time.map(|time| time + earlier),
            memory_peak: present.memory_peak.and(present.memory_peak.max(self.usage.memory_peak)),
            ..present
        }
    }

    /// Adds the last figures of a cgroup that has gone.
    pub fn add(&mut self, last: &Self) {
        let earlier = self.usage;
        // If no cgroup of the job has given a CPU time, then it is unknown, and not 0.
        let known = earlier.cpu_time.filter(|time| !time.is_zero());
        self.usage = CgroupUsage {
            cpu_time: self.with(last.usage).cpu_time.or(known),
            memory: None,
            memory_peak: earlier.memory_peak.max(last.usage.memory_peak),
            memory_limit: last.usage.memory_limit.or(earlier.memory_limit),
        };
        self.unread += last.unread;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn step(seconds: Option<u64>, peak: u64) -> UsageTotal {
        let cpu_time = seconds.map(Duration::from_secs);
        let usage = CgroupUsage { cpu_time, memory_peak: Some(peak), ..CgroupUsage::default() };
        UsageTotal { usage, unread: Duration::ZERO }
    }

    #[test]
    fn steps_add_their_time_and_keep_the_highest_peak() {
        let mut total = UsageTotal::zero();
        total.add(&step(Some(6), 100));
        total.add(&step(None, 1));
        assert_eq!(total.with(step(Some(3), 10).usage), step(Some(9), 100).usage);
    }

    #[test]
    fn a_step_without_cpu_time_does_not_leave_the_job_at_zero() {
        let mut total = UsageTotal::zero();
        total.add(&step(None, 1));
        assert_eq!(total.usage.cpu_time, None);
    }
}
