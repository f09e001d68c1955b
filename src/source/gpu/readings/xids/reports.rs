//! Tells a new XID from another report of the same one. An XID is a line of the kernel log, and may
//! also raise an event for each of the GPU's channels, which DCGM passes on seconds later.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Instant;

use crate::source::gpu::backend::{FATAL_XIDS, Xid};

#[derive(Clone, Copy, PartialEq)]
pub enum XidRoute {
    KernelLog,
    Backend,
}

/// A GPU's instance id, and a code.
type XidKey = (u32, u64);

#[derive(Default)]
struct RecentReports {
    is_logged: bool,
    /// The backend's reports that have been counted, and whose lines may yet come.
    awaiting_lines: u64,
}

/// The reports of the current burst.
#[derive(Default)]
pub struct XidReports {
    fatal: BTreeSet<XidKey>,
    fatal_end: Option<Instant>,
    others: BTreeMap<XidKey, RecentReports>,
    others_end: Option<Instant>,
}

impl XidReports {
    /// Takes a report at the start of `repeats`, in which time further reports may be repeats.
    pub fn is_new(
        &mut self,
        gpu: u32,
        xid: &Xid,
        route: XidRoute,
        repeats: Range<Instant>,
    ) -> bool {
        let key = (gpu, xid.code);
        let has_ended = |end: &mut Option<Instant>| {
            end.replace(repeats.end).is_some_and(|end| repeats.start > end)
        };
        if FATAL_XIDS.contains(&xid.code) {
            if has_ended(&mut self.fatal_end) {
                self.fatal.clear();
            }
            let is_named = xid.is_inferred && self.fatal.iter().any(|old| old.0 == gpu);
            return !is_named && self.fatal.insert(key);
        }
        if has_ended(&mut self.others_end) {
            self.others.clear();
        }
        let recent = self.others.entry(key).or_default();
        match route {
            XidRoute::KernelLog => {
                let is_awaited = recent.awaiting_lines > 0;
                recent.awaiting_lines -= u64::from(is_awaited);
                recent.is_logged = true;
                !is_awaited
            }
            XidRoute::Backend => {
                recent.awaiting_lines += u64::from(!recent.is_logged);
                !recent.is_logged
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// Each letter is a second later: `l` is a line, `e` an event, and a space neither.
    fn count(code: u64, story: &str) -> usize {
        let (start, mut reports) = (Instant::now(), XidReports::default());
        let xid = Xid { entity: 0, code, stamp: 0, is_inferred: false };
        let is_new = |&(second, letter): &(u64, char)| {
            let route = if letter == 'l' { XidRoute::KernelLog } else { XidRoute::Backend };
            let now = start + Duration::from_secs(second);
            letter != ' ' && reports.is_new(0, &xid, route, now..now + Duration::from_secs(3))
        };
        (0..).zip(story.chars()).filter(is_new).count()
    }

    #[test]
    fn a_line_and_its_events_count_once_in_any_order() {
        let stories = ["l", "e", "le", "el", "leeeeee", "lll", "eee", "llee", "elel", "l    e"];
        assert_eq!(stories.map(|story| count(31, story)), [1, 1, 1, 1, 1, 3, 3, 2, 2, 2]);
        assert_eq!(["lleee", "le    le"].map(|story| count(119, story)), [1, 2]);
    }
}
