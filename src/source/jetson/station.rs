//! What the source shares with its threads: orders one way, and readings the other.

use std::io;
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::Instant;

use parking_lot::{Condvar, Mutex};

use super::Settings;
use super::context_trace::ContextTrace;
use super::ledger::Ledger;
use super::read::{Nodes, Watchdog};
use super::thor::Thor;
use crate::metric::Indom;
use crate::source::Context;
use crate::source::snapshot::Snapshot;

/// No mutex here is held during I/O.
pub struct Station {
    pub context: Context,
    pub nodes: Nodes,
    pub watchdog: Watchdog,
    pub ledger: Mutex<Ledger>,
    pub context_trace: OnceLock<ContextTrace>,
    pub thor: OnceLock<io::Result<Thor>>,
    /// From the sampler.
    pub board: Mutex<Bulletin>,
    /// From the job trace.
    pub jobs: Mutex<Bulletin>,
    /// `None` once the agent is ending.
    settings: Mutex<Option<Arc<Settings>>>,
    settings_changed: Condvar,
}

#[derive(Default)]
pub struct Bulletin {
    pub snapshot: Snapshot,
    /// What is missing and why, a clause each.
    pub trouble: Vec<String>,
}

impl Bulletin {
    pub fn withdraw(&mut self, indoms: &[Indom]) {
        self.snapshot.retain(|_, _| false);
        indoms.iter().for_each(|indom| self.snapshot.set_instances(*indom, Vec::new()));
        self.trouble.clear();
    }
}

impl Station {
    pub fn new(context: Context, settings: &Settings) -> io::Result<Self> {
        Ok(Self {
            context,
            nodes: Nodes::default(),
            watchdog: Watchdog::new()?,
            ledger: Mutex::default(),
            context_trace: OnceLock::new(),
            thor: OnceLock::new(),
            board: Mutex::default(),
            jobs: Mutex::default(),
            settings: Mutex::new(Some(Arc::new(settings.clone()))),
            settings_changed: Condvar::new(),
        })
    }

    pub fn spawn(
        self: &Arc<Self>,
        name: &str,
        work: impl FnOnce(&Arc<Self>) + Send + 'static,
    ) -> io::Result<JoinHandle<()>> {
        let station = self.clone();
        std::thread::Builder::new().name(name.into()).spawn(move || work(&station))
    }

    /// Gives the threads new settings, or with `None` tells them to end.
    pub fn order(&self, settings: Option<&Settings>) {
        *self.settings.lock() = settings.cloned().map(Arc::new);
        self.settings_changed.notify_all();
    }

    pub fn orders(&self) -> Orders<'_> {
        Orders { station: self, seen: None }
    }

    /// Edits a bulletin, and tells the agent if the source's health has changed by it.
    pub fn post(&self, bulletin: &Mutex<Bulletin>, edit: impl FnOnce(&mut Bulletin)) {
        let mut bulletin = bulletin.lock();
        let before = bulletin.trouble.clone();
        edit(&mut bulletin);
        let changed = bulletin.trouble != before;
        drop(bulletin);
        if changed {
            (self.context.wake)();
        }
    }
}

/// One thread's view of the settings.
pub struct Orders<'a> {
    station: &'a Station,
    seen: Option<Arc<Settings>>,
}

impl Orders<'_> {
    /// `None` means that the thread is to end.
    pub fn current(&mut self) -> Option<Arc<Settings>> {
        self.seen.clone_from(&self.station.settings.lock());
        self.seen.clone()
    }

    /// Sleeps until `deadline`, or until [`Self::current`] has something new.
    pub fn wait(&self, deadline: Option<Instant>) {
        let (mut settings, changed) =
            (self.station.settings.lock(), &self.station.settings_changed);
        let is_old = |settings: &mut Option<_>| *settings == self.seen;
        match deadline {
            Some(deadline) => drop(changed.wait_while_until(&mut settings, is_old, deadline)),
            None => changed.wait_while(&mut settings, is_old),
        }
    }
}
