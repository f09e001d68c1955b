//! Finds archives and saved rankings, at any depth.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::pcp::client::archive::{Archive, unpack};
use crate::report::read::ArchiveFault;

/// What lies at some paths and below them.
#[derive(Default)]
pub struct FoundFiles {
    /// The files that may be saved rankings: each `*.json` in a directory, packed or not, and each that was named
    /// and is no archive.
    pub rankings: Vec<PathBuf>,
    pub(in crate::report::read) archives: BTreeSet<Archive>,
    /// The directories that could not be listed.
    pub(in crate::report::read) faults: Vec<ArchiveFault>,
}

/// Fails if a path has neither an archive nor a file that may be a saved ranking.
pub fn find(paths: &[PathBuf]) -> Result<FoundFiles, Box<dyn std::error::Error>> {
    let mut all = FoundFiles::default();
    for path in paths {
        let found =
            FoundFiles::at(path).map_err(|cause| ArchiveFault::new(path, cause).to_string())?;
        if found.archives.is_empty() && found.rankings.is_empty() {
            let cause = found.faults.first().map(|fault| format!("; {fault}")).unwrap_or_default();
            let advice = "name pmlogger's archives with -a";
            return Err(format!("{}: no PCP archive there{cause}; {advice}", path.display()).into());
        }
        all.archives.extend(found.archives);
        all.rankings.extend(found.rankings);
        all.faults.extend(found.faults);
    }
    all.rankings.sort();
    all.rankings.dedup();
    Ok(all)
}

impl FoundFiles {
    fn at(path: &Path) -> io::Result<Self> {
        let mut found = Self::default();
        if let Some(archive) = Archive::named(path).filter(|_| !path.is_dir()) {
            found.archives.insert(archive);
        } else if !path.metadata()?.is_dir() {
            found.rankings.push(path.into());
        } else {
            let mut seen = BTreeSet::new();
            let mut directories = found.list(path, &mut seen)?;
            while let Some(directory) = directories.pop() {
                match found.list(&directory, &mut seen) {
                    Ok(more) => directories.extend(more),
                    Err(cause) => found.faults.push(ArchiveFault::new(&directory, cause)),
                }
            }
        }
        Ok(found)
    }

    /// Gives its subdirectories. Links are followed, so `seen` has the directories listed so far.
    fn list(
        &mut self,
        directory: &Path,
        seen: &mut BTreeSet<(u64, u64)>,
    ) -> io::Result<Vec<PathBuf>> {
        let (mut files, mut directories, about) = (Vec::new(), Vec::new(), directory.metadata()?);
        if !seen.insert((about.dev(), about.ino())) {
            return Ok(directories);
        }
        for entry in fs::read_dir(directory)? {
            let entry = entry?;
            let (path, kind) = (entry.path(), entry.file_type()?);
            let is_directory = kind.is_dir() || kind.is_symlink() && path.is_dir();
            if is_directory { &mut directories } else { &mut files }.push(path);
        }
        self.archives.extend(Archive::among(&files));
        let is_json = |file: &PathBuf| {
            unpack::plain_name(file).extension().is_some_and(|last| last == "json")
        };
        files.retain(|file| is_json(file) && file.is_file());
        self.rankings.extend(files);
        directories.sort_by(|a, b| b.cmp(a));
        Ok(directories)
    }
}
