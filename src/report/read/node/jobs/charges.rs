//! Gives a run those steps of the node's own metrics that were its: of its GPUs, its traced threads,
//! and the lock.

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::LAG_SECONDS;
use super::values::JobValues;
use crate::os::cpulist::CpuList;
use crate::report::account::{Account, Increment, Quantity};
use crate::report::read::Query;
use crate::report::read::node::hardware::{HardwareIncrement, TraceOwner};
use crate::report::read::node::parts::PartAccounts;
use crate::report::run::{NodePart, NodeRun, PartKind, board_of};
use crate::report::series::TimeSpan;

/// Increments that are numbered as they come, so that each run can take each once.
#[derive(Default)]
struct IncrementQueue {
    increments: VecDeque<HardwareIncrement>,
    dropped: usize,
}

impl IncrementQueue {
    /// Those from the number `next` on, which it moves past them.
    fn take(&self, next: &mut usize) -> impl Iterator<Item = &HardwareIncrement> + use<'_> {
        let first = next.saturating_sub(self.dropped);
        *next = self.dropped + self.increments.len();
        self.increments.range(first..)
    }

    fn drop_before(&mut self, time: f64) {
        while self.increments.pop_front_if(|first| first.increment.during.end < time).is_some() {
            self.dropped += 1;
        }
    }
}

struct TracedIncrement {
    step: HardwareIncrement,
    /// The jobs that have taken it. Two steps of a job may lie between the same two samples.
    takers: Vec<Rc<str>>,
}

/// The latest steps of the node's metrics. The next sample of a job says whether they were its.
#[derive(Default)]
pub struct RecentIncrements {
    of_node: IncrementQueue,
    of_gpus: IncrementQueue,
    traced: FxHashMap<TraceOwner, Vec<TracedIncrement>>,
}

impl RecentIncrements {
    pub fn push(&mut self, mut step: HardwareIncrement) {
        match (&step.part, step.owner.take()) {
            (_, Some(owner)) => {
                self.traced
                    .entry(owner)
                    .or_default()
                    .push(TracedIncrement { step, takers: Vec::new() });
            }
            (Some((kind, _)), None) if kind.is_traced() => {}
            (Some((PartKind::Cpu, _)), None) => self.of_node.increments.push_back(step),
            (Some(_), None) => self.of_gpus.increments.push_back(step),
            (None, None) => self.of_node.increments.push_back(step),
        }
    }

    pub fn drop_before(&mut self, time: f64) {
        self.of_node.drop_before(time);
        self.of_gpus.drop_before(time);
        self.traced.retain(|_, steps| {
            steps.retain(|traced| traced.step.increment.during.end >= time);
            !steps.is_empty()
        });
    }
}

#[derive(Default)]
pub struct NodeCharges {
    /// The first sample in which it held each of its present GPUs.
    held_since: BTreeMap<String, f64>,
    /// The last sample in which it shared a GPU, as it does with a MIG instance.
    shared_at: f64,
    /// The last sample by which it had been suspended for longer.
    suspended_at: f64,
    next_of_node: usize,
    next_of_gpus: usize,
    gpus: BTreeSet<String>,
    /// The GPUs on which it has had a process, or may have had one.
    opened: BTreeSet<String>,
    mig_instances: BTreeSet<String>,
    account: Account,
    parts: PartAccounts,
}

impl NodeCharges {
    pub fn note_suspension(&mut self, time: f64) {
        self.suspended_at = time;
    }

    /// `span` ends with the run's latest sample, and `values` are its latest.
    pub fn take(
        &mut self,
        span: TimeSpan,
        values: &JobValues,
        has_own_lock_time: bool,
        recent: &RecentIncrements,
        query: &Query,
    ) {
        let is_inside = |during: TimeSpan| span.start <= during.start && during.end <= span.end;
        let own_cpus = LazyCell::new(|| own_cpus(values));
        for HardwareIncrement { part, increment, .. } in recent.of_node.take(&mut self.next_of_node)
        {
            if let Some((kind, cpu)) = part {
                let number = cpu.strip_prefix("cpu").and_then(|number| number.parse().ok());
                if is_inside(increment.during) && number.is_some_and(|it| own_cpus.contains(it)) {
                    self.add_to_part(*kind, cpu, increment, query);
                }
                continue;
            }
            let is_its = match increment.quantity {
                Quantity::CpuLock => !has_own_lock_time && is_inside(increment.during),
                Quantity::GpuLock => is_inside(increment.during),
                Quantity::Scheduled(_) => increment.during.within(span).seconds() > 0.0,
                _ => false,
            };
            if is_its {
                self.account.add(increment, query.bins(&increment.quantity));
            }
        }

        let listed: Option<Vec<&str>> = values.items("gpu.list").map(Vec::from_iter);
        if values.number("gpu.shared").is_some_and(|shared| shared > 0.0) {
            self.shared_at = span.end;
        }
        let steps = recent.of_gpus.take(&mut self.next_of_gpus);
        let holds_any = !self.held_since.is_empty();
        for HardwareIncrement { part, increment, .. } in steps.take_while(|_| holds_any) {
            let (Some((kind, name)), during) = (part, increment.during) else { continue };
            let gpu = board_of(name);
            let is_kept = listed.as_ref().is_none_or(|gpus| gpus.contains(&gpu));
            let is_held = is_inside(during) && is_kept && self.suspended_at < during.start;
            let is_alone = is_held
                && match kind {
                    PartKind::Mig => self.mig_instances.contains(&**name),
                    _ => self.shared_at < during.start,
                };
            // A fault in the step in which the job ended may be why it did.
            let is_its = is_alone || is_fault(&increment.quantity) && during.overlaps(span);
            if is_its && self.was_held(gpu, increment) {
                self.add_to_part(*kind, name, increment, query);
            }
        }
        if let Some(listed) = listed {
            for gpu in values.items("gpu.opened").map_or_else(|| listed.clone(), Vec::from_iter) {
                if !self.opened.contains(gpu) {
                    self.opened.insert(gpu.into());
                }
            }
            self.held_since.retain(|gpu, _| listed.contains(&&**gpu));
            for gpu in listed {
                if !self.held_since.contains_key(gpu) {
                    self.held_since.insert(gpu.into(), span.end);
                    self.gpus.insert(gpu.into());
                }
            }
        }
        self.mig_instances.extend(values.items("gpu.mig").into_iter().flatten().map(String::from));
    }

