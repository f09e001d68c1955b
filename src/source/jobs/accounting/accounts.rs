//! The jobs and their totals. Fetches wait for these methods, so none of them reads more than a few
//! of the node's counters.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use rustc_hash::FxHashMap;

use super::attribution::{Attribution, JobShare};
use super::ended::{EndedRuns, EndingJob, JobEnd};
use super::gpus::GpuAccounts;
use super::inputs::{CpuInputs, Input, InputKind};
use super::job::{Job, JobClocks, Progress};
use super::sharing::Sharing;
use crate::metric::{Instance, MetricId, Values};
use crate::os::cpulist::CpuList;
use crate::source::Fetch;
use crate::source::gpu::Gpu;
use crate::source::jobs::discovery::tracker::{JobId, JobInfo};
use crate::source::perf::Perf;

pub type Shares = FxHashMap<JobId, JobShare>;

pub enum JobChange {
    /// A job has come or changed. One that an earlier agent has charged comes with its totals.
    Updated(JobId, Box<JobInfo>, Option<Box<Progress>>),
    /// The job may be so short that this is the first word of it.
    Ended(JobId, Box<JobInfo>, JobEnd),
    /// The job has not ended, but the config no longer matches it. No totals are kept.
    Forgotten(JobId),
}

pub struct Accounts {
    pub boot: Option<Arc<str>>,
    pub sharing: Sharing,
    pub jobs: BTreeMap<JobId, Job>,
    pub ending: BTreeMap<JobId, EndingJob>,
    pub ended: EndedRuns,
    pub cpu_inputs: Arc<CpuInputs>,
    pub cpus: Attribution,
    pub sockets: Attribution,
    pub gpus: Attribution,
    pub can_read_gpus: bool,
    pub gpu_accounts: GpuAccounts,
    /// The serial number of the latest fetch to show a job's times, and the clocks that it shows.
    pub fetched_clocks: Option<(u64, JobClocks)>,
    /// Jobs that have appeared since the agent started.
    pub seen: u64,
    pub label_revision: u64,
    perf: Arc<Perf>,
    pub gpu: Arc<Gpu>,
    pub buffer: Values,
}

/// How many jobs claim each device.
pub fn count_claims(claims: impl Iterator<Item = u32>) -> FxHashMap<u32, u32> {
    let mut counts = FxHashMap::default();
    claims.for_each(|device| *counts.entry(device).or_default() += 1);
    counts
}

impl Accounts {
    pub fn new(perf: Arc<Perf>, gpu: Arc<Gpu>, boot: Option<Arc<str>>) -> Self {
        Self {
            boot,
            sharing: Sharing::default(),
            jobs: BTreeMap::new(),
            ending: BTreeMap::new(),
            ended: EndedRuns::default(),
            cpu_inputs: Arc::default(),
            cpus: Attribution::default(),
            sockets: Attribution::default(),
            gpus: Attribution::default(),
            can_read_gpus: false,
            gpu_accounts: GpuAccounts::default(),
            fetched_clocks: None,
            seen: 0,
            label_revision: 0,
            perf,
            gpu,
            buffer: Values::default(),
        }
    }

    pub fn change(&mut self, change: JobChange, clocks: JobClocks) {
        match change {
            JobChange::Updated(id, info, earlier) => {
                self.update(id, *info, earlier.map(|boxed| *boxed), clocks)
            }
            JobChange::Ended(id, info, end) => {
                self.update(id, *info, None, clocks);
                let ending = self.remove(id).map(|job| EndingJob { job, end, clocks });
                self.ending.extend(ending.map(|ending| (id, ending)));
            }
            JobChange::Forgotten(id) => _ = self.remove(id),
        }
    }

    fn update(&mut self, id: JobId, info: JobInfo, earlier: Option<Progress>, clocks: JobClocks) {
        let job = self.jobs.entry(id).or_insert_with(|| {
            self.seen += 1;
            let mut job = Job::new(clocks, self.boot.clone());
            job.has_shown_labels = self.ended.has_run_of(info.instance)
                || self.ending.values().any(|other| other.job.info.instance == info.instance);
            earlier.into_iter().for_each(|progress| job.resume(progress));
            job
        });
        let labels = |info: &JobInfo| (info.uid, info.user.clone(), info.scheduler_id.clone());
        self.label_revision +=
            u64::from(job.has_shown_labels && labels(&info) != labels(&job.info));
        job.set_info(info, clocks.now);
        self.sharing.enter(id, job);
    }

