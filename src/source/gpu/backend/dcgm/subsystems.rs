//! The subsystems that DCGM's health checks cover.

use super::constants::*;
use crate::source::gpu::fields::entity_kind::EntityKind;

/// The subsystems of a kind of device, each with its name in instances and its bit in DCGM. The
/// first one takes the incidents that fit no other.
pub fn subsystems(kind: EntityKind) -> &'static [(&'static str, u32)] {
    match kind {
        EntityKind::Gpu => &[
            ("general", 0),
            ("pcie", DCGM_HEALTH_WATCH_PCIE),
            ("nvlink", DCGM_HEALTH_WATCH_NVLINK),
            ("memory", DCGM_HEALTH_WATCH_MEM),
            ("inforom", DCGM_HEALTH_WATCH_INFOROM),
            ("thermal", DCGM_HEALTH_WATCH_THERMAL),
            ("power", DCGM_HEALTH_WATCH_POWER),
            ("driver", DCGM_HEALTH_WATCH_DRIVER),
        ],
        EntityKind::Switch => &[
            ("non_fatal", DCGM_HEALTH_WATCH_NVSWITCH_NONFATAL),
            ("fatal", DCGM_HEALTH_WATCH_NVSWITCH_FATAL),
        ],
        _ => &[],
    }
}

/// The bits to ask DCGM to check.
pub fn watched_bits() -> u32 {
    [EntityKind::Gpu, EntityKind::Switch]
        .into_iter()
        .flat_map(subsystems)
        .map(|system| system.1)
        .sum()
}
