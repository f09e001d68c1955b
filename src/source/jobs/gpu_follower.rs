//! Tells the accounting which job holds which GPU.
//!
//! When a GPU changes hands, a new reading is asked for first, so that the job that had the GPU is
//! charged up to the change.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::accounting::{Accounting, Changed};
use super::discovery::gpus::GpuUsers;
use super::discovery::mapping::Mapping;
use super::discovery::tracker::{JobId, JobInfo, Tracker};
use crate::os::waker::Waker;
use crate::source::gpu::Gpu;

/// The longest wait for a reading of the GPUs, in case the driver hangs.
const READING_LIMIT: Duration = Duration::from_secs(3);

pub struct GpuFollower {
    gpu: Arc<Gpu>,
    users: GpuUsers,
    /// Wakes the jobs worker. The GPU source calls it after each reading while `is_following` is
    /// set.
    waker: Waker,
    is_following: bool,
    /// The pairs of a job and a GPU that it was given, as they were last entered.
    reserved: BTreeSet<(JobId, u32)>,
    /// When the GPU source was asked for a reading that has not come yet.
    asked_at: Option<Instant>,
}

impl GpuFollower {
    pub fn new(gpu: Arc<Gpu>, waker: Waker) -> Self {
        let users = GpuUsers::new(gpu.clone());
        Self { gpu, users, waker, is_following: false, reserved: BTreeSet::new(), asked_at: None }
    }

    /// Takes what the mapping directory says now.
    pub fn set_assignments(&mut self, mapping: Mapping) {
        self.users.set_mapping(mapping);
    }

    /// Takes a job that has come or changed, in the pass in which the accounting gets it.
    pub fn note_change(&mut self, id: JobId, job: &JobInfo) {
        self.users.note_change(id, job);
    }

    /// Takes the jobs whose cgroups have just been read, which processes may have entered or left.
    pub fn note_inspected(&mut self, jobs: &BTreeSet<JobId>) {
        self.users.note_inspected(jobs);
    }

    /// The grants that are not believed, and what cannot be read in the mapping directory. A user
    /// can cause the former, so they are no faults of the source.
    pub fn problems(&self) -> Vec<String> {
        self.users.problems()
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.asked_at.map(|asked_at| asked_at + READING_LIMIT)
    }

    pub fn enter(&mut self, tracker: &Tracker, accounting: &Accounting, changed: Changed) {
        let has_ending_jobs = accounting.has_ending_jobs();
        let has_jobs = !tracker.entries.is_empty() || has_ending_jobs;
        if std::mem::replace(&mut self.is_following, has_jobs) != has_jobs {
            self.gpu.follow_jobs(has_jobs.then(|| self.waker.clone()));
        }
        let uses = self.users.find(tracker, |job| accounting.gpu_past(job));

        // Only a change of reservation needs a reading to be asked for. When a process comes or
        // goes, the GPU source publishes that together with a new reading.
        let held = uses
            .iter()
            .flatten()
            .flat_map(|(&job, (used, _))| used.gpus.iter().map(move |gpu| (job, gpu)));
        let reserved =
            held.filter(|(_, gpu)| gpu.is_reserved).map(|(job, gpu)| (job, gpu.instance));
        let has_changed =
            std::mem::replace(&mut self.reserved, reserved.collect()) != self.reserved;
        let now = Instant::now();
        if self.asked_at.is_none() && (has_changed || has_ending_jobs) {
            self.asked_at = Some(now);
            self.gpu.request_reading();
        }
        self.asked_at.take_if(|at| self.gpu.has_read_since(*at) || now >= *at + READING_LIMIT);
        accounting.set_gpus(uses, self.asked_at.is_none(), changed);
    }
}
