//! Keeps profiling on while the gate is open, and releases it when the gate closes.

use std::time::{Duration, Instant};

use super::stall::{ProfilingState, StallDetector};
use crate::lock::{Gate, Permit};
use crate::source::Note;
use crate::source::gpu::backend::{Backend, EnginePause, FieldSample, Result};
use crate::source::gpu::devices::inventory::Entity;
use crate::source::gpu::fields::{self, SampleRate};
use crate::source::gpu::settings::Interval;

/// How often a pause that failed is tried again.
const PAUSE_RETRY: Duration = Duration::from_millis(250);

/// What following the gate has done to profiling.
#[derive(PartialEq)]
pub enum GateEffect {
    Unchanged,
    Stopped,
    Started,
}

pub struct Handover {
    gate: Gate,
    interval: Interval,
    /// The permit to profile. It is dropped once profiling is unwatched and paused, which tells the
    /// lock's holder that the hardware is free.
    permit: Option<Permit>,
    is_released: bool,
    /// When to start profiling, or to try pausing again.
    pub due: Option<Instant>,
    stalls: StallDetector,
    state: ProfilingState,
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
            stalls: StallDetector::new(&[], Instant::now()),
            state: ProfilingState::Fine,
            notes: Vec::new(),
        }
    }

    /// Has profiling started again. Call it when the backend has dropped its watches.
    pub fn restart(&mut self) {
        self.due = self.permit.is_some().then(Instant::now);
        self.stalls = StallDetector::new(&[], Instant::now());
    }

    /// Brings the backend in line with the gate.
    pub fn follow_gate(
        &mut self,
        backend: &mut dyn Backend,
        entities: &[Entity],
    ) -> Result<GateEffect> {
        if !self.gate.is_open() {
            if self.is_released {
                return Ok(GateEffect::Unchanged);
            }
            self.release(backend)?;
            return Ok(GateEffect::Stopped);
        }
        if self.permit.is_none() {
            let Some(permit) = self.gate.enter() else { return Ok(GateEffect::Unchanged) };
            self.permit = Some(permit);
            self.is_released = false;
            self.due = Some(Instant::now());
        }
        if self.due.is_none_or(|due| Instant::now() < due) {
            return Ok(GateEffect::Unchanged);
        }
        let started = backend.start_profiling(entities)?;
        let now = Instant::now();
        // A profiler may still be releasing the hardware, or be running without the lock.
        let has_failed = started.notes.iter().any(|note| note.is_fault);
        self.due = has_failed.then(|| now + self.interval.discovery());
        self.stalls = StallDetector::new(&started.gpus, now);
        self.notes = started.notes;
        Ok(GateEffect::Started)
    }

    /// Whether the gate has closed, and profiling has yet to stop.
    pub fn must_release(&self) -> bool {
        self.permit.is_some() && !self.gate.is_open()
    }

    /// Takes from the samples the profiling values that must not be served.
    pub fn filter_samples(
        &mut self,
        samples: &mut Vec<FieldSample>,
        entities: &[Entity],
        now: Instant,
    ) {
        // If a lock has come during the round, its samples still count: they are the last ones.
        if self.permit.is_none() {
            samples.retain(|sample| !fields::is_profiling(sample.field));
            return;
        }
        self.stalls.inspect(samples, entities, now);
        let state = self.stalls.state(self.interval.lifetime(SampleRate::Fast), now);
        if let ProfilingState::Stalled(gpu) = state {
            if self.state != state {
                log::warn!(
                    "profiling has stalled on {}; restarting it",
                    entities[gpu].instance.name
                );
            }
            let wait = if self.state == state { self.interval.times(60) } else { Duration::ZERO };
            self.due.get_or_insert(now + wait);
        }
        // A restarted watch looks fine at first, so a fault is cleared only once values arrive.
        if state != ProfilingState::Fine || self.stalls.has_values() {
            self.state = state;
        }
    }

    /// What is wrong with profiling, if anything.
    pub fn fault(&self) -> Option<Note> {
        match self.state {
            ProfilingState::Fine => None,
            ProfilingState::Stalled(_) => {
                Some(Note::fault("profiling has stalled, and is being restarted"))
            }
            ProfilingState::PausedByOthers => {
                Some(Note::fault("profiling gives no values, as after dcgmi profile --pause"))
            }
        }
    }

    fn release(&mut self, backend: &mut dyn Backend) -> Result<()> {
        // If the agent paused an engine that someone else has paused, it would later end their
        // pause.
        let pause = match self.state {
            ProfilingState::PausedByOthers => EnginePause::Skip,
            _ => EnginePause::Request,
        };
        let refusal = backend.stop_profiling(pause)?;
        self.stalls = StallDetector::new(&[], Instant::now());
        self.due = refusal.is_some().then(|| Instant::now() + PAUSE_RETRY);
        self.notes =
            Vec::from_iter(refusal.map(|cause| Note::fault(format!("cannot hand over: {cause}"))));
        if self.due.is_none() {
            (self.permit, self.is_released) = (None, true);
            if self.state != ProfilingState::PausedByOthers {
                self.state = ProfilingState::Fine;
            }
        }
        Ok(())
    }
}
