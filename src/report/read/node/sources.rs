//! Which metrics each quantity is read from. Names are below `hwperf.`.

use super::sample::ArchivedMetrics;
use crate::pcp::client::MetricInfo;
use crate::report::account::Quantity::{self, *};
use crate::report::run::PartKind;

#[derive(Clone, Copy, PartialEq)]
pub enum Behaviour {
    /// A counter that begins at 0 with the agent.
    AgentCounter,
    /// A counter that the device or the kernel keeps.
    OwnCounter,
    /// A counter that begins at 0 when its instance appears.
    InstanceCounter,
    Level,
}

/// How the instances make up the node's figure.
#[derive(Clone, Copy, PartialEq)]
pub enum Combination {
    /// Rates add up, as FLOP/s of CPUs do.
    Sum,
    /// Amounts and bases add up, as busy and measured time of GPUs do.
    Mean,
    Highest,
    /// There is none.
    Apart,
}

#[derive(Clone)]
pub struct QuantitySource {
    pub quantity: Quantity,
    pub metric: &'static str,
    /// The first of these that has a value is the base. With none listed, elapsed time is.
    pub bases: &'static [&'static str],
    pub behaviour: Behaviour,
    /// To base units, where the metric's descriptor cannot say.
    pub factor: f64,
    pub combination: Combination,
    /// Each instance gets an account of its own too.
    pub part: Option<PartKind>,
    pub only_instance: Option<&'static str>,
    /// It stands in for the row before it, where that is not logged.
    pub is_fallback: bool,
}

const fn counter(
    quantity: Quantity,
    metric: &'static str,
    bases: &'static [&'static str],
) -> QuantitySource {
    QuantitySource {
        quantity,
        metric,
        bases,
        behaviour: Behaviour::AgentCounter,
        factor: 1.0,
        combination: Combination::Sum,
        part: None,
        only_instance: None,
        is_fallback: false,
    }
}

fn level(quantity: Quantity, metric: &'static str) -> QuantitySource {
    QuantitySource { behaviour: Behaviour::Level, ..counter(quantity, metric, &[]) }
}

impl QuantitySource {
    fn own(self) -> Self {
        Self { behaviour: Behaviour::OwnCounter, ..self }
    }

    fn times(self, factor: f64) -> Self {
        Self { factor, ..self }
    }

    fn combined(self, combination: Combination) -> Self {
        Self { combination, ..self }
    }

    fn each(self, kind: PartKind, combination: Combination) -> Self {
        Self { part: Some(kind), combination, ..self }
    }

    fn each_gpu(self) -> Self {
        self.each(PartKind::Gpu, Combination::Mean)
    }

    fn each_new(self, kind: PartKind) -> Self {
        Self { behaviour: Behaviour::InstanceCounter, ..self.each(kind, Combination::Apart) }
    }

    fn only(self, instance: &'static str) -> Self {
        Self { only_instance: Some(instance), ..self }
    }

    fn fallback(self) -> Self {
        Self { is_fallback: true, ..self }
    }
}

const MILLI: f64 = 1e-3;
const MICRO: f64 = 1e-6;
const PERCENT: f64 = 1e-2;

/// These have the same names for a node and, below `job.` and `job.ended.`, for a job.
fn processor() -> Vec<QuantitySource> {
    const ENERGY: &[&str] = &["uncore.energy.enabled"];
    vec![
        counter(Ipc, "cpu.instructions", &["cpu.cycles"]).combined(Combination::Mean),
        counter(Cycles, "cpu.cycles", &["cpu.ipc_enabled", "cpu.enabled"]),
        counter(Flops, "cpu.flops", &["cpu.flops_enabled", "cpu.enabled"]),
        counter(MemoryTraffic, "uncore.memory.total", &["uncore.memory.enabled", "uncore.enabled"]),
        counter(CpuEnergy, "uncore.energy.package", ENERGY).times(MICRO),
        counter(DramEnergy, "uncore.energy.dram", ENERGY).times(MICRO),
        counter(Counted, "cpu.enabled", &[]).combined(Combination::Mean),
    ]
}

