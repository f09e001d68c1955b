//! The profiling fields, and handing their hardware over.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use super::abi::{self, EntityPair, Versioned, filled};
use super::connection::{DcgmConnection, non_fatal};
use super::constants::DCGM_FE_LINK;
use super::ffi;
use super::watches::{ReadPlan, WatchSet, WatchTiming};
use crate::os::trust;
use crate::source::Note;
use crate::source::gpu::backend::{EnginePause, Profiling, Result};
use crate::source::gpu::devices::inventory::{Entity, readable};
use crate::source::gpu::fields;
use crate::source::gpu::fields::entity_kind::EntityKind;
use crate::source::gpu::fields::id::DCGM_FI_PROF_NVLINK_L0_TX_BYTES;
use crate::text;

const MARKER: &str = "gpu-paused";
/// The first of the per-link fields. A GPU that has it has them for its further links too.
const FIRST_LINK_FIELD: u16 = DCGM_FI_PROF_NVLINK_L0_TX_BYTES;

/// Whether the engine's pause is ours to end. A pause is not counted, cannot be queried and
/// outlives its caller, so ours is noted in a file that names the engine.
pub struct PauseRecord {
    file: Option<PathBuf>,
    engine: String,
}

/// The engine that this process has paused, for when the file cannot be written.
static PAUSED: parking_lot::Mutex<Option<String>> = parking_lot::Mutex::new(None);

impl PauseRecord {
    pub fn new(state_dir: Option<&Path>, engine: String) -> Self {
        Self { file: state_dir.map(|dir| dir.join(MARKER)), engine }
    }

    fn is_ours(&self) -> bool {
        let stored = self.trusted_file().and_then(|file| text::read_file(file).ok());
        [stored, PAUSED.lock().clone()].iter().flatten().any(|engine| *engine == self.engine)
    }

    fn set(&self, is_ours: bool) {
        *PAUSED.lock() = is_ours.then(|| self.engine.clone());
        let Some(file) = self.trusted_file() else { return };
        if !is_ours {
            let _ = fs::remove_file(file);
        } else if let Err(cause) = fs::write(file, &self.engine) {
            log::warn!("{}: {cause}; after a crash, run dcgmi profile --resume", file.display());
        }
    }

    fn trusted_file(&self) -> Option<&Path> {
        self.file
            .as_deref()
            .filter(|file| file.parent().is_some_and(|dir| trust::check(dir).is_ok()))
    }
}

pub struct Profiler {
    watch_set: WatchSet,
    pause: PauseRecord,
    /// Whether we may have had the hardware since the last hand-over.
    has_watched: bool,
    /// The fields that are watched on any GPU.
    pub fields: BTreeSet<u16>,
    /// Indexes in the inventory, and selected fields that they lack.
    pub lacking: Vec<(usize, u16)>,
}

impl Profiler {
    pub fn new(pause: PauseRecord) -> Self {
        Self {
            watch_set: WatchSet::default(),
            pause,
            has_watched: false,
            fields: BTreeSet::new(),
            lacking: Vec::new(),
        }
    }

    pub fn start(
        &mut self,
        connection: &DcgmConnection,
        plan: &ReadPlan,
        entities: &[Entity],
        timing: WatchTiming,
    ) -> Result<Profiling> {
        self.unwatch(connection)?;
        self.lacking.clear();
        let mut outcome = Profiling::default();
        if self.pause.is_ours() {
            match non_fatal(connection.api().resume(connection.engine))? {
                Err(error) if !error.is_unsupported() => {
                    outcome.notes.push(Note::fault(format!("profiling is still paused: {error}")));
                    return Ok(outcome);
                }
                _ => self.pause.set(false),
            }
        }
        // DCGM refuses a group of mixed models, and one GPU that cannot profile fails them all.
        let mut models: BTreeMap<String, Vec<usize>> = BTreeMap::new();
        for (index, gpu) in readable(entities, EntityKind::Gpu) {
            let model = gpu.label("model").and_then(|model| model.as_str()).unwrap_or("unknown");
            models.entry(model.to_owned()).or_default().push(index);
        }
        for (model, gpus) in models {
            match self.watch_model(connection, plan, entities, &gpus, timing)? {
                Ok(0) => {}
                Ok(_) => outcome.gpus.extend(gpus),
                Err(error) => {
                    let text = format!("no profiling on {model}: {error}");
                    outcome.notes.push(Note { text, is_fault: !error.is_unsupported() });
                }
            }
        }
        Ok(outcome)
    }

