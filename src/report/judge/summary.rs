//! What is kept of a job once it has been judged: all that a ranking lists, and that a saved
//! ranking gives back. The names of the fields are the keys of the JSON.

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use super::bottleneck::Bottleneck;
use super::finding::{Finding, Waste};
use super::job::Waits;
use super::totals::Totals;
use crate::report::account::Quantity;
use crate::report::run::{JobIdentity, Run};
use crate::report::series::TimeSpan;

/// Who ran what, when, and on how much. Rankings of release 0.2 lack most of the optional ones.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct JobFacts {
    pub id: String,
    pub user: Option<String>,
    pub uid: Option<u32>,
    pub name: Option<String>,
    pub account: Option<String>,
    pub partition: Option<String>,
    pub cluster: Option<String>,
    pub array_id: Option<String>,
    pub het_id: Option<String>,
    pub sluid: Option<String>,
    /// How often it was requeued before this run.
    pub restarts: Option<u32>,
    pub start: f64,
    pub end: f64,
    /// How long it lasted, whatever the clocks did meanwhile.
    pub seconds: Option<f64>,
    pub suspended_seconds: Option<f64>,
    #[serde(default)]
    pub running: bool,
    /// Those that the archives know of. The counts below are of these nodes.
    pub nodes: u32,
    pub allocated_nodes: Option<u32>,
    /// Hardware threads.
    pub cpus: Option<u32>,
    pub cores: Option<u32>,
    #[serde(default)]
    pub gpus: u32,
}

impl JobFacts {
    fn of(run: &Run) -> Option<Self> {
        let job = run.job.clone()?;
        let suspended = run.nodes.iter().map(|node| node.account.amount(Quantity::Suspended));
        Some(Self {
            id: job.id,
            user: job.user,
            uid: job.uid,
            name: job.name,
            account: job.account,
            partition: job.partition,
            cluster: job.cluster,
            array_id: job.array_id,
            het_id: job.het_id,
            sluid: job.sluid,
            restarts: job.restarts,
            start: run.span.start,
            end: run.span.end,
            seconds: Some(run.seconds()),
            suspended_seconds: suspended.flatten().reduce(f64::max),
            running: run.is_running(),
            nodes: run.nodes.len() as u32,
            allocated_nodes: job.allocated_nodes,
            cpus: run.cpu_count(),
            cores: run.core_count(),
            gpus: run.gpu_count() as u32,
        })
    }

    /// Its ids and its owner.
    pub fn identity(&self) -> JobIdentity {
        JobIdentity {
            id: self.id.clone(),
            cluster: self.cluster.clone(),
            user: self.user.clone(),
            uid: self.uid,
            array_id: self.array_id.clone(),
            het_id: self.het_id.clone(),
            sluid: self.sluid.clone(),
            ..JobIdentity::default()
        }
    }

    pub fn owner(&self) -> Option<String> {
        self.identity().owner()
    }

    /// The id of the array of which it is a task.
    pub fn array(&self) -> Option<&str> {
        Some(self.array_id.as_ref()?.split_once('_')?.0)
    }

    pub fn span(&self) -> TimeSpan {
        TimeSpan { start: self.start, end: self.end }
    }

    pub fn duration(&self) -> f64 {
        self.seconds.unwrap_or(self.span().seconds())
    }

    pub fn is_of_release_0_2(&self) -> bool {
        self.seconds.is_none()
    }

