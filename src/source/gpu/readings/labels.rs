//! Publishes instances, with the fields that a counter CSV makes into labels.

use std::collections::BTreeMap;
use std::time::Instant;

use super::field_values::FieldValues;
use crate::metric::{Instance, Value};
use crate::source::gpu::devices::inventory::Entity;
use crate::source::gpu::fields::entity_kind::EntityKind;
use crate::source::gpu::selection::Selection;
use crate::source::snapshot::Snapshot;

/// The labels that a session adds to those of the inventory.
#[derive(Default)]
pub struct FieldLabels {
    /// By index in the inventory and field, the last value of each field that is a label. It is
    /// kept, so that a missed sample does not relabel the instance.
    values: BTreeMap<(usize, u16), Value>,
    /// The indexes of the GPUs whose busy time is sampled.
    sampled: Vec<usize>,
}

impl FieldLabels {
    /// Sets the GPUs whose busy time is sampled. Gives whether the instances have to be published
    /// again.
    pub fn set_sampled(&mut self, gpus: Vec<usize>) -> bool {
        std::mem::replace(&mut self.sampled, gpus) != self.sampled
    }

    pub fn update(
        &mut self,
        values: &FieldValues,
        entities: &[Entity],
        selection: &Selection,
        now: Instant,
        snapshot: &mut Snapshot,
    ) {
        let mut has_changed = false;
        for field in selection.labels.keys().filter_map(|id| selection.fields.get(id)) {
            for (index, entity) in entities.iter().enumerate() {
                if field.is_read_from(entity.kind)
                    && let Some(value) = values.value(field, entity, now)
                {
                    let earlier = self.values.insert((index, field.id), value.clone());
                    has_changed |= earlier.as_ref() != Some(value);
                }
            }
        }
        if has_changed {
            self.publish_instances(entities, selection, snapshot);
        }
    }

    pub fn publish_instances(
        &self,
        entities: &[Entity],
        selection: &Selection,
        snapshot: &mut Snapshot,
    ) {
        let labelled = |(index, entity): (usize, &Entity)| -> Instance {
            let mut instance = entity.instance.clone();
            for ((_, field), value) in self.values.range((index, 0)..=(index, u16::MAX)) {
                let name = selection.labels.get(field).filter(|name| entity.label(name).is_none());
                let value: serde_json::Value = match value {
                    Value::Text(text) => (**text).into(),
                    Value::Float(number) => (*number).into(),
                    Value::Signed(number) => (*number).into(),
                    Value::Unsigned(number) => (*number).into(),
                };
                instance.labels.extend(name.map(|name| (name.clone().into(), value)));
            }
            if self.sampled.contains(&index) {
                instance.label("busy_time", "sampled")
            } else {
                instance
            }
        };
        for kind in EntityKind::WITH_INSTANCES {
            let members = entities.iter().enumerate().filter(|(_, e)| e.kind == kind);
            snapshot.set_instances(kind.indom(), members.map(labelled).collect());
        }
    }
}
