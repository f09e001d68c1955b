//! The two files of the lock, and what a lock on each of their bytes means.

use std::fs::{File, Metadata};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

/// The CPU or the GPU counters. Each can be handed over without the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Resource {
    Cpu,
    Gpu,
}

impl Resource {
    pub const ALL: [Self; 2] = [Self::Cpu, Self::Gpu];

    pub fn name(self) -> &'static str {
        ["cpu", "gpu"][self as usize]
    }

    /// The resource's byte, in the lockfile and in the agent file.
    pub(super) fn byte(self) -> u64 {
        self as u64 + 1
    }
}

/// The byte of the lockfile that stands for every resource.
pub(super) const EVERYTHING_BYTE: u64 = 0;
/// The byte of the agent file that the agent locks for as long as it lives.
pub(super) const ALIVE_BYTE: u64 = 3;
/// The byte of the agent file that says that the agent answers tickets and `hwperf status`. Every
/// agent does, but the `hwperf` of release 0.2 asks, and a container may still have that one.
pub(super) const ANSWERS_BYTE: u64 = 4;
/// In both files, the bytes from here on are for tickets.
pub(super) const FIRST_TICKET_BYTE: u64 = 1 << 32;

/// `hwperf lock` names its second thread after its command, and may give a third this prefix and
/// its job's id. Unlike a command line or an environment, a thread's name is read without blocking.
pub const JOB_THREAD_PREFIX: &str = "job ";

/// A line of JSON in a lockfile that has been replaced, which tells its holders of a revocation.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RevocationNotice {
    pub revoked: Resources,
    /// The words that follow "the counters were taken back".
    pub cause: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Resources {
    pub cpu: bool,
    pub gpu: bool,
}

impl Resources {
    pub const BOTH: Self = Self { cpu: true, gpu: true };
    pub(super) const NONE: Self = Self { cpu: false, gpu: false };

    pub(super) fn those(includes: impl Fn(Resource) -> bool) -> Self {
        Self { cpu: includes(Resource::Cpu), gpu: includes(Resource::Gpu) }
    }

    pub(super) fn iter(self) -> impl Iterator<Item = Resource> {
        Resource::ALL.into_iter().filter(move |&resource| self.has(resource))
    }

    /// What a lock on bytes `first..=last` of a file asks for.
    pub(super) fn of_range(role: FileRole, first: u64, last: u64) -> Self {
        let covers = |byte| (first..=last).contains(&byte);
        let all = role == FileRole::Lockfile && covers(EVERYTHING_BYTE);
        Self { cpu: all || covers(Resource::Cpu.byte()), gpu: all || covers(Resource::Gpu.byte()) }
    }

    pub fn has(self, resource: Resource) -> bool {
        [self.cpu, self.gpu][resource as usize]
    }

    pub fn any(self) -> bool {
        self.cpu || self.gpu
    }

    pub(super) fn union(self, other: Self) -> Self {
        Self { cpu: self.cpu || other.cpu, gpu: self.gpu || other.gpu }
    }

    pub(super) fn intersection(self, other: Self) -> Self {
        Self { cpu: self.cpu && other.cpu, gpu: self.gpu && other.gpu }
    }

    pub(super) fn without(self, other: Self) -> Self {
        Self { cpu: self.cpu && !other.cpu, gpu: self.gpu && !other.gpu }
    }

    pub(super) fn bits(self) -> u64 {
        u64::from(self.cpu) | u64::from(self.gpu) << 1
    }

    pub(super) fn from_bits(bits: u64) -> Self {
        Self { cpu: bits & 1 != 0, gpu: bits & 2 != 0 }
    }

    pub fn name(self) -> &'static str {
        ["none", "cpu", "gpu", "cpu,gpu"][self.bits() as usize]
    }

    /// For "the ... counters" in a sentence.
    pub fn in_words(self) -> &'static str {
        ["no", "cpu", "gpu", "cpu and gpu"][self.bits() as usize]
    }
}

impl FromIterator<Self> for Resources {
    fn from_iter<I: IntoIterator<Item = Self>>(parts: I) -> Self {
        parts.into_iter().fold(Self::NONE, Self::union)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileRole {
    Lockfile,
    AgentFile,
}

/// A file's device and inode number. A lock belongs to these, whatever becomes of the name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Inode {
    pub device: u64,
    pub number: u64,
}

impl Inode {
    pub fn of(status: &Metadata) -> Self {
        Self { device: status.dev(), number: status.ino() }
    }

    pub fn at(path: &Path) -> Option<Self> {
        path.symlink_metadata().ok().as_ref().map(Self::of)
    }

    pub fn is_at(file: &File, path: &Path) -> bool {
        file.metadata().is_ok_and(|status| Self::at(path) == Some(Self::of(&status)))
    }
}

/// The marks that the agent wants in its agent files.
#[derive(Clone, Default)]
pub struct Marks {
    pub in_use: Resources,
    /// The agent files that get no mark, because nobody's lock on them counts any more.
    pub except_in: Vec<Inode>,
}

impl Marks {
    pub fn for_file(&self, inode: Inode) -> Resources {
        if self.except_in.contains(&inode) { Resources::NONE } else { self.in_use }
    }
}

pub(super) fn agent_file_path(lockfile: &Path) -> PathBuf {
    lockfile.with_added_extension("agent")
}

/// The path of the agent file beside the file that `lockfile` leads to, if that is a link.
pub(super) fn resolved_agent_file_path(lockfile: &Path) -> PathBuf {
    agent_file_path(lockfile.canonicalize().as_deref().unwrap_or(lockfile))
}

/// A path through which an open file can be opened again or watched, even once it is deleted.
pub(super) fn own_link(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}
