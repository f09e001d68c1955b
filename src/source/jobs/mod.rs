//! Batch jobs, charged with what the other sources count.
//!
//! The `worker` finds jobs (`discovery`) and enters them in the `accounting`, which a fetch reads.
//! `usage` reads their CPU time, memory and waits, and `restart` takes their totals to the next agent.

mod accounting;
mod check;
mod claims;
mod discovery;
mod gpu_follower;
mod health;
mod metrics;
mod restart;
mod settings;
mod state_file;
mod usage;
mod user_names;
mod worker;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use caps::Capability;
use parking_lot::Mutex;

use super::gpu::Gpu;
use super::perf::{CgroupPlan, Perf};
use super::{Context, Fetch, Health, Published, Revision, Source, State, Worker};
use crate::metric::{Indom, Instance, Metric, MetricId, Values};
use crate::os::sysroot::Sysroot;
use accounting::{Accounting, USAGE_METRICS, inputs};
pub use check::check;
pub use metrics::{ENDED as ENDED_JOBS, JOBS as RUNNING_JOBS, fixed_metrics};
pub use settings::{DEFAULT_KEEP_ENDED, Settings};
use usage::meter::UsageMeter;
use worker::{JobsLinks, JobsWorker};

#[cfg(fuzzing)]
pub use {discovery::mapping::fuzz as fuzz_mapping, settings::fuzz as fuzz_glob};

const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";
const RETRY: Duration = Duration::from_secs(5);
const STUCK: &str = "no job is reported, because the search for jobs is not responding; \
                     check the mounts of jobs.cgroups and jobs.gpu_mapping_dir";

/// The agent must be able to read a cgroup that is delegated to a user, whatever its mode.
pub fn capabilities(_sysroot: &Sysroot) -> Vec<Capability> {
    vec![Capability::CAP_DAC_READ_SEARCH]
}

/// The settings and the other sources' state as of the last tick. A change in any of them calls for
/// a scan. Neither a fetch nor a hand-over takes the mutex around this.
#[derive(Default)]
struct WorkerInputs {
    /// The settings are `None` before the first config, and once the source has been stopped.
    settings: Option<Settings>,
    plan: CgroupPlan,
    gpu_state: State,
}

pub struct Jobs {
    links: Arc<JobsLinks>,
    inputs: Mutex<WorkerInputs>,
    worker: Mutex<Option<Worker<Settings>>>,
    /// Whether the config asks for jobs to be found.
    is_on: AtomicBool,
    /// Whether the agent has been told that the worker is stuck.
    is_stall_reported: AtomicBool,
}

impl Jobs {
    pub fn new(context: Context, perf: Arc<Perf>, gpu: Arc<Gpu>) -> Self {
        let boot = context.sysroot.read(BOOT_ID).or_else(|| std::fs::read_to_string(BOOT_ID).ok());
        let boot = boot.map(|id| id.trim().into());
        let accounting = Accounting::new(perf.clone(), gpu.clone(), context.cpu_gate.clone(), boot);
        let published = Published::new(&context, STUCK);
        let meter = UsageMeter::new(context.sysroot.clone());
        Self {
            links: Arc::new(JobsLinks { context, perf, gpu, accounting, meter, published }),
            inputs: Mutex::default(),
            worker: Mutex::default(),
            is_on: AtomicBool::default(),
            is_stall_reported: AtomicBool::default(),
        }
    }

    pub fn configure(&self, settings: &Settings) {
        // The agent may have started under the lock, and then no hand-over starts the lock time.
        self.links.accounting.follow_gate();
        let mut inputs = self.inputs.lock();
        self.is_on.store(!settings.cgroups.0.is_empty(), Ordering::Relaxed);
        self.request_scan(inputs.settings.insert(settings.clone()));
    }

    /// `hwperf.job.id` of the job that a process is in. This reads `/proc`.
    pub fn id_of_process(&self, pid: u32) -> Option<Arc<str>> {
        let memberships = std::fs::read(format!("/proc/{pid}/cgroup")).ok()?;
        self.links.accounting.id_of_member(&String::from_utf8_lossy(&memberships))
    }

    /// `hwperf.job.id` of the one job that a user has on this node, unless there are more or none.
    pub fn only_job_of(&self, uid: u32) -> Option<Arc<str>> {
        self.links.accounting.only_job_of(uid)
    }

