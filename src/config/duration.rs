//! Durations as people write them: `10ms`, `1.5s`, `2m 30s`.

use std::time::Duration;

use serde::{Deserialize, Deserializer, de::Error};

/// Keeps sums with an `Instant` far from overflow.
const LONGEST: Duration = Duration::from_secs(366 * 24 * 3600);

pub fn parse(text: &str) -> Result<Duration, String> {
    match humantime::parse_duration(text.trim()) {
        Ok(duration) if duration <= LONGEST => Ok(duration),
        Ok(_) => Err(format!("{text:?} is longer than a year")),
        Err(_) => Err(format!("{text:?} is not a duration such as \"10ms\" or \"2s\"")),
    }
}

/// For `#[serde(with = "crate::config::duration")]`.
pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    let text = String::deserialize(deserializer)
        .map_err(|_| D::Error::custom("expected a duration in quotes, such as \"10ms\""))?;
    parse(&text).map_err(D::Error::custom)
}
