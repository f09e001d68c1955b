//! The jobs' part of `hwperf check`.

use std::time::Instant;

use serde_json::json;

use super::Settings;
use super::discovery::scan::CgroupScan;
use super::discovery::tracker::Tracker;
use super::discovery::watch::CgroupWatches;
use super::discovery::{cgroup, mapping, owner, slurm};
use crate::os::sysroot::Sysroot;
use crate::source::CheckReport;

pub fn check(settings: &Settings, sysroot: &Sysroot) -> CheckReport {
    let (mut report, mut watches, now) =
        (CheckReport::default(), CgroupWatches::default(), Instant::now());
    let found = settings.seeks_slurm().then(|| slurm::search(sysroot, &mut watches)).flatten();
    let patterns = [settings.cgroups.0.clone(), found.unwrap_or_default()].concat();
    let globs: Vec<_> = patterns.iter().map(ToString::to_string).collect();
    let (mut scan, mut tracker) = (CgroupScan::new(sysroot, &mut watches), Tracker::default());
    tracker.update(scan.jobs(&patterns), now);
    let mut problems = Vec::from_iter(scan.error);
    problems.extend(tracker.inspect(sysroot, &mut watches, now));
    let mapping = mapping::read(&sysroot.join(settings.mapping_path()));
    let mapping = mapping.map_err(|error| report.errors.push(error)).unwrap_or_default();
    problems.extend_from_slice(&mapping.problems);
    report.skipped.extend_from_slice(&mapping.problems);

    let method = match settings.exact {
        true => format!("counted by cgroup, up to {} at a time", settings.max_exact.0),
        false => "charged by cpuset".to_owned(),
    };
    report.lines.push(match (globs.is_empty(), tracker.entries.len()) {
        (true, _) => "jobs: off".to_owned(),
        (false, count) => format!("jobs: {count} running, {method}"),
    });
    report.lines.extend(globs.iter().map(|glob| format!("  looking in {glob}")));

    let mut entries: Vec<_> = tracker.entries.values().collect();
    entries.sort_by_key(|entry| &entry.info.instance_name);
    let mut running = Vec::new();
    for entry in entries {
        let (info, name) = (&entry.info, &entry.info.instance_name);
        let uid = info.uid.or_else(|| owner::by_processes(&entry.cgroups, sysroot, None));
        let cpus = info.cpus.as_ref().map(ToString::to_string);
        let own = mapping.assignments.iter().filter(|assignment| entry.is_named_in(assignment));
        let mut gpus: Vec<_> = own.map(|assignment| assignment.gpu.to_string()).collect();
        gpus.dedup();
        let parts = [
            uid.map(|uid| format!("uid {uid}")),
            match info.is_abandoned {
                true => Some("no process, so it claims no CPU".to_owned()),
                false => cpus.as_ref().map(|cpus| format!("CPUs {cpus}")),
            },
            (!gpus.is_empty()).then(|| format!("mapped to {}", gpus.join(","))),
        ];
        let parts: Vec<_> = parts.into_iter().flatten().collect();
        report.lines.push(format!("  {name}: {}", parts.join(", ")));
        if settings.exact
            && let Err(reason) = cgroup::open_for_perf(&entry.cgroups, sysroot)
        {
            problems.push(format!("{name} cannot be counted exactly: {reason}"));
        }
        let cgroup = &*info.cgroup;
        running.push(
            json!({"name": name, "cgroup": cgroup, "uid": uid, "cpus": cpus, "mapped_gpus": gpus}),
        );
    }
    report.lines.extend(problems.iter().map(|problem| format!("  {problem}")));
    let summary = json!({"cgroups": globs, "exact": settings.exact, "running": running, "problems": problems});
    report.json.insert("jobs".into(), summary);
    report
}
