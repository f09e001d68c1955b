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

pub fn period(span: TimeSpan) -> String {
    let is_one_day = words::time(span.start, "%F") == words::time(span.end, "%F");
    let end = words::time(span.end, if is_one_day { "%T %:z" } else { "%F %T %:z" });
    format!("{} to {end}", words::time(span.start, "%F %T"))
}
