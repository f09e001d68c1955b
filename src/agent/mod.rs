//! Owns the sources, applies the lock and reloads to them, and reports on itself.

pub mod daemon;
mod dispatch;
mod gaps;
mod housekeeping;
mod logging;
mod metrics;
mod namespace;
mod privilege;
pub mod retired;
mod sources;
pub mod status;
mod sys;

use std::error::Error;
use std::path::PathBuf;
use std::sync::{Arc, Once};
use std::time::Instant;

use parking_lot::Mutex;

use crate::config::watch::ConfigWatch;
use crate::config::{Config, ConfigFile};
use crate::ids::IdMap;
use crate::lock::{Control, LockPolicy, LockStats, Resource, Watcher, WatcherHooks};
use crate::os::sysroot::Sysroot;
use crate::os::waker::Waker;
use crate::os::{open_files, signal, thread};
use crate::privacy;
use crate::settings::Companions;
use crate::source::cuda::ProgramSocket;
use crate::source::{Context, Health, State};
use dispatch::Dispatcher;
use housekeeping::Housekeeping;
pub use namespace::fixed_catalog;
use namespace::{Exchange, NamespaceBuilder};
use retired::NamesFile;
pub use sources::SOURCES;
use sources::{SourceDef, Sources};

/// An agent that has opened what takes privilege to open, and has started nothing yet.
pub struct Agent {
    file: ConfigFile,
    watch: ConfigWatch,
    config: Result<Config, String>,
    sysroot: Sysroot,
    state_dir: Option<PathBuf>,
    lock: Control,
    watcher: Watcher,
    cuda_socket: Option<ProgramSocket>,
}

/// A running agent. Dropping it stops the sources.
pub struct RunningAgent(Arc<AgentState>);

/// What the agent's threads share.
struct AgentState {
    sources: Sources,
    namespace: Exchange,
    lock: Arc<Mutex<LockStats>>,
    config: Mutex<ConfigState>,
    /// A signal and the end of pmcd's pipe may both ask for a stop, and the process ends when either
    /// returns. So the second waits for the first.
    stopped: Once,
}

#[derive(Default)]
struct ConfigState {
    error: String,
    loads: u64,
}

impl Agent {
    /// The agent under pmcd, which answers for the lock and keeps state.
    fn for_pmcd(
        file: ConfigFile,
        sysroot: Sysroot,
        state_dir: Option<PathBuf>,
        uid: u32,
    ) -> std::io::Result<Self> {
        let watch = ConfigWatch::new(&file.path);
        let config = file.load_trusted();
        privacy::enforce(sysroot.clone());
        config.iter().for_each(|config| privacy::configure(config.privacy));
        let without_config = |_| LockPolicy::watching(Config::default().lockfiles());
        let lock = Control::new(config.as_ref().map_or_else(without_config, Config::lock_policy))?;
        let watcher = Watcher::for_agent(lock.clone(), uid);
        // The source tries again, and reports a failure.
        let traced = config.as_ref().ok().filter(|config| config.cuda.wants_socket(&sysroot));
        let cuda_socket =
            traced.and_then(|config| ProgramSocket::bind(&config.lockfiles()[0]).ok());
        Ok(Self { file, watch, config, sysroot, state_dir, lock, watcher, cuda_socket })
    }

    /// Whether a lockfile that is made later will have to be given to `lock.group`.
    fn has_lock_group(&self) -> bool {
        self.config.as_ref().is_ok_and(|config| config.lock_policy().group().is_some())
    }

    /// Starts an agent inside `hwperf`. It writes no file and never reloads, and it releases the
    /// counters to whoever locks one of `lockfiles`, though nobody waits for it to.
    pub fn start_in_tool(
        config: &Config,
        sysroot: Sysroot,
        lockfiles: Vec<PathBuf>,
    ) -> Result<RunningAgent, Box<dyn Error>> {
        open_files::raise_limit();
        let (lock, waker) = (Control::new(LockPolicy::watching(lockfiles))?, Waker::new()?);
        let watcher = Watcher::for_tool(lock.clone());
        let agent = assemble(sysroot, None, IdMap::default(), &lock, watcher, &waker)?;
        let companions = Companions::load(&config.companions(), &Companions::default());
        agent.sources.configure(config, &companions);
        let mut builder = NamespaceBuilder::new(NamesFile::default());
        builder.follow(&agent.sources, &agent.namespace);
        agent.config.lock().loads = 1;
        let running = RunningAgent(agent.clone());
        thread::spawn("housekeeping", move || {
            loop {
                let deadline = agent.tick();
                builder.follow(&agent.sources, &agent.namespace);
                waker.wait(None, deadline);
            }
        })?;
        Ok(running)
    }

