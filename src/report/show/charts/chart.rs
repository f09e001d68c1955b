//! A quantity over time: a band from the least to the most, over a heat map of its rows.

use std::fmt::Write;

use super::axis::{Tick, ValueAxis, rounded, time_ticks};
use crate::report::account::Quantity::{self, *};
use crate::report::read::CHART_BINS;
use crate::report::run::{NodeRun, PartKind, Run};
use crate::report::series::{TimeGrid, TimeSeries, TimeSpan};
use crate::report::show::parts::LAYOUTS;
use crate::report::words;
use crate::text::printable;

pub const WIDTH: f64 = 540.0;
pub const LEFT: f64 = 104.0;
pub const RIGHT: f64 = WIDTH - 24.0;
pub const TOP: f64 = 8.0;
const BAND_HEIGHT: f64 = 112.0;
/// Of the heat map, at most, and of each of its rows.
const MAP_HEIGHT: f64 = 192.0;
const ROW_HEIGHT: f64 = 13.0;
const LABEL_HEIGHT: f64 = 11.0;
const MOST_ROWS: usize = 64;
const LONGEST_LABEL: usize = 14;
const SHADES: usize = 8;
const MOST_EVENTS: usize = 12;

const CHARTED: [(Quantity, &str, &str); 17] = [
    (CpuTime, "CPU load", "%"),
    (GpuBusy, "GPU load", "%"),
    (Flops, "Arithmetic", "FLOP/s"),
    (Ipc, "Instructions per cycle", "IPC"),
    (Memory, "Memory in use", "B"),
    (MemoryTraffic, "Memory traffic", "B/s"),
    (SmActive, "GPU SM activity", "%"),
    (TensorActive, "GPU tensor activity", "%"),
    (DramActive, "GPU memory activity", "%"),
    (GpuMemory, "GPU memory in use", "B"),
    (GpuEnergy, "Power of a GPU", "W"),
    (GpuClock, "GPU clock", "Hz"),
    (CpuEnergy, "CPU power", "W"),
    (DramEnergy, "DRAM power", "W"),
    (BoardEnergy, "Board power", "W"),
    (MemoryControllerLoad, "Memory controller load", "%"),
    (Temperature, "Temperature", "°C"),
];
/// These are unlike each other, so they get a heat map and no band.
const MAPPED: [(PartKind, Quantity, &str, &str); 3] = [
    (PartKind::CudaThread, KernelTime, "GPU time by thread", "%"),
    (PartKind::Engine, EngineBusy, "Engine load", "%"),
    (PartKind::Rail, BoardEnergy, "Power by rail", "W"),
];

pub struct Chart {
    pub title: String,
    /// What the rows are.
    pub caption: String,
    pub unit: String,
    pub band: Option<Band>,
    pub map: Option<HeatMap>,
    pub time_ticks: Vec<Tick>,
    /// Where the time axis is.
    pub bottom: f64,
}

/// Its shapes are SVG paths.
pub struct Band {
    pub ticks: Vec<Tick>,
    pub range: String,
    pub median: String,
    pub locked: String,
    pub bottom: f64,
}

pub struct HeatMap {
    pub labels: Vec<Tick>,
    /// From the lightest, which is 0.
    pub shades: Vec<String>,
    pub locked: String,
    pub unmeasured: String,
    /// The value of the darkest shade.
    pub top: String,
}

struct ChartRow {
    name: String,
    values: Vec<Option<f64>>,
    locked: Vec<bool>,
}

struct ChartFrame {
    span: TimeSpan,
    grid: TimeGrid,
}

pub fn charts(run: &Run) -> Vec<Chart> {
    let frame = ChartFrame { span: run.span, grid: TimeGrid::over(run.span, CHART_BINS) };
    let mut events: Vec<_> = run.nodes.iter().flat_map(|node| &node.events).collect();
    events.sort();
    events.dedup();
    let events = events.into_iter().map(|name| (Event(name.as_str().into()), &**name, "/s"));
    if run.span.seconds() == 0.0 {
        return Vec::new();
    }
    let [threads, engines, rails] = MAPPED.map(|(kind, quantity, title, unit)| {
        frame.chart(title, unit, "", frame.part_rows(run, kind, &quantity))
    });
    // Charts with the same rows are of one height, so they go side by side.
    let (mut of_gpus, mut of_nodes) = (Vec::from_iter(threads), Vec::new());
    for (quantity, title, unit) in CHARTED.into_iter().chain(events.take(MOST_EVENTS)) {
        let gpus = frame.part_rows(run, PartKind::Gpu, &quantity);
        if (1..=MOST_ROWS).contains(&gpus.len()) {
            of_gpus.extend(frame.chart(title, unit, "GPU", gpus));
            continue;
        }
        let row = |node: &NodeRun| {
            Some(frame.row(node, &node.node, &quantity, node.account.series(&quantity)?))
        };
        of_nodes.extend(frame.chart(
            title,
            unit,
            "node",
            run.nodes.iter().filter_map(row).collect(),
        ));
    }
    of_gpus.into_iter().chain(of_nodes).chain(engines).chain(rails).collect()
}

