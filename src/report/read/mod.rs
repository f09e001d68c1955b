//! From archives to runs. It reads records as they were logged, and never interpolates.
//!
//! What belongs together is told by identifiers in the records, not by the names of files:
//!
//! 1. `archives` finds the archives, and from their metadata the times that a query needs.
//! 2. `node` reads a host's archives as one stream, and follows each run by its number.
//! 3. `hosts` does that on all CPUs, and again for host names that turn out to share a run.
//! 4. The parts of jobs wait in the `spool`, and `join` makes jobs of them as they are asked for.

mod archives;
mod history;
mod hosts;
mod join;
mod node;
mod progress;
mod recordings;
mod spool;

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::rc::Rc;
use std::sync::Arc;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::account::Quantity;
use super::parallel;
use super::run::{Caveat, Job, Run};
use super::series::{FINE_BINS, TimeSpan};
use super::words::{counted, natural_key};
use crate::source::jobs::DEFAULT_KEEP_ENDED;
use archives::{ArchivedHost, JobSearch};
pub use archives::{FoundFiles, find};
use hosts::{HostReading, PartEntry, ReadPlan};
use join::{Joiner, PlacedPart};
use node::{RecordedNode, WholeNode};
use progress::ArchiveDone;
pub use progress::ReadProgress;
use spool::Spool;

/// For how long final totals are served. So it is how far to read on each side of a job, and the
/// longest time without a record in which no job is lost.
const MARGIN_SECONDS: f64 = DEFAULT_KEEP_ENDED.as_secs_f64();

/// Stands for an identifier where there are too many to keep. It is the same in every run.
fn fingerprint(identifier: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    identifier.hash(&mut hasher);
    hasher.finish()
}

#[derive(Clone, Debug, PartialEq)]
pub enum Subject {
    /// By any of its ids, or by the name of one of its steps. Several jobs may have that id.
    Job(String),
    AllJobs,
    /// The hardware, whoever used it.
    Nodes,
}

impl Subject {
    fn search(&self) -> Option<JobSearch> {
        if let Self::Job(name) = self { Some(JobSearch::new(name)) } else { None }
    }
}

#[derive(Clone, Debug)]
pub struct Query {
    pub subject: Subject,
    /// The period. It has the runs that ended at or after its start and before its end, and as
    /// running those that had begun by its end but not ended.
    pub window: TimeSpan,
    /// Keep a fine series of every quantity, not just what findings need.
    pub has_charts: bool,
    /// For [`Subject::Nodes`]: if the archives are of one robot, keep its recordings apart.
    pub splits_recordings: bool,
    /// The hosts to read. With none, all.
    pub nodes: Vec<String>,
}

/// Findings are drawn from this many bins, however many were kept, so that every view agrees.
pub const JUDGED_BINS: usize = 32;
pub const CHART_BINS: usize = 128;
/// Fewer, since a job may have a hundred thousand CPUs.
const CORE_MAP_BINS: usize = 64;

impl Query {
    fn bins(&self, quantity: &Quantity) -> Option<usize> {
        let is_judged = matches!(quantity, Quantity::CpuTime | Quantity::Flops | Quantity::GpuBusy);
        self.has_charts.then_some(CHART_BINS).or(is_judged.then_some(JUDGED_BINS))
    }

