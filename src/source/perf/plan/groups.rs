//! The events that a config puts in braces. On each PMU and CPU they are one group, which is never
//! split or shared.

use std::collections::BTreeMap;

use super::super::event::{Encoding, ResolvedEvent};
use super::super::machine::{Machine, Pmu, PmuRole};
use super::super::presets::ProcessorModel;
use super::capacity::{self, PmuCapacity, SLOTS, TopdownPart};
use super::{CounterBatch, Plan, PlannedCounter, PmuOnCpu};

/// Why these events can never count at once, if that is known.
pub fn shortfall(events: &[&ResolvedEvent], machine: &Machine) -> Option<String> {
    // Elsewhere the number of counters is a guess, and the kernel has the last word.
    ProcessorModel::of(&machine.processor)?;
    machine.pmus.iter().enumerate().find_map(|(index, pmu)| {
        let opens = events.iter().flat_map(|event| &event.opens).filter(|open| open.pmu == index);
        let capacity = PmuCapacity::of(pmu, machine)?;
        let (needed, free) =
            (cost(opens.map(|open| open.encoding), pmu, machine), capacity.general);
        (needed > free).then(|| {
            let pmu = pmu.family();
            format!(
                "its group needs {needed} {pmu} counters, and {free} are free: split it, or add :W"
            )
        })
    })
}

/// Moves software events, which can join any group, to the PMU that leads theirs on each CPU.
pub fn bind(counters: &mut [PlannedCounter], machine: &Machine) {
    let role = |counter: &PlannedCounter| machine.pmus[counter.pmu].role;
    let mut hosts = BTreeMap::new();
    for wanted in [PmuRole::Core, PmuRole::PerCpu] {
        for counter in counters.iter().filter(|counter| role(counter) == wanted) {
            hosts.entry(counter.cpu).or_insert(counter.pmu);
        }
    }
    for counter in counters {
        counter.is_grouped = true;
        if role(counter) == PmuRole::PerCpu {
            counter.pmu = hosts[&counter.cpu];
        }
    }
}

/// Adds the groups to the batches of all other counters.
pub fn add_batches(plan: &Plan, batches: &mut Vec<CounterBatch>) {
    let mut groups: BTreeMap<(usize, u32), BTreeMap<usize, Vec<usize>>> = BTreeMap::new();
    for (index, counter) in plan.counters.iter().enumerate().filter(|(_, c)| c.is_grouped) {
        let site = groups.entry((counter.pmu, counter.cpu)).or_default();
        site.entry(counter.bundle).or_default().push(index);
    }
    if groups.is_empty() {
        return;
    }
    for (&(pmu, cpu), bundles) in &groups {
        batches.extend(bundles.values().map(|counters| batch(plan, pmu, cpu, counters.clone())));
    }
    batches.sort_by_key(|batch| (batch.pmu, batch.site.cpu));
    for rivals in batches.chunk_by_mut(|a, b| a.site == b.site) {
        if groups.contains_key(&(rivals[0].pmu, rivals[0].site.cpu)) {
            let mux_groups = if fit_at_once(plan, rivals) { 1 } else { rivals.len() };
            for batch in rivals {
                (batch.mux_groups, batch.is_rotated) = (mux_groups, false);
            }
        }
    }
}

fn batch(plan: &Plan, index: usize, cpu: u32, mut counters: Vec<usize>) -> CounterBatch {
    let pmu = &plan.machine.pmus[index];
    let encoding = |counter: usize| plan.counters[counter].encoding;
    let part = |counter: usize| capacity::topdown(encoding(counter), pmu);
    // `slots` has to lead, and a hardware event had better.
    counters.sort_by_key(|&counter| {
        let is_guest = is_software(encoding(counter), &plan.machine);
        (part(counter) != Some(TopdownPart::Slots), is_guest)
    });
    let metric = counters.iter().find(|&&counter| part(counter) == Some(TopdownPart::Metric));
    let leader = metric
        .filter(|_| part(counters[0]) != Some(TopdownPart::Slots))
        .map(|&metric| Encoding { config: [SLOTS, 0, 0, 0], ..encoding(metric) });
    CounterBatch {
        is_led_by_slots: leader.is_some() || part(counters[0]) == Some(TopdownPart::Slots),
        pmu: index,
        site: PmuOnCpu { pmu_type: pmu.kind, cpu },
        counters,
        leader,
        needs_counter: PmuCapacity::of(pmu, &plan.machine).is_some(),
        is_divisible: false,
        mux_groups: 1,
        is_rotated: false,
    }
}

/// `batches` are those of one PMU and CPU.
fn fit_at_once(plan: &Plan, batches: &[CounterBatch]) -> bool {
    let pmu = &plan.machine.pmus[batches[0].pmu];
    let Some(capacity) = PmuCapacity::of(pmu, &plan.machine) else { return true };
    let encoding = |&counter: &usize| plan.counters[counter].encoding;
    let all = batches.iter().flat_map(|batch| &batch.counters).map(encoding);
    batches.iter().filter(|batch| batch.is_led_by_slots).count() <= 1
        && cost(all, pmu, &plan.machine) <= capacity.general
}

fn is_software(encoding: Encoding, machine: &Machine) -> bool {
    machine.by_type(encoding.kind).is_some_and(|(_, pmu)| pmu.role == PmuRole::PerCpu)
}

/// The general counters that the events take together.
fn cost(events: impl Iterator<Item = Encoding>, pmu: &Pmu, machine: &Machine) -> usize {
    let plain = events.map(|event| capacity::plain_form(event, pmu));
    let ordinary = plain.filter(|&event| capacity::topdown(event, pmu).is_none());
    PmuCapacity::of(pmu, machine).map_or(0, |capacity| capacity.cost(ordinary))
}
