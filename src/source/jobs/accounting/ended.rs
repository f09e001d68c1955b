//! The final totals of the runs that have lately ended, so that the shortest reaches an archive.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};

use super::inputs::{CpuInputs, GPU_INPUTS, Input, InputKind};
use super::job::{Job, JobClocks, describe_usage, labelled, nanoseconds, since_epoch};
use crate::ids::free_id;
use crate::metric::{Instance, MetricId, Value, Values};
use crate::source::jobs::metrics::{self, final_id};
use crate::source::jobs::usage::total::UsageTotal;

const MAX_RUNS: usize = 4096;
/// The most values that are kept over all runs. Each run has one for every event, so the number of
/// runs alone does not bound the memory.
const MAX_VALUES: usize = 400_000;

/// What the worker knows of a job's end.
#[derive(Clone, Copy, Default)]
pub struct JobEnd {
    pub usage: UsageTotal,
    pub abandoned_since: Option<Instant>,
}

/// A job that has ended, and that is still to be charged with its last steps.
pub struct EndingJob {
    pub job: Job,
    pub end: JobEnd,
    pub clocks: JobClocks,
}

/// A job's final total of one input. A count that was measured for no time at all is unknown, not 0.
fn final_total(job: &Job, input: &Input) -> Option<u64> {
    let total = |id| job.totals.get(&id).copied();
    let was_measured = input.time.is_none_or(|time| total(time).is_some_and(|time| time > 0));
    Some(total(input.target).filter(|_| was_measured)? / input.divisor)
}

/// A run's final values. The state file holds it in this form, with each metric as its PMID.
#[derive(Clone, Serialize, Deserialize)]
pub struct EndedRun {
    /// The run's instance id under `hwperf.job.ended`.
    run: u32,
    name: Box<str>,
    /// The instance id that the job had under `hwperf.job` while it ran.
    job_instance: u32,
    /// The final values, sorted by metric for a binary search.
    values: Vec<(MetricId, Value)>,
}

impl EndedRun {
    /// The run of a job as it stands at `clocks`, for when it is not known how much longer it ran.
    pub fn without_end(
        job: &Job,
        usage: &UsageTotal,
        clocks: &JobClocks,
        cpu_inputs: &CpuInputs,
    ) -> Self {
        let described = metrics::FINALS.iter().filter_map(|&id| {
            Some((id, job.describe_ended(id, clocks).or_else(|| describe_usage(&usage.usage, id))?))
        });
        let inputs = || cpu_inputs.values().chain(&GPU_INPUTS);
        let is_kept =
            |input: &&Input| metrics::is_fixed(input.target) || input.kind == InputKind::Count;
        let totals =
            inputs().filter(is_kept).filter_map(|i| Some((i.target, final_total(job, i)?.into())));
        let values = described.chain(totals).map(|(id, value)| (final_id(id), value));
        let event_times = inputs()
            .filter(|input| !metrics::is_fixed(input.target) && input.kind == InputKind::Elapsed);
        let least = event_times.filter_map(|input| final_total(job, input)).min();
        let event_time = least.map(|time| (metrics::EVENTS_ENABLED, time.into()));
        let has_usage = usage.usage != Default::default();
        let unread = has_usage.then(|| (metrics::UNREAD_TIME, nanoseconds(usage.unread)));
        let start = since_epoch(job.info.start.unwrap_or(clocks.wall)).as_secs();
        let mut run = Self {
            run: job.info.run,
            name: format!("{}@{start}", job.info.instance_name).into(),
            job_instance: job.info.instance,
            values: Vec::new(),
        };
        run.add_values(values.chain(event_time).chain(unread));
        run
    }

    fn of(ending: &EndingJob, cpu_inputs: &CpuInputs) -> Self {
        let EndingJob { job, end: JobEnd { usage, abandoned_since }, clocks } = ending;
        let mut run = Self::without_end(job, usage, clocks, cpu_inputs);
        let empty_time = abandoned_since.map(|since| clocks.now.saturating_duration_since(since));
        let end = since_epoch(clocks.wall).saturating_sub(empty_time.unwrap_or_default());
        run.add_values([(metrics::END, end.as_secs_f64().into())].into_iter());
        run
    }

    fn add_values(&mut self, values: impl Iterator<Item = (MetricId, Value)>) {
        self.values.extend(values);
        self.values.sort_unstable_by_key(|(id, _)| *id);
        self.values.shrink_to_fit();
    }

    fn value(&self, id: MetricId) -> Option<&Value> {
        self.values.binary_search_by_key(&id, |(id, _)| *id).ok().map(|at| &self.values[at].1)
    }

