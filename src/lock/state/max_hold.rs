//! Decides when `lock.max_hold` takes a resource back: once all who hold it have had their time,
//! since until then it would stay released anyway.

use std::time::{Duration, Instant};

use crate::lock::protocol::{Resources, RevocationNotice};
use crate::lock::record::holders::NAMING_LIMIT;

const RETRY: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct MaxHold {
    /// Since when every known hold of some resource has been over the limit. A younger one may be
    /// hidden, so look-ups as of this moment come first, for at most [`NAMING_LIMIT`].
    pub overdue_since: Option<Instant>,
    /// When to decide again.
    pub next: Option<Instant>,
    /// Why the last revocation failed.
    pub error: Option<String>,
    revoked_at: Option<Instant>,
}

impl MaxHold {
    /// `youngest` says when each resource's youngest hold began, and `has_looked` whether every
    /// hold that was there at a given moment has been looked for.
    pub fn decide(
        &mut self,
        limit: Option<Duration>,
        youngest: [Option<Instant>; 2],
        has_looked: impl Fn(Instant) -> bool,
        now: Instant,
    ) -> Option<RevocationNotice> {
        let ends = youngest.map(|began| began?.checked_add(limit?));
        let Some((limit, first_end)) = limit.zip(ends.into_iter().flatten().min()) else {
            *self = Self::default();
            return None;
        };
        let retry_at = self.error.as_ref().and(self.revoked_at).map(|at| at + RETRY);
        let due = first_end.max(retry_at.unwrap_or(first_end));
        if now < due {
            self.overdue_since = None;
            self.next = Some(due);
            return None;
        }
        let since = *self.overdue_since.get_or_insert(now);
        if !has_looked(since) && now < since + NAMING_LIMIT {
            self.next = Some(since + NAMING_LIMIT);
            return None;
        }
        *self = Self { revoked_at: Some(now), ..Self::default() };
        let revoked = Resources::those(|r| ends[r as usize].is_some_and(|end| end <= now));
        let cause = format!("after lock.max_hold ({})", humantime::format_duration(limit));
        Some(RevocationNotice { revoked, cause })
    }
}
