//! A report for programs: base units, and null for what was not measured.

use std::io::{self, Write};

use serde::{Serialize, Serializer};
use serde_json::{Map, Value, json};

use super::board::{BoardFigures, HostFigures};
use super::parts::LAYOUTS;
use super::{Gaps, Report, ReportContent, Single};
use crate::report::judge::{Totals, Usage};
use crate::report::rank::{Group, Ranking, Sum};
use crate::report::run::{Ending, NodeRun};
use crate::report::saved::VERSION;
use crate::report::series::TimeSpan;

pub fn write(report: &Report, out: &mut impl Write) -> io::Result<()> {
    match &report.content {
        ReportContent::Single(single) => {
            serde_json::to_writer_pretty(&mut *out, &SingleJson(single, &report.gaps))?;
            writeln!(out)
        }
        ReportContent::Ranking { ranking, .. } => write_ranking(ranking, &report.gaps, out),
    }
}

/// Builds each node as it is written, since all at once would outweigh the report itself.
struct NodesJson<'a>(&'a [NodeRun]);

impl Serialize for NodesJson<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.iter().map(node))
    }
}

struct SingleJson<'a>(&'a Single, &'a Gaps);

impl Serialize for SingleJson<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        use serde::ser::SerializeMap;
        let Self(single, gaps) = self;
        let (summary, assessment) = (single.summary(), single.assessment());
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("version", &VERSION)?;
        map.serialize_entry("job", &summary.job)?;
        map.serialize_entry("start", &single.span().start)?;
        map.serialize_entry("end", &single.span().end)?;
        map.serialize_entry("runs", &single.runs)?;
        map.serialize_entry("recordings", &single.recordings)?;
        map.serialize_entry("notes", &single.notes)?;
        map.serialize_entry("wasted_core_seconds", &summary.wasted_core_seconds)?;
        map.serialize_entry("wasted_gpu_seconds", &summary.wasted_gpu_seconds)?;
        map.serialize_entry("totals", &summary.totals)?;
        map.serialize_entry("partial_totals", &summary.partial_totals)?;
        map.serialize_entry("findings", &summary.findings)?;
        map.serialize_entry("bottleneck", &summary.bottleneck)?;
        map.serialize_entry("caveats", &summary.caveats)?;
        map.serialize_entry("node_outlier", &assessment.and_then(|it| it.node_outlier.as_ref()))?;
        map.serialize_entry("gpu_outlier", &assessment.and_then(|it| it.gpu_outlier.as_ref()))?;
        map.serialize_entry("node_names", &summary.node_names)?;
        map.serialize_entry("nodes", &NodesJson(assessment.map_or(&[], |it| &it.run.nodes)))?;
        map.serialize_entry("nodes_not_logged", &gaps.nodes_not_logged)?;
        map.serialize_entry("faults", &gaps.faults)?;
        map.end()
    }
}

/// Each job has a line, which keeps a year of them small, and lets grep find one. The period comes
/// first, so that a reader can pass over the rest.
fn write_ranking(ranking: &Ranking, gaps: &Gaps, out: &mut impl Write) -> io::Result<()> {
    let TimeSpan { start, end } = ranking.period;
    let (since, until) = (json!(start), json!((end < TimeSpan::ALWAYS.end).then_some(end)));
    write!(out, "{{\n  \"version\": {VERSION},\n  \"since\": {since},\n  \"until\": {until}")?;
    write_list(out, "jobs", ranking.rows.iter().map(|row| ranking.entry(row)))?;
    write_list(out, "groups", ranking.groups.iter().map(|it| encoded(group(it, ranking))))?;
    write_list(out, "users", ranking.users.iter().map(|it| encoded(sum("user", it))))?;
    write_list(out, "accounts", ranking.accounts.iter().map(|it| encoded(sum("account", it))))?;
    write_list(out, "caveats", gaps.caveats.iter().map(encoded))?;
    write_list(out, "nodes_not_logged", gaps.nodes_not_logged.iter().map(encoded))?;
    write_list(out, "faults", gaps.faults.iter().map(encoded))?;
    writeln!(out, "\n}}")
}

fn encoded(value: impl Serialize) -> io::Result<Vec<u8>> {
    Ok(serde_json::to_vec(&value)?)
}

fn write_list(
    out: &mut impl Write,
    key: &str,
    items: impl Iterator<Item = io::Result<Vec<u8>>>,
) -> io::Result<()> {
    write!(out, ",\n  \"{key}\": [")?;
    let mut is_empty = true;
    for item in items {
        out.write_all(if is_empty { b"\n    " } else { b",\n    " })?;
        out.write_all(&item?)?;
        is_empty = false;
    }
    out.write_all(if is_empty { b"]" } else { b"\n  ]" })
}

fn usage(jobs: usize, cores: Usage, gpus: Usage) -> Value {
    json!({
        "jobs": jobs,
        "granted_core_seconds": cores.known_grant(),
        "granted_gpu_seconds": gpus.known_grant(),
        "cpu_percent": cores.busy_percent(),
        "gpu_busy_percent": gpus.busy_percent(),
    })
}

fn group(group: &Group, ranking: &Ranking) -> Value {
    let worst = &ranking.rows[group.members[0]];
    let mut object = usage(group.members.len(), group.cores, group.gpus);
    object["array"] = json!(worst.array());
    object["worst_job"] = json!(worst.id);
    object["name"] = json!(group.name);
    object["user"] = json!(worst.owner());
    object["running"] = json!(worst.is_running());
    object["wasted_core_seconds"] = json!(group.cores.known_waste());
    object["wasted_gpu_seconds"] = json!(group.gpus.known_waste());
    object["codes"] = group.codes.split_whitespace().collect();
    object["bottleneck_code"] = json!(group.bottleneck.as_deref());
    object
}

/// Sites' scripts have read `wasted_` here since release 0.2, as all that went unused. So the part
/// of that which findings name has keys of its own.
fn sum(key: &str, sum: &Sum) -> Value {
    let mut object = usage(sum.jobs, sum.cores, sum.gpus);
    object[key] = json!(sum.name);
    object["wasted_core_seconds"] = json!(sum.cores.known_waste().and(Some(sum.unused[0])));
    object["wasted_gpu_seconds"] = json!(sum.gpus.known_waste().and(Some(sum.unused[1])));
    object["findings_core_seconds"] = json!(sum.cores.known_waste());
    object["findings_gpu_seconds"] = json!(sum.gpus.known_waste());
    object
}

fn node(node: &NodeRun) -> Value {
    let mut object = json!({
        "name": node.node,
        "start": node.span.start,
        "end": node.span.end,
        "cpus": node.cpus,
        "cores": node.cores,
        "restarts": node.restarts,
        "final_totals": node.job.as_ref().map(|_| node.ending == Ending::Whole),
        "totals": Totals::of_node(node),
        "host": HostFigures::of(node),
        "board": BoardFigures::of(node),
    });
    for layout in &LAYOUTS {
        let parts = layout.parts(node).into_iter().map(|part| {
            let mut fields = Map::from_iter([("name".into(), part.name.into())]);
            fields.extend(part.process.map(|process| ("process".into(), process.into())));
            let figures = layout.figures.iter();
            fields.extend(figures.map(|f| (f.key.into(), part.account.and_then(f.of).into())));
            Value::Object(fields)
        });
        object[layout.key] = parts.collect();
    }
    object
}
