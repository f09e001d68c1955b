//! The thread that reads the board.
//!
//! It may hang in any read and be replaced, so all that must last is in [`JetsonState`], and is
//! touched only after a check that this is still the sampler.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::board::{Board, IntegratedGpu, LoadSample};
use super::context_trace::ContextTrace;
use super::metrics::PROCESSES;
use super::pass::BoardPass;
use super::process::{ProcessList, ProcessTables, TaskReader, tables};
use super::read::{self, DriverReader, ReadFault, ReadWatch, ReadWatchdog};
use super::settings::Settings;
use super::state::JetsonState;
use super::thor::{ThorPoller, ThorSample};
use super::totals::NextSample;
use crate::os::backoff::Backoff;
use crate::source::{Health, Inbox, Note, Publication, State, Worker};

/// The pause after a search that found a change. Devices come in bursts, at boot and with the GPU's
/// first use, so another change is likely soon.
const SHORTEST_SEARCH_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_SEARCH_PAUSE: Duration = Duration::from_secs(10);

/// The watchdog's thread, and through it the sampler's. Dropping this tells both to end.
pub struct SamplerThreads {
    worker: Worker<Settings>,
    watchdog: Arc<ReadWatchdog>,
}

impl SamplerThreads {
    pub fn start(state: Arc<JetsonState>, settings: &Settings) -> io::Result<Self> {
        let watchdog = Arc::new(ReadWatchdog::new()?);
        let (supervisor, timer) = (watchdog.clone(), watchdog.clone());
        let supervise = move |inbox| {
            let observed = state.clone();
            let sample = move |watch| run(&state, &timer, &inbox, watch);
            supervisor.supervise("jetson", sample, || observed.wake_agent_if_stale());
        };
        Ok(Self {
            worker: Worker::spawn("jetson-watchdog", settings.clone(), supervise)?,
            watchdog,
        })
    }

    pub fn configure(&self, settings: &Settings) {
        self.worker.configure(settings.clone());
    }
}

impl Drop for SamplerThreads {
    fn drop(&mut self) {
        self.watchdog.stop();
    }
}

fn run(state: &JetsonState, watchdog: &ReadWatchdog, inbox: &Inbox<Settings>, watch: ReadWatch) {
    let mut pass = BoardPass::new(DriverReader::new(watch));
    let mut sampler: Option<BoardSampler> = None;
    while let Some(settings) = inbox.settings() {
        sampler.take_if(|sampler| sampler.settings != settings);
        if !settings.enabled {
            watchdog.expect_work(None);
            state.withdraw_board();
            inbox.wait(None, None);
            continue;
        }
        let sampler =
            sampler.get_or_insert_with(|| BoardSampler::new(state, watchdog, settings, &mut pass));
        // A signal, or a reload that changes nothing here, ends the wait early.
        if Instant::now() >= sampler.due && sampler.work(&mut pass).is_err() {
            return;
        }
        inbox.wait(None, sampler.due);
    }
}

/// This thread hung, and another has taken its place.
struct SamplerReplaced;

struct BoardSampler<'a> {
    state: &'a JetsonState,
    watchdog: &'a ReadWatchdog,
    settings: Arc<Settings>,
    tasks: TaskReader<'a>,
    board: Board,
    /// The board's instances have not been served yet.
    board_is_new: bool,
    search_pauses: Backoff,
    next_search: Instant,
    next_pass: Instant,
    /// The next pass, or an earlier sample of the GPU alone.
    due: Instant,
    was_powered: Option<bool>,
    /// How many files the last pass found gone.
    missed: usize,
}

impl<'a> BoardSampler<'a> {
    fn new(
        state: &'a JetsonState,
        watchdog: &'a ReadWatchdog,
        settings: Arc<Settings>,
        pass: &mut BoardPass,
    ) -> Self {
        let (sysroot, now) = (&state.context.sysroot, Instant::now());
        watchdog.expect_work(Some(Duration::ZERO));
        let mut search_pauses = Backoff::new(SHORTEST_SEARCH_PAUSE, LONGEST_SEARCH_PAUSE);
        Self {
            state,
            watchdog,
            tasks: TaskReader::new(sysroot, &state.files),
            board: Board::find(sysroot, &state.files, &mut pass.reader, &settings),
            settings,
            board_is_new: true,
            next_search: now + search_pauses.next_wait(),
            search_pauses,
            next_pass: now,
            due: now,
            was_powered: None,
            missed: 0,
        }
    }

    fn work(&mut self, pass: &mut BoardPass) -> Result<(), SamplerReplaced> {
        let Settings { interval, busy_interval, .. } = *self.settings;
        pass.begin();
        let next = if pass.now >= self.next_pass {
            // Keep to a grid, but after a delay do not catch up with a burst of reads.
            self.next_pass = (self.next_pass + interval).max(pass.now + interval * 9 / 10);
            let next = self.full_pass(pass)?;
            // A read that hangs between passes holds nothing else up until the next.
            let pause = self.next_pass.saturating_duration_since(Instant::now());
            self.watchdog.expect_work(Some(pause));
            next
        } else {
            let sample = self.board.gpu.as_ref().map(|gpu| gpu.sample_load(pass, Some(true)));
            self.add_gpu_sample(pass, sample.unwrap_or_default())?
        };
        let sooner = pass.now + busy_interval;
        self.due = match next {
            NextSample::Sooner if sooner + busy_interval / 2 < self.next_pass => sooner,
            _ => self.next_pass,
        };
        Ok(())
    }

