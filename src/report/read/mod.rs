//! From archives to runs. It reads records as they were logged, and never interpolates.
//!
//! `nodes` finds the archives and picks those that matter from their metadata. Each node's are
//! then read by a process of its own (`node`), so that whatever a damaged file does to libpcp
//! costs only that node. There `jobs` and `hardware` turn the metrics of `sources` into accounts.

mod hardware;
mod jobs;
mod node;
mod nodes;
mod parallel;
mod sample;
mod sources;

use std::path::PathBuf;
use std::process::Command;

use serde::{Deserialize, Serialize};

use super::account::Quantity;
use super::run::{Caveat, Job, NodeRun, Run};
use super::series::TimeSpan;
use super::words::counted;
use crate::pcp::client;
use node::NodeRequest;
pub use node::serve_request;
use nodes::ArchivedNode;
pub use parallel::ReadProgress;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Subject {
    /// By any of its ids, or by the name of one of its steps. Several jobs may have that id.
    Job(String),
    AllJobs,
    /// The hardware, whoever used it.
    Nodes,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Query {
    pub subject: Subject,
    /// The period. It has the runs that ended at or after its start and before its end, and as
    /// running those that had begun by its end but not ended.
    pub window: TimeSpan,
    /// Keep a fine series of every quantity, not just what findings need.
    pub has_charts: bool,
}

/// Findings are drawn from this many bins, however many were kept, so that every view agrees.
pub const JUDGED_BINS: usize = 32;
pub const CHART_BINS: usize = 128;

impl Query {
    fn bins(&self, quantity: &Quantity) -> Option<usize> {
        let is_judged = matches!(quantity, Quantity::CpuTime | Quantity::Flops | Quantity::GpuBusy);
        self.has_charts.then_some(CHART_BINS).or(is_judged.then_some(JUDGED_BINS))
    }

    /// A node has many parts, so theirs are kept only where a chart shows them.
    fn part_bins(&self, quantity: &Quantity) -> Option<usize> {
        use Quantity::*;
        let is_charted = matches!(
            quantity,
            GpuBusy | GpuEnergy | Temperature | EngineBusy | KernelTime | BoardEnergy
        );
        (self.has_charts && (is_charted || quantity.is_profiled())).then_some(CHART_BINS)
    }
}

/// Something that could not be read, or not in full.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ArchiveFault {
    pub path: String,
    pub cause: String,
}

impl ArchiveFault {
    fn new(path: &std::path::Path, cause: impl ToString) -> Self {
        Self { path: path.display().to_string(), cause: cause.to_string() }
    }
}

impl std::fmt::Display for ArchiveFault {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "{}: {}", self.path, self.cause)
    }
}

/// A caveat about a node's archives, whichever jobs ran there.
#[derive(Clone, Debug, PartialEq)]
pub struct NodeCaveat {
    pub node: String,
    pub caveat: Caveat,
}

pub struct Archived {
    runs: Vec<NodeRun>,
    pub faults: Vec<ArchiveFault>,
    nodes: Vec<ArchivedNode>,
    caveats: Vec<(TimeSpan, NodeCaveat)>,
    logs_jobs: bool,
}

impl Archived {
    /// The jobs that the query asks for, in no useful order but always the same. Each is put
    /// together as it is taken, so memory stays small if the caller drops it before the next.
    pub fn take_jobs(&mut self) -> impl Iterator<Item = std::io::Result<Job>> + use<> {
        let runs = Run::group(std::mem::take(&mut self.runs));
        let id = |run: &Run| run.job.as_ref().map(|job| job.id.clone());
        let jobs = runs.chunk_by(|a, b| id(a) == id(b)).map(|runs| Ok(Job::new(runs.into(), None)));
        jobs.collect::<Vec<_>>().into_iter()
    }

    /// All that the nodes did, for [`Subject::Nodes`]. Recordings of one host name that overlap in
    /// time are nodes of their own.
    pub fn take_whole(&mut self) -> Option<Run> {
        Run::of(std::mem::take(&mut self.runs))
    }

    /// From the first record of any node to the last.
    pub fn span(&self) -> Option<TimeSpan> {
        self.nodes.iter().map(ArchivedNode::span).reduce(TimeSpan::join)
    }

    /// Whether any archive of the period logs jobs at all. A robot's does not.
    pub fn logs_jobs(&self) -> bool {
        self.logs_jobs
    }

    /// Why jobs of this time may be missing or short, at most one of a kind for each node. It is
    /// for a ranking, and for a job that was not found. A run's own are in its nodes.
    pub fn caveats(&self, span: TimeSpan) -> Vec<NodeCaveat> {
        let near = self.caveats.iter().filter(|(during, _)| during.overlaps(span));
        near.map(|(_, caveat)| caveat.clone()).collect()
    }

    /// The nodes on which a run may also have been, since nothing of its time is archived for
    /// them. There are none if the run has all the nodes that it was allocated.
    pub fn nodes_not_logged_for(&self, run: &Run) -> Vec<String> {
        let is_counted = run.job.as_ref().is_some_and(|job| job.allocated_nodes.is_some());
        if is_counted && run.missing_nodes() == 0 {
            return Vec::new();
        }
        let mut silent = self.nodes_not_logged(run.span);
        silent.retain(|name| run.nodes.iter().all(|node| node.node != *name));
        silent
    }

    pub fn nodes_searched(&self) -> String {
        counted(self.nodes.len(), "node")
    }

    /// The nodes that have archives, but none of this time.
    pub fn nodes_not_logged(&self, span: TimeSpan) -> Vec<String> {
        let silent = self.nodes.iter().filter(|node| !node.may_cover(span));
        silent.map(|node| node.name.clone()).collect()
    }
}

/// What lies at some paths and below them.
pub struct FoundFiles {
    /// The files that may be saved rankings: each `*.json` in a directory, and each that was named
    /// and is no archive.
    pub rankings: Vec<PathBuf>,
    paths: Vec<PathBuf>,
}

/// Fails if a path has neither an archive nor a saved ranking.
pub fn find(paths: &[PathBuf]) -> Result<FoundFiles, Box<dyn std::error::Error>> {
    let is_ranking = |path: &PathBuf| path.extension().is_some_and(|suffix| suffix == "json");
    let (rankings, paths) = paths.iter().cloned().partition(is_ranking);
    Ok(FoundFiles { rankings, paths })
}

/// `reader` makes a command that calls [`serve_request`].
pub fn read(
    found: FoundFiles,
    query: &Query,
    reader: fn() -> std::io::Result<Command>,
    progress: &mut dyn FnMut(ReadProgress),
) -> Result<Archived, Box<dyn std::error::Error>> {
    client::load()?;
    let mut faults = Vec::new();
    let nodes = nodes::find(&found.paths, query, &mut faults, progress)?;
    let requests = nodes.iter().map(|node| NodeRequest {
        node: node.name.clone(),
        query: query.clone(),
        visits: node.visits(query),
    });
    let requests: Vec<_> = requests.filter(|request| !request.visits.is_empty()).collect();
    let total = requests.iter().map(|request| request.visits.len()).sum();
    let ask = move |request: NodeRequest, tick: &dyn Fn()| request.ask(reader(), tick);
    let mut runs = Vec::new();
    for reply in parallel::map(requests, ask, ReadProgress::new("Reading", total), progress)? {
        runs.extend(reply.runs);
        faults.extend(reply.faults);
    }
    faults.sort_by(|a, b| a.path.cmp(&b.path));
    faults.dedup_by(|a, b| a.path == b.path);
    Ok(Archived { runs, faults, nodes, caveats: Vec::new(), logs_jobs: true })
}
