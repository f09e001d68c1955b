//! A line in a band from the least to the most: of several rows at each time, or of the readings of
//! one row in each bin.

use std::fmt::Write;

use super::axis::{Tick, ValueAxis, rounded};
use super::frame::{ChartFrame, ChartRow, TOP};

const HEIGHT: f64 = 112.0;
/// The share of the axis by which the rows without a value may be able to move a median that is drawn.
const MEDIAN_DOUBT: f64 = 0.05;

/// Its shapes are SVG paths.
pub struct Band {
    pub ticks: Vec<Tick>,
    pub range: String,
    /// Whether the range is ever wider than the line.
    pub has_spread: bool,
    pub median: String,
    /// Where every row was locked. The heat map shows the locks of single rows.
    pub locked: String,
    /// The height of a line at the limit.
    pub limit: Option<f64>,
    pub bottom: f64,
}

impl Band {
    pub fn new(
        frame: &ChartFrame,
        rows: &[ChartRow],
        axis: &ValueAxis,
        limit: Option<f64>,
    ) -> Self {
        let place = |share: f64| rounded(TOP + HEIGHT * (1.0 - share));
        let y = |value: f64| place(axis.share(value));
        let (mut middles, mut ranges) = (Vec::new(), Vec::new());
        for bin in 0..frame.grid.bins {
            let mut values: Vec<_> = rows.iter().filter_map(|row| row.values[bin]).collect();
            values.sort_by(f64::total_cmp);
            let Some((&least, &most)) = values.first().zip(values.last()) else { continue };
            let range = match rows {
                [row] => row.extremes[bin].map_or([least, most], |range| range.map(f64::from)),
                _ => [least, most],
            };
            ranges.push((bin, range.map(y)));
            middles.extend(median(&values, rows.len(), axis).map(|median| (bin, y(median))));
        }
        let (mut range, mut median) = (String::new(), String::new());
        for stretch in middles.chunk_by(|a, b| a.0 + 1 == b.0) {
            write!(median, "M{} {}", frame.edge(stretch[0].0), stretch[0].1).ok();
            steps(&mut median, stretch.iter().map(|&(bin, y)| (y, frame.edge(bin + 1))));
        }
        for stretch in ranges.chunk_by(|a, b| a.0 + 1 == b.0) {
            write!(range, "M{} {}", frame.edge(stretch[0].0), stretch[0].1[0]).ok();
            steps(&mut range, stretch.iter().map(|&(bin, [_, y])| (y, frame.edge(bin + 1))));
            steps(&mut range, stretch.iter().rev().map(|&(bin, [y, _])| (y, frame.edge(bin))));
        }
        let mut locked = String::new();
        frame.fill(&mut locked, TOP, HEIGHT, |bin| rows.iter().all(|row| row.locked[bin]));
        let (ticks, limit) = (axis.ticks(place), limit.map(y));
        let has_spread = ranges.iter().any(|(_, [low, high])| low - high > 2.0);
        Self { ticks, range, has_spread, median, locked, limit, bottom: TOP + HEIGHT }
    }
}

/// Of `count` rows, of which these sorted values are known. `None` if it depends on the others, so
/// that a row which drops out does not look like a change in the work.
fn median(values: &[f64], count: usize, axis: &ValueAxis) -> Option<f64> {
    let missing = count - values.len();
    let with_missing_below = |below: usize| {
        let at = |index: usize| values.get(index.checked_sub(below)?);
        Some((at((count - 1) / 2)? + at(count / 2)?) / 2.0)
    };
    let (lowest, highest) = (with_missing_below(missing)?, with_missing_below(0)?);
    (axis.share(highest) - axis.share(lowest) <= MEDIAN_DOUBT).then_some((lowest + highest) / 2.0)
}

/// Adds to a path, for each step, its height and where it ends. They are no slopes, since a value
/// holds for its whole bin.
fn steps(path: &mut String, steps: impl Iterator<Item = (f64, f64)>) {
    for level in Vec::from_iter(steps).chunk_by(|a, b| a.0 == b.0) {
        let (y, end) = level[level.len() - 1];
        write!(path, "V{y}H{end}").ok();
    }
}
