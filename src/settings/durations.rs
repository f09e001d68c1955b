//! Lengths of time as people and Slurm write them.

use std::ops::RangeInclusive;
use std::time::Duration;

use humantime::format_duration;
use serde::{Deserialize, Deserializer, de::Error};

/// Keeps sums with an `Instant` far from overflow.
const LONGEST: Duration = Duration::from_secs(366 * 24 * 3600);

/// Any length of time, in any letter case: `10ms`, `1.5s`, `2m 30s`, `24H`, `1-00:00:00`.
///
/// The result is `None` for text that is no duration, and an error for text with two meanings.
pub fn read_duration(text: &str) -> Result<Option<Duration>, String> {
    let text = text.trim();
    let duration = humantime::parse_duration(&text.to_lowercase()).ok();
    if duration.is_some() && text.split(|c: char| !c.is_alphabetic()).any(|unit| unit == "M") {
        let [minutes, months] = ["min", "months"].map(|unit| text.replace('M', unit));
        return Err(format!("{text:?} could be minutes or months; write {minutes} or {months}"));
    }
    let number = |digits: &str| digits.parse::<u32>().ok().map(u64::from);
    let (days, clock) = text.split_once('-').map_or((None, text), |(d, rest)| (Some(d), rest));
    let clock: Option<Vec<u64>> = clock.split(':').map(number).collect();
    let (days, [hours, minutes, seconds]) = match (days.map(number), clock.as_deref()) {
        (None, Some(&[h, m, s])) => (0, [h, m, s]),
        (Some(Some(days)), Some(&[h])) => (days, [h, 0, 0]),
        (Some(Some(days)), Some(&[h, m])) => (days, [h, m, 0]),
        (Some(Some(days)), Some(&[h, m, s])) => (days, [h, m, s]),
        (None, Some(&[first, second])) => {
            return Err(format!(
                "{text:?} begins with minutes in Slurm and with hours on a clock; \
                 write {first}m{second}s or {first}h{second}m"
            ));
        }
        _ => return Ok(duration),
    };
    Ok(Some(Duration::from_secs(((days * 24 + hours) * 60 + minutes) * 60 + seconds)))
}

/// A duration of up to a year.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    match read_duration(text)? {
        Some(duration) if duration <= LONGEST => Ok(duration),
        Some(_) => Err(format!("{text:?} is longer than a year")),
        None => Err(format!("{text:?} is not a duration such as \"10ms\" or \"2s\"")),
    }
}

/// On a command line a number without a unit is seconds: `.5`, and the 30 of `1m30`.
pub fn parse_duration_or_seconds(text: &str) -> Result<Duration, String> {
    if read_duration(text)?.is_some() {
        return parse_duration(text);
    }
    let number = text.trim().parse::<f64>().map(|seconds| seconds.to_string());
    let in_seconds = format!("{}s", number.as_deref().unwrap_or(text));
    parse_duration(if read_duration(&in_seconds)?.is_some() { &in_seconds } else { text })
}

/// For `#[serde(deserialize_with = "crate::settings::duration")]`.
pub fn duration<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    let text = String::deserialize(deserializer)
        .map_err(|_| D::Error::custom("expected a duration in quotes, such as \"10ms\""))?;
    parse_duration(&text).map_err(D::Error::custom)
}

pub fn duration_within<'de, D: Deserializer<'de>>(
    deserializer: D,
    range: RangeInclusive<Duration>,
) -> Result<Duration, D::Error> {
    let (least, most) = (format_duration(*range.start()), format_duration(*range.end()));
    Some(duration(deserializer)?)
        .filter(|duration| range.contains(duration))
        .ok_or_else(|| D::Error::custom(format!("must be from {least} to {most}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_durations_as_people_and_slurm_write_them() {
        for (text, seconds) in [
            ("24H", 86400.0),
            ("7D", 604800.0),
            ("5Min", 300.0),
            ("10 MS", 0.01),
            ("1m30", 90.0),
            (".5", 0.5),
            ("24:00:00", 86400.0),
            ("0:01:30", 90.0),
            ("1-00:00:05", 86405.0),
            ("1-02:30", 95400.0),
            ("2-12", 216000.0),
        ] {
            let expected = Duration::from_secs_f64(seconds);
            assert_eq!(parse_duration_or_seconds(text), Ok(expected), "{text}");
        }
    }

    #[test]
    fn names_the_cause_of_a_refusal() {
        for (text, cause) in [
            ("5M", "write 5min or 5months"),
            ("1M30", "minutes or months"),
            ("1H 30M", "minutes or months"),
            ("1:30", "write 1m30s or 1h30m"),
            ("400-00:00:00", "longer than a year"),
            ("4294967295-4294967295", "longer than a year"),
            ("-5", "not a duration"),
            ("1:2:3:4", "not a duration"),
            ("M", "not a duration"),
        ] {
            let error = parse_duration_or_seconds(text).unwrap_err();
            assert!(error.contains(cause), "{text}: {error}");
        }
    }
}
