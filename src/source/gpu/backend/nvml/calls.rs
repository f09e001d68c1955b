//! DCGM's fields from NVML's calls, in DCGM's units.

use super::fabric::{self, FABRIC_FIELDS, PLATFORM_FIELDS};
use crate::metric::Value;
use crate::os::library::{Len, c_text};
use crate::source::gpu::fields::DcgmField;
use crate::source::gpu::fields::entity_kind::EntityKind;
use crate::source::gpu::fields::id::*;
use crate::source::nvml::constants::*;
use crate::source::nvml::{Device, Error, Result, UNSUPPORTED, ffi, fill, text};

/// As a field's scope: the sum over all links.
pub const ALL_LINKS: u32 = u32::MAX;
pub const MIB: u64 = 1 << 20;

/// How the field table's `nvml` column says that a field is found.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NvmlRoute {
    /// `fN`: NVML's field N.
    Field(u32),
    /// `gN`: GPM's metric N. For a link, that of link 0.
    Gpm(u32),
    /// `eKSP`: the memory error counter of kind K, span S and place P.
    MemoryErrors([u32; 3]),
    /// Empty: by a call of its own.
    Call,
    /// `-`: only DCGM has it.
    Absent,
}

impl NvmlRoute {
    pub fn of(field: &DcgmField) -> Self {
        let (letter, digits) = field.nvml.split_at_checked(1).unwrap_or_default();
        match (letter, digits.parse::<u32>()) {
            ("f", Ok(id)) => Self::Field(id),
            ("g", Ok(id)) => Self::Gpm(id),
            ("e", Ok(code)) => Self::MemoryErrors([code / 100, code / 10 % 10, code % 10]),
            ("-", _) => Self::Absent,
            _ => Self::Call,
        }
    }
}

/// Whether NVML can give a field at all, on a GPU that has it.
pub fn has_field(field: &DcgmField) -> bool {
    field.is_in_table()
        && matches!(field.kinds[0], EntityKind::System | EntityKind::Gpu | EntityKind::Link)
        && NvmlRoute::of(field) != NvmlRoute::Absent
}

pub fn raw_field(device: &Device, field: u32, scope: u32) -> Result<ffi::NvmlFieldValue> {
    let mut value = ffi::NvmlFieldValue { field, scope, ..Default::default() };
    device.api().field(device.handle, Len::FULL, &mut value).map(|()| value)
}

pub fn nvml_field(device: &Device, field: u32, scope: u32) -> Result<Value> {
    decode_field(&raw_field(device, field, scope)?)
}

pub fn decode_field(value: &ffi::NvmlFieldValue) -> Result<Value> {
    let (field, [a, b, c, d, ..]) = (value.field, value.bytes);
    // Driver 545 calls this integer a double.
    let kind =
        if field == NVML_FI_DEV_MEMORY_TEMP { NVML_VALUE_TYPE_UNSIGNED_INT } else { value.kind };
    if value.status != NVML_SUCCESS {
        return Err(Error { call: "nvmlDeviceGetFieldValues", code: value.status });
    }
    Ok(match kind {
        NVML_VALUE_TYPE_DOUBLE => f64::from_ne_bytes(value.bytes).into(),
        NVML_VALUE_TYPE_UNSIGNED_INT => u32::from_ne_bytes([a, b, c, d]).into(),
        NVML_VALUE_TYPE_UNSIGNED_LONG | NVML_VALUE_TYPE_UNSIGNED_LONG_LONG => {
            u64::from_ne_bytes(value.bytes).into()
        }
        NVML_VALUE_TYPE_SIGNED_LONG_LONG => i64::from_ne_bytes(value.bytes).into(),
        NVML_VALUE_TYPE_SIGNED_INT => i32::from_ne_bytes([a, b, c, d]).into(),
        NVML_VALUE_TYPE_UNSIGNED_SHORT => u32::from(u16::from_ne_bytes([a, b])).into(),
        _ => return Err(UNSUPPORTED),
    })
}

