//! `hwperf rates`: PCP's derived metrics for the events that the config adds.

use std::collections::BTreeSet;
use std::fs;
use std::process::ExitCode;

use super::options::ConfigOption;
use super::output::{CommandResult, print_lines};
use crate::os::pcp_env;
use crate::text;

/// An event's definition is that of `MODEL_EVENT` in this file, under another name.
const SHIPPED: &str = include_str!("../../config/derived/hwperf.conf");
const MODEL_EVENT: &str = "page_faults";
const PREFIX: &str = "hwrate.event.";
/// Where `Install` puts the output, among PCP's derived metrics.
const OWN_FILE: &str = "hwperf-events.conf";

/// Print a derived metric, hwrate.event.NAME, for each event of the config
///
/// It is the event's count a second, and stays true across a lock, live and in a replayed archive.
/// Install adds these for PCP's tools, so run that again when you have added an event. A name that
/// another file of $PCP_VAR_DIR/config/derived defines is left out.
#[derive(clap::Args)]
#[command(after_long_help = "\
Example, on a machine that has only the archives:
  hwperf rates -c node.toml | sudo tee /var/lib/pcp/config/derived/hwperf-events.conf")]
pub struct Options {
    #[command(flatten)]
    config: ConfigOption,
}

pub fn run(options: Options) -> CommandResult {
    let (events, defined) = (options.config.file().load()?.perf.event_names(), defined_elsewhere());
    let model = SHIPPED.lines().filter(|line| event_of(line) == Some(MODEL_EVENT));
    let define =
        |event: &String| Vec::from_iter(model.clone().map(|line| line.replace(MODEL_EVENT, event)));
    let missing = events.iter().filter(|event| !defined.contains(*event));
    print_lines(&Vec::from_iter(missing.flat_map(define)))?;
    Ok(ExitCode::SUCCESS)
}

/// Every client of PCP would complain of a name that is defined twice.
fn defined_elsewhere() -> BTreeSet<String> {
    let directory = pcp_env::path("PCP_VAR_DIR", "/var/lib/pcp").join("config/derived");
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let others = entries.filter(|entry| entry.file_name() != OWN_FILE);
    let texts = Vec::from_iter(others.flat_map(|entry| text::read_file(&entry.path())));
    texts.iter().flat_map(|text| text.lines().filter_map(event_of)).map(String::from).collect()
}

/// The NAME of a line that defines or describes `hwrate.event.NAME`.
fn event_of(line: &str) -> Option<&str> {
    line.trim_start().strip_prefix(PREFIX)?.split([' ', '\t', '=', '(']).next()
}
