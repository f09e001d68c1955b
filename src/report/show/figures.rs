//! Figures and times as the documents and their tables show them.

use crate::report::series::TimeSpan;
use crate::report::words::{self, number, scaled};

pub fn percentage(percent: f64) -> String {
    words::percent(percent / 100.0)
}

pub fn bytes(bytes: f64) -> String {
    scaled(bytes, "B")
}

pub fn hours(seconds: f64) -> String {
    number(seconds / 3600.0)
}

/// Such as `1.98 GPU-hours and 12.0 core-hours`, of those that are known.
pub fn resource_hours([cores, gpus]: [Option<f64>; 2]) -> Option<String> {
    let known = [(gpus, "GPU-hours"), (cores, "core-hours")].into_iter();
    let each = known.filter_map(|(seconds, unit)| Some(format!("{} {unit}", hours(seconds?))));
    each.reduce(|a, b| format!("{a} and {b}"))
}

/// The start has its own offset from UTC if summer time began or ended in between.
pub fn period(span: TimeSpan) -> String {
    let is_same = |pattern| words::time(span.start, pattern) == words::time(span.end, pattern);
    let start = words::time(span.start, if is_same("%:z") { "%F %T" } else { "%F %T %:z" });
    let end = words::time(span.end, if is_same("%F") { "%T %:z" } else { "%F %T %:z" });
    format!("{start} to {end}")
}
