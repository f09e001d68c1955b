//! A job as a ranking holds it in memory, of which there may be millions.

use std::rc::Rc;

use rustc_hash::FxHashSet;

use super::entries::EntryPlace;
use crate::report::judge::{JobBrief, Usage, WaitPercents};
use crate::report::run::JobIdentity;
use crate::report::series::TimeSpan;
use crate::report::settings::Settings;

/// Where a row came from. Of two rows of one job, that from the later kind is preferred.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Origin {
    /// The saved ranking with this number.
    SavedByRelease02(u32),
    Saved(u32),
    Archives,
}

impl Origin {
    /// `None` for the archives.
    pub fn file(self) -> Option<u32> {
        match self {
            Self::SavedByRelease02(file) | Self::Saved(file) => Some(file),
            Self::Archives => None,
        }
    }
}

/// How a row stands to the period. Of two rows of one job, that of the later kind is preferred.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Standing {
    /// It was running at the period's end, but its saved figures go beyond that.
    RunningWithLaterFigures,
    Running,
    Ended,
}

#[derive(Clone, Debug)]
pub struct Row {
    pub id: Box<str>,
    /// Such as `4711_3`.
    pub array_id: Option<Box<str>>,
    /// It claimed an array id that is another job's.
    pub has_inherited_array_id: bool,
    pub name: Option<Rc<str>>,
    pub user: Option<Rc<str>>,
    pub uid: Option<u32>,
    pub account: Option<Rc<str>>,
    pub cluster: Option<Rc<str>>,
    pub restarts: Option<u32>,
    pub span: TimeSpan,
    /// Without the time for which it was suspended.
    pub seconds: f64,
    pub nodes: u32,
    pub missing_nodes: u32,
    /// 0 if it is not known.
    pub cpu_count: u32,
    pub gpu_count: u32,
    pub cores: Usage,
    pub gpus: Usage,
    pub waits: WaitPercents,
    /// Those of its findings, with spaces between them.
    pub codes: Rc<str>,
    /// Its code.
    pub bottleneck: Option<Rc<str>>,
    /// How many caveats count against it where another row has the same run.
    pub(super) caveats: u16,
    pub standing: Standing,
    pub origin: Origin,
    pub(super) entry: EntryPlace,
}

/// Keeps one copy of each text that many rows have.
#[derive(Default)]
pub struct SharedTexts(FxHashSet<Rc<str>>);

impl SharedTexts {
    fn get(&mut self, text: String) -> Rc<str> {
        self.0.get(&*text).cloned().unwrap_or_else(|| {
            let shared = Rc::<str>::from(text);
            self.0.insert(shared.clone());
            shared
        })
    }
}

impl Row {
    pub(super) fn new(
        JobBrief { job, cores, gpus, waits, codes, bottleneck, caveats }: JobBrief,
        standing: Standing,
        origin: Origin,
        entry: EntryPlace,
        texts: &mut SharedTexts,
    ) -> Self {
        Self {
            span: job.span(),
            seconds: job.duration() - job.suspended_seconds.unwrap_or_default(),
            missing_nodes: job.missing_nodes(),
            id: job.id.into(),
            array_id: job.array_id.map(Box::from),
            has_inherited_array_id: false,
            name: job.name.map(|name| texts.get(name)),
            user: job.user.map(|user| texts.get(user)),
            uid: job.uid,
            account: job.account.map(|account| texts.get(account)),
            cluster: job.cluster.map(|cluster| texts.get(cluster)),
            restarts: job.restarts,
            nodes: job.nodes,
            cpu_count: job.cpus.unwrap_or_default(),
            gpu_count: job.gpus,
            codes: texts.get(codes),
            bottleneck: bottleneck.map(|code| texts.get(code)),
            caveats: caveats as u16,
            cores,
            gpus,
            waits,
            standing,
            origin,
            entry,
        }
    }

    pub fn is_running(&self) -> bool {
        self.standing != Standing::Ended
    }

    pub fn owner(&self) -> Option<Rc<str>> {
        self.user.clone().or_else(|| self.uid.map(|uid| uid.to_string().into()))
    }

    /// The id of the array of which it is a task.
    pub fn array(&self) -> Option<&str> {
        Some(self.array_id.as_ref()?.split_once('_')?.0)
    }

    /// Whether it may have the other's cluster, id and owner. What is not known matches anything.
    pub fn is_of_same_job(&self, other: &Self) -> bool {
        let is_same_owner = match (&self.user, &other.user) {
            (Some(ours), Some(theirs)) => ours == theirs,
            _ => may_be_same(&self.uid, &other.uid),
        };
        self.id == other.id && is_same_owner && may_be_same(&self.cluster, &other.cluster)
    }

    /// Whether it is a row of exactly this job.
    pub fn has_identity(&self, job: &JobIdentity) -> bool {
        (&*self.id, self.uid, self.cluster.as_deref()) == (&job.id, job.uid, job.cluster.as_deref())
    }

    pub(super) fn weight(&self, settings: &Settings) -> Weight {
        let mut weight = Weight::of([self.cores, self.gpus], settings);
        // Nodes on which it had no step were as idle as can be, if that is why they are missing.
        let granted = self.cores.granted + self.gpus.granted * f64::from(settings.cores_per_gpu);
        weight.idle += granted * f64::from(self.missing_nodes) / f64::from(self.nodes.max(1));
        weight
    }
}

pub(super) fn may_be_same<T: PartialEq>(one: &Option<T>, other: &Option<T>) -> bool {
    one.is_none() || other.is_none() || one == other
}

/// What a ranking is sorted by, in core-seconds: waste, and where that is equal, idle time.
#[derive(Clone, Copy, Debug, Default)]
pub struct Weight {
    wasted: f64,
    idle: f64,
}

impl Weight {
    pub(super) fn of([cores, gpus]: [Usage; 2], settings: &Settings) -> Self {
        let weigh = |cores: f64, gpus: f64| cores + gpus * f64::from(settings.cores_per_gpu);
        Self { wasted: weigh(cores.wasted, gpus.wasted), idle: weigh(cores.idle, gpus.idle) }
    }

    pub(super) fn worst_first(self, other: Self) -> std::cmp::Ordering {
        other.wasted.total_cmp(&self.wasted).then(other.idle.total_cmp(&self.idle))
    }
}
