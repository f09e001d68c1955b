//! Charges jobs with their part of the node's counters (`attribution`), or with their own (`exact`).
//!
//! The lock order is [`between_fetches`], `accounts`, then `exact`, `locked` or another source's
//! mutex. A hand-over takes only `exact` and `locked`. The worker holds the first for about
//! [`LONGEST_EXCLUSION`] at most, and the others no longer than a fetch of one metric does.

mod accounts;
mod attribution;
mod ended;
mod exact;
pub mod exact_slots;
mod gpus;
mod holdings;
pub mod inputs;
mod job;
mod job_gpus;
mod sharing;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant, SystemTime};

use parking_lot::{Mutex, MutexGuard};
use rustc_hash::FxHashSet;

use super::discovery::cgroup::holds_process;
use super::discovery::gpus::{GpuPast, GpuUses};
use super::discovery::tracker::JobId;
use super::metrics;
use super::usage::requests::Usages;
use super::usage::total::UsageTotal;
use crate::lock::Gate;
use crate::metric::{Indom, Instance, MetricId, Values};
use crate::os::stopwatch::Stopwatch;
use crate::os::thread;
use crate::source::gpu::Gpu;
use crate::source::gpu::for_jobs::PROCESS_MEMORY;
use crate::source::perf::Perf;
use crate::source::{Fetch, Source, State, between_fetches};
use crate::text::first_few_of;
pub use accounts::JobChange;
use accounts::{Accounts, Shares};
pub use ended::{EndedRun, JobEnd};
use exact::ExactCounters;
use inputs::{CpuInputs, GPU_INPUTS, Input};
use job::{JobClocks, describe_usage};
pub use job::{Progress, USAGE_METRICS};

/// For how long the worker reads the CPU inputs before it lets a waiting fetch in. It normally has
/// them all by then, so that a job's counts and times begin and end at one reading.
const LONGEST_EXCLUSION: Duration = Duration::from_millis(5);

/// When the changes that the worker reports took place.
#[derive(Clone, Copy, PartialEq)]
pub enum Changed {
    JustNow,
    /// At an unknown time while the worker was stuck. A device that changed hands is then charged
    /// to nobody for the step that spans the change.
    DuringStall,
}

/// What the worker, a fetch and a hand-over share. Only the worker calls the methods that change it.
pub struct Accounting {
    perf: Arc<Perf>,
    gate: Gate,
    accounts: Mutex<Accounts>,
    exact: Mutex<BTreeMap<JobId, ExactCounters>>,
    /// Runs while a user holds the CPU counters.
    locked: Mutex<Stopwatch>,
    label_revision: AtomicU64,
    lacks_first_reading: AtomicBool,
}

impl Accounting {
    pub fn new(perf: Arc<Perf>, gpu: Arc<Gpu>, gate: Gate, boot: Option<Arc<str>>) -> Self {
        Self {
            accounts: Mutex::new(Accounts::new(perf.clone(), gpu, boot)),
            perf,
            gate,
            exact: Mutex::default(),
            locked: Mutex::default(),
            label_revision: AtomicU64::default(),
            lacks_first_reading: AtomicBool::default(),
        }
    }

    pub fn has_jobs(&self) -> bool {
        !self.accounts.lock().jobs.is_empty()
    }

    pub fn label_revision(&self) -> u64 {
        self.label_revision.load(Ordering::Relaxed)
    }

    pub fn instances(&self, indom: Indom) -> Vec<Instance> {
        let mut accounts = self.accounts.lock();
        match indom {
            metrics::ENDED => accounts.ended.instances(),
            metrics::HOLDINGS => accounts.holdings(),
            _ => accounts.instances(),
        }
    }

    /// The id of the job that has a process, given the text of its `/proc/PID/cgroup`.
    pub fn id_of_member(&self, memberships: &str) -> Option<Arc<str>> {
        let accounts = self.accounts.lock();
        let mut infos = accounts.jobs.values().map(|job| &job.info);
        infos.find(|info| holds_process(&info.cgroup, memberships)).map(|i| i.scheduler_id.clone())
    }

    pub fn only_job_of(&self, uid: u32) -> Option<Arc<str>> {
        let accounts = self.accounts.lock();
        let infos = accounts.jobs.values().map(|job| &job.info);
        let mut own = infos.filter(|info| info.uid == Some(uid) && !info.is_abandoned);
        own.next().filter(|_| own.next().is_none()).map(|info| info.scheduler_id.clone())
    }