    pub fn missing_nodes(&self) -> u32 {
        self.allocated_nodes.map_or(0, |allocated| allocated.saturating_sub(self.nodes))
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Summary {
    /// `None` for all that the nodes did.
    pub job: Option<JobFacts>,
    #[serde(default)]
    pub node_names: Vec<String>,
    /// What its findings waste. `None` where the grant is not known.
    pub wasted_core_seconds: Option<f64>,
    pub wasted_gpu_seconds: Option<f64>,
    /// Of the whole job, so all but the coverage are unknown if nodes are missing.
    pub totals: Totals,
    /// If nodes are missing, the totals of the others.
    pub partial_totals: Option<Box<Totals>>,
    /// What may have ended the job, then its others by what they wasted, and then the machine's.
    pub findings: Vec<Finding>,
    pub bottleneck: Option<Bottleneck>,
    /// Why the figures may fall short, a sentence each.
    #[serde(default)]
    pub caveats: Vec<String>,
}

impl Summary {
    pub(super) fn new(
        run: &Run,
        findings: Vec<Finding>,
        bottleneck: Option<Bottleneck>,
        caveats: Vec<String>,
    ) -> Self {
        let (mut totals, mut partial_totals) = (Totals::of_run(run), None);
        if run.missing_nodes() > 0 {
            let withheld = totals.withheld();
            partial_totals = Some(Box::new(std::mem::replace(&mut totals, withheld)));
        }
        let mut summary = Self {
            job: JobFacts::of(run),
            node_names: run.nodes.iter().map(|node| node.node.clone()).collect(),
            wasted_core_seconds: None,
            wasted_gpu_seconds: None,
            totals,
            partial_totals,
            findings,
            bottleneck,
            caveats,
        };
        summary.sum_waste();
        summary
    }

    /// From an entry of a saved ranking. Release 0.2 took all idle time for waste.
    pub fn parse(entry: &[u8]) -> serde_json::Result<Self> {
        let mut summary: Self = serde_json::from_slice(entry)?;
        summary.sum_waste();
        Ok(summary)
    }

    fn sum_waste(&mut self) {
        [self.wasted_core_seconds, self.wasted_gpu_seconds] = self.usage().map(Usage::known_waste);
    }

    /// Those of the nodes that are known, be they all or not.
    pub fn known_totals(&self) -> &Totals {
        self.partial_totals.as_deref().unwrap_or(&self.totals)
    }

    /// Of the cores and of the GPUs, on the nodes that are known.
    pub fn usage(&self) -> [Usage; 2] {
        let findings = self.findings.iter().map(|finding| (&*finding.code, finding.waste));
        LoadTotals::of(self.known_totals()).usage(Waste::of_findings(findings))
    }

    pub fn brief(&self) -> Option<JobBrief> {
        let [cores, gpus] = self.usage();
        let codes = Vec::from_iter(self.findings.iter().map(|finding| &*finding.code)).join(" ");
        let bottleneck = self.bottleneck.as_ref().map(|bottleneck| bottleneck.code.clone());
        Some(JobBrief {
            job: self.job.clone()?,
            cores,
            gpus,
            waits: LoadTotals::of(self.known_totals()).waits(),
            codes,
            bottleneck,
            caveats: self.caveats.len(),
        })
    }
}

/// What became of cores or of GPUs, in core-seconds or GPU-seconds.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Usage {
    /// 0 where the grant is not known.
    pub granted: f64,
    pub idle: f64,
    /// By findings. It may be more than `idle`, since a core that spins in vain is busy.
    pub wasted: f64,
}

impl Usage {
    pub fn known_grant(self) -> Option<f64> {
        (self.granted > 0.0).then_some(self.granted)
    }

    pub fn known_waste(self) -> Option<f64> {
        (self.granted > 0.0 || self.wasted > 0.0).then_some(self.wasted)
    }

