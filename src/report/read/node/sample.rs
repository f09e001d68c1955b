//! An archive's metrics and instances by name, and one sample's values.

use std::borrow::Cow;
use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::io::Read;
use std::rc::Rc;

use rustc_hash::FxHashMap;

use crate::pcp::client::MetricInfo;
use crate::pcp::client::archive::{
    ArchiveRecord, IndomChange, InstanceLabels, LoggedValue, MetadataEntry, MetadataReader,
};

/// Version 2 of the format rounds times to this, so a copy's may differ by as much.
pub const SAME_TIME_SECONDS: f64 = 2e-6;

/// An instance domain, decoded only as far as it has been asked about. An instance that has gone
/// keeps its entries until its id is used again.
#[derive(Default)]
struct ArchivedIndom {
    names: FxHashMap<u32, Rc<str>>,
    later_changes: VecDeque<IndomChange>,
    owners: FxHashMap<u32, u32>,
    later_labels: VecDeque<InstanceLabels>,
}

impl ArchivedIndom {
    fn name(&mut self, instance: u32, time: f64) -> Option<Rc<str>> {
        // The record may be stamped a little earlier than the change that it brought.
        let is_due = |names: &FxHashMap<_, _>, change: &IndomChange| {
            change.time <= time + SAME_TIME_SECONDS || !names.contains_key(&instance)
        };
        while let Some(change) = self.later_changes.pop_front_if(|next| is_due(&self.names, next)) {
            for (id, name) in change.instances() {
                let is_new =
                    |name: &&[u8]| self.names.get(&id).is_none_or(|old| old.as_bytes() != *name);
                if let Some(name) = name.filter(is_new) {
                    self.names.insert(id, String::from_utf8_lossy(name).into());
                }
            }
        }
        self.names.get(&instance).cloned()
    }

    fn owner(&mut self, instance: u32, time: f64) -> Option<u32> {
        let is_due = |labels: &mut InstanceLabels| labels.time <= time + SAME_TIME_SECONDS;
        while let Some(labels) = self.later_labels.pop_front_if(is_due) {
            self.owners.extend(labels.sets().filter_map(|(id, set)| {
                Some((id, u32::try_from(set.get("uid")?.as_u64()?).ok()?))
            }));
        }
        self.owners.get(&instance).copied()
    }
}

/// The metrics of ours that an archive holds, by their names without `hwperf.`.
#[derive(Default)]
pub struct ArchivedMetrics {
    by_name: BTreeMap<String, MetricInfo>,
    indoms: FxHashMap<u32, RefCell<ArchivedIndom>>,
}

impl ArchivedMetrics {
    /// As far as they can be read. The survey of the archive has named any damage. `others` are
    /// metrics of other agents that count as ours, under their whole names.
    pub fn read(metadata: &mut MetadataReader<impl Read>, others: &[&str]) -> Self {
        let mut this = Self::default();
        while let Ok(Some(entry)) = metadata.next_entry() {
            match entry {
                MetadataEntry::Metric(info, names) => {
                    for name in &names {
                        let other = others.iter().copied().find(|other| other == name);
                        let Some(name) = name.strip_prefix("hwperf.").or(other) else { continue };
                        this.by_name.insert(name.into(), info);
                        info.indom.map(|indom| this.indoms.entry(indom).or_default());
                    }
                }
                MetadataEntry::Instances(change) => {
                    if let Some(indom) = this.indoms.get_mut(&change.indom) {
                        indom.get_mut().later_changes.push_back(change);
                    }
                }
                MetadataEntry::Labels(labels) => {
                    if let Some(indom) = this.indoms.get_mut(&labels.indom) {
                        indom.get_mut().later_labels.push_back(labels);
                    }
                }
            }
        }
        this
    }

    pub fn get(&self, name: &str) -> Option<MetricInfo> {
        self.by_name.get(name).copied()
    }

    pub fn below<'a>(&'a self, prefix: &'a str) -> impl Iterator<Item = (&'a str, MetricInfo)> {
        let from_prefix = self.by_name.range(prefix.to_owned()..);
        from_prefix.map_while(move |(name, &info)| Some((name.strip_prefix(prefix)?, info)))
    }

    /// Whether a record holds any of them.
    pub fn is_in(&self, record: &ArchiveRecord) -> bool {
        self.by_name.values().any(|metric| record.has(metric))
    }

    pub fn has_same_names(&self, other: &Self) -> bool {
        self.by_name.keys().eq(other.by_name.keys())
    }
}

/// The records that pmlogger wrote one after the other when several groups of metrics were due.
pub struct SampleRecords {
    /// That of the record with most metrics.
    pub time: f64,
    records: Vec<ArchiveRecord>,
}

impl SampleRecords {
    /// How long fetching all the groups may take.
    pub const LONGEST_SECONDS: f64 = 0.5;

    pub fn new(first: ArchiveRecord) -> Self {
        Self { time: first.time, records: vec![first] }
    }

