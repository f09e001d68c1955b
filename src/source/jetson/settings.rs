//! The `[jetson]` section of the config.

use std::time::Duration;

use serde::{Deserialize, Deserializer, de::Error};

use crate::settings::duration_within;

pub const SWITCHED_OFF: &str = "jetson.enabled is false";

const SHORTEST_PERIOD: Duration = Duration::from_millis(20);
const LONGEST_PERIOD: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub(super) enabled: bool,
    #[serde(deserialize_with = "period")]
    pub(super) interval: Duration,
    /// How often the GPU's load alone is sampled while it is not zero.
    #[serde(deserialize_with = "period")]
    pub(super) busy_interval: Duration,
    #[serde(deserialize_with = "distinct_names")]
    pub(super) total_rails: Vec<String>,
    pub(super) context_trace: bool,
    #[serde(rename = "job_trace")]
    pub(super) engine_trace: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            enabled: true,
            interval: Duration::from_secs(1),
            // The load is taken to be an average over 284 ms, so three a second see most of it.
            busy_interval: Duration::from_millis(333),
            total_rails: Vec::new(),
            context_trace: false,
            engine_trace: false,
        }
    }
}

impl Settings {
    /// How long a sample is served. It allows for one missed pass, and a few files that hang.
    pub(super) fn max_age(&self) -> Duration {
        2 * self.interval + Duration::from_secs(2)
    }
}

fn period<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    duration_within(deserializer, SHORTEST_PERIOD..=LONGEST_PERIOD)
}

fn distinct_names<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    let names: Vec<String> = crate::settings::names(deserializer)?;
    let mut seen = std::collections::BTreeSet::new();
    match names.iter().find(|name| !seen.insert(*name)) {
        Some(name) => Err(D::Error::custom(format!("the rail {name:?} would be counted twice"))),
        None => Ok(names),
    }
}
