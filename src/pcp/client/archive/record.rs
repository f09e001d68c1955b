//! A record of a data volume: the values of one fetch, as they were logged.

use rustc_hash::FxHashMap;

use super::format::RecordFields;
use crate::pcp::client::MetricInfo;
use crate::pcp::client::constants::*;

/// A block's offset counts words from the start of the PDU that the record once was.
const PDU_HEADER_BYTES: usize = 12;
/// Of an instance id with its value, or with the offset of the value's block.
const VALUE_BYTES: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LoggedValue<'a> {
    Number(f64),
    Text(&'a [u8]),
}

#[derive(Clone, Copy)]
struct ValueSet {
    offset: u32,
    count: u32,
    is_in_place: bool,
}

pub struct ArchiveRecord {
    /// Seconds since 1970.
    pub time: f64,
    bytes: Vec<u8>,
    /// By PMID.
    sets: FxHashMap<u32, ValueSet>,
}

impl ArchiveRecord {
    /// `None` if it is damaged.
    pub(super) fn parse(bytes: Vec<u8>, is_v3: bool) -> Option<Self> {
        let mut fields = RecordFields { rest: &bytes, is_v3 };
        let (time, metrics) = (fields.time()?, fields.word()? as usize);
        let mut sets = FxHashMap::default();
        sets.reserve(metrics.min(bytes.len() / VALUE_BYTES));
        for _ in 0..metrics {
            let id = fields.word()?;
            // A negative count is an error that the logger met, and says nothing of the metric.
            let Ok(count) = u32::try_from(fields.word()? as i32) else { continue };
            let is_in_place = count > 0 && fields.word()? as i32 == PM_VAL_INSITU;
            let offset = (bytes.len() - fields.rest.len()) as u32;
            fields.bytes(count as usize * VALUE_BYTES)?;
            sets.insert(id, ValueSet { offset, count, is_in_place });
        }
        Some(Self { time, bytes, sets })
    }

    /// A mark, which stands for a break in the logging, has none.
    pub fn metric_count(&self) -> usize {
        self.sets.len()
    }

    pub fn shares_a_metric_with(&self, other: &Self) -> bool {
        self.sets.keys().any(|id| other.sets.contains_key(id))
    }

    pub fn has(&self, metric: &MetricInfo) -> bool {
        self.sets.contains_key(&metric.id)
    }

    /// By instance id. `None` if the metric is not logged in this record.
    pub fn values<'a>(
        &'a self,
        metric: &MetricInfo,
    ) -> Option<impl Iterator<Item = (u32, LoggedValue<'a>)> + use<'a>> {
        let (set, ty) = (*self.sets.get(&metric.id)?, metric.ty);
        let values = &self.bytes[set.offset as usize..][..set.count as usize * VALUE_BYTES];
        Some(values.as_chunks::<VALUE_BYTES>().0.iter().filter_map(move |value| {
            let (instance, content) = (value.first_chunk()?, value.last_chunk::<4>()?);
            let bytes = if set.is_in_place { content } else { self.block(*content)? };
            Some((u32::from_be_bytes(*instance), decode(ty, bytes)?))
        }))
    }

    fn block(&self, offset: [u8; 4]) -> Option<&[u8]> {
        let start = (u32::from_be_bytes(offset) as usize * 4).checked_sub(PDU_HEADER_BYTES)?;
        let block = self.bytes.get(start..)?;
        let length = u32::from_be_bytes(*block.first_chunk()?) & PM_VAL_VLEN_MAX;
        block.get(PM_VAL_HDR_SIZE..length as usize)
    }
}

fn decode(ty: i32, bytes: &[u8]) -> Option<LoggedValue<'_>> {
    let number: f64 = match ty {
        PM_TYPE_32 => i32::from_be_bytes(*bytes.first_chunk()?).into(),
        PM_TYPE_U32 => u32::from_be_bytes(*bytes.first_chunk()?).into(),
        PM_TYPE_64 => i64::from_be_bytes(*bytes.first_chunk()?) as f64,
        PM_TYPE_U64 => u64::from_be_bytes(*bytes.first_chunk()?) as f64,
        PM_TYPE_FLOAT => f32::from_be_bytes(*bytes.first_chunk()?).into(),
        PM_TYPE_DOUBLE => f64::from_be_bytes(*bytes.first_chunk()?),
        PM_TYPE_STRING => return bytes.split(|&byte| byte == 0).next().map(LoggedValue::Text),
        _ => return None,
    };
    number.is_finite().then_some(LoggedValue::Number(number))
}
