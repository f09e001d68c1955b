//! One connection's work: discovery, rounds of readings and health checks, each when it is due.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::backend::connect::Connected;
use super::backend::local::{LocalGpus, MigIdentity};
use super::backend::silence::SilenceCheck;
use super::backend::{Backend, BackendError, FAILURE, FieldSample, Incident, Result, uncached};
use super::devices::driver;
use super::devices::inventory::{Entity, GpuInventory, GpuPresence, readable};
use super::fields::entity_kind::EntityKind;
use super::fields::round::Round;
use super::fields::{self, DcgmField, SampleRate};
use super::metrics;
use super::profiling::handover::{GateEffect, Handover};
use super::readings::field_values::Moment;
use super::readings::labels::FieldLabels;
use super::readings::unsupported::UnsupportedFields;
use super::readings::xids::{XidNews, XidReader};
use super::readings::{Readings, health, reason};
use super::schedule::demand::Demand;
use super::schedule::{DueRound, Schedule};
use super::selection::GpuConfig;
use super::settings::EngineChoice;
use crate::metric::Values;
use crate::source::snapshot::Snapshot;
use crate::source::{Context, Note, Publication, Published};

/// What the source and its worker both use.
#[derive(Clone)]
pub struct GpuLinks {
    pub context: Context,
    pub published: Published,
    pub demand: Arc<Demand>,
    pub mig_identities: Arc<Mutex<Vec<MigIdentity>>>,
}

pub struct GpuSession {
    /// This is declared before `handover`, so that it is dropped first: the watches must be gone
    /// before the permit to profile is given up.
    backend: Box<dyn Backend>,
    handover: Handover,
    local: LocalGpus,
    engine: EngineChoice,
    /// What `auto` has started the engine for.
    purpose: Option<String>,
    /// Whether the engine's GPUs are this node's.
    is_local: bool,
    links: GpuLinks,
    config: Arc<GpuConfig>,
    inventory: GpuInventory,
    connection_notes: Vec<Note>,
    watch_notes: Vec<Note>,
    health_notes: Vec<Note>,
    /// The samples of the current round. The buffer is reused.
    samples: Vec<FieldSample>,
    xids: XidReader,
    silence: SilenceCheck,
    unsupported: UnsupportedFields,
    labels: FieldLabels,
    schedule: Schedule,
    discovery_due: Instant,
    /// `None` if the health checks are to follow the current round.
    health_due: Option<Instant>,
}

impl GpuSession {
    pub fn new(
        connected: Connected,
        config: &Arc<GpuConfig>,
        links: &GpuLinks,
        readings: &mut Readings,
    ) -> Self {
        let Connected { backend, engine, purpose, is_local, nvml, mut notes, .. } = connected;
        let GpuConfig { settings, selection } = &**config;
        notes.extend(selection.error.iter().chain(&selection.skipped).map(Note::fault));
        let reads_log = is_local && config.wants_xids();
        links.demand.begin(settings.interval);
        let now = Instant::now();
        Self {
            backend,
            handover: Handover::new(links.context.gpu_gate.clone(), settings.interval),
            local: LocalGpus::new(nvml),
            engine,
            purpose,
            is_local,
            links: links.clone(),
            config: config.clone(),
            inventory: GpuInventory::default(),
            connection_notes: notes,
            watch_notes: Vec::new(),
            health_notes: Vec::new(),
            samples: Vec::new(),
            xids: XidReader::new(&mut readings.xids, reads_log.then_some(&links.context.sysroot)),
            silence: SilenceCheck::new(selection, settings.interval, now),
            unsupported: UnsupportedFields::default(),
            labels: FieldLabels::default(),
            schedule: Schedule::new(settings.interval, now),
            discovery_due: now,
            health_due: None,
        }
    }

    /// What `auto` turned out to mean, or else the engine that the config names.
    pub fn engine(&self) -> &EngineChoice {
        &self.engine
    }

    /// Does what is due, and gives when to be called again. Any call to the backend may be slow, so
    /// the gate is checked again after each part of the work.
    pub fn step(&mut self, readings: &mut Readings) -> Result<Instant> {
        let interval = self.config.settings.interval;
        if !self.inventory.entities.is_empty() {
            self.follow_gate(readings)?;
        }
        let now = Instant::now();
        let mut notes_may_have_changed = true;
        if let Some(mut due) = self.schedule.take(&self.links.demand, now) {
            if self.is_discovery_due(due.round, now) || self.backend.needs_discovery()? {
                self.discovery_due = now + interval.discovery();
                if self.discover(readings)? {
                    due.round = Round::All;
                }
                self.follow_gate(readings)?;
            }
            // Without a cache, most wake-ups only read a few gauges, which change no note.
            notes_may_have_changed = due.round > Round::Gauges || self.backend.costs().has_cache;
            self.schedule.note(due.round, now);
            self.run_round(&due, readings)?;
            if self.silence.has_given_up() && self.local.has_working_gpu() {
                return Err(BackendError::EngineGaveUp);
            }
            self.follow_gate(readings)?;
            // Without a cache, health is judged from what a whole round has read.
            let has_news = due.round == Round::All && !self.backend.costs().has_cache;
            if has_news || self.health_due.is_none_or(|due| now >= due) {
                notes_may_have_changed = true;
                self.health_due = Some(now + interval.slow());
                self.check_health()?;
            }
        }
        if notes_may_have_changed {
            self.publish_reason(readings);
        }
        let due = self.schedule.due();
        Ok(self.links.demand.sleep_until(self.handover.due.map_or(due, |other| other.min(due))))
    }

