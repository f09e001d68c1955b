//! The names, descriptors and help of every GPU metric.

use super::fields::entity_kind::{EntityKind, MetricVariant, field_of, is_total_variant};
use super::fields::round::Round;
use super::fields::{self, DcgmField, LOAD_FIELDS, SampleRate};
use crate::metric::Semantics::{Counter, Discrete, Instant};
use crate::metric::{Indom, Metric, MetricId, Semantics, Type, Unit, metrics};

pub const XIDS: Indom = Indom(48);
pub const SUBSYSTEMS: Indom = Indom(49);
pub const PROCESSES: Indom = Indom(50);
pub const GPUS: Indom = EntityKind::Gpu.indom();
const PAIRS: Indom = EntityKind::Pair.indom();
const LINKS: Indom = EntityKind::Link.indom();
const PORTS: Indom = EntityKind::SwitchPort.indom();

const THROTTLE_ACTIVE_CLUSTER: u32 = 1010;
const THROTTLE_EVENTS_CLUSTER: u32 = 1011;
const PROFILED_CLUSTER: u32 = 1012;
const COVERED_CLUSTER: u32 = 1013;

/// The bits of `hwperf.gpu.throttle.reasons`, lowest first.
pub const THROTTLE_REASONS: [(&str, &str); 9] = [
    ("idle", "the GPU has no work"),
    ("clock_setting", "a clock setting caps them"),
    ("sw_power_cap", "the driver keeps to the power limit"),
    ("hw_slowdown", "the hardware guards against heat or power"),
    ("sync_boost", "the GPU keeps step with others"),
    ("sw_thermal", "the driver keeps the GPU cool"),
    ("hw_thermal", "the hardware guards against overheating"),
    ("hw_power_brake", "the power supply demands it"),
    ("display_clock", "a display's clock setting caps them"),
];

pub const PROFILED_KINDS: [EntityKind; 4] =
    [EntityKind::Gpu, EntityKind::GpuInstance, EntityKind::ComputeInstance, EntityKind::Link];

pub fn throttle_active(bit: usize) -> MetricId {
    MetricId::new(THROTTLE_ACTIVE_CLUSTER, bit as u32)
}

pub fn throttle_events(bit: usize) -> MetricId {
    MetricId::new(THROTTLE_EVENTS_CLUSTER, bit as u32)
}

pub fn profiled_time(kind: EntityKind) -> MetricId {
    MetricId::new(PROFILED_CLUSTER, kind as u32)
}

pub fn covered_time(kind: EntityKind) -> MetricId {
    MetricId::new(COVERED_CLUSTER, kind as u32)
}

/// Whether a metric has no value under the lock.
pub fn is_released(id: MetricId) -> bool {
    id.cluster() == COVERED_CLUSTER || field_of(id).is_some_and(fields::is_profiling)
}

/// Whether a metric tells for how long other metrics were measured. Such a metric keeps its value
/// while they have none.
pub fn is_time_counter(id: MetricId) -> bool {
    id == ENABLED || id.cluster() == PROFILED_CLUSTER
}

/// Whether a metric stays true while the worker is stuck, being about the agent or the engine.
pub fn outlasts_stuck_worker(id: MetricId) -> bool {
    is_time_counter(id) || id == UNSUPPORTED || id == SKIPPED || id.cluster() == ENGINE.cluster()
}

/// Whether a metric needs a larger round than the [`Round::Gauges`] that runs at every interval.
pub fn is_read_on_demand(id: MetricId) -> bool {
    const EACH_INTERVAL: [u32; 3] =
        [XID_COUNT.cluster(), THROTTLE_ACTIVE_CLUSTER, THROTTLE_EVENTS_CLUSTER];
    match field_of(id) {
        Some(field) => {
            is_total_variant(id) || Round::of(&DcgmField::with_id(field)) > Round::Gauges
        }
        None => !EACH_INTERVAL.contains(&id.cluster()),
    }
}

/// Whether a metric is a counter that clients make rates of.
pub fn is_total(id: MetricId) -> bool {
    let is_counter = |field| DcgmField::with_id(field).unit.semantics == Counter;
    is_total_variant(id)
        || field_of(id).is_some_and(is_counter)
        || is_time_counter(id)
        || id.cluster() == COVERED_CLUSTER
        || [PROCESS_BUSY, UNATTRIBUTED].contains(&id)
}

