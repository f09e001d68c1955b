//! A cgroup's CPU time, memory and waits, under cgroup v1 or v2.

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
    /// The anonymous and shared memory in use, in bytes.
    pub resident: Option<u64>,
    /// The largest reading of `resident`.
    pub resident_peak: Option<u64>,
    pub oom_kills: Option<u64>,
    pub waits: Waits,
}

/// For how long some task has waited for each resource.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Waits {
    pub cpu: Option<Duration>,
    pub io: Option<Duration>,
    pub memory: Option<Duration>,
}

impl Waits {
    pub fn combine(
        self,
        other: Self,
        each: impl Fn(Option<Duration>, Option<Duration>) -> Option<Duration>,
    ) -> Self {
        Self {
            cpu: each(self.cpu, other.cpu),
            io: each(self.io, other.io),
            memory: each(self.memory, other.memory),
        }
    }
}

struct MemoryFiles {
    used: &'static str,
    peak: &'static str,
    limit: &'static str,
    /// The keys of `memory.stat` for the anonymous and the shared memory of the whole subtree.
    resident: [&'static str; 2],
    /// The file that counts the OOM kills of the whole subtree, if there is one.
    events: Option<&'static str>,
}

const MEMORY_FILES: [MemoryFiles; 2] = [
    MemoryFiles {
        used: "memory.current",
        peak: "memory.peak",
        limit: "memory.max",
        resident: ["anon", "shmem"],
        events: Some("memory.events"),
    },
    MemoryFiles {
        used: "memory.usage_in_bytes",
        peak: "memory.max_usage_in_bytes",
        limit: "memory.limit_in_bytes",
        resident: ["total_rss", "total_shmem"],
        events: None,
    },
];

/// Where a job's usage is read. Under v1 these are other hierarchies than the one it was found in.
#[derive(Default)]
pub struct UsageFiles {
    cpu: Option<PathBuf>,
    memory: Option<(PathBuf, &'static MemoryFiles)>,
    /// The directory that has the pressure files.
    pressure: Option<PathBuf>,
}

/// The number on the line `KEY NUMBER`.
pub fn keyed_number(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' '))?.trim().parse().ok()
}

fn wait(file: &Path) -> Option<Duration> {
    let text = read_file(file).ok()?;
    let line = text.lines().find(|line| line.starts_with("some "))?;
    let total = line.split(' ').find_map(|word| word.strip_prefix("total="))?;
    total.parse().ok().map(Duration::from_micros)
}

fn number(file: &Path) -> Option<u64> {
    read_file(file).ok()?.trim().parse().ok()
}

fn cpu_time(file: &Path) -> Option<Duration> {
    if file.ends_with("cpuacct.usage") {
        return number(file).map(Duration::from_nanos);
    }
    keyed_number(&read_file(file).ok()?, "usage_usec").map(Duration::from_micros)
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
        self.pressure = self.pressure.take().or_else(|| {
            directories("cpuacct").find(|directory| directory.join("cpu.pressure").exists())
        });
    }

    /// The job's memory cgroup, if it is of v1, whose OOM kills [`Self::read`] cannot give.
    pub fn v1_memory(&self) -> Option<&Path> {
        let (directory, files) = self.memory.as_ref()?;
        files.events.is_none().then_some(directory)
    }

    /// Reads all but the waits. The cgroup may be removed at any moment, so the figures that an
    /// ended job keeps are read first.
    pub fn read(&self) -> CgroupUsage {
        let cpu_time = self.cpu.as_deref().and_then(cpu_time);
        let Some((directory, files)) = &self.memory else {
            return CgroupUsage { cpu_time, ..CgroupUsage::default() };
        };
        let text = |name| read_file(&directory.join(name)).ok();
        let resident = |stat: String| {
            let [anonymous, shared] = files.resident.map(|key| keyed_number(&stat, key));
            anonymous?.checked_add(shared?)
        };
        CgroupUsage {
            cpu_time,
            memory_peak: number(&directory.join(files.peak)),
            oom_kills: files.events.and_then(|name| keyed_number(&text(name)?, "oom_kill")),
            // The limit is read before `memory`. If that can still be read, a missing limit means
            // that there is none, and not that the cgroup has gone.
            memory_limit: number(&directory.join(files.limit)).filter(|&limit| limit < UNLIMITED),
            memory: number(&directory.join(files.used)),
            resident: text("memory.stat").and_then(resident),
            ..CgroupUsage::default()
        }
    }

    pub fn read_waits(&self) -> Waits {
        let read = |name| wait(&self.pressure.as_ref()?.join(name));
        Waits {
            cpu: read("cpu.pressure"),
            io: read("io.pressure"),
            memory: read("memory.pressure"),
        }
    }
}

impl CgroupUsage {
    /// Takes in a later reading, and keeps whatever that lacks. The peak is the largest of all
    /// readings, since Linux before 5.19 records none under cgroup v2.
    pub fn update(&mut self, later: &Self) {
        self.cpu_time = later.cpu_time.or(self.cpu_time);
        self.oom_kills = later.oom_kills.or(self.oom_kills);
        self.waits = later.waits.combine(self.waits, Option::or);
        self.memory_peak = self.memory_peak.max(later.memory_peak).max(later.memory);
        // A job that was read only before and after its processes ran has an unknown peak, not 0.
        self.resident_peak = self.resident_peak.max(later.resident.filter(|&bytes| bytes > 0));
        if later.memory.is_some() {
            (self.memory, self.memory_limit) = (later.memory, later.memory_limit);
        }
    }
}