    /// Stops or starts profiling if a user has taken or released the lock.
    pub fn follow_gate(&mut self, readings: &mut Readings) -> Result<()> {
        if self.handover.must_release() {
            self.record_last_profiling(readings);
        }
        let effect = self.handover.follow_gate(&mut *self.backend, &self.inventory.entities)?;
        if effect != GateEffect::Unchanged {
            let profiled = metrics::PROFILED_KINDS.map(metrics::profiled_time);
            let is_affected = |metric| metrics::is_released(metric) || profiled.contains(&metric);
            self.links.published.update(|publication| {
                readings.values.interrupt(is_affected, &mut publication.snapshot)
            });
        }
        if effect == GateEffect::Started {
            let has_sample = self.backend.costs().samples_at_profiling_start;
            readings.values.profiled_from = has_sample.then(|| self.backend.stamp());
            let wait = self.config.settings.interval.profiling().min(Duration::from_secs(1));
            self.schedule.want_totals(Instant::now() + wait);
        }
        Ok(())
    }

    /// Takes one more profiling sample, so that the profiling counters reach to the hand-over.
    fn record_last_profiling(&mut self, readings: &mut Readings) {
        self.samples.clear();
        self.backend.read_last_profiling(&self.inventory.entities, &mut self.samples);
        let at = Moment { now: Instant::now(), stamp: self.backend.stamp() };
        let published = &self.links.published;
        published.update(|publication| self.record(at, readings, &mut publication.snapshot));
    }

    /// A costly discovery waits for a whole round, unless some GPU is unreadable and may be back.
    fn is_discovery_due(&self, round: Round, now: Instant) -> bool {
        now >= self.discovery_due
            && (!self.backend.costs().is_discovery_costly
                || round == Round::All
                || !self.inventory.entities.iter().all(Entity::is_readable))
    }

    /// Brings the inventory and the watches up to date. Gives whether any entity has changed.
    fn discover(&mut self, readings: &mut Readings) -> Result<bool> {
        let mut inventory = self.backend.discover()?;
        let sysroot = &self.links.context.sysroot;
        let bound = || driver::gpu_addresses(sysroot).filter(|_| self.is_local);
        inventory.recognise_lost(&mut readings.known_gpus, bound);
        inventory.note_availability(|address, presence| match presence {
            _ if !self.is_local => presence,
            _ if driver::is_integrated(sysroot, address) => GpuPresence::Integrated,
            GpuPresence::Lost if driver::is_unbound(sysroot, address) => GpuPresence::Unbound,
            _ => presence,
        });
        let is_detached = |inventory: &GpuInventory| {
            inventory.entities.iter().any(|gpu| gpu.presence == GpuPresence::Detached)
        };
        if is_detached(&self.inventory) && !is_detached(&inventory) {
            return Err(BackendError::Reattached);
        }
        let has_changed = inventory.entities != self.inventory.entities;
        self.inventory = inventory;
        if has_changed {
            self.watch(readings)?;
        }
        self.publish_inventory(has_changed, readings);
        Ok(has_changed)
    }

    fn watch(&mut self, readings: &mut Readings) -> Result<()> {
        let entities = &self.inventory.entities;
        self.watch_notes = self.backend.watch(entities)?;
        self.handover.restart();
        self.local.pair(entities);
        let mig_identities = self.local.mig_identities(entities);
        *self.links.mig_identities.lock() = mig_identities;
        let is_paired = |id| self.local.paired(entities).any(|(_, gpu, _)| gpu.instance.id == id);
        readings.processes.keep_only(|id| self.config.settings.processes && is_paired(id));
        self.unsupported = UnsupportedFields::default();
        self.labels = FieldLabels::default();
        self.health_due = None;
        Ok(())
    }

