//! Adds the events of a `perfevent.conf` to the plan, placed and named as the C agent would.

use std::collections::{BTreeMap, BTreeSet};

use perf_event_open_sys::bindings::PERF_TYPE_RAW;

use super::super::event::{self, Encoding, ResolvedEvent, generic};
use super::super::machine::{Machine, Place, PmuRole, same_name};
use super::super::plan::{EventOrigin, PlanBuilder, PlannedEvent, SeriesKey};
use super::super::presets::RAPL_JOULES;
use super::conf::{ConfLine, DerivedScale, DerivedSection, PerfeventConf, Placement};
use crate::os::cpulist::CpuList;

/// The software events that the C agent shows under `[dynamic]`.
const DYNAMIC_SOFTWARE: usize = 9;

const RAPL_ENERGIES: [(&str, &str); 4] = [
    ("PACKAGE_ENERGY", "energy-pkg"),
    ("PP0_ENERGY", "energy-cores"),
    ("PP1_ENERGY", "energy-gpu"),
    ("DRAM_ENERGY", "energy-ram"),
];

#[derive(PartialEq)]
pub enum PerfeventValue {
    Counter,
    /// A level, which the C agent serves under a counter's name and type.
    Gauge,
    /// A figure for each CPU that never changes.
    Constant(Vec<(u32, u64)>),
    Derived,
    /// A sysfs event that the config does not ask for.
    Unused,
}

/// One name under `perfevent.hwcounters` or `perfevent.derived`.
pub struct PerfeventName {
    pub event: String,
    pub kind: PerfeventValue,
    pub cpus: CpuList,
}

/// An event in the plan, as derived events see it.
struct CountedEvent {
    /// The event's counters, each with the CPU that names its instance.
    counters: Vec<(u32, usize)>,
    weight: f64,
    sysfs_scale: Option<f64>,
}

struct ConfPlanner<'a, 'b> {
    builder: &'a mut PlanBuilder<'b>,
    /// The names so far, keyed by the part between `perfevent.` and the leaf.
    names: BTreeMap<String, PerfeventName>,
    counted: BTreeMap<String, CountedEvent>,
    next_cpu: usize,
    next_in_node: usize,
}

pub fn plan(conf: &PerfeventConf, builder: &mut PlanBuilder) -> BTreeMap<String, PerfeventName> {
    let mut planner = ConfPlanner {
        builder,
        names: BTreeMap::new(),
        counted: BTreeMap::new(),
        next_cpu: 0,
        next_in_node: 0,
    };
    planner.add_section(conf);
    if let Some(lines) = &conf.dynamic {
        planner.add_dynamic(lines);
    }
    for derived in &conf.derived {
        planner.add_derived(derived);
    }
    planner.names
}

/// The metric name for an event, in which punctuation other than dots becomes `_`. It is `None` if
/// a part of the name would be empty.
fn metric_name(branch: &str, event: &str) -> Option<String> {
    let name = event.replace(|c: char| !c.is_ascii_alphanumeric() && c != '.', "_");
    (!name.split('.').any(str::is_empty)).then(|| format!("{branch}.{name}"))
}

impl ConfPlanner<'_, '_> {
    fn skip(&mut self, event: &str, why: impl Into<String>) {
        self.builder.skip(format!("perfevent {event}"), EventOrigin::Perfevent, why);
    }

    fn add_section(&mut self, conf: &PerfeventConf) {
        if conf.sections.is_empty() {
            return;
        }
        let detected = self.builder.database.pmus().unwrap_or_else(|why| {
            self.skip(
                "sections",
                format!("{why}, so only [perf] and the kernel's names can be used"),
            );
            vec!["perf".into()]
        });
        let Some(section) = conf
            .sections
            .iter()
            .find(|section| section.pmus.iter().any(|pmu| detected.contains(pmu)))
        else {
            return self.skip(
                "sections",
                format!("none names a PMU that libpfm finds here ({})", detected.join(", ")),
            );
        };
        // The C agent goes from the last line to the first, which decides the round-robin order.
        for line in section.lines.iter().rev() {
            let cpus = self.place(line.placement);
            let outcome = cpus.and_then(|cpus| match line.event.strip_prefix("RAPL:") {
                Some(name) => self.add_rapl(name, line, &cpus),
                None => self.add_event(line, self.encode(line)?, Some(&cpus), 1.0),
            });
            if let Err(why) = outcome {
                self.skip(&line.event, why);
            }
        }
    }

