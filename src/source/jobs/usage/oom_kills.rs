//! A job's OOM kills under cgroup v1.
//!
//! There the kernel counts a kill only in the cgroup of its victim, and Slurm removes that when its
//! step ends. So a process of each step is watched, and each cgroup's count is kept.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::exits::{ProcessExits, WatchedProcess};
use super::files::keyed_number;
use crate::source::jobs::claims::JobId;
use crate::source::jobs::discovery::cgroup::{children, is_leaf, with_descendants};
use crate::source::jobs::discovery::scan::{CgroupDir, JobCgroups};
use crate::text::read_file;

/// The most steps of a job that have a process watched.
const MAX_STEPS: usize = 32;

#[derive(Default)]
pub struct OomKills {
    /// The kills of each cgroup that has had any, by its inode.
    pub by_cgroup: BTreeMap<u64, u64>,
    /// Linux counts kills from 4.13.
    are_counted: bool,
    /// The node's count of kills before each of the last two readings of the cgroups. The kernel
    /// raises it before it raises a cgroup's, so one reading may come between the two.
    node_counts: [Option<u64>; 2],
    steps: BTreeMap<PathBuf, WatchedProcess>,
    /// Whether some step may have a process, and none that is watched.
    pub may_lack_watch: bool,
}

impl OomKills {
    /// The kills in and below the job's memory cgroup so far.
    pub fn read(&mut self, id: JobId, job: &Path, exits: Option<&ProcessExits>) -> Option<u64> {
        let watched = self.steps.len();
        self.steps.retain(|_, process| process.is_waiting());
        self.may_lack_watch |= self.steps.len() < watched;
        self.count(job, exits);
        if let Some(exits) = exits
            && std::mem::take(&mut self.may_lack_watch)
            && !is_leaf(job)
        {
            self.watch_steps(id, job, exits);
            // A step's last process may have been killed before it could be watched.
            self.count(job, Some(exits));
        }
        self.are_counted.then(|| self.by_cgroup.values().sum())
    }

    fn count(&mut self, job: &Path, exits: Option<&ProcessExits>) {
        // A job may have a cgroup for each task, so they are read only after a kill on the node.
        let vmstat = exits.filter(|_| !is_leaf(job)).and_then(|e| e.sysroot.read("/proc/vmstat"));
        let node_count = vmstat.and_then(|text| keyed_number(&text, "oom_kill"));
        if node_count.is_some() && self.node_counts == [node_count; 2] {
            return;
        }
        self.node_counts = [self.node_counts[1], node_count];
        for cgroup in with_descendants(vec![job.into()]) {
            let text = read_file(&cgroup.join("memory.oom_control")).unwrap_or_default();
            let Some(kills) = keyed_number(&text, "oom_kill") else { continue };
            self.are_counted = true;
            if kills > 0
                && let Ok(metadata) = fs::metadata(&cgroup)
            {
                self.by_cgroup.insert(metadata.ino(), kills);
            }
        }
    }

    fn watch_steps(&mut self, id: JobId, job: &Path, exits: &ProcessExits) {
        for step in children(job).take(MAX_STEPS) {
            if self.steps.len() < MAX_STEPS && !self.steps.contains_key(&step) {
                let directories = vec![CgroupDir { path: step.clone(), ..CgroupDir::default() }];
                let process = exits.watch(id, &JobCgroups { directories, ..JobCgroups::default() });
                self.steps.extend(process.map(|process| (step, process)));
            }
        }
    }
}
