//! Revokes holds, by putting new files in the place of the locked ones.
//!
//! Nobody can undo another's lock, and the kernel shows only the first of several. On new files a
//! new lock is seen and acknowledged as ever, and a restarted agent finds no old one. A notice in
//! the old lockfile tells the agent and the holders that it was revoked, and not merely replaced.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::agent_file::{copy_status, open_regular};
use crate::lock::protocol::{ALIVE_BYTE, Resources, RevocationNotice, agent_file_path, own_link};
use crate::lock::sys;
use crate::os::trust;

const MAX_NOTICE_BYTES: usize = 1024;
const ADOPTION_POLL: Duration = Duration::from_millis(2);

impl RevocationNotice {
    pub(in crate::lock) fn all_in(lockfile: &File) -> Vec<Self> {
        let mut bytes = [0; MAX_NOTICE_BYTES];
        let length = lockfile.read_at(&mut bytes, 0).unwrap_or(0);
        let notices = serde_json::Deserializer::from_slice(&bytes[..length]).into_iter();
        notices.map_while(Result::ok).collect()
    }

    /// Writes the notice into a lockfile, unless that still has a name or has content of its own.
    pub(super) fn post(&self, lockfile: &File) -> io::Result<()> {
        let status = lockfile.metadata()?;
        let earlier = Self::all_in(lockfile);
        let is_foreign = status.nlink() > 0 || (status.len() > 0 && earlier.is_empty());
        let known: Resources = earlier.iter().map(|notice| notice.revoked).collect();
        if is_foreign || !self.revoked.without(known).any() {
            return Ok(());
        }
        let line = serde_json::to_string(self)? + "\n";
        OpenOptions::new().append(true).open(own_link(lockfile))?.write_all(line.as_bytes())
    }
}

/// A file that is to take another's place. The agent adopts it before users can open it, so that
/// there is no moment at which it seems to say that the counters are free.
pub(super) struct Successor {
    path: PathBuf,
    file: File,
    old: File,
}

impl Successor {
    pub fn draft_path(path: &Path) -> PathBuf {
        path.with_added_extension("new")
    }

    pub fn create(path: &Path) -> io::Result<Self> {
        let create = || {
            trust::check(path.parent().unwrap_or(path))?;
            let old = open_regular(OpenOptions::new().read(true), libc::O_NOFOLLOW, path)?;
            let draft = Self::draft_path(path);
            let status = old.metadata()?;
            fs::remove_file(&draft).ok();
            let file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&draft)?;
            // An agent that lacks the capability gives the group its access when it adopts the file.
            fchown(&file, Some(status.uid()), Some(status.gid())).ok();
            copy_status(&old, &file);
            io::Result::Ok(Self { path: path.into(), file, old })
        };
        create().map_err(|error| naming(path, error))
    }

    pub fn put_in_place(&self) -> io::Result<()> {
        self.file
            .set_permissions(self.old.metadata()?.permissions())
            .and_then(|()| fs::rename(Self::draft_path(&self.path), &self.path))
            .map_err(|error| naming(&self.path, error))
    }
}

impl Drop for Successor {
    fn drop(&mut self) {
        fs::remove_file(Self::draft_path(&self.path)).ok();
    }
}

fn naming(path: &Path, error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("cannot replace {}: {error}", path.display()))
}

/// The successors of a lockfile and of its agent file.
pub(super) struct Revocation {
    lockfile: Successor,
    agent_file: Option<Successor>,
}

impl Revocation {
    pub fn prepare(path: &Path) -> io::Result<Self> {
        let path = path.canonicalize().map_err(|error| naming(path, error))?;
        let status = path.metadata()?;
        if status.len() > 0 || status.nlink() > 1 {
            return Err(naming(&path, io::Error::other("it has content, or a second name")));
        }
        let lockfile = Successor::create(&path)?;
        let agent_file = agent_file_path(&path);
        let agent_file = agent_file.exists().then(|| Successor::create(&agent_file)).transpose()?;
        Ok(Self { lockfile, agent_file })
    }

    /// The lockfile goes first, so that a user who finds the new agent file also finds that its own
    /// lock is on an old lockfile. The notice comes last, so that whoever finds it finds new files.
    pub fn commit(self, notice: &RevocationNotice) -> io::Result<()> {
        self.lockfile.put_in_place()?;
        let replaced = self.agent_file.iter().try_for_each(Successor::put_in_place);
        notice.post(&self.lockfile.old).and(replaced)
    }
}

/// Revokes every hold on this lockfile, from outside the agent, which need not be running.
pub fn revoke_all(lockfile: &Path, cause: &str, patience: Duration) -> io::Result<()> {
    let revocation = Revocation::prepare(lockfile)?;
    let start = Instant::now();
    while let Some(Successor { file, old, .. }) = &revocation.agent_file
        && sys::is_write_locked(old, ALIVE_BYTE)
        && !sys::is_write_locked(file, ALIVE_BYTE)
    {
        if start.elapsed() > patience {
            return Err(io::Error::new(io::ErrorKind::TimedOut, "the agent does not answer"));
        }
        std::thread::sleep(ADOPTION_POLL);
    }
    revocation.commit(&RevocationNotice { revoked: Resources::BOTH, cause: cause.into() })
}
