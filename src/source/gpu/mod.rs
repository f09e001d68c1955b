//! NVIDIA GPUs, through DCGM or NVML.

mod library;
pub mod nvml;

use super::*;

#[derive(Clone, Debug, Default, PartialEq, serde::Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {}

pub fn fixed_metrics() -> Vec<Metric> {
    Vec::new()
}

pub fn capabilities(_sysroot: &Sysroot) -> Vec<caps::Capability> {
    Vec::new()
}

pub fn check(_settings: &Settings, _sysroot: &Sysroot) -> Report {
    Report::default()
}

pub struct Gpu;

impl Gpu {
    pub fn new(_context: Context) -> Self {
        Self
    }

    pub fn configure(&mut self, _settings: &Settings) {}
}

impl Source for Gpu {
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
