//! Which of a plan's events a cgroup can count as well.
//!
//! A cgroup's group competes for counters only while the cgroup runs. If the two did not fit
//! together, the node's group would count all of a CPU's idle time and half of its busy time, and
//! no scaling would make that true. So a cgroup gets only the counters that the node leaves free.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use super::super::event::{Encoding, EventTerm, encode_terms};
use super::super::machine::PmuScope;
use super::super::presets::PresetQuantity;
use super::capacity::{self, PmuCapacity};
use super::{CounterBatch, EventOrigin, Plan, SeriesKey, SizeLimits, pack};

/// What is opened for each cgroup.
pub struct CgroupBatches {
    pub batches: Vec<CounterBatch>,
    /// What to open in place of some events.
    pub substitutes: FxHashMap<Encoding, Encoding>,
    /// The bundles for which some CPU has no room.
    pub left_out: BTreeSet<usize>,
}

impl CgroupBatches {
    pub fn of(plan: &Plan) -> Self {
        let mut batches = pack(plan, &SizeLimits::default());
        batches.retain(|batch| plan.machine.pmus[batch.pmu].scope() == PmuScope::Cpu);
        let substitutes = substitutes(plan);
        let sites = batches.chunk_by(|a, b| a.site == b.site);
        let left_out: BTreeSet<_> =
            sites.flat_map(|site| without_room(site, plan, &substitutes)).collect();
        for batch in &mut batches {
            batch.is_led_by_slots = false;
            batch.counters.retain(|&counter| {
                is_for_jobs(counter, plan) && !left_out.contains(&plan.counters[counter].bundle)
            });
            // A substitute must not lead, since a group is scheduled by its leader's PMU.
            let bundle = |&counter: &usize| plan.counters[counter].bundle;
            for alike in batch.counters.chunk_by_mut(|a, b| bundle(a) == bundle(b)) {
                alike.sort_by_key(|&c| substitutes.contains_key(&plan.counters[c].encoding));
            }
        }
        batches.retain(|batch| !batch.counters.is_empty());
        Self { batches, substitutes, left_out }
    }
}

fn is_for_jobs(counter: usize, plan: &Plan) -> bool {
    plan.events[plan.counters[counter].event].origin != EventOrigin::Perfevent
}

/// The bundles that do not fit a second time beside `batches`, which are those of one PMU and CPU.
fn without_room(
    batches: &[CounterBatch],
    plan: &Plan,
    substitutes: &FxHashMap<Encoding, Encoding>,
) -> Vec<usize> {
    let pmu = &plan.machine.pmus[batches[0].pmu];
    let Some(capacity) = PmuCapacity::of(pmu, &plan.machine) else { return Vec::new() };
    let plain = |encoding| capacity::plain_form(encoding, pmu);
    let is_topdown = |event: &Encoding| capacity::topdown(*event, pmu).is_some();
    let fits = |events: &[Encoding]| capacity.cost(events.iter().copied()) <= capacity.general;

    let mut counters: Vec<_> = batches.iter().flat_map(|batch| batch.counters.clone()).collect();
    let of_node = counters.iter().map(|&counter| plain(plan.counters[counter].encoding));
    let mut taken: Vec<_> = of_node.filter(|event| !is_topdown(event)).collect();
    let has_room = fits(&taken) && batches.iter().all(|batch| batch.mux_groups == 1);
    counters.retain(|&counter| is_for_jobs(counter, plan));
    counters.sort_by_key(|&counter| plan.counters[counter].bundle);

    let mut left_out = Vec::new();
    for bundle in counters.chunk_by(|&a, &b| plan.counters[a].bundle == plan.counters[b].bundle) {
        let before = taken.len();
        taken.extend(bundle.iter().map(|&counter| {
            let encoding = &plan.counters[counter].encoding;
            plain(*substitutes.get(encoding).unwrap_or(encoding))
        }));
        // A CPU has one `slots` counter, and the node's own top-down events have it.
        if !has_room || taken[before..].iter().any(is_topdown) || !fits(&taken) {
            taken.truncate(before);
            left_out.push(plan.counters[bundle[0]].bundle);
        }
    }
    left_out
}

/// APERF and MPERF count the same as `cycles` and `ref-cycles`, and take no counter.
fn substitutes(plan: &Plan) -> FxHashMap<Encoding, Encoding> {
    let mut substitutes = FxHashMap::default();
    let Some(&(_, msr)) = plan.machine.family("msr").first() else { return substitutes };
    for (quantity, name) in
        [(PresetQuantity::Cycles, "aperf"), (PresetQuantity::RefCycles, "mperf")]
    {
        let term = [EventTerm { name: name.into(), value: None }];
        let Ok(substitute) = encode_terms(msr, &term) else { continue };
        let series =
            plan.series.iter().filter(|series| series.key == SeriesKey::Quantity(quantity));
        let terms = series.flat_map(|series| &series.rows).flat_map(|row| &row.terms);
        substitutes
            .extend(terms.map(|&(counter, _)| (plan.counters[counter].encoding, substitute)));
    }
    substitutes
}