    fn encode(&self, line: &ConfLine) -> Result<ResolvedEvent, String> {
        let (machine, database) = (self.builder.machine(), self.builder.database);
        if line.event.starts_with("RAW:") {
            let mut encoding = Encoding::new(
                PERF_TYPE_RAW,
                line.rawcode.ok_or("a RAW event needs rawcode=0x...")?,
            );
            (encoding.exclude.hypervisor, encoding.exclude.guest) = (true, true);
            return ResolvedEvent::of(encoding, machine);
        }
        // libpfm is asked first here, since the C agent took the name's meaning from libpfm.
        match database.encode(&line.event, machine) {
            Ok(encoding) => ResolvedEvent::of(encoding, machine),
            Err(why) => {
                let name = line.event.strip_prefix("perf::").unwrap_or(&line.event);
                name.parse().and_then(|spec| event::resolve(&spec, machine, database)).map_err(
                    |ours| {
                        if ours.contains(&why) { why } else { ours }
                    },
                )
            }
        }
    }

    fn place(&mut self, placement: Placement) -> Result<CpuList, String> {
        let cpus = &self.builder.machine().topology.cpus;
        let nth_of_each_node = |round: usize| {
            let mut nodes: BTreeMap<u32, Vec<u32>> = BTreeMap::new();
            for cpu in cpus {
                nodes.entry(cpu.node).or_default().push(cpu.id);
            }
            let longest = nodes.values().map(Vec::len).max().unwrap_or(1);
            nodes.values().filter_map(|node| node.get(round % longest).copied()).collect()
        };
        let take = |round: &mut usize| std::mem::replace(round, *round + 1);
        let index = match placement {
            Placement::EachCpu => return Ok(cpus.iter().map(|cpu| cpu.id).collect()),
            Placement::EachNode => return Ok(nth_of_each_node(0)),
            Placement::NextInEachNode => return Ok(nth_of_each_node(take(&mut self.next_in_node))),
            Placement::NextCpu => take(&mut self.next_cpu) % cpus.len().max(1),
            Placement::Index(index) => index,
        };
        let cpu = cpus
            .get(index)
            .ok_or_else(|| format!("there is no CPU {index} among the {} online", cpus.len()))?;
        Ok([cpu.id].into_iter().collect())
    }

    /// Counts an event on each CPU in `wanted`, or else on its PMU's own CPUs.
    fn add_event(
        &mut self,
        line: &ConfLine,
        mut resolved: ResolvedEvent,
        wanted: Option<&CpuList>,
        weight: f64,
    ) -> Result<(), String> {
        let name = self.claim(line)?;
        let machine = self.builder.machine();
        // A shared counter is opened once, on its reader, however many CPUs ask for it.
        let mut readers = Vec::new();
        for open in &mut resolved.opens {
            let pmu = &machine.pmus[open.pmu];
            let part = |cpu| machine.topology.cpu(cpu).map(|cpu| (cpu.place(pmu.scope()), cpu.die));
            let reader = |cpu| match pmu.role {
                PmuRole::Shared(_) => {
                    let same_place = |other: &u32| {
                        part(*other).map(|part| part.0) == part(cpu).map(|part| part.0)
                    };
                    open.cpus
                        .iter()
                        .filter(same_place)
                        .min_by_key(|other| part(*other) != part(cpu))
                }
                _ => open.cpus.contains(cpu).then_some(cpu),
            };
            let pairs: Vec<_> = wanted
                .unwrap_or(&open.cpus)
                .iter()
                .filter_map(|cpu| Some((cpu, reader(cpu)?)))
                .collect();
            open.cpus = pairs.iter().map(|(_, reader)| *reader).collect();
            readers.extend(pairs);
        }
        let (key, sysfs_scale, gauge) = (
            SeriesKey::Perfevent(name.clone()),
            sysfs_scale(&resolved, machine),
            resolved.snapshot,
        );
        let event = PlannedEvent {
            name: format!("perfevent.{name}"),
            text: line.event.clone(),
            origin: EventOrigin::Perfevent,
            resolved,
        };
        let mut placed: BTreeMap<u32, Vec<usize>> = BTreeMap::new();
        for one in self.builder.add(event, None) {
            placed.entry(one.cpu).or_default().push(one.counter);
        }
        let readers: BTreeSet<(u32, u32)> = readers.into_iter().collect();
        let of_reader = |(cpu, reader)| {
            placed.get(&reader).into_iter().flatten().map(move |&counter| (cpu, counter))
        };
        let counters: Vec<(u32, usize)> = readers.into_iter().flat_map(of_reader).collect();
        for &(cpu, counter) in &counters {
            self.builder.feed(&key, Place::Cpu(cpu), counter, weight);
        }
        let cpus = counters.iter().map(|(cpu, _)| *cpu).collect();
        self.names.insert(
            name,
            PerfeventName {
                event: line.event.clone(),
                kind: if gauge { PerfeventValue::Gauge } else { PerfeventValue::Counter },
                cpus,
            },
        );
        if !counters.is_empty() {
            self.counted.insert(line.event.clone(), CountedEvent { counters, weight, sysfs_scale });
        }
        Ok(())
    }

