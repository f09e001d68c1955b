//! The clocks that `std::time` lacks.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use nix::time::ClockId;

/// Unlike an `Instant`, this can be handed to another process.
pub fn monotonic() -> Duration {
    ClockId::CLOCK_MONOTONIC.now().map_or(Duration::ZERO, Into::into)
}

/// The zero of [`monotonic`], for converting between that clock and `Instant`, which reads it too.
pub fn monotonic_zero() -> Instant {
    static ZERO: LazyLock<Instant> = LazyLock::new(|| {
        let since_zero = monotonic();
        let now = Instant::now();
        now.checked_sub(since_zero).unwrap_or(now)
    });
    *ZERO
}

pub fn thread_cpu_time() -> Duration {
    ClockId::CLOCK_THREAD_CPUTIME_ID.now().map_or(Duration::ZERO, Into::into)
}
