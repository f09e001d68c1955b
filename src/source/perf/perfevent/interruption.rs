//! Makes `perfevent.active` 0 for the first fetch after a lock, whichever client makes it.
//!
//! SUPReMM discards a job's counts if its archive has a 0 anywhere. The job's epilog starts a
//! logger of its own, which normally fetches first, so the 0 is recorded against the job that held
//! the lock. If every logger were given a 0, the next job would be discarded too.

use crate::source::Fetch;

#[derive(Default)]
pub enum Interruption {
    #[default]
    None,
    Unreported,
    /// The lock was reported to the fetch with this serial number, which may ask more than once.
    Reported(u64),
}

impl Interruption {
    /// Whether this fetch of `perfevent.active` is the one that reports the last lock.
    pub fn report(&mut self, fetch: &Fetch) -> bool {
        if matches!(self, Self::Unreported) && fetch.client.is_some() {
            *self = Self::Reported(fetch.serial);
        }
        matches!(*self, Self::Reported(serial) if serial == fetch.serial)
    }
}