    pub fn busy_percent(self) -> Option<f64> {
        self.known_grant().map(|granted| 100.0 * (1.0 - self.idle / granted))
    }
}

impl std::ops::AddAssign for Usage {
    fn add_assign(&mut self, other: Self) {
        self.granted += other.granted;
        self.idle += other.idle;
        self.wasted += other.wasted;
    }
}

/// How much of a job's time its tasks waited.
pub type WaitPercents = Waits<f32>;

/// As much of a [`Summary`] as it takes to rank the job. It is read from the same JSON, in a
/// fraction of the time.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(from = "BriefEntry")]
pub struct JobBrief {
    pub job: JobFacts,
    pub cores: Usage,
    pub gpus: Usage,
    pub waits: WaitPercents,
    /// Those of its findings, with spaces between them.
    pub codes: String,
    /// Its code.
    pub bottleneck: Option<String>,
    pub caveats: usize,
}

#[derive(Deserialize)]
struct BriefEntry {
    job: JobFacts,
    totals: LoadTotals,
    partial_totals: Option<LoadTotals>,
    findings: Vec<BriefFinding>,
    bottleneck: Option<BriefBottleneck>,
    #[serde(default)]
    caveats: Vec<IgnoredAny>,
}

#[derive(Deserialize)]
struct BriefFinding {
    code: String,
    wasted_core_seconds: f64,
    wasted_gpu_seconds: f64,
}

#[derive(Deserialize)]
struct BriefBottleneck {
    code: String,
}

/// The fields of [`Totals`] that make up a [`Usage`] and the [`WaitPercents`].
#[derive(Deserialize)]
struct LoadTotals {
    cpu_seconds: Option<f64>,
    granted_core_seconds: Option<f64>,
    idle_core_seconds: Option<f64>,
    gpu_busy_seconds: Option<f64>,
    granted_gpu_seconds: Option<f64>,
    idle_gpu_seconds: Option<f64>,
    cpu_wait_percent: Option<f64>,
    io_wait_percent: Option<f64>,
    memory_wait_percent: Option<f64>,
}

impl LoadTotals {
    fn of(totals: &Totals) -> Self {
        Self {
            cpu_seconds: totals.cpu_seconds,
            granted_core_seconds: totals.granted_core_seconds,
            idle_core_seconds: totals.idle_core_seconds,
            gpu_busy_seconds: totals.gpu_busy_seconds,
            granted_gpu_seconds: totals.granted_gpu_seconds,
            idle_gpu_seconds: totals.idle_gpu_seconds,
            cpu_wait_percent: totals.cpu_wait_percent,
            io_wait_percent: totals.io_wait_percent,
            memory_wait_percent: totals.memory_wait_percent,
        }
    }

    fn waits(&self) -> WaitPercents {
        Waits {
            cpu: self.cpu_wait_percent.unwrap_or_default() as f32,
            io: self.io_wait_percent.unwrap_or_default() as f32,
            memory: self.memory_wait_percent.unwrap_or_default() as f32,
        }
    }

    fn usage(&self, waste: Waste) -> [Usage; 2] {
        let usage = |granted: Option<f64>, busy: Option<f64>, idle: Option<f64>, wasted| {
            // Release 0.2 saved the busy and the idle time, but not the grant.
            let granted = granted.or(busy.zip(idle).map(|(busy, idle)| busy + idle));
            Usage { granted: granted.unwrap_or_default(), idle: idle.unwrap_or_default(), wasted }
        };
        let Waste { core_seconds, gpu_seconds } = waste;
        [
            usage(
                self.granted_core_seconds,
                self.cpu_seconds,
                self.idle_core_seconds,
                core_seconds,
            ),
            usage(
                self.granted_gpu_seconds,
                self.gpu_busy_seconds,
                self.idle_gpu_seconds,
                gpu_seconds,
            ),
        ]
    }
}

impl From<BriefEntry> for JobBrief {
    fn from(entry: BriefEntry) -> Self {
        let BriefEntry { job, totals, partial_totals, findings, bottleneck, caveats } = entry;
        let wastes = findings.iter().map(|finding| {
            let (core_seconds, gpu_seconds) =
                (finding.wasted_core_seconds, finding.wasted_gpu_seconds);
            (&*finding.code, Waste { core_seconds, gpu_seconds })
        });
        let totals = partial_totals.unwrap_or(totals);
        let [cores, gpus] = totals.usage(Waste::of_findings(wastes));
        let codes = Vec::from_iter(findings.iter().map(|finding| &*finding.code)).join(" ");
        let bottleneck = bottleneck.map(|bottleneck| bottleneck.code);
        Self { job, cores, gpus, waits: totals.waits(), codes, bottleneck, caveats: caveats.len() }
    }
}
