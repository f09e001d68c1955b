//! The `[perf]` section of the config.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Deserializer, de::Error};

use super::event::ConfigEntry;
use super::machine::{CpuTopology, Processor};
use super::presets::Preset;
use crate::os::cpulist::CpuList;

pub const MAX_EVENTS: usize = 10_000;
const LONGEST_NAME: usize = 128;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// `None` stands for [`Preset::DEFAULT`], and top-down where that is free.
    #[serde(deserialize_with = "presets")]
    pub(super) presets: Option<Vec<Preset>>,
    /// Unless it is written, it depends on the client.
    #[serde(deserialize_with = "some_duration")]
    pub(super) min_interval: Option<Duration>,
    pub(super) cpus: CpuSelection,
    #[serde(deserialize_with = "named_apart")]
    pub(super) events: BTreeMap<EventName, ConfigEntry>,
}

impl Settings {
    /// The presets that are counted wherever the machine has them.
    pub(super) fn presets(&self) -> &[Preset] {
        self.presets.as_deref().unwrap_or(&Preset::DEFAULT)
    }

    /// Whether these settings may count a preset that `other` does not.
    pub fn has_preset_beyond(&self, other: &Self) -> bool {
        let by_default = self.presets.is_none() && other.presets.is_some();
        let mut own = self.presets().iter().chain(by_default.then_some(&Preset::Topdown));
        own.any(|preset| !other.presets().contains(preset))
    }
}

impl Default for Settings {
    fn default() -> Self {
        Self { presets: None, min_interval: None, cpus: CpuSelection::All, events: BTreeMap::new() }
    }
}

impl Settings {
    /// How many names the entries add under `hwperf.event`.
    pub fn event_count(&self) -> usize {
        self.served_events(&Processor::default()).len()
    }

    /// The names that the entries add under `hwperf.event`.
    pub fn event_names(&self) -> Vec<String> {
        self.served_events(&Processor::default()).into_keys().collect()
    }

    /// Each NAME under `hwperf.event`, with its event. Every node serves the same names, so some
    /// may be another processor's.
    pub(super) fn served_events(&self, processor: &Processor) -> BTreeMap<String, &str> {
        let mut served = BTreeMap::new();
        for (name, entry) in &self.events {
            let own = entry.for_processor(processor).into_iter().flat_map(|list| list.members());
            for member in entry.members().chain(own) {
                served.insert(member.name(&name.0), member.spec.text());
            }
        }
        served
    }
}

fn presets<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Vec<Preset>>, D::Error> {
    crate::settings::keywords(input).map(Some)
}

fn some_duration<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Duration>, D::Error> {
    crate::settings::duration(input).map(Some)
}

/// The events of a list have names of their own, which must be few, short and no other entry's.
fn named_apart<'de, D: Deserializer<'de>>(
    input: D,
) -> Result<BTreeMap<EventName, ConfigEntry>, D::Error> {
    let events = BTreeMap::<EventName, ConfigEntry>::deserialize(input)?;
    let mut owners = BTreeMap::new();
    for (EventName(entry_name), entry) in &events {
        for name in entry.members().map(|member| member.name(entry_name)) {
            if name.len() > LONGEST_NAME {
                return Err(D::Error::custom(format!(
                    "{name} is longer than {LONGEST_NAME} characters: give the event a name= term"
                )));
            }
            if let Some(other) =
                owners.insert(name.clone(), entry_name).filter(|o| *o != entry_name)
            {
                return Err(D::Error::custom(format!(
                    "the entries {other} and {entry_name} would both be served as {name}"
                )));
            }
        }
    }
    match owners.len() {
        ..=MAX_EVENTS => Ok(events),
        count => {
            Err(D::Error::custom(format!("{count} events are more than the limit of {MAX_EVENTS}")))
        }
    }
}

/// The NAME of `hwperf.event.NAME`: one component of a PCP metric name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub struct EventName(pub String);

impl TryFrom<String> for EventName {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        if name.len() > LONGEST_NAME {
            Err(format!("an event's name is at most {LONGEST_NAME} characters long"))
        } else if is_name_component(&name) {
            Ok(Self(name))
        } else {
            Err(format!(
                "{name:?} cannot be part of a metric name: use letters, digits and _, and begin with a letter"
            ))
        }
    }
}

pub fn is_name_component(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_alphabetic())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

/// The CPUs to count on.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "CpusAsWritten")]
pub enum CpuSelection {
    All,
    /// All but those that the kernel command line isolates.
    Housekeeping,
    Only(CpuList),
}

#[derive(Deserialize)]
#[serde(
    untagged,
    expecting = "expected \"all\", \"housekeeping\" or a list of CPUs such as \"0-3,8\""
)]
enum CpusAsWritten {
    Text(String),
    One(u16),
    Numbers(Vec<u16>),
}

impl TryFrom<CpusAsWritten> for CpuSelection {
    type Error = String;

    fn try_from(written: CpusAsWritten) -> Result<Self, String> {
        let list: CpuList = match written {
            CpusAsWritten::Text(text) if text.trim().eq_ignore_ascii_case("all") => {
                return Ok(Self::All);
            }
            CpusAsWritten::Text(text) if text.trim().eq_ignore_ascii_case("housekeeping") => {
                return Ok(Self::Housekeeping);
            }
            CpusAsWritten::Text(text) => text.parse()?,
            CpusAsWritten::One(cpu) => [cpu.into()].into_iter().collect(),
            CpusAsWritten::Numbers(cpus) => cpus.into_iter().map(u32::from).collect(),
        };
        if list.is_empty() { Err("the list of CPUs is empty".into()) } else { Ok(Self::Only(list)) }
    }
}

impl CpuSelection {
    pub fn among(&self, topology: &CpuTopology) -> CpuList {
        let mut cpus = topology.online();
        match self {
            Self::All => {}
            Self::Housekeeping => cpus.retain(|cpu| !topology.isolated.contains(cpu)),
            Self::Only(list) => cpus.retain(|cpu| list.contains(cpu)),
        }
        cpus
    }
}
