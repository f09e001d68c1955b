//! The thread that does all the slow work: it scans cgroups, and opens their counters.

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};

use super::accounting::exact_slots::ExactSlots;
use super::accounting::{Accounting, Changed, JobEnd, inputs};
use super::discovery::mapping;
use super::discovery::meter::UsageMeter;
use super::discovery::scan::CgroupScan;
use super::discovery::slurm::SlurmSearch;
use super::discovery::tracker::{JobId, JobInfo, Tracker};
use super::discovery::watch::{self, CgroupWatches};
use super::gpu_follower::GpuFollower;
use super::health;
use super::settings::{MAX_JOBS, Settings};
use crate::os::backoff::Backoff;
use crate::os::inotify::WatchDenials;
use crate::os::rate_limit::RateLimit;
use crate::os::users::UserNames;
use crate::source::gpu::Gpu;
use crate::source::perf::Perf;
use crate::source::{Context, Inbox, Published, Source};

/// The wait for the first scan that follows up a change; each later wait is twice as long. A job is
/// set up in steps, and the cgroups below its own are not watched.
const FIRST_FOLLOW_UP: Duration = Duration::from_millis(50);
/// How often jobs are scanned for what inotify does not report, such as CPU hotplug or a change to
/// a parent's cpuset.
const RESCAN_WITH_JOBS: Duration = Duration::from_secs(10);
/// How often a node without jobs is scanned, in case a cgroup file system is mounted late.
const RESCAN_WITHOUT_JOBS: Duration = Duration::from_secs(60);
/// How often to scan while a watch is missing, a scan has failed, or a new job has no known user.
const POLL_INTERVAL: Duration = Duration::from_millis(800);
/// How often to scan while a watch is missing and there is no job.
const IDLE_POLL_INTERVAL: Duration = Duration::from_secs(2);
/// For how long after a job has appeared its user is looked for at every [`POLL_INTERVAL`].
const USER_WAIT: Duration = Duration::from_secs(60);
/// The longest that one pass spends on opening jobs' counters. The rest wait for the next pass.
const OPENING_SLICE: Duration = Duration::from_millis(200);
/// A pass that takes longer than this makes the list of jobs stale. The list does not age between
/// passes, since any change to the cgroups starts one.
const PASS_LIMIT: Duration = Duration::from_secs(3);

/// What the source and its worker both use.
pub struct JobsLinks {
    pub context: Context,
    pub perf: Arc<Perf>,
    pub gpu: Arc<Gpu>,
    pub accounting: Accounting,
    pub meter: UsageMeter,
    /// Holds only the health and its expiry, since a job's values are worked out at each fetch.
    pub published: Published,
}

pub struct JobFinder {
    links: Arc<JobsLinks>,
    inbox: Inbox<Settings>,
    watches: CgroupWatches,
    slurm: SlurmSearch,
    /// Readable when either `watches` or the watches of `slurm` have an event.
    changes: Option<Epoll>,
    tracker: Tracker,
    /// The jobs as they were last given to the accounting.
    entered: BTreeMap<JobId, JobInfo>,
    /// The revision of the perf source's metrics that was last given to the accounting.
    events_revision: Option<u64>,
    user_names: UserNames,
    slots: ExactSlots,
    gpus: GpuFollower,
    next_scan: Instant,
    /// What the last scan found wrong.
    faults: Vec<String>,
    must_poll: bool,
    /// There has been a scan since the jobs' usage was read.
    is_usage_due: bool,
}

