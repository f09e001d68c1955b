//! The document of one job, or of all that the nodes did.

use super::document::{
    Document, FindingGroup, ReportCell, ReportTable, ShownFinding, ShownVerdict, TotalLine,
};
use super::figures::{bytes, percentage, period, resource_hours};
use super::{Single, board, parts};
use crate::report::judge::{Assessment, Finding, JobFacts, Topdown, Totals, Waste};
use crate::report::run::NodeRun;
use crate::report::words::{count, counted, duration, energy, number, scaled, some_of};

const NOT_MEASURED: &str = "not measured";
/// Every job waits a little.
const LEAST_WAIT_PERCENT: f64 = 1.0;

/// `may_lack_nodes` says that some node, on which it may have run, was not logged.
pub fn document(single: &Single, may_lack_nodes: bool) -> Document {
    let summary = single.summary();
    let job = summary.job.as_ref();
    let title = match job {
        Some(job) => {
            format!("Job {} of {}", ids(job), job.owner().unwrap_or("an unknown user".into()))
        }
        None => match &summary.node_names[..] {
            [node] => format!("What {node} did"),
            nodes => format!("What {} did", counted(nodes.len(), "node")),
        },
    };
    let part = job.filter(|job| job.missing_nodes() > 0).map(|job| format!(" on {}", nodes(job)));
    let part = part.unwrap_or_default();
    let group = |heading: String, is_machine| {
        let own = summary.findings.iter().filter(|finding| finding.machine_fault == is_machine);
        FindingGroup { heading, is_machine, findings: own.map(shown).collect() }
    };
    let mut findings =
        vec![group(format!("Findings{part}"), false), group("Faults of the machine".into(), true)];
    findings.retain(|group| !group.findings.is_empty() || !group.is_machine && job.is_some());
    let coverage = match summary.totals.coverage_percent {
        Some(coverage) if may_lack_nodes && job.is_none_or(|job| job.allocated_nodes.is_none()) => {
            format!("On the nodes logged, counters covered {} of the time.", percentage(coverage))
        }
        Some(coverage) => format!("Counters covered {} of the time.", percentage(coverage)),
        None => "No counter says how much of the time was measured.".into(),
    };
    let [host_lines, board_lines] = [board::host_lines, board::board_lines]
        .map(|lines| single.assessment().map(|it| lines(&it.run)).unwrap_or_default());
    let mut tables = single.assessment().map(tables).unwrap_or_default();
    if let Some(most) = single.most_rows {
        let places = Vec::from_iter(summary.findings.iter().flat_map(|finding| &finding.places));
        tables.iter_mut().for_each(|table| table.shorten(most, &places));
    }
    tables.extend(board::recordings_table(&single.recordings));
    Document {
        title,
        identity: identity(single),
        part,
        notes: single.notes.clone(),
        findings,
        verdict: summary.bottleneck.clone().map(|it| ShownVerdict { code: it.code, text: it.text }),
        totals: [host_lines, total_lines(single), board_lines].into_iter().flatten().collect(),
        trust: [&[coverage], &summary.caveats[..]].concat(),
        tables,
    }
}

fn tables(assessment: &Assessment) -> Vec<ReportTable> {
    let has_resident = assessment.summary.known_totals().memory_resident_peak_bytes.is_some();
    let nodes = &assessment.run.nodes;
    let rows = nodes.iter().map(|node| (node.node.clone(), node_row(node, has_resident)));
    // The row of a single node would only repeat the totals.
    let nodes = ReportTable::new("Nodes", assessment.node_outlier.as_ref(), rows.collect())
        .filter(|_| nodes.len() > 1);
    nodes.into_iter().chain(parts::tables(assessment)).collect()
}

/// Such as `4714 (4711_3)`.
fn ids(job: &JobFacts) -> String {
    match job.array_id.as_ref().or(job.het_id.as_ref()) {
        Some(other) => format!("{} ({other})", job.id),
        None => job.id.clone(),
    }
}

fn nodes(job: &JobFacts) -> String {
    match job.missing_nodes() {
        0 => counted(job.nodes as usize, "node"),
        missing => format!("{} of {} nodes", job.nodes, job.nodes + missing),
    }
}

