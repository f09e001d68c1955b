//! Decides which jobs get counters of their own, and opens them.

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use super::exact::ExactCounters;
use crate::os::cpulist::CpuList;
use crate::os::sysroot::Sysroot;
use crate::source::jobs::discovery::cgroup;
use crate::source::jobs::discovery::job::TrackedJob;
use crate::source::jobs::discovery::tracker::{JobId, Tracker};
use crate::source::perf::{CgroupCounters, CgroupPlan};

/// For how long a new job may lack a cgroup that perf can count in. Under cgroup v1, a job's
/// directories appear one hierarchy at a time.
const HIERARCHY_WAIT: Duration = Duration::from_millis(700);

/// What a job's counters have been opened for.
struct OpenedFor {
    plan: CgroupPlan,
    cpus: Option<CpuList>,
    cgroup_appeared: Instant,
}

#[derive(Default)]
pub struct ExactSlots {
    /// The most jobs that may have counters of their own. It is 0 unless `jobs.exact` is set.
    limit: usize,
    slots: BTreeMap<JobId, Option<OpenedFor>>,
    /// The jobs that are charged by cpuset, and why. They are not tried again when there is room,
    /// so that their totals do not mix the two ways of counting.
    pub refusals: BTreeMap<JobId, String>,
    /// What the counters that were opened last have no room for.
    shortfall: Option<String>,
}

impl ExactSlots {
    pub fn forget(&mut self, id: JobId) {
        self.slots.remove(&id);
        self.refusals.remove(&id);
    }

    /// Says what the exact jobs are charged by cpuset, if anything.
    pub fn remark(&self) -> Option<String> {
        let shortfall = self.shortfall.as_ref().filter(|_| !self.slots.is_empty())?;
        Some(format!("{shortfall}: an exact job has those by cpuset, while it shares no CPU"))
    }

    /// Gives each new job a slot or a refusal, and notes it in the job's info.
    pub fn assign(&mut self, tracker: &mut Tracker, limit: usize) {
        let mut ids = tracker.changed();
        if std::mem::replace(&mut self.limit, limit) != limit {
            let mut room = 0..limit;
            self.slots.retain(|_, _| room.next().is_some());
            self.refusals.clear();
            ids = tracker.entries.keys().copied().collect();
        }
        for id in ids {
            if limit == 0 || self.slots.contains_key(&id) || self.refusals.contains_key(&id) {
            } else if self.slots.len() < limit {
                self.slots.insert(id, None);
            } else {
                self.refusals.insert(id, format!("jobs.max_exact allows {limit} at a time"));
            }
            tracker
                .entries
                .entry(id)
                .and_modify(|job| job.info.is_exact = self.slots.contains_key(&id));
            tracker.note_change(id);
        }
    }

    /// The jobs whose counters are not open, or are open for other events, CPUs or another cgroup.
    pub fn due(&self, tracker: &Tracker, plan: &CgroupPlan) -> Vec<JobId> {
        let is_due = |(id, opened): &(&JobId, &Option<OpenedFor>)| {
            let job = &tracker.entries[id];
            let fits = |opened: &OpenedFor| {
                (&opened.plan, &opened.cpus, opened.cgroup_appeared)
                    == (plan, &job.info.cpus, job.cgroup_appeared)
            };
            job.has_cgroup() && !opened.as_ref().is_some_and(fits)
        };
        self.slots.iter().filter(is_due).map(|(&id, _)| id).collect()
    }

    /// Opens a job's counters, switched off. This can take many milliseconds.
    pub fn open(
        &mut self,
        id: JobId,
        job: &TrackedJob,
        plan: &CgroupPlan,
        sysroot: &Sysroot,
    ) -> Option<ExactCounters> {
        let (mut counters, cpus) = (CgroupCounters::default(), &job.info.cpus);
        let opened = match cgroup::open_for_perf(&job.cgroups, sysroot) {
            Err(_) if Instant::now() < job.cgroup_appeared + HIERARCHY_WAIT => return None,
            directory => directory
                .and_then(|directory| counters.open(plan, directory.as_fd(), cpus.as_ref())),
        };
        match opened {
            Ok(()) => {
                let (plan, cpus, cgroup_appeared) =
                    (plan.clone(), cpus.clone(), job.cgroup_appeared);
                self.slots.insert(id, Some(OpenedFor { plan, cpus, cgroup_appeared }));
                self.shortfall = counters.shortfall.take();
                return Some(ExactCounters::new(counters));
            }
            Err(_) if job.has_changed_directories() => {}
            Err(reason) => {
                self.slots.remove(&id);
                self.refusals.insert(id, reason);
            }
        }
        None
    }
}
