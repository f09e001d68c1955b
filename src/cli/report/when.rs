//! Times as people write them on a command line.

use std::sync::LazyLock;
use std::time::Duration;

use chrono::{DateTime, Days, Local, NaiveDate, NaiveDateTime, NaiveTime, TimeDelta};

use crate::settings::read_duration;

/// One moment for the whole command, so that `--since 7d --until 7d` is an empty period.
pub static NOW: LazyLock<DateTime<Local>> = LazyLock::new(Local::now);
/// A smaller number is more likely a year, a day or a count of days than a time before 2001.
const LEAST_SECONDS: f64 = 1e9;
const FORMS: &str =
    "2026-03-01, \"2026-03-01 14:30\", 14:30, yesterday, 7d, 90min or @SECONDS since 1970";

/// In seconds since 1970.
pub fn parse(text: &str) -> Result<f64, String> {
    parse_at(text.trim(), *NOW)
}

pub fn seconds<Zone: chrono::TimeZone>(time: DateTime<Zone>) -> f64 {
    time.timestamp_millis() as f64 / 1e3
}

/// A time that summer time skips, as it does midnight in some countries, is the one after the gap.
pub fn local(time: NaiveDateTime) -> Option<f64> {
    let at = |time: NaiveDateTime| time.and_local_timezone(Local).earliest();
    at(time).or_else(|| at(time.checked_add_signed(TimeDelta::hours(1))?)).map(seconds)
}

fn parse_at(text: &str, now: DateTime<Local>) -> Result<f64, String> {
    let time = match wall_clock(&text.to_lowercase(), now.date_naive()) {
        Some(time) => local(time),
        None => since_1970(text).or_else(|| with_offset(text)),
    };
    match (time, ambiguity(text)) {
        (Some(time), _) => Ok(time),
        (None, Some(cause)) => Err(cause.into()),
        (None, None) => match age(text)? {
            Some(age) => Ok(seconds(now) - age.as_secs_f64()),
            None => Err(format!("expected a time such as {FORMS}")),
        },
    }
}

fn since_1970(text: &str) -> Option<f64> {
    let seconds = text.trim_start_matches('@').parse::<f64>().ok()?;
    let is_meant = text.starts_with('@') || seconds == 0.0 || seconds >= LEAST_SECONDS;
    (is_meant && (0.0..1e11).contains(&seconds)).then_some(seconds)
}

fn with_offset(text: &str) -> Option<f64> {
    let (text, forms) =
        (text.to_uppercase(), ["%FT%T%.f%#z", "%F %T%.f %#z", "%FT%R%#z", "%F %R %#z"]);
    forms.iter().find_map(|form| DateTime::parse_from_str(&text, form).ok()).map(seconds)
}

/// Why text that is no known time must not be guessed at, if it looks like one.
fn ambiguity(text: &str) -> Option<&'static str> {
    let is_number = |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
    let first_word = text.split([' ', 'T']).next().unwrap_or(text);
    let parts = Vec::from_iter(first_word.split(['/', '.', '-']));
    let is_date =
        parts.len() > 1 && parts[0].len() <= 2 && parts[..2].iter().all(|part| is_number(part));
    if is_number(text) && text.len() != "YYYYMMDD".len() {
        Some(
            "a number alone could be a year, a date or an age; write 2026-03-01, 7d or @SECONDS since 1970",
        )
    } else if is_date {
        Some(
            "the order of day and month differs between countries; write the whole year first, as in 2026-03-01",
        )
    } else if text.starts_with("24:") && text.split(':').all(is_number) {
        Some("this could be midnight or an age; write today, tomorrow or 24h")
    } else {
        None
    }
}

/// Besides `7d`, it takes sacct's `now-7days` and `now-3600`, and Slurm's `7-00:00:00`.
fn age(text: &str) -> Result<Option<Duration>, String> {
    let after_now =
        text.get(..3).filter(|word| word.eq_ignore_ascii_case("now")).map(|_| &text[3..]);
    let age = after_now.unwrap_or(text).trim().trim_start_matches('-').trim_end_matches("ago");
    match (after_now, age.parse()) {
        (Some(""), _) => Ok(Some(Duration::ZERO)),
        (Some(rest), _) if !rest.trim().starts_with('-') => Ok(None),
        (Some(_), Ok(seconds)) => Ok(Some(Duration::from_secs(seconds))),
        // With fewer parts, Slurm's notation looks like a time of day, or a year and a month.
        _ if age.contains(['-', ':']) && age.matches(':').count() != 2 => Ok(None),
        _ => read_duration(age),
    }
}

