//! Lays out the main readings so that a whole node fits a terminal: a line for each socket, GPU and
//! job, under one line of headings.

use std::collections::BTreeMap;

use super::screen::TerminalSize;
use super::sections::{self, Field, Readings, Section};
use super::table::{self, Block, GAP, widest};
use crate::cli::sample::builder::{SampleCell, SampleRow, SampleTable};
use crate::cli::sample::filters::is_detail;
use crate::report::words::natural_key;
use crate::text::{printable, shorten};

const LONGEST_TEXT: usize = 20;

/// By their names.
type Rows = Vec<(String, Readings)>;

pub fn blocks_of(tables: &[SampleTable], terminal_width: Option<usize>) -> Vec<Block> {
    let mut jobs = rows_of(&sections::JOBS, tables);
    for (name, job) in &mut jobs {
        let mut ids = ["array_id", "het_id", "id"].into_iter().filter_map(|key| job.text(key));
        *name = ids.next().unwrap_or(name).to_owned();
    }
    jobs.sort_by_cached_key(|(name, _)| natural_key(name));
    let with_jobs = |section, list| with_holders(rows_of(section, tables), &jobs, list);
    let (gpus, migs) =
        (with_jobs(&sections::GPUS, "gpu.list"), with_jobs(&sections::MIG, "gpu.mig"));

    let width = terminal_width.unwrap_or(TerminalSize::default().columns);
    let plain = |section| block(section, &rows_of(section, tables), width);
    let mut blocks = vec![plain(&sections::CPUS), block(&sections::GPUS, &gpus, width)];
    blocks.extend(sections::JETSON.iter().map(plain));
    blocks.extend([block(&sections::JOBS, &jobs, width), block(&sections::MIG, &migs, width)]);
    let details = Vec::from_iter(tables.iter().filter_map(details_of));
    blocks.into_iter().flatten().chain(table::blocks_of(&details, terminal_width)).collect()
}

/// Rows of the same name in several tables become one, as do a socket's cores and its memory.
fn rows_of(section: &Section, tables: &[SampleTable]) -> Rows {
    let (mut rows, mut places) = (Rows::new(), BTreeMap::new());
    for (subtree, table) in section.subtrees.iter().flat_map(|s| tables.iter().map(move |t| (s, t)))
    {
        for (at, column) in table.columns.iter().enumerate().filter(|(_, c)| !is_detail(c)) {
            let below = column.short_name().strip_prefix(subtree);
            let Some(key) = below.filter(|key| key.is_empty() || key.starts_with('.')) else {
                continue;
            };
            for row in &table.rows {
                let name = match &*row.name {
                    "" => subtree.rsplit('.').next().unwrap_or_default(),
                    name => name,
                };
                let place = *places.entry(name).or_insert_with(|| {
                    rows.push((name.into(), Readings::default()));
                    rows.len() - 1
                });
                rows[place].1.0.insert(key.trim_start_matches('.').into(), row.cells[at].clone());
            }
        }
    }
    rows
}

/// Gives each GPU the job and the user that hold it, by this list of each job's.
fn with_holders(mut gpus: Rows, jobs: &Rows, list: &str) -> Rows {
    let holds =
        |job: &Readings, gpu: &str| job.text(list).is_some_and(|l| l.split(',').any(|g| g == gpu));
    for (name, gpu) in gpus.iter_mut().filter(|_| !jobs.is_empty()) {
        let holders = Vec::from_iter(jobs.iter().filter(|(_, job)| holds(job, name)));
        let (job, user) = match holders[..] {
            [] => (None, None),
            [(id, job)] => (Some(id.clone()), job.text("user")),
            [(_, first), ..] => {
                let is_its =
                    |user: &&str| holders.iter().all(|(_, job)| job.text("user") == Some(user));
                (Some(format!("{} jobs", holders.len())), first.text("user").filter(is_its))
            }
        };
        gpu.0.insert("job".into(), job.map(|job| SampleCell::Text(job.into())));
        gpu.0.insert("user".into(), user.map(|user| SampleCell::Text(user.into())));
    }
    gpus
}

/// Leaves out the fields that no row has, and then the least needed until the rest fit.
fn block(section: &Section, rows: &Rows, width: usize) -> Option<Block> {
    let shown = |text: &str| shorten(&printable(text), LONGEST_TEXT).into_owned();
    let names = Vec::from_iter(
        [section.title.into()].into_iter().chain(rows.iter().map(|row| shown(&row.0))),
    );
    let mut columns: Vec<(&Field, Vec<String>)> = Vec::new();
    for field in section.fields.iter().filter(|f| rows.iter().any(|(_, row)| row.has(f.key))) {
        let cells = rows.iter().map(|(_, row)| shown(&field.text(row)));
        columns.push((field, [field.heading.into()].into_iter().chain(cells).collect()));
    }
    let room = |(field, texts): &(&Field, Vec<String>)| widest(texts).max(field.width);
    while widest(&names) + columns.iter().map(|column| GAP + room(column)).sum::<usize>() > width {
        let spare = (0..columns.len()).filter(|&at| columns[at].0.rank > 0);
        let Some(at) = spare.max_by_key(|&at| columns[at].0.rank) else { break };
        columns.remove(at);
    }
    let margin = widest(&names);
    let mut lines = Vec::from_iter(names.iter().map(|name| format!("{name:<margin$}")));
    for column @ (field, texts) in &columns {
        let room = room(column);
        for (line, text) in lines.iter_mut().zip(texts) {
            *line += &match field.is_text {
                true => format!("{:GAP$}{text:<room$}", ""),
                false => format!("{:GAP$}{text:>room$}", ""),
            };
        }
    }
    (!columns.is_empty()).then(|| lines.iter().map(|line| line.trim_end().to_owned()).collect())
}

fn details_of(table: &SampleTable) -> Option<SampleTable> {
    let kept = Vec::from_iter((0..table.columns.len()).filter(|&at| is_detail(&table.columns[at])));
    let row = |row: &SampleRow| SampleRow {
        name: row.name.clone(),
        cells: kept.iter().map(|&at| row.cells[at].clone()).collect(),
    };
    let columns = Vec::from_iter(kept.iter().map(|&at| table.columns[at].clone()));
    (!kept.is_empty()).then(|| SampleTable { columns, rows: table.rows.iter().map(row).collect() })
}
