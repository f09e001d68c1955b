//! The file that takes the jobs' accounts from one agent to the next.
//!
//! It has a header and then a line of JSON for each entry. Entries are appended, so the end of a job
//! costs one short write, and a line that is torn or damaged is all that is lost. The file is
//! replaced, atomically, when most of its entries are no longer needed.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::os::fs::{replace, with_time_limit};
use crate::os::heap;

const HEADER: &str = "hwperf-jobs 1";
/// More than twice what the most jobs and ended runs take.
const MAX_BYTES: u64 = 48 << 20;
/// The file has the names of users' jobs.
const MODE: u32 = 0o600;

pub struct StateFile {
    path: PathBuf,
    /// How many entries the file has.
    pub entries: usize,
    /// The file is damaged or lacks an entry, so it has to be replaced.
    pub is_faulty: bool,
}

/// Each entry starts a line, so one that follows a torn entry can be read.
fn lines(entries: &[impl Serialize]) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    for entry in entries {
        bytes.push(b'\n');
        serde_json::to_writer(&mut bytes, entry)?;
    }
    Ok(bytes)
}

fn open(path: &Path, options: &mut fs::OpenOptions) -> io::Result<File> {
    options.mode(MODE).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path)
}

impl StateFile {
    /// The name has the host's in it, since nodes with a network root may share the directory.
    pub fn new(directory: &Path) -> Self {
        let system = nix::sys::utsname::uname();
        let host = system.as_ref().map(|names| names.nodename().to_string_lossy());
        let name = format!("jobs.{}", host.unwrap_or_default().replace('/', "_"));
        Self { path: directory.join(name), entries: 0, is_faulty: false }
    }

    /// The entries that can be read.
    pub fn load<T: DeserializeOwned>(&mut self) -> Vec<T> {
        let read = with_time_limit(&self.path, |path| {
            let mut bytes = Vec::new();
            open(path, File::options().read(true))?.take(MAX_BYTES).read_to_end(&mut bytes)?;
            Ok(bytes)
        });
        if read.as_ref().is_err_and(|error| error.kind() == ErrorKind::NotFound) {
            return Vec::new();
        }
        let Some(bytes) = self.note(read) else { return Vec::new() };
        let mut lines = bytes.split(|&byte| byte == b'\n').filter(|line| !line.is_empty());
        if lines.next() != Some(HEADER.as_bytes()) {
            self.note::<()>(Err(io::Error::other(format!("it does not begin with {HEADER:?}"))));
            return Vec::new();
        }
        let counted = lines.inspect(|_| self.entries += 1);
        let entries = Vec::from_iter(counted.filter_map(|line| serde_json::from_slice(line).ok()));
        if let damaged @ 1.. = self.entries - entries.len() {
            self.note::<()>(Err(io::Error::other(format!("{damaged} of its lines are damaged"))));
        }
        entries
    }

    /// Says whether the entries were written.
    pub fn append(&mut self, entries: &[impl Serialize]) -> bool {
        let append = |bytes: Vec<u8>| {
            with_time_limit(&self.path, move |path| {
                let mut file = open(path, File::options().append(true).create(true))?;
                let header = if file.metadata()?.len() == 0 { HEADER } else { "" };
                file.write_all(&[header.as_bytes(), &bytes].concat())
            })
        };
        self.entries += entries.len();
        self.note(lines(entries).and_then(append)).is_some()
    }

    /// Makes these the only entries. Without any, the file is removed.
    pub fn replace(&mut self, entries: &[impl Serialize]) {
        let write = |bytes: Vec<u8>| {
            with_time_limit(&self.path, move |path| match bytes.is_empty() {
                true if !path.try_exists()? => Ok(()),
                true => fs::remove_file(path),
                false => replace(path, MODE, &[HEADER.as_bytes(), &bytes].concat()),
            })
        };
        if self.note(lines(entries).and_then(write)).is_some() {
            (self.entries, self.is_faulty) = (entries.len(), false);
        }
        heap::release_free_memory();
    }

    /// Logs the first of a run of failures.
    fn note<T>(&mut self, outcome: io::Result<T>) -> Option<T> {
        let error = outcome.as_ref().err();
        if let Some(error) = error.filter(|_| !std::mem::replace(&mut self.is_faulty, true)) {
            log::warn!("jobs' totals may be lost at a restart: {}: {error}", self.path.display());
        }
        outcome.ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_torn_line_costs_only_itself() {
        let directory = tempfile::tempdir().unwrap();
        let mut file = StateFile::new(directory.path());
        assert!(file.append(&["first", "second"]));
        let whole = fs::read(&file.path).unwrap();
        fs::write(&file.path, &whole[..whole.len() - 3]).unwrap();
        assert!(file.append(&["third"]));

        let mut later = StateFile::new(directory.path());
        assert_eq!(later.load::<String>(), ["first", "third"]);
        assert!(later.is_faulty);
        later.replace(&["third"]);
        assert_eq!((later.entries, later.is_faulty), (1, false));
        assert_eq!(StateFile::new(directory.path()).load::<String>(), ["third"]);
    }

    #[test]
    fn a_file_of_another_version_is_not_read() {
        let directory = tempfile::tempdir().unwrap();
        let mut file = StateFile::new(directory.path());
        fs::write(&file.path, "hwperf-jobs 2\n\"first\"").unwrap();
        assert!(file.load::<String>().is_empty() && file.is_faulty);
    }
}
