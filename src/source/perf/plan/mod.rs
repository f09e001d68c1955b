//! Turns a config and a machine description into what to open and what to serve. No I/O.

mod builder;
mod capacity;
mod cgroup;
mod entries;
mod groups;
mod pack;

use super::event::{Encoding, ResolvedEvent};
use super::machine::{Machine, Place};
use super::presets::{Preset, PresetQuantity};
use crate::os::cpulist::CpuList;
pub use builder::PlanBuilder;
pub use cgroup::CgroupBatches;
pub use pack::{CounterBatch, PmuOnCpu, SizeLimits, pack};

#[derive(Debug, Default)]
pub struct Plan {
    pub machine: Machine,
    /// The online CPUs that the config lets us count on.
    pub cpus: CpuList,
    /// The presets that the config names, or `None` if it leaves them to the defaults.
    pub named_presets: Option<Vec<Preset>>,
    pub events: Vec<PlannedEvent>,
    pub counters: Vec<PlannedCounter>,
    pub series: Vec<Series>,
    pub skipped: Vec<SkippedEvent>,
    /// Whether some events were skipped only because perf had not yet listed its events.
    pub is_provisional: bool,
}

impl Plan {
    /// Whether a counter is there only because top-down is free on this processor.
    pub fn is_default_topdown(&self, counter: usize) -> bool {
        let origin = self.events[self.counters[counter].event].origin;
        self.named_presets.is_none() && origin == EventOrigin::Preset(Preset::Topdown)
    }
}

/// Who asked for an event.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum EventOrigin {
    Preset(Preset),
    /// Counted in place of `ipc` where there is no core PMU.
    Fallback,
    Config,
    /// An entry that the config keeps to other processors. It is only ever skipped.
    OtherProcessor,
    Perfevent,
}

#[derive(Debug)]
pub struct PlannedEvent {
    pub name: String,
    /// As it is written in a config.
    pub text: String,
    pub origin: EventOrigin,
    pub resolved: ResolvedEvent,
}

/// Something that was asked for and that this machine cannot give.
#[derive(Debug)]
pub struct SkippedEvent {
    pub name: String,
    pub origin: EventOrigin,
    pub reason: String,
}

/// One descriptor to open.
#[derive(Debug)]
pub struct PlannedCounter {
    /// Indexes into the plan's events and the machine's PMUs.
    pub event: usize,
    pub pmu: usize,
    pub cpu: u32,
    pub encoding: Encoding,
    /// Counters of one bundle are compared with each other, so they should count at the same times.
    pub bundle: usize,
    /// Whether the counter's bundle is a group in braces, which counts together or not at all.
    pub is_grouped: bool,
}

/// Metrics that share time counters.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum TimeFamily {
    Cpu,
    Uncore,
    Preset(Preset),
}

/// Names a series for the life of the agent: its totals are kept under this.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum SeriesKey {
    Quantity(PresetQuantity),
    /// The time enabled. For a preset it is the mean over all its counters that open, and for a
    /// wider family it is that of the first.
    Enabled(TimeFamily),
    /// The time running, as the mean over all the family's counters that open.
    Running(TimeFamily),
    Event(String),
    Perfevent(String),
}

/// The totals behind one metric, or behind one event's metrics.
#[derive(Debug)]
pub struct Series {
    pub key: SeriesKey,
    pub rows: Vec<SeriesRow>,
    /// What to multiply the reading by, if this is a gauge.
    pub gauge: Option<f64>,
}

/// One instance of a series: a weighted sum of counters.
#[derive(Debug)]
pub struct SeriesRow {
    pub place: Place,
    pub terms: Vec<(usize, f64)>,
}

impl SeriesKey {
    /// The id of `place` in the instance domain of this series.
    pub fn instance(&self, place: Place) -> u32 {
        match (self, place) {
            (Self::Quantity(_) | Self::Enabled(_) | Self::Running(_), Place::Socket(socket)) => {
                socket
            }
            _ => place.event_instance(),
        }
    }
}

impl EventOrigin {
    pub fn name(self) -> &'static str {
        match self {
            Self::Preset(_) => "preset",
            Self::Fallback => "fallback",
            Self::Config => "config",
            Self::OtherProcessor => "other-processor",
            Self::Perfevent => "perfevent",
        }
    }
}
