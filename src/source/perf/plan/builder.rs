//! Collects events into a plan, sharing counters where that is allowed.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::super::event::{Encoding, EventDatabase};
use super::super::machine::{Machine, Place, PmuScope};
use super::super::presets::{Preset, is_topdown_free};
use super::super::settings::Settings;
use super::capacity::{self, plain_form};
use super::{
    EventOrigin, Plan, PlannedCounter, PlannedEvent, Series, SeriesKey, SeriesRow, SkippedEvent,
    TimeFamily,
};
use crate::os::cpulist::CpuList;

/// Bounds the memory and the descriptors that a config can ask for.
const MAX_COUNTERS: usize = 250_000;

/// A PMU, a CPU and what is counted there, however it was spelt.
type CounterIdentity = (usize, u32, Encoding);

pub struct PlanBuilder<'a> {
    pub(super) plan: Plan,
    pub database: &'a dyn EventDatabase,
    sums: BTreeMap<SeriesKey, BTreeMap<Place, Vec<(usize, f64)>>>,
    pub(super) gauges: FxHashMap<SeriesKey, f64>,
    /// The presets' counters that an entry for the same event may still share. Each is shared once.
    pub(super) adoptable: FxHashMap<CounterIdentity, usize>,
    /// Every counter so far. An event of perfevent.conf shares any of them rather than open
    /// another.
    shareable: FxHashMap<CounterIdentity, usize>,
}

/// An event's counter, and where it counts.
pub struct PlacedCounter {
    pub counter: usize,
    pub cpu: u32,
    pub place: Place,
}

/// What a machine without a core PMU can still tell.
const FALLBACK: [(&str, &str); 5] = [
    ("context_switches", "context-switches"),
    ("cpu_clock", "cpu-clock"),
    ("cpu_migrations", "cpu-migrations"),
    ("page_faults", "page-faults"),
    ("tsc", "msr/tsc/"),
];

impl Plan {
    /// Plans the `[perf]` section. perfevent.conf may add its own events before `finish`.
    pub fn begin<'a>(
        settings: &Settings,
        machine: Machine,
        database: &'a dyn EventDatabase,
    ) -> PlanBuilder<'a> {
        let without_cores = machine.cores().next().is_none();
        let mut builder =
            PlanBuilder::new(settings.cpus.among(&machine.topology), machine, database);
        builder.plan.named_presets = settings.presets.clone();
        let presets = settings.presets();
        for preset in Preset::ALL.into_iter().filter(|preset| presets.contains(preset)) {
            builder.add_preset(preset, presets);
        }
        if without_cores && presets.contains(&Preset::Ipc) {
            let taken = settings.served_events(&builder.machine().processor);
            for (name, text) in FALLBACK {
                if let (Ok(spec), false) = (text.parse(), taken.contains_key(name)) {
                    builder.add_fallback(name, &spec);
                }
            }
        }
        for (name, entry) in &settings.events {
            builder.add_entry(&name.0, entry);
        }
        builder
    }
}

impl<'a> PlanBuilder<'a> {
    fn new(cpus: CpuList, machine: Machine, database: &'a dyn EventDatabase) -> Self {
        Self {
            plan: Plan { machine, cpus, ..Plan::default() },
            database,
            sums: BTreeMap::new(),
            gauges: FxHashMap::default(),
            adoptable: FxHashMap::default(),
            shareable: FxHashMap::default(),
        }
    }

    pub fn machine(&self) -> &Machine {
        &self.plan.machine
    }

    pub fn skip(
        &mut self,
        name: impl Into<String>,
        origin: EventOrigin,
        reason: impl Into<String>,
    ) {
        self.plan.skipped.push(SkippedEvent { name: name.into(), origin, reason: reason.into() });
    }

    /// Makes `counter` a term of one instance of a series.
    pub fn feed(&mut self, key: &SeriesKey, place: Place, counter: usize, weight: f64) {
        self.sums.entry(key.clone()).or_default().entry(place).or_default().push((counter, weight));
    }

