//! The library's one thread, which collects and publishes, and what happens at exit and at a fork.

use std::sync::{Condvar, Mutex, OnceLock, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use crate::guard::{self, guarded};
use crate::link::{self, Link};
use crate::{sys, totals};

/// A crash loses no more than this.
const PERIOD: Duration = Duration::from_millis(500);
/// How long an exit waits for the last totals, should the driver hang.
const EXIT_LIMIT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    Running,
    Exiting,
    Ended,
}

/// Moves finished work into the totals. Its last call is in [`Phase::Exiting`].
pub type Collector = fn(Phase);

struct Session {
    phase: Phase,
    collectors: Vec<Collector>,
}

static SESSION: Mutex<Session> =
    Mutex::new(Session { phase: Phase::Running, collectors: Vec::new() });
static CHANGED: Condvar = Condvar::new();

/// Asks the agent, once, whether to count. Nothing is published until there is a collector.
pub fn open() -> Result<(), String> {
    static OUTCOME: OnceLock<Result<(), String>> = OnceLock::new();
    let open = || {
        guard::report_panics();
        sys::in_forked_child(forked);
        let (link, began) = (Link::open()?, Instant::now());
        let work = move || {
            guarded(|| publish(link, began));
            SESSION.lock().unwrap_or_else(PoisonError::into_inner).phase = Phase::Ended;
            CHANGED.notify_all();
        };
        // The thread inherits the mask, and so never takes one of the program's signals.
        #[expect(clippy::disallowed_methods)]
        sys::without_signals(|| thread::Builder::new().name("hwperf".into()).spawn(work))
            .map(drop)
            .map_err(|error| format!("cannot start a thread: {error}"))
    };
    OUTCOME.get_or_init(open).clone()
}

pub fn add(collector: Collector) {
    SESSION.lock().unwrap().collectors.push(collector);
    CHANGED.notify_all();
    // Handlers run in reverse, so this one comes before those of what the collector uses.
    sys::at_exit(exiting);
}

fn publish(mut link: Link, began: Instant) {
    drop(CHANGED.wait_while(SESSION.lock().unwrap(), |session| session.collectors.is_empty()));
    // At once, so that even a program that crashes at its start is seen.
    link.publish(&totals::table(1, began));
    for generation in 2.. {
        let is_running = |session: &mut Session| session.phase == Phase::Running;
        let waited = CHANGED.wait_timeout_while(SESSION.lock().unwrap(), PERIOD, is_running);
        let session = waited.unwrap().0;
        let (phase, collectors) = (session.phase, session.collectors.clone());
        drop(session);
        collectors.iter().for_each(|collect| guarded(|| collect(phase)));
        if guard::is_disabled() {
            return;
        }
        link.publish(&totals::table(generation, began));
        if phase != Phase::Running {
            return;
        }
    }
}

extern "C" fn exiting() {
    guarded(|| {
        let mut session = SESSION.lock().unwrap();
        if session.phase == Phase::Running {
            session.phase = Phase::Exiting;
            CHANGED.notify_all();
            drop(CHANGED.wait_timeout_while(session, EXIT_LIMIT, |s| s.phase != Phase::Ended));
        }
    });
}

/// The child has no thread of ours, locks that nobody will release, and no use of the parent's GPU.
extern "C" fn forked() {
    guard::disable();
    link::close_in_child();
}
