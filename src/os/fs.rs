//! File operations that neither a crash nor a hung mount can spoil.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::time::Duration;

use parking_lot::Mutex;

/// Two files in a row must fit well inside the 3 s that pmcd gives an agent to start.
const TIME_LIMIT: Duration = Duration::from_millis(750);

/// Leaves the old file or the new one, whatever happens. The old one may be a running program.
pub fn replace(file: &Path, mode: u32, contents: &[u8]) -> io::Result<()> {
    let draft = file.with_added_extension("new");
    let write = || {
        // A draft left by a crash may belong to another user.
        fs::remove_file(&draft).ok();
        let mut out = File::create_new(&draft)?;
        out.write_all(contents)?;
        out.set_permissions(Permissions::from_mode(mode))?;
        out.sync_all()
    };
    write().and_then(|()| fs::rename(&draft, file)).map_err(|error| {
        fs::remove_file(&draft).ok();
        with_path(file)(error)
    })
}

/// Puts a file's name before an error, as a message.
pub fn about<Error: Display>(path: &Path) -> impl Fn(Error) -> String {
    move |error| format!("{}: {error}", path.display())
}

/// Puts a file's name before an error, which keeps its kind.
pub fn with_path(path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), about(path)(error))
}

/// Uses a path that may lie on a hung mount. The error is `TimedOut` if the mount does not answer,
/// and stays so, at once and with no further thread, until that call has returned.
pub fn with_time_limit<T: Send + 'static>(
    path: &Path,
    operation: impl FnOnce(&Path) -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    static PENDING: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());
    let timed_out = || io::Error::new(io::ErrorKind::TimedOut, "its file system is not responding");
    if !PENDING.lock().insert(path.into()) {
        return Err(timed_out());
    }
    let ((sender, receiver), owned) = (mpsc::channel(), path.to_owned());
    let work = move || {
        let outcome = operation(&owned);
        PENDING.lock().remove(&owned);
        sender.send(outcome).ok();
    };
    super::thread::spawn("file", work).inspect_err(|_| _ = PENDING.lock().remove(path))?;
    receiver.recv_timeout(TIME_LIMIT).unwrap_or_else(|_| Err(timed_out()))
}
