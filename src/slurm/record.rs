//! The file that the prolog leaves for a job, and that the epilog removes.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::facts::Facts;
use crate::os::{fs::replace, trust};

/// A job that has been allocated this node. Its file is named by the job's number, and is JSON.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub uid: u32,
    /// When the prolog ran.
    pub written: SystemTime,
    /// When the job's time limit ends, in seconds since the epoch. An operator or a suspension can
    /// move that later, and the record is not told.
    pub time_limit: Option<u64>,
    pub facts: Facts,
}

/// A record, with what shows that its job has ended although the file is still there.
#[derive(Serialize, Deserialize)]
struct Stored {
    #[serde(flatten)]
    record: Record,
    /// No job outlives a boot, but a mapping directory on a disk does.
    boot: Option<String>,
    /// The epilog of release 0.2 knows nothing of records, but it removes this link.
    link: Option<PathBuf>,
}

/// Where the records are. dcgm-exporter passes over the subdirectories of a mapping directory.
pub fn directory(mapping_directory: &Path) -> PathBuf {
    mapping_directory.join("jobs")
}

impl Record {
    /// Reads a record, unless an ordinary user could have written it. The error is also `NotFound`
    /// for one that a reboot or the epilog of release 0.2 has left behind.
    pub fn read(file: &Path) -> io::Result<Self> {
        let Stored { record, boot, link } = serde_json::from_str(&trust::read(file)?)?;
        let is_of_other_boot = boot.zip(this_boot()).is_some_and(|(then, now)| then != now);
        if is_of_other_boot || link.is_some_and(|link| is_removed(&link)) {
            return Err(io::Error::new(ErrorKind::NotFound, "its job has ended"));
        }
        Ok(record)
    }

    /// Writes a record that holds for as long as `link` exists.
    pub fn write(self, file: &Path, link: &Path) -> io::Result<()> {
        let stored = Stored { record: self, boot: this_boot(), link: Some(link.into()) };
        replace(file, 0o644, format!("{}\n", serde_json::to_string(&stored)?).as_bytes())
    }
}

fn this_boot() -> Option<String> {
    Some(fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?.trim().to_owned())
}

/// An agent in a container may not see the link's directory at all.
fn is_removed(link: &Path) -> bool {
    fs::symlink_metadata(link).is_err_and(|error| error.kind() == ErrorKind::NotFound)
        && link.parent().is_some_and(Path::is_dir)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_holds_until_its_link_goes_or_the_node_boots() {
        let directory = tempfile::tempdir().unwrap();
        let (file, link) = (directory.path().join("7"), directory.path().join("7.gpus"));
        let facts = Facts { number: Some(7), gpus: Some(Vec::new()), ..Facts::default() };
        let record = Record { uid: 1000, written: SystemTime::now(), time_limit: Some(9), facts };
        let read = || Record::read(&file).map_err(|error| error.kind());
        std::os::unix::fs::symlink("/nowhere", &link).unwrap();
        record.clone().write(&file, &link).unwrap();
        assert_eq!(read(), Ok(record.clone()));
        fs::remove_file(&link).unwrap();
        assert_eq!(read(), Err(ErrorKind::NotFound));

        record.clone().write(&file, Path::new("/not/mounted/7.gpus")).unwrap();
        assert_eq!(read(), Ok(record.clone()));
        let text = fs::read_to_string(&file).unwrap();
        fs::write(&file, text.replace(&this_boot().unwrap(), "another")).unwrap();
        assert_eq!(read(), Err(ErrorKind::NotFound));

        fs::write(&file, serde_json::to_string(&record).unwrap()).unwrap();
        assert_eq!(read(), Ok(record));
    }
}
