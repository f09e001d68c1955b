//! DCGM's structures. Where releases differ only in an array's length, that is a parameter.

/// A structure of plain numbers that starts with its version word.
///
/// # Safety
/// Every bit pattern must be valid for it, and its first field must be a `u32`.
pub unsafe trait Versioned: Sized {
    const NUMBER: u32;
    const WORD: u32 = size_of::<Self>() as u32 | Self::NUMBER << 24;

    /// All zeros but for the version. On the heap, since one of them takes a megabyte.
    fn blank() -> Box<Self> {
        let mut blank = Box::<Self>::new_zeroed();
        // SAFETY: the trait's contract makes zeros valid, and puts a u32 at the start.
        unsafe {
            blank.as_mut_ptr().cast::<u32>().write(Self::WORD);
            blank.assume_init()
        }
    }
}

/// Room for a structure that has grown between releases. Some calls ignore the version word and
/// write the layout that they know, so a later release may write far more than it is asked for.
#[repr(C)]
pub struct RoomyAnswer([u64; RoomyAnswer::WORDS]);

impl RoomyAnswer {
    /// The room is 40 times the largest known answer. The allocator maps so large a block afresh,
    /// so only the pages that are written become resident.
    const WORDS: usize = (40 << 20) / 8;
    const GUARD: [u64; 8] = [0xa5a5_a5a5_a5a5_a5a5; 8];

    /// Has `call` fill a `T`, and gives what `read` makes of it; `None` if more was written.
    pub fn ask<T: Versioned, R, E>(
        call: impl FnOnce(&mut Self) -> Result<(), E>,
        read: impl FnOnce(&T) -> R,
    ) -> Result<Option<R>, E> {
        const { assert!(size_of::<T>() < size_of::<Self>() / 32 && align_of::<T>() <= 8) };
        // SAFETY: it holds only integers.
        let mut room = unsafe { Box::<Self>::new_zeroed().assume_init() };
        let guard = size_of::<T>().div_ceil(8)..size_of::<T>().div_ceil(8) + Self::GUARD.len();
        room.0[guard.clone()].copy_from_slice(&Self::GUARD);
        // SAFETY: the room is larger than a u32, and aligned for one.
        unsafe { room.0.as_mut_ptr().cast::<u32>().write(T::WORD) };
        call(&mut room)?;
        // SAFETY: size and alignment are checked above, and every bit pattern is valid for a T.
        let answer = unsafe { &*room.0.as_ptr().cast::<T>() };
        Ok((room.0[guard] == Self::GUARD).then(|| read(answer)))
    }
}

macro_rules! versions {
    ($($type:ty = $number:literal),* $(,)?) => {$(
        // SAFETY: each is declared below, of integers and floats, with its version first.
        unsafe impl Versioned for $type {
            const NUMBER: u32 = $number;
        }
    )*};
}

versions! {
    StartParams = 1,
    ConnectParams = 2,
    VersionInfo = 2,
    MigHierarchy = 2,
    MetricGroups = 3,
    HealthParams = 2,
    HealthResponse<64> = 4,
    HealthResponse<1024> = 5,
    DeviceTopology<u32> = 1,
    DeviceTopology<u64> = 2,
    NvLinkStatus<18, 64> = 3,
    NvLinkStatus<18, 256> = 4,
    NvLinkStatus<36, 256> = 5,
    MemoryUsage = 1,
    CpuUsage = 1,
}

pub const MAX_GPUS: usize = 32;
pub const MAX_ENTITIES_V1: usize = 64;
pub const MAX_ENTITIES: usize = 1024;
/// The most fields in a group. DCGM's header says 128, but the engine refuses so many.
pub const MAX_FIELDS: usize = 127;
pub const MAX_PROFILING_FIELDS: usize = 64;

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct EntityPair {
    pub group: u32,
    pub id: u32,
}

#[repr(C)]
pub struct StartParams {
    version: u32,
    pub mode: u32,
    pub handle: usize,
    /// A null pointer, and severity 0: no log.
    log_file: usize,
    severity: u32,
    denied_count: u32,
    denied_modules: [u32; 9],
}

#[repr(C)]
pub struct ConnectParams {
    version: u32,
    /// Left at 0, so that the engine drops our groups and watches when we go, however we go.
    persist: u32,
    pub timeout_ms: u32,
    pub is_unix: u32,
}

#[repr(C)]
pub struct VersionInfo {
    version: u32,
    pub text: [u8; 512],
}

/// `dcgmFieldValue_v2`.
#[repr(C)]
#[derive(Clone)]
pub struct DcgmFieldValue {
    version: u32,
    pub entity: EntityPair,
    pub field: u16,
    pub kind: u16,
    pub status: i32,
    unused: u32,
    pub stamp: i64,
    pub bytes: [u8; 4096],
}

impl DcgmFieldValue {
    pub const EMPTY: Self = Self {
        version: 0,
        entity: EntityPair { group: 0, id: 0 },
        field: 0,
        kind: 0,
        status: 0,
        unused: 0,
        stamp: 0,
        bytes: [0; 4096],
    };
}

/// `dcgmFieldValue_v1`, as it is when it holds an integer.
#[repr(C)]
pub struct PastValue {
    version: u32,
    field: u16,
    kind: u16,
    pub status: i32,
    pub stamp: i64,
    pub value: i64,
    rest: [u8; 4088],
}