    pub fn goes_on_with(&self, next: &ArchiveRecord) -> bool {
        (0.0..Self::LONGEST_SECONDS).contains(&(next.time - self.records[0].time))
            && !self.records.iter().any(|record| record.shares_a_metric_with(next))
    }

    pub fn push(&mut self, next: ArchiveRecord) {
        if self.records.iter().all(|record| record.metric_count() < next.metric_count()) {
            self.time = next.time;
        }
        self.records.push(next);
    }
}

#[derive(Clone, Copy)]
pub struct LoggedSample<'a> {
    pub time: f64,
    pub metrics: &'a ArchivedMetrics,
    records: &'a [ArchiveRecord],
}

impl<'a> LoggedSample<'a> {
    pub fn new(metrics: &'a ArchivedMetrics, sample: &'a SampleRecords) -> Self {
        Self { time: sample.time, metrics, records: &sample.records }
    }

    /// Of the record that has the metric, with values or without.
    pub fn time_of(&self, metric: &MetricInfo) -> Option<f64> {
        self.records.iter().find(|record| record.has(metric)).map(|record| record.time)
    }

    pub fn has(&self, metric: &MetricInfo) -> bool {
        self.time_of(metric).is_some()
    }

    /// By instance, with times in seconds and sizes in bytes. `None` if the metric is not logged in
    /// this sample.
    pub fn values(
        &self,
        metric: &MetricInfo,
    ) -> Option<impl Iterator<Item = (u32, LoggedValue<'a>)> + use<'a>> {
        let scale = base_units(metric);
        let values = self.records.iter().find_map(|record| record.values(metric))?;
        Some(values.map(move |(instance, value)| match value {
            LoggedValue::Number(number) => (instance, LoggedValue::Number(number * scale)),
            text => (instance, text),
        }))
    }

    pub fn numbers(
        &self,
        metric: &MetricInfo,
    ) -> Option<impl Iterator<Item = (u32, f64)> + use<'a>> {
        Some(self.values(metric)?.filter_map(|(instance, value)| match value {
            LoggedValue::Number(number) => Some((instance, number)),
            LoggedValue::Text(_) => None,
        }))
    }

    pub fn texts(
        &self,
        metric: &MetricInfo,
    ) -> Option<impl Iterator<Item = (u32, Cow<'a, str>)> + use<'a>> {
        Some(self.values(metric)?.filter_map(|(instance, value)| match value {
            LoggedValue::Text(text) => Some((instance, String::from_utf8_lossy(text))),
            LoggedValue::Number(_) => None,
        }))
    }

    /// The values of a metric by its name, if it is logged in this sample.
    pub fn named(&self, name: &str) -> impl Iterator<Item = (u32, LoggedValue<'a>)> + use<'a> {
        self.metrics.get(name).and_then(|metric| self.values(&metric)).into_iter().flatten()
    }

    pub fn instance_name(&self, metric: &MetricInfo, instance: u32) -> Option<Rc<str>> {
        self.metrics.indoms.get(&metric.indom?)?.borrow_mut().name(instance, self.time_of(metric)?)
    }

    /// From the instance's `uid` label.
    pub fn instance_owner(&self, metric: &MetricInfo, instance: u32) -> Option<u32> {
        self.metrics.indoms.get(&metric.indom?)?.borrow_mut().owner(instance, self.time_of(metric)?)
    }
}

/// From the fields of `pmUnits`.
fn base_units(metric: &MetricInfo) -> f64 {
    let field = |shift: u32| (metric.unit.word() >> shift & 0xf) as usize;
    let (space, time, space_scale, time_scale) = (field(28), field(24), field(16), field(12));
    match (space, time) {
        (1, 0) => 1024_f64.powi(space_scale as i32),
        (0, 1) => [1e-9, 1e-6, 1e-3, 1.0, 60.0, 3600.0].get(time_scale).copied().unwrap_or(1.0),
        _ => 1.0,
    }
}

/// When a group of metrics is logged, so that a stretch with no samples can be told from a step.
#[derive(Clone, Copy, Default)]
pub struct Cadence {
    pub last: Option<f64>,
    intervals: [f64; 3],
}

impl Cadence {
    /// What passes for one step before any interval is known.
    pub const FIRST_LIMIT_SECONDS: f64 = 600.0;

    pub fn longest_interval(&self) -> f64 {
        self.intervals.into_iter().fold(0.0, f64::max)
    }

    /// Whether no sample has been missed in so long a time.
    pub fn is_one_step(&self, seconds: f64) -> bool {
        match self.longest_interval() {
            0.0 => seconds <= Self::FIRST_LIMIT_SECONDS,
            longest => seconds <= 3.0 * longest,
        }
    }

    pub fn note(&mut self, time: f64) {
        let interval = self.last.replace(time).map_or(0.0, |last| time - last);
        // A copy of the archive brings each sample again.
        if interval > SAME_TIME_SECONDS {
            self.intervals.rotate_right(1);
            self.intervals[0] = interval;
        }
    }
}
