//! How much one round of readings takes in.

use super::id::*;
use super::{DcgmField, SampleRate, is_profiling};
use crate::metric::Semantics;

/// The sizes of a round. Each size also reads what the smaller ones do. The times are the CPU time
/// that an H100's driver takes for each GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Round {
    /// Reads the gauges that the driver has at hand, and XIDs, in 0.2 ms.
    Gauges,
    /// Adds GPM and what the driver forgets in time, its ring of loads and processes, in 2 to 5 ms.
    Loads,
    /// Adds energy, in 2.6 ms. Busy time is published only now, so that one time divides both.
    Totals,
    /// Adds the throttle times, in 3.3 ms, and the slow fields if they are due.
    All,
}

impl Round {
    /// The smallest round in which NVML is asked for a field.
    pub fn of(field: &DcgmField) -> Self {
        match field.id {
            DCGM_FI_DEV_XID_ERROR => Self::Gauges,
            DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION => Self::Totals,
            id if is_profiling(id) => Self::Loads,
            _ if field.rate != SampleRate::Fast => Self::All,
            _ if field.unit.semantics == Semantics::Counter => Self::All,
            DCGM_FI_DEV_MEMORY_TEMP_CELSIUS => Self::Loads,
            _ if field.unit.name == "link_rate" => Self::Loads,
            _ => Self::Gauges,
        }
    }
}
