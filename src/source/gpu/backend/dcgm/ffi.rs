//! The part of libdcgm's C interface that we use, for versions 3 and 4.

use std::ffi::{CStr, c_void};
use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::sys::signal::Signal;

use super::abi::*;
use super::constants::*;
use crate::os::library::{self, Len, LoadError, bind};

#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
#[error("{call}: {} ({code})", self.meaning())]
pub struct Error {
    pub call: &'static str,
    pub code: i32,
}

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    /// Whether nothing more can be done on this connection.
    pub fn is_fatal(self) -> bool {
        matches!(
            self.code,
            DCGM_ST_UNINITIALIZED
                | DCGM_ST_TIMEOUT
                | DCGM_ST_CONNECTION_NOT_VALID
                | DCGM_ST_MAX_LIMIT
        )
    }

    /// Whether the hardware or this installation of DCGM simply lacks the feature.
    pub fn is_unsupported(self) -> bool {
        matches!(
            self.code,
            DCGM_ST_NOT_SUPPORTED
                | DCGM_ST_FUNCTION_NOT_FOUND
                | DCGM_ST_GPU_NOT_SUPPORTED
                | DCGM_ST_MODULE_NOT_LOADED
                | DCGM_ST_PROFILING_NOT_SUPPORTED
        )
    }

    pub fn is_forbidden(self) -> bool {
        matches!(self.code, DCGM_ST_NO_PERMISSION | DCGM_ST_REQUIRES_ROOT)
    }

    fn meaning(self) -> &'static str {
        match self.code {
            DCGM_ST_BADPARAM => "a parameter was refused",
            DCGM_ST_NOT_SUPPORTED | DCGM_ST_GPU_NOT_SUPPORTED | DCGM_ST_PROFILING_NOT_SUPPORTED => {
                "not supported"
            }
            DCGM_ST_INIT_ERROR => "the engine could not start",
            DCGM_ST_NVML_ERROR | DCGM_ST_NVML_NOT_LOADED => "NVML is missing or failed",
            DCGM_ST_TIMEOUT => "the engine did not answer in time",
            DCGM_ST_VER_MISMATCH | DCGM_ST_FUNCTION_NOT_FOUND => {
                "the library and the engine differ in version"
            }
            DCGM_ST_NO_PERMISSION | DCGM_ST_REQUIRES_ROOT => "the engine must run as root",
            DCGM_ST_GPU_IS_LOST => "the GPU is lost",
            DCGM_ST_CONNECTION_NOT_VALID => "the connection to the engine is gone",
            DCGM_ST_MAX_LIMIT => "the engine has no room for more groups",
            DCGM_ST_MODULE_NOT_LOADED => "the module for it is not loaded",
            DCGM_ST_IN_USE | DCGM_ST_PROFILING_LIBRARY_ERROR => {
                "another program has the profiling hardware"
            }
            DCGM_ST_PROFILING_MULTI_PASS => "these fields cannot be profiled together",
            _ => "failed",
        }
    }
}

/// A pointer to a terminated string that C only reads.
#[repr(transparent)]
pub struct CStrPointer<'a>(&'a u8);

impl<'a> From<&'a CStr> for CStrPointer<'a> {
    fn from(text: &'a CStr) -> Self {
        Self(&text.to_bytes_with_nul()[0])
    }
}

bind! { Api, Error, missing = DCGM_ST_FUNCTION_NOT_FOUND;
    init = dcgmInit();
    shutdown = dcgmShutdown();
    version = dcgmVersionInfo(info: &mut VersionInfo);
    start_embedded = dcgmStartEmbedded_v2(params: &mut StartParams);
    stop_embedded = dcgmStopEmbedded(engine: usize);
    connect = dcgmConnect_v2(address: CStrPointer, params: &mut ConnectParams, engine: &mut usize);
    disconnect = dcgmDisconnect(engine: usize);
    engine_version = dcgmHostengineVersionInfo(engine: usize, info: &mut VersionInfo);

    // This call is not told the length of the list. No release so far writes more than 32 ids.
    gpus = dcgmGetAllDevices(engine: usize, ids: &mut [u32; MAX_ENTITIES], count: &mut Len<MAX_ENTITIES>);
    gpu_status = dcgmGetGpuStatus(engine: usize, gpu: u32, status: &mut u32);
    entities = dcgmGetEntityGroupEntities(engine: usize, group: u32, ids: &mut [u32; MAX_ENTITIES], count: &mut Len<MAX_ENTITIES>, flags: u32);
    mig_hierarchy = dcgmGetGpuInstanceHierarchy(engine: usize, hierarchy: &mut MigHierarchy);
    links = dcgmGetNvLinkLinkStatus(engine: usize, links: &mut RoomyAnswer);
    topology = dcgmGetDeviceTopology(engine: usize, gpu: u32, topology: &mut RoomyAnswer);

    new_group = dcgmGroupCreate(engine: usize, kind: u32, name: CStrPointer, group: &mut usize);
    add_to_group = dcgmGroupAddEntity(engine: usize, group: usize, entity_group: u32, id: u32);
    free_group = dcgmGroupDestroy(engine: usize, group: usize);
    new_field_group = dcgmFieldGroupCreate(engine: usize, count: Len<MAX_FIELDS>, ids: &mut [u16; MAX_FIELDS], name: CStrPointer, fields: &mut usize);
    free_field_group = dcgmFieldGroupDestroy(engine: usize, fields: usize);
    watch = dcgmWatchFields(engine: usize, group: usize, fields: usize, period_us: i64, keep_seconds: f64, keep_samples: i32);
    unwatch = dcgmUnwatchFields(engine: usize, group: usize, fields: usize);
    update = dcgmUpdateAllFields(engine: usize, wait: i32);

    metric_groups = dcgmProfGetSupportedMetricGroups(engine: usize, groups: &mut MetricGroups);
    pause = dcgmProfPause(engine: usize);
    resume = dcgmProfResume(engine: usize);
    set_health = dcgmHealthSet_v2(engine: usize, params: &mut HealthParams);
    check_health = dcgmHealthCheck(engine: usize, group: usize, health: &mut RoomyAnswer);
    memory_usage = dcgmIntrospectGetHostengineMemoryUsage(engine: usize, usage: &mut MemoryUsage, wait: i32);
    cpu_usage = dcgmIntrospectGetHostengineCpuUtilization(engine: usize, usage: &mut CpuUsage, wait: i32);
}

