//! What the archives say of one run of a job, or of all their time.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::account::{Account, Quantity};
use super::board::BoardRecord;
use super::series::TimeSpan;
use super::words::natural_key;

/// What the scheduler says of a job. `None` is what is not known, as in archives of 0.1 and 0.2.
///
/// A job is its cluster, id and owner. With `restarts` and the start of its [`Run`], those tell one
/// run from all others.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct JobIdentity {
    /// Slurm's number for it, or else the name of its cgroup without `job_`.
    pub id: String,
    pub cluster: Option<String>,
    pub user: Option<String>,
    pub uid: Option<u32>,
    /// The user's own text, as are the two below if no prolog gave them.
    pub name: Option<String>,
    pub account: Option<String>,
    pub partition: Option<String>,
    /// Such as `4711_3`.
    pub array_id: Option<String>,
    /// Such as `4711+1`.
    pub het_id: Option<String>,
    pub sluid: Option<String>,
    /// How often it was requeued before this run.
    pub restarts: Option<u32>,
    /// How many nodes it was allocated. The archives may know of fewer: see [`Run::missing_nodes`].
    pub allocated_nodes: Option<u32>,
}

impl JobIdentity {
    /// Takes what it lacks from another part of the same run.
    pub(super) fn completed_by(self, other: &Self) -> Self {
        let either =
            |ours: Option<String>, theirs: &Option<String>| ours.or_else(|| theirs.clone());
        // A job whose cgroup is named by its SLUID has that as its id until its number is read.
        let lacks_number = other.sluid.as_ref() == Some(&self.id);
        Self {
            id: if lacks_number { other.id.clone() } else { self.id },
            cluster: either(self.cluster, &other.cluster),
            user: either(self.user, &other.user),
            uid: self.uid.or(other.uid),
            name: either(self.name, &other.name),
            account: either(self.account, &other.account),
            partition: either(self.partition, &other.partition),
            array_id: either(self.array_id, &other.array_id),
            het_id: either(self.het_id, &other.het_id),
            sluid: either(self.sluid, &other.sluid),
            restarts: self.restarts.or(other.restarts),
            allocated_nodes: self.allocated_nodes.max(other.allocated_nodes),
        }
    }

    pub fn owner(&self) -> Option<String> {
        self.user.clone().or(self.uid.map(|uid| uid.to_string()))
    }

    /// By name or by number.
    pub fn is_owned_by(&self, user: &str) -> bool {
        self.user.as_deref() == Some(user) || self.uid.is_some_and(|uid| user.parse() == Ok(uid))
    }

    /// Whether `name` is one of its ids, as `sacct` takes them. An array's id names only the task
    /// that has that number.
    pub fn is_named(&self, name: &str) -> bool {
        let others = [&self.array_id, &self.het_id, &self.sluid].into_iter().flatten();
        name.strip_prefix("job_") == Some(&self.id) || others.chain([&self.id]).any(|id| id == name)
    }

    /// The step, such as `batch`, if `name` is that of one of its steps, such as `4711.batch`.
    pub fn step_in<'a>(&self, name: &'a str) -> Option<&'a str> {
        split_step(name).filter(|(job, _)| self.is_named(job)).map(|(_, step)| step)
    }
}

/// Takes the name of a Slurm step apart into those of the job and the step.
pub fn split_step(name: &str) -> Option<(&str, &str)> {
    name.rsplit_once('.').filter(|(_, step)| {
        let is_numbered = step.split('+').all(|number| number.parse::<u32>().is_ok());
        is_numbered || matches!(*step, "batch" | "extern" | "interactive")
    })
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Ending {
    /// With its final totals.
    Whole,
    /// It was gone at a later sample, up to this many seconds on, and left no final totals.
    MissingTail(f64),
    /// It had not ended by the end of the period, or it is in the last sample that the node has.
    #[default]
    Running,
}

/// Why what the archives hold of a node may fall short of what happened there.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Caveat {
    /// Nothing was logged for this long. A job's totals bridge that, but its charts and its GPUs'
    /// own rows do not, and jobs that ran only then are missing.
    LoggerDown { seconds: f64 },
    /// The agent dropped the final totals of this many jobs, perhaps before they were logged.
    DroppedJobs { count: u64 },
    /// The agent had no room for this many traced programs or threads.
    DroppedThreads { count: u64 },
    /// Records are this far apart, which is longer than final totals are served. Short jobs and the
    /// ends of others are missing.
    SparseRecords { seconds: f64 },
    /// Events took turns on the CPU's counters, so their counts are the kernel's estimates. This is
    /// the least share of the time, from 0 to 1, for which one of them was really counted.
    Multiplexed { share: f64 },
    /// An archive can be read only up to this time, in seconds since 1970.
    DamagedTail { since: f64 },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum PartKind {
    Gpu,
    /// A MIG instance of the node, named `gpu3.gi2`. In a job's run it is one of the GPUs instead.
    Mig,
    /// One code on one GPU, named `gpu0.xid79`.
    Xid,
    Engine,
    Rail,
    Zone,
    /// A cooling device that lowers a clock.
    Throttle,
    /// A hardware thread.
    Cpu,
    /// Named `PID.N THREAD`.
    CudaThread,
    /// Named `PID COMMAND`, as are the two below.
    CudaProcess,
    JetsonProcess,
    JetsonThread,
}

impl PartKind {
    pub fn is_traced(self) -> bool {
        matches!(self, Self::CudaThread | Self::CudaProcess)
    }
}

/// The GPU that a name such as `gpu3`, `gpu3.gi2` or `gpu3.xid79` is of.
pub fn board_of(name: &str) -> &str {
    name.split('.').next().unwrap_or(name)
}

/// A GPU, a rail, a thread or the like, on a node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NodePart {
    pub kind: PartKind,
    pub name: String,
    pub account: Account,
}

