//! How commands print and how they end.

pub mod file;

use std::error::Error;
use std::io::{self, Write};
use std::process::ExitCode;

use crate::text::printable;

/// An error is printed, and makes the exit code 1.
pub type CommandResult = Result<ExitCode, Box<dyn Error>>;

pub fn print_error(message: impl ToString) {
    writeln!(io::stderr(), "hwperf: {}", printable(&message.to_string())).ok();
}

pub fn print_lines(lines: &[String]) -> io::Result<()> {
    let mut out = io::BufWriter::new(io::stdout().lock());
    lines.iter().try_for_each(|line| writeln!(out, "{}", printable(line.trim_end())))?;
    out.flush()
}

pub fn print_json(value: &impl serde::Serialize) -> io::Result<()> {
    writeln!(io::stdout(), "{}", serde_json::to_string_pretty(value)?)
}
