//! What the worker publishes for fetches to copy.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;

use super::backend::Note;
use super::catalog;
use crate::metric::Values;
use crate::source::snapshot::Snapshot;
use crate::source::{Health, State};
use crate::text::{printable, shorten};

const NOTES_IN_REASON: usize = 3;
const LONGEST_REASON: usize = 1000;
const LONGEST_SKIPPED: usize = 16_000;

/// Never locked during a call to DCGM or NVML.
pub type SharedBoard = Arc<Mutex<Board>>;

#[derive(Default)]
pub struct Board {
    pub snapshot: Snapshot,
    pub health: Health,
    /// If nothing has been published by then, the worker is stuck in a call.
    pub overdue: Option<Instant>,
    pub raw_fields: BTreeSet<u16>,
    pub raw_revision: u64,
}

impl Board {
    pub fn set_raw_fields(&mut self, fields: &BTreeSet<u16>) {
        if self.raw_fields != *fields {
            (self.raw_fields, self.raw_revision) = (fields.clone(), self.raw_revision + 1);
        }
    }

    /// Gives whether the health has changed. `summary` is the reason if all is well.
    pub fn report(&mut self, state: State, summary: &str, notes: &[Note]) -> bool {
        let (faults, remarks): (Vec<&Note>, Vec<&Note>) =
            notes.iter().partition(|note| note.is_fault);
        let texts: Vec<&str> =
            faults.iter().chain(&remarks).map(|note| note.text.as_str()).collect();
        let skipped = printable(&shorten(&texts.join("; "), LONGEST_SKIPPED)).into_owned();
        self.snapshot.put(catalog::SKIPPED, Values::SINGULAR, skipped, None);

        let is_degraded = state == State::Ok && !faults.is_empty();
        let mut parts = if is_degraded { Vec::new() } else { vec![summary] };
        parts.extend(texts.iter().take(NOTES_IN_REASON));
        if texts.len() > NOTES_IN_REASON {
            parts.push("more in hwperf.gpu.skipped");
        }
        let reason = printable(&shorten(&parts.join("; "), LONGEST_REASON)).into_owned();
        let health = Health::new(if is_degraded { State::Degraded } else { state }, reason);
        std::mem::replace(&mut self.health, health.clone()) != health
    }
}
