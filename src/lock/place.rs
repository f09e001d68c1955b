//! Where the lockfile is if the config does not say.
//!
//! Nodes with a network root share the PMDA directory. With a lockfile there, only one of their
//! agents would count, and one user's lock would stop them all. So it moves to the run directory.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use super::sys;
use crate::os::pcp_env;

pub fn lockfile_of(agent: &str) -> PathBuf {
    pcp_env::pmdas_dir().join(agent).join("perflock")
}

/// The path that users know.
pub fn usual_lockfile() -> PathBuf {
    lockfile_of("hwperf")
}

/// The path that stands in for the usual one.
pub fn local_lockfile() -> PathBuf {
    pcp_env::run_dir().join("hwperf/perflock")
}

/// Whether the usual path is the link that an agent has left to the local one.
pub fn is_linked() -> bool {
    fs::read_link(usual_lockfile()).is_ok_and(|target| target == local_lockfile())
}

/// Whether the local lockfile stands in for the usual one. The answer holds while a process lives.
pub fn has_moved() -> bool {
    static HAS_MOVED: LazyLock<bool> = LazyLock::new(|| {
        let lockfile = usual_lockfile();
        // An admin's own link decides where the lockfile is.
        is_linked() || !lockfile.is_symlink() && is_on_network(&lockfile)
    });
    *HAS_MOVED
}

/// It opens no lockfile, since that would wake the agent, and closing one drops this process's locks.
fn is_on_network(lockfile: &Path) -> bool {
    let directory = lockfile.ancestors().skip(1).find_map(|directory| File::open(directory).ok());
    directory.is_some_and(|directory| sys::network_file_system(&directory).is_some())
}

/// The file that the agent uses for a path that the config names or implies.
pub fn for_agent(named: PathBuf) -> PathBuf {
    if named == usual_lockfile() && has_moved() { local_lockfile() } else { named }
}

/// The same for a user, whose container may show a directory of this node as a network's.
pub fn for_user(named: PathBuf) -> PathBuf {
    Some(for_agent(named.clone())).filter(|path| path.exists()).unwrap_or(named)
}
