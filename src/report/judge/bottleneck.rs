//! What limited a job. It describes and blames nobody, since something limits every program.

use serde::{Deserialize, Serialize};

use super::finding::Finding;
use super::topdown::Topdown;
use super::totals::{cpu_load, pooled};
use crate::report::account::Quantity::{self, *};
use crate::report::account::Tally;
use crate::report::run::{NodeRun, Run};
use crate::report::settings::{FindingCode, Settings};
use crate::report::words::percent;

/// Intel's thresholds for top-down, as the `MetricThreshold`s of perf's metrics have them. AMD's
/// metrics have the same shares and no thresholds, so these serve there too.
const BACKEND_BOUND: f64 = 0.2;
const FRONTEND_BOUND: f64 = 0.15;
const BAD_SPECULATION: f64 = 0.15;
const MEMORY_BOUND: f64 = 0.2;
const CORE_BOUND: f64 = 0.1;
/// A share of the slots is singled out if it is this far ahead of the next.
const SLOTS_LEAD: f64 = 0.05;
/// By the speed-of-light rule of NVIDIA's Nsight Compute, latency limits a kernel whose memory and
/// pipes are both under the first of these, and the two are in balance within the second.
const GPU_BOUND: f64 = 0.6;
const GPU_LEAD: f64 = 0.1;
/// Counters speak for a job only if they ran for this share of its time, on each node.
const LEAST_MEASURED: f64 = 0.5;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Bottleneck {
    pub code: String,
    /// A sentence with the figures behind it.
    pub text: String,
}

impl Bottleneck {
    fn new(code: &str, limit: &str, figures: String) -> Self {
        Self { code: code.into(), text: format!("Limited by {limit}: {figures}.") }
    }
}

/// `findings` are those of the run.
pub fn of(run: &Run, findings: &[Finding], settings: &Settings) -> Option<Bottleneck> {
    if run.job.is_none() || run.missing_nodes() > 0 {
        return None;
    }
    // Counters say how the hardware did while it worked, which is beside the point if it waited.
    of_waiting(findings).or_else(|| match run.gpu_count() {
        0 => of_cores(run, settings),
        _ => of_gpus(run, settings),
    })
}

fn of_waiting(findings: &[Finding]) -> Option<Bottleneck> {
    let waits = [
        (FindingCode::CpuWait, "waiting for a CPU"),
        (FindingCode::IoWait, "waiting for I/O"),
        (FindingCode::MemoryWait, "waiting for memory"),
    ];
    let find = |code| findings.iter().find(|finding| finding.is(code));
    let found = waits.into_iter().filter_map(|(code, limit)| Some((find(code)?, limit)));
    if let Some((wait, limit)) = found.max_by(|a, b| a.0.figure.total_cmp(&b.0.figure)) {
        let figures = format!("some task did so for {} of the time", percent(wait.figure / 100.0));
        return Some(Bottleneck::new(&wait.code, limit, figures));
    }
    let load = percent(find(FindingCode::GpuStarved)?.figure / 100.0);
    Some(Bottleneck::new(
        "cpu_bound",
        "its cores",
        format!("at full load they kept a GPU {load} busy"),
    ))
}

/// Whether `seconds` of counting are enough to speak for a node.
fn is_measured(node: &NodeRun, seconds: f64, settings: &Settings) -> bool {
    seconds >= settings.min_measured.as_secs_f64().max(LEAST_MEASURED * node.active_seconds())
}

struct Candidate {
    code: &'static str,
    limit: &'static str,
    share: f64,
    threshold: f64,
}

const fn candidate(
    code: &'static str,
    limit: &'static str,
    share: f64,
    threshold: f64,
) -> Candidate {
    Candidate { code, limit, share, threshold }
}

/// The largest, if it is over its threshold and `lead` ahead of all the others.
fn singled_out<const N: usize>(mut candidates: [Candidate; N], lead: f64) -> Option<Candidate> {
    candidates.sort_by(|a, b| b.share.total_cmp(&a.share));
    let next = candidates[1].share;
    candidates.into_iter().next().filter(|it| it.share > it.threshold && it.share - next >= lead)
}

