//! Limits how often something happens in the long run, while letting a burst through.

use std::time::{Duration, Instant};

pub struct RateLimit {
    burst: Duration,
    paid_until: Instant,
}

impl RateLimit {
    /// `burst` is how far spending may run ahead of the clock.
    pub fn new(burst: Duration) -> Self {
        Self::starting(Instant::now(), burst)
    }

    /// A limit for code that is given the time, and reads no clock.
    pub fn starting(now: Instant, burst: Duration) -> Self {
        Self { burst, paid_until: now }
    }

    pub fn spend(&mut self, now: Instant, cost: Duration) {
        self.paid_until = self.paid_until.max(now) + cost;
    }

    /// When spending may go on: `now` if it may at once.
    pub fn ready_at(&self, now: Instant) -> Instant {
        now + self.paid_until.saturating_duration_since(now + self.burst)
    }

    pub fn is_ready(&self, now: Instant) -> bool {
        self.ready_at(now) == now
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lets_a_burst_through_and_then_keeps_the_rate() {
        let mut limit = RateLimit::new(Duration::from_secs(5));
        let start = Instant::now();
        let mut times = Vec::new();
        for _ in 0..8 {
            let now = limit.ready_at(start);
            limit.spend(now, Duration::from_secs(1));
            times.push((now - start).as_secs());
        }
        assert_eq!(times, [0, 0, 0, 0, 0, 0, 1, 2]);
    }
}
