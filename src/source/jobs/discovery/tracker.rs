//! The jobs on the node: which directories and records make one job, and when it has ended.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use rustc_hash::{FxHashMap, FxHashSet};

pub use super::job::JobInfo;
use super::job::task::Answer;
use super::job::{Announcement, TrackedJob, number_in_name};
use super::scan::{CgroupDir, CgroupId};
use crate::ids::{free_id, stable_hash};
use crate::slurm::record::Record;
pub use crate::source::jobs::claims::JobId;
use crate::source::jobs::settings::MAX_JOBS;
use crate::text::printable;

/// A job that is no longer tracked.
pub struct Departure {
    pub id: JobId,
    pub job: TrackedJob,
    /// Otherwise the job may be running still, but the config no longer matches it.
    pub has_ended: bool,
}

#[derive(Default)]
pub struct Tracker {
    pub entries: BTreeMap<JobId, TrackedJob>,
    /// Rises when any job comes, goes or changes, or when a process may have moved.
    pub revision: u64,
    /// The jobs that have to be inspected, since their directories, records or facts have changed.
    pub to_inspect: BTreeSet<JobId>,
    /// The jobs that have gone since this was last emptied.
    pub departures: Vec<Departure>,
    /// How many jobs there was no room for since this was last reset.
    pub refused: usize,
    /// Whether a whole scan has been made, so that any further job is younger than the agent.
    pub has_scanned: bool,
    /// The jobs whose info may differ from the one that was last taken, which is in `taken`.
    changed: BTreeSet<JobId>,
    taken: FxHashMap<JobId, JobInfo>,
    by_path: BTreeMap<PathBuf, (JobId, CgroupDir)>,
    identities: FxHashSet<CgroupId>,
    /// The jobs by their cgroups' names, by the numbers in those, and by their records' SLUIDs.
    by_name: BTreeSet<(Arc<str>, JobId)>,
    instance_names: FxHashSet<String>,
    instances: FxHashSet<u32>,
    last_id: JobId,
}

/// The names under which a job is looked up: the name itself, and the number in it.
fn keys(name: &str) -> impl Iterator<Item = Arc<str>> + use<> {
    [name.into()].into_iter().chain(number_in_name(name).map(|number| number.to_string().into()))
}

