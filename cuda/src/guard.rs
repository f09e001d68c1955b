//! Keeps the library's troubles from the program.

use std::io::{self, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};

use crate::sys;

static IS_DISABLED: AtomicBool = AtomicBool::new(false);

/// Wraps everything that C calls. After a panic, a fork or CUPTI's end, `work` is not run.
#[inline]
pub fn guarded<T: Default>(work: impl FnOnce() -> T) -> T {
    if is_disabled() {
        return T::default();
    }
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| {
        disable();
        T::default()
    })
}

/// Safe in the child of a fork.
pub fn disable() {
    IS_DISABLED.store(true, Ordering::Relaxed);
}

pub fn is_disabled() -> bool {
    IS_DISABLED.load(Ordering::Relaxed)
}

/// The hook is this library's own, even in a Rust program: each has its copy of `std`.
pub fn report_panics() {
    std::panic::set_hook(Box::new(|panic| complain("no longer counting", &panic.to_string())));
}

/// Writes the one line that a program ever gets from the library.
pub fn complain(outcome: &str, cause: &str) {
    static HAS_COMPLAINED: AtomicBool = AtomicBool::new(false);
    if !HAS_COMPLAINED.swap(true, Ordering::Relaxed) {
        let line = format!("hwperf: {outcome}: {}\n", cause.replace(char::is_control, " "));
        sys::without_signals(|| io::stderr().write_all(line.as_bytes())).ok();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_is_caught_and_nothing_runs_after_it() {
        assert_eq!(guarded(|| 7), 7);
        assert_eq!(guarded::<u64>(|| panic!("as planned")), 0);
        assert_eq!(guarded(|| 7), 0);
    }
}