    /// A node has many parts, so theirs are kept only where a chart shows them.
    fn part_bins(&self, quantity: &Quantity) -> Option<usize> {
        use Quantity::*;
        match quantity {
            LongestKernel => return self.has_charts.then_some(FINE_BINS),
            Cycles => return self.has_charts.then_some(CORE_MAP_BINS),
            _ => {}
        }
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
    pub faults: Vec<ArchiveFault>,
    query: Query,
    hosts: Arc<Vec<ArchivedHost>>,
    /// The places of the host names of each machine, as far as its records were read.
    machines: Vec<Vec<usize>>,
    /// From the first record that was read to the last.
    read: Option<TimeSpan>,
    nodes: Rc<Vec<RecordedNode>>,
    wholes: Vec<WholeNode>,
    /// In the order of their jobs.
    parts: Vec<PartEntry>,
    spool: Spool,
}

pub fn read(
    found: FoundFiles,
    query: &Query,
    progress: &mut dyn FnMut(ReadProgress),
) -> Result<Archived, Box<dyn std::error::Error>> {
    let FoundFiles { archives, mut faults, .. } = found;
    let (searching, subject) =
        (progress::count("Searching", archives.len(), progress), query.subject.clone());
    let survey = move |archive, tell: &dyn Fn(ArchiveDone)| {
        let surveyed = archives::survey(archive, &subject);
        tell(ArchiveDone);
        surveyed
    };
    let surveyed = parallel::map(Vec::from_iter(archives), survey, searching)?;
    let surveyed =
        surveyed.into_iter().filter_map(|one| one.map_err(|fault| faults.push(fault)).ok());
    let mut hosts = ArchivedHost::group(surveyed.collect());
    ArchivedHost::keep_only(&mut hosts, &query.nodes)?;
    let mut hosts = Arc::new(hosts);
    let splits_recordings = query.splits_recordings && hosts.len() == 1;
    let query = &Query { splits_recordings, ..query.clone() };

    let (spool, mut readings) = (Arc::new(Mutex::new(Spool::default())), Vec::new());
    for rank in JobSearch::RANKS {
        let spans = times_to_read(&hosts, query, rank);
        let plan = ReadPlan {
            query: query.clone(),
            rank,
            hosts: hosts.clone(),
            spans,
            spool: spool.clone(),
        };
        readings = plan.read(progress)?;
        faults.extend(readings.iter_mut().flat_map(|reading| reading.reply.faults.drain(..)));
        if query.subject.search().is_none() || readings.iter().any(|reading| reading.has_wanted_job)
        {
            break;
        }
    }
    // Damaged metadata comes first, since it is the cause of whatever else is wrong with an archive.
    let all = hosts.iter().flat_map(|host| &host.archives);
    let near = all.filter(|archive| archive.span().overlaps(query.window));
    faults.splice(..0, near.filter_map(|archive| archive.fault.clone()));
    faults.sort_by(|a, b| a.path.cmp(&b.path));
    faults.dedup_by(|a, b| a.path == b.path);
    for host in Arc::get_mut(&mut hosts).into_iter().flatten() {
        host.archives.iter_mut().for_each(|archive| archive.listings = Vec::new());
    }
    let spool = std::mem::take(&mut *spool.lock());
    Ok(Archived::new(query.clone(), hosts, readings, spool, faults))
}

/// For each host.
fn times_to_read(hosts: &[ArchivedHost], query: &Query, rank: u8) -> Vec<Option<TimeSpan>> {
    let TimeSpan { start, end } = query.window;
    let of_jobs = || archives::times_of_jobs(hosts, query.window, rank);
    match query.subject {
        Subject::Job(_) => of_jobs(),
        // Time without jobs is read too, for what the agent or the logger may have lost in it.
        Subject::AllJobs => {
            let period = TimeSpan { start: start - MARGIN_SECONDS, end: end + MARGIN_SECONDS };
            let with_period = |(host, jobs): (&ArchivedHost, Option<TimeSpan>)| {
                let logs_jobs = host.archives.iter().any(|archive| archive.logs_jobs);
                logs_jobs.then(|| jobs.map_or(period, |jobs| jobs.join(period)))
            };
            hosts.iter().zip(of_jobs()).map(with_period).collect()
        }
        Subject::Nodes => vec![Some(query.window); hosts.len()],
    }
}

impl Archived {
    fn new(
        query: Query,
        hosts: Arc<Vec<ArchivedHost>>,
        readings: Vec<HostReading>,
        spool: Spool,
        faults: Vec<ArchiveFault>,
    ) -> Self {
        let (mut nodes, mut parts, mut machines) = (Vec::new(), Vec::new(), Vec::new());
        let (mut ids_by_sluid, mut read, mut is_read) =
            (FxHashMap::default(), None, vec![false; hosts.len()]);
        parts.reserve_exact(readings.iter().map(|reading| reading.parts.len()).sum());
        for reading in readings {
            let first = nodes.len() as u32;
            parts.extend(
                reading.parts.iter().map(|&part| PartEntry { node: first + part.node, ..part }),
            );
            nodes.extend(reading.reply.nodes);
            ids_by_sluid.extend(reading.ids_by_sluid);
            read = reading.reply.spans.into_iter().chain(read).reduce(TimeSpan::join);
            reading.hosts.iter().for_each(|&host| is_read[host] = true);
            machines.push(reading.hosts);
        }
        machines.extend((0..hosts.len()).filter(|&host| !is_read[host]).map(|host| vec![host]));
        for part in &mut parts {
            part.job = ids_by_sluid.get(&part.job).copied().unwrap_or(part.job);
        }
        parts.sort_unstable_by_key(|part| part.job);

        let (mut uses, mut wholes) = (BTreeMap::new(), Vec::new());
        for node in &mut nodes {
            let own_name = node.name.clone();
            if let again @ 2.. = *uses.entry(node.name.clone()).and_modify(|n| *n += 1).or_insert(1)
            {
                node.name += &format!("#{again}");
            }
            for mut whole in node.wholes.drain(..) {
                whole.run.node.clone_from(if whole.is_recording { &own_name } else { &node.name });
                wholes.push(whole);
            }
        }
        Self { faults, query, hosts, machines, read, nodes: Rc::new(nodes), wholes, parts, spool }
    }

