//! Finds an event on a machine. The kernel's names come first, then the vendors'.

use perf_event_open_sys::bindings::{
    PERF_TYPE_HARDWARE, PERF_TYPE_HW_CACHE, PERF_TYPE_RAW, PERF_TYPE_SOFTWARE, PERF_TYPE_TRACEPOINT,
};

use super::super::machine::{Machine, NamedEvent, Pmu, PmuRole, same_name};
use super::syntax::{EventForm, parse_number, raw_code};
use super::terms::{encode_named, named_event};
use super::tracepoints::is_tracepoint_form;
use super::{
    Encoding, EventDatabase, EventSpec, EventTerm, ExcludedModes, PmuEvent, ResolvedEvent, generic,
    hint, modifiers,
};

pub const NO_CORE_PMU: &str = "this machine has no core PMU";
/// Events that the perf tool works out by itself, and that the kernel cannot count.
const TOOL_EVENTS: [&str; 3] = ["duration_time", "user_time", "system_time"];

/// A PMU, with its index in the machine.
pub(super) type IndexedPmu<'a> = (usize, &'a Pmu);
pub(super) type Resolution = Result<ResolvedEvent, String>;

/// How `machine` counts `spec`, or why it cannot.
pub fn resolve(spec: &EventSpec, machine: &Machine, database: &dyn EventDatabase) -> Resolution {
    let resolver = EventResolver { spec, machine, database };
    match &spec.form {
        EventForm::Name(name) => resolver.by_name(name),
        EventForm::Terms { head, terms } => resolver.by_terms(head, terms),
    }
}

impl ResolvedEvent {
    /// Finds the PMUs that count a ready-made encoding.
    pub fn of(encoding: Encoding, machine: &Machine) -> Resolution {
        let opens: Vec<PmuEvent> =
            if matches!(encoding.kind, PERF_TYPE_HARDWARE | PERF_TYPE_HW_CACHE) {
                machine.cores().map(|core| open(core, on_core(encoding, core.1))).collect()
            } else if let Some(pmu) = machine.by_type(encoding.kind) {
                vec![open(pmu, encoding)]
            } else if encoding.kind == PERF_TYPE_RAW {
                // Arm's core PMUs take raw events under a type of their own.
                machine.cores().map(|core| open(core, encoding)).collect()
            } else {
                return Err(format!("this machine has no PMU of type {}", encoding.kind));
            };
        if opens.is_empty() {
            return Err(NO_CORE_PMU.into());
        }
        Ok(Self {
            opens,
            unit: generic::is_clock(&encoding).then(|| "ns".into()),
            ..Self::default()
        })
    }
}

pub(super) fn open((index, pmu): IndexedPmu, encoding: Encoding) -> PmuEvent {
    PmuEvent { pmu: index, encoding, cpus: pmu.cpus.clone() }
}

/// Adapts a generic event to one core PMU. On Intel's hybrid parts the event must name its PMU, or
/// it goes to the P-cores. Arm finds the PMU from the CPU, and before Linux 6.6 refuses the extra
/// bits.
fn on_core(mut encoding: Encoding, pmu: &Pmu) -> Encoding {
    if pmu.name.starts_with("cpu_") {
        encoding.config[0] |= u64::from(pmu.kind) << 32;
    }
    encoding
}

pub(super) struct EventResolver<'a> {
    pub spec: &'a EventSpec,
    pub machine: &'a Machine,
    pub database: &'a dyn EventDatabase,
}

impl<'a> EventResolver<'a> {
    /// The modes that the modifiers leave out.
    pub fn excluded(&self) -> Result<ExcludedModes, String> {
        if self.spec.modifiers.has('R') {
            Err("the modifier R asks for a sampled latency, which is no count".into())
        } else {
            Ok(self.spec.modifiers.excluded())
        }
    }

    fn ready_made(&self, encoding: Encoding) -> Resolution {
        ResolvedEvent::of(Encoding { exclude: self.excluded()?, ..encoding }, self.machine)
    }

