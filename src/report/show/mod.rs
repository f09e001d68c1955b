//! A report as text, as JSON or as a page.
//!
//! `compose` puts it into the words and tables of a `document`, which `terminal` and `page` lay out.

mod axis;
mod chart;
mod compose;
mod document;
mod figures;
pub mod json;
pub mod page;
mod parts;
mod ranking;
mod scatter;
mod summary;
pub mod terminal;

use super::judge::{Assessment, UserWaste};
use super::read::ArchiveFault;
use super::series::TimeSpan;

pub struct Report {
    pub content: ReportContent,
    pub faults: Vec<ArchiveFault>,
    /// Nodes with archives, but none of the time that is reported.
    pub nodes_not_logged: Vec<String>,
}

pub enum ReportContent {
    /// Of a job, or of all that the archives hold.
    Single {
        assessment: Box<Assessment>,
        /// Each of the job's runs, this one too.
        runs: Vec<TimeSpan>,
    },
    Ranking {
        jobs: Vec<Assessment>,
        users: Vec<UserWaste>,
        /// How many of each the text and the page show.
        shown: usize,
    },
}
