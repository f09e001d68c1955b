//! Reading driver files so that one that fails, moves or hangs costs only its own value.

mod file;
mod hung;
mod watchdog;

use std::io;
use std::path::Path;
use std::str::FromStr;

pub use file::{DriverFile, DriverFiles, FileSample};
pub use watchdog::{ReadWatch, ReadWatchdog};

/// A file that should have given a value and did not.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ReadFault {
    /// Names the reading that is lost.
    Denied(&'static str),
    Broken(String),
}

/// Reads files for one thread, and notes what goes wrong.
#[derive(Default)]
pub struct DriverReader {
    watch: ReadWatch,
    buffer: Vec<u8>,
    pub faults: Vec<ReadFault>,
    /// How many files have gone. A rise brings the next search for devices forward.
    pub missed: usize,
}

impl DriverReader {
    pub fn new(watch: ReadWatch) -> Self {
        Self { watch, ..Self::default() }
    }

    /// Whether this thread hung and was replaced. It must then end without recording anything.
    pub fn is_abandoned(&self) -> bool {
        self.watch.is_abandoned()
    }

    /// The file's content. Failure is not noted.
    pub fn bytes(&mut self, file: &DriverFile) -> io::Result<&[u8]> {
        self.watch.read(file, &mut self.buffer)?;
        Ok(&self.buffer)
    }

    /// Gives `parse` the file's text, without the white space around it.
    pub fn parse<'a, T>(
        &mut self,
        file: impl Into<Option<&'a DriverFile>>,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Option<T> {
        let file = file.into()?;
        let error = match self.bytes(file).map(<[u8]>::trim_ascii) {
            Ok([]) => return None,
            Ok(bytes) => match parse(&String::from_utf8_lossy(bytes)) {
                Some(value) => return Some(value),
                None => io::Error::other("unexpected content"),
            },
            Err(error) => error,
        };
        self.note(file.purpose(), file.path(), &error);
        None
    }

    pub fn number<'a, T: FromStr>(&mut self, file: impl Into<Option<&'a DriverFile>>) -> Option<T> {
        self.parse(file, |text| text.parse().ok())
    }

    pub fn note(&mut self, purpose: &'static str, path: &Path, error: &io::Error) {
        match error.raw_os_error() {
            // This is how a sensor says that it is switched off.
            Some(libc::EAGAIN | libc::ENODATA) => {}
            Some(libc::EACCES | libc::EPERM) => self.faults.push(ReadFault::Denied(purpose)),
            code => {
                let has_gone = matches!(code, Some(libc::ENOENT | libc::ENOTDIR | libc::ENODEV));
                self.missed += usize::from(has_gone);
                self.faults.push(ReadFault::Broken(format!("{}: {error}", path.display())));
            }
        }
    }
}

/// What is missing and why, a clause each.
pub fn describe(faults: &mut Vec<ReadFault>) -> Vec<String> {
    faults.sort();
    faults.dedup();
    let (mut denied, mut clauses) = (Vec::new(), Vec::new());
    for fault in faults {
        match fault {
            ReadFault::Denied(purpose) => denied.push(*purpose),
            ReadFault::Broken(clause) => clauses.push(clause.clone()),
        }
    }
    if !denied.is_empty() {
        clauses.insert(0, format!("root is needed for {}", denied.join(", ")));
    }
    clauses
}
