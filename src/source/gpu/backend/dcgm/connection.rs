//! A connection to an engine, and the decoding of what it sends.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::ffi::CString;

use super::abi::{self, DcgmFieldValue, EntityPair, RoomyAnswer, Versioned};
use super::constants::*;
use super::ffi::{self, Api, DcgmLibrary, ReadFrom};
use super::spawn::OwnEngine;
use crate::os::library::c_text;
use crate::source::gpu::backend::{BackendError, FieldReading, Result};
use crate::source::gpu::devices::inventory::Entity;
use crate::source::gpu::fields::entity_kind::EntityKind;
use crate::source::gpu::fields::id::*;
use crate::source::gpu::settings::EngineAddress;

const CONNECT_TIMEOUT_MS: u32 = 5000;

impl From<ffi::Error> for BackendError {
    fn from(error: ffi::Error) -> Self {
        Self::Broken(error.to_string())
    }
}

/// Separates the errors that end a session from those that only cost a feature.
pub fn non_fatal<T>(outcome: ffi::Result<T>) -> Result<ffi::Result<T>> {
    match outcome {
        Err(error) if error.is_fatal() => Err(error.into()),
        outcome => Ok(outcome),
    }
}

pub struct DcgmConnection {
    pub library: DcgmLibrary,
    pub engine: usize,
    pub engine_version: String,
    /// The engine's major and minor version.
    pub release: (u32, u32),
    /// The library's major and minor version, which decide the layout of structures. Layouts cannot
    /// be tried in turn, because some calls ignore the version word.
    pub library_release: (u32, u32),
    /// What a later library has answered in a layout that we do not know.
    pub unknown_layouts: RefCell<BTreeSet<&'static str>>,
    is_embedded: bool,
    buffer: Vec<DcgmFieldValue>,
    /// The engine that the agent has spawned, if any. It is stopped after the disconnection.
    pub own_engine: Option<OwnEngine>,
}

impl DcgmConnection {
    /// Without an address, starts an engine inside this process.
    pub fn open(library: DcgmLibrary, address: Option<&EngineAddress>) -> Result<Self> {
        library.api.init()?;
        let engine = attach(&library.api, address).inspect_err(|_| _ = library.api.shutdown())?;
        let mut connection = Self {
            library,
            engine,
            engine_version: String::new(),
            release: (0, 0),
            library_release: (0, 0),
            unknown_layouts: RefCell::default(),
            is_embedded: address.is_none(),
            buffer: Vec::new(),
            own_engine: None,
        };
        let ours = version(|info| connection.api().version(info))?;
        let theirs = version(|info| connection.api().engine_version(engine, info))?;
        connection.library_release = release(&ours);
        if !matches!(connection.library_release.0, 3 | 4) {
            return Err(BackendError::Broken(format!("libdcgm {ours} is neither version 3 nor 4")));
        }
        if connection.library_release.0 > release(&theirs).0 {
            let cure = "set gpu.library to the engine's own libdcgm";
            return Err(BackendError::Broken(format!(
                "libdcgm {ours} cannot read an engine {theirs}; {cure}"
            )));
        }
        (connection.release, connection.engine_version) = (release(&theirs), theirs);
        Ok(connection)
    }

    pub fn api(&self) -> &Api {
        &self.library.api
    }

    /// Asks for a structure whose layout depends on the release. `what` is its name in a note.
    pub fn ask_versioned<T: Versioned, R>(
        &self,
        what: &'static str,
        call: impl FnOnce(&Api, &mut RoomyAnswer) -> ffi::Result<()>,
        read: impl FnOnce(&T) -> R,
    ) -> Result<Option<R>> {
        if self.unknown_layouts.borrow().contains(what) {
            return Ok(None);
        }
        match non_fatal(RoomyAnswer::ask(|room| call(self.api(), room), read))? {
            Ok(None) | Err(ffi::Error { code: DCGM_ST_VER_MISMATCH, .. }) => {
                self.unknown_layouts.borrow_mut().insert(what);
                Ok(None)
            }
            outcome => Ok(outcome.ok().flatten()),
        }
    }

    /// The most entities in a group.
    pub fn max_entities(&self) -> usize {
        if self.release.0 < 4 { abi::MAX_ENTITIES_V1 } else { abi::MAX_ENTITIES }
    }

    /// The most values that one call brings.
    pub fn max_values(&self) -> usize {
        if self.release < (3, 3) { 256 } else { 1024 }
    }

    pub fn latest(
        &mut self,
        entities: &[EntityPair],
        fields: &[u16],
        from: ReadFrom,
    ) -> ffi::Result<&[DcgmFieldValue]> {
        self.library.latest(self.engine, entities, fields, from, &mut self.buffer)
    }

    /// Where in the inventory the entity with this name is.
    pub fn place(&self, pair: EntityPair, entities: &[Entity]) -> Option<usize> {
        entities.iter().position(|entity| self.pair(entity) == Some(pair))
    }

