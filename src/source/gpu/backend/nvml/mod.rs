//! Readings from NVML alone.

mod batch;
mod calls;
mod discover;
mod events;
mod fabric;
mod gpm;
mod health;
mod numbering;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

pub use batch::{DATA_LINK_ERRORS, DeviceBatch};
use calls::{ALL_LINKS, NvmlRoute};
pub use calls::{has_field, has_gpm};
use discover::NvmlDiscovery;
use events::XidEvents;
use gpm::GpmSampler;
use health::GpuHealth;
pub use numbering::FieldNumbering;
use rustc_hash::FxHashMap;

use crate::metric::Value;
use crate::source::Note;
use crate::source::gpu::backend::{
    Backend, BackendError, Costs, EnginePause, FieldReading, FieldSample, Incident, Profiling,
    Result, Xid,
};
use crate::source::gpu::devices::inventory::{Entity, GpuInventory, LINK_DOWN, LINK_UP, readable};
use crate::source::gpu::fields::entity_kind::EntityKind;
use crate::source::gpu::fields::id::*;
use crate::source::gpu::fields::round::Round;
use crate::source::gpu::fields::{self, DcgmField, SampleRate};
use crate::source::gpu::selection::{GpuConfig, Selection};
use crate::source::gpu::settings::{GPM_LEAST_GAP, Interval};
use crate::source::nvml::constants::*;
use crate::source::nvml::{self, Device, Nvml, UNSUPPORTED};

/// NVML's counters of the KiB that links have sent and received.
const SENT: u32 = NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX;
const RECEIVED: u32 = NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX;

/// One field of one entity.
struct FieldReader {
    entity: usize,
    field: DcgmField,
    round: Round,
    route: NvmlRoute,
    /// A field that is not selected is read only for the health checks.
    is_selected: bool,
    is_supported: bool,
    /// For link traffic, the last count and its stamp.
    last: Option<(u64, i64)>,
}

pub struct NvmlBackend {
    nvml: Nvml,
    version: String,
    selection: Selection,
    interval: Interval,
    devices: NvmlDiscovery,
    numbering: FieldNumbering,
    /// A reader for each field of each entity, in the order of the entities.
    readers: Vec<FieldReader>,
    /// Samples are stamped from this, so that a step of the wall clock changes no total.
    opened: Instant,
    slow_due: Instant,
    /// By index in the inventory.
    samplers: FxHashMap<usize, GpmSampler>,
    gpm_sampled: Instant,
    events: Option<XidEvents>,
    /// By index in the inventory. `None` if health is not checked.
    health: Option<BTreeMap<usize, GpuHealth>>,
    has_lost_gpu: bool,
    forbidden: BTreeSet<u16>,
}

impl NvmlBackend {
    pub fn new(nvml: Nvml, config: &GpuConfig) -> Self {
        let GpuConfig { settings, selection } = config;
        let version = nvml::text(|text, length| nvml.api().nvml_version(text, length));
        let wants_xids = config.wants_xids();
        let events = wants_xids.then(|| XidEvents::new(&nvml)).flatten();
        Self {
            version: version.unwrap_or_default(),
            selection: selection.clone(),
            interval: settings.interval,
            devices: NvmlDiscovery::default(),
            numbering: FieldNumbering::probe(&nvml),
            readers: Vec::new(),
            opened: Instant::now(),
            slow_due: Instant::now(),
            samplers: FxHashMap::default(),
            gpm_sampled: Instant::now(),
            events,
            health: settings.checks_health().then(BTreeMap::new),
            has_lost_gpu: false,
            forbidden: BTreeSet::new(),
            nvml,
        }
    }

    /// Takes a GPM sample of every entity. Gives false, and takes none, if the last is too recent.
    fn sample_gpm(&mut self) -> bool {
        let is_time = self.gpm_sampled.elapsed() >= GPM_LEAST_GAP;
        if is_time {
            self.samplers.values_mut().for_each(GpmSampler::sample);
            self.gpm_sampled = Instant::now();
        }
        is_time
    }

