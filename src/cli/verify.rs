//! `hwperf verify`: its options and its table.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::ValueEnum;

use super::options::{ConfigOption, SysrootOption};
use super::output::file::OutputKind;
use super::output::{CommandResult, print_json, print_lines};
use crate::verify::{Judgement, Verdict, Verification, Workload, capture};

const CAPTURE: OutputKind =
    OutputKind { name: "an earlier capture", beginning: "# Captured by hwperf " };

/// Run work of known size, and compare hwperf's readings with it
///
/// Run it as root on each new kind of node. It takes about ten seconds, for which it holds the
/// lock. Exits with 1 if a reading is off. What the node lacks, or is too busy to judge, is skipped.
#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    config: ConfigOption,

    #[command(flatten)]
    sysroot: SysrootOption,

    /// Run only these kinds of work
    #[arg(long, value_name = "KIND", value_delimiter = ',')]
    only: Vec<Workload>,

    /// Run the work on this CPU [default: where the program starts]
    #[arg(long, value_name = "NUMBER")]
    cpu: Option<usize>,

    /// Print JSON
    #[arg(long)]
    json: bool,

    /// Run nothing, and write the node's hardware description to FILE, for a bug report
    #[arg(long, value_name = "FILE", conflicts_with_all = ["only", "cpu"])]
    capture: Option<PathBuf>,
}

pub fn run(options: Options) -> CommandResult {
    let (config, sysroot) = (options.config.file().load()?, options.sysroot.get()?);
    if let Some(file) = options.capture {
        let tree = capture::describe(&config, &sysroot);
        match file.as_os_str() == "-" {
            true => io::stdout().write_all(tree.as_bytes())?,
            false => CAPTURE.write(&file, &tree)?,
        }
        return Ok(ExitCode::SUCCESS);
    }
    let workloads =
        if options.only.is_empty() { Workload::value_variants() } else { &options.only };
    let verdicts = Verification { config: &config, sysroot, workloads, cpu: options.cpu }.run()?;
    match options.json {
        true => print_json(&serde_json::json!({ "checks": verdicts })),
        false => print_lines(&table(&verdicts)),
    }?;
    let is_off = verdicts.iter().any(|verdict| verdict.result == Judgement::Fail);
    Ok(if is_off { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

fn table(verdicts: &[Verdict]) -> Vec<String> {
    let width = verdicts.iter().map(|verdict| verdict.name.len()).fold("check".len(), usize::max);
    let figures = |[expected, measured, unit, tolerance]: [&str; 4]| {
        format!("{expected:>12}  {measured:>12}  {unit:12}  {tolerance:>9}")
    };
    let row = |name: &str, result: &str, rest: &str| format!("{name:width$}  {result:7}  {rest}");
    let mut lines =
        vec![row("check", "result", &figures(["expected", "measured", "unit", "tolerance"]))];
    for Verdict { name, comparison, result, reason } in verdicts {
        let rest = comparison.map_or(reason.clone(), |one| {
            let [expected, measured] = [one.expected, one.measured].map(|n| n.to_string());
            let tolerance = format!("{}%", one.tolerance_percent);
            let figures = figures([&expected, &measured, one.unit, &tolerance]);
            format!("{figures}  {reason}").trim_end().to_owned()
        });
        let result = match result {
            Judgement::Pass => "pass",
            Judgement::Fail => "FAIL",
            Judgement::Skipped => "skipped",
        };
        lines.push(row(name, result, &rest));
    }
    let [passed, failed, skipped] = [Judgement::Pass, Judgement::Fail, Judgement::Skipped]
        .map(|result| verdicts.iter().filter(|verdict| verdict.result == result).count());
    lines.push(format!("{passed} passed, {failed} failed, {skipped} skipped"));
    if failed > 0 {
        lines.push("Please report this, with the file from: hwperf verify --capture FILE".into());
    }
    lines
}
