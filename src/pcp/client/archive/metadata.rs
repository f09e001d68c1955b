//! The entries of a `.meta` file: descriptors, instance domains and the labels of instances.

use std::io::{self, Read};

use super::format::{ArchiveLabel, RecordFields, damaged, read_label, read_record};
use crate::pcp::client::{LabelMap, MetricInfo};

const TYPE_DESC: u32 = 1;
const TYPE_INDOM_V2: u32 = 2;
const TYPE_LABEL_V2: u32 = 3;
const TYPE_INDOM: u32 = 5;
const TYPE_INDOM_DELTA: u32 = 6;
const TYPE_LABEL: u32 = 7;
const PM_LABEL_INSTANCES: u32 = 1 << 5;
/// Of a `pmLabel`, which says where in the JSON one label lies.
const LABEL_PLACE_BYTES: usize = 8;

pub enum MetadataEntry {
    /// With each of its names.
    Metric(MetricInfo, Vec<String>),
    Instances(IndomChange),
    Labels(InstanceLabels),
}

/// The part of a record that is decoded only on demand, since most are never asked for.
struct ListedItems {
    count: usize,
    record: Vec<u8>,
    offset: usize,
}

/// What an instance domain holds from some time on.
pub struct IndomChange {
    pub time: f64,
    pub indom: u32,
    /// Instances that it does not list stay as they were. Otherwise they are gone.
    pub is_delta: bool,
    items: ListedItems,
}

impl IndomChange {
    /// Ids and names. An instance with no name is gone.
    pub fn instances(&self) -> impl Iterator<Item = (u32, Option<&[u8]>)> {
        let ListedItems { count, record, offset } = &self.items;
        let (table, names) = record[*offset..].split_at(8 * count);
        let (ids, offsets) = table.as_chunks::<4>().0.split_at(*count);
        ids.iter().zip(offsets).map(move |(&id, &offset)| {
            // In a delta, the offset of an instance that has gone is -1.
            let rest = names.get(u32::from_be_bytes(offset) as usize..);
            (u32::from_be_bytes(id), rest.and_then(|rest| rest.split(|&byte| byte == 0).next()))
        })
    }
}

/// The labels of a domain's instances from some time on.
pub struct InstanceLabels {
    pub time: f64,
    pub indom: u32,
    items: ListedItems,
}

impl InstanceLabels {
    /// By instance id.
    pub fn sets(&self) -> impl Iterator<Item = (u32, LabelMap)> {
        let ListedItems { count, record, offset } = &self.items;
        let mut fields = RecordFields { rest: &record[*offset..], is_v3: false };
        (0..*count).map_while(move |_| {
            let (instance, length) = (fields.word()?, fields.word()?);
            let (json, labels) = (fields.bytes(length as usize)?, count_of(fields.word()?));
            fields.bytes(labels * LABEL_PLACE_BYTES)?;
            Some((instance, serde_json::from_slice(json).unwrap_or_default()))
        })
    }
}

/// A negative count is an error that the logger met.
fn count_of(word: u32) -> usize {
    (word as i32).max(0) as usize
}

pub struct MetadataReader<R> {
    pub label: ArchiveLabel,
    file: R,
}

impl<R: Read> MetadataReader<R> {
    pub fn new(mut file: R) -> io::Result<Self> {
        Ok(Self { label: read_label(&mut file)?, file })
    }

    /// It passes over help texts and other labels.
    pub fn next_entry(&mut self) -> io::Result<Option<MetadataEntry>> {
        while let Some(record) = read_record(&mut self.file)? {
            let entry = parse(record, self.label.is_v3);
            if let Some(entry) = entry.ok_or_else(|| damaged("its metadata is damaged"))? {
                return Ok(Some(entry));
            }
        }
        Ok(None)
    }
}

