//! How often the watcher polls. Taking a lock raises no event, only opening the file does, so
//! the watcher polls while the file is open: at once, then ever more slowly.

use std::time::Duration;

#[derive(Clone, Copy, PartialEq)]
pub enum Activity {
    /// Nobody has a lockfile open.
    Idle,
    /// Somebody has a lockfile open, and may lock it at any moment.
    Open,
    /// Everything is handed over, and the end of that is not urgent.
    Held,
}

/// With no lockfile open, a rare poll for fcntl locks catches whatever inotify missed.
const IDLE: Duration = Duration::from_secs(60);
/// A file that stays open or locked for this long is polled less often.
const LONG_QUIET: Duration = Duration::from_secs(60);
/// The time between polls after `LONG_QUIET`.
const WHEN_LONG_QUIET: Duration = Duration::from_secs(1);

pub struct PollIntervals {
    shortest: Duration,
    open: Duration,
    held: Duration,
}

/// Asking about fcntl locks costs a microsecond.
pub const FCNTL: PollIntervals = PollIntervals {
    shortest: Duration::from_micros(100),
    open: Duration::from_millis(100),
    held: Duration::from_millis(250),
};

/// Reading the lock table, for flocks, costs far more.
pub const LOCK_TABLE: PollIntervals = PollIntervals {
    shortest: Duration::from_millis(2),
    open: Duration::from_millis(250),
    held: Duration::from_millis(500),
};

impl PollIntervals {
    /// The time between polls, when nothing has happened for `quiet`.
    pub fn interval(&self, activity: Activity, quiet: Duration) -> Duration {
        match activity {
            Activity::Idle => IDLE,
            _ if quiet > LONG_QUIET => WHEN_LONG_QUIET,
            Activity::Open => (quiet / 2).clamp(self.shortest, self.open),
            Activity::Held => (quiet * 2).clamp(self.shortest * 10, self.held),
        }
    }
}