    fn add_preset(&mut self, preset: Preset, chosen: &[Preset]) {
        let origin = EventOrigin::Preset(preset);
        let named =
            |part: &str| format!("{}.{part}", preset.name()).trim_end_matches('.').to_owned();
        let resolved = preset.resolve(self.machine(), chosen);
        for (part, why) in resolved.missing {
            self.skip(named(&part), origin, why);
        }
        // The uncore's time counters follow the energy events only if no other uncore event is
        // counted.
        let family = match preset {
            Preset::Energy if self.sums.contains_key(&SeriesKey::Enabled(TimeFamily::Uncore)) => {
                None
            }
            Preset::Energy | Preset::Memory => Some(TimeFamily::Uncore),
            _ => Some(TimeFamily::Cpu),
        };
        let bundle = self.plan.events.len();
        for part in resolved.events {
            let (name, text) = (named(&part.name), part.spec.to_string());
            let event = PlannedEvent { name, text, origin, resolved: part.resolved };
            for PlacedCounter { counter, place, .. } in self.add(event, Some(bundle)) {
                for &(quantity, weight) in &part.feeds {
                    self.feed(&SeriesKey::Quantity(quantity), place, counter, weight);
                }
                self.feed(&SeriesKey::Enabled(TimeFamily::Preset(preset)), place, counter, 0.0);
                if let Some(family) = family {
                    self.feed(&SeriesKey::Enabled(family), place, counter, 0.0);
                    self.feed(&SeriesKey::Running(family), place, counter, 0.0);
                }
            }
        }
    }

    /// Adds an event and returns its counters. An event that can have none is skipped, with a
    /// reason.
    pub fn add(&mut self, mut event: PlannedEvent, bundle: Option<usize>) -> Vec<PlacedCounter> {
        let Plan { machine, cpus, events, counters, .. } = &mut self.plan;
        for open in &mut event.resolved.opens {
            // The kernel chooses the CPU that reads anything wider than a core.
            if matches!(machine.pmus[open.pmu].scope(), PmuScope::Cpu | PmuScope::Core) {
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
                    EventOrigin::Preset(_) | EventOrigin::OtherProcessor => None,
                    EventOrigin::Config | EventOrigin::Fallback => self.adoptable.remove(&exact),
                    EventOrigin::Perfevent => self.shareable.get(&loose).copied(),
                };
                let counter = existing.unwrap_or_else(|| {
                    let bundle = bundle.unwrap_or(index);
                    counters.push(PlannedCounter {
                        event: index,
                        pmu: open.pmu,
                        cpu: cpu.id,
                        encoding: open.encoding,
                        bundle,
                        is_grouped: false,
                    });
                    counters.len() - 1
                });
                if matches!(event.origin, EventOrigin::Preset(_)) {
                    self.adoptable.entry(exact).or_insert(counter);
                }
                self.shareable.entry(loose).or_insert(counter);
                placed.push(PlacedCounter { counter, cpu: cpu.id, place: cpu.place(pmu.scope()) });
            }
        }
        events.push(event);
        placed
    }

    /// Adds top-down where it takes no general counter. It comes last, since a CPU has one `slots`
    /// counter, and an event that somebody has named must not be multiplexed for its sake.
    fn add_default_topdown(&mut self) {
        let Plan { machine, counters, .. } = &self.plan;
        if !machine.cores().any(|(_, pmu)| is_topdown_free(pmu)) {
            return;
        }
        let takes_slots = |counter: &PlannedCounter| {
            let pmu = &machine.pmus[counter.pmu];
            capacity::topdown(plain_form(counter.encoding, pmu), pmu).is_some()
        };
        if counters.iter().any(takes_slots) {
            let why = "an event of the config has the slots counter: name topdown in perf.presets \
                       to count both";
            self.skip(Preset::Topdown.name(), EventOrigin::Preset(Preset::Topdown), why);
        } else {
            self.add_preset(Preset::Topdown, &Preset::DEFAULT);
        }
    }

    pub fn finish(mut self) -> Plan {
        if self.plan.named_presets.is_none() {
            self.add_default_topdown();
        }
        let series = |(key, rows): (SeriesKey, BTreeMap<_, _>)| Series {
            gauge: self.gauges.get(&key).copied(),
            rows: rows.into_iter().map(|(place, terms)| SeriesRow { place, terms }).collect(),
            key,
        };
        self.plan.series = self.sums.into_iter().map(series).collect();
        self.plan.is_provisional = self.database.is_waiting();
        self.plan
    }
}
