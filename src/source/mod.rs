//! Sources of readings, one kind of hardware each. `agent/sources.rs` has their table.
//!
//! Identifiers are kept in archives for years, so these ranges never move:
//!
//! | Owner | PMID clusters | Instance domains |
//! |---|---|---|
//! | agent and lock | 0, 1 | 0, 1, 64, 255 |
//! | perf | 2, 3, 5 | 2 to 15 |
//! | jobs | 4 | 65 to 79 |
//! | CUDA programs | 6 | 80 to 95 |
//! | Jetson | 16 to 31 | 16 to 31 |
//! | GPU | 64 to 1023 | 32 to 63 |
//! | `hwperf.event`, hashed | 1024 to 3071 | |
//! | `perfevent`, hashed | 3072 to 4094 | 2^20 and up |

pub mod cuda;
pub mod gpu;
mod health;
mod inspection;
pub mod jetson;
pub mod jobs;
mod nvml;
pub mod perf;
mod published;
pub mod snapshot;
mod worker;

use std::cell::OnceCell;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use parking_lot::{Mutex, MutexGuard};

use crate::ids::IdMap;
use crate::lock::Gate;
use crate::metric::{Indom, Instance, Metric, MetricId, Values};
use crate::os::sysroot::Sysroot;
pub use health::{Health, Note, State};
pub use inspection::{CheckReport, ListedName, NameSection};
use published::SeenPublications;
pub use published::{Publication, Published};
pub use worker::{Inbox, Worker};

/// pmcd's thread and the lock thread call all but the last three methods, which therefore never
/// block. Nor may anything slow be done under a mutex that they take: files are read, plans are
/// made and events are opened and closed first, and only the result is put in place under it.
/// Slow hardware is read by a [`Worker`], whose readings are [`Published`].
///
/// The one wait that is allowed is for a worker's fresh reading, and it may last 50 ms in a whole
/// fetch. Only the jobs source waits so, for the cgroups' CPU time and memory.
pub trait Source: Send + Sync {
    /// Asked on every request, so it must be cheap.
    fn revision(&self) -> Revision;

    /// The members of a domain that one of this source's metrics uses.
    fn instances(&self, indom: Indom) -> Vec<Instance>;

    /// Appends one metric's values. What is unknown, stale or released is left out, as is a
    /// metric that has just left the config.
    fn read(&self, id: MetricId, fetch: &Fetch, out: &mut Values);

    fn health(&self) -> Health;

    /// A gate has opened or closed. Stop counting and drop the permit, or ask for one again.
    fn lock_changed(&self) {}

    /// The client that was [`Fetch::client`] has gone, and its number may be used again.
    fn client_closed(&self, _client: i32) {}

    /// The metrics that the config adds to the fixed ones.
    fn dynamic_metrics(&self) -> Vec<Metric> {
        Vec::new()
    }

    /// Does timed upkeep on the housekeeping thread, and says when it is next due. Also called
    /// early: after a reload, a hand-over or [`Context::wake`].
    fn tick(&self, _now: Instant) -> Option<Instant> {
        None
    }

    /// The program is ending. This may wait a second or two for a worker, but a pmcd that is
    /// stopping kills the agent after 150 ms. So save first what the next agent cannot do without.
    fn stop(&self) {}
}

/// What a source is given to work with.
#[derive(Clone)]
pub struct Context {
    pub sysroot: Sysroot,
    /// Where small files outlive the agent. `None` in `hwperf sample`; may be full or read-only.
    pub state_dir: Option<PathBuf>,
    pub ids: IdMap,
    pub cpu_gate: Gate,
    pub gpu_gate: Gate,
    /// Asks for an early [`Source::tick`], and for a changed [`Health`] or
    /// [`Revision::metrics`] to be taken up.
    pub wake: Arc<dyn Fn() + Send + Sync>,
}

static FETCHING: Mutex<()> = Mutex::new(());

/// Waits until no fetch is reading the perf or jobs source, and keeps the next one waiting. Workers
/// read counters and change the jobs only under this guard, since a fetch takes one metric at a
/// time. Take it before any mutex of those sources, and never in a hand-over.
fn between_fetches() -> MutexGuard<'static, ()> {
    FETCHING.lock()
}

/// One request for values, which may span many metrics.
pub struct Fetch {
    /// Different for every fetch, and never 0.
    pub serial: u64,
    pub now: Instant,
    /// pmcd's number for the client; `None` when the agent reads for itself.
    pub client: Option<i32>,
    /// Whether it is for a client that is not known to be root's.
    pub is_unprivileged: bool,
    seen: SeenPublications,
    exclusion: OnceCell<MutexGuard<'static, ()>>,
}

impl Fetch {
    pub fn begin(client: Option<i32>) -> Self {
        static SERIAL: AtomicU64 = AtomicU64::new(1);
        let serial = SERIAL.fetch_add(1, Ordering::Relaxed);
        let (seen, exclusion) = Default::default();
        Self { serial, now: Instant::now(), client, is_unprivileged: false, seen, exclusion }
    }

    /// Makes [`between_fetches`] wait until this fetch has ended.
    fn exclude_workers(&self) {
        self.exclusion.get_or_init(between_fetches);
    }

    /// Lets go of the publications that it has read, and lets waiting workers go on.
    pub fn end(&mut self) {
        self.seen.clear();
        self.exclusion.take();
    }

    /// The same serial and time, for what the agent reads for itself in the course of this fetch.
    pub fn without_client(&self) -> Self {
        Self {
            client: None,
            seen: SeenPublications::default(),
            exclusion: OnceCell::new(),
            ..*self
        }
    }
}

/// Numbers that rise when clients have to be told of something new.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Revision {
    /// Changes with [`Source::dynamic_metrics`].
    pub metrics: u64,
    /// Changes with the labels of an instance that stays. Clients such as pmproxy then ask for
    /// all labels again, so instances that come and go do not count.
    pub labels: u64,
}
