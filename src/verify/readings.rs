//! Fetches from the agent inside this process.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::agent::RunningAgent;
use crate::metric::{Instance, Provider, Values};
use crate::source::{Health, State};

const POLL: Duration = Duration::from_millis(10);
/// An embedded DCGM takes seconds to start.
const LONGEST_START: Duration = Duration::from_secs(30);

/// One metric's values, by instance id.
pub type InstanceValues = BTreeMap<u32, f64>;

pub struct AgentReadings<'a> {
    agent: &'a RunningAgent,
    provider: Box<dyn Provider>,
    buffer: Values,
}

impl<'a> AgentReadings<'a> {
    pub fn new(agent: &'a RunningAgent) -> Self {
        let readings =
            Self { agent, provider: Box::new(agent.dispatcher()), buffer: Values::default() };
        readings.wait_for_start("perf");
        readings
    }

    pub fn wait_for_start(&self, source: &str) {
        wait_until(LONGEST_START, || self.health(source).state != State::Starting);
    }

    pub fn fetch(&mut self, metric: &str) -> InstanceValues {
        self.provider.refresh();
        self.provider.begin_fetch(None);
        self.buffer.clear();
        if let Some(entry) = self.provider.catalog().named(metric) {
            self.provider.read(entry, &mut self.buffer);
        }
        self.provider.end_fetch();
        self.buffer.iter().filter_map(|(id, value)| Some((*id, value.as_f64()?))).collect()
    }

    /// By how much a counter's instances grow, together, during `work`. One that lacks a value
    /// before or after is left out, as a socket whose memory is idle does.
    pub fn gain(&mut self, metric: &str, work: impl FnOnce()) -> Option<f64> {
        let before = self.fetch(metric);
        work();
        let after = self.fetch(metric);
        let gains = after.iter().filter_map(|(instance, new)| Some(new - before.get(instance)?));
        gains.reduce(|sum, gain| sum + gain)
    }

    pub fn instances(&self, metric: &str) -> Vec<Instance> {
        let indom = self.provider.catalog().named(metric).and_then(|entry| entry.metric.indom);
        indom.and_then(|indom| self.provider.instances(indom)).unwrap_or_default()
    }

    pub fn health(&self, source: &str) -> Health {
        let mut sources = self.agent.status().sources.into_iter();
        sources.find(|one| one.name == source).map(|one| one.health).unwrap_or_default()
    }

    /// What the perf source says of a preset or an event that has no value.
    pub fn why_not(&self, subjects: &[&str]) -> String {
        let Health { reason, notes, .. } = self.health("perf");
        let causes = notes.iter().filter_map(|note| note.text.split_once(": "));
        // A preset's name alone stands for all of its events, and an event's comes last.
        let is_subject = |name: &str| subjects.contains(&name.rsplit('.').next().unwrap_or(name));
        let mut own = causes.filter(|(names, _)| names.split([' ', ',']).any(is_subject));
        let own = own.next().map(|(_, cause)| cause.to_owned());
        own.unwrap_or(if reason.is_empty() { "it has no value".into() } else { reason })
    }
}

/// False if `condition` has not come true within `limit`.
pub fn wait_until(limit: Duration, mut condition: impl FnMut() -> bool) -> bool {
    let deadline = Instant::now() + limit;
    while !condition() {
        if Instant::now() > deadline {
            return false;
        }
        std::thread::sleep(POLL);
    }
    true
}
