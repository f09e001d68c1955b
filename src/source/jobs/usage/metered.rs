//! Reads one job's cgroup often enough to have its figures when the job ends.
//!
//! A cgroup's files go with it, so they are read when one of its processes ends. The scheduler may
//! remove the cgroup first, so they are also read whenever the job's CPU time has grown by a
//! fiftieth. The same readings are the samples behind the peak of its resident memory.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::exits::{ProcessExits, WatchedProcess};
use super::files::{CgroupUsage, UsageFiles, Waits};
use super::oom_kills::OomKills;
use super::total::UsageTotal;
use crate::os::sysroot::Sysroot;
use crate::source::jobs::claims::JobId;
use crate::source::jobs::discovery::scan::{CgroupDir, JobCgroups};

/// How many times a busy job is read in the time that its CPU time would take to double.
const READINGS_PER_DOUBLING: f64 = 50.0;
const SHORTEST_INTERVAL: Duration = Duration::from_millis(20);
/// A recent job that is idle is read ten times in its age, but no more often than this.
const SHORTEST_IDLE_INTERVAL: Duration = Duration::from_millis(200);
/// A job whose interval is this long gets no timed readings, since each inspection reads it too.
const LONGEST_INTERVAL: Duration = Duration::from_secs(10);
/// The kernel weighs each step of a wait by whole ticks, and so loses a step that is shorter than
/// one. The pressure files are left alone for two of the longest ticks, however often clients fetch.
const SHORTEST_WAIT_STEP: Duration = Duration::from_millis(20);

/// What the agent has seen of a cgroup, and a later agent cannot read from it.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct CgroupHistory {
    memory_peak: Option<u64>,
    resident_peak: Option<u64>,
    oom_kills_by_cgroup: BTreeMap<u64, u64>,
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
    waits_read_at: Option<Instant>,
    /// When this process ends, the job is read and another is chosen.
    process: Option<WatchedProcess>,
    v1_oom_kills: OomKills,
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
            waits_read_at: None,
            process: None,
            v1_oom_kills: OomKills::default(),
        }
    }

    pub fn locate(&mut self, cgroups: &JobCgroups, sysroot: &Sysroot) {
        self.cgroups.clone_from(cgroups);
        self.files.locate(cgroups, sysroot);
        self.v1_oom_kills.may_lack_watch = true;
    }

    pub fn history(&self) -> CgroupHistory {
        let CgroupUsage { memory_peak, resident_peak, .. } = self.last;
        let oom_kills_by_cgroup = self.v1_oom_kills.by_cgroup.clone();
        CgroupHistory { memory_peak, resident_peak, oom_kills_by_cgroup }
    }

    /// Takes in what an earlier agent saw of the same cgroup.
    pub fn resume(&mut self, mut earlier: CgroupHistory) {
        self.last.memory_peak = self.last.memory_peak.max(earlier.memory_peak);
        self.last.resident_peak = self.last.resident_peak.max(earlier.resident_peak);
        earlier.oom_kills_by_cgroup.append(&mut self.v1_oom_kills.by_cgroup);
        self.v1_oom_kills.by_cgroup = earlier.oom_kills_by_cgroup;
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
        // This comes first, so that a process that ends during the reading calls for another.
        self.process.take_if(|process| !process.is_waiting());
        let (mut usage, now) = (self.files.read(), Instant::now());
        if let Some(cgroup) = self.files.v1_memory() {
            usage.oom_kills = self.v1_oom_kills.read(id, cgroup, exits);
        }
        usage.waits = self.read_waits(now);
        let is_unreadable = usage.cpu_time.is_none() && usage.memory.is_none();
        if is_unreadable || self.cgroups.directories.first().is_none_or(CgroupDir::is_replaced) {
            self.interval = LONGEST_INTERVAL;
            return CgroupUsage::default();
        }
        self.plan_next_reading(&usage, is_recent, now);
        self.last.update(&usage);
        self.process = self.process.take().or_else(|| exits?.watch(id, &self.cgroups));
        self.unread_since = (self.process.is_some() || exits.is_none()).then_some(now);
        CgroupUsage {
            memory_peak: usage.memory.and(self.last.memory_peak),
            resident_peak: usage.resident.and(self.last.resident_peak),
            ..usage
        }
    }

    fn read_waits(&mut self, now: Instant) -> Waits {
        if self.waits_read_at.is_some_and(|then| now < then + SHORTEST_WAIT_STEP) {
            return self.last.waits;
        }
        self.waits_read_at = Some(now);
        self.files.read_waits()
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
    fn readings_in_quick_succession_leave_the_pressure_files_alone() {
        let directory = tempfile::tempdir().unwrap();
        let write = |total| {
            let text = format!("some avg10=0.00 avg60=0.00 avg300=0.00 total={total}");
            std::fs::write(directory.path().join("cpu.pressure"), text).unwrap();
        };
        write(1);
        let mut job = MeteredCgroup::new(Instant::now());
        let directories = vec![CgroupDir { path: directory.path().into(), ..Default::default() }];
        job.locate(&JobCgroups { directories, ..Default::default() }, &Sysroot::default());
        let mut read_after = |millis| {
            job.last.waits = job.read_waits(job.appeared + Duration::from_millis(millis));
            job.last.waits.cpu.unwrap().as_micros()
        };
        assert_eq!(read_after(0), 1);
        write(2);
        assert_eq!([read_after(19), read_after(20)], [1, 2]);
    }

    #[test]
    fn among_many_jobs_only_the_busy_and_the_recent_have_timed_readings() {
        assert_eq!(interval(false, 3, 1.0, 1.0), LONGEST_INTERVAL);
        assert_eq!(interval(false, 3, 0.0, 0.5), SHORTEST_INTERVAL);
    }
}
