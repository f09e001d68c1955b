//! Adds up one run's own counters, across locks and restarts of the agent.

use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::charges::{NodeCharges, RecentIncrements};
use super::clock::RunClock;
use super::values::{JobValues, LoggedLeaves};
use super::{JobSource, RunPart};
use crate::report::account::{Increment, Quantity};
use crate::report::read::history::{HistoryWriter, multiplexing};
use crate::report::read::node::sample::Cadence;
use crate::report::read::node::sources::Behaviour;
use crate::report::read::{Query, fingerprint};
use crate::report::run::{Ending, JobIdentity, NodeRun};
use crate::report::series::TimeSpan;

/// The last reading of one quantity.
#[derive(Clone, Copy, Default)]
struct JobCount {
    value: f64,
    base: f64,
    /// How long the run had lasted by then, and for how much of that it had been suspended.
    elapsed: f64,
    suspended: f64,
    /// A later record had no value for it, as under the lock.
    is_stale: bool,
    /// Its record did not say which run it was of, so it may be that of the job's next run.
    is_doubtful: bool,
    /// A record has had both the value and its base. Others then add nothing.
    is_logged_with_base: bool,
}

/// Values of one run, and when they held.
pub struct JobReading<'a> {
    pub values: &'a JobValues,
    pub time: f64,
    /// Whether the record says which run they are of.
    pub is_identified: bool,
}

pub struct FollowedRun {
    /// Of its instance, without `job_` and the start.
    name: Option<Rc<str>>,
    /// Release 0.1 has no `run`, but gives each run an instance of its own.
    pub number: Option<u32>,
    /// The latest of each.
    pub values: JobValues,
    logged: LoggedLeaves,
    /// All of it, also beyond the end of the period.
    pub span: TimeSpan,
    pub ending: Ending,
    pub was_abandoned: bool,
    clock: RunClock,
    /// By the place of their source.
    counts: FxHashMap<usize, JobCount>,
    /// For which it was suspended before the agent last restarted, and since.
    suspended: [f64; 2],
    /// As far as the period goes.
    run: NodeRun,
    charges: NodeCharges,
}

impl FollowedRun {
    pub fn new(name: Option<Rc<str>>, values: &JobValues, time: f64) -> Self {
        let clock = RunClock::new(values, time);
        let start = values.time("start").unwrap_or(clock.appeared.min(time));
        let span = TimeSpan { start, end: start };
        Self {
            name,
            number: None,
            values: JobValues::default(),
            logged: LoggedLeaves::default(),
            span,
            ending: Ending::Running,
            was_abandoned: false,
            clock,
            counts: FxHashMap::default(),
            suspended: [0.0; 2],
            run: NodeRun { span, ..NodeRun::default() },
            charges: NodeCharges::default(),
        }
    }

    pub fn id(&self) -> Option<&Rc<str>> {
        self.values.text("id").or(self.name.as_ref())
    }

    /// Takes note of what a record says of the run, without counting anything.
    pub fn describe(&mut self, values: &JobValues, logged: &LoggedLeaves) {
        if let Some(start) = values.time("start") {
            let is_estimated = self.values.time("start").is_none();
            self.span.start = if is_estimated { start } else { self.span.start.min(start) };
            self.run.span.start = self.span.start;
        }
        self.values.update(values);
        // The grants may be logged only for running jobs, or only for ended ones.
        if self.logged.is_empty() {
            self.logged = logged.clone();
        } else if !Rc::ptr_eq(&self.logged, logged) && !logged.is_subset(&self.logged) {
            Rc::make_mut(&mut self.logged).extend(logged.iter().cloned());
        }
    }

    /// `is_logged` says whether the reading's record has a leaf, for any job.
    pub fn add_sample(
        &mut self,
        reading: &JobReading,
        is_logged: &dyn Fn(&str) -> bool,
        context: &FollowContext,
    ) {
        let &JobReading { values, time, is_identified } = reading;
        (self.span.end, self.ending) = (time, Ending::Running);
        if time > context.query.window.end {
            return;
        }
        self.clock.complete(&self.values, time);
        // `appeared` may come in a record of its own, and is then among the values noted before.
        let told = if self.values.time("appeared").is_some() { &self.values } else { values };
        if self.clock.has_restarted(told, time, context.cadence) {
            // Otherwise it may as well be the job's next run.
            if !is_identified {
                return;
            }
            self.clock.restart(told, time);
            self.forget_agents_counts(context.sources);
        }
        self.clock.advance(values, time);
        for (place, source) in context.sources.iter().enumerate() {
            if values.number(&source.leaf).is_none() && is_logged(&source.leaf) {
                self.counts.entry(place).and_modify(|count| count.is_stale = true);
            }
        }
        self.count(reading, None, context);
    }

