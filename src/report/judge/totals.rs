//! A job's or a node's figures, in base units. `None` is what was not measured.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::topdown::Topdown;
use crate::report::account::Quantity::{self, *};
use crate::report::account::Tally;
use crate::report::run::{Caveat, Ending, NodeRun, Run};

/// A job that shared its CPUs for more of its time than this was not granted them.
const MOST_SHARED: f64 = 0.1;
/// The share of a job's time that an amount may lack and still be its total, since the job before
/// it may linger for a moment.
const MOST_UNMEASURED: f64 = 0.02;
/// Counting begins and ends up to this long from the job's own start and end.
const COUNTING_LAG_SECONDS: f64 = 1.0;
/// A job is charged with all the cycles of its CPUs. At a lower load than this, too many of them are
/// those of interrupts and daemons to give its clock.
const LEAST_LOAD_FOR_CLOCK: f64 = 0.25;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Totals {
    pub cpu_seconds: Option<f64>,
    /// Of the physical cores granted.
    pub cpu_percent: Option<f64>,
    /// Without the time for which the job was suspended, as for its GPUs.
    pub granted_core_seconds: Option<f64>,
    pub idle_core_seconds: Option<f64>,
    /// This and the other peaks and limits are summed over the nodes.
    pub memory_peak_bytes: Option<f64>,
    /// Without the page cache, which is in the peak above.
    pub memory_resident_peak_bytes: Option<f64>,
    pub memory_limit_bytes: Option<f64>,
    /// Only where there are several nodes.
    pub fullest_node: Option<NodeMemory>,
    pub oom_kills: Option<f64>,
    /// This and the next two are the share of the time in which some task waited.
    pub cpu_wait_percent: Option<f64>,
    pub io_wait_percent: Option<f64>,
    pub memory_wait_percent: Option<f64>,
    pub cycles: Option<f64>,
    /// Of the cores while they were busy.
    pub clock_hertz: Option<f64>,
    pub topdown: Option<Topdown>,
    pub instructions: Option<f64>,
    pub ipc: Option<f64>,
    pub flops: Option<f64>,
    pub flops_per_second: Option<f64>,
    pub vector_flops_percent: Option<f64>,
    /// Of memory traffic.
    pub flops_per_byte: Option<f64>,
    pub memory_traffic_bytes: Option<f64>,
    pub memory_bytes_per_second: Option<f64>,
    pub cpu_energy_joules: Option<f64>,
    pub dram_energy_joules: Option<f64>,
    pub gpu_busy_seconds: Option<f64>,
    pub gpu_busy_percent: Option<f64>,
    pub granted_gpu_seconds: Option<f64>,
    pub idle_gpu_seconds: Option<f64>,
    pub gpu_sm_percent: Option<f64>,
    pub gpu_tensor_percent: Option<f64>,
    pub gpu_dram_percent: Option<f64>,
    pub gpu_memory_peak_bytes: Option<f64>,
    pub gpu_energy_joules: Option<f64>,
    pub board_energy_joules: Option<f64>,
    pub board_watts: Option<f64>,
    pub temperature_peak_celsius: Option<f64>,
    pub coverage_percent: Option<f64>,
    /// This and the next two are those of the node that had most.
    pub lock_seconds: Option<f64>,
    pub cpu_shared_seconds: Option<f64>,
    pub gpu_shared_seconds: Option<f64>,
    pub events: BTreeMap<String, Option<u64>>,
}

impl Totals {
    pub(super) fn of_run(run: &Run) -> Self {
        Self::of(&run.nodes, run.missing_nodes())
    }

    pub fn of_node(node: &NodeRun) -> Self {
        Self::of(std::slice::from_ref(node), 0)
    }

    /// What these say of a job that also had other nodes.
    pub(super) fn withheld(&self) -> Self {
        let events = self.events.keys().map(|name| (name.clone(), None)).collect();
        Self { coverage_percent: self.coverage_percent, events, ..Self::default() }
    }

