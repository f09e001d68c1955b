//! The thread that reads the board.
//!
//! It may hang in any read and be replaced, so all that must last is in the [`Station`], and is
//! touched only after a check that this is still the sampler.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Settings;
use super::board::{Board, Gpu, GpuSample};
use super::context_trace::ContextTrace;
use super::metrics::PROCESSES;
use super::process::{Census, Registry, Tables, tables};
use super::read::{self, Fault, Reader, Watch};
use super::round::Round;
use super::station::{Bulletin, Station};
use super::thor::{Reading, Thor};

/// Devices come in bursts, at boot and with the GPU's first use, so a search that finds a change
/// is soon followed by another.
const SHORTEST_SEARCH_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_SEARCH_PAUSE: Duration = Duration::from_secs(10);

pub fn run(station: &Arc<Station>, watch: Watch) {
    let mut orders = station.orders();
    let mut round = Round::new(Reader::new(watch));
    let mut sampler: Option<Sampler> = None;
    while let Some(settings) = orders.current().filter(|_| !round.reader.is_abandoned()) {
        let due = if settings.enabled {
            let current = sampler.take().filter(|sampler| sampler.settings == settings);
            let current = current.unwrap_or_else(|| Sampler::new(station, settings, &mut round));
            let Some(due) = sampler.insert(current).work(&mut round) else { return };
            Some(due)
        } else {
            sampler = None;
            station.watchdog.expect_work(None);
            None
        };

        orders.wait(due);
    }
}

struct Sampler<'a> {
    station: &'a Arc<Station>,
    settings: Arc<Settings>,
    registry: Registry<'a>,
    board: Board,
    /// The board's instances have not been served yet.
    board_is_new: bool,
    search_pause: Duration,
    next_search: Instant,
    next_round: Instant,
    was_powered: Option<bool>,
    /// How many files the last round found gone.
    missed: usize,
}

impl<'a> Sampler<'a> {
    fn new(station: &'a Arc<Station>, settings: Arc<Settings>, round: &mut Round) -> Self {
        let (sysroot, now) = (&station.context.sysroot, Instant::now());
        station.watchdog.expect_work(Some(Duration::ZERO));
        Self {
            station,
            registry: Registry::new(sysroot, &station.nodes),
            board: Board::find(sysroot, &station.nodes, &mut round.reader, &settings),
            settings,
            board_is_new: true,
            search_pause: SHORTEST_SEARCH_PAUSE,
            next_search: now + SHORTEST_SEARCH_PAUSE,
            next_round: now,
            was_powered: None,
            missed: 0,
        }
    }

    /// Does what is due and says when to come back, unless this thread has been replaced.
    fn work(&mut self, round: &mut Round) -> Option<Instant> {
        let Settings { interval, busy_interval, .. } = *self.settings;
        round.begin();
        let hurry = if round.now >= self.next_round {
            // Keep to a grid, but after a delay do not catch up with a burst of reads.
            self.next_round = (self.next_round + interval).max(round.now + interval * 9 / 10);
            let hurry = self.full_round(round)?;
            // A read that hangs between rounds holds nothing else up until the next.
            let pause = self.next_round.saturating_duration_since(Instant::now());
            self.station.watchdog.expect_work(Some(pause));
            hurry
        } else {
            let sample = self.board.gpu.as_ref().map(|gpu| gpu.sample_load(round, Some(true)));
            self.book(round, sample.unwrap_or_default())?
        };
        let sooner = round.now + busy_interval;
        Some(if hurry && sooner + busy_interval / 2 < self.next_round {
            sooner
        } else {
            self.next_round
        })
    }

    fn full_round(&mut self, round: &mut Round) -> Option<bool> {
        if round.now >= self.next_search {
            self.search(round);
        }
        let mut sample = self.board.sample(round);
        let nvml_gpu = self.board.gpu.as_ref().filter(|gpu| gpu.needs_nvml());
        let tables = match nvml_gpu.and_then(|gpu| self.ask_nvml(gpu, round)) {
            Some(reading) => {
                sample.percent = Some(reading.percent);
                reading.tables
            }
            None => self.tables(round, sample),
        };
        let can_hurry = nvml_gpu.is_none();
        let census = self.registry.census(&mut round.reader, tables);
        let has_woken = sample.powered == Some(true) && self.was_powered == Some(false);
        let lacks_clock = self.board.gpu.as_ref().is_some_and(|gpu| !gpu.has_clock());
        let missed = std::mem::take(&mut round.reader.missed);
        if missed > self.missed || has_woken && lacks_clock {
            self.next_search = round.now;
        }
        self.missed = missed;
        self.was_powered = sample.powered;
        self.start_context_trace(round);
        let hurry = self.book(round, sample)?;
        self.publish(round, sample, &census);
        Some(hurry && can_hurry)
    }

