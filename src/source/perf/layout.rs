//! A plan together with the metric ids that it is served under.

use rustc_hash::FxHashMap;

use super::count::Statistic;
use super::event::EventDatabase;
use super::machine::Machine;
use super::metrics::{self, ENABLED, LEVEL, RUNNING, VALUE};
use super::perfevent::{self, PerfeventNames};
use super::plan::{EventOrigin, Plan, SeriesKey};
use super::settings::Settings;
use crate::ids::{IdMap, Slot, Space};
use crate::metric::{Indom, Instance, Metric, MetricId};

#[derive(Default)]
pub struct MetricLayout {
    pub plan: Plan,
    /// The series and the reading behind each metric that can have values here.
    pub served: FxHashMap<MetricId, (usize, Statistic)>,
    pub perfevent: Option<PerfeventNames>,
    entries: Vec<EventEntry>,
}

/// A name under `hwperf.event`.
struct EventEntry {
    name: String,
    text: String,
    slot: Slot,
    /// The event's index in the plan, or `None` if this machine lacks the event.
    event: Option<usize>,
}

impl MetricLayout {
    pub fn new(
        settings: &Settings,
        conf: Option<&perfevent::PerfeventConf>,
        machine: Machine,
        database: &dyn EventDatabase,
        ids: &IdMap,
    ) -> Self {
        let mut builder = Plan::begin(settings, machine, database);
        let perfevent = conf.map(|conf| PerfeventNames::plan(conf, &mut builder, ids));
        let mut layout = Self { plan: builder.finish(), perfevent, ..Self::default() };
        layout.name_entries(settings, ids);
        layout.map_metrics();
        layout
    }

    fn name_entries(&mut self, settings: &Settings, ids: &IdMap) {
        let served = settings.served_events(&self.plan.machine.processor);
        let mut entries: std::collections::BTreeMap<&str, _> =
            served.iter().map(|(name, &text)| (name.as_str(), (text, None))).collect();
        for (index, event) in self.plan.events.iter().enumerate() {
            if matches!(event.origin, EventOrigin::Config | EventOrigin::Fallback) {
                entries.insert(&event.name, (&event.text, Some(index)));
            }
        }
        for (name, (text, event)) in entries {
            match ids.slot(Space::Event, name) {
                Ok(slot) => self.entries.push(EventEntry {
                    name: name.to_owned(),
                    text: text.to_owned(),
                    slot,
                    event,
                }),
                Err(reason) => self.plan.skipped.push(super::plan::SkippedEvent {
                    name: name.to_owned(),
                    origin: EventOrigin::Config,
                    reason,
                }),
            }
        }
    }

    fn map_metrics(&mut self) {
        let series = &self.plan.series;
        let find = |key: &SeriesKey| series.binary_search_by(|series| series.key.cmp(key)).ok();
        for (metric, key, statistic) in metrics::fixed() {
            self.served.extend(find(key).map(|index| (metric.id, (index, statistic))));
        }
        for entry in &self.entries {
            let Some(index) = find(&SeriesKey::Event(entry.name.clone())) else { continue };
            let value = series[index]
                .gauge
                .map_or((VALUE, Statistic::Count), |scale| (LEVEL, Statistic::Level(scale)));
            for (leaf, statistic) in
                [value, (ENABLED, Statistic::Enabled), (RUNNING, Statistic::Running)]
            {
                self.served.insert(entry.slot.metric(leaf), (index, statistic));
            }
        }
        for (id, key, statistic) in self.perfevent.iter().flat_map(PerfeventNames::statistics) {
            self.served.extend(find(&key).map(|index| (id, (index, statistic))));
        }
    }

    pub fn instances(&self, indom: Indom) -> Vec<Instance> {
        let inherited =
            self.perfevent.as_ref().and_then(|names| names.instances(indom, &self.plan));
        inherited.unwrap_or_else(|| metrics::instances(indom, &self.plan))
    }

    pub fn dynamic_metrics(&self) -> Vec<Metric> {
        let of_entry = |entry: &EventEntry| {
            metrics::of_entry(
                &entry.name,
                &entry.text,
                entry.slot,
                entry.event.map(|index| &self.plan.events[index]),
            )
        };
        self.entries
            .iter()
            .flat_map(of_entry)
            .chain(self.perfevent.iter().flat_map(PerfeventNames::metrics))
            .collect()
    }

    /// Whether `dynamic_metrics` is the same for both.
    pub fn has_metrics_of(&self, other: &Self) -> bool {
        fn described<'a>(layout: &'a MetricLayout) -> impl Iterator<Item = impl PartialEq + 'a> {
            layout.entries.iter().map(|entry| {
                let resolved = entry.event.map(|index| &layout.plan.events[index].resolved);
                (
                    &entry.name,
                    &entry.text,
                    resolved.map(|resolved| (resolved.scale, &resolved.unit)),
                )
            })
        }
        let perfevent = |layout: &Self| layout.perfevent.as_ref().map(PerfeventNames::metrics);
        described(self).eq(described(other)) && perfevent(self) == perfevent(other)
    }
}
