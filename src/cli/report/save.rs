//! `--save`: keeps a ranking of each day, so that jobs outlive the archives.

use std::error::Error;
use std::fs::{self, File, Permissions};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use chrono::{DateTime, Local, NaiveDate, NaiveTime};

use super::inputs::{Inputs, JobFilter};
use super::when;
use crate::cli::output::file::check_replaceable;
use crate::cli::output::{print_error, print_lines};
use crate::os::fs::about;
use crate::report::read::{Query, Subject};
use crate::report::saved::SavedRanking;
use crate::report::show::{Report, ReportContent, json};
use crate::report::words::counted;
use crate::report::{Settings, TimeSpan};

const DAY_SECONDS: f64 = 86400.0;
/// How far before their last record the archives are searched, unless `--since` says otherwise. A
/// node that booted without a clock leaves an archive of 1970.
const LONGEST_CATCH_UP_SECONDS: f64 = 366.0 * DAY_SECONDS;

/// Saves each day that is over, that the archives reach, and that `directory` lacks.
pub fn save_days(
    directory: &Path,
    paths: &[PathBuf],
    asked: TimeSpan,
    settings: &Settings,
) -> Result<(), Box<dyn Error>> {
    let query = |window| Query {
        subject: Subject::AllJobs,
        window,
        has_charts: false,
        splits_recordings: false,
        nodes: Vec::new(),
    };
    let archived = Inputs::read(paths, &query(TimeSpan::default()))?.archived.span();
    let archived = archived.ok_or("there is no PCP archive to save rankings of")?;
    fs::create_dir_all(directory).map_err(about(directory))?;
    let mut unsaved = 0;
    for (day, period) in days(archived, asked, when::seconds(*when::NOW)) {
        let file = directory.join(format!("{day}.json"));
        if let Err(refusal) = check_replaceable(&file, "a saved ranking", is_ranking) {
            print_error(refusal);
            unsaved += 1;
            continue;
        }
        if has_content(&file) && is_settled(&file, period) {
            continue;
        }
        let mut inputs = Inputs::read(paths, &query(period))?;
        inputs.faults.iter().for_each(print_error);
        if inputs.archived.nodes_logged(period) == 0 {
            continue;
        }
        // What was saved of the day stays, even if its archives have gone since.
        inputs.ranking_files = Vec::from_iter(has_content(&file).then(|| file.clone()));
        let gaps = inputs.gaps(period);
        let ranking = Box::new(inputs.rank(&JobFilter::default(), period, true, settings)?);
        let jobs = counted(ranking.rows.len(), "job");
        let content = ReportContent::Ranking { ranking, shown: 0, array: None };
        write(&Report { content, gaps }, directory, &file).map_err(about(&file))?;
        print_lines(&[format!("{}: {jobs}", file.display())])?;
    }
    match unsaved {
        0 => Ok(()),
        _ => Err(format!("{} could not be saved", counted(unsaved, "day")).into()),
    }
}

fn has_content(file: &Path) -> bool {
    fs::metadata(file).is_ok_and(|status| status.len() > 0)
}

fn is_ranking(file: File) -> bool {
    let mut ranking = SavedRanking::default();
    ranking.read(file, f64::INFINITY, &mut |_, _| {}).ok();
    ranking.is_ranking
}

/// The oldest first, since PCP deletes those archives next.
fn days(archived: TimeSpan, asked: TimeSpan, now: f64) -> Vec<(NaiveDate, TimeSpan)> {
    let last = archived.end.min(now);
    let earliest = if asked.start > 0.0 { asked.start } else { last - LONGEST_CATCH_UP_SECONDS };
    let first =
        DateTime::from_timestamp(archived.start.max(earliest) as i64, 0).unwrap_or_default();
    let midnight = |day: NaiveDate| when::local(day.and_time(NaiveTime::MIN));
    let with_period = |day: NaiveDate| {
        Some((day, TimeSpan { start: midnight(day)?, end: midnight(day.succ_opt()?)? }))
    };
    let days = first.with_timezone(&Local).date_naive().iter_days().map_while(with_period);
    days.take_while(|(_, day)| day.start <= last && day.end <= asked.end.min(now)).collect()
}

/// A job's final totals may be logged long after its end, as when its node is rebooted. So a day
/// that was saved within a day of its end is saved once more.
fn is_settled(file: &Path, period: TimeSpan) -> bool {
    let written = fs::metadata(file).and_then(|metadata| metadata.modified());
    written
        .is_ok_and(|time| when::seconds(DateTime::<Local>::from(time)) >= period.end + DAY_SECONDS)
}

/// Leaves the old file or the new one, whatever happens. It is as readable as the umask allows.
fn write(report: &Report, directory: &Path, file: &Path) -> io::Result<()> {
    let mode = Permissions::from_mode(0o666);
    let draft = tempfile::Builder::new().permissions(mode).tempfile_in(directory)?;
    let mut out = BufWriter::new(draft.as_file());
    json::write(report, &mut out)?;
    out.flush()?;
    drop(out);
    draft.as_file().sync_all()?;
    draft.persist(file)?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(text: &str) -> f64 {
        when::parse(text).unwrap()
    }

    fn saved(first_record: &str, last_record: &str, now: &str) -> Vec<String> {
        let archived = TimeSpan { start: at(first_record), end: at(last_record) };
        let days = days(archived, TimeSpan::ALWAYS, at(now));
        assert!(days.windows(2).all(|pair| pair[0].1.end == pair[1].1.start));
        days.iter().map(|(day, _)| day.to_string()).collect()
    }

    #[test]
    fn every_day_that_is_archived_and_over_is_saved() {
        let (first, last) = ("2026-02-28 23:00", "2026-03-02 01:00");
        assert_eq!(saved(first, last, "2026-03-02 01:30"), ["2026-02-28", "2026-03-01"]);
        assert_eq!(saved(first, last, "2026-09-01"), ["2026-02-28", "2026-03-01", "2026-03-02"]);
        assert!(saved(first, "2026-02-28 23:30", "2026-02-28 23:59").is_empty());
    }

    #[test]
    fn an_archive_of_1970_does_not_make_decades_of_days() {
        assert_eq!(saved("@5", "2026-03-02 12:00", "2026-03-02 12:00").len(), 366);
    }
}
