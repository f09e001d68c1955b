//! GPU time by thread name, which programs count for themselves with `libhwperf_cuda.so`.
//!
//! The `worker` listens on the `socket`, checks each program's `greeting` and enters it in the
//! `roster`. A fetch reads the programs' tables from there, so counting wakes nothing here.

#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod greeting;
mod job;
mod metrics;
mod process;
#[path = "../../../cuda/src/protocol.rs"]
mod protocol;
mod roster;
mod settings;
mod socket;
#[allow(dead_code, reason = "only the library writes tables")]
#[path = "../../../cuda/src/table.rs"]
mod table;
mod worker;

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Instant;

use parking_lot::Mutex;

use super::jobs::Jobs;
use super::{Context, Fetch, Health, Note, Revision, Source, State, Worker, gpu};
use crate::metric::{Indom, Instance, MetricId, Values};
pub use metrics::fixed_metrics;
pub use protocol::LOCKFILE_VARIABLE;
use roster::{Roster, THREAD_QUOTA};
use settings::NO_GPU;
pub use settings::{Settings, check};
pub use socket::ProgramSocket;
use socket::SocketFile;
use worker::{ProgramReceiver, ReceiverSettings};

#[derive(Clone)]
enum Listening {
    Off(&'static str),
    /// There is no GPU so far. These are the settings with which to start when one comes.
    AwaitingGpu(ReceiverSettings),
    Starting,
    On(SocketFile),
    Failed(String),
}

/// What the worker shares with the source.
struct CudaLinks {
    context: Context,
    jobs: Arc<Jobs>,
    listening: Mutex<Listening>,
    roster: Mutex<Roster>,
    refused: AtomicU64,
}

impl CudaLinks {
    fn set_listening(&self, listening: Listening) {
        *self.listening.lock() = listening;
        (self.context.wake)();
    }
}

pub struct Cuda {
    links: Arc<CudaLinks>,
    /// The agent inside `hwperf` must leave the socket to the one under pmcd.
    may_listen: AtomicBool,
    first_socket: Mutex<Option<ProgramSocket>>,
    worker: Mutex<Option<Worker<ReceiverSettings>>>,
    refreshed_for_fetch: AtomicU64,
}

impl Cuda {
    pub fn new(context: Context, jobs: Arc<Jobs>) -> Self {
        let listening = Mutex::new(Listening::Off("programs report only to the agent under pmcd"));
        let (roster, refused) = Default::default();
        Self {
            links: Arc::new(CudaLinks { context, jobs, listening, roster, refused }),
            may_listen: AtomicBool::default(),
            first_socket: Mutex::default(),
            worker: Mutex::default(),
            refreshed_for_fetch: AtomicU64::default(),
        }
    }

    /// Makes this the agent that programs report to, with the socket that it has bound, if any.
    pub fn take_programs(&self, socket: Option<ProgramSocket>) {
        *self.first_socket.lock() = socket;
        self.may_listen.store(true, Ordering::Relaxed);
    }

    pub fn configure(&self, settings: &Settings, lockfile: &Path) {
        if !self.may_listen.load(Ordering::Relaxed) {
            return;
        }
        let socket = self.first_socket.lock().take();
        let of_receiver =
            ReceiverSettings { lockfile: lockfile.into(), keep_ended: settings.keep_ended };
        if settings.wants_socket(&self.links.context.sysroot) {
            return self.listen(of_receiver, socket);
        }
        self.stop();
        self.links.roster.lock().clear();
        self.links.set_listening(match settings.enabled {
            Some(_) => Listening::Off("cuda.enabled is false"),
            None => Listening::AwaitingGpu(of_receiver),
        });
    }

    fn listen(&self, settings: ReceiverSettings, socket: Option<ProgramSocket>) {
        let mut worker = self.worker.lock();
        if let Some(worker) = &*worker {
            return worker.configure(settings);
        }
        self.links.set_listening(Listening::Starting);
        let started = ProgramReceiver::new(self.links.clone(), socket).and_then(|receiver| {
            Worker::spawn("cuda", settings, move |inbox| receiver.run(&inbox))
        });
        let failed = |error| Listening::Failed(format!("cannot start a thread: {error}"));
        *worker = started.map_err(|error| self.links.set_listening(failed(error))).ok();
    }
}

impl Source for Cuda {
    fn revision(&self) -> Revision {
        Revision::default()
    }

    fn instances(&self, indom: Indom) -> Vec<Instance> {
        let mut roster = self.links.roster.lock();
        roster.refresh(Instant::now());
        roster.instances(indom)
    }

    fn read(&self, id: MetricId, fetch: &Fetch, out: &mut Values) {
        if self.refreshed_for_fetch.swap(fetch.serial, Ordering::Relaxed) != fetch.serial {
            self.links.roster.lock().refresh(fetch.now);
        }
        match id {
            metrics::STATE => out.push_singular(self.health().state.name()),
            metrics::REASON => out.push_singular(self.health().reason),
            metrics::REFUSED | metrics::DROPPED if matches!(self.health().state, State::Off) => {}
            metrics::REFUSED => out.push_singular(self.links.refused.load(Ordering::Relaxed)),
            metrics::DROPPED => out.push_singular(self.links.roster.lock().dropped),
            _ => self.links.roster.lock().read(id, fetch.client, fetch.now, out),
        }
    }

    fn client_closed(&self, client: i32) {
        self.links.roster.lock().forget_client(client);
    }

    fn health(&self) -> Health {
        let listening = self.links.listening.lock().clone();
        let roster = self.links.roster.lock();
        match listening {
            Listening::Off(reason) => Health::new(State::Off, reason),
            Listening::AwaitingGpu(_) => Health::new(State::Absent, NO_GPU),
            Listening::Starting => Health::new(State::Starting, ""),
            Listening::Failed(reason) => Health::new(State::Failed, reason),
            Listening::On(_) if roster.is_empty() => {
                Health::new(State::Absent, "no program runs under `hwperf trace`")
            }
            Listening::On(_) => {
                // A remark, since no user should be able to set off the admin's alarms.
                let (count, quota) = (roster.omitted(), THREAD_QUOTA.for_user);
                let omitted =
                    format!("{count} thread names are over a quota; a user may have {quota}");
                Health::from_notes(State::Ok, (count > 0).then(|| Note::remark(omitted)))
            }
        }
    }

    fn tick(&self, _now: Instant) -> Option<Instant> {
        let listening = self.links.listening.lock().clone();
        match listening {
            Listening::On(file) if !file.is_in_place() => {
                self.worker.lock().iter().for_each(Worker::wake);
            }
            // Only the driver is looked for, since a search of the PCI devices is slow.
            Listening::AwaitingGpu(settings)
                if gpu::find_gpus(&self.links.context.sysroot).is_ok() =>
            {
                self.listen(settings, None);
            }
            _ => {}
        }
        None
    }

    fn stop(&self) {
        let worker = self.worker.lock().take();
        if let Some(worker) = worker {
            worker.stop();
        }
    }
}
