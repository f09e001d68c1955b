//! The kinds of entity that have values, and how PMIDs and instance domains follow from them.
//!
//! Each kind has 32 clusters from `64 + 32 * kind`: eight for each [`MetricVariant`], which leaves
//! room for field ids up to 8191. Metrics that are not fields have the clusters from 1000.

use crate::metric::{Indom, MetricId};

const FIRST_CLUSTER: u32 = 64;
const KIND_CLUSTERS: u32 = 32;
const VARIANT_CLUSTERS: u32 = 8;
pub const HIGHEST_FIELD: u16 = (VARIANT_CLUSTERS * 1024 - 1) as u16;

/// The numbers are part of every PMID and instance domain.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum EntityKind {
    Gpu = 0,
    GpuInstance = 1,
    ComputeInstance = 2,
    Link = 3,
    Switch = 4,
    SwitchPort = 5,
    Cpu = 6,
    Core = 7,
    Adapter = 8,
    Vgpu = 9,
    /// Two GPUs, in one direction.
    Pair = 10,
    /// The node as a whole, without instances.
    System = 11,
}

/// One of the metrics that a field gives rise to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MetricVariant {
    Value = 0,
    /// The counter that accumulates a gauge.
    Total = 1,
    RawNumber = 2,
    RawText = 3,
}

impl EntityKind {
    pub const WITH_INSTANCES: [Self; 11] = [
        Self::Gpu,
        Self::GpuInstance,
        Self::ComputeInstance,
        Self::Link,
        Self::Switch,
        Self::SwitchPort,
        Self::Cpu,
        Self::Core,
        Self::Adapter,
        Self::Vgpu,
        Self::Pair,
    ];

    /// The kinds that a word in the field table's entity column stands for.
    pub fn served_for(word: &str) -> Option<&'static [Self]> {
        Some(match word {
            "system" => &[Self::System],
            "gpu" => &[Self::Gpu],
            "gi" => &[Self::Gpu, Self::GpuInstance],
            "ci" => &[Self::Gpu, Self::GpuInstance, Self::ComputeInstance],
            "link" => &[Self::Link],
            "switch" => &[Self::Switch],
            "port" => &[Self::SwitchPort],
            "cpu" => &[Self::Cpu],
            "core" => &[Self::Cpu, Self::Core],
            "nic" => &[Self::Adapter],
            "vgpu" => &[Self::Vgpu],
            _ => return None,
        })
    }

    /// The start of its metrics' names.
    pub fn prefix(self) -> &'static str {
        self.prefix_and_noun().0
    }

    /// What help and messages call one such entity.
    pub fn noun(self) -> &'static str {
        self.prefix_and_noun().1
    }

    fn prefix_and_noun(self) -> (&'static str, &'static str) {
        match self {
            Self::Gpu => ("hwperf.gpu", "GPU"),
            Self::GpuInstance => ("hwperf.mig", "MIG GPU instance"),
            Self::ComputeInstance => ("hwperf.mig.compute", "MIG compute instance"),
            Self::Link => ("hwperf.nvlink", "NVLink"),
            Self::Switch => ("hwperf.nvswitch", "NVSwitch"),
            Self::SwitchPort => ("hwperf.nvswitch.port", "NVSwitch port"),
            Self::Cpu => ("hwperf.dcgm.cpu", "NVIDIA CPU"),
            Self::Core => ("hwperf.dcgm.core", "core"),
            Self::Adapter => ("hwperf.dcgm.connectx", "ConnectX adapter"),
            Self::Vgpu => ("hwperf.vgpu", "vGPU"),
            Self::Pair => ("hwperf.gpu.topology", "pair of GPUs"),
            Self::System => ("hwperf.gpu.system", "node"),
        }
    }

    pub fn is_mig(self) -> bool {
        matches!(self, Self::GpuInstance | Self::ComputeInstance)
    }

    pub const fn indom(self) -> Indom {
        Indom(32 + self as u32)
    }

    pub const fn metric(self, variant: MetricVariant, field: u16) -> MetricId {
        let first = FIRST_CLUSTER + self as u32 * KIND_CLUSTERS + variant as u32 * VARIANT_CLUSTERS;
        MetricId::from_bits((first << 10) + field as u32)
    }
}

/// The field that a metric comes from, if any.
pub fn field_of(id: MetricId) -> Option<u16> {
    let offset = id.cluster().checked_sub(FIRST_CLUSTER)?;
    (offset / KIND_CLUSTERS <= EntityKind::System as u32)
        .then(|| ((offset % VARIANT_CLUSTERS) << 10 | id.item()) as u16)
}

/// Whether a metric of a field is the counter that accumulates it.
pub fn is_total_variant(id: MetricId) -> bool {
    let variant = id.cluster().wrapping_sub(FIRST_CLUSTER) % KIND_CLUSTERS / VARIANT_CLUSTERS;
    field_of(id).is_some() && variant == MetricVariant::Total as u32
}
