//! Owns the sources, applies the lock and reloads to them, and reports on itself.

pub mod daemon;
mod keeper;
mod logging;
pub mod names;
mod privilege;
mod reader;
mod sources;
pub mod status;
mod sys;
mod vitals;

use std::error::Error;
use std::path::PathBuf;

use crate::bell::Bell;
use crate::config::watch::Watch;
use crate::config::{Config, ConfigFile};
use crate::ids::IdMap;
use crate::lock::{Control, Kind, Watcher};
use crate::source::Context;
use crate::sysroot::Sysroot;
use keeper::Keeper;
use names::Names;
pub use reader::{Reader, fixed_catalog};
use sources::Sources;
use vitals::Vitals;

/// An agent that has opened what takes privilege to open, and has started nothing yet.
pub struct Agent {
    file: ConfigFile,
    watch: Watch,
    config: Result<Config, String>,
    sysroot: Sysroot,
    state_dir: Option<PathBuf>,
    lock: Control,
    watcher: Watcher,
}

/// A running agent. Dropping it stops the sources.
pub struct Running(Vitals, Names);

impl Agent {
    /// The agent under pmcd, which answers for the lock and keeps state.
    fn for_pmcd(
        file: ConfigFile,
        sysroot: Sysroot,
        state_dir: Option<PathBuf>,
    ) -> std::io::Result<Self> {
        let watch = Watch::new(&file.path);
        let config = file.load_trusted();
        let lock = Control::new(config.as_ref().unwrap_or(&Config::default()).lockfiles())?;
        let watcher = Watcher::open(lock.clone(), true);
        Ok(Self { file, watch, config, sysroot, state_dir, lock, watcher })
    }

    /// Starts an agent inside `hwperf`. It writes no file and never reloads, and it lets go for
    /// whoever locks one of `lockfiles`, though nobody waits for it to.
    pub fn start_in_tool(
        config: &Config,
        sysroot: Sysroot,
        lockfiles: Vec<PathBuf>,
    ) -> Result<Running, Box<dyn Error>> {
        privilege::raise_descriptor_limit();
        let (lock, bell) = (Control::new(lockfiles)?, Bell::new()?);
        let watcher = Watcher::open(lock.clone(), false);
        let vitals = assemble(sysroot, None, IdMap::default(), &lock, watcher, &bell)?;
        vitals.sources.configure(config);
        vitals.config.lock().loads = 1;
        let sources = vitals.sources.clone();
        crate::vital::spawn("keeper", move || keeper::only_tick(&sources, &bell))?;
        Ok(Running(vitals, Names::default()))
    }

    fn start(self) -> Result<Running, Box<dyn Error>> {
        let Self { file, watch, config, sysroot, state_dir, lock, watcher } = self;
        let bell = Bell::new()?;
        sys::catch_signals(bell.clone())?;
        let ids = state_dir.as_ref().map(|dir| IdMap::load(&dir.join("ids"))).unwrap_or_default();
        let names = state_dir.as_ref().map(|dir| Names::load(dir.join("names"), bell.clone()));
        let names = names.unwrap_or_default();
        let vitals = assemble(sysroot, state_dir, ids.clone(), &lock, watcher, &bell)?;
        let mut keeper =
            Keeper { vitals: vitals.clone(), lock, ids, names: names.clone(), bell, file, watch };
        keeper.apply(config);
        crate::vital::spawn("keeper", move || keeper.run())?;
        Ok(Running(vitals, names))
    }
}

/// Makes the sources and puts them under the lock.
fn assemble(
    sysroot: Sysroot,
    state_dir: Option<PathBuf>,
    ids: IdMap,
    lock: &Control,
    watcher: Watcher,
    bell: &Bell,
) -> std::io::Result<Vitals> {
    let [cpu_gate, gpu_gate] = Kind::ALL.map(|kind| lock.gate(kind).clone());
    let context = Context { sysroot, state_dir, ids, cpu_gate, gpu_gate, wake: bell.ringer() };
    let sources = Sources::new(&context);
    let (gated, bell) = (sources.clone(), bell.clone());
    watcher.start(Box::new(move || gated.lock_changed()), Box::new(move || bell.ring()))?;
    Ok(Vitals { sources, lock: lock.record.clone(), config: Default::default() })
}

impl Running {
    pub fn reader(&self) -> Reader {
        Reader::new(self.0.clone(), self.1.clone())
    }

    pub fn status(&self) -> status::Status {
        status::Status::of(&self.0)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.0.sources.stop();
    }
}