metrics! {
    fn declared() under "hwperf.";

    COUNT = (1000, 0) "gpu.count" U32 Discrete Unit::COUNT,
        "GPUs that can be read",
        "The number of GPUs that answer. It falls when one is lost.";
    AVAILABLE = (1000, 1) "gpu.available" [GPUS] U32 Instant Unit::NONE,
        "Whether the GPU answers",
        "1 while it can be read. 0 once it has fallen off the bus, needs a reset or has stopped \
         answering; it then keeps its instance and labels. A GPU that is paused, detached or out of \
         reach has no value.";
    ENABLED = (1000, 2) "gpu.enabled" [GPUS] U64 Counter Unit::NANOSECONDS,
        "Time for which the GPU was measured",
        "Divide the growth of hwperf.gpu.time.busy or hwperf.gpu.energy by the growth of this. It \
         stands still while the GPU gives no readings, and goes on under the lock and in MIG mode.";
    UNSUPPORTED = (1000, 3) "gpu.unsupported" [GPUS] String Discrete Unit::NONE,
        "Selected fields that the GPU does not have",
        "The metrics below hwperf.gpu that are in the config but that this model, its driver or \
         the engine does not offer, separated by spaces.";
    SKIPPED = (1000, 4) "gpu.skipped" String Discrete Unit::NONE,
        "What is not being collected, and why",
        "Every row, field and feature that the agent has left out, separated by semicolons. \
         hwperf.source.reason has only the first few.";
    RING_OFFSET = (1000, 5) "gpu.ring_offset" [GPUS] Double Instant Unit::SECONDS,
        "How far the GPU's newest utilisation sample is stamped ahead of the wall clock",
        "From -0.2 to 0 while the two clocks agree. The GPU's clock drifts, and on some it counts \
         from boot; no reading depends on it. There is no value while busy time is sampled.";
    ADDED_FIELDS = (1000, 6) "gpu.added_fields" U32 Instant Unit::COUNT,
        "Number of fields that the config adds",
        "The fields that it names, or selects beyond the default set. If there are any when pmlogger \
         starts, its default config archives every field.";

    ENGINE = (1001, 0) "gpu.engine.name" String Discrete Unit::NONE,
        "Where the readings come from",
        "The address of a running nv-hostengine, or one of spawn, embedded and nvml.";
    ENGINE_VERSION = (1001, 1) "gpu.engine.version" String Discrete Unit::NONE,
        "Version of the engine",
        "The version of DCGM in the engine, or of NVML when there is no engine.";
    ENGINE_MEMORY = (1001, 2) "gpu.engine.memory" U64 Instant Unit::BYTES,
        "Memory that the engine uses",
        "Resident and swapped memory of the engine's process. With an embedded engine that is the \
         agent itself.";
    ENGINE_CPU = (1001, 3) "gpu.engine.cpu" Double Instant Unit::PERCENT,
        "CPU time that the engine uses",
        "In percent of all the node's CPUs together, as DCGM measures it.";
    CONNECTIONS = (1001, 4) "gpu.engine.connections" U64 Counter Unit::COUNT,
        "Times that the agent has connected to an engine",
        "It rises with each reconnection, and with each change to the [gpu] config.";
    SAMPLES = (1001, 5) "gpu.engine.samples" U64 Counter Unit::COUNT,
        "Rounds of readings taken from the engine",
        "It rises at least once every gpu.interval while the engine answers.";
    READ_TIME = (1001, 6) "gpu.engine.read_time" U64 Counter Unit::NANOSECONDS,
        "Time that the agent's worker has waited for readings",
        "Elapsed time in the calls that read fields. No fetch ever waits for them.";

    XID_COUNT = (1002, 0) "gpu.xid.count" [XIDS] U64 Counter Unit::COUNT,
        "XID errors by GPU and code",
        "Counted since the agent started, repeats included; an instance appears with its first \
         error. Each line of the kernel log counts once, and XIDs 79, 119 and 120 once for each \
         burst. Where the agent may not read that log, it misses those that raise no event.";
    XID_TIME = (1002, 1) "gpu.xid.time" [XIDS] U64 Discrete Unit::SECONDS,
        "When this XID error last occurred",
        "In seconds since 1970, for each GPU and code in hwperf.gpu.xid.count.";
    XID_TOTAL = (1002, 2) "gpu.xid.total" [GPUS] U64 Counter Unit::COUNT,
        "XID errors of any code",
        "Counted since the agent started, those of MIG instances included. It starts at 0, so an \
         alert on its rate also catches the first error.";

    HEALTH = (1003, 0) "gpu.health.overall" [GPUS] U32 Instant Unit::NONE,
        "The worst state of the GPU's subsystems",
        "0 is healthy, 1 a warning and 2 a failure, by DCGM's health checks or, through NVML, by the \
         same limits on the faults that it shows. A GPU that is unavailable has failed, and so has \
         one with an NVLink that is down. Running at the power limit is not counted.";
    HEALTH_STATE = (1003, 1) "gpu.health.state" [SUBSYSTEMS] U32 Instant Unit::NONE,
        "State of a subsystem of a GPU or NVSwitch",
        "0 is healthy, 1 a warning and 2 a failure, by DCGM's health checks. NVML has none.";
    HEALTH_MESSAGE = (1003, 2) "gpu.health.message" [SUBSYSTEMS] String Instant Unit::NONE,
        "What is wrong with a subsystem",
        "DCGM's description of the subsystem's worst incident. Empty while it is healthy.";
    HEALTH_CODE = (1003, 3) "gpu.health.code" [SUBSYSTEMS] U32 Instant Unit::NONE,
        "DCGM's error code for what is wrong with a subsystem",
        "The DCGM_FR number of the subsystem's worst incident. 0 while it is healthy.";

    POLICY_ECC = (1004, 0) "gpu.policy.dbe" [GPUS] U64 Counter Unit::COUNT,
        "Violations: new uncorrected ECC errors",
        "Samples in which hwperf.gpu.ecc.dbe.volatile.total rose, since the agent started.";
    POLICY_PCIE = (1004, 1) "gpu.policy.pcie" [GPUS] U64 Counter Unit::COUNT,
        "Violations: new PCIe replays",
        "Samples in which hwperf.gpu.pcie.replays rose, since the agent started.";
    POLICY_RETIRED = (1004, 2) "gpu.policy.retired_pages" [GPUS] U64 Counter Unit::COUNT,
        "Violations: too many retired pages",
        "Times that the retired pages were found to have passed gpu.policy.max_retired_pages.";
    POLICY_THERMAL = (1004, 3) "gpu.policy.thermal" [GPUS] U64 Counter Unit::COUNT,
        "Violations: too hot",
        "Times that the GPU went above gpu.policy.max_celsius or, without that, reached its own \
         slowdown temperature.";
    POLICY_POWER = (1004, 4) "gpu.policy.power" [GPUS] U64 Counter Unit::COUNT,
        "Violations: too much power",
        "Times that the board went above gpu.policy.max_watts or, without that, above its enforced \
         power limit.";
    POLICY_NVLINK = (1004, 5) "gpu.policy.nvlink" [GPUS] U64 Counter Unit::COUNT,
        "Violations: new NVLink errors",
        "Samples in which a CRC, replay or recovery count of hwperf.gpu.nvlink.errors rose or, from \
         NVLink 5 on, hwperf.gpu.nvlink.port.rx_errors, .integrity_errors or .recoveries.";
    POLICY_XID = (1004, 6) "gpu.policy.xid" [GPUS] U64 Counter Unit::COUNT,
        "Violations: new XID errors",
        "Samples in which hwperf.gpu.xid.total rose, since the agent started.";

    PROCESS_COUNT = (1005, 0) "gpu.processes" [GPUS] U32 Instant Unit::COUNT,
        "Processes that use the GPU",
        "Compute, graphics and MPS processes, each counted once.";
    PROCESS_MEMORY = (1005, 1) "gpu.proc.memory.used" [PROCESSES] U64 Instant Unit::BYTES,
        "Device memory that a process holds on a GPU",
        "In bytes. A process that uses several GPUs has an instance for each.";
    PROCESS_SM = (1005, 2) "gpu.proc.utilization" [PROCESSES] Double Instant Unit::PERCENT,
        "Time during which a process had a kernel running",
        "In percent, from the driver's samples. A process has none while it shares its GPU with \
         another, since the driver cannot tell them apart, nor in MIG mode.";
    PROCESS_MEMORY_LOAD = (1005, 3) "gpu.proc.memory.utilization" [PROCESSES] Double Instant Unit::PERCENT,
        "Time during which a process read or wrote device memory",
        "In percent, from the driver's samples of memory activity.";
    PROCESS_ENCODER = (1005, 4) "gpu.proc.encoder.utilization" [PROCESSES] Double Instant Unit::PERCENT,
        "Load that a process puts on the video encoder",
        "In percent, from the driver's samples of the encoder.";
    PROCESS_DECODER = (1005, 5) "gpu.proc.decoder.utilization" [PROCESSES] Double Instant Unit::PERCENT,
        "Load that a process puts on the video decoder",
        "In percent, from the driver's samples of the decoder.";
    PROCESS_BUSY = (1005, 6) "gpu.proc.time.busy" [PROCESSES] U64 Counter Unit::NANOSECONDS,
        "GPU time of a process",
        "The GPU's busy time while the process had it to itself. It has no value while the GPU is \
         shared; that time is in hwperf.gpu.time.unattributed.";
    UNATTRIBUTED = (1005, 7) "gpu.time.unattributed" [GPUS] U64 Counter Unit::NANOSECONDS,
        "Busy time of the GPU that belongs to no one process",
        "The part of hwperf.gpu.time.busy in which several processes shared the GPU, or for which \
         the driver named none that the agent had seen.";

    NEAR_CPUS = (1006, 0) "gpu.topology.cpus" [GPUS] String Discrete Unit::NONE,
        "The CPUs nearest to the GPU",
        "A list such as 0-15,32-47, as taskset -c takes it.";
    PATH = (1006, 1) "gpu.topology.path" [PAIRS] String Discrete Unit::NONE,
        "The PCIe path between two GPUs",
        "From near to far: board, switch, switches, host_bridge, node or system.";
    PAIR_LINKS = (1006, 2) "gpu.topology.nvlinks" [PAIRS] U32 Discrete Unit::COUNT,
        "NVLinks between two GPUs",
        "Direct links, or those that both have to NVSwitches. 0 if they only share PCIe.";
    LINK_STATE = (1006, 3) "nvlink.state" [LINKS] U32 Instant Unit::NONE,
        "State of a GPU's NVLink",
        "1 is disabled, 2 down and 3 up. Links that the GPU lacks have no instance.";
    PORT_STATE = (1006, 4) "nvswitch.port.state" [PORTS] U32 Instant Unit::NONE,
        "State of an NVSwitch's port",
        "1 is disabled, 2 down and 3 up. Ports that the switch lacks have no instance.";
}

