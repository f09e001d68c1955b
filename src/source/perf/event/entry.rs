//! The value of a `[perf.events]` entry: what follows `perf stat -e`, for all processors or some.

use std::fmt;
use std::str::FromStr;

use serde::de::{Deserialize, Deserializer, Error, MapAccess, Visitor};

use super::super::machine::Processor;
use super::modifiers::Modifiers;
use super::processors::ProcessorPattern;
use super::syntax::EventSpec;
use crate::text::shorten;

const MOST_EVENTS: usize = 256;

/// `"EVENTS"`, or `{ intel = "EVENTS", amd = "EVENTS" }`.
#[derive(Debug, Clone, PartialEq)]
pub struct ConfigEntry(Vec<(ProcessorPattern, EventList)>);

/// `a`, `a,b` or `{a,b}:u,c`.
#[derive(Debug, Clone, PartialEq)]
pub struct EventList {
    /// The list's groups. An event outside braces is a group of one.
    pub groups: Vec<WrittenGroup>,
}

/// Events that are to count at the same times.
#[derive(Debug, Clone, PartialEq)]
pub struct WrittenGroup {
    pub members: Vec<ListMember>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct ListMember {
    pub spec: EventSpec,
    /// What is appended to the entry's name to name this event. It is empty for an entry's only
    /// event.
    pub suffix: String,
}

impl ConfigEntry {
    /// The list whose pattern describes `processor` most closely.
    pub fn for_processor(&self, processor: &Processor) -> Option<&EventList> {
        let matching = self.0.iter().filter(|(pattern, _)| pattern.matches(processor));
        matching.max_by_key(|(pattern, _)| pattern.closeness()).map(|(_, list)| list)
    }

    /// The events of all the entry's lists, whichever processor each list is for.
    pub fn members(&self) -> impl Iterator<Item = &ListMember> {
        self.0.iter().flat_map(|(_, list)| list.members())
    }
}

impl EventList {
    pub fn members(&self) -> impl Iterator<Item = &ListMember> {
        self.groups.iter().flat_map(|group| &group.members)
    }
}

impl WrittenGroup {
    /// Whether the group has the modifier `W`, which lets events that cannot count together count
    /// apart.
    pub fn is_weak(&self) -> bool {
        self.members.iter().any(|member| member.spec.modifiers.has('W'))
    }
}

impl ListMember {
    /// The NAME of `hwperf.event.NAME`.
    pub fn name(&self, entry: &str) -> String {
        format!("{entry}{}", self.suffix)
    }
}

impl FromStr for EventList {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        // A list that was copied from a shell command may still have the quotes around its braces.
        let text = text.strip_prefix('\'').and_then(|t| t.strip_suffix('\'')).unwrap_or(text);
        let groups = split_list(text).map(str::parse).collect::<Result<_, _>>()?;
        let mut list = Self { groups };
        let mut members: Vec<_> = list.groups.iter_mut().flat_map(|g| &mut g.members).collect();
        if members.len() > MOST_EVENTS {
            return Err(format!("an entry holds at most {MOST_EVENTS} events"));
        }
        for index in (0..members.len()).rev() {
            let suffix = &members[index].suffix;
            match members[..index].iter().filter(|other| other.suffix == *suffix).count() {
                0 => {}
                earlier => members[index].suffix += &format!("_{}", earlier + 1),
            }
        }
        if let [only] = &mut members[..] {
            only.suffix.clear();
        }
        Ok(list)
    }
}

impl FromStr for WrittenGroup {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // perf allows a group a name before its brace.
        let Some((_, rest)) = text.split_once('{').filter(|(name, _)| !name.contains('/')) else {
            return Ok(Self { members: vec![parse_member(text, &Modifiers::default())?] });
        };
        let (inside, letters) = rest
            .split_once('}')
            .ok_or_else(|| format!("{:?} lacks its closing '}}'", shorten(text.trim(), 80)))?;
        if inside.contains('{') {
            return Err("a group cannot hold another group".into());
        }
        let shared = Modifiers::require(letters.trim().trim_start_matches(':'))?;
        let members = split_list(inside).map(|text| parse_member(text, &shared));
        Ok(Self { members: members.collect::<Result<_, _>>()? })
    }
}

