//! The jobs' part of `hwperf check`.

use std::time::Instant;

use serde_json::json;

use super::Settings;
use super::discovery::finder::JobFinder;
use super::discovery::job::owner;
use super::discovery::watch::{CgroupWatches, Changes};
use super::discovery::{cgroup, mapping, slurm};
use crate::os::sysroot::Sysroot;
use crate::source::CheckReport;

pub fn check(settings: &Settings, sysroot: &Sysroot) -> CheckReport {
    let (mut report, mut watches, now) =
        (CheckReport::default(), CgroupWatches::default(), Instant::now());
    let found = settings.seeks_slurm().then(|| slurm::search(sysroot, &mut watches)).flatten();
    let found = found.unwrap_or_default();
    let globs: Vec<_> = settings.cgroups.0.iter().chain(&found).map(ToString::to_string).collect();
    let mut finder = JobFinder::new(sysroot.clone(), watches);
    finder.update(settings, &found, Changes::default(), now);
    while finder.has_backlog() {
        finder.update(settings, &found, Changes::default(), now);
    }
    let (tracker, mut problems) = (&finder.tracker, finder.problems());
    let mapping = mapping::read(&sysroot.join(settings.mapping_path()));
    let mapping = mapping.map_err(|error| report.errors.push(error)).unwrap_or_default();
    problems.retain(|problem| !report.errors.contains(problem));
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
                false if !entry.has_cgroup() => Some("allocated, with no step here".to_owned()),
                false if info.is_suspended => Some("suspended, so it claims no CPU".to_owned()),
                false if info.are_cpus_granted => cpus.as_ref().map(|cpus| format!("CPUs {cpus}")),
                false => cpus.as_ref().map(|cpus| format!("inherits CPUs {cpus}")),
            },
            (!gpus.is_empty()).then(|| format!("mapped to {}", gpus.join(","))),
        ];
        let parts: Vec<_> = parts.into_iter().flatten().collect();
        report.lines.push(format!("  {name}: {}", parts.join(", ")));
        if settings.exact
            && entry.has_cgroup()
            && let Err(reason) = cgroup::open_for_perf(&entry.cgroups, sysroot)
        {
            problems.push(format!("{name} cannot be counted exactly: {reason}"));
        }
        let cgroup = Some(&*info.cgroup).filter(|path| !path.is_empty());
        running.push(
            json!({"name": name, "cgroup": cgroup, "uid": uid, "cpus": cpus, "mapped_gpus": gpus}),
        );
    }
    report.lines.extend(problems.iter().map(|problem| format!("  {problem}")));
    let summary = json!({"cgroups": globs, "exact": settings.exact, "running": running, "problems": problems});
    report.json.insert("jobs".into(), summary);
    report
}