    fn of(nodes: &[NodeRun], missing_nodes: usize) -> Self {
        let sum =
            |of: &dyn Fn(&NodeRun) -> Option<f64>| nodes.iter().filter_map(of).reduce(|a, b| a + b);
        let most =
            |of: &dyn Fn(&NodeRun) -> Option<f64>| nodes.iter().filter_map(of).reduce(f64::max);
        let amount = |quantity: Quantity| sum(&|node| node.account.amount(quantity.clone()));
        let rate = |quantity: Quantity| sum(&|node| node.account.rate(quantity.clone()));
        let peak = |quantity: Quantity| sum(&|node| node.account.peak(quantity.clone()));
        let mean =
            |quantity| pooled(nodes.iter().filter_map(|node| node.account.get(&quantity))).rate();
        let percent = |quantity| mean(quantity).map(|share| share * 100.0);
        let waited = |quantity: Quantity| {
            let each = Vec::from_iter(nodes.iter().filter_map(|node| wait(node, &quantity)));
            pooled(&each).rate().map(|share| share * 100.0)
        };
        let total = |quantity: Quantity| {
            amount(quantity.clone()).filter(|_| nodes.iter().all(|node| is_whole(node, &quantity)))
        };
        let cpu_time = nodes.iter().map(cpu_time).collect::<Option<Vec<_>>>();
        let granted_cores = nodes.iter().map(granted_cpu_time).collect::<Option<Vec<_>>>();
        let with_gpus = nodes.iter().filter(|node| node.job.is_none() || !node.gpus.is_empty());
        let granted_gpus = with_gpus.filter_map(granted_gpu_time).collect::<Vec<_>>();
        let granted_gpus = Some(granted_gpus).filter(|each| !each.is_empty());
        let granted = |each: &Vec<Tally>| each.iter().map(|time| time.base).sum();
        let left_idle = |each: &Vec<Tally>| each.iter().map(idle).sum();
        let has_traffic = |node: &NodeRun| node.account.rate(MemoryTraffic).is_some();
        let events = nodes.iter().flat_map(|node| {
            let counted = node.account.iter().filter_map(|(quantity, _)| match quantity {
                Event(name) => Some(name.to_string()),
                _ => None,
            });
            counted.chain(node.events.iter().cloned())
        });
        let mut events: BTreeMap<_, _> = events.map(|name| (name, None)).collect();
        for (name, count) in &mut events {
            *count = amount(Event(name.as_str().into())).map(|count| count as u64);
        }
        Self {
            cpu_seconds: amount(CpuTime),
            cpu_percent: cpu_time.and_then(|each| pooled(&each).rate()).map(|share| share * 100.0),
            granted_core_seconds: granted_cores.as_ref().map(granted),
            idle_core_seconds: granted_cores.as_ref().map(left_idle),
            memory_peak_bytes: peak(Memory),
            memory_resident_peak_bytes: nodes.iter().map(resident_peak).sum(),
            memory_limit_bytes: sum(&|node| node.memory_limit),
            fullest_node: (nodes.len() > 1).then(|| NodeMemory::fullest(nodes)).flatten(),
            oom_kills: amount(OomKills),
            cpu_wait_percent: waited(CpuWait),
            io_wait_percent: waited(IoWait),
            memory_wait_percent: waited(MemoryWait),
            cycles: amount(Cycles),
            clock_hertz: nodes
                .iter()
                .map(clock)
                .collect::<Option<Vec<_>>>()
                .and_then(|each| pooled(&each).rate()),
            topdown: Topdown::of(nodes),
            instructions: amount(Ipc),
            ipc: mean(Ipc),
            flops: amount(Flops),
            flops_per_second: rate(Flops),
            vector_flops_percent: percent(ScalarFlops).map(|scalar| (100.0 - scalar).max(0.0)),
            flops_per_byte: total(Flops)
                .zip(total(MemoryTraffic).filter(|&bytes| bytes > 0.0))
                .map(|(flops, bytes)| flops / bytes),
            memory_traffic_bytes: total(MemoryTraffic),
            memory_bytes_per_second: rate(MemoryTraffic)
                .filter(|_| nodes.iter().all(|node| node.job.is_none() || has_traffic(node))),
            cpu_energy_joules: total(CpuEnergy),
            dram_energy_joules: total(DramEnergy),
            gpu_busy_seconds: amount(GpuBusy),
            gpu_busy_percent: percent(GpuBusy),
            granted_gpu_seconds: granted_gpus.as_ref().map(granted),
            idle_gpu_seconds: granted_gpus.as_ref().map(left_idle),
            gpu_sm_percent: percent(SmActive),
            gpu_tensor_percent: percent(TensorActive),
            gpu_dram_percent: percent(DramActive),
            gpu_memory_peak_bytes: peak(GpuMemory),
            gpu_energy_joules: total(GpuEnergy),
            board_energy_joules: amount(BoardEnergy),
            board_watts: rate(BoardEnergy),
            temperature_peak_celsius: most(&|node| node.account.peak(Temperature)),
            coverage_percent: coverage(nodes, missing_nodes).map(|share| share * 100.0),
            lock_seconds: most(&|node| node.account.amount(CpuLock)),
            cpu_shared_seconds: most(&|node| node.account.amount(CpuShared)),
            gpu_shared_seconds: most(&|node| node.account.amount(GpuShared)),
            events,
        }
    }
}

