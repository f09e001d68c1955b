//! libpfm4's C interface, loaded at run time.

use std::ffi::{CStr, CString, c_char, c_int, c_uint, c_void};
use std::ptr;

use perf_event_open_sys::bindings::perf_event_attr;

use crate::os::library;

const SONAME: &str = "libpfm.so.4";
/// `PFM_PLM0 | PFM_PLM3`: kernel and user, unless the event says otherwise.
const DEFAULT_LEVELS: c_int = 0x09;
const OS_NONE: c_int = 0;
const OS_PERF_EVENT_EXT: c_int = 2;
const ATTR_UMASK: c_int = 1;
/// Above `PFM_PMU_MAX`, which grows with each release.
const PMU_ID_LIMIT: c_int = 4096;

#[repr(C)]
struct PerfEncodeArg {
    attr: *mut perf_event_attr,
    fstr: *mut *mut c_char,
    size: usize,
    idx_cpu_flags_pad: [c_int; 4],
}

#[repr(C)]
struct RawEncodeArg {
    codes: *mut u64,
    fstr: *mut *mut c_char,
    size: usize,
    count: c_int,
    idx: c_int,
}

#[repr(C)]
struct PmuInfo {
    name: *const c_char,
    desc: *const c_char,
    size: usize,
    id_type_nevents: [c_int; 3],
    first_event: c_int,
    limits: [c_int; 3],
    /// Bit 0 is `is_present`.
    flags: c_uint,
}

/// `pfm_event_info_t` and `pfm_event_attr_info_t`, as far as they agree.
#[repr(C)]
struct ItemInfo {
    name: *const c_char,
    desc: *const c_char,
    equiv: *const c_char,
    size: usize,
    code: u64,
    /// An event's `pmu`, or an attribute's `type`.
    owner_or_type: c_int,
    unused: [c_int; 2],
    /// How many attributes an event has. An attribute's structure has no such field.
    nattrs: c_int,
    tail: [c_int; 2],
}

/// An event or one of its unit masks.
pub struct PfmItem {
    pub name: String,
    pub description: String,
}

/// The initialised library. It keeps global state, so the one value lives behind a mutex.
pub struct Pfm {
    encode: unsafe extern "C" fn(*const c_char, c_int, c_int, *mut c_void) -> c_int,
    strerror: unsafe extern "C" fn(c_int) -> *const c_char,
    pmu_info: unsafe extern "C" fn(c_int, *mut PmuInfo) -> c_int,
    event_info: unsafe extern "C" fn(c_int, c_int, *mut ItemInfo) -> c_int,
    attr_info: unsafe extern "C" fn(c_int, c_int, c_int, *mut ItemInfo) -> c_int,
    next_event: unsafe extern "C" fn(c_int) -> c_int,
}

impl Pfm {
    pub fn load() -> Result<Self, String> {
        let library = library::open(SONAME).map_err(|error| error.to_string())?;
        // SAFETY: each symbol is given its type from pfmlib.h, and the library is never unloaded.
        let loaded = unsafe {
            (|| {
                let status = library.get::<unsafe extern "C" fn() -> c_int>(b"pfm_initialize")?();
                let pfm = Self {
                    encode: *library.get(b"pfm_get_os_event_encoding")?,
                    strerror: *library.get(b"pfm_strerror")?,
                    pmu_info: *library.get(b"pfm_get_pmu_info")?,
                    event_info: *library.get(b"pfm_get_event_info")?,
                    attr_info: *library.get(b"pfm_get_event_attr_info")?,
                    next_event: *library.get(b"pfm_get_event_next")?,
                };
                Ok::<_, libloading::Error>((pfm, status))
            })()
        };
        let (pfm, status) = loaded.map_err(|error| format!("{SONAME} is unusable: {error}"))?;
        pfm.check(status).map(|()| pfm)
    }

