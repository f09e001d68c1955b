//! `perfevent.conf`, the C agent's config file.

use std::path::Path;

use super::super::settings::MAX_EVENTS;
use crate::settings::Companions;
use crate::text;

/// Specifiers of IBM POWER's hypervisor events.
const POWER_ONLY: [&str; 8] = [
    "chip",
    "core",
    "domain",
    "lpar",
    "phys_processor_idx",
    "partition_id",
    "hw_chip_id",
    "sibling_part_id",
];

#[derive(Debug, Default, PartialEq)]
pub struct PerfeventConf {
    /// The sections of events. Only the first section that names a detected PMU is used.
    pub sections: Vec<ConfSection>,
    /// The lines of the `[dynamic]` section, or `None` if the file has no such section.
    pub dynamic: Option<Vec<ConfLine>>,
    pub derived: Vec<DerivedSection>,
}

#[derive(Debug, PartialEq)]
pub struct ConfSection {
    pub pmus: Vec<String>,
    pub lines: Vec<ConfLine>,
}

#[derive(Debug, PartialEq)]
pub struct DerivedSection {
    pub name: String,
    /// The lists of events between `||`. The first list whose events are all counted is used.
    pub alternatives: Vec<Vec<ConfLine>>,
}

/// An event and its options.
#[derive(Debug, Default, PartialEq)]
pub struct ConfLine {
    pub event: String,
    pub placement: Placement,
    pub scale: Option<DerivedScale>,
    pub rawcode: Option<u64>,
    pub power_only: Option<&'static str>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum Placement {
    #[default]
    EachCpu,
    NextCpu,
    EachNode,
    NextInEachNode,
    /// A position among the online CPUs.
    Index(usize),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum DerivedScale {
    Factor(f64),
    /// The scale that sysfs gives for the event.
    Sysfs,
}

enum CurrentSection {
    Start,
    Section,
    Dynamic,
    Derived,
}

impl PerfeventConf {
    /// Reads and parses the file. An error is one line: `FILE:LINE: cause`.
    pub fn load(path: &Path, companions: &Companions) -> Result<Self, String> {
        Self::parse(companions.text(path)?, path)
    }

    fn parse(text: &str, file: &Path) -> Result<Self, String> {
        let (mut conf, mut context, mut events) = (Self::default(), CurrentSection::Start, 0);
        for (number, line) in (1..).zip(text.lines()) {
            let line = line.split('#').next().unwrap_or_default().trim();
            let outcome = match line.strip_prefix('[') {
                _ if line.is_empty() => continue,
                _ if events >= MAX_EVENTS => {
                    Err(format!("more than the limit of {MAX_EVENTS} events"))
                }
                Some(header) => conf.begin(header).map(|next| context = next),
                None => conf.add(line, &context),
            };
            events += usize::from(!line.starts_with('['));
            outcome.map_err(|why| {
                text::printable(&format!(
                    "{}:{number}: {}",
                    file.display(),
                    text::shorten(&why, 300)
                ))
                .into_owned()
            })?;
        }
        Ok(conf)
    }

    fn begin(&mut self, header: &str) -> Result<CurrentSection, String> {
        let names = header
            .strip_suffix(']')
            .ok_or("a section's name must end with ], and the line with it")?;
        // Names are split at blanks, except between quotes.
        let parts = names.split('"').enumerate();
        let pmus: Vec<String> =
            parts
                .flat_map(|(index, part)| {
                    if index % 2 == 1 { vec![part] } else { part.split_whitespace().collect() }
                })
                .map(str::to_owned)
                .collect();
        match &pmus[..] {
            [] => Err("the section names no PMU".into()),
            [only] if only == "dynamic" => {
                self.dynamic.get_or_insert_default();
                Ok(CurrentSection::Dynamic)
            }
            [only] if only.ends_with(":derived") => {
                self.derived.push(DerivedSection {
                    name: only.trim_end_matches(":derived").to_owned(),
                    alternatives: vec![Vec::new()],
                });
                Ok(CurrentSection::Derived)
            }
            _ => {
                self.sections.push(ConfSection { pmus, lines: Vec::new() });
                Ok(CurrentSection::Section)
            }
        }
    }