impl Tracker {
    /// The jobs that have this name, number or SLUID.
    pub fn named(&self, key: &str) -> impl Iterator<Item = (JobId, &TrackedJob)> + use<'_> {
        let key = Arc::<str>::from(key);
        let ids = self.by_name.range((key.clone(), 0)..=(key, JobId::MAX));
        ids.filter_map(|(_, id)| Some((*id, self.entries.get(id)?)))
    }

    /// Admits a job that has no cgroup yet, unless there is no room for it.
    pub fn admit(&mut self, name: &str, now: Instant) -> Option<(JobId, &mut TrackedJob)> {
        if self.entries.len() >= MAX_JOBS {
            self.refused += 1;
            return None;
        }
        // PCP tells instances apart only up to their first space.
        let plain = printable(name).replace(' ', "\\x20");
        let (mut instance_name, mut number) = (plain.clone(), 1);
        while !self.instance_names.insert(instance_name.clone()) {
            number += 1;
            instance_name = format!("{plain}#{number}");
        }
        let instance = free_id(stable_hash(&instance_name), |id| self.instances.contains(&id));
        self.instances.insert(instance);
        let id = free_id(self.last_id + 1, |id| self.entries.contains_key(&id));
        self.last_id = id & i32::MAX as JobId;
        self.by_name.extend(keys(name).map(|key| (key, id)));
        self.to_inspect.insert(id);
        let mut job = TrackedJob::new(name, instance_name, instance, now);
        job.is_older_than_agent = !self.has_scanned;
        Some((id, self.entries.entry(id).or_insert(job)))
    }

    /// Whether a job has this name, number or SLUID.
    pub fn is_known(&self, key: &str) -> bool {
        self.named(key).next().is_some()
    }

    /// Edits a job, whose number or SLUID may thereby become known.
    fn edit(&mut self, id: JobId, edit: impl FnOnce(&mut TrackedJob)) {
        let Some(job) = self.entries.get_mut(&id) else { return };
        all_keys(job).for_each(|key| _ = self.by_name.remove(&(key, id)));
        edit(job);
        self.by_name.extend(all_keys(job).map(|key| (key, id)));
    }

    pub fn take_answer(&mut self, answer: Answer) {
        let id = answer.job;
        let has_new_number = self.entries.get(&id).is_some_and(|job| job.number < answer.number);
        let is_news = has_new_number || answer.task.is_some();
        self.edit(id, |job| job.take_answer(answer));
        self.to_inspect.extend(is_news.then_some(id));
    }

    pub fn remove(&mut self, id: JobId, has_ended: bool) {
        let Some(job) = self.entries.remove(&id) else { return };
        for key in all_keys(&job) {
            self.by_name.remove(&(key, id));
        }
        self.instance_names.remove(&job.info.instance_name);
        self.instances.remove(&job.info.instance);
        self.taken.remove(&id);
        self.revision += 1;
        self.departures.push(Departure { id, job, has_ended });
    }

    /// Takes what a scan has found at or below some places, or with `None` everywhere.
    pub fn take_directories(
        &mut self,
        places: Option<&[&Path]>,
        mut found: Vec<CgroupDir>,
        now: Instant,
    ) {
        let present = FxHashSet::from_iter(found.iter().map(|new| (&new.path, new.identity)));
        for &place in places.unwrap_or(&[Path::new("")]) {
            let below = self.by_path.range(place.to_owned()..);
            let known = below.take_while(|(path, _)| path.starts_with(place)).map(|(_, own)| own);
            let missing = known.filter(|(_, old)| !present.contains(&(&old.path, old.identity)));
            for (id, old) in Vec::from_iter(missing.cloned()) {
                // A directory that a whole scan misses, although it is there, has left the config.
                let is_gone = old.is_gone();
                if is_gone || places.is_none() {
                    self.remove_directory(id, &old, is_gone);
                }
            }
        }
        // An outer directory comes first, so that one inside it is known to be no job.
        found.retain(|directory| !self.identities.contains(&directory.identity));
        found.sort_by(|a, b| (&a.path, a.rank).cmp(&(&b.path, b.rank)));
        found.into_iter().for_each(|directory| self.add_directory(directory, now));
    }

    fn remove_directory(&mut self, id: JobId, directory: &CgroupDir, is_gone: bool) {
        self.by_path.remove(&directory.path);
        self.identities.remove(&directory.identity);
        let Some(job) = self.entries.get_mut(&id) else { return };
        job.remove_directory(&directory.path);
        self.to_inspect.insert(id);
        if !job.has_cgroup() && (job.announcement == Announcement::None || !is_gone) {
            self.remove(id, is_gone);
        }
    }

    /// Whether a path is a job's cgroup, or lies inside one.
    pub fn covers(&self, path: &Path) -> bool {
        path.ancestors().any(|above| self.by_path.contains_key(above))
    }

    fn add_directory(&mut self, directory: CgroupDir, now: Instant) {
        // A cgroup's counts include its children's, so a job within a job would count twice.
        if self.identities.contains(&directory.identity) || self.covers(&directory.path) {
            return;
        }
        let name = directory.path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let candidates = || keys(&name).flat_map(|key| self.named(&key));
        let listed = candidates().find(|(_, job)| job.announcement == Announcement::Mapping);
        let belongs = |job: &TrackedJob| match &job.cgroups.directories[..] {
            [] => job.announcement == Announcement::Record,
            others => {
                let is_elsewhere =
                    |other: &CgroupDir| other.identity.device != directory.identity.device;
                others.iter().all(is_elsewhere) && others[0].path.ends_with(&name)
            }
        };
        let known = candidates().find(|(_, job)| belongs(job)).map(|(id, _)| id);
        if let Some((id, _)) = listed {
            self.remove(id, true);
        }
        let Some(id) = known.or_else(|| Some(self.admit(&name, now)?.0)) else { return };
        self.identities.insert(directory.identity);
        self.by_path.insert(directory.path.clone(), (id, directory.clone()));
        self.to_inspect.insert(id);
        if let Some(job) = self.entries.get_mut(&id) {
            job.add_directory(directory, !self.has_scanned, now);
        }
    }

    /// Takes the prolog's record of a job, or `None` if there is none.
    pub fn take_record(&mut self, number: u32, record: Option<Record>, now: Instant) {
        let sluid = record.as_ref().and_then(|record| record.facts.sluid.clone());
        let keys = [number.to_string().into()].into_iter().chain(sluid);
        let mut known = keys.flat_map(|key: Arc<str>| self.named(&key)).map(|(id, _)| id).next();
        if let Some((id, job)) = known.and_then(|id| Some((id, self.entries.get_mut(&id)?))) {
            let written = |record: &Option<Record>| record.as_ref().map(|record| record.written);
            let is_over = match job.announcement {
                Announcement::None => false,
                Announcement::Record => written(&job.record) != written(&record),
                Announcement::Mapping => record.is_some(),
            };
            if is_over {
                job.announcement = Announcement::None;
                self.to_inspect.insert(id);
                if !job.has_cgroup() {
                    self.remove(id, true);
                    known = None;
                }
            }
        }
        let Some(record) = record else { return };
        let name = format!("job_{number}");
        let Some(id) = known.or_else(|| Some(self.admit(&name, now)?.0)) else { return };
        let is_same = |job: &TrackedJob| {
            job.announcement == Announcement::Record && job.record.as_ref() == Some(&record)
        };
        if !self.entries.get(&id).is_some_and(is_same) {
            self.edit(id, |job| job.set_record(number, record));
            self.to_inspect.insert(id);
        }
    }

    /// Says that a job's info may have been edited.
    pub fn note_change(&mut self, id: JobId) {
        self.changed.insert(id);
    }

    /// The jobs whose info may have been edited since [`Self::take_infos`].
    pub fn changed(&self) -> Vec<JobId> {
        self.changed.iter().copied().filter(|id| self.entries.contains_key(id)).collect()
    }

    /// The infos that are new or have changed since the last call.
    pub fn take_infos(&mut self) -> Vec<(JobId, JobInfo)> {
        let mut infos = Vec::new();
        for id in std::mem::take(&mut self.changed) {
            if let Some(TrackedJob { info, is_inspected: true, .. }) = self.entries.get(&id)
                && self.taken.get(&id) != Some(info)
            {
                self.taken.insert(id, info.clone());
                infos.push((id, info.clone()));
            }
        }
        self.revision += u64::from(!infos.is_empty());
        infos
    }
}