fn identity(single: &Single) -> Vec<String> {
    let (summary, span) = (single.summary(), single.span());
    let names = &summary.node_names;
    let mut place = summary.job.as_ref().map_or(counted(names.len(), "node"), nodes);
    if !names.is_empty() {
        place += &format!(" ({})", some_of(names));
    }
    let size = summary.job.iter().flat_map(processors);
    let gpus = Some(gpu_count(single)).filter(|&gpus| gpus > 0).map(|gpus| counted(gpus, "GPU"));
    let place = Vec::from_iter([place].into_iter().chain(size).chain(gpus)).join(", ");
    let Some(job) = &summary.job else {
        let model = single.assessment().and_then(|assessment| board::model(&assessment.run));
        let time = format!("{}, {}", period(span), duration(span.seconds()));
        return model.into_iter().chain([place, time]).collect();
    };
    let mut time = format!("{}, {}", period(span), duration(job.duration()));
    if job.running {
        time += " so far";
    }
    if let Some(suspended) = job.suspended_seconds.filter(|&seconds| seconds > 0.0) {
        time += &format!(", suspended for {} of that", duration(suspended));
    }
    let facts = [
        ("name", &job.name),
        ("account", &job.account),
        ("partition", &job.partition),
        ("cluster", &job.cluster),
    ];
    let facts = facts.iter().filter_map(|(what, text)| Some(format!("{what} {}", text.as_ref()?)));
    facts.reduce(|a, b| format!("{a}, {b}")).into_iter().chain([place, time]).collect()
}

/// Such as `64 cores (128 threads)`. `None` if the grant is not known.
fn processors(job: &JobFacts) -> Option<String> {
    let cores = job.cores.or(job.cpus.filter(|_| job.is_of_release_0_2()));
    match (cores.map(|cores| counted(cores as usize, "core")), job.cpus) {
        (Some(words), Some(cpus)) if Some(cpus) > cores => {
            Some(format!("{words} ({cpus} threads)"))
        }
        (words, cpus) => words.or(cpus.map(|cpus| counted(cpus as usize, "CPU"))),
    }
}

fn gpu_count(single: &Single) -> usize {
    let of_job = single.summary().job.as_ref().map(|job| job.gpus as usize);
    of_job.or(single.assessment().map(|assessment| assessment.run.gpu_count())).unwrap_or_default()
}

fn shown(finding: &Finding) -> ShownFinding {
    let Waste { core_seconds, gpu_seconds } = finding.waste;
    let wasted = [core_seconds, gpu_seconds].map(|seconds| (seconds > 0.0).then_some(seconds));
    ShownFinding {
        code: finding.code.clone(),
        text: finding.text.clone(),
        remedy: finding.remedy.clone(),
        waste: resource_hours(wasted).unwrap_or_default(),
    }
}

