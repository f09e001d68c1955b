//! inotify calls that are not repeated once they are denied: SELinux logs every denial.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use nix::errno::Errno;
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify, WatchDescriptor};
use nix::unistd::{AccessFlags, eaccess};
use parking_lot::Mutex;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WatchError {
    /// For good. It has been logged, and the caller should poll.
    Denied,
    Failed(Errno),
}

/// What has been denied so far. Clones share it.
#[derive(Clone)]
pub struct WatchDenials {
    /// What is polled instead, for the log.
    subject: &'static str,
    /// The file systems, since each new job is a new directory. `None` is inotify itself.
    denied: Arc<Mutex<Vec<Option<u64>>>>,
}

impl WatchDenials {
    pub fn new(subject: &'static str) -> Self {
        Self { subject, denied: Arc::default() }
    }

    /// As they stand once a watch on this directory has been denied.
    #[cfg(test)]
    pub fn denied_at(directory: &Path) -> Self {
        let denials = Self::new("a test");
        let scope = || Ok(Some(fs::metadata(directory).unwrap().dev()));
        denials.attempt(directory, scope, || Err::<(), _>(Errno::EACCES)).unwrap_err();
        denials
    }

    pub fn init(&self) -> Result<Inotify, WatchError> {
        let flags = InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK;
        self.attempt(Path::new("inotify"), || Ok(None), || Inotify::init(flags))
    }

    pub fn add_watch(
        &self,
        inotify: &Inotify,
        directory: &Path,
        events: AddWatchFlags,
    ) -> Result<WatchDescriptor, WatchError> {
        let device = || match fs::metadata(directory) {
            Ok(metadata) => Ok(Some(metadata.dev())),
            Err(error) => Err(WatchError::Failed(error.try_into().unwrap_or(Errno::EIO))),
        };
        // Its mode may keep the agent out, which says nothing about any other watch.
        let scope =
            || eaccess(directory, AccessFlags::R_OK).map_err(WatchError::Failed).and(device());
        self.attempt(directory, scope, || inotify.add_watch(directory, events))
    }

    fn attempt<T>(
        &self,
        what: &Path,
        scope: impl Fn() -> Result<Option<u64>, WatchError>,
        call: impl FnOnce() -> nix::Result<T>,
    ) -> Result<T, WatchError> {
        let denied = self.denied.lock().clone();
        if !denied.is_empty() && denied.contains(&scope()?) {
            return Err(WatchError::Denied);
        }
        match call() {
            Err(errno @ (Errno::EACCES | Errno::EPERM)) => {
                let scope = scope()?;
                self.denied.lock().push(scope);
                if denied.is_empty() {
                    let (subject, what) = (self.subject, what.display());
                    log::info!("polling for {subject}, since a watch was denied ({what}: {errno})");
                }
                Err(WatchError::Denied)
            }
            outcome => outcome.map_err(WatchError::Failed),
        }
    }
}
