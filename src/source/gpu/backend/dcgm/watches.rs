//! The groups and watches that we hold in an engine, and the batched reads that go with them.

use std::collections::BTreeSet;
use std::ffi::CString;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::abi::{self, EntityPair};
use super::connection::{DcgmConnection, decode, non_fatal};
use super::constants::*;
use super::ffi::{self, Error, ReadFrom};
use crate::os::library::Len;
use crate::source::gpu::backend::{FieldSample, Result, stamp_now};
use crate::source::gpu::devices::inventory::{Entity, readable};
use crate::source::gpu::fields;
use crate::source::gpu::fields::entity_kind::EntityKind;
use crate::source::gpu::selection::Selection;

/// Field groups need names that no client has, and a frozen engine may still hold our old ones.
fn unique_name() -> CString {
    static SERIAL: AtomicU64 = AtomicU64::new(0);
    let serial = SERIAL.fetch_add(1, Ordering::Relaxed);
    CString::new(format!("hwperf-{}-{:x}-{serial}", std::process::id(), stamp_now()))
        .unwrap_or_default()
}

#[derive(Clone, Copy)]
pub struct WatchTiming {
    pub period: Duration,
    pub keep: Duration,
}

/// Groups and watches in the engine that are released together.
#[derive(Default)]
pub struct WatchSet {
    groups: Vec<usize>,
    field_groups: Vec<usize>,
    /// Pairs of a group and a field group.
    pub watches: Vec<(usize, usize)>,
}

impl WatchSet {
    /// Makes as many groups as these entities need. One that has just vanished is left out.
    pub fn group(
        &mut self,
        connection: &DcgmConnection,
        entities: &[EntityPair],
    ) -> Result<Vec<usize>> {
        let (api, engine, first) = (connection.api(), connection.engine, self.groups.len());
        for entities in entities.chunks(connection.max_entities()) {
            let mut group = 0;
            api.new_group(engine, DCGM_GROUP_EMPTY, unique_name().as_c_str().into(), &mut group)?;
            self.groups.push(group);
            for entity in entities {
                let _ = non_fatal(api.add_to_group(engine, group, entity.group, entity.id))?;
            }
        }
        Ok(self.groups[first..].to_vec())
    }

    /// Watches all of the fields, or none of them.
    pub fn watch(
        &mut self,
        connection: &DcgmConnection,
        groups: &[usize],
        fields: &[u16],
        timing: WatchTiming,
    ) -> Result<ffi::Result<()>> {
        let (api, engine) = (connection.api(), connection.engine);
        let (mut ids, mut field_group) = ([0; abi::MAX_FIELDS], 0);
        ids.iter_mut().zip(fields).for_each(|(slot, field)| *slot = *field);
        let (count, name) = (Len::up_to(fields.len()), unique_name());
        let made =
            api.new_field_group(engine, count, &mut ids, name.as_c_str().into(), &mut field_group);
        if let Err(error) = non_fatal(made)? {
            return Ok(Err(error));
        }
        let mut new = Self { field_groups: vec![field_group], ..Self::default() };
        let (period, keep) = (timing.period.as_micros() as i64, timing.keep.as_secs_f64());
        for &group in groups {
            if let Err(error) = non_fatal(api.watch(engine, group, field_group, period, keep, 0))? {
                return new.release(connection).map(|()| Err(error));
            }
            new.watches.push((group, field_group));
        }
        self.field_groups.push(field_group);
        self.watches.append(&mut new.watches);
        Ok(Ok(()))
    }

    /// Watches the fields that the engine accepts, and gives the refused ones. One bad field
    /// fails a whole group, so after a refusal each is tried alone.
    pub fn watch_most(
        &mut self,
        connection: &DcgmConnection,
        groups: &[usize],
        fields: &[u16],
        timing: WatchTiming,
    ) -> Result<Vec<(u16, Error)>> {
        let mut refused = Vec::new();
        for fields in fields.chunks(abi::MAX_FIELDS) {
            if self.watch(connection, groups, fields, timing)?.is_ok() {
                continue;
            }
            let mut good = Vec::new();
            for &field in fields {
                let mut trial = Self::default();
                match trial.watch(connection, groups, &[field], timing)? {
                    Ok(()) => good.push(field),
                    Err(error) => refused.push((field, error)),
                }
                trial.release(connection)?;
            }
            if !good.is_empty()
                && let Err(error) = self.watch(connection, groups, &good, timing)?
            {
                refused.extend(good.into_iter().map(|field| (field, error)));
            }
        }
        Ok(refused)
    }

    pub fn release(&mut self, connection: &DcgmConnection) -> Result<()> {
        let (api, engine) = (connection.api(), connection.engine);
        for (group, fields) in self.watches.drain(..) {
            let _ = non_fatal(api.unwatch(engine, group, fields))?;
        }
        for fields in self.field_groups.drain(..) {
            let _ = non_fatal(api.free_field_group(engine, fields))?;
        }
        for group in self.groups.drain(..) {
            let _ = non_fatal(api.free_group(engine, group))?;
        }
        Ok(())
    }
}

/// Entities of one kind, and the fields to read from each.
pub struct ReadBatch {
    pub kind: EntityKind,
    pub entities: Vec<EntityPair>,
    pub fields: BTreeSet<u16>,
}

/// What to ask the engine for, and whose each answer is.
#[derive(Default)]
pub struct ReadPlan {
    pub batches: Vec<ReadBatch>,
    /// For DCGM's entity and field, the index in the inventory and the field that it is served as.
    pub routes: FxHashMap<(EntityPair, u16), (usize, u16)>,
    /// Selected fields that cannot be asked of this release for some entity.
    pub unknown: BTreeSet<u16>,
    /// Fields that fail any read that they are part of, as one does whose value is empty text.
    bad_fields: BTreeSet<u16>,
    /// When the `bad_fields` were last read.
    bad_fields_read: Option<Instant>,
}