    fn add(&mut self, text: &str, context: &CurrentSection) -> Result<(), String> {
        let alternatives = self.derived.last_mut().map(|derived| &mut derived.alternatives);
        let lines = match (context, alternatives) {
            (CurrentSection::Derived, Some(alternatives)) => {
                // The separator may share a line with the events around it.
                for (index, part) in text.split("||").map(str::trim).enumerate() {
                    if index > 0 {
                        alternatives.push(Vec::new());
                    }
                    if let (Some(lines), false) = (alternatives.last_mut(), part.is_empty()) {
                        lines.push(ConfLine::parse(part)?);
                    }
                }
                return Ok(());
            }
            _ if text.contains("||") => return Err("|| belongs in a [NAME:derived] section".into()),
            (CurrentSection::Dynamic, _) => self.dynamic.as_mut(),
            (CurrentSection::Section, _) => {
                self.sections.last_mut().map(|section| &mut section.lines)
            }
            _ => None,
        };
        lines
            .ok_or_else(|| format!("{text:?} comes before any [section]"))?
            .push(ConfLine::parse(text)?);
        Ok(())
    }
}

impl ConfLine {
    fn parse(text: &str) -> Result<Self, String> {
        let mut words = text.split_whitespace();
        let event = words.next().unwrap_or_default();
        if !event.starts_with(|c: char| c.is_ascii_alphabetic())
            || !event.chars().all(|c| c.is_ascii_graphic())
        {
            return Err(format!("{event:?} is not an event's name"));
        }
        let mut line = Self { event: event.to_owned(), ..Self::default() };
        for word in words {
            line.set(word).ok_or_else(|| {
                let known = ["cpu", "cpu_rr", "node", "node_rr", "perf_scale"];
                match text::nearest(word, known) {
                    Some(near) => format!("unknown option {word:?}; did you mean {near}?"),
                    None => format!("unknown option {word:?}; expected {}, a CPU number, a scale such as 0.5 or rawcode=0x...", known.join(", ")),
                }
            })?;
        }
        Ok(line)
    }

    fn set(&mut self, option: &str) -> Option<()> {
        let digits = option.strip_prefix("cpu").unwrap_or(option);
        match option {
            "cpu" => self.placement = Placement::EachCpu,
            "cpu_rr" => self.placement = Placement::NextCpu,
            "node" => self.placement = Placement::EachNode,
            "node_rr" => self.placement = Placement::NextInEachNode,
            "perf_scale" => self.scale = Some(DerivedScale::Sysfs),
            _ if digits.bytes().all(|c| c.is_ascii_digit()) => {
                self.placement = Placement::Index(digits.parse().ok()?)
            }
            _ if option.starts_with(|c: char| c.is_ascii_digit() || c == '.') => {
                self.scale = Some(DerivedScale::Factor(
                    option.parse().ok().filter(|factor: &f64| factor.is_finite())?,
                ));
            }
            _ => match option
                .strip_prefix("rawcode=0x")
                .or_else(|| option.strip_prefix("rawcode=0X"))
            {
                Some(hex) => self.rawcode = Some(u64::from_str_radix(hex, 16).ok()?),
                None => {
                    let (specifier, _) = option.split_once(':')?;
                    self.power_only =
                        Some(POWER_ONLY.into_iter().find(|known| *known == specifier)?);
                }
            },
        }
        Some(())
    }
}

#[cfg(any(test, fuzzing))]
pub fn fuzz(data: &[u8]) {
    match PerfeventConf::parse(&text::decode(data), Path::new("f")) {
        Ok(conf) => {
            let derived =
                conf.derived.iter().flat_map(|derived| derived.alternatives.iter().flatten());
            for line in conf
                .sections
                .iter()
                .flat_map(|s| &s.lines)
                .chain(conf.dynamic.iter().flatten())
                .chain(derived)
            {
                assert!(!line.event.is_empty() && line.event.bytes().all(|c| c.is_ascii_graphic()));
                assert!(
                    !matches!(line.scale, Some(DerivedScale::Factor(factor)) if !(0.0..=f64::MAX).contains(&factor))
                );
            }
        }
        Err(message) => assert!(message.starts_with("f:") && !message.contains(char::is_control)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<PerfeventConf, String> {
        PerfeventConf::parse(text, Path::new("p.conf"))
    }

    #[test]
    fn reads_every_kind_of_section() {
        let text = "[a \"b c\"]\n  X:Y node # why\nRAW:r rawcode=0x1c cpu1\n[dynamic]\nmsr.tsc\n[d:derived]\nX 0.5\n ||\nZ perf_scale\n";
        let conf = parse(text).unwrap();
        assert_eq!(conf.sections[0].pmus, ["a", "b c"]);
        let [placed, raw] = &conf.sections[0].lines[..] else { panic!("{conf:?}") };
        assert_eq!((placed.event.as_str(), placed.placement), ("X:Y", Placement::EachNode));
        assert_eq!((raw.rawcode, raw.placement), (Some(0x1c), Placement::Index(1)));
        assert_eq!(conf.dynamic.unwrap()[0].event, "msr.tsc");
        let scales: Vec<_> =
            conf.derived[0].alternatives.iter().map(|lines| lines[0].scale).collect();
        assert_eq!(scales, [Some(DerivedScale::Factor(0.5)), Some(DerivedScale::Sysfs)]);
    }

    #[test]
    fn names_the_line_and_the_cause() {
        assert_eq!(
            parse("[perf]\n\ncycles nod").unwrap_err(),
            "p.conf:3: unknown option \"nod\"; did you mean node?"
        );
        assert!(parse("cycles").unwrap_err().contains("before any [section]"));
        assert!(parse("[perf\ncycles").unwrap_err().starts_with("p.conf:1: "));
    }

    proptest::proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn any_text_parses_or_is_refused(text in r#"(\[perf\]|\[d:derived\]|\[dynamic\]|\|\||cpu|[ax1.e#"\[\] \n\n\x1b]){0,24}"#) {
            super::super::fuzz_conf(text.as_bytes());
        }
    }
}
