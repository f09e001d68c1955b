//! `hwperf report`.

mod when;

use std::error::Error;
use std::io::{self, BufWriter, Write};
use std::path::PathBuf;
use std::process::{Command, ExitCode};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};

use super::options::ConfigOption;
use super::output::{CommandResult, print_error, print_lines};
use crate::os::pcp_env;
use crate::report::judge::{self, Assessment};
use crate::report::read::{self, Archived, Query, ReadProgress, Subject};
use crate::report::run::Job;
use crate::report::show::{Report, ReportContent, page, terminal};
use crate::report::{Settings, TimeSpan};

/// A read that is over sooner shows no progress bar.
const QUIET_FOR: Duration = Duration::from_millis(500);
/// Of the text, in columns. The least is also that of a pipe.
const WIDTHS: [usize; 2] = [80, 110];

/// Report from the archives what a job did and what it wasted
///
/// With JOB, reports that job. With --since or --user, ranks the jobs by the core-hours and
/// GPU-hours that they wasted. Otherwise reports all that the archives hold, such as a robot's
/// flight. Any user who can read the archives may run it.
///
/// Exits with 1 if the job is not found. A damaged archive is named, and the rest is reported.
#[derive(clap::Args)]
#[command(after_long_help = "\
A time is 2026-03-01, \"2026-03-01 14:30\", 14:30, today, yesterday, an age such as 7d or 90min,
or seconds since 1970.

Examples:
  hwperf report 4711
  hwperf report 4711 --html 4711.html
  hwperf report --since 7d --user ada
  hwperf report -a /data/flight-12")]
pub struct Options {
    /// The job's id, such as 4711
    job: Option<String>,

    /// An archive, a node's directory of them, or a directory of nodes; may be repeated
    /// [default: $PCP_ARCHIVE_DIR]
    #[arg(short, long = "archive", value_name = "PATH")]
    archives: Vec<PathBuf>,

    /// Only jobs that ran at or after this time
    #[arg(short = 'S', long, value_name = "TIME", value_parser = when::parse, allow_hyphen_values = true)]
    since: Option<f64>,

    /// Only what happened up to this time
    #[arg(short = 'T', long, value_name = "TIME", value_parser = when::parse, allow_hyphen_values = true)]
    until: Option<f64>,

    /// Only the jobs of this user, by name or number
    #[arg(short, long)]
    user: Option<String>,

    /// Which run of a requeued job, from 1 [default: the last]
    #[arg(long, value_name = "N", requires = "job", value_parser = clap::value_parser!(u32).range(1..))]
    run: Option<u32>,

    /// How many rows of a ranking to show; the JSON has them all
    #[arg(long, value_name = "N", default_value_t = 20, conflicts_with = "job")]
    top: usize,

    /// Report the nodes, not the jobs, even with --since
    #[arg(long, conflicts_with_all = ["job", "user"])]
    whole: bool,

    /// Print JSON, in base units and with null for what was not measured
    #[arg(long)]
    json: bool,

    /// Also write a self-contained page with charts
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,

    #[command(flatten)]
    config: ConfigOption,

    /// Be one of the processes that read a node's archives
    #[arg(long, hide = true, exclusive = true)]
    read_node: bool,
}

impl Options {
    fn query(&self) -> Result<Query, &'static str> {
        let subject = match &self.job {
            Some(id) => Subject::Job(id.clone()),
            None if !self.whole && (self.since.is_some() || self.user.is_some()) => {
                Subject::AllJobs
            }
            None => Subject::Nodes,
        };
        let window = TimeSpan {
            start: self.since.unwrap_or(TimeSpan::ALWAYS.start),
            end: self.until.unwrap_or(TimeSpan::ALWAYS.end),
        };
        let has_charts = self.html.is_some() && subject != Subject::AllJobs;
        let query = Query { subject, window, has_charts };
        if window.start <= window.end { Ok(query) } else { Err("--since is later than --until") }
    }

    /// The agent's config may be closed to users, and a slip in it should cost nobody a report.
    fn settings(&self) -> Result<Settings, String> {
        match self.config.file().load() {
            Ok(config) => Ok(config.report),
            Err(error) if self.config.is_given() => Err(error),
            Err(error) => {
                print_error(format!("{error}; the thresholds are the defaults"));
                Ok(Settings::default())
            }
        }
    }
}

