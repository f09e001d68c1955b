//! A sample as lines of text.

use super::screen::TerminalSize;
use crate::cli::sample::builder::{LiveSample, SampleCell, SampleTable};
use crate::cli::sample::column::Column;
use crate::cli::sample::condition::AgentCondition;
use crate::cli::sample::units::readable;
use crate::text::{printable, shorten};

pub const GAP: usize = 2;
const TABLE_GAP: usize = 4;
/// Room for "999.99", so that columns stay where they are from sample to sample.
const NUMBER_WIDTH: usize = 6;
const LONGEST_TEXT: usize = 40;
/// In a pipe a table is left whole up to this width, for the scripts that read it.
const WIDEST_IN_PIPE: usize = 132;
/// A table that would be cut into more parts is shown with a line for each metric instead.
const MOST_BLOCKS: usize = 2;
const SHORT_CELL: usize = 8;

pub fn lock(sample: &LiveSample, is_through_pmcd: bool) -> String {
    let AgentCondition { held, holders, .. } = &sample.condition;
    let Some(held) = held else { return "lock unknown".into() };
    if !held.is_empty() {
        let held: Vec<_> = held.iter().map(|resource| resource.name()).collect();
        let by = match &holders[..] {
            [] => String::new(),
            [only] => format!(" by {only}"),
            [first, rest @ ..] => format!(" by {first} and {} more", rest.len()),
        };
        let advice = if is_through_pmcd { "" } else { "; if it is yours, use --ignore-lock" };
        return format!("lock held ({}){by}{advice}", held.join(","));
    }
    match sample.locked[0].max(sample.locked[1]).unwrap_or_default() {
        lost if lost.is_zero() => "lock free".into(),
        lost => format!("lock free, but held for {:.2} s of this sample", lost.as_secs_f64()),
    }
}

/// The lines of one table, or of a part of one.
pub type Block = Vec<String>;

pub fn blocks_of(tables: &[SampleTable], terminal_width: Option<usize>) -> Vec<Block> {
    let width = terminal_width.unwrap_or(TerminalSize::default().columns);
    tables.iter().flat_map(|table| table_blocks(table, width, terminal_width.is_none())).collect()
}

/// On a terminal, small blocks stand side by side. An empty line goes before each band of them.
pub fn lines(blocks: Vec<Block>, terminal_width: Option<usize>) -> Vec<String> {
    let mut bands: Vec<Block> = Vec::new();
    for block in blocks {
        let end = bands.last().map_or(0, |band| widest(band) + TABLE_GAP);
        match bands.last_mut() {
            Some(band) if terminal_width.is_some_and(|width| end + widest(&block) <= width) => {
                band.resize(band.len().max(block.len()), String::new());
                for (line, more) in band.iter_mut().zip(block) {
                    *line = format!("{line:<end$}{more}");
                }
            }
            _ => bands.push(block),
        }
    }
    if bands.is_empty() {
        return vec!["no values yet".into()];
    }
    bands.into_iter().flat_map(|band| [String::new()].into_iter().chain(band)).collect()
}

fn table_blocks(table: &SampleTable, width: usize, is_piped: bool) -> Vec<Vec<String>> {
    let (title, headings) = headings(&table.columns);
    let names: Vec<_> = table.rows.iter().map(|row| shown(&row.name)).collect();
    let columns = headings.into_iter().enumerate();
    let columns: Vec<_> = columns.map(|(at, heading)| column_texts(table, at, heading)).collect();
    let left = [vec![title.clone(), String::new()], names.clone()].concat();
    if is_piped && let [whole] = &blocks(&left, &columns, WIDEST_IN_PIPE)[..] {
        return vec![whole.clone()];
    }
    let by_instance = blocks(&left, &columns, width);
    if by_instance.len() <= MOST_BLOCKS || columns.len() <= names.len() {
        return by_instance;
    }
    // Apart, or one long text would make every instance's column wide.
    let (short, long): (Vec<_>, Vec<_>) =
        columns.into_iter().partition(|texts| widest(&texts[2..]) <= SHORT_CELL);
    let parts = [short, long].into_iter().filter(|columns| !columns.is_empty());
    parts.flat_map(|columns| blocks_by_metric(&title, &names, &columns, width)).collect()
}

/// A line for each of `columns`, and a column for each of `names`.
fn blocks_by_metric(
    title: &str,
    names: &[String],
    columns: &[Vec<String>],
    width: usize,
) -> Vec<Vec<String>> {
    let metrics = columns.iter().map(|texts| match &texts[1][..] {
        "" => texts[0].clone(),
        unit => format!("{} ({unit})", texts[0]),
    });
    let left: Vec<_> = [title.into()].into_iter().chain(metrics).collect();
    let instances = names.iter().enumerate().map(|(row, name)| {
        [name].into_iter().chain(columns.iter().map(|texts| &texts[2 + row])).cloned().collect()
    });
    blocks(&left, &Vec::from_iter(instances), width)
}

