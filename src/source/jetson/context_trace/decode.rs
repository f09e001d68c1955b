//! Turns context-switch records into each process's time on the GPU. No I/O.

use std::collections::BTreeMap;

use crate::source::jetson::integrate::RateStep;
use crate::source::jetson::process::{BusySplit, ContextShare, NO_PROCESS};

pub const RECORD_BYTES: usize = 24;
const STARTED: u8 = 0x05;
/// The outgoing context has stopped; the tag says how it was preempted.
const ACKNOWLEDGED: [u8; 5] = [0x02, 0x0a, 0x0b, 0x0c, 0x0d];
const ENGINE_RESET: u8 = 0xfe;
/// How much longer than the wall clock says a residency may be: records arrive in batches.
const SLACK_SECONDS: f64 = 1.0;

struct SwitchRecord {
    tag: u8,
    sequence: u16,
    context: u32,
    pid: u32,
    ticks: u64,
}

impl SwitchRecord {
    fn parse(bytes: &[u8; RECORD_BYTES]) -> Self {
        let field = |range: std::ops::Range<usize>| {
            bytes[range].iter().rev().fold(0, |number, byte| number << 8 | u64::from(*byte))
        };
        Self {
            tag: bytes[0],
            sequence: field(2..4) as u16,
            context: field(4..8) as u32,
            pid: field(8..16).try_into().unwrap_or(NO_PROCESS),
            ticks: field(16..24),
        }
    }
}

struct Resident {
    context: u32,
    pid: u32,
    since: u64,
    /// The wall-clock seconds of the windows that have ended since this context became resident.
    waited: f64,
}

/// Takes records as they come, and gives a [`BusySplit`] for each window of time.
#[derive(Default)]
pub struct SwitchDecoder {
    seconds_per_tick: f64,
    /// The start of a record whose end has not come yet.
    partial: Vec<u8>,
    next_sequence: Option<u16>,
    resident: Option<Resident>,
    /// Who was resident when the window began.
    first: u32,
    /// The time of the window's latest switch.
    latest: Option<u64>,
    /// Residencies that ended in the window: pid, seconds, and `Resident::waited`.
    spans: Vec<(u32, f64, f64)>,
    /// Seconds between the window's switches, by who was resident.
    weights: BTreeMap<u32, f64>,
    split: BusySplit,
    lost: u64,
}

impl SwitchDecoder {
    pub fn new(seconds_per_tick: f64) -> Self {
        Self { seconds_per_tick, ..Self::default() }
    }

    pub fn feed(&mut self, bytes: &[u8]) {
        let mut pending = std::mem::take(&mut self.partial);
        pending.extend_from_slice(bytes);
        let (records, rest) = pending.as_chunks();
        records.iter().for_each(|record| self.take(SwitchRecord::parse(record)));
        pending.drain(..pending.len() - rest.len());
        self.partial = pending;
    }

    pub fn take_lost(&mut self) -> u64 {
        std::mem::take(&mut self.lost)
    }

    fn take(&mut self, record: SwitchRecord) {
        let expected = self.next_sequence.replace(record.sequence.wrapping_add(1));
        let lost = expected.map_or(0, |expected| record.sequence.wrapping_sub(expected));
        if lost > 0 || record.tag == ENGINE_RESET {
            self.lost += u64::from(lost);
            self.resident = None;
            if self.latest.is_none() {
                self.first = NO_PROCESS;
            }
        }
        let starts = record.tag == STARTED;
        if !starts && !ACKNOWLEDGED.contains(&record.tag) {
            return;
        }
        // Any other order means that the GPU's own ring lost records, which leaves no gap.
        let leaving = self.resident.take().filter(|old| !starts && old.context == record.context);
        let owner = leaving.as_ref().map_or(NO_PROCESS, |old| old.pid);
        match self.latest.replace(record.ticks) {
            Some(since) => {
                *self.weights.entry(owner).or_default() += self.seconds(since, record.ticks)
            }
            // Whoever is the first to be switched out was there when the window began.
            None if lost == 0 && !starts => self.first = record.pid,
            None => self.first = NO_PROCESS,
        }
        if let Some(old) = leaving {
            self.spans.push((old.pid, self.seconds(old.since, record.ticks), old.waited));
        }
        if starts {
            let SwitchRecord { context, pid, ticks: since, .. } = record;
            self.resident = Some(Resident { context, pid, since, waited: 0.0 });
            self.split.add(pid, ContextShare { switches: 1, ..ContextShare::default() });
        }
    }

    fn seconds(&self, from: u64, to: u64) -> f64 {
        to.saturating_sub(from) as f64 * self.seconds_per_tick
    }

    /// Ends a window of `step.seconds`, and divides its busy time by residency.
    pub fn close_window(&mut self, step: RateStep) -> BusySplit {
        let mut split = std::mem::take(&mut self.split);
        for (pid, resident, waited) in self.spans.drain(..) {
            // The GPU's timer can be set, and a jump in it is no residency.
            if resident <= waited + step.seconds + SLACK_SECONDS {
                split.add(pid, ContextShare { resident, ..ContextShare::default() });
            }
        }
        let last = self.resident.as_mut().map_or(NO_PROCESS, |resident| {
            resident.waited += step.seconds;
            resident.pid
        });
        // The GPU's clock is not ours, so the time before the first switch and the time after
        // the last cannot be told apart. Each gets half.
        let mut weights = std::mem::take(&mut self.weights);
        let ends = (step.seconds - weights.values().sum::<f64>()).max(0.0);
        for pid in [std::mem::replace(&mut self.first, last), last] {
            *weights.entry(pid).or_default() += ends / 2.0;
        }
        self.latest = None;
        let whole: f64 = weights.values().sum();
        if whole > 0.0 {
            for (pid, weight) in weights {
                split.add(
                    pid,
                    ContextShare { busy: step.amount * weight / whole, ..ContextShare::default() },
                );
            }
        }
        split
    }
}

#[cfg(any(test, fuzzing))]
pub fn fuzz(data: &[u8]) {
    let mut decoder = SwitchDecoder::new(1e-9);
    for piece in data.chunks(usize::from(data.first().map_or(0, |byte| *byte)) + 1) {
        decoder.feed(piece);
        let split = decoder.close_window(RateStep { seconds: 1.0, amount: 0.5 });
        let charged: f64 = split.shares.values().map(|share| share.busy).sum();
        assert!((charged + split.unattributed - 0.5).abs() < 1e-9, "busy time is conserved");
        assert!(
            split.shares.len() <= crate::source::jetson::process::MAX_TASKS
                && decoder.partial.len() < RECORD_BYTES
        );
    }
}

#[cfg(test)]
#[path = "decode_tests.rs"]
mod tests;
