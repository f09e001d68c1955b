//! A job's own counters, which the kernel runs only while the job's processes do.

use std::time::Instant;

use rustc_hash::FxHashMap;

use super::job::Stopwatch;
use super::ledger::Share;
use super::meters::{Kind, Meter};
use crate::metric::MetricId;
use crate::source::Fetch;
use crate::source::perf::CgroupCounters;

#[derive(Clone, Copy, Default)]
struct Mark {
    reading: u64,
    enabled: u64,
    elapsed: u64,
}

pub struct Exact {
    counters: CgroupCounters,
    /// The kernel's own time counters stop whenever the job sleeps; the job's are elapsed time.
    switched_on: Stopwatch,
    marks: FxHashMap<MetricId, Mark>,
}

impl Exact {
    /// Takes counters that have never been on.
    pub fn new(counters: CgroupCounters) -> Self {
        Self { counters, switched_on: Stopwatch::default(), marks: FxHashMap::default() }
    }

    pub fn switch(&mut self, on: bool) {
        if on != self.switched_on.is_running() {
            self.counters.set_enabled(on);
            self.switched_on.set(on, Instant::now());
        }
    }

    /// The growth since the last call, unless the event is not open or is kept off the hardware.
    pub fn settle(&mut self, meter: &Meter, fetch: &Fetch) -> Option<Share> {
        let reading = self.counters.total(meter.source, fetch)?;
        let enabled = match meter.kind {
            Kind::Running { enabled } => self.counters.total(enabled, fetch)?,
            _ => 0,
        };
        let before = self.marks.entry(meter.source).or_default();
        let elapsed = self.switched_on.nanoseconds(fetch.now).max(before.elapsed);
        let before = std::mem::replace(before, Mark { reading, enabled, elapsed });
        let (grown, passed) = (reading.saturating_sub(before.reading), elapsed - before.elapsed);
        let growth = match (meter.kind, enabled.saturating_sub(before.enabled)) {
            (Kind::Count, _) => grown,
            (_, 0) => passed,
            (_, wanted) => {
                (u128::from(passed) * u128::from(grown.min(wanted)) / u128::from(wanted)) as u64
            }
        };
        Some(Share { growth, is_current: self.switched_on.is_running() })
    }
}
