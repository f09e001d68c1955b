//! A GPU's health from the faults that NVML shows, by the limits of DCGM's health checks.

use std::collections::{BTreeMap, BTreeSet};

use crate::source::gpu::backend::{FAILURE, Incident, WARNING};
use crate::source::gpu::fields::id::*;
use crate::source::nvml::constants::*;

/// The fields that are read for the checks, whether they are selected or not.
pub const FIELDS: [u16; 10] = [
    DCGM_FI_DEV_THERMAL_VIOLATION,
    DCGM_FI_DEV_ECC_DBE_VOL_TOTAL,
    DCGM_FI_DEV_PAGE_RETIRED_SBE_TOTAL,
    DCGM_FI_DEV_PAGE_RETIRED_DBE_TOTAL,
    DCGM_FI_DEV_PAGE_RETIRED_PENDING,
    DCGM_FI_DEV_ROW_REMAP_UNCORRECTABLE_TOTAL,
    DCGM_FI_DEV_ROW_REMAP_FAILED,
    DCGM_FI_DEV_ROW_REMAP_PENDING,
    DCGM_FI_DEV_MEMORY_UNREPAIRABLE,
    DCGM_FI_DEV_GPU_RECOVERY_ACTION,
];
const MOST_RETIRED_PAGES: u64 = 63;
const MOST_UNCORRECTABLE_ROWS: u64 = 512;
/// The XIDs that DCGM counts as failures, and those of the memory that it warns of. It also warns
/// of XIDs that a faulty program causes, such as 31 and 43, which say nothing about the GPU.
const FAILURE_XIDS: [u64; 8] = [48, 64, 74, 79, 95, 119, 120, 140];
const WARNING_XIDS: [u64; 2] = [63, 94];

/// What has been seen of one GPU since the driver was opened. A reset cannot fall in that time.
#[derive(Default)]
pub struct GpuHealth {
    values: BTreeMap<u16, u64>,
    /// Whether the time spent throttled by heat grew between its last two readings.
    is_throttled: bool,
    xids: BTreeSet<u64>,
    /// A card whose links have no bridge reports them all as down, which is no fault.
    has_had_link: bool,
    links_down: usize,
}

impl GpuHealth {
    /// Takes a reading of one of the [`FIELDS`].
    pub fn note_value(&mut self, field: u16, value: u64) {
        let before = self.values.insert(field, value);
        if field == DCGM_FI_DEV_THERMAL_VIOLATION {
            self.is_throttled = before.is_some_and(|before| value > before);
        }
    }

    pub fn note_xid(&mut self, code: u64) {
        if FAILURE_XIDS.contains(&code) || WARNING_XIDS.contains(&code) {
            self.xids.insert(code);
        }
    }

    pub fn note_links(&mut self, up: usize, down: usize) {
        self.has_had_link |= up > 0;
        self.links_down = down;
    }

    /// `gpu` is the GPU's index in the inventory. Each message goes on from the GPU's name.
    pub fn incidents(&self, gpu: usize) -> impl Iterator<Item = Incident> {
        let value = |field| self.values.get(&field).copied().unwrap_or(0);
        let retired = value(DCGM_FI_DEV_PAGE_RETIRED_SBE_TOTAL)
            .saturating_add(value(DCGM_FI_DEV_PAGE_RETIRED_DBE_TOTAL));
        let pending =
            value(DCGM_FI_DEV_PAGE_RETIRED_PENDING) | value(DCGM_FI_DEV_ROW_REMAP_PENDING);
        let rows = value(DCGM_FI_DEV_ROW_REMAP_UNCORRECTABLE_TOTAL);
        let action = value(DCGM_FI_DEV_GPU_RECOVERY_ACTION);
        let is_reset =
            [NVML_GPU_RECOVERY_ACTION_GPU_RESET, NVML_GPU_RECOVERY_ACTION_DRAIN_AND_RESET]
                .contains(&action);
        let checks = [
            (is_reset, FAILURE, "must be reset, says the driver"),
            (action == NVML_GPU_RECOVERY_ACTION_NODE_REBOOT, FAILURE, "needs a reboot of the node"),
            (
                action == NVML_GPU_RECOVERY_ACTION_DRAIN_P2P,
                WARNING,
                "needs its peer traffic drained",
            ),
            (value(DCGM_FI_DEV_ROW_REMAP_FAILED) > 0, FAILURE, "has failed to remap a memory row"),
            (value(DCGM_FI_DEV_MEMORY_UNREPAIRABLE) > 0, FAILURE, "has memory beyond repair"),
            (value(DCGM_FI_DEV_ECC_DBE_VOL_TOTAL) > 0, FAILURE, "has uncorrected memory errors"),
            (retired >= MOST_RETIRED_PAGES, FAILURE, "has retired too many memory pages"),
            (rows >= MOST_UNCORRECTABLE_ROWS, WARNING, "has remapped too many memory rows"),
            (pending > 0, WARNING, "has faulty memory that the next reset will replace"),
            (self.has_had_link && self.links_down > 0, FAILURE, "has an NVLink that is down"),
            (self.is_throttled, WARNING, "is being throttled by heat"),
        ];
        let of_xid = move |code| {
            let severity = if FAILURE_XIDS.contains(code) { FAILURE } else { WARNING };
            Incident::of_gpu(gpu, severity, format!("has had an XID {code}"))
        };
        let found = checks.into_iter().filter(|check| check.0);
        let found = found.map(move |(_, severity, text)| Incident::of_gpu(gpu, severity, text));
        found.chain(self.xids.iter().map(of_xid))
    }
}
