//! The steps of a node's own metrics: CPUs, GPUs, a Jetson's rails, traced threads, the lock.

use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::sample::{ArchivedMetrics, Cadence, LoggedSample, SampleRecords};
use super::sources::{self, Behaviour, BoundSource, Combination};
use crate::pcp::client::MetricInfo;
use crate::report::account::{Increment, Quantity};
use crate::report::read::{Query, Subject};
use crate::report::run::PartKind;
use crate::report::series::TimeSpan;

/// How far a time counter may be ahead of the records' own times.
const READING_LAG_SECONDS: f64 = 1.0;

/// Whose a traced thread or process is.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum TraceOwner {
    /// By its id.
    Job(Rc<str>),
    /// All that archives without `hwperf.cuda.proc.job` can say.
    User(u32),
}

pub struct HardwareIncrement {
    /// None for the node's own figure.
    pub part: Option<(PartKind, Rc<str>)>,
    pub owner: Option<TraceOwner>,
    pub increment: Increment,
}

pub struct HardwareMetrics {
    sources: Vec<BoundSource>,
    thread_job: Option<MetricInfo>,
    process_job: Option<MetricInfo>,
}

impl HardwareMetrics {
    pub fn bind(query: &Query, metrics: &ArchivedMetrics) -> Self {
        let subject = &query.subject;
        let wanted = match subject {
            Subject::Job(_) if query.has_charts => {
                [sources::gpus_and_lock(), sources::threads(), sources::each_cpu()].concat()
            }
            Subject::Job(_) => [sources::gpus_and_lock(), sources::threads()].concat(),
            Subject::AllJobs => sources::gpus_and_lock(),
            Subject::Nodes => sources::node(),
        };
        let mut sources = sources::bind([wanted, sources::shortfalls()].concat(), metrics);
        sources.extend(sources::bind_events(*subject == Subject::Nodes, metrics));
        let job_of = |name| metrics.get(name).filter(|_| *subject != Subject::Nodes);
        Self {
            sources,
            thread_job: job_of("cuda.thread.job"),
            process_job: job_of("cuda.proc.job"),
        }
    }
}

#[derive(Clone)]
struct InstanceReading {
    time: f64,
    value: f64,
    base: Option<f64>,
    /// An id may be used again for another instance.
    name: Option<Rc<str>>,
    /// How often the agent had restarted by then.
    restarts: u32,
}

#[derive(Default)]
struct SourceHistory {
    cadence: Cadence,
    instances: FxHashMap<u32, InstanceReading>,
    /// The latest, by instance.
    bases: FxHashMap<u32, f64>,
    /// Whether a record has had both the values and their bases. Others then add nothing.
    is_logged_with_bases: bool,
}

/// The job of each traced thread or process. `None` until a record has said.
type TracedJobs = Option<FxHashMap<u32, Rc<str>>>;

/// It outlives each archive, so the step from one day to the next is counted.
#[derive(Default)]
pub struct HardwareReader {
    /// By quantity and metric, since PMIDs may differ between archives.
    histories: FxHashMap<(Quantity, &'static str), SourceHistory>,
    /// When each quantity of a kind of part was last read from a counter.
    last_counted: FxHashMap<(Quantity, Option<PartKind>), f64>,
    thread_jobs: TracedJobs,
    process_jobs: TracedJobs,
}

impl HardwareReader {
    /// `restarts` is how often the agent has restarted so far.
    pub fn read(
        &mut self,
        metrics: &HardwareMetrics,
        sample: &LoggedSample,
        restarts: u32,
    ) -> Vec<HardwareIncrement> {
        let traced = [
            (&mut self.thread_jobs, metrics.thread_job),
            (&mut self.process_jobs, metrics.process_job),
        ];
        for (jobs, metric) in traced {
            if let Some(logged) = metric.and_then(|metric| sample.texts(&metric)) {
                *jobs = Some(logged.map(|(instance, job)| (instance, job.into())).collect());
            }
        }
        let mut increments = Vec::new();
        for bound in &metrics.sources {
            if self.is_needless(bound, sample) {
                continue;
            }
            let instances = self.read_source(bound, sample, restarts);
            let combined = combine(bound.source.combination, &instances);
            increments.extend(combined.map(|increment| HardwareIncrement {
                part: None,
                owner: None,
                increment,
            }));
            increments.extend(instances.into_iter().filter(|instance| instance.part.is_some()));
        }
        increments
    }

    /// Whether it is a level that stands in for a counter, which another archive logs.
    fn is_needless(&mut self, bound: &BoundSource, sample: &LoggedSample) -> bool {
        let key = (bound.source.quantity.clone(), bound.source.part);
        if bound.source.is_fallback {
            let is_recent = |time: &f64| sample.time - time <= Cadence::FIRST_LIMIT_SECONDS;
            return self.last_counted.get(&key).is_some_and(is_recent);
        }
        if sample.has(&bound.metric) {
            self.last_counted.insert(key, sample.time);
        }
        false
    }

