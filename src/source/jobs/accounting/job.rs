//! One job: what is known of it, and what it has been charged.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::job_gpus::JobGpus;
use crate::metric::{Instance, MetricId, Value};
use crate::os::clock::monotonic_zero;
use crate::os::cpulist::CpuList;
use crate::os::stopwatch::Stopwatch;
use crate::source::jobs::discovery::tracker::JobInfo;
use crate::source::jobs::metrics;
use crate::source::jobs::usage::files::CgroupUsage;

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
        self.time.set_running(devices > 0, now);
    }
}

/// A running job's totals, as one agent leaves them for the next in the same boot.
#[derive(Serialize, Deserialize)]
pub struct Progress {
    appeared: SystemTime,
    appeared_since_boot: Duration,
    lock_time: Duration,
    suspended_time: Duration,
    cpu_shared_time: Duration,
    socket_shared_time: Duration,
    gpu_shared_time: Duration,
    totals: Vec<(MetricId, u64)>,
    gpus: JobGpus,
}

pub struct Job {
    pub info: JobInfo,
    boot: Option<Arc<str>>,
    /// The CPUs and sockets with which the job is entered in the node's claims.
    pub claimed_cpus: CpuList,
    pub claimed_sockets: Vec<u32>,
    /// The last CPUs that the job has claimed. An ended run shows these, because a scheduler takes
    /// a job's CPUs away before it removes the cgroup.
    last_cpus: Option<CpuList>,
    last_sockets: u32,
    pub gpus: JobGpus,
    pub cpu_sharing: DeviceSharing,
    socket_sharing: DeviceSharing,
    pub gpu_sharing: DeviceSharing,
    suspended: Stopwatch,
    /// A client may have this job's labels, so a change of them must be announced.
    pub has_shown_labels: bool,
    appeared: JobClocks,
    /// The job's lock time under earlier agents.
    earlier_lock_time: Duration,
    /// What the job has been charged, by its own metric, in the unit of the counter that it comes
    /// from.
    pub totals: FxHashMap<MetricId, u64>,
}

impl Job {
    pub fn new(appeared: JobClocks, boot: Option<Arc<str>>) -> Self {
        Self {
            info: JobInfo::default(),
            boot,
            claimed_cpus: CpuList::default(),
            claimed_sockets: Vec::new(),
            last_cpus: None,
            last_sockets: 0,
            gpus: JobGpus::default(),
            cpu_sharing: DeviceSharing::default(),
            socket_sharing: DeviceSharing::default(),
            gpu_sharing: DeviceSharing::default(),
            suspended: Stopwatch::default(),
            has_shown_labels: false,
            appeared,
            earlier_lock_time: Duration::ZERO,
            totals: FxHashMap::default(),
        }
    }

    pub fn progress(&self, clocks: &JobClocks) -> Progress {
        Progress {
            appeared: self.appeared.wall,
            appeared_since_boot: self.appeared.now.saturating_duration_since(monotonic_zero()),
            lock_time: self.lock_time(clocks),
            suspended_time: self.suspended.total(clocks.now),
            cpu_shared_time: self.cpu_sharing.time.total(clocks.now),
            socket_shared_time: self.socket_sharing.time.total(clocks.now),
            gpu_shared_time: self.gpu_sharing.time.total(clocks.now),
            totals: self.totals.iter().map(|(&metric, &total)| (metric, total)).collect(),
            gpus: self.gpus.clone(),
        }
    }

    /// Goes on from where an earlier agent stopped. Call it before anything has been charged.
    pub fn resume(&mut self, earlier: Progress) {
        let appeared = monotonic_zero().checked_add(earlier.appeared_since_boot);
        self.appeared.now = appeared.unwrap_or(self.appeared.now);
        self.appeared.wall = earlier.appeared;
        self.earlier_lock_time = earlier.lock_time;
        self.suspended = Stopwatch::stopped_at(earlier.suspended_time);
        self.cpu_sharing.time = Stopwatch::stopped_at(earlier.cpu_shared_time);
        self.socket_sharing.time = Stopwatch::stopped_at(earlier.socket_shared_time);
        self.gpu_sharing.time = Stopwatch::stopped_at(earlier.gpu_shared_time);
        self.totals = earlier.totals.into_iter().collect();
        self.gpus = earlier.gpus;
    }

    pub fn set_info(&mut self, info: JobInfo, now: Instant) {
        self.suspended.set_running(info.is_suspended, now);
        self.info = info;
    }

    pub fn charge(&mut self, metric: MetricId, growth: u64) {
        let total = self.totals.entry(metric).or_default();
        *total = total.saturating_add(growth);
    }

    /// Records how many of its CPUs and sockets the job shares. Call it whenever that may change.
    pub fn set_sharing(&mut self, cpus: usize, sockets: usize, now: Instant) {
        self.cpu_sharing.set(cpus, now);
        self.socket_sharing.set(sockets, now);
        if !self.claimed_cpus.is_empty() {
            self.last_cpus = Some(self.claimed_cpus.clone());
            self.last_sockets = self.own_sockets();
        }
    }

    /// How many sockets the job is charged with. That is none if it shares any, since the traffic
    /// and energy of the others would pass for those of the whole job.
    pub fn own_sockets(&self) -> u32 {
        if self.socket_sharing.devices > 0 { 0 } else { self.claimed_sockets.len() as u32 }
    }

