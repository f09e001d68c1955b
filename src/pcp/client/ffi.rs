//! libpcp's client calls, in both of its sonames.
//!
//! PCP 7 kept the plain names and changed their times from microseconds to nanoseconds. The
//! structures keep their layout, and no time is read here.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::marker::PhantomData;
use std::sync::OnceLock;
use std::{ptr, slice};

use libloading::Library;
use rustc_hash::FxHashMap;

use super::constants::*;
use super::{LabelMap, MetricInfo, PcpError};
use crate::metric::Value;
use crate::os::library::c_text;

const SONAMES: [&str; 2] = ["libpcp.so.4", "libpcp.so.3"];

const PM_CONTEXT_HOST: c_int = 1;
const PM_ERR_NAME: c_int = -12357;

#[repr(C)]
#[derive(Default)]
struct CDesc {
    id: u32,
    ty: c_int,
    indom: u32,
    semantics: c_int,
    units: u32,
}

#[repr(C)]
struct CResult {
    /// A `timeval` or a `timespec`.
    time: [i64; 2],
    count: c_int,
    sets: [*const CValueSet; 0],
}

#[repr(C)]
struct CValueSet {
    id: u32,
    /// Negative for an error, and then the set ends here.
    count: c_int,
    format: c_int,
    values: [CValue; 0],
}

#[repr(C)]
struct CValue {
    instance: u32,
    content: CValueContent,
}

#[repr(C)]
union CValueContent {
    block: *const u32,
    in_place: u32,
}

#[repr(C)]
struct CLabelSet {
    instance: u32,
    count: c_int,
    json: *const u8,
    json_length: u16,
    flags: u16,
    labels: *const c_void,
    hash: *const c_void,
}

