//! Numbers, times and lists as people read them.

use chrono::{DateTime, Local};

/// Three significant digits, or all before the point.
pub fn number(value: f64) -> String {
    let decimals = match value.abs() {
        0.0 => 0,
        size => (2 - (size * 1.0005).log10().floor() as i32).clamp(0, 3),
    };
    format!("{value:.*}", decimals as usize)
}

/// The divisor and the prefix that suit a value. Sizes take powers of 1024.
pub fn prefix(value: f64, unit: &str) -> (f64, &'static str) {
    let (step, prefixes): (f64, &[&str]) = match unit {
        "B" => (1024.0, &["", "Ki", "Mi", "Gi", "Ti", "Pi"]),
        _ => (1e3, &["", "k", "M", "G", "T", "P", "E"]),
    };
    let power = (0..prefixes.len()).rfind(|&power| value >= step.powi(power as i32)).unwrap_or(0);
    (step.powi(power as i32), prefixes[power])
}

pub fn scaled(value: f64, unit: &str) -> String {
    let (divisor, prefix) = prefix(value, unit);
    format!("{} {prefix}{unit}", number(value / divisor))
}

/// Whole up to a million.
pub fn count(value: f64) -> String {
    if value < 1e6 { format!("{value:.0}") } else { scaled(value, "") }
}

/// Always in watt-hours, so that any two can be compared.
pub fn energy(joules: f64) -> String {
    match joules / 3600.0 {
        watt_hours @ ..1.0 => format!("{} mWh", number(watt_hours * 1e3)),
        watt_hours => scaled(watt_hours, "Wh"),
    }
}

/// Near 0 and 100 it has a decimal, so that a little is not shown as nothing, nor most as all.
pub fn percent(share: f64) -> String {
    match share * 100.0 {
        near if (0.05..9.95).contains(&near) || (99.5..99.95).contains(&near) => {
            format!("{near:.1}%")
        }
        other => format!("{other:.0}%"),
    }
}

pub fn duration(seconds: f64) -> String {
    let whole = seconds.round() as u64;
    match whole {
        _ if 0.0 < seconds && seconds < 1.0 => format!("{}ms", number(seconds * 1e3)),
        0..10 => format!("{}s", number(seconds)),
        10..60 => format!("{whole}s"),
        60..3600 => format!("{}m{:02}s", whole / 60, whole % 60),
        360_000.. => format!("{}h", (whole + 1800) / 3600),
        _ => format!("{}h{:02}m", (whole + 30) / 3600, (whole + 30) / 60 % 60),
    }
}

/// In the local time zone, by a pattern of strftime(3).
pub fn time(seconds: f64, pattern: &str) -> String {
    let time = DateTime::from_timestamp(seconds.floor() as i64, 0).unwrap_or_default();
    time.with_timezone(&Local).format(pattern).to_string()
}

pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// The first few, and how many more there are.
pub fn some_of(items: &[impl AsRef<str>]) -> String {
    const SHOWN: usize = 3;
    crate::text::first_few(items, SHOWN)
}

/// Sorts node2 before node10.
pub fn natural_key(name: &str) -> Vec<(usize, Vec<u8>)> {
    let runs = name.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
    runs.map(|run| (if run[0].is_ascii_digit() { run.len() } else { 0 }, run.to_vec())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_have_three_digits_and_their_prefix() {
        assert_eq!(
            [0.0, 0.0123, 1.5, 99.97, 1234.5].map(number),
            ["0", "0.012", "1.50", "100", "1234"]
        );
        assert_eq!(scaled(2.7e13, "FLOP"), "27.0 TFLOP");
        assert_eq!(scaled(1073741824.0, "B"), "1.00 GiB");
        assert_eq!([2280.0, 4560.0, 7.2e6].map(energy), ["633 mWh", "1.27 Wh", "2.00 kWh"]);
        assert_eq!(
            [0.0, 0.004, 0.5, 0.997, 1.0].map(percent),
            ["0%", "0.4%", "50%", "99.7%", "100%"]
        );
        assert_eq!([3.0, 59.7, 340.0, 7199.0].map(duration), ["3.00s", "1m00s", "5m40s", "2h00m"]);
    }
}
