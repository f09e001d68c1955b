//! When groups are read or rotated although no client has asked for them. No I/O.

use std::time::{Duration, Instant};

use super::count::{GroupStatus, PATIENCE};

/// How often counters that could overflow are read. AMD's fastest uncore event needs over half an
/// hour to fill 47 bits.
const DRAIN_INTERVAL: Duration = Duration::from_secs(300);
/// How long each group counts, where the agent rotates them. It divides no usual sampling
/// interval, and a round of four is within [`PATIENCE`].
const ROTATION_INTERVAL: Duration = Duration::from_millis(230);
/// How often a starved or frozen group is read without a client, so that its recovery is noticed.
const STARVED_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct GroupTimers {
    /// When to see whether new, starved or frozen groups count.
    verify_at: Option<Instant>,
    drain_at: Option<Instant>,
    rotate_at: Option<Instant>,
}

/// Which of the timers have run out.
pub struct DueWork {
    pub verify: bool,
    pub drain: bool,
    pub rotate: bool,
}

impl DueWork {
    pub fn reads(&self, group: GroupStatus) -> bool {
        let may_not_count = group.is_unverified || group.is_starved || group.is_frozen;
        self.verify && may_not_count || self.drain && group.traits.overflows
    }
}

/// Clears a timer that has run out.
pub fn take_due(timer: &mut Option<Instant>, now: Instant) -> bool {
    timer.take_if(|at| *at <= now).is_some()
}

impl GroupTimers {
    /// Sets the timers that these groups need.
    pub fn schedule(&mut self, groups: &[GroupStatus], now: Instant) {
        if groups.iter().any(|group| group.is_unverified) {
            let soon = now + PATIENCE + PATIENCE / 4;
            self.verify_at = Some(self.verify_at.map_or(soon, |at| at.min(soon)));
        } else if groups.iter().any(|group| group.is_starved || group.is_frozen) {
            self.verify_at.get_or_insert(now + STARVED_INTERVAL);
        }
        if groups.iter().any(|group| group.awaits_rotation) {
            self.rotate_at.get_or_insert(now + ROTATION_INTERVAL);
        }
        if groups.iter().any(|group| group.traits.overflows) {
            self.drain_at.get_or_insert(now + DRAIN_INTERVAL);
        }
    }

    pub fn next(&self) -> Option<Instant> {
        [self.verify_at, self.drain_at, self.rotate_at].into_iter().flatten().min()
    }

    pub fn take_due(&mut self, now: Instant) -> DueWork {
        DueWork {
            verify: take_due(&mut self.verify_at, now),
            drain: take_due(&mut self.drain_at, now),
            rotate: take_due(&mut self.rotate_at, now),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The seconds at which a group that stays as it is would be read, in its first ten minutes.
    fn readings(group: GroupStatus) -> Vec<u64> {
        let (mut timers, start) = (GroupTimers::default(), Instant::now());
        let mut seconds = Vec::new();
        timers.schedule(&[group], start);
        while let Some(now) = timers.next().filter(|at| *at <= start + Duration::from_secs(600)) {
            let due = timers.take_due(now);
            assert!(due.reads(group) && !due.reads(GroupStatus::default()));
            seconds.push((now - start).as_secs());
            timers.schedule(&[group], now);
        }
        seconds
    }

    #[test]
    fn a_group_that_counts_sets_no_timer() {
        assert!(readings(GroupStatus::default()).is_empty());
    }

    #[test]
    fn a_starved_or_frozen_group_is_read_every_ten_seconds() {
        let expected: Vec<u64> = (10..=600).step_by(10).collect();
        assert_eq!(readings(GroupStatus { is_starved: true, ..Default::default() }), expected);
        assert_eq!(readings(GroupStatus { is_frozen: true, ..Default::default() }), expected);
    }

    #[test]
    fn a_counter_that_could_overflow_is_read_every_five_minutes() {
        let mut group = GroupStatus::default();
        group.traits.overflows = true;
        assert_eq!(readings(group), [300, 600]);
    }
}
