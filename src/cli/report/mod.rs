//! `hwperf report`.

mod arguments;
mod inputs;
mod job;
mod recording;
mod save;
mod when;

use std::error::Error;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use super::options::ConfigOption;
use super::output::file::OutputKind;
use super::output::{CommandResult, print_error, print_lines};
use crate::os::pcp_env;
use crate::report::read::{Query, Subject};
use crate::report::run::Ending;
use crate::report::show::{Gaps, Report, ReportContent, Single, csv, json, page, terminal};
use crate::report::{Settings, TimeSpan};
use arguments::NodeNames;
pub use arguments::flag_each_archive;
use inputs::{Inputs, JobFilter};
use job::JobRequest;
use recording::RecordingChoice;

const DEFAULT_TOP: usize = 20;
/// Of the text, in columns. The least is also that of a pipe.
const WIDTHS: [usize; 2] = [80, 110];
const PAGE: OutputKind = OutputKind {
    name: "the page of an earlier report",
    beginning: r#"<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"#,
};

/// Report from the archives what a job did and what it wasted
///
/// With JOB, reports that job. With --since, --user or --array, ranks the jobs by the core-hours
/// and GPU-hours that their findings waste. Otherwise reports all that the nodes did, or a robot's
/// last recording. Any user who can read the archives may run it.
///
/// A job counts in the period in which it ended, and always as a whole, so periods add up.
///
/// Exits with 1 if the job is not found. A damaged archive is named, and the rest is reported.
#[derive(clap::Args)]
#[command(after_long_help = "\
A time is 2026-03-01, \"2026-03-01 14:30\", 14:30, today, yesterday, an age such as 7d or 90min,
or seconds since 1970. A date alone is its 00:00.

Examples:
  hwperf report 4711
  hwperf report 4711 --html 4711.html
  hwperf report --array 4711
  hwperf report --since 7d --user ada
  hwperf report --since 2026-03-01 --until 2026-04-01 --csv
  hwperf report -a /data/flight-12")]
pub struct Options {
    /// The job, as for sacct: 4711, 4711_3, 4711+1 or a SLUID
    #[arg(group = "one_job")]
    job: Option<String>,

    /// The same as JOB, for those who are used to sacct
    #[arg(short = 'j', hide = true, group = "one_job")]
    job_option: Option<String>,

    /// An archive, a saved ranking, or a directory with any of those below it; may be repeated
    /// [default: the config's report.archives, else $PCP_ARCHIVE_DIR]
    #[arg(short, long = "archive", value_name = "PATH")]
    archives: Vec<PathBuf>,

    /// Only jobs that ended at or after this time, or still run
    #[arg(short = 'S', long, value_name = "TIME", value_parser = when::parse, allow_hyphen_values = true)]
    since: Option<f64>,

    /// Only what happened before this time; a job that had not ended by then is listed as running
    #[arg(short = 'T', long, value_name = "TIME", value_parser = when::parse, allow_hyphen_values = true)]
    until: Option<f64>,

    /// Only the jobs of these users, by name or number, with commas between them
    #[arg(short, long, value_delimiter = ',')]
    user: Vec<String>,

    /// Only the jobs of this cluster
    #[arg(short = 'M', long, value_name = "NAME")]
    cluster: Option<String>,

    /// List the tasks of this job array, and judge their sum
    #[arg(long, value_name = "ID", conflicts_with = "one_job")]
    array: Option<String>,

    /// Which run of a requeued job, from 1 [default: the last]
    #[arg(long, value_name = "N", requires = "one_job", value_parser = clap::value_parser!(u32).range(1..))]
    run: Option<u32>,

    /// Fail unless the job, or the array's tasks, have ended and their final totals are logged
    #[arg(long)]
    ended: bool,

    /// How many rows of each table to show; JSON and CSV have them all [default: 20 of a ranking, else all]
    #[arg(long, value_name = "N", conflicts_with = "one_job")]
    top: Option<usize>,

    /// Report the nodes, not the jobs, even with --since
    #[arg(long, conflicts_with_all = ["one_job", "user", "cluster", "array", "csv"])]
    whole: bool,

