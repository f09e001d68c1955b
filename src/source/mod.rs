//! Sources of readings, one kind of hardware each.
//!
//! Beside implementing [`Source`], each module offers:
//! - `Settings`, its section of the config, which checks its values as it is deserialized;
//! - `fixed_metrics()`, the table behind `pmns`, `help` and the metric reference;
//! - `capabilities()`, what it needs on this machine whatever the config may come to say;
//! - `check()`, its part of `hwperf check`;
//! - `new()`, which does nothing yet, and `configure()`, called at start and on each good reload.
//!   Neither is called on pmcd's thread, but a fetch waits for them, so they must not block.

pub mod gpu;
pub mod jetson;
pub mod jobs;
pub mod library;
pub mod perf;
pub mod snapshot;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use serde::{Deserialize, Serialize};

use crate::ids::IdMap;
use crate::lock::Gate;
use crate::metric::{Indom, Instance, Metric, MetricId, Values};
use crate::sysroot::Sysroot;

/// No method may block: slow hardware is read by a worker that publishes a [`snapshot`].
pub trait Source: Send {
    /// The metrics that the config adds to `fixed_metrics()`.
    fn dynamic_metrics(&self) -> Vec<Metric> {
        Vec::new()
    }

    /// Asked on every request, so it must be cheap.
    fn revision(&self) -> Revision;

    /// The members of a domain that one of this source's metrics uses.
    fn instances(&mut self, indom: Indom) -> Vec<Instance>;

    /// Appends one metric's values. What is unknown, stale or given up is left out.
    fn read(&mut self, id: MetricId, fetch: &Fetch, out: &mut Values);

    fn health(&self) -> Health;

    /// A gate has opened or closed. Stop counting and drop the permit, or ask for one again.
    fn lock_changed(&mut self) {}

    /// Does timed upkeep and says when it is next due. Also called early: after a reload, a
    /// hand-over or [`Context::wake`].
    fn tick(&mut self, _now: Instant) -> Option<Instant> {
        None
    }

    /// The client that was [`Fetch::client`] has gone, and its number may be used again.
    fn client_closed(&mut self, _client: i32) {}

    /// The program is ending. Unlike the rest, this may wait a second or two for a worker.
    fn stop(&mut self) {}
}

pub type Shared<T> = Arc<parking_lot::Mutex<T>>;

/// What a source is given to work with.
#[derive(Clone)]
pub struct Context {
    pub sysroot: Sysroot,
    /// Where small files outlive the agent. `None` in `hwperf sample`; may be full or read-only.
    pub state_dir: Option<PathBuf>,
    pub ids: IdMap,
    pub cpu_gate: Gate,
    pub gpu_gate: Gate,
    /// Asks for an early [`Source::tick`], and for a changed [`Health`] to be logged and shown.
    pub wake: Arc<dyn Fn() + Send + Sync>,
}

/// One request for values, which may span many metrics.
#[derive(Clone, Copy, Debug)]
pub struct Fetch {
    /// Different for every fetch, and never 0.
    pub serial: u64,
    pub now: Instant,
    /// pmcd's number for the client; `None` when the agent reads for itself.
    pub client: Option<i32>,
}

impl Fetch {
    pub fn begin(client: Option<i32>) -> Self {
        static SERIAL: AtomicU64 = AtomicU64::new(1);
        Self { serial: SERIAL.fetch_add(1, Ordering::Relaxed), now: Instant::now(), client }
    }
}

/// Numbers that change when clients have to be told of something new.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Revision {
    /// Changes with [`Source::dynamic_metrics`].
    pub metrics: u64,
    /// Changes with the labels of an instance that stays. Clients such as pmproxy then ask for
    /// all labels again, so instances that come and go do not count.
    pub labels: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Ok,
    #[default]
    Starting,
    Degraded,
    Released,
    Absent,
    Failed,
    Off,
}

impl State {
    pub fn name(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Starting => "starting",
            Self::Degraded => "degraded",
            Self::Released => "released",
            Self::Absent => "absent",
            Self::Failed => "failed",
            Self::Off => "off",
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Health {
    pub state: State,
    /// One line that names the cause and, where there is one, the cure.
    pub reason: String,
}

impl Health {
    pub fn new(state: State, reason: impl Into<String>) -> Self {
        Self { state, reason: reason.into() }
    }
}

/// A source's part of `hwperf check` or `hwperf list`.
#[derive(Debug, Default)]
pub struct Report {
    /// For people. Control characters are escaped when it is printed.
    pub lines: Vec<String>,
    /// Merged into the top level of the JSON output.
    pub json: serde_json::Map<String, serde_json::Value>,
    /// Faults in files that the config names. They make `hwperf check` fail.
    pub errors: Vec<String>,
}
