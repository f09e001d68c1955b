//! Works out which jobs hold which GPUs, from their processes and from what they were given.
//!
//! Nothing is read or worked out for a job that is given no GPU and uses none.

pub mod devices;
mod grants;
mod members;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::job::Announcement;
use super::mapping::{GpuAssignment, Mapping};
use super::tracker::{JobId, JobInfo, Tracker};
use crate::slurm::gpus::GpuName;
use crate::source::gpu::Gpu;
use crate::source::gpu::for_jobs::PROCESSES;
use crate::source::{Source, State};
use crate::text::first_few;
use devices::{Device, Devices, NodeGpus, names};
pub use grants::GpuPast;
use grants::{Claimant, Grant, Origin, Verdict};
use members::ProcessJobs;

const MAX_NAMES: usize = 4;

/// One of the boards that a job holds, or of which it holds a part.
#[derive(Clone, Debug, PartialEq)]
pub struct HeldGpu {
    pub index: u32,
    pub instance: u32,
    /// The job has a MIG instance, not the board.
    pub is_partial: bool,
    /// The job was given it, and so holds it whether or not it has a process on it.
    pub is_reserved: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct GpuUse {
    pub devices: Devices,
    pub gpus: Vec<HeldGpu>,
    /// The job's processes on GPUs, as instance ids of `hwperf.gpu.proc`.
    pub processes: Vec<u32>,
}

/// For each job that claims any GPU or has just changed, what it holds and what is known of its whole life.
pub type GpuUses = BTreeMap<JobId, (GpuUse, GpuPast)>;

pub struct GpuUsers {
    gpu: Arc<Gpu>,
    process_jobs: ProcessJobs,
    mapping: Mapping,
    /// The jobs whose facts have given them GPUs.
    given_by_facts: BTreeSet<JobId>,
    /// The jobs that have come or changed since the last search.
    changed: Vec<JobId>,
    /// The jobs that are said to have been given GPUs, each with the positions of the mapping's
    /// files that list it. It is `None` once the jobs or the mapping have changed.
    grantees: Option<BTreeMap<JobId, BTreeSet<usize>>>,
    /// The tracker's revision when `grantees` was last found.
    revision: u64,
    /// What was last found wrong with the jobs' grants.
    remarks: Vec<String>,
}

impl GpuUsers {
    pub fn new(gpu: Arc<Gpu>) -> Self {
        let (process_jobs, mapping, given_by_facts, changed, remarks) = Default::default();
        let (grantees, revision) = (None, 0);
        Self { gpu, process_jobs, mapping, given_by_facts, changed, grantees, revision, remarks }
    }

    pub fn note_change(&mut self, id: JobId, job: &JobInfo) {
        self.changed.push(id);
        if job.facts.gpus.as_ref().is_some_and(|gpus| !gpus.is_empty()) {
            self.given_by_facts.insert(id);
        }
    }

    pub fn set_mapping(&mut self, mapping: Mapping) {
        (self.mapping, self.grantees) = (mapping, None);
    }

    pub fn note_inspected(&mut self, jobs: &BTreeSet<JobId>) {
        self.process_jobs.note_inspected(jobs);
    }

    pub fn problems(&self) -> Vec<String> {
        [&self.remarks[..], &self.mapping.problems].concat()
    }