pub fn fixed_metrics() -> Vec<Metric> {
    let mut metrics = declared();
    for field in fields::served() {
        for &kind in field.kinds {
            metrics.push(value_metric(field, kind));
            metrics.extend(total_metric(field, kind));
        }
    }
    metrics.extend(PROFILED_KINDS.map(profiled_metric));
    metrics.extend(PROFILED_KINDS.map(covered_metric));
    metrics.extend((0..THROTTLE_REASONS.len()).flat_map(throttle_metrics));
    metrics
}

/// The metrics of a field that the config names by its number.
pub fn raw_metrics(id: u16) -> [Metric; 2] {
    let variants = [
        (MetricVariant::RawNumber, "field", Type::Double),
        (MetricVariant::RawText, "field.text", Type::String),
    ];
    variants.map(|(variant, branch, ty)| {
        let what = if ty == Type::String { "text" } else { "a number" };
        let name = format!("hwperf.gpu.{branch}.{id}");
        Metric::new(EntityKind::Gpu.metric(variant, id), name, ty, Instant, Unit::NONE)
            .over(GPUS)
            .help(
                format!("DCGM field {id}, if it is {what}"),
                format!("Field {id} as DCGM gives it, in DCGM's unit, be it a gauge or a counter."),
            )
    })
}