/// `None` if the record is damaged, and `Some(None)` if it is of another kind.
fn parse(record: Vec<u8>, is_v3: bool) -> Option<Option<MetadataEntry>> {
    let mut fields = RecordFields { rest: &record, is_v3 };
    let entry = match fields.word()? {
        TYPE_DESC => {
            let (id, ty, indom) = (fields.word()?, fields.word()? as i32, fields.word()?);
            let info = MetricInfo::new(id, ty, indom, fields.word()? as i32, fields.word()?);
            let names = (0..fields.word()?).map(|_| {
                let length = fields.word()? as usize;
                Some(String::from_utf8_lossy(fields.bytes(length)?).into_owned())
            });
            MetadataEntry::Metric(info, names.collect::<Option<_>>()?)
        }
        tag @ (TYPE_INDOM_V2 | TYPE_INDOM | TYPE_INDOM_DELTA) => {
            let (time, indom, count) = (fields.time()?, fields.word()?, count_of(fields.word()?));
            let (offset, is_delta) = (record.len() - fields.rest.len(), tag == TYPE_INDOM_DELTA);
            fields.bytes(8 * count)?;
            let items = ListedItems { count, record, offset };
            MetadataEntry::Instances(IndomChange { time, indom, is_delta, items })
        }
        TYPE_LABEL_V2 | TYPE_LABEL => {
            let (time, kind, indom) = (fields.time()?, fields.word()?, fields.word()?);
            if kind != PM_LABEL_INSTANCES {
                return Some(None);
            }
            let (count, offset) = (count_of(fields.word()?), record.len() - fields.rest.len());
            let items = ListedItems { count, record, offset };
            MetadataEntry::Labels(InstanceLabels { time, indom, items })
        }
        _ => return Some(None),
    };
    Some(Some(entry))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn framed(words: &[u32], tail: &[u8]) -> Vec<u8> {
        let length = (4 * words.len() + tail.len() + 8) as u32;
        let words = [&[length], words].concat().into_iter().flat_map(u32::to_be_bytes);
        words.chain(tail.iter().copied()).chain(length.to_be_bytes()).collect()
    }

    fn metadata(features: u32) -> Vec<u8> {
        let label = framed(&[0x5005_2603, 9, 100, 0, 0, u32::MAX, features, 0], &[b'n'; 768]);
        let delta =
            framed(&[TYPE_INDOM_DELTA, 160, 0, 500_000_000, 65, 2, 7, 8, u32::MAX, 0], b"b\0");
        [label, framed(&[4, 1, 1], b"help\0"), delta].concat()
    }

    #[test]
    fn a_delta_adds_and_removes() {
        let bytes = metadata(0);
        let mut reader = MetadataReader::new(&bytes[..]).unwrap();
        let Ok(Some(MetadataEntry::Instances(change))) = reader.next_entry() else { panic!() };
        assert_eq!((change.time, change.indom, change.is_delta), (160.5, 65, true));
        assert_eq!(Vec::from_iter(change.instances()), [(7, None), (8, Some(&b"b"[..]))]);
        assert!(reader.next_entry().unwrap().is_none());
    }

    #[test]
    fn an_unknown_feature_is_refused() {
        let refusal = MetadataReader::new(&metadata(1)[..]).err().unwrap();
        assert!(refusal.to_string().contains("a later PCP"));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_file_cut_in_its_last_record_is_an_error(cut in 1..50_usize, at: usize, byte: u8) {
            let mut bytes = metadata(0);
            let end = bytes.len() - cut;
            prop_assert!(MetadataReader::new(&bytes[..end]).unwrap().next_entry().is_err());
            // Nor does a changed byte make it panic.
            let length = bytes.len();
            bytes[length - 1 - at % 80] = byte;
            match MetadataReader::new(&bytes[..]).and_then(|mut file| file.next_entry()) {
                Ok(Some(MetadataEntry::Instances(change))) => change.instances().for_each(drop),
                Ok(Some(MetadataEntry::Labels(labels))) => labels.sets().for_each(drop),
                _ => {}
            }
        }
    }
}