/// The columns, in parts that fit `width` and that each start with `left`.
fn blocks(left: &[String], columns: &[Vec<String>], width: usize) -> Vec<Vec<String>> {
    let mut blocks: Vec<Vec<String>> = Vec::new();
    for texts in columns {
        let room = GAP + widest(texts).max(NUMBER_WIDTH);
        let fitting = blocks.pop_if(|block| widest(block) + room <= width);
        let left = fitting.as_deref().unwrap_or(left);
        let margin = widest(left);
        let join = |(line, text)| format!("{line:<margin$}{text:>room$}");
        blocks.push(left.iter().zip(texts).map(join).collect());
    }
    blocks
}

fn shown(text: &str) -> String {
    shorten(&printable(text), LONGEST_TEXT).into_owned()
}

pub fn widest(texts: &[String]) -> usize {
    texts.iter().map(|text| text.chars().count()).max().unwrap_or(0)
}

/// The words that all the names start with, and the rest of each. A rate that is named like a
/// metric beside it is marked.
fn headings(columns: &[Column]) -> (String, Vec<String>) {
    let names: Vec<Vec<&str>> = columns
        .iter()
        .map(|column| column.short_name().trim_end_matches(".value").split('.').collect())
        .collect();
    let first = names.first().map_or(&[][..], Vec::as_slice);
    let is_shared =
        |&at: &usize| names.iter().all(|name| name.len() > at + 1 && name[at] == first[at]);
    let shared = (0..first.len()).take_while(is_shared).count();
    let headings = columns.iter().zip(&names).map(|(column, name)| {
        let is_second =
            |other: &Column| other != column && other.short_name() == column.short_name();
        let is_twin = column.is_rate() && columns.iter().any(is_second);
        format!("{}{}", if is_twin { "hwrate:" } else { "" }, name[shared..].join("."))
    });
    (first[..shared].join("."), headings.collect())
}

/// The heading, the unit and the cells. They share one prefix, so that digits line up.
fn column_texts(table: &SampleTable, index: usize, heading: String) -> Vec<String> {
    let cells = || table.rows.iter().map(|row| row.cells[index].as_ref());
    let largest =
        cells().flatten().filter_map(SampleCell::number).map(f64::abs).fold(0.0, f64::max);
    let (divisor, unit) = readable(&table.columns[index].base_unit.unit, largest);
    let places = if matches!(&*unit, "%" | "C") { 1 } else { 2 };
    let text = |cell: Option<&SampleCell>| match cell {
        None => "-".into(),
        Some(SampleCell::Text(text)) => shown(text),
        Some(SampleCell::Whole(number)) if divisor == 1.0 => number.to_string(),
        Some(SampleCell::Whole(number)) => format!("{:.places$}", *number as f64 / divisor),
        Some(SampleCell::Number(number)) => format!("{:.places$}", number / divisor),
    };
    [heading, shown(&unit)].into_iter().chain(cells().map(text)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cli::sample::builder::SampleRow;
    use crate::cli::sample::column::Divisor;
    use crate::cli::sample::units::BaseUnit;
    use crate::metric::MetricId;

    fn shown_in(width: usize) -> String {
        let column = |name: &str, unit| Column {
            name: name.into(),
            indom: None,
            metric: MetricId::new(0, 0),
            divisor: Divisor::Elapsed,
            base_unit: BaseUnit::new(1.0, unit),
            adds_up: true,
        };
        let row = |name: &str, cells: [Option<f64>; 2]| SampleRow {
            name: name.into(),
            cells: cells.map(|cell| cell.map(SampleCell::Number)).into(),
        };
        let tables = [SampleTable {
            columns: vec![column("hwperf.job.read.value", "B/s"), column("hwrate.job.power", "W")],
            rows: vec![row("a", [Some(2.5e9), None]), row("b\x1b", [Some(4e7), Some(120.0)])],
        }];
        let lines = lines(blocks_of(&tables, Some(width)), Some(width));
        lines.iter().map(|line| format!("{line}\n")).collect()
    }

    #[test]
    fn aligns_numbers_under_one_prefix_and_escapes_names() {
        let expected = r"
job        read   power
           GB/s       W
a          2.50       -
b\u{1b}    0.04  120.00
";
        assert_eq!(shown_in(23), expected);
    }

    #[test]
    fn wraps_whole_columns() {
        let text = shown_in(22);
        assert_eq!(text.matches("job").count(), 2);
        assert!(text.lines().all(|line| line.len() <= 22));
    }
}
