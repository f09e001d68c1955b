//! The table of sources. A new source needs a row, and a field in [`Sources`].

use std::sync::Arc;

use caps::Capability;

use super::gaps::PresetGaps;
use crate::config::Config;
use crate::metric::Metric;
use crate::os::sysroot::Sysroot;
use crate::settings::Companions;
use crate::source::cuda::{self, Cuda};
use crate::source::gpu::{self, Gpu};
use crate::source::jetson::{self, Jetson};
use crate::source::jobs::{self, Jobs};
use crate::source::perf::{self, Perf};
use crate::source::{CheckReport, Context, NameSection, Source};

type ListNames = fn(&Sysroot) -> Result<NameSection, String>;

/// All that the agent and `hwperf check` know of a source beyond the [`Source`] trait.
pub struct SourceDef {
    pub name: &'static str,
    /// Whether it is an instance of `hwperf.source`.
    pub is_hardware: bool,
    /// The metrics behind `pmns`, `help` and the metric reference.
    pub fixed_metrics: fn() -> Vec<Metric>,
    /// What it needs on this machine, whatever the config may come to say.
    pub capabilities: fn(&Sysroot) -> Vec<Capability>,
    /// Whether those are kept with `-U USER` too.
    pub keeps_capabilities_as_user: bool,
    /// Its part of `hwperf check`.
    pub check: fn(&Config, &Companions, &Sysroot) -> CheckReport,
    /// Its part of `hwperf list`, if its section of the config takes names.
    pub list: Option<ListNames>,
    /// Called at start and on each good reload. It may be slow, but not under a mutex.
    configure: fn(&Sources, &Config, &Companions),
    source: fn(&Sources) -> &dyn Source,
}

/// The order gives the instance ids of `hwperf.source`, so new rows go last.
pub const SOURCES: &[SourceDef] = &[
    SourceDef {
        name: "perf",
        is_hardware: true,
        fixed_metrics: perf::fixed_metrics,
        capabilities: perf::capabilities,
        keeps_capabilities_as_user: true,
        check: |config, companions, sysroot| {
            perf::check(&config.perf, config.perfevent.as_ref(), companions, sysroot)
        },
        list: Some(perf::list),
        configure: |sources, Config { perf, perfevent, lock, .. }, companions| {
            sources.perf.configure(perf, perfevent.as_ref(), lock.keep_energy, companions)
        },
        source: |sources| &*sources.perf,
    },
    SourceDef {
        name: "gpu",
        is_hardware: true,
        fixed_metrics: gpu::fixed_metrics,
        capabilities: gpu::capabilities,
        keeps_capabilities_as_user: false,
        check: |config, companions, sysroot| gpu::check(&config.gpu, companions, sysroot),
        list: Some(|_| Ok(gpu::list())),
        configure: |sources, config, companions| sources.gpu.configure(&config.gpu, companions),
        source: |sources| &*sources.gpu,
    },
    SourceDef {
        name: "jetson",
        is_hardware: true,
        fixed_metrics: jetson::fixed_metrics,
        capabilities: jetson::capabilities,
        keeps_capabilities_as_user: false,
        check: |config, _, sysroot| jetson::check(&config.jetson, sysroot),
        list: None,
        configure: |sources, config, _| sources.jetson.configure(&config.jetson),
        source: |sources| &sources.jetson,
    },
    SourceDef {
        name: "jobs",
        is_hardware: false,
        fixed_metrics: jobs::fixed_metrics,
        capabilities: jobs::capabilities,
        keeps_capabilities_as_user: false,
        check: |config, _, sysroot| jobs::check(&config.jobs, sysroot),
        list: None,
        configure: |sources, config, _| sources.jobs.configure(&config.jobs),
        source: |sources| &*sources.jobs,
    },
    SourceDef {
        name: "cuda",
        is_hardware: false,
        fixed_metrics: cuda::fixed_metrics,
        capabilities: |_| Vec::new(),
        keeps_capabilities_as_user: false,
        check: |config, _, sysroot| cuda::check(&config.cuda, &config.lockfiles()[0], sysroot),
        list: None,
        configure: |sources, config, _| {
            sources.cuda.configure(&config.cuda, &config.lockfiles()[0])
        },
        source: |sources| &sources.cuda,
    },
];

pub struct Sources {
    perf: Arc<Perf>,
    gpu: Arc<Gpu>,
    jetson: Jetson,
    jobs: Arc<Jobs>,
    pub cuda: Cuda,
    pub gaps: PresetGaps,
}

impl Sources {
    /// They do nothing until they are configured.
    pub fn new(context: &Context) -> Self {
        let (perf, gpu) =
            (Arc::new(Perf::new(context.clone())), Arc::new(Gpu::new(context.clone())));
        let jobs = Arc::new(Jobs::new(context.clone(), perf.clone(), gpu.clone()));
        Self {
            perf,
            gpu,
            jetson: Jetson::new(context.clone()),
            cuda: Cuda::new(context.clone(), jobs.clone()),
            jobs,
            gaps: PresetGaps::default(),
        }
    }

    /// The source of a row of [`SOURCES`].
    pub fn get(&self, row: usize) -> Option<&dyn Source> {
        SOURCES.get(row).map(|row| (row.source)(self))
    }

    /// In the order of [`SOURCES`].
    pub fn iter(&self) -> impl Iterator<Item = &dyn Source> {
        SOURCES.iter().map(|row| (row.source)(self))
    }

    /// The id of the job that a process belongs to. It may be slow.
    pub fn job_of(&self, pid: u32) -> Option<Arc<str>> {
        self.jobs.id_of_process(pid)
    }

    pub fn configure(&self, config: &Config, companions: &Companions) {
        self.gaps.note(&config.perf);
        SOURCES.iter().for_each(|row| (row.configure)(self, config, companions));
    }

    /// The jobs source stops first. It has totals to save before pmcd kills the agent, and takes its
    /// last readings from the others. Stopping it again does nothing.
    pub fn stop(&self) {
        self.jobs.stop();
        self.iter().for_each(|source| source.stop());
    }
}
