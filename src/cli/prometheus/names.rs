//! The metrics to scrape. pmproxy asks pmcd several questions about each at every scrape, whether
//! it has values or not, so whole subtrees would cost several times as much.

use std::collections::BTreeSet;

use crate::source::gpu::EntityKind;
use crate::source::gpu::exporter::ExporterFields;

/// Below `hwperf`: what the dashboards, the alerts and the label rules need, and their near kin.
const ALWAYS: &str = "cpu uncore source.failed config.failed config.loads \
    lock.held lock.duration lock.time lock.user.duration \
    job.count job.age job.lock_time job.cpu job.gpu job.memory job.uncore \
    gpu.available gpu.enabled gpu.time.busy gpu.energy gpu.power gpu.temperature gpu.memory.used \
    gpu.xid gpu.health.overall gpu.health.state gpu.ecc.dbe.volatile.total \
    gpu.remap.failed gpu.recovery_action \
    gpu.throttle.active gpu.throttle.events gpu.throttle.time.thermal gpu.prof.enabled \
    gpu.prof.time.sm_active gpu.prof.time.tensor_active gpu.prof.time.dram_active \
    mig.memory.total mig.prof.enabled mig.prof.time.sm_active \
    jetson.gpu jetson.energy jetson.power jetson.temperature";
/// With room for escapes, in the 8,000 bytes of parameters that pmproxy takes.
const LONGEST_LIST: usize = 6000;

/// The value of pmproxy's parameter `names`.
pub fn list(fields: &ExporterFields, extra: &[String]) -> String {
    let metrics = fields.series.values().flat_map(|field| &field.scraped);
    let metrics = metrics.filter(|(kind, _)| *kind != EntityKind::ComputeInstance);
    let exact = joined(metrics.clone().map(|(_, name)| name.as_str()), extra);
    if exact.len() <= LONGEST_LIST {
        exact
    } else {
        joined(metrics.map(|(kind, _)| kind.prefix()), extra)
    }
}

/// No name stands below another, since pmproxy would serve it twice.
fn joined<'a>(of_fields: impl Iterator<Item = &'a str>, extra: &[String]) -> String {
    let always = ALWAYS.split_whitespace().map(|name| format!("hwperf.{name}"));
    let names = Vec::from_iter(always.chain(of_fields.map(str::to_owned)));
    let names: BTreeSet<&str> = names.iter().chain(extra).map(String::as_str).collect();
    Vec::from_iter(names.iter().copied().filter(|name| !is_below(name, &names))).join(",")
}

fn is_below(name: &str, subtrees: &BTreeSet<&str>) -> bool {
    name.match_indices('.').any(|(end, _)| subtrees.contains(&name[..end]))
}

/// The names of an earlier scrape config, such as those added by hand, that `list` does not cover.
pub fn dropped<'a>(earlier: &'a str, list: &str) -> Vec<&'a str> {
    let kept: BTreeSet<&str> = list.split(',').collect();
    let line =
        earlier.lines().find_map(|line| line.trim().strip_prefix("names:")).unwrap_or_default();
    let names = line.split(|c: char| !c.is_ascii_alphanumeric() && !"._".contains(c));
    names
        .filter(|name| !name.is_empty() && !kept.contains(name) && !is_below(name, &kept))
        .collect()
}