/// Parses one event of a list. `shared` are the modifiers of its group.
fn parse_member(text: &str, shared: &Modifiers) -> Result<ListMember, String> {
    let own: EventSpec = text.parse()?;
    let words = own.label.as_deref().unwrap_or(own.text());
    let words = words.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    let suffix = words.flat_map(|word| ["_", word]).collect();
    let spec = match shared.letters() {
        "" => own,
        letters => format!("{own}:{letters}").parse()?,
    };
    Ok(ListMember { spec, suffix })
}

/// Splits at the commas that are neither among terms nor in braces.
fn split_list(text: &str) -> impl Iterator<Item = &str> {
    // Terms without a PMU are one mistake, and not several events.
    let are_bare_terms = text.contains('=') && !text.contains(['/', ':', '{']);
    let (mut in_terms, mut in_braces) = (are_bare_terms, false);
    text.split(move |c| {
        match c {
            '/' => in_terms = !in_terms,
            '{' | '}' => in_braces = c == '{',
            _ => {}
        }
        c == ',' && !in_terms && !in_braces
    })
}

impl<'de> Deserialize<'de> for ConfigEntry {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        struct TextOrTable;

        impl<'de> Visitor<'de> for TextOrTable {
            type Value = ConfigEntry;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("an event in quotes, or a table of them by processor")
            }

            fn visit_str<E: Error>(self, text: &str) -> Result<ConfigEntry, E> {
                Ok(ConfigEntry(vec![(ProcessorPattern::Any, text.parse().map_err(E::custom)?)]))
            }

            fn visit_map<M: MapAccess<'de>>(self, mut map: M) -> Result<ConfigEntry, M::Error> {
                let mut lists: Vec<(ProcessorPattern, EventList)> = Vec::new();
                while let Some((pattern, list)) = map.next_entry()? {
                    if lists.iter().any(|(earlier, _)| *earlier == pattern) {
                        return Err(M::Error::custom("two keys name the same processors"));
                    }
                    lists.push((pattern, list));
                }
                if lists.is_empty() {
                    Err(M::Error::custom("the entry has no event"))
                } else {
                    Ok(ConfigEntry(lists))
                }
            }
        }

        input.deserialize_any(TextOrTable)
    }
}

impl<'de> Deserialize<'de> for EventList {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        String::deserialize(input)?.parse().map_err(D::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn groups(text: &str) -> Vec<Vec<String>> {
        let describe = |member: &ListMember| format!("{} {}", member.name("e"), member.spec);
        let list: EventList = text.parse().unwrap();
        list.groups.iter().map(|group| group.members.iter().map(describe).collect()).collect()
    }

    #[test]
    fn members_are_named_for_their_events() {
        assert_eq!(groups("{cycles}"), [["e cycles"]]);
        assert_eq!(groups("cs, cs"), [["e_cs cs"], ["e_cs_2 cs"]]);
        assert_eq!(
            groups("'{cycles:k,cpu/event=1,name='a,b'/}:u'"),
            [["e_cycles_k cycles:k:u", "e_a_b cpu/event=1,name='a,b'/:u"]]
        );
    }

    #[test]
    fn each_mistake_is_named() {
        for (text, cause) in [
            ("{a,b", "closing '}'"),
            ("{a,{b}}", "another group"),
            ("{a,}", "empty"),
            ("{a,b}:z", "modifier"),
            ("a}", "not one event"),
            ("event=1,umask=2", "\"cpu/event=1,umask=2/\""),
        ] {
            assert!(text.parse::<EventList>().unwrap_err().contains(cause), "{text}");
        }
    }
}