    /// DCGM's name for an entity, if this release has one.
    pub fn pair(&self, entity: &Entity) -> Option<EntityPair> {
        let link = |owner: u32| {
            let device_shift = match self.release {
                (..4, _) => 16,
                // DCGM 4.0 to 4.2 made the link's number so wide that the device's no longer fits.
                (4, ..3) => return None,
                _ => 24,
            };
            Some(EntityPair {
                group: DCGM_FE_LINK,
                id: owner | entity.number << 8 | entity.handle << device_shift,
            })
        };
        let group = match entity.kind {
            EntityKind::Gpu => DCGM_FE_GPU,
            EntityKind::GpuInstance => DCGM_FE_GPU_I,
            EntityKind::ComputeInstance => DCGM_FE_GPU_CI,
            EntityKind::Switch => DCGM_FE_SWITCH,
            EntityKind::Cpu => DCGM_FE_CPU,
            EntityKind::Core => DCGM_FE_CPU_CORE,
            EntityKind::Adapter => DCGM_FE_CONNECTX,
            EntityKind::Vgpu => DCGM_FE_VGPU,
            EntityKind::Link => return link(DCGM_FE_GPU),
            EntityKind::SwitchPort => return link(DCGM_FE_SWITCH),
            EntityKind::Pair | EntityKind::System => return None,
        };
        Some(EntityPair { group, id: entity.handle })
    }
}

/// The engine drops a client's groups and watches with its connection.
impl Drop for DcgmConnection {
    fn drop(&mut self) {
        let close = if self.is_embedded { Api::stop_embedded } else { Api::disconnect };
        let _ = close(self.api(), self.engine);
        let _ = self.api().shutdown();
    }
}

fn attach(api: &Api, address: Option<&EngineAddress>) -> ffi::Result<usize> {
    let Some(address) = address else {
        let mut params = abi::StartParams::blank();
        params.mode = DCGM_OPERATION_MODE_AUTO;
        return api.start_embedded(&mut params).map(|()| params.handle);
    };
    let (mut params, mut engine) = (abi::ConnectParams::blank(), 0);
    params.timeout_ms = CONNECT_TIMEOUT_MS;
    params.is_unix = matches!(address, EngineAddress::Unix(_)).into();
    let text = match address {
        EngineAddress::Unix(path) => path.display().to_string(),
        tcp => tcp.to_string(),
    };
    let text = CString::new(text).unwrap_or_default();
    api.connect(text.as_c_str().into(), &mut params, &mut engine).map(|()| engine)
}

fn version(ask: impl FnOnce(&mut abi::VersionInfo) -> ffi::Result<()>) -> ffi::Result<String> {
    let mut info = abi::VersionInfo::blank();
    ask(&mut info)?;
    let text = c_text(&info.text);
    Ok(text
        .split(';')
        .find_map(|item| item.strip_prefix("version:"))
        .unwrap_or_default()
        .to_owned())
}

fn release(version: &str) -> (u32, u32) {
    let mut numbers = version.split('.').map(|number| number.parse().unwrap_or(0));
    (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0))
}

pub fn integer(number: i64) -> FieldReading {
    match number {
        DCGM_INT64_NOT_SUPPORTED => FieldReading::Unsupported,
        DCGM_INT64_BLANK.. => FieldReading::Missing,
        // DCGM widens some 32-bit blanks. A counter that passes through them misses a sample.
        DCGM_INT32_BLANK..=DCGM_INT32_NOT_PERMISSIONED => FieldReading::Missing,
        _ => FieldReading::Value(number.into()),
    }
}

/// An error can come with a plausible 0, and a blank with a good status, so both are checked.
pub fn decode(value: &DcgmFieldValue) -> FieldReading {
    let word = *value.bytes.first_chunk().unwrap_or(&[0; 8]);
    match (value.status, value.kind as u8) {
        // For these two fields, DCGM overlooks NVML's "not supported" and passes on a zero.
        (DCGM_ST_OK, _)
            if word == [0; 8]
                && [DCGM_FI_DEV_MEMORY_TEMP_CELSIUS, DCGM_FI_DEV_BOARD_POWER_RAW_WATTS]
                    .contains(&value.field) =>
        {
            FieldReading::Unsupported
        }
        (DCGM_ST_NOT_SUPPORTED, _) => FieldReading::Unsupported,
        (DCGM_ST_OK, DCGM_FT_INT64 | DCGM_FT_TIMESTAMP) => integer(i64::from_ne_bytes(word)),
        (DCGM_ST_OK, DCGM_FT_DOUBLE) => match f64::from_ne_bytes(word) {
            number if number.abs() < DCGM_FP64_BLANK => FieldReading::Value(number.into()),
            blank if blank == DCGM_FP64_NOT_SUPPORTED => FieldReading::Unsupported,
            _ => FieldReading::Missing,
        },
        (DCGM_ST_OK, DCGM_FT_STRING) => match c_text(&value.bytes[..DCGM_MAX_STR_LENGTH]) {
            text if text == DCGM_STR_NOT_SUPPORTED => FieldReading::Unsupported,
            text if text.starts_with("<<<") || text.is_empty() => FieldReading::Missing,
            text => FieldReading::Value(text.into()),
        },
        _ => FieldReading::Missing,
    }
}
