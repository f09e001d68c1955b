//! The sources, built and driven together.

use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;

use crate::config::Config;
use crate::metric::Metric;
use crate::source::gpu::{self, Gpu};
use crate::source::jetson::{self, Jetson};
use crate::source::jobs::{self, Jobs};
use crate::source::perf::{self, Perf};
use crate::source::{Context, Health, Shared, Source};

/// The instances of `hwperf.source`, which are the first of [`Sources::all`].
pub const HARDWARE: [&str; 3] = ["perf", "gpu", "jetson"];

/// Each source's table, in the order of [`Sources::all`].
pub const FIXED_TABLES: [fn() -> Vec<Metric>; 4] =
    [perf::fixed_metrics, gpu::fixed_metrics, jetson::fixed_metrics, jobs::fixed_metrics];

/// Each source has its own mutex, so a hand-over of one never waits for another.
#[derive(Clone)]
pub struct Sources {
    perf: Shared<Perf>,
    gpu: Shared<Gpu>,
    jetson: Shared<Jetson>,
    jobs: Shared<Jobs>,
}

impl Sources {
    pub fn new(context: &Context) -> Self {
        let perf = Arc::new(Mutex::new(Perf::new(context.clone())));
        let gpu = Arc::new(Mutex::new(Gpu::new(context.clone())));
        let jetson = Arc::new(Mutex::new(Jetson::new(context.clone())));
        let jobs = Arc::new(Mutex::new(Jobs::new(context.clone(), perf.clone(), gpu.clone())));
        Self { perf, gpu, jetson, jobs }
    }

    pub fn all(&self) -> [&Mutex<dyn Source>; 4] {
        [&*self.perf, &*self.gpu, &*self.jetson, &*self.jobs]
    }

    pub fn configure(&self, config: &Config) {
        self.perf.lock().configure(
            &config.perf,
            config.perfevent.as_ref(),
            config.lock.keep_energy,
        );
        self.gpu.lock().configure(&config.gpu);
        self.jetson.lock().configure(&config.jetson);
        self.jobs.lock().configure(&config.jobs);
    }

    /// Of the [`HARDWARE`] sources.
    pub fn health(&self) -> [Health; 3] {
        std::array::from_fn(|index| self.all()[index].lock().health())
    }

    pub fn lock_changed(&self) {
        self.all().iter().for_each(|source| source.lock().lock_changed());
    }

    pub fn tick(&self) -> Option<Instant> {
        self.all().iter().filter_map(|source| source.lock().tick(Instant::now())).min()
    }

    pub fn stop(&self) {
        self.all().iter().for_each(|source| source.lock().stop());
    }
}