type GetLatestValues = unsafe extern "C" fn(
    usize,
    *const EntityPair,
    u32,
    *const u16,
    u32,
    u32,
    *mut DcgmFieldValue,
) -> i32;
type OnValues = unsafe extern "C" fn(u32, u32, *const PastValue, i32, *mut c_void) -> i32;
type GetValuesSince =
    unsafe extern "C" fn(usize, usize, usize, i64, *mut i64, OnValues, *mut c_void) -> i32;
type FieldById = extern "C" fn(u16) -> *const c_void;

/// An entity, the stamp of one of its past values, and the value.
pub type FieldHistory = Vec<(EntityPair, i64, i64)>;

/// The flags of `dcgmEntitiesGetLatestValues`.
#[derive(Clone, Copy)]
#[repr(u32)]
pub enum ReadFrom {
    Cache = 0,
    Driver = DCGM_FV_FLAG_LIVE_DATA,
}

pub struct DcgmLibrary {
    pub api: Api,
    latest: GetLatestValues,
    since: GetValuesSince,
    field_by_id: FieldById,
}

impl DcgmLibrary {
    pub fn load(name: &str) -> std::result::Result<Self, LoadError> {
        let library = library::open(name)?;
        let lacking = |cause: libloading::Error| LoadError::Unusable(cause.to_string());
        // SAFETY: the signatures follow the library's header, and it is never unloaded.
        unsafe {
            Ok(Self {
                api: Api::bind(library),
                latest: *library.get(b"dcgmEntitiesGetLatestValues").map_err(lacking)?,
                since: *library.get(b"dcgmGetValuesSince_v2").map_err(lacking)?,
                field_by_id: *library.get(b"DcgmFieldGetById").map_err(lacking)?,
            })
        }
    }

    pub fn knows(&self, field: u16) -> bool {
        !(self.field_by_id)(field).is_null()
    }

    /// Reads each field of each entity into `buffer`.
    pub fn latest<'a>(
        &self,
        engine: usize,
        entities: &[EntityPair],
        fields: &[u16],
        from: ReadFrom,
        buffer: &'a mut Vec<DcgmFieldValue>,
    ) -> Result<&'a [DcgmFieldValue]> {
        let count = entities.len() * fields.len();
        if buffer.len() < count {
            buffer.reserve_exact(count - buffer.len());
            buffer.resize(count, DcgmFieldValue::EMPTY);
        }
        // SAFETY: the lists are as long as we say and only read, and the buffer holds a value
        // for each pair of their members.
        let code = unsafe {
            (self.latest)(
                engine,
                entities.as_ptr(),
                entities.len() as u32,
                fields.as_ptr(),
                fields.len() as u32,
                from as u32,
                buffer.as_mut_ptr(),
            )
        };
        checked("dcgmEntitiesGetLatestValues", code).map(|()| &buffer[..count])
    }

    /// The values of a group of integer fields from `since` on.
    pub fn history(
        &self,
        engine: usize,
        group: usize,
        fields: usize,
        since: i64,
    ) -> Result<FieldHistory> {
        unsafe extern "C" fn collect(
            group: u32,
            id: u32,
            values: *const PastValue,
            count: i32,
            history: *mut c_void,
        ) -> i32 {
            for index in 0..usize::try_from(count).unwrap_or(0) {
                // SAFETY: DCGM passes `count` values, and our own pointer back.
                let (past, history) =
                    unsafe { (&*values.add(index), &mut *history.cast::<FieldHistory>()) };
                if past.status == DCGM_ST_OK {
                    history.push((EntityPair { group, id }, past.stamp, past.value));
                }
            }
            0
        }

        let (mut history, mut next) = (FieldHistory::new(), 0);
        let context = (&raw mut history).cast();
        // SAFETY: `collect` only runs during this call, on this thread.
        let code =
            unsafe { (self.since)(engine, group, fields, since, &mut next, collect, context) };
        checked("dcgmGetValuesSince_v2", code).map(|()| history)
    }
}

fn checked(call: &'static str, code: i32) -> Result<()> {
    if code == DCGM_ST_OK { Ok(()) } else { Err(Error { call, code }) }
}

/// Has the kernel kill the child when the thread that starts it ends, however that comes about.
pub fn tie_to_this_thread(command: &mut Command) {
    let parent = nix::unistd::getpid();
    let tie = move || {
        nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
        // We may have died before that took effect.
        if nix::unistd::getppid() == parent { Ok(()) } else { Err(io::ErrorKind::NotFound.into()) }
    };
    // SAFETY: the closure makes two system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(tie) };
}