    /// The first few names of the jobs that have no counts for want of CPUs of their own, if any.
    pub fn jobs_without_counts(&self, most: usize) -> Option<String> {
        let is_counting =
            !matches!(self.perf.health().state, State::Off | State::Absent | State::Failed);
        let names = &self.accounts.lock().sharing.without_own_cpus;
        (is_counting && !names.is_empty()).then(|| first_few_of(names.iter(), most))
    }

    /// The kernel's id of this boot.
    pub fn boot(&self) -> Option<Arc<str>> {
        self.accounts.lock().boot.clone()
    }

    /// Serves runs that ended under an earlier agent.
    pub fn restore_ended(&self, runs: Vec<Arc<EndedRun>>) {
        self.accounts.lock().ended.restore(runs);
    }

    pub fn ended_runs(&self) -> Vec<Arc<EndedRun>> {
        self.accounts.lock().ended.all()
    }

    /// The runs that have ended since the last call, and how many are kept in all.
    pub fn take_new_ended(&self) -> (Vec<Arc<EndedRun>>, usize) {
        self.accounts.lock().ended.take_new()
    }

    /// When the last of the ended runs will no longer be kept.
    pub fn last_expiry(&self) -> Option<Instant> {
        self.accounts.lock().ended.last_expiry()
    }

    /// A running job's totals, and the run that it would be if it ended unseen.
    pub fn progress_of(&self, id: JobId, usage: UsageTotal) -> Option<(Progress, Arc<EndedRun>)> {
        let accounts = self.accounts.lock();
        let (job, clocks) = (accounts.jobs.get(&id)?, self.clocks());
        let if_gone = EndedRun::without_end(job, &usage, &clocks, &accounts.cpu_inputs);
        Some((job.progress(&clocks), Arc::new(if_gone)))
    }

    /// Charges all that has been counted, and gives the ending jobs their final totals.
    pub fn charge_up_to_now(&self) {
        self.perf.expire_readings();
        let exclusion = &mut between_fetches();
        self.for_each_cpu_input(exclusion, |accounts, input, fetch| {
            accounts.charge(input, &self.read_exact(input, fetch));
            if !accounts.jobs.is_empty() {
                accounts.charge_cpus(input, fetch);
            }
        });
        let mut accounts = self.accounts.lock();
        accounts.charge_gpus();
        accounts.finish(|_| true);
    }

    /// The clocks as they stand now. Call it with `accounts` locked, so that no job's stopwatch can
    /// have been started at a later time.
    fn clocks(&self) -> JobClocks {
        let locked = self.locked.lock();
        let now = Instant::now();
        JobClocks { now, wall: SystemTime::now(), locked: locked.total(now) }
    }

    /// Appends the values of any metric but the [`USAGE_METRICS`], which [`Self::read_usage`]
    /// serves.
    pub fn read(&self, id: MetricId, fetch: &Fetch, out: &mut Values) {
        let mut accounts = self.accounts.lock();
        match id {
            metrics::COUNT => out.push_singular(accounts.jobs.len() as u64),
            metrics::SEEN => out.push_singular(accounts.seen),
            _ if metrics::is_of_ended(id) => accounts.ended.read(id, fetch.now, out),
            _ if accounts.jobs.is_empty() => {}
            metrics::GPU_LIST
            | metrics::GPU_COUNT
            | metrics::GPU_RESERVED
            | metrics::GPU_SHARED
            | metrics::GPU_MEMORY
                if !accounts.can_read_gpus => {}
            metrics::GPU_HELD => {
                accounts.holdings().iter().for_each(|held| out.push(held.id, 1_u64));
            }
            metrics::GPU_MEMORY => {
                accounts.gpu.note_fetch(PROCESS_MEMORY, fetch);
                accounts.read_gpu_memory(fetch, out);
            }
            _ => {
                if let Some(input) = accounts.cpu_inputs.get(&id).copied() {
                    // The perf source keeps track of what it has served to each client, and this
                    // reading is not served to one.
                    let fetch = fetch.without_client();
                    accounts.read_cpu_counter(
                        &input,
                        &self.read_exact(&input, &fetch),
                        &fetch,
                        out,
                    );
                } else if let Some(input) = GPU_INPUTS.iter().find(|input| input.target == id) {
                    accounts.gpu.note_fetch(input.source, fetch);
                    accounts.read_gpu_counter(input, fetch, out);
                } else {
                    accounts.fetched_clocks.take_if(|(serial, _)| *serial != fetch.serial);
                    let first = || (fetch.serial, self.clocks());
                    let (_, clocks) = *accounts.fetched_clocks.get_or_insert_with(first);
                    accounts.describe(id, &clocks, out);
                }
            }
        }
    }

