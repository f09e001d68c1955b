//! Keeps the parts of jobs out of memory until all nodes have been read.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use super::node::RunPart;

/// A report of fewer jobs than fill this makes no file.
const BUFFER_BYTES: usize = 1 << 20;

#[derive(Clone, Copy)]
pub struct SpooledPart {
    offset: u64,
    length: u32,
}

/// The file has no name, so nothing is left however the program ends. If there is no room for it,
/// the parts stay in memory.
#[derive(Default)]
pub struct Spool {
    file: Option<File>,
    file_bytes: u64,
    /// What follows the file's bytes.
    buffer: Vec<u8>,
    has_failed: bool,
}

impl Spool {
    pub fn push(&mut self, part: &RunPart) -> SpooledPart {
        let (start, buffer) = (self.buffer.len(), std::mem::take(&mut self.buffer));
        self.buffer = postcard::to_extend(part, buffer).expect("a part has only plain fields");
        let length = (self.buffer.len() - start) as u32;
        let spooled = SpooledPart { offset: self.file_bytes + start as u64, length };
        if self.buffer.len() >= BUFFER_BYTES && !self.has_failed {
            self.has_failed = self.flush().is_err();
        }
        spooled
    }

    fn flush(&mut self) -> io::Result<()> {
        let file = match &self.file {
            Some(file) => file,
            None => self.file.insert(tempfile::tempfile()?),
        };
        file.write_all_at(&self.buffer, self.file_bytes)?;
        self.file_bytes += self.buffer.len() as u64;
        self.buffer.clear();
        Ok(())
    }

    pub fn get(&self, SpooledPart { offset, length }: SpooledPart) -> io::Result<RunPart> {
        let mut bytes = vec![0; length as usize];
        match self.file.as_ref().filter(|_| offset < self.file_bytes) {
            Some(file) => file.read_exact_at(&mut bytes, offset)?,
            None => {
                let start = (offset - self.file_bytes) as usize;
                bytes.copy_from_slice(&self.buffer[start..][..length as usize]);
            }
        }
        postcard::from_bytes(&bytes).map_err(|cause| io::Error::other(cause.to_string()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_come_back_from_the_file_and_from_memory() {
        let part = |number: u32| {
            let mut part = RunPart::default();
            part.run.node = number.to_string().repeat(1000);
            part
        };
        for has_failed in [false, true] {
            let mut spool = Spool { has_failed, ..Spool::default() };
            let places: Vec<_> = (0..1000).map(|number| spool.push(&part(number))).collect();
            assert_eq!(spool.file_bytes == 0, has_failed);
            for (number, place) in (0..).zip(places) {
                assert_eq!(spool.get(place).unwrap().run, part(number).run);
            }
        }
    }
}
