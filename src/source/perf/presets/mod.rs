//! Presets: which events give each `hwperf.cpu` and `hwperf.uncore` metric on a machine.

mod memory;
mod models;
mod topdown;

use serde::Deserialize;

use super::event::{self, EventDatabase, EventSpec, NO_CORE_PMU, ResolvedEvent};
use super::machine::{Machine, Pmu, PmuRole, Vendor};
pub use memory::GRACE_FABRIC;
use models::CoreModel;
pub use models::ProcessorModel;
pub use topdown::is_topdown_free;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Preset {
    Ipc,
    Flops,
    Cache,
    Branch,
    Topdown,
    Memory,
    Energy,
}

/// What a preset measures.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum PresetQuantity {
    Cycles,
    Instructions,
    RefCycles,
    Flops,
    ScalarFlops,
    CacheReferences,
    CacheMisses,
    L1dMisses,
    Branches,
    BranchMisses,
    Slots,
    Retiring,
    BadSpeculation,
    FrontendBound,
    BackendBound,
    HeavyOperations,
    BranchMispredicts,
    FetchLatency,
    MemoryBound,
    MemoryRead,
    MemoryWrite,
    MemoryTotal,
    PackageEnergy,
    DramEnergy,
}

/// One event of a preset, and what each of its counts adds to which quantities.
pub struct PresetEvent {
    pub name: String,
    pub spec: EventSpec,
    pub resolved: ResolvedEvent,
    pub feeds: Vec<(PresetQuantity, f64)>,
}

/// A preset on one machine.
#[derive(Default)]
pub struct ResolvedPreset {
    pub events: Vec<PresetEvent>,
    /// What is left out, and why. The name is empty if that is the whole preset.
    pub missing: Vec<(String, String)>,
}

impl Preset {
    pub const ALL: [Self; 7] = [
        Self::Ipc,
        Self::Flops,
        Self::Cache,
        Self::Branch,
        Self::Topdown,
        Self::Memory,
        Self::Energy,
    ];

    pub const DEFAULT: [Self; 4] = [Self::Ipc, Self::Flops, Self::Memory, Self::Energy];

    pub fn name(self) -> &'static str {
        match self {
            Self::Ipc => "ipc",
            Self::Flops => "flops",
            Self::Cache => "cache",
            Self::Branch => "branch",
            Self::Topdown => "topdown",
            Self::Memory => "memory",
            Self::Energy => "energy",
        }
    }

    /// Finds this preset's events on a machine. `chosen` are all the presets that share the
    /// counters. If top-down is not among them, it gets only the cores on which it takes none.
    pub fn resolve(self, machine: &Machine, chosen: &[Self]) -> ResolvedPreset {
        let mut resolver = PresetResolver {
            machine,
            model: ProcessorModel::of(&machine.processor),
            resolved: ResolvedPreset::default(),
        };
        match self {
            Self::Memory => memory::add(&mut resolver),
            Self::Energy => resolver.energy(),
            _ if machine.cores().next().is_none() => resolver.skip("", NO_CORE_PMU),
            Self::Ipc => resolver.ipc(chosen.contains(&Self::Flops)),
            Self::Flops => resolver.flops(),
            Self::Topdown => topdown::add(&mut resolver, chosen.contains(&Self::Topdown)),
            Self::Cache => resolver.cache(),
            Self::Branch => {
                resolver.add("instructions", "branch-instructions", PresetQuantity::Branches);
                resolver.add("misses", "branch-misses", PresetQuantity::BranchMisses);
            }
        }
        resolver.resolved
    }
}

/// A preset's event before it is looked up: its name, its text and what it feeds.
type UnresolvedEvent = (String, String, Vec<(PresetQuantity, f64)>);

struct PresetResolver<'a> {
    machine: &'a Machine,
    model: Option<&'static ProcessorModel>,
    resolved: ResolvedPreset,
}

