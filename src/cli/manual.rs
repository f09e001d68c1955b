//! The man page `hwperf(1)`: every subcommand's `--help`, on one page.

use std::io::{self, Write};

use clap::Command;
use clap_mangen::Man;

pub fn page(cli: Command) -> io::Result<Vec<u8>> {
    let mut cli = cli.disable_help_subcommand(true);
    cli.build();
    let whole = Man::new(cli.clone())
        .title("HWPERF")
        .source(concat!("hwperf ", env!("CARGO_PKG_VERSION")))
        .manual("Performance Co-Pilot");
    let mut page = Vec::new();
    whole.render_title(&mut page)?;
    whole.render_name_section(&mut page)?;
    whole.render_synopsis_section(&mut page)?;
    whole.render_description_section(&mut page)?;
    for command in cli.get_subcommands().filter(|command| !command.is_hide_set()) {
        let part = Man::new(command.clone());
        let mut text = Vec::new();
        part.render_synopsis_section(&mut text)?;
        part.render_description_section(&mut text)?;
        part.render_options_section(&mut text)?;
        if command.get_after_long_help().or(command.get_after_help()).is_some() {
            part.render_extra_section(&mut text)?;
        }
        writeln!(page, ".SH HWPERF {}", command.get_name().to_uppercase())?;
        for line in String::from_utf8_lossy(&text).lines() {
            writeln!(page, "{}", if line.starts_with(".SH") { ".PP" } else { line })?;
        }
    }
    page.extend(include_bytes!("../../man/hwperf.1.tail"));
    Ok(page)
}
