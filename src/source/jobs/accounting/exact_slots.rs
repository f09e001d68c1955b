//! Decides which jobs get counters of their own, and opens them.

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use super::exact::ExactCounters;
use crate::os::cpulist::CpuList;
use crate::os::sysroot::Sysroot;
use crate::source::jobs::discovery::cgroup;
use crate::source::jobs::discovery::tracker::{JobId, TrackedJob, Tracker};
use crate::source::perf::{CgroupCounters, CgroupPlan};

/// For how long a new job may lack a cgroup that perf can count in. Under cgroup v1, a job's
/// directories appear one hierarchy at a time.
const HIERARCHY_WAIT: Duration = Duration::from_millis(700);

enum ExactSlot {
    Reserved,
    Open(CgroupPlan, Option<CpuList>),
    /// The job is charged by cpuset, for this reason. It is not tried again when there is room, so
    /// that its totals do not mix the two ways of counting.
    Refused(String),
}

#[derive(Default)]
pub struct ExactSlots {
    /// The most jobs that may have counters of their own. It is 0 unless `jobs.exact` is set.
    limit: usize,
    by_job: BTreeMap<JobId, ExactSlot>,
}

impl ExactSlots {
    /// Gives each new job a slot or a refusal, and notes it in the job's info.
    pub fn assign(&mut self, tracker: &mut Tracker, limit: usize) {
        if std::mem::replace(&mut self.limit, limit) != limit {
            let mut room = 0..limit;
            self.by_job
                .retain(|_, slot| !matches!(slot, ExactSlot::Refused(_)) && room.next().is_some());
        }
        self.by_job.retain(|id, _| tracker.entries.contains_key(id));
        let mut taken =
            self.by_job.values().filter(|slot| !matches!(slot, ExactSlot::Refused(_))).count();
        for (&id, entry) in &mut tracker.entries {
            let admit = || {
                if taken >= limit {
                    return ExactSlot::Refused(format!("jobs.max_exact allows {limit} at a time"));
                }
                taken += 1;
                ExactSlot::Reserved
            };
            entry.info.is_exact = limit > 0
                && !matches!(self.by_job.entry(id).or_insert_with(admit), ExactSlot::Refused(_));
        }
    }

    /// The jobs whose counters are not open, or are open for other events or CPUs.
    pub fn due(&self, tracker: &Tracker, plan: &CgroupPlan) -> Vec<JobId> {
        let is_due = |(id, entry): &(&JobId, &TrackedJob)| match self.by_job.get(id) {
            Some(ExactSlot::Reserved) => true,
            Some(ExactSlot::Open(opened, cpus)) => opened != plan || *cpus != entry.info.cpus,
            _ => false,
        };
        tracker.entries.iter().filter(is_due).map(|(&id, _)| id).collect()
    }

    /// Opens a job's counters, switched off. This can take many milliseconds.
    pub fn open(
        &mut self,
        id: JobId,
        entry: &TrackedJob,
        plan: &CgroupPlan,
        sysroot: &Sysroot,
    ) -> Option<ExactCounters> {
        let (mut counters, cpus) = (CgroupCounters::default(), &entry.info.cpus);
        let opened = match cgroup::open_for_perf(&entry.cgroups, sysroot) {
            Err(_) if Instant::now() < entry.appeared + HIERARCHY_WAIT => return None,
            directory => directory
                .and_then(|directory| counters.open(plan, directory.as_fd(), cpus.as_ref())),
        };
        if opened.is_err() && entry.has_changed_directories() {
            return None;
        }
        let is_open = opened.is_ok();
        self.by_job.insert(
            id,
            opened
                .map_or_else(ExactSlot::Refused, |()| ExactSlot::Open(plan.clone(), cpus.clone())),
        );
        is_open.then(|| ExactCounters::new(counters))
    }

    pub fn refusals(&self) -> impl Iterator<Item = (JobId, &str)> {
        self.by_job.iter().filter_map(|(&id, slot)| match slot {
            ExactSlot::Refused(reason) => Some((id, reason.as_str())),
            _ => None,
        })
    }
}
