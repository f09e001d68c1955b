//! The per-CPU events, counted for one cgroup alone.

use std::collections::BTreeSet;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashSet;

use super::count::{CgroupRivals, ChangeMaker, Counting, EventOpener, OpenCounters, is_transient};
use super::health;
use super::layout::MetricLayout;
use super::plan::{CgroupBatches, CounterBatch, EventOrigin, Plan};
use crate::metric::MetricId;
use crate::os::cpulist::CpuList;
use crate::source::Fetch;
use crate::text::first_few;

const SHOWN_NAMES: usize = 8;

/// What the perf source counts at one moment. It differs after a reload or a hotplug.
#[derive(Clone, Default)]
pub struct CgroupPlan {
    pub(super) layout: Arc<MetricLayout>,
    pub(super) min_interval: Option<Duration>,
    pub(super) rivals: CgroupRivals,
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
    /// The metrics whose events do not fit beside the node's, and a sentence that says so.
    pub left_out: FxHashSet<MetricId>,
    pub shortfall: Option<String>,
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
        let MetricLayout { plan, served, .. } = &*plan.layout;
        let CgroupBatches { mut batches, substitutes, left_out } = CgroupBatches::of(plan);
        self.shortfall = shortfall(plan, &left_out);
        if let Some(shortfall) = self.shortfall.as_ref().filter(|_| batches.is_empty()) {
            return Err(shortfall.clone());
        }
        let is_left_out = |series: usize| {
            let mut terms = plan.series[series].rows.iter().flat_map(|row| &row.terms);
            terms.all(|&(counter, _)| left_out.contains(&plan.counters[counter].bundle))
        };
        let lacking = served.iter().filter(|(_, (series, _))| is_left_out(*series));
        self.left_out = lacking.map(|(&id, _)| id).collect();

        batches.retain(|batch| cpus.is_none_or(|cpus| cpus.contains(batch.site.cpu)));
        if batches.iter().any(|batch| batch.needs_counter) {
            self.plan.rivals.set(true);
        }
        let opener = EventOpener::new(Some(cgroup)).with_substitutes(substitutes);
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
        self.counters.sum(series, totals, statistic, fetch)
    }
}

/// Names the presets and entries of the bundles that are left out, if there are any.
fn shortfall(plan: &Plan, left_out: &BTreeSet<usize>) -> Option<String> {
    let name = |&bundle: &usize| match plan.events[bundle].origin {
        EventOrigin::Preset(preset) => preset.name(),
        _ => plan.events[bundle].name.as_str(),
    };
    let names: Vec<_> = left_out.iter().map(name).collect();
    (!names.is_empty()).then(|| {
        format!("the node's own events leave no counters for {}", first_few(&names, SHOWN_NAMES))
    })
}