fn of_cores(run: &Run, settings: &Settings) -> Option<Bottleneck> {
    let is_counted = |node: &NodeRun| {
        node.account.base(Slots).is_some_and(|seconds| is_measured(node, seconds, settings))
    };
    // Where the grant is not known, a node has to have kept one core that busy.
    let is_working = |node: &NodeRun| {
        let cores = || Some(node.account.amount(CpuTime)? / node.active_seconds());
        cpu_load(&run.nodes).or_else(cores) >= Some(settings.cpu_idle.share())
    };
    if !run.nodes.iter().all(is_counted) || !run.nodes.iter().any(is_working) {
        return None;
    }
    let shares = Topdown::of(&run.nodes)?;
    let level_1 = [
        candidate(
            "backend_bound",
            "the back end, which is memory or the core",
            shares.backend_bound_percent / 100.0,
            BACKEND_BOUND,
        ),
        candidate(
            "frontend_bound",
            "the front end",
            shares.frontend_bound_percent / 100.0,
            FRONTEND_BOUND,
        ),
        candidate(
            "bad_speculation",
            "bad speculation",
            shares.bad_speculation_percent / 100.0,
            BAD_SPECULATION,
        ),
    ];
    let largest = singled_out(level_1, SLOTS_LEAD)?;
    let split = shares.memory_bound_percent.zip(shares.core_bound_percent);
    let level_2 = split.filter(|_| largest.code == "backend_bound").and_then(|(memory, core)| {
        let memory = candidate("memory_bound", "memory", memory / 100.0, MEMORY_BOUND);
        singled_out(
            [memory, candidate("core_bound", "the core", core / 100.0, CORE_BOUND)],
            SLOTS_LEAD,
        )
    });
    let Candidate { code, limit, share, threshold } = level_2.unwrap_or(largest);
    let (share, threshold) = (percent(share), percent(threshold));
    Some(Bottleneck::new(
        code,
        limit,
        format!("it cost {share} of the pipeline's slots (threshold {threshold})"),
    ))
}

fn of_gpus(run: &Run, settings: &Settings) -> Option<Bottleneck> {
    let nodes = || run.nodes.iter().filter(|node| !node.gpus.is_empty());
    let is_profiled = |node: &NodeRun| {
        let each = node.account.base(DramActive).map(|base| base / node.gpus.len() as f64);
        each.is_some_and(|seconds| is_measured(node, seconds, settings))
    };
    let all = |quantity: &Quantity| pooled(nodes().filter_map(|node| node.account.get(quantity)));
    let busy = all(&GpuBusy);
    let is_waiting = busy.rate().is_some_and(|load| load < settings.gpu_starved.share());
    if is_waiting || !nodes().all(is_profiled) {
        return None;
    }
    // The lock stops only the profiling, so all the busy time may lie in the time that was profiled.
    let while_busy = |active: Tally| {
        let most_busy = if busy.base > 0.0 { busy.amount.min(active.base) } else { active.base };
        (most_busy > 0.0).then(|| (active.amount / most_busy).min(1.0))
    };
    let pipes = [
        (TensorActive, "tensor"),
        (Fp64Active, "FP64"),
        (Fp32Active, "FP32"),
        (Fp16Active, "FP16"),
    ];
    let each = pipes.iter().filter_map(|(pipe, name)| Some((while_busy(all(pipe))?, name)));
    let (busiest, pipe) = each.max_by(|a, b| a.0.total_cmp(&b.0))?;
    let memory = while_busy(all(&DramActive))?;
    let candidates = [
        candidate("gpu_memory_bound", "the GPU's memory", memory, GPU_BOUND),
        candidate("gpu_compute_bound", "the GPU's pipes", busiest, GPU_BOUND),
    ];
    let Candidate { code, limit, .. } = singled_out(candidates, GPU_LEAD)?;
    let figures = format!(
        "memory was active for {} of the busy time, and the {pipe} pipe for {} (threshold {})",
        percent(memory),
        percent(busiest),
        percent(GPU_BOUND),
    );
    Some(Bottleneck::new(code, limit, figures))
}
