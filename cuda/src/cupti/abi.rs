//! CUPTI's constants and record layouts, the same from CUDA 10.2 to 13.
//! `qa/tests/cuda/test_cuda_headers.py` checks each one against NVIDIA's headers.

use std::ops::RangeInclusive;

pub const CUPTI_SUCCESS: u32 = 0;
pub const CUPTI_ERROR_MAX_LIMIT_REACHED: u32 = 12;
pub const CUPTI_ERROR_INSUFFICIENT_PRIVILEGES: u32 = 35;
pub const CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED: u32 = 39;
pub const CUPTI_CB_DOMAIN_DRIVER_API: u32 = 1;
pub const CUPTI_CB_DOMAIN_STATE: u32 = 6;
pub const CUPTI_CBID_STATE_FATAL_ERROR: u32 = 1;
pub const CUPTI_API_ENTER: u32 = 0;
pub const CUPTI_ACTIVITY_FLAG_FLUSH_FORCED: u32 = 1;
pub const CUPTI_ACTIVITY_KIND_MEMCPY: u32 = 1;
pub const CUPTI_ACTIVITY_KIND_MEMSET: u32 = 2;
pub const CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL: u32 = 10;
pub const CUPTI_ACTIVITY_KIND_MEMCPY2: u32 = 22;
pub const CUPTI_ACTIVITY_KIND_GRAPH_TRACE: u32 = 51;

/// What `cuptiGetVersion` gives for these releases. It does not tell their updates apart.
pub const CUDA_11_VERSION: u32 = 13;
pub const CUDA_12_5_VERSION: u32 = 23;
pub const CUDA_13_VERSION: u32 = 130_000;

/// Offsets in `CUpti_CallbackData`.
pub const CALLBACK_SITE: usize = 0;
pub const CALLBACK_CORRELATION: usize = 64;

/// The offset of the `CUptiResult` in `CUpti_StateData`.
pub const STATE_RESULT: usize = 0;

/// Offsets that all versions of a record share. Its kind is at 0.
pub struct Layout {
    pub start: usize,
    pub end: usize,
    pub correlation: usize,
}

pub const KERNEL: Layout = Layout { start: 16, end: 24, correlation: 92 };
pub const GRAPH: Layout = Layout { start: 8, end: 16, correlation: 4 };
pub const COPY: Layout = Layout { start: 16, end: 24, correlation: 44 };
pub const PEER_COPY: Layout = Layout { start: 16, end: 24, correlation: 60 };
pub const MEMSET: Layout = Layout { start: 16, end: 24, correlation: 44 };

/// The callback ids of the driver's `cuLaunch*`, `cuGraphLaunch*`, `cuMemcpy*` and `cuMemset*`,
/// through which the runtime and NVIDIA's libraries go too.
#[rustfmt::skip]
pub const LAUNCH_CALLS: &[RangeInclusive<u32>] = &[
    43..=43, 45..=45, 47..=47, 49..=49, 51..=51, 53..=58, 60..=60, 62..=62, 64..=64, 66..=69,
    71..=71, 73..=73, 75..=75, 77..=77, 79..=79, 81..=81, 115..=117, 216..=216, 218..=218,
    220..=220, 222..=222, 224..=224, 226..=226, 248..=254, 276..=293, 305..=307, 318..=321,
    397..=416, 418..=433, 442..=442, 477..=478, 480..=480, 514..=515, 652..=653, 776..=779,
    796..=799, 837..=840,
];
