//! Opens again a lockfile that an earlier agent honoured, and that is no longer at a path in the
//! config. Its holders were promised the counters, and a restart must not take them away.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::agent_file::{WatchedLockfile, open_regular};
use crate::lock::observe::descriptors::descriptors_named;
use crate::lock::protocol::{Inode, RevocationNotice, agent_file_path, own_link};
use crate::os::fs::with_time_limit;
use crate::os::process::all_pids;

/// Finds each file by its path, or else through a descriptor that some process has of it, trying
/// the `likely` processes first. A file that nobody has open has no holder either. `agent_uid` is
/// the user that the agent runs as.
pub fn reopen(
    mut missing: Vec<WatchedLockfile>,
    likely: Vec<i32>,
    agent_uid: u32,
) -> Vec<(PathBuf, File)> {
    // The list may have been written by an agent with less privilege than this one has.
    missing.retain(|former| agent_file_path(former.path.as_ref()).exists());
    if missing.is_empty() {
        return Vec::new();
    }
    // Users decide how many descriptors there are, so the search has a limit, and each file is
    // passed on as soon as it is found.
    let (sender, found) = std::sync::mpsc::channel();
    let search = move |_: &Path| {
        let take = |former: &WatchedLockfile, link: &Path| {
            let file = open_if_same(link, former.inode, agent_uid).ok().flatten();
            file.is_some_and(|file| sender.send((PathBuf::from(&former.path), file)).is_ok())
        };
        missing.retain(|former| !take(former, former.path.as_ref()));
        let name_of = |former: &WatchedLockfile| {
            Path::new(&former.path).file_name().unwrap_or_default().to_owned()
        };
        let names: Vec<_> = missing.iter().map(name_of).collect();
        for pid in likely.into_iter().chain(all_pids()?) {
            if missing.is_empty() {
                break;
            }
            let descriptors = descriptors_named(pid, |name| names.iter().any(|own| own == name));
            for descriptor in descriptors.into_iter().flatten().flatten() {
                missing.retain(|former| {
                    let is_likely = descriptor.may_be(&name_of(former), former.inode.number);
                    !(is_likely && take(former, &descriptor.link))
                });
            }
        }
        Ok(())
    };
    if let Err(error) = with_time_limit(Path::new("/proc"), search) {
        log::warn!("holders of a replaced lockfile may go unnoticed: /proc: {error}");
    }
    found.try_iter().collect()
}

/// A freed inode's number is used again, so the file also has to look like a lockfile of ours.
fn open_if_same(path: &Path, inode: Inode, agent_uid: u32) -> io::Result<Option<File>> {
    let handle = open_regular(OpenOptions::new().read(true), libc::O_PATH, path)?;
    let status = handle.metadata()?;
    if Inode::of(&status) != inode || ![0, agent_uid].contains(&status.uid()) {
        return Ok(None);
    }
    let file = File::open(own_link(&handle))?;
    Ok((status.len() == 0 || !RevocationNotice::all_in(&file).is_empty()).then_some(file))
}