    fn remove(&mut self, id: JobId) -> Option<Job> {
        self.jobs.remove(&id).inspect(|job| self.sharing.withdraw(id, job))
    }

    /// Gives each CPU and socket to the one job that claims it. Says whether any changes hands.
    pub fn assign_cpus(&mut self, sockets: BTreeMap<u32, CpuList>, now: Instant) -> bool {
        self.sharing.set_topology(sockets, &mut self.jobs);
        let (cpu_owners, socket_owners) = self.sharing.settle(&mut self.jobs, now);
        self.cpus.assign(cpu_owners)
            | self.cpus.assign_exact(self.sharing.exact_owners(&self.jobs))
            | self.sockets.assign(socket_owners)
    }

    /// Moves each ending job that `is_settled` to the ended runs, after which it is charged no
    /// further.
    pub fn finish(&mut self, is_settled: impl Fn(&Job) -> bool) {
        let now = Instant::now();
        for (_, ending) in self.ending.extract_if(.., |_, ending| is_settled(&ending.job)) {
            self.ended.add(&ending, &self.cpu_inputs, now);
        }
        for attribution in [&mut self.cpus, &mut self.sockets, &mut self.gpus] {
            attribution
                .retain_jobs(|id| self.jobs.contains_key(&id) || self.ending.contains_key(&id));
        }
    }

    pub fn attribution(&self, input: &Input) -> &Attribution {
        if input.is_of_sockets { &self.sockets } else { &self.cpus }
    }

    /// Reads one of the node's CPU counters, and charges its growth by cpuset.
    pub fn charge_cpus(&mut self, input: &Input, fetch: &Fetch) -> Shares {
        self.buffer.clear();
        self.perf.read_current(input.source, fetch, &mut self.buffer);
        // A job that ends under the lock is still owed what was counted before it.
        let is_released = self.buffer.is_empty();
        if is_released {
            self.perf.read_totals(input.source, fetch, &mut self.buffer);
        }
        let attribution = if input.is_of_sockets { &mut self.sockets } else { &mut self.cpus };
        let mut shares = attribution.split(input, &self.buffer);
        shares.values_mut().for_each(|share| share.is_current &= !is_released);
        self.charge(input, &shares);
        shares
    }

    pub fn charge(&mut self, input: &Input, shares: &Shares) {
        for (id, share) in shares {
            let ending = self.ending.get_mut(id).map(|ending| &mut ending.job);
            if let Some(job) = self.jobs.get_mut(id).or(ending) {
                job.charge(input.target, share.growth);
            }
        }
    }

    pub fn instances(&mut self) -> Vec<Instance> {
        self.jobs.values_mut().for_each(|job| job.has_shown_labels = true);
        self.jobs.values().map(Job::instance).collect()
    }

    /// Charges one CPU counter and appends each job's total. `exact` has what the jobs' own
    /// counters have gained since they were last read.
    pub fn read_cpu_counter(
        &mut self,
        input: &Input,
        exact: &Shares,
        fetch: &Fetch,
        out: &mut Values,
    ) {
        self.charge(input, exact);
        let is_for_all = input.is_of_sockets || self.cpus.is_left_out(input);
        let by_cpuset = self.jobs.values().any(|job| is_for_all || !job.info.is_exact);
        let shares = if by_cpuset { self.charge_cpus(input, fetch) } else { Shares::default() };
        // A job's time counter is served only while the config has its event. If it outlasted the
        // count, a replay would interpolate the count across the gap but not the time, and their
        // ratio would be wrong.
        if input.kind != InputKind::Count && !self.perf.serves(input.source) {
            return;
        }
        for (id, job) in &self.jobs {
            let total = job.totals.get(&input.target).copied();
            let value = if input.kind == InputKind::Count {
                let share = exact.get(id).or(shares.get(id));
                total.filter(|_| share.is_some_and(|share| share.is_current))
            } else {
                let was_read =
                    || !input.is_of_sockets && self.cpus.has_read(input, job.claimed_cpus.iter());
                total.or_else(|| was_read().then_some(0))
            };
            if let Some(value) = value {
                out.push(job.info.instance, value);
            }
        }
    }

    pub fn describe(&self, id: MetricId, clocks: &JobClocks, out: &mut Values) {
        for job in self.jobs.values() {
            if let Some(value) = job.describe(id, clocks) {
                out.push(job.info.instance, value);
            }
        }
    }
}
