//! Chooses an engine and connects to it.

use std::path::Path;

use super::dcgm::spawn::OwnEngine;
use super::dcgm::{DcgmBackend, DcgmLibrary, EngineHost, peer};
use super::nvml::{FieldNumbering, NvmlBackend};
use super::{Backend, BackendError, Result};
use crate::source::Note;
use crate::source::gpu::selection::GpuConfig;
use crate::source::gpu::settings::{EngineChoice, Settings};
use crate::source::nvml::{LoadError, Nvml};

pub struct Connected {
    pub backend: Box<dyn Backend>,
    /// What `auto` turned out to mean, or else what the config says.
    pub engine: EngineChoice,
    /// Whether its GPUs are this node's.
    pub is_local: bool,
    /// This node's NVML, for what an engine cannot give. The error says why it is not open.
    pub nvml: std::result::Result<Nvml, String>,
    /// The engines that `auto` skipped because something is wrong with them.
    pub notes: Vec<Note>,
    /// The engines that were already running when this one was chosen, by [`running_engines`].
    pub skipped_engines: Vec<peer::EnginePeer>,
}

impl From<LoadError> for BackendError {
    fn from(error: LoadError) -> Self {
        match error {
            LoadError::Missing(_) => Self::Absent(error.to_string()),
            LoadError::Unusable(cause) => Self::Broken(cause),
        }
    }
}

/// The engines to try, best first.
pub fn candidates(settings: &Settings) -> Vec<EngineChoice> {
    if settings.engine != EngineChoice::Auto {
        return vec![settings.engine.clone()];
    }
    let running = settings.search.iter().cloned().map(EngineChoice::Running);
    running.chain([EngineChoice::Spawn, EngineChoice::Embedded, EngineChoice::Nvml]).collect()
}

/// The trusted engines that listen where `auto` looks.
pub fn running_engines(settings: &Settings) -> Vec<peer::EnginePeer> {
    let search = settings.search.iter().filter(|_| settings.engine == EngineChoice::Auto);
    search.filter_map(|address| peer::verify_owner(address).ok()).collect()
}

pub fn connect(config: &GpuConfig, state_dir: Option<&Path>) -> Result<Connected> {
    let settings = &config.settings;
    let skipped_engines = running_engines(settings);
    let mut failures = Vec::new();
    for engine in candidates(settings) {
        let attempts = match engine {
            EngineChoice::Nvml => vec![settings.nvml_library()],
            _ => settings.dcgm_libraries(),
        };
        for library in attempts {
            match open(&engine, library, config, state_dir) {
                Ok(connected) => {
                    let broken =
                        failures.into_iter().filter(|f| matches!(f, BackendError::Broken(_)));
                    let notes =
                        broken.map(|cause| Note::remark(format!("skipped {cause}"))).collect();
                    return Ok(Connected { notes, skipped_engines, ..connected });
                }
                Err(failure) if !failures.contains(&failure) => failures.push(failure),
                Err(_) => {}
            }
        }
    }
    failures.sort_by_key(|failure| matches!(failure, BackendError::Absent(_)));
    let causes = Vec::from_iter(failures.iter().map(BackendError::to_string)).join("; ");
    Err(match failures.first() {
        Some(BackendError::Broken(_)) => BackendError::Broken(causes),
        _ => BackendError::Absent(causes),
    })
}

/// Connects to NVML whatever the config says, to stand in for an engine that has given up.
pub fn connect_to_nvml(config: &GpuConfig) -> Result<Connected> {
    open(&EngineChoice::Nvml, config.settings.nvml_library(), config, None)
}

fn open(
    engine: &EngineChoice,
    library: &str,
    config: &GpuConfig,
    state_dir: Option<&Path>,
) -> Result<Connected> {
    let GpuConfig { settings, selection } = config;
    let connected = |backend, is_local, nvml| Connected {
        backend,
        engine: engine.clone(),
        is_local,
        nvml,
        notes: Vec::new(),
        skipped_engines: Vec::new(),
    };
    if *engine == EngineChoice::Nvml {
        let nvml = Nvml::open(library)?;
        let backend = NvmlBackend::new(nvml.clone(), selection, settings.interval);
        return Ok(connected(Box::new(backend), true, Ok(nvml)));
    }
    let library = DcgmLibrary::load(library)?;
    let verified;
    let (host, is_local) = match engine {
        EngineChoice::Running(address) => {
            verified = peer::verify_owner(address).map_err(|failure| match settings.engine {
                EngineChoice::Auto => failure,
                // One that the config names is expected to run.
                _ => BackendError::Broken(failure.to_string()),
            })?;
            (EngineHost::Running(address, &verified), verified.is_local)
        }
        EngineChoice::Spawn => {
            (EngineHost::Own(OwnEngine::start(settings.hostengine(), state_dir)?), true)
        }
        _ => (EngineHost::Embedded, true),
    };
    let mut dcgm = DcgmBackend::open(library, host, config, state_dir)
        .map_err(|cause| BackendError::Broken(format!("{engine}: {cause}")))?;
    let nvml = match is_local {
        true => Nvml::open(settings.nvml_library()).map_err(|cause| cause.to_string()),
        false => Err("the engine is on another host".into()),
    };
    dcgm.driver_numbering = nvml.as_ref().ok().map(FieldNumbering::probe);
    Ok(connected(Box::new(dcgm), is_local, nvml))
}
