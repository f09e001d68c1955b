//! Readings that a worker publishes and a fetch copies.

use std::time::Instant;

use rustc_hash::FxHashMap;

use crate::metric::{Indom, Instance, MetricId, Value, Values};

#[derive(Clone)]
struct Reading {
    instance: u32,
    value: Value,
    expires: Option<Instant>,
}

/// Kept behind a mutex that the worker never holds while it calls the hardware. Readings expire
/// by themselves, so a stuck worker leaves no value rather than a frozen one.
#[derive(Clone, Default)]
pub struct Snapshot {
    readings: FxHashMap<MetricId, Vec<Reading>>,
    instances: FxHashMap<Indom, Vec<Instance>>,
    label_revision: u64,
}

impl Snapshot {
    /// Sets a value. Without `expires` it is served until it is removed.
    pub fn put(
        &mut self,
        id: MetricId,
        instance: u32,
        value: impl Into<Value>,
        expires: Option<Instant>,
    ) {
        let readings = self.readings.entry(id).or_default();
        let reading = Reading { instance, value: value.into(), expires };
        match readings.binary_search_by_key(&instance, |reading| reading.instance) {
            Ok(index) => readings[index] = reading,
            Err(index) => readings.insert(index, reading),
        }
    }

    pub fn remove(&mut self, id: MetricId, instance: u32) {
        if let Some(readings) = self.readings.get_mut(&id) {
            readings.retain(|reading| reading.instance != instance);
        }
    }

    /// Keeps only the values for which `keep(metric, instance)` holds.
    pub fn retain(&mut self, mut keep: impl FnMut(MetricId, u32) -> bool) {
        for (&id, readings) in &mut self.readings {
            readings.retain(|reading| keep(id, reading.instance));
        }
    }

    pub fn read(&self, id: MetricId, now: Instant, out: &mut Values) {
        for reading in self.readings.get(&id).into_iter().flatten() {
            if reading.expires.is_none_or(|expires| now < expires) {
                out.push(reading.instance, reading.value.clone());
            }
        }
    }

    /// Replaces a domain's members. The caller removes the values of those that went.
    pub fn set_instances(&mut self, indom: Indom, mut instances: Vec<Instance>) {
        instances.sort_by_key(|instance| instance.id);
        let known = self.instances.entry(indom).or_default();
        let relabelled = instances.iter().any(|new| {
            let found = known.binary_search_by_key(&new.id, |old| old.id);
            found.is_ok_and(|index| known[index].labels != new.labels)
        });
        self.label_revision += u64::from(relabelled);
        *known = instances;
    }

    pub fn instances(&self, indom: Indom) -> Vec<Instance> {
        self.instances.get(&indom).cloned().unwrap_or_default()
    }

    pub fn label_revision(&self) -> u64 {
        self.label_revision
    }
}
