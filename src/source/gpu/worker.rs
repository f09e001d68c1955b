//! The thread that makes every call to DCGM and NVML, and reconnects when they fail.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::backend::BackendError;
use super::backend::connect::{connect, connect_to_nvml, running_engines};
use super::backend::dcgm::peer::{self, EnginePeer};
use super::devices::suspend::SuspendWatch;
use super::metrics;
use super::readings::Readings;
use super::readings::reason;
use super::selection::GpuConfig;
use super::session::{GpuLinks, GpuSession};
use super::settings::{EngineChoice, Interval, Settings};
use crate::metric::MetricId;
use crate::os::backoff::Backoff;
use crate::source::{Health, Inbox, Note, State, Worker};

const FIRST_RETRY: Duration = Duration::from_millis(250);
pub const LONGEST_RETRY: Duration = Duration::from_secs(60);
/// Beyond this, connecting and the first discovery count as stuck.
pub const START_LIMIT: Duration = Duration::from_secs(150);
/// An engine that has given up is tried again after this, when the XID may have left the kernel
/// log.
const GIVEN_UP_RETRY: Duration = Duration::from_secs(3600);
const SUSPENDED: &str = "the GPU is idle, and is not read so that it can suspend";

/// The worker thread, which is idle while its config is `None`.
pub type GpuWorker = Worker<Option<Arc<GpuConfig>>>;

pub fn spawn(links: GpuLinks) -> io::Result<GpuWorker> {
    Worker::spawn("gpu", None, |inbox| SessionLoop::new(links).run(&inbox))
}

/// An engine that NVML stands in for.
struct GivenUpEngine {
    engine: EngineChoice,
    peer: Option<EnginePeer>,
    since: Instant,
}

impl GivenUpEngine {
    fn new(engine: &EngineChoice) -> Self {
        Self { engine: engine.clone(), peer: peer_of(engine), since: Instant::now() }
    }

    /// Whether NVML should stand in no longer. That includes an engine that has been stopped, as it
    /// is before a reset.
    fn is_over(&self) -> bool {
        self.since.elapsed() > GIVEN_UP_RETRY || peer_of(&self.engine) != self.peer
    }
}

fn peer_of(engine: &EngineChoice) -> Option<EnginePeer> {
    let EngineChoice::Running(address) = engine else { return None };
    peer::verify_owner(address).ok()
}

struct SessionLoop {
    links: GpuLinks,
    readings: Readings,
    session: Option<GpuSession>,
    connected_at: Instant,
    retry_due: Instant,
    retries: Backoff,
    /// When to look again for a running engine to join.
    search_due: Instant,
    /// The engines that were running when the session began, and that could not be joined.
    skipped_engines: Vec<EnginePeer>,
    given_up: Option<GivenUpEngine>,
    /// When `auto` last had a shared engine. An admin stops that in order to reset a GPU or to
    /// unload the driver, so for a while nothing else is opened in its place.
    shared_at: Option<Instant>,
    /// This is made when it is first needed. It stays `None` if the config names a running engine,
    /// which keeps the GPUs awake in any case.
    suspend: Option<SuspendWatch>,
}

impl SessionLoop {
    fn new(links: GpuLinks) -> Self {
        let now = Instant::now();
        Self {
            links,
            readings: Readings::new(),
            session: None,
            connected_at: now,
            retry_due: now,
            retries: Backoff::new(FIRST_RETRY, LONGEST_RETRY),
            search_due: now,
            skipped_engines: Vec::new(),
            given_up: None,
            shared_at: None,
            suspend: None,
        }
    }

    fn run(mut self, inbox: &Inbox<Option<Arc<GpuConfig>>>) {
        self.links.demand.set_worker(inbox.waker());
        let mut current = Arc::new(None);
        while let Some(latest) = inbox.settings() {
            if !Arc::ptr_eq(&latest, &current) {
                current = latest;
                (self.given_up, self.shared_at, self.suspend) = (None, None, None);
                self.start_over();
            }
            let due = (*current).as_ref().map(|config| self.step(config));
            inbox.wait(None, due);
        }
        self.start_over();
    }

    /// Does what is due, and gives when to be called again.
    fn step(&mut self, config: &Arc<GpuConfig>) -> Instant {
        let interval = config.settings.interval;
        if self.must_let_gpus_suspend(&config.settings) {
            self.start_over();
            let health = Health::new(State::Ok, SUSPENDED);
            self.links.published.update(|publication| publication.health = health);
            return Instant::now() + interval.0;
        }
        if Instant::now() >= self.search_due {
            self.search_due = Instant::now() + self.search_period(interval);
            let ended = self.given_up.take_if(|engine| engine.is_over());
            if ended.is_some() || self.has_other_engine(&config.settings) {
                self.start_over();
            }
        }
        if self.session.is_none() && Instant::now() >= self.retry_due {
            self.connect(config);
        }
        let outcome = self.session.as_mut().map(|session| session.step(&mut self.readings));
        let stood_in_for = self.given_up.as_ref().map(|old| &old.engine);
        let engine = stood_in_for.or(self.session.as_ref().map(GpuSession::engine));
        if config.settings.engine == EngineChoice::Auto
            && matches!(engine, Some(EngineChoice::Running(_)))
        {
            self.shared_at = Some(Instant::now());
        }
        match outcome {
            Some(Ok(due)) => return due,
            Some(Err(BackendError::EngineGaveUp)) => {
                self.given_up = self.session.as_ref().map(|old| GivenUpEngine::new(old.engine()));
                self.start_over();
            }
            Some(Err(BackendError::Reattached)) => self.start_over(),
            Some(Err(failure)) => {
                // A connection that fails again soon does not reset the back-off.
                if self.connected_at.elapsed() > interval.times(60) {
                    self.retries.reset();
                }
                self.fail(&failure);
            }
            None => {}
        }
        self.retry_due
    }

