//! `hwperf sample`: prints live readings, the agent's or those of sources in this process.
//!
//! `filters` picks the columns, a `reader` fetches their metrics, `builder` turns two fetches into a
//! sample, and `show` prints it.

mod builder;
mod column;
mod condition;
mod filters;
mod job;
mod pmcd;
mod rates;
mod reader;
mod show;
mod units;

use std::error::Error;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use clap::{ArgAction, Args, Command};
use nix::sys::signal::Signal;

use super::options::{ConfigOption, SysrootOption};
use super::output::{CommandResult, print_error};
use crate::agent::{Agent, RunningAgent};
use crate::lock::agent_file::AgentFile;
use crate::lock::client::visible_holders;
use crate::os::signal;
use crate::os::waker::Waker;
use crate::settings::parse_duration_or_seconds;
use builder::{SampleBuilder, SampleChoice};
use condition::AgentCondition;
use filters::MetricFilters;
use job::JobPresence;
use pmcd::PmcdReader;
use reader::{InProcess, MetricReader};
use show::{CounterSharing, OutputFormat, Printer};

/// These are caught once, so that the sources can stop in order.
const STOP: &[Signal] = &[Signal::SIGHUP, Signal::SIGINT, Signal::SIGTERM];
/// The options that make the tool count in its own process.
const IN_PROCESS: [&str; 3] = ["config", "sysroot", "ignore_lock"];
const SHORTEST_INTERVAL: Duration = Duration::from_millis(10);
/// Beyond this many CPUs, a row for each no longer fits a terminal.
const MOST_CPU_ROWS: usize = 16;

/// Print live readings and rates
///
/// Where the agent runs, any user gets its readings through pmcd. Elsewhere, and with --config,
/// --sysroot or --ignore-lock, it counts in this process: that needs the agent's privilege, and
/// it releases the counters while someone holds the lock. A rate is a count over the time for which it was really
/// measured, so a lock never dilutes it; "-" stands for no value.
///
/// On a terminal and without --count, each sample replaces the last. Exits with 1 if there is
/// nothing to read here.
#[derive(Args)]
#[command(
    disable_help_flag = true,
    after_long_help = "\
Examples:
  hwperf sample
  hwperf sample --job 4711 --host node7
  hwperf sample -t 5s ipc uncore.memory
  hwperf sample --csv -s 60 'gpu.prof.*_active' > run.csv
  sudo hwperf lock -- hwperf sample --ignore-lock"
)]
pub struct Options {
    /// Show the metrics with these words in their name, such as "gpu", "cpu.flops" or
    /// "*.energy.*", or the one of a DCGM field [default: an overview]
    #[arg(value_name = "METRIC")]
    filters: Vec<String>,

    /// Show only these jobs, with their CPUs and GPUs, until they end; written as for sacct
    #[arg(short, long, value_name = "ID", value_delimiter = ',')]
    job: Vec<String>,

    /// Read the agent behind this pmcd, named as for `pminfo -h`; -h HOST works too
    #[arg(short = 'H', long, conflicts_with_all = IN_PROCESS)]
    host: Option<String>,

    /// PCP's tools take a host after -h, and other tools print their help at -h alone.
    #[arg(short = 'h', value_name = "HOST", hide = true, conflicts_with = "host")]
    #[arg(conflicts_with_all = IN_PROCESS)]
    host_or_help: Option<Option<String>>,

    /// PCP's tools replay an archive with -a. This one says which command does that.
    #[arg(short, long, hide = true)]
    archive: Option<Option<PathBuf>>,

    #[command(flatten)]
    config: ConfigOption,

    #[command(flatten)]
    sysroot: SysrootOption,

    /// The time between samples, such as 500ms or 2s; a bare number is seconds
    #[arg(short = 't', long, default_value = "1s", value_parser = parse_interval)]
    interval: Duration,

    /// Stop after this many samples
    #[arg(short = 's', long, short_alias = 'n', value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,

    /// One row for each CPU, or for each socket [default: socket in a table of over 16 CPUs]
    #[arg(long, value_enum)]
    per: Option<RowGrouping>,

