//! One job: what is known of it, and what it has been charged.

use std::time::{Duration, Instant, SystemTime};

use rustc_hash::FxHashMap;

use super::job_gpus::JobGpus;
use crate::metric::{Instance, MetricId, Value};
use crate::os::cpulist::CpuList;
use crate::os::stopwatch::Stopwatch;
use crate::source::jobs::discovery::tracker::JobInfo;
use crate::source::jobs::discovery::usage::CgroupUsage;
use crate::source::jobs::metrics;

/// The clocks that a job's times are taken from.
#[derive(Clone, Copy)]
pub struct JobClocks {
    pub now: Instant,
    pub wall: SystemTime,
    /// For how long the CPU counters have been locked since the agent started.
    pub locked: Duration,
}

pub fn nanoseconds(time: Duration) -> Value {
    (time.as_nanos() as u64).into()
}

pub fn since_epoch(time: SystemTime) -> Duration {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default()
}

#[derive(Default)]
pub struct DeviceSharing {
    pub devices: u32,
    time: Stopwatch,
}

impl DeviceSharing {
    pub fn set(&mut self, devices: usize, now: Instant) {
        self.devices = devices as u32;
        if devices > 0 {
            self.time.start(now);
        } else {
            self.time.stop(now);
        }
    }
}

pub struct Job {
    pub info: JobInfo,
    /// The job's last cpuset that was not empty. An ended run shows this one, because a scheduler
    /// takes a job's CPUs away before it removes the cgroup.
    last_cpus: Option<CpuList>,
    last_sockets: u32,
    sockets: u32,
    pub gpus: JobGpus,
    pub cpu_sharing: DeviceSharing,
    pub gpu_sharing: DeviceSharing,
    /// A client may have this job's labels, so a change of them must be announced.
    pub has_shown_labels: bool,
    appeared: JobClocks,
    /// What the job has been charged, by its own metric, in the unit of the counter that it comes
    /// from.
    pub totals: FxHashMap<MetricId, u64>,
}

impl Job {
    pub fn new(appeared: JobClocks) -> Self {
        Self {
            info: JobInfo::default(),
            last_cpus: None,
            last_sockets: 0,
            sockets: 0,
            gpus: JobGpus::default(),
            cpu_sharing: DeviceSharing::default(),
            gpu_sharing: DeviceSharing::default(),
            has_shown_labels: false,
            appeared,
            totals: FxHashMap::default(),
        }
    }

    pub fn charge(&mut self, metric: MetricId, growth: u64) {
        let total = self.totals.entry(metric).or_default();
        *total = total.saturating_add(growth);
    }

    pub fn claimed_cpus(&self) -> impl Iterator<Item = u32> {
        self.info.cpus.iter().filter(|_| !self.info.is_being_set_up).flat_map(CpuList::iter)
    }

    /// Records how many sockets the job has to itself, and remembers its CPUs for when it has
    /// ended. Call it whenever any job's CPUs may have changed.
    pub fn set_sockets(&mut self, sockets: usize) {
        self.sockets = sockets as u32;
        if self.claimed_cpus().next().is_some() {
            self.last_cpus.clone_from(&self.info.cpus);
            self.last_sockets = self.sockets;
        }
    }

    /// Whether the job has no counts, because every CPU that it has is another job's too.
    pub fn shares_all_cpus(&self) -> bool {
        let shared = self.cpu_sharing.devices as usize;
        !self.info.is_exact && shared > 0 && shared == self.claimed_cpus().count()
    }

    pub fn instance(&self) -> Instance {
        let JobInfo { instance, instance_name, scheduler_id, uid, user, .. } = &self.info;
        labelled(Instance::new(*instance, instance_name), scheduler_id, *uid, user.as_deref())
    }

    /// The value of a metric that needs no reading from another source.
    pub fn describe(&self, id: MetricId, clocks: &JobClocks) -> Option<Value> {
        let (info, now) = (&self.info, clocks.now);
        Some(match id {
            metrics::ID => info.scheduler_id.clone().into(),
            metrics::UID => info.uid?.into(),
            metrics::USER => info.user.clone()?.into(),
            metrics::CGROUP => info.cgroup.clone().into(),
            metrics::AGE => nanoseconds(now.saturating_duration_since(self.appeared.now)),
            metrics::RUN => info.run.into(),
            metrics::START => since_epoch(info.start?).as_secs_f64().into(),
            metrics::APPEARED => (since_epoch(self.appeared.wall).as_micros() as u64).into(),
            metrics::LOCK_TIME => nanoseconds(clocks.locked.saturating_sub(self.appeared.locked)),
            metrics::ABANDONED => info.is_abandoned.into(),
            metrics::CPU_LIST => info.cpus.as_ref()?.to_string().into(),
            metrics::CPU_COUNT => (info.cpus.as_ref()?.as_slice().len() as u64).into(),
            metrics::CPU_SHARED => info.cpus.as_ref().and(Some(self.cpu_sharing.devices))?.into(),
            metrics::CPU_SHARED_TIME => nanoseconds(self.cpu_sharing.time.total(now)),
            metrics::CPU_EXACT => info.is_exact.into(),
            metrics::SOCKETS => info.cpus.as_ref().and(Some(self.sockets))?.into(),
            metrics::GPU_SHARED => self.gpu_sharing.devices.into(),
            metrics::GPU_SHARED_TIME => nanoseconds(self.gpu_sharing.time.total(now)),
            _ => return self.gpus.describe(id, &info.facts),
        })
    }

    /// As [`Self::describe`], for a job that ended at `clocks`.
    pub fn describe_ended(&self, id: MetricId, clocks: &JobClocks) -> Option<Value> {
        let cpus = self.last_cpus.as_ref();
        Some(match id {
            metrics::CPU_LIST => cpus?.to_string().into(),
            metrics::CPU_COUNT => (cpus?.as_slice().len() as u64).into(),
            metrics::SOCKETS => cpus.and(Some(self.last_sockets))?.into(),
            _ if JobGpus::METRICS.contains(&id) => {
                return self.gpus.describe_ended(id, &self.info.facts);
            }
            _ => return self.describe(id, clocks),
        })
    }
}

pub fn labelled(instance: Instance, id: &str, uid: Option<u32>, user: Option<&str>) -> Instance {
    let mut instance = instance.label("jobid", id);
    instance.labels.extend(uid.map(|uid| ("uid".into(), uid.into())));
    instance.labels.extend(user.map(|user| ("user".into(), user.into())));
    instance
}

pub const USAGE_METRICS: [MetricId; 4] =
    [metrics::CPU_TIME, metrics::MEMORY, metrics::MEMORY_PEAK, metrics::MEMORY_LIMIT];

pub fn describe_usage(usage: &CgroupUsage, id: MetricId) -> Option<Value> {
    match id {
        metrics::CPU_TIME => usage.cpu_time.map(nanoseconds),
        metrics::MEMORY => usage.memory.map(Value::from),
        metrics::MEMORY_PEAK => usage.memory_peak.map(Value::from),
        metrics::MEMORY_LIMIT => usage.memory_limit.map(Value::from),
        _ => None,
    }
}
