//! Where the values come from: sources in this process, or an agent behind a pmcd.

use std::time::Instant;

use rustc_hash::FxHashMap;

use crate::metric::{Catalog, Indom, Instance, MetricId, Provider, Value, Values};

pub trait MetricReader {
    /// Brings the catalog up to date, and says whether it changed.
    fn refresh(&mut self) -> bool;

    fn catalog(&self) -> &Catalog;

    fn fetch(&mut self, metrics: &[MetricId]) -> FetchedValues;

    fn instances(&self, indom: Indom) -> Vec<Instance>;

    fn id(&self, name: &str) -> Option<MetricId> {
        Some(self.catalog().named(name)?.metric.id)
    }
}

pub struct FetchedValues {
    pub at: Instant,
    pub values: FxHashMap<(MetricId, u32), Value>,
}

impl FetchedValues {
    pub fn none() -> Self {
        Self { at: Instant::now(), values: FxHashMap::default() }
    }

    pub fn get(&self, metric: Option<MetricId>, instance: u32) -> Option<&Value> {
        self.values.get(&(metric?, instance))
    }

    pub fn text(&self, metric: Option<MetricId>, instance: u32) -> Option<&str> {
        match self.get(metric, instance)? {
            Value::Text(text) => Some(text),
            _ => None,
        }
    }

    /// Those for which a metric has a value, in order.
    pub fn instances_of(&self, metric: Option<MetricId>) -> Vec<u32> {
        let own = self.values.keys().filter(|(id, _)| Some(*id) == metric);
        let mut instances: Vec<_> = own.map(|&(_, instance)| instance).collect();
        instances.sort_unstable();
        instances
    }
}

pub struct InProcess<P>(pub P);

impl<P: Provider> MetricReader for InProcess<P> {
    fn refresh(&mut self) -> bool {
        self.0.refresh().names
    }

    fn catalog(&self) -> &Catalog {
        self.0.catalog()
    }

    fn fetch(&mut self, metrics: &[MetricId]) -> FetchedValues {
        self.0.begin_fetch(None);
        let (mut fetched, mut values) = (FetchedValues::none(), Values::default());
        for entry in metrics.iter().filter_map(|&id| self.0.catalog().get(id)) {
            values.clear();
            self.0.read(entry, &mut values);
            for (instance, value) in values.iter() {
                fetched.values.insert((entry.metric.id, *instance), value.clone());
            }
        }
        self.0.end_fetch();
        fetched
    }

    fn instances(&self, indom: Indom) -> Vec<Instance> {
        self.0.instances(indom).unwrap_or_default()
    }
}
