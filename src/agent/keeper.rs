//! The housekeeping thread: reloads the config, runs the sources' timers, and tells the log and
//! `hwperf status` what has changed. Whatever touches a disk happens here, not on pmcd's thread.

use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use super::names::Names;
use super::status::Status;
use super::sys;
use super::vitals::Vitals;
use crate::bell::Bell;
use crate::budget::Budget;
use crate::config::watch::Watch;
use crate::config::{Config, ConfigFile};
use crate::ids::IdMap;
use crate::lock::Control;
use crate::source::State;

/// At most 50 passes a second in the long run, whoever rings.
const PASS_COST: Duration = Duration::from_millis(20);
const RETRY: Duration = Duration::from_secs(5);
const LONGEST_RETRY: Duration = Duration::from_secs(60);

pub struct Keeper {
    pub vitals: Vitals,
    pub lock: Control,
    pub ids: IdMap,
    pub names: Names,
    pub bell: Bell,
    pub file: ConfigFile,
    pub watch: Watch,
}

impl Keeper {
    pub fn apply(&mut self, loaded: Result<Config, String>) {
        match loaded {
            Ok(config) => {
                self.file.require_if_present();
                self.lock.set_paths(config.lockfiles());
                self.watch.set_companions(config.companions());
                self.vitals.sources.configure(&config);
                let mut state = self.vitals.config.lock();
                state.error.clear();
                state.loads += 1;
                drop(state);
                log::info!("using the config in {}", self.file.path.display());
            }
            Err(error) => {
                if error != self.vitals.config.lock().error {
                    log::error!("{error}");
                }
                self.vitals.config.lock().error = error;
            }
        }
    }

    pub fn run(mut self) {
        let mut passes = Budget::new(Duration::from_secs(2));
        let mut logged = Status::default();
        let mut written = None;
        // The error may be a passing one, such as a lack of descriptors.
        let (mut retry_config_at, mut config_wait) = (None, RETRY);
        while !sys::is_stop_requested() {
            let now = Instant::now();
            let is_retry_due = retry_config_at.is_some_and(|due| now >= due);
            if self.watch.has_changed() | sys::take_reload_request() | is_retry_due {
                let loaded = self.file.load_trusted();
                config_wait = if is_retry_due { LONGEST_RETRY.min(config_wait * 2) } else { RETRY };
                retry_config_at = loaded.is_err().then_some(now + config_wait);
                self.apply(loaded);
                sys::release_free_memory();
            }
            let tick = self.vitals.sources.tick();
            let unsaved = self
                .ids
                .save()
                .and(self.names.save())
                .inspect_err(|error| log::warn!("{error}"))
                .is_err();
            let status = Status::of(&self.vitals);
            log_changes(&logged, &status);
            self.write(&status, &mut written);
            logged = status;

            let deadlines = [tick, retry_config_at, unsaved.then_some(now + RETRY)];
            let deadline =
                deadlines.into_iter().flatten().fold(self.watch.next_check, Instant::min);
            passes.spend(now, PASS_COST);
            std::thread::sleep(passes.ready_at(now) - now);
            self.bell.wait(self.watch.events(), deadline);
        }
        log::info!("stopping on a signal");
        self.vitals.sources.stop();
        sys::exit_now();
    }

    /// Writes in place: the file's inode carries the acknowledgements.
    fn write(
        &self,
        status: &Status,
        written: &mut Option<(std::sync::Arc<std::fs::File>, String)>,
    ) {
        let Some(file) = self.vitals.lock.lock().status_file.clone() else {
            return *written = None;
        };
        let line = serde_json::to_string(status).unwrap_or_default() + "\n";
        if !written.as_ref().is_some_and(|(f, l)| std::sync::Arc::ptr_eq(f, &file) && *l == line) {
            let outcome = file
                .write_all_at(line.as_bytes(), 0)
                .and_then(|()| file.set_len(line.len() as u64));
            *written = outcome.is_ok().then_some((file, line));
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
        // Three places, so that a storm of hand-overs cannot use up the log's room for faults.
        match state {
            _ if was == Some(&source.health) => {}
            State::Failed => log::error!("{name} has failed{colon}{reason}"),
            _ if is_hand_over => log::info!("{name} is {}{colon}{reason}", state.name()),
            _ => log::info!("{name} is {}{colon}{reason}", state.name()),
        }
    }
    if now.lock_error != before.lock_error && !now.lock_error.is_empty() {
        log::warn!("lock: {}", now.lock_error);
    }
}

/// The housekeeping of an agent that has no files.
pub fn only_tick(sources: &super::Sources, bell: &Bell) {
    loop {
        bell.wait(None, sources.tick().unwrap_or_else(|| Instant::now() + RETRY));
    }
}
