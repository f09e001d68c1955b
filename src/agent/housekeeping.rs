//! The housekeeping thread: reloads the config, runs the sources' timers, and tells the log and
//! `hwperf status` what has changed. Whatever touches a disk happens here, not on pmcd's thread.

use std::fs::File;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;

use super::namespace::NamespaceBuilder;
use super::status::Status;
use super::{AgentState, SOURCES, sys};
use crate::config::watch::ConfigWatch;
use crate::config::{Config, ConfigFile};
use crate::ids::IdMap;
use crate::lock::{Control, agent_file};
use crate::os::backoff::Backoff;
use crate::os::heap;
use crate::os::rate_limit::RateLimit;
use crate::os::signal;
use crate::os::waker::Waker;
use crate::privacy;
use crate::settings::Companions;
use crate::source::{Health, State};

pub const RELOAD: &[Signal] = &[Signal::SIGHUP];
pub const STOP: &[Signal] = &[Signal::SIGTERM, Signal::SIGINT];

/// At most 50 passes a second in the long run, whoever wakes it.
const PASS_COST: Duration = Duration::from_millis(20);
const RETRY: Duration = Duration::from_secs(5);
const LONGEST_RETRY: Duration = Duration::from_secs(60);

pub struct Housekeeping {
    pub(super) agent: Arc<AgentState>,
    pub lock: Control,
    pub ids: IdMap,
    pub builder: NamespaceBuilder,
    pub waker: Waker,
    pub file: ConfigFile,
    pub watch: ConfigWatch,
    /// Those of the config in effect.
    pub companions: Companions,
    /// The status that was last written, and the file that has it.
    pub written: Option<(Arc<File>, String)>,
}

impl Housekeeping {
    pub fn apply(&mut self, loaded: Result<Config, String>) {
        if let Ok(config) = &loaded {
            self.file.require_if_present();
            privacy::configure(config.privacy);
            self.lock.set_policy(config.lock_policy());
            self.watch.set_companions(&config.companions());
            self.companions = Companions::load(&config.companions(), &self.companions);
            self.agent.sources.configure(config, &self.companions);
        }
        // First, so that whoever sees the load counted also sees its names.
        self.builder.follow(&self.agent.sources, &self.agent.namespace);
        let mut state = self.agent.config.lock();
        state.loads += u64::from(loaded.is_ok());
        let error = loaded.err().unwrap_or_default();
        let earlier = std::mem::replace(&mut state.error, error.clone());
        drop(state);
        if error.is_empty() {
            log::info!("using the config in {}", self.file.path.display());
        } else if error != earlier {
            log::error!("{error}");
        }
        heap::release_free_memory();
    }

    pub fn run(mut self) {
        let mut passes = RateLimit::new(Duration::from_secs(2));
        let mut logged = Status::default();
        let mut retries = Backoff::new(RETRY, LONGEST_RETRY);
        let mut retry_at = self.companions.timed_out.then(|| Instant::now() + retries.next_wait());
        while !signal::take(STOP) {
            let now = Instant::now();
            let is_retry_due = retry_at.is_some_and(|due| now >= due);
            if self.watch.has_changed() | signal::take(RELOAD) | is_retry_due {
                if !is_retry_due {
                    retries.reset();
                }
                let loaded = self.file.load_trusted();
                // The error may be a transient one, such as a lack of descriptors.
                let has_failed = loaded.is_err();
                self.apply(loaded);
                retry_at =
                    (has_failed || self.companions.timed_out).then(|| now + retries.next_wait());
            }
            let tick = self.agent.tick();
            if self.builder.follow(&self.agent.sources, &self.agent.namespace) {
                heap::release_free_memory();
            }
            let status = Status::of(&self.agent);
            log_changes(&logged, &status);
            self.write(&status);
            logged = status;
            // These wait for the disk, so they come after the status.
            let saved = self.ids.save().and(self.builder.names.save());
            let is_unsaved = saved.inspect_err(|error| log::warn!("{error}")).is_err();

            let deadlines = [tick, retry_at, is_unsaved.then_some(now + RETRY)];
            let deadline =
                deadlines.into_iter().flatten().fold(self.watch.next_check, Instant::min);
            passes.spend(now, PASS_COST);
            std::thread::sleep(passes.ready_at(now) - now);
            self.waker.wait(self.watch.events(), deadline);
        }
        log::info!("stopping on a signal");
        self.agent.stop();
        sys::exit_now();
    }

    pub fn write(&mut self, status: &Status) {
        let Some(file) = self.agent.lock.lock().status_file.clone() else {
            self.written = None;
            return;
        };
        let line = serde_json::to_string(status).unwrap_or_default() + "\n";
        if !self.written.as_ref().is_some_and(|(f, l)| Arc::ptr_eq(f, &file) && *l == line) {
            self.written = agent_file::write(&file, &line).is_ok().then_some((file, line));
        }
    }
}

fn log_changes(before: &Status, now: &Status) {
    for (index, source) in now.sources.iter().enumerate() {
        let was = before.sources.get(index).map(|source| &source.health);
        let (name, state, reason) = (&source.name, source.health.state, &source.health.reason);
        let colon = if reason.is_empty() { "" } else { ": " };
        let is_hand_over =
            state == State::Released || was.is_some_and(|h| h.state == State::Released);
        // Jobs come and go all day, and only their faults belong in the log.
        let is_routine = |health: &Health| health.notes.iter().all(|note| !note.is_fault);
        if !SOURCES[index].is_hardware && is_routine(&source.health) && was.is_none_or(is_routine) {
            continue;
        }
        // Hand-overs have a target of their own, so that a storm cannot use up the log's room.
        let target = if is_hand_over { "hand-over" } else { "health" };
        match state {
            _ if was == Some(&source.health) => {}
            State::Failed => log::error!("{name} has failed{colon}{reason}"),
            _ => log::info!(target: target, "{name} is {}{colon}{reason}", state.name()),
        }
    }
    if now.lock_error != before.lock_error && !now.lock_error.is_empty() {
        log::warn!("lock: {}", now.lock_error);
    }
}