    fn check(&self, status: c_int) -> Result<(), String> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: pfm_strerror returns a static string for any number.
        Err(format!("libpfm says: {}", unsafe { owned((self.strerror)(status)) }))
    }

    pub fn perf_attr(&self, name: &str) -> Result<perf_event_attr, String> {
        let name = CString::new(name).map_err(|error| error.to_string())?;
        let mut attr = perf_event_attr::default();
        let mut arg = PerfEncodeArg {
            attr: &raw mut attr,
            fstr: ptr::null_mut(),
            size: 0,
            idx_cpu_flags_pad: [0; 4],
        };
        // SAFETY: `arg` is the structure for this OS at its first size, which 0 asks for. With `attr.size`
        // 0 libpfm writes its own perf_event_attr, which is no longer than the current kernel's.
        self.check(unsafe {
            (self.encode)(name.as_ptr(), DEFAULT_LEVELS, OS_PERF_EVENT_EXT, (&raw mut arg).cast())
        })?;
        Ok(attr)
    }

    /// The values of the PMU's own registers: the control register, then any filters.
    pub fn registers(&self, name: &str) -> Result<Vec<u64>, String> {
        let name = CString::new(name).map_err(|error| error.to_string())?;
        let mut codes = [0; 8];
        let mut arg = RawEncodeArg {
            codes: codes.as_mut_ptr(),
            fstr: ptr::null_mut(),
            size: 0,
            count: 8,
            idx: 0,
        };
        // SAFETY: `arg` is the structure for this OS, and `count` is the length of `codes`.
        self.check(unsafe {
            (self.encode)(name.as_ptr(), DEFAULT_LEVELS, OS_NONE, (&raw mut arg).cast())
        })?;
        Ok(codes.into_iter().take(usize::try_from(arg.count).unwrap_or(0)).collect())
    }

    /// The detected PMUs, each with the index of its first event.
    pub fn present_pmus(&self) -> Vec<(String, c_int)> {
        // SAFETY: all zeros is a valid PmuInfo, whose size 0 asks for the first version. Any id may be
        // asked for, and on success the name is a static string.
        let present = |id| unsafe {
            let mut info: PmuInfo = std::mem::zeroed();
            ((self.pmu_info)(id, &raw mut info) == 0 && info.flags & 1 == 1)
                .then(|| (owned(info.name), info.first_event))
        };
        (0..PMU_ID_LIMIT).filter_map(present).collect()
    }

    /// A PMU's events, each with its unit masks.
    pub fn events(&self, first: c_int) -> Vec<(PfmItem, Vec<PfmItem>)> {
        /// Both structures, with room for an attribute's default value.
        #[repr(C)]
        struct PaddedInfo(ItemInfo, [u64; 2]);
        let mut events = Vec::new();
        let mut index = first;
        while index != -1 {
            // SAFETY: all zeros is valid, size 0 asks for the first version, which Padded holds; libpfm
            // checks the indexes, and on success the strings are static.
            unsafe {
                let entry = |info: &ItemInfo| PfmItem {
                    name: owned(info.name),
                    description: owned(info.desc),
                };
                let mut event: PaddedInfo = std::mem::zeroed();
                if (self.event_info)(index, OS_NONE, (&raw mut event).cast()) == 0 {
                    let masks = (0..event.0.nattrs).filter_map(|attr| {
                        let mut info: PaddedInfo = std::mem::zeroed();
                        let found =
                            (self.attr_info)(index, attr, OS_NONE, (&raw mut info).cast()) == 0;
                        (found && info.0.owner_or_type == ATTR_UMASK).then(|| entry(&info.0))
                    });
                    events.push((entry(&event.0), masks.collect()));
                }
                index = (self.next_event)(index);
            }
        }
        events
    }
}

/// # Safety
/// `text` is null or points to a C string.
unsafe fn owned(text: *const c_char) -> String {
    if text.is_null() {
        return String::new();
    }
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned()
}