    fn instance(&self) -> Instance {
        let text = |id| match self.value(final_id(id)) {
            Some(Value::Text(text)) => Some(&**text),
            _ => None,
        };
        let uid = self.value(final_id(metrics::UID)).and_then(|uid| uid.as_u64()?.try_into().ok());
        let instance = Instance::new(self.run, &*self.name);
        labelled(instance, text(metrics::ID).unwrap_or_default(), uid, text(metrics::USER))
    }
}

struct KeptRun {
    run: Arc<EndedRun>,
    /// The time of a run from an earlier agent begins only when a client first asks for ended runs,
    /// since a logger may start long after a reboot.
    since: Option<Instant>,
}

#[derive(Default)]
pub struct EndedRuns {
    pub keep: Duration,
    /// The runs that are kept, the oldest first.
    kept: VecDeque<KeptRun>,
    /// The runs that have yet to be saved.
    new: Vec<Arc<EndedRun>>,
    values: usize,
    dropped: u64,
}

impl EndedRuns {
    pub fn add(&mut self, ending: &EndingJob, cpu_inputs: &CpuInputs, now: Instant) {
        let run = Arc::new(self.made_distinct(EndedRun::of(ending, cpu_inputs)));
        self.new.push(run.clone());
        self.push(KeptRun { run, since: Some(now) });
    }

    /// Adds runs that ended under an earlier agent.
    pub fn restore(&mut self, runs: Vec<Arc<EndedRun>>) {
        let mut taken = FxHashSet::from_iter(self.runs().map(|run| run.run));
        let mut names = FxHashSet::from_iter(self.runs().map(|run| run.name.clone()));
        let dropped = self.dropped;
        for mut run in runs {
            if taken.contains(&run.run) || names.contains(&run.name) {
                run = Arc::new(self.made_distinct(EndedRun::clone(&run)));
            }
            taken.insert(run.run);
            names.insert(run.name.clone());
            self.push(KeptRun { run, since: None });
        }
        // The file also has runs that the earlier agent had already counted as dropped.
        self.dropped = dropped;
    }

    /// Gives a run an instance id and a name that no other has.
    fn made_distinct(&self, mut new: EndedRun) -> EndedRun {
        new.run = free_id(new.run, |id| self.runs().any(|other| other.run == id));
        let alike = self.runs().filter_map(|other| other.name.strip_prefix(&*new.name));
        let number = |rest: &str| rest.strip_prefix('#').map_or(Some(1), |n| n.parse::<u32>().ok());
        if let Some(last) = alike.filter_map(number).max() {
            new.name = format!("{}#{}", new.name, last + 1).into();
        }
        new
    }

    fn push(&mut self, kept: KeptRun) {
        self.values += kept.run.values.len();
        self.kept.push_back(kept);
        while self.kept.len() > MAX_RUNS || self.values > MAX_VALUES {
            self.values -= self.kept.pop_front().map_or(0, |oldest| oldest.run.values.len());
            self.dropped += 1;
        }
    }

    pub fn expire(&mut self, now: Instant) {
        self.kept.retain(|kept| {
            let is_kept = kept.since.is_none_or(|since| now < since + self.keep);
            self.values -= if is_kept { 0 } else { kept.run.values.len() };
            is_kept
        });
        if self.kept.is_empty() {
            self.kept = VecDeque::new();
        }
    }

    pub fn last_expiry(&self) -> Option<Instant> {
        Some(self.kept.back()?.since? + self.keep)
    }

    fn runs(&self) -> impl Iterator<Item = &EndedRun> {
        self.kept.iter().map(|kept| &*kept.run)
    }

    pub fn all(&self) -> Vec<Arc<EndedRun>> {
        self.kept.iter().map(|kept| kept.run.clone()).collect()
    }

    pub fn take_new(&mut self) -> (Vec<Arc<EndedRun>>, usize) {
        (std::mem::take(&mut self.new), self.kept.len())
    }

    /// Whether clients may still have the labels of an earlier run under this instance of a job.
    pub fn has_run_of(&self, job_instance: u32) -> bool {
        self.runs().any(|run| run.job_instance == job_instance)
    }

    pub fn instances(&self) -> Vec<Instance> {
        self.runs().map(EndedRun::instance).collect()
    }

    pub fn read(&mut self, id: MetricId, now: Instant, out: &mut Values) {
        self.kept.iter_mut().for_each(|kept| _ = kept.since.get_or_insert(now));
        self.expire(now);
        match id {
            metrics::ENDED_COUNT => out.push_singular(self.kept.len() as u64),
            metrics::ENDED_DROPPED => out.push_singular(self.dropped),
            _ => {
                for run in self.runs() {
                    if let Some(value) = run.value(id) {
                        out.push(run.run, value.clone());
                    }
                }
            }
        }
    }
}
