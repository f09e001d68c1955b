//! Threads that the agent cannot do without.

use std::panic::{AssertUnwindSafe, catch_unwind};

/// If the thread panics the process ends, which frees the counters; pmcd then starts it again.
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
    let guarded = move || catch_unwind(AssertUnwindSafe(work)).map_err(|_| std::process::abort());
    std::thread::Builder::new().name(name.into()).spawn(guarded).map(drop)
}
