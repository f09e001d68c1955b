//! The source's work on the housekeeping thread: makes plans, and decides when events are opened
//! again. The worker opens them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::count::{GroupStatus, is_transient};
use super::event::{InstalledNames, PerfTool};
use super::health;
use super::layout::MetricLayout;
use super::live::{AppliedPlan, Live};
use super::machine::Machine;
use super::perfevent::{self, ConfState};
use super::settings::Settings;
use super::splits::Splits;
use super::timers::{GroupTimers, take_due};
use super::worker::{OpenRequest, PerfWorker};
use crate::os::backoff::Backoff;
use crate::settings::Companions;
use crate::source::{Context, Worker, between_fetches};

/// The least time between two reopenings. CPUs change state in bursts, and each reopening reads all
/// of sysfs.
const REOPEN_INTERVAL: Duration = Duration::from_millis(250);
const RETRIES: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(60));
/// How long `configure` waits for the worker, so that new names normally come with their values.
const OPEN_WAIT: Duration = Duration::from_millis(500);
const STUCK_AFTER: Duration = Duration::from_secs(10);

pub struct PerfUpkeep {
    context: Context,
    live: Arc<Live>,
    settings: Settings,
    conf: ConfState,
    perf: PerfTool,
    layout: Arc<MetricLayout>,
    splits: Splits,
    worker: Option<Worker<OpenRequest>>,
    /// Why the plan rests on an older description of the machine.
    machine_error: Option<String>,
    spawn_error: Option<String>,
    /// The serial number of the latest request to the worker.
    serial: u64,
    requested_at: Option<Instant>,
    /// Whether the worker may still be busy with the latest request.
    is_opening: bool,
    retries: Backoff,
    /// When to open again what died or failed.
    reopen_at: Option<Instant>,
    timers: GroupTimers,
}

impl PerfUpkeep {
    pub fn new(context: Context, live: Arc<Live>) -> Self {
        let (theirs, wake) = (live.clone(), context.wake.clone());
        let replan = move || {
            theirs.state.lock().has_machine_changed = true;
            wake();
        };
        Self {
            perf: PerfTool::for_agent(Arc::new(replan)),
            context,
            live,
            settings: Settings::default(),
            conf: ConfState::default(),
            layout: Arc::default(),
            splits: Splits::default(),
            worker: None,
            machine_error: None,
            spawn_error: None,
            serial: 0,
            requested_at: None,
            is_opening: false,
            retries: RETRIES,
            reopen_at: None,
            timers: GroupTimers::default(),
        }
    }

    pub fn configure(
        &mut self,
        settings: &Settings,
        perfevent: Option<&perfevent::Settings>,
        companions: &Companions,
    ) {
        self.settings = settings.clone();
        self.conf.load(perfevent, companions);
        self.retries.reset();
        self.perf.forget_failure();
        self.replan();
        self.request_opening();
        let mut state = self.live.state.lock();
        self.live.plan_applied.wait_while_for(
            &mut state,
            |state| self.is_opening && state.applied.serial != self.serial,
            OPEN_WAIT,
        );
        drop(state);
        let (applied, groups) = self.observe();
        self.assess(&applied, &groups, Instant::now());
    }

    pub fn tick(&mut self, now: Instant) -> Option<Instant> {
        // Nothing is due before the first config.
        self.requested_at?;
        let due = self.timers.take_due(now);
        if due.rotate {
            self.live.state.lock().counters.rotate();
        }
        if due.verify || due.drain {
            let _exclusion = between_fetches();
            self.live.state.lock().counters.read_where(Instant::now(), |group| due.reads(group));
        }
        let (applied, groups) = self.observe();
        if self.is_opening && applied.serial == self.serial {
            self.is_opening = false;
            self.schedule_retry(&applied, now);
        }
        if !self.is_opening {
            self.reopen_if_due(&groups, now);
        }
        self.assess(&applied, &groups, now);
        self.timers.schedule(&groups, now);
        let deadlines = if self.is_opening {
            [self.stuck_at().filter(|at| *at > now), None]
        } else {
            [self.reopen_at, self.splits.expiry]
        };
        deadlines.into_iter().chain([self.timers.next()]).flatten().min()
    }