    /// The GPUs that each job holds, or `None` if there are no GPUs to be read.
    pub fn find(
        &mut self,
        tracker: &Tracker,
        past_of: impl Fn(JobId) -> GpuPast,
    ) -> Option<GpuUses> {
        self.remarks.clear();
        let changed = std::mem::take(&mut self.changed);
        if std::mem::replace(&mut self.revision, tracker.revision) != tracker.revision {
            self.grantees = None;
            self.given_by_facts.retain(|id| tracker.entries.contains_key(id));
        }
        if !matches!(self.gpu.health().state, State::Ok | State::Degraded | State::Released) {
            self.process_jobs = ProcessJobs::default();
            return None;
        }
        let (node, processes) = (NodeGpus::of(&self.gpu), self.gpu.instances(PROCESSES));
        self.process_jobs.update(&processes, tracker);
        let grantees = self
            .grantees
            .get_or_insert_with(|| find_grantees(tracker, &self.given_by_facts, &self.mapping));

        let mut uses: BTreeMap<_, _> = grantees.keys().map(|&id| (id, GpuUse::default())).collect();
        for process in &processes {
            if let Some(job) = self.process_jobs.job_of(process) {
                let used = uses.entry(job).or_default();
                used.processes.push(process.id);
                used.devices.extend(Device::of_process(process));
            }
        }
        let mut claimants = BTreeMap::new();
        for (&id, used) in &uses {
            let Some(entry) = tracker.entries.get(&id) else { continue };
            let files = grantees.get(&id).into_iter().flatten();
            let files = files.map(|&position| &self.mapping.assignments[position]);
            let claimant = Claimant {
                grants: grants_of(&entry.info, files, &node, &mut self.remarks),
                in_use: used.devices.clone(),
                has_cgroup: entry.has_cgroup(),
                has_process: entry.has_cgroup() && entry.occupancy.has_process(),
                // A line in a mapping file may be of any age.
                start: entry.info.start.filter(|_| entry.announcement != Announcement::Mapping),
                past: past_of(id),
            };
            claimants.insert(id, claimant);
        }
        let verdicts = grants::decide(&mut claimants).into_values();
        let held = claimants.into_iter().zip(verdicts).map(|((id, claimant), verdict)| {
            self.remarks.extend(remark_on(&verdict, &tracker.entries[&id].info.instance_name));
            let mut used = uses.remove(&id).unwrap_or_default();
            used.devices.extend(&verdict.reserved);
            used.gpus = boards_of(&used.devices, &verdict.reserved, &node);
            (id, (used, claimant.past))
        });
        let mut held: GpuUses = held.collect();
        for id in changed {
            held.entry(id).or_insert_with(|| (GpuUse::default(), past_of(id)));
        }
        Some(held)
    }
}

fn find_grantees(
    tracker: &Tracker,
    by_facts: &BTreeSet<JobId>,
    mapping: &Mapping,
) -> BTreeMap<JobId, BTreeSet<usize>> {
    let mut grantees: BTreeMap<_, _> = by_facts.iter().map(|&id| (id, BTreeSet::new())).collect();
    for (position, assignment) in mapping.assignments.iter().enumerate() {
        for (id, job) in assignment.names().flat_map(|name| tracker.named(name)) {
            if job.is_inspected && job.is_named_in(assignment) {
                grantees.entry(id).or_default().insert(position);
            }
        }
    }
    grantees
}

/// A job's grants, the most trusted first. The prolog's record leaves no room for another.
fn grants_of<'a>(
    job: &'a JobInfo,
    files: impl Iterator<Item = &'a GpuAssignment>,
    node: &NodeGpus,
    remarks: &mut Vec<String>,
) -> Vec<Grant> {
    let mut mapped: Vec<_> = files.map(|file| (&file.gpu, file.gpu_instance)).collect();
    mapped.sort();
    mapped.dedup();
    let of_facts = job.facts.gpus.as_ref().map(|gpus| gpus.iter().map(|gpu| (gpu, None)).collect());
    let lists = match job.are_gpus_trusted {
        _ if job.is_abandoned => [None, None],
        true => [Some(Origin::Prolog).zip(of_facts), None],
        false => [
            (!mapped.is_empty()).then_some((Origin::Mapping, mapped)),
            Some(Origin::Environment).zip(of_facts),
        ],
    };
    let mut grants = Vec::new();
    for (origin, list) in lists.into_iter().flatten() {
        let (mut devices, mut unknown, mut is_whole) = (Devices::new(), Vec::new(), true);
        for (name, part) in list {
            match node.find(name) {
                Some(device) => {
                    devices.insert(Device { gpu_instance: part.or(device.gpu_instance), ..device });
                }
                None if *name == GpuName::Others => is_whole = false,
                None => unknown.push(name.to_string()),
            }
        }
        if !unknown.is_empty() && !node.is_empty() {
            let (who, unknown) =
                (giver(origin, &job.instance_name), first_few(&unknown, MAX_NAMES));
            remarks.push(format!("{who} {unknown}, which cannot be identified on the node"));
        }
        let count = is_whole.then_some(devices.len() + unknown.len());
        grants.push(Grant { origin, devices, count });
    }
    grants
}

/// The start of a sentence that goes on with some GPUs.
fn giver(origin: Origin, job: &str) -> String {
    match origin {
        Origin::Prolog => format!("the prolog gives {job}"),
        Origin::Mapping => format!("the mapping files give {job}"),
        Origin::Environment => format!("its environment gives {job}"),
    }
}

fn remark_on(verdict: &Verdict, job: &str) -> Option<String> {
    // Where the scheduler does not hand out GPUs, every job is said to have none.
    let contradicted = verdict.contradicted.as_ref().filter(|(grant, _)| !grant.devices.is_empty());
    if let Some((grant, against)) = contradicted {
        let (who, given, used) = (giver(grant.origin, job), names(&grant.devices), names(against));
        return Some(format!(
            "{who} {given}, which is not believed: its processes have used {used}"
        ));
    }
    let (who, refused) = (giver(Origin::Environment, job), names(&verdict.refused));
    (!refused.is_empty())
        .then(|| format!("{who} {refused}, which is not believed: another job has it"))
}

fn boards_of(devices: &Devices, reserved: &Devices, node: &NodeGpus) -> Vec<HeldGpu> {
    let mut indices: Vec<_> = devices.iter().map(|device| device.gpu).collect();
    indices.dedup();
    let held = |index| {
        let board = Device { gpu: index, gpu_instance: None };
        let (is_partial, is_reserved) = (!devices.contains(&board), board.overlaps(reserved));
        Some(HeldGpu { index, instance: node.instance_id(index)?, is_partial, is_reserved })
    };
    indices.into_iter().filter_map(held).collect()
}
