//! The per-CPU events, counted for one cgroup alone.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::count::{ChangeMaker, Counting, EventOpener, OpenCounters, is_transient};
use super::event::{Encoding, EventTerm, encode_terms};
use super::health;
use super::layout::MetricLayout;
use super::machine::PmuScope;
use super::plan::{self, CounterBatch, EventOrigin, Plan, SizeLimits};
use crate::metric::MetricId;
use crate::os::cpulist::CpuList;
use crate::source::Fetch;

/// What the perf source counts at one moment. It differs after a reload or a hotplug.
#[derive(Clone, Default)]
pub struct CgroupPlan {
    layout: Arc<MetricLayout>,
    min_interval: Duration,
}

impl CgroupPlan {
    pub(super) fn new(layout: Arc<MetricLayout>, min_interval: Duration) -> Self {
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
    maker: ChangeMaker,
    counters: OpenCounters,
}

impl CgroupCounters {
    /// Opens the events for `cgroup`, a directory of the perf_event hierarchy, on `cpus` or on all.
    /// Call it again for a new plan or cpuset: totals go on, as do the groups that stay the same.
    ///
    /// If the error is transient, such as too many open files, nothing is left open.
    pub fn open(
        &mut self,
        plan: &CgroupPlan,
        cgroup: BorrowedFd,
        cpus: Option<&CpuList>,
    ) -> Result<(), String> {
        self.plan = plan.clone();
        self.counters.min_interval = plan.min_interval;
        let plan = &plan.layout.plan;
        let mut batches = plan::pack(plan, &SizeLimits::default());
        for batch in &mut batches {
            batch.is_rotated = false;
            batch.counters.retain(|&counter| {
                plan.events[plan.counters[counter].event].origin != EventOrigin::Perfevent
            });
        }
        batches.retain(|batch| {
            let wanted = cpus.is_none_or(|cpus| cpus.contains(batch.site.cpu));
            wanted
                && !batch.counters.is_empty()
                && plan.machine.pmus[batch.pmu].scope() == PmuScope::Cpu
        });
        let opener = EventOpener::new(Some(cgroup)).with_substitutes(ref_cycles_by_mperf(plan));
        let mut install = |batches: &[CounterBatch]| {
            let statuses = self.counters.statuses();
            let mut change = self.maker.prepare(plan, batches, &statuses, &opener);
            let failures = std::mem::take(&mut change.failures);
            drop(self.counters.apply(change));
            failures
        };
        let failures = install(&batches);
        let wanted: usize = batches.iter().map(|batch| batch.counters.len()).sum();
        let worst = failures.iter().map(|failure| failure.errno).max_by_key(|&e| is_transient(e));
        match worst {
            // A sum over only some of the CPUs would be a wrong number.
            Some(errno) if is_transient(errno) || failures.len() == wanted => {
                install(&[]);
                Err(health::explain(errno, plan))
            }
            _ => Ok(()),
        }
    }

    /// Starts or stops counting, before it returns. Nothing counted is lost.
    pub fn set_enabled(&mut self, enabled: bool) {
        self.counters.switch(if enabled { Counting::Everything } else { Counting::Nothing });
    }

    /// The cgroup's scaled total over its CPUs, for a counter of `hwperf.cpu` or `hwperf.event`.
    /// Its time counters grow only while the cgroup is on a CPU.
    pub fn total(&mut self, id: MetricId, fetch: &Fetch) -> Option<u64> {
        let layout = &self.plan.layout;
        let &(series, statistic) = layout.served.get(&id)?;
        let totals = self.maker.totals_of(&layout.plan.series[series].key);
        self.counters.sum(series, totals, statistic, fetch.now)
    }
}

/// Has a cgroup count MPERF in place of `ref-cycles`. Only one fixed counter can count
/// `ref-cycles`, and the node's own event has it. MPERF counts the same, and takes no counter.
fn ref_cycles_by_mperf(plan: &Plan) -> FxHashMap<Encoding, Encoding> {
    let machine = &plan.machine;
    let term = [EventTerm { name: "mperf".into(), value: None }];
    let mperf = machine.family("msr").first().and_then(|(_, msr)| encode_terms(msr, &term).ok());
    let presets = plan.events.iter().filter(|event| matches!(event.origin, EventOrigin::Preset(_)));
    presets
        .flat_map(|event| &event.resolved.opens)
        .filter(|open| plan::is_fixed_ref_cycles(open.encoding, &machine.pmus[open.pmu]))
        .filter_map(|open| Some((open.encoding, mperf?)))
        .collect()
}
