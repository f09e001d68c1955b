//! Counts of things that happen: throttling and policy violations.
//!
//! Violations are judged here, on DCGM's seven conditions, rather than by DCGM's policy module.
//! That module has one policy for each GPU, so setting ours would replace the site's and outlive
//! us.

use std::time::Instant;

use rustc_hash::FxHashMap;

use crate::metric::MetricId;
use crate::source::gpu::fields::id::*;
use crate::source::gpu::metrics;
use crate::source::gpu::settings::PolicyLimits;
use crate::source::snapshot::Snapshot;

/// The counts of NVLink errors. A GPU has the first four or, from NVLink 5 on, the last three.
const NVLINK_ERRORS: [u16; 7] = [
    DCGM_FI_DEV_NVLINK_CRC_FLIT_ERROR_TOTAL,
    DCGM_FI_DEV_NVLINK_CRC_DATA_ERROR_TOTAL,
    DCGM_FI_DEV_NVLINK_REPLAY_ERROR_TOTAL,
    DCGM_FI_DEV_NVLINK_RECOVERY_ERROR_TOTAL,
    DCGM_FI_DEV_NVLINK_RX_ERROR_TOTAL,
    DCGM_FI_DEV_NVLINK_INTEGRITY_ERROR_TOTAL,
    DCGM_FI_DEV_NVLINK_RECOVERY_EVENT_TOTAL,
];

#[derive(Default)]
struct RiseCount {
    count: u64,
    last: Option<u64>,
}

#[derive(Default)]
pub struct EventCounts {
    rises: FxHashMap<(MetricId, u32), RiseCount>,
}

impl EventCounts {
    pub fn judge_xids(&mut self, gpu: u32, total: u64, expires: Instant, snapshot: &mut Snapshot) {
        self.count_rises(metrics::POLICY_XID, gpu, Some(total), Some(0), expires, snapshot);
    }

    /// Judges one GPU by its fields' values, which are in the units that we serve.
    pub fn judge(
        &mut self,
        gpu: u32,
        value: impl Fn(u16) -> Option<u64>,
        limits: PolicyLimits,
        expires: Instant,
        snapshot: &mut Snapshot,
    ) {
        let sum = |fields: &[u16]| {
            fields.iter().try_fold(0u64, |sum, &field| Some(sum.saturating_add(value(field)?)))
        };
        // The sum is kept from falling when a count misses a sample, or its return would be a rise.
        let before = self.rises.get(&(metrics::POLICY_NVLINK, gpu)).and_then(|rises| rises.last);
        let link_errors = NVLINK_ERRORS.into_iter().filter_map(&value).reduce(u64::saturating_add);
        let link_errors = link_errors.map(|errors| errors.max(before.unwrap_or(0)));
        for (metric, errors) in [
            (metrics::POLICY_ECC, value(DCGM_FI_DEV_ECC_DBE_VOL_TOTAL)),
            (metrics::POLICY_PCIE, value(DCGM_FI_DEV_PCIE_REPLAY_TOTAL)),
            (metrics::POLICY_NVLINK, link_errors),
        ] {
            // Errors from before the agent started are not counted.
            self.count_rises(metric, gpu, errors, None, expires, snapshot);
        }

        let slowdown =
            value(DCGM_FI_DEV_GPU_TEMP_SLOWDOWN_CELSIUS).and_then(|celsius| celsius.checked_sub(1));
        let milliwatts = limits.max_watts.map(|watts| u64::from(watts) * 1000);
        for (metric, level, limit) in [
            (
                metrics::POLICY_THERMAL,
                value(DCGM_FI_DEV_GPU_TEMP_CELSIUS),
                limits.max_celsius.map(u64::from).or(slowdown),
            ),
            (
                metrics::POLICY_POWER,
                value(DCGM_FI_DEV_BOARD_POWER_WATTS),
                milliwatts.or(value(DCGM_FI_DEV_BOARD_POWER_LIMIT_ENFORCED_WATTS)),
            ),
            (
                metrics::POLICY_RETIRED,
                sum(&[DCGM_FI_DEV_PAGE_RETIRED_SBE_TOTAL, DCGM_FI_DEV_PAGE_RETIRED_DBE_TOTAL]),
                Some(limits.max_retired_pages.into()),
            ),
        ] {
            let is_over = level.zip(limit).map(|(level, limit)| u64::from(level > limit));
            self.count_rises(metric, gpu, is_over, Some(0), expires, snapshot);
        }

        let reasons = value(DCGM_FI_DEV_CLOCKS_EVENT_REASONS);
        for bit in 0..metrics::THROTTLE_REASONS.len() {
            let is_active = reasons.map(|reasons| reasons >> bit & 1);
            match is_active {
                Some(flag) => snapshot.put(metrics::throttle_active(bit), gpu, flag, Some(expires)),
                None => snapshot.remove(metrics::throttle_active(bit), gpu),
            }
            self.count_rises(
                metrics::throttle_events(bit),
                gpu,
                is_active,
                Some(0),
                expires,
                snapshot,
            );
        }
    }

    /// Counts the times that `level` rises, starting from `first` if that is given.
    fn count_rises(
        &mut self,
        metric: MetricId,
        gpu: u32,
        level: Option<u64>,
        first: Option<u64>,
        expires: Instant,
        snapshot: &mut Snapshot,
    ) {
        let Some(level) = level else {
            snapshot.remove(metric, gpu);
            return;
        };
        let counted = self.rises.entry((metric, gpu)).or_default();
        let last = counted.last.replace(level).or(first);
        counted.count += u64::from(last.is_some_and(|last| level > last));
        snapshot.put(metric, gpu, counted.count, Some(expires));
    }
}