    pub fn read_usage(&self, id: MetricId, usages: &Usages, out: &mut Values) {
        for (job_id, job) in &self.accounts.lock().jobs {
            if let Some(value) = usages.get(job_id).and_then(|usage| describe_usage(usage, id)) {
                out.push(job.info.instance, value);
            }
        }
    }

    fn read_exact(&self, input: &Input, fetch: &Fetch) -> Shares {
        let mut exact = self.exact.lock();
        exact
            .iter_mut()
            .filter_map(|(&id, counters)| Some((id, counters.read(input, fetch)?)))
            .collect()
    }

    /// Runs the jobs' own counters if the gate is open, and their lock time if it is not.
    pub fn follow_gate(&self) {
        let mut locked = self.locked.lock();
        locked.set_running(!self.gate.is_open(), Instant::now());
        drop(locked);
        self.exact.lock().values_mut().for_each(|counters| counters.follow(&self.gate));
    }

    pub fn set_cpu_inputs(&self, inputs: CpuInputs) {
        let sources: FxHashSet<_> = inputs.values().map(|input| input.source).collect();
        let exclusion = between_fetches();
        let mut accounts = self.accounts.lock();
        let _old_inputs = std::mem::replace(&mut accounts.cpu_inputs, Arc::new(inputs));
        let _old_readings = accounts.cpus.retain(|source| sources.contains(&source));
        // The old inputs and readings may be large, so they are freed after the mutex is let go.
        drop((accounts, exclusion));
    }

    /// Sets for how long ended runs are kept, and frees those that are older.
    pub fn set_keep_ended(&self, keep: Duration) {
        let ended = &mut self.accounts.lock().ended;
        ended.keep = keep;
        ended.expire(Instant::now());
    }

    /// Enters jobs' changes, and charges each device up to its change of owner.
    ///
    /// A job that has ended and has held a GPU gets its final totals only in [`Self::set_gpus`],
    /// after a last reading of the GPUs.
    pub fn change_jobs(&self, changes: Vec<JobChange>, changed: Changed) {
        let not_exact = changes.iter().filter_map(|change| match change {
            JobChange::Updated(_, info, _) if info.is_exact => None,
            JobChange::Updated(id, ..) | JobChange::Ended(id, ..) | JobChange::Forgotten(id) => {
                Some(id)
            }
        });
        let exclusion = between_fetches();
        let mut unneeded: Vec<_> =
            not_exact.filter_map(|id| self.exact.lock().remove_entry(id)).collect();
        drop(exclusion);
        // All are switched off before any is read, since a hand-over waits for their permits.
        unneeded.iter_mut().for_each(|(_, counters)| counters.switch_off());
        for (id, counters) in &mut unneeded {
            self.charge_remainder(*id, counters);
        }

        let sockets = self.perf.sockets();
        let mut exclusion = between_fetches();
        let mut accounts = self.accounts.lock();
        let clocks = self.clocks();
        changes.into_iter().for_each(|change| accounts.change(change, clocks));
        self.label_revision.store(accounts.label_revision, Ordering::Relaxed);
        let needs_reading = accounts.assign_cpus(sockets, clocks.now);
        if changed == Changed::DuringStall {
            accounts.cpus.drop_split_steps();
            accounts.sockets.drop_split_steps();
        }
        drop(accounts);
        if needs_reading {
            self.read_at_change_of_owner(&mut exclusion);
        }
        self.accounts.lock().finish(|job| !job.gpus.has_held_any());
        drop(exclusion);
        if !unneeded.is_empty() {
            close_in_background(unneeded);
        }
    }

    fn read_at_change_of_owner(&self, exclusion: &mut MutexGuard<()>) {
        self.perf.expire_readings();
        self.for_each_cpu_input(exclusion, |accounts, input, fetch| {
            _ = accounts.charge_cpus(input, fetch)
        });
    }