    /// The jobs that the query asks for, in no useful order but always the same. Each is put
    /// together as it is taken, so memory stays small if the caller drops it before the next.
    pub fn take_jobs(&mut self) -> impl Iterator<Item = io::Result<Job>> + use<> {
        let (query, nodes, search) =
            (self.query.clone(), self.nodes.clone(), self.query.subject.search());
        let (mut entries, spool) =
            (std::mem::take(&mut self.parts), std::mem::take(&mut self.spool));
        let jobs_of_next_id = move || {
            let job = entries.last()?.job;
            let own = entries.drain(entries.partition_point(|entry| entry.job < job)..);
            let parts = own.map(|entry| {
                Ok(PlacedPart { node: entry.node as usize, part: spool.get(entry.place)? })
            });
            Some(match parts.collect() {
                Ok(parts) => Joiner { query: &query, nodes: &nodes }
                    .jobs(parts)
                    .into_iter()
                    .map(Ok)
                    .collect(),
                Err(cause) => vec![Err(cause)],
            })
        };
        let mut all = std::iter::from_fn(jobs_of_next_id).flatten();
        let wanted = search.map(|search| wanted_jobs(&search, &mut all));
        wanted.into_iter().flatten().chain(all)
    }

    /// For [`Subject::Nodes`]: each of a robot's recordings, from the first to the last, or else all
    /// that the nodes did. There, machines of one host name are nodes of their own.
    pub fn take_wholes(&mut self) -> Vec<Run> {
        recordings::runs(std::mem::take(&mut self.wholes))
    }

    /// From the first record of any node to the last.
    pub fn span(&self) -> Option<TimeSpan> {
        let ours = self.hosts.iter().flat_map(|host| &host.archives).filter(|one| one.logs_hwperf);
        let known = ours.map(|one| TimeSpan { start: one.extent.start, end: one.extent.known_end });
        known.chain(self.read).reduce(TimeSpan::join)
    }

    /// Whether any archive logs jobs at all. A robot's does not.
    pub fn logs_jobs(&self) -> bool {
        self.hosts.iter().flat_map(|host| &host.archives).any(|archive| archive.logs_jobs)
    }

    /// Why jobs of this time may be missing or short, at most one of a kind for each node. It is
    /// for a ranking. A run's own are in its nodes.
    pub fn caveats(&self, span: TimeSpan) -> Vec<NodeCaveat> {
        let span = self.span().map_or(span, |archived| archived.within(span));
        let mut caveats = Vec::new();
        for RecordedNode { name, history, .. } in
            self.nodes.iter().filter(|_| span.start <= span.end)
        {
            let own = history.caveats(span).into_iter();
            caveats.extend(own.map(|caveat| NodeCaveat { node: name.clone(), caveat }));
        }
        caveats.sort_by_cached_key(|caveat| natural_key(&caveat.node));
        caveats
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
        counted(self.machines.len(), "node")
    }

    /// The name of each node that logs what the query is about, and whether it did in this time.
    fn logging(&self, span: TimeSpan) -> impl Iterator<Item = (&str, bool)> {
        let needs_jobs = self.query.subject != Subject::Nodes;
        self.machines.iter().filter_map(move |hosts| {
            let logged =
                hosts.iter().filter_map(|&host| self.hosts[host].has_logged(span, needs_jobs));
            Some((&*self.hosts[hosts[0]].name, logged.max()?))
        })
    }

    /// How many nodes have archives of this time.
    pub fn nodes_logged(&self, span: TimeSpan) -> usize {
        self.logging(span).filter(|&(_, has_logged)| has_logged).count()
    }

    /// The nodes that have archives, but none of this time.
    pub fn nodes_not_logged(&self, span: TimeSpan) -> Vec<String> {
        let silent = self.logging(span).filter(|&(_, has_logged)| !has_logged);
        let mut silent: Vec<_> = silent.map(|(name, _)| name.to_owned()).collect();
        silent.sort_by_cached_key(|name| natural_key(name));
        silent
    }
}

/// A job that is submitted from a task of an array inherits the variables that name that task. So of
/// the jobs of a cluster that claim to be one task, it is the one that was numbered first.
fn wanted_jobs(
    search: &JobSearch,
    all: impl Iterator<Item = io::Result<Job>>,
) -> Vec<io::Result<Job>> {
    let mut jobs: Vec<_> =
        all.filter_map(|job| job.map(|job| search.narrow(job)).transpose()).collect();
    let claim = |job: &io::Result<Job>| {
        let job = job.as_ref().ok().map(Job::identity).filter(|job| search.is_for_task(job))?;
        Some(((job.cluster.clone(), job.uid), natural_key(&job.id)))
    };
    let claims: Vec<_> = jobs.iter().filter_map(claim).collect();
    jobs.retain(|job| {
        claim(job).is_none_or(|own| !claims.iter().any(|other| other.0 == own.0 && other.1 < own.1))
    });
    jobs
}