    fn search(&mut self, round: &mut Round) {
        let Station { context, nodes, .. } = &**self.station;
        let board = Board::find(&context.sysroot, nodes, &mut round.reader, &self.settings);
        let has_changed = !board.is_like(&self.board);
        let longer = (2 * self.search_pause).min(LONGEST_SEARCH_PAUSE);
        self.search_pause = if has_changed { SHORTEST_SEARCH_PAUSE } else { longer };
        self.next_search = round.now + self.search_pause * 19 / 20;
        self.board_is_new |= has_changed;
        self.board = board;
    }

    fn tables(&self, round: &mut Round, sample: GpuSample) -> Tables {
        // Before the first power-on, the driver has not set up what this table is made from.
        let gpu = self.board.gpu.as_ref().filter(|_| sample.powered == Some(true));
        let channels = gpu.and_then(|gpu| gpu.channels.as_ref());
        Tables {
            memory: round.reader.parse(&self.board.nvmap, tables::parse_nvmap),
            channels: round.reader.parse(channels, tables::parse_channels),
            ..Tables::default()
        }
    }

    fn ask_nvml(&self, gpu: &Gpu, round: &mut Round) -> Option<Reading> {
        let thor = self.station.thor.get_or_init(Thor::start).as_ref().map_err(ToString::to_string);
        thor.and_then(|thor| thor.ask(gpu, self.settings.shelf_life())).unwrap_or_else(|cause| {
            round.reader.faults.push(Fault::Broken(format!("GPU load needs NVML: {cause}")));
            None
        })
    }

    fn start_context_trace(&self, round: &mut Round) {
        let Station { context, context_trace, .. } = &**self.station;
        let Some(gpu) = self.board.gpu.as_ref().filter(|_| self.settings.context_trace) else {
            return;
        };
        let fault = |cause| Fault::Broken(format!("no context trace: {cause}"));
        if gpu.channels.is_none() {
            round.reader.faults.push(fault("it needs nvgpu's fifo/sched in debugfs".to_owned()));
        } else if context_trace.get().is_none() {
            let (sysroot, gate) = (context.sysroot.clone(), context.gpu_gate.clone());
            match ContextTrace::start(sysroot, gate, gpu.folder.clone()) {
                Ok(trace) => drop(context_trace.set(trace)),
                Err(error) => round.reader.faults.push(fault(error.to_string())),
            }
        }
    }

    /// Says whether the GPU is to be sampled again before the next round.
    fn book(&self, round: &Round, sample: GpuSample) -> Option<bool> {
        if round.reader.is_abandoned() {
            return None;
        }
        let trace = self.station.context_trace.get();
        Some(self.station.ledger.lock().book_gpu(round.now, sample, &self.settings, trace))
    }

    fn publish(&mut self, round: &mut Round, sample: GpuSample, census: &Census) {
        let station = self.station;
        let trace = (station.context_trace.get(), !station.context.gpu_gate.is_open());
        let gpu = self.board.gpu.as_ref().map(|_| sample);
        let mut ledger = station.ledger.lock();
        let trace_fault = ledger.close_round(round, gpu, census, &self.settings, trace);
        let processes = ledger.accounts.new_instances();
        drop(ledger);

        round.reader.faults.extend_from_slice(&self.board.faults);
        let mut clauses = read::describe(&mut round.reader.faults);
        clauses.extend(trace_fault.map(|cause| format!("no context trace: {cause}")));
        let expires = Some(round.now + self.settings.shelf_life());
        station.post(&station.board, |Bulletin { snapshot, trouble }| {
            if std::mem::take(&mut self.board_is_new) {
                for (indom, members) in &self.board.instances {
                    snapshot.set_instances(*indom, members.clone());
                }
            }
            if let Some(processes) = processes {
                snapshot.set_instances(PROCESSES, processes);
            }
            snapshot.retain(|_, _| false);
            for (id, instance, value) in round.values.drain(..) {
                snapshot.put(id, instance, value, expires);
            }
            *trouble = clauses;
        });
        if station
            .ledger
            .lock()
            .fresh_until
            .replace(round.now + self.settings.shelf_life())
            .is_none()
        {
            (station.context.wake)();
        }
    }
}
