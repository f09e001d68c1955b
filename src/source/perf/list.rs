//! The perf source's part of `hwperf list`: this machine's events, spelt as `[perf.events]` takes them.

use std::collections::HashSet;

use super::event::libpfm::Libpfm;
use super::event::{
    self, EventDatabase, InstalledNames, NoTable, PerfTable, PerfTool, VendorEvent, generic,
};
use super::machine::{Machine, Pmu};
use crate::os::sysroot::Sysroot;
use crate::source::{ListedName, NameSection};

pub fn list(sysroot: &Sysroot) -> Result<NameSection, String> {
    let (machine, perf) = (Machine::read(sysroot)?, PerfTool::for_command());
    let database = InstalledNames::new(sysroot, &perf);
    let (mut names, mut notes) = (generic_events(&machine), Vec::new());
    names.extend(machine.pmus.iter().flat_map(|pmu| sysfs_events(pmu, &machine)));
    let has_cores = machine.cores().next().is_some();
    match database.perf_table(&machine) {
        Ok(table) => names.extend(vendor_events(&table, &machine, &database)),
        Err(NoTable::Failed(why)) if has_cores => notes.push(format!("no names from perf: {why}")),
        Err(_) => {}
    }
    match has_cores.then(Libpfm::list) {
        // libpfm goes by the processor that it runs on, and offers its events even without a PMU.
        None => notes.push("no core PMU, so no hardware or cache events".to_owned()),
        Some(Ok(known)) => {
            names.extend(known.into_iter().map(|e| listed(e.name, "libpfm", &e.pmu, e.description)))
        }
        Some(Err(why)) => notes.push(format!("no names from libpfm: {why}")),
    }
    if machine.family("tracepoint").len() == 1 {
        let tracepoint = |name| listed(name, "tracepoint", "tracepoint", String::new());
        match database.tracefs() {
            Ok(tracefs) => names.extend(tracefs.matching("*:*").into_iter().map(tracepoint)),
            Err(why) => notes.push(format!("no tracepoints: {why}")),
        }
    }
    // The PMUs of one family come out alike.
    let mut seen = HashSet::new();
    names.retain(|listed| seen.insert(listed.name.clone()));
    Ok(NameSection { noun: "event", names, notes })
}

fn listed(name: String, kind: &'static str, pmu: &str, description: String) -> ListedName {
    let details = [("pmu".to_owned(), pmu.into())].into_iter().collect();
    ListedName { name, kind, aliases: Vec::new(), description, details }
}

fn generic_events(machine: &Machine) -> Vec<ListedName> {
    let named = |names: &[&str], kind, pmu| {
        let description = names.get(1).map(|other| format!("or {other}")).unwrap_or_default();
        let aliases = names[1..].iter().map(ToString::to_string).collect();
        ListedName { aliases, ..listed(names[0].to_owned(), kind, pmu, description) }
    };
    let countable =
        generic::SOFTWARE.iter().filter(|names| !matches!(names[0], "dummy" | "bpf-output"));
    let mut events: Vec<_> = countable.map(|names| named(names, "software", "software")).collect();
    if machine.cores().next().is_some() {
        events.extend(generic::HARDWARE.iter().map(|names| named(names, "hardware", "cpu")));
        events.extend(generic::cache_events().map(|name| named(&[&name], "cache", "cpu")));
    }
    events
}

/// A PMU's named events, then its terms.
fn sysfs_events<'a>(pmu: &'a Pmu, machine: &Machine) -> impl Iterator<Item = ListedName> + use<'a> {
    let pmus = machine.family(pmu.family());
    // If another PMU has the family's name, that name would select it and not this one.
    let name =
        if pmus.iter().any(|(_, other)| other.name == pmu.name) { pmu.family() } else { &pmu.name };
    let of_pmu =
        move |inside: &str, kind, text| listed(format!("{name}/{inside}/"), kind, name, text);
    let named = pmu.events.iter().map(move |event| {
        let scale = event.scale.map(|scale| format!(", times {scale:e}")).unwrap_or_default();
        let unit = event.unit.as_ref().map(|unit| format!(", in {unit}")).unwrap_or_default();
        let gauge = if event.snapshot { ", a gauge" } else { "" };
        of_pmu(&event.name, "sysfs", format!("{}{scale}{unit}{gauge}", event.terms))
    });
    let terms: Vec<String> =
        pmu.formats.iter().map(|(term, field)| format!("{term} ({field})")).collect();
    named.chain((!terms.is_empty()).then(|| of_pmu("TERM=VALUE,...", "format", terms.join(", "))))
}

/// The vendors' events for which this kernel's PMUs have all the terms.
fn vendor_events(
    table: &PerfTable,
    machine: &Machine,
    database: &dyn EventDatabase,
) -> Vec<ListedName> {
    let countable = |vendors: VendorEvent| {
        let is_kernels = generic::find(vendors.name).is_some()
            || machine.pmus.iter().any(|pmu| pmu.event(vendors.name).is_some());
        let spec = vendors.name.parse().ok().filter(|_| !is_kernels)?;
        let resolved = event::resolve(&spec, machine, database).ok()?;
        let mut pmus = Vec::from_iter(resolved.opens.iter().map(|o| machine.pmus[o.pmu].family()));
        pmus.dedup();
        Some(listed(vendors.name.into(), "vendor", &pmus.join(","), vendors.description.into()))
    };
    table.events().filter_map(countable).collect()
}