impl JobFinder {
    pub fn new(links: Arc<JobsLinks>, inbox: Inbox<Settings>) -> Self {
        let denials = WatchDenials::new("jobs");
        Self {
            watches: CgroupWatches::new(denials.clone()),
            slurm: SlurmSearch::new(CgroupWatches::new(denials)),
            changes: Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).ok(),
            tracker: Tracker::default(),
            entered: BTreeMap::new(),
            events_revision: None,
            user_names: UserNames::new(inbox.waker()),
            slots: ExactSlots::default(),
            gpus: GpuFollower::new(links.gpu.clone(), inbox.waker()),
            next_scan: Instant::now(),
            faults: Vec::new(),
            must_poll: false,
            is_usage_due: false,
            links,
            inbox,
        }
    }

    pub fn run(mut self) {
        let mut passes = RateLimit::new(Duration::from_secs(1));
        let mut follow_ups = Backoff::new(FIRST_FOLLOW_UP, RESCAN_WITH_JOBS);
        let mut earlier_settings = None;
        let mut changed = Changed::JustNow;
        while let Some(settings) = self.inbox.settings() {
            let now = Instant::now();
            let limit = now + PASS_LIMIT;
            // After a stall the list stays stale until a whole pass has been quick.
            self.links
                .published
                .update(|publication| _ = publication.fresh_until.get_or_insert(limit));
            let earlier = earlier_settings.replace(settings.clone());
            let is_reconfigured = earlier.is_none_or(|earlier| !Arc::ptr_eq(&earlier, &settings));
            let has_moved = self.seek_slurm(&settings, now);
            if self.watches.take_changes() || is_reconfigured || has_moved {
                follow_ups.reset();
                self.next_scan = now;
                // The agent must learn this pass's deadline to log a stall on time. A pass that
                // only a timer has started does not wake it, so that an idle agent sleeps.
                (self.links.context.wake)();
            }
            if now >= self.next_scan {
                self.scan(&settings, now);
                self.next_scan = now + self.rescan_wait(follow_ups.next_wait(), now);
            }
            let scan_time = now.elapsed();
            if Instant::now() < limit {
                self.links.accounting.set_keep_ended(settings.keep_ended);
                self.read_usage();
                self.enter_jobs(changed);
                self.open_counters();
                self.gpus.enter(&self.tracker, &self.links.accounting, changed);
            }
            if Instant::now() < limit {
                changed = Changed::JustNow;
                self.publish_health();
            } else {
                changed = Changed::DuringStall;
                self.next_scan = now;
            }

            // However fast cgroups change, scanning takes a tenth of the time at most. The pause is
            // capped all the same, so that a new job shows within a second.
            let cost =
                (scan_time * 10).clamp(Duration::from_millis(50), Duration::from_millis(500));
            passes.spend(now, cost);
            std::thread::sleep(passes.ready_at(now).saturating_duration_since(Instant::now()));
            self.wait();
        }
        self.links.accounting.set_jobs(BTreeMap::new(), &BTreeMap::new(), Changed::JustNow);
    }

    fn wait(&self) {
        let put_off = [self.gpus.deadline(), self.slurm.deadline(Instant::now())];
        let deadline = put_off.into_iter().flatten().fold(self.next_scan, Instant::min);
        let (Some(changes), Some(search)) = (&self.changes, self.slurm.watches.descriptor()) else {
            return self.inbox.wait(self.watches.descriptor(), deadline);
        };
        for descriptor in self.watches.descriptor().into_iter().chain([search]) {
            // Adding a descriptor that is already in the set fails, and does no harm.
            changes.add(descriptor, EpollEvent::new(EpollFlags::EPOLLIN, 0)).ok();
        }
        self.inbox.wait(Some(changes.0.as_fd()), deadline);
    }

    /// Says whether a slurmd has come or gone outside the usual places.
    fn seek_slurm(&mut self, settings: &Settings, now: Instant) -> bool {
        if !settings.seeks_slurm() {
            self.slurm.stop();
            return false;
        }
        self.slurm.update(&self.links.context.sysroot, now)
    }

    fn rescan_wait(&self, follow_up: Duration, now: Instant) -> Duration {
        let mut jobs = self.tracker.entries.values();
        let lacks_user = jobs.any(|job| job.info.uid.is_none() && now < job.appeared + USER_WAIT);
        match (self.tracker.entries.is_empty(), self.must_poll || lacks_user) {
            (true, false) => RESCAN_WITHOUT_JOBS,
            (true, true) => IDLE_POLL_INTERVAL,
            (false, false) => follow_up,
            (false, true) => follow_up.min(POLL_INTERVAL),
        }
    }

    fn scan(&mut self, settings: &Settings, now: Instant) {
        let sysroot = &self.links.context.sysroot;
        self.watches.begin();
        let mut scan = CgroupScan::new(sysroot, &mut self.watches);
        let found = scan.jobs(&[&settings.cgroups.0[..], &self.slurm.globs].concat());
        if let Some(mapping_dir) = &settings.gpu_mapping_dir {
            // This is done only to set watches, since the directory may be made later.
            scan.directories(&mapping_dir.glob);
        }
        let CgroupScan { error, is_inconclusive, .. } = scan;
        self.faults = Vec::from_iter(error);
        // An inconclusive scan ends no job. One that was dropped because the agent had run out of
        // descriptors would come back without its totals.
        let refused = if is_inconclusive { 0 } else { self.tracker.update(found, now) };
        if refused > 0 {
            self.faults.push(format!("{refused} jobs are left out; the limit is {MAX_JOBS}"));
        }
        self.faults.extend(self.tracker.inspect(sysroot, &mut self.watches, now));
        self.slots.assign(&mut self.tracker, if settings.exact { settings.max_exact.0 } else { 0 });

        let mut assignments = Ok(Default::default());
        if settings.gpu_mapping_dir.is_some() || !self.tracker.entries.is_empty() {
            let directory = sysroot.join(settings.mapping_path());
            self.watches.add(&directory, watch::ENTRIES | watch::WRITES, None);
            assignments = mapping::read(&directory).map_err(|error| self.faults.push(error));
        }
        self.gpus.set_assignments(assignments.unwrap_or_default());
        self.is_usage_due = true;

        self.watches.end();
        let unwatched = |errno| format!("cgroups are polled, because inotify failed: {errno}");
        self.faults.extend(self.watches.failure.map(unwatched));
        self.must_poll = is_inconclusive || !self.watches.is_complete();
    }

    fn enter_jobs(&mut self, changed: Changed) {
        let JobsLinks { accounting, meter, perf, context, .. } = &*self.links;
        let revision = Some(perf.revision().metrics);
        if !self.tracker.entries.is_empty() && self.events_revision != revision {
            self.events_revision = revision;
            accounting.set_cpu_inputs(inputs::of_cpus(&perf.dynamic_metrics(), &context.ids));
        }
        self.tracker.name_users(&mut self.user_names);
        let infos = self.tracker.infos();
        let end = |(id, abandoned_since)| (id, JobEnd { usage: meter.take(id), abandoned_since });
        let ends: BTreeMap<_, _> =
            std::mem::take(&mut self.tracker.ended).into_iter().map(end).collect();
        if infos != self.entered {
            accounting.set_jobs(infos.clone(), &ends, changed);
            self.entered = infos;
        }
        accounting.take_first_readings();
    }

    fn open_counters(&mut self) {
        let JobsLinks { accounting, perf, context, .. } = &*self.links;
        let (plan, start) = (perf.cgroup_plan(), Instant::now());
        let refused = self.slots.refusals().count();
        for id in self.slots.due(&self.tracker, &plan) {
            if start.elapsed() > OPENING_SLICE {
                self.next_scan = start;
                return;
            }
            let job = &self.tracker.entries[&id];
            if let Some(counters) = self.slots.open(id, job, &plan, &context.sysroot) {
                accounting.set_exact(id, counters);
            }
        }
        // Scan again at once, so that the jobs that were just refused are charged by cpuset.
        if self.slots.refusals().count() > refused {
            self.next_scan = start;
        }
    }

    fn read_usage(&mut self) {
        if std::mem::take(&mut self.is_usage_due) {
            self.links.meter.follow(&self.tracker);
        }
    }

    /// Ends a pass: publishes the health, and lifts the deadline by which the worker counts as
    /// stuck.
    fn publish_health(&self) {
        let (accounting, remarks) = (&self.links.accounting, self.gpus.problems());
        let health = health::of_jobs(accounting, &self.tracker, &self.slots, &self.faults, remarks);
        self.links.published.update(|publication| {
            publication.health = health;
            publication.fresh_until = None;
        });
    }
}
