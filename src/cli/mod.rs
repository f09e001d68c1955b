//! `hwperf`, the users' tool.

mod child;
mod guard;
mod inspect;
mod list;
mod lock;
mod manual;
mod options;
mod output;
mod prometheus;
mod rates;
mod report;
mod sample;
mod setup;
mod slurm;
mod status;
mod sys;
mod trace;
mod unlock;
mod verify;

use std::io;
use std::process::ExitCode;

use clap::{Arg, CommandFactory, FromArgMatches, Parser, Subcommand};

use output::print_error;

/// Borrow hardware counters from the hwperf agent, and see what it collects
#[derive(Parser)]
#[command(name = "hwperf", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Lock(lock::Options),
    Unlock(unlock::Options),
    Status(status::Options),
    Check(inspect::Options),
    Verify(verify::Options),
    List(list::Options),
    Sample(sample::Options),
    Report(report::Options),
    Trace(trace::Options),
    Prometheus(prometheus::Options),
    Rates(rates::Options),
    Setup(setup::Options),
    Slurm(slurm::Options),
}

fn parse() -> Result<Cli, clap::Error> {
    // This concerns only the options that take one of a few words.
    let in_any_case = |arg: Arg| {
        let takes_value = arg.get_action().takes_values();
        arg.ignore_case(takes_value)
    };
    let command = Cli::command().mut_subcommands(|command| command.mut_args(in_any_case));
    let words = report::flag_each_archive(std::env::args_os().collect());
    Cli::from_arg_matches(&command.try_get_matches_from(words)?)
}

pub fn main() -> ExitCode {
    let cli = match parse() {
        Ok(cli) => cli,
        Err(error)
            if error.use_stderr()
                && std::env::args_os()
                    .nth(1)
                    .is_some_and(|name| name == "lock" || name == "trace") =>
        {
            // Any other code could be the command's own.
            error.print().ok();
            return lock::FAILED.into();
        }
        Err(error) => error.exit(),
    };
    let outcome = match cli.command {
        Command::Lock(options) => Ok(lock::run(options)),
        Command::Unlock(options) => unlock::run(options),
        Command::Status(options) => status::run(options),
        Command::Check(options) => inspect::run(options),
        Command::Verify(options) => verify::run(options),
        Command::List(options) => list::run(options),
        Command::Sample(options) => sample::run(options),
        Command::Report(options) => report::run(options),
        Command::Trace(options) => Ok(trace::run(options)),
        Command::Prometheus(options) => prometheus::run(options),
        Command::Rates(options) => rates::run(options),
        Command::Setup(options) => setup::run(options, Cli::command()),
        Command::Slurm(options) => slurm::run(options),
    };
    outcome.unwrap_or_else(|error| {
        let kind = error.downcast_ref::<io::Error>().map(io::Error::kind);
        if kind == Some(io::ErrorKind::BrokenPipe) {
            return ExitCode::SUCCESS;
        }
        print_error(error);
        ExitCode::FAILURE
    })
}
