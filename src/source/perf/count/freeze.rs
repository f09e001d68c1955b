//! Notices an uncore that runs but does not count.
//!
//! LIKWID can leave Intel's socket-wide freeze bit set, which the kernel neither sees nor clears.
//! One memory controller may well be idle, but not all of a socket's. So their time is added to the
//! totals only once one of them has counted in it.

use std::time::{Duration, Instant};

use super::group::EventGroup;
use super::totals::{ScaledStep, SeriesTotals};

/// After running this long without a count, a socket's controllers give no value.
const SILENT_AFTER: Duration = Duration::from_millis(20);
const FROZEN_AFTER: Duration = Duration::from_secs(1);

/// What one memory controller's group has shown since its socket last counted.
#[derive(Default)]
pub struct ControllerWatch {
    withheld: ScaledStep,
    has_moved: bool,
    /// The socket has counted since the groups were last switched on.
    has_counted: bool,
}

impl ControllerWatch {
    pub fn note(&mut self, step: ScaledStep, has_moved: bool) {
        self.withheld.enabled += step.enabled;
        self.withheld.running += step.running;
        self.withheld.covered += step.covered;
        self.has_moved |= has_moved;
    }

    pub fn is_silent(&self) -> bool {
        self.silence() > SILENT_AFTER
    }

    pub fn may_be_frozen(&self) -> bool {
        !self.has_counted || self.is_silent()
    }

    /// Asks for a new sign that the socket counts, since another program may have used the
    /// hardware.
    pub fn verify_again(&mut self) {
        self.has_counted = false;
    }

    fn silence(&self) -> Duration {
        Duration::from_nanos(self.withheld.running)
    }
}

/// The groups of one socket that stop counting together.
pub struct SocketUncore {
    /// The groups of the socket's memory controllers. Each has a watch.
    pub controllers: Vec<usize>,
    pub others: Vec<usize>,
}

impl SocketUncore {
    /// If one of the controllers was read at `now`, reads the rest and settles what they withheld.
    /// Gives whether the socket has frozen, thawed or fallen silent.
    pub fn judge(
        &self,
        groups: &mut [EventGroup],
        now: Instant,
        buffer: &mut Vec<u64>,
        totals: &mut [SeriesTotals],
    ) -> bool {
        if self.controllers.iter().all(|&index| groups[index].read_at != Some(now)) {
            return false;
        }
        let (mut has_moved, mut silence, mut was_frozen) = (false, Duration::ZERO, false);
        for &index in &self.controllers {
            let group = &mut groups[index];
            if group.read_at != Some(now) {
                group.read(now, buffer, totals);
            }
            let watch = group.watch.get_or_insert_default();
            has_moved |= watch.has_moved;
            silence = silence.max(watch.silence());
            was_frozen |= group.is_frozen;
        }
        if !has_moved && !was_frozen && silence <= FROZEN_AFTER {
            return silence > SILENT_AFTER;
        }
        let is_frozen = !has_moved;
        for &index in &self.controllers {
            let group = &mut groups[index];
            let watch =
                group.watch.replace(ControllerWatch { has_counted: true, ..Default::default() });
            // Nobody knows when in this step the counting stopped or began.
            if let Some(watch) = watch.filter(|_| !was_frozen && !is_frozen) {
                group.add_times(watch.withheld, totals);
            }
            group.is_frozen = is_frozen;
        }
        if is_frozen != was_frozen {
            for &index in &self.others {
                let group = &mut groups[index];
                group.is_frozen = true;
                group.read(now, buffer, totals);
                group.is_frozen = is_frozen;
            }
        }
        is_frozen != was_frozen
    }
}
