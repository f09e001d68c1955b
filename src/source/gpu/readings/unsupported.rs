//! `hwperf.gpu.unsupported`: the selected fields that each GPU lacks.

use std::collections::{BTreeMap, BTreeSet};

use crate::source::gpu::backend::{FieldReading, FieldSample};
use crate::source::gpu::devices::inventory::Entity;
use crate::source::gpu::fields::DcgmField;
use crate::source::gpu::fields::entity_kind::EntityKind;
use crate::source::gpu::metrics;
use crate::source::snapshot::Snapshot;

/// By index in the inventory, the fields that a GPU has said it lacks.
#[derive(Default)]
pub struct UnsupportedFields(BTreeMap<usize, BTreeSet<u16>>);

impl UnsupportedFields {
    pub fn update(
        &mut self,
        samples: &[FieldSample],
        entities: &[Entity],
        snapshot: &mut Snapshot,
    ) {
        let mut changed = BTreeSet::new();
        for sample in
            samples.iter().filter(|sample| entities[sample.entity].kind == EntityKind::Gpu)
        {
            let is_new = !self.0.contains_key(&sample.entity);
            let lacking = self.0.entry(sample.entity).or_default();
            let has_changed = match sample.reading {
                FieldReading::Unsupported => lacking.insert(sample.field),
                FieldReading::Value(_) => lacking.remove(&sample.field),
                FieldReading::Missing => false,
            };
            if is_new || has_changed {
                changed.insert(sample.entity);
            }
        }
        for (&gpu, fields) in self.0.iter().filter(|(gpu, _)| changed.contains(gpu)) {
            let names = fields.iter().map(|&id| match DcgmField::with_id(id) {
                field if field.kinds == [EntityKind::System] => format!("system.{}", field.metric),
                field if field.is_in_table() => field.metric.to_owned(),
                _ => format!("field.{id}"),
            });
            snapshot.put(
                metrics::UNSUPPORTED,
                entities[gpu].instance.id,
                Vec::from_iter(names).join(" "),
                None,
            );
        }
    }
}