macro_rules! functions {
    ($($field:ident = $symbol:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        struct Libpcp {
            $($field: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl Libpcp {
            fn bind(from: &'static Library) -> Result<Self, String> {
                Ok(Self {
                    // SAFETY: the signatures follow pmapi.h, and the library is never unloaded.
                    $($field: *unsafe { from.get(stringify!($symbol).as_bytes()) }
                        .map_err(|cause| cause.to_string())?,)*
                })
            }
        }
    };
}

functions! {
    new_context = pmNewContext(c_int, *const c_char) -> c_int;
    use_context = pmUseContext(c_int) -> c_int;
    reconnect = pmReconnectContext(c_int) -> c_int;
    destroy_context = pmDestroyContext(c_int) -> c_int;
    error_text = pmErrStr_r(c_int, *mut u8, c_int) -> *const c_char;
    traverse = pmTraversePMNS_r(*const c_char, extern "C" fn(*const c_char, *mut c_void), *mut c_void) -> c_int;
    look_up_name = pmLookupName(c_int, *const *const c_char, *mut u32) -> c_int;
    look_up_desc = pmLookupDesc(u32, *mut CDesc) -> c_int;
    instances = pmGetInDom(u32, *mut *mut u32, *mut *mut *const c_char) -> c_int;
    item_labels = pmGetItemLabels(u32, *mut *mut CLabelSet) -> c_int;
    instance_labels = pmGetInstancesLabels(u32, *mut *mut CLabelSet) -> c_int;
    free_labels = pmFreeLabelSets(*mut CLabelSet, c_int);
    fetch = pmFetch(c_int, *const u32, *mut *mut CResult) -> c_int;
    free_result = pmFreeResult(*mut CResult);
}

impl Libpcp {
    fn get() -> Result<&'static Self, PcpError> {
        static LOADED: OnceLock<Result<Libpcp, String>> = OnceLock::new();
        let load = || {
            let mut causes = Vec::new();
            for soname in SONAMES {
                // SAFETY: this is the library that the loader would link any PCP client with.
                match unsafe { Library::new(soname) } {
                    Ok(library) => {
                        return Self::bind(Box::leak(library.into()));
                    }
                    Err(cause) => causes.push(cause.to_string()),
                }
            }
            Err(causes.join("; "))
        };
        LOADED.get_or_init(load).as_ref().map_err(|cause| PcpError::NoLibrary(cause.clone()))
    }

    fn check(&self, status: c_int) -> Result<usize, PcpError> {
        usize::try_from(status).map_err(|_| {
            let mut text = [0; 256];
            // SAFETY: it writes no more than the length that it is given.
            unsafe { (self.error_text)(status, text.as_mut_ptr(), text.len() as c_int) };
            PcpError::Failed(c_text(&text))
        })
    }
}

fn c_string(text: &[u8]) -> Result<CString, PcpError> {
    CString::new(text).map_err(|_| PcpError::Failed("a name holds a NUL byte".into()))
}

/// A connection to a pmcd.
pub struct PcpContext {
    pcp: &'static Libpcp,
    handle: c_int,
    /// libpcp keeps the current context for each thread.
    not_send: PhantomData<*const ()>,
}

impl PcpContext {
    /// `host` is as for `pminfo -h`: `local:` is this machine's pmcd.
    pub fn host(host: &str) -> Result<Self, PcpError> {
        let (pcp, name) = (Libpcp::get()?, c_string(host.as_bytes())?);
        // SAFETY: the name is terminated, and is copied.
        let handle = unsafe { (pcp.new_context)(PM_CONTEXT_HOST, name.as_ptr()) };
        pcp.check(handle).map(|_| Self { pcp, handle, not_send: PhantomData })
    }

    /// The library, with this as its current context.
    fn current(&self) -> &'static Libpcp {
        // SAFETY: the handle is open, so this cannot fail.
        unsafe { (self.pcp.use_context)(self.handle) };
        self.pcp
    }

    /// After pmcd has gone and come back.
    pub fn reconnect(&self) -> Result<(), PcpError> {
        // SAFETY: the handle is open.
        self.pcp.check(unsafe { (self.pcp.reconnect)(self.handle) }).map(drop)
    }

    /// The metrics at and below a name: none, if it is unknown.
    pub fn names(&self, subtree: &str) -> Result<Vec<String>, PcpError> {
        extern "C" fn add(name: *const c_char, names: *mut c_void) {
            // SAFETY: libpcp passes a terminated name, and the vector that it was given below.
            let (name, names) = unsafe { (CStr::from_ptr(name), &mut *names.cast::<Vec<_>>()) };
            names.push(name.to_string_lossy().into_owned());
        }
        let (pcp, subtree) = (self.current(), c_string(subtree.as_bytes())?);
        let mut names: Vec<String> = Vec::new();
        // SAFETY: the name is terminated, and the vector outlives the call.
        match unsafe { (pcp.traverse)(subtree.as_ptr(), add, (&raw mut names).cast()) } {
            PM_ERR_NAME => Ok(names),
            status => pcp.check(status).map(|_| names),
        }
    }

    pub fn describe(&self, name: &str) -> Result<MetricInfo, PcpError> {
        let (pcp, name) = (self.current(), c_string(name.as_bytes())?);
        let (mut id, mut desc) = (0, CDesc::default());
        // SAFETY: there is one terminated name, and room for one PMID.
        pcp.check(unsafe { (pcp.look_up_name)(1, &name.as_ptr(), &mut id) })?;
        // SAFETY: there is room for one descriptor.
        pcp.check(unsafe { (pcp.look_up_desc)(id, &mut desc) })?;
        Ok(MetricInfo::new(id, desc.ty, desc.indom, desc.semantics, desc.units))
    }

    /// Ids and names.
    pub fn instances(&self, indom: u32) -> Result<Vec<(u32, String)>, PcpError> {
        let (pcp, mut ids, mut names) = (self.current(), ptr::null_mut(), ptr::null_mut());
        // SAFETY: it leaves two arrays of `count` entries, each one allocation for us to free, with
        // terminated names. For a count of 0 it leaves nothing.
        unsafe {
            let count = pcp.check((pcp.instances)(indom, &mut ids, &mut names))?;
            let name = |n| CStr::from_ptr(*names.add(n)).to_string_lossy().into_owned();
            let instances = (0..count).map(|n| (*ids.add(n), name(n))).collect();
            if count > 0 {
                libc::free(ids.cast());
                libc::free(names.cast());
            }
            Ok(instances)
        }
    }

    /// The metric's own labels, such as `units`.
    pub fn metric_labels(&self, id: u32) -> Result<LabelMap, PcpError> {
        Ok(self.labels(self.pcp.item_labels, id)?.pop().map(|set| set.1).unwrap_or_default())
    }

    /// By instance id.
    pub fn instance_labels(&self, indom: u32) -> Result<Vec<(u32, LabelMap)>, PcpError> {
        self.labels(self.pcp.instance_labels, indom)
    }

    fn labels(
        &self,
        get: unsafe extern "C" fn(u32, *mut *mut CLabelSet) -> c_int,
        of: u32,
    ) -> Result<Vec<(u32, LabelMap)>, PcpError> {
        let (pcp, mut sets) = (self.current(), ptr::null_mut());
        // SAFETY: it leaves `count` sets for us to free, each with the length of its JSON, if any.
        unsafe {
            let count = pcp.check(get(of, &mut sets))?;
            let with_text = (0..count).map(|n| &*sets.add(n)).filter(|set| !set.json.is_null());
            let parsed = with_text.filter_map(|set| {
                let json = slice::from_raw_parts(set.json, set.json_length.into());
                Some((set.instance, serde_json::from_slice(json).ok()?))
            });
            let labels = parsed.collect();
            if count > 0 {
                (pcp.free_labels)(sets, count as c_int);
            }
            Ok(labels)
        }
    }

    /// The present values of these PMIDs.
    pub fn fetch(&self, ids: &[u32]) -> Result<PcpRecord, PcpError> {
        let (pcp, mut result) = (self.current(), ptr::null_mut());
        // SAFETY: it reads as many PMIDs as it is told of, and on success leaves a result.
        unsafe {
            pcp.check((pcp.fetch)(ids.len() as c_int, ids.as_ptr(), &mut result))?;
            Ok(PcpRecord::new(pcp, result))
        }
    }
}

impl Drop for PcpContext {
    fn drop(&mut self) {
        // SAFETY: the handle is open, and is not used again.
        unsafe { (self.pcp.destroy_context)(self.handle) };
    }
}

/// The values of one fetch.
pub struct PcpRecord {
    pcp: &'static Libpcp,
    result: *mut CResult,
    sets: FxHashMap<u32, *const CValueSet>,
}

impl PcpRecord {
    /// # Safety
    /// `result` comes from a fetch of `pcp`, and nobody else frees it.
    unsafe fn new(pcp: &'static Libpcp, result: *mut CResult) -> Self {
        // SAFETY: a result is followed by as many pointers to sets as it counts.
        unsafe {
            let first = (&raw const (*result).sets).cast::<*const CValueSet>();
            let sets = slice::from_raw_parts(first, (*result).count.max(0) as usize);
            Self { pcp, result, sets: sets.iter().map(|&set| ((*set).id, set)).collect() }
        }
    }

    /// By instance id. `None` if the metric was not fetched; one with an error has no values.
    pub fn values(&self, metric: &MetricInfo) -> Option<impl Iterator<Item = (u32, Value)>> {
        let (set, ty) = (*self.sets.get(&metric.id)?, metric.ty);
        // SAFETY: the set lives as long as `self`, and is followed by as many values as it counts.
        let (values, in_place) = unsafe {
            match usize::try_from((*set).count) {
                Ok(count @ 1..) => {
                    let first = (&raw const (*set).values).cast::<CValue>();
                    (slice::from_raw_parts(first, count), (*set).format == PM_VAL_INSITU)
                }
                _ => (&[][..], true),
            }
        };
        Some(values.iter().filter_map(move |value| {
            // SAFETY: the format says which member is set. A block starts with its own length.
            let bytes = unsafe {
                if in_place {
                    slice::from_raw_parts((&raw const value.content.in_place).cast(), 4)
                } else {
                    let length = (value.content.block.read_unaligned() & PM_VAL_VLEN_MAX) as usize;
                    let first = value.content.block.cast::<u8>().add(PM_VAL_HDR_SIZE);
                    slice::from_raw_parts(first, length.checked_sub(PM_VAL_HDR_SIZE)?)
                }
            };
            Some((value.instance, decode(ty, bytes)?))
        }))
    }
}

fn decode(ty: c_int, bytes: &[u8]) -> Option<Value> {
    Some(match ty {
        PM_TYPE_32 => i32::from_ne_bytes(*bytes.first_chunk()?).into(),
        PM_TYPE_U32 => u32::from_ne_bytes(*bytes.first_chunk()?).into(),
        PM_TYPE_64 => i64::from_ne_bytes(*bytes.first_chunk()?).into(),
        PM_TYPE_U64 => u64::from_ne_bytes(*bytes.first_chunk()?).into(),
        PM_TYPE_FLOAT => f64::from(f32::from_ne_bytes(*bytes.first_chunk()?)).into(),
        PM_TYPE_DOUBLE => f64::from_ne_bytes(*bytes.first_chunk()?).into(),
        PM_TYPE_STRING => c_text(bytes).into(),
        _ => return None,
    })
}

impl Drop for PcpRecord {
    fn drop(&mut self) {
        // SAFETY: the result is ours, and nothing borrows from it any longer.
        unsafe { (self.pcp.free_result)(self.result) };
    }
}
