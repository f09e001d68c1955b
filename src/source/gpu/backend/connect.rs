//! Chooses an engine and connects to it.

use std::cell::LazyCell;
use std::path::Path;

use super::dcgm::spawn::OwnEngine;
use super::dcgm::{DcgmBackend, DcgmLibrary, EngineHost, peer};
use super::nvml::{FieldNumbering, NvmlBackend};
use super::{Backend, BackendError, Result, needs};
use crate::os::sysroot::Sysroot;
use crate::source::gpu::selection::{GpuConfig, Selection};
use crate::source::gpu::settings::{EngineChoice, Settings};
use crate::source::nvml::{LoadError, Nvml};
use crate::source::{Context, Note};

pub struct Connected {
    pub backend: Box<dyn Backend>,
    /// What `auto` turned out to mean, or else what the config says.
    pub engine: EngineChoice,
    /// What `auto` has started an engine for.
    pub purpose: Option<String>,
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

/// The running engines to try to join, best first.
pub fn shared_candidates(settings: &Settings) -> Vec<EngineChoice> {
    match &settings.engine {
        EngineChoice::Auto => settings.search.iter().cloned().map(EngineChoice::Running).collect(),
        running @ EngineChoice::Running(_) => vec![running.clone()],
        _ => Vec::new(),
    }
}

/// What to try where no running engine is joined.
pub struct OwnCandidates {
    /// The best comes first.
    pub engines: Vec<EngineChoice>,
    /// What `auto` needs DCGM for, if it does.
    pub purpose: Option<String>,
    /// The NVML that was asked. It is kept until an engine is open, since without persistence mode
    /// the driver would shut the GPUs down in between.
    _nvml: Option<Nvml>,
}

impl OwnCandidates {
    pub fn new(settings: &Settings, selection: &Selection, sysroot: &Sysroot) -> Self {
        use EngineChoice::{Auto, Embedded, Running, Spawn};
        let nvml = (settings.engine == Auto).then(|| Nvml::open(settings.nvml_library()).ok());
        let purpose = (nvml.as_ref())
            .and_then(|nvml| needs::engine_purpose(settings, selection, sysroot, nvml.as_ref()));
        let engines = match &settings.engine {
            Auto if purpose.is_some() => vec![Spawn, Embedded, EngineChoice::Nvml],
            Auto => vec![EngineChoice::Nvml, Spawn, Embedded],
            Running(_) => Vec::new(),
            named => vec![named.clone()],
        };
        Self { engines, purpose, _nvml: nvml.flatten() }
    }
}

/// The trusted engines that listen where `auto` looks.
pub fn running_engines(settings: &Settings) -> Vec<peer::EnginePeer> {
    let search = settings.search.iter().filter(|_| settings.engine == EngineChoice::Auto);
    search.filter_map(|address| peer::verify_owner(address).ok()).collect()
}

/// With `only_shared`, opens the GPUs only if there is a running engine to join.
pub fn connect(config: &GpuConfig, context: &Context, only_shared: bool) -> Result<Connected> {
    let GpuConfig { settings, selection } = config;
    let skipped_engines = running_engines(settings);
    let own = LazyCell::new(|| OwnCandidates::new(settings, selection, &context.sysroot));
    let own_engines =
        (!only_shared).then_some(&own).into_iter().flat_map(|own| own.engines.clone());
    let mut failures = Vec::new();
    for engine in shared_candidates(settings).into_iter().chain(own_engines) {
        let attempts = match engine {
            EngineChoice::Nvml => vec![settings.nvml_library()],
            _ => settings.dcgm_libraries(),
        };
        for library in attempts {
            match open(&engine, library, config, context.state_dir.as_deref()) {
                Ok(connected) => {
                    let broken =
                        failures.into_iter().filter(|f| matches!(f, BackendError::Broken(_)));
                    let notes =
                        broken.map(|cause| Note::remark(format!("skipped {cause}"))).collect();
                    let is_started = matches!(engine, EngineChoice::Spawn | EngineChoice::Embedded);
                    let purpose = is_started.then(|| own.purpose.clone()).flatten();
                    return Ok(Connected { notes, skipped_engines, purpose, ..connected });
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
    let settings = &config.settings;
    let connected = |backend, is_local, nvml| Connected {
        backend,
        engine: engine.clone(),
        purpose: None,
        is_local,
        nvml,
        notes: Vec::new(),
        skipped_engines: Vec::new(),
    };
    if *engine == EngineChoice::Nvml {
        let nvml = Nvml::open(library)?;
        let backend = NvmlBackend::new(nvml.clone(), config);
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
