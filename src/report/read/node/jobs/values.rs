//! A record's values, job by job.

use std::collections::BTreeMap;
use std::hash::{Hash, Hasher};
use std::rc::Rc;

use rustc_hash::{FxHashMap, FxHashSet, FxHasher};

use crate::pcp::client::MetricInfo;
use crate::pcp::client::archive::LoggedValue;
use crate::report::read::node::sample::{ArchivedMetrics, LoggedSample};

/// The metrics below `hwperf.job`, or below `hwperf.job.ended`, that have a value for each job. A
/// leaf is a name below that.
pub struct JobLeaves(Vec<(Rc<str>, MetricInfo)>);

/// Those that an archive holds.
pub struct JobMetrics {
    pub running: JobLeaves,
    pub ended: JobLeaves,
}

impl JobMetrics {
    pub fn bind(metrics: &ArchivedMetrics) -> Self {
        let [running, ended] = ["job.", "job.ended."].map(|prefix| {
            let leaves = metrics.below(prefix).filter(|(leaf, metric)| {
                metric.indom.is_some() && !leaf.starts_with("ended.") && *leaf != "gpu.held"
            });
            JobLeaves(leaves.map(|(leaf, metric)| (leaf.into(), metric)).collect())
        });
        Self { running, ended }
    }
}

/// The names of the leaves that have been logged, with values or without.
pub type LoggedLeaves = Rc<FxHashSet<Rc<str>>>;

impl JobLeaves {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// `None` if the record has none of them.
    pub fn in_record<'a>(&'a self, sample: LoggedSample<'a>) -> Option<JobRecord<'a>> {
        let leaves: Vec<_> = self.0.iter().filter(|(_, metric)| sample.has(metric)).collect();
        (!leaves.is_empty()).then_some(JobRecord { leaves, sample })
    }
}

/// What one record says of running jobs, or of ended ones. It need not have all that is logged of
/// them: pmlogger writes a record for each interval in its config.
pub struct JobRecord<'a> {
    leaves: Vec<&'a (Rc<str>, MetricInfo)>,
    sample: LoggedSample<'a>,
}

impl JobRecord<'_> {
    pub fn has(&self, leaf: &str) -> bool {
        self.leaves.iter().any(|(name, _)| **name == *leaf)
    }

    /// Whether its archive holds a metric, in any record.
    pub fn is_beside(&self, metric: &str) -> bool {
        self.sample.metrics.get(metric).is_some()
    }

    /// Tells records with other leaves apart.
    pub fn signature(&self) -> u64 {
        let mut hasher = FxHasher::default();
        self.leaves.iter().for_each(|(name, _)| name.hash(&mut hasher));
        hasher.finish()
    }

    pub fn add_leaves_to(&self, logged: &mut LoggedLeaves) {
        if self.leaves.iter().any(|(name, _)| !logged.contains(name)) {
            Rc::make_mut(logged).extend(self.leaves.iter().map(|(name, _)| name.clone()));
        }
    }

    pub fn instance_name(&self, instance: u32) -> Option<Rc<str>> {
        self.sample.instance_name(&self.leaves[0].1, instance)
    }

    /// By instance. Those that `is_needed` turns down are there, but with no values.
    pub fn jobs(&self, mut is_needed: impl FnMut(u32) -> bool) -> BTreeMap<u32, Option<JobValues>> {
        let mut jobs = FxHashMap::default();
        for (leaf, metric) in &self.leaves {
            for (instance, value) in self.sample.values(metric).into_iter().flatten() {
                let new = || is_needed(instance).then(|| JobValues::with_room(self.leaves.len()));
                if let Some(job) = jobs.entry(instance).or_insert_with(new) {
                    job.0.insert(leaf.clone(), value.into());
                }
            }
        }
        jobs.into_iter().collect()
    }
}

#[derive(Clone)]
enum JobValue {
    Number(f64),
    Text(Rc<str>),
}

impl From<LoggedValue<'_>> for JobValue {
    fn from(value: LoggedValue) -> Self {
        match value {
            LoggedValue::Number(number) => Self::Number(number),
            LoggedValue::Text(text) => Self::Text(String::from_utf8_lossy(text).into()),
        }
    }
}

/// One job's values by leaf, in base units.
#[derive(Clone, Default)]
pub struct JobValues(FxHashMap<Rc<str>, JobValue>);

impl JobValues {
    fn with_room(leaves: usize) -> Self {
        Self(FxHashMap::with_capacity_and_hasher(leaves, Default::default()))
    }

    pub fn number(&self, leaf: &str) -> Option<f64> {
        match self.0.get(leaf)? {
            JobValue::Number(number) => Some(*number),
            JobValue::Text(_) => None,
        }
    }

    /// In seconds since 1970. Only damage makes one that no clock can show.
    pub fn time(&self, leaf: &str) -> Option<f64> {
        self.number(leaf).filter(|time| (0.0..1e11).contains(time))
    }

    pub fn count(&self, leaf: &str) -> Option<u32> {
        self.number(leaf).map(|number| number as u32)
    }

    pub fn text(&self, leaf: &str) -> Option<&Rc<str>> {
        match self.0.get(leaf)? {
            JobValue::Text(text) => Some(text),
            JobValue::Number(_) => None,
        }
    }

    /// Of a list with commas, such as `gpu.list`.
    pub fn items(&self, leaf: &str) -> Option<impl Iterator<Item = &str>> {
        Some(self.text(leaf)?.split(',').filter(|item| !item.is_empty()))
    }

    /// Takes over a later record's values. A job that has lost its CPUs keeps the last that it had.
    pub fn update(&mut self, later: &Self) {
        // The name of the former owner is no longer right, even if the new one has none.
        if later.count("uid").is_some_and(|uid| self.count("uid").is_some_and(|old| old != uid)) {
            self.0.remove("user");
        }
        // The agent withdraws a grant of GPUs that the job's own processes contradict.
        if later.text("gpu.list").is_some() && later.number("gpu.granted").is_none() {
            self.0.remove("gpu.granted");
        }
        self.0.reserve(later.0.len().saturating_sub(self.0.len()));
        for (leaf, value) in &later.0 {
            let is_lost = matches!(value, JobValue::Number(0.0))
                && matches!(&**leaf, "cpu.count" | "cpu.granted" | "cpu.cores");
            if !is_lost {
                self.0.insert(leaf.clone(), value.clone());
            }
        }
    }
}
