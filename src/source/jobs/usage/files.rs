//! A cgroup's CPU time and memory, under cgroup v1 or v2.

use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::os::sysroot::Sysroot;
use crate::source::jobs::discovery::cgroup::in_hierarchy;
use crate::source::jobs::discovery::scan::JobCgroups;
use crate::text::read_file;

/// A memory limit from here up is no limit. Cgroup v1 has no word for that, and shows the largest
/// number of whole pages instead.
const UNLIMITED: u64 = 1 << 62;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct CgroupUsage {
    pub cpu_time: Option<Duration>,
    /// The memory in use, in bytes.
    pub memory: Option<u64>,
    /// The most memory that has been in use, in bytes.
    pub memory_peak: Option<u64>,
    /// The cgroup's own limit, in bytes.
    pub memory_limit: Option<u64>,
}

struct MemoryFiles {
    used: &'static str,
    peak: &'static str,
    limit: &'static str,
}

const MEMORY_FILES: [MemoryFiles; 2] = [
    MemoryFiles { used: "memory.current", peak: "memory.peak", limit: "memory.max" },
    MemoryFiles {
        used: "memory.usage_in_bytes",
        peak: "memory.max_usage_in_bytes",
        limit: "memory.limit_in_bytes",
    },
];

/// Where a job's usage is read. Under v1 these are other hierarchies than the one it was found in.
#[derive(Default)]
pub struct UsageFiles {
    cpu: Option<PathBuf>,
    memory: Option<(PathBuf, &'static MemoryFiles)>,
}

fn number(file: &Path) -> Option<u64> {
    read_file(file).ok()?.trim().parse().ok()
}

fn cpu_time(file: &Path) -> Option<Duration> {
    if file.ends_with("cpuacct.usage") {
        return number(file).map(Duration::from_nanos);
    }
    let text = read_file(file).ok()?;
    let line = text.lines().find_map(|line| line.strip_prefix("usage_usec "))?;
    line.trim().parse().ok().map(Duration::from_micros)
}

impl UsageFiles {
    /// Looks for the files that have not been found yet, since a scheduler sets up one hierarchy at
    /// a time.
    pub fn locate(&mut self, job: &JobCgroups, sysroot: &Sysroot) {
        let directories = |controller| {
            let own = job.directories.iter().map(|directory| directory.path.clone());
            let elsewhere = |name| in_hierarchy(&job.directories.first()?.path, name, sysroot);
            own.chain([controller, "unified"].into_iter().filter_map(elsewhere))
        };
        self.cpu = self.cpu.take().or_else(|| {
            directories("cpuacct")
                .flat_map(|directory| ["cpuacct.usage", "cpu.stat"].map(|n| directory.join(n)))
                .find(|file| cpu_time(file).is_some())
        });
        self.memory = self.memory.take().or_else(|| {
            directories("memory").find_map(|directory| {
                let files =
                    MEMORY_FILES.iter().find(|files| directory.join(files.used).exists())?;
                Some((directory, files))
            })
        });
    }

    /// Reads the files. The cgroup may be removed at any moment, so the figures that an ended job
    /// keeps are read first.
    pub fn read(&self) -> CgroupUsage {
        let memory = |name: fn(&MemoryFiles) -> &str| {
            self.memory.as_ref().and_then(|(directory, files)| number(&directory.join(name(files))))
        };
        CgroupUsage {
            cpu_time: self.cpu.as_deref().and_then(cpu_time),
            memory_peak: memory(|files| files.peak),
            // The limit is read before `memory`. If that can still be read, a missing limit means
            // that there is none, and not that the cgroup has gone.
            memory_limit: memory(|files| files.limit).filter(|&limit| limit < UNLIMITED),
            memory: memory(|files| files.used),
        }
    }
}

impl CgroupUsage {
    /// Takes in a later reading, and keeps whatever that lacks. The peak is the largest of all
    /// readings, since Linux before 5.19 records none under cgroup v2.
    pub fn update(&mut self, later: &Self) {
        self.cpu_time = later.cpu_time.or(self.cpu_time);
        self.memory_peak = self.memory_peak.max(later.memory_peak).max(later.memory);
        if later.memory.is_some() {
            (self.memory, self.memory_limit) = (later.memory, later.memory_limit);
        }
    }
}