    /// It ended while no agent ran. `reading` is the last that the agent took, which may be older
    /// than the last that was logged, and the run was known to be over at `gone_by`.
    pub fn add_last_reading(
        &mut self,
        reading: &JobReading,
        gone_by: f64,
        context: &FollowContext,
    ) {
        let gone_by = match self.ending {
            Ending::MissingTail(seconds) => gone_by.min(self.span.end + seconds),
            _ => gone_by,
        };
        if reading.time >= self.span.end {
            self.add_sample(reading, &|_| false, context);
        }
        self.ending = Ending::MissingTail((gone_by - self.span.end).max(0.0));
    }

    /// The run is over, though the records may not yet have given all its final totals.
    pub fn note_end(&mut self, end: f64) {
        (self.span.end, self.ending) = (end, Ending::Whole);
    }

    pub fn add_final_totals(&mut self, values: &JobValues, context: &FollowContext) {
        let time = self.span.end;
        if time > context.query.window.end {
            return;
        }
        self.clock.complete(&self.values, time);
        if self.clock.has_restarted(values, time, context.cadence) {
            self.clock.restart(values, time);
            self.forget_agents_counts(context.sources);
        }
        self.clock.end(values, time, self.was_abandoned);
        let unread = values.number("unread_time").unwrap_or_default();
        self.count(&JobReading { values, time, is_identified: true }, Some(unread), context);
        let timed = context.sources.iter().position(|one| one.source.quantity == Quantity::CpuTime);
        if self.logged.contains("cpu.time") {
            let read =
                timed.and_then(|place| self.counts.get(&place)).map_or(0.0, |count| count.base);
            let unread = self.run.seconds - self.suspended_seconds() - read;
            self.run.unread_seconds = if unread > 1e-6 { unread } else { 0.0 };
        }
    }

    fn forget_agents_counts(&mut self, sources: &[JobSource]) {
        self.suspended = [self.suspended_seconds(), 0.0];
        self.counts.retain(|&place, _| sources[place].source.behaviour == Behaviour::OwnCounter);
    }

    fn suspended_seconds(&self) -> f64 {
        self.suspended[0] + self.suspended[1]
    }

    /// `unread` is `None` unless these are the final totals.
    fn count(&mut self, reading: &JobReading, unread: Option<f64>, context: &FollowContext) {
        let &JobReading { values, time, .. } = reading;
        let suspended = values.number("suspended_time").unwrap_or_default();
        if suspended > self.suspended[1] {
            self.suspended[1] = suspended;
            self.charges.note_suspension(time);
        }
        (self.run.span.end, self.run.seconds) = (time, self.clock.elapsed_at(time));
        for (place, source) in context.sources.iter().enumerate() {
            if let Some(increment) = self.step(place, source, reading, unread) {
                self.run.account.add(&increment, context.query.bins(&increment.quantity));
            }
        }
        for (quantity, leaf) in [
            (Quantity::Memory, "memory.peak"),
            (Quantity::ResidentMemory, "memory.resident_peak"),
            (Quantity::GpuMemory, "gpu.memory.peak"),
        ] {
            let (during, level) = (self.run.span, values.number(leaf));
            let peak =
                Increment { quantity, during, amount: 0.0, base: 0.0, level, is_placed: false };
            self.run.account.add(&peak, None);
        }
    }

    fn step(
        &mut self,
        place: usize,
        JobSource { source, leaf, bases, cadence }: &JobSource,
        reading: &JobReading,
        unread: Option<f64>,
    ) -> Option<Increment> {
        let (quantity, behaviour) = (source.quantity.clone(), source.behaviour);
        let value = reading.values.number(leaf)? * source.factor;
        let last = self.counts.get(&place).copied().unwrap_or_else(|| match behaviour {
            Behaviour::AgentCounter => JobCount {
                elapsed: self.clock.elapsed_at_appearance,
                suspended: self.suspended[0],
                ..JobCount::default()
            },
            _ => JobCount::default(),
        });
        let base_in = |values: &JobValues| bases.iter().find_map(|base| values.number(base));
        let own_base = base_in(reading.values);
        if own_base.is_none() && last.is_logged_with_base && unread.is_none() {
            return None;
        }
        let (elapsed, suspended) = (self.run.seconds, self.suspended_seconds());
        let base = match quantity.is_cgroup_time() {
            // That of CPU time is in seconds for now, since the cores may become known only later.
            true => elapsed - suspended - unread.unwrap_or_default(),
            false => own_base.or_else(|| base_in(&self.values)).unwrap_or_default(),
        };
        // Only the final totals tell of time that went unread, which may have been long before.
        let is_unread = quantity.is_cgroup_time() && unread.is_some();
        let is_corrected = last.is_doubtful && reading.is_identified;
        if value < last.value && behaviour != Behaviour::Level && !is_corrected {
            return None;
        }
        let now = JobCount {
            value,
            base: base.max(if is_corrected || is_unread { 0.0 } else { last.base }),
            elapsed,
            suspended,
            is_stale: false,
            is_doubtful: !reading.is_identified,
            is_logged_with_base: own_base.is_some() || last.is_logged_with_base,
        };
        self.counts.insert(place, now);

        let seconds = (elapsed - last.elapsed).max(0.0);
        let is_timed = bases.is_empty() && !quantity.is_cgroup_time();
        let active =
            if is_timed { seconds } else { (seconds - (suspended - last.suspended)).max(0.0) };
        let during = TimeSpan { start: reading.time - active, end: reading.time };
        let is_placed = !last.is_stale && active > 0.0 && cadence.is_one_step(seconds);
        let (amount, base, level) = match quantity {
            _ if behaviour == Behaviour::Level => {
                let base = if is_placed { seconds } else { 0.0 };
                (value * base, base, Some(value))
            }
            _ if is_timed => (value - last.value, seconds, None),
            // A suspended job keeps its GPUs, but it cannot use them.
            Quantity::GpuBusy if suspended > last.suspended => {
                let gpus = self.values.items("gpu.list").map_or(0, Iterator::count);
                (value - last.value, (now.base - last.base).min(active * gpus as f64), None)
            }
            _ => (value - last.value, now.base - last.base, None),
        };
        Some(Increment { quantity, during, amount, base, level, is_placed })
    }

