//! One job that is being followed, and what its cgroups, its tasks and the prolog say of it.

pub mod cpus;
pub mod occupancy;
pub mod owner;
mod start;
mod steps;
pub mod task;

use std::path::Path;
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use super::mapping::GpuAssignment;
use super::scan::{CgroupDir, JobCgroups};
use super::watch::{CgroupWatches, WatchGroup};
use crate::ids::stable_hash;
use crate::os::cpulist::CpuList;
use crate::os::sysroot::Sysroot;
use crate::slurm::facts::Facts;
use crate::slurm::record::Record;
use crate::source::jobs::claims::JobId;
use crate::source::jobs::settings::is_sluid;
use cpus::{Cores, CpuGrant, Cpuset};
use occupancy::Occupancy;
use owner::Ownership;
use task::{Answer, Attempts, Question, TaskFacts};

/// For how long after its time limit a job without a step is believed to be there.
const OVERTIME_SECONDS: u64 = 300;

/// What is known of a job, for its account.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct JobInfo {
    /// The name of the job's instance, which is unique and has no spaces.
    pub instance_name: String,
    /// The instance id. It depends on the name alone, so that a job that is run again gets the
    /// same: PCP's tools look a name up just once in an archive.
    pub instance: u32,
    /// Tells apart the runs of a job that is run again. It stays the same when the agent restarts.
    pub run: u32,
    pub start: Option<SystemTime>,
    pub scheduler_id: Arc<str>,
    /// The path of the job's cgroup, which is empty until it has had one.
    pub cgroup: Arc<str>,
    pub uid: Option<u32>,
    pub user: Option<Arc<str>>,
    pub facts: Facts,
    /// Whether `facts.gpus` is the prolog's word. Otherwise it is from an environment, which the
    /// user may have forged.
    pub are_gpus_trusted: bool,
    /// The CPUs that the job may run on, or `None` if it has no cgroup or its cpuset cannot be read.
    pub cpus: Option<CpuList>,
    /// Those CPUs were given to the job, so what they count can be charged to it.
    pub are_cpus_granted: bool,
    pub cpu_grant: Option<CpuGrant>,
    /// The job is still being set up, so its cpuset is no claim yet.
    pub is_being_set_up: bool,
    pub is_suspended: bool,
    pub has_had_batch_step: bool,
    /// A dead job has left this cgroup behind, so it is given no CPUs.
    pub is_abandoned: bool,
    /// The job has counters of its own, or they are about to be opened.
    pub is_exact: bool,
}

impl JobInfo {
    /// The CPUs on which the job may be running just now.
    pub fn claimed_cpus(&self) -> CpuList {
        let cpus = self.cpus.as_ref().filter(|_| !self.is_being_set_up && !self.is_suspended);
        cpus.cloned().unwrap_or_default()
    }
}

/// What makes a job exist while it has no cgroup.
#[derive(Clone, Copy, PartialEq)]
pub enum Announcement {
    None,
    /// The prolog's record is there.
    Record,
    /// A GPU's mapping file lists the job. That says nothing of when it began, so this run lasts
    /// only until the job has a cgroup.
    Mapping,
}

/// What a job's inspection works with.
pub struct Inspector<'a> {
    pub sysroot: &'a Sysroot,
    pub watches: &'a mut CgroupWatches,
    pub cores: &'a mut Cores,
    pub now: Instant,
}

pub struct TrackedJob {
    pub cgroups: JobCgroups,
    pub info: JobInfo,
    pub is_older_than_agent: bool,
    /// Until its first inspection, the job's info is not fit to be served.
    pub is_inspected: bool,
    /// When the job's present cgroup was found.
    pub cgroup_appeared: Instant,
    pub announcement: Announcement,
    /// The prolog's record, which is kept after the epilog has removed it.
    pub record: Option<Record>,
    pub task: Option<TaskFacts>,
    /// Slurm's number for the job, from a source that the user cannot forge.
    pub number: Option<u32>,
    pub occupancy: Occupancy,
    /// When the job's present cgroup was made.
    pub cgroup_start: Option<SystemTime>,
    ownership: Ownership,
    attempts: Attempts,
    /// The job has lost its directory in one of cgroup v1's hierarchies.
    is_ending: bool,
    has_had_cgroup: bool,
}

/// The number in a name such as `job_4711`.
pub fn number_in_name(name: &str) -> Option<u32> {
    let prefix = name.trim_end_matches(|c: char| c.is_ascii_digit());
    name[prefix.len()..].parse().ok().filter(|_| !is_sluid(name))
}

