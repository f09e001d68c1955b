//! Splits groups that never get to run, and joins them again when they could.

use std::time::{Duration, Instant};

use super::count::{Bank, OpenBatch};
use super::plan::SizeLimits;

/// Groups that take turns never show that they would fit, so whole ones are tried again after this.
const SECOND_CHANCE: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub struct Splits {
    pub limits: SizeLimits,
    pub expiry: Option<Instant>,
}

impl Splits {
    /// Whether the limits changed.
    pub fn review(&mut self, bank: &Bank, now: Instant) -> bool {
        let before = self.limits.clone();
        let site = |batch: &OpenBatch| (batch.signature.pmu_type, batch.signature.cpu);
        // Parts that all count all of the time would also run as one group.
        let mut fitting = before.clone();
        for batch in bank.batches() {
            for group in &batch.groups {
                if !group.meter.is_unshared() {
                    fitting.remove(&site(batch));
                }
                if group.meter.is_starved() && batch.divisible && group.size() > 1 {
                    let limit = self.limits.entry(site(batch)).or_insert(usize::MAX);
                    *limit = group.size().div_ceil(2).min(*limit);
                }
            }
        }
        let expired = self.expiry.take_if(|expiry| *expiry <= now).is_some();
        self.limits.retain(|site, _| !expired && !fitting.contains_key(site));
        self.expiry = (!self.limits.is_empty()).then(|| self.expiry.unwrap_or(now + SECOND_CHANCE));
        self.limits != before
    }
}
