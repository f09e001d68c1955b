//! Readings from a DCGM engine.

mod abi;
mod connection;
pub mod constants;
mod discover;
mod ffi;
mod health;
pub mod peer;
mod profiling;
pub mod spawn;
pub mod subsystems;
mod watches;
mod xids;

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use abi::Versioned;
use connection::{DcgmConnection, non_fatal};
use discover::DcgmDiscovery;
pub use ffi::DcgmLibrary;
use profiling::{PauseRecord, Profiler};
use spawn::OwnEngine;
use watches::{ReadPlan, WatchSet, WatchTiming};
use xids::XidHistory;

use crate::source::Note;
use crate::source::gpu::backend::nvml::{DATA_LINK_ERRORS, FieldNumbering};
use crate::source::gpu::backend::{
    Backend, BackendError, Costs, EnginePause, EngineUsage, FieldReading, FieldSample, Incident,
    Profiling, Result, Xid, stamp_now,
};
use crate::source::gpu::devices::inventory::{Entity, GpuInventory, readable};
use crate::source::gpu::fields::entity_kind::EntityKind;
use crate::source::gpu::fields::id::*;
use crate::source::gpu::fields::round::Round;
use crate::source::gpu::fields::{self, DcgmField, FieldRow, SampleRate};
use crate::source::gpu::selection::{GpuConfig, Selection};
use crate::source::gpu::settings::{EngineAddress, Interval};

/// For how long the engine keeps XIDs. None may be lost while a call to the engine times out.
const EVENT_HISTORY: Duration = Duration::from_secs(180);

pub enum EngineHost<'a> {
    Running(&'a EngineAddress, &'a peer::EnginePeer),
    Own(OwnEngine),
    Embedded,
}

pub struct DcgmBackend {
    connection: DcgmConnection,
    selection: Selection,
    interval: Interval,
    checks_health: bool,
    discovery: DcgmDiscovery,
    plan: ReadPlan,
    watch_set: WatchSet,
    profiler: Profiler,
    /// Whether others may be profiling through this engine too.
    is_shared: bool,
    health_group: Option<usize>,
    xids: XidHistory,
    /// How the driver numbers its fields, if this node's NVML could be asked.
    pub driver_numbering: Option<FieldNumbering>,
    misread: Vec<u16>,
    /// When the watches began. The engine's cache still holds values from before.
    watched_since: i64,
    profiled_since: i64,
}

impl DcgmBackend {
    pub fn open(
        library: DcgmLibrary,
        host: EngineHost,
        config: &GpuConfig,
        state_dir: Option<&Path>,
    ) -> Result<Self> {
        let GpuConfig { settings, selection } = config;
        let is_shared = matches!(host, EngineHost::Running(..));
        let own_pause = || PauseRecord::new(None, format!("own {}", stamp_now()));
        let (connection, pause) = match host {
            EngineHost::Running(address, verified) => {
                let connection = DcgmConnection::open(library, Some(address))?;
                if peer::verify_owner(address)? != *verified {
                    return Err(BackendError::Broken(format!(
                        "the engine on {address} has just changed"
                    )));
                }
                (connection, PauseRecord::new(state_dir, verified.identity.clone()))
            }
            EngineHost::Own(engine) => {
                let mut connection = DcgmConnection::open(library, Some(&engine.address))?;
                connection.own_engine = Some(engine);
                (connection, own_pause())
            }
            EngineHost::Embedded => (DcgmConnection::open(library, None)?, own_pause()),
        };
        Ok(Self {
            connection,
            selection: selection.clone(),
            interval: settings.interval,
            checks_health: settings.checks_health(),
            discovery: DcgmDiscovery::default(),
            plan: ReadPlan::default(),
            watch_set: WatchSet::default(),
            profiler: Profiler::new(pause),
            is_shared,
            health_group: None,
            xids: XidHistory::default(),
            driver_numbering: None,
            misread: Vec::new(),
            watched_since: 0,
            profiled_since: 0,
        })
    }

    fn timing(&self, rate: SampleRate) -> WatchTiming {
        let least = if rate == SampleRate::Event { EVENT_HISTORY } else { Duration::ZERO };
        let keep = self.interval.lifetime(rate).max(least);
        WatchTiming { period: self.interval.period(rate), keep }
    }

