//! Batch jobs, charged with what the other sources count.

mod metrics;

use super::*;
pub use metrics::fixed_metrics;

#[derive(Clone, Debug, Default, PartialEq, serde::Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {}

pub fn capabilities(_sysroot: &Sysroot) -> Vec<caps::Capability> {
    Vec::new()
}

pub fn check(_settings: &Settings, _sysroot: &Sysroot) -> Report {
    Report::default()
}

pub struct Jobs;

impl Jobs {
    pub fn new(_context: Context, _perf: Shared<perf::Perf>, _gpu: Shared<gpu::Gpu>) -> Self {
        Self
    }

    pub fn configure(&mut self, _settings: &Settings) {}
}

impl Source for Jobs {
    fn revision(&self) -> Revision {
        Revision::default()
    }

    fn instances(&mut self, _indom: Indom) -> Vec<Instance> {
        Vec::new()
    }

    fn read(&mut self, _id: MetricId, _fetch: &Fetch, _out: &mut Values) {}

    fn health(&self) -> Health {
        Health::new(State::Off, "not built yet")
    }
}
