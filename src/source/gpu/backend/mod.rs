//! What the worker needs of DCGM or NVML. Both speak in DCGM's field ids and units.

pub mod connect;
pub mod dcgm;
pub mod local;
pub mod needs;
pub mod nvml;
pub mod silence;
pub mod uncached;

use std::time::{SystemTime, UNIX_EPOCH};

use super::devices::inventory::{Entity, GpuInventory};
use super::fields::round::Round;
use crate::metric::Value;
use crate::source::Note;

pub const FELL_OFF_BUS: u64 = 79;
pub const GSP_TIMEOUT: u64 = 119;
const GSP_ERROR: u64 = 120;
/// The XIDs that are reported many times over: in the kernel log, and for each of a GPU's channels.
pub const FATAL_XIDS: [u64; 3] = [FELL_OFF_BUS, GSP_TIMEOUT, GSP_ERROR];

/// Why a session has to end, or could not begin.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum BackendError {
    /// The node lacks something, which is no fault.
    #[error("{0}")]
    Absent(String),
    #[error("{0}")]
    Broken(String),
    /// The engine has stopped calling the driver, for all GPUs and for good.
    #[error("DCGM has stopped reading all GPUs, as it does after an XID 119")]
    EngineGaveUp,
    /// The engine has attached to the driver again, which may have been upgraded meanwhile.
    #[error("DCGM has attached its GPUs again")]
    Reattached,
}

pub type Result<T> = std::result::Result<T, BackendError>;

#[derive(Clone, Debug, PartialEq)]
pub enum FieldReading {
    Value(Value),
    Missing,
    Unsupported,
}

#[derive(Clone, Debug, PartialEq)]
pub struct FieldSample {
    /// An index in the list that was given to [`Backend::watch`].
    pub entity: usize,
    pub field: u16,
    /// When the sample was taken, in microseconds of [`Backend::stamp`].
    pub stamp: i64,
    pub reading: FieldReading,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Xid {
    pub entity: usize,
    pub code: u64,
    pub stamp: i64,
    /// Whether the code is a guess, because the driver's event named none. A report that does name
    /// a code is preferred.
    pub is_inferred: bool,
}

/// The severities of an [`Incident`], which are also the values of `hwperf.gpu.health`.
pub const WARNING: u32 = 1;
pub const FAILURE: u32 = 2;

#[derive(Clone, Debug, PartialEq)]
pub struct Incident {
    /// An index in the inventory, or `None` if the incident concerns the whole node.
    pub entity: Option<usize>,
    /// One of DCGM's `DCGM_HEALTH_WATCH` bits.
    pub system: u32,
    pub severity: u32,
    pub code: u32,
    pub message: String,
}

impl Incident {
    /// An incident that the agent has found itself, and that DCGM has no code for.
    pub fn of_gpu(gpu: usize, severity: u32, message: impl Into<String>) -> Self {
        Self { entity: Some(gpu), system: 0, severity, code: 0, message: message.into() }
    }
}

#[derive(Debug, Default)]
pub struct Profiling {
    /// The GPUs that should now deliver profiling fields at every interval.
    pub gpus: Vec<usize>,
    pub notes: Vec<Note>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct EngineUsage {
    pub memory_bytes: Option<u64>,
    pub cpu_percent: Option<f64>,
}

/// Whether to pause the profiling of the engine's other clients too.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum EnginePause {
    Request,
    Skip,
}

/// What a backend caches and what it finds costly, by which a session plans its rounds.
#[derive(Clone, Copy)]
pub struct Costs {
    /// Whether an engine samples the GPUs by itself, so that a read only copies its cache. Without
    /// a cache each field takes a call to the driver, and is read only in the rounds that need it.
    pub has_cache: bool,
    /// Whether discovery is so costly that it waits for a whole round. A lost GPU must then show
    /// through [`Backend::needs_discovery`].
    pub is_discovery_costly: bool,
    /// Whether starting to profile takes a first sample, so that the first values that are read
    /// cover the time since then.
    pub samples_at_profiling_start: bool,
}

/// A source of GPU readings. Every method may block for as long as the driver likes.
pub trait Backend {
    fn costs(&self) -> Costs;

    fn version(&self) -> &str;

    fn discover(&mut self) -> Result<GpuInventory>;

    /// Whether a GPU has just been lost, or MIG's handles may mean other instances now.
    fn needs_discovery(&mut self) -> Result<bool>;

    /// Starts sampling all but the profiling fields of these entities, and stops all else.
    fn watch(&mut self, entities: &[Entity]) -> Result<Vec<Note>>;

    /// Resumes an engine that the agent has paused, and watches the profiling fields afresh.
    fn start_profiling(&mut self, entities: &[Entity]) -> Result<Profiling>;

    /// Stops our profiling. Gives the cause if the hardware could not be released.
    fn stop_profiling(&mut self, pause: EnginePause) -> Result<Option<String>>;

    /// Appends the latest samples. Fields that belong to a larger round may be left out.
    fn read(
        &mut self,
        entities: &[Entity],
        round: Round,
        samples: &mut Vec<FieldSample>,
    ) -> Result<()>;

    /// Appends the profiling values for the time since the last round, if the backend can take a
    /// sample on request.
    fn read_last_profiling(&mut self, _entities: &[Entity], _samples: &mut Vec<FieldSample>) {}

    /// Replaces the samples of these GPU fields with the driver's values of this moment.
    fn refresh(&mut self, _fields: &[u16], _samples: &mut Vec<FieldSample>) -> Result<()> {
        Ok(())
    }

    /// The selected fields that this backend would get wrong, and so does not read.
    fn misread_fields(&self) -> &[u16] {
        &[]
    }

    /// Whether the engine is in the state of [`BackendError::EngineGaveUp`]. It is asked only when
    /// no GPU has a value.
    fn has_given_up(&mut self) -> Result<bool> {
        Ok(false)
    }

    /// The present time in microseconds, on the clock that stamps this backend's samples.
    fn stamp(&self) -> i64 {
        stamp_now()
    }

    /// Notes on what the backend has turned out to be unable to read.
    fn notes(&self) -> Vec<Note> {
        Vec::new()
    }

    /// The XID errors after `since` that no earlier call has given. `None` if the backend has no
    /// way to learn of XIDs.
    fn xids(&mut self, entities: &[Entity], since: i64) -> Result<Option<Vec<Xid>>>;

    /// Takes an XID that has been counted for the GPU with this index in the inventory, for the
    /// backend to judge its health by.
    fn note_xid(&mut self, _gpu: usize, _code: u64) {}

    /// The current health incidents, or `None` if health is not being checked.
    fn incidents(&mut self, _entities: &[Entity]) -> Result<Option<Vec<Incident>>> {
        Ok(None)
    }

    /// The memory and CPU time that the engine's process uses.
    fn engine_usage(&mut self) -> Result<EngineUsage> {
        Ok(EngineUsage::default())
    }
}

/// The time as DCGM and NVML stamp it.
pub fn stamp_now() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_micros() as i64)
}
