//! Follows jobs from one scan to the next, and reads what their cgroups say.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use rustc_hash::{FxHashMap, FxHashSet};

use super::mapping::GpuAssignment;
use super::occupancy::Occupancy;
use super::owner::{self, Ownership};
use super::scan::{CgroupDir, JobCgroups};
use super::watch::{self, CgroupWatches};
use super::{cgroup, start};
use crate::ids::{free_id, stable_hash};
use crate::os::cpulist::CpuList;
use crate::os::sysroot::Sysroot;
use crate::os::users::UserNames;
use crate::slurm::facts::Facts;
use crate::source::jobs::settings::MAX_JOBS;
use crate::text::printable;

/// For how long a new job without a process does not claim CPUs that other jobs have. A scheduler
/// makes a cgroup with all its parent's CPUs, and narrows it a moment later.
const SETUP_TIME: Duration = Duration::from_millis(300);

/// Stands for one run of a job, within the agent.
pub type JobId = u32;

/// What the job's cgroup says.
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
    pub cgroup: Arc<str>,
    pub uid: Option<u32>,
    pub user: Option<Arc<str>>,
    pub facts: Facts,
    /// Whether `facts.gpus` is the prolog's word. Otherwise it is from an environment, which the
    /// user may have forged.
    pub are_gpus_trusted: bool,
    /// The job's CPUs, or `None` if its cpuset cannot be read.
    pub cpus: Option<CpuList>,
    /// The job is still being set up, so its cpuset is no claim yet.
    pub is_being_set_up: bool,
    /// A dead job has left this cgroup behind, so it is given no CPUs.
    pub is_abandoned: bool,
    /// The job has counters of its own, or they are about to be opened.
    pub is_exact: bool,
}

pub struct TrackedJob {
    pub cgroups: JobCgroups,
    pub info: JobInfo,
    pub appeared: Instant,
    ownership: Ownership,
    occupancy: Occupancy,
    /// The job has lost its directory in one of cgroup v1's hierarchies.
    is_ending: bool,
}

#[derive(Default)]
pub struct Tracker {
    pub entries: BTreeMap<JobId, TrackedJob>,
    /// The jobs that have ended and that the accounting has yet to be told of. One that had been
    /// abandoned comes with the time since when it had no process.
    pub ended: BTreeMap<JobId, Option<Instant>>,
    has_scanned: bool,
}

fn run_number(job: &JobCgroups) -> u32 {
    let identity = job.directories[0].identity;
    let birth = identity.birth.and_then(|birth| birth.duration_since(SystemTime::UNIX_EPOCH).ok());
    stable_hash(&format!(
        "{} {} {}",
        job.name,
        identity.inode,
        birth.unwrap_or_default().as_nanos()
    ))
}

impl Tracker {
    /// Admits new jobs and drops those that ended. Gives the number that there is no room for.
    pub fn update(&mut self, found: Vec<JobCgroups>, now: Instant) -> usize {
        let mut before = std::mem::take(&mut self.entries);
        let known: FxHashMap<_, _> = (before.iter())
            .flat_map(|(&id, entry)| {
                entry.cgroups.directories.iter().map(move |f| (f.identity, id))
            })
            .collect();
        let mut new = Vec::new();
        for job in found {
            let ids = job.directories.iter().filter_map(|directory| known.get(&directory.identity));
            let same =
                ids.copied().find(|id| before.get(id).is_some_and(|e| e.cgroups.name == job.name));
            match same.and_then(|id| before.remove_entry(&id)) {
                Some((id, mut entry)) => {
                    let is_ending =
                        entry.is_ending || job.directories.len() < entry.cgroups.directories.len();
                    if !is_ending {
                        // The run's number comes from the first directory. Under v1 that may appear
                        // after another, so the number is worked out again.
                        entry.info.run = run_number(&job);
                    }
                    self.entries.insert(id, TrackedJob { cgroups: job, is_ending, ..entry });
                }
                None => new.push(job),
            }
        }
        // A job that was not found has ended only if its directories have gone. Otherwise the
        // config no longer matches it.
        before.retain(|_, entry| entry.cgroups.directories.iter().all(CgroupDir::is_gone));
        self.ended
            .extend(before.iter().map(|(&id, entry)| (id, entry.occupancy.abandoned_since())));
        let refused = new.len().saturating_sub(MAX_JOBS - self.entries.len());
        new.truncate(new.len() - refused);
        let mut names = self.entries.values().map(|e| e.info.instance_name.clone()).collect();
        for job in new {
            self.admit(job, &mut names, now);
        }
        self.has_scanned = true;
        refused
    }

