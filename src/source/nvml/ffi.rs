//! The part of NVML's C interface that we use.

use std::mem::size_of;

use super::constants::*;
use crate::os::library::{self, Len, LoadError, bind};

#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
#[error("{call}: {} ({code})", self.meaning())]
pub struct Error {
    pub call: &'static str,
    pub code: i32,
}

/// For what we cannot ask NVML at all.
pub const UNSUPPORTED: Error = Error { call: "", code: NVML_ERROR_NOT_SUPPORTED };

impl Error {
    /// Whether asking again would be of no use.
    pub fn is_unsupported(self) -> bool {
        matches!(
            self.code,
            NVML_ERROR_INVALID_ARGUMENT
                | NVML_ERROR_NOT_SUPPORTED
                | NVML_ERROR_FUNCTION_NOT_FOUND
                | NVML_ERROR_ARGUMENT_VERSION_MISMATCH
                | NVML_ERROR_DEPRECATED
        )
    }

    /// Whether the library lacks the call, or no longer has it do anything.
    pub fn is_withdrawn(self) -> bool {
        matches!(self.code, NVML_ERROR_FUNCTION_NOT_FOUND | NVML_ERROR_DEPRECATED)
    }

    pub fn is_lost(self) -> bool {
        self.code == NVML_ERROR_GPU_IS_LOST
    }

    /// Whether the GPU's firmware has crashed, or has timed out too often.
    pub fn needs_reset(self) -> bool {
        self.code == NVML_ERROR_RESET_REQUIRED
    }

    pub fn is_forbidden(self) -> bool {
        self.code == NVML_ERROR_NO_PERMISSION
    }

    fn meaning(self) -> &'static str {
        match self.code {
            NVML_ERROR_NOT_SUPPORTED => "not supported",
            NVML_ERROR_NO_PERMISSION => "no permission",
            NVML_ERROR_DRIVER_NOT_LOADED => "the driver is not loaded",
            NVML_ERROR_TIMEOUT => "timed out",
            NVML_ERROR_FUNCTION_NOT_FOUND => "the library lacks this function",
            NVML_ERROR_GPU_IS_LOST => "the GPU has fallen off the bus",
            NVML_ERROR_RESET_REQUIRED => "the GPU needs a reset",
            NVML_ERROR_OPERATING_SYSTEM => "blocked by the operating system",
            NVML_ERROR_LIB_RM_VERSION_MISMATCH => "library and driver differ in version",
            _ => "failed",
        }
    }
}

/// A pointer that only NVML makes and follows.
#[repr(transparent)]
#[derive(Clone, Copy, Default, PartialEq)]
pub struct NvmlHandle(usize);

pub const fn version<T>(number: u32) -> u32 {
    size_of::<T>() as u32 | number << 24
}

pub const TEXT: usize = 96;
pub type TextBuffer = [u8; TEXT];
pub const MAX_PROCESSES: usize = 1024;
pub const MAX_PROCESS_SAMPLES: usize = 4096;
/// An H100's ring has 71 samples, and older GPUs' up to 120.
pub const MAX_LOAD_SAMPLES: usize = 256;
pub const MAX_FIELDS: usize = 64;
pub const MASK_WORDS: usize = 16;

