//! Finds a vendor's name: in perf's tables, which follow the vendors' own, and failing that in libpfm's.

use super::super::machine::{NamedEvent, PmuRole};
use super::perf_tool::{NoTable, VendorEvent, pmus_of};
use super::resolve::{EventResolver, IndexedPmu, Resolution, keep_one_kind, open};
use super::{Encoding, EventTerm, ExcludedModes, ResolvedEvent, generic, hint};

const WAITING: &str = "perf has not yet listed this processor's events";

impl EventResolver<'_> {
    /// Looks up a name that the kernel does not know, in perf's tables and in libpfm's.
    pub(super) fn by_vendor_name(&self, name: &str) -> Resolution {
        if !name.contains(':')
            && let Some(found) = self.by_perf_name(name, &[], None)
        {
            return found;
        }
        self.by_libpfm_name(name).or_else(|why| {
            if !name.contains(':') {
                return Err(format!("{}, and {why}", self.unknown_to_perf(name)));
            }
            // Where libpfm is wrong or missing, its `EVENT:MASK` is perf's `event.mask`.
            let is_vendors = name.contains(char::is_uppercase);
            let is_plain = !self.spec.modifiers.may_be_libpfms() && name.split(':').count() == 2;
            let found = || self.by_perf_name(&name.replace(':', "."), &[], None);
            (is_vendors && is_plain).then(found).flatten().unwrap_or(Err(why))
        })
    }

    fn unknown_to_perf(&self, name: &str) -> String {
        let table = self.database.perf_table(self.machine);
        let sysfs = self.machine.pmus.iter().flat_map(|pmu| &pmu.events);
        let near = table.iter().flat_map(|table| table.neighbours(name));
        let known = generic::names().chain(sysfs.map(|event| &*event.name)).chain(near);
        let hint = if self.database.may_suggest() { hint(name, known) } else { String::new() };
        match &table {
            Ok(table) if table.events().next().is_none() => {
                let program = table.program.display();
                format!(
                    "not a generic or sysfs event{hint}; {program} does not know this processor"
                )
            }
            Ok(_) | Err(NoTable::NotYet) => format!("not an event that perf lists here{hint}"),
            Err(NoTable::Failed(why)) => format!("not a generic or sysfs event{hint}; {why}"),
        }
    }

    /// The event with `terms` added, on all of its PMUs or on those `among`. `None` if perf cannot
    /// be asked or does not have it.
    pub(super) fn by_perf_name(
        &self,
        name: &str,
        terms: &[EventTerm],
        among: Option<&[IndexedPmu]>,
    ) -> Option<Resolution> {
        let table = match self.database.perf_table(self.machine) {
            Ok(table) => table,
            // Do not fall back on libpfm meanwhile, which may give the name another event's code.
            Err(NoTable::NotYet) => return Some(Err(WAITING.into())),
            Err(NoTable::Failed(_)) => return None,
        };
        let events = table.find(name);
        let mut owners: Vec<_> =
            events.iter().flat_map(|e| pmus_of(e.unit, self.machine)).collect();
        owners.retain(|(index, _)| among.is_none_or(|pmus| pmus.iter().any(|pmu| pmu.0 == *index)));
        owners.sort_by_key(|(index, _)| *index);
        owners.dedup_by_key(|(index, _)| *index);
        match (events.first()?, owners.is_empty()) {
            (event, true) => Some(Err(format!("it is an event of {}", event.unit))),
            _ => Some(keep_one_kind(&mut owners, name).and_then(|()| {
                let mut resolved = ResolvedEvent::default();
                for pmu in owners {
                    self.add_open(&mut resolved, pmu, Some(&self.event_of(pmu, &events)?), terms)?;
                }
                Ok(resolved)
            })),
        }
    }

    /// The event among `events` that this PMU has.
    fn event_of(
        &self,
        (index, _): IndexedPmu,
        events: &[VendorEvent],
    ) -> Result<NamedEvent, String> {
        let has_it =
            |event: &&VendorEvent| pmus_of(event.unit, self.machine).iter().any(|p| p.0 == index);
        match &events.iter().filter(has_it).collect::<Vec<_>>()[..] {
            [event, ..] if event.terms.is_empty() => {
                Err("perf lists only part of its code, and perf stat does not give the rest".into())
            }
            [event, others @ ..] if others.iter().all(|other| other.terms == event.terms) => {
                let (name, terms) = (event.name.into(), event.terms.into());
                Ok(NamedEvent { name, terms, ..NamedEvent::default() })
            }
            _ => Err("perf lists several events of that name".into()),
        }
    }

    fn by_libpfm_name(&self, name: &str) -> Resolution {
        let encode = |text| self.database.encode(text, self.machine);
        let with_perfs_modifiers = || {
            let encoding = encode(name)?;
            let pmu = self.machine.by_type(encoding.kind);
            match pmu.map_or_else(|| self.excluded(), |(_, pmu)| self.excluded_on(pmu))? {
                exclude if exclude == ExcludedModes::default() => Ok(encoding),
                exclude => Ok(Encoding { exclude, ..encoding }),
            }
        };
        let is_perfs_spelling = name.contains('.') && !name.contains(':');
        let encoding = if is_perfs_spelling || self.spec.text() == name {
            with_perfs_modifiers()
        } else if self.spec.modifiers.may_be_libpfms() {
            encode(self.spec.text())
        } else {
            encode(self.spec.text()).or_else(|_| with_perfs_modifiers())
        }?;
        match self.machine.by_type(encoding.kind) {
            // Unless the name picks a PMU, libpfm gives the first of the family.
            Some((_, first))
                if matches!(first.role, PmuRole::Shared(_)) && !name.contains("::") =>
            {
                let family = self.machine.family(first.family()).into_iter();
                let opens = family.map(|pmu| open(pmu, Encoding { kind: pmu.1.kind, ..encoding }));
                Ok(ResolvedEvent { opens: opens.collect(), ..ResolvedEvent::default() })
            }
            _ => ResolvedEvent::of(encoding, self.machine),
        }
    }
}
