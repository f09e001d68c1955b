//! Keeps profiling on while the gate is open, and lets go of it when the gate closes.

use std::time::{Duration, Instant};

use super::backend::{Backend, Note, Result, Sample};
use super::inventory::Entity;
use super::settings::Interval;
use super::table::{self, Pace};
use super::watchdog::{Verdict, Watchdog};
use crate::lock::{Gate, Permit};

/// How often a pause that failed is tried again.
const PAUSE_RETRY: Duration = Duration::from_millis(250);

pub struct Handover {
    gate: Gate,
    interval: Interval,
    /// Held until profiling is unwatched and paused. Dropping it is the acknowledgement.
    permit: Option<Permit>,
    is_released: bool,
    /// When to start profiling, or to try pausing again.
    pub due: Option<Instant>,
    watchdog: Watchdog,
    verdict: Verdict,
    pub notes: Vec<Note>,
}

impl Handover {
    pub fn new(gate: Gate, interval: Interval) -> Self {
        Self {
            gate,
            interval,
            permit: None,
            is_released: false,
            due: None,
            watchdog: Watchdog::new(&[], Instant::now()),
            verdict: Verdict::Fine,
            notes: Vec::new(),
        }
    }

    /// The backend has dropped its watches, so profiling has to be started again.
    pub fn restart(&mut self) {
        self.due = self.permit.is_some().then(Instant::now);
        self.watchdog = Watchdog::new(&[], Instant::now());
    }

    /// Brings the backend in line with the gate. Gives whether profiling was stopped or started.
    pub fn follow_gate(&mut self, backend: &mut dyn Backend, entities: &[Entity]) -> Result<bool> {
        if !self.gate.is_open() {
            return if self.is_released { Ok(false) } else { self.release(backend).map(|()| true) };
        }
        if self.permit.is_none() {
            let Some(permit) = self.gate.enter() else { return Ok(false) };
            (self.permit, self.is_released, self.due) = (Some(permit), false, Some(Instant::now()));
        }
        if self.due.is_none_or(|due| Instant::now() < due) {
            return Ok(false);
        }
        let started = backend.start_profiling(entities)?;
        let now = Instant::now();
        // A profiler may still be letting go of the hardware, or be running without the lock.
        let has_failed = started.notes.iter().any(|note| note.is_fault);
        self.due = has_failed.then(|| now + self.interval.survey());
        (self.watchdog, self.notes) = (Watchdog::new(&started.gpus, now), started.notes);
        Ok(true)
    }

    /// Takes from the samples the profiling values that must not be served.
    pub fn screen(&mut self, samples: &mut Vec<Sample>, entities: &[Entity], now: Instant) {
        if self.permit.is_none() || !self.gate.is_open() {
            return samples.retain(|sample| !table::is_profiling(sample.field));
        }
        self.watchdog.inspect(samples, entities, now);
        let verdict = self.watchdog.verdict(self.interval.lifetime(Pace::Fast), now);
        if let Verdict::Stalled(gpu) = verdict {
            if self.verdict != verdict {
                log::warn!(
                    "profiling has stalled on {}; watching it afresh",
                    entities[gpu].instance.name
                );
            }
            let wait =
                if self.verdict == verdict { self.interval.times(60) } else { Duration::ZERO };
            self.due.get_or_insert(now + wait);
        }
        // A fresh watch gets the benefit of the doubt from the watchdog, but not from us.
        if verdict != Verdict::Fine || self.watchdog.has_proof() {
            self.verdict = verdict;
        }
    }

    /// What is wrong with profiling, if anything.
    pub fn trouble(&self) -> Option<Note> {
        match self.verdict {
            Verdict::Fine => None,
            Verdict::Stalled(_) => {
                Some(Note::fault("profiling has stalled, and is being restarted"))
            }
            Verdict::PausedByOthers => {
                Some(Note::fault("profiling gives no values, as after dcgmi profile --pause"))
            }
        }
    }

    fn release(&mut self, backend: &mut dyn Backend) -> Result<()> {
        // Pausing on top of someone else's pause would make it ours to end.
        let refusal = backend.stop_profiling(self.verdict != Verdict::PausedByOthers)?;
        self.watchdog = Watchdog::new(&[], Instant::now());
        self.due = refusal.is_some().then(|| Instant::now() + PAUSE_RETRY);
        self.notes =
            Vec::from_iter(refusal.map(|cause| Note::fault(format!("cannot hand over: {cause}"))));
        if self.due.is_none() {
            (self.permit, self.is_released) = (None, true);
            if self.verdict != Verdict::PausedByOthers {
                self.verdict = Verdict::Fine;
            }
        }
        Ok(())
    }
}