fn total_lines(single: &Single) -> Vec<TotalLine> {
    let (summary, has_gpus) = (single.summary(), gpu_count(single) > 0);
    let totals = summary.known_totals();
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
    let is_job = summary.job.is_some();
    // The waste of one finding stands beside it. That of several is not always their sum.
    if summary.findings.iter().filter(|finding| finding.waste != Waste::default()).count() > 1 {
        let wasted = summary.usage().map(|usage| (usage.wasted > 0.0).then_some(usage.wasted));
        line("Wasted", false, vec![resource_hours(wasted), Some("each counted once".into())]);
    }
    line(
        "CPU",
        is_job,
        vec![
            with(totals.cpu_percent, percentage, "busy"),
            with(totals.cpu_seconds, duration, "of CPU time"),
        ],
    );
    line("Memory", is_job, memory(totals));
    let notable = |percent: Option<f64>| percent.filter(|&percent| percent >= LEAST_WAIT_PERCENT);
    line(
        "Waits",
        false,
        vec![
            with(notable(totals.io_wait_percent), percentage, "for I/O"),
            with(notable(totals.cpu_wait_percent), percentage, "for a CPU"),
            with(notable(totals.memory_wait_percent), percentage, "for memory"),
        ],
    );
    line(
        "Compute",
        is_job && totals.events.is_empty(),
        vec![
            totals.flops_per_second.map(|rate| scaled(rate, "FLOP/s")),
            totals.flops.map(|flops| scaled(flops, "FLOP")),
            with(totals.vector_flops_percent, percentage, "vector"),
            with(totals.flops_per_byte, number, "FLOP/B"),
            with(totals.ipc, number, "IPC"),
            totals.clock_hertz.map(|hertz| scaled(hertz, "Hz")),
            totals.memory_bytes_per_second.map(|rate| scaled(rate, "B/s of memory traffic")),
        ],
    );
    line("Top-down", false, totals.topdown.as_ref().map(topdown).unwrap_or_default());
    line(
        "GPU",
        has_gpus,
        vec![
            with(totals.gpu_busy_percent, percentage, "busy"),
            with(totals.gpu_sm_percent, percentage, "SM"),
            with(totals.gpu_tensor_percent, percentage, "tensor"),
            with(totals.gpu_dram_percent, percentage, "DRAM"),
            with(totals.gpu_memory_peak_bytes.filter(|_| has_gpus), bytes, "peak"),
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
    let threads = single.assessment().into_iter().flat_map(|it| parts::busiest_threads(&it.run));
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

/// The fullest node leads, since memory runs out on a node and not in the sum.
fn memory(totals: &Totals) -> Vec<Option<String>> {
    let all =
        [totals.memory_resident_peak_bytes, totals.memory_peak_bytes, totals.memory_limit_bytes];
    let fullest = totals.fullest_node.as_ref();
    let [resident, peak, limit] = fullest.map_or(all, |node| {
        [node.memory_resident_peak_bytes, Some(node.memory_peak_bytes), node.memory_limit_bytes]
    });
    let place = fullest.map(|node| format!(" on {}", node.name)).unwrap_or_default();
    let with = |size: Option<f64>, after: &str| size.map(|size| format!("{} {after}", bytes(size)));
    let (lead, beside, sum) = match resident {
        Some(_) => (with(resident, "resident"), with(peak, "peak with page cache"), all[0]),
        None => (with(peak, "peak"), None, all[1]),
    };
    let on_all = with(sum.filter(|_| fullest.is_some()), "on all nodes");
    vec![lead.map(|lead| lead + &place), with(limit, "granted"), beside, on_all]
}

fn topdown(shares: &Topdown) -> Vec<Option<String>> {
    let split = shares.memory_bound_percent.zip(shares.core_bound_percent).map(|(memory, core)| {
        format!(" ({} memory, {} core)", percentage(memory), percentage(core))
    });
    let each = [
        (shares.retiring_percent, "retiring".to_owned()),
        (shares.backend_bound_percent, format!("back end{}", split.unwrap_or_default())),
        (shares.frontend_bound_percent, "front end".into()),
        (shares.bad_speculation_percent, "bad speculation".into()),
    ];
    each.map(|(percent, name)| Some(format!("{} {name}", percentage(percent)))).into()
}

fn node_row(node: &NodeRun, has_resident: bool) -> Vec<ReportCell> {
    let totals = Totals::of_node(node);
    let share = |heading, value: Option<f64>| {
        ReportCell::figure(heading, value, percentage)
            .with_bar(value.map(|percent| percent / 100.0))
    };
    vec![
        ReportCell::text("Node", &node.node),
        ReportCell::figure("Cores", node.cores.map(f64::from), count),
        share("CPU", totals.cpu_percent),
        match totals.memory_resident_peak_bytes {
            resident if has_resident => ReportCell::figure("Resident", resident, bytes),
            _ => ReportCell::figure("Peak", totals.memory_peak_bytes, bytes),
        },
        ReportCell::figure("IPC", totals.ipc, number),
        ReportCell::figure("GFLOP/s", totals.flops_per_second, |rate| number(rate / 1e9)),
        ReportCell::figure("Mem GB/s", totals.memory_bytes_per_second, |rate| number(rate / 1e9)),
        share("GPU", totals.gpu_busy_percent),
        ReportCell::figure("Watts", totals.board_watts, number),
        ReportCell::figure("Covered", totals.coverage_percent, percentage),
    ]
}