/// A job's [`keys`], and its number and SLUID as far as the prolog or slurmstepd has given them.
fn all_keys(job: &TrackedJob) -> impl Iterator<Item = Arc<str>> + use<> {
    let sluid = job.record.as_ref().and_then(|record| record.facts.sluid.clone());
    keys(&job.cgroups.name).chain(job.number.map(|number| number.to_string().into())).chain(sluid)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::super::scan::CgroupScan;
    use super::super::watch::CgroupWatches;
    use super::*;
    use crate::os::sysroot::Sysroot;
    use crate::source::jobs::settings::Glob;

    #[test]
    fn a_directory_is_one_job_however_often_it_matches() {
        let root = tempfile::tempdir().unwrap();
        for directory in ["a/job_1/job_inner", "a/other", "b/job_1"] {
            fs::create_dir_all(root.path().join(directory)).unwrap();
        }
        fs::write(root.path().join("a/job_file"), "").unwrap();
        let globs = ["/*/*/job_*", "/*/job_*", "/a/job_1"];
        let (sysroot, mut watches) = (Sysroot::new(root.path()), CgroupWatches::default());
        let mut scan = CgroupScan::new(&sysroot, &mut watches);
        scan.all(&globs.map(|glob| Glob::try_from(glob.to_owned()).unwrap()));
        let mut tracker = Tracker::default();
        tracker.take_directories(None, scan.found, Instant::now());
        let names = Vec::from_iter(tracker.entries.values().map(|job| &job.info.instance_name));
        assert_eq!(names, ["job_1", "job_1#2"]);
    }
}
