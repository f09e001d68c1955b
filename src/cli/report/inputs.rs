//! Reads the archives and the saved rankings that a command names, and picks their jobs.

use std::collections::BTreeSet;
use std::error::Error;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};

use crate::report::judge;
use crate::report::rank::{Ranking, RankingBuilder};
use crate::report::read::{self, ArchiveFault, Archived, Query, ReadProgress};
use crate::report::run::JobIdentity;
use crate::report::saved::{self, SavedJob, SavedRanking};
use crate::report::show::Gaps;
use crate::report::words::counted;
use crate::report::{Settings, TimeSpan};

/// A read that is over sooner shows no progress bar.
const QUIET_FOR: Duration = Duration::from_millis(500);

/// Which jobs the command line asks for, besides their time.
#[derive(Default)]
pub struct JobFilter {
    /// By any of its ids, or by one of its steps.
    pub job: Option<String>,
    pub array: Option<String>,
    /// By name or by number. With none, anybody's.
    pub users: Vec<String>,
    pub cluster: Option<String>,
}

impl JobFilter {
    pub fn is_empty(&self) -> bool {
        self.job.is_none() && self.array.is_none() && !self.is_narrowed()
    }

    pub fn is_narrowed(&self) -> bool {
        !self.users.is_empty() || self.cluster.is_some()
    }

    pub fn admits(&self, job: &JobIdentity) -> bool {
        let array = job.array_id.as_deref().and_then(|id| Some(id.split_once('_')?.0));
        self.job.as_ref().is_none_or(|name| job.is_named(name) || job.step_in(name).is_some())
            && self.array.as_deref().is_none_or(|wanted| array == Some(wanted))
            && (self.users.is_empty() || self.users.iter().any(|user| job.is_owned_by(user)))
            // Old archives do not name the cluster.
            && self.cluster.as_ref().zip(job.cluster.as_ref()).is_none_or(|(a, b)| a.eq_ignore_ascii_case(b))
    }
}

pub struct Inputs {
    pub archived: Archived,
    /// The files that may be saved rankings.
    pub ranking_files: Vec<PathBuf>,
    /// Those of them that have been read, and are.
    pub saved: Vec<SavedRanking>,
    /// Of the archives and of the saved rankings themselves.
    pub faults: Vec<ArchiveFault>,
    paths: Vec<PathBuf>,
}

impl Inputs {
    /// Reads the archives. The saved rankings are only found.
    pub fn read(paths: &[PathBuf], query: &Query) -> Result<Self, Box<dyn Error>> {
        let style = ProgressStyle::with_template("{msg} {wide_bar} {pos} of {len} archives")?;
        let bar = ProgressBar::hidden().with_style(style);
        let mut is_shown = false;
        let mut show = |progress: ReadProgress| {
            if !is_shown && bar.elapsed() > QUIET_FOR {
                bar.set_draw_target(ProgressDrawTarget::stderr());
                is_shown = true;
            }
            bar.set_length(progress.total as u64);
            bar.set_position(progress.done as u64);
            bar.set_message(progress.stage);
        };
        let mut found = read::find(paths)?;
        let ranking_files = std::mem::take(&mut found.rankings);
        let archived = read::read(found, query, &mut show);
        bar.finish_and_clear();
        let mut archived = archived?;
        let faults = std::mem::take(&mut archived.faults);
        Ok(Self { archived, ranking_files, saved: Vec::new(), faults, paths: paths.into() })
    }

    pub fn has_archives(&self) -> bool {
        self.archived.span().is_some()
    }

    /// Why the archives may lack jobs of this time, a sentence each.
    pub fn caveats(&self, span: TimeSpan) -> Vec<String> {
        let of_nodes = self.archived.caveats(span);
        judge::archive_caveats(&Vec::from_iter(of_nodes.iter().map(|it| (&*it.node, it.caveat))))
    }