pub fn bus_id(info: &ffi::PciInfo) -> String {
    c_text(&info.bus_id)
}

pub fn cpu_mask(device: &Device) -> Result<[u64; ffi::MASK_WORDS]> {
    fill(|mask| device.api().cpu_affinity(device.handle, Len::FULL, mask))
}

pub fn has_gpm(device: &Device) -> Result<bool> {
    let mut answer = [NVML_GPM_SUPPORT_VERSION, 0];
    device.api().gpm_support(device.handle, &mut answer).map(|()| answer[1] != 0)
}

/// A field of one of the GPU's links, other than its traffic.
pub fn read_link(gpu: &Device, link: u32, field: &DcgmField) -> Result<Value> {
    let which = match (field.id, NvmlRoute::of(field)) {
        (DCGM_FI_DEV_NVLINK_CRC_FLIT_ERROR_PER_LINK_TOTAL, _) => NVML_NVLINK_ERROR_DL_CRC_FLIT,
        (DCGM_FI_DEV_NVLINK_CRC_DATA_ERROR_PER_LINK_TOTAL, _) => NVML_NVLINK_ERROR_DL_CRC_DATA,
        (DCGM_FI_DEV_NVLINK_REPLAY_ERROR_PER_LINK_TOTAL, _) => NVML_NVLINK_ERROR_DL_REPLAY,
        (DCGM_FI_DEV_NVLINK_RECOVERY_ERROR_PER_LINK_TOTAL, _) => NVML_NVLINK_ERROR_DL_RECOVERY,
        (_, NvmlRoute::Field(id)) => return nvml_field(gpu, id, link),
        _ => return Err(UNSUPPORTED),
    };
    fill::<u64>(|count| gpu.api().link_errors(gpu.handle, link, which, count)).map(Value::from)
}

/// A field that has a call to itself.
pub fn read(device: &Device, field: &DcgmField) -> Result<Value> {
    match NvmlRoute::of(field) {
        NvmlRoute::MemoryErrors([kind, span, place]) => {
            fill::<u64>(|count| device.api().memory_errors(device.handle, kind, span, place, count))
                .map(Value::from)
        }
        NvmlRoute::Field(_) | NvmlRoute::Gpm(_) | NvmlRoute::Absent => Err(UNSUPPORTED),
        NvmlRoute::Call if FABRIC_FIELDS.contains(&field.id) => fabric::fabric(device, field.id),
        NvmlRoute::Call if PLATFORM_FIELDS.contains(&field.id) => {
            fabric::platform(device, field.id)
        }
        NvmlRoute::Call if field.unit.name == "text" => {
            read_text(device, field.id).map(Value::from)
        }
        NvmlRoute::Call if field.unit.name == "watts" => {
            milliwatts(device, field.id).map(|milliwatts| (f64::from(milliwatts) / 1e3).into())
        }
        NvmlRoute::Call => read_number(device, field.id),
    }
}

fn read_text(device: &Device, field: u16) -> Result<String> {
    let (api, gpu) = (device.api(), device.handle);
    match field {
        DCGM_FI_SYSTEM_DRIVER_VERSION => text(|text, length| api.driver_version(text, length)),
        DCGM_FI_SYSTEM_NVML_VERSION => text(|text, length| api.nvml_version(text, length)),
        DCGM_FI_DEV_GPU_NAME => device.name(),
        DCGM_FI_DEV_GPU_BRAND => {
            fill(|brand| api.brand(gpu, brand)).and_then(brand_name).map(str::to_owned)
        }
        DCGM_FI_DEV_BOARD_SERIAL => text(|text, length| api.serial(gpu, text, length)),
        DCGM_FI_DEV_GPU_UUID | DCGM_FI_CUDA_GPU_VISIBLE_DEVICES => device.uuid(),
        DCGM_FI_DEV_INFOROM_OEM_VERSION => {
            text(|text, length| api.inforom(gpu, NVML_INFOROM_OEM, text, length))
        }
        DCGM_FI_DEV_PCI_BUS_ID => fill(|info| api.pci(gpu, info)).map(|info| bus_id(&info)),
        DCGM_FI_DEV_INFOROM_ECC_VERSION => {
            text(|text, length| api.inforom(gpu, NVML_INFOROM_ECC, text, length))
        }
        DCGM_FI_DEV_INFOROM_POWER_VERSION => {
            text(|text, length| api.inforom(gpu, NVML_INFOROM_POWER, text, length))
        }
        DCGM_FI_DEV_INFOROM_IMAGE_VERSION => {
            text(|text, length| api.inforom_image(gpu, text, length))
        }
        DCGM_FI_DEV_VBIOS_VERSION => text(|text, length| api.vbios(gpu, text, length)),
        _ => Err(UNSUPPORTED),
    }
}

