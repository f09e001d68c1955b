//! A job's steps: watches them, and tells whether the scheduler has suspended them.

use std::path::Path;

use crate::os::sysroot::Sysroot;
use crate::source::jobs::claims::JobId;
use crate::source::jobs::discovery::cgroup::{children, in_hierarchy};
use crate::source::jobs::discovery::scan::JobCgroups;
use crate::source::jobs::discovery::watch::{CgroupWatches, Interest};
use crate::text::read_file;

/// The most steps that are followed in each of a job's hierarchies. A scheduler suspends them all.
const MAX_STEPS: usize = 8;
/// Under cgroup v2, Slurm keeps a step's tasks below this cgroup, and freezes only that.
const TASKS: &str = "user";

/// `None` if the cgroup has no freezer.
fn is_frozen(cgroup: &Path) -> Option<bool> {
    let v2 = read_file(&cgroup.join("cgroup.freeze")).map(|text| text.trim() == "1");
    v2.or_else(|_| read_file(&cgroup.join("freezer.state")).map(|text| text.trim() != "THAWED"))
        .ok()
}

#[derive(Default)]
pub struct Steps {
    /// All of the job is frozen, or every step that can run the user's work.
    pub are_suspended: bool,
    pub has_batch: bool,
}

/// Watches the job's cgroups and their steps, and says what those are doing.
pub fn watch(id: JobId, job: &JobCgroups, sysroot: &Sysroot, watches: &mut CgroupWatches) -> Steps {
    let mut tops = Vec::from_iter(job.directories.iter().map(|directory| directory.path.clone()));
    let in_freezer = tops.first().and_then(|first| in_hierarchy(first, "freezer", sysroot));
    tops.extend(in_freezer.filter(|path| !tops.contains(path) && path.exists()));
    let mut watch_one = |cgroup: &Path| {
        watches.add(cgroup, Interest::Job(id));
        is_frozen(cgroup)
    };
    let mut steps = Steps::default();
    for top in tops {
        steps.are_suspended |= watch_one(&top) == Some(true);
        let (mut has_frozen_step, mut has_running_step) = (false, false);
        for step in children(&top).take(MAX_STEPS) {
            let is_frozen = watch_one(&step).max(watch_one(&step.join(TASKS)));
            steps.has_batch |= step.ends_with("step_batch");
            has_frozen_step |= is_frozen == Some(true);
            has_running_step |= is_frozen == Some(false) && !step.ends_with("step_extern");
        }
        steps.are_suspended |= has_frozen_step && !has_running_step;
    }
    steps
}