    pub fn stop(
        &mut self,
        connection: &DcgmConnection,
        pause: EnginePause,
    ) -> Result<Option<String>> {
        self.unwatch(connection)?;
        if pause == EnginePause::Request {
            // The pause is recorded before it is made. If the agent dies in between, the next one
            // resumes an engine that is not paused, which does no harm.
            let was_ours = self.pause.is_ours();
            self.pause.set(true);
            if let Err(error) = non_fatal(connection.api().pause(connection.engine))? {
                self.pause.set(was_ours);
                // With GPM there is nothing to pause. If we never profiled, we hold nothing.
                if self.has_watched && !error.is_unsupported() && !error.is_forbidden() {
                    return Ok(Some(error.to_string()));
                }
            }
        }
        self.has_watched = false;
        Ok(None)
    }

    pub fn unwatch(&mut self, connection: &DcgmConnection) -> Result<()> {
        self.fields.clear();
        self.watch_set.release(connection)
    }

    /// Gives the number of values that are now watched.
    fn watch_model(
        &mut self,
        connection: &DcgmConnection,
        plan: &ReadPlan,
        entities: &[Entity],
        gpus: &[usize],
        timing: WatchTiming,
    ) -> Result<ffi::Result<usize>> {
        let mut routes: Vec<_> = (plan.routes.iter())
            .filter(|(asked, to)| {
                fields::is_profiling(asked.1) && gpus.contains(&entities[to.0].device)
            })
            .collect();
        if routes.is_empty() {
            return Ok(Ok(0));
        }
        let supported = match non_fatal(supported_fields(connection, entities[gpus[0]].handle))? {
            Ok(supported) => supported,
            Err(error) => {
                self.lacking
                    .extend(routes.iter().map(|route| *route.1).filter(|_| error.is_unsupported()));
                return Ok(Err(error));
            }
        };
        let is_link = |pair: &EntityPair| pair.group == DCGM_FE_LINK;
        let has = |(pair, id): &(EntityPair, u16)| {
            supported.contains(if is_link(pair) { &FIRST_LINK_FIELD } else { id })
        };
        self.lacking.extend(routes.extract_if(.., |route| !has(route.0)).map(|route| *route.1));

        for of_links in [false, true] {
            let asked =
                routes.iter().map(|route| *route.0).filter(|(pair, _)| is_link(pair) == of_links);
            let (members, fields): (BTreeSet<EntityPair>, BTreeSet<u16>) = asked.unzip();
            let groups = self.watch_set.group(connection, &Vec::from_iter(members))?;
            for fields in Vec::from_iter(fields).chunks(abi::MAX_PROFILING_FIELDS) {
                if let Err(error) = self.watch_set.watch(connection, &groups, fields, timing)? {
                    return Ok(Err(error));
                }
                self.has_watched = true;
                self.fields.extend(fields);
            }
        }
        Ok(Ok(routes.len()))
    }
}

fn supported_fields(connection: &DcgmConnection, gpu: u32) -> ffi::Result<BTreeSet<u16>> {
    let mut answer = abi::MetricGroups::blank();
    answer.gpu = gpu;
    connection.api().metric_groups(connection.engine, &mut answer)?;
    let groups = filled(&answer.groups, answer.count).iter();
    Ok(groups.flat_map(|group| filled(&group.fields, group.count)).copied().collect())
}
