//! Sorts a plan's counters into as few groups as will run.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::super::event::Encoding;
use super::super::presets::Preset;
use super::capacity::{self, PmuCapacity, SLOTS, TopdownPart};
use super::{EventOrigin, Plan, PlannedCounter};

/// The kernel allows 16 KiB to a group read, and adding a member takes it longer as a group grows.
const LARGEST_GROUP: usize = 1000;
/// How far back a bundle looks for room, which keeps packing linear.
const OPEN_BATCHES: usize = 8;

/// One PMU on one CPU, also called a site. Its events compete for its counters, and can form a
/// group.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PmuOnCpu {
    pub pmu_type: u32,
    pub cpu: u32,
}

/// The largest group allowed, where a larger one did not get to run.
pub type SizeLimits = FxHashMap<PmuOnCpu, usize>;

/// Counters to open as one group.
#[derive(Debug)]
pub struct CounterBatch {
    pub pmu: usize,
    pub site: PmuOnCpu,
    /// Indexes into the plan's counters, bundle by bundle.
    pub counters: Vec<usize>,
    /// A `slots` event that nobody asked for, to lead top-down metrics.
    pub leader: Option<Encoding>,
    /// Whether the batch competes for hardware counters.
    pub needs_counter: bool,
    /// Whether the batch may be opened as several smaller groups.
    pub is_divisible: bool,
    /// Whether its first event is `slots`, without which its top-down metrics cannot be opened.
    pub is_led_by_slots: bool,
    /// How many batches are multiplexed on this PMU and CPU, this one included.
    pub mux_groups: usize,
    /// Whether the agent rotates those batches itself, which spares the CPU the kernel's timer.
    pub is_rotated: bool,
}

pub fn pack(plan: &Plan, limits: &SizeLimits) -> Vec<CounterBatch> {
    let mut sites: BTreeMap<(usize, u32), Vec<usize>> = BTreeMap::new();
    for (index, counter) in plan.counters.iter().enumerate().filter(|(_, c)| !c.is_grouped) {
        sites.entry((host_pmu(counter, plan), counter.cpu)).or_default().push(index);
    }
    let capacities: Vec<_> =
        plan.machine.pmus.iter().map(|pmu| PmuCapacity::of(pmu, &plan.machine)).collect();
    let mut plain_forms = FxHashMap::default();
    let mut batches = Vec::new();
    for ((index, cpu), counters) in sites {
        let pmu = &plan.machine.pmus[index];
        let site = PmuOnCpu { pmu_type: pmu.kind, cpu };
        let batch = |counters| CounterBatch {
            pmu: index,
            site,
            counters,
            leader: None,
            needs_counter: false,
            is_divisible: true,
            is_led_by_slots: false,
            mux_groups: 1,
            is_rotated: false,
        };
        let Some(capacity) = &capacities[index] else {
            batches.extend(counters.chunks(LARGEST_GROUP).map(|chunk| batch(chunk.to_vec())));
            continue;
        };
        let is_default = |&counter: &usize| {
            let origin = plan.events[plan.counters[counter].event].origin;
            matches!(origin, EventOrigin::Preset(preset) if Preset::DEFAULT.contains(&preset))
        };
        // The default presets must cost the jobs nothing, so the agent rotates them. A split group
        // is left to the kernel, whose scheduling shows when the parts could be joined again.
        let may_rotate = counters.iter().all(is_default) && !limits.contains_key(&site);
        let mut plain = |counter: usize| {
            let encoding = plan.counters[counter].encoding;
            (
                counter,
                *plain_forms
                    .entry((index, encoding))
                    .or_insert_with(|| capacity::plain_form(encoding, pmu)),
            )
        };
        let (mut topdown, ordinary): (Vec<_>, Vec<_>) = counters
            .into_iter()
            .map(&mut plain)
            .partition(|(_, event)| capacity::topdown(*event, pmu).is_some());

        let largest = limits.get(&site).copied().unwrap_or(usize::MAX);
        let bins = first_fit(plan, &ordinary, capacity, largest);
        let mux_groups =
            if capacity.cost(ordinary.iter().map(|(_, event)| *event)) > capacity.general {
                bins.len()
            } else {
                1
            };
        let is_slots =
            |(_, event): &PlainCounter| capacity::topdown(*event, pmu) == Some(TopdownPart::Slots);
        topdown.sort_by_key(|member| !is_slots(member));
        let topdown = topdown_bins(topdown);

        // Where all of it counts at once, one group holds it, so that one interrupt reads it.
        if let ([shares], [others]) = (&topdown[..], &bins[..])
            && is_slots(&shares[0])
            && !limits.contains_key(&site)
        {
            let all = [indexes(shares), indexes(others)].concat();
            batches.push(CounterBatch { needs_counter: true, is_led_by_slots: true, ..batch(all) });
            continue;
        }
        batches.extend(bins.into_iter().map(|bin| CounterBatch {
            needs_counter: true,
            mux_groups,
            is_rotated: may_rotate && mux_groups > 1,
            ..batch(indexes(&bin))
        }));

        let mux_groups = topdown.len();
        for bin in topdown {
            let leader =
                (!is_slots(&bin[0])).then(|| Encoding { config: [SLOTS, 0, 0, 0], ..bin[0].1 });
            batches.push(CounterBatch {
                leader,
                needs_counter: true,
                is_divisible: false,
                is_led_by_slots: true,
                mux_groups,
                ..batch(indexes(&bin))
            });
        }
    }
    super::groups::add_batches(plan, &mut batches);
    batches
}