    /// As --whole, for only these nodes, such as n1,gpu[01-04]; may be repeated
    #[arg(long, value_name = "NODES", value_parser = arguments::node_names,
        conflicts_with_all = ["one_job", "user", "cluster", "array", "csv"])]
    node: Vec<NodeNames>,

    /// Which of a robot's recordings, from 1, or all for their sum [default: the last]
    #[arg(long, value_name = "N", conflicts_with_all = ["one_job", "user", "cluster", "array", "csv"])]
    recording: Option<RecordingChoice>,

    /// Print JSON, in base units and with null for what was not measured
    #[arg(long)]
    json: bool,

    /// Print a row for each job, for a spreadsheet
    #[arg(long, conflicts_with = "json")]
    csv: bool,

    /// Also write a self-contained page with charts; with -, print only that
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,

    /// Save in this directory the ranking of each past day that it lacks, as DATE.json
    #[arg(long, value_name = "DIR", conflicts_with_all = [
        "one_job", "user", "cluster", "array", "ended", "top", "whole", "node", "recording", "json", "csv", "html",
    ])]
    save: Option<PathBuf>,

    #[command(flatten)]
    config: ConfigOption,
}

impl Options {
    fn period(&self) -> Result<TimeSpan, &'static str> {
        let start = self.since.unwrap_or(TimeSpan::ALWAYS.start);
        match self.until.unwrap_or(TimeSpan::ALWAYS.end) {
            end if end < start => Err("--since is later than --until"),
            end if end == start => Err(
                "the period is empty, since --until is not in it; for one day, give the next as --until",
            ),
            end => Ok(TimeSpan { start, end }),
        }
    }

    fn filter(&self) -> JobFilter {
        // squeue shows an array as 4711_[1-9], and Slurm's mail as 4711_*.
        let array = self.array.as_deref().and_then(|id| id.split('_').next());
        JobFilter {
            job: self.job.clone().or(self.job_option.clone()),
            array: array.map(String::from),
            users: self.user.iter().flat_map(|name| arguments::spellings(name)).collect(),
            cluster: self.cluster.clone(),
        }
    }

    fn paths(&self, settings: &Settings) -> Vec<PathBuf> {
        let given = [&self.archives, &settings.archives].into_iter().find(|it| !it.is_empty());
        let default = || vec![pcp_env::path("PCP_ARCHIVE_DIR", "/var/log/pcp/pmlogger")];
        given.map_or_else(default, |paths| {
            paths.iter().flat_map(|path| arguments::matches(path)).collect()
        })
    }

    /// The agent's config may be closed to users, and a slip in it should cost nobody a report.
    fn settings(&self) -> Result<Settings, String> {
        match self.config.file().load() {
            Ok(config) => Ok(config.report),
            Err(error) if self.config.is_given() => Err(error),
            Err(error) => {
                print_error(format!("{error}; [report] has its defaults"));
                Ok(Settings::default())
            }
        }
    }
}

