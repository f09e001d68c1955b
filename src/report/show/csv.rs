//! A row for each job, for spreadsheets. What is not known is an empty cell.

use std::io::{self, Write};

use super::{Report, ReportContent};
use crate::report::judge::{JobFacts, Summary};
use crate::report::words;
use crate::text::printable;

type Column = (&'static str, fn(&JobFacts, &Summary) -> Option<String>);

#[rustfmt::skip]
const COLUMNS: &[Column] = &[
    ("id", |job, _| Some(text(&job.id))),
    ("array_id", |job, _| job.array_id.as_deref().map(text)),
    ("cluster", |job, _| job.cluster.as_deref().map(text)),
    ("user", |job, _| job.owner().as_deref().map(text)),
    ("account", |job, _| job.account.as_deref().map(text)),
    ("partition", |job, _| job.partition.as_deref().map(text)),
    ("name", |job, _| job.name.as_deref().map(text)),
    ("start", |job, _| Some(words::time(job.start, "%F %T"))),
    ("end", |job, _| Some(words::time(job.end, "%F %T"))),
    ("running", |job, _| Some(job.running.to_string())),
    ("hours", |job, _| hours(Some(job.duration()))),
    ("suspended_hours", |job, _| hours(job.suspended_seconds)),
    ("nodes", |job, _| Some(job.nodes.to_string())),
    ("allocated_nodes", |job, _| job.allocated_nodes.map(|nodes| nodes.to_string())),
    ("cores", |job, _| job.cores.map(|cores| cores.to_string())),
    ("gpus", |job, _| Some(job.gpus.to_string())),
    ("cpu_hours", |_, it| hours(it.totals.cpu_seconds)),
    ("granted_core_hours", |job, it| hours(it.usage()[0].known_grant().filter(|_| is_whole(job)))),
    ("cpu_percent", |_, it| number(it.totals.cpu_percent)),
    ("wasted_core_hours", |_, it| hours(it.wasted_core_seconds)),
    ("granted_gpu_hours", |job, it| hours(it.usage()[1].known_grant().filter(|_| is_whole(job)))),
    ("gpu_busy_percent", |_, it| number(it.totals.gpu_busy_percent)),
    ("wasted_gpu_hours", |_, it| hours(it.wasted_gpu_seconds)),
    ("memory_peak_bytes", |_, it| number(it.totals.memory_peak_bytes)),
    ("memory_resident_peak_bytes", |_, it| number(it.totals.memory_resident_peak_bytes)),
    ("memory_limit_bytes", |_, it| number(it.totals.memory_limit_bytes)),
    ("oom_kills", |_, it| number(it.totals.oom_kills)),
    ("cpu_wait_percent", |_, it| number(it.totals.cpu_wait_percent)),
    ("io_wait_percent", |_, it| number(it.totals.io_wait_percent)),
    ("memory_wait_percent", |_, it| number(it.totals.memory_wait_percent)),
    ("gpu_sm_percent", |_, it| number(it.totals.gpu_sm_percent)),
    ("ipc", |_, it| number(it.totals.ipc)),
    ("flops", |_, it| number(it.totals.flops)),
    ("cpu_energy_joules", |_, it| number(it.totals.cpu_energy_joules)),
    ("gpu_energy_joules", |_, it| number(it.totals.gpu_energy_joules)),
    ("coverage_percent", |_, it| number(it.totals.coverage_percent)),
    ("findings", |_, it| Some(list(it.findings.iter().map(|finding| &finding.code)))),
    ("bottleneck", |_, it| it.bottleneck.as_ref().map(|bottleneck| text(&bottleneck.code))),
    ("node_names", |_, it| Some(list(&it.node_names))),
    ("caveats", |_, it| Some(list(&it.caveats))),
];

pub fn write(report: &Report, out: &mut impl Write) -> io::Result<()> {
    let mut writer = csv::Writer::from_writer(out);
    let mut write_row = |cells: Vec<String>| {
        writer.write_record(cells).map_err(|error| match error.into_kind() {
            csv::ErrorKind::Io(error) => error,
            other => io::Error::other(format!("{other:?}")),
        })
    };
    write_row(COLUMNS.iter().map(|(heading, _)| heading.to_string()).collect())?;
    let mut write_job = |summary: &Summary| {
        let Some(job) = &summary.job else { return Ok(()) };
        write_row(COLUMNS.iter().map(|(_, cell)| cell(job, summary).unwrap_or_default()).collect())
    };
    match &report.content {
        ReportContent::Single(single) => write_job(single.summary())?,
        ReportContent::Ranking { ranking, .. } => {
            ranking.rows.iter().try_for_each(|row| write_job(&ranking.summary(row)?))?;
        }
    }
    writer.flush()
}

fn is_whole(job: &JobFacts) -> bool {
    job.missing_nodes() == 0
}

/// To six decimals, which is 4 ms of an hour.
fn number(value: Option<f64>) -> Option<String> {
    Some(format!("{:.6}", value?).trim_end_matches('0').trim_end_matches('.').into())
}

fn hours(seconds: Option<f64>) -> Option<String> {
    number(seconds.map(|seconds| seconds / 3600.0))
}

fn list<'a>(items: impl IntoIterator<Item = &'a String>) -> String {
    text(&Vec::from_iter(items.into_iter().map(String::as_str)).join(" "))
}

/// Puts an apostrophe before what a spreadsheet would run as a formula. Where the list separator
/// is a semicolon, as in much of Europe, a cell also begins after each of those.
fn text(text: &str) -> String {
    let printable = printable(text);
    let cells = printable.split(';').map(|cell| {
        let start = cell.trim_start_matches(|c: char| c.is_whitespace() || c == '"');
        let is_formula = start.starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠']);
        format!("{}{cell}", if is_formula { "'" } else { "" })
    });
    Vec::from_iter(cells).join(";")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_cell_begins_as_a_formula() {
        for (given, written) in [
            ("=1+1", "'=1+1"),
            (" @SUM(A1)", "' @SUM(A1)"),
            ("-2+3", "'-2+3"),
            ("a;=1;\"+2", "a;'=1;'\"+2"),
            ("\t=1\r=2", "\\t=1\\r=2"),
            ("4711+1 lr=3", "4711+1 lr=3"),
        ] {
            assert_eq!(text(given), written);
        }
    }

    #[test]
    fn numbers_lose_only_their_decimal_zeros() {
        let written = [100.0, 0.0, 2.5, 2.7e13].map(|value| number(Some(value)).unwrap());
        assert_eq!(written, ["100", "0", "2.5", "27000000000000"]);
    }
}