fn brand_name(brand: u32) -> Result<&'static str> {
    Ok(match brand {
        NVML_BRAND_QUADRO | NVML_BRAND_QUADRO_RTX => "Quadro",
        NVML_BRAND_TESLA => "Tesla",
        NVML_BRAND_NVS => "NVS",
        NVML_BRAND_GRID | NVML_BRAND_NVIDIA_VAPPS..=NVML_BRAND_NVIDIA_CLOUD_GAMING => "GRID",
        NVML_BRAND_GEFORCE | NVML_BRAND_GEFORCE_RTX => "GeForce",
        NVML_BRAND_TITAN | NVML_BRAND_TITAN_RTX => "Titan",
        NVML_BRAND_NVIDIA_RTX | NVML_BRAND_NVIDIA => "NVIDIA",
        _ => return Err(UNSUPPORTED),
    })
}

fn milliwatts(device: &Device, field: u16) -> Result<u32> {
    let (api, gpu) = (device.api(), device.handle);
    match field {
        DCGM_FI_DEV_BOARD_POWER_WATTS => fill(|power| api.power(gpu, power)),
        DCGM_FI_DEV_BOARD_POWER_RAW_WATTS => nvml_field(device, NVML_FI_DEV_POWER_INSTANT, 0)?
            .as_u64()
            .map(|power| power as u32)
            .ok_or(UNSUPPORTED),
        DCGM_FI_DEV_BOARD_POWER_LIMIT_REQUESTED_WATTS => fill(|limit| api.power_limit(gpu, limit)),
        DCGM_FI_DEV_BOARD_POWER_LIMIT_MIN_WATTS => fill(|min| api.power_range(gpu, min, &mut 0)),
        DCGM_FI_DEV_BOARD_POWER_LIMIT_MAX_WATTS => fill(|max| api.power_range(gpu, &mut 0, max)),
        DCGM_FI_DEV_BOARD_POWER_LIMIT_DEFAULT_WATTS => fill(|limit| api.default_limit(gpu, limit)),
        DCGM_FI_DEV_BOARD_POWER_LIMIT_ENFORCED_WATTS => {
            fill(|limit| api.enforced_limit(gpu, limit))
        }
        _ => Err(UNSUPPORTED),
    }
}

