//! NVIDIA GPUs, through DCGM or NVML.
//!
//! The `worker` thread keeps a `session` with one `backend`. The session reads in rounds, whose
//! times the `schedule` takes from the clients' fetches. `readings` turns each round's samples into
//! values, and publishes them for fetches to copy. The thread only exists on nodes with a driver.

mod backend;
mod check;
mod devices;
pub mod exporter;
mod fields;
pub mod for_jobs;
mod list;
mod metrics;
mod profiling;
mod readings;
mod schedule;
mod selection;
mod session;
mod settings;
mod worker;

use std::sync::Arc;
use std::time::{Duration, Instant};

use backend::local::MigIdentity;
pub use check::check;
use devices::driver;
pub use devices::driver::{capabilities, find_gpus, has_card};
#[cfg(fuzzing)]
pub use devices::inventory;
#[cfg(fuzzing)]
pub use fields::counters_csv;
pub use fields::entity_kind::EntityKind;
pub use list::list;
pub use metrics::fixed_metrics;
use parking_lot::Mutex;
use schedule::demand::Demand;
use selection::GpuConfig;
use session::GpuLinks;
use settings::EngineChoice;
pub use settings::Settings;
use worker::GpuWorker;

use super::{Context, Fetch, Health, Published, Revision, Source, State};
use crate::metric::{Indom, Instance, Metric, MetricId, Values};
use crate::settings::Companions;

const STUCK: &str = "the engine or the driver has stopped answering";
const RELEASED: &str = "profiling is released to a user; the other readings continue";
/// The shortest time between two checks for a stuck worker.
const STUCK_RECHECK: Duration = Duration::from_secs(10);

pub struct Gpu {
    context: Context,
    published: Published,
    demand: Arc<Demand>,
    mig_identities: Arc<Mutex<Vec<MigIdentity>>>,
    /// This mutex is never held together with the one in `published`.
    control: Mutex<GpuControl>,
}

#[derive(Default)]
struct GpuControl {
    config: Option<Arc<GpuConfig>>,
    /// Rises when the fields that are served by their ids change.
    metrics_revision: u64,
    worker: Option<GpuWorker>,
    /// The source's health while the worker has nothing to do, as when the node has no driver.
    idle: Option<Health>,
    /// When to look for the driver again.
    probe_due: Option<Instant>,
}

impl Gpu {
    pub fn new(context: Context) -> Self {
        let published = Published::new(&context, STUCK);
        let (demand, mig_identities, control) = Default::default();
        Self { published, context, demand, mig_identities, control }
    }

    /// Appends a metric's values as [`Source::read`] does, but does not count as a client's demand.
    pub fn read_published(&self, id: MetricId, fetch: &Fetch, out: &mut Values) {
        // Profiling values are withheld here too, since a worker that is stuck cannot withdraw
        // them.
        if metrics::is_released(id) && !self.context.gpu_gate.is_open() {
            return;
        }
        self.published.seen_by(fetch, |publication| {
            if !publication.is_stale(fetch.now) || metrics::outlasts_stuck_worker(id) {
                publication.snapshot.read(id, fetch.now, out);
            }
        });
    }

    pub fn configure(&self, settings: &Settings, companions: &Companions) {
        let config = GpuConfig::new(settings, companions);
        if self.config().as_deref() != Some(&config) {
            self.apply(Arc::new(config));
        }
    }

    fn config(&self) -> Option<Arc<GpuConfig>> {
        self.control.lock().config.clone()
    }

    /// Gives the config to the worker, unless there is nothing for it to do.
    fn apply(&self, config: Arc<GpuConfig>) {
        let idle = self.prepare_worker(&config.settings).err();
        if idle.is_none() {
            self.published.update(|publication| {
                publication.health = Health::new(State::Starting, "connecting");
                publication.fresh_until.get_or_insert(Instant::now() + worker::START_LIMIT);
            });
        }
        let mut control = self.control.lock();
        if let Some(worker) = &control.worker {
            worker.configure(idle.is_none().then(|| config.clone()));
        }
        if control.config.as_ref().is_none_or(|old| old.selection.raw != config.selection.raw) {
            control.metrics_revision += 1;
        }
        let may_change = idle.as_ref().is_some_and(|idle| idle.state != State::Off);
        control.probe_due = may_change.then(|| Instant::now() + worker::LONGEST_RETRY);
        control.idle = idle;
        control.config = Some(config);
    }

    /// Makes sure that there is a worker. The error says why there is no work for one.
    fn prepare_worker(&self, settings: &Settings) -> Result<(), Health> {
        if settings.engine == EngineChoice::Off {
            return Err(Health::new(State::Off, "gpu.engine is \"off\""));
        }
        if settings.waits_for_driver() {
            driver::find_gpus(&self.context.sysroot)
                .map_err(|why| Health::new(State::Absent, why))?;
        }
        if self.control.lock().worker.is_none() {
            let links = GpuLinks {
                context: self.context.clone(),
                published: self.published.clone(),
                demand: self.demand.clone(),
                mig_identities: self.mig_identities.clone(),
            };
            let worker = worker::spawn(links)
                .map_err(|cause| Health::new(State::Failed, format!("no thread: {cause}")))?;
            self.control.lock().worker = Some(worker);
        }
        Ok(())
    }
}

impl Source for Gpu {
    fn dynamic_metrics(&self) -> Vec<Metric> {
        let Some(config) = self.config() else { return Vec::new() };
        config.selection.raw.iter().copied().flat_map(metrics::raw_metrics).collect()
    }

    fn revision(&self) -> Revision {
        let metrics = self.control.lock().metrics_revision;
        Revision { metrics, labels: self.published.label_revision() }
    }

    fn instances(&self, indom: Indom) -> Vec<Instance> {
        self.published.instances(indom)
    }

    fn read(&self, id: MetricId, fetch: &Fetch, out: &mut Values) {
        if id == metrics::ADDED_FIELDS {
            let count = self.config().map(|config| config.selection.added_count() as u64);
            return count.into_iter().for_each(|count| out.push_singular(count));
        }
        let withholds_totals = metrics::is_read_on_demand(id) && self.demand.note_fetch(id, fetch);
        if !(withholds_totals && metrics::is_total(id)) {
            self.read_published(id, fetch, out);
        }
    }

    fn client_closed(&self, client: i32) {
        self.demand.client_closed(client);
    }

    fn health(&self) -> Health {
        let idle = self.control.lock().idle.clone();
        let health = idle.unwrap_or_else(|| self.published.health());
        if self.context.gpu_gate.is_vacated() { health.released(RELEASED) } else { health }
    }

    fn lock_changed(&self) {
        if let Some(worker) = &self.control.lock().worker {
            worker.wake();
        }
    }

    fn tick(&self, now: Instant) -> Option<Instant> {
        let is_probe_due = self.control.lock().probe_due.is_some_and(|due| now >= due);
        if is_probe_due && let Some(config) = self.config() {
            self.apply(config);
        }
        // This timer only serves to log a stuck worker. A worker that recovers wakes the agent
        // itself.
        let fresh_until = self.published.fresh_until().filter(|&limit| limit > now);
        let stuck_check = fresh_until.map(|limit| limit.max(now + STUCK_RECHECK));
        self.control.lock().probe_due.or(stuck_check)
    }

    fn stop(&self) {
        let worker = self.control.lock().worker.take();
        if let Some(worker) = worker {
            worker.stop();
        }
    }
}
