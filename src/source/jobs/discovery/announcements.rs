//! The jobs that a prolog has announced, which exist whether or not they have a cgroup.

use std::collections::{BTreeMap, BTreeSet};
use std::io::ErrorKind;
use std::path::Path;
use std::time::{Duration, Instant};

use super::job::{Announcement, TrackedJob};
use super::mapping::{self, Mapping};
use super::tracker::Tracker;
use super::watch::{CgroupWatches, Changes, Interest, PatternTail};
use crate::os::sysroot::Sysroot;
use crate::slurm::record::{self, Record};
use crate::source::jobs::claims::JobId;
use crate::source::jobs::settings::{GlobLevel, MAX_JOBS, Settings};

/// For how long a job is in a mapping file with neither a cgroup nor a record before it counts as
/// an allocation without a step. Every job is so for a moment, at its start and at its end.
const LISTING_TIME: Duration = Duration::from_secs(3);

/// A job in the mapping files.
struct ListedJob {
    uid: Option<u32>,
    /// When it is to be admitted, unless it is known by then.
    due: Option<Instant>,
}

#[derive(Default)]
pub struct Announcements {
    /// What the mapping directory said when it was last read, until that is taken.
    pub new_mapping: Option<Mapping>,
    mapping_error: Option<String>,
    /// The numbers of the records that have been read.
    records: BTreeSet<u32>,
    record_errors: BTreeMap<u32, String>,
    listed: BTreeMap<u32, ListedJob>,
    /// The jobs that exist only because they are listed.
    admitted: BTreeSet<u32>,
}

impl Announcements {
    pub fn problems(&self) -> impl Iterator<Item = String> {
        self.mapping_error.iter().chain(self.record_errors.values().next()).cloned()
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.listed.values().filter_map(|listed| listed.due).min()
    }

    /// Reads the mapping files and the records that have changed. A scan also renews the watches.
    pub fn read(
        &mut self,
        settings: &Settings,
        changes: &Changes,
        tracker: &mut Tracker,
        watches: &mut CgroupWatches,
        sysroot: &Sysroot,
        now: Instant,
    ) {
        let is_on = !settings.cgroups.0.is_empty();
        let mapping = sysroot.join(settings.mapping_path());
        let directory = record::directory(&mapping);
        let mut numbers = changes.records.clone();
        if changes.needs_scan {
            let mut present = BTreeSet::new();
            if is_on {
                watch_directories(&mapping, &directory, watches);
                let entries = std::fs::read_dir(&directory).into_iter().flatten().flatten();
                let named = entries.filter_map(|e| e.file_name().to_str()?.parse::<u32>().ok());
                present.extend(named.take(2 * MAX_JOBS));
            }
            numbers.extend(present.symmetric_difference(&self.records));
            numbers.extend(self.record_errors.keys());
            numbers.extend(present.iter().filter(|_| changes.concerns_all_jobs));
        }
        for number in numbers {
            let file = directory.join(number.to_string());
            self.record_errors.remove(&number);
            let read = if is_on { Record::read(&file) } else { Err(ErrorKind::NotFound.into()) };
            match read {
                Ok(record) => {
                    self.records.insert(number);
                    tracker.take_record(number, Some(record), now);
                }
                Err(error) if error.kind() == ErrorKind::NotFound => {
                    self.records.remove(&number);
                    tracker.take_record(number, None, now);
                }
                Err(error) => {
                    self.record_errors.insert(number, format!("{}: {error}", file.display()));
                }
            }
        }
        if changes.needs_scan || changes.concerns_mapping {
            let read = if is_on { mapping::read(&mapping) } else { Ok(Mapping::default()) };
            self.mapping_error = read.as_ref().err().cloned();
            let read = read.unwrap_or_default();
            let earlier = std::mem::take(&mut self.listed);
            for (id, uid) in read.jobs().into_iter().take(MAX_JOBS) {
                let Ok(number) = id.parse() else { continue };
                let due = earlier.get(&number).and_then(|listed| listed.due);
                self.listed.insert(number, ListedJob { uid, due });
            }
            self.new_mapping = Some(read);
        }
    }

    /// Ends those of `jobs` that have no cgroup and whose record no longer holds. The epilog of
    /// release 0.2 leaves the record's file in place, so no event tells of that.
    pub fn end_outdated(
        &mut self,
        settings: &Settings,
        jobs: &BTreeSet<JobId>,
        tracker: &mut Tracker,
        sysroot: &Sysroot,
        now: Instant,
    ) {
        for id in jobs {
            let is_only_on_record =
                |job: &&TrackedJob| job.announcement == Announcement::Record && !job.has_cgroup();
            let job = tracker.entries.get(id).filter(is_only_on_record);
            let Some(number) = job.and_then(|job| job.number) else { continue };
            let directory = record::directory(&sysroot.join(settings.mapping_path()));
            let read = Record::read(&directory.join(number.to_string()));
            if read.is_err_and(|error| error.kind() == ErrorKind::NotFound) {
                self.records.remove(&number);
                tracker.take_record(number, None, now);
            }
        }
    }

    /// Makes a job of each number that only the mapping files have, as when the prolog is that of
    /// release 0.2 or a site's own. Under another scheduler such a number may mean anything.
    pub fn follow_listed(&mut self, settings: &Settings, tracker: &mut Tracker, now: Instant) {
        if !settings.seeks_slurm() {
            self.listed.clear();
        }
        self.admitted.retain(|number| {
            let jobs = Vec::from_iter(tracker.named(&number.to_string()));
            let own = jobs.iter().find(|(_, job)| job.announcement == Announcement::Mapping);
            let Some(&(id, _)) = own else { return false };
            let goes_on = jobs.len() == 1 && self.listed.contains_key(number);
            if !goes_on {
                tracker.remove(id, true);
            }
            goes_on
        });
        let wait = if tracker.has_scanned { LISTING_TIME } else { Duration::ZERO };
        for (&number, ListedJob { uid, due }) in &mut self.listed {
            if tracker.is_known(&number.to_string()) {
                *due = None;
            } else if *due.get_or_insert(now + wait) <= now {
                *due = None;
                if let Some((_, job)) = tracker.admit(&format!("job_{number}"), now) {
                    (job.announcement, job.info.uid) = (Announcement::Mapping, *uid);
                    self.admitted.insert(number);
                }
            }
        }
    }
}

/// Watches the two directories, and those in which they will be made if they are missing.
fn watch_directories(mapping: &Path, records: &Path, watches: &mut CgroupWatches) {
    let missing = mapping.ancestors().skip(1).take_while(|parent| !parent.is_dir());
    let mut children = Vec::from_iter([records, mapping].into_iter().chain(missing));
    // The outermost comes first, so that nothing is made unnoticed between two watches.
    while let Some(child) = children.pop() {
        let Some((parent, name)) = child.parent().zip(child.file_name()) else { continue };
        let levels = vec![GlobLevel::Named(name.to_string_lossy().into())];
        watches.add(parent, Interest::Pattern(PatternTail { rank: 0, levels }));
    }
    watches.add(mapping, Interest::Mapping);
    watches.add(records, Interest::Records);
}