    /// Such as `the archives of 13 nodes or 2 saved rankings`.
    pub fn searched(&self) -> String {
        let archives = format!("the archives of {}", self.archived.nodes_searched());
        let rankings = counted(self.saved.len(), "saved ranking");
        match self.saved.len() {
            0 => archives,
            _ if self.has_archives() => format!("{archives} or {rankings}"),
            _ => rankings,
        }
    }

    /// Adds the jobs of the saved rankings, passing over those that were over before `since`.
    pub fn add_saved(
        &mut self,
        filter: &JobFilter,
        since: f64,
        builder: &mut RankingBuilder,
    ) -> Result<(), Box<dyn Error>> {
        let keeps_entries = builder.keeps_entries();
        let add =
            |job: SavedJob| match filter.is_empty() || filter.admits(&job.brief.job.identity()) {
                true => builder.add_saved(job.file as u32, job.brief, &job.entry),
                false => Ok(()),
            };
        let outcomes = saved::read_files(&self.ranking_files, since, keeps_entries, add)?;
        for (path, (ranking, error)) in self.ranking_files.iter().zip(outcomes) {
            // Other programs' JSON may lie in a directory, but no unreadable file is passed over.
            let is_foreign = |cause: &io::Error| cause.kind() == io::ErrorKind::InvalidData;
            let cause = error.filter(|cause| ranking.is_ranking || !is_foreign(cause));
            if !ranking.is_ranking && self.paths.contains(path) {
                return Err(not_a_ranking(path, cause).into());
            }
            let fault = |cause: io::Error| ArchiveFault {
                path: path.display().to_string(),
                cause: cause.to_string(),
            };
            self.faults.extend(cause.map(fault));
            self.saved.extend(ranking.is_ranking.then_some(ranking));
        }
        let is_read = self.has_archives() || !self.saved.is_empty() || !self.faults.is_empty();
        match self.ranking_files.first() {
            Some(path) if !is_read => Err(not_a_ranking(path, None).into()),
            _ => Ok(()),
        }
    }

    /// Of the archives and the saved rankings together.
    pub fn rank(
        &mut self,
        filter: &JobFilter,
        period: TimeSpan,
        keeps_entries: bool,
        settings: &Settings,
    ) -> Result<Ranking, Box<dyn Error>> {
        let mut builder = RankingBuilder::new(period, keeps_entries)?;
        for job in self.archived.take_jobs() {
            for run in job?.into_ranked() {
                if run.job.as_ref().is_some_and(|job| filter.admits(job)) {
                    builder.add_run(&run, &judge::summarise(&run, settings))?;
                }
            }
        }
        self.add_saved(filter, period.start, &mut builder)?;
        Ok(builder.finish(filter.array.is_some(), settings)?)
    }

    /// Why a ranking of this period may lack jobs.
    pub fn gaps(&self, period: TimeSpan) -> Gaps {
        let archived = self.archived.span();
        let mut gaps = Gaps {
            faults: self.faults.clone(),
            nodes_not_logged: Vec::new(),
            caveats: saved::missing_times(&self.saved, archived, period),
        };
        gaps.caveats.extend(self.caveats(period));
        // The archives need not reach back as far as the saved rankings do.
        if self.saved.is_empty() || archived.is_some_and(|span| span.overlaps(period)) {
            gaps.nodes_not_logged = self.archived.nodes_not_logged(period);
        }
        let mut said = BTreeSet::from_iter(gaps.caveats.clone());
        for ranking in self.saved.iter().filter(|ranking| ranking.is_of(period)) {
            gaps.caveats.extend(ranking.gaps().into_iter().filter(|gap| said.insert(gap.clone())));
        }
        gaps
    }
}

fn not_a_ranking(path: &Path, cause: Option<io::Error>) -> String {
    let advice = "no PCP archive there, and no ranking that `hwperf report --since T --json` saved";
    format!("{}: {}", path.display(), cause.map_or(advice.into(), |cause| cause.to_string()))
}
