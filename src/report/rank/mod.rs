//! Ranks jobs from archives and from saved rankings by what their findings waste.
//!
//! Jobs are taken one at a time, and only a small [`Row`] of each stays in memory. `duplicates`
//! then leaves one for each run, `groups` folds those that are alike, and `sums` adds them up.

mod duplicates;
mod entries;
mod groups;
mod row;
mod sums;
#[cfg(test)]
mod tests;

use std::io;

use super::judge::{JobBrief, Summary};
use super::run::Run;
use super::series::TimeSpan;
use super::settings::Settings;
use entries::Entries;
pub use groups::Group;
pub use row::{Origin, Row, Standing};
use row::{SharedTexts, Weight};
pub use sums::Sum;

pub struct RankingBuilder {
    /// It has its start, but not its end.
    period: TimeSpan,
    rows: Vec<Row>,
    texts: SharedTexts,
    entries: Option<Entries>,
}

impl RankingBuilder {
    /// With `keeps_entries`, the ranking can give all that is known of each job, not just its row.
    pub fn new(period: TimeSpan, keeps_entries: bool) -> io::Result<Self> {
        let entries = keeps_entries.then(Entries::new).transpose()?;
        Ok(Self { period, rows: Vec::new(), texts: SharedTexts::default(), entries })
    }

    pub fn keeps_entries(&self) -> bool {
        self.entries.is_some()
    }

    /// Adds a run from the archives, with its summary.
    pub fn add_run(&mut self, run: &Run, summary: &Summary) -> io::Result<()> {
        let Some(mut brief) = summary.brief() else { return Ok(()) };
        // Archives give charts too, so a saved job is better only if they have lost a part of it
        // since, as when its first days have been deleted.
        if run.nodes.iter().all(|node| node.caveats.is_empty()) {
            brief.caveats = 0;
        }
        let standing = if brief.job.running { Standing::Running } else { Standing::Ended };
        let entry = self.entries.is_some().then(|| serde_json::to_vec(summary)).transpose()?;
        self.add(brief, standing, Origin::Archives, &entry.unwrap_or_default())
    }

    /// Adds a job of the saved ranking with this number, if it belongs to the period.
    pub fn add_saved(&mut self, file: u32, brief: JobBrief, entry: &[u8]) -> io::Result<()> {
        let (job, period) = (&brief.job, self.period);
        let standing = match job.running {
            _ if job.end < period.start || job.start >= period.end => return Ok(()),
            false if job.end < period.end => Standing::Ended,
            true if job.end <= period.end => Standing::Running,
            _ => Standing::RunningWithLaterFigures,
        };
        let origin = match job.is_of_release_0_2() {
            true => Origin::SavedByRelease02(file),
            false => Origin::Saved(file),
        };
        self.add(brief, standing, origin, entry)
    }

    fn add(
        &mut self,
        brief: JobBrief,
        standing: Standing,
        origin: Origin,
        entry: &[u8],
    ) -> io::Result<()> {
        let entry = self.entries.as_mut().map(|entries| entries.add(entry)).transpose()?;
        let row = Row::new(brief, standing, origin, entry.unwrap_or_default(), &mut self.texts);
        self.rows.push(row);
        Ok(())
    }

    /// `wants_tasks` says that the jobs were chosen by their array ids.
    pub fn finish(self, wants_tasks: bool, settings: &Settings) -> io::Result<Ranking> {
        let Self { period, mut rows, mut entries, texts } = self;
        drop(texts);
        entries.as_mut().map(Entries::flush).transpose()?;
        duplicates::remove(&mut rows);
        duplicates::drop_inherited_array_ids(&mut rows);
        rows.retain(|row| !(wants_tasks && row.has_inherited_array_id));
        sort(&mut rows, settings);
        let mut groups = groups::fold(&rows, settings);
        let weight = |group: &Group| Weight::of([group.cores, group.gpus], settings);
        groups.sort_by(|a, b| weight(a).worst_first(weight(b)));
        let sums = |name_of| sums::by(name_of, &rows, &groups, settings);
        Ok(Ranking {
            total: sums(|_| None).pop().unwrap_or_default(),
            users: sums(Row::owner),
            accounts: sums(|row| row.account.clone()),
            settings: settings.clone(),
            period,
            rows,
            groups,
            entries,
        })
    }
}

