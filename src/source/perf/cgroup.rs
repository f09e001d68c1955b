//! The per-CPU events, counted for one cgroup alone.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use super::CpuList;
use super::count::{Bank, Opener};
use super::health;
use super::layout::Layout;
use super::machine::Scope;
use super::plan::{self, Origin, SizeLimits};
use crate::metric::MetricId;
use crate::source::Fetch;

/// What the perf source counts at one moment. It differs after a reload or a hotplug.
#[derive(Clone, Default)]
pub struct CgroupPlan {
    layout: Arc<Layout>,
    min_interval: Duration,
}

impl CgroupPlan {
    pub(super) fn new(layout: Arc<Layout>, min_interval: Duration) -> Self {
        Self { layout, min_interval }
    }
}

impl PartialEq for CgroupPlan {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.layout, &other.layout)
    }
}

/// One cgroup's counters. Their owner must hold a CPU permit while they are enabled.
#[derive(Default)]
pub struct CgroupCounters {
    plan: CgroupPlan,
    bank: Bank,
    enabled: bool,
}

impl CgroupCounters {
    /// Opens the events for `cgroup`, a folder of the perf_event hierarchy, on `cpus` or on all.
    /// Call it again for a new plan or cpuset: totals go on, as do the groups that stay the same.
    ///
    /// If the error is a passing one, such as too many open files, nothing is left open.
    pub fn open(
        &mut self,
        plan: &CgroupPlan,
        cgroup: BorrowedFd,
        cpus: Option<&CpuList>,
    ) -> Result<(), String> {
        self.plan = plan.clone();
        self.bank.min_interval = plan.min_interval;
        let plan = &plan.layout.plan;
        let mut batches = plan::pack(plan, &SizeLimits::default());
        for batch in &mut batches {
            batch.counters.retain(|&counter| {
                plan.events[plan.counters[counter].event].origin != Origin::Perfevent
            });
        }
        batches.retain(|batch| {
            let wanted = cpus.is_none_or(|cpus| cpus.contains(batch.cpu));
            wanted
                && !batch.counters.is_empty()
                && plan.machine.pmus[batch.pmu].scope() == Scope::Cpu
        });
        let opener = Opener::new(Some(cgroup));
        self.bank.install(plan, &batches, &opener);
        let opened = self.bank.batches();
        // A sum over only some of the CPUs would be a wrong number.
        if opened.iter().any(|batch| batch.is_incomplete())
            || opened.iter().all(|batch| batch.groups.is_empty())
        {
            let passing =
                self.bank.failures().iter().max_by_key(|(_, errno)| super::count::may_pass(*errno));
            let cause = passing.map(|&(_, errno)| health::explain(errno, plan));
            self.bank.install(plan, &[], &opener);
            return cause.map_or(Ok(()), Err);
        }
        self.bank.switch(self.enabled, self.enabled);
        Ok(())
    }

    /// Starts or stops counting, before it returns. Nothing counted is lost.
    pub fn set_enabled(&mut self, enabled: bool) {
        self.enabled = enabled;
        self.bank.switch(enabled, enabled);
    }

    /// The cgroup's scaled total over its CPUs, for a counter of `hwperf.cpu` or `hwperf.event`.
    /// Its time counters grow only while the cgroup is on a CPU.
    pub fn total(&mut self, id: MetricId, fetch: &Fetch) -> Option<u64> {
        let layout = &self.plan.layout;
        let &(series, reading) = layout.served.get(&id)?;
        self.bank.total(&layout.plan, series, reading, fetch.now)
    }
}
