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

/// Watches the job's cgroups and their steps, and says whether the job is suspended: whether all of
/// it is frozen, or every step that can run the user's work.
pub fn watch(id: JobId, job: &JobCgroups, sysroot: &Sysroot, watches: &mut CgroupWatches) -> bool {
    let mut tops = Vec::from_iter(job.directories.iter().map(|directory| directory.path.clone()));
    let in_freezer = tops.first().and_then(|first| in_hierarchy(first, "freezer", sysroot));
    tops.extend(in_freezer.filter(|path| !tops.contains(path) && path.exists()));
    let mut watch_one = |cgroup: &Path| {
        watches.add(cgroup, Interest::Job(id));
        is_frozen(cgroup)
    };
    let mut is_suspended = false;
    for top in tops {
        is_suspended |= watch_one(&top) == Some(true);
        let (mut has_frozen_step, mut has_running_step) = (false, false);
        for step in children(&top).take(MAX_STEPS) {
            let is_frozen = watch_one(&step).max(watch_one(&step.join(TASKS)));
            has_frozen_step |= is_frozen == Some(true);
            has_running_step |= is_frozen == Some(false) && !step.ends_with("step_extern");
        }
        is_suspended |= has_frozen_step && !has_running_step;
    }
    is_suspended
}
