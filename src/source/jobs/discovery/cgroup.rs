//! What a job's cgroup says about it, under cgroup v1, v2 or both.

use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nix::sys::statfs::{CGROUP2_SUPER_MAGIC, fstatfs};

use super::scan::JobCgroups;
use crate::os::sysroot::Sysroot;
use crate::text::read_file;

pub const MOUNTS: &str = "/sys/fs/cgroup";
/// The most cgroups that are visited within one job, which may be free to make any number of them.
const MAX_DESCENDANTS: usize = 4096;

/// The same cgroup in another hierarchy, whether or not it exists.
pub fn in_hierarchy(directory: &Path, hierarchy: &str, sysroot: &Sysroot) -> Option<PathBuf> {
    let mounts = sysroot.join(MOUNTS);
    let mut within = directory.strip_prefix(&mounts).ok()?.components();
    within.next()?;
    Some(sysroot.confine(&mounts.join(hierarchy).join(within)))
}

/// A directory with two links has no subdirectory. Checking that saves listing its many files.
pub fn is_leaf(directory: &Path) -> bool {
    fs::metadata(directory).is_ok_and(|metadata| metadata.nlink() == 2)
}

/// The cgroups directly below one.
pub fn children(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = (!is_leaf(directory)).then(|| fs::read_dir(directory).ok()).flatten();
    let entries = entries.into_iter().flatten().flatten();
    entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).map(|e| e.path())
}

/// These cgroups and all below them. No directory is listed until it is needed.
pub fn with_descendants(mut pending: Vec<PathBuf>) -> impl Iterator<Item = PathBuf> {
    let mut unlisted: Option<PathBuf> = None;
    let directories = std::iter::from_fn(move || {
        let room = MAX_DESCENDANTS.saturating_sub(pending.len());
        pending.extend(unlisted.take().iter().flat_map(|parent| children(parent)).take(room));
        unlisted = pending.pop();
        unlisted.clone()
    });
    directories.take(MAX_DESCENDANTS)
}

/// Each process in the job, with the cgroup that holds it. Nothing is read until it is needed.
pub fn processes(job: &JobCgroups) -> impl Iterator<Item = (u32, PathBuf)> {
    let tops = job.directories.iter().map(|directory| directory.path.clone());
    with_descendants(tops.collect()).flat_map(|directory| {
        let text = read_file(&directory.join("cgroup.procs")).unwrap_or_default();
        let pids: Vec<u32> = text.lines().filter_map(|line| line.parse().ok()).collect();
        pids.into_iter().map(move |pid| (pid, directory.clone()))
    })
}

/// Whether the text of `/proc/PID/cgroup` puts a process in or below the cgroup at this path.
pub fn holds_process(cgroup: &str, memberships: &str) -> bool {
    let paths = memberships.lines().filter_map(|line| line.splitn(3, ':').nth(2));
    let mut cgroups = paths
        .filter_map(|path| path.strip_prefix('/'))
        .flat_map(|path| Path::new(path).ancestors());
    cgroups.any(|within| !within.as_os_str().is_empty() && is_mounted_at(within, Path::new(cgroup)))
}

/// Whether `path` is the directory of the cgroup that `/proc/PID/cgroup` calls `within`. Where v1
/// is mounted, the path has a hierarchy's name between the mounts and the cgroup.
fn is_mounted_at(within: &Path, path: &Path) -> bool {
    path.strip_prefix(MOUNTS).is_ok_and(|path| path == within || path.iter().skip(1).eq(within))
}

/// Opens the job's directory in the hierarchy that has the perf_event controller.
pub fn open_for_perf(job: &JobCgroups, sysroot: &Sysroot) -> Result<File, String> {
    let first = &job.directories.first().ok_or("it has no cgroup")?.path;
    let open =
        |path: PathBuf| File::options().read(true).custom_flags(libc::O_DIRECTORY).open(path).ok();
    // v2 has the controller unless a v1 hierarchy has taken it.
    if sysroot.join(MOUNTS).join("perf_event/tasks").exists() {
        let directory = in_hierarchy(first, "perf_event", sysroot).and_then(open);
        return directory.ok_or("it has no cgroup in the perf_event hierarchy".into());
    }
    let paths = job.directories.iter().map(|directory| directory.path.clone());
    let is_v2 =
        |file: &File| fstatfs(file).is_ok_and(|fs| fs.filesystem_type() == CGROUP2_SUPER_MAGIC);
    let directory =
        paths.chain(in_hierarchy(first, "unified", sysroot)).filter_map(open).find(is_v2);
    directory.ok_or("it has no v2 cgroup, and no v1 perf_event hierarchy is mounted".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_is_in_the_job_that_its_cgroup_is_in() {
        let v2 = "0::/system.slice/slurmstepd.scope/job_7/step_0/user\n";
        assert!(holds_process("/sys/fs/cgroup/system.slice/slurmstepd.scope/job_7", v2));
        assert!(!holds_process("/sys/fs/cgroup/system.slice/slurmstepd.scope/job_70", v2));
        let v1 = "4:memory:/\n3:cpuset:/slurm/uid_5/job_7/step_0\n0::/job_8\n";
        assert!(holds_process("/sys/fs/cgroup/cpuset/slurm/uid_5/job_7", v1));
        assert!(!holds_process("/sys/fs/cgroup/cpuset/slurm/uid_5/job_8", v1));
    }
}
