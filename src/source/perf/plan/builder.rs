//! Collects events into a plan, sharing counters where that is allowed.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::super::CpuList;
use super::super::event::{self, Catalogue, Encoding, EventSpec};
use super::super::machine::{Machine, Place, Scope};
use super::super::presets::Preset;
use super::budget::plain_form;
use super::{Counter, Event, Family, Key, Origin, Plan, Row, Series, Skipped};

/// Bounds the memory and the descriptors that a config can ask for.
const MAX_COUNTERS: usize = 250_000;

/// A PMU, a CPU and what is counted there, however it was spelt.
type Identity = (usize, u32, Encoding);

pub struct Builder<'a> {
    plan: Plan,
    pub catalogue: &'a dyn Catalogue,
    sums: BTreeMap<Key, BTreeMap<Place, Vec<(usize, f64)>>>,
    gauges: FxHashMap<Key, f64>,
    /// The presets' counters that no entry has adopted yet.
    adoptable: FxHashMap<Identity, usize>,
    /// Every counter, for the stand-in, which opens nothing twice.
    shareable: FxHashMap<Identity, usize>,
}

/// An event's counter, and where it counts.
pub struct Placed {
    pub counter: usize,
    pub cpu: u32,
    pub place: Place,
}

impl<'a> Builder<'a> {
    pub(super) fn new(cpus: CpuList, machine: Machine, catalogue: &'a dyn Catalogue) -> Self {
        Self {
            plan: Plan { machine, cpus, ..Plan::default() },
            catalogue,
            sums: BTreeMap::new(),
            gauges: FxHashMap::default(),
            adoptable: FxHashMap::default(),
            shareable: FxHashMap::default(),
        }
    }

    pub fn machine(&self) -> &Machine {
        &self.plan.machine
    }

    pub fn skip(&mut self, name: impl Into<String>, origin: Origin, reason: impl Into<String>) {
        self.plan.skipped.push(Skipped { name: name.into(), origin, reason: reason.into() });
    }

    /// Makes `counter` a term of one instance of a series.
    pub fn feed(&mut self, key: &Key, place: Place, counter: usize, weight: f64) {
        self.sums.entry(key.clone()).or_default().entry(place).or_default().push((counter, weight));
    }

    pub(super) fn add_preset(&mut self, preset: Preset) {
        let origin = Origin::Preset(preset);
        let named =
            |part: &str| format!("{}.{part}", preset.name()).trim_end_matches('.').to_owned();
        let recipe = preset.recipe(self.machine());
        for (part, why) in recipe.missing {
            self.skip(named(&part), origin, why);
        }
        // Energy has time counters of its own, since it is read less often and may outlast a lock.
        // It lends them to the rest of the uncore only where nothing else is counted there.
        let uncore_is_idle = !self.sums.contains_key(&Key::Enabled(Family::Uncore));
        let families = match preset {
            Preset::Energy if uncore_is_idle => &[Family::Energy, Family::Uncore][..],
            Preset::Energy => &[Family::Energy],
            Preset::Memory => &[Family::Uncore],
            _ => &[Family::Cpu],
        };
        let bundle = self.plan.events.len();
        for ingredient in recipe.ingredients {
            let (name, text) = (named(&ingredient.name), ingredient.spec.to_string());
            let event = Event { name, text, origin, resolved: ingredient.resolved };
            for Placed { counter, place, .. } in self.add(event, Some(bundle)) {
                for &(quantity, weight) in &ingredient.feeds {
                    self.feed(&Key::Quantity(quantity), place, counter, weight);
                }
                for &family in families {
                    self.feed(&Key::Enabled(family), place, counter, 0.0);
                    self.feed(&Key::Running(family), place, counter, 0.0);
                }
            }
        }
    }

    /// Adds an event that is served as `hwperf.event.NAME`.
    pub(super) fn add_entry(&mut self, name: &str, spec: &EventSpec, origin: Origin) {
        let resolved = match event::resolve(spec, self.machine(), self.catalogue) {
            Ok(resolved) => resolved,
            Err(_) if origin == Origin::Fallback => return,
            Err(why) => return self.skip(name, origin, format!("{spec}: {why}")),
        };
        let key = Key::Event(name.to_owned());
        if resolved.snapshot {
            self.gauges.insert(key.clone(), resolved.scale.unwrap_or(1.0));
        }
        let event = Event { name: name.to_owned(), text: spec.to_string(), origin, resolved };
        for Placed { counter, place, .. } in self.add(event, None) {
            self.feed(&key, place, counter, 1.0);
        }
    }

    /// Gives the event its counters; none, and a reason, if it cannot have any.
    pub fn add(&mut self, mut event: Event, bundle: Option<usize>) -> Vec<Placed> {
        let Plan { machine, cpus, events, counters, .. } = &mut self.plan;
        for open in &mut event.resolved.opens {
            // The kernel chooses the CPU that reads anything wider than a core.
            if matches!(machine.pmus[open.pmu].scope(), Scope::Cpu | Scope::Core) {
                open.cpus.retain(|cpu| cpus.contains(cpu));
            }
        }
        event.resolved.opens.retain(|open| !open.cpus.is_empty());
        let wanted: usize =
            event.resolved.opens.iter().map(|open| open.cpus.as_slice().len()).sum();
        if wanted == 0 || counters.len() + wanted > MAX_COUNTERS {
            let why = match wanted {
                0 => "none of its CPUs is both online and in perf.cpus".into(),
                _ => format!("it would pass the limit of {MAX_COUNTERS} counters on a node"),
            };
            self.skip(event.name, event.origin, why);
            return Vec::new();
        }
        let index = events.len();
        let mut placed = Vec::with_capacity(wanted);
        for open in &event.resolved.opens {
            let pmu = &machine.pmus[open.pmu];
            let exact = plain_form(open.encoding, pmu);
            // libpfm leaves out guests and the hypervisor by default, which must not cost a second counter.
            let mut loose = exact;
            (loose.exclude.guest, loose.exclude.hypervisor) = (false, false);
            for cpu in open.cpus.iter().filter_map(|cpu| machine.topology.cpu(cpu)) {
                let (exact, loose) = ((open.pmu, cpu.id, exact), (open.pmu, cpu.id, loose));
                let existing = match event.origin {
                    Origin::Preset(_) => None,
                    Origin::Config | Origin::Fallback => self.adoptable.remove(&exact),
                    Origin::Perfevent => self.shareable.get(&loose).copied(),
                };
                let counter = existing.unwrap_or_else(|| {
                    let bundle = bundle.unwrap_or(index);
                    counters.push(Counter {
                        event: index,
                        pmu: open.pmu,
                        cpu: cpu.id,
                        encoding: open.encoding,
                        bundle,
                    });
                    counters.len() - 1
                });
                if matches!(event.origin, Origin::Preset(_)) {
                    self.adoptable.entry(exact).or_insert(counter);
                }
                self.shareable.entry(loose).or_insert(counter);
                placed.push(Placed { counter, cpu: cpu.id, place: cpu.place(pmu.scope()) });
            }
        }
        events.push(event);
        placed
    }

    pub fn finish(mut self) -> Plan {
        let series = |(key, rows): (Key, BTreeMap<_, _>)| Series {
            gauge: self.gauges.get(&key).copied(),
            rows: rows.into_iter().map(|(place, terms)| Row { place, terms }).collect(),
            key,
        };
        self.plan.series = self.sums.into_iter().map(series).collect();
        self.plan
    }
}
