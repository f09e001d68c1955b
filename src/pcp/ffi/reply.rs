//! Lays out a fetch's `pmResult` in buffers that are reused.
//!
//! The library's own `pmdaFetch` allocates and frees a block for each value, which is most of
//! what a fetch costs a C agent.

use std::ffi::c_int;
use std::mem::offset_of;

use super::callbacks::type_code;
use super::sys;
use crate::metric::{Type, Value};
use crate::text::printable;

/// The buffers hold 8-byte words. A value set is 2 words of header and then 2 for each value.
const _: () = {
    assert!(cfg!(target_endian = "little") && size_of::<usize>() == 8);
    assert!(offset_of!(sys::pmValueSet, numval) == 4 && offset_of!(sys::pmValueSet, valfmt) == 8);
    assert!(offset_of!(sys::pmValueSet, vlist) == 16);
    assert!(size_of::<sys::pmValue>() == 16 && offset_of!(sys::pmValue, value) == 8);
    assert!(offset_of!(sys::pmValueBlock, vbuf) == 4);
    assert!(offset_of!(sys::hwperf_result, numpmid) == 16);
    assert!(offset_of!(sys::hwperf_result, vset) == 24);
};

/// Well inside the 24 bits that hold a block's length.
const MAX_TEXT_BYTES: usize = 1 << 20;

#[derive(Default)]
pub struct Reply {
    result: Vec<u64>,
    sets: Vec<u64>,
    /// The values that are too large for a set. Sets hold indexes into it until `finish`.
    blocks: Vec<u32>,
}

impl Reply {
    pub fn clear(&mut self) {
        self.sets.clear();
        self.blocks.clear();
    }

    pub fn add<'a>(&mut self, pmid: u32, ty: Type, values: impl Iterator<Item = &'a (u32, Value)>) {
        let start = self.sets.len();
        let inline = matches!(ty, Type::I32 | Type::U32);
        self.sets.extend([0, if inline { sys::PM_VAL_INSITU } else { sys::PM_VAL_SPTR } as u64]);
        for (instance, value) in values {
            if let Some(word) = self.encode(ty, value) {
                self.sets.extend([u64::from(*instance), word]);
            }
        }
        let count = (self.sets.len() - start) / 2 - 1;
        self.sets[start] = u64::from(pmid) | (count as u64) << 32;
    }

    #[inline]
    fn encode(&mut self, ty: Type, value: &Value) -> Option<u64> {
        let block = self.blocks.len() as u64;
        let header = |bytes: usize| (4 + bytes as u32) | (type_code(ty) as u32) << 24;
        let bits = match ty {
            Type::I32 => return Some(u64::from(i32::try_from(value.as_i64()?).ok()? as u32)),
            Type::U32 => return Some(u64::from(u32::try_from(value.as_u64()?).ok()?)),
            Type::I64 => value.as_i64()? as u64,
            Type::U64 => value.as_u64()?,
            Type::Double => value.as_f64()?.to_bits(),
            Type::String => {
                let Value::Text(text) = value else { return None };
                let text = printable(text);
                let text = &text.as_bytes()[..text.floor_char_boundary(MAX_TEXT_BYTES)];
                self.blocks.push(header(text.len() + 1));
                let (words, tail) = text.as_chunks();
                self.blocks.extend(words.iter().copied().map(u32::from_le_bytes));
                // At most three bytes are left, so this word also holds the NUL.
                self.blocks.push(tail.iter().rfold(0, |word, &byte| word << 8 | u32::from(byte)));
                return Some(block);
            }
        };
        self.blocks.extend([header(8), bits as u32, (bits >> 32) as u32]);
        Some(block)
    }

    /// The result is valid until the next call. `changes` are `PMCD_*_CHANGE` flags, which
    /// travel in place of the timestamp.
    pub fn finish(&mut self, changes: c_int) -> *mut sys::hwperf_result {
        self.result.clear();
        self.result.extend([changes as u64, 0, 0]);
        let blocks = self.blocks.as_mut_ptr().expose_provenance() as u64;
        let mut start = 0;
        while start < self.sets.len() {
            let end = start + 2 + 2 * (self.sets[start] >> 32) as usize;
            if self.sets[start + 1] != sys::PM_VAL_INSITU as u64 {
                for [_, value] in self.sets[start + 2..end].as_chunks_mut().0 {
                    *value = blocks + 4 * *value;
                }
            }
            self.result.push(start as u64);
            start = end;
        }
        let sets = self.sets.as_mut_ptr().expose_provenance() as u64;
        self.result[2] = self.result.len() as u64 - 3;
        self.result[3..].iter_mut().for_each(|set| *set = sets + 8 * *set);
        self.result.as_mut_ptr().cast()
    }
}
