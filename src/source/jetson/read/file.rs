//! One driver file. Those of sysfs, debugfs and procfs are kept open from sample to sample.

use std::fs::{File, OpenOptions};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::Instant;

use nix::sys::statfs::{DEBUGFS_MAGIC, PROC_SUPER_MAGIC, SYSFS_MAGIC, fstatfs};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::ReadFault;

const PAGE: usize = 4096;
const MAX_BYTES: usize = 1 << 20;

#[derive(Clone)]
pub struct DriverFile(Arc<DriverFileState>);

struct DriverFileState {
    path: PathBuf,
    purpose: &'static str,
    /// Locked for the length of a read, which may be for ever.
    handle: Mutex<FileHandle>,
    last: Mutex<Option<FileSample>>,
}

/// What came of reading a file that must not be read often.
#[derive(Clone, PartialEq)]
pub struct FileSample {
    pub at: Instant,
    pub value: Option<f64>,
    pub fault: Option<ReadFault>,
}

#[derive(Default)]
enum FileHandle {
    /// An ordinary file can be replaced unnoticed, so it is opened for each read.
    #[default]
    Closed,
    /// The kernel fails reads of a file that it has removed.
    Kernel(File),
    /// Debugfs's single-number files cannot be rewound: each reading needs a new open.
    Unseekable,
}

impl DriverFile {
    pub fn path(&self) -> &Path {
        &self.0.path
    }

    /// The reading that the file is for, in the user's words.
    pub fn purpose(&self) -> &'static str {
        self.0.purpose
    }

    pub fn last_sample(&self) -> Option<FileSample> {
        self.0.last.lock().clone()
    }

    pub fn set_last_sample(&self, sample: FileSample) {
        *self.0.last.lock() = Some(sample);
    }

    pub fn forget_last_sample(&self) {
        *self.0.last.lock() = None;
    }

    /// Fails at once if an earlier read of the file has not returned.
    pub(super) fn read(&self, buffer: &mut Vec<u8>) -> io::Result<()> {
        let mut handle = self.0.handle.try_lock().ok_or_else(hangs)?;
        let mut result = handle.read(self.path(), buffer);
        let code = |result: &io::Result<()>| result.as_ref().err().map(io::Error::raw_os_error);
        match code(&result) {
            None | Some(Some(libc::EAGAIN | libc::ENODATA)) => {}
            Some(Some(libc::ESPIPE)) => {
                *handle = FileHandle::Unseekable;
                result = handle.read(self.path(), buffer);
            }
            // The device or process has gone, and the path may lead to its successor.
            Some(Some(libc::ENODEV | libc::ESRCH)) => {
                *handle = FileHandle::Closed;
                result = handle.read(self.path(), buffer);
            }
            Some(_) => *handle = FileHandle::Closed,
        }
        result
    }
}

pub(super) fn hangs() -> io::Error {
    io::Error::other("the read hangs")
}

impl FileHandle {
    fn read(&mut self, path: &Path, buffer: &mut Vec<u8>) -> io::Result<()> {
        buffer.clear();
        match self {
            Self::Unseekable => open(path)?.take(PAGE as u64).read_to_end(buffer).map(drop),
            Self::Kernel(file) => read_from_start(file, buffer),
            Self::Closed => {
                let file = open(path)?;
                if !file.metadata()?.is_file() {
                    return Err(io::Error::other("not a regular file"));
                }
                let result = read_from_start(&file, buffer);
                let file_system = fstatfs(&file)?.filesystem_type();
                if matches!(file_system, SYSFS_MAGIC | DEBUGFS_MAGIC | PROC_SUPER_MAGIC) {
                    *self = Self::Kernel(file);
                }
                result
            }
        }
    }
}

fn open(path: &Path) -> io::Result<File> {
    OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path)
}