/// A job's memory on one node.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodeMemory {
    pub name: String,
    pub memory_peak_bytes: f64,
    pub memory_resident_peak_bytes: Option<f64>,
    pub memory_limit_bytes: Option<f64>,
}

impl NodeMemory {
    pub(super) fn of(node: &NodeRun) -> Option<Self> {
        Some(Self {
            name: node.node.clone(),
            memory_peak_bytes: node.account.peak(Memory)?,
            memory_resident_peak_bytes: resident_peak(node),
            memory_limit_bytes: node.memory_limit.filter(|&limit| limit > 0.0),
        })
    }

    /// The nearest to its limit, or with no limits the one that has most.
    pub(super) fn fullest(nodes: &[NodeRun]) -> Option<Self> {
        let fullness = |node: &Self| (node.share().unwrap_or_default(), node.needed());
        let each = nodes.iter().rev().filter_map(Self::of);
        each.reduce(|most, next| if fullness(&next) >= fullness(&most) { next } else { most })
    }

    /// What was resident. Archives of release 0.2 have only the peak with the page cache.
    pub(super) fn needed(&self) -> f64 {
        self.memory_resident_peak_bytes.unwrap_or(self.memory_peak_bytes)
    }

    pub(super) fn share(&self) -> Option<f64> {
        Some(self.needed() / self.memory_limit_bytes?)
    }
}

/// A job that was sampled only before its first task began has none.
fn resident_peak(node: &NodeRun) -> Option<f64> {
    node.account.peak(ResidentMemory).filter(|&peak| peak > 0.0)
}

/// The time for which some task waited, over all the job's time on the node that was read.
pub fn wait(node: &NodeRun, quantity: &Quantity) -> Option<Tally> {
    let waited = node.account.get(quantity).filter(|waited| waited.base > 0.0)?;
    let base = waited.base + node.pause_seconds;
    Some(Tally { amount: waited.amount.min(base), base, ..Tally::default() })
}

/// Cycles over CPU time. The lock stops only the cycles, and a cgroup that goes unread cuts short
/// only the CPU time, so each must be of all the job's time.
fn clock(node: &NodeRun) -> Option<Tally> {
    let (cycles, time) = (node.account.get(&Cycles)?, node.account.get(&CpuTime)?);
    let with_steps = node.active_seconds() - node.pause_seconds;
    let is_brief = |time: f64| time <= MOST_UNMEASURED * with_steps;
    let shared = node.account.amount(CpuShared).unwrap_or_default();
    let is_comparable =
        [with_steps - cycles.base, shared, node.unread_seconds].into_iter().all(is_brief);
    (is_comparable && time.rate()? >= LEAST_LOAD_FOR_CLOCK).then(|| Tally {
        amount: cycles.amount,
        base: time.amount,
        ..Tally::default()
    })
}

/// Those that have a rate, as one.
pub fn pooled<'a>(tallies: impl IntoIterator<Item = &'a Tally>) -> Tally {
    tallies.into_iter().filter(|tally| tally.base > 0.0).fold(Tally::default(), |sum, one| Tally {
        amount: sum.amount + one.amount,
        base: sum.base + one.base,
        ..sum
    })
}

/// What is left of a busy time's base.
pub fn idle(tally: &Tally) -> f64 {
    (tally.base - tally.amount).max(0.0)
}