    /// The metric name for a line, if it can have one.
    fn claim(&self, line: &ConfLine) -> Result<String, String> {
        if let Some(specifier) = line.power_only {
            return Err(format!(
                "{specifier}: is a specifier for IBM POWER, which is not supported"
            ));
        }
        let name =
            metric_name("hwcounters", &line.event).ok_or("it cannot be made into a metric name")?;
        match self.names.get(&name) {
            Some(other) if other.kind != PerfeventValue::Unused => {
                Err(format!("another line is already served as perfevent.{name}"))
            }
            _ => Ok(name),
        }
    }

    /// The C agent reads these from MSRs, in millijoules and milliwatts.
    fn add_rapl(&mut self, name: &str, line: &ConfLine, cpus: &CpuList) -> Result<(), String> {
        let machine = self.builder.machine();
        if let Some((_, event)) = RAPL_ENERGIES.iter().find(|(known, _)| *known == name) {
            let resolved = event::resolve(
                &format!("power/{event}/").parse()?,
                machine,
                self.builder.database,
            )?;
            let millijoules = resolved.scale.unwrap_or(RAPL_JOULES) * 1e3;
            return self.add_event(line, resolved, Some(cpus), millijoules);
        }
        let limit = |cpu| {
            let limits = machine.power_limits.get(&machine.topology.cpu(cpu)?.socket)?;
            Some((
                cpu,
                if name == "THERMAL_SPEC" { limits.thermal_design } else { limits.maximum }? / 1000,
            ))
        };
        let values: Vec<(u32, u64)> = match name {
            "THERMAL_SPEC" | "MAXIMUM_POWER" => cpus.iter().filter_map(limit).collect(),
            "MINIMUM_POWER" => {
                return Err("not supported, since only raw access to MSRs gives it".into());
            }
            _ => return Err("not one of the RAPL names".into()),
        };
        if values.is_empty() {
            return Err("/sys/class/powercap does not give it here".into());
        }
        let cpus = values.iter().map(|(cpu, _)| *cpu).collect();
        self.names.insert(
            self.claim(line)?,
            PerfeventName {
                event: line.event.clone(),
                kind: PerfeventValue::Constant(values),
                cpus,
            },
        );
        Ok(())
    }