/// One node's share of a [`Run`]: all the job's steps there, and the pauses between them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct NodeRun {
    pub node: String,
    pub job: Option<JobIdentity>,
    /// By the node's clock, which may have stepped. For a duration take `seconds`.
    pub span: TimeSpan,
    /// For how long the job had the node, by a clock that never steps. Time for which it was
    /// suspended is in it, and so are pauses, unless the archives lack the scheduler's facts.
    pub seconds: f64,
    /// The part of `seconds` in which the job had the node but no step there, and the agent did
    /// not follow it: before, between and after its steps.
    /// It is idle time in `CpuTime`, and no counter covers it.
    pub pause_seconds: f64,
    /// The part of `seconds` that the job's CPU time and memory peak may lack. A pause in which
    /// nothing was logged is here, and not in `pause_seconds`.
    pub unread_seconds: f64,
    /// By how much the node's clock was set forward meanwhile, or back if it is negative.
    pub clock_step: f64,
    pub ending: Ending,
    /// The job is known to have gone on after the end of the period.
    pub is_cut: bool,
    /// Of the agent, where they cost counts.
    pub restarts: u32,
    /// The scheduler's start is not in the archive, so the span begins when the agent saw the job.
    pub is_start_estimated: bool,
    /// The hardware threads that the job was granted, if that is known. In archives without
    /// `hwperf.job.cpu.granted`, they are those on which it could run.
    pub cpus: Option<u32>,
    /// The physical cores on which those lie, if that is known. A job is judged against these. In
    /// archives without `hwperf.job.cpu.cores`, they are `cpus`.
    pub cores: Option<u32>,
    /// The hardware threads on which it could run. More than `cpus` if its cpuset was inherited.
    pub usable_cpus: Option<u32>,
    pub memory_limit: Option<f64>,
    /// All that it held, measured or not. A MIG instance counts as one, and its board does not.
    pub gpus: BTreeSet<String>,
    /// Whether the scheduler said which GPUs are the job's. If not, the base of `GpuBusy` is only
    /// the time for which the job had a process on them. Archives without
    /// `hwperf.job.gpu.granted` cannot say, and are taken at their word.
    pub is_gpu_grant_known: bool,
    /// Those of `gpus` that are MIG instances, such as `gpu3.gi2`.
    pub mig_instances: BTreeSet<String>,
    /// Those that concern the job's time on this node, at most one of each kind.
    pub caveats: Vec<Caveat>,
    /// The names of all that were logged, measured or not.
    pub events: BTreeSet<String>,
    pub account: Account,
    pub parts: Vec<NodePart>,
    /// Only of all that a node did, and only if it is a Jetson.
    pub board: Option<Box<BoardRecord>>,
    /// All the node's memory, where its `HostMemory` is known.
    pub host_memory: Option<f64>,
}

impl NodeRun {
    /// `seconds` without the time for which the job was suspended.
    pub fn active_seconds(&self) -> f64 {
        (self.seconds - self.account.amount(Quantity::Suspended).unwrap_or_default()).max(0.0)
    }

    /// How a finding names one of its GPUs.
    pub fn place_of(&self, gpu: &str) -> String {
        format!("{} {gpu}", self.node)
    }

    pub fn parts(&self, kind: PartKind) -> impl Iterator<Item = &NodePart> {
        self.parts.iter().filter(move |part| part.kind == kind)
    }
}

/// All that the archives hold of one cluster, id and owner.
#[derive(Clone, Debug, PartialEq)]
pub struct Job {
    /// At least one, in the order of time.
    runs: Vec<Run>,
    /// All of them as one, if there are several and the archives cannot tell a step from a requeue.
    sum: Option<Run>,
}

impl Job {
    pub(super) fn new(runs: Vec<Run>, sum: Option<Run>) -> Self {
        Self { runs, sum }
    }

    pub(super) fn has_run(&self, is_it: impl Fn(&JobIdentity) -> bool) -> bool {
        self.runs.iter().filter_map(|run| run.job.as_ref()).any(is_it)
    }

    /// `is_kept` must pick at least one of its runs.
    pub(super) fn with_only(mut self, is_kept: impl Fn(&JobIdentity) -> bool) -> Self {
        if self.sum.is_none() {
            self.runs.retain(|run| run.job.as_ref().is_some_and(&is_kept));
        }
        self
    }