    /// Count even while the lock is held: for when you hold it yourself
    #[arg(long)]
    ignore_lock: bool,

    /// Print CSV: time, metric, instance, value and unit
    #[arg(long, conflicts_with = "json")]
    csv: bool,

    /// Print a line of JSON for each sample
    #[arg(long)]
    json: bool,

    /// Print help
    #[arg(long, action = ArgAction::Help)]
    help: Option<bool>,
}

impl Options {
    fn format(&self) -> OutputFormat {
        if self.csv {
            OutputFormat::Csv
        } else if self.json {
            OutputFormat::Json
        } else if self.count.is_none() {
            OutputFormat::redrawn_if_possible()
        } else {
            OutputFormat::Scrolling
        }
    }

    fn competes_with_agent(&self, lockfiles: &[PathBuf]) -> bool {
        let Some(path) = lockfiles.first() else { return false };
        let holds_lock = self.ignore_lock && visible_holders(path).is_ok_and(|all| !all.is_empty());
        AgentFile::beside(path).is_ok_and(|file| file.is_agent_running()) && !holds_lock
    }
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum RowGrouping {
    Cpu,
    Socket,
}

fn parse_interval(text: &str) -> Result<Duration, String> {
    let interval = parse_duration_or_seconds(text)?;
    if interval < SHORTEST_INTERVAL {
        return Err(format!("the shortest interval is {SHORTEST_INTERVAL:?}"));
    }
    Ok(interval)
}

/// Where the readings come from.
struct Readings {
    reader: Box<dyn MetricReader>,
    sharing: CounterSharing,
    /// The sources in this process, which stop when it is dropped.
    agent: Option<RunningAgent>,
    /// Why the agent is not read, if it would have been.
    pmcd_error: Option<String>,
}

impl Readings {
    fn open(options: &Options) -> Result<Self, Box<dyn Error>> {
        if options.config.is_given() || options.sysroot.is_given() || options.ignore_lock {
            return Self::in_process(options, None);
        }
        let host = options.host.as_deref().unwrap_or("local:");
        let refusal = |error| format!("no hwperf agent answers through pmcd at {host} ({error})");
        match PmcdReader::connect(host).map_err(refusal) {
            Ok(reader) => {
                let sharing = CounterSharing { is_through_pmcd: true, ..Default::default() };
                Ok(Self { reader: Box::new(reader), sharing, agent: None, pmcd_error: None })
            }
            Err(error) if options.host.is_some() => Err(error.into()),
            Err(error) => Self::in_process(options, Some(error)),
        }
    }

