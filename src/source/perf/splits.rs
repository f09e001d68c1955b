//! Splits groups that never get to run, and joins them again when they could.

use std::time::{Duration, Instant};

use super::count::GroupStatus;
use super::plan::SizeLimits;

/// Multiplexed groups never show that they would fit, so whole ones are tried again after this.
const REJOIN_AFTER: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub struct Splits {
    pub limits: SizeLimits,
    pub expiry: Option<Instant>,
}

impl Splits {
    /// Adjusts the limits to how the groups are doing, and returns whether they changed.
    pub fn review(&mut self, groups: &[GroupStatus], now: Instant) -> bool {
        let before = self.limits.clone();
        // Parts that all count all of the time would also run as one group.
        let mut fitting = before.clone();
        for group in groups {
            if !group.is_unshared {
                fitting.remove(&group.traits.site);
            }
            if group.needs_split() {
                let limit = self.limits.entry(group.traits.site).or_insert(usize::MAX);
                *limit = group.size.div_ceil(2).min(*limit);
            }
        }
        let expired = self.expiry.take_if(|expiry| *expiry <= now).is_some();
        self.limits.retain(|site, _| !expired && !fitting.contains_key(site));
        self.expiry = (!self.limits.is_empty()).then(|| self.expiry.unwrap_or(now + REJOIN_AFTER));
        self.limits != before
    }
}