/// The order does not depend on that in which the jobs were read.
fn sort(rows: &mut [Row], settings: &Settings) {
    // Rows are large, so their keys are sorted, and each row is then moved only once or twice.
    let key = |(index, row): (usize, &Row)| (row.weight(settings), row.span.start, index);
    let mut keys = Vec::from_iter(rows.iter().enumerate().map(key));
    keys.sort_unstable_by(|a, b| {
        let names = |index: usize| (&rows[index].id, &rows[index].cluster, rows[index].uid);
        a.0.worst_first(b.0).then(a.1.total_cmp(&b.1)).then_with(|| names(a.2).cmp(&names(b.2)))
    });
    let mut sources = Vec::from_iter(keys.into_iter().map(|(.., index)| index));
    for first in 0..rows.len() {
        let mut place = first;
        loop {
            let source = std::mem::replace(&mut sources[place], place);
            if source == first || source == place {
                break;
            }
            rows.swap(place, source);
            place = source;
        }
    }
}

/// In each of its lists, the worst comes first.
pub struct Ranking {
    pub period: TimeSpan,
    pub rows: Vec<Row>,
    pub groups: Vec<Group>,
    /// This and the two below are of the jobs that ended in the period.
    pub total: Sum,
    pub users: Vec<Sum>,
    pub accounts: Vec<Sum>,
    settings: Settings,
    entries: Option<Entries>,
}

#[derive(Clone, Copy)]
pub enum Line<'a> {
    Job(&'a Row),
    Group(&'a Group),
}

impl Ranking {
    /// The groups, and the jobs that are in none.
    pub fn folded(&self) -> impl Iterator<Item = Line<'_>> {
        let mut is_folded = vec![false; self.rows.len()];
        for &place in self.groups.iter().flat_map(|group| &group.members) {
            is_folded[place] = true;
        }
        let alone = self.rows.iter().zip(is_folded).filter(|(_, is_folded)| !is_folded);
        let (mut rows, mut groups) =
            (alone.map(|row| row.0).peekable(), self.groups.iter().peekable());
        std::iter::from_fn(move || {
            let is_worse = |group: &&Group| {
                let weight = Weight::of([group.cores, group.gpus], &self.settings);
                rows.peek().is_none_or(|row| weight.worst_first(row.weight(&self.settings)).is_le())
            };
            groups.next_if(is_worse).map(Line::Group).or_else(|| rows.next().map(Line::Job))
        })
    }

    /// All that is known of a row's job. The ranking must have been built to keep its entries.
    pub fn summary(&self, row: &Row) -> io::Result<Summary> {
        let mut summary = Summary::parse(&self.kept_entry(row)?).map_err(|cause| {
            io::Error::other(format!("job {} is damaged in a saved ranking: {cause}", row.id))
        })?;
        if row.standing == Standing::RunningWithLaterFigures {
            let caveat = "Its figures were saved after the period's end, and go beyond that.";
            if !summary.caveats.iter().any(|known| known == caveat) {
                summary.caveats.push(caveat.into());
            }
            summary.job.iter_mut().for_each(|job| job.running = true);
        }
        if row.has_inherited_array_id {
            summary.job.iter_mut().for_each(|job| job.array_id = None);
        }
        Ok(summary)
    }

    /// [`Self::summary`] as JSON.
    pub fn entry(&self, row: &Row) -> io::Result<Vec<u8>> {
        let is_changed = matches!(row.origin, Origin::SavedByRelease02(_))
            || row.standing == Standing::RunningWithLaterFigures
            || row.has_inherited_array_id;
        if is_changed { Ok(serde_json::to_vec(&self.summary(row)?)?) } else { self.kept_entry(row) }
    }

    fn kept_entry(&self, row: &Row) -> io::Result<Vec<u8>> {
        self.entries.as_ref().expect("the entries are kept for this output").get(row.entry)
    }
}
