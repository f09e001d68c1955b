//! The thread that does all the slow work: it finds jobs, opens their counters and saves their totals.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};

use super::accounting::exact_slots::ExactSlots;
use super::accounting::{Accounting, Changed, JobChange, JobEnd, inputs};
use super::discovery::finder::JobFinder;
use super::discovery::slurm::SlurmSearch;
use super::discovery::tracker::{Departure, JobId};
use super::discovery::watch::CgroupWatches;
use super::gpu_follower::GpuFollower;
use super::health;
use super::restart::{Restart, RunningJobs, StoppedJob};
use super::settings::Settings;
use super::usage::meter::UsageMeter;
use super::usage::total::UsageTotal;
use super::user_names::JobUserNames;
use crate::os::clock::thread_cpu_time;
use crate::os::inotify::WatchDenials;
use crate::os::rate_limit::RateLimit;
use crate::source::gpu::Gpu;
use crate::source::perf::Perf;
use crate::source::{Context, Inbox, Published, Source};

/// The longest that one pass spends on opening jobs' counters. The rest wait for the next pass.
const OPENING_SLICE: Duration = Duration::from_millis(200);
/// A pass that takes longer than this makes the list of jobs stale. The list does not age between
/// passes, since any change to the cgroups starts one.
const PASS_LIMIT: Duration = Duration::from_secs(3);
/// However fast cgroups change, passes take a tenth of a CPU at most, besides the follow-ups.
const DUTY: u32 = 10;
/// The least and the most that one pass counts against that. The most lets a new job show within a
/// second.
const COSTS: (Duration, Duration) = (Duration::from_millis(2), Duration::from_millis(500));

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

pub struct JobsWorker {
    links: Arc<JobsLinks>,
    inbox: Inbox<Settings>,
    finder: JobFinder,
    slurm: SlurmSearch,
    /// Readable when the watches of either `finder` or `slurm` have an event.
    events: Option<Epoll>,
    restart: Restart,
    /// The revision of the perf source's metrics that was last given to the accounting.
    events_revision: Option<u64>,
    user_names: JobUserNames,
    slots: ExactSlots,
    gpus: GpuFollower,
    /// The jobs that have been inspected since their usage was read.
    inspected: BTreeSet<JobId>,
    /// Whether the jobs that were there before this agent have been entered.
    has_resumed: bool,
    /// The last pass has left work for another.
    is_unfinished: bool,
}

