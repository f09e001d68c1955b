//! The rows of GPUs, rails, threads and the like, for both the tables and the JSON.

use rustc_hash::FxHashMap;

use super::document::{ReportCell, ReportTable};
use super::figures::{bytes, percentage};
use crate::report::account::{Account, Quantity::*};
use crate::report::judge::Assessment;
use crate::report::run::{NodePart, NodeRun, PartKind, Run};
use crate::report::words::{count, duration, energy, number};

/// A node's threads and processes beyond so many are in the JSON only.
const MOST_TASK_ROWS: usize = 20;

pub struct PartFigure {
    pub key: &'static str,
    /// Empty if it is for the JSON only.
    heading: &'static str,
    pub of: fn(&Account) -> Option<f64>,
    words: fn(f64) -> String,
}

const fn figure(
    key: &'static str,
    heading: &'static str,
    of: fn(&Account) -> Option<f64>,
    words: fn(f64) -> String,
) -> PartFigure {
    PartFigure { key, heading, of, words }
}

pub struct PartLayout {
    pub kind: PartKind,
    pub key: &'static str,
    title: &'static str,
    heading: &'static str,
    pub figures: &'static [PartFigure],
}

fn hundredfold(share: Option<f64>) -> Option<f64> {
    share.map(|share| share * 100.0)
}

const fn layout(
    kind: PartKind,
    [key, title, heading]: [&'static str; 3],
    figures: &'static [PartFigure],
) -> PartLayout {
    PartLayout { kind, key, title, heading, figures }
}

#[rustfmt::skip]
pub const LAYOUTS: [PartLayout; 7] = [
    layout(PartKind::Gpu, ["gpus", "GPUs", "GPU"], &[
        figure("busy_percent", "Busy", |a| hundredfold(a.rate(GpuBusy)), percentage),
        figure("sm_percent", "SM", |a| hundredfold(a.rate(SmActive)), percentage),
        figure("tensor_percent", "Tensor", |a| hundredfold(a.rate(TensorActive)), percentage),
        figure("dram_percent", "DRAM", |a| hundredfold(a.rate(DramActive)), percentage),
        figure("memory_peak_bytes", "Peak", |a| a.peak(GpuMemory), bytes),
        figure("watts", "Watts", |a| a.rate(GpuEnergy), number),
        figure("clock_hertz", "MHz", |a| a.rate(GpuClock), |hertz| count(hertz / 1e6)),
        figure("temperature_peak_celsius", "Max C", |a| a.peak(Temperature), count),
        figure("thermal_throttle_percent", "", |a| hundredfold(a.rate(ThermalThrottle)), percentage),
        figure("power_throttle_percent", "Capped", |a| hundredfold(a.rate(PowerThrottle)), percentage),
        figure("xid_errors", "", |a| a.amount(Xids), count),
        figure("ecc_errors", "", |a| a.amount(EccErrors), count),
        figure("measured_seconds", "", |a| a.base(GpuBusy), duration),
    ]),
    layout(PartKind::CudaThread, ["threads", "GPU time by thread", "Thread"], &[
        figure("kernel_seconds", "Kernel time", |a| a.amount(KernelTime), duration),
        figure("kernel_percent", "Share", |a| hundredfold(a.rate(KernelTime)), percentage),
        figure("copy_seconds", "Copy time", |a| a.amount(CopyTime), duration),
        figure("kernels", "Kernels", |a| a.amount(Kernels), count),
        figure("longest_kernel_seconds", "Longest", |a| a.peak(LongestKernel), duration),
    ]),
    layout(PartKind::JetsonProcess, ["processes", "GPU use by process", "Process"], &[
        figure("busy_seconds", "Busy alone", |a| a.amount(GpuBusy), duration),
        figure("resident_seconds", "Resident", |a| a.amount(ResidentTime), duration),
        figure("memory_peak_bytes", "Peak", |a| a.peak(GpuMemory), bytes),
    ]),
    layout(PartKind::JetsonThread, ["dla_threads", "DLA time by thread", "Thread"], &[
        figure("busy_seconds", "DLA time", |a| a.amount(EngineBusy), duration),
    ]),
    layout(PartKind::Engine, ["engines", "Engines", "Engine"], &[
        figure("busy_percent", "Busy", |a| hundredfold(a.rate(EngineBusy)), percentage),
        figure("busy_seconds", "Busy time", |a| a.amount(EngineBusy), duration),
    ]),
    layout(PartKind::Rail, ["rails", "Power rails", "Rail"], &[
        figure("watts", "Watts", |a| a.rate(BoardEnergy), number),
        figure("energy_joules", "Energy", |a| a.amount(BoardEnergy), energy),
        figure("volts", "Volts", |a| a.rate(Voltage), number),
    ]),
    layout(PartKind::Zone, ["zones", "Temperatures", "Zone"], &[
        figure("mean_celsius", "Mean C", |a| a.rate(Temperature), number),
        figure("peak_celsius", "Max C", |a| a.peak(Temperature), number),
    ]),
];

pub struct NamedPart<'a> {
    pub name: &'a str,
    /// Of a traced thread: its pid and command.
    pub process: Option<&'a str>,
    /// `None` for a GPU that a job held between two samples only.
    pub account: Option<&'a Account>,
}