#[repr(C)]
#[derive(Clone, Copy, PartialEq)]
pub struct MigEntry {
    pub entity: EntityPair,
    pub parent: EntityPair,
    gpu_uuid: [u8; 128],
    gpu_index: u32,
    pub gpu_instance: u32,
    pub compute_instance: u32,
    profile: u32,
    pub slices: u32,
}

#[repr(C)]
pub struct MigHierarchy {
    version: u32,
    pub count: u32,
    pub entries: [MigEntry; 448],
}

#[repr(C)]
pub struct MetricGroup {
    ids: [u16; 2],
    pub count: u32,
    pub fields: [u16; 64],
}

#[repr(C)]
pub struct MetricGroups {
    version: u32,
    unused: u32,
    pub gpu: u32,
    pub count: u32,
    pub groups: [MetricGroup; 10],
}

#[repr(C)]
pub struct HealthParams {
    version: u32,
    pub group: usize,
    pub systems: u32,
    pub period_us: i64,
    pub keep_seconds: f64,
}

#[repr(C)]
pub struct HealthIncident {
    pub system: u32,
    /// A `dcgmHealthWatchResults_t`.
    pub result: u32,
    pub message: [u8; 1024],
    pub code: u32,
    pub entity: EntityPair,
}

#[repr(C)]
pub struct HealthResponse<const INCIDENTS: usize> {
    version: u32,
    overall: u32,
    pub count: u32,
    pub incidents: [HealthIncident; INCIDENTS],
}

#[repr(C)]
pub struct GpuPath<Bits> {
    pub gpu: u32,
    /// One of the low 8 bits for PCIe, and bit 7 + N for N NVLinks.
    pub bits: Bits,
    links: Bits,
}

#[repr(C)]
pub struct DeviceTopology<Bits> {
    version: u32,
    pub cpus: [u64; 8],
    pub count: u32,
    pub paths: [GpuPath<Bits>; MAX_GPUS - 1],
}

#[repr(C)]
pub struct LinkRow<const LINKS: usize> {
    pub id: u32,
    /// 0 where there is no link.
    pub states: [u32; LINKS],
}

#[repr(C)]
pub struct NvLinkStatus<const PER_GPU: usize, const PER_SWITCH: usize> {
    version: u32,
    pub gpu_count: u32,
    pub gpus: [LinkRow<PER_GPU>; MAX_GPUS],
    pub switch_count: u32,
    pub switches: [LinkRow<PER_SWITCH>; 12],
}

#[repr(C)]
pub struct MemoryUsage {
    version: u32,
    pub bytes: i64,
}

#[repr(C)]
pub struct CpuUsage {
    version: u32,
    pub total: f64,
    parts: [f64; 2],
}

/// The first `count` of a list that C has filled, whatever it says the count is.
pub fn filled<T>(list: &[T], count: u32) -> &[T] {
    &list[..list.len().min(count as usize)]
}

#[cfg(test)]
mod tests {
    use std::mem::offset_of;

    use super::*;

    /// The figures were measured with a C compiler on the headers of DCGM 3.1 to 4.6.
    #[test]
    fn version_words_match_the_headers() {
        for (ours, theirs) in [
            (StartParams::WORD, 0x0100_0048),
            (ConnectParams::WORD, 0x0200_0010),
            (VersionInfo::WORD, 0x0200_0204),
            (MigHierarchy::WORD, 0x0201_1f08),
            (MetricGroups::WORD, 0x0300_0560),
            (HealthParams::WORD, 0x0200_0028),
            (HealthResponse::<64>::WORD, 0x0401_050c),
            (HealthResponse::<1024>::WORD, 0x0510_500c),
            (DeviceTopology::<u32>::WORD, 0x0100_01c0),
            (DeviceTopology::<u64>::WORD, 0x0200_0338),
            (NvLinkStatus::<18, 64>::WORD, 0x0300_15bc),
            (NvLinkStatus::<18, 256>::WORD, 0x0400_39bc),
            (NvLinkStatus::<36, 256>::WORD, 0x0500_42bc),
            (MemoryUsage::WORD, 0x0100_0010),
            (CpuUsage::WORD, 0x0100_0020),
        ] {
            assert_eq!(ours, theirs, "{theirs:#x}");
        }
        assert_eq!(CpuUsage::blank().version, CpuUsage::WORD);
    }

    #[test]
    fn values_are_laid_out_as_in_the_headers() {
        assert_eq!((size_of::<DcgmFieldValue>(), size_of::<PastValue>()), (4128, 4120));
        assert_eq!(size_of::<EntityPair>(), 8);
        let latest = [
            offset_of!(DcgmFieldValue, entity.group),
            offset_of!(DcgmFieldValue, entity.id),
            offset_of!(DcgmFieldValue, field),
            offset_of!(DcgmFieldValue, kind),
            offset_of!(DcgmFieldValue, status),
            offset_of!(DcgmFieldValue, stamp),
            offset_of!(DcgmFieldValue, bytes),
        ];
        assert_eq!(latest, [4, 8, 12, 14, 16, 24, 32]);
        let past = [
            offset_of!(PastValue, field),
            offset_of!(PastValue, kind),
            offset_of!(PastValue, status),
            offset_of!(PastValue, stamp),
            offset_of!(PastValue, value),
        ];
        assert_eq!(past, [4, 6, 8, 16, 24]);
    }
}