    /// Replaces a job's own counters with some that have never been on.
    pub fn set_exact(&self, id: JobId, mut counters: ExactCounters) {
        let mut exclusion = between_fetches();
        if self.accounts.lock().cpus.set_left_out(counters.left_out()) {
            self.read_at_change_of_owner(&mut exclusion);
        }
        let mut earlier = self.exact.lock().remove(&id);
        drop(exclusion);
        if let Some(earlier) = &mut earlier {
            earlier.switch_off();
            self.charge_remainder(id, earlier);
        }
        counters.follow(&self.gate);
        // The gate is checked again under the mutex, since a hand-over that began just now did not
        // find these counters in the map.
        self.exact.lock().entry(id).or_insert(counters).follow(&self.gate);
        if earlier.is_some() {
            close_in_background(earlier);
        }
    }

    /// Charges what counters that are now off have counted since they were last read.
    fn charge_remainder(&self, id: JobId, counters: &mut ExactCounters) {
        let (inputs, fetch) = (self.accounts.lock().cpu_inputs.clone(), Fetch::begin(None));
        let read = |input: &Input| Some((input.target, counters.read(input, &fetch)?.growth));
        let growths: Vec<_> = inputs.values().filter_map(read).collect();
        let _exclusion = between_fetches();
        if let Some(job) = self.accounts.lock().jobs.get_mut(&id) {
            for (metric, growth) in growths {
                job.charge(metric, growth);
            }
        }
    }

    /// Whether a job that has ended waits for a last reading of its GPUs.
    pub fn has_ending_jobs(&self) -> bool {
        !self.accounts.lock().ending.is_empty()
    }

    /// What is known of a job's GPUs until now, perhaps from before the agent was restarted.
    pub fn gpu_past(&self, id: JobId) -> GpuPast {
        self.accounts.lock().gpu_past(id).unwrap_or_default()
    }

    /// Records which GPUs each job holds. `are_read` says that the GPUs have been read since that
    /// changed; until then, each GPU is still charged to its previous owner.
    pub fn set_gpus(&self, uses: Option<GpuUses>, are_read: bool, changed: Changed) {
        let _exclusion = between_fetches();
        let (mut accounts, now) = (self.accounts.lock(), Instant::now());
        let owners = accounts.set_gpus(uses, now);
        if are_read || changed == Changed::DuringStall {
            accounts.gpus.assign(owners);
        }
        if changed == Changed::DuringStall {
            accounts.gpus.drop_split_steps();
        }
        accounts.charge_gpus();
        // A GPU goes on counting while it cannot be read, so a step that spans a change of owner
        // cannot be divided between the two.
        accounts.gpus.drop_split_steps();
        if are_read && !accounts.ending.is_empty() {
            accounts.finish(|_| true);
        }
    }

    /// Whether some job's charge cannot begin until [`Self::take_first_readings`] is called again.
    pub fn lacks_first_reading(&self) -> bool {
        self.lacks_first_reading.load(Ordering::SeqCst)
    }

    /// Takes the readings that could not be had when a job or an event appeared.
    pub fn take_first_readings(&self) {
        // The flag is set for the whole of this call, so that a lock that ends during the call
        // wakes the worker for another.
        self.lacks_first_reading.store(true, Ordering::SeqCst);
        let mut lacks_any = false;
        self.for_each_cpu_input(&mut between_fetches(), |accounts, input, fetch| {
            if accounts.attribution(input).is_behind(input) {
                if self.gate.is_open() {
                    accounts.charge_cpus(input, fetch);
                }
                lacks_any |= accounts.attribution(input).is_behind(input);
            }
        });
        self.lacks_first_reading.store(lacks_any, Ordering::SeqCst);
    }

    /// Visits each CPU input. There may be thousands, so a waiting fetch is let in now and then.
    fn for_each_cpu_input(
        &self,
        exclusion: &mut MutexGuard<()>,
        mut visit: impl FnMut(&mut Accounts, &Input, &Fetch),
    ) {
        let (inputs, fetch) = (self.accounts.lock().cpu_inputs.clone(), Fetch::begin(None));
        let mut held_since = fetch.now;
        for input in inputs.values() {
            visit(&mut self.accounts.lock(), input, &fetch);
            if held_since.elapsed() >= LONGEST_EXCLUSION {
                MutexGuard::bump(exclusion);
                held_since = Instant::now();
            }
        }
    }
}

/// Closes counters on a thread of their own. Closing a tracepoint takes the kernel tens of
/// milliseconds, in which the worker would find no job.
fn close_in_background(counters: impl Send + 'static) {
    // If no thread can be started, the counters are dropped, and so closed, on this one.
    thread::spawn("job-close", move || drop(counters)).ok();
}