    /// That of its last run.
    pub fn identity(&self) -> &JobIdentity {
        let last = self.sum.as_ref().or(self.runs.last());
        last.and_then(|run| run.job.as_ref()).expect("a job has a run")
    }

    /// Those of the runs that [`Self::into_run`] numbers.
    pub fn spans(&self) -> Vec<TimeSpan> {
        self.runs.iter().map(|run| run.span).collect()
    }

    /// Whether its runs may be steps as well as requeues, so that it is reported as their sum.
    pub fn is_summed(&self) -> bool {
        self.sum.is_some()
    }

    /// The run with this number, from 1. With no number, the sum if it has one, or else the last.
    pub fn into_run(mut self, number: Option<usize>) -> Option<Run> {
        match number {
            Some(number) => self.runs.into_iter().nth(number.checked_sub(1)?),
            None => self.sum.or_else(|| self.runs.pop()),
        }
    }

    /// What a ranking lists: the sum if it has one, or else each run.
    pub fn into_ranked(self) -> Vec<Run> {
        self.sum.map_or(self.runs, |sum| vec![sum])
    }
}

/// A job from its start until it ended or was requeued, with all its steps. It is never cut at the
/// start of a period. If it [is running](Self::is_running), its figures are those so far.
#[derive(Clone, Debug, PartialEq)]
pub struct Run {
    /// None for all that the nodes did.
    pub job: Option<JobIdentity>,
    pub span: TimeSpan,
    /// At least one, in the order of their names.
    pub nodes: Vec<NodeRun>,
}

impl Run {
    pub fn of(mut nodes: Vec<NodeRun>) -> Option<Self> {
        nodes.sort_by_cached_key(|node| natural_key(&node.node));
        let span = nodes.iter().map(|node| node.span).reduce(TimeSpan::join)?;
        // A step may have a name of its own, so the facts of the first part come first.
        let mut first_to_last: Vec<_> = nodes.iter().collect();
        first_to_last.sort_by(|a, b| a.span.start.total_cmp(&b.span.start));
        let mut known = first_to_last.into_iter().filter_map(|node| node.job.as_ref());
        let job = known.next().map(|first| known.fold(first.clone(), JobIdentity::completed_by));
        Some(Self { job, span, nodes })
    }

    pub fn gpu_count(&self) -> usize {
        self.nodes.iter().map(|node| node.gpus.len()).sum()
    }

    pub fn has_mig_instances(&self) -> bool {
        self.nodes.iter().any(|node| !node.mig_instances.is_empty())
    }

    /// `None` unless it is known for every node.
    pub fn cpu_count(&self) -> Option<u32> {
        self.nodes.iter().try_fold(0, |sum: u32, node| Some(sum.saturating_add(node.cpus?)))
    }

    /// `None` unless it is known for every node.
    pub fn core_count(&self) -> Option<u32> {
        self.nodes.iter().try_fold(0, |sum: u32, node| Some(sum.saturating_add(node.cores?)))
    }

    /// How long it lasted, whatever the clocks did meanwhile.
    pub fn seconds(&self) -> f64 {
        let steps = self.nodes.iter().map(|node| node.clock_step);
        let step = steps.max_by(|a, b| a.abs().total_cmp(&b.abs())).unwrap_or_default();
        let longest = self.nodes.iter().map(|node| node.seconds).fold(0.0, f64::max);
        if step == 0.0 { self.span.seconds() } else { (self.span.seconds() - step).max(longest) }
    }

    /// How many of its allocated nodes the archives say nothing of: it had no step there, or their
    /// archives were not given. Its totals are then not those of the whole job.
    pub fn missing_nodes(&self) -> usize {
        let allocated = self.job.as_ref().and_then(|job| job.allocated_nodes);
        allocated.map_or(0, |count| (count as usize).saturating_sub(self.nodes.len()))
    }

    /// Whether it had not ended by the end of the period, or of the archives. It then counts in a
    /// later period.
    pub fn is_running(&self) -> bool {
        let last = self.nodes.iter().max_by(|a, b| a.span.end.total_cmp(&b.span.end));
        let is_in_last_sample = last.is_some_and(|node| node.ending == Ending::Running);
        self.job.is_some() && (is_in_last_sample || self.nodes.iter().any(|node| node.is_cut))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_is_named_as_sacct_names_it() {
        let job = JobIdentity {
            id: "4714".into(),
            array_id: Some("4711_3".into()),
            sluid: Some("s5K1KKYAYG5D00".into()),
            ..JobIdentity::default()
        };
        for name in ["4714", "job_4714", "4711_3", "s5K1KKYAYG5D00"] {
            assert!(job.is_named(name), "{name}");
            assert_eq!(job.step_in(&format!("{name}.batch")), Some("batch"));
            assert_eq!(job.step_in(&format!("{name}.12")), Some("12"));
        }
        for name in ["4711", "4711_30", "471", "4714.server", "4714."] {
            assert!(!job.is_named(name) && job.step_in(name).is_none(), "{name}");
        }
    }
}
