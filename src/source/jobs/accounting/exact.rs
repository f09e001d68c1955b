//! A job's own counters, which the kernel runs only while the job's processes do.

use std::time::Instant;

use rustc_hash::{FxHashMap, FxHashSet};

use super::attribution::JobShare;
use super::inputs::{Input, InputKind};
use crate::lock::{Gate, Permit};
use crate::metric::MetricId;
use crate::os::stopwatch::Stopwatch;
use crate::source::Fetch;
use crate::source::perf::CgroupCounters;

#[derive(Clone, Copy, Default)]
struct ExactReading {
    reading: u64,
    enabled: u64,
    elapsed: u64,
}

/// The stopwatch as a fetch first found it, since a hand-over may stop it between two metrics.
#[derive(Default)]
struct FetchedTime {
    serial: u64,
    elapsed: u64,
    is_running: bool,
}

pub struct ExactCounters {
    counters: CgroupCounters,
    /// For how long the counters have been on. A job's `enabled` times come from this, because the
    /// kernel's times for a cgroup stop whenever its processes sleep.
    switched_on: Stopwatch,
    fetched: FetchedTime,
    last_readings: FxHashMap<MetricId, ExactReading>,
    /// The permit is held while the counters are on, so that a hand-over waits until they are off.
    permit: Option<Permit>,
}

impl ExactCounters {
    /// Takes counters that have never been on.
    pub fn new(counters: CgroupCounters) -> Self {
        Self {
            counters,
            switched_on: Stopwatch::default(),
            fetched: FetchedTime::default(),
            last_readings: FxHashMap::default(),
            permit: None,
        }
    }

    /// The metrics of the node that these counters have no room to count.
    pub fn left_out(&self) -> &FxHashSet<MetricId> {
        &self.counters.left_out
    }

    /// Runs the counters if and only if the gate is open.
    pub fn follow(&mut self, gate: &Gate) {
        match gate.enter() {
            None => self.switch_off(),
            Some(permit) if self.permit.is_none() => {
                self.permit = Some(permit);
                self.counters.set_enabled(true);
                self.switched_on.start(Instant::now());
            }
            Some(_) => {}
        }
    }

    pub fn switch_off(&mut self) {
        if self.permit.is_some() {
            self.counters.set_enabled(false);
            self.switched_on.stop(Instant::now());
            self.permit = None;
        }
    }

    /// What an input has gained since the last call. `None` if its event is not open, or is kept
    /// off the hardware by other events.
    pub fn read(&mut self, input: &Input, fetch: &Fetch) -> Option<JobShare> {
        if self.fetched.serial != fetch.serial {
            self.fetched = FetchedTime {
                serial: fetch.serial,
                elapsed: self.switched_on.total(fetch.now).as_nanos() as u64,
                is_running: self.switched_on.is_running(),
            };
        }
        let reading = self.counters.total(input.source, fetch)?;
        let enabled = match input.kind {
            InputKind::Running { enabled } => self.counters.total(enabled, fetch)?,
            _ => 0,
        };
        let before = self.last_readings.entry(input.source).or_default();
        let elapsed = self.fetched.elapsed.max(before.elapsed);
        let before = std::mem::replace(before, ExactReading { reading, enabled, elapsed });
        let (grown, passed) = (reading.saturating_sub(before.reading), elapsed - before.elapsed);
        let growth = match (input.kind, enabled.saturating_sub(before.enabled)) {
            (InputKind::Count, _) => grown,
            (_, 0) => passed,
            (_, wanted) => {
                (u128::from(passed) * u128::from(grown.min(wanted)) / u128::from(wanted)) as u64
            }
        };
        Some(JobShare { growth, is_current: self.fetched.is_running })
    }
}
