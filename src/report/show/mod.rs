//! A report as text, as JSON, as CSV or as a page.
//!
//! `compose` puts it into the words and tables of a `document`, which `terminal` and `page` lay out.

mod board;
mod charts;
mod compose;
pub mod csv;
mod document;
mod figures;
pub mod json;
pub mod page;
mod parts;
mod ranking;
mod summary;
pub mod terminal;

use serde::Serialize;

use super::judge::{Assessment, Summary};
use super::rank::Ranking;
use super::read::ArchiveFault;
use super::series::TimeSpan;
use super::words::{counted, some_of};

pub struct Report {
    pub content: ReportContent,
    pub gaps: Gaps,
}

/// What the archives and saved rankings lack, whichever jobs ran.
#[derive(Default)]
pub struct Gaps {
    pub faults: Vec<ArchiveFault>,
    /// Nodes with archives, but none of the time that is reported.
    pub nodes_not_logged: Vec<String>,
    /// A sentence each. A single job has its own instead.
    pub caveats: Vec<String>,
}

impl Gaps {
    /// With up to `most` of the caveats, and as many of the faults.
    pub fn sentences(&self, most: usize) -> Vec<String> {
        let mut sentences = Vec::new();
        if !self.nodes_not_logged.is_empty() {
            let nodes = some_of(&self.nodes_not_logged);
            sentences.push(format!("Nothing of this time is archived for {nodes}."));
        }
        let faults =
            Vec::from_iter(self.faults.iter().map(|it| format!("Not read in full: {it}.")));
        for (all, noun) in [(&self.caveats, "more caveat"), (&faults, "more fault")] {
            sentences.extend(all.iter().take(most).cloned());
            if let more @ 1.. = all.len().saturating_sub(most) {
                sentences.push(format!("--json names {}.", counted(more, noun)));
            }
        }
        sentences
    }
}

pub enum ReportContent {
    Single(Box<Single>),
    Ranking {
        ranking: Box<Ranking>,
        /// How many rows of each table the text and the page show.
        shown: usize,
        /// The array whose tasks these are. They are then not folded.
        array: Option<String>,
    },
}

/// Of a job, or of all that the nodes did.
pub struct Single {
    pub figures: Figures,
    /// Each of the job's runs, this one too.
    pub runs: Vec<TimeSpan>,
    /// Each of a robot's recordings, this one too, if there are several.
    pub recordings: Vec<ListedRecording>,
    /// How it differs from what the user may have meant, a sentence each.
    pub notes: Vec<String>,
    /// How many rows of each table the text and the page show, if not all.
    pub most_rows: Option<usize>,
}

#[derive(Serialize)]
pub struct ListedRecording {
    /// From 1.
    pub number: usize,
    #[serde(flatten)]
    pub span: TimeSpan,
    /// Those of its findings.
    pub codes: Vec<String>,
    #[serde(rename = "reported")]
    pub is_reported: bool,
}

pub enum Figures {
    Archived(Box<Assessment>),
    Saved(Box<Summary>),
}

impl Single {
    pub fn summary(&self) -> &Summary {
        match &self.figures {
            Figures::Archived(assessment) => &assessment.summary,
            Figures::Saved(summary) => summary,
        }
    }

    /// A saved ranking has nothing of each node, and no charts.
    pub fn assessment(&self) -> Option<&Assessment> {
        match &self.figures {
            Figures::Archived(assessment) => Some(assessment),
            Figures::Saved(_) => None,
        }
    }

    pub fn span(&self) -> TimeSpan {
        let of_job = self.summary().job.as_ref().map(|job| job.span());
        of_job.or(self.assessment().map(|assessment| assessment.run.span)).unwrap_or_default()
    }
}
