//! A program's totals, and their bytes in the file that it shares with the agent.
//!
//! The file holds two copies, which are written in turn and begin with a checksum. So one is whole
//! whenever the agent reads or the program is killed, and neither side waits for the other.
//! Numbers are 64 bits, little-endian.
//!
//! ```text
//! copy: checksum generation rows has_cupti enabled busy_time unattributed_time lost  row...
//!       peaks  peak...
//! row:  name[47] method[1] kernel_time copy_time kernels enabled
//! peak: row[1] microsecond[7] duration
//! ```
//!
//! In version 1, which the library of release 0.2 writes, a copy ends with its rows.

pub const MAX_ROWS: usize = 256;
pub const MAX_PEAKS: usize = 2048;
pub const NAME_BYTES: usize = 47;
const WORD: usize = size_of::<u64>();
const HEADER_BYTES: usize = 8 * WORD;
const ROW_BYTES: usize = NAME_BYTES + 1 + 4 * WORD;
const PEAK_BYTES: usize = 2 * WORD;

/// A file's size tells its version.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Version {
    One,
    Two,
}

impl Version {
    pub fn of_file(bytes: usize) -> Option<Self> {
        [Self::One, Self::Two].into_iter().find(|version| version.file_bytes() == bytes)
    }

    pub fn copy_bytes(self) -> usize {
        let peaks = if self == Self::One { 0 } else { WORD + MAX_PEAKS * PEAK_BYTES };
        HEADER_BYTES + MAX_ROWS * ROW_BYTES + peaks
    }

    pub fn file_bytes(self) -> usize {
        2 * self.copy_bytes()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    Cupti = 1,
    Events = 2,
}

/// What tells one row from another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RowKey {
    /// Padded with NULs.
    name: [u8; NAME_BYTES],
    pub method: Method,
}

impl RowKey {
    pub fn new(name: &[u8], method: Method) -> Self {
        let mut key = Self { name: [0; NAME_BYTES], method };
        let bytes = name.iter().take_while(|&&byte| byte != 0);
        key.name.iter_mut().zip(bytes).for_each(|(to, from)| *to = *from);
        key
    }

    pub fn name(&self) -> &[u8] {
        self.name.split(|&byte| byte == 0).next().unwrap_or_default()
    }
}

/// Times are nanoseconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TableRow {
    pub key: RowKey,
    pub kernel_time: u64,
    pub copy_time: u64,
    pub kernels: u64,
    pub enabled: u64,
}

/// A kernel that is longer than all that its row has finished since. The peaks give the longest
/// kernel after any moment, so the program need not know when the agent's clients fetch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Peak {
    pub row: u8,
    /// The [`SharedTable::microsecond`] of the first table that counted it.
    pub microsecond: u64,
    /// In nanoseconds.
    pub duration: u64,
}

/// Rows are only ever added, and no counter falls.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SharedTable {
    /// Rises with each write, from 1.
    pub generation: u64,
    /// Without CUPTI, `busy_time` and `unattributed_time` mean nothing.
    pub has_cupti: bool,
    pub enabled: u64,
    pub busy_time: u64,
    pub unattributed_time: u64,
    pub lost: u64,
    pub rows: Vec<TableRow>,
    /// `None` in version 1.
    pub peaks: Option<Vec<Peak>>,
}

impl TableRow {
    pub fn counters(&self) -> [u64; 4] {
        [self.kernel_time, self.copy_time, self.kernels, self.enabled]
    }

    fn decode(bytes: &[u8; ROW_BYTES]) -> Option<Self> {
        let known = [Method::Cupti, Method::Events];
        let method = known.into_iter().find(|&method| method as u8 == bytes[NAME_BYTES])?;
        let key = RowKey::new(&bytes[..NAME_BYTES], method);
        let [kernel_time, copy_time, kernels, enabled] = words(&bytes[NAME_BYTES + 1..])?;
        Some(Self { key, kernel_time, copy_time, kernels, enabled })
    }
}

impl Peak {
    fn encode(&self) -> [u64; 2] {
        [self.microsecond << u8::BITS | u64::from(self.row), self.duration]
    }

    fn decode(bytes: &[u8; PEAK_BYTES]) -> Option<Self> {
        let [first, duration] = words(bytes)?;
        Some(Self { row: first as u8, microsecond: first >> u8::BITS, duration })
    }
}

impl SharedTable {
    /// When the table was made, from the start of the tracing.
    pub fn microsecond(&self) -> u64 {
        self.enabled / 1000
    }

    /// By row, the longest of the kernels that were counted after that microsecond, or else 0.
    pub fn longest_kernels(&self, after: u64) -> Option<[u64; MAX_ROWS]> {
        let mut longest = [0; MAX_ROWS];
        for peak in self.peaks.as_ref()?.iter().filter(|peak| peak.microsecond > after) {
            let of_row = &mut longest[usize::from(peak.row)];
            *of_row = peak.duration.max(*of_row);
        }
        Some(longest)
    }

    fn version(&self) -> Version {
        if self.peaks.is_some() { Version::Two } else { Version::One }
    }

    pub fn counters(&self) -> [u64; 4] {
        [self.enabled, self.busy_time, self.unattributed_time, self.lost]
    }