    /// Watches the plan's fields, other than profiling. Those that the engine refuses leave the
    /// plan.
    fn watch_fields(&mut self) -> Result<Vec<Note>> {
        let mut notes = Vec::new();
        let timings = [SampleRate::Fast, SampleRate::Slow, SampleRate::Event]
            .map(|rate| (rate, self.timing(rate)));
        for batch in &mut self.plan.batches {
            let groups = self.watch_set.group(&self.connection, &batch.entities)?;
            for (rate, timing) in timings {
                let is_wanted = |&id: &u16| !fields::is_profiling(id) && watch_rate(id) == rate;
                let fields = Vec::from_iter(batch.fields.iter().copied().filter(is_wanted));
                let before = self.watch_set.watches.len();
                for (field, error) in
                    self.watch_set.watch_most(&self.connection, &groups, &fields, timing)?
                {
                    batch.fields.remove(&field);
                    let text = format!(
                        "{} of each {}: {error}",
                        fields::describe(field),
                        batch.kind.noun()
                    );
                    notes.push(Note {
                        text,
                        is_fault: self.selection.named.contains(&served_as(field)),
                    });
                }
                if fields == [DCGM_FI_DEV_XID_ERROR] {
                    self.xids.watches.extend(&self.watch_set.watches[before..]);
                }
            }
        }
        Ok(notes)
    }

    /// The selected fields that DCGM would get wrong. It has the data link errors of link 0 alone,
    /// and it does not notice when a driver numbers its fields differently.
    fn find_misread(&mut self, entities: &[Entity]) -> Result<Vec<u16>> {
        let gpu =
            readable(entities, EntityKind::Gpu).find_map(|(_, gpu)| self.connection.pair(gpu));
        let mut numbering = self.driver_numbering;
        if let (None, Some(gpu)) = (numbering, gpu) {
            let version = discover::ask(&mut self.connection, gpu, DCGM_FI_SYSTEM_DRIVER_VERSION)?;
            numbering = discover::text(version).as_deref().and_then(FieldNumbering::of_driver);
        }
        let agrees = numbering == Some(FieldNumbering::of_dcgm(self.connection.release));
        let is_misread = |field: &&DcgmField| {
            DATA_LINK_ERRORS.contains(&field.id) || !agrees && FieldNumbering::affects(field)
        };
        Ok(self.selection.fields.values().filter(is_misread).map(|field| field.id).collect())
    }
}

fn watch_rate(id: u16) -> SampleRate {
    match id {
        DCGM_FI_DEV_XID_ERROR => SampleRate::Event,
        // Energy is the driver's costliest field, and the rounds that need it bypass the cache.
        DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION => SampleRate::Slow,
        _ if DcgmField::with_id(served_as(id)).rate == SampleRate::Fast => SampleRate::Fast,
        _ => SampleRate::Slow,
    }
}

fn served_as(id: u16) -> u16 {
    match fields::row(id) {
        Some(&FieldRow::OfLink { field, .. }) => field,
        _ => id,
    }
}

impl Backend for DcgmBackend {
    fn costs(&self) -> Costs {
        Costs { has_cache: true, is_discovery_costly: false, samples_at_profiling_start: false }
    }

    fn version(&self) -> &str {
        &self.connection.engine_version
    }

    fn discover(&mut self) -> Result<GpuInventory> {
        self.discovery.discover(&mut self.connection, &self.selection)
    }

    fn needs_discovery(&mut self) -> Result<bool> {
        self.discovery.mig_changed(&self.connection)
    }

    fn watch(&mut self, entities: &[Entity]) -> Result<Vec<Note>> {
        self.xids.read(&self.connection)?;
        self.profiler.unwatch(&self.connection)?;
        self.profiler.lacking.clear();
        self.watch_set.release(&self.connection)?;
        (self.health_group, self.xids.watches) = (None, Vec::new());
        self.misread = self.find_misread(entities)?;
        self.plan = ReadPlan::new(&self.connection, &self.selection, &self.misread, entities);
        self.watched_since = stamp_now();

        let mut notes = self.watch_fields()?;
        if self.checks_health {
            match health::watch(&self.connection, &mut self.watch_set, entities, self.interval)? {
                Ok(group) => self.health_group = group,
                Err(error) => notes.push(Note {
                    text: format!("no health checks: {error}"),
                    is_fault: !error.is_unsupported(),
                }),
            }
        }
        let _ = non_fatal(self.connection.api().update(self.connection.engine, 1))?;
        let (named, others): (BTreeSet<u16>, _) =
            self.plan.unknown.iter().partition(|field| self.selection.named.contains(field));
        for (fields, is_fault) in [(named, true), (others, false)] {
            if !fields.is_empty() {
                let names = Vec::from_iter(fields.into_iter().map(fields::describe)).join(", ");
                notes.push(Note {
                    text: format!("DCGM {} lacks {names}", self.version()),
                    is_fault,
                });
            }
        }
        Ok(notes)
    }