impl EntityKind {
    /// A metric of each entity of this kind, without its help.
    fn declare(
        self,
        id: MetricId,
        leaf: &str,
        ty: Type,
        semantics: Semantics,
        unit: Unit,
    ) -> Metric {
        let metric = Metric::new(id, format!("{}.{leaf}", self.prefix()), ty, semantics, unit);
        if self == Self::System { metric } else { metric.over(self.indom()) }
    }

    /// Where several kinds have the same metric, the one-line help says whose it is.
    fn summary(self, summary: &str) -> String {
        let is_shared = self.is_mig() || matches!(self, Self::Core | Self::Link);
        if is_shared { format!("{summary}, by {}", self.noun()) } else { summary.to_owned() }
    }
}

fn value_metric(field: &DcgmField, kind: EntityKind) -> Metric {
    let (summary, more) = field.help.split_once(" | ").unwrap_or((field.help, ""));
    let unit = field.unit;
    let locked =
        if fields::is_profiling(field.id) { "It has no value under the lock." } else { "" };
    let names = Vec::from_iter(fields::names(field.id)).join(" or ");
    let origin = format!("DCGM field {}, {names}, of the {}.", field.id, kind.noun());
    let parts = [more, unit.note, locked, &origin];
    let help = parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(" ");
    let semantics = if field.rate == SampleRate::Fixed { Discrete } else { unit.semantics };
    let id = kind.metric(MetricVariant::Value, field.id);
    kind.declare(id, field.metric, unit.ty, semantics, unit.unit).help(kind.summary(summary), help)
}