    fn read_due(
        &mut self,
        entities: &[Entity],
        is_due: impl Fn(&FieldReader) -> bool,
        samples: &mut Vec<FieldSample>,
    ) {
        let clock = |at: Instant| (at - self.opened).as_micros() as i64;
        for readers in self.readers.chunk_by_mut(|a, b| a.entity == b.entity) {
            let (index, entity) = (readers[0].entity, &entities[readers[0].entity]);
            let Some(device) = device(&self.devices, entity) else { continue };
            let is_link = entity.kind == EntityKind::Link;
            let expected = readers.iter().filter(|r| !is_link && r.is_supported && is_due(r));
            let batch = DeviceBatch::new(device, self.numbering, expected.map(|r| &r.field));
            for reader in readers.iter_mut().filter(|reader| is_due(reader)) {
                let field = reader.field;
                let is_profiling = fields::is_profiling(field.id);
                let stamp = clock(if is_profiling { self.gpm_sampled } else { Instant::now() });
                let outcome = match reader.route {
                    _ if !reader.is_supported => Err(UNSUPPORTED),
                    // The last XID's code is filled in where XIDs are counted.
                    _ if field.id == DCGM_FI_DEV_XID_ERROR => Ok(None),
                    NvmlRoute::Gpm(metric) => {
                        let (owner, link) =
                            if is_link { (entity.device, entity.number) } else { (index, 0) };
                        let sampler = self.samplers.get_mut(&owner);
                        sampler.map(|sampler| sampler.value(&field, metric, link)).transpose()
                    }
                    _ => reader.read(device, &batch, entity, stamp),
                };
                if let Err(error) = &outcome {
                    reader.is_supported = !error.is_unsupported();
                    self.has_lost_gpu |= error.is_lost();
                    self.forbidden.extend(error.is_forbidden().then_some(field.id));
                }
                if let (Some(health), Ok(Some(value))) = (&mut self.health, &outcome)
                    && reader.round == Round::All
                    && entity.kind == EntityKind::Gpu
                    && health::FIELDS.contains(&field.id)
                    && let Some(value) = value.as_u64()
                {
                    health.entry(index).or_default().note_value(field.id, value);
                }
                if !reader.is_selected {
                    continue;
                }
                let reading = outcome.transpose().map_or(FieldReading::Missing, FieldReading::from);
                samples.push(FieldSample { entity: index, field: field.id, stamp, reading });
            }
        }
    }
}

impl From<nvml::Result<Value>> for FieldReading {
    fn from(outcome: nvml::Result<Value>) -> Self {
        match outcome {
            Ok(value) => Self::Value(value),
            Err(error) if error.is_unsupported() => Self::Unsupported,
            Err(_) => Self::Missing,
        }
    }
}

fn device<'a>(devices: &'a NvmlDiscovery, entity: &Entity) -> Option<&'a Device> {
    match entity.kind.is_mig() {
        true => devices.mig.get(entity.handle as usize).map(|mig| &mig.device),
        false => devices.gpus.get(entity.handle as usize)?.device.as_ref(),
    }
}

impl FieldReader {
    fn read(
        &mut self,
        device: &Device,
        batch: &DeviceBatch,
        entity: &Entity,
        stamp: i64,
    ) -> nvml::Result<Option<Value>> {
        let is_link = entity.kind == EntityKind::Link;
        let counters: &[u32] = match self.field.id {
            DCGM_FI_DEV_NVLINK_THROUGHPUT_TOTAL | DCGM_FI_DEV_NVLINK_THROUGHPUT_PER_LINK => {
                &[SENT, RECEIVED]
            }
            DCGM_FI_DEV_NVLINK_TX_THROUGHPUT_TOTAL | DCGM_FI_DEV_NVLINK_TX_THROUGHPUT_PER_LINK => {
                &[SENT]
            }
            DCGM_FI_DEV_NVLINK_RX_THROUGHPUT_TOTAL | DCGM_FI_DEV_NVLINK_RX_THROUGHPUT_PER_LINK => {
                &[RECEIVED]
            }
            _ if is_link => return calls::read_link(device, entity.number, &self.field).map(Some),
            _ => return batch.read(&self.field).map(Some),
        };
        let (scope, mut kib) = (if is_link { entity.number } else { ALL_LINKS }, 0u64);
        for &counter in counters {
            kib = kib.saturating_add(
                calls::nvml_field(device, counter, scope)?.as_u64().ok_or(UNSUPPORTED)?,
            );
        }
        // DCGM's unit is 1000 KiB a second, which is a thousandth of a KiB each microsecond.
        let rate = |(before, then): (u64, i64)| {
            Some(kib.checked_sub(before)? as f64 * 1e3 / (stamp - then) as f64)
        };
        Ok(self.last.replace((kib, stamp)).and_then(rate).map(Value::from))
    }
}

impl Backend for NvmlBackend {
    /// Discovery takes some fifty calls for each GPU.
    fn costs(&self) -> Costs {
        Costs { has_cache: false, is_discovery_costly: true, samples_at_profiling_start: true }
    }

    fn version(&self) -> &str {
        &self.version
    }

    fn discover(&mut self) -> Result<GpuInventory> {
        self.has_lost_gpu = false;
        let inventory = self.devices.discover(&self.nvml);
        let inventory = inventory.map_err(|error| BackendError::Broken(error.to_string()))?;
        if let Some(health) = &mut self.health {
            for (gpu, _) in readable(&inventory.entities, EntityKind::Gpu) {
                let [up, down] =
                    [LINK_UP, LINK_DOWN].map(|state| inventory.count_links(gpu, state));
                health.entry(gpu).or_default().note_links(up, down);
            }
        }
        Ok(inventory)
    }

    fn needs_discovery(&mut self) -> Result<bool> {
        Ok(self.has_lost_gpu || self.devices.mig_changed())
    }

