//! Reads an archive's records, starting as near to a time as its index allows.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;

use super::format::{IndexEntry, damaged, read_index, read_label, read_record};
use super::record::ArchiveRecord;
use super::{Archive, ArchiveLabel, unpack};

/// pmlogger and pmlogextract add an index entry for each 100 kB. This allows for a large record.
const MOST_UNINDEXED_BYTES: u64 = 256 << 10;
/// No logger of hwperf's groups takes longer to write that much.
const MOST_UNINDEXED_SECONDS: f64 = 86_400.0;

/// When an archive has records, as far as that can be told without unpacking them.
#[derive(Clone, Copy, Debug)]
pub struct ArchiveExtent {
    pub start: f64,
    /// It has a record of about this time.
    pub known_end: f64,
    /// It has no later record. The index lags behind a logger that is running, or was killed.
    pub latest_end: f64,
    /// Whether its times only ever rise. If the clock was set back, they say nothing of places.
    pub is_ordered: bool,
}

impl Archive {
    /// Empty if it is missing or damaged, which only costs time.
    fn index(&self) -> Vec<IndexEntry> {
        let mut entries = self.read("index").and_then(read_index).unwrap_or_default();
        // A power cut can leave zeros at its end.
        entries.retain(|entry| entry.offset > 0);
        entries
    }

    /// The times at which it is known to have records.
    pub fn indexed_times(&self) -> Vec<f64> {
        self.index().iter().map(|entry| entry.time).collect()
    }

    pub fn extent(&self, label: &ArchiveLabel) -> ArchiveExtent {
        let index = self.index();
        let times = || index.iter().map(|entry| entry.time);
        let (start, known_end) =
            (times().fold(label.start, f64::min), times().fold(label.start, f64::max));
        let mut extent = ArchiveExtent {
            start,
            known_end,
            latest_end: f64::MAX,
            is_ordered: is_ordered(&index),
        };
        let Some(last) = index.last().filter(|last| self.volumes.last() == Some(&last.volume))
        else {
            return extent;
        };
        let Some(volume) = self.file(&last.volume.to_string()) else { return extent };
        if unpack::is_packed(&volume) {
            // Copying a file may make its time later, but never earlier.
            let written = volume.metadata().map_or(f64::MAX, |file| file.mtime() as f64 + 1.0);
            let unindexed = unpack::length(&volume).map(|all| all.saturating_sub(last.offset));
            let latest = match unindexed {
                Some(0) => known_end,
                Some(MOST_UNINDEXED_BYTES..) => written,
                _ => written.min(known_end + MOST_UNINDEXED_SECONDS),
            };
            extent.latest_end = latest.max(known_end);
        } else {
            let mut tail = RecordReader::at(self, label, Some(last));
            while let Ok(Some(record)) = tail.next_record() {
                extent.is_ordered &= record.time >= extent.known_end.min(last.time) - 1.0;
                extent.known_end = extent.known_end.max(record.time);
            }
            extent.latest_end = extent.known_end;
        }
        extent
    }

    /// Its records from `time` on, and some earlier ones.
    pub fn records_from(&self, label: &ArchiveLabel, time: f64) -> RecordReader {
        let index = Some(self.index()).filter(|index| is_ordered(index)).unwrap_or_default();
        // An entry's time may be that of the record before it, so take one more.
        let before = index.partition_point(|entry| entry.time < time).checked_sub(2);
        RecordReader::at(self, label, before.map(|before| &index[before]))
    }
}

fn is_ordered(index: &[IndexEntry]) -> bool {
    index.is_sorted_by_key(|entry| (entry.time, entry.volume))
}

pub struct RecordReader {
    archive: Archive,
    is_v3: bool,
    /// Those that are still to be read, the open one first.
    volumes: VecDeque<u32>,
    /// The number that the next volume has if none is missing.
    expected: Option<u32>,
    /// Where the index says to start in the first volume, until a record has been found there.
    offset: Option<u64>,
    file: Option<Box<dyn Read>>,
}

impl RecordReader {
    fn at(archive: &Archive, label: &ArchiveLabel, entry: Option<&IndexEntry>) -> Self {
        let first = entry.map_or(0, |entry| entry.volume);
        let volumes: VecDeque<_> =
            archive.volumes.iter().copied().filter(|&number| number >= first).collect();
        Self {
            archive: archive.clone(),
            is_v3: label.is_v3,
            offset: entry.filter(|_| volumes.front() == Some(&first)).map(|entry| entry.offset),
            // Sites delete the first volumes of a long archive on purpose.
            expected: volumes.is_empty().then_some(first),
            volumes,
            file: None,
        }
    }

    /// After an error it goes on with the next volume.
    pub fn next_record(&mut self) -> io::Result<Option<ArchiveRecord>> {
        loop {
            let number = self.volumes.front().copied();
            if let Some(expected) = self.expected.take().filter(|&next| Some(next) != number) {
                return Err(io::Error::other(format!("its .{expected} file is missing")));
            }
            let Some(number) = number else { return Ok(None) };
            let (read, was_indexed) = (self.read(number), self.offset.take().is_some());
            if let Ok(Some(_)) = read {
                return read;
            }
            self.file = None;
            // The index may be that of other files, so the volume is tried again from its start.
            if read.is_err() && was_indexed {
                continue;
            }
            self.volumes.pop_front();
            self.expected = self.volumes.front().map(|_| number + 1);
            read?;
        }
    }

    fn read(&mut self, volume: u32) -> io::Result<Option<ArchiveRecord>> {
        let file = match &mut self.file {
            Some(file) => file,
            None => {
                let mut file = self.archive.read_from(&volume.to_string(), self.offset)?;
                if self.offset.is_none() {
                    self.is_v3 = read_label(&mut file)?.is_v3;
                }
                self.file.insert(file)
            }
        };
        let Some(bytes) = read_record(file)? else { return Ok(None) };
        let record = ArchiveRecord::parse(bytes, self.is_v3);
        record.map(Some).ok_or_else(|| damaged("a record is damaged"))
    }
}