#[repr(C)]
#[derive(Default)]
pub struct PciInfo {
    legacy_bus_id: [u8; 16],
    address: [u32; 3],
    pub device_id: u32,
    pub subsystem_id: u32,
    pub bus_id: [u8; 32],
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct MemoryInfo {
    pub version: u32,
    pub total: u64,
    pub reserved: u64,
    pub free: u64,
    pub used: u64,
}

/// Also the first version of the memory's figures, in which `used` includes the reserved.
#[repr(C)]
#[derive(Default)]
pub struct Bar1Memory {
    pub total: u64,
    pub free: u64,
    pub used: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct ProcessInfo {
    pub pid: u32,
    pub memory: u64,
    pub gpu_instance: u32,
    pub compute_instance: u32,
}

/// A process's loads in percent, at a time in microseconds of the GPU's clock.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct ProcessSample {
    pub pid: u32,
    pub timestamp: u64,
    pub sm: u32,
    pub memory: u32,
    pub encoder: u32,
    pub decoder: u32,
}

/// `nvmlSample_t`, as it is when it holds an unsigned integer.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct RingSample {
    pub timestamp: u64,
    pub value: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct NvmlFieldValue {
    pub field: u32,
    pub scope: u32,
    pub times: [i64; 2],
    pub kind: u32,
    pub status: i32,
    pub bytes: [u8; 8],
}

#[repr(C)]
#[derive(Default)]
pub struct EventData {
    pub device: NvmlHandle,
    pub kind: u64,
    pub data: u64,
    instances: [u32; 2],
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct GpmMetric {
    pub id: u32,
    pub status: i32,
    pub value: f64,
    names: [usize; 3],
}

#[repr(C)]
pub struct GpmQuery {
    pub version: u32,
    pub count: Len<1>,
    pub samples: [NvmlHandle; 2],
    /// As long as in the header of CUDA 13.3, should a library touch more than `count`.
    pub metrics: [GpmMetric; 333],
}

#[repr(C)]
#[derive(Default)]
pub struct FabricInfo {
    pub version: u32,
    pub cluster: [u8; 16],
    pub status: i32,
    pub clique: u32,
    pub state: u8,
    pub health: u32,
    pub summary: u8,
}

#[repr(C)]
#[derive(Default)]
pub struct PlatformInfo {
    pub version: u32,
    pub guid: [u8; 16],
    pub serial: [u8; 16],
    /// Slot, tray, host, peer type and module.
    pub place: [u8; 5],
}

/// Whether licensing applies, a count, and three features that each begin with their code and state.
pub type Licences = [u32; 2 + 3 * LICENCE_WORDS];
pub const LICENCE_WORDS: usize = 71;

const _: () = assert!(size_of::<PciInfo>() == 68 && size_of::<MemoryInfo>() == 40);
const _: () = assert!(size_of::<ProcessInfo>() == 24 && size_of::<ProcessSample>() == 32);
const _: () = assert!(size_of::<NvmlFieldValue>() == 40 && size_of::<EventData>() == 32);
const _: () = assert!(size_of::<GpmMetric>() == 40 && size_of::<GpmQuery>() == 13344);
const _: () = assert!(size_of::<Licences>() == 860 && size_of::<RingSample>() == 16);
const _: () = assert!(size_of::<Bar1Memory>() == 24);
const _: () = assert!(size_of::<FabricInfo>() == 40 && size_of::<PlatformInfo>() == 44);

impl Api {
    pub fn load(name: &str) -> Result<Self, LoadError> {
        library::open(name).map(Self::bind)
    }
}

bind! { Api, Error, missing = NVML_ERROR_FUNCTION_NOT_FOUND;
    init = nvmlInit_v2();
    shutdown = nvmlShutdown();
    driver_version = nvmlSystemGetDriverVersion(text: &mut TextBuffer, length: Len<TEXT>);
    nvml_version = nvmlSystemGetNVMLVersion(text: &mut TextBuffer, length: Len<TEXT>);
    cuda_version = nvmlSystemGetCudaDriverVersion(version: &mut u32);
    confidential = nvmlSystemGetConfComputeState(state: &mut [u32; 3]);
    device_count = nvmlDeviceGetCount_v2(count: &mut u32);
    device = nvmlDeviceGetHandleByIndex_v2(index: u32, device: &mut NvmlHandle);

    name = nvmlDeviceGetName(device: NvmlHandle, text: &mut TextBuffer, length: Len<TEXT>);
    uuid = nvmlDeviceGetUUID(device: NvmlHandle, text: &mut TextBuffer, length: Len<TEXT>);
    serial = nvmlDeviceGetSerial(device: NvmlHandle, text: &mut TextBuffer, length: Len<TEXT>);
    vbios = nvmlDeviceGetVbiosVersion(device: NvmlHandle, text: &mut TextBuffer, length: Len<TEXT>);
    inforom_image = nvmlDeviceGetInforomImageVersion(device: NvmlHandle, text: &mut TextBuffer, length: Len<TEXT>);
    inforom = nvmlDeviceGetInforomVersion(device: NvmlHandle, object: u32, text: &mut TextBuffer, length: Len<TEXT>);
    inforom_checksum = nvmlDeviceGetInforomConfigurationChecksum(device: NvmlHandle, sum: &mut u32);
    validate_inforom = nvmlDeviceValidateInforom(device: NvmlHandle);
    brand = nvmlDeviceGetBrand(device: NvmlHandle, brand: &mut u32);
    index = nvmlDeviceGetIndex(device: NvmlHandle, index: &mut u32);
    minor = nvmlDeviceGetMinorNumber(device: NvmlHandle, minor: &mut u32);
    pci = nvmlDeviceGetPciInfo_v3(device: NvmlHandle, info: &mut PciInfo);
    capability = nvmlDeviceGetCudaComputeCapability(device: NvmlHandle, major: &mut u32, minor: &mut u32);
    compute_mode = nvmlDeviceGetComputeMode(device: NvmlHandle, mode: &mut u32);
    persistence = nvmlDeviceGetPersistenceMode(device: NvmlHandle, mode: &mut u32);
    virtualization = nvmlDeviceGetVirtualizationMode(device: NvmlHandle, mode: &mut u32);
    licences = nvmlDeviceGetGridLicensableFeatures_v4(device: NvmlHandle, licences: &mut Licences);

    clock = nvmlDeviceGetClockInfo(device: NvmlHandle, clock: u32, megahertz: &mut u32);
    max_clock = nvmlDeviceGetMaxClockInfo(device: NvmlHandle, clock: u32, megahertz: &mut u32);
    application_clock = nvmlDeviceGetApplicationsClock(device: NvmlHandle, clock: u32, megahertz: &mut u32);
    clock_by_id = nvmlDeviceGetClock(device: NvmlHandle, clock: u32, id: u32, megahertz: &mut u32);
    auto_boost = nvmlDeviceGetAutoBoostedClocksEnabled(device: NvmlHandle, now: &mut u32, default: &mut u32);
    throttle_reasons = nvmlDeviceGetCurrentClocksThrottleReasons(device: NvmlHandle, bits: &mut u64);
    clock_event_reasons = nvmlDeviceGetCurrentClocksEventReasons(device: NvmlHandle, bits: &mut u64);
    pstate = nvmlDeviceGetPerformanceState(device: NvmlHandle, state: &mut u32);
    temperature = nvmlDeviceGetTemperature(device: NvmlHandle, sensor: u32, celsius: &mut u32);
    versioned_temperature = nvmlDeviceGetTemperatureV(device: NvmlHandle, version_sensor_and_celsius: &mut [u32; 3]);
    threshold = nvmlDeviceGetTemperatureThreshold(device: NvmlHandle, which: u32, celsius: &mut u32);
    margin = nvmlDeviceGetMarginTemperature(device: NvmlHandle, version_and_celsius: &mut [u32; 2]);
    fan = nvmlDeviceGetFanSpeed(device: NvmlHandle, percent: &mut u32);
    power = nvmlDeviceGetPowerUsage(device: NvmlHandle, milliwatts: &mut u32);
    power_limit = nvmlDeviceGetPowerManagementLimit(device: NvmlHandle, milliwatts: &mut u32);
    power_range = nvmlDeviceGetPowerManagementLimitConstraints(device: NvmlHandle, min: &mut u32, max: &mut u32);
    default_limit = nvmlDeviceGetPowerManagementDefaultLimit(device: NvmlHandle, milliwatts: &mut u32);
    enforced_limit = nvmlDeviceGetEnforcedPowerLimit(device: NvmlHandle, milliwatts: &mut u32);

    utilization = nvmlDeviceGetUtilizationRates(device: NvmlHandle, gpu_and_memory: &mut [u32; 2]);
    ring = nvmlDeviceGetSamples(device: NvmlHandle, kind: u32, since: u64, value_kind: &mut u32, count: &mut Len<MAX_LOAD_SAMPLES>, list: &mut [RingSample; MAX_LOAD_SAMPLES]);
    encoder = nvmlDeviceGetEncoderUtilization(device: NvmlHandle, percent: &mut u32, period: &mut u32);
    decoder = nvmlDeviceGetDecoderUtilization(device: NvmlHandle, percent: &mut u32, period: &mut u32);
    memory = nvmlDeviceGetMemoryInfo_v2(device: NvmlHandle, memory: &mut MemoryInfo);
    memory_v1 = nvmlDeviceGetMemoryInfo(device: NvmlHandle, memory: &mut Bar1Memory);
    bar1 = nvmlDeviceGetBAR1MemoryInfo(device: NvmlHandle, memory: &mut Bar1Memory);
    memory_errors = nvmlDeviceGetMemoryErrorCounter(device: NvmlHandle, kind: u32, span: u32, place: u32, count: &mut u64);
    unrepairable = nvmlDeviceGetUnrepairableMemoryFlag_v1(device: NvmlHandle, flag: &mut u32);
    spare_rows = nvmlDeviceGetRowRemapperHistogram(device: NvmlHandle, banks: &mut [u32; 5]);
    field = nvmlDeviceGetFieldValues(device: NvmlHandle, count: Len<1>, value: &mut NvmlFieldValue);
    fields = nvmlDeviceGetFieldValues(device: NvmlHandle, count: Len<MAX_FIELDS>, values: &mut [NvmlFieldValue; MAX_FIELDS]);

    pcie_throughput = nvmlDeviceGetPcieThroughput(device: NvmlHandle, direction: u32, kib: &mut u32);
    pcie_replays = nvmlDeviceGetPcieReplayCounter(device: NvmlHandle, count: &mut u32);
    max_generation = nvmlDeviceGetMaxPcieLinkGeneration(device: NvmlHandle, generation: &mut u32);
    max_width = nvmlDeviceGetMaxPcieLinkWidth(device: NvmlHandle, lanes: &mut u32);
    generation = nvmlDeviceGetCurrPcieLinkGeneration(device: NvmlHandle, generation: &mut u32);
    width = nvmlDeviceGetCurrPcieLinkWidth(device: NvmlHandle, lanes: &mut u32);
    link_state = nvmlDeviceGetNvLinkState(device: NvmlHandle, link: u32, is_active: &mut u32);
    link_errors = nvmlDeviceGetNvLinkErrorCounter(device: NvmlHandle, link: u32, which: u32, count: &mut u64);
    link_remote = nvmlDeviceGetNvLinkRemotePciInfo_v2(device: NvmlHandle, link: u32, info: &mut PciInfo);
    link_remote_kind = nvmlDeviceGetNvLinkRemoteDeviceType(device: NvmlHandle, link: u32, kind: &mut u32);
    fabric = nvmlDeviceGetGpuFabricInfoV(device: NvmlHandle, fabric: &mut FabricInfo);
    platform = nvmlDeviceGetPlatformInfo(device: NvmlHandle, platform: &mut PlatformInfo);
    peer_access = nvmlDeviceGetP2PStatus(first: NvmlHandle, second: NvmlHandle, kind: u32, status: &mut u32);
    ancestor = nvmlDeviceGetTopologyCommonAncestor(first: NvmlHandle, second: NvmlHandle, level: &mut u32);
    cpu_affinity = nvmlDeviceGetCpuAffinity(device: NvmlHandle, words: Len<MASK_WORDS>, mask: &mut [u64; MASK_WORDS]);
    memory_affinity = nvmlDeviceGetMemoryAffinity(device: NvmlHandle, words: Len<MASK_WORDS>, mask: &mut [u64; MASK_WORDS], scope: u32);

    mig_mode = nvmlDeviceGetMigMode(device: NvmlHandle, now: &mut u32, next: &mut u32);
    mig_capacity = nvmlDeviceGetMaxMigDeviceCount(device: NvmlHandle, count: &mut u32);
    mig_device = nvmlDeviceGetMigDeviceHandleByIndex(device: NvmlHandle, index: u32, mig: &mut NvmlHandle);
    gpu_instance = nvmlDeviceGetGpuInstanceId(mig: NvmlHandle, id: &mut u32);
    compute_instance = nvmlDeviceGetComputeInstanceId(mig: NvmlHandle, id: &mut u32);

    compute_processes = nvmlDeviceGetComputeRunningProcesses_v2(device: NvmlHandle, count: &mut Len<MAX_PROCESSES>, list: &mut [ProcessInfo; MAX_PROCESSES]);
    graphics_processes = nvmlDeviceGetGraphicsRunningProcesses_v2(device: NvmlHandle, count: &mut Len<MAX_PROCESSES>, list: &mut [ProcessInfo; MAX_PROCESSES]);
    mps_processes = nvmlDeviceGetMPSComputeRunningProcesses_v2(device: NvmlHandle, count: &mut Len<MAX_PROCESSES>, list: &mut [ProcessInfo; MAX_PROCESSES]);
    compute_processes_v3 = nvmlDeviceGetComputeRunningProcesses_v3(device: NvmlHandle, count: &mut Len<MAX_PROCESSES>, list: &mut [ProcessInfo; MAX_PROCESSES]);
    graphics_processes_v3 = nvmlDeviceGetGraphicsRunningProcesses_v3(device: NvmlHandle, count: &mut Len<MAX_PROCESSES>, list: &mut [ProcessInfo; MAX_PROCESSES]);
    mps_processes_v3 = nvmlDeviceGetMPSComputeRunningProcesses_v3(device: NvmlHandle, count: &mut Len<MAX_PROCESSES>, list: &mut [ProcessInfo; MAX_PROCESSES]);
    process_samples = nvmlDeviceGetProcessUtilization(device: NvmlHandle, list: &mut [ProcessSample; MAX_PROCESS_SAMPLES], count: &mut Len<MAX_PROCESS_SAMPLES>, since: u64);

    new_event_set = nvmlEventSetCreate(set: &mut NvmlHandle);
    free_event_set = nvmlEventSetFree(set: NvmlHandle);
    subscribe = nvmlDeviceRegisterEvents(device: NvmlHandle, kinds: u64, set: NvmlHandle);
    next_event = nvmlEventSetWait_v2(set: NvmlHandle, event: &mut EventData, timeout_ms: u32);

    gpm_support = nvmlGpmQueryDeviceSupport(device: NvmlHandle, version_and_answer: &mut [u32; 2]);
    new_gpm_sample = nvmlGpmSampleAlloc(sample: &mut NvmlHandle);
    free_gpm_sample = nvmlGpmSampleFree(sample: NvmlHandle);
    gpm_sample = nvmlGpmSampleGet(device: NvmlHandle, sample: NvmlHandle);
    gpm_mig_sample = nvmlGpmMigSampleGet(device: NvmlHandle, gpu_instance: u32, sample: NvmlHandle);
    gpm_metrics = nvmlGpmMetricsGet(query: &mut GpmQuery);
}