pub fn job() -> Vec<QuantitySource> {
    const SLOTS: &[&str] = &["cpu.topdown.slots"];
    let mut sources = processor();
    sources.extend([
        counter(CpuTime, "cpu.time", &[]).own(),
        counter(CpuWait, "wait.cpu", &[]).own(),
        counter(IoWait, "wait.io", &[]).own(),
        counter(MemoryWait, "wait.memory", &[]).own(),
        counter(ScalarFlops, "cpu.scalar_flops", &["cpu.flops"]),
        counter(Slots, "cpu.topdown.slots", &["cpu.topdown.enabled", "cpu.enabled"]),
        counter(Retiring, "cpu.topdown.retiring", SLOTS),
        counter(BadSpeculation, "cpu.topdown.bad_speculation", SLOTS),
        counter(FrontendBound, "cpu.topdown.frontend_bound", SLOTS),
        counter(BackendBound, "cpu.topdown.backend_bound", SLOTS),
        counter(HeavyOperations, "cpu.topdown.heavy_operations", SLOTS),
        counter(BranchMispredicts, "cpu.topdown.branch_mispredicts", SLOTS),
        counter(FetchLatency, "cpu.topdown.fetch_latency", SLOTS),
        counter(MemoryBound, "cpu.topdown.memory_bound", SLOTS),
        counter(CpuLock, "lock_time", &[]),
        counter(CpuShared, "cpu.shared_time", &[]),
        counter(SocketShared, "uncore.shared_time", &[]),
        counter(Suspended, "suspended_time", &[]),
        level(Memory, "memory.used"),
        level(ResidentMemory, "memory.resident"),
        counter(OomKills, "memory.oom_kills", &[]).own(),
        counter(GpuBusy, "gpu.busy_time", &["gpu.enabled"]),
        counter(GpuEnergy, "gpu.energy", &["gpu.enabled"]).times(MILLI),
        counter(GpuShared, "gpu.shared_time", &[]),
        level(GpuMemory, "gpu.memory.used"),
    ]);
    sources
}

/// What a job's own metrics do not say: the lock, and each of its GPUs and MIG instances.
pub fn gpus_and_lock() -> Vec<QuantitySource> {
    const PROFILED: &[&str] = &["gpu.prof.enabled"];
    const MIG_PROFILED: &[&str] = &["mig.prof.enabled"];
    let of_mig = |source: QuantitySource| source.each(PartKind::Mig, Combination::Apart);
    vec![
        counter(CpuLock, "lock.time", &[]).only("cpu"),
        counter(GpuLock, "lock.time", &[]).only("gpu"),
        counter(GpuBusy, "gpu.time.busy", &["gpu.enabled"]).each_gpu(),
        level(GpuBusy, "gpu.utilization").times(PERCENT).each_gpu().fallback(),
        counter(GpuEnergy, "gpu.energy", &["gpu.enabled"]).own().times(MILLI).each_gpu(),
        level(GpuEnergy, "gpu.power").times(MILLI).each_gpu().fallback(),
        level(GpuMemory, "gpu.memory.used").each(PartKind::Gpu, Combination::Sum),
        level(GpuClock, "gpu.clock.sm").times(1e6).each_gpu(),
        level(Temperature, "gpu.temperature").each(PartKind::Gpu, Combination::Highest),
        level(Available, "gpu.available").each_gpu(),
        counter(SmActive, "gpu.prof.time.sm_active", PROFILED).each_gpu(),
        counter(TensorActive, "gpu.prof.time.tensor_active", PROFILED).each_gpu(),
        counter(Fp64Active, "gpu.prof.time.fp64_active", PROFILED).each_gpu(),
        counter(Fp32Active, "gpu.prof.time.fp32_active", PROFILED).each_gpu(),
        counter(Fp16Active, "gpu.prof.time.fp16_active", PROFILED).each_gpu(),
        counter(DramActive, "gpu.prof.time.dram_active", PROFILED).each_gpu(),
        counter(ThermalThrottle, "gpu.throttle.time.thermal", &[]).own().each_gpu(),
        counter(PowerThrottle, "gpu.throttle.time.power", &[]).own().each_gpu(),
        counter(EccErrors, "gpu.ecc.dbe.volatile.total", &[]).own().each_gpu(),
        counter(Xids, "gpu.xid.total", &[]).own().each_gpu(),
        counter(Xids, "gpu.xid.count", &[]).each_new(PartKind::Xid),
        // The driver gives no utilisation on MIG, so the time with work on an engine stands in.
        of_mig(counter(GpuBusy, "mig.prof.time.gr_engine_active", MIG_PROFILED)),
        of_mig(counter(SmActive, "mig.prof.time.sm_active", MIG_PROFILED)),
        of_mig(counter(TensorActive, "mig.prof.time.tensor_active", MIG_PROFILED)),
        of_mig(counter(DramActive, "mig.prof.time.dram_active", MIG_PROFILED)),
        of_mig(level(GpuMemory, "mig.memory.used")),
    ]
}

