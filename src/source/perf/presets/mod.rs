//! Presets: which events give each `hwperf.cpu` and `hwperf.uncore` metric on a machine.

mod memory;
mod models;
mod topdown;

use serde::Deserialize;

use super::event::{self, Catalogue, EventSpec, NO_CORE_PMU, Resolved};
use super::machine::{Machine, Vendor};
pub use models::Model;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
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
pub enum Quantity {
    Cycles,
    Instructions,
    RefCycles,
    Flops,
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
    MemoryRead,
    MemoryWrite,
    MemoryTotal,
    PackageEnergy,
    DramEnergy,
}

/// One event of a preset, and what each of its counts adds to which quantities.
pub struct Ingredient {
    pub name: String,
    pub spec: EventSpec,
    pub resolved: Resolved,
    pub feeds: Vec<(Quantity, f64)>,
}

/// A preset on one machine.
#[derive(Default)]
pub struct Recipe {
    pub ingredients: Vec<Ingredient>,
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

    pub fn recipe(self, machine: &Machine) -> Recipe {
        let mut cook =
            Cook { machine, model: Model::of(&machine.processor), recipe: Recipe::default() };
        match self {
            Self::Memory => memory::add(&mut cook),
            Self::Energy => cook.energy(),
            _ if machine.cores().next().is_none() => cook.lacks("", NO_CORE_PMU),
            Self::Ipc => cook.ipc(),
            Self::Flops => cook.flops(),
            Self::Topdown => topdown::add(&mut cook),
            Self::Cache => {
                cook.add("references", "cache-references", Quantity::CacheReferences);
                cook.add("misses", "cache-misses", Quantity::CacheMisses);
                cook.add("l1d_misses", "L1-dcache-load-misses", Quantity::L1dMisses);
            }
            Self::Branch => {
                cook.add("instructions", "branch-instructions", Quantity::Branches);
                cook.add("misses", "branch-misses", Quantity::BranchMisses);
            }
        }
        cook.recipe
    }
}

/// An ingredient before it is looked up: its name, its event and what it feeds.
type Draft = (String, String, Vec<(Quantity, f64)>);

struct Cook<'a> {
    machine: &'a Machine,
    model: Option<&'static Model>,
    recipe: Recipe,
}

impl Cook<'_> {
    fn lacks(&mut self, part: &str, why: impl Into<String>) {
        self.recipe.missing.push((part.to_owned(), why.into()));
    }

    fn look_up(&self, (name, text, feeds): Draft) -> Result<Ingredient, String> {
        let spec = text.parse()?;
        let resolved = event::resolve(&spec, self.machine, &KernelNamesOnly)?;
        Ok(Ingredient { name, spec, resolved, feeds })
    }

    /// Adds all of the events or none: part of a sum would be a wrong number.
    fn add_all(&mut self, part: &str, drafts: impl IntoIterator<Item = Draft>) {
        match drafts.into_iter().map(|draft| self.look_up(draft)).collect::<Result<Vec<_>, _>>() {
            Ok(ingredients) => self.recipe.ingredients.extend(ingredients),
            Err(why) => self.lacks(part, why),
        }
    }

    fn add(&mut self, name: &str, event: &str, quantity: Quantity) {
        self.add_all(name, [(name.to_owned(), event.to_owned(), vec![(quantity, 1.0)])]);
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

    fn ipc(&mut self) {
        self.add("cycles", "cycles", Quantity::Cycles);
        self.add("instructions", "instructions", Quantity::Instructions);
        let vendor = self.machine.processor.vendor;
        if vendor == Vendor::Intel
            || self.machine.cores().all(|(_, pmu)| pmu.event("ref-cycles").is_some())
        {
            self.add("ref_cycles", "ref-cycles", Quantity::RefCycles);
        } else if self.offers("msr", "mperf") {
            // MPERF, too, ticks at the base frequency while the CPU is not halted.
            self.add("ref_cycles", "msr/mperf/", Quantity::RefCycles);
        } else {
            self.lacks("ref_cycles", "this processor has no reference cycle counter");
        }
    }

    fn flops(&mut self) {
        for (_, pmu) in self.machine.cores() {
            let whole = self.part(&pmu.name, "");
            let rows = self
                .model
                .and_then(|model| model.core(&pmu.name))
                .map_or(&[][..], |core| core.flops);
            if rows.is_empty() {
                self.lacks(&whole, self.no_events_for("FLOPs"));
            }
            let draft = |&(name, terms, weight): &models::Row| {
                (
                    self.part(&pmu.name, name),
                    format!("{}/{terms}/", pmu.name),
                    vec![(Quantity::Flops, weight)],
                )
            };
            let drafts: Vec<Draft> = rows.iter().map(draft).collect();
            self.add_all(&whole, drafts);
        }
    }

    fn energy(&mut self) {
        let Some(&(_, rapl)) = self.machine.family("power").first() else {
            return self.lacks("", "this machine has no RAPL PMU");
        };
        for (name, event, quantity) in [
            ("package", "energy-pkg", Quantity::PackageEnergy),
            ("dram", "energy-ram", Quantity::DramEnergy),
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
                None => self.lacks(name, format!("RAPL has no {event} here")),
            }
        }
    }
}

/// What the kernel makes one RAPL count on every processor.
pub const RAPL_JOULES: f64 = 1.0 / (1_u64 << 32) as f64;

/// Presets must not depend on libpfm.
struct KernelNamesOnly;

impl Catalogue for KernelNamesOnly {
    fn encode(&self, _: &str, _: &Machine) -> Result<event::Encoding, String> {
        Err("presets use no other".into())
    }

    fn pmus(&self) -> Result<Vec<String>, String> {
        Ok(Vec::new())
    }
}