    fn start_profiling(&mut self, entities: &[Entity]) -> Result<Profiling> {
        self.profiled_since = stamp_now();
        let timing =
            WatchTiming { period: self.interval.profiling(), ..self.timing(SampleRate::Fast) };
        self.profiler.start(&self.connection, &self.plan, entities, timing)
    }

    fn stop_profiling(&mut self, pause: EnginePause) -> Result<Option<String>> {
        // Pausing loads the profiling module, which our own engine may so far have done without.
        let may_be_profiling = self.is_shared || self.profiled_since != 0;
        let pause = if may_be_profiling { pause } else { EnginePause::Skip };
        self.profiler.stop(&self.connection, pause)
    }

    /// One call brings all that the engine has, so every round is the same.
    fn read(
        &mut self,
        entities: &[Entity],
        _: Round,
        samples: &mut Vec<FieldSample>,
    ) -> Result<()> {
        let is_wanted =
            |field| !fields::is_profiling(field) || self.profiler.fields.contains(&field);
        self.plan.read(&mut self.connection, is_wanted, self.interval.slow(), samples)?;
        self.xids.inspect(samples);
        for sample in samples.iter_mut() {
            let since = match sample.field {
                field if fields::is_profiling(field) => self.profiled_since,
                // MIG handles are used again, so an older value may be another instance's.
                _ if entities[sample.entity].kind.is_mig() => self.watched_since,
                _ => 0,
            };
            if sample.stamp < since && sample.reading != FieldReading::Unsupported {
                sample.reading = FieldReading::Missing;
            }
        }
        let lacking = self.profiler.lacking.iter();
        samples.extend(lacking.map(|&(entity, field)| FieldSample {
            entity,
            field,
            stamp: 0,
            reading: FieldReading::Unsupported,
        }));
        Ok(())
    }

    fn refresh(&mut self, fields: &[u16], samples: &mut Vec<FieldSample>) -> Result<()> {
        self.plan.refresh(&mut self.connection, fields, samples)
    }

    fn misread_fields(&self) -> &[u16] {
        &self.misread
    }

    fn has_given_up(&mut self) -> Result<bool> {
        // An engine that gives up blanks its latest XID, so the one to blame is only in the
        // history.
        self.xids.is_due = true;
        self.discovery.are_all_silent(&mut self.connection)
    }

    fn notes(&self) -> Vec<Note> {
        let note = |what| Note::remark(format!("no {what}: this libdcgm has an unknown layout"));
        self.connection.unknown_layouts.borrow().iter().map(note).collect()
    }

    fn xids(&mut self, entities: &[Entity], since: i64) -> Result<Option<Vec<Xid>>> {
        let xids = self.xids.take_new(&self.connection, entities, since)?;
        Ok((!self.xids.watches.is_empty()).then_some(xids))
    }

    fn incidents(&mut self, entities: &[Entity]) -> Result<Option<Vec<Incident>>> {
        let Some(group) = self.health_group else { return Ok(None) };
        health::check(&self.connection, group, entities)
    }

    fn engine_usage(&mut self) -> Result<EngineUsage> {
        let (api, engine) = (self.connection.api(), self.connection.engine);
        let (mut memory, mut cpu) = (abi::MemoryUsage::blank(), abi::CpuUsage::blank());
        let has_memory = non_fatal(api.memory_usage(engine, &mut memory, 0))?.is_ok();
        let has_cpu = non_fatal(api.cpu_usage(engine, &mut cpu, 0))?.is_ok();
        Ok(EngineUsage {
            memory_bytes: memory.bytes.try_into().ok().filter(|_| has_memory),
            cpu_percent: Some(cpu.total * 100.0)
                .filter(|percent| has_cpu && (0.0..=100.0).contains(percent)),
        })
    }
}
