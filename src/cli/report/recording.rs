//! Picks the recording to report, of those in a robot's archives.

use std::num::NonZero;
use std::str::FromStr;

use crate::report::Settings;
use crate::report::judge::{self, Assessment};
use crate::report::run::Run;
use crate::report::show::{Figures, ListedRecording, Single};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RecordingChoice {
    Number(NonZero<usize>),
    /// Their sum.
    All,
}

impl FromStr for RecordingChoice {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.eq_ignore_ascii_case("all") {
            true => Ok(Self::All),
            false => text.parse().map(Self::Number).map_err(|_| "expected a number from 1, or all"),
        }
    }
}

/// `runs` are from the first to the last.
pub fn pick(
    mut runs: Vec<Run>,
    choice: Option<RecordingChoice>,
    settings: &Settings,
) -> Result<Single, String> {
    let count = runs.len();
    let last = count
        .checked_sub(1)
        .ok_or("the archives hold no sample of hwperf's metrics in that time")?;
    let place = match choice {
        Some(RecordingChoice::Number(number)) if number.get() > count => {
            return Err(format!("there is no recording {number}: the archives have {count}"));
        }
        Some(RecordingChoice::Number(number)) => number.get() - 1,
        // One with a single sample has nothing to report.
        _ => runs.iter().rposition(|run| run.span.seconds() > 0.0).unwrap_or(last),
    };
    let list = |(index, run): (usize, &Run)| ListedRecording {
        number: index + 1,
        span: run.span,
        codes: judge::summarise(run, settings).findings.into_iter().map(|it| it.code).collect(),
        is_reported: index == place,
    };
    let (mut recordings, mut notes) = (Vec::new(), Vec::new());
    if count > 1 {
        recordings.extend(runs.iter().enumerate().map(list));
        notes.push(format!(
            "Recording {} of {count}; --recording chooses another, or all.",
            place + 1
        ));
    }
    let figures = Figures::Archived(Box::new(Assessment::of(runs.swap_remove(place), settings)));
    Ok(Single { figures, runs: Vec::new(), recordings, notes, most_rows: None })
}
