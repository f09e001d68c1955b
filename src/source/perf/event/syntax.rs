//! The syntax of one event, which is perf's: `cycles:u`, `r40c7`, `cpu/event=0xc7,umask=0x40/k`.

use std::fmt;
use std::str::FromStr;

use super::generic;
use super::modifiers::Modifiers;

const LONGEST: usize = 1024;
/// Terms that `perf stat` accepts and that do not change what is counted.
const IGNORED_TERMS: [&str; 4] = ["name", "period", "metric-id", "percore"];

/// An event that is well formed. Whether a machine has it is another matter.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct EventSpec {
    text: String,
    pub(super) form: EventForm,
    pub modifiers: Modifiers,
    /// The value of its `name=` term.
    pub(super) label: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum EventForm {
    /// An event's name. It may hold colons, as tracepoints and libpfm's names do.
    Name(String),
    /// `HEAD/TERMS/`, where the head is a PMU or else an event.
    Terms { head: String, terms: Vec<EventTerm> },
}

/// `umask=0x40`, or a bare word: a flag or one of the PMU's own events.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct EventTerm {
    pub name: String,
    pub value: Option<u64>,
}

impl EventTerm {
    pub fn word(name: &str) -> Self {
        Self { name: name.to_owned(), value: None }
    }

    /// Parses a comma-separated list.
    pub fn list(text: &str) -> Result<Vec<Self>, String> {
        let is_ignored = |&(name, value): &(&str, Option<&str>)| {
            IGNORED_TERMS.contains(&name) && (value.is_some() || name == "percore")
        };
        split_terms(text).filter(|term| !is_ignored(term)).map(Self::parse).collect()
    }

    fn parse((name, value): (&str, Option<&str>)) -> Result<Self, String> {
        if name.is_empty() || name.contains(' ') {
            return Err(format!("expected terms such as event=0x3c,umask=1 but found {name:?}"));
        }
        let Some(value) = value else { return Ok(Self::word(name)) };
        // `event=mem-loads` names an event, where `event=c7` lacks its 0x.
        let is_word = value.starts_with(|c: char| c.is_ascii_alphabetic())
            && !value.chars().all(|c| c.is_ascii_hexdigit() || c == 'x');
        match parse_number(value) {
            Some(number) => Ok(Self { name: name.to_owned(), value: Some(number) }),
            None if name == "event" && is_word => Ok(Self::word(value)),
            None => Err(format!(
                "{name} needs a decimal or 0x number of 64 bits at most, not {value:?}"
            )),
        }
    }
}

/// Each term's name and value. A value in quotes may hold commas.
fn split_terms(text: &str) -> impl Iterator<Item = (&str, Option<&str>)> {
    let mut is_quoted = false;
    let ends_term = move |c| {
        is_quoted ^= c == '\'';
        c == ',' && !is_quoted
    };
    text.split(ends_term).map(|term| match term.split_once('=') {
        Some((name, value)) => (name.trim(), Some(value.trim().trim_matches('\''))),
        None => (term.trim(), None),
    })
}

pub(super) fn parse_number(text: &str) -> Option<u64> {
    match text.strip_prefix("0x").or_else(|| text.strip_prefix("0X")) {
        Some(hex) => u64::from_str_radix(hex, 16).ok(),
        None => text.parse().ok(),
    }
}

/// The code in `r40c7` or `r0x40c7`.
pub(super) fn raw_code(name: &str) -> Option<u64> {
    u64::from_str_radix(name.strip_prefix('r')?.trim_start_matches("0x"), 16).ok()
}

