//! The node's GPUs and MIG instances, and the names that lead to them.

use std::collections::BTreeSet;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::metric::Instance;
use crate::slurm::gpus::GpuName;
use crate::source::Source;
use crate::source::gpu::Gpu;
use crate::source::gpu::for_jobs::{GPU_INSTANCE_LABEL, GPU_LABEL, GPUS, MigIdentity};

/// A GPU by its index, or one of its MIG instances.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Device {
    pub gpu: u32,
    pub gpu_instance: Option<u32>,
}

pub type Devices = BTreeSet<Device>;

impl Device {
    /// The device that an instance of `hwperf.gpu.proc` runs on.
    pub fn of_process(process: &Instance) -> Option<Self> {
        let gpu_instance = number(process, GPU_INSTANCE_LABEL);
        Some(Self { gpu: number(process, GPU_LABEL)?, gpu_instance })
    }

    /// Whether this is one of `devices`, or a part of one, or has one as a part.
    pub fn overlaps(self, devices: &Devices) -> bool {
        let is_apart =
            |other: &Self| self.gpu_instance.zip(other.gpu_instance).is_some_and(|(a, b)| a != b);
        devices.iter().any(|other| other.gpu == self.gpu && !is_apart(other))
    }
}

/// Writes the device's instance name.
impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "gpu{}", self.gpu)?;
        self.gpu_instance.map_or(Ok(()), |id| write!(f, ".gi{id}"))
    }
}

/// The instance names, with commas between them.
pub fn names<'a>(devices: impl IntoIterator<Item = &'a Device>) -> String {
    devices.into_iter().map(Device::to_string).collect::<Vec<_>>().join(",")
}

pub fn number(instance: &Instance, label: &str) -> Option<u32> {
    instance.label_value(label)?.as_u64()?.try_into().ok()
}

/// What the GPU source has found.
pub struct NodeGpus {
    boards: Vec<Instance>,
    mig: Vec<MigIdentity>,
}

impl NodeGpus {
    pub fn of(gpu: &Gpu) -> Self {
        Self { boards: gpu.instances(GPUS), mig: gpu.mig_identities() }
    }

    pub fn is_empty(&self) -> bool {
        self.boards.is_empty()
    }

    /// The instance id of the GPU with this index.
    pub fn instance_id(&self, index: u32) -> Option<u32> {
        Some(self.board(GPU_LABEL, index)?.id)
    }

    pub fn find(&self, name: &GpuName) -> Option<Device> {
        let (board, gpu_instance) = match *name {
            GpuName::Index(index) => (self.board(GPU_LABEL, index), None),
            GpuName::Minor(minor) => (self.board("minor", minor), None),
            GpuName::Mig { minor, gpu_instance } => {
                (self.board("minor", minor), Some(gpu_instance))
            }
            GpuName::Number(both) => {
                let agrees = |board: &&Instance| number(board, "minor").is_none_or(|it| it == both);
                (self.board(GPU_LABEL, both).filter(agrees), None)
            }
            GpuName::Uuid(ref uuid) => self.find_uuid(uuid)?,
            GpuName::Others => return None,
        };
        Some(Device { gpu: number(board?, GPU_LABEL)?, gpu_instance })
    }

    fn find_uuid(&self, uuid: &str) -> Option<(Option<&Instance>, Option<u32>)> {
        if let Some(mig) = self.mig.iter().find(|mig| mig.uuid == uuid) {
            return Some((
                self.boards.iter().find(|gpu| gpu.id == mig.gpu),
                Some(mig.gpu_instance),
            ));
        }
        // Before driver 470, a MIG instance was called `MIG-UUID/GI/CI`, with its board's UUID.
        let mut parts = uuid.strip_prefix("MIG-").unwrap_or(uuid).split('/');
        Some((self.board("uuid", parts.next()?), parts.next().map(str::parse).transpose().ok()?))
    }

    fn board(&self, label: &str, value: impl Into<serde_json::Value>) -> Option<&Instance> {
        let value = value.into();
        self.boards.iter().find(|board| board.label_value(label) == Some(&value))
    }
}
