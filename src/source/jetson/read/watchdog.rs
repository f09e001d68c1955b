//! Replaces a thread that hangs in a read.
//!
//! A read in the kernel cannot be interrupted, and a thread per file would cost a context switch
//! per reading. So one thread reads everything, and pushes a timer ahead of itself. The watchdog
//! sleeps on that timer, and therefore never wakes while all is well.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use parking_lot::{Mutex, MutexGuard};

use super::file::{DriverFile, hangs};
use super::hung::HungFiles;
use crate::os::thread;

/// How long one read may take before the other files stop waiting for it.
const READ_TIME_LIMIT: Duration = Duration::from_millis(200);

/// What one reading thread is doing, and which files it must leave alone.
#[derive(Clone, Default)]
pub struct ReadWatch(Arc<Mutex<WatchState>>);

#[derive(Default)]
struct WatchState {
    activity: ReadActivity,
    hung: HungFiles,
}

#[derive(Default)]
enum ReadActivity {
    #[default]
    Between,
    Reading(DriverFile, Instant),
    Abandoned,
}

impl ReadWatch {
    pub(super) fn is_abandoned(&self) -> bool {
        matches!(self.0.lock().activity, ReadActivity::Abandoned)
    }

    /// Reads a file under the watchdog's time limit, unless the file has hung too recently.
    pub(super) fn read(&self, file: &DriverFile, buffer: &mut Vec<u8>) -> io::Result<()> {
        let now = Instant::now();
        let mut state = self.0.lock();
        if state.hung.is_skipped(file.path(), now) {
            return Err(hangs());
        }
        state.enter(ReadActivity::Reading(file.clone(), now))?;
        let result = MutexGuard::unlocked(&mut state, || file.read(buffer));
        state.enter(ReadActivity::Between)?;
        result.inspect(|()| state.hung.note_answer(file.path()))
    }

    /// If the thread is stuck in a read, gives it up and returns the watch for its successor.
    fn abandon_if_stuck(&self) -> Option<Self> {
        let now = Instant::now();
        let WatchState { activity, hung } = &mut *self.0.lock();
        let ReadActivity::Reading(file, since) = &*activity else { return None };
        if now.saturating_duration_since(*since) < READ_TIME_LIMIT {
            return None;
        }
        hung.note_hang(file.path(), now);
        *activity = ReadActivity::Abandoned;
        let successor = WatchState { activity: ReadActivity::Between, hung: std::mem::take(hung) };
        Some(Self(Arc::new(Mutex::new(successor))))
    }
}

impl WatchState {
    fn enter(&mut self, next: ReadActivity) -> io::Result<()> {
        if matches!(self.activity, ReadActivity::Abandoned) {
            return Err(io::Error::other("this thread has been replaced"));
        }
        self.activity = next;
        Ok(())
    }
}

pub struct ReadWatchdog {
    timer: TimerFd,
    stopping: AtomicBool,
}

impl ReadWatchdog {
    pub fn new() -> io::Result<Self> {
        let timer = TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC)?;
        Ok(Self { timer, stopping: AtomicBool::new(false) })
    }

    /// Sets the timer for a reading thread that resumes after `pause`. `None` means that it is idle.
    pub fn expect_work(&self, pause: Option<Duration>) {
        match pause {
            _ if self.stopping.load(Ordering::SeqCst) => self.expire_in(Duration::from_nanos(1)),
            Some(pause) => self.expire_in(pause + READ_TIME_LIMIT + READ_TIME_LIMIT / 4),
            None => drop(self.timer.unset()),
        }
    }

    pub fn stop(&self) {
        self.stopping.store(true, Ordering::SeqCst);
        self.expect_work(None);
    }

    /// Keeps one thread running `read` until [`Self::stop`], and calls `on_late` while it is late.
    pub fn supervise(
        &self,
        name: &str,
        read: impl Fn(ReadWatch) + Send + Sync + 'static,
        on_late: impl Fn(),
    ) {
        let read = Arc::new(read);
        let mut watch = ReadWatch::default();
        let mut has_thread = false;
        while !self.stopping.load(Ordering::SeqCst) {
            self.expect_work(Some(Duration::ZERO));
            if let Some(successor) = watch.abandon_if_stuck() {
                watch = successor;
                has_thread = false;
            }
            if !has_thread {
                let (read, theirs) = (read.clone(), watch.clone());
                has_thread = thread::spawn(name, move || read(theirs)).is_ok();
            }
            self.timer.wait().ok();
            on_late();
        }
    }

    fn expire_in(&self, delay: Duration) {
        // This fails only for a bad descriptor or time, and ours are neither.
        self.timer.set(Expiration::OneShot(delay.into()), TimerSetTimeFlags::empty()).ok();
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;
    use std::process::Command;

    use super::*;

    /// The watchdog replaces only a thread that hangs in a read, so it must not outlive a panic.
    #[test]
    fn a_sampler_that_panics_between_reads_ends_the_agent() {
        const IN_CHILD: &str = "HWPERF_PANICKING_SAMPLER";
        if std::env::var_os(IN_CHILD).is_some() {
            nix::sys::prctl::set_dumpable(false).unwrap();
            let (watchdog, start) = (ReadWatchdog::new().unwrap(), Instant::now());
            let give_up = || assert!(start.elapsed() < Duration::from_secs(30));
            watchdog.supervise("jetson", |_| panic!("as planned"), give_up);
        }
        let mut child = Command::new(std::env::current_exe().unwrap());
        let ended = child.arg("a_sampler_that_panics").env(IN_CHILD, "1").output().unwrap();
        assert_eq!(ended.status.signal(), Some(libc::SIGABRT));
    }
}
