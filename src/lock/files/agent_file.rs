//! The agent file's content, one line of JSON, and the file as the tools read it.

use std::fs::{File, OpenOptions};
use std::io::{self, Read, Seek};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::lock::observation::{EarlierHold, Process};
use crate::lock::protocol::{ALIVE_BYTE, Inode, Resources, resolved_agent_file_path};
use crate::lock::sys;
use crate::os::backoff::Backoff;
use crate::os::clock;
use crate::text::MAX_FILE_BYTES;

/// The most pointers that are followed from one agent file to the next.
pub(in crate::lock) const MAX_MOVES: usize = 8;
const PAUSES: Backoff = Backoff::new(Duration::from_micros(200), Duration::from_millis(20));

/// The lock's part of what the agent writes. Readers ignore the fields that they do not know.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct LockStatus {
    pub held: Resources,
    pub holders: Vec<HolderStatus>,
    pub lockfiles: Vec<String>,
    /// Every lockfile whose holders count, so that the next agent honours the same ones.
    pub watched: Vec<WatchedLockfile>,
    pub lock_group: Option<String>,
    pub max_hold_seconds: Option<f64>,
    /// Rises after the file has been opened, as long as the agent works.
    pub answers: u64,
    /// Stands alone in a file that the agent has left, and names the lockfile to use instead.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub moved_to: Option<PathBuf>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct HolderStatus {
    pub pid: Option<i32>,
    pub uid: Option<u32>,
    pub command: Option<String>,
    pub job: Option<String>,
    pub counters: Resources,
    /// When the hold began, in seconds since the epoch.
    pub since: Option<u64>,
    /// When the hold began on the monotonic clock, for the next agent.
    pub since_boot_ms: Option<u64>,
}

impl HolderStatus {
    pub(in crate::lock) fn new(process: Option<&Process>, counters: Resources) -> Self {
        Self {
            pid: process.map(|process| process.pid),
            uid: process.map(|process| process.uid),
            command: process.map(|process| process.command.clone()),
            job: process.and_then(|process| Some(process.job.as_deref()?.into())),
            counters,
            ..Self::default()
        }
    }

    pub(in crate::lock) fn since(self, began: Instant) -> Self {
        let time = SystemTime::now().checked_sub(began.elapsed());
        let since = time.and_then(|time| Some(time.duration_since(UNIX_EPOCH).ok()?.as_secs()));
        let since_boot = began.saturating_duration_since(clock::monotonic_zero());
        Self { since, since_boot_ms: Some(since_boot.as_millis() as u64), ..self }
    }

    pub(super) fn as_earlier_hold(&self) -> Option<EarlierHold> {
        let since_boot = Duration::from_millis(self.since_boot_ms?);
        let began = clock::monotonic_zero().checked_add(since_boot)?;
        Some(EarlierHold { pid: self.pid, uid: self.uid, began })
    }
}

/// A lockfile that an agent had open. It may have been deleted, replaced or moved since.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WatchedLockfile {
    /// Where the agent found the file.
    pub path: String,
    pub inode: Inode,
}

/// Reads an agent file's line. There is none while the agent is half way through writing it.
pub(in crate::lock) fn read<T: DeserializeOwned>(mut file: &File) -> Option<T> {
    let mut bytes = Vec::new();
    file.rewind().and_then(|()| file.take(MAX_FILE_BYTES).read_to_end(&mut bytes)).ok()?;
    // The end of a longer, earlier line may follow the first.
    serde_json::from_slice(bytes.split(|&byte| byte == b'\n').next()?).ok()
}

/// Writes in place: the file's inode carries the acknowledgements.
pub fn write(file: &File, line: &str) -> io::Result<()> {
    file.write_all_at(line.as_bytes(), 0).and_then(|()| file.set_len(line.len() as u64))
}

/// Gives a new agent file the status of the one before it, so that an agent that is killed before
/// it has written a status there leaves one for the next.
pub(super) fn copy_status(from: &File, to: &File) {
    if let Some(status) = read::<serde_json::Value>(from) {
        write(to, &format!("{status}\n")).ok();
    }
}

pub(in crate::lock) fn moved_to(file: &File) -> Option<PathBuf> {
    read::<LockStatus>(file)?.moved_to
}

pub(in crate::lock) fn point_to(file: &File, lockfile: &Path) -> io::Result<()> {
    if moved_to(file).as_deref() == Some(lockfile) {
        return Ok(());
    }
    write(file, &format!("{}\n", serde_json::json!({ "moved_to": lockfile.to_string_lossy() })))
}

/// Without O_NONBLOCK, opening a FIFO would wait for a writer.
pub(in crate::lock) fn open_regular(
    options: &mut OpenOptions,
    flags: i32,
    path: &Path,
) -> io::Result<File> {
    let file = options.custom_flags(flags | libc::O_NONBLOCK | libc::O_NOCTTY).open(path)?;
    if !file.metadata()?.is_file() {
        return Err(io::Error::other("not a regular file"));
    }
    Ok(file)
}

/// An agent file, open for reading. Anybody may, whoever may open the lockfile.
pub struct AgentFile {
    pub(in crate::lock) path: PathBuf,
    pub(in crate::lock) file: Arc<File>,
}

impl AgentFile {
    pub fn beside(lockfile: &Path) -> io::Result<Self> {
        let path = resolved_agent_file_path(lockfile);
        Ok(Self { file: open_regular(OpenOptions::new().read(true), 0, &path)?.into(), path })
    }

    /// The lockfile that the agent uses in place of this one, or else this one.
    pub fn follow_moves(lockfile: PathBuf) -> PathBuf {
        let next = |path: &PathBuf| Self::beside(path).ok()?.moved_to();
        std::iter::successors(Some(lockfile), next).take(MAX_MOVES).last().unwrap_or_default()
    }

    pub(in crate::lock) fn moved_to(&self) -> Option<PathBuf> {
        moved_to(&self.file)
    }

    pub fn is_agent_running(&self) -> bool {
        sys::is_write_locked(&self.file, ALIVE_BYTE)
    }

    pub(in crate::lock) fn is_replaced(&self) -> bool {
        !Inode::is_at(&self.file, &self.path)
    }

    pub fn read<T: DeserializeOwned>(&self) -> Option<T> {
        read(&self.file)
    }

    /// Asks the agent to bring its status up to date, and says whether it has in time.
    pub fn refresh(&mut self, limit: Duration) -> bool {
        let (start, mut pauses) = (Instant::now(), PAUSES);
        let mut before = None;
        while start.elapsed() < limit {
            if self.is_replaced()
                && let Ok(file) = open_regular(OpenOptions::new().read(true), 0, &self.path)
            {
                self.file = file.into();
            }
            match (self.read::<LockStatus>().map(|status| status.answers), before) {
                _ if !self.is_agent_running() => return false,
                (Some(now), Some(before)) if now != before => return true,
                (Some(now), None) => {
                    before = Some(now);
                    // Opening the file is the question. No other user can get in its way.
                    File::open(&self.path).ok();
                }
                _ => {}
            }
            std::thread::sleep(pauses.next_wait());
        }
        false
    }
}
