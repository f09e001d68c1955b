//! The metrics of `hwperf.cpu`, `hwperf.uncore` and `hwperf.event`, and their instances.

use std::collections::BTreeSet;

use super::count::Statistic;
use super::machine::{Cpu, Place};
use super::plan::{Plan, PlannedEvent, SeriesKey, TimeFamily};
use super::presets::{Preset, PresetQuantity};
use crate::ids::Slot;
use crate::metric::{Indom, Instance, Metric, MetricId, Semantics, Type, Unit, metrics};

/// The instance domain of `hwperf.cpu`. An instance's id is its CPU's number.
pub const CPU_INDOM: Indom = Indom(2);
/// The instance domain of `hwperf.uncore`.
pub const SOCKET_INDOM: Indom = Indom(3);
/// The instance domain of every `hwperf.event`. A CPU's id is its number; other ids are 2^28 and
/// up.
pub const EVENT_INDOM: Indom = Indom(4);

const CPU_CLUSTER: u32 = 2;
const UNCORE_CLUSTER: u32 = 3;

metrics! {
    pub fn of_config() under "hwperf.config.";

    PRESETS = (2, 26) "presets" String Discrete Unit::NONE,
    "The presets that the config names",
    "Their names, with spaces between, or the word default. pmlogconf has each CPU's top-down \
     counters archived only if topdown is among them.";
}

