//! Picks the run to report, of all that the archives and the saved rankings have under one id.

use std::error::Error;

use super::inputs::{Inputs, JobFilter};
use crate::report::judge::{self, Assessment, JobFacts};
use crate::report::rank::{RankingBuilder, Row};
use crate::report::run::{Job, Run};
use crate::report::show::{Figures, Single};
use crate::report::words::{self, counted, some_of};
use crate::report::{Settings, TimeSpan};

pub struct JobRequest<'a> {
    pub name: &'a str,
    pub filter: &'a JobFilter,
    /// From 1. With none, the last.
    pub run: Option<usize>,
    pub period: TimeSpan,
}

impl JobRequest<'_> {
    pub fn find(&self, inputs: &mut Inputs, settings: &Settings) -> Result<Single, Box<dyn Error>> {
        let mut jobs = inputs.archived.take_jobs().collect::<Result<Vec<_>, _>>()?;
        jobs.retain(|job| self.filter.admits(job.identity()));
        let archived = Vec::from_iter(jobs.iter().flat_map(|job| self.runs_of(job)));
        let mut builder = RankingBuilder::new(self.period, true)?;
        for run in &archived {
            builder.add_run(run, &judge::summarise(run, settings))?;
        }
        inputs.add_saved(self.filter, self.saved_since(&archived), &mut builder)?;
        let ranking = builder.finish(self.name.contains('_'), settings)?;

        let mut rows = Vec::from_iter(&ranking.rows);
        rows.sort_by(|a, b| a.span.start.total_cmp(&b.span.start));
        let last = *rows.last().ok_or_else(|| self.not_found(inputs))?;
        let (own, others): (Vec<&Row>, _) = rows.iter().partition(|row| row.is_of_same_job(last));
        let number = self.run.unwrap_or(own.len());
        let no_run = || format!("job {} has no run {number}: it has {}", self.name, own.len());
        let row = *own.get(number - 1).ok_or_else(no_run)?;

        let is_row = |run: &Run| {
            let is_same = |job: &_| row.has_identity(job);
            row.origin.file().is_none() && run.span == row.span && run.job.iter().any(is_same)
        };
        let mut runs = Vec::from_iter(own.iter().map(|row| row.span));
        let mut notes = Vec::new();
        if runs.len() > 1 {
            notes.push(format!("Run {number} of {}; --run chooses another.", runs.len()));
        }
        let figures = match archived.into_iter().find(is_row) {
            Some(run) => {
                let is_its = |job: &&Job| job.is_summed() && row.has_identity(job.identity());
                if let Some(summed) = jobs.iter().find(is_its).filter(|_| self.run.is_none()) {
                    runs = summed.spans();
                    notes = vec![format!(
                        "This is the sum of {}, which may be steps or requeues; --run chooses one.",
                        counted(runs.len(), "part")
                    )];
                }
                Figures::Archived(Box::new(Assessment::of(run, settings)))
            }
            None => {
                notes.push(
                    "This is from a saved ranking, which has no charts and no rows for nodes."
                        .into(),
                );
                Figures::Saved(Box::new(ranking.summary(row)?))
            }
        };
        let mut single = Single { figures, runs, recordings: Vec::new(), notes, most_rows: None };
        let of_name = single.summary().job.as_ref().and_then(|job| self.note_on_name(job));
        let logged = single.assessment().map(|it| inputs.archived.nodes_logged(it.run.span));
        let of_nodes = single.summary().job.as_ref().and_then(|job| note_on_nodes(job, logged));
        single.notes.splice(0..0, of_name.into_iter().chain(of_nodes));
        single.notes.extend(note_on_namesakes(&others));
        Ok(single)
    }

    /// `--run` numbers the parts of a job that is otherwise reported as their sum.
    fn runs_of(&self, job: &Job) -> Vec<Run> {
        match self.run {
            Some(_) => (1..).map_while(|number| job.clone().into_run(Some(number))).collect(),
            None => job.clone().into_ranked(),
        }
    }

    /// Years of saved rankings need not be read for a job whose first run is in the archives.
    fn saved_since(&self, archived: &[Run]) -> f64 {
        let is_first = |run: &&Run| run.job.iter().all(|job| job.restarts.unwrap_or(0) == 0);
        let first = archived.iter().filter(is_first).map(|run| run.span.start).reduce(f64::min);
        first.map_or(self.period.start, |start| start.max(self.period.start))
    }

    fn note_on_name(&self, job: &JobFacts) -> Option<String> {
        let name = self.name;
        if job.identity().step_in(name).is_some() {
            return Some(format!("{name} is a step. This is its whole job, with all its steps."));
        }
        let task = job.array_id.as_ref().filter(|_| job.array() == Some(name))?;
        Some(format!(
            "This is only task {task}. `hwperf report --array {name}` has all the array's."
        ))
    }

    fn not_found(&self, inputs: &Inputs) -> String {
        let name = self.name;
        let mut message = format!("job {name} is not in {}", inputs.searched());
        if self.filter.is_narrowed() || self.period != TimeSpan::ALWAYS {
            message += ", for that time and user";
        } else if inputs.has_archives() {
            message += "; a new job appears with pmlogger's next sample";
        }
        // Slurm gives an array's own number to the task that starts last.
        if name.parse::<u32>().is_ok() {
            message += &format!("; if it is an array, try --array {name}");
        }
        message
    }
}

/// Without `PrologFlags=Contain` or the prolog, a node knows nothing of a job until it has a step
/// there. So an unused node looks like one whose archives lie elsewhere, and only the number of
/// nodes that were `logged` at the time says which is the more likely.
fn note_on_nodes(job: &JobFacts, logged: Option<usize>) -> Option<String> {
    let allocated = job.allocated_nodes.filter(|_| job.missing_nodes() > 0)?;
    let srun = "a script uses only its first node, unless it starts the program with srun";
    let why = match logged.map(|logged| logged.saturating_sub(job.nodes as usize)) {
        Some(0) => format!(
            "These archives have no other node of that time; name the others' with -a. If those do \
             not have the job, it ran nothing there: {srun}."
        ),
        Some(others) if others >= job.missing_nodes() as usize => format!(
            "No other node that was logged then has the job, so it most likely left the rest idle: \
             {srun}. Use srun, or ask for fewer nodes."
        ),
        _ => format!("Either the others were not logged, or the job ran nothing there: {srun}."),
    };
    Some(format!("All figures are of only {} of its {allocated} nodes. {why}", job.nodes))
}

fn note_on_namesakes(others: &[&Row]) -> Option<String> {
    let describe = |row: &&Row| {
        let cluster = row.cluster.as_ref().map(|name| format!(" on {name}")).unwrap_or_default();
        let owner = row.owner().unwrap_or("an unknown user".into());
        format!("one of {owner}{cluster} from {}", words::time(row.span.start, "%F %R"))
    };
    let others = some_of(&Vec::from_iter(others.iter().map(describe)));
    (!others.is_empty())
        .then(|| format!("Other jobs have this id too: {others}. --user or --cluster chooses."))
}
