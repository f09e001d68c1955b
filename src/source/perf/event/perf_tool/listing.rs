//! Parses what `perf list --details` prints of the vendors' events:
//!
//! ```text
//!   unc_m_cas_count.rd
//!        [All DRAM read CAS commands issued (including underfills). Unit:
//!         uncore_imc]
//!         uncore_imc_0/event=0x5,umask=0xcf/
//! ```

use super::super::super::machine::family_of;

pub struct PrintedEvent<'a> {
    pub name: &'a str,
    /// The PMU, or the family of PMUs, that has the event.
    pub unit: String,
    /// The event's terms, or nothing if perf may have printed them wrongly.
    pub terms: String,
    pub description: String,
}

pub fn parse(listing: &str) -> Vec<PrintedEvent<'_>> {
    let mut events = Vec::new();
    let (mut name, mut description) = (None, String::new());
    for line in listing.lines() {
        let words = || line.split_ascii_whitespace();
        let indent = line.len() - line.trim_start_matches(' ').len();
        if indent <= 2 {
            // Kernel events, which sysfs describes, have more words on the line.
            name = words().next().filter(|_| indent == 2 && words().count() == 1);
            description.clear();
        } else if description.ends_with(']')
            && let Some((pmu, terms)) = encoding(line.trim())
        {
            let (text, unit) = split_description(&description);
            // The encoding names only the first PMU of a family.
            let unit = unit.unwrap_or(family_of(pmu)).to_owned();
            let (terms, description) = (terms.to_owned(), text.to_owned());
            events.extend(name.take().map(|name| PrintedEvent { name, unit, terms, description }));
        } else {
            description.extend(words().flat_map(|word| [" ", word]));
        }
    }
    events
}

/// The PMU and the terms in `cpu/event=0x3c/`.
fn encoding(line: &str) -> Option<(&str, &str)> {
    let (pmu, terms) = line.strip_suffix('/')?.split_once('/')?;
    line.chars().all(|c| c.is_ascii_graphic()).then_some((pmu, terms))
}

/// Splits ` [TEXT. Unit: UNIT]` into the text and the unit. A unit that only says "a core" is
/// dropped, since the event's encoding names the exact PMU.
fn split_description(description: &str) -> (&str, Option<&str>) {
    let inside = description.strip_prefix(" [").unwrap_or(description);
    let inside = inside.strip_suffix(']').unwrap_or(inside);
    match inside.rsplit_once("Unit: ").map(|(text, unit)| (text, unit.trim())) {
        Some((text, unit)) if !unit.contains(' ') => {
            let text = text.trim_end_matches(['.', ' ']);
            (text, Some(unit).filter(|unit| !matches!(*unit, "cpu" | "default_core")))
        }
        _ => (inside, None),
    }
}
