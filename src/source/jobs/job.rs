//! One job: what is known of it, and what it has been charged.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::exact::Exact;
use super::ledger::JobId;
use super::metrics;
use crate::metric::{Instance, MetricId, Value};
use crate::source::perf::CpuList;

/// What the job's cgroup says.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Facts {
    /// Unique, and without spaces.
    pub instance_name: String,
    pub scheduler_id: Arc<str>,
    pub cgroup: Arc<str>,
    pub uid: Option<u32>,
    pub user: Option<Arc<str>>,
    /// `None` if the cpuset cannot be read.
    pub cpus: Option<CpuList>,
    /// The job is still being set up, so its cpuset is no claim yet.
    pub is_forming: bool,
    /// The kernel counts for it, or is about to.
    pub is_exact: bool,
}

/// One of the GPUs that a job holds.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct HeldGpu {
    pub index: u32,
    pub instance: u32,
    /// The job has a MIG instance, not the board.
    pub is_partial: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct GpuUse {
    pub gpus: Vec<HeldGpu>,
    /// Instances of `hwperf.gpu.proc`.
    pub processes: Vec<u32>,
}

#[derive(Default)]
pub struct Stopwatch {
    past: Duration,
    since: Option<Instant>,
}

impl Stopwatch {
    pub fn set(&mut self, is_running: bool, now: Instant) {
        self.past = Duration::from_nanos(self.nanoseconds(now));
        self.since = is_running.then_some(now);
    }

    pub fn is_running(&self) -> bool {
        self.since.is_some()
    }

    pub fn nanoseconds(&self, now: Instant) -> u64 {
        let current = self.since.map(|since| now.saturating_duration_since(since));
        (self.past + current.unwrap_or_default()).as_nanos() as u64
    }
}

#[derive(Default)]
pub struct Sharing {
    pub devices: u32,
    time: Stopwatch,
}

impl Sharing {
    pub fn set(&mut self, devices: usize, now: Instant) {
        self.devices = devices as u32;
        self.time.set(devices > 0, now);
    }
}

pub struct Job {
    pub facts: Facts,
    pub gpu_use: GpuUse,
    pub cpu_sharing: Sharing,
    pub gpu_sharing: Sharing,
    pub exact: Option<Exact>,
    /// A client has its labels, so a change of them must be announced.
    pub is_shown: bool,
    appeared: Instant,
    /// By the job's metric, in the unit of its source.
    pub totals: FxHashMap<MetricId, u64>,
}

impl Job {
    pub fn new(appeared: Instant) -> Self {
        let (facts, gpu_use, cpu_sharing, gpu_sharing, totals) = Default::default();
        Self {
            facts,
            gpu_use,
            cpu_sharing,
            gpu_sharing,
            exact: None,
            is_shown: false,
            appeared,
            totals,
        }
    }

    pub fn charge(&mut self, metric: MetricId, growth: u64) {
        let total = self.totals.entry(metric).or_default();
        *total = total.saturating_add(growth);
    }

    pub fn claimed_cpus(&self) -> impl Iterator<Item = u32> {
        self.facts.cpus.iter().filter(|_| !self.facts.is_forming).flat_map(CpuList::iter)
    }

    pub fn held_gpus(&self) -> impl Iterator<Item = u32> {
        self.gpu_use.gpus.iter().map(|gpu| gpu.instance)
    }

    pub fn instance(&self, id: JobId) -> Instance {
        let Facts { instance_name, scheduler_id, uid, user, .. } = &self.facts;
        let mut instance = Instance::new(id, instance_name).label("jobid", &**scheduler_id);
        instance.labels.extend(uid.map(|uid| ("uid".into(), uid.into())));
        instance.labels.extend(user.as_deref().map(|user| ("user".into(), user.into())));
        instance
    }

    /// A metric that takes no reading from another source.
    pub fn describe(&self, id: MetricId, now: Instant) -> Option<Value> {
        let (facts, gpus) = (&self.facts, &self.gpu_use.gpus);
        Some(match id {
            metrics::ID => facts.scheduler_id.clone().into(),
            metrics::UID => facts.uid?.into(),
            metrics::USER => facts.user.clone()?.into(),
            metrics::CGROUP => facts.cgroup.clone().into(),
            metrics::AGE => (now.saturating_duration_since(self.appeared).as_nanos() as u64).into(),
            metrics::CPU_LIST => facts.cpus.as_ref()?.to_string().into(),
            metrics::CPU_COUNT => (facts.cpus.as_ref()?.as_slice().len() as u64).into(),
            metrics::CPU_SHARED => facts.cpus.as_ref().and(Some(self.cpu_sharing.devices))?.into(),
            metrics::CPU_SHARED_TIME => self.cpu_sharing.time.nanoseconds(now).into(),
            metrics::CPU_EXACT => facts.is_exact.into(),
            metrics::GPU_LIST => {
                let names: Vec<_> = gpus.iter().map(|gpu| format!("gpu{}", gpu.index)).collect();
                names.join(",").into()
            }
            metrics::GPU_COUNT => (gpus.len() as u64).into(),
            metrics::GPU_SHARED => self.gpu_sharing.devices.into(),
            metrics::GPU_SHARED_TIME => self.gpu_sharing.time.nanoseconds(now).into(),
            _ => return None,
        })
    }
}