impl PartLayout {
    fn is_of_tasks(&self) -> bool {
        matches!(self.kind, PartKind::CudaThread | PartKind::JetsonProcess | PartKind::JetsonThread)
    }

    /// Threads and processes come busiest first.
    pub fn parts<'a>(&self, node: &'a NodeRun) -> Vec<NamedPart<'a>> {
        let mut parts: Vec<_> = node.parts(self.kind).collect();
        if self.is_of_tasks() {
            let first = |part: &NodePart| (self.figures[0].of)(&part.account).unwrap_or_default();
            parts.sort_by(|a, b| first(b).total_cmp(&first(a)));
        }
        let processes = traced_processes(node);
        let mut named: Vec<_> = parts.into_iter().map(|part| named(part, &processes)).collect();
        for gpu in node.gpus.iter().filter(|_| self.kind == PartKind::Gpu) {
            if named.iter().all(|part| part.name != gpu) {
                named.push(NamedPart { name: gpu, process: None, account: None });
            }
        }
        named
    }
}

/// Their names, by pid.
fn traced_processes(node: &NodeRun) -> FxHashMap<&str, &str> {
    let names = node.parts(PartKind::CudaProcess).map(|process| &*process.name);
    names.map(|name| (name.split(' ').next().unwrap_or(name), name)).collect()
}

fn named<'a>(part: &'a NodePart, processes: &FxHashMap<&str, &'a str>) -> NamedPart<'a> {
    let account = Some(&part.account);
    let traced = part.name.split_once(' ').filter(|_| part.kind == PartKind::CudaThread);
    let Some((number, thread)) = traced else {
        return NamedPart { name: &part.name, process: None, account };
    };
    let pid = number.split('.').next().unwrap_or(number);
    NamedPart { name: thread, process: Some(processes.get(pid).copied().unwrap_or(pid)), account }
}

/// The few with the most kernel time.
pub fn busiest_threads(run: &Run) -> Vec<(&str, f64)> {
    const SHOWN: usize = 3;
    let threads = run.nodes.iter().flat_map(|node| {
        node.parts(PartKind::CudaThread).filter_map(|part| {
            Some((named(part, &FxHashMap::default()).name, part.account.amount(KernelTime)?))
        })
    });
    let mut threads: Vec<_> = threads.collect();
    threads.sort_by(|a, b| b.1.total_cmp(&a.1));
    threads.truncate(SHOWN);
    threads
}

pub fn tables(assessment: &Assessment) -> impl Iterator<Item = ReportTable> {
    let run = &assessment.run;
    LAYOUTS.iter().filter_map(move |layout| {
        let (mut rows, mut left_out) = (Vec::new(), 0);
        for node in &run.nodes {
            let parts = layout.parts(node);
            let shown = if layout.is_of_tasks() { MOST_TASK_ROWS } else { usize::MAX };
            left_out += parts.len().saturating_sub(shown);
            rows.extend(parts.iter().take(shown).map(|part| {
                let mut cells = Vec::new();
                cells.extend((run.nodes.len() > 1).then(|| ReportCell::text("Node", &node.node)));
                cells.push(ReportCell::text(layout.heading, part.name));
                if layout.kind == PartKind::CudaThread {
                    cells.push(ReportCell::text("Process", part.process.unwrap_or_default()));
                }
                let shown = layout.figures.iter().filter(|figure| !figure.heading.is_empty());
                cells.extend(shown.map(|figure| cell(figure, part.account)));
                (format!("{} {}", node.node, part.name), cells)
            }));
        }
        let outlier = assessment.gpu_outlier.as_ref().filter(|_| layout.kind == PartKind::Gpu);
        let mut table = ReportTable::new(layout.title, outlier, rows)?;
        if left_out > 0 {
            table.note = Some(format!("The busiest; --json has {left_out} more."));
        }
        Some(table)
    })
}

fn cell(figure: &PartFigure, account: Option<&Account>) -> ReportCell {
    let value = account.and_then(figure.of);
    let has_bar = matches!(figure.key, "busy_percent" | "kernel_percent");
    let share = value.filter(|_| has_bar).map(|percent| percent / 100.0);
    ReportCell::figure(figure.heading, value, figure.words).with_bar(share)
}