    /// Whether the job is charged with what is counted on the CPUs that it does not share.
    pub fn is_charged_by_cpuset(&self) -> bool {
        self.info.are_cpus_granted && !self.info.is_exact
    }

    /// Whether the job runs without counts, because no CPU is known to be its own.
    pub fn lacks_own_cpus(&self) -> bool {
        let claimed = self.claimed_cpus.as_slice().len();
        let has_any = self.info.are_cpus_granted && claimed > self.cpu_sharing.devices as usize;
        !self.info.is_exact && claimed > 0 && !has_any
    }

    pub fn instance(&self) -> Instance {
        let JobInfo { instance, instance_name, scheduler_id, uid, user, .. } = &self.info;
        labelled(Instance::new(*instance, instance_name), scheduler_id, *uid, user.as_deref())
    }

    fn lock_time(&self, clocks: &JobClocks) -> Duration {
        self.earlier_lock_time.saturating_add(clocks.locked.saturating_sub(self.appeared.locked))
    }

    /// The value of a metric that needs no reading from another source.
    pub fn describe(&self, id: MetricId, clocks: &JobClocks) -> Option<Value> {
        let (info, facts, now) = (&self.info, &self.info.facts, clocks.now);
        let grant = info.cpu_grant.filter(|_| !info.is_being_set_up);
        Some(match id {
            metrics::ID => info.scheduler_id.clone().into(),
            metrics::UID => info.uid?.into(),
            metrics::USER => info.user.clone()?.into(),
            metrics::CGROUP if !info.cgroup.is_empty() => info.cgroup.clone().into(),
            metrics::AGE => nanoseconds(now.saturating_duration_since(self.appeared.now)),
            metrics::RUN => info.run.into(),
            metrics::BOOT => self.boot.clone()?.into(),
            metrics::START => since_epoch(info.start?).as_secs_f64().into(),
            metrics::APPEARED => (since_epoch(self.appeared.wall).as_micros() as u64).into(),
            metrics::LOCK_TIME => nanoseconds(self.lock_time(clocks)),
            metrics::SUSPENDED_TIME => nanoseconds(self.suspended.total(now)),
            metrics::ABANDONED => info.is_abandoned.into(),

            metrics::NAME => facts.name.clone()?.into(),
            metrics::ACCOUNT => facts.account.clone()?.into(),
            metrics::PARTITION => facts.partition.clone()?.into(),
            metrics::CLUSTER_NAME => facts.cluster.clone()?.into(),
            metrics::ARRAY_ID => facts.array_id.clone()?.into(),
            metrics::HET_ID => facts.het_id.clone()?.into(),
            metrics::SLUID => facts.sluid.clone()?.into(),
            metrics::BATCH_STEP if info.has_had_batch_step => 1_u32.into(),
            metrics::NODES => facts.nodes?.into(),
            metrics::RESTARTS => facts.restarts?.into(),
            metrics::ALLOCATION_START => (facts.start? as f64).into(),

            metrics::CPU_LIST => info.cpus.as_ref()?.to_string().into(),
            metrics::CPU_COUNT => (info.cpus.as_ref()?.as_slice().len() as u64).into(),
            metrics::CPU_GRANTED => grant?.cpus.into(),
            metrics::CPU_CORES => grant?.cores?.into(),
            metrics::CPU_SHARED => info.cpus.as_ref().and(Some(self.cpu_sharing.devices))?.into(),
            metrics::CPU_SHARED_TIME => nanoseconds(self.cpu_sharing.time.total(now)),
            metrics::CPU_EXACT => info.is_exact.into(),
            metrics::SOCKETS => info.cpus.as_ref().and(Some(self.own_sockets()))?.into(),
            metrics::SOCKET_SHARED_TIME => nanoseconds(self.socket_sharing.time.total(now)),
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

pub const USAGE_METRICS: [MetricId; 10] = [
    metrics::CPU_TIME,
    metrics::MEMORY,
    metrics::MEMORY_PEAK,
    metrics::MEMORY_LIMIT,
    metrics::RESIDENT,
    metrics::RESIDENT_PEAK,
    metrics::OOM_KILLS,
    metrics::CPU_WAIT,
    metrics::IO_WAIT,
    metrics::MEMORY_WAIT,
];

pub fn describe_usage(usage: &CgroupUsage, id: MetricId) -> Option<Value> {
    match id {
        metrics::CPU_TIME => usage.cpu_time.map(nanoseconds),
        metrics::MEMORY => usage.memory.map(Value::from),
        metrics::MEMORY_PEAK => usage.memory_peak.map(Value::from),
        metrics::MEMORY_LIMIT => usage.memory_limit.map(Value::from),
        metrics::RESIDENT => usage.resident.map(Value::from),
        metrics::RESIDENT_PEAK => usage.resident_peak.map(Value::from),
        metrics::OOM_KILLS => usage.oom_kills.map(Value::from),
        metrics::CPU_WAIT => usage.waits.cpu.map(nanoseconds),
        metrics::IO_WAIT => usage.waits.io.map(nanoseconds),
        metrics::MEMORY_WAIT => usage.waits.memory.map(nanoseconds),
        _ => None,
    }
}