fn read_number(device: &Device, field: u16) -> Result<Value> {
    let (api, gpu) = (device.api(), device.handle);
    let bar1 = || fill(|memory| api.bar1(gpu, memory));
    let offset = |first: u16| usize::from(field - first);
    Ok(match field {
        DCGM_FI_DEV_CPU_AFFINITY_0..=DCGM_FI_DEV_CPU_AFFINITY_3 => {
            cpu_mask(device)?[offset(DCGM_FI_DEV_CPU_AFFINITY_0)].into()
        }
        DCGM_FI_DEV_MEMORY_AFFINITY_0..=DCGM_FI_DEV_MEMORY_AFFINITY_3 => {
            let mask =
                fill(|mask| api.memory_affinity(gpu, Len::FULL, mask, NVML_AFFINITY_SCOPE_NODE))?;
            mask[offset(DCGM_FI_DEV_MEMORY_AFFINITY_0)].into()
        }
        DCGM_FI_DEV_BAR1_TOTAL => (bar1()?.total / MIB).into(),
        DCGM_FI_DEV_BAR1_USED => (bar1()?.used / MIB).into(),
        DCGM_FI_DEV_BAR1_FREE => (bar1()?.free / MIB).into(),
        DCGM_FI_DEV_NVLINK_P2P_STATUS => peers(device)?.into(),
        DCGM_FI_DEV_CLOCKS_EVENT_REASONS => {
            let reasons = fill::<u64>(|bits| api.throttle_reasons(gpu, bits));
            or_successor(reasons, || fill(|bits| api.clock_event_reasons(gpu, bits)))?.into()
        }
        DCGM_FI_DEV_GPU_TEMP_MARGIN_CELSIUS => margin(device)?.into(),
        DCGM_FI_DEV_NVLINK_SYMBOL_BER_RATIO => {
            bit_error_rate(device, NVML_FI_DEV_NVLINK_COUNT_SYMBOL_BER)?.into()
        }
        DCGM_FI_DEV_NVLINK_EFFECTIVE_BER_RATIO => {
            bit_error_rate(device, NVML_FI_DEV_NVLINK_COUNT_EFFECTIVE_BER)?.into()
        }
        _ => read_word(device, field)?.into(),
    })
}

/// NVIDIA has announced that the older of some calls will stop working.
fn or_successor<T>(outcome: Result<T>, successor: impl FnOnce() -> Result<T>) -> Result<T> {
    outcome.or_else(|error| if error.is_withdrawn() { successor() } else { Err(error) })
}

fn temperature(device: &Device) -> Result<u32> {
    let (api, gpu) = (device.api(), device.handle);
    or_successor(fill(|celsius| api.temperature(gpu, NVML_TEMPERATURE_GPU, celsius)), || {
        let mut answer = [ffi::version::<[u32; 3]>(1), NVML_TEMPERATURE_GPU, 0];
        api.versioned_temperature(gpu, &mut answer).map(|()| answer[2])
    })
}

/// The degrees that are left to the highest working temperature.
fn margin(device: &Device) -> Result<i32> {
    let mut answer = [ffi::version::<[u32; 2]>(1), 0];
    device.api().margin(device.handle, &mut answer).map(|()| answer[1] as i32)
}

/// From Ada on, a driver may give a threshold only as the margin at which it is reached.
fn threshold(device: &Device, which: u32, margin_field: u32) -> Result<u32> {
    match fill(|celsius| device.api().threshold(device.handle, which, celsius)) {
        Err(error) if error.is_unsupported() => {
            let limit = nvml_field(device, margin_field, 0)?.as_i64().ok_or(UNSUPPORTED)?;
            let highest = i64::from(temperature(device)?) + i64::from(margin(device)?);
            u32::try_from(highest.saturating_sub(limit)).or(Err(UNSUPPORTED))
        }
        outcome => outcome,
    }
}

/// NVML packs a mantissa of four bits above a negated exponent of eight.
fn bit_error_rate(device: &Device, field: u32) -> Result<f64> {
    let packed = nvml_field(device, field, ALL_LINKS)?.as_u64().ok_or(UNSUPPORTED)?;
    Ok((packed >> 8 & 0xf) as f64 * 10f64.powi(-i32::from(packed as u8)))
}