    fn publish_inventory(&self, has_changed: bool, readings: &mut Readings) {
        let entities = &self.inventory.entities;
        let expires = Some(Instant::now() + self.config.settings.interval.on_demand_lifetime());
        let version = self.backend.version();
        self.links.published.update(|Publication { snapshot, .. }| {
            if has_changed {
                readings.restart(entities, snapshot);
                self.labels.publish_instances(entities, &self.config.selection, snapshot);
            }
            for (metric, instance, value) in &self.inventory.facts {
                snapshot.put(*metric, *instance, value.clone(), expires);
            }
            let mut count = readable(entities, EntityKind::Gpu).count() as u64;
            for (_, gpu, _) in self.silence.faults(entities) {
                snapshot.put(metrics::AVAILABLE, gpu.instance.id, false, expires);
                count -= 1;
            }
            snapshot.put(metrics::COUNT, Values::SINGULAR, count, expires);
            snapshot.put(metrics::ENGINE, Values::SINGULAR, self.engine.to_string(), None);
            if !version.is_empty() {
                snapshot.put(metrics::ENGINE_VERSION, Values::SINGULAR, version, None);
            }
            snapshot.put(metrics::CONNECTIONS, Values::SINGULAR, readings.connections, None);
        });
    }

    /// Makes all of a round's calls first, and then publishes their results at once.
    fn run_round(&mut self, due: &DueRound, readings: &mut Readings) -> Result<()> {
        let began = Instant::now();
        let xid_news = self.read_samples(due.round, began, readings)?;
        let has_listed = self.read_loads_and_processes(due, began, readings);
        let at = Moment { now: Instant::now(), stamp: self.backend.stamp() };
        self.handover.filter_samples(&mut self.samples, &self.inventory.entities, at.now);

        // Jobs are charged by their processes, so a change of those waits for a round of totals.
        let have_changed = readings.processes.have_changed();
        let must_wait = have_changed && due.round < Round::Totals;
        if must_wait {
            self.schedule.want_totals(at.now);
        }
        let interval = self.config.settings.interval;
        let published = self.links.published.clone();
        published.update(|Publication { snapshot, fresh_until, .. }| {
            self.record(at, readings, snapshot);
            let entities = &self.inventory.entities;
            readings.publish_gpus(entities, &self.config, due.round, xid_news, at.now, snapshot);
            if (has_listed || have_changed) && !must_wait {
                readings.processes.publish(at.now + interval.on_demand_lifetime(), snapshot);
            }
            readings.count_round(at.now - began, snapshot);
            self.unsupported.update(&self.samples, entities, snapshot);
            self.publish_labels(at.now, readings, snapshot);
            *fresh_until = Some(at.now + interval.lifetime(SampleRate::Fast));
        });
        self.links.demand.note_round(due.round, began, readings.loads.lag());
        Ok(())
    }

    /// Fills `samples` with the round's fields, looks for GPUs that have stopped answering, and
    /// counts the new XIDs.
    fn read_samples(
        &mut self,
        round: Round,
        began: Instant,
        readings: &mut Readings,
    ) -> Result<XidNews> {
        let Self { backend, samples, local, config, schedule, .. } = self;
        let (entities, interval) = (&self.inventory.entities, config.settings.interval);
        samples.clear();
        backend.read(entities, round, samples)?;
        let has_changed = self.silence.inspect(&mut **backend, local, samples, entities, began)?;
        if backend.costs().has_cache {
            uncached::replace_samples(
                &mut **backend,
                local,
                &config.selection,
                entities,
                round,
                schedule.is_jittered,
                samples,
            )?;
        }
        let news =
            self.xids.read(&mut **backend, entities, interval, &mut readings.xids, samples)?;
        if has_changed {
            self.publish_inventory(false, readings);
        }
        if has_changed || news == XidNews::Some {
            self.health_due = None;
        }
        Ok(news)
    }

    /// Gives whether any GPU's processes were listed.
    fn read_loads_and_processes(
        &mut self,
        due: &DueRound,
        began: Instant,
        readings: &mut Readings,
    ) -> bool {
        let Readings { loads, processes, values, .. } = readings;
        let entities = &self.inventory.entities;
        let settings = &self.config.settings;
        loads.observe(&self.samples, entities, due.is_tick);
        let has_listed = settings.processes
            && processes.list_where_due(
                self.local.paired(entities),
                due.round,
                &self.samples,
                values,
                self.links.demand.has_jobs(),
                &self.links.context.sysroot,
            );
        if due.round >= Round::Loads {
            self.schedule.ring_period = loads.integrate(
                entities,
                &self.local,
                settings.interval,
                began,
                |gpu| self.silence.is_silent(gpu),
                |gpu, device, span| {
                    if settings.processes { processes.attribute(gpu, device, span) } else { None }
                },
            );
        }
        has_listed
    }