    /// Where in the file this generation goes.
    pub fn offset(&self) -> u64 {
        self.generation % 2 * self.version().copy_bytes() as u64
    }

    pub fn encode(&self) -> Vec<u8> {
        let first = [0, self.generation, self.rows.len() as u64, self.has_cupti.into()];
        let mut copy = Vec::with_capacity(HEADER_BYTES + self.rows.len() * ROW_BYTES);
        copy.extend(first.into_iter().chain(self.counters()).flat_map(u64::to_le_bytes));
        for row in &self.rows {
            copy.extend(row.key.name);
            copy.push(row.key.method as u8);
            copy.extend(row.counters().into_iter().flat_map(u64::to_le_bytes));
        }
        if let Some(peaks) = &self.peaks {
            copy.extend((peaks.len() as u64).to_le_bytes());
            copy.extend(peaks.iter().flat_map(Peak::encode).flat_map(u64::to_le_bytes));
        }
        seal(&mut copy, self.version());
        copy
    }

    /// The later of the whole copies in a file, whatever bytes that holds.
    pub fn latest(file: &[u8]) -> Option<Self> {
        let version = Version::of_file(file.len())?;
        let copies = file.chunks(version.copy_bytes());
        copies.filter_map(|copy| Self::decode(copy, version)).max_by_key(|table| table.generation)
    }

    fn decode(copy: &[u8], version: Version) -> Option<Self> {
        let used = used_part(copy, version)?;
        let [sum, generation, row_count, has_cupti, enabled, busy_time, unattributed_time, lost] =
            words(used)?;
        if sum != checksum(used) {
            return None;
        }
        let (rows, rest) = used[HEADER_BYTES..].split_at(row_count as usize * ROW_BYTES);
        let peaks = rest.get(WORD..).map(|peaks| peaks.as_chunks().0.iter());
        Some(Self {
            generation,
            has_cupti: has_cupti != 0,
            enabled,
            busy_time,
            unattributed_time,
            lost,
            rows: rows.as_chunks().0.iter().map(TableRow::decode).collect::<Option<_>>()?,
            peaks: peaks.map(|peaks| peaks.filter_map(Peak::decode).collect()),
        })
    }
}

/// Makes a copy's checksum fit its content.
pub fn seal(copy: &mut [u8], version: Version) {
    if let Some(sum) = used_part(copy, version).map(checksum) {
        copy[..WORD].copy_from_slice(&sum.to_le_bytes());
    }
}

fn used_part(copy: &[u8], version: Version) -> Option<&[u8]> {
    let at_most = |count: u64, most| usize::try_from(count).ok().filter(|&count| count <= most);
    let [_, _, rows] = words(copy)?;
    let mut end = HEADER_BYTES + at_most(rows, MAX_ROWS)? * ROW_BYTES;
    if version == Version::Two {
        let [peaks] = words(copy.get(end..)?)?;
        end += WORD + at_most(peaks, MAX_PEAKS)? * PEAK_BYTES;
    }
    copy.get(..end)
}

/// Against torn writes, not against forgery. A file of zeros does not pass.
fn checksum(used: &[u8]) -> u64 {
    const ODD_MULTIPLIER: u64 = 0x9e37_79b9_7f4a_7c15;
    used[WORD..].as_chunks().0.iter().fold(1, |sum, word| {
        (sum ^ u64::from_le_bytes(*word)).wrapping_mul(ODD_MULTIPLIER).rotate_left(29)
    })
}

fn words<const N: usize>(bytes: &[u8]) -> Option<[u64; N]> {
    Some(bytes.as_chunks().0.first_chunk::<N>()?.map(u64::from_le_bytes))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn table(generation: u64) -> SharedTable {
        let key = RowKey::new(&[b'x'; 60], Method::Events);
        let row = TableRow { key, kernel_time: generation, copy_time: 2, kernels: 3, enabled: 4 };
        let rows = vec![row; generation as usize];
        let peak = Peak { row: 255, microsecond: 1 << 55, duration: generation };
        let peaks = Some(vec![peak; generation as usize * MAX_PEAKS / MAX_ROWS]);
        SharedTable { generation, has_cupti: true, lost: 9, rows, peaks, ..SharedTable::default() }
    }

    #[test]
    fn a_write_that_stops_at_any_byte_leaves_a_whole_table() {
        let mut file = vec![0; Version::Two.file_bytes()];
        assert_eq!(SharedTable::latest(&file), None);
        let mut earlier = None;
        for table in (1..5).map(table) {
            for (index, byte) in table.encode().into_iter().enumerate() {
                file[table.offset() as usize + index] = byte;
                let seen = SharedTable::latest(&file);
                assert!(seen == earlier || seen.as_ref() == Some(&table));
            }
            earlier = SharedTable::latest(&file);
            assert_eq!(earlier, Some(table));
        }
    }

    #[test]
    fn a_full_table_fills_its_copy_and_names_are_cut() {
        let full = table(MAX_ROWS as u64);
        assert_eq!(full.encode().len(), Version::Two.copy_bytes());
        assert_eq!(full.rows[0].key.name(), [b'x'; NAME_BYTES]);
        assert_eq!(RowKey::new(b"a\0b", Method::Cupti), RowKey::new(b"a", Method::Cupti));
    }
}
