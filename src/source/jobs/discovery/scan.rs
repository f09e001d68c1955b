//! Finds the directories that the patterns match, and which of them make one job.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::watch::{self, CgroupWatches};
use crate::os::sysroot::Sysroot;
use crate::source::jobs::settings::{Glob, GlobLevel};

/// The most directory entries that one scan reads, whatever a user makes in a delegated cgroup.
const MAX_ENTRIES: usize = 200_000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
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

#[derive(Clone, Debug)]
pub struct CgroupDir {
    pub path: PathBuf,
    pub identity: CgroupId,
    pub owner: u32,
}

impl CgroupDir {
    /// Whether another cgroup has been made at this one's path.
    pub fn is_replaced(&self) -> bool {
        fs::metadata(&self.path).is_ok_and(|metadata| CgroupId::of(&metadata) != self.identity)
    }

    pub fn is_gone(&self) -> bool {
        self.path.try_exists().is_ok_and(|exists| !exists) || self.is_replaced()
    }
}

/// One job: under cgroup v1 it has a directory of the same name in each of several hierarchies.
#[derive(Clone, Debug)]
pub struct JobCgroups {
    pub name: String,
    /// The job's directories, in the order of the patterns. There is at least one.
    pub directories: Vec<CgroupDir>,
}

pub struct CgroupScan<'a> {
    sysroot: &'a Sysroot,
    watches: &'a mut CgroupWatches,
    entries_left: usize,
    /// Why jobs may be missing from the result.
    pub error: Option<String>,
    /// The scan failed for want of resources, and not because of the directories. So the jobs that
    /// were known before it are kept.
    pub is_inconclusive: bool,
}

impl<'a> CgroupScan<'a> {
    pub fn new(sysroot: &'a Sysroot, watches: &'a mut CgroupWatches) -> Self {
        Self { sysroot, watches, entries_left: MAX_ENTRIES, error: None, is_inconclusive: false }
    }

    pub fn jobs(&mut self, globs: &[Glob]) -> Vec<JobCgroups> {
        let directories: Vec<_> = globs.iter().flat_map(|glob| self.directories(glob)).collect();
        let paths: BTreeSet<_> =
            directories.iter().map(|directory| directory.path.clone()).collect();
        let mut seen = BTreeSet::new();
        let mut by_name: BTreeMap<OsString, Vec<JobCgroups>> = BTreeMap::new();
        for directory in directories {
            // A cgroup's counts include its children's, so a job within a job would count twice.
            let is_nested = directory.path.ancestors().skip(1).any(|above| paths.contains(above));
            if is_nested || !seen.insert(directory.identity) {
                continue;
            }
            let name = directory.path.file_name().unwrap_or_default().to_owned();
            let text = name.to_string_lossy().into_owned();
            let same_named = by_name.entry(name).or_default();
            let is_elsewhere = |job: &&mut JobCgroups| {
                job.directories
                    .iter()
                    .all(|other| other.identity.device != directory.identity.device)
            };
            match same_named.iter_mut().find(is_elsewhere) {
                Some(job) => job.directories.push(directory),
                None => same_named.push(JobCgroups { name: text, directories: vec![directory] }),
            }
        }
        by_name.into_values().flatten().collect()
    }

    /// The directories that match a pattern. Also watches every directory in which one could come
    /// or go.
    pub fn directories(&mut self, glob: &Glob) -> Vec<CgroupDir> {
        let mut found = Vec::new();
        self.descend(self.sysroot.join("/"), &glob.0, &mut found);
        found
    }

    fn descend(&mut self, path: PathBuf, levels: &[GlobLevel], found: &mut Vec<CgroupDir>) {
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
            found.push(CgroupDir { path, identity, owner: metadata.uid() });
            return;
        };
        // Only the parent is told of a cgroup's removal, so each watched directory's parent is
        // watched too. Directories further up may be busy, and are left alone.
        let is_far_above = matches!(levels, [GlobLevel::Named(child), GlobLevel::Named(grandchild), ..]
            if path.join(child).join(grandchild).is_dir());
        if !is_far_above {
            self.watches.add(&path, watch::ENTRIES, Some(level));
        }
        match level {
            GlobLevel::Named(name) => {
                self.descend(self.sysroot.confine(&path.join(name)), below, found);
            }
            GlobLevel::Matching(_) => match self.list(&path, level) {
                Ok(children) => {
                    for child in children {
                        self.descend(child, below, found);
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
        self.error.get_or_insert_with(|| format!("{}: {error}", path.display()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::os::inotify::WatchDenials;

    fn names(sysroot: &Sysroot, watches: &mut CgroupWatches, globs: &[&str]) -> Vec<String> {
        let globs: Vec<_> = globs.iter().map(|g| Glob::try_from(g.to_string()).unwrap()).collect();
        watches.begin();
        let jobs = CgroupScan::new(sysroot, watches).jobs(&globs);
        watches.end();
        jobs.into_iter().map(|job| job.name).collect()
    }

    #[test]
    fn a_directory_is_one_job_however_often_it_matches() {
        let root = tempfile::tempdir().unwrap();
        for directory in ["a/job_1/job_inner", "a/other", "b/job_1"] {
            fs::create_dir_all(root.path().join(directory)).unwrap();
        }
        fs::write(root.path().join("a/job_file"), "").unwrap();
        let globs = ["/*/job_*", "/a/job_1", "/*/*/job_*"];
        let found = names(&Sysroot::new(root.path()), &mut CgroupWatches::default(), &globs);
        assert_eq!(found, ["job_1", "job_1"]);
    }

    #[test]
    fn watches_move_down_as_directories_appear_and_ignore_other_names() {
        let root = tempfile::tempdir().unwrap();
        let (sysroot, mut watches) =
            (Sysroot::new(root.path()), CgroupWatches::new(WatchDenials::new("jobs")));
        for (made, matters) in [("x", false), ("a", true), ("a/b", true), ("a/b/x", false)] {
            assert!(names(&sysroot, &mut watches, &["/a/b/job_*"]).is_empty());
            watches.take_changes();
            fs::create_dir(root.path().join(made)).unwrap();
            assert_eq!(watches.take_changes(), matters, "{made}");
        }
        fs::create_dir(root.path().join("a/b/job_1")).unwrap();
        assert!(watches.take_changes());
        assert_eq!(names(&sysroot, &mut watches, &["/a/b/job_*"]), ["job_1"]);
    }
}
