//! `hwperf unlock`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use super::options::LockfileOption;
use super::output::{CommandResult, print_lines};
use super::status::{AgentView, PATIENCE, describe_holders};
use crate::lock::revoke_all;

const RESUME_POLL: Duration = Duration::from_millis(10);

/// Take the counters back from all who hold the lock (root only)
///
/// Kills nothing. Counting resumes although the holders live on, and `hwperf lock` tells its user
/// so. A new lock is honoured as usual.
#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    lockfile: LockfileOption,
}

pub fn run(options: Options) -> CommandResult {
    if !nix::unistd::geteuid().is_root() {
        return Err("only root can take the counters back".into());
    }
    let path = options.lockfile.path()?;
    let before = AgentView::of(&path, PATIENCE)?;
    if before.is_running && !before.answers {
        return Err("the agent does not answer; nothing was changed".into());
    }
    let lock = before.status.lock;
    let others = lock.lockfiles.iter().skip(1).map(PathBuf::from).filter(|other| other.exists());
    // One that fails must not spare the rest.
    let revoke = |path: PathBuf| revoke_all(&path, "by root, with hwperf unlock", PATIENCE);
    let outcomes: Vec<_> = [path.clone()].into_iter().chain(others).map(revoke).collect();
    outcomes.into_iter().collect::<Result<(), _>>()?;
    wait_for_resume(&path);
    let mut lines: Vec<_> =
        describe_holders(&lock.holders).iter().map(|line| format!("revoked {line}")).collect();
    if lines.is_empty() {
        lines.push("nobody held the lock".into());
    }
    print_lines(&lines)?;
    Ok(ExitCode::SUCCESS)
}

/// Or until somebody has taken the lock again.
fn wait_for_resume(path: &Path) {
    let is_resuming = |view: AgentView| {
        view.answers && view.status.lock.held.any() && view.status.lock.holders.is_empty()
    };
    let start = Instant::now();
    while AgentView::of(path, PATIENCE).is_ok_and(is_resuming) && start.elapsed() < PATIENCE {
        std::thread::sleep(RESUME_POLL);
    }
}
