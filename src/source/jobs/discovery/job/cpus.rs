//! The CPUs that a job may run on, and those that it was granted.

use std::collections::BTreeSet;
use std::io;
use std::path::Path;

use rustc_hash::FxHashMap;

use crate::os::cpulist::CpuList;
use crate::os::sysroot::Sysroot;
use crate::source::jobs::discovery::cgroup::in_hierarchy;
use crate::source::jobs::discovery::scan::JobCgroups;
use crate::source::jobs::discovery::watch::{CgroupWatches, Interest};
use crate::text::read_file;

/// The file of a cgroup's effective CPUs: under v2, under v1, and under v1 mounted with `noprefix`.
const EFFECTIVE_CPUS: [&str; 3] =
    ["cpuset.cpus.effective", "cpuset.effective_cpus", "effective_cpus"];
const OWN_CPUS: &str = "cpuset.cpus";

/// The CPUs that a job may run on.
#[derive(Debug, PartialEq)]
pub struct Cpuset {
    pub cpus: CpuList,
    /// The CPUs were given to this job, and are not just those that it inherits.
    pub is_granted: bool,
}

/// What the scheduler gave to a job on this node.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CpuGrant {
    pub cpus: u32,
    /// The number of physical cores on which the CPUs lie.
    pub cores: Option<u32>,
}

impl Cpuset {
    /// The cpuset of the job or of its nearest ancestor that has one; else all the online CPUs.
    pub fn of(
        job: &JobCgroups,
        sysroot: &Sysroot,
        watches: &mut CgroupWatches,
    ) -> io::Result<Self> {
        let own = job.directories.iter().map(|directory| directory.path.clone());
        let first = job.directories.first();
        let root = sysroot.join("/");
        for start in own.chain(first.and_then(|dir| in_hierarchy(&dir.path, "cpuset", sysroot))) {
            if let Some(cpus) = cpus_of(&start)? {
                let asks_for_parents =
                    read_file(&start.join(OWN_CPUS)).is_ok_and(|text| text.trim().is_empty());
                if asks_for_parents && let Some(parent) = start.parent() {
                    watches.add(parent, Interest::InheritedCpuset);
                }
                return Ok(Self { cpus, is_granted: !asks_for_parents });
            }
            for ancestor in start.ancestors().skip(1).take_while(|path| path.starts_with(&root)) {
                if let Some(cpus) = cpus_of(ancestor)? {
                    watches.add(ancestor, Interest::InheritedCpuset);
                    // The cpuset is read again, in case it changed just before the watch began.
                    return Ok(Self {
                        cpus: cpus_of(ancestor)?.unwrap_or(cpus),
                        is_granted: false,
                    });
                }
            }
        }
        Ok(Self { cpus: online(sysroot)?, is_granted: false })
    }

    /// Works out the grant. Without a cpuset of its own, a job's CPUs are known only if it has all
    /// that it inherits, or if its first task is bound to just as many as the scheduler has `stated`.
    pub fn grant(
        &mut self,
        stated: Option<u32>,
        affinity: Option<&CpuList>,
        mut count_cores: impl FnMut(&CpuList) -> u32,
    ) -> Option<CpuGrant> {
        let size = |cpus: &CpuList| cpus.as_slice().len() as u32;
        let is_inside = |cpus: &CpuList| cpus.iter().all(|cpu| self.cpus.contains(cpu));
        let binding = affinity.filter(|cpus| stated == Some(size(cpus)) && is_inside(cpus));
        if let Some(cpus) = binding.filter(|_| !self.is_granted) {
            self.cpus.clone_from(cpus);
        }
        let available = size(&self.cpus);
        self.is_granted |= stated == Some(available);
        let cpus = if self.is_granted { available } else { stated? };
        let all_cores = count_cores(&self.cpus);
        let cores = match self.is_granted {
            true => Some(all_cores),
            false => (all_cores == available || cpus == 1).then_some(cpus),
        };
        (1..=available).contains(&cpus).then_some(CpuGrant { cpus, cores })
    }
}

pub fn online(sysroot: &Sysroot) -> io::Result<CpuList> {
    parse(&read_file(&sysroot.join("/sys/devices/system/cpu/online"))?)
}

