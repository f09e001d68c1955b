//! The vendors' events that perf knows on this machine.

use std::path::PathBuf;

use super::super::super::machine::{Machine, Pmu, fold_name};
use super::listing::PrintedEvent;

/// How many names on each side of an unknown one may be suggested for it.
const NEIGHBOURS: usize = 32;

/// The events that perf has listed. A large table has 5,000 events and stays in memory, so they are
/// kept in one string.
#[derive(Debug)]
pub struct PerfTable {
    /// The perf that printed it.
    pub program: PathBuf,
    /// A line for each event, with its fields between tabs, in order.
    lines: Box<str>,
    starts: Vec<u32>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct VendorEvent<'a> {
    /// The event's name, as [`fold_name`] gives it.
    pub name: &'a str,
    /// The PMU, or the family of PMUs, that has the event.
    pub unit: &'a str,
    /// The event's terms, or nothing if perf may have printed them wrongly.
    pub terms: &'a str,
    pub description: &'a str,
}

impl PerfTable {
    pub fn new(program: PathBuf, events: &[PrintedEvent], keeps_descriptions: bool) -> Self {
        let row = |PrintedEvent { name, unit, terms, description }: &PrintedEvent| {
            let description = if keeps_descriptions { description.as_str() } else { "" };
            format!("{}\t{unit}\t{terms}\t{description}\n", fold_name(name))
        };
        let mut rows: Vec<_> = events.iter().map(row).collect();
        rows.sort();
        rows.dedup();
        let start = |next: &mut usize, row: &String| {
            u32::try_from(std::mem::replace(next, *next + row.len())).ok()
        };
        Self { program, starts: rows.iter().scan(0, start).collect(), lines: rows.concat().into() }
    }

    fn at(&self, start: u32) -> VendorEvent<'_> {
        let mut fields = self.lines[start as usize..].split(['\t', '\n']);
        let [name, unit, terms, description] = [(); 4].map(|()| fields.next().unwrap_or_default());
        VendorEvent { name, unit, terms, description }
    }

    fn starting_at(&self, index: usize) -> impl Iterator<Item = VendorEvent<'_>> {
        self.starts[index..].iter().map(|&start| self.at(start))
    }

    fn position(&self, folded: &str) -> usize {
        self.starts.partition_point(|&start| self.at(start).name < folded)
    }

    pub fn events(&self) -> impl Iterator<Item = VendorEvent<'_>> {
        self.starting_at(0)
    }

    /// The events of that name. A hybrid processor has one for each kind of core.
    pub fn find(&self, name: &str) -> Vec<VendorEvent<'_>> {
        let name = fold_name(name);
        self.starting_at(self.position(&name)).take_while(|event| event.name == name).collect()
    }

    /// The names that sort near `name`.
    pub fn neighbours(&self, name: &str) -> impl Iterator<Item = &str> {
        let first = self.position(&fold_name(name)).saturating_sub(NEIGHBOURS);
        self.starting_at(first).take(2 * NEIGHBOURS).map(|event| event.name)
    }
}

/// The PMUs that an event's unit stands for, with their indexes.
pub fn pmus_of<'a>(unit: &str, machine: &'a Machine) -> Vec<(usize, &'a Pmu)> {
    match unit {
        "cpu" | "default_core" => machine.cores().collect(),
        unit => machine.family(unit),
    }
}

#[cfg(test)]
mod tests {
    use super::super::listing::parse;
    use super::*;

    /// Invented events, laid out as perf 6.1 and 6.12 do.
    const LISTING: &str = "  slots OR cpu/slots/   [Kernel PMU event]
        cpu/event=0,umask=4/

cache:
  a.b
       [Loads/
        stores [of a kind]]
        cpu/event=0x51,umask=0x1/
  no_encoding
       [Nothing]
  unc_all
       [Reads. Unit:
        uncore_imc]
        uncore_imc_0/event=5/
  unc_one
       [Reads. Unit: uncore_imc_free_running_1]
        uncore_imc_free_running_1/event=0xff/
  A.B
       [Loads. Unit: cpu_atom]
        cpu_atom/event=2/
";

    #[test]
    fn each_event_has_its_unit_and_terms() {
        let table = PerfTable::new(PathBuf::new(), &parse(LISTING), true);
        let found = table.events().map(|e| [e.name, e.unit, e.terms, e.description].join("|"));
        let expected = [
            "a.b|cpu|event=0x51,umask=0x1|Loads/ stores [of a kind]",
            "a.b|cpu_atom|event=2|Loads",
            "unc_all|uncore_imc|event=5|Reads",
            "unc_one|uncore_imc_free_running_1|event=0xff|Reads",
        ];
        assert_eq!(Vec::from_iter(found), expected);
        assert_eq!(["A.b", "UNC-ONE", "a", "zz"].map(|name| table.find(name).len()), [2, 1, 0, 0]);
    }

    proptest::proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn any_listing_gives_events_that_can_be_found(
            listing in "(  [aé\t]{0,3}\n       \\[[a \t]{0,3}(Unit: [b\t]?)?\\]\n        c?/[d=\t]{0,2}/\n){0,5}"
        ) {
            let table = PerfTable::new(PathBuf::new(), &parse(&listing), true);
            for event in table.events() {
                assert!(table.find(event.name).contains(&event));
            }
        }
    }
}
