//! Each job's entry of the JSON, kept in a temporary file until the order of the jobs is known.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::FileExt;

const BUFFER_BYTES: usize = 256 << 10;

#[derive(Clone, Copy, Debug, Default)]
pub struct EntryPlace {
    offset: u64,
    length: usize,
}

/// The file has no name, so it goes with the process, however that ends.
pub struct Entries {
    file: BufWriter<File>,
    length: u64,
}

impl Entries {
    pub fn new() -> io::Result<Self> {
        let file = tempfile::tempfile().map_err(with_place)?;
        Ok(Self { file: BufWriter::with_capacity(BUFFER_BYTES, file), length: 0 })
    }

    pub fn add(&mut self, entry: &[u8]) -> io::Result<EntryPlace> {
        self.file.write_all(entry).map_err(with_place)?;
        let place = EntryPlace { offset: self.length, length: entry.len() };
        self.length += entry.len() as u64;
        Ok(place)
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.file.flush().map_err(with_place)
    }

    /// Of those that have been flushed.
    pub fn get(&self, place: EntryPlace) -> io::Result<Vec<u8>> {
        let mut entry = vec![0; place.length];
        self.file.get_ref().read_exact_at(&mut entry, place.offset).map_err(with_place)?;
        Ok(entry)
    }
}

fn with_place(error: io::Error) -> io::Error {
    let directory = tempfile::env::temp_dir();
    io::Error::new(error.kind(), format!("a temporary file in {}: {error}", directory.display()))
}
