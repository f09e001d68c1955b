//! One directory of `/sys/bus/event_source/devices`.

use std::collections::HashSet;
use std::hash::Hash;
use std::path::Path;

use perf_event_open_sys::bindings::PERF_TYPE_SOFTWARE;

use super::files::SysfsReader;
use super::format::FormatField;
use super::processor::Processor;
use super::topology::{Cpu, CpuTopology, PmuScope};
use crate::os::cpulist::CpuList;

pub const DEVICES: &str = "sys/bus/event_source/devices";

/// What kind of counters a PMU has.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PmuRole {
    /// The few counters inside a core.
    Core,
    /// Counts on every CPU and takes no counter: `software`, `msr`.
    PerCpu,
    /// Shared by several CPUs, and read through one of them.
    Shared(PmuScope),
}

#[derive(Debug, Clone)]
pub struct Pmu {
    pub name: String,
    /// `perf_event_attr.type`.
    pub kind: u32,
    pub role: PmuRole,
    /// The online CPUs to open its events on.
    pub cpus: CpuList,
    pub formats: Vec<(String, FormatField)>,
    pub events: Vec<NamedEvent>,
}

/// A file in a PMU's `events/`, with its companions.
#[derive(Debug, Clone, Default)]
pub struct NamedEvent {
    pub name: String,
    pub terms: String,
    pub scale: Option<f64>,
    pub unit: Option<String>,
    /// Whether the event is a gauge rather than a count.
    pub snapshot: bool,
}

impl Pmu {
    /// The name less its number: `uncore_imc` for `uncore_imc_3`.
    pub fn family(&self) -> &str {
        family_of(&self.name)
    }

    pub fn scope(&self) -> PmuScope {
        match self.role {
            PmuRole::Shared(scope) => scope,
            PmuRole::Core | PmuRole::PerCpu => PmuScope::Cpu,
        }
    }

    pub fn event(&self, name: &str) -> Option<&NamedEvent> {
        self.events.iter().find(|event| same_name(&event.name, name))
    }

    pub fn field(&self, name: &str) -> Option<FormatField> {
        let own = self.formats.iter().find(|(term, _)| same_name(term, name));
        own.map(|(_, field)| *field).or_else(|| FormatField::whole_word(name))
    }

    /// Whether this is a RAPL PMU, whose readings are a side channel.
    pub fn is_energy(&self) -> bool {
        matches!(self.name.as_str(), "power" | "power_core")
    }
}

pub fn family_of(pmu: &str) -> &str {
    numbered(pmu).0
}

fn numbered(pmu: &str) -> (&str, Option<u32>) {
    let split = pmu.rsplit_once('_').and_then(|(family, n)| Some((family, n.parse().ok()?)));
    split.map_or((pmu, None), |(family, n)| (family, Some(n)))
}

pub(super) fn read_all(
    root: &Path,
    processor: &Processor,
    topology: &CpuTopology,
    files: &SysfsReader,
) -> Vec<Pmu> {
    let devices = root.join(DEVICES);
    let mut pmus: Vec<Pmu> = files
        .entries(&devices)
        .into_iter()
        .filter_map(|name| read(&devices.join(&name), name, topology, files))
        .collect();
    for pmu in pmus.iter_mut().filter(|pmu| pmu.is_energy()) {
        pmu.cpus = energy_readers(pmu, processor, topology);
    }
    // Software events need no description, and a container may not show one.
    if !pmus.iter().any(|pmu| pmu.kind == PERF_TYPE_SOFTWARE) {
        pmus.push(Pmu {
            name: "software".into(),
            kind: PERF_TYPE_SOFTWARE,
            role: PmuRole::PerCpu,
            cpus: topology.online(),
            formats: Vec::new(),
            events: Vec::new(),
        });
    }
    let first_core = |pmu: &Pmu| pmu.cpus.iter().next().filter(|_| pmu.role == PmuRole::Core);
    pmus.sort_by(|a, b| {
        (first_core(a), numbered(&a.name)).cmp(&(first_core(b), numbered(&b.name)))
    });
    pmus
}