    /// Serves the values of the fields in `samples`.
    fn record(&self, at: Moment, readings: &mut Readings, snapshot: &mut Snapshot) {
        let GpuConfig { settings, selection } = &*self.config;
        let lifetime = |field: &DcgmField| {
            if uncached::is_read_on_demand(&*self.backend, field) {
                settings.interval.on_demand_lifetime()
            } else {
                settings.interval.lifetime(field.rate)
            }
        };
        let entities = &self.inventory.entities;
        readings.values.record(&self.samples, entities, selection, lifetime, at, snapshot);
    }

    fn publish_labels(&mut self, now: Instant, readings: &Readings, snapshot: &mut Snapshot) {
        let entities = &self.inventory.entities;
        let selection = &self.config.selection;
        self.labels.update(&readings.values, entities, selection, now, snapshot);
        let sampled = readings.loads.sampled_gpus(entities);
        self.schedule.is_jittered = !sampled.is_empty();
        if self.labels.set_sampled(sampled) {
            self.labels.publish_instances(entities, selection, snapshot);
        }
    }

    fn check_health(&mut self) -> Result<()> {
        let entities = &self.inventory.entities;
        let mut incidents = self.backend.incidents(entities)?;
        let by_subsystem = self.engine != EngineChoice::Nvml;
        let without_message = incidents.iter().flatten().filter(|_| !by_subsystem);
        self.health_notes = Vec::from_iter(without_message.filter_map(|incident| {
            let gpu = &entities.get(incident.entity?)?.instance.name;
            Some(Note::remark(format!("{gpu} {}", incident.message)))
        }));
        if let Some(incidents) = &mut incidents {
            incidents.extend(self.silence.faults(entities).map(|(gpu, _, fault)| {
                Incident::of_gpu(gpu, FAILURE, format!("The GPU {}.", fault.description()))
            }));
        }
        let usage = self.backend.engine_usage()?;
        let expires = Instant::now() + self.config.settings.interval.lifetime(SampleRate::Slow);
        self.links.published.update(|Publication { snapshot, .. }| {
            if let Some(incidents) = incidents {
                health::publish(&incidents, by_subsystem, entities, expires, snapshot);
            }
            if let Some(bytes) = usage.memory_bytes {
                snapshot.put(metrics::ENGINE_MEMORY, Values::SINGULAR, bytes, Some(expires));
            }
            if let Some(percent) = usage.cpu_percent {
                snapshot.put(metrics::ENGINE_CPU, Values::SINGULAR, percent, Some(expires));
            }
        });
        Ok(())
    }

    fn publish_reason(&self, readings: &Readings) {
        let notes = self.notes(readings);
        let mut engine =
            format!("{} {}", self.engine, self.backend.version()).trim_end().to_owned();
        engine.extend(self.purpose.iter().map(|purpose| format!(", for {purpose}")));
        let health = reason::health(&self.inventory.entities, &engine, &notes);
        self.links.published.update(|publication| {
            reason::publish_skipped(&notes, &mut publication.snapshot);
            publication.health = health;
        });
    }

    /// Everything that is wrong, or that is not being collected.
    fn notes(&self, readings: &Readings) -> Vec<Note> {
        if self.silence.has_given_up() {
            return vec![Note::fault(BackendError::EngineGaveUp.to_string())];
        }
        let unread = self.inventory.entities.iter().filter_map(|gpu| {
            let text = format!("{} {}", gpu.instance.name, gpu.presence.description()?);
            Some(Note { text, is_fault: gpu.presence == GpuPresence::Lost })
        });
        let silent = self.silence.faults(&self.inventory.entities).map(|(_, gpu, fault)| {
            Note::fault(format!("{} {}", gpu.instance.name, fault.description()))
        });
        let mut notes: Vec<Note> = unread.chain(silent).chain(self.handover.fault()).collect();
        let lists =
            [&self.health_notes, &self.handover.notes, &self.connection_notes, &self.watch_notes];
        notes.extend(lists.into_iter().flatten().cloned().chain(self.backend.notes()));

        let unlisted = readings.processes.error().map(|error| error.to_string());
        let obstacle = self.local.obstacle();
        if let Some(cause) = obstacle.or(unlisted.as_deref())
            && self.config.settings.processes
        {
            notes.push(Note::remark(format!("no processes: {cause}")));
        }
        if self.schedule.is_jittered {
            let cause = obstacle.unwrap_or("the driver keeps no record of it");
            notes.push(Note::remark(format!("busy time is sampled: {cause}")));
        }
        let misread = self.backend.misread_fields();
        if obstacle.is_some() && !misread.is_empty() {
            let names = Vec::from_iter(misread.iter().copied().map(fields::describe)).join(", ");
            notes.push(Note::remark(format!("left out, since DCGM may misread them: {names}")));
        }
        notes
    }
}
