//! The `topdown` preset: where the pipeline's slots go, at the first level.

use super::super::machine::Pmu;
use super::Cook;
use super::Quantity::{self, BackendBound, BadSpeculation, FrontendBound, Retiring, Slots};

/// An ingredient's name, its event or terms, and what it feeds.
type Row = (&'static str, &'static str, Vec<(Quantity, f64)>);

const SHARES: [(&str, &str, Quantity); 4] = [
    ("retiring", "topdown-retiring", Retiring),
    ("bad_speculation", "topdown-bad-spec", BadSpeculation),
    ("frontend_bound", "topdown-fe-bound", FrontendBound),
    ("backend_bound", "topdown-be-bound", BackendBound),
];

pub(super) fn add(cook: &mut Cook) {
    for (_, pmu) in cook.machine.cores() {
        let whole = cook.part(&pmu.name, "");
        let width = cook.model.and_then(|model| model.core(&pmu.name)?.dispatch_width);
        let rows = if pmu.event("topdown-retiring").is_some() {
            counted_shares(pmu)
        } else if let Some(width) = width {
            zen(width)
        } else if pmu.event("topdown-total-slots").is_none() {
            cook.lacks(&whole, cook.no_events_for("pipeline slots"));
            continue;
        } else if cook.machine.topology.smt {
            cook.lacks(
                &whole,
                "before Ice Lake, slots cannot be told apart between the threads of a core",
            );
            continue;
        } else {
            before_ice_lake()
        };
        let draft = |(name, terms, feeds): Row| {
            (cook.part(&pmu.name, name), format!("{}/{terms}/", pmu.name), feeds)
        };
        let drafts: Vec<_> = rows.into_iter().map(draft).collect();
        cook.add_all(&whole, drafts);
    }
}

/// Ice Lake and later. E-cores have no `slots`, but the four shares add up to it.
fn counted_shares(pmu: &Pmu) -> Vec<Row> {
    let has_slots = pmu.event("slots").is_some();
    let slots = has_slots.then(|| ("slots", "slots", vec![(Slots, 1.0)]));
    let share = |(name, event, quantity)| {
        (
            name,
            event,
            [(quantity, 1.0)].into_iter().chain((!has_slots).then_some((Slots, 1.0))).collect(),
        )
    };
    slots.into_iter().chain(SHARES.map(share)).collect()
}

/// Haswell to Cascade Lake: four slots a cycle. The back end gets what nothing else explains.
fn before_ice_lake() -> Vec<Row> {
    vec![
        ("cycles", "cpu-cycles", vec![(Slots, 4.0), (BackendBound, 4.0)]),
        ("issued", "topdown-slots-issued", vec![(BadSpeculation, 1.0), (BackendBound, -1.0)]),
        ("retired", "topdown-slots-retired", vec![(Retiring, 1.0), (BadSpeculation, -1.0)]),
        (
            "fetch_bubbles",
            "topdown-fetch-bubbles",
            vec![(FrontendBound, 1.0), (BackendBound, -1.0)],
        ),
        (
            "recovery_cycles",
            "topdown-recovery-bubbles",
            vec![(BadSpeculation, 4.0), (BackendBound, -4.0)],
        ),
    ]
}

/// Zen 4 and 5. The slots that the sibling thread took are in none of the four shares.
fn zen(width: f64) -> Vec<Row> {
    vec![
        ("cycles", "event=0x76", vec![(Slots, width)]),
        ("dispatched", "event=0xaa,umask=0x07", vec![(BadSpeculation, 1.0)]),
        ("retired", "event=0xc1", vec![(Retiring, 1.0), (BadSpeculation, -1.0)]),
        ("frontend_bound", "event=0x1a0,umask=0x01", vec![(FrontendBound, 1.0)]),
        ("backend_bound", "event=0x1a0,umask=0x1e", vec![(BackendBound, 1.0)]),
    ]
}