    /// `ids` are those by which the agent may have named the job, the present one first.
    pub fn take_traced(
        &mut self,
        span: TimeSpan,
        ids: [Option<&Rc<str>>; 3],
        uid: Option<u32>,
        recent: &mut RecentIncrements,
        query: &Query,
    ) {
        let Some(taker) = ids.into_iter().flatten().next() else { return };
        // A program's last totals reach the agent a moment after it has ended.
        let span = TimeSpan { end: span.end + LAG_SECONDS, ..span };
        let as_job = ids.into_iter().flatten().map(|id| TraceOwner::Job(id.clone()));
        for owner in as_job.chain(uid.map(TraceOwner::User)) {
            for TracedIncrement { step, takers } in
                recent.traced.get_mut(&owner).into_iter().flatten()
            {
                let is_new = step.increment.during.overlaps(span) && !takers.contains(taker);
                if let Some((kind, name)) = step.part.as_ref().filter(|_| is_new) {
                    takers.push(taker.clone());
                    self.add_to_part(*kind, name, &step.increment, query);
                }
            }
        }
    }

    fn was_held(&self, gpu: &str, increment: &Increment) -> bool {
        let during = increment.during;
        let lag = LAG_SECONDS.min(during.seconds() / 10.0);
        self.held_since.get(gpu).is_some_and(|&since| since <= during.start + lag)
    }

    fn add_to_part(
        &mut self,
        kind: PartKind,
        name: &Rc<str>,
        increment: &Increment,
        query: &Query,
    ) {
        let quantity = &increment.quantity;
        let is_mig = kind == PartKind::Mig;
        let kind = if is_mig { PartKind::Gpu } else { kind };
        self.parts.of(kind, name.clone()).add(increment, query.part_bins(quantity));
        // Of the other quantities the job has whole totals of its own.
        if quantity.is_profiled()
            || matches!(quantity, Quantity::Temperature | Quantity::GpuClock)
            || is_mig && *quantity == Quantity::GpuBusy
        {
            self.account.add(increment, query.bins(quantity));
        }
    }

    pub fn finish(self, run: &mut NodeRun) {
        run.account.merge(self.account);
        (run.parts, run.gpus, run.mig_instances) =
            (self.parts.finish(), self.gpus, self.mig_instances);
        // A GPU that the job never opened, and that its last list lacks, was never its own.
        let is_its = |gpu: &str| self.opened.contains(gpu) || self.held_since.contains_key(gpu);
        if !run.gpus.iter().all(|gpu| is_its(gpu)) {
            // The job's own totals have that GPU in them.
            run.account.remove(&[Quantity::GpuBusy, Quantity::GpuEnergy]);
        }
        run.gpus.retain(|gpu| is_its(gpu));
        run.mig_instances.retain(|instance| is_its(board_of(instance)));
        run.parts.retain(|part| {
            part.kind.is_traced() || part.kind == PartKind::Cpu || is_its(board_of(&part.name))
        });
        if !run.mig_instances.is_empty() {
            replace_boards_with_instances(run);
        }
    }
}

/// The faults of a board go to the first of the job's MIG instances on it, so each counts once.
fn replace_boards_with_instances(run: &mut NodeRun) {
    let first_on = |board: &str| run.mig_instances.iter().find(|name| board_of(name) == board);
    let renamed = std::mem::take(&mut run.parts).into_iter().map(|part| {
        let instance = first_on(&part.name).filter(|_| part.kind == PartKind::Gpu);
        NodePart { name: instance.cloned().unwrap_or(part.name), ..part }
    });
    let mut parts = PartAccounts::default();
    parts.merge(renamed.collect());
    run.parts = parts.finish();
    run.gpus.retain(|gpu| first_on(gpu).is_none());
    run.gpus.extend(run.mig_instances.iter().cloned());
}

/// None while other jobs may run on them too, since a CPU's counts are those of all who use it.
fn own_cpus(values: &JobValues) -> CpuList {
    let (usable, granted) = (values.count("cpu.count"), values.count("cpu.granted"));
    let is_shared = values.count("cpu.shared") > Some(0) || granted.is_some() && usable > granted;
    let list = values.text("cpu.list").filter(|_| !is_shared);
    list.and_then(|list| list.parse().ok()).unwrap_or_default()
}

fn is_fault(quantity: &Quantity) -> bool {
    matches!(quantity, Quantity::Xids | Quantity::EccErrors | Quantity::Available)
}
