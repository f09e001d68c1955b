//! Makes the document of a report, with what could not be read, and with all its text printable.

use super::document::Document;
use super::{Report, ReportContent, ranking, summary};
use crate::report::words::{counted, some_of};
use crate::text::printable;

const FAULTS_SHOWN: usize = 5;

pub fn document(report: &Report) -> Document {
    let mut document = match &report.content {
        ReportContent::Single { assessment, runs } => summary::document(assessment, runs),
        ReportContent::Ranking { jobs, users, shown } => ranking::document(jobs, users, *shown),
    };
    if !report.nodes_not_logged.is_empty() {
        let nodes = some_of(&report.nodes_not_logged);
        document.trust.push(format!("Nothing of this time is archived for {nodes}."));
    }
    let faults = report.faults.iter().take(FAULTS_SHOWN);
    document.trust.extend(faults.map(|fault| format!("Not read in full: {fault}")));
    if let more @ 1.. = report.faults.len().saturating_sub(FAULTS_SHOWN) {
        document.trust.push(format!("--json names {}.", counted(more, "more fault")));
    }
    let findings = document.findings.iter_mut().flat_map(|group| &mut group.findings);
    let texts = findings.flat_map(|finding| [&mut finding.text, &mut finding.remedy]);
    let totals = document
        .totals
        .iter_mut()
        .flat_map(|line| line.details.iter_mut().chain([&mut line.figure]));
    let lines = document.identity.iter_mut().chain(&mut document.trust);
    for text in texts.chain(totals).chain(lines).chain([&mut document.title]) {
        *text = printable(text).into();
    }
    document
}