    fn by_name(&self, name: &str) -> Resolution {
        if let Some(found) = self.by_kernel_name(name) {
            return found;
        }
        if TOOL_EVENTS.contains(&name) {
            return Err(
                "perf works this out itself: use the enabled time, or kernel.all.cpu".into()
            );
        } else if name.starts_with("mem:0x") {
            return Err("a breakpoint belongs to one program, and cannot be counted".into());
        }
        let mut no_tracefs = None;
        if is_tracepoint_form(name) {
            match self.database.tracefs().map(|tracefs| tracefs.ids(name)) {
                Ok(Ok(ids)) if ids.is_empty() => {}
                Ok(Ok(ids)) => return self.tracepoints(&ids),
                Ok(Err(why)) => return Err(why),
                Err(why) => no_tracefs = Some(why),
            }
        }
        self.by_vendor_name(name).map_err(|why| match name.split_once(':') {
            Some((event, rest)) if self.is_known(event) => modifiers::unknown(rest),
            // libpfm's names are written in capitals.
            _ if is_tracepoint_form(name) && !name.contains(char::is_uppercase) => {
                let cause = no_tracefs.as_deref().unwrap_or("this kernel has no such tracepoint");
                format!("{cause}, and {why}")
            }
            _ => why,
        })
    }

    /// Whether `name` is an event by itself, so that what follows it can only be modifiers.
    fn is_known(&self, name: &str) -> bool {
        let is_perfs = || {
            let table = self.database.perf_table(self.machine);
            table.is_ok_and(|table| !table.find(name).is_empty())
        };
        self.by_kernel_name(name).is_some() || name.contains('.') && is_perfs()
    }

    /// Looks up one of the kernel's own names, and gives `None` for any other name.
    fn by_kernel_name(&self, name: &str) -> Option<Resolution> {
        if let Some(encoding) = generic::find(name) {
            return Some(self.ready_made(encoding));
        }
        let numbered = || {
            let (kind, config) = name.split_once(':')?;
            let kind = parse_number(kind)?.try_into().ok()?;
            Some(self.ready_made(Encoding::new(kind, parse_number(config)?)))
        };
        let raw = || {
            let config = EventTerm { name: "config".into(), value: Some(raw_code(name)?) };
            Some(self.by_terms("cpu", &[config]))
        };
        self.by_sysfs_name(name, &[]).or_else(raw).or_else(numbered)
    }

    fn by_sysfs_name(&self, name: &str, more: &[EventTerm]) -> Option<Resolution> {
        let pmus = self.machine.pmus.iter().enumerate();
        let mut owners: Vec<_> = pmus.filter(|(_, pmu)| pmu.event(name).is_some()).collect();
        owners.first()?;
        let terms = [&[EventTerm::word(name)], more].concat();
        Some(keep_one_kind(&mut owners, name).and_then(|()| self.on_each(&owners, &terms)))
    }

    /// One event that is the sum of the tracepoints with these ids.
    fn tracepoints(&self, ids: &[u64]) -> Resolution {
        let mut resolved = ResolvedEvent::default();
        for &id in ids {
            resolved.opens.extend(self.ready_made(Encoding::new(PERF_TYPE_TRACEPOINT, id))?.opens);
        }
        Ok(resolved)
    }

    fn by_terms(&self, head: &str, terms: &[EventTerm]) -> Resolution {
        let mut pmus = self.pmus_named(head, terms)?;
        if pmus.is_empty() {
            // The head is no PMU, so it may be an event with added terms, as in
            // `mem-loads/ldlat=30/` or `inst_retired.any/cmask=1/`.
            let is_filter = |term: &EventTerm| {
                !matches!(&*term.name, "event" | "config")
                    && self.machine.cores().any(|(_, pmu)| pmu.field(&term.name).is_some())
            };
            let may_be_vendors = head.contains('.') || terms.iter().all(is_filter);
            let vendors = || may_be_vendors.then(|| self.by_perf_name(head, terms, None))?;
            return self.by_sysfs_name(head, terms).or_else(vendors).unwrap_or_else(|| {
                let known = self.machine.pmus.iter().map(Pmu::family);
                let hint =
                    if self.database.may_suggest() { hint(head, known) } else { String::new() };
                let or_event = if may_be_vendors { " or event" } else { "" };
                Err(format!("this machine has no PMU{or_event} named {head}{hint}"))
            });
        }
        // Within a family, a named event is counted by the members that have it.
        let has_event = |pmu: &Pmu| named_event(pmu, terms).is_some();
        if pmus.iter().any(|(_, pmu)| has_event(pmu)) {
            pmus.retain(|(_, pmu)| has_event(pmu));
        }
        self.on_each(&pmus, terms).or_else(|why| {
            // An unknown term may be a vendor's event, as in `cpu/inst_retired.any,cmask=1/`.
            let (_, pmu) = pmus[0];
            let is_unknown = |term: &&EventTerm| {
                term.value.is_none() && pmu.field(&term.name).is_none() && !has_event(pmu)
            };
            let has_table = pmu.role != PmuRole::PerCpu && !pmu.is_energy();
            let name = terms.iter().find(is_unknown).filter(|_| has_table);
            name.and_then(|name| self.by_perf_name(&name.name, terms, Some(&pmus)))
                .unwrap_or(Err(why))
        })
    }

