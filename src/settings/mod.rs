//! What the sections of the config share: durations, lists, paths, and the files that they name.

mod durations;
mod lists;

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::os::{fs, trust};
use crate::text::printable;
pub use durations::{duration, duration_within, parse_duration_or_seconds, read_duration};
pub use lists::{keywords, list, names};

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "PathBuf")]
pub struct AbsolutePath(pub PathBuf);

impl TryFrom<PathBuf> for AbsolutePath {
    type Error = String;

    fn try_from(path: PathBuf) -> Result<Self, String> {
        match path.is_absolute() {
            true => Ok(Self(path)),
            false => Err(format!("expected an absolute path, not {path:?}")),
        }
    }
}

/// An absolute path that ends in a name, so that other names can be made from it.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "PathBuf")]
pub struct FilePath(pub PathBuf);

impl TryFrom<PathBuf> for FilePath {
    type Error = String;

    fn try_from(path: PathBuf) -> Result<Self, String> {
        match path.is_absolute() && path.file_name().is_some() {
            true => Ok(Self(path)),
            false => Err(format!("expected the absolute path of a file, not {path:?}")),
        }
    }
}

/// The text of the files that the config names, read before any source is told of the config.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Companions {
    texts: BTreeMap<PathBuf, Result<String, String>>,
    /// A file system did not answer, so they should be read again soon.
    pub timed_out: bool,
}

impl Companions {
    /// A file whose mount hangs keeps its text from `earlier`.
    pub fn load(paths: &[PathBuf], earlier: &Self) -> Self {
        Self::read_with(trust::read, paths, earlier)
    }

    /// For a command that has no privilege to protect, and is given anybody's files.
    pub fn load_unchecked(paths: &[PathBuf]) -> Self {
        Self::read_with(crate::text::read_file, paths, &Self::default())
    }

    fn read_with(read: fn(&Path) -> io::Result<String>, paths: &[PathBuf], earlier: &Self) -> Self {
        let mut companions = Self::default();
        for path in paths {
            let text = fs::with_time_limit(path, read);
            let timed_out = text.as_ref().is_err_and(|e| e.kind() == io::ErrorKind::TimedOut);
            let text = text.map_err(|e| printable(&fs::about(path)(e)).into());
            let kept = earlier.texts.get(path).filter(|_| timed_out).cloned();
            companions.texts.insert(path.clone(), kept.unwrap_or(text));
            companions.timed_out |= timed_out;
        }
        companions
    }

    /// The error is one line: `FILE: cause`.
    pub fn text(&self, path: &Path) -> Result<&str, String> {
        match self.texts.get(path) {
            Some(text) => text.as_deref().map_err(String::clone),
            None => Err(format!("{}: not read", path.display())),
        }
    }
}
