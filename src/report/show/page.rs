//! A document and its charts as one HTML file, with no script and nothing to fetch.

use std::collections::BTreeSet;

use askama::Template;

use super::charts::chart::Chart;
use super::charts::scatter::{self, Scatter};
use super::charts::{contents, frame};
use super::document::{Document, ReportRow, ReportTable};
use super::{Report, ReportContent, compose};
use crate::report::words;

/// Of a table above the charts. The others are folded away.
const MOST_OPEN_ROWS: usize = 20;

/// Headings of columns, and what they mean.
const TERMS: [(&str, &str); 11] = [
    ("IPC", "instructions that a core finished in a cycle; well under 1, it mostly waits"),
    ("resident", "the program's own memory, without the files that the kernel caches for it"),
    (
        "retiring",
        "the share of a core's capacity that did useful work. The back end waits for data or for \
         arithmetic, and the front end for instructions",
    ),
    ("Covered", "the share of the time for which the counters measured"),
    ("SM", "the share of a GPU's multiprocessors at work, where Busy needs only one of them"),
    ("Tensor", "the share of the time in which the tensor cores worked"),
    ("DRAM", "the share of the time in which the GPU's memory was read or written"),
    ("Capped", "the share of the time in which the power limit held the clock down"),
    ("Longest", "the longest single kernel, graph or span"),
    ("Unused", "hours granted and not used"),
    ("Wasted", "the hours of those to its left that findings count as lost"),
];

/// The template escapes every value.
#[derive(Template)]
#[template(path = "report.html")]
struct ReportPage<'a> {
    document: &'a Document,
    /// The nodes and GPUs that findings name.
    named: BTreeSet<&'a str>,
    charts: Vec<Chart>,
    scatter: Option<Scatter>,
    /// The time axis's own unit.
    zone: String,
}

pub fn html(report: &Report) -> askama::Result<String> {
    let assessment = match &report.content {
        ReportContent::Single(single) => single.assessment(),
        ReportContent::Ranking { .. } => None,
    };
    let run = assessment.map(|assessment| &assessment.run);
    let findings = assessment.into_iter().flat_map(|assessment| &assessment.summary.findings);
    let named = findings.flat_map(|finding| &finding.places).map(String::as_str).collect();
    let page = ReportPage {
        document: &compose::document(report),
        charts: run.map(|run| contents::charts(run, &named)).unwrap_or_default(),
        scatter: run.and_then(scatter::scatter),
        zone: run.map(|run| words::time(run.span.start, "UTC%:z")).unwrap_or_default(),
        named,
    };
    page.render()
}

impl ReportPage<'_> {
    fn is_named(&self, row: &ReportRow) -> bool {
        self.named.contains(&*row.place)
    }

    /// The rows that are shown, and those that are folded away. The first have all that stand out,
    /// as far as they fit.
    fn split<'t>(&self, table: &'t ReportTable) -> [Vec<&'t ReportRow>; 2] {
        let mut rows = Vec::from_iter(table.rows.iter().enumerate());
        rows.sort_by_key(|(_, row)| (!row.is_outlier, !self.is_named(row)));
        let open = if self.charts.is_empty() { rows.len() } else { rows.len().min(MOST_OPEN_ROWS) };
        let folded = rows.split_off(open);
        [rows, folded].map(|mut rows| {
            rows.sort_by_key(|(index, _)| *index);
            rows.into_iter().map(|(_, row)| row).collect()
        })
    }

    /// Those that head a column or stand in a total.
    fn terms(&self) -> Vec<(&str, &str)> {
        let Document { tables, totals, .. } = self.document;
        let headings = tables.iter().flat_map(|table| &table.columns).map(|column| column.heading);
        let figures = totals.iter().flat_map(|line| line.details.iter().chain([&line.figure]));
        let used = BTreeSet::from_iter(headings.chain(figures.flat_map(|text| text.split(' '))));
        TERMS.into_iter().filter(|(term, _)| used.contains(term)).collect()
    }

    /// The class and the meaning of each shape that some chart has.
    fn legend(&self) -> Vec<(&str, &str)> {
        let bands = || self.charts.iter().filter_map(|chart| chart.band.as_ref());
        let maps = || self.charts.iter().filter_map(|chart| chart.map.as_ref());
        let has_medians = self.charts.iter().any(|it| it.band.is_some() && it.map.is_some());
        let mut locks = bands().map(|band| &band.locked).chain(maps().map(|map| &map.locked));
        let entries = [
            (has_medians, "median", "median"),
            (has_medians || bands().any(|band| band.has_spread), "range", "least to most"),
            (bands().any(|band| band.limit.is_some()), "limit", "limit"),
            (locks.any(|path| !path.is_empty()), "locked", "a user had the counters"),
            (maps().any(|map| !map.unmeasured.is_empty()), "unmeasured", "not measured"),
            (maps().any(|map| !map.marks.is_empty()), "named", "named by a finding"),
        ];
        entries.into_iter().filter(|entry| entry.0).map(|(_, class, text)| (class, text)).collect()
    }
}