/// The item of its PMID, the end of its name, its series, its unit, and its help.
type FixedMetricRow = (u32, &'static str, SeriesKey, Unit, &'static str, &'static str);

const fn of(quantity: PresetQuantity) -> SeriesKey {
    SeriesKey::Quantity(quantity)
}

const fn time_of(preset: Preset) -> SeriesKey {
    SeriesKey::Enabled(TimeFamily::Preset(preset))
}

#[rustfmt::skip]
const CPU: &[FixedMetricRow] = &[
    (0, "enabled", SeriesKey::Enabled(TimeFamily::Cpu), Unit::NANOSECONDS, "Time for which the CPU's counters were measuring",
     "It grows while any of the CPU's presets is counted, and stands still while a user holds the lock or other events \
      keep ours off the hardware. Each preset has a time counter of its own, such as hwperf.cpu.flops_enabled."),
    (1, "running", SeriesKey::Running(TimeFamily::Cpu), Unit::NANOSECONDS, "Time for which the CPU's events really had a counter",
     "The mean over the presets' events on this CPU. It grows as fast as hwperf.cpu.enabled unless they are \
      multiplexed; then the ratio is the share that was counted, and the rest of each count is an estimate."),
    (2, "cycles", of(PresetQuantity::Cycles), Unit::COUNT, "Core clock cycles while the CPU was not halted",
     "Cycles at the frequency that the core really ran at, in user and kernel mode. From the ipc preset."),
    (3, "instructions", of(PresetQuantity::Instructions), Unit::COUNT, "Instructions retired",
     "Instructions that completed, in user and kernel mode. Divide by hwperf.cpu.cycles for IPC. From the ipc preset."),
    (4, "ref_cycles", of(PresetQuantity::RefCycles), Unit::COUNT, "Base clock cycles while the CPU was not halted",
     "Cycles at the processor's base frequency, whatever the core ran at. hwperf.cpu.cycles over this is the turbo \
      or throttling ratio. From the ipc preset; Arm has none."),
    (5, "flops", of(PresetQuantity::Flops), Unit::COUNT, "Floating-point operations retired",
     "Single and double precision together. A vector instruction counts once for each element, masked or not, and a \
      fused multiply-add twice. Intel's x87, half-precision and AMX work is not included. Grace counts \
      every precision, and operations that were only speculated too. From the flops preset."),
    (6, "cache.references", of(PresetQuantity::CacheReferences), Unit::COUNT, "Accesses to the cache that perf reports on",
     "perf's cache-references: the last level on Intel, L2 on AMD Zen and the L1 data cache on Arm. From the cache preset."),
    (7, "cache.misses", of(PresetQuantity::CacheMisses), Unit::COUNT, "Misses in the cache that perf reports on",
     "perf's cache-misses, in the same cache as hwperf.cpu.cache.references. From the cache preset."),
    (8, "cache.l1d_misses", of(PresetQuantity::L1dMisses), Unit::COUNT, "Misses in the L1 data cache",
     "perf's L1-dcache-load-misses, which on some processors includes lines fetched for stores. From the cache preset."),
    (9, "branch.instructions", of(PresetQuantity::Branches), Unit::COUNT, "Branch instructions retired",
     "Branches of every kind, taken or not. From the branch preset."),
    (10, "branch.misses", of(PresetQuantity::BranchMisses), Unit::COUNT, "Branches mispredicted",
     "Divide by hwperf.cpu.branch.instructions for the misprediction ratio. From the branch preset."),
    (11, "topdown.slots", of(PresetQuantity::Slots), Unit::COUNT, "Pipeline slots available",
     "The chances to issue one operation: cycles times the width of the core. Divide the other topdown counters by this. \
      On AMD it includes the slots that the sibling thread took. From the topdown preset."),
    (12, "topdown.retiring", of(PresetQuantity::Retiring), Unit::COUNT, "Pipeline slots that did useful work",
     "Slots whose operation retired. From the topdown preset."),
    (13, "topdown.bad_speculation", of(PresetQuantity::BadSpeculation), Unit::COUNT, "Pipeline slots wasted on wrong guesses",
     "Slots lost to mispredicted branches and pipeline restarts. From the topdown preset."),
    (14, "topdown.frontend_bound", of(PresetQuantity::FrontendBound), Unit::COUNT, "Pipeline slots left empty by the front end",
     "Slots for which no instruction had been fetched and decoded in time. From the topdown preset."),
    (15, "topdown.backend_bound", of(PresetQuantity::BackendBound), Unit::COUNT, "Pipeline slots stalled by the back end",
     "Slots that waited for memory or for an execution unit. From the topdown preset."),
    (16, "ipc_enabled", time_of(Preset::Ipc), Unit::NANOSECONDS, "Time for which cycles and instructions were measured",
     "The time that hwperf.cpu.cycles, .instructions and .ref_cycles stand for. It stops whenever the ipc preset does, \
      so divide by its rate to get a true rate."),
    (17, "flops_enabled", time_of(Preset::Flops), Unit::NANOSECONDS, "Time for which floating-point operations were measured",
     "The time that hwperf.cpu.flops stands for. It stops whenever the flops preset does, \
      so divide by its rate to get a true rate."),
    (18, "cache.enabled", time_of(Preset::Cache), Unit::NANOSECONDS, "Time for which the caches were measured",
     "The time that the hwperf.cpu.cache counters stand for. It stops whenever the cache preset does, \
      so divide by its rate to get a true rate."),
    (19, "branch.enabled", time_of(Preset::Branch), Unit::NANOSECONDS, "Time for which branches were measured",
     "The time that the hwperf.cpu.branch counters stand for. It stops whenever the branch preset does, \
      so divide by its rate to get a true rate."),
    (20, "topdown.enabled", time_of(Preset::Topdown), Unit::NANOSECONDS, "Time for which pipeline slots were measured",
     "The time that the hwperf.cpu.topdown counters stand for. It stops whenever the topdown preset does, \
      so divide by its rate to get a true rate."),
    (21, "topdown.heavy_operations", of(PresetQuantity::HeavyOperations), Unit::COUNT, "Pipeline slots that retired a heavy operation",
     "The part of hwperf.cpu.topdown.retiring whose instructions take two or more operations, or microcode. \
      From the topdown preset, on Sapphire Rapids and later."),
    (22, "topdown.branch_mispredicts", of(PresetQuantity::BranchMispredicts), Unit::COUNT, "Pipeline slots wasted on mispredicted branches",
     "A part of hwperf.cpu.topdown.bad_speculation; the rest is pipeline restarts. From the topdown preset, on Sapphire Rapids and later."),
    (23, "topdown.fetch_latency", of(PresetQuantity::FetchLatency), Unit::COUNT, "Pipeline slots lost while nothing was fetched",
     "The part of hwperf.cpu.topdown.frontend_bound that instruction cache misses and the like cause; the rest is \
      fetch bandwidth. From the topdown preset, on Sapphire Rapids and later."),
    (24, "topdown.memory_bound", of(PresetQuantity::MemoryBound), Unit::COUNT, "Pipeline slots stalled by loads and stores",
     "The part of hwperf.cpu.topdown.backend_bound that waited for the caches or for memory; the rest waited for the \
      core's execution units. From the topdown preset, on Sapphire Rapids and later."),
    (25, "scalar_flops", of(PresetQuantity::ScalarFlops), Unit::COUNT, "Floating-point operations of scalar instructions",
     "The part of hwperf.cpu.flops that no vector instruction did. From the flops preset, on Intel's cores that give it \
      a counter of its own: not on E-cores, nor on Skylake-SP and Cascade Lake with SMT."),
];

#[rustfmt::skip]
const UNCORE: &[FixedMetricRow] = &[
    (0, "enabled", SeriesKey::Enabled(TimeFamily::Uncore), Unit::NANOSECONDS, "Time for which the socket's counters were measuring",
     "The time that the hwperf.uncore.memory counters stand for, or the energy counters where memory is not counted. \
      It stands still while they are released, so divide a counter's rate by this one's to get a true rate."),
    (1, "running", SeriesKey::Running(TimeFamily::Uncore), Unit::NANOSECONDS, "Time for which the socket's events really had a counter",
     "The mean over the events behind hwperf.uncore.enabled. Their ratio is the share that was counted; the rest is an estimate."),
    (2, "memory.read", of(PresetQuantity::MemoryRead), Unit::BYTES, "Bytes read from DRAM",
     "Summed over the socket's memory controllers, Xeon Max's HBM included, for all cores and devices. Zen 2 and 3 give only the total. \
      Grace leaves out the traffic of its GPU, and most of PCIe's. From the memory preset."),
    (3, "memory.write", of(PresetQuantity::MemoryWrite), Unit::BYTES, "Bytes written to DRAM",
     "Writes of all cores and devices, summed over the socket's memory controllers. Zen 2 and 3 give only the total. \
      Grace leaves out the traffic of its GPU, and most of PCIe's. From the memory preset."),
    (4, "memory.total", of(PresetQuantity::MemoryTotal), Unit::BYTES, "Bytes read from and written to DRAM",
     "Its rate is the socket's memory bandwidth. Grace leaves out the traffic of its GPU, and most of PCIe's. From the memory preset."),
    (5, "energy.enabled", time_of(Preset::Energy), Unit::NANOSECONDS, "Time for which the socket's energy was measured",
     "The time that the energy counters stand for. They are read at most every 100 ms, and go on under the lock if \
      lock.keep_energy is set, so divide their rates by this one's to get true power."),
    (6, "energy.package", of(PresetQuantity::PackageEnergy), Unit::MICROJOULES, "Energy used by the processor package",
     "RAPL's figure for the whole socket, cores and uncore. Its rate is in microwatts. From the energy preset."),
    (7, "energy.dram", of(PresetQuantity::DramEnergy), Unit::MICROJOULES, "Energy used by the socket's DRAM",
     "RAPL's figure for the memory attached to the socket, which Intel's servers give. Its rate is in microwatts. From the energy preset."),
    (8, "memory.enabled", time_of(Preset::Memory), Unit::NANOSECONDS, "Time for which the socket's memory traffic was measured",
     "The time that the hwperf.uncore.memory counters stand for. It stops whenever the memory preset does, \
      so divide by its rate to get a true rate."),
];

/// Every fixed metric, with the series and the reading behind it.
pub fn fixed() -> impl Iterator<Item = (Metric, &'static SeriesKey, Statistic)> {
    let families =
        [("cpu", CPU_CLUSTER, CPU_INDOM, CPU), ("uncore", UNCORE_CLUSTER, SOCKET_INDOM, UNCORE)];
    families.into_iter().flat_map(|(family, cluster, indom, rows)| {
        rows.iter().map(move |(item, name, key, unit, summary, help)| {
            let (id, name) = (MetricId::new(cluster, *item), format!("hwperf.{family}.{name}"));
            let metric = Metric::new(id, name, Type::U64, Semantics::Counter, *unit)
                .over(indom)
                .help(*summary, *help);
            let statistic = match key {
                SeriesKey::Enabled(_) => Statistic::Covered,
                SeriesKey::Running(_) => Statistic::Running,
                _ => Statistic::Count,
            };
            (metric, key, statistic)
        })
    })
}

/// The leaves of an event's slot.
pub const VALUE: u32 = 0;
pub const LEVEL: u32 = 1;
pub const ENABLED: u32 = 2;
pub const RUNNING: u32 = 3;

/// The four metrics of an entry. `event` is `None` where this machine lacks it.
pub fn of_entry(name: &str, text: &str, slot: Slot, event: Option<&PlannedEvent>) -> [Metric; 4] {
    let metric = |leaf, end: &str, ty, semantics, unit| {
        Metric::new(slot.metric(leaf), format!("hwperf.event.{name}.{end}"), ty, semantics, unit)
            .over(EVENT_INDOM)
            .label("event", text)
    };
    let counter = |leaf, end, unit| metric(leaf, end, Type::U64, Semantics::Counter, unit);
    let mut value = counter(VALUE, "value", Unit::COUNT).help(
        format!("Count of {name} ({text})"),
        "The count of {name}, scaled up for any time that it was multiplexed. Multiply by the scale label, if any, to get the unit label's unit.",
    );
    let mut level = metric(LEVEL, "level", Type::Double, Semantics::Instant, Unit::NONE).help(
        format!("Level of {name} ({text}), if it is a gauge"),
        "The present reading of {name}, in the unit label's unit. An event that counts has no level.",
    );
    if let Some(resolved) = event.map(|event| &event.resolved) {
        if let Some(scale) = resolved.scale {
            value = value.label("scale", scale);
        }
        if let Some(unit) = resolved.unit.as_deref() {
            (value, level) = (value.label("unit", unit), level.label("unit", unit));
        }
    }
    let enabled = counter(ENABLED, "enabled", Unit::NANOSECONDS).help(
        format!("Time for which {name} was switched on"),
        "It stands still while a user holds the lock, so divide the rate of {name} by this one's to get a true rate.",
    );
    let running = counter(RUNNING, "running", Unit::NANOSECONDS).help(
        format!("Time for which {name} really had a counter"),
        "Over the time enabled, this is the share of {name} that was counted; the rest is an estimate.",
    );
    [value, level, enabled, running]
}

/// The value of [`PRESETS`].
pub fn named_presets(plan: &Plan) -> String {
    match &plan.named_presets {
        Some(presets) => Vec::from_iter(presets.iter().map(|preset| preset.name())).join(" "),
        None => "default".into(),
    }
}

pub fn instances(indom: Indom, plan: &Plan) -> Vec<Instance> {
    let topology = &plan.machine.topology;
    let places: BTreeSet<Place> = match indom {
        CPU_INDOM => plan.cpus.iter().map(Place::Cpu).collect(),
        SOCKET_INDOM => topology.cpus.iter().map(|cpu| Place::Socket(cpu.socket)).collect(),
        EVENT_INDOM => {
            let events =
                plan.series.iter().filter(|series| matches!(series.key, SeriesKey::Event(_)));
            events.flat_map(|series| &series.rows).map(|row| row.place).collect()
        }
        _ => BTreeSet::new(),
    };
    let instance = |place| match place {
        Place::Socket(socket) if indom == SOCKET_INDOM => labelled(socket, place, plan),
        _ => labelled(place.event_instance(), place, plan),
    };
    places.into_iter().map(instance).collect()
}

pub fn labelled(id: u32, place: Place, plan: &Plan) -> Instance {
    let instance = Instance::new(id, place.to_string());
    let topology = &plan.machine.topology;
    let socket_of = |within: &dyn Fn(&Cpu) -> bool| {
        topology.cpus.iter().find(|cpu| within(cpu)).map_or(0, |cpu| cpu.socket)
    };
    match place {
        Place::Socket(socket) => instance.label("socket", socket),
        Place::Core { socket, core } => instance.label("core", core).label("socket", socket),
        Place::L3(cache) => {
            instance.label("l3cache", cache).label("socket", socket_of(&|cpu| cpu.l3 == cache))
        }
        Place::Cluster(id) => {
            instance.label("cluster", id).label("socket", socket_of(&|cpu| cpu.cluster == id))
        }
        Place::Cpu(id) => {
            let cpu = topology.cpu(id).copied().unwrap_or_default();
            let instance = instance
                .label("cpu", id)
                .label("core", cpu.core)
                .label("socket", cpu.socket)
                .label("node", cpu.node);
            match plan.machine.cores().find(|(_, pmu)| pmu.cpus.contains(id)) {
                Some((_, pmu)) if plan.machine.cores().count() > 1 => {
                    instance.label("core_pmu", pmu.name.as_str())
                }
                _ => instance,
            }
        }
    }
}
