//! Reads a device's fields for one round, with one call for those that can share it.

use std::cell::OnceCell;
use std::ops::RangeInclusive;

use super::calls::{self, ALL_LINKS, MIB, NvmlRoute};
use super::numbering::FieldNumbering;
use crate::metric::Value;
use crate::os::library::Len;
use crate::source::gpu::fields::DcgmField;
use crate::source::gpu::fields::id::*;
use crate::source::nvml::constants::NVML_NVLINK_MAX_LINKS;
use crate::source::nvml::ffi::{self, MemoryInfo, NvmlFieldValue};
use crate::source::nvml::{Device, Result, UNSUPPORTED, Utilization, fill};

/// GPU fields that NVML has for each link, and sums if it is asked to.
const LINK_COUNTERS: RangeInclusive<u16> =
    DCGM_FI_DEV_NVLINK_TX_PACKET_TOTAL..=DCGM_FI_DEV_NVLINK_EFFECTIVE_ERROR_TOTAL;
const FEC_HISTORY: RangeInclusive<u16> =
    DCGM_FI_DEV_NVLINK_COUNT_FEC_HISTORY_0..=DCGM_FI_DEV_NVLINK_COUNT_FEC_HISTORY_15;
/// GPU fields that NVML has for each link and cannot sum, so that each link takes a call.
pub const DATA_LINK_ERRORS: RangeInclusive<u16> =
    DCGM_FI_DEV_NVLINK_CRC_ERROR_TOTAL..=DCGM_FI_DEV_NVLINK_REPLAY_TOTAL;

pub struct DeviceBatch<'a> {
    device: &'a Device,
    numbering: FieldNumbering,
    /// By DCGM's id.
    replies: Vec<(u16, NvmlFieldValue)>,
    memory: OnceCell<Result<MemoryInfo>>,
    utilization: OnceCell<Result<Utilization>>,
}

impl<'a> DeviceBatch<'a> {
    /// `expected` are the fields that will be read. Others take a call each.
    pub fn new<'b>(
        device: &'a Device,
        numbering: FieldNumbering,
        expected: impl Iterator<Item = &'b DcgmField>,
    ) -> Self {
        let requests: Vec<_> =
            expected.filter_map(|field| Some((field.id, request(field, numbering)?))).collect();
        let mut replies = Vec::new();
        for requests in requests.chunks(ffi::MAX_FIELDS) {
            let mut values = [NvmlFieldValue::default(); ffi::MAX_FIELDS];
            values.iter_mut().zip(requests).for_each(|(slot, (_, request))| *slot = *request);
            if device.api().fields(device.handle, Len::up_to(requests.len()), &mut values).is_ok() {
                replies.extend(requests.iter().map(|(id, _)| *id).zip(values));
            }
        }
        Self { device, numbering, replies, memory: OnceCell::new(), utilization: OnceCell::new() }
    }

    /// A field of a GPU or MIG device, other than profiling, XIDs and link traffic.
    pub fn read(&self, field: &DcgmField) -> Result<Value> {
        if let Some((_, reply)) = self.replies.iter().find(|(id, _)| *id == field.id) {
            return calls::decode_field(reply);
        }
        if let Some(request) = request(field, self.numbering) {
            return calls::nvml_field(self.device, request.field, request.scope);
        }
        let utilization = || *self.utilization.get_or_init(|| self.device.utilization());
        let memory = || *self.memory.get_or_init(|| memory(self.device));
        Ok(match field.id {
            DCGM_FI_DEV_GPU_UTIL_RATIO => utilization()?.gpu.into(),
            DCGM_FI_DEV_MEM_COPY_UTIL => utilization()?.memory.into(),
            DCGM_FI_DEV_FB_TOTAL => (memory()?.total / MIB).into(),
            DCGM_FI_DEV_FB_FREE => (memory()?.free / MIB).into(),
            DCGM_FI_DEV_FB_USED => (memory()?.used / MIB).into(),
            DCGM_FI_DEV_FB_RESERVED if memory()?.version == 0 => return Err(UNSUPPORTED),
            DCGM_FI_DEV_FB_RESERVED => (memory()?.reserved / MIB).into(),
            DCGM_FI_DEV_FB_USED_RATIO => {
                let MemoryInfo { used, total, reserved, .. } = memory()?;
                (used as f64 / total.saturating_sub(reserved) as f64).into()
            }
            _ => match NvmlRoute::of(field) {
                NvmlRoute::Field(id) => sum_over_links(self.device, id)?.into(),
                _ => calls::read(self.device, field)?,
            },
        })
    }
}

fn request(field: &DcgmField, numbering: FieldNumbering) -> Option<NvmlFieldValue> {
    let NvmlRoute::Field(id) = NvmlRoute::of(field) else { return None };
    let is_per_link = LINK_COUNTERS.contains(&field.id) || FEC_HISTORY.contains(&field.id);
    let scope = if is_per_link { ALL_LINKS } else { 0 };
    let request = NvmlFieldValue { field: numbering.id(id), scope, ..Default::default() };
    (!DATA_LINK_ERRORS.contains(&field.id)).then_some(request)
}

fn sum_over_links(device: &Device, id: u32) -> Result<u64> {
    let counts = (0..NVML_NVLINK_MAX_LINKS)
        .map(|link| calls::nvml_field(device, id, link)?.as_u64().ok_or(UNSUPPORTED))
        .filter(|count| !count.is_err_and(|error| error.is_unsupported()));
    counts.reduce(|sum, count| Ok(sum?.saturating_add(count?))).ok_or(UNSUPPORTED)?
}

/// Drivers before 510 have only the first version, which comes with a `version` of 0.
fn memory(device: &Device) -> Result<MemoryInfo> {
    let mut memory = MemoryInfo { version: ffi::version::<MemoryInfo>(2), ..Default::default() };
    match device.api().memory(device.handle, &mut memory) {
        Err(error) if error.is_withdrawn() => {
            let ffi::Bar1Memory { total, free, used } =
                fill(|memory| device.api().memory_v1(device.handle, memory))?;
            Ok(MemoryInfo { version: 0, total, reserved: 0, free, used })
        }
        outcome => outcome.map(|()| memory),
    }
}
