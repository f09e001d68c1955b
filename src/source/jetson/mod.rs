//! Jetson boards, through sysfs and debugfs.
//!
//! A sampler thread finds the board's devices and reads them in passes; a fetch only copies the
//! last pass. The two traces and Thor's NVML have threads of their own, started when first
//! needed. On any other machine nothing is started.

mod board;
mod busy;
mod check;
mod context_trace;
mod engine_trace;
mod integrate;
mod metrics;
mod pass;
mod process;
mod read;
mod sampler;
mod settings;
mod state;
mod thor;
mod totals;

use std::io;
use std::sync::Arc;

use caps::Capability;
use parking_lot::Mutex;

pub use board::{INPUT_RAILS, is_jetson};
pub use check::check;
pub use metrics::fixed_metrics;
pub use settings::Settings;

use super::{Context, Fetch, Health, Note, Published, Revision, Source, State, Worker};
use crate::metric::{Indom, Instance, MetricId, Values};
use crate::os::sysroot::Sysroot;
use board::NOT_A_JETSON;
use sampler::SamplerThreads;
use settings::SWITCHED_OFF;
use state::JetsonState;

const RELEASED: &str =
    "the context trace is released to the lock's holder; other readings continue";

/// The files are root's own, so reading them takes none. Only the driver of the 4.x kernels asks
/// for one, to open the context-switch device, and that cannot be probed before it is dropped.
pub fn capabilities(sysroot: &Sysroot) -> Vec<Capability> {
    let is_r32 = sysroot.read("/proc/sys/kernel/osrelease").is_some_and(|v| v.starts_with("4."));
    Vec::from_iter((is_r32 && board::is_jetson(sysroot)).then_some(Capability::CAP_SYS_ADMIN))
}

pub struct Jetson {
    state: Arc<JetsonState>,
    phase: Mutex<JetsonPhase>,
    /// Taken by `configure` and `stop` alone.
    threads: Mutex<JetsonThreads>,
}

#[derive(Clone)]
enum JetsonPhase {
    /// Nothing is served, for this reason.
    Inactive(Health),
    Sampling {
        has_context_trace: bool,
    },
}

/// Once started they last until the agent ends, so that their counters do.
#[derive(Default)]
struct JetsonThreads {
    sampler: Option<SamplerThreads>,
    engine_trace: Option<Worker<Settings>>,
}

impl JetsonThreads {
    fn configure(&self, settings: &Settings) {
        if let Some(sampler) = &self.sampler {
            sampler.configure(settings);
        }
        if let Some(worker) = &self.engine_trace {
            worker.configure(settings.clone());
        }
    }

    fn start_missing(&mut self, state: &Arc<JetsonState>, settings: &Settings) -> io::Result<()> {
        if self.sampler.is_none() {
            self.sampler = Some(SamplerThreads::start(state.clone(), settings)?);
        }
        if settings.engine_trace && self.engine_trace.is_none() {
            let state = state.clone();
            let run = move |inbox| engine_trace::run(&state, &inbox);
            self.engine_trace = Some(Worker::spawn("jetson-jobs", settings.clone(), run)?);
        }
        Ok(())
    }
}

impl Jetson {
    pub fn new(context: Context) -> Self {
        Self {
            state: Arc::new(JetsonState::new(context)),
            phase: Mutex::new(JetsonPhase::Inactive(Health::default())),
            threads: Mutex::default(),
        }
    }

    pub fn configure(&self, settings: &Settings) {
        let was_found = self.threads.lock().sampler.is_some();
        let is_present = was_found || board::is_jetson(&self.state.context.sysroot);
        let mut threads = self.threads.lock();
        threads.configure(settings);
        let inactive = |state, reason: &str| JetsonPhase::Inactive(Health::new(state, reason));
        let phase = if !settings.enabled {
            inactive(State::Off, SWITCHED_OFF)
        } else if !is_present {
            inactive(State::Absent, NOT_A_JETSON)
        } else if let Err(error) = threads.start_missing(&self.state, settings) {
            inactive(State::Failed, &format!("cannot start: {error}"))
        } else {
            JetsonPhase::Sampling { has_context_trace: settings.context_trace }
        };
        drop(threads);
        *self.phase.lock() = phase;
    }

    fn served(&self) -> impl Iterator<Item = &Published> {
        let is_sampling = matches!(*self.phase.lock(), JetsonPhase::Sampling { .. });
        self.state.publications().into_iter().filter(move |_| is_sampling)
    }
}

impl Source for Jetson {
    fn revision(&self) -> Revision {
        let labels = self.state.publications().into_iter().map(Published::label_revision).sum();
        Revision { metrics: 0, labels }
    }

    fn instances(&self, indom: Indom) -> Vec<Instance> {
        self.served().flat_map(|published| published.instances(indom)).collect()
    }

    fn read(&self, id: MetricId, fetch: &Fetch, out: &mut Values) {
        for published in self.served() {
            published.read(id, fetch, out);
        }
    }

    fn health(&self) -> Health {
        let has_context_trace = match self.phase.lock().clone() {
            JetsonPhase::Inactive(health) => return health,
            JetsonPhase::Sampling { has_context_trace } => has_context_trace,
        };
        let (mut health, engines) = (self.state.board.health(), self.state.engines.health());
        if engines.state == State::Degraded && health.state != State::Starting {
            // The board's notes are already cut short and counted, so they go in as one.
            health =
                Health::from_notes(State::Ok, [health.reason, engines.reason].map(Note::fault));
        }
        if has_context_trace && !self.state.context.gpu_gate.is_open() {
            health = health.released(RELEASED);
        }
        health
    }

    fn lock_changed(&self) {
        if let Some(trace) = self.state.context_trace.get() {
            trace.check_gate();
        }
    }

    /// Waits only for the engine trace, which has its ftrace instances to remove.
    fn stop(&self) {
        let JetsonThreads { sampler, engine_trace } = std::mem::take(&mut *self.threads.lock());
        drop(sampler);
        if let Some(trace) = self.state.context_trace.get() {
            trace.close();
        }
        if let Some(worker) = engine_trace {
            worker.stop();
        }
    }
}

/// Feeds every parser of this source.
#[cfg(any(test, fuzzing))]
pub mod fuzz {
    pub use super::board::fuzz as board_files;
    pub use super::context_trace::decode::fuzz as context_records;
    pub use super::engine_trace::decode::fuzz as job_records;
    pub use super::process::tables::fuzz as process_tables;
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const WORDS: &str = "( |\n|-|\\.|: |\\[|\\(|\\)|[0-9]{1,20}|K|é|\0|nan|user|pid|R36|REVISION:|\
        nvdla|< POWER_MODEL|ID=|NAME=|job_submit|job_timestamps|job_id=|begin=|end=|class=f3|id=){0,60}";

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn parsers_hold_up_on_any_text(text in WORDS) {
            for parser in [fuzz::board_files, fuzz::job_records, fuzz::process_tables] {
                parser(text.as_bytes());
            }
        }

        #[test]
        fn busy_time_is_conserved_on_any_records(
            bytes in prop::collection::vec(prop::sample::select(&[0, 0, 0, 1, 2, 5, 254][..]), 0..2000)
        ) {
            fuzz::context_records(&[&[240], &bytes[..]].concat());
        }
    }
}