    fn connect(&mut self, config: &Arc<GpuConfig>) {
        let limit = Instant::now() + START_LIMIT;
        self.links.published.update(|publication| publication.fresh_until = Some(limit));
        let wait = config.settings.interval.engine_wait();
        let outcome = match self.given_up {
            Some(_) => connect_to_nvml(config),
            None if self.shared_at.is_some_and(|at| at.elapsed() < wait) => connect(
                config,
                &self.links.context,
                true,
            )
            .map_err(|cause| {
                let wait = humantime::format_duration(wait);
                BackendError::Broken(format!(
                    "{cause}; the GPUs are left free for {wait}, or until the shared engine is back"
                ))
            }),
            None => connect(config, &self.links.context, false),
        };
        match outcome {
            Ok(mut connected) => {
                if self.given_up.is_some() {
                    let cause = BackendError::EngineGaveUp;
                    connected.notes.push(Note::fault(format!("{cause}, so NVML is read instead")));
                }
                self.readings.connections += 1;
                self.skipped_engines = std::mem::take(&mut connected.skipped_engines);
                self.session =
                    Some(GpuSession::new(connected, config, &self.links, &mut self.readings));
                self.connected_at = Instant::now();
                self.search_due = self.connected_at + self.search_period(config.settings.interval);
            }
            Err(failure) => self.fail(&failure),
        }
    }

    /// Looking for an engine reads the table of TCP sockets, which costs more than a round. Beside
    /// NVML, which competes with no engine, there is no hurry.
    fn search_period(&self, interval: Interval) -> Duration {
        let is_nvml = self.session.as_ref().is_some_and(|s| *s.engine() == EngineChoice::Nvml);
        if is_nvml && self.given_up.is_none() { interval.times(60) } else { interval.discovery() }
    }

    /// Whether an engine has started since the session did, as it may at boot. It would compete
    /// with our own for the profiling hardware, and it has more than NVML.
    fn has_other_engine(&self, settings: &Settings) -> bool {
        self.session.as_ref().is_some_and(|session| {
            !matches!(session.engine(), EngineChoice::Running(_))
                && self.given_up.is_none()
                && running_engines(settings).iter().any(|peer| !self.skipped_engines.contains(peer))
        })
    }

    fn must_let_gpus_suspend(&mut self, settings: &Settings) -> bool {
        let sysroot = &self.links.context.sysroot;
        !matches!(settings.engine, EngineChoice::Running(_))
            && (self.suspend.get_or_insert_with(|| SuspendWatch::new(sysroot))).must_close_driver(
                sysroot,
                self.readings.loads.last_busy(),
                settings.interval,
            )
    }

    fn start_over(&mut self) {
        // If a lock has just ended, the engine is resumed now, since no session may follow this
        // one.
        if let Some(session) =
            self.session.as_mut().filter(|_| self.links.context.gpu_gate.is_open())
        {
            let _ = session.follow_gate(&mut self.readings);
        }
        self.disconnect();
        self.retry_due = Instant::now();
        self.retries.reset();
    }

    fn fail(&mut self, failure: &BackendError) {
        let (state, wait) = match failure {
            BackendError::Absent(_) => (State::Absent, LONGEST_RETRY),
            _ => (State::Failed, self.retries.next_wait()),
        };
        self.withdraw_values();
        self.links.published.update(|publication| {
            reason::publish_skipped(&[], &mut publication.snapshot);
            publication.health = Health::new(state, failure.to_string());
        });
        self.disconnect();
        self.retry_due = Instant::now() + wait;
    }

    fn disconnect(&mut self) {
        self.withdraw_values();
        self.links.demand.end();
        self.session = None;
    }

    /// Withdraws the GPUs' values. Their instances stay, and so do the counters that say for how
    /// long they have been measured.
    fn withdraw_values(&mut self) {
        const KEPT: [MetricId; 4] =
            [metrics::CONNECTIONS, metrics::SAMPLES, metrics::READ_TIME, metrics::SKIPPED];
        self.links.published.update(|publication| {
            let is_withdrawn = |metric| !KEPT.contains(&metric);
            self.readings.values.interrupt(is_withdrawn, &mut publication.snapshot);
            publication.fresh_until = None;
        });
    }
}
