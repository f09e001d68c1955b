//! The `topdown` preset: where the pipeline's slots go.

use super::super::machine::Pmu;
use super::PresetQuantity::{self, BackendBound, BadSpeculation, FrontendBound, Retiring, Slots};
use super::PresetResolver;

/// An event's name, its sysfs name or terms, and what it feeds.
type TopdownRow = (&'static str, &'static str, Vec<(PresetQuantity, f64)>);

const SHARES: [(&str, &str, PresetQuantity); 4] = [
    ("retiring", "topdown-retiring", Retiring),
    ("bad_speculation", "topdown-bad-spec", BadSpeculation),
    ("frontend_bound", "topdown-fe-bound", FrontendBound),
    ("backend_bound", "topdown-be-bound", BackendBound),
];

/// The second level, from Sapphire Rapids on. Each is a part of the share in its place above.
const PARTS: [(&str, &str, PresetQuantity); 4] = [
    ("heavy_operations", "topdown-heavy-ops", PresetQuantity::HeavyOperations),
    ("branch_mispredicts", "topdown-br-mispredict", PresetQuantity::BranchMispredicts),
    ("fetch_latency", "topdown-fetch-lat", PresetQuantity::FetchLatency),
    ("memory_bound", "topdown-mem-bound", PresetQuantity::MemoryBound),
];

/// Whether a core keeps the shares in a register of its own, so that they take no general counter.
pub fn is_topdown_free(pmu: &Pmu) -> bool {
    pmu.event("slots").is_some() && pmu.event("topdown-retiring").is_some()
}

pub(super) fn add(resolver: &mut PresetResolver, may_take_counters: bool) {
    let cores = resolver.machine.cores().map(|(_, pmu)| pmu);
    let cores: Vec<_> = cores.filter(|pmu| may_take_counters || is_topdown_free(pmu)).collect();
    // A job's parts are divided by all of its slots, so both must be of the same cores.
    let has_parts = cores.iter().all(|pmu| PARTS.iter().all(|part| pmu.event(part.1).is_some()));
    for pmu in cores {
        let whole = resolver.part(&pmu.name, "");
        let width = resolver.core(pmu).and_then(|core| core.dispatch_width);
        let rows = if pmu.event("topdown-retiring").is_some() {
            counted_shares(pmu, has_parts)
        } else if let Some(width) = width {
            zen(width)
        } else if pmu.event("topdown-total-slots").is_none() {
            resolver.skip(&whole, resolver.no_events_for("pipeline slots"));
            continue;
        } else if resolver.machine.topology.smt {
            resolver.skip(
                &whole,
                "before Ice Lake, slots cannot be told apart between the threads of a core",
            );
            continue;
        } else {
            before_ice_lake(pmu)
        };
        let unresolved = |(name, terms, feeds): TopdownRow| {
            (resolver.part(&pmu.name, name), format!("{}/{terms}/", pmu.name), feeds)
        };
        let events: Vec<_> = rows.into_iter().map(unresolved).collect();
        resolver.add_all(&whole, events);
    }
}

/// The events of Ice Lake and later. E-cores have no `slots`, but the four shares add up to it.
fn counted_shares(pmu: &Pmu, has_parts: bool) -> Vec<TopdownRow> {
    let has_slots = pmu.event("slots").is_some();
    let slots = has_slots.then(|| ("slots", "slots", vec![(Slots, 1.0)]));
    let share = |(name, event, quantity)| {
        (
            name,
            event,
            [(quantity, 1.0)].into_iter().chain((!has_slots).then_some((Slots, 1.0))).collect(),
        )
    };
    let parts = PARTS.map(|(name, event, quantity)| (name, event, vec![(quantity, 1.0)]));
    let parts = parts.into_iter().filter(|_| has_parts);
    slots.into_iter().chain(SHARES.map(share)).chain(parts).collect()
}

/// The events of Haswell to Cascade Lake, and of Goldmont. The back end gets the slots that nothing
/// else explains.
fn before_ice_lake(pmu: &Pmu) -> Vec<TopdownRow> {
    const BIG_CORE_WIDTH: f64 = 4.0;
    // sysfs's scales turn the events that count cycles into slots. Goldmont's recovery counts slots.
    let scale = |name| pmu.event(name).and_then(|event| event.scale);
    let (width, recovery) = match scale("topdown-total-slots") {
        Some(width) => (width, scale("topdown-recovery-bubbles").unwrap_or(1.0)),
        None => (BIG_CORE_WIDTH, BIG_CORE_WIDTH),
    };
    let fetch = scale("topdown-fetch-bubbles").unwrap_or(1.0);
    let lost = |share, slots: f64| vec![(share, slots), (BackendBound, -slots)];
    vec![
        ("cycles", "cpu-cycles", vec![(Slots, width), (BackendBound, width)]),
        ("issued", "topdown-slots-issued", lost(BadSpeculation, 1.0)),
        ("retired", "topdown-slots-retired", vec![(Retiring, 1.0), (BadSpeculation, -1.0)]),
        ("fetch_bubbles", "topdown-fetch-bubbles", lost(FrontendBound, fetch)),
        ("recovery_cycles", "topdown-recovery-bubbles", lost(BadSpeculation, recovery)),
    ]
}

/// The events of Zen 4 and later. The slots that the sibling thread took are in none of the four
/// shares.
fn zen(width: f64) -> Vec<TopdownRow> {
    vec![
        ("cycles", "event=0x76", vec![(Slots, width)]),
        ("dispatched", "event=0xaa,umask=0x07", vec![(BadSpeculation, 1.0)]),
        ("retired", "event=0xc1", vec![(Retiring, 1.0), (BadSpeculation, -1.0)]),
        ("frontend_bound", "event=0x1a0,umask=0x01", vec![(FrontendBound, 1.0)]),
        ("backend_bound", "event=0x1a0,umask=0x1e", vec![(BackendBound, 1.0)]),
    ]
}
