//! The calls into CUPTI, and its calls back.

use std::ffi::{CStr, c_char, c_void};
use std::ptr;
use std::sync::OnceLock;

use super::abi::*;
use super::{Record, buffers, launches};
use crate::guard::guarded;
use crate::sys::{self, Library};
use crate::totals::Work;
use crate::union::Interval;

type Handle = *mut c_void;
type OnCall = unsafe extern "C" fn(Handle, u32, u32, *const u8);
type OnRequest = unsafe extern "C" fn(*mut *mut u8, *mut usize, *mut usize);
type OnComplete = unsafe extern "C" fn(Handle, u32, *mut u8, usize, usize);

unsafe extern "C" {
    safe fn malloc(bytes: usize) -> *mut u8;
    fn free(block: *mut u8);
}

/// Each gives a `CUptiResult`. Those that are safe take no pointer that Rust does not check.
pub struct Cupti {
    get_version: extern "C" fn(&mut u32) -> u32,
    get_result_string: extern "C" fn(u32, &mut *const c_char) -> u32,
    subscribe: extern "C" fn(&mut Handle, OnCall, Handle) -> u32,
    unsubscribe: unsafe extern "C" fn(Handle) -> u32,
    enable_callback: unsafe extern "C" fn(u32, Handle, u32, u32) -> u32,
    register_callbacks: extern "C" fn(OnRequest, OnComplete) -> u32,
    /// From CUDA 11.6.
    register_clock: Option<extern "C" fn(extern "C" fn() -> u64) -> u32>,
    enable_activity: extern "C" fn(u32) -> u32,
    flush_all: extern "C" fn(u32) -> u32,
    next_record: unsafe extern "C" fn(*mut u8, usize, &mut *const u8) -> u32,
    dropped_records: unsafe extern "C" fn(Handle, u32, &mut usize) -> u32,
}

static CUPTI: OnceLock<Cupti> = OnceLock::new();

impl Cupti {
    pub fn bind(library: &Library) -> Result<&'static Self, String> {
        // SAFETY: the fields' types are those of the functions in CUPTI's headers.
        let cupti = unsafe {
            Self {
                get_version: library.function(c"cuptiGetVersion")?,
                get_result_string: library.function(c"cuptiGetResultString")?,
                subscribe: library.function(c"cuptiSubscribe")?,
                unsubscribe: library.function(c"cuptiUnsubscribe")?,
                enable_callback: library.function(c"cuptiEnableCallback")?,
                register_callbacks: library.function(c"cuptiActivityRegisterCallbacks")?,
                register_clock: library.function(c"cuptiActivityRegisterTimestampCallback").ok(),
                enable_activity: library.function(c"cuptiActivityEnable")?,
                flush_all: library.function(c"cuptiActivityFlushAll")?,
                next_record: library.function(c"cuptiActivityGetNextRecord")?,
                dropped_records: library.function(c"cuptiActivityGetNumDroppedRecords")?,
            }
        };
        Ok(CUPTI.get_or_init(|| cupti))
    }

    pub fn bound() -> Option<&'static Self> {
        CUPTI.get()
    }

    pub fn version(&self) -> u32 {
        let mut version = 0;
        (self.get_version)(&mut version);
        version
    }

    pub fn error_name(&self, result: u32) -> String {
        let mut text = ptr::null();
        if (self.get_result_string)(result, &mut text) != CUPTI_SUCCESS || text.is_null() {
            return format!("error {result}");
        }
        // SAFETY: CUPTI has given a static C string.
        unsafe { CStr::from_ptr(text) }.to_string_lossy().into()
    }

    /// Switches tracing on, for good. The error is a `CUptiResult`, and then nothing is on.
    pub fn trace(&self) -> Result<(), u32> {
        let mut subscriber = ptr::null_mut();
        // First, since it is what fails if another profiler has CUPTI.
        checked((self.subscribe)(&mut subscriber, on_call, ptr::null_mut()))?;
        // The default is the wall clock, which a robot may set while it runs.
        self.register_clock.map(|register| register(clock));
        let enabled = checked((self.register_callbacks)(on_request, on_complete))
            .and_then(|()| checked((self.enable_activity)(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL)));
        if enabled.is_err() {
            // SAFETY: the handle is the one that CUPTI has just given.
            unsafe { (self.unsubscribe)(subscriber) };
            return enabled;
        }
        // Until CUDA 12.4 Update 1, a graph with copies can crash a program that has graph records
        // on. Without them, each of a graph's kernels and copies has a record.
        if self.version() >= CUDA_12_5_VERSION {
            (self.enable_activity)(CUPTI_ACTIVITY_KIND_GRAPH_TRACE);
        }
        for kind in
            [CUPTI_ACTIVITY_KIND_MEMCPY, CUPTI_ACTIVITY_KIND_MEMCPY2, CUPTI_ACTIVITY_KIND_MEMSET]
        {
            (self.enable_activity)(kind);
        }
        let launches = LAUNCH_CALLS.iter().cloned().flatten();
        let calls = launches.map(|call| (CUPTI_CB_DOMAIN_DRIVER_API, call));
        for (domain, call) in calls.chain([(CUPTI_CB_DOMAIN_STATE, CUPTI_CBID_STATE_FATAL_ERROR)]) {
            // SAFETY: as above. A release that is older than the call gives an error.
            unsafe { (self.enable_callback)(1, subscriber, domain, call) };
        }
        Ok(())
    }

    /// Has CUPTI return the buffers whose records are all complete, or else every buffer.
    pub fn flush(&self, is_forced: bool) -> Result<(), u32> {
        checked((self.flush_all)(if is_forced { CUPTI_ACTIVITY_FLAG_FLUSH_FORCED } else { 0 }))
    }

    /// How many records have been dropped since this was last asked.
    pub fn take_dropped(&self) -> u64 {
        let mut dropped = 0;
        // SAFETY: no context means the global queue, which is the only one since CUDA 6.
        unsafe { (self.dropped_records)(ptr::null_mut(), 0, &mut dropped) };
        dropped as u64
    }
}