    fn read_source(
        &mut self,
        bound: &BoundSource,
        sample: &LoggedSample,
        restarts: u32,
    ) -> Vec<HardwareIncrement> {
        let (source, mut increments) = (&bound.source, Vec::new());
        let history = self.histories.entry((source.quantity.clone(), source.metric)).or_default();
        let has_bases = bound.bases.iter().flatten().any(|metric| sample.has(metric));
        if has_bases {
            history.bases.clear();
            for metric in bound.bases.iter().flatten().rev() {
                history.bases.extend(sample.numbers(metric).into_iter().flatten());
            }
        }
        let Some((values, time)) = sample.numbers(&bound.metric).zip(sample.time_of(&bound.metric))
        else {
            return increments;
        };
        // The samples of two loggers are in order, but the records within them need not be.
        let is_overtaken = |last: f64| time < last && last - time < SampleRecords::LONGEST_SECONDS;
        if history.cadence.last.is_some_and(is_overtaken) {
            return increments;
        }
        history.is_logged_with_bases |= has_bases;
        let awaits_bases =
            bound.bases.as_ref().is_some_and(|bases| !bases.is_empty()) && history.bases.is_empty();
        if !has_bases && (history.is_logged_with_bases || awaits_bases) {
            return increments;
        }
        let traced_jobs = match source.part {
            Some(PartKind::CudaThread) => Some(&self.thread_jobs),
            Some(PartKind::CudaProcess) => Some(&self.process_jobs),
            _ => None,
        };
        for (instance, value) in values {
            let mut name = None;
            if source.part.is_some() || source.only_instance.is_some() {
                name = sample.instance_name(&bound.metric, instance);
                if name
                    .as_deref()
                    .is_none_or(|name| source.only_instance.is_some_and(|o| o != name))
                {
                    continue;
                }
            }
            let now = InstanceReading {
                time,
                value: value * source.factor,
                base: history.bases.get(&instance).copied(),
                name: name.clone(),
                restarts,
            };
            let last = history.instances.insert(instance, now.clone());
            let last = last.filter(|last| last.name == name);
            let Some(increment) = step(bound, last, &now, &history.cadence) else { continue };
            let owner = traced_jobs.and_then(|jobs| match jobs {
                Some(jobs) => jobs.get(&instance).cloned().map(TraceOwner::Job),
                None => sample.instance_owner(&bound.metric, instance).map(TraceOwner::User),
            });
            increments.push(HardwareIncrement { part: source.part.zip(name), owner, increment });
        }
        history.cadence.note(time);
        increments
    }
}

fn step(
    bound: &BoundSource,
    last: Option<InstanceReading>,
    now: &InstanceReading,
    cadence: &Cadence,
) -> Option<Increment> {
    let (quantity, behaviour) = (bound.source.quantity.clone(), bound.source.behaviour);
    let from_zero = |time| InstanceReading { time, value: 0.0, base: Some(0.0), ..now.clone() };
    let last = match behaviour {
        Behaviour::InstanceCounter => last.or(cadence.last.map(from_zero))?,
        Behaviour::Level => last.unwrap_or(from_zero(now.time)),
        _ => last?,
    };
    let during = TimeSpan { start: last.time, end: now.time };
    let is_next = cadence.last == Some(last.time) && cadence.is_one_step(during.seconds());
    let is_same_agent = last.restarts == now.restarts;
    if behaviour == Behaviour::Level {
        let base = if is_next && is_same_agent { during.seconds() } else { 0.0 };
        let level = Some(now.value);
        return Some(Increment {
            quantity,
            during,
            amount: now.value * base,
            base,
            level,
            is_placed: true,
        });
    }
    let has_fallen = now.value < last.value || now.base.zip(last.base).is_some_and(|(n, l)| n < l);
    let (last, is_placed) = match behaviour {
        // Only the base can show that it began again from 0 within this step.
        Behaviour::AgentCounter if has_fallen || !is_same_agent => {
            let age = if quantity == Quantity::Ipc { None } else { now.base };
            let is_new =
                age.map_or(!is_same_agent, |age| age <= during.seconds() + READING_LAG_SECONDS);
            (is_new.then(|| from_zero(last.time))?, false)
        }
        // Its base began again, so there is nothing to divide this step by.
        Behaviour::OwnCounter if !is_same_agent && bound.bases.is_some() => return None,
        _ if has_fallen => return None,
        _ => (last, is_next && is_same_agent),
    };
    let base = match bound.bases {
        Some(_) => now.base.zip(last.base).map_or(0.0, |(now, last)| now - last),
        None => during.seconds(),
    };
    Some(Increment {
        quantity,
        during,
        amount: now.value - last.value,
        base,
        level: None,
        is_placed,
    })
}

fn combine(how: Combination, instances: &[HardwareIncrement]) -> Option<Increment> {
    let mut increments = instances.iter().map(|instance| &instance.increment);
    match how {
        Combination::Apart => None,
        Combination::Highest => {
            let level = |increment: &Increment| increment.level.unwrap_or_default();
            increments.max_by(|a, b| level(a).total_cmp(&level(b))).cloned()
        }
        Combination::Sum | Combination::Mean => {
            let mut all = increments.next()?.clone();
            for one in increments {
                all.during = all.during.join(one.during);
                all.amount += one.amount;
                all.base += one.base;
                all.level = all.level.zip(one.level).map(|(a, b)| a + b);
                all.is_placed &= one.is_placed;
            }
            let count = instances.len() as f64;
            match how {
                Combination::Sum => all.base /= count,
                _ => all.level = all.level.map(|level| level / count),
            }
            Some(all)
        }
    }
}
