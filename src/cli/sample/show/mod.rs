//! Prints samples in the chosen format, with the reasons for readings that are missing.

mod overview;
mod records;
mod screen;
mod sections;
mod table;

use std::io::{self, IsTerminal};

use chrono::{DateTime, Local};

use super::builder::{LiveSample, SampleTable};
use super::condition::AgentCondition;
use crate::cli::output::{print_error, print_lines};
use crate::text::wrap;
use screen::{Screen, TerminalSize};

pub struct Printer {
    format: OutputFormat,
    sharing: CounterSharing,
    is_overview: bool,
    printed_notes: Vec<String>,
}

pub enum OutputFormat {
    Scrolling,
    Redrawn(Screen),
    Csv,
    Json,
}

impl OutputFormat {
    /// Tables, each drawn over the last where the terminal allows it.
    pub fn redrawn_if_possible() -> Self {
        let can_redraw =
            io::stdout().is_terminal() && std::env::var("TERM").is_ok_and(|term| term != "dumb");
        if can_redraw { Self::Redrawn(Screen::default()) } else { Self::Scrolling }
    }
}

/// How this command stands to the lock and to the agent.
#[derive(Default)]
pub struct CounterSharing {
    pub is_through_pmcd: bool,
    pub ignores_lock: bool,
    pub competes_with_agent: bool,
}

impl Printer {
    pub fn new(
        format: OutputFormat,
        sharing: CounterSharing,
        is_overview: bool,
    ) -> io::Result<Self> {
        if matches!(format, OutputFormat::Csv) {
            records::print_csv_header()?;
        }
        Ok(Self { format, sharing, is_overview, printed_notes: Vec::new() })
    }

    fn notes(&self, condition: &AgentCondition) -> Vec<String> {
        const COMPETING: &str = "the agent is running, and both compete for the same counters; \
                                 --host local: shows its readings";
        let mut notes = Vec::new();
        if self.sharing.competes_with_agent {
            notes.push(COMPETING.into());
        }
        if condition.sources.is_empty() {
            notes.push("the agent does not answer".into());
        }
        let faulty = condition.sources.iter().filter(|source| source.has_fault());
        notes.extend(faulty.map(|source| source.describe()));
        notes
    }

    pub fn print(&mut self, sample: &LiveSample) -> io::Result<()> {
        let notes = self.notes(&sample.condition);
        if !matches!(self.format, OutputFormat::Redrawn(_)) {
            notes.iter().filter(|note| !self.printed_notes.contains(note)).for_each(print_error);
            self.printed_notes.clone_from(&notes);
        }
        let size = TerminalSize::of_stdout();
        let view = TextView { sample, sharing: &self.sharing, is_overview: self.is_overview };
        match &mut self.format {
            OutputFormat::Scrolling => {
                print_lines(&[view.lines(&[], size), vec![String::new()]].concat())
            }
            OutputFormat::Redrawn(screen) => {
                let size = size.unwrap_or_default();
                screen.draw(view.lines(&notes, Some(size)), size)
            }
            OutputFormat::Csv => records::print_csv(sample),
            OutputFormat::Json => records::print_json(sample),
        }
    }
}

struct TextView<'a> {
    sample: &'a LiveSample,
    sharing: &'a CounterSharing,
    is_overview: bool,
}

impl TextView<'_> {
    /// The notes go below the first line, where a tall sample cannot push them out. A sample that is
    /// too tall for the terminal has its CPUs grouped, and then loses its empty lines.
    fn lines(&self, notes: &[String], size: Option<TerminalSize>) -> Vec<String> {
        let (sample, width) = (self.sample, size.map(|size| size.columns));
        let lock = match self.sharing.ignores_lock {
            true => "lock ignored".into(),
            false => table::lock(sample, self.sharing.is_through_pmcd),
        };
        let mut top =
            vec![format!("{}  {lock}", DateTime::<Local>::from(sample.time).format("%T"))];
        top.extend(notes.iter().flat_map(|note| wrap(note, size.unwrap_or_default().columns)));
        let with = |tables: &[SampleTable]| {
            let blocks = if self.is_overview { overview::blocks_of } else { table::blocks_of };
            [top.clone(), table::lines(blocks(tables, width), width)].concat()
        };
        let fits = |lines: &[String]| size.is_none_or(|size| size.has_room_for(lines));
        let mut lines = with(&sample.tables);
        if let Some(tables) = sample.tables_by_socket.as_ref().filter(|_| !fits(&lines)) {
            lines = with(tables);
        }
        if self.is_overview && !fits(&lines) {
            lines.retain(|line| !line.is_empty());
        }
        lines
    }
}
