//! Works out which jobs hold which GPUs, from their processes and from the mapping directory.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::cgroup;
use super::mapping::GpuAssignment;
use super::tracker::{JobId, Tracker};
use crate::metric::Instance;
use crate::source::gpu::for_jobs::{GPU_INSTANCE_LABEL, GPU_LABEL, GPUS, PID_LABEL, PROCESSES};
use crate::source::{Source, State};

/// One of the GPUs that a job holds.
#[derive(Clone, Debug, PartialEq)]
pub struct HeldGpu {
    pub index: u32,
    pub instance: u32,
    /// The job has a MIG instance, not the board.
    pub is_partial: bool,
    /// The mapping directory gives it to the job.
    pub is_reserved: bool,
    pub has_process: bool,
}

/// A GPU, or one of its MIG instances.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct HeldDevice {
    pub gpu: u32,
    pub gpu_instance: Option<u32>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct GpuUse {
    pub devices: BTreeSet<HeldDevice>,
    pub gpus: Vec<HeldGpu>,
    /// The job's processes on GPUs, as instance ids of `hwperf.gpu.proc`.
    pub processes: Vec<u32>,
}

pub struct GpuUsers {
    gpu: Arc<dyn Source>,
    /// The job of each instance of `hwperf.gpu.proc`, if it is in one.
    process_jobs: FxHashMap<u32, Option<JobId>>,
    pub assignments: Vec<GpuAssignment>,
}

fn number(instance: &Instance, label: &str) -> Option<u32> {
    instance.label_value(label)?.as_u64()?.try_into().ok()
}

impl GpuUsers {
    pub fn new(gpu: Arc<dyn Source>) -> Self {
        Self { gpu, process_jobs: FxHashMap::default(), assignments: Vec::new() }
    }

    /// Forgets which job each GPU process is in. Call it when jobs have changed, or when processes
    /// may have moved between them.
    pub fn forget_process_jobs(&mut self) {
        self.process_jobs.clear();
    }

    /// The GPUs that each job holds, or `None` if there are no GPUs to be read.
    pub fn find(&mut self, tracker: &Tracker) -> Option<BTreeMap<JobId, GpuUse>> {
        if !matches!(self.gpu.health().state, State::Ok | State::Degraded | State::Released) {
            return None;
        }
        let (gpus, processes) = (self.gpu.instances(GPUS), self.gpu.instances(PROCESSES));
        self.find_process_jobs(&processes, tracker);

        let mut uses: BTreeMap<JobId, GpuUse> = BTreeMap::new();
        let held = |index, is_partial, is_reserved: bool| {
            let gpu = gpus.iter().find(|gpu| number(gpu, GPU_LABEL) == Some(index))?;
            Some(HeldGpu {
                index,
                instance: gpu.id,
                is_partial,
                is_reserved,
                has_process: !is_reserved,
            })
        };
        for process in &processes {
            let Some(&Some(job)) = self.process_jobs.get(&process.id) else { continue };
            let gpu_instance = number(process, GPU_INSTANCE_LABEL);
            let is_partial = gpu_instance.is_some();
            let used = uses.entry(job).or_default();
            used.processes.push(process.id);
            used.devices
                .extend(number(process, GPU_LABEL).map(|gpu| HeldDevice { gpu, gpu_instance }));
            used.gpus.extend(
                number(process, GPU_LABEL).and_then(|index| held(index, is_partial, false)),
            );
        }
        for assignment in &self.assignments {
            for (&job, entry) in &tracker.entries {
                if entry.is_named_in(assignment) && !entry.info.is_abandoned {
                    let GpuAssignment { gpu, gpu_instance, .. } = *assignment;
                    let used = uses.entry(job).or_default();
                    if let Some(held) = held(gpu, gpu_instance.is_some(), true) {
                        used.gpus.push(held);
                        used.devices.insert(HeldDevice { gpu, gpu_instance });
                    }
                }
            }
        }
        for used in uses.values_mut() {
            used.gpus.sort_by_key(|gpu| gpu.index);
            used.gpus.dedup_by(|other, kept| {
                let is_same = other.index == kept.index;
                if is_same {
                    kept.is_partial &= other.is_partial;
                    kept.is_reserved |= other.is_reserved;
                    kept.has_process |= other.has_process;
                }
                is_same
            });
        }
        Some(uses)
    }

    /// Finds the job of each GPU process. The cgroups are walked only if one of the processes is
    /// new.
    fn find_process_jobs(&mut self, processes: &[Instance], tracker: &Tracker) {
        let before = std::mem::take(&mut self.process_jobs);
        let mut sought: FxHashMap<u32, Vec<u32>> = FxHashMap::default();
        for process in processes {
            let known = before.get(&process.id);
            self.process_jobs.insert(process.id, known.copied().flatten());
            if let (None, Some(pid)) = (known, number(process, PID_LABEL)) {
                sought.entry(pid).or_default().push(process.id);
            }
        }
        let mut members = (tracker.entries.iter()).flat_map(|(&job, entry)| {
            cgroup::processes(&entry.cgroups).map(move |(pid, _)| (pid, job))
        });
        while !sought.is_empty()
            && let Some((pid, job)) = members.next()
        {
            self.process_jobs
                .extend(sought.remove(&pid).into_iter().flatten().map(|id| (id, Some(job))));
        }
    }
}
