//! Recording rules that turn our metrics into dcgm-exporter's series.
//!
//! The first rules make a series of value 1 for each set of labels that the exporter would give:
//! each GPU or MIG instance, once for each of its jobs. A field is that times our metric.

use std::time::Duration;

use crate::source::gpu::EntityKind;
use crate::source::gpu::exporter::{ExporterField, ExporterFields};

const GPUS: &str = "hwperf:dcgm_gpu:info";
const DEVICES: &str = "hwperf:dcgm_device:info";
const DEVICE_JOBS: &str = "hwperf:dcgm_device_job:info";

const BY_NODE: &str = "job, instance";
const BY_GPU: &str = "job, instance, gpu";
const BY_DEVICE: &str = "job, instance, gpu, GPU_I_ID";
/// Labels of ours that the exporter's series never have.
const OWN_LABELS: &str = "instid, instname, units, bus_id, model, minor, busy_time";
/// A mean is taken between the last two of so many scrapes, so that one or two may fail.
const SCRAPES_IN_WINDOW: u32 = 4;

pub fn file(fields: &ExporterFields, prefix: &str, interval: Duration) -> String {
    let mut text = format!(
        "# Written by `hwperf prometheus`, which replaces it.\n\
         groups:\n  - name: hwperf-dcgm\n    interval: {}s\n    rules:\n",
        interval.as_secs()
    );
    let series = fields.series.iter();
    let series = series.map(|(name, field)| (format!("{prefix}{name}"), of(field, interval)));
    for (name, query) in label_rules(fields).into_iter().chain(series) {
        text += &format!("      - record: {name}\n        expr: |-\n          {query}\n");
    }
    text
}

/// Copies labels, each given as its new name, the pattern of its new value, and its old name.
fn relabel(query: &str, copies: &[[&str; 3]]) -> String {
    copies.iter().fold(query.to_owned(), |query, [new, pattern, old]| {
        format!(r#"label_replace({query}, "{new}", "{pattern}", "{old}", "(.+)")"#)
    })
}

fn label_rules(fields: &ExporterFields) -> [(String, String); 3] {
    // The exporter's host label was Hostname until 2026, and is hostname since.
    let mut copies = vec![
        ["UUID", "$1", "uuid"],
        ["device", "nvidia$1", "gpu"],
        ["modelName", "$1", "model"],
        ["Hostname", "$1", "hostname"],
    ];
    copies.extend(fields.labels.iter().map(|(new, old)| [new.as_str(), "$1", old.as_str()]));
    let mut inherited = Vec::from_iter(copies.iter().map(|copy| copy[0]));
    inherited.push("pci_bus_id");
    let mut dropped = vec![OWN_LABELS];
    dropped.extend(fields.labels.values().map(String::as_str));
    // The names of the exporter's 1.x come with this label in lower case.
    match fields.series.keys().any(|name| name.starts_with("dcgm_")) {
        true => inherited.push("uuid"),
        false => dropped.push("uuid"),
    }
    let (inherited, dropped) = (inherited.join(", "), dropped.join(", "));

    let gpus = relabel("hwperf_gpu_available == 1", &copies);
    let gpus = format!("group without ({dropped}) ({gpus})");

    let mig_id = ["GPU_I_ID", "$1", "gpu_instance"];
    let mig = r#"{__name__=~"hwperf_mig_.+", compute_instance=""}"#;
    let mig = relabel(mig, &[mig_id, ["GPU_I_PROFILE", "$1", "profile"]]);
    let devices = format!(
        "group without ({dropped}, gpu_instance, profile) ({mig}) \
         * on ({BY_GPU}) group_left ({inherited}) {GPUS} or on ({BY_GPU}) {GPUS}"
    );

    let held = relabel("hwperf_job_gpu_held", &[mig_id, ["hpc_job", "$1", "jobid"]]);
    let jobs = format!(
        "group without (instid, instname, gpu_instance, jobid, uid, user) ({held}) \
         * on ({BY_DEVICE}) group_left ({inherited}, GPU_I_PROFILE) {DEVICES} \
         or on ({BY_DEVICE}) {DEVICES}"
    );
    [(GPUS.into(), gpus), (DEVICES.into(), devices), (DEVICE_JOBS.into(), jobs)]
}

/// The field's values for one kind of entity. `name` is its metric there.
fn values(field: &ExporterField, kind: EntityKind, name: &str, interval: Duration) -> String {
    let link = field.link.map(|link| format!(r#"{{link="{link}"}}"#)).unwrap_or_default();
    let series = |name: &str| name.replace('.', "_") + &link;
    let Some([total, time]) = field.mean_of(kind).map(|names| names.map(|name| series(&name)))
    else {
        return series(name);
    };
    // Both counters lack values under the lock, so their last two samples are of the same scrapes.
    let window = (SCRAPES_IN_WINDOW * interval).as_secs();
    format!(
        "(irate({total}[{window}s]) / ignoring (units) (irate({time}[{window}s]) > 0) \
         and ignoring (units) {total})"
    )
}

fn of(field: &ExporterField, interval: Duration) -> String {
    let metric = |wanted| {
        let (kind, name) = field.metrics.iter().find(|(kind, _)| *kind == wanted)?;
        Some(values(field, *kind, name, interval))
    };
    let joined = |by: &str, values: &str| {
        format!("{DEVICE_JOBS} * on ({by}) group_left () max by ({by}) ({values})")
    };
    let query = match (metric(EntityKind::Gpu), metric(EntityKind::GpuInstance)) {
        (Some(gpu), Some(mig)) => {
            let mig = relabel(&mig, &[["GPU_I_ID", "$1", "gpu_instance"]]);
            joined(BY_DEVICE, &format!("{mig} or {gpu}"))
        }
        // As in DCGM, a MIG instance has its GPU's temperature, power and the like.
        (Some(gpu), None) => joined(BY_GPU, &gpu),
        _ => match (metric(EntityKind::System), field.link.and(metric(EntityKind::Link))) {
            (Some(node), _) => joined(BY_NODE, &node),
            (_, Some(of_link)) => joined(BY_GPU, &of_link),
            _ => {
                let parts = field.metrics.iter().map(|&(kind, ref name)| {
                    of_other_entity(kind, &values(field, kind, name, interval))
                });
                format!("({})", Vec::from_iter(parts).join(" or "))
            }
        },
    };
    if field.is_xid() {
        let codes = format!(r#"count_values without () ("err_code", {query})"#);
        format!("{codes} * ignoring (err_code) group_left () ({query})")
    } else if field.scale == 1.0 {
        query
    } else {
        format!("{query} / {}", field.scale)
    }
}

/// Links, switches and CPUs, which have labels of their own and no jobs.
fn of_other_entity(kind: EntityKind, values: &str) -> String {
    let switch = ["nvswitch", "nvswitch$1", "nvswitch"];
    let mut copies = match kind {
        EntityKind::Link => vec![["nvlink", "$1", "link"], ["gpu_uuid", "$1", "uuid"]],
        EntityKind::Switch => vec![switch],
        EntityKind::SwitchPort => vec![switch, ["nvlink", "$1", "port"]],
        EntityKind::Cpu => vec![["cpu", "$1", "socket"]],
        EntityKind::Core => vec![["cpucore", "$1", "cpu"], ["cpu", "$1", "socket"]],
        _ => Vec::new(),
    };
    copies.push(["Hostname", "$1", "hostname"]);
    let query = relabel(values, &copies);
    format!("max without ({OWN_LABELS}, link, port, socket, uuid) ({query})")
}
