//! What fetches and hand-overs use. Nothing slow is done under its mutex.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::count::{CgroupRivals, Counting, FailedCounter, OpenCounters, Statistic};
use super::layout::MetricLayout;
use super::perfevent::{ACTIVE, Interruption};
use super::plan::SizeLimits;
use crate::lock::{Gate, Permit};
use crate::metric::{MetricId, Values};
use crate::os::waker::Waker;
use crate::source::{Context, Fetch, Health};

/// A fetch asks at most this often whether CPUs came online. A CPU that goes offline is seen at
/// once.
const HOTPLUG_INTERVAL: Duration = Duration::from_secs(1);

/// A plan whose events are open, and what came of opening them.
#[derive(Default)]
pub struct AppliedPlan {
    /// The serial number of the request that it answers, or 0 until the first plan has been
    /// applied.
    pub serial: u64,
    pub layout: Arc<MetricLayout>,
    pub limits: SizeLimits,
    pub failures: Vec<FailedCounter>,
    /// The PMU families whose events do not all fit at once.
    pub multiplexed: Vec<String>,
}

#[derive(Default)]
pub struct Live {
    pub state: Mutex<LiveState>,
    /// Notified when `applied` has changed.
    pub plan_applied: Condvar,
    pub rivals: CgroupRivals,
}

#[derive(Default)]
pub struct LiveState {
    /// The latest plan, which gives the names. Its events may not be open yet.
    pub planned: Arc<MetricLayout>,
    pub metrics_revision: u64,
    /// The plan behind `counters`, which gives the values and instances.
    pub applied: Arc<AppliedPlan>,
    pub counters: OpenCounters,
    pub keep_energy: bool,
    /// The source's health, as it would be if no user held the lock.
    pub health: Health,
    /// Makes the worker look for changes to the machine.
    pub worker: Option<Waker>,
    pub has_machine_changed: bool,
    permit: Option<Permit>,
    interruption: Interruption,
    /// A user has taken the lock since the latest fetch began.
    was_interrupted: bool,
    machine_checked_at: Option<Instant>,
}

impl LiveState {
    pub fn follow_gate(&mut self, gate: &Gate) {
        let permit = gate.enter();
        self.counters.switch(match permit {
            Some(_) => Counting::Everything,
            None if self.keep_energy => Counting::EnergyOnly,
            None => Counting::Nothing,
        });
        if permit.is_none() && self.permit.is_some() && self.applied.layout.perfevent.is_some() {
            self.was_interrupted = true;
        }
        // Only now, with the counters off, may the old permit go.
        self.permit = permit;
    }

    /// Changes to the machine are looked for only on behalf of a client, so that an idle agent sleeps.
    pub fn request_machine_check(&mut self, now: Instant) {
        let is_due = |then| now.saturating_duration_since(then) >= HOTPLUG_INTERVAL;
        if self.machine_checked_at.is_none_or(is_due)
            && let Some(worker) = &self.worker
        {
            self.machine_checked_at = Some(now);
            worker.wake();
        }
    }

    /// Does what is done once a fetch, at its first metric.
    fn note_fetch(&mut self, fetch: &Fetch) {
        if self.counters.note_fetch(fetch) {
            self.request_machine_check(fetch.now);
            if std::mem::take(&mut self.was_interrupted) {
                self.interruption = Interruption::Unreported;
            }
        }
    }

    pub fn read(&mut self, id: MetricId, fetch: &Fetch, context: &Context, out: &mut Values) {
        self.note_fetch(fetch);
        if let Some(&(series, statistic)) = self.applied.layout.served.get(&id) {
            self.counters.read(series, statistic, fetch.now, out);
            self.report_status_change(context);
        }
        let layout = &self.applied.layout;
        if let Some(perfevent) = &layout.perfevent {
            let is_active =
                id == ACTIVE && self.counters.was_counting() && !self.interruption.report(fetch);
            perfevent.read(id, &layout.plan, &self.counters, is_active, out);
        }
    }

    pub fn read_totals(
        &mut self,
        id: MetricId,
        fetch: &Fetch,
        context: &Context,
        out: &mut Values,
    ) {
        self.note_fetch(fetch);
        match self.applied.layout.served.get(&id) {
            Some(&(series, Statistic::Count)) => {
                self.counters.read(series, Statistic::CountSoFar, fetch.now, out);
                self.report_status_change(context);
            }
            _ => self.read(id, fetch, context, out),
        }
    }

    fn report_status_change(&mut self, context: &Context) {
        if self.counters.take_status_change() {
            (context.wake)();
        }
    }

    pub fn health(&self) -> Health {
        let health = self.health.clone();
        match self.permit {
            Some(_) => health,
            None if self.keep_energy => {
                health.released("a user holds the lock, so the counters are off, except energy")
            }
            None => health.released("a user holds the lock, so the counters are off"),
        }
    }
}