impl ReadPlan {
    pub fn new(
        connection: &DcgmConnection,
        selection: &Selection,
        left_out: &[u16],
        entities: &[Entity],
    ) -> Self {
        let mut plan = Self::default();
        for kind in EntityKind::WITH_INSTANCES {
            for field in selection
                .fields
                .values()
                .filter(|field| field.is_read_from(kind) && !left_out.contains(&field.id))
            {
                for (index, entity) in readable(entities, kind) {
                    // The first 18 links have fields of their own in every release.
                    let alias = (kind == EntityKind::Link)
                        .then(|| fields::link_alias(field.id, entity.number));
                    let (asked, id) = match alias.flatten() {
                        Some(alias) => (&entities[entity.device], alias),
                        None => (entity, field.id),
                    };
                    match connection.pair(asked).filter(|_| connection.library.knows(id)) {
                        Some(pair) => plan.add(asked.kind, pair, id, (index, field.id)),
                        None => {
                            plan.unknown.insert(field.id);
                        }
                    }
                }
            }
        }
        plan
    }

    fn add(&mut self, kind: EntityKind, pair: EntityPair, field: u16, route: (usize, u16)) {
        self.routes.insert((pair, field), route);
        if !self.batches.iter().any(|batch| batch.kind == kind) {
            self.batches.push(ReadBatch { kind, entities: Vec::new(), fields: BTreeSet::new() });
        }
        for batch in self.batches.iter_mut().filter(|batch| batch.kind == kind) {
            batch.fields.insert(field);
            if !batch.entities.contains(&pair) {
                batch.entities.push(pair);
            }
        }
    }

    /// Appends the engine's latest samples in as few calls as it allows, since a call costs the
    /// same however many values it brings.
    pub fn read(
        &mut self,
        connection: &mut DcgmConnection,
        is_wanted: impl Fn(u16) -> bool,
        slow: Duration,
        samples: &mut Vec<FieldSample>,
    ) -> Result<()> {
        let are_bad_fields_due = self.bad_fields_read.is_none_or(|then| then.elapsed() >= slow);
        let (most_entities, most_values) = (connection.max_entities(), connection.max_values());
        for batch in &self.batches {
            let fields = batch.fields.iter().copied().filter(|&id| is_wanted(id));
            let (bad_fields, fields): (Vec<u16>, Vec<u16>) =
                fields.partition(|id| self.bad_fields.contains(id));
            for fields in fields.chunks(abi::MAX_FIELDS) {
                for entities in batch.entities.chunks(most_entities.min(most_values / fields.len()))
                {
                    let found =
                        self.read_around_bad_fields(connection, entities, fields, samples)?;
                    self.bad_fields.extend(found);
                }
            }
            // A bad field is read from one entity at a time, since it may be fine on the others.
            for field in bad_fields.into_iter().filter(|_| are_bad_fields_due) {
                self.bad_fields_read = Some(Instant::now());
                let mut is_readable = true;
                for &entity in &batch.entities {
                    is_readable &= non_fatal(self.fetch(
                        connection,
                        &[entity],
                        &[field],
                        ReadFrom::Cache,
                        samples,
                    ))?
                    .is_ok();
                }
                if is_readable {
                    self.bad_fields.remove(&field);
                }
            }
        }
        Ok(())
    }

    /// Replaces the GPUs' samples of these fields with ones that the engine takes now.
    pub fn refresh(
        &self,
        connection: &mut DcgmConnection,
        fields: &[u16],
        samples: &mut Vec<FieldSample>,
    ) -> Result<()> {
        for batch in self.batches.iter().filter(|batch| batch.kind == EntityKind::Gpu) {
            let fields =
                Vec::from_iter(fields.iter().copied().filter(|id| batch.fields.contains(id)));
            if !fields.is_empty() {
                samples.retain(|sample| !fields.contains(&sample.field));
                let live =
                    self.fetch(connection, &batch.entities, &fields, ReadFrom::Driver, samples);
                let _ = non_fatal(live)?;
            }
        }
        Ok(())
    }

    /// Halves a read that fails until it has found the fields that are to blame, and gives them.
    fn read_around_bad_fields(
        &self,
        connection: &mut DcgmConnection,
        entities: &[EntityPair],
        fields: &[u16],
        samples: &mut Vec<FieldSample>,
    ) -> Result<Vec<u16>> {
        match self.fetch(connection, entities, fields, ReadFrom::Cache, samples) {
            Err(error) if error.code == DCGM_ST_GENERIC_ERROR && fields.len() == 1 => {
                Ok(fields.to_vec())
            }
            Err(error) if error.code == DCGM_ST_GENERIC_ERROR => {
                let (first, second) = fields.split_at(fields.len() / 2);
                let mut found =
                    self.read_around_bad_fields(connection, entities, first, samples)?;
                found.extend(self.read_around_bad_fields(connection, entities, second, samples)?);
                Ok(found)
            }
            outcome => Ok(outcome.map(|()| Vec::new())?),
        }
    }

    fn fetch(
        &self,
        connection: &mut DcgmConnection,
        entities: &[EntityPair],
        fields: &[u16],
        from: ReadFrom,
        samples: &mut Vec<FieldSample>,
    ) -> ffi::Result<()> {
        samples.extend(connection.latest(entities, fields, from)?.iter().filter_map(|value| {
            let &(entity, field) = self.routes.get(&(value.entity, value.field))?;
            let stamp = if value.status == DCGM_ST_OK { value.stamp } else { 0 };
            Some(FieldSample { entity, field, stamp, reading: decode(value) })
        }));
        Ok(())
    }
}
