//! How a program finds the agent, and what the two say.
//!
//! The program connects to a Unix stream socket beside the lockfile, and sends a greeting together
//! with its table: a memfd that is sealed at its size. The agent answers with one line, which is
//! empty or says why it refuses. Nothing more is sent, and the program's end closes the connection.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

/// The environment variable in which `hwperf trace` names the lockfile.
pub const LOCKFILE_VARIABLE: &str = "HWPERF_LOCKFILE";

/// The digit is the version of this protocol. The table has a version of its own.
pub type Greeting = [u8; 8];
/// From a program that has not begun to trace, and so can still stay out.
pub const STARTING: Greeting = *b"hwperf1+";
/// From a program that has lost its connection.
pub const RESUMING: Greeting = *b"hwperf1=";

/// `sun_path`, less its NUL.
const LONGEST_ADDRESS: usize = 107;

pub fn socket_path(lockfile: &Path) -> PathBuf {
    fs::canonicalize(lockfile).unwrap_or_else(|_| lockfile.into()).with_added_extension("cuda")
}

/// Gives `act` a name for `socket` that fits a socket address, however deep its directory is.
pub fn with_address<T>(socket: &Path, act: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    match (socket.parent(), socket.file_name()) {
        (Some(directory), Some(name)) if socket.as_os_str().len() > LONGEST_ADDRESS => {
            let directory = File::open(directory)?;
            act(&Path::new("/proc/self/fd").join(directory.as_raw_fd().to_string()).join(name))
        }
        _ => act(socket),
    }
}
