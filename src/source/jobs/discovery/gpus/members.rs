//! Finds the job of each process on a GPU, without reading every job's cgroups for it.

use std::collections::BTreeSet;

use rustc_hash::{FxHashMap, FxHashSet};

use super::devices::number;
use crate::metric::Instance;
use crate::source::gpu::for_jobs::PID_LABEL;
use crate::source::jobs::discovery::cgroup::{self, MOUNTS};
use crate::source::jobs::discovery::job::TrackedJob;
use crate::source::jobs::discovery::tracker::{JobId, Tracker};

struct GpuProcess {
    pid: u32,
    /// The text of `/proc/PID/cgroup`, if that tells the process's cgroups.
    memberships: Option<String>,
    job: Option<JobId>,
}

impl GpuProcess {
    fn new(pid: u32) -> Self {
        Self { pid, memberships: read_memberships(pid), job: None }
    }

    /// Whether the process is still where it was found. One that has exited counts as being so.
    fn is_in_place(&self, tracker: &Tracker, inspected: &BTreeSet<JobId>) -> bool {
        let is_in_job = |id| match tracker.entries.get(&id) {
            Some(job) => !inspected.contains(&id) || membership_test(job)(self),
            None => false,
        };
        let has_moved =
            || read_memberships(self.pid).is_some_and(|now| Some(now) != self.memberships);
        self.job.is_none_or(is_in_job) && (inspected.is_empty() || !has_moved())
    }
}

fn read_memberships(pid: u32) -> Option<String> {
    let bytes = std::fs::read(format!("/proc/{pid}/cgroup")).ok()?;
    // Such a path leads out of the agent's cgroup namespace, and so names no directory.
    Some(String::from_utf8_lossy(&bytes).into_owned()).filter(|text| !text.contains(":/.."))
}

/// Tells whether processes are in a job. It reads the job's cgroups only if it must, and only once.
fn membership_test(job: &TrackedJob) -> impl FnMut(&GpuProcess) -> bool {
    // `/proc/PID/cgroup` does not tell where a hierarchy is mounted, unless that is as usual.
    let is_usual = job.cgroups.directories.first().is_some_and(|it| it.path.starts_with(MOUNTS));
    let name = job.info.cgroup.rsplit('/').next().unwrap_or_default();
    let mut members: Option<FxHashSet<u32>> = None;
    move |process| match &process.memberships {
        Some(text) if is_usual => {
            text.contains(name) && cgroup::holds_process(&job.info.cgroup, text)
        }
        _ => {
            let list = || cgroup::processes(&job.cgroups).map(|(pid, _)| pid).collect();
            members.get_or_insert_with(list).contains(&process.pid)
        }
    }
}

#[derive(Default)]
pub struct ProcessJobs {
    /// The processes by their instance ids in `hwperf.gpu.proc`.
    processes: FxHashMap<u32, GpuProcess>,
    /// The jobs whose cgroups may have changed since the last update.
    inspected: BTreeSet<JobId>,
}

impl ProcessJobs {
    pub fn job_of(&self, process: &Instance) -> Option<JobId> {
        self.processes.get(&process.id)?.job
    }

    pub fn note_inspected(&mut self, jobs: &BTreeSet<JobId>) {
        if !self.processes.is_empty() {
            self.inspected.extend(jobs);
        }
    }

    /// Follows the listed processes. A new one is looked for in all jobs, and one that was in none
    /// only in those that have been inspected since.
    pub fn update(&mut self, listed: &[Instance], tracker: &Tracker) {
        let Self { processes: mut before, inspected } = std::mem::take(self);
        let mut has_new = false;
        for instance in listed {
            let Some(pid) = number(instance, PID_LABEL) else { continue };
            let known = before.remove(&instance.id);
            let known = known.filter(|process| process.is_in_place(tracker, &inspected));
            has_new |= known.is_none();
            self.processes.insert(instance.id, known.unwrap_or_else(|| GpuProcess::new(pid)));
        }
        match has_new {
            true => self.search(tracker.entries.iter()),
            false => self.search(inspected.iter().flat_map(|id| tracker.entries.get_key_value(id))),
        }
    }

    fn search<'a>(&mut self, jobs: impl Iterator<Item = (&'a JobId, &'a TrackedJob)>) {
        let mut sought: Vec<_> = self.processes.values_mut().filter(|p| p.job.is_none()).collect();
        let mut jobs = jobs.filter(|(_, job)| job.is_inspected);
        while !sought.is_empty()
            && let Some((&id, job)) = jobs.next()
        {
            let mut is_member = membership_test(job);
            let members = sought.extract_if(.., |process| is_member(process));
            members.for_each(|process| process.job = Some(id));
        }
    }
}