fn read_word(device: &Device, field: u16) -> Result<u32> {
    let (api, gpu) = (device.api(), device.handle);
    let clock = |clock| fill(|rate| api.clock(gpu, clock, rate));
    let max_clock = |clock| fill(|rate| api.max_clock(gpu, clock, rate));
    let application_clock = |clock| {
        or_successor(fill(|rate| api.application_clock(gpu, clock, rate)), || {
            fill(|rate| api.clock_by_id(gpu, clock, NVML_CLOCK_ID_APP_CLOCK_TARGET, rate))
        })
    };
    match field {
        DCGM_FI_SYSTEM_GPU_QUANTITY => fill(|count| api.device_count(count)),
        DCGM_FI_CUDA_DRIVER_VERSION => fill(|version| api.cuda_version(version)),
        DCGM_FI_DEV_NVML_INDEX => fill(|index| api.index(gpu, index)),
        DCGM_FI_DEV_GPU_MINOR_NUMBER => fill(|minor| api.minor(gpu, minor)),
        DCGM_FI_DEV_PCI_COMBINED_ID => fill(|info| api.pci(gpu, info)).map(|info| info.device_id),
        DCGM_FI_DEV_PCI_SUBSYS_ID => fill(|info| api.pci(gpu, info)).map(|info| info.subsystem_id),
        DCGM_FI_CUDA_GPU_COMPUTE_CAPABILITY => {
            fill(|(major, minor)| api.capability(gpu, major, minor))
                .map(|(major, minor)| major << 16 | minor)
        }
        // DCGM's numbers leave out NVML's retired exclusive-thread mode.
        DCGM_FI_DEV_GPU_COMPUTE_MODE => {
            fill(|mode| api.compute_mode(gpu, mode)).map(|mode: u32| mode.saturating_sub(1))
        }
        DCGM_FI_DEV_GPU_PERSISTENCE_MODE => fill(|mode| api.persistence(gpu, mode)),
        DCGM_FI_DEV_MIG_MODE => fill(|mode| api.mig_mode(gpu, mode, &mut 0)),
        DCGM_FI_DEV_MIG_MAX_SLICES => fill(|count| api.mig_capacity(gpu, count)),
        DCGM_FI_DEV_CC_MODE => fill(|state| api.confidential(state)).map(|[_, is_on, _]| is_on),
        DCGM_FI_DEV_INFOROM_CHECKSUM => fill(|sum| api.inforom_checksum(gpu, sum)),
        DCGM_FI_DEV_INFOROM_VALID => match api.validate_inforom(gpu) {
            Err(error) if error.code == NVML_ERROR_CORRUPTED_INFOROM => Ok(0),
            outcome => outcome.map(|()| 1),
        },
        DCGM_FI_DEV_GPM_SUPPORT => has_gpm(device).map(u32::from),
        DCGM_FI_DEV_SM_CLOCK => clock(NVML_CLOCK_SM),
        DCGM_FI_DEV_MEM_CLOCK => clock(NVML_CLOCK_MEM),
        DCGM_FI_DEV_VIDEO_CLOCK => clock(NVML_CLOCK_VIDEO),
        DCGM_FI_DEV_APP_SM_CLOCK => application_clock(NVML_CLOCK_GRAPHICS),
        DCGM_FI_DEV_APP_MEM_CLOCK => application_clock(NVML_CLOCK_MEM),
        DCGM_FI_DEV_MAX_SM_CLOCK => max_clock(NVML_CLOCK_SM),
        DCGM_FI_DEV_MAX_MEM_CLOCK => max_clock(NVML_CLOCK_MEM),
        DCGM_FI_DEV_MAX_VIDEO_CLOCK => max_clock(NVML_CLOCK_VIDEO),
        DCGM_FI_DEV_CLOCKS_AUTOBOOST_MODE => fill(|is_on| api.auto_boost(gpu, is_on, &mut 0)),
        DCGM_FI_DEV_GPU_TEMP_CELSIUS => temperature(device),
        DCGM_FI_DEV_MEMORY_MAX_OP_TEMP_CELSIUS => {
            fill(|celsius| api.threshold(gpu, NVML_TEMPERATURE_THRESHOLD_MEM_MAX, celsius))
        }
        DCGM_FI_DEV_GPU_MAX_OP_TEMP_CELSIUS => threshold(
            device,
            NVML_TEMPERATURE_THRESHOLD_GPU_MAX,
            NVML_FI_DEV_TEMPERATURE_GPU_MAX_TLIMIT,
        ),
        DCGM_FI_DEV_GPU_TEMP_SLOWDOWN_CELSIUS => threshold(
            device,
            NVML_TEMPERATURE_THRESHOLD_SLOWDOWN,
            NVML_FI_DEV_TEMPERATURE_SLOWDOWN_TLIMIT,
        ),
        DCGM_FI_DEV_GPU_TEMP_SHUTDOWN_CELSIUS => threshold(
            device,
            NVML_TEMPERATURE_THRESHOLD_SHUTDOWN,
            NVML_FI_DEV_TEMPERATURE_SHUTDOWN_TLIMIT,
        ),
        DCGM_FI_DEV_GPU_PSTATE => Some(fill(|state| api.pstate(gpu, state))?)
            .filter(|&state| state <= NVML_PSTATE_15)
            .ok_or(UNSUPPORTED),
        DCGM_FI_DEV_FAN_SPEED => fill(|percent| api.fan(gpu, percent)),
        DCGM_FI_DEV_PCIE_TX_THROUGHPUT => {
            fill(|rate| api.pcie_throughput(gpu, NVML_PCIE_UTIL_TX_BYTES, rate))
        }
        DCGM_FI_DEV_PCIE_RX_THROUGHPUT => {
            fill(|rate| api.pcie_throughput(gpu, NVML_PCIE_UTIL_RX_BYTES, rate))
        }
        DCGM_FI_DEV_PCIE_REPLAY_TOTAL => fill(|count| api.pcie_replays(gpu, count)),
        DCGM_FI_DEV_ENC_UTIL => fill(|percent| api.encoder(gpu, percent, &mut 0)),
        DCGM_FI_DEV_DEC_UTIL => fill(|percent| api.decoder(gpu, percent, &mut 0)),
        DCGM_FI_DEV_PCIE_MAX_LINK_GEN => fill(|generation| api.max_generation(gpu, generation)),
        DCGM_FI_DEV_PCIE_MAX_LINK_WIDTH => fill(|lanes| api.max_width(gpu, lanes)),
        DCGM_FI_DEV_PCIE_LINK_GEN => fill(|generation| api.generation(gpu, generation)),
        DCGM_FI_DEV_PCIE_LINK_WIDTH => fill(|lanes| api.width(gpu, lanes)),
        DCGM_FI_DEV_BANK_REMAP_AVAIL_MAX..=DCGM_FI_DEV_BANK_REMAP_AVAIL_NONE => {
            fill(|banks| api.spare_rows(gpu, banks))
                .map(|banks| banks[usize::from(field - DCGM_FI_DEV_BANK_REMAP_AVAIL_MAX)])
        }
        DCGM_FI_DEV_GPU_VIRTUAL_MODE => fill(|mode| api.virtualization(gpu, mode)),
        DCGM_FI_DEV_MEMORY_UNREPAIRABLE => fill(|flag| api.unrepairable(gpu, flag)),
        DCGM_FI_DEV_VGPU_LICENSE_STATUS => is_licensed(device).map(u32::from),
        _ => Err(UNSUPPORTED),
    }
}

fn peers(device: &Device) -> Result<u64> {
    let (api, mut mask) = (device.api(), 0);
    for index in 0..fill::<u32>(|count| api.device_count(count))?.min(u64::BITS) {
        let peer = fill(|peer| api.device(index, peer))?;
        if peer != device.handle {
            let status: u32 = fill(|status| {
                api.peer_access(device.handle, peer, NVML_P2P_CAPS_INDEX_NVLINK, status)
            })?;
            mask |= u64::from(status == NVML_P2P_STATUS_OK) << index;
        }
    }
    Ok(mask)
}

fn is_licensed(device: &Device) -> Result<bool> {
    let mut answer: ffi::Licences = [0; _];
    device.api().licences(device.handle, &mut answer)?;
    let [applies, count, features @ ..] = answer;
    let mut features = features.chunks(ffi::LICENCE_WORDS).take(count as usize);
    Ok(applies != 0
        && features
            .any(|feature| feature[0] == NVML_GRID_LICENSE_FEATURE_CODE_VGPU && feature[1] != 0))
}
