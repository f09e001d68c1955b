//! Findings about the time in which a job's tasks waited, from its cgroup's pressure files.

use super::FULL_LOAD;
use crate::report::account::Quantity;
use crate::report::judge::finding::Finding;
use crate::report::judge::totals::{cpu_load, pooled, wait};
use crate::report::run::{NodeRun, Run};
use crate::report::settings::{FindingCode, Percent, Settings};
use crate::report::words::{percent, some_of};

/// A figure for each thing that a job's tasks can wait for. One that was not measured is 0.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Waits<T> {
    pub cpu: T,
    pub io: T,
    pub memory: T,
}

struct WaitKind {
    code: FindingCode,
    quantity: Quantity,
    resource: &'static str,
    threshold: Percent,
    figure_in: fn(Waits<f64>) -> f64,
}

fn kinds(settings: &Settings) -> [WaitKind; 3] {
    [
        WaitKind {
            code: FindingCode::CpuWait,
            quantity: Quantity::CpuWait,
            resource: "a CPU",
            threshold: settings.cpu_wait,
            figure_in: |waits| waits.cpu,
        },
        WaitKind {
            code: FindingCode::IoWait,
            quantity: Quantity::IoWait,
            resource: "I/O",
            threshold: settings.io_wait,
            figure_in: |waits| waits.io,
        },
        WaitKind {
            code: FindingCode::MemoryWait,
            quantity: Quantity::MemoryWait,
            resource: "memory",
            threshold: settings.memory_wait,
            figure_in: |waits| waits.memory,
        },
    ]
}

/// The longest wait that is over its threshold.
pub fn longest(waited: Waits<f64>, of_seconds: f64, settings: &Settings) -> Option<FindingCode> {
    let share = |kind: &WaitKind| (kind.figure_in)(waited) / of_seconds;
    let over = kinds(settings).into_iter().filter(|kind| share(kind) > kind.threshold.share());
    over.max_by(|a, b| share(a).total_cmp(&share(b))).map(|kind| kind.code)
}

/// The longest wait comes first.
pub fn findings(run: &Run, settings: &Settings) -> Vec<Finding> {
    let found = kinds(settings).into_iter().filter_map(|kind| finding(run, kind, settings));
    let mut found: Vec<_> = found.collect();
    found.sort_by(|a, b| b.figure.total_cmp(&a.figure));
    found
}

fn finding(
    run: &Run,
    WaitKind { code, quantity, resource, threshold, .. }: WaitKind,
    settings: &Settings,
) -> Option<Finding> {
    let share = |node: &NodeRun| {
        let waited = wait(node, &quantity)?;
        let is_measured = waited.base >= settings.min_measured.as_secs_f64();
        waited.rate().filter(|&share| is_measured && share > threshold.share())
    };
    let each = run.nodes.iter().filter_map(|node| Some((node.node.clone(), share(node)?)));
    let (places, shares): (Vec<_>, Vec<_>) = each.unzip();
    let longest = shares.into_iter().reduce(f64::max)?;

    // One task may wait while the others keep the job at full load, and that costs it nothing.
    // Only cores at full load are no such sign for tasks that queue for those very cores.
    let (load, working) = match run.gpu_count() {
        0 => (cpu_load(&run.nodes), "cores"),
        _ => {
            let each = run.nodes.iter().filter_map(|node| node.account.get(&Quantity::GpuBusy));
            (pooled(each).rate(), "GPUs")
        }
    };
    if load >= Some(FULL_LOAD) && (code != FindingCode::CpuWait || run.gpu_count() > 0) {
        return None;
    }
    let text = format!(
        "Tasks waited for {resource} for {}{} of the time{} (threshold {}%){}.",
        if places.len() > 1 { "up to " } else { "" },
        percent(longest),
        if run.nodes.len() > 1 { format!(" on {}", some_of(&places)) } else { String::new() },
        threshold.0,
        load.map(|load| format!(", and the job's {working} were {} busy", percent(load)))
            .unwrap_or_default(),
    );
    let finding = Finding::new(code, text, longest * 100.0, threshold.0).at(places);
    Some(match code == FindingCode::CpuWait && cpu_load(&run.nodes) < Some(FULL_LOAD) {
        true => finding.with_remedy(
            "Check whether its tasks are bound to too few CPUs, or other work runs on those.",
        ),
        false => finding,
    })
}
