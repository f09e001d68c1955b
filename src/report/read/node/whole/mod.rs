//! Adds up all that a node did. A robot's records are split into recordings, one for each time that
//! it was switched on.

mod board;
mod host;

use std::collections::BTreeSet;
use std::path::PathBuf;

use super::cursor::ArchiveCursor;
use super::hardware::HardwareIncrement;
use super::identity::AgentIdentity;
use super::parts::PartAccounts;
use super::sample::Cadence;
use crate::report::read::Query;
use crate::report::read::history::{NodeHistory, multiplexing};
use crate::report::run::{NodeRun, PartKind};
use crate::report::series::{FINE_BINS, TimeSpan};
use board::BoardReader;
pub use host::HOST_METRICS;
use host::HostReader;

/// A recorder that changes archives, or waits for pmcd to restart, is back sooner than this.
const LONGEST_PAUSE_SECONDS: f64 = 60.0;
/// Within this time of an archive's start, pmlogger has logged each group once.
const FIRST_RECORDS_SECONDS: f64 = 5.0;

pub struct WholeNode {
    /// It does not yet have the name of its node.
    pub run: NodeRun,
    /// That of its first record.
    pub archive: PathBuf,
    /// Whether it is one of a robot's recordings, and not all of a node's time.
    pub is_recording: bool,
}

struct OpenWhole {
    run: NodeRun,
    archive: PathBuf,
    /// It is a Jetson, or its archives log no jobs.
    is_robot: bool,
    agent: AgentIdentity,
    /// How often the agent had restarted before it.
    earlier_restarts: u32,
    parts: PartAccounts,
    board: BoardReader,
    host: HostReader,
}

pub struct WholeReader<'a> {
    query: &'a Query,
    cadence: Cadence,
    open: Option<OpenWhole>,
    closed: Vec<OpenWhole>,
}

impl<'a> WholeReader<'a> {
    pub fn new(query: &'a Query) -> Self {
        Self { query, cadence: Cadence::default(), open: None, closed: Vec::new() }
    }

    /// Ends the recording if the cursor's next record begins another, and says whether it did.
    pub fn ends_before(&mut self, cursor: &ArchiveCursor) -> bool {
        let Some(time) = cursor.next_time() else { return false };
        let splits = self.query.splits_recordings;
        let Some(open) = self.open.as_mut().filter(|open| splits && open.is_robot) else {
            return false;
        };
        // An archive's first record need not be of the group that names the boot.
        let is_first = time - cursor.archive.extent.start < FIRST_RECORDS_SECONDS;
        let samples = cursor.samples().take(if is_first { usize::MAX } else { 1 });
        let agent = samples.map(|sample| AgentIdentity::of(&sample)).reduce(AgentIdentity::or);
        let pause = (time - open.run.span.end).abs();
        let ends = agent.is_some_and(|agent| agent.is_of_other_boot(open.agent))
            || pause > LONGEST_PAUSE_SECONDS && !self.cadence.is_one_step(pause);
        self.closed.extend(self.open.take_if(|_| ends));
        ends
    }

    /// Adds the cursor's next record. `restarts` is how often the agent has restarted so far.
    pub fn add(
        &mut self,
        cursor: &ArchiveCursor,
        mut increments: Vec<HardwareIncrement>,
        restarts: u32,
    ) {
        let Some(sample) = cursor.samples().next() else { return };
        let whole = self.open.get_or_insert_with(|| OpenWhole {
            run: NodeRun {
                span: TimeSpan { start: sample.time, end: sample.time },
                ..NodeRun::default()
            },
            archive: cursor.archive.archive.path().into(),
            is_robot: !cursor.archive.logs_jobs,
            agent: AgentIdentity::default(),
            earlier_restarts: restarts,
            parts: PartAccounts::default(),
            board: BoardReader::default(),
            host: HostReader::default(),
        });
        self.cadence.note(sample.time);
        // The reboot before a recording shows only in its first record that names the agent.
        if whole.agent == AgentIdentity::default() {
            whole.earlier_restarts = restarts;
        }
        whole.agent = AgentIdentity::of(&sample).or(whole.agent);
        (whole.run.span.end, whole.run.restarts) = (sample.time, restarts - whole.earlier_restarts);
        whole.board.read(&sample, &increments);
        whole.is_robot |= whole.board.is_found();
        increments.extend(whole.host.read(&sample, whole.is_robot));

        let fine = (self.query.has_charts && whole.is_robot).then_some(FINE_BINS);
        for HardwareIncrement { part, increment, .. } in increments {
            let quantity = &increment.quantity;
            match part {
                Some((kind, name)) => {
                    let bins = fine.or(self.query.part_bins(quantity));
                    whole.parts.of(kind, name).add(&increment, bins);
                }
                None => whole.run.account.add(&increment, fine.or(self.query.bins(quantity))),
            }
        }
    }

    pub fn note_clock_step(&mut self, seconds: f64) {
        self.open.iter_mut().for_each(|whole| whole.run.clock_step += seconds);
    }

    pub fn finish(self, history: &NodeHistory, events: &BTreeSet<String>) -> Vec<WholeNode> {
        let finish = |OpenWhole { mut run, archive, is_robot, parts, board, host, .. }| {
            run.parts = parts.finish();
            run.gpus = run.parts(PartKind::Gpu).map(|gpu| gpu.name.clone()).collect();
            run.seconds = (run.span.end - run.span.start - run.clock_step).max(0.0);
            run.span.end = run.span.end.max(run.span.start);
            if run.clock_step != 0.0 {
                run.clock_step = run.span.seconds() - run.seconds;
            }
            run.caveats = history.caveats(run.span);
            run.caveats.extend(multiplexing(&mut run.account));
            (run.events, run.is_gpu_grant_known) = (events.clone(), true);
            (run.board, run.host_memory) = (board.finish(), host.memory);
            WholeNode { run, archive, is_recording: is_robot && self.query.splits_recordings }
        };
        self.closed.into_iter().chain(self.open).map(finish).collect()
    }
}