impl ChartFrame {
    fn x(&self, time: f64) -> f64 {
        let share = ((time - self.span.start) / self.span.seconds()).clamp(0.0, 1.0);
        rounded(LEFT + share * (RIGHT - LEFT))
    }

    /// Of the start of a bin.
    fn edge(&self, bin: usize) -> f64 {
        self.x(self.grid.bin(bin).start)
    }

    fn row(
        &self,
        node: &NodeRun,
        name: &str,
        quantity: &Quantity,
        series: &TimeSeries,
    ) -> ChartRow {
        let lock = match quantity {
            Ipc | Flops | MemoryTraffic | CpuEnergy | DramEnergy | Event(_) => Some(CpuLock),
            _ => quantity.is_profiled().then_some(GpuLock),
        };
        let lock = lock.and_then(|lock| node.account.series(&lock)).map(|lock| lock.on(self.grid));
        let is_locked = |bin: usize| lock.as_ref().is_some_and(|lock| lock[bin].amount > 0.0);
        ChartRow {
            name: name.into(),
            values: series.on(self.grid).into_iter().map(|bin| bin.rate()).collect(),
            locked: (0..self.grid.bins).map(is_locked).collect(),
        }
    }

    fn part_rows(&self, run: &Run, kind: PartKind, quantity: &Quantity) -> Vec<ChartRow> {
        let mut rows = Vec::new();
        let Some(layout) = LAYOUTS.iter().find(|layout| layout.kind == kind) else { return rows };
        for node in &run.nodes {
            for part in layout.parts(node) {
                let name = match run.nodes.len() {
                    1 => part.name.into(),
                    _ => format!("{} {}", node.node, part.name),
                };
                let series = part.account.and_then(|account| account.series(quantity));
                rows.extend(series.map(|series| self.row(node, &name, quantity, series)));
            }
        }
        rows
    }

    /// Without a noun for the rows, there is no band.
    fn chart(&self, title: &str, unit: &str, noun: &str, rows: Vec<ChartRow>) -> Option<Chart> {
        let highest =
            rows.iter().flat_map(|row| &row.values).flatten().copied().reduce(f64::max)?;
        // A map alone is there to tell its rows apart, however small their shares.
        let highest = if unit == "%" && !noun.is_empty() { highest.max(1.0) } else { highest };
        let (axis, count) = (ValueAxis::new(highest, unit), rows.len());
        let band = (!noun.is_empty()).then(|| self.band(&rows, &axis));
        let mut bottom = band.as_ref().map_or(TOP, |band| band.bottom);
        let mut caption = String::new();
        if band.is_some() && count > 1 {
            caption = format!("least, median and most of {}", words::counted(count, noun));
            bottom += 10.0;
        }
        if count > MOST_ROWS {
            caption += &format!("; the map has the {MOST_ROWS} furthest from the median");
        }
        let map =
            (band.is_none() || count > 1).then(|| self.map(&extremes(rows), &axis, &mut bottom));
        let time_ticks = time_ticks(self.span, |time| self.x(time));
        Some(Chart {
            title: printable(title).into(),
            caption,
            unit: axis.unit,
            band,
            map,
            time_ticks,
            bottom,
        })
    }

