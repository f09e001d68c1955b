//! Keeps the tracker up to date. An event about one cgroup costs work for that cgroup alone.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::path::Path;
use std::time::{Duration, Instant};

use super::announcements::Announcements;
use super::cpu_use::CpuUse;
use super::job::cpus::{self, Cores};
use super::job::task::TaskReaders;
use super::job::{Inspector, owner};
use super::scan::CgroupScan;
use super::schedule::Schedule;
use super::tracker::{Departure, JobId, Tracker};
use super::watch::{CgroupWatches, ChangedDirectory, Changes, WatchGroup};
use crate::os::clock::thread_cpu_time;
use crate::os::cpulist::CpuList;
use crate::os::rate_limit::RateLimit;
use crate::os::sysroot::Sysroot;
use crate::source::jobs::settings::{Glob, MAX_JOBS, Settings};

/// How often the patterns are scanned although nothing was reported, in case a cgroup file system
/// is mounted late.
const RESCAN_INTERVAL: Duration = Duration::from_secs(60);
/// How often everything is scanned while a watch is missing or a scan has failed, with jobs and
/// without.
const POLL_INTERVAL: Duration = Duration::from_millis(800);
const IDLE_POLL_INTERVAL: Duration = Duration::from_secs(2);
/// The longest that one pass spends on inspecting jobs. The rest wait for the next pass.
const INSPECTION_SLICE: Duration = Duration::from_millis(50);
/// Inspections that no event has asked for take a twentieth of a CPU at most. They have a limit of
/// their own, so that they never keep an event waiting.
const FOLLOW_UP_DUTY: u32 = 20;

pub struct JobFinder {
    sysroot: Sysroot,
    pub tracker: Tracker,
    pub watches: CgroupWatches,
    pub announcements: Announcements,
    pub tasks: TaskReaders,
    pub cpu_use: CpuUse,
    /// Whether the last scan found a directory in which the scheduler makes its jobs' cgroups.
    pub has_found_scheduler: bool,
    /// The CPU time that has gone on inspections which no event had asked for.
    pub follow_up_time: Duration,
    follow_ups: RateLimit,
    schedule: Schedule,
    cores: Cores,
    online: Option<CpuList>,
    scanned_at: Option<Instant>,
    scan_error: Option<String>,
    is_inconclusive: bool,
    job_problems: BTreeMap<JobId, String>,
    /// The names of the cgroups whose jobs went in the last pass. Under v1 the events about their
    /// other directories may come a pass later.
    just_gone: BTreeSet<OsString>,
}

impl JobFinder {
    pub fn new(sysroot: Sysroot, watches: CgroupWatches) -> Self {
        Self {
            sysroot,
            tracker: Tracker::default(),
            watches,
            announcements: Announcements::default(),
            tasks: TaskReaders::default(),
            cpu_use: CpuUse::default(),
            has_found_scheduler: false,
            follow_up_time: Duration::ZERO,
            follow_ups: RateLimit::new(Duration::from_secs(1)),
            schedule: Schedule::default(),
            cores: Cores::default(),
            online: None,
            scanned_at: None,
            scan_error: None,
            is_inconclusive: false,
            job_problems: BTreeMap::new(),
            just_gone: BTreeSet::new(),
        }
    }

    fn must_poll(&self) -> bool {
        self.is_inconclusive || !self.watches.is_complete()
    }

    fn next_scan(&self) -> Option<Instant> {
        let wait = match (self.must_poll(), self.tracker.entries.is_empty()) {
            (false, _) => RESCAN_INTERVAL,
            (true, false) => POLL_INTERVAL,
            (true, true) => IDLE_POLL_INTERVAL,
        };
        Some(self.scanned_at? + wait)
    }

    /// When [`Self::update`] is next due, if no event comes.
    pub fn deadline(&self) -> Option<Instant> {
        let jobs = self.schedule.deadline().map(|due| self.follow_ups.ready_at(due));
        let listed = self.announcements.deadline();
        [self.next_scan(), jobs, listed, self.cpu_use.review_at].into_iter().flatten().min()
    }

    /// Whether jobs that have changed are still waiting to be inspected.
    pub fn has_backlog(&self) -> bool {
        !self.tracker.to_inspect.is_empty()
    }

    /// What keeps jobs from being found, or from being read.
    pub fn problems(&self) -> Vec<String> {
        let refused = self.tracker.refused;
        let left_out = || format!("{refused} jobs are left out; the limit is {MAX_JOBS}");
        let unwatched = |errno| format!("cgroups are polled, because inotify failed: {errno}");
        let own = [
            self.scan_error.clone(),
            (refused > 0).then(left_out),
            self.job_problems.values().next().cloned(),
            self.watches.failure.map(unwatched),
        ];
        own.into_iter().flatten().chain(self.announcements.problems()).collect()
    }

