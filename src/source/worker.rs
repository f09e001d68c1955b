//! The thread on which a source does whatever may block.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use crate::os::thread;
use crate::os::waker::Waker;

const STOP_LIMIT: Duration = Duration::from_secs(2);

struct Link<S> {
    /// `None` once the thread is to end.
    settings: Mutex<Option<Arc<S>>>,
    told_to_end: Condvar,
    waker: Waker,
    has_ended: Mutex<bool>,
    ended: Condvar,
}

/// The source's end. Only [`Self::stop`] waits for the thread; dropping this just tells it to end.
pub struct Worker<S> {
    name: &'static str,
    link: Arc<Link<S>>,
}

impl<S: Send + Sync + 'static> Worker<S> {
    /// `run` returns once its inbox has no settings. If it panics, the agent ends.
    pub fn spawn(
        name: &'static str,
        settings: S,
        run: impl FnOnce(Inbox<S>) + Send + 'static,
    ) -> io::Result<Self> {
        let link = Arc::new(Link {
            settings: Mutex::new(Some(Arc::new(settings))),
            told_to_end: Condvar::new(),
            waker: Waker::new()?,
            has_ended: Mutex::new(false),
            ended: Condvar::new(),
        });
        let theirs = link.clone();
        thread::spawn(name, move || {
            run(Inbox(theirs.clone()));
            *theirs.has_ended.lock() = true;
            theirs.ended.notify_all();
        })?;
        Ok(Self { name, link })
    }

    pub fn configure(&self, settings: S) {
        let _earlier = self.link.settings.lock().replace(Arc::new(settings));
        self.wake();
    }

    pub fn wake(&self) {
        self.link.waker.wake();
    }

    /// Gives the thread a moment to tidy up. Take the worker out of any mutex first.
    pub fn stop(self) {
        let (name, link) = (self.name, self.link.clone());
        drop(self);
        let mut has_ended = link.has_ended.lock();
        if link.ended.wait_while_for(&mut has_ended, |ended| !*ended, STOP_LIMIT).timed_out() {
            log::warn!("leaving the {name} thread in a call that has not returned");
        }
    }
}

impl<S> Drop for Worker<S> {
    fn drop(&mut self) {
        *self.link.settings.lock() = None;
        self.link.told_to_end.notify_all();
        self.link.waker.wake();
    }
}

/// The thread's end. Only one clone at a time may wait.
pub struct Inbox<S>(Arc<Link<S>>);

impl<S> Clone for Inbox<S> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<S> Inbox<S> {
    /// The latest settings, a new `Arc` after each `configure`. `None` when the thread is to end.
    pub fn settings(&self) -> Option<Arc<S>> {
        self.0.settings.lock().clone()
    }

    /// Returns on new settings, a wake or a stop, when `other` is readable, or at the deadline.
    pub fn wait(&self, other: Option<BorrowedFd>, deadline: impl Into<Option<Instant>>) {
        self.0.waker.wait(other, deadline);
    }

    /// Sleeps to keep to a rate limit. Only a stop cuts that short.
    pub fn pause_until(&self, deadline: Instant) {
        let mut settings = self.0.settings.lock();
        self.0.told_to_end.wait_while_until(&mut settings, |settings| settings.is_some(), deadline);
    }

    /// For other threads that have something for this one.
    pub fn waker(&self) -> Waker {
        self.0.waker.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_worker_sees_new_settings_and_has_ended_after_stop() {
        let (sender, seen) = std::sync::mpsc::channel();
        let run = move |inbox: Inbox<u32>| {
            while let Some(settings) = inbox.settings() {
                sender.send(*settings).unwrap();
                inbox.wait(None, None);
            }
        };
        let worker = Worker::spawn("test", 1, run).unwrap();
        assert_eq!(seen.recv(), Ok(1));
        worker.configure(2);
        assert_eq!(seen.recv(), Ok(2));
        worker.stop();
        assert_eq!(seen.try_recv(), Err(std::sync::mpsc::TryRecvError::Disconnected));
    }

    #[test]
    fn a_stop_ends_a_pause_and_new_settings_do_not() {
        let (sender, seen) = std::sync::mpsc::channel();
        let run = move |inbox: Inbox<u32>| {
            sender.send(inbox.settings()).unwrap();
            inbox.pause_until(Instant::now() + Duration::from_secs(3600));
            sender.send(inbox.settings()).unwrap();
        };
        let worker = Worker::spawn("test", 1, run).unwrap();
        assert_eq!(seen.recv(), Ok(Some(1.into())));
        worker.configure(2);
        drop(worker);
        assert_eq!(seen.recv_timeout(Duration::from_secs(60)), Ok(None));
    }
}
