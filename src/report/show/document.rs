//! A report in words and tables. All of its text is printable.

use crate::report::judge::Outlier;
use crate::text::{printable, shorten};

/// Stands for what was not measured.
pub const UNKNOWN: &str = "-";
const LONGEST_CELL: usize = 60;

#[derive(Default)]
pub struct Document {
    pub title: String,
    /// Who, where and when.
    pub identity: Vec<String>,
    /// Such as ` on 1 of 4 nodes`, or empty if the figures are of the whole.
    pub part: String,
    /// What the reader should know before the figures.
    pub notes: Vec<String>,
    pub findings: Vec<FindingGroup>,
    /// What limited the job, if the measurements single that out.
    pub verdict: Option<ShownVerdict>,
    pub totals: Vec<TotalLine>,
    pub trust: Vec<String>,
    pub tables: Vec<ReportTable>,
}

pub struct FindingGroup {
    pub heading: String,
    pub is_machine: bool,
    pub findings: Vec<ShownFinding>,
}

pub struct ShownFinding {
    pub code: String,
    pub text: String,
    pub remedy: String,
    /// Empty if nothing countable was wasted.
    pub waste: String,
}

pub struct ShownVerdict {
    pub code: String,
    pub text: String,
}

pub struct TotalLine {
    pub label: &'static str,
    pub figure: String,
    pub details: Vec<String>,
}

pub struct ReportTable {
    pub title: String,
    /// Names the outlier, or explains the columns.
    pub note: Option<String>,
    pub columns: Vec<ReportColumn>,
    pub rows: Vec<ReportRow>,
}

#[derive(Clone, Copy)]
pub struct ReportColumn {
    pub heading: &'static str,
    pub is_text: bool,
    /// A terminal that is too narrow for the table leaves it out.
    pub is_optional: bool,
}

pub struct ReportRow {
    /// The node or GPU that it is about, as findings name it.
    pub place: String,
    pub is_outlier: bool,
    pub cells: Vec<ReportCell>,
}

#[derive(Clone)]
pub struct ReportCell {
    pub column: ReportColumn,
    pub text: String,
    /// The length of a bar to draw under it, in percent.
    pub bar: Option<u8>,
}

impl ReportCell {
    pub fn text(heading: &'static str, text: &str) -> Self {
        let text = printable(&shorten(text, LONGEST_CELL)).into();
        Self {
            column: ReportColumn { heading, is_text: true, is_optional: false },
            text,
            bar: None,
        }
    }

    pub fn figure(
        heading: &'static str,
        value: Option<f64>,
        words: impl Fn(f64) -> String,
    ) -> Self {
        let text = value.map_or(UNKNOWN.into(), words);
        Self {
            column: ReportColumn { heading, is_text: false, is_optional: false },
            text,
            bar: None,
        }
    }

    pub fn optional(self) -> Self {
        Self { column: ReportColumn { is_optional: true, ..self.column }, ..self }
    }

    pub fn with_bar(self, share: Option<f64>) -> Self {
        Self { bar: share.map(|share| (share * 100.0).clamp(0.0, 100.0).round() as u8), ..self }
    }
}

impl ReportTable {
    /// Each row has the place that it is about, and the same columns. Those that are unknown in
    /// every row are left out.
    pub fn new(
        title: &str,
        outlier: Option<&Outlier>,
        rows: Vec<(String, Vec<ReportCell>)>,
    ) -> Option<Self> {
        let columns = rows.first()?.1.iter().map(|cell| cell.column).enumerate();
        let is_known = |index: usize| rows.iter().any(|(_, cells)| cells[index].text != UNKNOWN);
        let (kept, columns): (Vec<_>, Vec<_>) =
            columns.filter(|&(index, _)| is_known(index)).unzip();
        let row = |(place, cells): &(String, Vec<ReportCell>)| ReportRow {
            place: place.clone(),
            is_outlier: outlier.is_some_and(|outlier| outlier.place == *place),
            cells: kept.iter().map(|&index| cells[index].clone()).collect(),
        };
        Some(Self {
            title: printable(title).into(),
            note: outlier.map(|outlier| printable(&outlier.text).into()),
            columns,
            rows: rows.iter().map(row).collect(),
        })
    }

    /// Keeps up to `most` rows in their order: first of all the outlier and those at `places`.
    pub fn shorten(&mut self, most: usize, places: &[&String]) {
        if self.rows.len() <= most {
            return;
        }
        self.title += &format!(": {most} of {}", self.rows.len());
        let mut rows = Vec::from_iter(std::mem::take(&mut self.rows).into_iter().enumerate());
        rows.sort_by_cached_key(|(_, row)| (!row.is_outlier, !places.contains(&&row.place)));
        rows.truncate(most);
        rows.sort_by_key(|&(index, _)| index);
        self.rows = rows.into_iter().map(|(_, row)| row).collect();
    }
}
