//! The file that the prolog leaves for a job, and that the epilog removes.

use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::facts::Facts;
use crate::os::trust;

/// A job that has been allocated this node. Its file is named by the job's number, and is JSON.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub uid: u32,
    /// When the prolog ran.
    pub written: SystemTime,
    /// When the job's time limit ends, in seconds since the epoch.
    pub time_limit: Option<u64>,
    pub facts: Facts,
}

/// Where the records are. dcgm-exporter passes over the subdirectories of a mapping directory.
pub fn directory(mapping_directory: &Path) -> PathBuf {
    mapping_directory.join("jobs")
}

impl Record {
    /// Reads a record, unless an ordinary user could have written it.
    pub fn read(file: &Path) -> io::Result<Self> {
        Ok(serde_json::from_str(&trust::read(file)?)?)
    }
}