fn read(
    directory: &Path,
    name: String,
    topology: &CpuTopology,
    files: &SysfsReader,
) -> Option<Pmu> {
    let kind = files.number(&directory.join("type"))?;
    let list = |file| {
        let mut cpus: CpuList = files.text(&directory.join(file))?.parse().unwrap_or_default();
        cpus.retain(|cpu| topology.cpu(cpu).is_some());
        Some(cpus)
    };
    let (role, cpus) = if let Some(cpus) = list("cpus") {
        (PmuRole::Core, cpus)
    } else if name == "cpu" {
        (PmuRole::Core, topology.online())
    } else if let Some(readers) = list("cpumask") {
        (PmuRole::Shared(scope_of(&name, &readers, topology)), readers)
    } else {
        (PmuRole::PerCpu, topology.online())
    };
    let formats = files
        .entries(&directory.join("format"))
        .into_iter()
        .filter_map(|term| {
            let field = files.text(&directory.join("format").join(&term))?.parse().ok()?;
            Some((term, field))
        })
        .collect();
    Some(Pmu {
        name,
        kind,
        role,
        cpus,
        formats,
        events: read_events(&directory.join("events"), files),
    })
}

/// One CPU for each of RAPL's counters. Some kernels list every CPU, or one of each chiplet, and
/// all of a socket's then read the same counter.
fn energy_readers(pmu: &Pmu, processor: &Processor, topology: &CpuTopology) -> CpuList {
    let is_by_die = processor.counts_energy_by_die();
    let mut listed: Vec<&Cpu> = pmu.cpus.iter().filter_map(|cpu| topology.cpu(cpu)).collect();
    listed.sort_by_key(|cpu| topology.isolated.contains(cpu.id));
    let mut seen = HashSet::new();
    listed.retain(|cpu| seen.insert((cpu.place(pmu.scope()), is_by_die.then_some(cpu.die))));
    listed.iter().map(|cpu| cpu.id).collect()
}

fn read_events(directory: &Path, files: &SysfsReader) -> Vec<NamedEvent> {
    const COMPANIONS: [&str; 4] = [".scale", ".unit", ".snapshot", ".per-pkg"];
    let names = files.entries(directory);
    let read_event = |name: &String| {
        let companion = |suffix| {
            let file = format!("{name}.{suffix}");
            names.binary_search(&file).ok().and_then(|_| files.text(&directory.join(file)))
        };
        let printable = |text: String| text.replace(char::is_control, " ");
        Some(NamedEvent {
            name: name.clone(),
            terms: printable(files.text(&directory.join(name))?),
            scale: companion("scale")
                .and_then(|s| s.parse().ok())
                .filter(|s: &f64| s.is_normal() && *s > 0.0),
            unit: companion("unit").filter(|unit| !unit.is_empty()).map(printable),
            snapshot: companion("snapshot").is_some_and(|flag| flag != "0"),
        })
    };
    names
        .iter()
        .filter(|name| !COMPANIONS.iter().any(|end| name.ends_with(end)))
        .filter_map(read_event)
        .collect()
}

/// The part of the machine that each CPU in a shared PMU's `cpumask` reads for. sysfs does not say.
/// A known driver is recognised by its name, which hotplug cannot change. For any other, it is the
/// widest kind of part that has one such CPU each.
fn scope_of(name: &str, readers: &CpuList, topology: &CpuTopology) -> PmuScope {
    fn apart<T: Eq + Hash>(cpus: &[&Cpu], part: impl Fn(&Cpu) -> T) -> bool {
        let mut seen = HashSet::new();
        cpus.iter().all(|cpu| seen.insert(part(cpu)))
    }
    let cpus: Vec<&Cpu> = readers.iter().filter_map(|cpu| topology.cpu(cpu)).collect();
    match name {
        "cstate_core" | "power_core" => PmuScope::Core,
        "cstate_module" => PmuScope::Cluster,
        "amd_l3" => PmuScope::L3,
        "power" | "cstate_pkg" | "amd_df" => PmuScope::Socket,
        _ if name.starts_with("uncore_") || apart(&cpus, |cpu| (cpu.socket, cpu.die)) => {
            PmuScope::Socket
        }
        _ if apart(&cpus, |cpu| cpu.l3) => PmuScope::L3,
        _ if apart(&cpus, |cpu| (cpu.socket, cpu.core)) => PmuScope::Core,
        _ => PmuScope::Cpu,
    }
}

fn fold(c: u8) -> u8 {
    if c == b'-' { b'_' } else { c.to_ascii_lowercase() }
}

/// Names match whatever their letter case, with `-` or `_`.
pub fn same_name(a: &str, b: &str) -> bool {
    a.len() == b.len() && a.bytes().map(fold).eq(b.bytes().map(fold))
}

/// A name in canonical form. Two names have the same form if [`same_name`] holds for them.
pub fn fold_name(name: &str) -> String {
    name.to_ascii_lowercase().replace('-', "_")
}