fn cpus_of(directory: &Path) -> io::Result<Option<CpuList>> {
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

/// The physical core of each CPU that has been asked about, named by its first thread.
#[derive(Default)]
pub struct Cores(FxHashMap<u32, u32>);

impl Cores {
    pub fn count(&mut self, cpus: &CpuList, sysroot: &Sysroot) -> u32 {
        let first_thread = |cpu| {
            let file = format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list");
            parse(&sysroot.read(file)?).ok()?.iter().next()
        };
        let core = |cpu| *self.0.entry(cpu).or_insert_with(|| first_thread(cpu).unwrap_or(cpu));
        cpus.iter().map(core).collect::<BTreeSet<_>>().len() as u32
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::source::jobs::discovery::cgroup::MOUNTS;
    use crate::source::jobs::discovery::scan::CgroupDir;

    fn cpus_in(job: &str, files: &[(&str, &str)]) -> (String, bool) {
        let root = tempfile::tempdir().unwrap();
        let sysroot = Sysroot::new(root.path());
        for (name, text) in files.iter().chain(&[("../../devices/system/cpu/online", "0-63\n")]) {
            let file = sysroot.join(MOUNTS).join(name);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, text).unwrap();
        }
        let directory = CgroupDir { path: sysroot.join(MOUNTS).join(job), ..CgroupDir::default() };
        let job = JobCgroups { name: String::new(), directories: vec![directory] };
        let cpuset = Cpuset::of(&job, &sysroot, &mut CgroupWatches::default()).unwrap();
        (cpuset.cpus.to_string(), cpuset.is_granted)
    }

    #[test]
    fn a_cpuset_is_the_jobs_own_or_inherited() {
        let parent = ("batch/cpuset.cpus.effective", "0-7\n");
        let effective = |text| ("batch/j/cpuset.cpus.effective", text);
        let asks_for_none = ("batch/j/cpuset.cpus", "\n");
        assert_eq!(cpus_in("batch/j", &[parent, effective("2,4\n")]), ("2,4".into(), true));
        assert_eq!(cpus_in("batch/j", &[parent, asks_for_none]), ("0-7".into(), false));
        assert_eq!(cpus_in("batch/j", &[effective("0-7"), asks_for_none]), ("0-7".into(), false));
        assert_eq!(cpus_in("batch/j", &[("batch/j/cgroup.procs", "")]), ("0-63".into(), false));
    }

    #[test]
    fn under_v1_the_cpuset_is_in_a_hierarchy_of_its_own() {
        let parent = ("cpuset/batch/cpuset.effective_cpus", "0-7\n");
        let own = |text| ("cpuset/batch/j/cpuset.effective_cpus", text);
        assert_eq!(cpus_in("freezer/batch/j", &[parent, own("3\n")]), ("3".into(), true));
        assert_eq!(cpus_in("freezer/batch/j", &[parent]), ("0-7".into(), false));
        assert_eq!(cpus_in("cpuset/batch/j", &[parent, own("\n")]).0, "");
    }

    #[test]
    fn only_what_the_scheduler_has_said_is_a_grant() {
        // CPUs n and n + 4 are the threads of one core.
        let cores =
            |cpus: &CpuList| BTreeSet::from_iter(cpus.iter().map(|cpu| cpu % 4)).len() as u32;
        for (cpuset, is_granted, stated, affinity, expected, own) in [
            ("0,4", true, Some(8), "0-7", Some((2, Some(1))), Some("0,4")),
            ("0-7", false, None, "0", None, None),
            ("0-7", false, Some(8), "0", Some((8, Some(4))), Some("0-7")),
            ("0-7", false, Some(2), "0-7", Some((2, None)), None),
            ("0-7", false, Some(1), "0-7", Some((1, Some(1))), None),
            ("0-7", false, Some(2), "1,5", Some((2, Some(1))), Some("1,5")),
            ("0-3", false, Some(2), "3,4", Some((2, Some(2))), None),
            ("0-3", false, Some(900), "0-3", None, None),
            ("0-3", false, Some(0), "0-3", None, None),
        ] {
            let mut set = Cpuset { cpus: cpuset.parse().unwrap(), is_granted };
            let grant = set.grant(stated, Some(&affinity.parse().unwrap()), cores);
            assert_eq!(grant.map(|grant| (grant.cpus, grant.cores)), expected);
            assert_eq!(set.is_granted.then(|| set.cpus.to_string()).as_deref(), own);
        }
    }
}
