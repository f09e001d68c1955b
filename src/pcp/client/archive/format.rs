//! The frames, the label and the index of LOGARCHIVE(5), versions 2 and 3.

use std::io::{self, Read};

use crate::os::library::c_text;

const MAGIC_V2: u32 = 0x5005_2602;
const MAGIC_V3: u32 = 0x5005_2603;
/// The length stands both before and after a record.
const FRAME_BYTES: u32 = 8;
const LARGEST_RECORD: u32 = 64 << 20;

pub fn damaged(what: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, what)
}

/// Big-endian fields, taken from the front.
pub struct RecordFields<'a> {
    pub rest: &'a [u8],
    pub is_v3: bool,
}

impl<'a> RecordFields<'a> {
    pub fn bytes(&mut self, count: usize) -> Option<&'a [u8]> {
        self.rest.split_off(..count)
    }

    pub fn word(&mut self) -> Option<u32> {
        Some(u32::from_be_bytes(*self.bytes(4)?.first_chunk()?))
    }

    fn offset(&mut self) -> Option<u64> {
        let high = if self.is_v3 { self.word()? } else { 0 };
        Some(u64::from(high) << 32 | u64::from(self.word()?))
    }

    pub fn time(&mut self) -> Option<f64> {
        let seconds = f64::from(self.word()?);
        if !self.is_v3 {
            return Some(seconds + f64::from(self.word()?) / 1e6);
        }
        // libpcp writes the low half of the seconds first.
        let high = (u64::from(self.word()?) << 32) as f64;
        Some(high + seconds + f64::from(self.word()?) / 1e9)
    }
}

/// A record without its frame; `None` at the end of the file.
pub fn read_record(file: &mut impl Read) -> io::Result<Option<Vec<u8>>> {
    let mut head = Vec::new();
    if file.take(4).read_to_end(&mut head)? == 0 {
        return Ok(None);
    }
    let length = head.first_chunk().map_or(0, |&bytes| u32::from_be_bytes(bytes));
    let mut record = Vec::new();
    if (FRAME_BYTES..=LARGEST_RECORD).contains(&length) {
        record.reserve_exact(length as usize);
        file.take(u64::from(length) - 4).read_to_end(&mut record)?;
    }
    if record.len() + 4 != length as usize || !record.ends_with(&head) || record.is_empty() {
        return Err(damaged("a record is damaged or cut short"));
    }
    record.truncate(record.len() - 4);
    Ok(Some(record))
}

#[derive(Clone, Debug, PartialEq)]
pub struct ArchiveLabel {
    pub host: String,
    /// Seconds since 1970.
    pub start: f64,
    pub(super) is_v3: bool,
}

pub fn read_label(file: &mut impl Read) -> io::Result<ArchiveLabel> {
    let record = read_record(file)?.ok_or_else(|| damaged("it is empty"))?;
    let parse = || {
        let mut fields = RecordFields { rest: &record, is_v3: false };
        let magic = fields.word().filter(|magic| [MAGIC_V2, MAGIC_V3].contains(magic))?;
        let is_v3 = magic == MAGIC_V3;
        fields.is_v3 = is_v3;
        let (_logger_pid, start, _volume) = (fields.word()?, fields.time()?, fields.word()?);
        let (features, _spare) = if is_v3 { (fields.word()?, fields.word()?) } else { (0, 0) };
        let host = c_text(fields.bytes(if is_v3 { 256 } else { 64 })?);
        Some((ArchiveLabel { host, start, is_v3 }, features))
    };
    match parse() {
        Some((label, 0)) => Ok(label),
        // PCP has defined none so far. Any of them may change what the records mean.
        Some(_) => Err(damaged("it has features of a later PCP, which hwperf does not know")),
        None => Err(damaged("it is not a PCP archive of version 2 or 3")),
    }
}

/// Where a record of about this time begins.
#[derive(Debug, PartialEq)]
pub struct IndexEntry {
    pub time: f64,
    pub volume: u32,
    pub offset: u64,
}

pub fn read_index(mut file: impl Read) -> io::Result<Vec<IndexEntry>> {
    let (label, mut bytes) = (read_label(&mut file)?, Vec::new());
    file.read_to_end(&mut bytes)?;
    let mut fields = RecordFields { rest: &bytes, is_v3: label.is_v3 };
    let next = || {
        let (time, volume, _in_metadata) = (fields.time()?, fields.word()?, fields.offset()?);
        Some(IndexEntry { time, volume, offset: fields.offset()? })
    };
    Ok(std::iter::from_fn(next).collect())
}