    fn add_dynamic(&mut self, lines: &[ConfLine]) {
        let software = generic::SOFTWARE[..DYNAMIC_SOFTWARE]
            .iter()
            .map(|names| ("software".to_owned(), names[0].to_owned()));
        let pmus = self.builder.machine().pmus.iter();
        let sysfs = pmus
            .flat_map(|pmu| pmu.events.iter().map(|event| (pmu.name.clone(), event.name.clone())));
        let known: Vec<(String, (String, String))> = software
            .chain(sysfs)
            .map(|(pmu, event)| (format!("{pmu}.{event}"), (pmu, event)))
            .collect();
        // As in the C agent, every event has its name, and those that are not asked for have no values.
        for (event, _) in &known {
            if let Some(name) = metric_name("hwcounters", event) {
                self.names.entry(name).or_insert(PerfeventName {
                    event: event.clone(),
                    kind: PerfeventValue::Unused,
                    cpus: CpuList::default(),
                });
            }
        }
        for line in lines {
            let outcome = self.claim(line).and_then(|_| {
                let Some((_, (pmu, event))) =
                    known.iter().find(|(name, _)| same_name(name, &line.event))
                else {
                    let names = known.iter().map(|(name, _)| name.as_str());
                    let near = if self.builder.database.may_suggest() {
                        crate::text::nearest(&line.event, names)
                    } else {
                        None
                    };
                    return Err(format!(
                        "no such event in sysfs{}",
                        near.map(|near| format!(" (did you mean {near}?)")).unwrap_or_default()
                    ));
                };
                let resolved = event::resolve(
                    &format!("{pmu}/{event}/").parse()?,
                    self.builder.machine(),
                    self.builder.database,
                )?;
                // The C agent heeds only a CPU number here.
                let cpus = matches!(line.placement, Placement::Index(_))
                    .then(|| self.place(line.placement))
                    .transpose()?;
                self.add_event(line, resolved, cpus.as_ref(), 1.0)
            });
            if let Err(why) = outcome {
                self.skip(&line.event, why);
            }
        }
    }

    fn add_derived(&mut self, derived: &DerivedSection) {
        if let Err(why) = self.try_derived(derived) {
            self.skip(&format!("{}:derived", derived.name), why);
        }
    }

    fn try_derived(&mut self, derived: &DerivedSection) -> Result<(), String> {
        let name = metric_name("derived", &derived.name)
            .filter(|name| name.split('.').nth(1) != Some("active"));
        let name = name
            .filter(|name| !self.names.contains_key(name))
            .ok_or("its name is taken, or cannot be part of a metric name")?;
        let is_counted = |line: &ConfLine| self.counted.contains_key(&line.event);
        let Some(lines) = derived
            .alternatives
            .iter()
            .find(|lines| !lines.is_empty() && lines.iter().all(is_counted))
        else {
            let missing = derived.alternatives.iter().flatten().find(|line| !is_counted(line));
            return Err(missing.map_or("it has no events".into(), |line| {
                format!("{} is not counted here", line.event)
            }));
        };
        let cpus_of = |counted: &CountedEvent| {
            counted.counters.iter().map(|(cpu, _)| *cpu).collect::<CpuList>()
        };
        let cpus = cpus_of(&self.counted[&lines[0].event]);
        let mut terms = Vec::new();
        for line in lines {
            let counted = &self.counted[&line.event];
            let own = cpus_of(counted);
            if own.as_slice().len() != cpus.as_slice().len() || line.placement != lines[0].placement
            {
                return Err(format!("{} and {} are not placed alike", lines[0].event, line.event));
            }
            let scale = match line.scale {
                None => 1.0,
                Some(DerivedScale::Factor(factor)) => factor,
                Some(DerivedScale::Sysfs) => counted
                    .sysfs_scale
                    .ok_or_else(|| format!("sysfs has no scale for {}", line.event))?,
            };
            // Instances are summed by position, since round-robin events are on different CPUs.
            let instance =
                |cpu| cpus.as_slice()[own.as_slice().partition_point(|other| *other < cpu)];
            terms.extend(
                counted
                    .counters
                    .iter()
                    .map(|&(cpu, counter)| (instance(cpu), counter, scale * counted.weight)),
            );
        }
        let key = SeriesKey::Perfevent(name.clone());
        for (cpu, counter, weight) in terms {
            self.builder.feed(&key, Place::Cpu(cpu), counter, weight);
        }
        self.names.insert(
            name,
            PerfeventName { event: derived.name.clone(), kind: PerfeventValue::Derived, cpus },
        );
        Ok(())
    }
}

/// The scale of the PMU's own event that has the same encoding.
fn sysfs_scale(resolved: &ResolvedEvent, machine: &Machine) -> Option<f64> {
    let open = resolved.opens.first()?;
    let pmu = &machine.pmus[open.pmu];
    let is_same = |name: &str| {
        let named =
            event::encode_terms(pmu, &[event::EventTerm { name: name.to_owned(), value: None }]);
        named.is_ok_and(|named| named.config == open.encoding.config)
    };
    pmu.events.iter().find(|event| event.scale.is_some() && is_same(&event.name))?.scale
}