fn total_metric(field: &DcgmField, kind: EntityKind) -> Option<Metric> {
    let gauge = format!("{}.{}", kind.prefix(), field.metric);
    let (unit, meaning) = match field.unit.is_share() {
        true => (Unit::NANOSECONDS, "a second at 100 percent adds a second"),
        false => (Unit::BYTES, "it counts bytes"),
    };
    let summary = format!("{}, accumulated", field.help.split(" | ").next()?);
    let help = match LOAD_FIELDS.contains(&field.id) {
        true => format!(
            "The integral of {gauge}, from the driver's own record of every moment: {meaning}. \
             Where that record cannot be read, as through an engine on another host, it is sampled \
             at random times, and the GPU has the label busy_time=sampled."
        ),
        false => format!(
            "Every sample of {gauge} is added to this, so that a slow archive misses no burst: \
             {meaning}."
        ),
    };
    let id = kind.metric(MetricVariant::Total, field.id);
    let metric = kind.declare(id, field.total?, Type::U64, Counter, unit);
    Some(metric.help(kind.summary(&summary), help))
}

fn profiled_metric(kind: EntityKind) -> Metric {
    let help = format!(
        "Divide the growth of the other counters in {}.prof by the growth of this. It stands still \
         under the lock, and whenever else there are no profiling readings.",
        kind.prefix()
    );
    let summary = "Time for which profiling fields were measured";

    kind.declare(profiled_time(kind), "prof.enabled", Type::U64, Counter, Unit::NANOSECONDS)
        .help(kind.summary(summary), help)
}

fn covered_metric(kind: EntityKind) -> Metric {
    let help = "Equal to prof.enabled, but with no value whenever the profiling fields have none. \
                In a replayed archive the two differ exactly where PCP interpolates across a gap.";
    let summary = "Time that the profiling counters cover, while they have values";

    kind.declare(covered_time(kind), "prof.covered", Type::U64, Counter, Unit::NANOSECONDS)
        .help(kind.summary(summary), help)
}

fn throttle_metrics(bit: usize) -> [Metric; 2] {
    let (name, cause) = THROTTLE_REASONS[bit];
    let leaf = format!("throttle.active.{name}");
    let active =
        EntityKind::Gpu.declare(throttle_active(bit), &leaf, Type::U32, Instant, Unit::NONE).help(
            format!("Whether the clocks are low because {cause}"),
            format!("Bit {bit} of hwperf.gpu.throttle.reasons: 1 for yes, 0 for no."),
        );
    let leaf = format!("throttle.events.{name}");
    let events =
        EntityKind::Gpu.declare(throttle_events(bit), &leaf, Type::U64, Counter, Unit::COUNT).help(
            format!("Times that the clocks fell because {cause}"),
            format!("Samples in which hwperf.gpu.throttle.active.{name} turned to 1."),
        );
    [active, events]
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;
    use crate::source::gpu::fields::entity_kind::HIGHEST_FIELD;

    #[test]
    fn names_ids_and_help_are_each_a_metrics_own() {
        let mut metrics = fixed_metrics();
        metrics.extend([150, HIGHEST_FIELD].into_iter().flat_map(raw_metrics));
        let names: HashSet<&str> = metrics.iter().map(|metric| &*metric.name).collect();
        assert_eq!(names.len(), metrics.len());
        let (mut ids, mut summaries) = (HashSet::new(), HashSet::new());
        for Metric { id, name, summary, .. } in &metrics {
            assert!(ids.insert(id) && (64..1024).contains(&id.cluster()), "{name}");
            assert!(summaries.insert(summary), "{name}");
            let mut ancestors = name.match_indices('.').map(|(end, _)| &name[..end]);
            assert!(!ancestors.any(|ancestor| names.contains(ancestor)), "{name}");
        }
    }

    #[test]
    fn a_pmid_follows_from_kind_and_field() {
        assert_eq!(EntityKind::Gpu.metric(MetricVariant::Value, 150), MetricId::new(64, 150));
        assert_eq!(EntityKind::Link.metric(MetricVariant::Total, 1532), MetricId::new(169, 508));
        assert_eq!(field_of(MetricId::new(169, 508)), Some(1532));
        assert_eq!(field_of(profiled_time(EntityKind::Gpu)), None);
    }
}
