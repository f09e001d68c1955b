//! Adds up the time for which something is on.

use std::time::{Duration, Instant};

#[derive(Clone, Copy, Debug, Default)]
pub struct Stopwatch {
    ended: Duration,
    since: Option<Instant>,
}

impl Stopwatch {
    pub fn stopped_at(total: Duration) -> Self {
        Self { ended: total, since: None }
    }

    pub fn set_running(&mut self, is_running: bool, now: Instant) {
        if is_running { self.start(now) } else { _ = self.stop(now) }
    }

    /// Does nothing if it is running already.
    pub fn start(&mut self, now: Instant) {
        self.since.get_or_insert(now);
    }

    /// Gives the length of the run that ends, if there was one.
    pub fn stop(&mut self, now: Instant) -> Option<Duration> {
        let run = self.current(now)?;
        (self.ended, self.since) = (self.ended + run, None);
        Some(run)
    }

    /// Makes the total no less than `least`.
    pub fn raise_to(&mut self, least: Duration, now: Instant) {
        self.ended += least.saturating_sub(self.total(now));
    }

    pub fn is_running(&self) -> bool {
        self.since.is_some()
    }

    /// The length of the run under way.
    pub fn current(&self, now: Instant) -> Option<Duration> {
        self.since.map(|since| now.saturating_duration_since(since))
    }

    /// The sum of the runs that have ended.
    pub fn ended(&self) -> Duration {
        self.ended
    }

    pub fn total(&self, now: Instant) -> Duration {
        self.ended + self.current(now).unwrap_or_default()
    }
}