impl FromStr for EventSpec {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        if text.is_empty() {
            return Err("the event is empty".into());
        }
        if text.len() > LONGEST {
            return Err(format!("the event is longer than {LONGEST} characters"));
        }
        if let Some(odd) = text.chars().find(|c| !c.is_ascii_graphic() && *c != ' ') {
            return Err(format!("an event cannot hold the character {odd:?}"));
        }
        let not_one = || format!("{text:?} is not one event: write several as {{a,b}} or a,b");
        match *text.split('/').map(str::trim).collect::<Vec<_>>() {
            _ if text.contains(['{', '}']) => Err(not_one()),
            _ if text.starts_with("mem:0x") => Ok(Self::named(text)),
            [_] if text.contains('=') && !text.contains(':') => {
                Err(format!("terms need a PMU, as in \"cpu/{text}/\""))
            }
            [_] if text.contains([',', ' ']) => Err(not_one()),
            [_] => Ok(Self::named(text)),
            ["", ..] => Err(format!("{text:?} names no PMU before its first '/'")),
            [_, _] => Err(format!("{text:?} lacks its closing '/'")),
            [head, inside, letters] => Ok(Self {
                text: text.to_owned(),
                form: form_with_terms(head, inside)?,
                modifiers: Modifiers::require(&letters.replace(':', ""))?,
                label: split_terms(inside)
                    .find_map(|(name, value)| value.filter(|_| name == "name"))
                    .map(str::to_owned),
            }),
            _ => Err(not_one()),
        }
    }
}

fn form_with_terms(head: &str, inside: &str) -> Result<EventForm, String> {
    let is_surely_an_event = head.contains(['.', ':']) || generic::find(head).is_some();
    if inside.is_empty() && is_surely_an_event {
        return Ok(EventForm::Name(head.to_owned()));
    }
    match EventTerm::list(inside)? {
        terms if !terms.is_empty() => Ok(EventForm::Terms { head: head.to_owned(), terms }),
        _ if head == "cpu" => Err(format!("\"cpu/{inside}/\" does not say what to count")),
        _ => Ok(EventForm::Name(head.to_owned())),
    }
}

impl EventSpec {
    fn named(text: &str) -> Self {
        let (name, modifiers) = Modifiers::split_off(text);
        Self { text: text.to_owned(), form: EventForm::Name(name.into()), modifiers, label: None }
    }

    pub fn text(&self) -> &str {
        &self.text
    }
}

impl fmt::Display for EventSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

#[cfg(any(test, fuzzing))]
pub fn fuzz(data: &[u8]) {
    match String::from_utf8_lossy(data).parse::<super::entry::EventList>() {
        Ok(list) => {
            for member in list.members() {
                assert_eq!(member.spec.to_string().parse().as_ref(), Ok(&member.spec));
                assert!(member.suffix.chars().all(|c| c.is_ascii_alphanumeric() || c == '_'));
            }
        }
        Err(message) => assert!(!message.is_empty() && !message.contains(char::is_control)),
    }
}

#[cfg(test)]
mod tests {
    use super::super::ExcludedModes;
    use super::*;

    #[test]
    fn modifiers_exclude_what_they_leave_out() {
        let user_only =
            ExcludedModes { kernel: true, hypervisor: true, ..ExcludedModes::default() };
        for text in ["cycles:u", "cycles:uD", "cycles:pp:u", "cpu/event=1/u", "cpu/event=1/:u"] {
            assert_eq!(
                text.parse::<EventSpec>().unwrap().modifiers.excluded(),
                user_only,
                "{text}"
            );
        }
    }

    #[test]
    fn each_mistake_is_named() {
        for (text, cause) in [
            ("", "empty"),
            ("cpu/event=1", "closing"),
            ("cpu//", "expected terms"),
            ("cpu/event=c7/", "0x number"),
            ("cpu/event=1/z", "modifier"),
            ("cycles instructions", "not one event"),
            ("event=0x3c", "need a PMU"),
            ("cycles\u{1b}", "character"),
        ] {
            assert!(text.parse::<EventSpec>().unwrap_err().contains(cause), "{text}");
        }
    }

    proptest::proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn any_text_parses_or_is_refused(text in "[a-cukx0-9/=,:{}' \n]{0,16}") {
            super::super::fuzz_syntax(text.as_bytes());
        }
    }
}
