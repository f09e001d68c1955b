//! The source's state and reason, and `hwperf.gpu.skipped`, from the notes of a session.

use crate::metric::Values;
use crate::source::gpu::devices::inventory::{Entity, readable};
use crate::source::gpu::fields::entity_kind::EntityKind;
use crate::source::gpu::metrics;
use crate::source::snapshot::Snapshot;
use crate::source::{Health, Note, State};
use crate::text::{printable, shorten};

const LONGEST_SKIPPED: usize = 16_000;

/// Unless a note is a fault, the reason begins with how many GPUs are read through `engine`.
pub fn health(entities: &[Entity], engine: &str, notes: &[Note]) -> Health {
    let state = if entities.is_empty() { State::Absent } else { State::Ok };
    let found = match readable(entities, EntityKind::Gpu).count() {
        _ if entities.is_empty() => "no GPU".to_owned(),
        1 => "1 GPU".to_owned(),
        count => format!("{count} GPUs"),
    };
    let is_degraded = state == State::Ok && notes.iter().any(|note| note.is_fault);
    let summary = (!is_degraded).then(|| Note::remark(format!("{found} through {engine}")));
    Health::from_notes(state, summary.into_iter().chain(notes.iter().cloned()))
}

/// Serves all of the notes, faults first, where the source's reason has only the first few.
pub fn publish_skipped(notes: &[Note], snapshot: &mut Snapshot) {
    let (faults, remarks): (Vec<&Note>, Vec<&Note>) = notes.iter().partition(|note| note.is_fault);
    let texts: Vec<&str> = faults.iter().chain(&remarks).map(|note| note.text.as_str()).collect();
    let skipped = printable(&shorten(&texts.join("; "), LONGEST_SKIPPED)).into_owned();
    snapshot.put(metrics::SKIPPED, Values::SINGULAR, skipped, None);
}