impl JobsWorker {
    pub fn new(links: Arc<JobsLinks>, inbox: Inbox<Settings>) -> Self {
        let denials = WatchDenials::new("jobs");
        let Context { sysroot, state_dir, .. } = &links.context;
        Self {
            finder: JobFinder::new(sysroot.clone(), CgroupWatches::new(denials.clone())),
            slurm: SlurmSearch::new(CgroupWatches::new(denials)),
            events: Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).ok(),
            restart: Restart::load(state_dir.as_deref(), &links.accounting),
            events_revision: None,
            user_names: JobUserNames::new(inbox.waker()),
            slots: ExactSlots::default(),
            gpus: GpuFollower::new(links.gpu.clone(), inbox.waker()),
            inspected: BTreeSet::new(),
            has_resumed: false,
            is_unfinished: false,
            links,
            inbox,
        }
    }

    pub fn run(mut self) {
        let mut passes = RateLimit::new(Duration::from_secs(1));
        let mut last_settings: Option<Arc<Settings>> = None;
        let mut changed = Changed::JustNow;
        while let Some(settings) = self.inbox.settings() {
            let now = Instant::now();
            let limit = now + PASS_LIMIT;
            // After a stall the list stays stale until a whole pass has been quick.
            self.links
                .published
                .update(|publication| _ = publication.fresh_until.get_or_insert(limit));
            let earlier = last_settings.replace(settings.clone());
            let is_reconfigured = earlier.is_none_or(|earlier| !Arc::ptr_eq(&earlier, &settings));
            let cpu_time = self.pass_cpu_time();
            self.find_jobs(&settings, is_reconfigured, now);
            if Instant::now() < limit {
                self.enter_jobs(&settings, is_reconfigured, changed);
                self.gpus.enter(&self.finder.tracker, &self.links.accounting, changed);
                self.restart.save_ended(&self.links.accounting, now);
                self.open_counters();
            }
            if Instant::now() < limit {
                changed = Changed::JustNow;
                self.publish_health();
            } else {
                (changed, self.is_unfinished) = (Changed::DuringStall, true);
            }
            let cost = self.pass_cpu_time().saturating_sub(cpu_time);
            passes.spend(now, (cost * DUTY).clamp(COSTS.0, COSTS.1));
            self.inbox.pause_until(passes.ready_at(now));
            self.wait();
        }
        self.stop(last_settings, changed);
    }

    /// The thread's CPU time so far, without that of the follow-ups, which have their own limit.
    fn pass_cpu_time(&self) -> Duration {
        thread_cpu_time().saturating_sub(self.finder.follow_up_time)
    }

    fn wait(&mut self) {
        if std::mem::take(&mut self.is_unfinished) {
            return;
        }
        let put_off = [self.gpus.deadline(), self.slurm.deadline(Instant::now())];
        let timers = [self.finder.deadline(), self.links.accounting.last_expiry()];
        let deadline = put_off.into_iter().chain(timers).flatten().min();
        let own = self.finder.watches.descriptor();
        let (Some(events), Some(search)) = (&self.events, self.slurm.watches.descriptor()) else {
            return self.inbox.wait(own, deadline);
        };
        for descriptor in own.into_iter().chain([search]) {
            // Adding a descriptor that is already in the set fails, and does no harm.
            events.add(descriptor, EpollEvent::new(EpollFlags::EPOLLIN, 0)).ok();
        }
        self.inbox.wait(Some(events.0.as_fd()), deadline);
    }

    fn find_jobs(&mut self, settings: &Settings, is_reconfigured: bool, now: Instant) {
        let JobsLinks { context, meter, .. } = &*self.links;
        let mut changes = self.finder.watches.take_changes();
        changes.jobs.extend(meter.take_emptied());
        changes.concerns_all_jobs |= is_reconfigured;
        if settings.seeks_slurm() {
            changes.needs_scan |= self.slurm.update(&context.sysroot, now);
        } else {
            self.slurm.stop();
        }
        if changes.any() {
            // The agent must learn this pass's deadline to log a stall on time. A pass that only a
            // timer has started does not wake it, so that an idle agent sleeps.
            (context.wake)();
        }
        self.inspected.extend(self.finder.update(settings, &self.slurm.globs, changes, now));
        self.gpus.note_inspected(&self.inspected);
        self.finder.tasks.start(&context.sysroot, &self.inbox.waker(), now);
        self.is_unfinished |= self.finder.has_backlog();
        if let Some(mapping) = self.finder.announcements.new_mapping.take() {
            self.gpus.set_assignments(mapping);
        }
    }

    /// Gives the accounting the jobs that have gone, come or changed.
    fn enter_jobs(&mut self, settings: &Settings, is_reconfigured: bool, changed: Changed) {
        let mut changes = self.take_departures();
        let mut resumed = BTreeMap::new();
        if !self.has_resumed {
            let tracker = &mut self.finder.tracker;
            for &id in &self.inspected {
                let Some(job) = tracker.entries.get_mut(&id) else { continue };
                resumed.extend(self.restart.resume(job).map(|progress| (id, Box::new(progress))));
            }
            tracker.to_inspect.extend(resumed.keys());
            self.is_unfinished |= !resumed.is_empty();
        }
        self.read_usage();

        let JobsLinks { accounting, perf, context, .. } = &*self.links;
        let tracker = &mut self.finder.tracker;
        self.slots.assign(tracker, if settings.exact { settings.max_exact.0 } else { 0 });
        self.user_names.give(tracker);
        let updated = |(id, info)| JobChange::Updated(id, Box::new(info), resumed.remove(&id));
        let infos = tracker.take_infos();
        infos.iter().for_each(|(id, info)| self.gpus.note_change(*id, info));
        changes.extend(infos.into_iter().map(updated));

        let revision = Some(perf.revision().metrics);
        if !tracker.entries.is_empty() && self.events_revision != revision {
            self.events_revision = revision;
            accounting.set_cpu_inputs(inputs::of_cpus(&perf.dynamic_metrics(), &context.ids));
        }
        accounting.set_keep_ended(settings.keep_ended);
        if !self.has_resumed
            && tracker.has_scanned
            && tracker.entries.values().all(|job| job.is_inspected)
        {
            self.has_resumed = true;
            let runs = BTreeSet::from_iter(tracker.entries.values().map(|job| job.info.run));
            self.restart.end_the_rest(|run| runs.contains(&run), accounting);
        }
        if !changes.is_empty() || is_reconfigured {
            accounting.change_jobs(changes, changed);
        }
        accounting.take_first_readings();
    }

    fn take_departures(&mut self) -> Vec<JobChange> {
        let mut changes = Vec::new();
        for Departure { id, mut job, has_ended } in
            std::mem::take(&mut self.finder.tracker.departures)
        {
            self.slots.forget(id);
            self.restart.forget_steps(&job);
            self.user_names.forget(id, &mut job.info);
            let (mut usage, last) = self.links.meter.totals(id);
            self.links.meter.forget(id);
            last.inspect(|last| usage.add(last));
            let abandoned_since = job.occupancy.abandoned_since().filter(|_| job.info.is_abandoned);
            changes.push(match has_ended {
                true => JobChange::Ended(id, Box::new(job.info), JobEnd { usage, abandoned_since }),
                false => JobChange::Forgotten(id),
            });
        }
        changes
    }

    fn read_usage(&mut self) {
        let waker = self.inbox.waker();
        for id in std::mem::take(&mut self.inspected) {
            let Some(job) = self.finder.tracker.entries.get(&id) else { continue };
            let history = self.restart.take_history(job);
            let earlier = || {
                // Where the scheduler makes no cgroups, a job without one may be busy.
                let is_idle = self.finder.has_found_scheduler && !job.has_cgroup();
                let total = if is_idle { UsageTotal::zero() } else { UsageTotal::default() };
                match job.record.is_some() && job.is_older_than_agent {
                    true => self.restart.earlier_usage(job, total),
                    false => total,
                }
            };
            if let Some(total) = self.links.meter.follow(id, job, earlier, history, &waker) {
                self.restart.save_steps(job, total);
            }
        }
    }

    fn open_counters(&mut self) {
        let JobsLinks { accounting, perf, context, .. } = &*self.links;
        let (plan, start, tracker) = (perf.cgroup_plan(), Instant::now(), &mut self.finder.tracker);
        for id in self.slots.due(tracker, &plan) {
            if start.elapsed() > OPENING_SLICE || self.inbox.settings().is_none() {
                self.is_unfinished = true;
                return;
            }
            if let Some(counters) =
                self.slots.open(id, &tracker.entries[&id], &plan, &context.sysroot)
            {
                accounting.set_exact(id, counters);
            } else if self.slots.refusals.contains_key(&id) {
                // The next pass has the job charged by cpuset.
                tracker.note_change(id);
                self.is_unfinished = true;
            }
        }
    }

    /// Ends a pass: publishes the health, and lifts the deadline by which the worker counts as
    /// stuck.
    fn publish_health(&self) {
        let health = health::of_jobs(&self.links.accounting, &self.finder, &self.slots, &self.gpus);
        self.links.published.update(|publication| {
            // The source is starting until it has all the jobs that were there before it.
            if self.has_resumed || !self.finder.has_backlog() {
                publication.health = health;
            }
            publication.fresh_until = None;
        });
    }

    /// Saves every job for the next agent.
    ///
    /// A pmcd that is stopping kills the agent after 150 ms, and reading the cgroups may take longer.
    /// So the jobs are first saved as they were last read, and then again with the last events and
    /// fresh readings. If the agent is killed between the two, the first stands.
    fn stop(mut self, settings: Option<Arc<Settings>>, changed: Changed) {
        self.links.accounting.charge_up_to_now();
        self.restart.append_at_stop(self.running_jobs(), &self.links.accounting);
        // The file must not be replaced while it has jobs that this agent has yet to take up.
        let fresh = settings.filter(|_| self.has_resumed).map(|settings| {
            self.find_jobs(&settings, false, Instant::now());
            self.enter_jobs(&settings, false, changed);
            self.finder.tracker.entries.keys().for_each(|&id| self.links.meter.read_now(id));
            self.links.accounting.charge_up_to_now();
            self.running_jobs()
        });
        // No fetch may be given higher totals than those that the next agent starts from.
        let ids = self.finder.tracker.entries.keys().copied();
        self.links.accounting.change_jobs(ids.map(JobChange::Forgotten).collect(), changed);
        if let Some(fresh) = fresh {
            self.restart.replace_at_stop(fresh, &self.links.accounting);
        }
    }

    /// The running jobs as they stand. This reads no file.
    fn running_jobs(&self) -> RunningJobs {
        let JobsLinks { accounting, meter, .. } = &*self.links;
        self.restart.describe(self.finder.tracker.entries.iter().filter_map(|(&id, job)| {
            let (earlier, present) = meter.totals(id);
            let mut usage = earlier;
            present.inspect(|present| usage.add(present));
            let (progress, if_gone) = accounting.progress_of(id, usage)?;
            let history = meter.history(id);
            Some(StoppedJob { job, earlier, present, history, progress, if_gone })
        }))
    }
}