    fn is_on(&self) -> bool {
        self.is_on.load(Ordering::Relaxed)
    }

    fn lacks_worker(&self) -> bool {
        self.is_on() && self.worker.lock().is_none()
    }

    /// Hands the worker its settings, which makes it scan. Starts the worker if there is none.
    fn request_scan(&self, settings: &Settings) {
        let settings = settings.clone();
        if self.lacks_worker() {
            let links = self.links.clone();
            match Worker::spawn("jobs", settings, |inbox| JobsWorker::new(links, inbox).run()) {
                Ok(worker) => *self.worker.lock() = Some(worker),
                Err(error) => {
                    let health =
                        Health::new(State::Failed, format!("cannot start a thread: {error}"));
                    self.links.published.update(|publication| publication.health = health);
                }
            }
        } else if let Some(worker) = &*self.worker.lock() {
            worker.configure(settings);
        }
    }

    /// Whether the worker is stuck, so that the list of jobs may be out of date. The first call to
    /// find it so wakes the agent, which logs the change of state.
    fn is_stale(&self) -> bool {
        let is_stale =
            self.links.published.fresh_until().is_some_and(|limit| Instant::now() >= limit);
        let was_reported = self.is_stall_reported.swap(is_stale, Ordering::Relaxed);
        if is_stale && !was_reported {
            (self.links.context.wake)();
        }
        is_stale
    }
}

impl Source for Jobs {
    fn dynamic_metrics(&self) -> Vec<Metric> {
        inputs::event_metrics(&self.links.perf.dynamic_metrics(), &self.links.context.ids)
    }

    fn revision(&self) -> Revision {
        let labels = self.links.accounting.label_revision();
        Revision { metrics: self.links.perf.revision().metrics, labels }
    }

    fn instances(&self, indom: Indom) -> Vec<Instance> {
        if self.is_stale() { Vec::new() } else { self.links.accounting.instances(indom) }
    }

    fn read(&self, id: MetricId, fetch: &Fetch, out: &mut Values) {
        fetch.exclude_workers();
        let is_stale = self.is_stale();
        match id {
            metrics::STATE => out.push_singular(self.health().state.name()),
            metrics::REASON => out.push_singular(self.health().reason),
            _ if is_stale => {}
            metrics::COUNT | metrics::SEEN | metrics::ENDED_COUNT | metrics::ENDED_DROPPED
                if matches!(self.health().state, State::Off | State::Starting | State::Failed) => {}
            _ if USAGE_METRICS.contains(&id) => {
                self.links.accounting.read_usage(id, &self.links.meter.read_for(fetch), out)
            }
            _ => self.links.accounting.read(id, fetch, out),
        }
    }

    fn health(&self) -> Health {
        if !self.is_on() {
            return Health::new(State::Off, "jobs.cgroups is empty, or there is no good config");
        }
        let health = self.links.published.health();
        match self.links.context.cpu_gate.is_open() {
            true => health,
            false => health.released("a user holds the lock, so no CPU counts are charged"),
        }
    }

    fn lock_changed(&self) {
        let JobsLinks { accounting, context, .. } = &*self.links;
        accounting.follow_gate();
        // A job that appeared under the lock is charged only from its first reading, so the worker
        // must take that as soon as the counters run again.
        if context.cpu_gate.is_open()
            && accounting.lacks_first_reading()
            && let Some(worker) = &*self.worker.lock()
        {
            worker.wake();
        }
    }

    fn tick(&self, now: Instant) -> Option<Instant> {
        let (plan, gpu_state) = (self.links.perf.cgroup_plan(), self.links.gpu.health().state);
        let mut inputs = self.inputs.lock();
        let has_changed = plan != inputs.plan || gpu_state != inputs.gpu_state;
        (inputs.plan, inputs.gpu_state) = (plan, gpu_state);
        let settings = inputs.settings.as_ref()?;
        if self.lacks_worker() || has_changed && self.links.accounting.has_jobs() {
            self.request_scan(settings);
        }
        match self.lacks_worker() {
            true => Some(now + RETRY),
            false => self.links.published.fresh_until().filter(|&limit| limit > now),
        }
    }

    fn stop(&self) {
        self.inputs.lock().settings = None;
        let worker = self.worker.lock().take();
        if let Some(worker) = worker {
            worker.stop();
        }
    }
}
