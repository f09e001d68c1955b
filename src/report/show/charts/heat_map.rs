//! A stripe for each row, shaded by its value over time.

use super::axis::{ValueAxis, rounded};
use super::frame::{ChartFrame, ChartRow};
use crate::text::printable;

/// Of the map, at most, and of each of its rows.
const MAP_HEIGHT: f64 = 256.0;
const ROW_HEIGHT: f64 = 13.0;
const LABEL_HEIGHT: f64 = 11.0;
const LONGEST_LABEL: usize = 14;
const SHADES: usize = 8;

/// Its shapes are SVG paths.
pub struct HeatMap {
    pub labels: Vec<RowLabel>,
    /// From the lightest.
    pub shades: Vec<String>,
    pub locked: String,
    pub unmeasured: String,
    /// Beside the rows that a finding names.
    pub marks: String,
    /// The values of the lightest and of the darkest shade.
    pub scale: [String; 2],
    pub bottom: f64,
}

pub struct RowLabel {
    pub position: f64,
    pub text: String,
    pub is_named: bool,
}

impl HeatMap {
    pub fn new(frame: &ChartFrame, rows: &[&ChartRow], axis: &ValueAxis, top: f64) -> Self {
        let height = (MAP_HEIGHT / rows.len() as f64).floor().clamp(1.0, ROW_HEIGHT);
        let filled = if height > 5.0 { height - 1.0 } else { height };
        let top_of = |index: usize| top + height * index as f64;
        let mut shades = vec![String::new(); SHADES];
        let [mut locked, mut unmeasured, mut marks] = [const { String::new() }; 3];
        for (index, row) in rows.iter().enumerate() {
            let shade = |value: f64| (axis.share(value) * (SHADES - 1) as f64).round() as usize;
            let (top, levels) =
                (top_of(index), Vec::from_iter(row.values.iter().map(|it| it.map(shade))));
            for (level, path) in shades.iter_mut().enumerate() {
                frame.fill(path, top, filled, |bin| levels[bin] == Some(level));
            }
            frame.fill(&mut locked, top, filled, |bin| levels[bin].is_none() && row.locked[bin]);
            frame.fill(&mut unmeasured, top, filled, |bin| {
                levels[bin].is_none() && !row.locked[bin]
            });
            if row.is_named {
                marks += &format!("M{} {top}h4v{filled}h-4z", frame.edge(frame.grid.bins) + 3.0);
            }
        }
        // The named rows are labelled first, and then as many others as there is room for.
        let mut labels: Vec<RowLabel> = Vec::new();
        for is_named in [true, false] {
            for (index, row) in rows.iter().enumerate().filter(|row| row.1.is_named == is_named) {
                let position = rounded(top_of(index) + filled / 2.0);
                if labels.iter().all(|other| (other.position - position).abs() >= LABEL_HEIGHT) {
                    labels.push(RowLabel { position, text: label(&row.name), is_named });
                }
            }
        }
        let scale = [axis.bottom, axis.top].map(|value| axis.label(value));
        Self { labels, shades, locked, unmeasured, marks, scale, bottom: top_of(rows.len()) }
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
