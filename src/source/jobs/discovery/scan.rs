//! Finds the directories that the patterns match.

use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::watch::{CgroupWatches, Interest, PatternTail};
use crate::os::fs::about;
use crate::os::sysroot::Sysroot;
use crate::source::jobs::settings::{Glob, GlobLevel, SLURM_V1_USERS};

/// The most directory entries that one scan reads, whatever a user makes in a delegated cgroup.
const MAX_ENTRIES: usize = 200_000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct CgroupId {
    /// The device tells apart the hierarchies of cgroup v1.
    pub device: u64,
    /// The inode tells a cgroup from an earlier one of the same name.
    pub inode: u64,
    /// The time of creation, which a cgroup lacks. It tells apart plain directories, whose file
    /// systems may use an inode again at once.
    pub birth: Option<SystemTime>,
}

impl CgroupId {
    fn of(metadata: &Metadata) -> Self {
        Self { device: metadata.dev(), inode: metadata.ino(), birth: metadata.created().ok() }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CgroupDir {
    pub path: PathBuf,
    pub identity: CgroupId,
    /// The place of the pattern that matched it, in the list of patterns.
    pub rank: usize,
}

impl CgroupDir {
    /// Whether another cgroup has been made at this one's path.
    pub fn is_replaced(&self) -> bool {
        fs::metadata(&self.path).is_ok_and(|metadata| CgroupId::of(&metadata) != self.identity)
    }

    /// The directory's owner just now. A cgroup is delegated to a user after it has been made.
    pub fn owner(&self) -> Option<u32> {
        let metadata = fs::metadata(&self.path).ok()?;
        (CgroupId::of(&metadata) == self.identity).then(|| metadata.uid())
    }

    pub fn is_gone(&self) -> bool {
        self.path.try_exists().is_ok_and(|exists| !exists) || self.is_replaced()
    }
}

/// One job: under cgroup v1 it has a directory of the same name in each of several hierarchies.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct JobCgroups {
    pub name: String,
    /// The job's directories, in the order of the patterns. A job that the prolog has announced has
    /// none while it has no step on this node.
    pub directories: Vec<CgroupDir>,
}

pub struct CgroupScan<'a> {
    sysroot: &'a Sysroot,
    watches: &'a mut CgroupWatches,
    entries_left: usize,
    pub found: Vec<CgroupDir>,
    /// Why jobs may be missing from the result.
    pub error: Option<String>,
    /// The scan failed for want of resources, and not because of the directories. So the jobs that
    /// were known before it are kept.
    pub is_inconclusive: bool,
    /// A directory exists in which the scheduler makes its jobs' cgroups.
    pub has_found_scheduler: bool,
}

impl<'a> CgroupScan<'a> {
    pub fn new(sysroot: &'a Sysroot, watches: &'a mut CgroupWatches) -> Self {
        Self {
            sysroot,
            watches,
            entries_left: MAX_ENTRIES,
            found: Vec::new(),
            error: None,
            is_inconclusive: false,
            has_found_scheduler: false,
        }
    }

    /// Finds the directories that match. Also watches every directory in which one could come or go.
    pub fn all(&mut self, globs: &[Glob]) {
        for (rank, glob) in globs.iter().enumerate() {
            self.descend(self.sysroot.join("/"), &glob.0, rank);
        }
    }

    /// As [`Self::all`], for one directory and what lies below it.
    pub fn below(&mut self, directory: &Path, tail: &PatternTail) {
        self.descend(directory.to_owned(), &tail.levels, tail.rank);
    }

    fn descend(&mut self, path: PathBuf, levels: &[GlobLevel], rank: usize) {
        let metadata = match fs::metadata(&path) {
            Ok(metadata) if metadata.is_dir() => metadata,
            Ok(_) => return,
            Err(error) => {
                self.record_error(&path, &error);
                return;
            }
        };
        let Some((level, below)) = levels.split_first() else {
            let identity = CgroupId::of(&metadata);
            self.found.push(CgroupDir { path, identity, rank });
            return;
        };
        // Under cgroup v1, Slurm removes a user's directory along with the user's last job.
        self.has_found_scheduler |= below.is_empty()
            || matches!(level, GlobLevel::Matching(pattern) if pattern.as_str() == SLURM_V1_USERS);
        // Only the parent is told of a cgroup's removal, so each watched directory's parent is
        // watched too. Directories further up may be busy, and are left alone.
        let is_far_above = matches!(levels, [GlobLevel::Named(child), GlobLevel::Named(grandchild), ..]
            if path.join(child).join(grandchild).is_dir());
        if !is_far_above {
            let tail = PatternTail { rank, levels: levels.to_vec() };
            self.watches.add(&path, Interest::Pattern(tail));
        }
        match level {
            GlobLevel::Named(name) => {
                self.descend(self.sysroot.confine(&path.join(name)), below, rank);
            }
            GlobLevel::Matching(_) => match self.list(&path, level) {
                Ok(children) => {
                    for child in children {
                        self.descend(child, below, rank);
                    }
                }
                Err(error) => self.record_error(&path, &error),
            },
        }
    }

    fn list(&mut self, directory: &Path, level: &GlobLevel) -> io::Result<Vec<PathBuf>> {
        let mut children = Vec::new();
        for entry in fs::read_dir(directory)? {
            let too_many = || io::Error::other(format!("more than {MAX_ENTRIES} entries to scan"));
            self.entries_left = self.entries_left.checked_sub(1).ok_or_else(too_many)?;
            let entry = entry?;
            let is_directory = entry.file_type().is_ok_and(|kind| kind.is_dir());
            if is_directory && level.matches(&entry.file_name().to_string_lossy()) {
                children.push(entry.path());
            }
        }
        children.sort();
        Ok(children)
    }

    fn record_error(&mut self, path: &Path, error: &io::Error) {
        match error.raw_os_error() {
            Some(libc::ENOENT | libc::ENOTDIR | libc::ENODEV) => return,
            Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM) | None => self.is_inconclusive = true,
            _ => {}
        }
        self.error.get_or_insert_with(|| about(path)(error));
    }
}

#[cfg(test)]
mod tests {
    use super::super::watch::WatchGroup;
    use super::*;
    use crate::os::inotify::WatchDenials;

    #[test]
    fn watches_move_down_as_directories_appear_and_ignore_other_names() {
        let root = tempfile::tempdir().unwrap();
        let (sysroot, mut watches) =
            (Sysroot::new(root.path()), CgroupWatches::new(WatchDenials::new("jobs")));
        let globs = [Glob::try_from("/a/b/job_*".to_owned()).unwrap()];
        watches.start_over();
        let mut changes_from = |made| {
            watches.renew(WatchGroup::Scan);
            CgroupScan::new(&sysroot, &mut watches).all(&globs);
            watches.prune();
            fs::create_dir(root.path().join(made)).unwrap();
            watches.take_changes()
        };
        for (made, matters) in [("x", false), ("a", true), ("a/b", true), ("a/b/x", false)] {
            assert_eq!(changes_from(made).any(), matters, "{made}");
        }
        let changes = changes_from("a/b/job_1");
        let paths = Vec::from_iter(changes.directories.into_iter().map(|changed| changed.path));
        assert_eq!((paths, changes.needs_scan), (vec![root.path().join("a/b/job_1")], false));
    }
}
