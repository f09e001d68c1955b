//! A document as lines of text.

use super::document::ReportTable;
use super::{Report, compose};
use crate::text::wrap;

const LABEL_WIDTH: usize = 10;

pub fn lines(report: &Report, width: usize) -> Vec<String> {
    let document = compose::document(report);
    let mut lines = vec![document.title];
    lines.extend(document.identity.iter().flat_map(|line| hanging("", line, width)));
    for note in &document.notes {
        lines.push(String::new());
        lines.extend(hanging("", note, width));
    }
    for group in &document.findings {
        let none = if group.findings.is_empty() { ": none" } else { "" };
        lines.extend([String::new(), format!("{}{none}", group.heading)]);
        for finding in &group.findings {
            let waste = if finding.waste.is_empty() { "" } else { " wasted." };
            let text = format!("{} {}{waste} {}", finding.text, finding.waste, finding.remedy);
            lines.extend(hanging("  * ", &text, width));
        }
    }
    if let Some(verdict) = &document.verdict {
        lines.push(String::new());
        lines.extend(hanging("", &verdict.text, width));
    }
    if !document.totals.is_empty() || !document.trust.is_empty() {
        lines.push(String::new());
    }
    for total in &document.totals {
        let text = [std::slice::from_ref(&total.figure), &total.details].concat().join(", ");
        lines.extend(hanging(&format!("{:LABEL_WIDTH$}", total.label), &text, width));
    }
    lines.extend(hanging(&format!("{:LABEL_WIDTH$}", "Trust"), &document.trust.join(" "), width));
    for table in &document.tables {
        lines.extend([String::new(), table.title.clone()]);
        lines.extend(table_lines(table, width));
        lines.extend(table.note.iter().flat_map(|note| hanging("  ", note, width)));
    }
    lines
}

/// The text after `first`, with its further lines indented as far.
fn hanging(first: &str, text: &str, width: usize) -> Vec<String> {
    let lines = wrap(text, width.saturating_sub(first.len())).into_iter().enumerate();
    lines
        .map(|(index, line)| {
            format!("{:1$}{line}", if index == 0 { first } else { "" }, first.len())
        })
        .collect()
}

fn table_lines(table: &ReportTable, most_width: usize) -> Vec<String> {
    let headings = (false, table.columns.iter().map(|column| column.heading).collect());
    let rows = table
        .rows
        .iter()
        .map(|row| (row.is_outlier, row.cells.iter().map(|cell| &*cell.text).collect()));
    let rows: Vec<(bool, Vec<&str>)> = [headings].into_iter().chain(rows).collect();
    let width =
        |index: usize| rows.iter().map(|row| row.1[index].chars().count()).max().unwrap_or(0);
    let widths: Vec<_> = (0..table.columns.len()).map(width).collect();
    let mut shown = Vec::from_iter(0..widths.len());
    while shown.iter().map(|&index| widths[index] + 2).sum::<usize>() > most_width
        && let Some(last) = shown.iter().rposition(|&index| table.columns[index].is_optional)
    {
        shown.remove(last);
    }
    let line = |(is_outlier, cells): &(bool, Vec<&str>)| {
        let cells = shown.iter().map(|&index| match (cells[index], widths[index]) {
            (text, width) if table.columns[index].is_text => format!("{text:width$}"),
            (text, width) => format!("{text:>width$}"),
        });
        format!("{} {}", if *is_outlier { '>' } else { ' ' }, cells.collect::<Vec<_>>().join("  "))
    };
    rows.iter().map(line).collect()
}
