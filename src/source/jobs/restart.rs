//! What is kept of the jobs across a restart of the agent, and how it is taken up again.
//!
//! Ended runs are written as they end, so they outlast a crash. Running jobs' totals are written
//! only when the agent stops: totals from before a crash would be lower than those already served.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use serde::{Deserialize, Serialize};

use super::accounting::{Accounting, EndedRun, Progress};
use super::discovery::job::TrackedJob;
use super::discovery::job::task::TaskFacts;
use super::discovery::scan::CgroupDir;
use super::state_file::StateFile;
use super::usage::metered::CgroupHistory;
use super::usage::total::UsageTotal;
use crate::os::clock;

/// The file is replaced when it has this many entries more than twice those that are needed.
const SPARE_ENTRIES: usize = 64;
/// How long to wait before replacing the file again, if that has failed.
const RETRY: Duration = Duration::from_secs(60);

/// One line of the state file. Releases may add fields and kinds, but never change them.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Entry {
    Ended(Arc<EndedRun>),
    Steps(Box<SavedSteps>),
    Running(Box<SavedJob>),
    /// An agent has taken up the running jobs above this line, so their totals are out of date.
    Resumed,
}

/// What a job that the prolog has announced has used in its cgroups.
#[derive(Clone, Serialize, Deserialize)]
struct SavedSteps {
    boot: Option<Arc<str>>,
    run: u32,
    /// When this was so, by the monotonic clock.
    at: Duration,
    earlier: UsageTotal,
    present: Option<(CgroupDir, UsageTotal)>,
}

/// A job that was running when the agent stopped.
#[derive(Serialize, Deserialize)]
pub struct SavedJob {
    boot: Option<Arc<str>>,
    run: u32,
    cgroup: Option<CgroupDir>,
    uid: Option<u32>,
    task: Option<TaskFacts>,
    #[serde(default)]
    history: CgroupHistory,
    progress: Progress,
    /// The job's final totals, in case it ends before the next agent starts.
    if_gone: Arc<EndedRun>,
}

pub struct Restart {
    /// There is none if the agent stores nothing.
    file: Option<StateFile>,
    boot: Option<Arc<str>>,
    /// The jobs that the last agent left and that have not been found yet.
    running: Vec<SavedJob>,
    steps: BTreeMap<u32, Box<SavedSteps>>,
    /// By run, what the last agent saw of the cgroups of the jobs that have just been found.
    histories: BTreeMap<u32, CgroupHistory>,
    retry_at: Option<Instant>,
}

impl Restart {
    /// Reads the state file, and serves its ended runs again.
    pub fn load(directory: Option<&Path>, accounting: &Accounting) -> Self {
        let (mut file, boot) = (directory.map(StateFile::new), accounting.boot());
        let (mut ended, mut running, mut steps) = (Vec::new(), Vec::new(), BTreeMap::new());
        for entry in file.iter_mut().flat_map(StateFile::load) {
            match entry {
                Entry::Ended(run) => ended.push(run),
                Entry::Steps(saved) if saved.boot == boot => _ = steps.insert(saved.run, saved),
                Entry::Steps(_) => {}
                Entry::Running(job) => running.push(*job),
                Entry::Resumed => running.clear(),
            }
        }
        accounting.restore_ended(ended);
        // Unless the file says that they were taken up, another agent could take them up again.
        if !running.is_empty() && !file.as_mut().is_some_and(|f| f.append(&[Entry::Resumed])) {
            running.clear();
        }
        Self { file, boot, running, steps, histories: BTreeMap::new(), retry_at: None }
    }

    /// Gives a job what the last agent knew of it, and returns its totals.
    pub fn resume(&mut self, job: &mut TrackedJob) -> Option<Progress> {
        let is_same = |saved: &SavedJob| saved.run == job.info.run && saved.boot == self.boot;
        let saved = self.running.swap_remove(self.running.iter().position(is_same)?);
        job.info.uid = job.info.uid.or(saved.uid);
        job.task = saved.task;
        job.combine_facts();
        if saved.cgroup.is_some_and(|cgroup| !cgroup.is_gone()) {
            self.histories.insert(saved.run, saved.history);
        }
        Some(saved.progress)
    }

    pub fn take_history(&mut self, job: &TrackedJob) -> Option<CgroupHistory> {
        self.histories.remove(&job.info.run)
    }

    /// Ends the jobs that the last agent left, and that a whole scan has not found.
    pub fn end_the_rest(&mut self, is_running: impl Fn(u32) -> bool, accounting: &Accounting) {
        self.steps.retain(|&run, _| is_running(run));
        // A job whose cgroup is still there has not ended, but has left the config.
        let has_ended = |job: &SavedJob| {
            job.boot != self.boot || job.cgroup.as_ref().is_none_or(CgroupDir::is_gone)
        };
        let ended = std::mem::take(&mut self.running).into_iter().filter(has_ended);
        let runs = Vec::from_iter(ended.map(|job| job.if_gone));
        self.append(runs.iter().cloned().map(Entry::Ended).collect());
        accounting.restore_ended(runs);
    }