/// What makes a [`Caveat`](crate::report::run::Caveat).
pub fn shortfalls() -> Vec<QuantitySource> {
    vec![
        counter(Scheduled("".into()), "cpu.running", &["cpu.enabled"]).combined(Combination::Mean),
        counter(DroppedJobs, "job.ended.dropped", &[]),
        counter(DroppedThreads, "cuda.refused", &[]),
        counter(DroppedThreads, "cuda.dropped", &[]),
    ]
}

pub fn threads() -> Vec<QuantitySource> {
    use PartKind::{CudaProcess, CudaThread};
    const THREAD: &[&str] = &["cuda.thread.enabled"];
    vec![
        counter(KernelTime, "cuda.thread.kernel_time", THREAD).each_new(CudaThread),
        counter(CopyTime, "cuda.thread.copy_time", THREAD).each_new(CudaThread),
        counter(Kernels, "cuda.thread.kernels", THREAD).each_new(CudaThread),
        level(LongestKernel, "cuda.thread.longest_kernel").each(CudaThread, Combination::Apart),
        counter(LostRecords, "cuda.proc.lost", &["cuda.proc.enabled"]).each_new(CudaProcess),
    ]
}

/// For the map of a job's cores. The series of each CPU are most of an archive.
pub fn each_cpu() -> Vec<QuantitySource> {
    const COUNTED: &[&str] = &["cpu.ipc_enabled", "cpu.enabled"];
    vec![counter(Cycles, "cpu.cycles", COUNTED).each(PartKind::Cpu, Combination::Apart)]
}

