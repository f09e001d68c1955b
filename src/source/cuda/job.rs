//! The job that a traced process belongs to.

use std::sync::Arc;
use std::time::Duration;

use super::process::Peer;
use crate::source::jobs::Jobs;

/// How long after its admission a process that was in no job's cgroup is looked at again. Its job
/// may have been too new to be known, or the agent may just have started.
pub const SECOND_LOOK: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum JobSource {
    Cgroup,
    Owner,
}

pub struct ProcessJob {
    /// The value of `hwperf.job.id`.
    pub id: Arc<str>,
    pub source: JobSource,
}

impl ProcessJob {
    /// The pid is used only while the program `is_running`, since it may be another's afterwards.
    pub fn find(peer: Peer, is_running: bool, jobs: &Jobs) -> Option<Self> {
        let pid = u32::try_from(peer.pid).ok().filter(|_| is_running);
        match pid.and_then(|pid| jobs.id_of_process(pid)) {
            Some(id) => Some(Self { id, source: JobSource::Cgroup }),
            None => Some(Self { id: jobs.only_job_of(peer.uid)?, source: JobSource::Owner }),
        }
    }
}
