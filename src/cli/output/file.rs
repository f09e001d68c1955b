//! The rule for every file that a command writes: it replaces only an empty file, or an earlier
//! output of the same kind.

use std::fs::{self, File};
use std::io::{ErrorKind, Read};
use std::os::unix::fs::FileTypeExt;
use std::path::Path;

use crate::os::fs::about;

/// Fails if something is at `path` that `is_earlier_output` does not recognise. `kind` names the
/// output for the message, as in "a report's page".
pub fn check_replaceable(
    path: &Path,
    kind: &str,
    is_earlier_output: impl FnOnce(File) -> bool,
) -> Result<(), String> {
    let status = match fs::metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        status => status.map_err(about(path))?,
    };
    // A pipe or a terminal, such as /dev/stdout, holds nothing that could be lost.
    let is_stream = status.file_type().is_fifo() || status.file_type().is_char_device();
    let is_replaceable = is_stream
        || status.is_file()
            && (status.len() == 0 || is_earlier_output(File::open(path).map_err(about(path))?));
    let advice = "move it away, or write somewhere else";
    is_replaceable.then_some(()).ok_or_else(|| {
        format!("{} exists and is not {kind}, so it was left as it is; {advice}", path.display())
    })
}

/// A kind of output that every release begins with the same text.
pub struct OutputKind {
    pub name: &'static str,
    pub beginning: &'static str,
}

impl OutputKind {
    pub fn check(&self, path: &Path) -> Result<(), String> {
        check_replaceable(path, self.name, |file| begins_with(file, self.beginning.as_bytes()))
    }

    /// Writes in place, so that a link, an owner and a mode stay.
    pub fn write(&self, path: &Path, text: &str) -> Result<(), String> {
        self.check(path)?;
        fs::write(path, text).map_err(about(path))
    }
}

fn begins_with(mut file: File, beginning: &[u8]) -> bool {
    let mut found = vec![0; beginning.len()];
    file.read_exact(&mut found).is_ok() && found == beginning
}