/// Such as `14:30`, or as for sacct `2:30pm` and `noon`.
fn time_of_day(text: &str) -> Option<NaiveTime> {
    let text = if text == "noon" { "12:00" } else { text };
    let in_half_days = |form| NaiveTime::parse_from_str(text, form).ok();
    text.parse().ok().or_else(|| ["%I:%M %p", "%I:%M:%S %p"].into_iter().find_map(in_half_days))
}

fn wall_clock(text: &str, today: NaiveDate) -> Option<NaiveDateTime> {
    let day = |text: &str| match text {
        "today" | "midnight" => Some(today),
        "yesterday" => today.checked_sub_days(Days::new(1)),
        "tomorrow" => today.succ_opt(),
        // The year must be whole, since 03/02/26 is another day in each country.
        _ if !text.bytes().take(4).all(|byte| byte.is_ascii_digit()) => None,
        _ if text.len() == 8 && text.parse::<u32>().is_ok() => {
            NaiveDate::parse_from_str(text, "%Y%m%d").ok()
        }
        _ => text.replace('/', "-").parse().ok(),
    };
    let with_time = |(date, time): (&str, &str)| Some(day(date)?.and_time(time_of_day(time)?));
    (day(text).map(|day| day.and_time(NaiveTime::MIN)))
        .or_else(|| text.split_once(' ').or(text.rsplit_once('t')).and_then(with_time))
        .or_else(|| Some(today.and_time(time_of_day(text)?)))
        // As pmlogger names an archive.
        .or_else(|| NaiveDateTime::parse_from_str(text, "%Y%m%d.%H.%M").ok())
}

#[cfg(test)]
mod tests {
    use chrono::TimeZone;

    use super::*;

    fn local(day: u32, hour: u32, minute: u32) -> DateTime<Local> {
        Local.with_ymd_and_hms(2026, 1, day, hour, minute, 0).unwrap()
    }

    #[test]
    fn reads_dates_times_and_ages() {
        let now = local(20, 12, 0);
        for (text, expected) in [
            ("now", now),
            ("midnight", local(20, 0, 0)),
            ("Yesterday", local(19, 0, 0)),
            ("yesterday 08:15", local(19, 8, 15)),
            ("9:30", local(20, 9, 30)),
            ("2026-01-02", local(2, 0, 0)),
            ("2026-1-2", local(2, 0, 0)),
            ("2026/01/02", local(2, 0, 0)),
            ("20260102", local(2, 0, 0)),
            ("20260102.03.04", local(2, 3, 4)),
            ("2026-01-02T03:04:00", local(2, 3, 4)),
            ("2:30PM", local(20, 14, 30)),
            ("yesterday noon", local(19, 12, 0)),
            ("tomorrow", local(21, 0, 0)),
            ("now-3600", local(20, 11, 0)),
            ("24H", local(19, 12, 0)),
            ("48:00:00", local(18, 12, 0)),
            ("1.5h", local(20, 10, 30)),
            ("7d", local(13, 12, 0)),
            ("7D", local(13, 12, 0)),
            ("now-7days", local(13, 12, 0)),
            ("1-02:30:00", local(19, 9, 30)),
            ("-90min", local(20, 10, 30)),
            ("1 week ago", local(13, 12, 0)),
        ] {
            assert_eq!(parse_at(text, now), Ok(expected.timestamp() as f64), "{text}");
        }
        for text in [
            "1970-01-01T02:00:00+01:00",
            "1970-01-01T01:00:00.000Z",
            "1970-01-01T01:00Z",
            "1970-01-01 02:00:00 +01:00",
            "1970-01-01 02:00:00+01:00",
            "@3600",
        ] {
            assert_eq!(parse_at(text, now), Ok(3600.0), "{text}");
        }
        assert_eq!(parse_at("1798200000.5", now), Ok(1798200000.5));
        assert_eq!(parse_at("0", now), Ok(0.0));
    }

    #[test]
    fn refuses_what_it_would_have_to_guess() {
        for (texts, cause) in [
            (&["", "soon", "2026-02-30", "20260230", "25:00", "nan", "-5", "1e30"][..], "such as"),
            (&["2026-03", "now+1h", "nowhere"], "such as"),
            (&["7", "0302", "2026"], "a number alone"),
            (&["10M", "now-10M"], "minutes or months"),
            (
                &["03/02/26", "03/02", "03.02.26", "26-03-02", "03-02", "03/02-14:30:00"],
                "order of day",
            ),
            (&["24:00:00"], "midnight or an age"),
        ] {
            for text in texts {
                let error = parse_at(text, local(20, 12, 0)).unwrap_err();
                assert!(error.contains(cause), "{text}: {error}");
            }
        }
    }
}