fn nanoseconds(time: Option<SystemTime>) -> u128 {
    let since_epoch = time.and_then(|time| time.duration_since(SystemTime::UNIX_EPOCH).ok());
    since_epoch.unwrap_or_default().as_nanos()
}

impl TrackedJob {
    /// A job that has no cgroup yet, and whose name is that of the one that it will have.
    pub fn new(name: &str, instance_name: String, instance: u32, now: Instant) -> Self {
        let start = Some(SystemTime::now());
        let run = stable_hash(&format!("{name} {}", nanoseconds(start)));
        let mut job = Self {
            cgroups: JobCgroups { name: name.into(), directories: Vec::new() },
            info: JobInfo { instance_name, instance, run, start, ..JobInfo::default() },
            is_older_than_agent: false,
            is_inspected: false,
            cgroup_appeared: now,
            announcement: Announcement::None,
            record: None,
            task: None,
            number: name.strip_prefix("job_").unwrap_or(name).parse().ok(),
            occupancy: Occupancy::new(false),
            cgroup_start: None,
            ownership: Ownership::default(),
            attempts: Attempts::default(),
            is_ending: false,
            has_had_cgroup: false,
        };
        job.combine_facts();
        job
    }

    pub fn has_cgroup(&self) -> bool {
        !self.cgroups.directories.is_empty()
    }

    /// Whether a GPU's file in the mapping directory lists this job, by its number or its cgroup's
    /// name. A number that only the job's environment gives does not count.
    pub fn is_named_in(&self, assignment: &GpuAssignment) -> bool {
        let name = &self.cgroups.name;
        assignment.lists(name)
            || name.strip_prefix("job_").is_some_and(|id| assignment.lists(id))
            || self.number.is_some_and(|number| assignment.lists(&number.to_string()))
    }

    /// Whether a directory has gone since it was found, so that an event is on its way.
    pub fn has_changed_directories(&self) -> bool {
        !self.cgroups.directories.iter().all(|directory| directory.path.exists())
    }

    /// Whether the job has no step, long after its time limit. Its epilog must then have been lost.
    pub fn has_outlived_its_record(&self) -> bool {
        let limit = self.record.as_ref().and_then(|record| record.time_limit);
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        !self.has_cgroup()
            && limit.is_some_and(|limit| now.saturating_sub(limit) > OVERTIME_SECONDS)
    }

    /// Adds a directory of the job. `was_unwatched` says that it may be older than the agent.
    pub fn add_directory(&mut self, directory: CgroupDir, was_unwatched: bool, now: Instant) {
        if !self.has_cgroup() {
            (self.cgroup_appeared, self.occupancy) = (now, Occupancy::new(was_unwatched));
            self.info.is_being_set_up = true;
        }
        self.is_ending = false;
        self.cgroups.directories.push(directory);
        self.cgroups.directories.sort_by_key(|directory| directory.rank);
    }

    pub fn remove_directory(&mut self, path: &Path) {
        self.cgroups.directories.retain(|directory| directory.path != path);
        self.is_ending = true;
        if !self.has_cgroup() {
            (self.has_had_cgroup, self.cgroup_start) = (true, None);
        }
    }

    pub fn set_record(&mut self, number: u32, record: Record) {
        self.announcement = Announcement::Record;
        self.number = Some(number);
        self.record = Some(record);
        self.combine_facts();
    }

    pub fn set_cgroup_path(&mut self, path: &Path, sysroot: &Sysroot) {
        let within = path.strip_prefix(sysroot.join("/")).unwrap_or(path);
        self.info.cgroup = format!("/{}", within.display()).into();
    }

    /// The processes that may give the job's facts, while those are not known.
    pub fn next_question(&mut self, id: JobId, sysroot: &Sysroot) -> Option<Question> {
        let is_worth_asking = self.task.is_none() && self.occupancy.has_process();
        is_worth_asking.then(|| self.attempts.next(id, self.number, &self.cgroups, sysroot))?
    }

    pub fn take_answer(&mut self, answer: Answer) {
        self.attempts.is_pending = false;
        self.number = self.number.or(answer.number);
        self.task = self.task.take().or(answer.task);
        self.combine_facts();
    }

