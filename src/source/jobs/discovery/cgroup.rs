//! What a job's cgroup says about it, under cgroup v1, v2 or both.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use nix::sys::statfs::{CGROUP2_SUPER_MAGIC, fstatfs};

use super::scan::JobCgroups;
use super::watch::{self, CgroupWatches};
use crate::os::cpulist::CpuList;
use crate::os::sysroot::Sysroot;
use crate::source::jobs::settings::GlobLevel;
use crate::text::read_file;

pub const MOUNTS: &str = "/sys/fs/cgroup";
/// The file of a cgroup's effective CPUs: under v2, under v1, and under v1 mounted with `noprefix`.
const EFFECTIVE_CPUS: [&str; 3] =
    ["cpuset.cpus.effective", "cpuset.effective_cpus", "effective_cpus"];
const OWN_CPUS: &str = "cpuset.cpus";
/// The most cgroups that are visited within one job, which may be free to make any number of them.
const MAX_DESCENDANTS: usize = 4096;

/// The same cgroup in another hierarchy, whether or not it exists.
pub fn in_hierarchy(directory: &Path, hierarchy: &str, sysroot: &Sysroot) -> Option<PathBuf> {
    let mounts = sysroot.join(MOUNTS);
    let mut within = directory.strip_prefix(&mounts).ok()?.components();
    within.next()?;
    Some(sysroot.confine(&mounts.join(hierarchy).join(within)))
}

/// The cpuset of the job or of its nearest ancestor that has one; else all the online CPUs.
pub fn cpus(
    job: &JobCgroups,
    sysroot: &Sysroot,
    watches: &mut CgroupWatches,
) -> io::Result<CpuList> {
    let own = job.directories.iter().map(|directory| directory.path.clone());
    let (root, setting) = (sysroot.join("/"), GlobLevel::Named(OWN_CPUS.into()));
    for start in own.chain(in_hierarchy(&job.directories[0].path, "cpuset", sysroot)) {
        let mut child: Option<GlobLevel> = None;
        for directory in start.ancestors().take_while(|directory| directory.starts_with(&root)) {
            if let Some(mut cpus) = cpuset_of(directory)? {
                watches.add(directory, watch::WRITES, Some(&setting));
                if let Some(child) = &child {
                    watches.add(directory, watch::ENTRIES, Some(child));
                }
                // The cpuset is read again, since it may have changed just before the watch began.
                cpus = cpuset_of(directory)?.unwrap_or(cpus);
                return Ok(cpus);
            }
            child =
                directory.file_name().map(|name| GlobLevel::Named(name.to_string_lossy().into()));
        }
    }
    parse(&read_file(&sysroot.join("/sys/devices/system/cpu/online"))?)
}

fn cpuset_of(directory: &Path) -> io::Result<Option<CpuList>> {
    for name in EFFECTIVE_CPUS.into_iter().chain([OWN_CPUS]) {
        match read_file(&directory.join(name)) {
            // An empty `cpuset.cpus` asks for the parent's CPUs. An empty list of effective CPUs is
            // a v1 cpuset that has not been filled yet, and does mean none.
            Ok(text) if name == OWN_CPUS && text.trim().is_empty() => {}
            Ok(text) => return parse(&text).map(Some),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => return Err(error),
        }
    }
    Ok(None)
}

fn parse(text: &str) -> io::Result<CpuList> {
    text.parse().map_err(io::Error::other)
}

/// Each process in the job, with the cgroup that holds it. Nothing is read until it is needed.
pub fn processes(job: &JobCgroups) -> impl Iterator<Item = (u32, PathBuf)> {
    let mut pending: Vec<_> =
        job.directories.iter().map(|directory| directory.path.clone()).collect();
    let mut unlisted: Option<PathBuf> = None;
    let directories = std::iter::from_fn(move || {
        let entries = unlisted.take().and_then(|parent| fs::read_dir(parent).ok());
        let entries = entries.into_iter().flatten().flatten();
        let children = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        let room = MAX_DESCENDANTS.saturating_sub(pending.len());
        pending.extend(children.take(room).map(|entry| entry.path()));
        unlisted = pending.pop();
        unlisted.clone()
    });
    directories.take(MAX_DESCENDANTS).flat_map(|directory| {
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
    let first = &job.directories[0].path;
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
    use super::super::scan::CgroupDir;
    use super::*;

    fn cpus_in(job: &str, files: &[(&str, &str)]) -> String {
        let root = tempfile::tempdir().unwrap();
        let sysroot = Sysroot::new(root.path());
        for (name, text) in files.iter().chain(&[("../../devices/system/cpu/online", "0-63\n")]) {
            let file = sysroot.join(MOUNTS).join(name);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, text).unwrap();
        }
        let directory = CgroupDir {
            path: sysroot.join(MOUNTS).join(job),
            identity: Default::default(),
            owner: 0,
        };
        let job = JobCgroups { name: String::new(), directories: vec![directory] };
        cpus(&job, &sysroot, &mut CgroupWatches::default()).unwrap().to_string()
    }

    #[test]
    fn a_cpuset_is_the_jobs_own_or_inherited() {
        let parent = ("batch/cpuset.cpus.effective", "0-7\n");
        assert_eq!(
            cpus_in("batch/j", &[parent, ("batch/j/cpuset.cpus.effective", "2,4\n")]),
            "2,4"
        );
        assert_eq!(cpus_in("batch/j", &[parent, ("batch/j/cpuset.cpus", "\n")]), "0-7");
        assert_eq!(cpus_in("batch/j", &[("batch/j/cgroup.procs", "")]), "0-63");
    }

    #[test]
    fn a_process_is_in_the_job_that_its_cgroup_is_in() {
        let v2 = "0::/system.slice/slurmstepd.scope/job_7/step_0/user\n";
        assert!(holds_process("/sys/fs/cgroup/system.slice/slurmstepd.scope/job_7", v2));
        assert!(!holds_process("/sys/fs/cgroup/system.slice/slurmstepd.scope/job_70", v2));
        let v1 = "4:memory:/\n3:cpuset:/slurm/uid_5/job_7/step_0\n0::/job_8\n";
        assert!(holds_process("/sys/fs/cgroup/cpuset/slurm/uid_5/job_7", v1));
        assert!(!holds_process("/sys/fs/cgroup/cpuset/slurm/uid_5/job_8", v1));
    }

    #[test]
    fn under_v1_the_cpuset_is_in_a_hierarchy_of_its_own() {
        let parent = ("cpuset/batch/cpuset.effective_cpus", "0-7\n");
        let own = |text| ("cpuset/batch/j/cpuset.effective_cpus", text);
        assert_eq!(cpus_in("freezer/batch/j", &[parent, own("3\n")]), "3");
        assert_eq!(cpus_in("freezer/batch/j", &[parent]), "0-7");
        assert_eq!(cpus_in("cpuset/batch/j", &[parent, own("\n")]), "");
    }
}
