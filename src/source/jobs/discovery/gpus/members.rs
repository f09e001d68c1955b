//! Finds the job of each process on a GPU, without reading every job's cgroups for it.

use rustc_hash::{FxHashMap, FxHashSet};

use super::devices::number;
use crate::metric::Instance;
use crate::source::gpu::for_jobs::PID_LABEL;
use crate::source::jobs::discovery::cgroup::{self, MOUNTS};
use crate::source::jobs::discovery::tracker::{JobId, Tracker};

struct GpuProcess {
    pid: u32,
    /// The text of `/proc/PID/cgroup`, if that tells the process's cgroups.
    memberships: Option<String>,
    job: Option<JobId>,
}

#[derive(Default)]
pub struct ProcessJobs {
    /// The processes by their instance ids in `hwperf.gpu.proc`.
    processes: FxHashMap<u32, GpuProcess>,
    /// The jobs in which the processes that have no job have been looked for.
    searched: FxHashSet<JobId>,
}

fn read_memberships(pid: u32) -> Option<String> {
    let bytes = std::fs::read(format!("/proc/{pid}/cgroup")).ok()?;
    // Such a path leads out of the agent's cgroup namespace, and so names no directory.
    Some(String::from_utf8_lossy(&bytes).into_owned()).filter(|text| !text.contains(":/.."))
}

impl ProcessJobs {
    pub fn job_of(&self, process: &Instance) -> Option<JobId> {
        self.processes.get(&process.id)?.job
    }

    /// Follows the listed processes. Unless `have_jobs_changed`, only a new one costs any reading.
    pub fn update(&mut self, listed: &[Instance], tracker: &Tracker, have_jobs_changed: bool) {
        let is_in_place = |process: &GpuProcess| {
            process.job.is_none_or(|job| tracker.entries.contains_key(&job))
                && read_memberships(process.pid).is_none_or(|now| Some(now) == process.memberships)
        };
        let mut before = std::mem::take(&mut self.processes);
        let mut has_new = false;
        for instance in listed {
            let Some(pid) = number(instance, PID_LABEL) else { continue };
            let known = before.remove(&instance.id);
            let known = known.filter(|process| !have_jobs_changed || is_in_place(process));
            has_new |= known.is_none();
            let new = || GpuProcess { pid, memberships: read_memberships(pid), job: None };
            self.processes.insert(instance.id, known.unwrap_or_else(new));
        }
        if has_new {
            self.searched.clear();
        }
        if has_new || have_jobs_changed {
            self.search(tracker);
        }
    }

    /// Looks for the processes that have no job in the jobs that have not been searched.
    fn search(&mut self, tracker: &Tracker) {
        let mut sought: Vec<_> = self.processes.values_mut().filter(|p| p.job.is_none()).collect();
        if self.searched.len() > 2 * tracker.entries.len() {
            self.searched.retain(|job| tracker.entries.contains_key(job));
        }
        for (&job, entry) in &tracker.entries {
            if sought.is_empty() {
                return;
            }
            let directories = &entry.cgroups.directories;
            let Some(first) =
                directories.first().filter(|_| entry.is_inspected && self.searched.insert(job))
            else {
                continue;
            };
            // `/proc/PID/cgroup` does not tell where a hierarchy is mounted, unless it is as usual.
            let is_usual = first.path.starts_with(MOUNTS);
            let mut members: Option<FxHashSet<u32>> = None;
            let list = || cgroup::processes(&entry.cgroups).map(|(pid, _)| pid).collect();
            let is_member = |process: &mut &mut GpuProcess| match &process.memberships {
                Some(text) if is_usual => cgroup::holds_process(&entry.info.cgroup, text),
                _ => members.get_or_insert_with(list).contains(&process.pid),
            };
            sought.extract_if(.., is_member).for_each(|process| process.job = Some(job));
        }
    }
}
