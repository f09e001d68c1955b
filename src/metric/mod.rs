//! The vocabulary that sources and the PCP layer share. No I/O.

mod catalog;
mod provider;
mod table;
mod unit;
mod value;

use std::borrow::Cow;

pub use catalog::{Catalog, DYNAMIC_SUBTREES, Entry, Listing, is_dynamic};
pub use provider::{NamespaceChanges, Provider};
pub(crate) use table::metrics;
pub use unit::Unit;
pub use value::{Value, Values};

/// A PMID without its domain.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, serde::Serialize, serde::Deserialize,
)]
pub struct MetricId(u32);

impl MetricId {
    pub const fn new(cluster: u32, item: u32) -> Self {
        assert!(cluster < 1 << 12 && item < 1 << 10);
        Self(cluster << 10 | item)
    }

    /// Takes cluster and item from the low 22 bits, as a PMID holds them.
    pub const fn from_bits(bits: u32) -> Self {
        Self(bits & ((1 << 22) - 1))
    }

    pub const fn bits(self) -> u32 {
        self.0
    }

    pub const fn cluster(self) -> u32 {
        self.0 >> 10
    }

    pub const fn item(self) -> u32 {
        self.0 & 1023
    }
}

/// The serial number of an instance domain.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Indom(pub u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Type {
    I32,
    U32,
    I64,
    U64,
    Double,
    String,
}

impl Type {
    pub const ALL: [Self; 6] =
        [Self::I32, Self::U32, Self::I64, Self::U64, Self::Double, Self::String];

    pub fn name(self) -> &'static str {
        ["32", "U32", "64", "U64", "double", "string"][self as usize]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Semantics {
    Counter,
    Instant,
    Discrete,
}

impl Semantics {
    pub const ALL: [Self; 3] = [Self::Counter, Self::Instant, Self::Discrete];

    pub fn name(self) -> &'static str {
        ["counter", "instant", "discrete"][self as usize]
    }
}

/// A kind of name that not every client may have. See `privacy.rs`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PrivateName {
    /// That of a process or a thread.
    Command,
    Job,
}

pub type Text = Cow<'static, str>;

/// Names are `[a-z][a-z0-9_]*`. Values may hold users' text: the PCP layer makes them safe.
pub type Labels = Vec<(Text, serde_json::Value)>;

/// A metric's name, descriptor and help.
#[derive(Clone, Debug, PartialEq)]
pub struct Metric {
    pub id: MetricId,
    /// The whole name, such as `hwperf.cpu.cycles`.
    pub name: Text,
    pub ty: Type,
    pub semantics: Semantics,
    pub unit: Unit,
    pub indom: Option<Indom>,
    pub summary: Text,
    /// `{name}` stands for the last component but one, so that thousands of events share a text.
    pub help: Text,
    pub labels: Labels,
    /// Set if its values are such names.
    pub private: Option<PrivateName>,
}

impl Metric {
    /// A metric with one value and no help; add those with [`Self::over`] and [`Self::help`].
    pub fn new(
        id: MetricId,
        name: impl Into<Text>,
        ty: Type,
        semantics: Semantics,
        unit: Unit,
    ) -> Self {
        Self {
            id,
            name: trimmed(name.into()),
            ty,
            semantics,
            unit,
            indom: None,
            summary: Text::default(),
            help: Text::default(),
            labels: Labels::new(),
            private: None,
        }
    }

    pub fn over(mut self, indom: Indom) -> Self {
        self.indom = Some(indom);
        self
    }

    pub fn private(mut self, name: PrivateName) -> Self {
        self.private = Some(name);
        self
    }

    pub fn help(mut self, summary: impl Into<Text>, help: impl Into<Text>) -> Self {
        self.summary = trimmed(summary.into());
        self.help = trimmed(help.into());
        self
    }

    pub fn long_help(&self) -> String {
        self.help.replace("{name}", self.name.rsplit('.').nth(1).unwrap_or_default())
    }

    pub fn label(mut self, name: impl Into<Text>, value: impl Into<serde_json::Value>) -> Self {
        self.labels.reserve_exact(1);
        self.labels.push((name.into(), value.into()));
        self
    }
}

/// There may be tens of thousands of metrics, and `format!` leaves up to half a string spare.
fn trimmed(text: Text) -> Text {
    match text {
        Cow::Owned(text) if text.capacity() > text.len() => text.as_str().to_owned().into(),
        exact => exact,
    }
}

/// A member of an instance domain.
#[derive(Clone, Debug, PartialEq)]
pub struct Instance {
    /// Below 2^31. pmlogger notices a new id but not a new name, so do not reuse one soon.
    pub id: u32,
    /// Unique within the domain up to its first space, as PCP requires.
    pub name: String,
    pub labels: Labels,
    /// Its user has chosen to show the whole name, although it is that of a process or a thread.
    pub is_name_public: bool,
}

impl Instance {
    pub fn new(id: u32, name: impl Into<String>) -> Self {
        Self { id, name: name.into(), labels: Labels::new(), is_name_public: false }
    }

    pub fn label(mut self, name: impl Into<Text>, value: impl Into<serde_json::Value>) -> Self {
        self.labels.push((name.into(), value.into()));
        self
    }

    /// Whether it stands for a process or a thread. Its labels tell, so no source has to say.
    pub fn is_task(&self) -> bool {
        self.labels.iter().any(|(label, _)| matches!(&**label, "pid" | "tid" | "command"))
    }

    /// Leaves of a process or a thread only the first word of its name, which is its id.
    pub fn withhold_command(&mut self) {
        if self.is_task() && !self.is_name_public {
            self.name.truncate(self.name.find(' ').unwrap_or(self.name.len()));
        }
        self.labels.retain(|(label, _)| label != "command");
    }

    pub fn label_value(&self, name: &str) -> Option<&serde_json::Value> {
        self.labels.iter().find(|(label, _)| label == name).map(|(_, value)| value)
    }
}