    fn band(&self, rows: &[ChartRow], axis: &ValueAxis) -> Band {
        let y = |share: f64| rounded(TOP + BAND_HEIGHT * (1.0 - share));
        let column = |bin: usize| {
            let mut values: Vec<_> = rows.iter().filter_map(|row| row.values[bin]).collect();
            values.sort_by(f64::total_cmp);
            let (least, most, middle) = (*values.first()?, *values.last()?, values.len() / 2);
            let median = (values[middle] + values[(values.len() - 1) / 2]) / 2.0;
            Some((bin, [least, median, most].map(|value| y(axis.share(value)))))
        };
        let columns: Vec<_> = (0..self.grid.bins).filter_map(column).collect();
        let (mut range, mut median) = (String::new(), String::new());
        // Steps, not slopes: a value is the mean of its bin, and nothing is known of a gap.
        for stretch in columns.chunk_by(|a, b| a.0 + 1 == b.0) {
            let start = self.edge(stretch[0].0);
            write!(median, "M{start} {}", stretch[0].1[1]).ok();
            write!(range, "M{start} {}", stretch[0].1[0]).ok();
            for &(bin, [_, middle, most]) in stretch {
                write!(median, "V{middle}H{}", self.edge(bin + 1)).ok();
                write!(range, "V{most}H{}", self.edge(bin + 1)).ok();
            }
            for &(bin, [least, ..]) in stretch.iter().rev() {
                write!(range, "V{least}H{}", self.edge(bin)).ok();
            }
        }
        let mut locked = String::new();
        self.fill(&mut locked, TOP, BAND_HEIGHT, |bin| rows.iter().any(|row| row.locked[bin]));
        Band { ticks: axis.ticks(y), range, median, locked, bottom: TOP + BAND_HEIGHT }
    }

    /// Draws it from `bottom` down, and moves that.
    fn map(&self, rows: &[ChartRow], axis: &ValueAxis, bottom: &mut f64) -> HeatMap {
        let height = ROW_HEIGHT.min((MAP_HEIGHT / rows.len() as f64).floor());
        let labelled = (LABEL_HEIGHT / height).ceil() as usize;
        let (labels, locked, unmeasured) = Default::default();
        let shades = vec![String::new(); SHADES];
        let mut map = HeatMap { labels, shades, locked, unmeasured, top: axis.label(axis.top) };
        for (index, row) in rows.iter().enumerate() {
            let (top, filled) = (*bottom, if height > 5.0 { height - 1.0 } else { height });
            let shade = |bin: usize| {
                row.values[bin]
                    .map(|value| (axis.share(value) * (SHADES - 1) as f64).round() as usize)
            };
            for (level, path) in map.shades.iter_mut().enumerate() {
                self.fill(path, top, filled, |bin| shade(bin) == Some(level));
            }
            self.fill(&mut map.locked, top, filled, |bin| shade(bin).is_none() && row.locked[bin]);
            self.fill(&mut map.unmeasured, top, filled, |bin| {
                shade(bin).is_none() && !row.locked[bin]
            });
            if index % labelled == 0 {
                map.labels.push(Tick { position: top + filled / 2.0, label: label(&row.name) });
            }
            *bottom += height;
        }
        map
    }

    /// Adds a rectangle for each stretch of bins.
    fn fill(&self, path: &mut String, top: f64, height: f64, is_filled: impl Fn(usize) -> bool) {
        let bins: Vec<_> = (0..self.grid.bins).filter(|&bin| is_filled(bin)).collect();
        for stretch in bins.chunk_by(|a, b| a + 1 == *b) {
            let (left, right) = (self.edge(stretch[0]), self.edge(stretch[0] + stretch.len()));
            write!(path, "M{left} {top}H{right}v{height}H{left}z").ok();
        }
    }
}

/// Names differ at their ends, so a long one loses its middle.
fn label(name: &str) -> String {
    let letters: Vec<char> = printable(name).chars().collect();
    match letters.len() > LONGEST_LABEL {
        true => letters[..4]
            .iter()
            .chain(&['…'])
            .chain(&letters[letters.len() + 5 - LONGEST_LABEL..])
            .collect(),
        false => letters.iter().collect(),
    }
}

/// As many rows as fit, in their order. Averaging the others in would hide an outlier.
fn extremes(rows: Vec<ChartRow>) -> Vec<ChartRow> {
    let mean = |row: &ChartRow| {
        row.values.iter().flatten().sum::<f64>() / row.values.iter().flatten().count().max(1) as f64
    };
    let mut ranked: Vec<_> =
        rows.into_iter().enumerate().map(|(n, row)| (mean(&row), n, row)).collect();
    ranked.sort_by(|a, b| a.0.total_cmp(&b.0));
    let median = ranked[ranked.len() / 2].0;
    ranked.sort_by(|a, b| (b.0 - median).abs().total_cmp(&(a.0 - median).abs()));
    ranked.truncate(MOST_ROWS);
    ranked.sort_by_key(|row| row.1);
    ranked.into_iter().map(|row| row.2).collect()
}
