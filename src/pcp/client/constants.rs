//! The constants of pmapi.h that describe values, both in libpcp's results and in archives.

pub const PM_INDOM_NULL: u32 = u32::MAX;
pub const PM_SEM_COUNTER: i32 = 1;
pub const PM_VAL_INSITU: i32 = 0;
pub const PM_TYPE_32: i32 = 0;
pub const PM_TYPE_U32: i32 = 1;
pub const PM_TYPE_64: i32 = 2;
pub const PM_TYPE_U64: i32 = 3;
pub const PM_TYPE_FLOAT: i32 = 4;
pub const PM_TYPE_DOUBLE: i32 = 5;
pub const PM_TYPE_STRING: i32 = 6;
pub const PM_VAL_HDR_SIZE: usize = 4;
pub const PM_VAL_VLEN_MAX: u32 = 0x00ff_ffff;
