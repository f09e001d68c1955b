//! The document of one job, or of all that the archives hold.

use std::slice;

use super::document::{Document, FindingGroup, ReportCell, ReportTable, ShownFinding, TotalLine};
use super::figures::{bytes, hours, percentage, period};
use super::parts;
use crate::report::judge::{Assessment, Finding, Totals, Waste};
use crate::report::run::{NodeRun, Run};
use crate::report::series::TimeSpan;
use crate::report::words::{count, counted, duration, energy, number, scaled, some_of};

const NOT_MEASURED: &str = "not measured";

pub fn document(assessment: &Assessment, runs: &[TimeSpan]) -> Document {
    let Assessment { run, totals, .. } = assessment;
    let title = match &run.job {
        Some(job) => {
            format!("Job {} of {}", job.id, job.owner().unwrap_or("an unknown user".into()))
        }
        None => "All that the archives hold".into(),
    };
    let group = |heading, is_machine| {
        let own = assessment.findings.iter().filter(|finding| finding.machine_fault == is_machine);
        FindingGroup { heading, is_machine, findings: own.map(shown).collect() }
    };
    let mut findings = vec![group("Findings", false), group("Faults of the machine", true)];
    findings.retain(|group| !group.findings.is_empty() || !group.is_machine && run.job.is_some());
    let coverage = match totals.coverage_percent {
        Some(coverage) => format!("Counters covered {} of the time.", percentage(coverage)),
        None => "No counter says how much of the time was measured.".into(),
    };
    let nodes = run.nodes.iter().map(|node| (node.node.clone(), node_row(node))).collect();
    let nodes = ReportTable::new("Nodes", assessment.node_outlier.as_ref(), nodes);
    Document {
        title,
        identity: identity(run, runs),
        findings,
        totals: total_lines(run, totals),
        trust: [&[coverage], &assessment.caveats[..]].concat(),
        tables: nodes.into_iter().chain(parts::tables(assessment)).collect(),
    }
}

fn identity(run: &Run, runs: &[TimeSpan]) -> Vec<String> {
    let names: Vec<_> = run.nodes.iter().map(|node| &node.node).collect();
    let mut place = format!("{} ({})", counted(names.len(), "node"), some_of(&names));
    if let Some(cpus) = run.cpu_count() {
        place += &format!(", {}", counted(cpus as usize, "core"));
    }
    if run.gpu_count() > 0 {
        place += &format!(", {}", counted(run.gpu_count(), "GPU"));
    }
    let so_far = if run.is_running() { " so far" } else { "" };
    let mut lines =
        vec![place, format!("{}, {}{so_far}", period(run.span), duration(run.span.seconds()))];
    if let Some(index) = runs.iter().position(|span| *span == run.span).filter(|_| runs.len() > 1) {
        lines.push(format!("Run {} of {}; --run chooses another", index + 1, runs.len()));
    }
    lines
}

fn shown(finding: &Finding) -> ShownFinding {
    let Waste { core_seconds, gpu_seconds } = finding.waste;
    let amounts = [(gpu_seconds, "GPU-hours"), (core_seconds, "core-hours")];
    let waste = amounts.iter().find(|(seconds, _)| *seconds > 0.0);
    ShownFinding {
        code: finding.code.name(),
        text: finding.text.clone(),
        remedy: finding.remedy.clone(),
        waste: waste
            .map(|(seconds, unit)| format!("{} {unit}", hours(*seconds)))
            .unwrap_or_default(),
    }
}

fn total_lines(run: &Run, totals: &Totals) -> Vec<TotalLine> {
    let mut lines = Vec::new();
    // The first figure that is known leads. A line with none is kept only if it is expected.
    let mut line = |label, is_expected: bool, figures: Vec<Option<String>>| {
        let mut details: Vec<_> = figures.into_iter().flatten().collect();
        if is_expected || !details.is_empty() {
            let figure = if details.is_empty() { NOT_MEASURED.into() } else { details.remove(0) };
            lines.push(TotalLine { label, figure, details });
        }
    };
    let with = |value: Option<f64>, words: fn(f64) -> String, after: &str| {
        value.map(|value| format!("{} {after}", words(value)).trim_end().to_owned())
    };
    let is_job = run.job.is_some();
    line(
        "CPU",
        is_job,
        vec![
            with(totals.cpu_percent, percentage, "busy"),
            with(totals.cpu_seconds, duration, "of CPU time"),
        ],
    );
    line(
        "Memory",
        is_job,
        vec![
            with(totals.memory_peak_bytes, bytes, "peak"),
            with(totals.memory_limit_bytes, bytes, "granted"),
        ],
    );
    line(
        "Counters",
        is_job && totals.events.is_empty(),
        vec![
            totals.flops_per_second.map(|rate| scaled(rate, "FLOP/s")),
            totals.flops.map(|flops| scaled(flops, "FLOP")),
            with(totals.ipc, number, "IPC"),
            totals.memory_bytes_per_second.map(|rate| scaled(rate, "B/s of memory traffic")),
        ],
    );
    line(
        "GPU",
        run.gpu_count() > 0,
        vec![
            with(totals.gpu_busy_percent, percentage, "busy"),
            with(totals.gpu_sm_percent, percentage, "SM"),
            with(totals.gpu_tensor_percent, percentage, "tensor"),
            with(totals.gpu_dram_percent, percentage, "DRAM"),
            with(totals.gpu_memory_peak_bytes.filter(|_| run.gpu_count() > 0), bytes, "peak"),
        ],
    );
    line(
        "Energy",
        false,
        vec![
            with(totals.board_energy_joules, energy, "board"),
            totals.board_watts.map(|watts| scaled(watts, "W mean")),
            with(totals.gpu_energy_joules, energy, "GPU"),
            with(totals.cpu_energy_joules, energy, "CPU"),
            with(totals.dram_energy_joules, energy, "DRAM"),
        ],
    );
    line(
        "Heat",
        false,
        vec![with(totals.temperature_peak_celsius.filter(|_| !is_job), number, "C peak")],
    );
    let threads = parts::busiest_threads(run).into_iter();
    line(
        "Threads",
        false,
        threads.map(|(name, time)| Some(format!("{} in {name}", duration(time)))).collect(),
    );
    let events = totals.events.iter().filter_map(|(name, total)| Some((name, (*total)?)));
    let events = events.map(|(name, total)| Some(format!("{} {name}", count(total as f64))));
    line("Events", !totals.events.is_empty(), events.collect());
    lines
}

fn node_row(node: &NodeRun) -> Vec<ReportCell> {
    let totals = Totals::of(slice::from_ref(node));
    let share = |heading, value: Option<f64>| {
        ReportCell::figure(heading, value, percentage)
            .with_bar(value.map(|percent| percent / 100.0))
    };
    vec![
        ReportCell::text("Node", &node.node),
        ReportCell::figure("Cores", node.cpus.map(f64::from), count),
        share("CPU", totals.cpu_percent),
        ReportCell::figure("Peak", totals.memory_peak_bytes, bytes),
        ReportCell::figure("IPC", totals.ipc, number),
        ReportCell::figure("GFLOP/s", totals.flops_per_second, |rate| number(rate / 1e9)),
        ReportCell::figure("Mem GB/s", totals.memory_bytes_per_second, |rate| number(rate / 1e9)),
        share("GPU", totals.gpu_busy_percent),
        ReportCell::figure("Watts", totals.board_watts, number),
        ReportCell::figure("Covered", totals.coverage_percent, percentage),
    ]
}
