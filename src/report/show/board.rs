//! What only the report of a whole machine has: its CPUs and memory, a Jetson's supply, cooling and
//! power modes, and the list of a robot's recordings.

use serde::Serialize;

use super::ListedRecording;
use super::document::{ReportCell, ReportTable, TotalLine};
use super::figures::{bytes, percentage};
use crate::report::account::Quantity::*;
use crate::report::board::PowerMode;
use crate::report::run::{NodeRun, PartKind, Run};
use crate::report::words::{self, duration, number, scaled};

/// Earlier recordings than so many are in the JSON only, unless they have findings.
const MOST_RECORDING_ROWS: usize = 10;
const MOST_MODE_CHANGES: usize = 3;

/// The names of the fields are keys of the JSON.
#[derive(Default, PartialEq, Serialize)]
pub struct HostFigures {
    cpu_percent: Option<f64>,
    busiest_cpu_percent: Option<f64>,
    memory_peak_bytes: Option<f64>,
    memory_bytes: Option<f64>,
    swap_peak_bytes: Option<f64>,
}

impl HostFigures {
    pub fn of(node: &NodeRun) -> Option<Self> {
        let percent = |share: f64| (share * 100.0).max(0.0);
        let each_cpu = node.parts(PartKind::Cpu).filter_map(|cpu| cpu.account.rate(HostCpuTime));
        let figures = Self {
            cpu_percent: node.account.rate(HostCpuTime).map(percent),
            busiest_cpu_percent: each_cpu.reduce(f64::max).map(percent),
            memory_peak_bytes: node.account.peak(HostMemory),
            memory_bytes: node.host_memory,
            swap_peak_bytes: node.account.peak(HostSwap),
        };
        (figures != Self::default()).then_some(figures)
    }
}

/// The names of the fields are keys of the JSON.
#[derive(Serialize)]
pub struct BoardFigures<'a> {
    model: Option<&'a str>,
    power_modes: &'a [PowerMode],
    peak_watts: Option<f64>,
    supply_rail: Option<&'a str>,
    supply_least_volts: Option<f64>,
    supply_most_volts: Option<f64>,
    throttled_seconds: Option<f64>,
}

impl<'a> BoardFigures<'a> {
    pub fn of(node: &'a NodeRun) -> Option<Self> {
        let board = node.board.as_ref()?;
        let supply = board.supply.as_ref();
        Some(Self {
            model: board.model.as_deref(),
            power_modes: &board.power_modes,
            peak_watts: node.account.peak(BoardPower),
            supply_rail: supply.map(|supply| &*supply.rail),
            supply_least_volts: supply.map(|supply| supply.least_volts),
            supply_most_volts: supply.map(|supply| supply.most_volts),
            throttled_seconds: node.account.amount(BoardThrottle),
        })
    }
}

fn only_node(run: &Run) -> Option<&NodeRun> {
    if let [node] = &run.nodes[..] { Some(node) } else { None }
}

/// The first figure that is known leads.
fn line<const N: usize>(label: &'static str, figures: [Option<String>; N]) -> Option<TotalLine> {
    let mut known = figures.into_iter().flatten();
    Some(TotalLine { label, figure: known.next()?, details: known.collect() })
}

/// Of a run on one machine.
pub fn host_lines(run: &Run) -> Vec<TotalLine> {
    let host = only_node(run).and_then(HostFigures::of).unwrap_or_default();
    let cpu = [
        host.cpu_percent.map(|load| format!("{} busy", percentage(load))),
        host.busiest_cpu_percent.map(|load| format!("{} on the busiest CPU", percentage(load))),
    ];
    let memory = [
        host.memory_peak_bytes.map(|peak| format!("{} peak", bytes(peak))),
        host.memory_peak_bytes.and(host.memory_bytes).map(|all| format!("of {}", bytes(all))),
        host.swap_peak_bytes
            .filter(|&peak| peak > 0.0)
            .map(|peak| format!("{} swapped", bytes(peak))),
    ];
    [line("CPU", cpu), line("Memory", memory)].into_iter().flatten().collect()
}

/// Of a run on one Jetson.
pub fn board_lines(run: &Run) -> Vec<TotalLine> {
    let Some(board) = only_node(run).and_then(BoardFigures::of) else { return Vec::new() };
    let throttled = board.throttled_seconds.map(|seconds| match seconds {
        0.0 => "never".into(),
        _ => format!("for {}", duration(seconds)),
    });
    let power = [
        board.peak_watts.map(|watts| scaled(watts, "W peak")),
        board.power_modes.first().map(|mode| format!("mode {}", mode.name)),
        mode_changes(board.power_modes),
    ];
    let supply = [
        board.supply_least_volts.map(|volts| format!("{} V least", number(volts))),
        board.supply_most_volts.map(|volts| format!("{} V most", number(volts))),
        board.supply_rail.map(|rail| format!("on {rail}")),
    ];
    let lines = [line("Throttled", [throttled]), line("Power", power), line("Supply", supply)];
    lines.into_iter().flatten().collect()
}

/// Such as `15W from 10:15:40`.
fn mode_changes(modes: &[PowerMode]) -> Option<String> {
    let change = |mode: &PowerMode| format!("{} from {}", mode.name, words::time(mode.since, "%T"));
    let changes = Vec::from_iter(modes.iter().skip(1).map(change));
    (!changes.is_empty()).then(|| crate::text::first_few(&changes, MOST_MODE_CHANGES))
}

pub fn model(run: &Run) -> Option<String> {
    only_node(run)?.board.as_ref()?.model.clone()
}

pub fn recordings_table(recordings: &[ListedRecording]) -> Option<ReportTable> {
    let is_shown = |one: &&ListedRecording| {
        one.number + MOST_RECORDING_ROWS > recordings.len()
            || one.is_reported
            || !one.codes.is_empty()
    };
    let shown = Vec::from_iter(recordings.iter().filter(is_shown));
    let row = |one: &&ListedRecording| {
        let cells = vec![
            ReportCell::text("Recording", &one.number.to_string()),
            ReportCell::text("Start", &words::time(one.span.start, "%F %T")),
            ReportCell::figure("Time", Some(one.span.seconds()), duration),
            ReportCell::text("Findings", &one.codes.join(" ")),
        ];
        (String::new(), cells)
    };
    let mut table = ReportTable::new("Recordings", None, shown.iter().map(row).collect())?;
    for (row, one) in table.rows.iter_mut().zip(&shown) {
        row.is_outlier = one.is_reported;
    }
    if let more @ 1.. = recordings.len() - shown.len() {
        table.note = Some(format!("--json lists {more} earlier ones, which have no findings."));
    }
    Some(table)
}
