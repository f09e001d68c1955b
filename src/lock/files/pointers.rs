//! Leaves word of the lockfile's place where users may look for it instead.

use std::fs::OpenOptions;
use std::io;
use std::os::unix::fs::{OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};

use super::access;
use super::agent_file::{self, LockStatus, open_regular};
use crate::lock::protocol::{ALIVE_BYTE, agent_file_path, resolved_agent_file_path};
use crate::lock::{place, sys};

/// A user who cannot read the config looks beside the default lockfile, and a script may name
/// the one that the last agent used. Both are pointed to the first of `lockfiles`.
///
/// Returns the statuses that the pointers have overwritten, which were an earlier agent's.
pub fn leave(lockfiles: &[PathBuf]) -> Vec<LockStatus> {
    let mut overwritten = Vec::new();
    let Some(main) = lockfiles.first() else { return overwritten };
    let (default, is_linked) = (place::usual_lockfile(), place::is_linked());
    let mut leave = |lockfile: &PathBuf, may_create: bool| {
        let path = match is_linked && *lockfile == default {
            true => agent_file_path(lockfile),
            false => resolved_agent_file_path(lockfile),
        };
        let is_used = lockfiles.contains(lockfile);
        let create = may_create && !is_used;
        access::make_directory(&path, create)?;
        let mut options = OpenOptions::new();
        options.read(true).write(true).create(create).mode(access::FOR_ANYBODY);
        let file = open_regular(&mut options, libc::O_NOFOLLOW, &path)?;
        let mut status = agent_file::read::<LockStatus>(&file).unwrap_or_default();
        let pointed_to = status.moved_to.take();
        if !is_used && !sys::is_write_locked(&file, ALIVE_BYTE) {
            overwritten.push(status);
            agent_file::point_to(&file, main)?;
            if *lockfile == default
                && !is_linked
                && place::has_moved()
                && *main == place::local_lockfile()
            {
                link(lockfile, main)?;
            }
        }
        io::Result::Ok(pointed_to)
    };
    match leave(&default, true) {
        Ok(pointed_to) => _ = pointed_to.map(|lockfile| leave(&lockfile, false)),
        Err(_) if lockfiles.contains(&default) => {}
        Err(error) if *main == place::local_lockfile() && place::has_moved() => log::warn!(
            "flock(1) must be given {}, since no link to it could be left at {}: {error}",
            main.display(),
            default.display()
        ),
        Err(error) => log::warn!(
            "only users who can read the config will find the lockfile: {}: {error}",
            agent_file_path(&default).display()
        ),
    }
    overwritten
}

/// Makes `flock` on the shared path take each node's own lockfile. Many nodes may do this at once.
fn link(shared: &Path, local: &Path) -> io::Result<()> {
    if shared.metadata().is_ok_and(|status| status.len() > 0) {
        return Err(io::Error::other("the file there has content"));
    }
    let directory = shared.parent().unwrap_or(shared);
    let draft = tempfile::Builder::new().make_in(directory, |path| symlink(local, path))?;
    Ok(draft.persist(shared)?)
}
