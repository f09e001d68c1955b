//! Times as people write them on a command line.

use std::sync::LazyLock;

use chrono::{DateTime, Days, Local, NaiveDate, NaiveDateTime, NaiveTime, TimeDelta};

/// One moment for the whole command, so that `--since 7d --until 7d` is an empty period.
pub static NOW: LazyLock<DateTime<Local>> = LazyLock::new(Local::now);
/// A smaller number is more likely a year, a day or a count of days than a time before 2001.
const LEAST_SECONDS: f64 = 1e9;

/// In seconds since 1970.
pub fn parse(text: &str) -> Result<f64, String> {
    let forms =
        "2026-03-01, \"2026-03-01 14:30\", 14:30, yesterday, 7d, 90min or @SECONDS since 1970";
    parse_at(text.trim(), *NOW).ok_or_else(|| format!("expected a time such as {forms}"))
}

pub fn seconds<Zone: chrono::TimeZone>(time: DateTime<Zone>) -> f64 {
    time.timestamp_millis() as f64 / 1e3
}

/// A time that summer time skips, as it does midnight in some countries, is the one after the gap.
pub fn local(time: NaiveDateTime) -> Option<f64> {
    let at = |time: NaiveDateTime| time.and_local_timezone(Local).earliest();
    at(time).or_else(|| at(time.checked_add_signed(TimeDelta::hours(1))?)).map(seconds)
}

fn parse_at(text: &str, now: DateTime<Local>) -> Option<f64> {
    if let Some(time) = wall_clock(&text.to_lowercase(), now.date_naive()) {
        return local(time);
    }
    if let Ok(since_1970) = text.trim_start_matches('@').parse::<f64>() {
        let is_meant = text.starts_with('@') || since_1970 == 0.0 || since_1970 >= LEAST_SECONDS;
        return (is_meant && (0.0..1e11).contains(&since_1970)).then_some(since_1970);
    }
    let with_offset = ["%FT%T%.f%#z", "%F %T%.f %#z", "%FT%R%#z", "%F %R %#z"];
    let time = with_offset.iter().find_map(|form| DateTime::parse_from_str(text, form).ok());
    time.map(seconds).or_else(|| Some(seconds(now) - age(text)?))
}

/// In seconds. Besides `7d`, it takes sacct's `now-7days` and Slurm's `7-00:00:00`.
fn age(text: &str) -> Option<f64> {
    // `10M` would be ten months to some people and ten minutes to others.
    if text.split(|c: char| !c.is_alphabetic()).any(|unit| unit == "M") {
        return None;
    }
    let text = if text.eq_ignore_ascii_case("now") { "0s".into() } else { text.to_lowercase() };
    let text = text.trim_start_matches("now").trim_start_matches('-').trim_end_matches("ago");
    if let Some((days, time)) = text.split_once('-') {
        let time = time.parse::<NaiveTime>().ok()? - NaiveTime::MIN;
        return Some(f64::from(days.parse::<u16>().ok()?) * 86400.0 + time.as_seconds_f64());
    }
    humantime::parse_duration(text.trim()).ok().map(|age| age.as_secs_f64())
}

fn wall_clock(text: &str, today: NaiveDate) -> Option<NaiveDateTime> {
    let day = |text: &str| match text {
        "today" | "midnight" => Some(today),
        "yesterday" => today.checked_sub_days(Days::new(1)),
        // The year must be whole, since 03/02/26 is another day in each country.
        _ if !text.bytes().take(4).all(|byte| byte.is_ascii_digit()) => None,
        _ if text.len() == 8 && text.parse::<u32>().is_ok() => {
            NaiveDate::parse_from_str(text, "%Y%m%d").ok()
        }
        _ => text.replace('/', "-").parse().ok(),
    };
    let with_time = |(date, time): (&str, &str)| Some(day(date)?.and_time(time.parse().ok()?));
    (day(text).map(|day| day.and_time(NaiveTime::MIN)))
        .or_else(|| text.split_once(' ').or(text.rsplit_once('t')).and_then(with_time))
        .or_else(|| Some(today.and_time(text.parse().ok()?)))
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
            ("7d", local(13, 12, 0)),
            ("7D", local(13, 12, 0)),
            ("now-7days", local(13, 12, 0)),
            ("1-02:30:00", local(19, 9, 30)),
            ("-90min", local(20, 10, 30)),
            ("1 week ago", local(13, 12, 0)),
        ] {
            assert_eq!(parse_at(text, now), Some(expected.timestamp() as f64), "{text}");
        }
        for text in [
            "1970-01-01T02:00:00+01:00",
            "1970-01-01T01:00:00.000Z",
            "1970-01-01T01:00Z",
            "1970-01-01 02:00:00 +01:00",
            "1970-01-01 02:00:00+01:00",
            "@3600",
        ] {
            assert_eq!(parse_at(text, now), Some(3600.0), "{text}");
        }
        assert_eq!(parse_at("1798200000.5", now), Some(1798200000.5));
        assert_eq!(parse_at("0", now), Some(0.0));
    }

    #[test]
    fn refuses_what_it_would_have_to_guess() {
        let wrong = ["", "soon", "2026-02-30", "20260230", "25:00", "nan", "-5", "1e30"];
        for text in wrong.into_iter().chain(["7", "0302", "2026", "10M", "03/02/26", "26-03-02"]) {
            assert_eq!(parse_at(text, local(20, 12, 0)), None, "{text}");
        }
    }
}
