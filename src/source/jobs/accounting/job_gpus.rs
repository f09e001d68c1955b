//! The GPUs of one job: those that it holds, and those that it has held.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::metric::{MetricId, Value};
use crate::slurm::facts::Facts;
use crate::slurm::gpus::GpuName;
use crate::source::jobs::discovery::gpus::devices::{self, Device, Devices};
use crate::source::jobs::discovery::gpus::{GpuPast, GpuUse};
use crate::source::jobs::metrics;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct GpuHistory {
    pub past: GpuPast,
    /// The indices of the GPUs whose processes could be listed while the job held them. Of any
    /// other it is not known whether the job opened it.
    pub listed: BTreeSet<u32>,
    /// The most GPU memory that the job has been seen to hold, in MiB.
    pub memory_peak: Option<u64>,
}

impl GpuHistory {
    fn held(&self) -> Devices {
        &self.past.reserved | &self.past.opened
    }

    fn opened(&self) -> Option<Devices> {
        let opened = boards(&self.past.opened);
        let is_known = |board: &Device| self.listed.contains(&board.gpu) || opened.contains(board);
        boards(&self.past.reserved).iter().all(is_known).then_some(opened)
    }
}

/// The boards that these devices are, or are parts of.
fn boards(devices: &Devices) -> Devices {
    devices.iter().map(|device| Device { gpu_instance: None, ..*device }).collect()
}

fn names(devices: &Devices) -> Value {
    devices::names(devices).into()
}

fn mig_names(devices: &Devices) -> Option<Value> {
    let names = devices::names(devices.iter().filter(|device| device.gpu_instance.is_some()));
    (!names.is_empty()).then(|| names.into())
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
        self.history.as_ref().is_some_and(|history| !history.held().is_empty())
    }

    pub fn describe(&self, id: MetricId, facts: &Facts) -> Option<Value> {
        let (now, history) = (&self.now, self.history.as_ref());
        Some(match id {
            metrics::GPU_LIST => names(&boards(&now.devices)),
            metrics::GPU_COUNT => (boards(&now.devices).len() as u64).into(),
            metrics::GPU_RESERVED => {
                let reserved = now.gpus.iter().filter(|gpu| gpu.is_reserved);
                names(&reserved.map(|gpu| Device { gpu: gpu.index, gpu_instance: None }).collect())
            }
            metrics::GPU_MIG => mig_names(&now.devices)?,
            metrics::GPU_OPENED => names(&history?.opened()?),
            metrics::GPU_MEMORY_PEAK => history?.memory_peak?.into(),
            metrics::GPU_GRANTED => (self.granted(facts)? as u64).into(),
            _ => return None,
        })
    }

    /// As [`Self::describe`], for all the GPUs that the job has ever held.
    pub fn describe_ended(&self, id: MetricId, facts: &Facts) -> Option<Value> {
        let history = self.history.as_ref();
        Some(match id {
            metrics::GPU_LIST => names(&boards(&history?.held())),
            metrics::GPU_COUNT => (boards(&history?.held()).len() as u64).into(),
            metrics::GPU_RESERVED => names(&boards(&history?.past.reserved)),
            metrics::GPU_MIG => mig_names(&history?.held())?,
            _ => return self.describe(id, facts),
        })
    }

    /// The scheduler is taken at its word if that was never set beside the GPUs: for a job that was
    /// given none, or on a node whose GPUs are not read.
    fn granted(&self, facts: &Facts) -> Option<usize> {
        match self.history.as_ref().and_then(|history| history.past.granted) {
            Some((_, count)) => count,
            None => {
                facts.gpus.as_ref().filter(|gpus| !gpus.contains(&GpuName::Others)).map(Vec::len)
            }
        }
    }
}
