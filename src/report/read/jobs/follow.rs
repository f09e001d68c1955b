//! Adds up one run's own counters, across locks and restarts of the agent.

use std::collections::BTreeMap;

use super::LAG_SECONDS;
use super::charges::NodeCharges;
use super::sample::JobSample;
use crate::report::account::{Increment, Quantity};
use crate::report::read::Query;
use crate::report::read::sample::Cadence;
use crate::report::read::sources::{Behaviour, BoundSource};
use crate::report::run::{Ending, JobIdentity, NodeRun};
use crate::report::series::TimeSpan;

#[derive(Clone, Copy)]
struct JobCount {
    time: f64,
    value: f64,
    base: f64,
}

pub struct FollowedRun {
    pub run: NodeRun,
    /// Release 0.1 has no `run`, but gives each run an instance of its own.
    number: Option<u32>,
    instance: u32,
    /// When the agent's counters for it began from 0.
    appeared: f64,
    last_sample: Option<f64>,
    pub final_totals_at: Option<f64>,
    counts: BTreeMap<Quantity, JobCount>,
    pub charges: NodeCharges,
}

fn appeared(job: &JobSample, time: f64) -> Option<f64> {
    job.number("appeared").or(job.number("age").map(|age| time - age))
}

impl FollowedRun {
    pub fn new(id: &str, job: &JobSample, time: f64) -> Self {
        let appeared = appeared(job, time).unwrap_or(time);
        let run = NodeRun {
            job: Some(JobIdentity { id: id.into(), ..JobIdentity::default() }),
            span: TimeSpan { start: appeared.min(time), end: time },
            is_start_estimated: true,
            ..NodeRun::default()
        };
        Self {
            run,
            number: None,
            instance: job.instance,
            appeared,
            last_sample: None,
            final_totals_at: None,
            counts: BTreeMap::new(),
            charges: NodeCharges::default(),
        }
    }

    fn number_of(job: &JobSample) -> Option<u32> {
        if job.metrics.is_ended { Some(job.instance) } else { job.number("run").map(|n| n as u32) }
    }

    pub fn is_continued_by(&self, job: &JobSample, time: f64) -> bool {
        let start = job.number("start").unwrap_or(time);
        match (self.number, Self::number_of(job)) {
            (Some(ours), Some(theirs)) => ours == theirs,
            (Some(_), None) => false,
            (None, Some(_)) => {
                start <= self.run.span.end && self.run.span.end <= time + LAG_SECONDS
            }
            (None, None) => self.instance == job.instance,
        }
    }

    pub fn identify(&mut self, job: &JobSample) {
        let identity = self.run.job.get_or_insert_default();
        let uid = job.number("uid").map(|uid| uid as u32);
        if uid.is_some() && uid != identity.uid {
            (identity.uid, identity.user) = (uid, None);
        }
        identity.user = job.text("user").map(str::to_owned).or(identity.user.take());
    }

    pub fn add(&mut self, job: &JobSample, time: f64, cadence: &Cadence, query: &Query) {
        self.identify(job);
        self.number = Self::number_of(job);
        let run = &mut self.run;
        if let Some(start) = job.number("start") {
            (run.span.start, run.is_start_estimated) = (run.span.start.min(start), false);
        }
        run.span.end = time;
        run.ending = if job.metrics.is_ended { Ending::Whole } else { Ending::Running };
        run.cpus = job.number("cpu.count").filter(|&n| n > 0.0).map(|n| n as u32).or(run.cpus);
        (run.cores, run.is_gpu_grant_known) = (run.cpus, true);
        run.memory_limit = job.number("memory.limit").or(run.memory_limit);
        self.notice_restart(job, time);
        for bound in &job.metrics.sources {
            if let Some(increment) = self.step(bound, job, time, cadence) {
                self.run.account.add(&increment, query.bins(&increment.quantity));
            }
        }
        for (quantity, leaf) in
            [(Quantity::Memory, "memory.peak"), (Quantity::GpuMemory, "gpu.memory.peak")]
        {
            let (during, level) = (self.run.span, job.number(leaf));
            let peak =
                Increment { quantity, during, amount: 0.0, base: 0.0, level, is_placed: false };
            self.run.account.add(&peak, None);
        }
        self.last_sample = Some(time);
        if job.metrics.is_ended {
            self.final_totals_at = Some(time);
        }
    }

    fn notice_restart(&mut self, job: &JobSample, time: f64) {
        let Some((appeared, last)) = appeared(job, time).zip(self.last_sample) else { return };
        let has_restarted = match job.number("appeared") {
            // By more than rounding, since it may have been worked out from the age before.
            Some(_) => (appeared - self.appeared).abs() > 1e-3,
            None => appeared > self.appeared + LAG_SECONDS && appeared > last - LAG_SECONDS,
        };
        if has_restarted {
            self.run.restarts += 1;
            self.appeared = appeared;
            self.counts.retain(|quantity, _| *quantity == Quantity::CpuTime);
        }
    }

    fn step(
        &mut self,
        bound: &BoundSource,
        job: &JobSample,
        time: f64,
        cadence: &Cadence,
    ) -> Option<Increment> {
        let (quantity, behaviour) = (bound.source.quantity.clone(), bound.source.behaviour);
        let value = job.value(&bound.metric)? * bound.source.factor;
        let base = bound.bases.iter().flatten().find_map(|metric| job.value(metric));
        let zero =
            if behaviour == Behaviour::AgentCounter { self.appeared } else { self.run.span.start };
        let now = JobCount { time, value, base: base.unwrap_or_default() };
        let last = self.counts.insert(quantity.clone(), now);
        let last = last.unwrap_or(JobCount { time: zero, value: 0.0, base: 0.0 });

        let during = TimeSpan { start: last.time, end: time };
        let is_next = self.last_sample.is_none_or(|sample| sample <= last.time);
        let is_placed = is_next && during.seconds() > 0.0 && cadence.is_one_step(during.seconds());
        if behaviour == Behaviour::Level {
            let base = if is_placed { during.seconds() } else { 0.0 };
            return Some(Increment {
                quantity,
                during,
                amount: value * base,
                base,
                level: Some(value),
                is_placed,
            });
        }
        if value < last.value {
            self.counts.insert(quantity, last);
            return None;
        }
        let base = match quantity {
            Quantity::CpuTime => during.seconds() * f64::from(self.run.cpus.unwrap_or_default()),
            _ if bound.bases.is_none() => during.seconds(),
            _ => (now.base - last.base).max(0.0),
        };
        Some(Increment {
            quantity,
            during,
            amount: value - last.value,
            base,
            level: None,
            is_placed,
        })
    }
}
