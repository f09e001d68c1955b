//! A document and its charts as one HTML file, with no script and nothing to fetch.

use askama::Template;

use super::charts::chart::{self, Chart};
use super::charts::scatter::{self, Scatter};
use super::document::Document;
use super::{Report, ReportContent, compose};
use crate::report::words;

/// The template escapes every value.
#[derive(Template)]
#[template(path = "report.html")]
struct ReportPage {
    document: Document,
    charts: Vec<Chart>,
    scatter: Option<Scatter>,
    /// The time axis's own unit.
    zone: String,
}

pub fn html(report: &Report) -> askama::Result<String> {
    let run = match &report.content {
        ReportContent::Single(single) => single.assessment().map(|assessment| &assessment.run),
        ReportContent::Ranking { .. } => None,
    };
    let page = ReportPage {
        document: compose::document(report),
        charts: run.map(chart::charts).unwrap_or_default(),
        scatter: run.and_then(scatter::scatter),
        zone: run.map(|run| words::time(run.span.start, "UTC%:z")).unwrap_or_default(),
    };
    page.render()
}