pub fn node() -> Vec<QuantitySource> {
    use Combination::{Apart, Highest};
    use PartKind::*;
    let board = [
        counter(GpuBusy, "jetson.gpu.busy_time", &["jetson.gpu.enabled"]).each_gpu(),
        level(GpuBusy, "jetson.gpu.load").times(PERCENT).each_gpu().fallback(),
        level(GpuClock, "jetson.gpu.frequency").each_gpu(),
        counter(EngineBusy, "jetson.dla.busy_time", &["jetson.dla.enabled"]).each(Engine, Apart),
        level(EngineBusy, "jetson.dla.load").times(PERCENT).each(Engine, Apart).fallback(),
        counter(EngineBusy, "jetson.engine.busy_time", &["jetson.engine.enabled"])
            .each(Engine, Apart),
        level(MemoryControllerLoad, "jetson.emc.load").times(PERCENT),
        counter(BoardEnergy, "jetson.energy.total", &["jetson.energy.total_enabled"]).times(MILLI),
        level(BoardEnergy, "jetson.power.total").times(MILLI).fallback(),
        counter(BoardEnergy, "jetson.energy.rail", &["jetson.energy.rail_enabled"])
            .times(MILLI)
            .each(Rail, Apart),
        level(BoardEnergy, "jetson.power.rail").times(MILLI).each(Rail, Apart).fallback(),
        level(Temperature, "jetson.temperature").each(Zone, Highest),
        level(GpuLoad, "jetson.gpu.load").times(PERCENT).each_gpu(),
        level(EngineLoad, "jetson.dla.load").times(PERCENT).each(Engine, Apart),
        level(BoardPower, "jetson.power.total").times(MILLI),
        level(BoardPower, "jetson.power.rail").times(MILLI).each(Rail, Apart),
        level(Voltage, "jetson.power.voltage").times(MILLI).each(Rail, Apart),
        counter(BoardThrottle, "jetson.throttle.time", &["jetson.throttle.enabled"]),
        level(ThrottleState, "jetson.throttle.state").each(Throttle, Apart),
        level(FanSpeed, "jetson.fan.rpm").combined(Highest),
        counter(Overcurrent, "jetson.power.overcurrent", &[]).own(),
        counter(GpuBusy, "jetson.proc.busy_time", &[]).each_new(JetsonProcess),
        counter(ResidentTime, "jetson.proc.resident_time", &[]).each_new(JetsonProcess),
        level(GpuMemory, "jetson.proc.memory").each(JetsonProcess, Apart),
        counter(EngineBusy, "jetson.thread.dla_time", &[]).each_new(JetsonThread),
    ];
    [processor(), gpus_and_lock(), threads(), board.into()].concat()
}

/// The count of an event of the config. Its metrics are named by the caller.
pub fn event(name: &str) -> QuantitySource {
    counter(Event(name.into()), "", &[])
}

/// The names of the events that have a count below `prefix`, such as `job.event.`.
pub fn event_names<'a>(
    metrics: &'a ArchivedMetrics,
    prefix: &'a str,
) -> impl Iterator<Item = &'a str> {
    metrics.below(prefix).filter_map(|(leaf, _)| leaf.strip_suffix(".value"))
}

/// A source of the node's as one archive holds it.
pub struct BoundSource {
    pub source: QuantitySource,
    pub metric: MetricInfo,
    /// `None` if elapsed time is the base. Empty if the base was not logged: then there is no rate.
    pub bases: Option<Vec<MetricInfo>>,
}

/// Those of the sources that an archive holds.
pub fn bind(sources: Vec<QuantitySource>, metrics: &ArchivedMetrics) -> Vec<BoundSource> {
    let mut was_logged = false;
    let bound = sources.into_iter().filter_map(|source| {
        let metric = metrics.get(source.metric).filter(|_| !(source.is_fallback && was_logged));
        was_logged = metric.is_some();
        let bases = source.bases.iter().filter_map(|name| metrics.get(name));
        let bases = (!source.bases.is_empty()).then(|| bases.collect());
        Some(BoundSource { metric: metric?, source, bases })
    });
    bound.collect()
}

/// For each event of the node, the time for which it had a counter, and with `has_counts` its count.
pub fn bind_events(has_counts: bool, metrics: &ArchivedMetrics) -> Vec<BoundSource> {
    let mut bound = Vec::new();
    for name in event_names(metrics, "event.") {
        let get = |leaf| metrics.get(&format!("event.{name}.{leaf}"));
        let scheduled = counter(Scheduled(name.into()), "", &[]).combined(Combination::Mean);
        let counted = get("value").filter(|_| has_counts);
        for (source, metric) in [(event(name), counted), (scheduled, get("running"))] {
            let bases = Some(Vec::from_iter(get("enabled")));
            bound.extend(metric.map(|metric| BoundSource { source, metric, bases }));
        }
    }
    bound
}
