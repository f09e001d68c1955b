//! The `perf` thread, which opens events and looks for changes to the machine, and the
//! `perf-close` thread. Closing a tracepoint takes tens of milliseconds, for which an open may wait.

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use super::count::{ChangeMaker, EventOpener, Leftovers};
use super::health;
use super::layout::MetricLayout;
use super::live::{AppliedPlan, Live};
use super::plan::{self, SizeLimits};
use crate::os::thread;
use crate::source::{Context, Inbox, between_fetches};

/// How often, at most, to look for PMUs whose driver was loaded after we started.
const DRIVER_INTERVAL: Duration = Duration::from_secs(10);

/// Asks for a plan's events to be opened.
pub struct OpenRequest {
    pub serial: u64,
    pub layout: Arc<MetricLayout>,
    pub limits: SizeLimits,
}

pub struct PerfWorker {
    context: Context,
    live: Arc<Live>,
    maker: ChangeMaker,
    /// The queue of the `perf-close` thread, which is started when there is first something to
    /// close.
    closer: Option<mpsc::Sender<Leftovers>>,
    driver_checks: DriverChecks,
}

/// Spaces out the searches for new PMUs, which cost more than those for new CPUs.
#[derive(Default)]
struct DriverChecks {
    latest: Option<Instant>,
}

impl DriverChecks {
    fn take_due(&mut self, now: Instant) -> bool {
        let is_due = self.latest.is_none_or(|then| now - then >= DRIVER_INTERVAL);
        if is_due {
            self.latest = Some(now);
        }
        is_due
    }
}

impl PerfWorker {
    pub fn new(context: Context, live: Arc<Live>) -> Self {
        Self {
            context,
            live,
            maker: ChangeMaker::default(),
            closer: None,
            driver_checks: DriverChecks::default(),
        }
    }

    pub fn run(mut self, inbox: Inbox<OpenRequest>) {
        self.live.state.lock().worker = Some(inbox.waker());
        let mut applied = 0;
        while let Some(request) = inbox.settings() {
            if request.serial == applied {
                self.check_machine(&request.layout);
            } else {
                self.apply(&request);
                applied = request.serial;
            }
            inbox.wait(None, None);
        }
    }

    fn apply(&mut self, request: &OpenRequest) {
        let plan = &request.layout.plan;
        let batches = plan::pack(plan, &request.limits);
        let statuses = self.live.state.lock().counters.statuses();
        let opener = EventOpener::new(None).beside(self.live.rivals.clone());
        let mut change = self.maker.prepare(plan, &batches, &statuses, &opener);
        let applied = Arc::new(AppliedPlan {
            serial: request.serial,
            layout: request.layout.clone(),
            limits: request.limits.clone(),
            failures: std::mem::take(&mut change.failures),
            multiplexed: health::multiplexed(plan, &batches).into_iter().map(Into::into).collect(),
        });

        let exclusion = between_fetches();
        let mut state = self.live.state.lock();
        // New groups are switched on only if this leaves us with a permit.
        state.follow_gate(&self.context.cpu_gate);
        let leftovers = state.counters.apply(change);
        let earlier = std::mem::replace(&mut state.applied, applied);
        drop((state, exclusion));

        self.live.plan_applied.notify_all();
        drop(earlier);
        (self.context.wake)();
        if leftovers.has_events() {
            self.close(leftovers);
        }
    }

    /// Hands events to the `perf-close` thread. If that cannot be started, they are closed here.
    fn close(&mut self, leftovers: Leftovers) {
        if self.closer.is_none() {
            let (sender, queue) = mpsc::channel();
            let spawned = thread::spawn("perf-close", move || queue.into_iter().for_each(drop));
            self.closer = spawned.is_ok().then_some(sender);
        }
        if let Some(closer) = &self.closer {
            closer.send(leftovers).ok();
        }
    }

    fn check_machine(&mut self, layout: &MetricLayout) {
        let (inventory, sysroot) = (&layout.plan.machine.inventory, &self.context.sysroot);
        let are_pmus_due = self.driver_checks.take_due(Instant::now());
        if inventory.cpus_changed(sysroot) || are_pmus_due && inventory.pmus_changed(sysroot) {
            self.live.state.lock().has_machine_changed = true;
            (self.context.wake)();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn drivers_are_looked_for_at_once_and_then_every_ten_seconds() {
        let (mut checks, start) = (DriverChecks::default(), Instant::now());
        let is_due = |second: &u64| checks.take_due(start + Duration::from_secs(*second));
        assert_eq!((0..25).filter(is_due).collect::<Vec<_>>(), [0, 10, 20]);
    }
}
