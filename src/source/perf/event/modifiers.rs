//! The letters after an event, as in `cycles:uk`.

use super::ExcludedModes;

/// Every modifier letter that perf accepts.
pub const LETTERS: &str = "ukhGHIpPSDWebRX";

/// Some of [`LETTERS`].
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Modifiers(String);

impl Modifiers {
    pub fn parse(letters: &str) -> Option<Self> {
        letters.chars().all(|letter| LETTERS.contains(letter)).then(|| Self(letters.to_owned()))
    }

    /// Parses modifiers that must be valid. The error lists the letters that are.
    pub fn require(letters: &str) -> Result<Self, String> {
        Self::parse(letters).ok_or_else(|| unknown(letters))
    }

    /// Takes every `:LETTERS` off the end of a name.
    pub fn split_off(mut name: &str) -> (&str, Self) {
        let mut all = Self::default();
        while let Some((rest, letters)) = name.rsplit_once(':')
            && let Some(more) = Self::parse(letters)
        {
            all.0 += &more.0;
            name = rest;
        }
        (name, all)
    }

    pub fn letters(&self) -> &str {
        &self.0
    }

    pub fn has(&self, letter: char) -> bool {
        self.0.contains(letter)
    }

    /// As in perf, naming some privilege levels excludes the others.
    pub fn excluded(&self) -> ExcludedModes {
        let left_out =
            |letter, among: &str| !self.has(letter) && among.chars().any(|other| self.has(other));
        ExcludedModes {
            user: left_out('u', "ukh"),
            kernel: left_out('k', "ukh"),
            hypervisor: left_out('h', "ukh"),
            host: left_out('H', "GH"),
            guest: left_out('G', "GH"),
            idle: self.has('I'),
        }
    }

    /// Whether the event is pinned (`D`) or exclusive (`e`). It would keep the counters from
    /// everybody else, so the agent ignores both letters.
    pub fn claims_counters(&self) -> bool {
        self.has('D') || self.has('e')
    }

    /// Whether the letters could be one of libpfm's unit masks or attributes, as in
    /// `L2_LINES_IN:S`.
    pub fn may_be_libpfms(&self) -> bool {
        !self.0.chars().all(|letter| "ukhGHpDW".contains(letter))
    }
}

pub fn unknown(letters: &str) -> String {
    format!("unknown modifier {letters:?}: use the letters {LETTERS}")
}