    /// Takes in the changes, and does what is due. Gives the jobs that it has inspected.
    /// `more_globs` are the patterns of any slurmd outside the usual places.
    pub fn update(
        &mut self,
        settings: &Settings,
        more_globs: &[Glob],
        mut changes: Changes,
        now: Instant,
    ) -> BTreeSet<JobId> {
        if self.schedule.start_round(now) {
            let online = cpus::online(&self.sysroot).ok();
            let earlier = std::mem::replace(&mut self.online, online);
            changes.concerns_all_jobs |= earlier.is_some() && earlier != self.online;
        }
        if self.next_scan().is_none_or(|due| due <= now) {
            changes.needs_scan = true;
            changes.concerns_all_jobs |= self.scanned_at.is_none() || self.must_poll();
        }
        // Only a whole scan can tell which job gets the room that another has left.
        changes.needs_scan |= changes.concerns_all_jobs
            || self.tracker.refused > 0 && !changes.directories.is_empty();
        if changes.concerns_all_jobs {
            self.watches.start_over();
            self.watches.renew(WatchGroup::InheritedCpusets);
            self.cores = Cores::default();
        }
        if changes.needs_scan {
            self.watches.renew(WatchGroup::Scan);
            (self.scanned_at, self.tracker.refused) = (Some(now), 0);
        }

        // A prolog runs before its job's cgroup is made, so its record is taken first.
        let Self { announcements, tracker, watches, sysroot, .. } = self;
        announcements.read(settings, &changes, tracker, watches, sysroot, now);
        self.scan(settings, more_globs, &changes, now);
        self.count_unseen(&changes.directories, now);
        for answer in self.tasks.take_answers() {
            self.tracker.take_answer(answer);
        }
        self.announcements.follow_listed(settings, &mut self.tracker, now);

        let mut inspected = self.inspect(&changes, now);
        let Self { announcements, tracker, sysroot, .. } = self;
        announcements.end_outdated(settings, &inspected, tracker, sysroot, now);
        inspected.retain(|id| tracker.entries.contains_key(id));
        self.tracker.has_scanned |= changes.needs_scan && !self.is_inconclusive;
        for &Departure { id, .. } in &self.tracker.departures {
            self.watches.renew(WatchGroup::Job(id));
            self.schedule.forget(id);
            self.cpu_use.forget(id);
            self.tasks.forget(id);
            self.job_problems.remove(&id);
        }
        self.cpu_use.review(&mut self.tracker, &inspected, &self.sysroot, now);
        self.watches.prune();
        inspected
    }

    fn scan(&mut self, settings: &Settings, more_globs: &[Glob], changes: &Changes, now: Instant) {
        let mut scan = CgroupScan::new(&self.sysroot, &mut self.watches);
        let mut places = None;
        if changes.needs_scan {
            scan.all(&[&settings.cgroups.0[..], more_globs].concat());
            (self.scan_error, self.is_inconclusive, self.has_found_scheduler) =
                (None, false, false);
        } else {
            changes.directories.iter().for_each(|changed| scan.below(&changed.path, &changed.tail));
            places = Some(Vec::from_iter(changes.directories.iter().map(|c| c.path.as_path())));
        }
        self.scan_error = self.scan_error.take().or(scan.error);
        self.has_found_scheduler |= scan.has_found_scheduler;
        self.is_inconclusive |= scan.is_inconclusive;
        // An inconclusive scan ends no job. One that was dropped because the agent had run out of
        // descriptors would come back without its totals.
        if !scan.is_inconclusive {
            self.tracker.take_directories(places.as_deref(), scan.found, now);
        }
    }

    /// Gives a run to each job whose cgroup had gone again before it could be looked at.
    fn count_unseen(&mut self, changed: &[ChangedDirectory], now: Instant) {
        let name_of = |path: &Path| path.file_name().unwrap_or_default().to_owned();
        let gone =
            self.tracker.departures.iter().map(|gone| name_of((*gone.job.info.cgroup).as_ref()));
        let earlier = std::mem::replace(&mut self.just_gone, gone.collect());
        for ChangedDirectory { path, .. } in
            changed.iter().filter(|changed| changed.is_new && changed.tail.levels.is_empty())
        {
            let name = name_of(path);
            let text = name.to_string_lossy();
            if self.tracker.covers(path)
                || self.tracker.is_known(&text)
                || path.exists()
                || earlier.contains(&name)
                || !self.just_gone.insert(name.clone())
            {
                continue;
            }
            if let Some((id, job)) = self.tracker.admit(&text, now) {
                job.set_cgroup_path(path, &self.sysroot);
                job.info.uid = owner::by_path(path);
                self.tracker.remove(id, true);
            }
        }
    }

    /// Inspects the jobs that have changed, the latest first since it may be short, and then those
    /// that are due.
    fn inspect(&mut self, changes: &Changes, now: Instant) -> BTreeSet<JobId> {
        let Self { tracker, schedule, sysroot, watches, cores, .. } = self;
        tracker.revision += u64::from(!changes.jobs.is_empty());
        tracker.to_inspect.extend(&changes.jobs);
        if changes.concerns_all_jobs {
            tracker.entries.keys().for_each(|&id| schedule.make_due(id, now));
        }
        let mut inspector = Inspector { sysroot, watches, cores, now };
        let (mut inspected, start) = (BTreeSet::new(), Instant::now());
        while start.elapsed() < INSPECTION_SLICE {
            let changed = tracker.to_inspect.pop_last();
            let due = || schedule.first_due(now).filter(|_| self.follow_ups.is_ready(now));
            let Some(id) = changed.or_else(due) else { break };
            let cpu_time = thread_cpu_time();
            let Some(job) = tracker.entries.get_mut(&id) else {
                schedule.forget(id);
                continue;
            };
            if job.has_outlived_its_record() {
                // One that an earlier agent has already ended is not ended again.
                let was_followed = job.is_inspected;
                tracker.remove(id, was_followed);
                continue;
            }
            match job.inspect(id, &mut inspector) {
                Ok(()) => self.job_problems.remove(&id),
                Err(problem) => self.job_problems.insert(id, problem),
            };
            self.tasks.waiting.extend(job.next_question(id, inspector.sysroot));
            if changed.is_some() {
                schedule.note_change(id, now);
            } else {
                let cost = thread_cpu_time().saturating_sub(cpu_time);
                self.follow_up_time += cost;
                self.follow_ups.spend(now, cost * FOLLOW_UP_DUTY);
            }
            schedule.note_inspection(id, now);
            tracker.note_change(id);
            inspected.insert(id);
        }
        inspected
    }
}
