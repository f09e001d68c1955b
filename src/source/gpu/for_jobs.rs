//! What the jobs source reads, and how it asks for readings.

use std::time::Instant;

use super::Gpu;
pub use super::backend::local::MigIdentity;
pub use super::devices::inventory::{GPU_INSTANCE_LABEL, GPU_LABEL};
use super::fields::entity_kind::{EntityKind, MetricVariant};
use super::fields::id::*;
pub use super::metrics::{ENABLED, GPUS, PROCESS_COUNT, PROCESS_MEMORY, PROCESSES};
pub use super::readings::processes::PID_LABEL;
use crate::metric::MetricId;
use crate::os::waker::Waker;
use crate::source::Fetch;

/// `hwperf.gpu.time.busy`
pub const BUSY_TIME: MetricId =
    EntityKind::Gpu.metric(MetricVariant::Total, DCGM_FI_DEV_GPU_UTIL_RATIO);
/// `hwperf.gpu.energy`
pub const ENERGY: MetricId =
    EntityKind::Gpu.metric(MetricVariant::Value, DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION);

/// None of these methods blocks. The jobs source gets its values from [`Gpu::read_published`].
impl Gpu {
    /// Notes that a client fetches a job's metric that is made from this one, so that the GPUs are
    /// read just before that client's next fetch.
    pub fn note_fetch(&self, id: MetricId, fetch: &Fetch) {
        self.demand.note_fetch(id, fetch);
    }

    /// Sets the waker of the jobs source, or `None` while there are no jobs. With one, the worker
    /// looks for new processes at every interval, and wakes it whenever it has published totals.
    pub fn follow_jobs(&self, waker: Option<Waker>) {
        self.demand.follow_jobs(waker);
    }

    /// The MIG devices of this node's GPUs, as far as NVML names them.
    pub fn mig_identities(&self) -> Vec<MigIdentity> {
        self.mig_identities.lock().clone()
    }

    /// Asks for totals that include everything until now. The driver has them 0.2 s later.
    pub fn request_reading(&self) {
        self.demand.request_totals(Instant::now());
    }

    /// Whether the published totals include everything until `moment`. It is also true while no
    /// GPU is being read, since there is then nothing to wait for.
    pub fn has_read_since(&self, moment: Instant) -> bool {
        self.demand.has_read_since(moment)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ids_of_fields_are_those_of_the_served_metrics() {
        let metrics = crate::source::gpu::fixed_metrics();
        let name = |id| &*metrics.iter().find(|metric| metric.id == id).unwrap().name;
        assert_eq!([BUSY_TIME, ENERGY].map(name), ["hwperf.gpu.time.busy", "hwperf.gpu.energy"]);
    }
}