    /// What an announced job that is older than the agent has used in cgroups that have gone.
    pub fn earlier_usage(&self, job: &TrackedJob, mut total: UsageTotal) -> UsageTotal {
        let present = job.cgroups.directories.first();
        let Some(saved) = self.steps.get(&job.info.run) else {
            let seen_from = job.cgroup_start.unwrap_or_else(SystemTime::now);
            let unseen = job.info.start.and_then(|start| seen_from.duration_since(start).ok());
            total.unread = unseen.unwrap_or_default();
            return total;
        };
        total = saved.earlier;
        match &saved.present {
            Some((cgroup, _)) if Some(cgroup) == present => return total,
            Some((_, last)) => total.add(last),
            None => {}
        }
        total.unread += clock::monotonic().saturating_sub(saved.at);
        total
    }

    fn steps_of(
        &self,
        job: &TrackedJob,
        earlier: UsageTotal,
        present: Option<UsageTotal>,
    ) -> Box<SavedSteps> {
        let present = job.cgroups.directories.first().cloned().zip(present);
        let (boot, at) = (self.boot.clone(), clock::monotonic());
        Box::new(SavedSteps { boot, run: job.info.run, at, earlier, present })
    }

    /// Saves what a job has used in its cgroups, of which one has just gone.
    pub fn save_steps(&mut self, job: &TrackedJob, earlier: UsageTotal) {
        let saved = self.steps_of(job, earlier, None);
        self.steps.insert(saved.run, saved.clone());
        self.append(vec![Entry::Steps(saved)]);
    }

    pub fn forget_steps(&mut self, job: &TrackedJob) {
        self.steps.remove(&job.info.run);
    }

    /// Saves the runs that have just ended, and rids the file of those that are no longer kept.
    pub fn save_ended(&mut self, accounting: &Accounting, now: Instant) {
        let (new, kept) = accounting.take_new_ended();
        self.append(new.into_iter().map(Entry::Ended).collect());
        let needed = kept + self.steps.len();
        let most = if needed == 0 { 0 } else { 2 * needed + SPARE_ENTRIES };
        let is_due = self.file.as_ref().is_some_and(|file| file.is_faulty || file.entries > most);
        if is_due && self.retry_at.is_none_or(|at| at <= now) {
            let entries = self.needed_entries(accounting);
            self.file.iter_mut().for_each(|file| file.replace(&entries));
            self.retry_at = self.file.as_ref().filter(|file| file.is_faulty).map(|_| now + RETRY);
        }
    }

    pub fn describe<'a>(&self, jobs: impl Iterator<Item = StoppedJob<'a>>) -> RunningJobs {
        let mut entries = Vec::new();
        for StoppedJob { job, earlier, present, history, progress, if_gone } in jobs {
            if job.record.is_some() {
                entries.push(Entry::Steps(self.steps_of(job, earlier, present)));
            }
            entries.push(Entry::Running(Box::new(SavedJob {
                boot: self.boot.clone(),
                run: job.info.run,
                cgroup: job.cgroups.directories.first().cloned(),
                uid: job.info.uid,
                task: job.task.clone(),
                history,
                progress,
                if_gone,
            })));
        }
        RunningJobs(entries)
    }

    /// Saves all that is not yet in the file, in one write that does not wait for the disk.
    pub fn append_at_stop(&mut self, running: RunningJobs, accounting: &Accounting) {
        let ended = accounting.take_new_ended().0.into_iter().map(Entry::Ended);
        // These are left if this agent has never made a whole scan.
        let not_found = self.running.drain(..).map(|job| Entry::Running(Box::new(job)));
        let entries = ended.chain(running.0).chain(not_found).collect();
        self.append(entries);
    }

    /// Leaves the file with only what the next agent needs. The old file stands until that is done.
    pub fn replace_at_stop(mut self, running: RunningJobs, accounting: &Accounting) {
        let mut entries = self.needed_entries(accounting);
        entries.extend(running.0);
        self.file.iter_mut().for_each(|file| file.replace(&entries));
    }

    fn needed_entries(&self, accounting: &Accounting) -> Vec<Entry> {
        let ended = accounting.ended_runs().into_iter().map(Entry::Ended);
        ended.chain(self.steps.values().cloned().map(Entry::Steps)).collect()
    }

    fn append(&mut self, entries: Vec<Entry>) {
        if let Some(file) = self.file.as_mut().filter(|_| !entries.is_empty()) {
            file.append(&entries);
        }
    }
}

/// The entries that let the next agent take up the running jobs.
pub struct RunningJobs(Vec<Entry>);

/// A running job at the moment at which the agent stops.
pub struct StoppedJob<'a> {
    pub job: &'a TrackedJob,
    /// What it has used in its earlier cgroups, and in its present one.
    pub earlier: UsageTotal,
    pub present: Option<UsageTotal>,
    pub history: CgroupHistory,
    pub progress: Progress,
    pub if_gone: Arc<EndedRun>,
}
