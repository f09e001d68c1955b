//! Makes the document of a report, with what could not be read, and with all its text printable.

use super::document::Document;
use super::{Report, ReportContent, ranking, summary};
use crate::text::printable;

/// Of the faults, and of the caveats about the archives. A year of rankings may have hundreds.
const GAPS_SHOWN: usize = 6;

pub fn document(report: &Report) -> Document {
    let mut document = match &report.content {
        ReportContent::Single(single) => {
            summary::document(single, !report.gaps.nodes_not_logged.is_empty())
        }
        ReportContent::Ranking { ranking, shown, array } => {
            ranking::document(ranking, *shown, array.as_deref())
        }
    };
    document.trust.extend(report.gaps.sentences(GAPS_SHOWN));
    let findings = document.findings.iter_mut().flat_map(|group| &mut group.findings);
    let texts = findings.flat_map(|finding| [&mut finding.text, &mut finding.remedy]);
    let verdict = document.verdict.iter_mut().flat_map(|it| [&mut it.code, &mut it.text]);
    let totals = document
        .totals
        .iter_mut()
        .flat_map(|line| line.details.iter_mut().chain([&mut line.figure]));
    let lines = document.identity.iter_mut().chain(&mut document.notes).chain(&mut document.trust);
    for text in texts.chain(verdict).chain(totals).chain(lines).chain([&mut document.title]) {
        *text = printable(text).into();
    }
    document
}