fn checked(result: u32) -> Result<(), u32> {
    if result == CUPTI_SUCCESS { Ok(()) } else { Err(result) }
}

extern "C" fn clock() -> u64 {
    sys::monotonic_clock()
}

/// # Safety
///
/// There must be a `T` at that offset.
#[inline]
unsafe fn field<T>(structure: *const u8, offset: usize) -> T {
    // SAFETY: the caller's promise.
    unsafe { structure.add(offset).cast::<T>().read_unaligned() }
}

/// Runs on the launching thread, before and after each launch, and once CUPTI has shut itself down.
unsafe extern "C" fn on_call(_: Handle, domain: u32, call: u32, data: *const u8) {
    // SAFETY: the data is a CUpti_CallbackData in the first domain, and a CUpti_StateData in the
    // second.
    unsafe {
        if domain == CUPTI_CB_DOMAIN_DRIVER_API
            && field::<u32>(data, CALLBACK_SITE) == CUPTI_API_ENTER
        {
            let correlation = field(data, CALLBACK_CORRELATION);
            guarded(|| launches::note(correlation));
        } else if (domain, call) == (CUPTI_CB_DOMAIN_STATE, CUPTI_CBID_STATE_FATAL_ERROR) {
            let result = field(data, STATE_RESULT);
            guarded(|| Cupti::bound().map(|cupti| super::give_up(cupti, result)));
        }
    }
}

unsafe extern "C" fn on_request(buffer: *mut *mut u8, bytes: *mut usize, max_records: *mut usize) {
    let size = guarded(buffers::reserve);
    let block = size.map_or(ptr::null_mut(), |size| malloc(size));
    if block.is_null() {
        buffers::release(size.unwrap_or(0), 0);
    }
    // SAFETY: CUPTI passes three places to write to. With no buffer, it drops and counts records.
    unsafe {
        (*buffer, *max_records) = (block, 0);
        *bytes = size.filter(|_| !block.is_null()).unwrap_or(0);
    }
}

unsafe extern "C" fn on_complete(_: Handle, _: u32, buffer: *mut u8, bytes: usize, used: usize) {
    if let Some(cupti) = Cupti::bound().filter(|_| !buffer.is_null()) {
        guarded(|| super::account(Records { cupti, buffer, used, cursor: ptr::null() }));
        buffers::release(bytes, used);
        // SAFETY: the buffer is from `on_request`, and CUPTI has done with it.
        unsafe { free(buffer) };
    }
}

/// The records of a buffer that CUPTI has completed. `None` stands for those that it cannot read.
struct Records {
    cupti: &'static Cupti,
    buffer: *mut u8,
    used: usize,
    cursor: *const u8,
}

impl Iterator for Records {
    type Item = Option<Record>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        while self.used > 0 {
            // SAFETY: the buffer is as CUPTI gave it, and the cursor as CUPTI left it.
            match unsafe { (self.cupti.next_record)(self.buffer, self.used, &mut self.cursor) } {
                CUPTI_SUCCESS => {}
                CUPTI_ERROR_MAX_LIMIT_REACHED => return None,
                _ => {
                    self.used = 0;
                    return Some(None);
                }
            }
            // SAFETY: the cursor is at a record, which begins with its kind.
            let (layout, work) = match unsafe { field(self.cursor, 0) } {
                CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL => (KERNEL, Work::Kernel),
                CUPTI_ACTIVITY_KIND_GRAPH_TRACE => (GRAPH, Work::Kernel),
                CUPTI_ACTIVITY_KIND_MEMCPY => (COPY, Work::Copy),
                CUPTI_ACTIVITY_KIND_MEMCPY2 => (PEER_COPY, Work::Copy),
                CUPTI_ACTIVITY_KIND_MEMSET => (MEMSET, Work::Copy),
                _ => continue,
            };
            // SAFETY: every version of a record of that kind has these fields.
            let record = unsafe {
                let (start, end) =
                    (field(self.cursor, layout.start), field(self.cursor, layout.end));
                let correlation = field(self.cursor, layout.correlation);
                Record { work, correlation, interval: Interval { start, end } }
            };
            return Some(Some(record));
        }
        None
    }
}