impl PresetResolver<'_> {
    fn skip(&mut self, part: &str, why: impl Into<String>) {
        self.resolved.missing.push((part.to_owned(), why.into()));
    }

    fn look_up(&self, (name, text, feeds): UnresolvedEvent) -> Result<PresetEvent, String> {
        let spec = text.parse()?;
        let mut resolved = event::resolve(&spec, self.machine, &KernelNamesOnly)?;
        if self.machine.inventory.has_mediated_pmu {
            for open in &mut resolved.opens {
                open.encoding.exclude.guest = self.machine.pmus[open.pmu].role == PmuRole::Core;
            }
        }
        Ok(PresetEvent { name, spec, resolved, feeds })
    }

    /// Adds all of the events or none: part of a sum would be a wrong number.
    fn add_all(&mut self, part: &str, events: impl IntoIterator<Item = UnresolvedEvent>) {
        match events
            .into_iter()
            .map(|unresolved| self.look_up(unresolved))
            .collect::<Result<Vec<_>, _>>()
        {
            Ok(events) => self.resolved.events.extend(events),
            Err(why) => self.skip(part, why),
        }
    }

    fn add(&mut self, name: &str, event: &str, quantity: PresetQuantity) {
        self.add_all(name, [(name.to_owned(), event.to_owned(), vec![(quantity, 1.0)])]);
    }

    fn core(&self, pmu: &Pmu) -> Option<&'static CoreModel> {
        self.model?.core(&pmu.name)
    }

    fn offers(&self, family: &str, event: &str) -> bool {
        self.machine.family(family).iter().any(|(_, pmu)| pmu.event(event).is_some())
    }

    /// Names a part for its PMU where there are several kinds of core.
    fn part(&self, pmu: &str, name: &str) -> String {
        match (self.machine.cores().count(), name) {
            (1, _) => name.to_owned(),
            (_, "") => pmu.to_owned(),
            _ => format!("{pmu}.{name}"),
        }
    }

    fn no_events_for(&self, what: &str) -> String {
        let processor = &self.machine.processor;
        match (self.model, processor.vendor) {
            (Some(model), _) => format!("this kind of {} core cannot count {what}", model.name),
            (None, Vendor::Intel | Vendor::Amd) => {
                format!(
                    "no events for {what} are known on family {:#x} model {:#x}",
                    processor.family, processor.model
                )
            }
            (None, _) => format!("no events for {what} are known on this processor"),
        }
    }

    /// Whether the watchdog has the fixed cycles counter, and FLOPs need all the general ones.
    fn has_no_counter_for_cycles(&self) -> bool {
        let is_full = |core: &CoreModel| {
            core.flops(self.machine).len() == core.general_counters(self.machine)
        };
        self.machine.watchdog
            && self.machine.cores().all(|(_, pmu)| self.core(pmu).is_some_and(is_full))
    }

    fn ipc(&mut self, beside_flops: bool) {
        // APERF counts the same cycles and takes no counter, but cannot leave guests out.
        let needs_aperf = beside_flops
            && self.has_no_counter_for_cycles()
            && self.offers("msr", "aperf")
            && !self.machine.inventory.has_mediated_pmu;
        if !needs_aperf {
            self.add("cycles", "cycles", PresetQuantity::Cycles);
        }
        self.add("instructions", "instructions", PresetQuantity::Instructions);
        if needs_aperf {
            // APERF must not lead the group, since a group is scheduled by its leader's PMU.
            self.add("cycles", "msr/aperf/", PresetQuantity::Cycles);
        }
        // MPERF, too, ticks at the base frequency while the CPU is not halted. On AMD it spares a
        // general counter, which is the one that a job's exact counts need.
        let is_intel = self.machine.processor.vendor == Vendor::Intel;
        if !is_intel && self.offers("msr", "mperf") {
            self.add("ref_cycles", "msr/mperf/", PresetQuantity::RefCycles);
        } else if is_intel || self.machine.cores().all(|(_, pmu)| pmu.event("ref-cycles").is_some())
        {
            self.add("ref_cycles", "ref-cycles", PresetQuantity::RefCycles);
        } else {
            self.skip("ref_cycles", "this processor has no reference cycle counter");
        }
    }

    fn flops_events(&self, pmu: &Pmu) -> &'static [models::WeightedEvent] {
        self.core(pmu).map_or(&[], |core| core.flops(self.machine))
    }

    fn flops(&mut self) {
        // A job's scalar FLOPs are divided by all of its FLOPs, so both must be of the same cores.
        let mut kinds = self.machine.cores().map(|(_, pmu)| self.flops_events(pmu));
        let has_scalar = kinds.all(|rows| rows.is_empty() || rows.contains(&models::SCALAR));
        for (_, pmu) in self.machine.cores() {
            let whole = self.part(&pmu.name, "");
            let rows = self.flops_events(pmu);
            if rows.is_empty() {
                self.skip(&whole, self.no_events_for("FLOPs"));
            }
            let unresolved = |&row @ (name, terms, weight): &models::WeightedEvent| {
                let mut feeds = vec![(PresetQuantity::Flops, weight)];
                if has_scalar && row == models::SCALAR {
                    feeds.push((PresetQuantity::ScalarFlops, weight));
                }
                (self.part(&pmu.name, name), format!("{}/{terms}/", pmu.name), feeds)
            };
            let events: Vec<UnresolvedEvent> = rows.iter().map(unresolved).collect();
            self.add_all(&whole, events);
        }
    }

    fn cache(&mut self) {
        self.add("references", "cache-references", PresetQuantity::CacheReferences);
        self.add("misses", "cache-misses", PresetQuantity::CacheMisses);
        self.add("l1d_misses", "L1-dcache-load-misses", PresetQuantity::L1dMisses);
        for (index, pmu) in self.machine.cores() {
            if self.core(pmu).is_some_and(|core| !core.has_l1d_misses) {
                let part = self.part(&pmu.name, "l1d_misses");
                self.skip(&part, "the kernel has no event for L1 misses on Intel's E-cores");
                self.resolved.events.retain_mut(|event| {
                    event.resolved.opens.retain(|o| o.pmu != index || event.name != "l1d_misses");
                    !event.resolved.opens.is_empty()
                });
            }
        }
    }

    fn energy(&mut self) {
        let Some(&(_, rapl)) = self.machine.family("power").first() else {
            return self.skip(
                "",
                "this machine has no RAPL PMU, as in a VM or on a kernel older than the processor",
            );
        };
        for (name, event, quantity) in [
            ("package", "energy-pkg", PresetQuantity::PackageEnergy),
            ("dram", "energy-ram", PresetQuantity::DramEnergy),
        ] {
            match rapl.event(event) {
                Some(found) => {
                    let microjoules = found.scale.unwrap_or(RAPL_JOULES) * 1e6;
                    self.add_all(
                        name,
                        [(
                            name.to_owned(),
                            format!("power/{event}/"),
                            vec![(quantity, microjoules)],
                        )],
                    );
                }
                None => self.skip(name, format!("RAPL has no {event} here")),
            }
        }
    }
}

/// What the kernel makes one RAPL count on every processor.
pub const RAPL_JOULES: f64 = 1.0 / (1_u64 << 32) as f64;

/// An empty database, since presets must work without perf and libpfm.
struct KernelNamesOnly;

impl EventDatabase for KernelNamesOnly {
    fn encode(&self, _: &str, _: &Machine) -> Result<event::Encoding, String> {
        Err("presets use only the kernel's event names".into())
    }

    fn pmus(&self) -> Result<Vec<String>, String> {
        Ok(Vec::new())
    }
}
