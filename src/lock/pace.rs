//! How often the watcher looks. Taking a lock raises no event, only opening the file does, so
//! the watcher polls while the file is open: at once, then ever more slowly.

use std::time::Duration;

#[derive(Clone, Copy, PartialEq)]
pub enum Interest {
    /// Nobody has a lockfile open.
    Idle,
    /// Somebody has, and may lock it at any moment.
    Open,
    /// Everything is handed over, and the end of that is not urgent.
    Held,
}

/// A look now and then mends whatever inotify missed.
const IDLE: Duration = Duration::from_secs(60);
const FORGOTTEN_AFTER: Duration = Duration::from_secs(60);
const FORGOTTEN: Duration = Duration::from_secs(1);

pub struct Pace {
    shortest: Duration,
    open: Duration,
    held: Duration,
}

/// Asking about fcntl locks costs a microsecond.
pub const QUERY: Pace = Pace {
    shortest: Duration::from_micros(100),
    open: Duration::from_millis(100),
    held: Duration::from_millis(250),
};

/// Reading the lock table, for flocks, costs far more.
pub const SCAN: Pace = Pace {
    shortest: Duration::from_millis(2),
    open: Duration::from_millis(250),
    held: Duration::from_millis(500),
};

impl Pace {
    /// The time between looks, when nothing has happened for `quiet`.
    pub fn interval(&self, interest: Interest, quiet: Duration) -> Duration {
        match interest {
            Interest::Idle => IDLE,
            _ if quiet > FORGOTTEN_AFTER => FORGOTTEN,
            Interest::Open => (quiet / 2).clamp(self.shortest, self.open),
            Interest::Held => (quiet * 2).clamp(self.shortest * 10, self.held),
        }
    }
}
