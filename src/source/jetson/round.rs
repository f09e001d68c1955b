//! One pass over the board's files: what it reads with, and what it finds.

use std::time::{Duration, Instant};

use super::read::{Node, Reader};
use super::tally::Flow;
use crate::metric::{MetricId, Value};

/// A reading that is held back for the hardware's sake stands in for this long.
const HELD_SHELF_LIFE: Duration = Duration::from_secs(2);

pub struct Round {
    pub reader: Reader,
    pub now: Instant,
    pub values: Vec<(MetricId, u32, Value)>,
    /// Rates that are to be summed into counters.
    pub flows: Vec<Flow>,
}

impl Round {
    pub fn new(reader: Reader) -> Self {
        Self { reader, now: Instant::now(), values: Vec::new(), flows: Vec::new() }
    }

    pub fn begin(&mut self) {
        self.now = Instant::now();
        self.values.clear();
        self.flows.clear();
        self.reader.faults.clear();
    }

    pub fn put(&mut self, id: MetricId, instance: u32, value: Option<impl Into<Value>>) {
        self.values.extend(value.map(|value| (id, instance, value.into())));
    }

    /// Serves a file's whole number as it stands.
    pub fn copy<'a>(&mut self, id: MetricId, instance: u32, node: impl Into<Option<&'a Node>>) {
        let number: Option<u64> = self.reader.number(node);
        self.put(id, instance, number);
    }

    /// Reads a file whose every read restarts a device's power-off timer, but not within `rest`
    /// of the last time.
    pub fn paced(
        &mut self,
        node: &Node,
        rest: Duration,
        parse: impl FnOnce(&str) -> Option<f64>,
    ) -> Option<f64> {
        match node.last_sample().map(|(at, value)| (self.now.duration_since(at), value)) {
            Some((age, value)) if age < rest => value.filter(|_| age < HELD_SHELF_LIFE),
            _ => {
                let value = self.reader.parse(node, parse);
                if !self.reader.is_abandoned() {
                    // From the end of the read, since that is when the device's timer starts.
                    node.set_last_sample(Instant::now(), value);
                }
                value
            }
        }
    }
}
