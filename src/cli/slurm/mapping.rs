//! Keeps a job's lines in dcgm-exporter's job-mapping directory, which has a file for each GPU.

use std::collections::BTreeSet;
use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::path::Path;
use std::time::{Duration, Instant};

use crate::os::fs::replace;

const LOCK_TIME: Duration = Duration::from_secs(2);
const LOCK_POLL: Duration = Duration::from_millis(5);
/// From Slurm 26.05 a job's cgroup is named by its SLUID. dcgm-exporter ignores these files.
const SLUID_SUFFIX: &str = ".sluid";

/// Lists the job in these files and in no other. Other lines stay as they are.
pub fn assign(directory: &Path, job: u32, sluid: Option<&str>, files: &[String]) -> io::Result<()> {
    let _lock = match lock(directory) {
        Err(error) if error.kind() == ErrorKind::NotFound && files.is_empty() => return Ok(()),
        lock => lock?,
    };
    let mut names = BTreeSet::new();
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        if name.starts_with(|c: char| c.is_ascii_digit()) && entry.file_type()?.is_file() {
            names.insert(name);
        }
    }
    let present = names.clone();
    names.extend(files.iter().flat_map(|file| [file.clone(), format!("{file}{SLUID_SUFFIX}")]));
    let number = job.to_string();
    for name in names {
        let (gpu, id) = match name.strip_suffix(SLUID_SUFFIX) {
            Some(gpu) => (gpu, sluid),
            None => (&*name, Some(&*number)),
        };
        let Some(id) = id else { continue };
        let file = directory.join(&name);
        let old = if present.contains(&name) { fs::read(&file)? } else { Vec::new() };
        match edited(&old, id, files.iter().any(|file| file == gpu)) {
            Some(new) if new.is_empty() => fs::remove_file(file)?,
            Some(new) => replace(&file, 0o644, &new)?,
            None => {}
        }
    }
    Ok(())
}

/// The new contents of a file that is to list `id` or not, if they differ.
fn edited(old: &[u8], id: &str, is_wanted: bool) -> Option<Vec<u8>> {
    let lines = old.split_inclusive(|&byte| byte == b'\n');
    let (own, others): (Vec<_>, Vec<_>) =
        lines.partition(|line| line.trim_ascii() == id.as_bytes());
    if own.is_empty() != is_wanted {
        return None;
    }
    let mut new = others.concat();
    if is_wanted {
        new.extend(new.last().is_some_and(|&last| last != b'\n').then_some(b'\n'));
        new.extend(format!("{id}\n").bytes());
    }
    Some(new)
}

/// The scripts of release 0.2 take the same lock.
fn lock(directory: &Path) -> io::Result<File> {
    let (file, start) = (File::open(directory)?, Instant::now());
    loop {
        match file.try_lock() {
            Ok(()) => return Ok(file),
            Err(TryLockError::Error(error)) => return Err(error),
            Err(_) if start.elapsed() < LOCK_TIME => std::thread::sleep(LOCK_POLL),
            Err(_) => return Err(io::Error::other("another process keeps it locked")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_jobs_own_line_changes() {
        let edit = |old: &str, is_wanted| {
            edited(old.as_bytes(), "7", is_wanted).map(|new| String::from_utf8(new).unwrap())
        };
        assert_eq!(edit("77\r\n8 1000", true).unwrap(), "77\r\n8 1000\n7\n");
        assert_eq!(edit("77\n7\n8 1000\n7", false).unwrap(), "77\n8 1000\n");
        assert_eq!((edit("7\n", true), edit("77\n", false), edit("", false)), (None, None, None));
    }
}
