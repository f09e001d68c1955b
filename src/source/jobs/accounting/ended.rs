//! The final totals of the runs that have lately ended, so that the shortest reaches an archive.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::inputs::{CpuInputs, GPU_INPUTS, Input, InputKind};
use super::job::{Job, JobClocks, describe_usage, labelled, nanoseconds, since_epoch};
use crate::ids::free_id;
use crate::metric::{Instance, MetricId, Value, Values};
use crate::source::jobs::discovery::meter::FinalUsage;
use crate::source::jobs::metrics::{self, final_id};

const MAX_RUNS: usize = 4096;
/// The most values that are kept over all runs. Each run has one for every event, so the number of
/// runs alone does not bound the memory.
const MAX_VALUES: usize = 250_000;

/// What the worker knows of a job's end.
#[derive(Clone, Copy, Default)]
pub struct JobEnd {
    pub usage: FinalUsage,
    pub abandoned_since: Option<Instant>,
}

/// A job whose cgroup has gone, and that is still to be charged with its last steps.
pub struct EndingJob {
    pub job: Job,
    pub end: JobEnd,
    pub clocks: JobClocks,
}

impl EndingJob {
    /// The job's final total of one input. A count that was measured for no time at all is unknown,
    /// not 0.
    fn total(&self, input: &Input) -> Option<u64> {
        let total = |id| self.job.totals.get(&id).copied();
        let was_measured = input.time.is_none_or(|time| total(time).is_some_and(|time| time > 0));
        Some(total(input.target).filter(|_| was_measured)? / input.divisor)
    }

    fn final_values(&self, cpu_inputs: &CpuInputs) -> Vec<(MetricId, Value)> {
        let Self { job, end: JobEnd { usage, abandoned_since }, clocks } = self;
        let described = metrics::FINALS.iter().filter_map(|&id| {
            Some((id, job.describe_ended(id, clocks).or_else(|| describe_usage(&usage.usage, id))?))
        });
        let inputs = || cpu_inputs.values().chain(&GPU_INPUTS);
        let is_kept =
            |input: &&Input| metrics::is_fixed(input.target) || input.kind == InputKind::Count;
        let totals =
            inputs().filter(is_kept).filter_map(|i| Some((i.target, self.total(i)?.into())));
        let mut values: Vec<_> =
            described.chain(totals).map(|(id, value)| (final_id(id), value)).collect();

        let until_end = |since| clocks.now.saturating_duration_since(since);
        let end = since_epoch(clocks.wall)
            .saturating_sub(abandoned_since.map(until_end).unwrap_or_default());
        values.push((metrics::END, end.as_secs_f64().into()));
        if usage.usage != Default::default() {
            let unread = usage.unread_since.map(until_end).unwrap_or_default();
            values.push((metrics::UNREAD_TIME, nanoseconds(unread)));
        }
        let event_times = inputs()
            .filter(|input| !metrics::is_fixed(input.target) && input.kind == InputKind::Elapsed);
        let least = event_times.filter_map(|input| self.total(input)).min();
        values.extend(least.map(|time| (metrics::EVENTS_ENABLED, time.into())));
        values.sort_unstable_by_key(|(id, _)| *id);
        values
    }
}

struct EndedRun {
    /// The run's instance id under `hwperf.job.ended`.
    run: u32,
    name: Box<str>,
    /// The instance id that the job had under `hwperf.job` while it ran.
    job_instance: u32,
    kept_since: Instant,
    /// The final values, sorted by metric for a binary search.
    values: Box<[(MetricId, Value)]>,
}

impl EndedRun {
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

#[derive(Default)]
pub struct EndedRuns {
    pub keep: Duration,
    /// The runs that are kept, the oldest first.
    runs: VecDeque<EndedRun>,
    values: usize,
    dropped: u64,
}

impl EndedRuns {
    pub fn add(&mut self, ending: &EndingJob, cpu_inputs: &CpuInputs, now: Instant) {
        let info = &ending.job.info;
        let run = free_id(info.run, |run| self.runs.iter().any(|other| other.run == run));
        let start = since_epoch(info.start.unwrap_or(ending.clocks.wall)).as_secs();
        let plain = format!("{}@{start}", info.instance_name);
        let alike = self.runs.iter().filter_map(|other| other.name.strip_prefix(&plain));
        let number = |rest: &str| rest.strip_prefix('#').map_or(Some(1), |n| n.parse::<u32>().ok());
        let name = match alike.filter_map(number).max() {
            None => plain.as_str().into(),
            Some(last) => format!("{plain}#{}", last + 1).into(),
        };
        let values: Box<[_]> = ending.final_values(cpu_inputs).into();
        self.values += values.len();
        self.runs.push_back(EndedRun {
            run,
            name,
            job_instance: info.instance,
            kept_since: now,
            values,
        });
        self.expire(now);
        while self.runs.len() > MAX_RUNS || self.values > MAX_VALUES {
            self.drop_oldest();
            self.dropped += 1;
        }
    }

    fn drop_oldest(&mut self) {
        self.values -= self.runs.pop_front().map_or(0, |run| run.values.len());
    }

    pub fn expire(&mut self, now: Instant) {
        while self.runs.front().is_some_and(|run| now >= run.kept_since + self.keep) {
            self.drop_oldest();
        }
        if self.runs.is_empty() {
            self.runs = VecDeque::new();
        }
    }

    /// Whether clients may still have the labels of an earlier run under this instance of a job.
    pub fn has_run_of(&self, job_instance: u32) -> bool {
        self.runs.iter().any(|run| run.job_instance == job_instance)
    }

    pub fn instances(&self) -> Vec<Instance> {
        self.runs.iter().map(EndedRun::instance).collect()
    }

    pub fn read(&mut self, id: MetricId, now: Instant, out: &mut Values) {
        self.expire(now);
        match id {
            metrics::ENDED_COUNT => out.push_singular(self.runs.len() as u64),
            metrics::ENDED_DROPPED => out.push_singular(self.dropped),
            _ => {
                for run in &self.runs {
                    if let Some(value) = run.value(id) {
                        out.push(run.run, value.clone());
                    }
                }
            }
        }
    }
}