/// The kernel hands out tables a page at a time, cut at a row. So a read that fills less than
/// half a page is the last, and a single number takes one system call.
fn read_from_start(file: &File, buffer: &mut Vec<u8>) -> io::Result<()> {
    let mut page = [0; PAGE];
    while buffer.len() <= MAX_BYTES {
        let length = file.read_at(&mut page, buffer.len() as u64)?;
        buffer.extend_from_slice(&page[..length]);
        if length < PAGE / 2 {
            return Ok(());
        }
    }
    Err(io::Error::other(format!("larger than {} MiB", MAX_BYTES >> 20)))
}

/// Gives the same [`DriverFile`] for a path while anyone holds it, even a thread that hangs in it.
#[derive(Default)]
pub struct DriverFiles(Mutex<FxHashMap<std::ffi::OsString, Weak<DriverFileState>>>);

impl DriverFiles {
    pub fn get(&self, path: PathBuf, purpose: &'static str) -> DriverFile {
        let mut known = self.0.lock();
        if let Some(inner) = known.get(path.as_os_str()).and_then(Weak::upgrade) {
            return DriverFile(inner);
        }
        if known.len() == known.capacity() {
            known.retain(|_, file| file.strong_count() > 0);
        }
        let inner = Arc::new(DriverFileState {
            path: path.clone(),
            purpose,
            handle: Mutex::default(),
            last: Mutex::default(),
        });
        known.insert(path.into(), Arc::downgrade(&inner));
        DriverFile(inner)
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn text(file: &DriverFile) -> io::Result<String> {
        let mut buffer = Vec::new();
        file.read(&mut buffer).map(|()| String::from_utf8(buffer).unwrap())
    }

    #[test]
    fn follows_a_file_that_is_rewritten_replaced_and_moved() {
        let directory = tempfile::tempdir().unwrap();
        let (path, other) = (directory.path().join("load"), directory.path().join("other"));
        let file = DriverFiles::default().get(path.clone(), "load");
        for content in ["1000", "5"] {
            fs::write(&path, content).unwrap();
            assert_eq!(text(&file).unwrap(), content);
        }
        fs::write(&other, "7").unwrap();
        fs::rename(&other, &path).unwrap();
        assert_eq!(text(&file).unwrap(), "7");
        fs::rename(&path, &other).unwrap();
        assert_eq!(text(&file).unwrap_err().kind(), io::ErrorKind::NotFound);
    }

    #[test]
    fn notices_at_once_that_a_directory_has_moved() {
        let root = tempfile::tempdir().unwrap();
        let old = root.path().join("hwmon1");
        fs::create_dir(&old).unwrap();
        fs::write(old.join("name"), "ina3221").unwrap();
        let file = DriverFiles::default().get(old.join("name"), "sensors");
        assert_eq!(text(&file).unwrap(), "ina3221");
        fs::rename(&old, root.path().join("hwmon2")).unwrap();
        assert_eq!(text(&file).unwrap_err().kind(), io::ErrorKind::NotFound);
    }

    #[test]
    fn reads_a_long_table_whole_but_not_an_endless_one() {
        let table = tempfile::NamedTempFile::new().unwrap();
        let file = DriverFiles::default().get(table.path().into(), "table");
        fs::write(table.path(), "row\n".repeat(5000)).unwrap();
        assert_eq!(text(&file).unwrap().len(), 20_000);
        table.as_file().set_len(1 << 30).unwrap();
        assert_eq!(text(&file).unwrap_err().to_string(), "larger than 1 MiB");
    }

    #[test]
    fn notices_that_a_real_process_has_ended() {
        let mut child = std::process::Command::new("sleep").arg("60").spawn().unwrap();
        let file =
            DriverFiles::default().get(format!("/proc/{}/stat", child.id()).into(), "process");
        assert!(text(&file).unwrap().starts_with(&child.id().to_string()));
        assert!(matches!(*file.0.handle.lock(), FileHandle::Kernel(_)), "it is kept open");
        child.kill().unwrap();
        child.wait().unwrap();
        assert_eq!(text(&file).unwrap_err().kind(), io::ErrorKind::NotFound);
    }
}
