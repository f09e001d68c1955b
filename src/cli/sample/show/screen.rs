//! Draws each sample over the last one.

use std::io::{self, Write};

use terminal_size::{Height, Width, terminal_size_of};

use crate::text::printable;

const HOME: &str = "\x1b[H";
const CLEAR_SCREEN: &str = "\x1b[2J";
const CLEAR_LINE: &str = "\x1b[2K";
const CLEAR_BELOW: &str = "\x1b[J";

#[derive(Clone, Copy)]
pub struct TerminalSize {
    pub columns: usize,
    pub rows: usize,
}

impl TerminalSize {
    /// `None` unless standard output is a terminal that knows its size.
    pub fn of_stdout() -> Option<Self> {
        let (Width(columns), Height(rows)) = terminal_size_of(io::stdout())?;
        Some(Self { columns: columns.into(), rows: rows.into() })
    }

    /// The last row is the cursor's.
    pub fn has_room_for(self, lines: &[String]) -> bool {
        lines.len() < self.rows
    }
}

impl Default for TerminalSize {
    fn default() -> Self {
        Self { columns: 80, rows: 24 }
    }
}

#[derive(Default)]
pub struct Screen {
    has_drawn: bool,
}

impl Screen {
    pub fn draw(&mut self, mut lines: Vec<String>, size: TerminalSize) -> io::Result<()> {
        if !size.has_room_for(&lines) {
            let hidden = lines.split_off(size.rows.saturating_sub(2)).len();
            lines.push(format!(
                "({hidden} more lines: name some metrics, or use --count to scroll)"
            ));
        }
        let mut frame = format!("{}{HOME}", if self.has_drawn { "" } else { CLEAR_SCREEN });
        for line in &lines {
            let cut: String = printable(line.trim_end()).chars().take(size.columns).collect();
            frame += &format!("{CLEAR_LINE}{cut}\n");
        }
        self.has_drawn = true;
        let mut out = io::stdout().lock();
        out.write_all((frame + CLEAR_BELOW).as_bytes())?;
        out.flush()
    }
}
