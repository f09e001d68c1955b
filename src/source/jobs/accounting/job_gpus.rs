//! The GPUs of one job: those that it holds, and those that it has held.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::metric::{MetricId, Value};
use crate::source::jobs::discovery::gpus::{GpuUse, HeldGpu};
use crate::source::jobs::metrics;

/// The GPUs of a job's whole life, by index.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct GpuHistory {
    held: BTreeSet<u32>,
    reserved: BTreeSet<u32>,
    opened: BTreeSet<u32>,
    /// The GPUs whose processes could be listed. Of any other it is not known whether the job
    /// opened it.
    listed: BTreeSet<u32>,
    /// The most GPU memory that the job has been seen to hold, in MiB.
    pub memory_peak: Option<u64>,
}

impl GpuHistory {
    pub fn record(&mut self, gpu: &HeldGpu, is_listed: bool) {
        self.held.insert(gpu.index);
        self.reserved.extend(gpu.is_reserved.then_some(gpu.index));
        self.opened.extend(gpu.has_process.then_some(gpu.index));
        self.listed.extend((is_listed || gpu.has_process).then_some(gpu.index));
    }
}

fn gpu_names(indices: impl Iterator<Item = u32>) -> Value {
    indices.map(|index| format!("gpu{index}")).collect::<Vec<_>>().join(",").into()
}

/// What is serialized is what must outlast a restart of the agent.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct JobGpus {
    #[serde(skip)]
    pub now: GpuUse,
    /// The history is `None` until the GPUs have first been read.
    pub history: Option<GpuHistory>,
}

impl JobGpus {
    /// The metrics that are described here.
    pub const METRICS: [MetricId; 7] = [
        metrics::GPU_LIST,
        metrics::GPU_COUNT,
        metrics::GPU_RESERVED,
        metrics::GPU_OPENED,
        metrics::GPU_MEMORY_PEAK,
        metrics::GPU_GRANTED,
        metrics::GPU_MIG,
    ];

    /// The instance ids of the GPUs that the job holds.
    pub fn instances(&self) -> impl Iterator<Item = u32> {
        self.now.gpus.iter().map(|gpu| gpu.instance)
    }

    pub fn has_held_any(&self) -> bool {
        self.history.as_ref().is_some_and(|history| !history.held.is_empty())
    }

    pub fn describe(&self, id: MetricId) -> Option<Value> {
        let (gpus, history) = (&self.now.gpus, self.history.as_ref());
        Some(match id {
            metrics::GPU_LIST => gpu_names(gpus.iter().map(|gpu| gpu.index)),
            metrics::GPU_COUNT => (gpus.len() as u64).into(),
            metrics::GPU_RESERVED => {
                gpu_names(gpus.iter().filter(|gpu| gpu.is_reserved).map(|gpu| gpu.index))
            }
            metrics::GPU_OPENED => {
                gpu_names(history.filter(|all| all.listed == all.held)?.opened.iter().copied())
            }
            metrics::GPU_MEMORY_PEAK => history?.memory_peak?.into(),
            _ => return None,
        })
    }

    /// As [`Self::describe`], for all the GPUs that the job has ever held.
    pub fn describe_ended(&self, id: MetricId) -> Option<Value> {
        let history = self.history.as_ref();
        Some(match id {
            metrics::GPU_LIST => gpu_names(history?.held.iter().copied()),
            metrics::GPU_COUNT => (history?.held.len() as u64).into(),
            metrics::GPU_RESERVED => gpu_names(history?.reserved.iter().copied()),
            _ => return self.describe(id),
        })
    }
}
