//! Energy: holds the RAPL PMU's counts against the powercap driver's, over a second of work.

use std::collections::HashSet;
use std::time::Duration;

use super::cpu::spin;
use super::readings::AgentReadings;
use super::verdict::{Tolerance, Verdict};
use crate::os::sysroot::Sysroot;
use crate::source::perf;

const ZONES: &str = "/sys/class/powercap";
const TOLERANCE: Tolerance = Tolerance { unit: "uJ", percent: 10 };
const WORK: Duration = Duration::from_secs(1);
/// The agent reuses a younger reading of energy.
const READING_AGE: Duration = Duration::from_millis(110);

pub fn check(readings: &mut AgentReadings, sysroot: &Sysroot) -> Vec<Verdict> {
    if readings.fetch("hwperf.uncore.energy.enabled").is_empty() {
        return vec![Verdict::skipped("energy", readings.why_not(&["energy", "package"]))];
    }
    ["package", "dram"].map(|domain| judge(readings, sysroot, domain)).into()
}

fn judge(readings: &mut AgentReadings, sysroot: &Sysroot, domain: &str) -> Verdict {
    let (name, metric) = (format!("energy_{domain}"), format!("hwperf.uncore.energy.{domain}"));
    if readings.fetch(&metric).is_empty() {
        return Verdict::skipped(name, readings.why_not(&[domain]));
    }
    let zones = zones_of(sysroot, domain);
    if zones.is_empty() {
        return Verdict::skipped(
            name,
            format!("{ZONES} has no {domain} zone: load intel_rapl_msr"),
        );
    }
    std::thread::sleep(READING_AGE);
    let mut expected = None;
    let measured =
        readings.gain(&metric, || expected = used_during(sysroot, &zones, || spin(WORK)));
    match (expected, measured) {
        (None, _) => Verdict::skipped(name, format!("cannot read {ZONES}: run as root")),
        (Some(0), Some(0.0)) => Verdict::failed(name, "both stand still, so this domain is dead"),
        (Some(used), Some(measured)) => Verdict::compare(name, used as f64, measured, TOLERANCE),
        (Some(_), None) => Verdict::failed(name, readings.why_not(&[domain])),
    }
}

/// The directories of a domain, on every socket. `intel-rapl-mmio` would repeat them.
fn zones_of(sysroot: &Sysroot, domain: &str) -> Vec<String> {
    let entries = sysroot.join(ZONES).read_dir().into_iter().flatten().flatten();
    let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
    let zones =
        names.filter(|name| name.starts_with("intel-rapl:")).map(|n| format!("{ZONES}/{n}"));
    let is_by_die = perf::counts_energy_by_die(sysroot);
    let mut packages = HashSet::new();
    let is_wanted = |zone: &String| {
        let name = sysroot.read(format!("{zone}/name")).unwrap_or_default();
        // Around Linux 6.10, each AMD chiplet has a zone with the counter of its whole socket.
        let repeats = |(package, _): (&str, _)| !is_by_die && !packages.insert(package.to_owned());
        name.starts_with(domain) && !name.split_once("-die-").is_some_and(repeats)
    };
    zones.filter(is_wanted).collect()
}

/// In microjoules.
fn used_during(sysroot: &Sysroot, zones: &[String], work: impl FnOnce()) -> Option<u64> {
    let read = |file: &str| -> Option<Vec<u64>> {
        zones.iter().map(|zone| sysroot.read(format!("{zone}/{file}"))?.parse().ok()).collect()
    };
    let (ranges, before) = (read("max_energy_range_uj")?, read("energy_uj")?);
    work();
    let steps = read("energy_uj")?.into_iter().zip(before).zip(ranges);
    let used = |((new, old), range): ((u64, u64), u64)| {
        new.checked_sub(old).unwrap_or_else(|| range.saturating_sub(old) + new)
    };
    Some(steps.map(used).sum())
}
