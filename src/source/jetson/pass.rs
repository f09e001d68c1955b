//! One pass over the board's files: what it reads with, and what it finds.

use std::time::{Duration, Instant};

use super::integrate::RateSample;
use super::read::{DriverFile, DriverReader, FileSample};
use crate::metric::{MetricId, Value};

/// While a device is left unread so that it can power off, its last reading is served this long.
const HELD_MAX_AGE: Duration = Duration::from_secs(2);

pub struct BoardPass {
    pub reader: DriverReader,
    pub now: Instant,
    pub values: Vec<(MetricId, u32, Value)>,
    /// Rates that are to be summed into counters.
    pub rates: Vec<RateSample>,
}

impl BoardPass {
    pub fn new(reader: DriverReader) -> Self {
        Self { reader, now: Instant::now(), values: Vec::new(), rates: Vec::new() }
    }

    pub fn begin(&mut self) {
        self.now = Instant::now();
        self.values.clear();
        self.rates.clear();
        self.reader.faults.clear();
    }

    pub fn put(&mut self, id: MetricId, instance: u32, value: Option<impl Into<Value>>) {
        self.values.extend(value.map(|value| (id, instance, value.into())));
    }

    /// Serves a file's whole number as it stands.
    pub fn copy<'a>(
        &mut self,
        id: MetricId,
        instance: u32,
        file: impl Into<Option<&'a DriverFile>>,
    ) {
        let number: Option<u64> = self.reader.number(file);
        self.put(id, instance, number);
    }

    /// Reads a file whose every read restarts a device's power-off timer, but not within `idle_gap`
    /// of the last time. Until then the last value, or the last fault, is given again.
    pub fn paced(
        &mut self,
        file: &DriverFile,
        idle_gap: Duration,
        parse: impl FnOnce(&str) -> Option<f64>,
    ) -> Option<f64> {
        if let Some(last) = file.last_sample() {
            let age = self.now.duration_since(last.at);
            if age < idle_gap {
                self.reader.faults.extend(last.fault);
                return last.value.filter(|_| age < HELD_MAX_AGE);
            }
        }
        let earlier_faults = self.reader.faults.len();
        let value = self.reader.parse(file, parse);
        if !self.reader.is_abandoned() {
            let fault = self.reader.faults.get(earlier_faults).cloned();
            // The gap runs from the end of the read, since that is when the device's timer starts.
            file.set_last_sample(FileSample { at: Instant::now(), value, fault });
        }
        value
    }
}
