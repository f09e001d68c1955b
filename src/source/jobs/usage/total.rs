//! A job's usage over several cgroups in turn. Slurm may remove a job's cgroup between its steps.

use std::ops::Add;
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
        let earlier = self.usage;
        CgroupUsage {
            cpu_time: after(present.cpu_time, earlier.cpu_time),
            oom_kills: after(present.oom_kills, earlier.oom_kills),
            waits: present.waits.combine(earlier.waits, after),
            memory_peak: present.memory_peak.and(present.memory_peak.max(earlier.memory_peak)),
            resident_peak: present.resident.and(present.resident_peak.max(earlier.resident_peak)),
            ..present
        }
    }

    /// Adds the last figures of a cgroup that has gone.
    pub fn add(&mut self, last: &Self) {
        let (earlier, whole) = (self.usage, self.with(last.usage));
        // If no cgroup of the job has given a CPU time, then it is unknown, and not 0.
        let known = earlier.cpu_time.filter(|time| !time.is_zero());
        self.usage = CgroupUsage {
            cpu_time: whole.cpu_time.or(known),
            oom_kills: whole.oom_kills.or(earlier.oom_kills),
            waits: whole.waits.combine(earlier.waits, Option::or),
            memory: None,
            memory_peak: earlier.memory_peak.max(last.usage.memory_peak),
            memory_limit: last.usage.memory_limit.or(earlier.memory_limit),
            resident: None,
            resident_peak: earlier.resident_peak.max(last.usage.resident_peak),
        };
        self.unread += last.unread;
    }
}

/// A counter of the present cgroup, continued from that of the earlier ones.
fn after<T: Add<Output = T> + Default>(present: Option<T>, earlier: Option<T>) -> Option<T> {
    Some(present? + earlier.unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::super::files::Waits;
    use super::*;

    fn step(seconds: Option<u64>, peak: u64) -> UsageTotal {
        let cpu_time = seconds.map(Duration::from_secs);
        let usage = CgroupUsage {
            cpu_time,
            oom_kills: seconds,
            waits: Waits { cpu: cpu_time, io: cpu_time, memory: None },
            memory_peak: Some(peak),
            resident: Some(1),
            resident_peak: Some(peak),
            ..CgroupUsage::default()
        };
        UsageTotal { usage, unread: Duration::ZERO }
    }

    #[test]
    fn steps_add_their_counts_and_keep_the_highest_peak() {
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