    fn start(self) -> Result<RunningAgent, Box<dyn Error>> {
        let Self { file, watch, config, sysroot, state_dir, lock, watcher, cuda_socket } = self;
        let waker = Waker::new()?;
        signal::catch(&[housekeeping::RELOAD, housekeeping::STOP].concat(), &waker)?;
        let ids = state_dir.as_ref().map(|dir| IdMap::load(&dir.join("ids"))).unwrap_or_default();
        let names = state_dir.as_ref().map(|dir| NamesFile::load(dir.join("names")));
        let agent = assemble(sysroot, state_dir, ids.clone(), &lock, watcher, &waker)?;
        agent.sources.cuda.take_programs(cuda_socket);
        let mut housekeeping = Housekeeping {
            agent: agent.clone(),
            lock,
            ids,
            builder: NamespaceBuilder::new(names.unwrap_or_default()),
            waker,
            file,
            watch,
            companions: Companions::default(),
            written: None,
        };
        housekeeping.apply(config);
        // The status tells the next agent which holds to honour, should this one be killed at once.
        housekeeping.write(&status::Status::of(&agent));
        thread::spawn("housekeeping", move || housekeeping.run())?;
        Ok(RunningAgent(agent))
    }
}

/// Makes the sources and puts them under the lock.
fn assemble(
    sysroot: Sysroot,
    state_dir: Option<PathBuf>,
    ids: IdMap,
    lock: &Control,
    watcher: Watcher,
    waker: &Waker,
) -> std::io::Result<Arc<AgentState>> {
    let [cpu_gate, gpu_gate] = Resource::ALL.map(|resource| lock.gate(resource).clone());
    let context = Context { sysroot, state_dir, ids, cpu_gate, gpu_gate, wake: waker.callback() };
    let agent = Arc::new(AgentState {
        sources: Sources::new(&context),
        namespace: Exchange::new(waker.clone()),
        lock: lock.stats.clone(),
        config: Mutex::default(),
        stopped: Once::new(),
    });
    let (gated, asked, waker) = (agent.clone(), agent.clone(), waker.clone());
    watcher.start(WatcherHooks {
        on_gate: Box::new(move || gated.sources.iter().for_each(|source| source.lock_changed())),
        on_stats: Box::new(move || waker.wake()),
        job_of: Arc::new(move |pid| asked.sources.job_of(pid)),
    })?;
    Ok(agent)
}

impl AgentState {
    fn health(&self) -> impl Iterator<Item = (&'static SourceDef, Health)> {
        let other_agent = self.lock.lock().other_agent.clone();
        let config = self.config.lock();
        let reason = (config.loads == 0).then(|| format!("the config is bad: {}", config.error));
        SOURCES.iter().zip(self.sources.iter()).map(move |(row, source)| match &reason {
            Some(reason) => (row, Health::new(State::Off, reason)),
            None => match (source.health(), &other_agent) {
                (Health { state: State::Released, .. }, Some(cause)) => {
                    (row, Health::new(State::Failed, cause))
                }
                (health, _) => (row, health),
            },
        })
    }

    /// Runs the sources' timers, and says when the next is due.
    fn tick(&self) -> Option<Instant> {
        self.sources.iter().filter_map(|source| source.tick(Instant::now())).min()
    }

    fn stop(&self) {
        self.stopped.call_once(|| self.sources.stop());
    }
}

impl RunningAgent {
    pub fn dispatcher(&self) -> Dispatcher {
        Dispatcher::new(self.0.clone())
    }

    pub fn status(&self) -> status::Status {
        status::Status::of(&self.0)
    }
}

impl Drop for RunningAgent {
    fn drop(&mut self) {
        self.0.stop();
    }
}