    fn admit(&mut self, found: JobCgroups, taken_names: &mut BTreeSet<String>, now: Instant) {
        let run = run_number(&found);
        let id = free_id(run, |id| self.entries.contains_key(&id) || self.ended.contains_key(&id));
        // PCP tells instances apart only up to their first space.
        let plain = printable(&found.name).replace(' ', "\\x20");
        let (mut instance_name, mut number) = (plain.clone(), 1);
        while !taken_names.insert(instance_name.clone()) {
            number += 1;
            instance_name = format!("{plain}#{number}");
        }
        let scheduler_id = found.name.strip_prefix("job_").unwrap_or(&found.name).into();
        let instance = free_id(stable_hash(&instance_name), |id| {
            self.entries.values().any(|entry| entry.info.instance == id)
        });
        let info = JobInfo {
            instance_name,
            instance,
            run,
            scheduler_id,
            is_being_set_up: true,
            ..JobInfo::default()
        };
        self.entries.insert(
            id,
            TrackedJob {
                cgroups: found,
                info,
                appeared: now,
                ownership: Ownership::default(),
                occupancy: Occupancy::new(!self.has_scanned),
                is_ending: false,
            },
        );
    }

    /// Reads each job's cpuset and owner, and whether it has a process. Gives the first problem.
    pub fn inspect(
        &mut self,
        sysroot: &Sysroot,
        watches: &mut CgroupWatches,
        now: Instant,
    ) -> Option<String> {
        let mut problem = None;
        for entry in self.entries.values_mut() {
            problem = problem.or(entry.inspect(sysroot, watches, now).err());
        }
        self.release_abandoned(now);
        let mut claims: FxHashMap<u32, u32> = FxHashMap::default();
        let cpus = |entry: &TrackedJob| entry.info.cpus.clone().unwrap_or_default();
        for entry in self.entries.values() {
            cpus(entry).iter().for_each(|cpu| *claims.entry(cpu).or_default() += 1);
        }
        for entry in self.entries.values_mut().filter(|entry| entry.info.is_being_set_up) {
            let cpus = cpus(entry);
            entry.info.is_being_set_up = now < entry.appeared + SETUP_TIME
                && (cpus.is_empty() || cpus.iter().any(|cpu| claims[&cpu] > 1))
                && owner::users_processes(&entry.cgroups, sysroot).next().is_none();
        }
        problem
    }

    fn release_abandoned(&mut self, now: Instant) {
        let with_processes = self.entries.values().filter(|entry| entry.occupancy.has_process());
        let in_use: FxHashSet<u32> =
            with_processes.flat_map(|entry| &entry.info.cpus).flat_map(CpuList::iter).collect();
        for TrackedJob { info, occupancy, .. } in self.entries.values_mut() {
            let mut cpus = info.cpus.iter().flat_map(CpuList::iter);
            let is_contested = !occupancy.has_process() && cpus.any(|cpu| in_use.contains(&cpu));
            drop(cpus);
            occupancy.judge(is_contested, now);
            info.is_abandoned = occupancy.abandoned_since().is_some();
            if info.is_abandoned {
                info.cpus = Some(CpuList::default());
            }
        }
    }

    pub fn name_users(&mut self, names: &mut UserNames) {
        let uids: BTreeSet<_> = self.entries.values().filter_map(|entry| entry.info.uid).collect();
        names.retain(|uid| uids.contains(&uid));
        for TrackedJob { info, .. } in self.entries.values_mut() {
            info.user = info.uid.and_then(|uid| names.get(uid));
        }
    }

    pub fn infos(&self) -> BTreeMap<JobId, JobInfo> {
        self.entries.iter().map(|(&id, entry)| (id, entry.info.clone())).collect()
    }
}

impl TrackedJob {
    /// Whether a GPU's file in the mapping directory lists this job, by its id or its cgroup's
    /// name.
    pub fn is_named_in(&self, assignment: &GpuAssignment) -> bool {
        assignment.lists(&self.info.scheduler_id) || assignment.lists(&self.cgroups.name)
    }

    /// Whether a directory has gone since the scan, so that another scan is on its way.
    pub fn has_changed_directories(&self) -> bool {
        !self.cgroups.directories.iter().all(|directory| directory.path.exists())
    }

    fn inspect(
        &mut self,
        sysroot: &Sysroot,
        watches: &mut CgroupWatches,
        now: Instant,
    ) -> Result<(), String> {
        for directory in &self.cgroups.directories {
            watches.add(&directory.path, watch::ENTRIES | watch::WRITES, None);
        }
        let path = &self.cgroups.directories[0].path;
        let within = path.strip_prefix(sysroot.join("/")).unwrap_or(path);
        self.info.cgroup = format!("/{}", within.display()).into();
        let is_older_than_agent = self.occupancy.has_started();
        self.info
            .start
            .get_or_insert_with(|| start::of_job(&self.cgroups, sysroot, is_older_than_agent));
        self.info.uid = self.ownership.update(&self.cgroups, sysroot, now).or(self.info.uid);
        self.occupancy.read(&self.cgroups, now);
        let cpus = cgroup::cpus(&self.cgroups, sysroot, watches);
        // A job whose cpuset has just gone would seem to inherit its parent's CPUs.
        if self.has_changed_directories() {
            return Ok(());
        } else if self.is_ending {
            if !self.occupancy.has_process() {
                self.info.cpus = Some(CpuList::default());
            }
            return Ok(());
        }
        let problem =
            |error| format!("the cpuset of {} cannot be read: {error}", self.cgroups.name);
        self.info.cpus = Some(cpus.map_err(problem)?);
        Ok(())
    }
}