    /// The PMUs that `name` stands for. The list is empty if it is not the name of a PMU.
    fn pmus_named(&self, name: &str, terms: &[EventTerm]) -> Result<Vec<IndexedPmu<'a>>, String> {
        let pmus = self.machine.family(name);
        if !pmus.is_empty() || !same_name(name, "cpu") {
            return Ok(pmus);
        }
        let cores: Vec<_> = self.machine.cores().collect();
        let is_code = |pmu: &Pmu, EventTerm { name, value }: &EventTerm| {
            value.is_some() || pmu.field(name).is_some() || raw_code(name).is_some()
        };
        match cores[..] {
            [] => Err(NO_CORE_PMU.into()),
            [(_, one), (_, other), ..] if terms.iter().all(|term| is_code(one, term)) => {
                let (one, other) = (&one.name, &other.name);
                Err(format!(
                    "raw codes differ between this machine's kinds of core: name the PMU, {one} or {other}"
                ))
            }
            _ => Ok(cores),
        }
    }

    fn on_each(&self, pmus: &[IndexedPmu], terms: &[EventTerm]) -> Resolution {
        let mut resolved = ResolvedEvent::default();
        for &pmu in pmus {
            self.add_open(&mut resolved, pmu, named_event(pmu.1, terms), terms)?;
        }
        Ok(resolved)
    }

    /// Adds one PMU's part of the event. `named` is the PMU's own event among `terms`, if there is
    /// one.
    pub fn add_open(
        &self,
        resolved: &mut ResolvedEvent,
        (index, pmu): IndexedPmu,
        named: Option<&NamedEvent>,
        terms: &[EventTerm],
    ) -> Result<(), String> {
        let encoding = match (named, generic_event(pmu, terms)) {
            (None, Some(encoding)) if pmu.role == PmuRole::Core => on_core(encoding, pmu),
            (None, Some(encoding)) => encoding,
            _ => encode_named(pmu, named, terms)?,
        };
        let exclude = self.excluded_on(pmu)?;
        resolved.opens.push(open((index, pmu), Encoding { exclude, ..encoding }));
        if let Some(event) = named {
            (resolved.scale, resolved.unit, resolved.snapshot) =
                (event.scale, event.unit.clone(), event.snapshot);
        } else if generic::is_clock(&encoding) {
            resolved.unit = Some("ns".into());
        }
        Ok(())
    }

    pub fn excluded_on(&self, pmu: &Pmu) -> Result<ExcludedModes, String> {
        let exclude = self.excluded()?;
        let counts_all_modes = matches!(pmu.role, PmuRole::Shared(_)) || pmu.name == "msr";
        if counts_all_modes && exclude != ExcludedModes::default() {
            Err(format!("{} counts in every mode and takes no modifier", pmu.name))
        } else {
            Ok(exclude)
        }
    }
}

/// Of the PMUs that have an event of one name, keeps the cores, or else the only family.
pub(super) fn keep_one_kind(owners: &mut Vec<IndexedPmu>, name: &str) -> Result<(), String> {
    if owners.iter().any(|(_, pmu)| pmu.role == PmuRole::Core) {
        owners.retain(|(_, pmu)| pmu.role == PmuRole::Core);
        return Ok(());
    }
    let mut families = owners.iter().map(|(_, pmu)| pmu.family());
    let first = families.next().unwrap_or_default();
    match families.find(|family| *family != first) {
        Some(other) => {
            Err(format!("several PMUs have it: write {first}/{name}/ or {other}/{name}/"))
        }
        None => Ok(()),
    }
}

/// `cpu_atom/cycles/` and `software/page-faults/`: a generic event, on one PMU.
fn generic_event(pmu: &Pmu, terms: &[EventTerm]) -> Option<Encoding> {
    let [EventTerm { name, value: None }] = terms else { return None };
    generic::find(name).filter(|encoding| match encoding.kind {
        PERF_TYPE_SOFTWARE => pmu.kind == PERF_TYPE_SOFTWARE,
        _ => pmu.role == PmuRole::Core,
    })
}