pub fn run(options: Options) -> CommandResult {
    let (period, settings) = (options.period()?, options.settings()?);
    let paths = options.paths(&settings);
    // Reading the archives may take minutes, which a refusal should not wait for.
    options
        .html
        .iter()
        .filter(|file| *file != Path::new("-"))
        .try_for_each(|file| PAGE.check(file))?;
    match &options.save {
        Some(directory) => save::save_days(directory, &paths, period, &settings)?,
        None => {
            let request =
                Request { filter: options.filter(), options: &options, paths, period, settings };
            print(&request.answer()?, &options)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

struct Request<'a> {
    options: &'a Options,
    filter: JobFilter,
    paths: Vec<PathBuf>,
    period: TimeSpan,
    settings: Settings,
}

impl Request<'_> {
    fn answer(&self) -> Result<Report, Box<dyn Error>> {
        let (options, filter) = (self.options, &self.filter);
        if options.ended && filter.job.is_none() && filter.array.is_none() {
            return Err("--ended needs a job or --array".into());
        }
        let needs_jobs = !filter.is_empty() || options.csv;
        let is_of_nodes = options.whole || options.recording.is_some() || !options.node.is_empty();
        let subject = match &filter.job {
            Some(name) => Subject::Job(name.clone()),
            None if needs_jobs || options.since.is_some() && !is_of_nodes => Subject::AllJobs,
            None => Subject::Nodes,
        };
        let mut inputs = self.read(subject.clone())?;
        let has_rankings = !inputs.ranking_files.is_empty();
        let report = match &subject {
            Subject::Job(name) => self.job(name, &mut inputs),
            // Saved rankings hold nothing but jobs.
            Subject::Nodes if has_rankings && !inputs.has_archives() && !is_of_nodes => {
                self.ranking(&mut inputs)
            }
            Subject::Nodes => self.nodes(&mut inputs),
            Subject::AllJobs => match self.ranking(&mut inputs) {
                // A robot's archives hold none.
                Ok(_) if !needs_jobs && self.lacks_jobs(&inputs) => {
                    self.nodes(&mut self.read(Subject::Nodes)?)
                }
                ranking => ranking,
            },
        };
        report.inspect_err(|_| inputs.faults.iter().for_each(print_error))
    }

    fn read(&self, subject: Subject) -> Result<Inputs, Box<dyn Error>> {
        let has_charts = self.options.html.is_some() && subject != Subject::AllJobs;
        let splits_recordings = self.options.recording != Some(RecordingChoice::All);
        let nodes = self.options.node.concat();
        Inputs::read(
            &self.paths,
            &Query { subject, window: self.period, has_charts, splits_recordings, nodes },
        )
    }

    fn lacks_jobs(&self, inputs: &Inputs) -> bool {
        let is_archived = inputs.archived.span().is_some_and(|span| span.overlaps(self.period));
        is_archived && !inputs.archived.logs_jobs() && inputs.saved.is_empty()
    }

    fn nodes(&self, inputs: &mut Inputs) -> Result<Report, Box<dyn Error>> {
        let runs = inputs.archived.take_wholes();
        let single = recording::pick(runs, self.options.recording, &self.settings)?;
        let single = Single { most_rows: self.options.top, ..single };
        let nodes_not_logged = inputs.archived.nodes_not_logged(single.span());
        let gaps = Gaps { faults: inputs.faults.clone(), nodes_not_logged, caveats: Vec::new() };
        Ok(Report { content: ReportContent::Single(Box::new(single)), gaps })
    }

    fn job(&self, name: &str, inputs: &mut Inputs) -> Result<Report, Box<dyn Error>> {
        let run = self.options.run.map(|number| number as usize);
        let request = JobRequest { name, filter: &self.filter, run, period: self.period };
        let found = request.find(inputs, &self.settings);
        let single =
            found.inspect_err(|_| inputs.caveats(self.period).iter().for_each(print_error))?;
        if self.options.ended && !has_final_totals(&single) {
            return Err(format!("job {name} has no final totals from all its nodes").into());
        }
        let run = single.assessment().map(|assessment| &assessment.run);
        let gaps = Gaps {
            faults: inputs.faults.clone(),
            nodes_not_logged: run
                .map(|run| inputs.archived.nodes_not_logged_for(run))
                .unwrap_or_default(),
            caveats: Vec::new(),
        };
        Ok(Report { content: ReportContent::Single(Box::new(single)), gaps })
    }

    fn ranking(&self, inputs: &mut Inputs) -> Result<Report, Box<dyn Error>> {
        let (options, array) = (self.options, self.filter.array.clone());
        let lists_all = options.json || options.csv;
        let ranking = inputs.rank(&self.filter, self.period, lists_all, &self.settings)?;
        let rows = &ranking.rows;
        match &array {
            _ if rows.is_empty() && self.period.start > when::seconds(*when::NOW) => {
                return Err("the period is empty, since --since is in the future".into());
            }
            Some(id) if rows.is_empty() => {
                return Err(format!("array {id} is not in {}", inputs.searched()).into());
            }
            Some(id) if options.ended && rows.iter().any(|row| row.is_running()) => {
                return Err(format!("array {id} has tasks without final totals").into());
            }
            _ => {}
        }
        let shown = options.top.unwrap_or(if array.is_some() { usize::MAX } else { DEFAULT_TOP });
        let content = ReportContent::Ranking { ranking: Box::new(ranking), shown, array };
        Ok(Report { content, gaps: inputs.gaps(self.period) })
    }
}

fn has_final_totals(single: &Single) -> bool {
    let mut nodes = single.assessment().into_iter().flat_map(|assessment| &assessment.run.nodes);
    single.summary().job.iter().all(|job| !job.running && job.missing_nodes() == 0)
        && nodes.all(|node| node.ending == Ending::Whole)
}

fn print(report: &Report, options: &Options) -> Result<(), Box<dyn Error>> {
    let mut out = BufWriter::with_capacity(64 << 10, io::stdout());
    if let Some(file) = &options.html {
        let page = page::html(report)?;
        if file == Path::new("-") {
            return Ok(writeln!(out, "{page}").and_then(|()| out.flush())?);
        }
        PAGE.write(file, &page)?;
    }
    if options.json {
        report.gaps.faults.iter().for_each(print_error);
        json::write(report, &mut out)?;
    } else if options.csv {
        report.gaps.sentences(usize::MAX).iter().for_each(print_error);
        csv::write(report, &mut out)?;
    } else {
        let columns =
            terminal_size::terminal_size_of(io::stdout()).map(|(width, _)| width.0.into());
        print_lines(&terminal::lines(report, columns.unwrap_or(WIDTHS[0]).min(WIDTHS[1])))?;
    }
    Ok(out.flush()?)
}