pub fn run(options: Options) -> CommandResult {
    if options.read_node {
        read::serve_request()?;
        return Ok(ExitCode::SUCCESS);
    }
    let (query, settings) = (options.query()?, options.settings()?);
    let mut archived = read_with_progress(&options.archives, &query)?;
    let content = choose(&options, &query.subject, &mut archived, &settings);
    let content = content.inspect_err(|_| archived.faults.iter().for_each(print_error))?;
    let span = match &content {
        ReportContent::Single { assessment, .. } => assessment.run.span,
        ReportContent::Ranking { .. } => query.window,
    };
    let nodes_not_logged = archived.nodes_not_logged(span);
    let report = Report { content, faults: archived.faults, nodes_not_logged };
    if let Some(file) = &options.html {
        let written = std::fs::write(file, page::html(&report)?);
        written.map_err(|cause| format!("{}: {cause}", file.display()))?;
    }
    if options.json {
        report.faults.iter().for_each(print_error);
        let mut out = BufWriter::new(io::stdout().lock());
        serde_json::to_writer_pretty(&mut out, &report).map_err(io::Error::from)?;
        writeln!(out).and_then(|()| out.flush())?;
    } else {
        let columns =
            terminal_size::terminal_size_of(io::stdout()).map(|(width, _)| width.0.into());
        print_lines(&terminal::lines(&report, columns.unwrap_or(WIDTHS[0]).min(WIDTHS[1])))?;
    }
    Ok(ExitCode::SUCCESS)
}

fn read_with_progress(paths: &[PathBuf], query: &Query) -> Result<Archived, Box<dyn Error>> {
    let default = [pcp_env::path("PCP_ARCHIVE_DIR", "/var/log/pcp/pmlogger")];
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
    let reader = || {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["report", "--read-node"]);
        Ok(command)
    };
    let found = read::find(if paths.is_empty() { &default } else { paths })?;
    let archived = read::read(found, query, reader, &mut show);
    bar.finish_and_clear();
    archived
}

fn choose(
    options: &Options,
    subject: &Subject,
    archived: &mut Archived,
    settings: &Settings,
) -> Result<ReportContent, String> {
    let single = |run, runs| ReportContent::Single {
        assessment: Box::new(Assessment::of(run, settings)),
        runs,
    };
    if *subject == Subject::Nodes {
        let run = archived
            .take_whole()
            .ok_or("the archives hold no sample of hwperf's metrics in that time")?;
        return Ok(single(run, Vec::new()));
    }
    let jobs: io::Result<Vec<_>> = archived.take_jobs().collect();
    let jobs = jobs.map_err(|cause| cause.to_string())?;
    let mut runs: Vec<_> = jobs.into_iter().flat_map(Job::into_ranked).collect();
    if let Some(user) = &options.user {
        runs.retain(|run| run.job.as_ref().is_some_and(|job| job.is_owned_by(user)));
    }
    let Subject::Job(id) = subject else {
        let jobs = judge::rank(runs, settings);
        let users = judge::rank_users(&jobs, settings);
        return Ok(ReportContent::Ranking { jobs, users, shown: options.top });
    };
    let spans: Vec<_> = runs.iter().map(|run| run.span).collect();
    match options.run.map_or(runs.len(), |number| number as usize) {
        _ if runs.is_empty() => {
            let is_narrowed = options.user.is_some() || options.since.or(options.until).is_some();
            let narrowed = if is_narrowed { ", for that time and user" } else { "" };
            Err(format!(
                "job {id} is not in the archives of {}{narrowed}",
                archived.nodes_searched()
            ))
        }
        number if number <= runs.len() => Ok(single(runs.swap_remove(number - 1), spans)),
        number => Err(format!("job {id} has no run {number}: it has {}", runs.len())),
    }
}