/// The PMU in whose groups a counter goes. A preset's APERF or MPERF joins the core's events, so
/// that they count at the same times and are read with one interrupt.
fn host_pmu(counter: &PlannedCounter, plan: &Plan) -> usize {
    let is_companion = plan.events[counter.event].origin == EventOrigin::Preset(Preset::Ipc)
        && plan.machine.pmus[counter.pmu].name == "msr";
    let core = || plan.machine.cores().find(|(_, pmu)| pmu.cpus.contains(counter.cpu));
    is_companion.then(core).flatten().map_or(counter.pmu, |(index, _)| index)
}

/// A counter's index, and its event in plain form.
type PlainCounter = (usize, Encoding);

fn indexes(members: &[PlainCounter]) -> Vec<usize> {
    members.iter().map(|(counter, _)| *counter).collect()
}

/// Puts each bundle in the first bin with room. One that fits no bin whole goes event by event.
fn first_fit(
    plan: &Plan,
    members: &[PlainCounter],
    capacity: &PmuCapacity,
    largest: usize,
) -> Vec<Vec<PlainCounter>> {
    let fits = |bin: &[PlainCounter], more: &[PlainCounter]| {
        bin.len() + more.len() <= largest
            && capacity.cost(bin.iter().chain(more).map(|(_, event)| *event)) <= capacity.general
    };
    let mut bins: Vec<Vec<PlainCounter>> = Vec::new();
    for bundle in members.chunk_by(|a, b| plan.counters[a.0].bundle == plan.counters[b.0].bundle) {
        for piece in bundle.chunks(if fits(&[], bundle) { bundle.len() } else { 1 }) {
            let recent = bins.len().saturating_sub(OPEN_BATCHES);
            match bins[recent..].iter_mut().find(|bin| fits(bin, piece)) {
                Some(bin) => bin.extend(piece),
                None => bins.push(piece.to_vec()),
            }
        }
    }
    bins
}

/// A top-down group holds each event once, and counts in the modes of its leader.
fn topdown_bins(members: Vec<PlainCounter>) -> Vec<Vec<PlainCounter>> {
    let mut bins: Vec<Vec<PlainCounter>> = Vec::new();
    for member in members {
        let event = member.1;
        let suits = |bin: &&mut Vec<PlainCounter>| {
            bin.iter()
                .all(|(_, other)| other.exclude == event.exclude && other.config != event.config)
        };
        match bins.iter_mut().find(suits) {
            Some(bin) => bin.push(member),
            None => bins.push(vec![member]),
        }
    }
    bins
}