    fn full_pass(&mut self, pass: &mut BoardPass) -> Result<NextSample, SamplerReplaced> {
        if pass.now >= self.next_search {
            self.search(pass);
        }
        let mut sample = self.board.sample(pass);
        let nvml_gpu = self.board.gpu.as_ref().filter(|gpu| gpu.needs_nvml());
        let tables = match nvml_gpu.and_then(|gpu| self.ask_nvml(gpu, pass)) {
            Some(reading) => {
                sample.percent = reading.percent;
                reading.tables
            }
            None => self.tables(pass, sample),
        };
        let uses_nvml = nvml_gpu.is_some();
        let list = self.tasks.list(&mut pass.reader, tables);
        let has_woken = sample.powered == Some(true) && self.was_powered == Some(false);
        let lacks_clock = self.board.gpu.as_ref().is_some_and(|gpu| !gpu.has_clock());
        let missed = std::mem::take(&mut pass.reader.missed);
        if missed > self.missed || has_woken && lacks_clock {
            self.next_search = pass.now;
        }
        self.missed = missed;
        self.was_powered = sample.powered;
        self.start_context_trace(pass);
        let next = self.add_gpu_sample(pass, sample)?;
        self.publish(pass, sample, &list);
        Ok(if uses_nvml { NextSample::WithPass } else { next })
    }

    fn search(&mut self, pass: &mut BoardPass) {
        let JetsonState { context, files, .. } = self.state;
        let board = Board::find(&context.sysroot, files, &mut pass.reader, &self.settings);
        let has_changed = !board.is_like(&self.board);
        if has_changed {
            self.search_pauses.reset();
        }
        self.next_search = pass.now + self.search_pauses.next_wait() * 19 / 20;
        self.board_is_new |= has_changed;
        self.board = board;
    }

    fn tables(&self, pass: &mut BoardPass, sample: LoadSample) -> ProcessTables {
        // Before the first power-on, the driver has not set up what this table is made from.
        let gpu = self.board.gpu.as_ref().filter(|_| sample.powered == Some(true));
        let channels = gpu.and_then(|gpu| gpu.channels.as_ref());
        ProcessTables {
            memory: pass.reader.parse(&self.board.nvmap, tables::parse_nvmap),
            channels: pass.reader.parse(channels, tables::parse_channels),
            ..ProcessTables::default()
        }
    }

    fn ask_nvml(&self, gpu: &IntegratedGpu, pass: &mut BoardPass) -> Option<ThorSample> {
        let thor =
            self.state.thor.get_or_init(ThorPoller::start).as_ref().map_err(ToString::to_string);
        thor.and_then(|thor| thor.ask(gpu, self.settings.max_age())).unwrap_or_else(|cause| {
            pass.reader.faults.push(ReadFault::Broken(format!("GPU load needs NVML: {cause}")));
            None
        })
    }

    fn start_context_trace(&self, pass: &mut BoardPass) {
        let JetsonState { context, context_trace, .. } = self.state;
        let Some(gpu) = self.board.gpu.as_ref().filter(|_| self.settings.context_trace) else {
            return;
        };
        let fault = |cause| ReadFault::Broken(format!("no context trace: {cause}"));
        if gpu.channels.is_none() {
            pass.reader.faults.push(fault("it needs nvgpu's fifo/sched in debugfs".to_owned()));
        } else if context_trace.get().is_none() {
            let (sysroot, gate) = (context.sysroot.clone(), context.gpu_gate.clone());
            match ContextTrace::start(sysroot, gate, gpu.directory.clone()) {
                Ok(trace) => drop(context_trace.set(trace)),
                Err(error) => pass.reader.faults.push(fault(error.to_string())),
            }
        }
    }

    fn add_gpu_sample(
        &self,
        pass: &BoardPass,
        sample: LoadSample,
    ) -> Result<NextSample, SamplerReplaced> {
        if pass.reader.is_abandoned() {
            return Err(SamplerReplaced);
        }
        let trace = self.state.context_trace.get();
        Ok(self.state.totals.lock().add_gpu_sample(pass.now, sample, &self.settings, trace))
    }

    fn publish(&mut self, pass: &mut BoardPass, sample: LoadSample, list: &ProcessList) {
        let state = self.state;
        let trace = state.context_trace.get();
        let gpu = self.board.gpu.as_ref().map(|_| sample);
        let mut totals = state.totals.lock();
        let trace_fault = totals.finish_pass(pass, gpu, list, &self.settings, trace);
        let processes = totals.accounts.new_instances();
        drop(totals);

        pass.reader.faults.extend_from_slice(&self.board.faults);
        let trace_fault = trace_fault.map(|cause| format!("no context trace: {cause}"));
        let faults = trace_fault.into_iter().chain(read::describe(&mut pass.reader.faults));
        let new_health = Health::from_notes(State::Ok, faults.map(Note::fault));
        let expires = Some(pass.now + self.settings.max_age());
        state.board.update(|Publication { snapshot, health, fresh_until }| {
            if std::mem::take(&mut self.board_is_new) {
                for (indom, members) in &self.board.instances {
                    snapshot.set_instances(*indom, members.clone());
                }
            }
            if let Some(processes) = processes {
                snapshot.set_instances(PROCESSES, processes);
            }
            snapshot.retain(|_, _| false);
            for (id, instance, value) in pass.values.drain(..) {
                snapshot.put(id, instance, value, expires);
            }
            *health = new_health;
            *fresh_until = expires;
        });
        state.wake_agent_if_stale();
    }
}