    fn watch(&mut self, entities: &[Entity]) -> Result<Vec<Note>> {
        self.samplers.clear();
        self.readers.clear();
        self.forbidden.clear();
        self.slow_due = Instant::now();
        for (index, entity) in
            entities.iter().enumerate().filter(|(_, entity)| entity.is_readable())
        {
            let fields =
                self.selection.fields.values().filter(|field| field.is_read_from(entity.kind));
            let is_selected = |id: &u16| self.selection.fields.contains_key(id);
            let is_checked = self.health.is_some() && entity.kind == EntityKind::Gpu;
            let for_health = health::FIELDS.into_iter().filter(|id| is_checked && !is_selected(id));
            let fields = fields.copied().chain(for_health.map(DcgmField::with_id));
            self.readers.extend(fields.map(|field| FieldReader {
                entity: index,
                field,
                round: Round::of(&field),
                route: NvmlRoute::of(&field),
                is_selected: is_selected(&field.id),
                is_supported: true,
                last: None,
            }));
        }
        for (_, gpu) in readable(entities, EntityKind::Gpu) {
            if let (Some(events), Some(gpu)) = (&mut self.events, device(&self.devices, gpu)) {
                events.subscribe(gpu);
            }
        }
        Ok(Vec::new())
    }

    fn start_profiling(&mut self, entities: &[Entity]) -> Result<Profiling> {
        self.samplers.clear();
        let mut outcome = Profiling::default();
        let mut faults = BTreeMap::new();
        if !self.selection.fields.keys().any(|&field| fields::is_profiling(field)) {
            return Ok(outcome);
        }
        for (index, entity) in entities.iter().enumerate() {
            let gpu = &entities[entity.device];
            let (source, gpu_instance) = match entity.kind {
                EntityKind::Gpu | EntityKind::ComputeInstance => (entity, None),
                EntityKind::GpuInstance => (gpu, Some(entity.number)),
                _ => continue,
            };
            if !gpu.is_readable() {
                continue;
            }
            let (Some(whole), Some(source)) =
                (device(&self.devices, gpu), device(&self.devices, source))
            else {
                continue;
            };
            let model = gpu.label("model").and_then(|model| model.as_str()).unwrap_or("unknown");
            if calls::has_gpm(whole) != Ok(true) {
                faults.insert(
                    model,
                    Note::remark(format!("no profiling on {model}: before Hopper it takes DCGM")),
                );
                continue;
            }
            match GpmSampler::new(source, gpu_instance) {
                Ok(mut sampler) => {
                    sampler.sample();
                    self.samplers.insert(index, sampler);
                }
                Err(error) => {
                    faults.insert(model, Note::fault(format!("no profiling on {model}: {error}")));
                }
            }
        }
        outcome.notes.extend(faults.into_values());
        self.gpm_sampled = Instant::now();
        for reader in self.readers.iter_mut().filter(|reader| fields::is_profiling(reader.field.id))
        {
            reader.is_supported = self.samplers.contains_key(&entities[reader.entity].device);
        }
        Ok(outcome)
    }

    fn stop_profiling(&mut self, _pause: EnginePause) -> Result<Option<String>> {
        self.samplers.clear();
        Ok(None)
    }

    fn read(
        &mut self,
        entities: &[Entity],
        round: Round,
        samples: &mut Vec<FieldSample>,
    ) -> Result<()> {
        let is_slow_due = round == Round::All && Instant::now() >= self.slow_due;
        if is_slow_due {
            self.slow_due = Instant::now() + self.interval.slow();
            // A GPU gains gauges when it leaves MIG mode, which changes no instance if it had none.
            let gauges = self.readers.iter_mut().filter(|reader| reader.round == Round::Gauges);
            gauges.for_each(|reader| reader.is_supported = true);
        }
        let has_gpm_sample = round >= Round::Loads && self.sample_gpm();
        let is_due = |reader: &FieldReader| match reader.round {
            least if least > round => false,
            _ if fields::is_profiling(reader.field.id) => has_gpm_sample,
            Round::All => is_slow_due || reader.field.rate == SampleRate::Fast,
            _ => true,
        };
        self.read_due(entities, is_due, samples);
        Ok(())
    }

    fn read_last_profiling(&mut self, entities: &[Entity], samples: &mut Vec<FieldSample>) {
        if self.sample_gpm() {
            self.read_due(entities, |reader| fields::is_profiling(reader.field.id), samples);
        }
    }

    fn stamp(&self) -> i64 {
        self.opened.elapsed().as_micros() as i64
    }

    fn notes(&self) -> Vec<Note> {
        let names = Vec::from_iter(self.forbidden.iter().copied().map(fields::describe));
        let note = || Note::remark(format!("no permission to read {}", names.join(", ")));
        Vec::from_iter((!names.is_empty()).then(note))
    }

    fn note_xid(&mut self, gpu: usize, code: u64) {
        if let Some(health) = &mut self.health {
            health.entry(gpu).or_default().note_xid(code);
        }
    }

    fn incidents(&mut self, _entities: &[Entity]) -> Result<Option<Vec<Incident>>> {
        let by_gpu = self.health.as_ref().map(BTreeMap::iter);
        Ok(by_gpu.map(|gpus| gpus.flat_map(|(&gpu, health)| health.incidents(gpu)).collect()))
    }

    fn xids(&mut self, entities: &[Entity], _since: i64) -> Result<Option<Vec<Xid>>> {
        Ok(self.events.as_ref().and_then(|events| events.take(&self.devices, entities)))
    }
}