    fn in_process(options: &Options, pmcd_error: Option<String>) -> Result<Self, Box<dyn Error>> {
        let (config, sysroot) = (options.config.file().load()?, options.sysroot.get()?);
        let lockfiles = config.lockfiles();
        let sharing = CounterSharing {
            is_through_pmcd: false,
            ignores_lock: options.ignore_lock,
            competes_with_agent: options.competes_with_agent(&lockfiles),
        };
        let honoured = if options.ignore_lock { Vec::new() } else { lockfiles };
        let agent = Agent::start_in_tool(&config, sysroot, honoured)?;
        let reader = Box::new(InProcess(agent.dispatcher()));
        Ok(Self { reader, sharing, agent: Some(agent), pmcd_error })
    }
}

pub fn run(mut options: Options) -> CommandResult {
    match options.host_or_help.take() {
        Some(None) => {
            Options::augment_args(Command::new("hwperf sample")).print_help()?;
            return Ok(ExitCode::SUCCESS);
        }
        Some(host) => options.host = host,
        None => {}
    }
    if options.archive.is_some() {
        return Err(
            "sample shows live readings; `hwperf report -a` and `pmrep -a` read archives".into()
        );
    }
    let is_table = !options.csv && !options.json;
    let filters = MetricFilters::new(&options.filters, is_table)?;
    let waker = Waker::new()?;
    signal::catch_once(STOP, &waker)?;
    let Readings { reader, sharing, agent: _agent, pmcd_error } = Readings::open(&options)?;
    let most_cpus = match options.per {
        Some(RowGrouping::Socket) => 0,
        None if is_table => MOST_CPU_ROWS,
        _ => usize::MAX,
    };
    let (is_overview, ignores_lock) = (filters.is_overview(), options.ignore_lock);
    let may_group = is_overview && options.per.is_none();
    let choice =
        SampleChoice { filters, jobs: options.job.clone(), most_cpus, may_group, ignores_lock };
    let mut builder = SampleBuilder::new(reader, choice)?;
    let mut printer = Printer::new(options.format(), sharing, is_overview)?;
    let (job, mut has_found_job) = (options.job.join(","), false);
    let mut due = Instant::now();
    let mut left = options.count.unwrap_or(u64::MAX);
    while left > 0 {
        due += options.interval;
        if due < Instant::now() {
            // After a stop or a blocked pipe, do not catch up in a burst.
            due = Instant::now() + options.interval;
        }
        if is_stopped_before(due, &waker) {
            break;
        }
        let sample = builder.sample();
        let condition = &sample.condition;
        let is_answering = !condition.sources.is_empty();
        let stopped_search = condition.sources.iter().find(|s| s.name == "jobs" && s.is_stopped());
        match (&sample.jobs, stopped_search) {
            (Some(JobPresence::Running), _) => has_found_job = true,
            (Some(JobPresence::Absent(_)), _) if has_found_job => {
                print_error(format!("job {job} has ended"));
                break;
            }
            (Some(JobPresence::Absent(parts)), _) => {
                let hint = parts.as_ref().map(|parts| format!("; name one of its parts: {parts}"));
                let hint = hint.unwrap_or_default();
                return Err(format!("job {job} is not running on this node{hint}").into());
            }
            (Some(JobPresence::Unknown), Some(source)) if !has_found_job => {
                return Err(format!("cannot look for job {job}: {}", source.describe()).into());
            }
            _ => {}
        }
        left -= 1;
        let is_released = condition.held.as_ref().is_some_and(|held| !held.is_empty());
        let has_failed = left == 0 && !builder.has_read() && !is_released;
        // Rows that were there may come back: the agent may be stopping, or have no job just now.
        let may_get_values = builder.has_read()
            || has_live_hardware(condition)
            || sample.jobs == Some(JobPresence::Unknown);
        // Scripts get a record for every sample.
        let is_hopeless = sample.tables.is_empty() && is_answering && !may_get_values;
        if !is_hopeless && (!has_failed || options.csv || options.json) {
            printer.print(&sample)?;
        }
        if is_hopeless || has_failed {
            pmcd_error.iter().for_each(print_error);
            return Err(explain_nothing(condition, &builder).into());
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn is_stopped_before(deadline: Instant, waker: &Waker) -> bool {
    while !signal::take(STOP) {
        if Instant::now() >= deadline {
            return false;
        }
        waker.wait(None, deadline);
    }
    true
}

/// Jobs only divide up what the hardware sources read, so they are no reason to wait for values.
fn has_live_hardware(condition: &AgentCondition) -> bool {
    condition.sources.iter().any(|source| source.is_hardware && source.may_give_values())
}

/// A node without jobs is normal, so jobs are mentioned only for a fault, or if they were asked for.
fn explain_nothing(condition: &AgentCondition, builder: &SampleBuilder) -> &'static str {
    let shown = Vec::from_iter(condition.sources.iter().filter(|s| builder.shows(s.name)));
    for source in &shown {
        if source.is_hardware || source.has_fault() || shown.len() == 1 {
            print_error(source.describe());
        }
    }
    "no metric has a value here"
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_intervals_with_and_without_a_unit() {
        assert_eq!(parse_interval(".5"), Ok(Duration::from_millis(500)));
        assert_eq!(parse_interval("1e-1"), Ok(Duration::from_millis(100)));
        assert_eq!(parse_interval("2m"), Ok(Duration::from_secs(120)));
        for bad in ["0", "1ms", "-1", "nan", "inf", "soon", "", "1M"] {
            assert!(parse_interval(bad).is_err(), "{bad}");
        }
    }
}
