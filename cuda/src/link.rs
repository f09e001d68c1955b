//! The connection to the agent, and the file in which the totals are shared.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{self, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, Instant};
use std::{env, mem};

use crate::protocol::{self, Greeting};
use crate::sys;
use crate::table::{SharedTable, Version};

/// The longest that a stuck agent can delay a program's start.
const ANSWER_LIMIT: Duration = Duration::from_secs(3);
const LONGEST_ANSWER: u64 = 256;
const WAIT_AFTER_REFUSAL: Duration = Duration::from_secs(10);

static CONNECTION: Mutex<Option<Descriptor>> = Mutex::new(None);

/// One of ours, which the program may close behind our back and then use for a file of its own.
struct Descriptor {
    file: Option<File>,
    inode: (u64, u64),
}

impl Descriptor {
    fn new(fd: OwnedFd) -> io::Result<Self> {
        // The copy is never 0, 1 or 2, to which a program may write although it has closed them.
        let file = File::from(fd.try_clone()?);
        Ok(Self { inode: inode(&file)?, file: Some(file) })
    }

    fn get(&self) -> Option<&File> {
        self.file.as_ref().filter(|file| inode(file).is_ok_and(|inode| inode == self.inode))
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        if self.get().is_none() {
            mem::forget(self.file.take());
        }
    }
}

fn inode(file: &File) -> io::Result<(u64, u64)> {
    file.metadata().map(|status| (status.dev(), status.ino()))
}

enum Failure {
    Unreachable(io::Error),
    Refused(String),
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Unreachable(error)
    }
}

pub struct Link {
    lockfile: PathBuf,
    table: Descriptor,
    next_attempt: Instant,
}

impl Link {
    /// The error says why the program is not to be traced.
    pub fn open() -> Result<Self, String> {
        let bytes = Version::Two.file_bytes() as u64;
        let table = sys::without_signals(|| sys::sealed_memory_file(bytes))
            .and_then(Descriptor::new)
            .map_err(|error| format!("cannot make a file in memory: {error}"))?;
        let link = Self { lockfile: lockfile(), table, next_attempt: Instant::now() };
        let socket = protocol::socket_path(&link.lockfile);
        match link.connect(&protocol::STARTING) {
            Ok(()) => Ok(link),
            Err(Failure::Refused(reason)) => Err(reason),
            Err(Failure::Unreachable(error)) if error.kind() == ErrorKind::WouldBlock => {
                Err(format!("the agent at {} does not answer", socket.display()))
            }
            Err(Failure::Unreachable(error)) => {
                Err(format!("no agent at {}: {error}", socket.display()))
            }
        }
    }

    /// Also passes the file again if the agent has been restarted.
    pub fn publish(&mut self, table: &SharedTable) {
        let Some(file) = self.table.get() else { return };
        file.write_all_at(&table.encode(), table.offset()).ok();
        if !is_connected() && Instant::now() >= self.next_attempt {
            let outcome = self.connect(&protocol::RESUMING);
            if matches!(outcome, Err(Failure::Refused(_))) {
                self.next_attempt = Instant::now() + WAIT_AFTER_REFUSAL;
            }
        }
    }

    fn connect(&self, greeting: &Greeting) -> Result<(), Failure> {
        let table = self.table.get().ok_or(io::Error::from(ErrorKind::NotFound))?;
        let socket = protocol::socket_path(&self.lockfile);
        let stream = protocol::with_address(&socket, |path| sys::connect(path, ANSWER_LIMIT))?;
        // An agent that refuses at once may have hung up already, and its answer is still there.
        let sent = sys::send_with_descriptor(&stream, greeting, table.as_fd());
        let mut answer = String::new();
        BufReader::new((&stream).take(LONGEST_ANSWER)).read_line(&mut answer)?;
        match answer.strip_suffix('\n') {
            Some("") => sent?,
            Some(reason) => return Err(Failure::Refused(reason.into())),
            None => return Err(io::Error::from(ErrorKind::UnexpectedEof).into()),
        }
        stream.set_nonblocking(true)?;
        *CONNECTION.lock().unwrap() = Some(Descriptor::new(stream.into())?);
        Ok(())
    }
}

fn is_connected() -> bool {
    let connection = CONNECTION.lock().unwrap();
    let read = connection.as_ref().and_then(Descriptor::get).map(|mut file| file.read(&mut [0]));
    matches!(read, Some(Err(error)) if error.kind() == ErrorKind::WouldBlock)
}

/// So that the agent sees the parent's end when it comes. Neither waits nor allocates.
pub fn close_in_child() {
    if let Ok(mut connection) = CONNECTION.try_lock() {
        *connection = None;
    }
}

/// Absolute, since the program may change its directory.
fn lockfile() -> PathBuf {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let in_pcp_conf = || {
        let prefix = variable("PCP_DIR").unwrap_or_else(|| "/".into());
        let file = variable("PCP_CONF").unwrap_or_else(|| prefix.join("etc/pcp.conf"));
        let text = fs::read_to_string(file).ok()?;
        let value = text.lines().find_map(|line| line.strip_prefix("PCP_PMDAS_DIR="))?;
        Some(PathBuf::from(value.trim().trim_matches(['"', '\''])))
    };
    let path = variable(protocol::LOCKFILE_VARIABLE).unwrap_or_else(|| {
        let agents = variable("PCP_PMDAS_DIR").or_else(in_pcp_conf);
        agents.unwrap_or_else(|| "/var/lib/pcp/pmdas".into()).join("hwperf/perflock")
    });
    path::absolute(&path).unwrap_or(path)
}