    /// Works out the facts from their sources, of which the user's environment is trusted least.
    pub fn combine_facts(&mut self) {
        let name = &*self.cgroups.name;
        let sluid = is_sluid(name).then(|| name.into());
        let of_cgroup = Facts { number: self.number, sluid, ..Facts::default() };
        let of_prolog = self.record.as_ref().map(|record| record.facts.clone()).unwrap_or_default();
        let of_task = self.task.as_ref().map(|task| task.facts.clone()).unwrap_or_default();
        let info = &mut self.info;
        info.are_gpus_trusted = of_prolog.gpus.is_some();
        info.facts = of_cgroup.or(of_prolog).or(of_task);
        info.scheduler_id = match info.facts.number.filter(|_| is_sluid(name)) {
            Some(number) => number.to_string().into(),
            None => name.strip_prefix("job_").unwrap_or(name).into(),
        };
    }

    /// Reads all that the job's cgroups say of it, and renews their watches.
    pub fn inspect(&mut self, id: JobId, inspector: &mut Inspector) -> Result<(), String> {
        let Inspector { sysroot, now, .. } = *inspector;
        self.is_inspected = true;
        inspector.watches.renew(WatchGroup::Job(id));
        let steps = steps::watch(id, &self.cgroups, sysroot, inspector.watches);
        self.info.is_suspended = steps.are_suspended;
        self.info.has_had_batch_step |= steps.has_batch;
        if let Some(first) = self.cgroups.directories.first() {
            self.set_cgroup_path(&first.path.clone(), sysroot);
            let was_unwatched = self.occupancy.has_started();
            let start = || start::of_job(&self.cgroups, sysroot, was_unwatched);
            self.cgroup_start = self.cgroup_start.or_else(|| Some(start()));
            self.occupancy.read(&self.cgroups, now);
        }
        if !self.has_had_cgroup && !self.is_ending {
            self.identify_run();
        }
        let of_prolog = self.record.as_ref().map(|record| record.uid);
        let uid = of_prolog.or_else(|| self.ownership.update(&self.cgroups, sysroot, now));
        self.info.uid = uid.or(self.info.uid);
        self.read_cpus(inspector)
    }

    /// A run is identified by whichever came first, the prolog's record or the cgroup, so that an
    /// agent that starts later gives it the same number. Under v1 the first of a cgroup's
    /// directories may appear after another, so the number is worked out at each inspection.
    fn identify_run(&mut self) {
        let written = self.record.as_ref().map(|record| record.written);
        let is_first = |written: &SystemTime| self.cgroup_start.is_none_or(|made| *written <= made);
        if let Some((number, written)) = self.number.zip(written.filter(is_first)) {
            self.info.run = stable_hash(&format!("{number} {}", nanoseconds(Some(written))));
            self.info.start = Some(written);
        } else if let Some(CgroupDir { identity, .. }) = self.cgroups.directories.first() {
            let (name, birth) = (&self.cgroups.name, nanoseconds(identity.birth));
            self.info.run = stable_hash(&format!("{name} {} {birth}", identity.inode));
            self.info.start = self.cgroup_start;
        }
    }

    fn read_cpus(&mut self, inspector: &mut Inspector) -> Result<(), String> {
        let Inspector { sysroot, watches, cores, .. } = inspector;
        let cpuset = Cpuset::of(&self.cgroups, sysroot, watches);
        let affinity = self.task.as_ref().and_then(|task| task.affinity.as_ref());
        let stated = self.info.facts.cpus;
        let mut grant = |set: &mut Cpuset| set.grant(stated, affinity, |c| cores.count(c, sysroot));
        if !self.has_cgroup() {
            (self.info.cpus, self.info.is_being_set_up) = (None, false);
            self.info.cpu_grant = self.info.cpu_grant.or_else(|| grant(&mut cpuset.ok()?));
        } else if self.has_changed_directories() {
            // A job whose cpuset has just gone would seem to inherit its parent's CPUs.
        } else if self.is_ending {
            if !self.occupancy.has_process() {
                self.info.cpus = Some(CpuList::default());
            }
        } else {
            let name = &self.cgroups.name;
            let mut cpuset =
                cpuset.map_err(|error| format!("the cpuset of {name} cannot be read: {error}"))?;
            let granted = grant(&mut cpuset);
            // A scheduler may take a job's CPUs away before it removes the cgroup.
            if !cpuset.cpus.is_empty() {
                self.info.cpu_grant = granted;
            }
            (self.info.cpus, self.info.are_cpus_granted) = (Some(cpuset.cpus), cpuset.is_granted);
        }
        Ok(())
    }
}