    fn observe(&self) -> (Arc<AppliedPlan>, Vec<GroupStatus>) {
        let state = self.live.state.lock();
        (state.applied.clone(), state.counters.statuses())
    }

    fn replan(&mut self) {
        self.live.state.lock().has_machine_changed = false;
        let machine = Machine::read(&self.context.sysroot);
        self.machine_error = machine.as_ref().err().cloned();
        let machine = machine.unwrap_or_else(|_| self.layout.plan.machine.clone());
        let (conf, names) =
            (self.conf.current(), InstalledNames::new(&self.context.sysroot, &self.perf));
        let layout = MetricLayout::new(&self.settings, conf, machine, &names, &self.context.ids);
        let has_new_metrics = !layout.has_metrics_of(&self.layout);
        // Kept until the mutex is free again, since a large plan takes long to drop.
        let earlier = std::mem::replace(&mut self.layout, Arc::new(layout));
        let mut state = self.live.state.lock();
        state.planned = self.layout.clone();
        state.metrics_revision += u64::from(has_new_metrics);
        drop(state);
        drop(earlier);
    }

    /// Has the worker bring the open groups in line with the plan.
    fn request_opening(&mut self) {
        let now = Instant::now();
        self.serial += 1;
        let (layout, limits) = (self.layout.clone(), self.splits.limits.clone());
        let request = OpenRequest { serial: self.serial, layout, limits };
        if let Some(worker) = &self.worker {
            worker.configure(request);
        } else {
            let worker = PerfWorker::new(self.context.clone(), self.live.clone());
            let spawned = Worker::spawn("perf", request, |inbox| worker.run(inbox));
            self.spawn_error =
                spawned.as_ref().err().map(|e| format!("cannot start a thread: {e}"));
            self.worker = spawned.ok();
        }
        self.requested_at = Some(now);
        self.is_opening = self.worker.is_some();
        self.reopen_at = self.worker.is_none().then(|| now + self.retries.next_wait());
    }

    fn schedule_retry(&mut self, applied: &AppliedPlan, now: Instant) {
        if self.machine_error.is_some() || applied.failures.iter().any(|f| is_transient(f.errno)) {
            self.reopen_at = Some(now + self.retries.next_wait());
        } else {
            self.retries.reset();
        }
    }

    fn reopen_if_due(&mut self, groups: &[GroupStatus], now: Instant) {
        let has_machine_changed = self.live.state.lock().has_machine_changed;
        if has_machine_changed || groups.iter().any(|group| group.needs_reopen) {
            self.reopen_at = self.requested_at.map(|then| then + REOPEN_INTERVAL);
        }
        let needs_regrouping = self.splits.review(groups, now);
        if take_due(&mut self.reopen_at, now) {
            self.replan();
            self.request_opening();
        } else if needs_regrouping {
            self.request_opening();
        }
    }

    fn stuck_at(&self) -> Option<Instant> {
        self.requested_at.filter(|_| self.is_opening).map(|then| then + STUCK_AFTER)
    }

    fn assess(&self, applied: &AppliedPlan, groups: &[GroupStatus], now: Instant) {
        let stuck = self.stuck_at().filter(|at| *at <= now).map(
            |_| "the kernel is slow to open the events, so the latest changes are not counted",
        );
        let errors =
            [self.conf.error(), self.machine_error.as_deref(), self.spawn_error.as_deref(), stuck];
        // The source is `starting` until the first plan has been applied, or cannot be.
        if applied.serial > 0 || self.spawn_error.is_some() || stuck.is_some() {
            let health = health::assess(applied, groups, errors.into_iter().flatten());
            self.live.state.lock().health = health;
        }
    }
}
