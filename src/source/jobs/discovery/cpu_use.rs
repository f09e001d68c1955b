//! Decides what depends on the other jobs: whether a job is still being set up, and whether its
//! cgroup has been left behind.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::job::{Announcement, TrackedJob, owner};
use super::tracker::Tracker;
use crate::os::cpulist::CpuList;
use crate::os::sysroot::Sysroot;
use crate::source::jobs::claims::{Claims, JobId};

/// For how long a new job without a process does not claim CPUs that other jobs have. A scheduler
/// makes a cgroup with all its parent's CPUs, and narrows it a moment later.
const SETUP_TIME: Duration = Duration::from_millis(300);
/// A review is put off by this long, so that it serves the jobs that are due at about one time.
const REVIEW_DELAY: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct CpuUse {
    /// The CPUs of all jobs, and those of the jobs that are running a process.
    claimed: Claims,
    in_use: Claims,
    /// Each job's CPUs as they are counted above, and whether they are in use.
    entered: FxHashMap<JobId, (CpuList, bool)>,
    /// The jobs that have no process, and have not been found abandoned.
    empty: BTreeSet<JobId>,
    pub abandoned: BTreeSet<JobId>,
    /// When the empty jobs are next to be judged.
    pub review_at: Option<Instant>,
}

impl CpuUse {
    pub fn forget(&mut self, id: JobId) {
        self.withdraw(id);
        self.empty.remove(&id);
        self.abandoned.remove(&id);
    }

    fn withdraw(&mut self, id: JobId) {
        let Some((cpus, is_in_use)) = self.entered.remove(&id) else { return };
        for cpu in cpus.iter() {
            self.claimed.remove(cpu, id);
            is_in_use.then(|| self.in_use.remove(cpu, id));
        }
    }

    fn enter(&mut self, id: JobId, job: &TrackedJob, now: Instant) {
        let cpus = job.info.cpus.clone().unwrap_or_default();
        let is_in_use = job.occupancy.has_process() && !job.info.is_suspended;
        if is_in_use && cpus.iter().any(|cpu| self.in_use.count(cpu) == 0) {
            self.review_at = Some(now);
        }
        self.withdraw(id);
        for cpu in cpus.iter() {
            self.claimed.add(cpu, id);
            is_in_use.then(|| self.in_use.add(cpu, id));
        }
        self.entered.insert(id, (cpus, is_in_use));
    }

    /// Judges the jobs that have just been inspected, and the empty ones if their case has changed.
    pub fn review(
        &mut self,
        tracker: &mut Tracker,
        inspected: &BTreeSet<JobId>,
        sysroot: &Sysroot,
        now: Instant,
    ) {
        for id in inspected {
            tracker.entries.get(id).inspect(|job| self.enter(*id, job, now));
        }
        let mut judged = inspected.clone();
        if self.review_at.take_if(|at| *at <= now).is_some() {
            judged.extend(&self.empty);
        }
        for id in judged {
            let Some(job) = tracker.entries.get_mut(&id) else { continue };
            if self.judge_occupancy(id, job, now) {
                tracker.note_change(id);
            }
        }
        for id in inspected {
            let Some(job) = tracker.entries.get_mut(id) else { continue };
            let cpus = job.info.cpus.clone().unwrap_or_default();
            job.info.is_being_set_up = job.info.is_being_set_up
                && now < job.cgroup_appeared + SETUP_TIME
                && (cpus.is_empty() || cpus.iter().any(|cpu| self.claimed.count(cpu) > 1))
                && owner::users_processes(&job.cgroups, sysroot).next().is_none();
        }
    }

    /// Takes the CPUs from a cgroup that has been left behind, and says whether this is one.
    fn judge_occupancy(&mut self, id: JobId, job: &mut TrackedJob, now: Instant) -> bool {
        let is_empty = job.has_cgroup() && !job.occupancy.has_process();
        let is_in_use = |cpus: &CpuList| cpus.iter().any(|cpu| self.in_use.count(cpu) > 0);
        job.occupancy.judge(is_empty && job.info.cpus.as_ref().is_some_and(is_in_use), now);
        let is_left_behind = is_empty && job.occupancy.abandoned_since().is_some();
        // A job that the prolog has announced goes on, whatever has become of its cgroup.
        job.info.is_abandoned = is_left_behind && job.announcement == Announcement::None;
        self.empty.remove(&id);
        self.abandoned.remove(&id);
        self.abandoned.extend(job.info.is_abandoned.then_some(id));
        if is_left_behind {
            job.info.cpus = Some(CpuList::default());
            self.enter(id, job, now);
        } else if is_empty {
            self.empty.insert(id);
            let deadline = job.occupancy.deadline(now).map(|deadline| deadline + REVIEW_DELAY);
            self.review_at = self.review_at.into_iter().chain(deadline).min();
        }
        is_left_behind
    }
}