    pub fn take_charges(&mut self, recent: &mut RecentIncrements, query: &Query) {
        if self.span.end <= query.window.end {
            let has_own_lock_time = self.logged.contains("lock_time");
            let ids = [self.values.text("id"), self.values.text("sluid"), self.name.as_ref()];
            self.charges.take(self.span, &self.values, has_own_lock_time, recent, query);
            self.charges.take_traced(self.span, ids, self.values.count("uid"), recent, query);
        }
    }

    /// `None` if nothing says which job it is of.
    pub fn finish(self, query: &Query, history: &mut HistoryWriter) -> Option<RunPart> {
        let job = self.identity()?;
        let Self { values, logged, mut run, clock, .. } = self;
        let granted =
            |leaf, otherwise| if logged.contains(leaf) { values.count(leaf) } else { otherwise };
        run.usable_cpus = values.count("cpu.count");
        run.cpus = granted("cpu.granted", run.usable_cpus);
        run.cores = granted("cpu.cores", run.cpus);
        run.account.scale_base(&Quantity::CpuTime, run.cores.map_or(0.0, f64::from));
        run.is_gpu_grant_known = granted("gpu.granted", Some(0)).is_some();
        run.memory_limit = values.number("memory.limit");
        run.is_start_estimated = values.time("start").is_none();
        run.restarts = clock.restarts;
        run.is_cut = self.span.end >= query.window.end;
        run.ending = if run.is_cut { Ending::Running } else { self.ending };
        run.span.end = run.span.end.max(run.span.start);
        if !clock.steps.is_empty() {
            run.clock_step = run.span.seconds() - run.seconds;
        }
        clock.steps.into_iter().for_each(|(during, step)| history.note_clock_step(during, step));
        self.charges.finish(&mut run);
        run.caveats.extend(multiplexing(&mut run.account));
        run.job = Some(job);
        let (boot, start) = (values.text("boot"), self.span.start);
        Some(RunPart {
            key: match boot.zip(self.number) {
                Some(unique) => fingerprint(unique),
                None => fingerprint((self.number, start.to_bits(), &self.name)),
            },
            is_identified: self.number.is_some()
                || ["start", "age"].iter().any(|leaf| values.number(leaf).is_some()),
            is_key_unique: boot.is_some() && self.number.is_some(),
            span: TimeSpan { start, end: self.span.end.max(start) },
            allocation_start: values.time("allocation_start"),
            has_batch_step: values.count("batch_step").is_some(),
            run,
        })
    }

    fn identity(&self) -> Option<JobIdentity> {
        let text = |leaf| {
            self.values.text(leaf).filter(|text| !text.is_empty()).map(|text| text.to_string())
        };
        Some(JobIdentity {
            id: self.id()?.to_string(),
            cluster: text("cluster"),
            user: text("user"),
            uid: self.values.count("uid"),
            name: text("name"),
            account: text("account"),
            partition: text("partition"),
            array_id: text("array_id"),
            het_id: text("het_id"),
            sluid: text("sluid"),
            restarts: self.values.count("restarts"),
            allocated_nodes: self.values.count("nodes"),
        })
    }
}

/// What all the runs of a node are followed with.
pub struct FollowContext<'a> {
    pub query: &'a Query,
    pub sources: &'a [JobSource],
    /// Of the records that list the running jobs.
    pub cadence: &'a Cadence,
}