/// CPU time over core-seconds. A core is no more than busy, however many of its threads are.
fn cpu_time(node: &NodeRun) -> Option<Tally> {
    let time = node.account.get(&CpuTime).filter(|time| time.base > 0.0)?;
    Some(Tally { amount: time.amount.min(time.base), base: time.base, ..Tally::default() })
}

/// Whether it could run on more CPUs than it was granted, as under Slurm's default settings.
pub fn is_unconfined(node: &NodeRun) -> bool {
    node.usable_cpus > node.cpus
}

/// CPU time over core-seconds, if the cores are known and were the job's own. Jobs that are not
/// confined may all run on the same CPUs, but each was still granted some of its own.
pub fn granted_cpu_time(node: &NodeRun) -> Option<Tally> {
    let shared = node.account.amount(CpuShared).unwrap_or_default();
    cpu_time(node).filter(|_| is_unconfined(node) || shared <= MOST_SHARED * node.seconds)
}

/// The share of its cores' time that a job used, if that is known for every node.
pub fn cpu_load(nodes: &[NodeRun]) -> Option<f64> {
    pooled(&nodes.iter().map(granted_cpu_time).collect::<Option<Vec<_>>>()?).rate()
}

/// Busy time over GPU-seconds, if it is known for how long the job held its GPUs.
fn granted_gpu_time(node: &NodeRun) -> Option<Tally> {
    let busy = pooled(node.account.get(&GpuBusy));
    (busy.base > 0.0 && (node.job.is_none() || node.is_gpu_grant_known)).then_some(busy)
}

/// Whether the node has all of the job's energy or memory traffic there, and not just a part.
pub fn is_whole(node: &NodeRun, quantity: &Quantity) -> bool {
    let seconds = node.active_seconds();
    let is_brief = |time: f64| time <= MOST_UNMEASURED * seconds;
    let time = |quantity| node.account.amount(quantity).unwrap_or_default();
    let tally = node.account.get(quantity);
    match quantity {
        _ if node.job.is_none() => true,
        GpuEnergy if node.gpus.is_empty() => true,
        GpuEnergy => tally.is_some() && is_brief(time(GpuShared)),
        _ => {
            let is_measured = |tally: &Tally| is_brief(seconds - tally.base - COUNTING_LAG_SECONDS);
            tally.is_some_and(is_measured) && is_brief(time(SocketShared))
        }
    }
}

/// The share of all the nodes' time that was counted. Time of which the archives say nothing is
/// in it too: that of missing nodes, of missing tails, and of a node whose logger stopped.
fn coverage(nodes: &[NodeRun], missing_nodes: usize) -> Option<f64> {
    let longest = nodes.iter().map(NodeRun::active_seconds).fold(0.0, f64::max);
    let (mut counted, mut all) = (None, missing_nodes as f64 * longest);
    for node in nodes {
        let own = counted_seconds(node).map(|seconds| seconds.min(node.active_seconds()));
        counted = counted.into_iter().chain(own).reduce(|a, b| a + b);
        all += match node.ending {
            _ if node.job.is_none() => own.map_or(0.0, |_| node.seconds),
            Ending::Whole => node.active_seconds(),
            Ending::MissingTail(tail) => node.active_seconds() + tail,
            Ending::Running => longest,
        };
    }
    counted.filter(|_| all > 0.0).map(|counted| counted / all)
}

/// The time for which the core counters really ran; on a node without any, the GPUs.
fn counted_seconds(node: &NodeRun) -> Option<f64> {
    let account = &node.account;
    let counts =
        account.iter().filter(|(quantity, tally)| quantity.is_core_count() && tally.base > 0.0);
    let was_kept_off = [CpuLock, CpuShared].into_iter().any(|why| account.amount(why) > Some(0.0));
    let has_counts = account.iter().any(|(quantity, _)| quantity.is_core_count());
    let turns = node.caveats.iter().find_map(|caveat| match caveat {
        Caveat::Multiplexed { share } => Some(share),
        _ => None,
    });
    (counts.map(|(_, tally)| tally.base).reduce(f64::min))
        .or(account.amount(Counted))
        .map(|seconds| seconds * turns.unwrap_or(&1.0))
        .or((was_kept_off && !has_counts && !node.events.is_empty()).then_some(0.0))
        .or(account.base(GpuBusy).map(|base| base / node.gpus.len().max(1) as f64))
}
