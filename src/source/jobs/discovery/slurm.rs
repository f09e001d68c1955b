//! Finds a slurmd whose cgroups are not in the usual place: in a container, or under `CgroupSlice=`.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant};

use super::cgroup::MOUNTS;
use super::watch::{CgroupWatches, Interest, WatchGroup};
use crate::os::rate_limit::RateLimit;
use crate::os::sysroot::Sysroot;
use crate::os::trust::is_trusted_user;
use crate::source::jobs::settings::{Glob, SLURM_V1_JOBS, SLURM_V2_JOBS};

const MAX_DEPTH: usize = 12;
const MAX_DIRECTORIES: usize = 20_000;
/// The v1 hierarchies that jobs are looked for in.
const V1_HIERARCHIES: [&str; 2] = ["cpuset", "freezer"];
/// The directories below the mounts that the fixed patterns cover.
const USUAL_PLACES: [&str; 3] = ["system.slice", "cpuset", "freezer"];
/// How often to search although no change was reported, in case a file system is mounted late.
const INTERVAL: Duration = Duration::from_secs(60);
/// How often to search while a watch is missing.
const UNWATCHED_INTERVAL: Duration = Duration::from_secs(10);
/// However fast cgroups are made, the search takes a hundredth of the time at most.
const DUTY: u32 = 100;
/// The least and the most that one search counts against the rate limit.
const COSTS: (Duration, Duration) = (Duration::from_millis(100), Duration::from_secs(3));

pub struct SlurmSearch {
    pub watches: CgroupWatches,
    /// The patterns of the jobs of each slurmd that was found.
    pub globs: Vec<Glob>,
    searched_at: Option<Instant>,
    has_changed: bool,
    searches: RateLimit,
}

impl SlurmSearch {
    pub fn new(watches: CgroupWatches) -> Self {
        let searches = RateLimit::new(Duration::from_secs(3));
        Self { watches, globs: Vec::new(), searched_at: None, has_changed: false, searches }
    }

    /// When a search that has been put off may go ahead.
    pub fn deadline(&self, now: Instant) -> Option<Instant> {
        self.has_changed.then(|| self.searches.ready_at(now))
    }

    /// Searches if that is due, and says whether `globs` has changed.
    pub fn update(&mut self, sysroot: &Sysroot, now: Instant) -> bool {
        self.has_changed |= self.watches.take_changes().needs_scan;
        let interval = if self.watches.is_complete() { INTERVAL } else { UNWATCHED_INTERVAL };
        let is_due = self.has_changed || self.searched_at.is_none_or(|at| now >= at + interval);
        if !is_due || !self.searches.is_ready(now) {
            return false;
        }
        self.watches.start_over();
        self.watches.renew(WatchGroup::Scan);
        let globs = search(sysroot, &mut self.watches);
        self.watches.prune();
        (self.has_changed, self.searched_at) = (false, Some(now));
        self.searches.spend(now, (now.elapsed() * DUTY).clamp(COSTS.0, COSTS.1));
        globs.is_some_and(|globs| std::mem::replace(&mut self.globs, globs) != self.globs)
    }

    pub fn stop(&mut self) {
        if self.searched_at.take().is_some() {
            self.watches.clear();
            (self.globs, self.has_changed) = (Vec::new(), false);
        }
    }
}

/// The patterns of the jobs of each slurmd outside the usual places. `None` if the agent has run
/// out of descriptors: the earlier patterns then stay, so that their jobs do not seem to end.
pub fn search(sysroot: &Sysroot, watches: &mut CgroupWatches) -> Option<Vec<Glob>> {
    let mounts = sysroot.join(MOUNTS);
    let (mut globs, mut pending) = (Vec::new(), vec![mounts.clone()]);
    for _ in 0..MAX_DIRECTORIES {
        let Some(directory) = pending.pop() else { break };
        let within = directory.strip_prefix(&mounts).unwrap_or(&directory);
        if let Some(jobs) = job_patterns(within) {
            let is_usual = USUAL_PLACES.iter().any(|place| within.parent() == Some(place.as_ref()));
            let top = Path::new(MOUNTS).join(within);
            globs.extend(
                jobs.iter().filter(|_| !is_usual).filter_map(|jobs| Glob::below(&top, jobs)),
            );
        } else if may_hold_slurm(&directory, within) {
            watches.add(&directory, Interest::NewEntries);
            // A directory with two links has no subdirectory. Checking that saves listing the many
            // files of most cgroups.
            if fs::metadata(&directory).is_ok_and(|metadata| metadata.nlink() == 2) {
                continue;
            }
            let entries = match fs::read_dir(&directory) {
                Err(error) if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) => {
                    return None;
                }
                entries => entries.into_iter().flatten().flatten(),
            };
            // A user could make up jobs in a cgroup that is delegated to them.
            let children = entries.filter(|entry| {
                entry.file_type().is_ok_and(|kind| kind.is_dir())
                    && entry.metadata().is_ok_and(|metadata| is_trusted_user(metadata.uid()))
            });
            pending.extend(children.map(|entry| entry.path()));
        }
    }
    globs.sort_by_cached_key(ToString::to_string);
    Some(globs)
}

fn is_in_v1_hierarchy(within: &Path) -> bool {
    V1_HIERARCHIES.iter().any(|hierarchy| within.starts_with(hierarchy))
}

/// The patterns of the jobs below this directory, if it is a slurmd's.
fn job_patterns(within: &Path) -> Option<&'static [&'static str]> {
    match within.file_name()?.to_str()? {
        name if name.ends_with("slurmstepd.scope") => Some(&SLURM_V2_JOBS),
        name if name == "slurm" || name.starts_with("slurm_") => {
            is_in_v1_hierarchy(within).then_some(&[SLURM_V1_JOBS])
        }
        _ => None,
    }
}

fn may_hold_slurm(directory: &Path, within: &Path) -> bool {
    let depth = within.iter().count();
    let is_other_hierarchy =
        || depth == 1 && !is_in_v1_hierarchy(within) && directory.join("tasks").exists();
    depth < MAX_DEPTH && !within.ends_with("user.slice") && !is_other_hierarchy()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::os::inotify::WatchDenials;

    /// The kernel would allow these watches, so one that was tried again would report a change.
    #[test]
    fn a_denied_watch_is_never_tried_again_and_slurm_is_found_by_polling() {
        let root = tempfile::tempdir().unwrap();
        let sysroot = Sysroot::new(root.path());
        let mounts = sysroot.join(MOUNTS);
        fs::create_dir_all(&mounts).unwrap();
        let mut search = SlurmSearch::new(CgroupWatches::new(WatchDenials::denied_at(&mounts)));
        let mut now = Instant::now();
        assert!(!search.update(&sysroot, now));
        let waits = [UNWATCHED_INTERVAL, INTERVAL, Duration::from_secs(86_400)];
        for (number, wait) in waits.into_iter().enumerate() {
            fs::create_dir_all(mounts.join(format!("{number}.slice/slurmstepd.scope"))).unwrap();
            assert!(!search.update(&sysroot, now + UNWATCHED_INTERVAL / 2));
            now += wait;
            assert!(search.update(&sysroot, now));
            assert_eq!(search.globs.len(), (number + 1) * SLURM_V2_JOBS.len());
            assert!(!search.watches.is_complete());
        }
    }
}
