//! A quantity over time: a band from the least to the most, over a heat map of its rows.

use super::axis::{Tick, ValueAxis, time_ticks};
use super::band::Band;
use super::frame::{ChartFrame, ChartRow, TOP};
use super::heat_map::HeatMap;
use crate::report::words::counted;
use crate::text::printable;

pub const MOST_ROWS: usize = 64;
/// These never come near 0, so their axes span only what was read.
const UNITS_WITHOUT_ZERO: [&str; 2] = ["°C", "V"];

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

#[derive(Clone, Copy)]
pub enum ChartForm {
    /// Of like rows, such as nodes. Several get a heat map too.
    Band { noun: &'static str, limit: Option<f64> },
    /// Of rows that are unlike each other, or whose order matters.
    Map { caption: &'static str, most_rows: usize },
}

impl Chart {
    pub fn new(
        frame: &ChartFrame,
        [title, unit]: [&str; 2],
        form: ChartForm,
        mut rows: Vec<ChartRow>,
    ) -> Option<Self> {
        rows.retain(|row| row.values.iter().any(Option::is_some));
        let (axis, count) = (value_axis(&rows, unit, form)?, rows.len());
        let (band, mut caption, most_rows) = match form {
            ChartForm::Band { noun, limit } => {
                let of_rows = || format!("least, median and most of {}", counted(count, noun));
                let caption = (count > 1).then(of_rows).unwrap_or_default();
                (Some(Band::new(frame, &rows, &axis, limit)), caption, MOST_ROWS)
            }
            ChartForm::Map { caption, most_rows } => (None, caption.into(), most_rows),
        };
        if count > most_rows {
            caption += if caption.is_empty() { "" } else { "; " };
            caption += &format!("the map has the {most_rows} furthest from the median");
        }
        let top = band.as_ref().map_or(TOP, |band| band.bottom);
        let map = (band.is_none() || count > 1).then(|| {
            let gap = if band.is_some() { 10.0 } else { 0.0 };
            HeatMap::new(frame, &outermost(&rows, most_rows), &axis, top + gap)
        });
        Some(Self {
            title: printable(title).into(),
            caption,
            unit: axis.unit,
            bottom: map.as_ref().map_or(top, |map| map.bottom),
            band,
            map,
            time_ticks: time_ticks(frame.span, |time| frame.x(time)),
        })
    }
}

fn value_axis(rows: &[ChartRow], unit: &str, form: ChartForm) -> Option<ValueAxis> {
    let mut values = Vec::from_iter(rows.iter().flat_map(|row| &row.values).flatten().copied());
    // A map alone is there to tell its rows apart, however small their shares.
    if let (ChartForm::Band { limit, .. }, Some(first)) = (form, rows.first()) {
        values.extend(limit.into_iter().chain((unit == "%").then_some(1.0)));
        if rows.len() == 1 && unit != "%" {
            values.extend(first.extremes.iter().flatten().flatten().map(|&it| f64::from(it)));
        }
    }
    let highest = values.iter().copied().reduce(f64::max)?;
    let lowest = values.into_iter().reduce(f64::min).filter(|_| UNITS_WITHOUT_ZERO.contains(&unit));
    Some(ValueAxis::between(lowest.unwrap_or_default(), highest, unit))
}

/// As many rows as fit, in their order: those that findings name, and then the furthest from the
/// median. Averaging the others in would hide an outlier.
fn outermost(rows: &[ChartRow], most: usize) -> Vec<&ChartRow> {
    let mut ranked = Vec::from_iter(rows.iter().enumerate().map(|(n, row)| (row.mean(), n, row)));
    ranked.sort_by(|a, b| a.0.total_cmp(&b.0));
    let median = ranked[ranked.len() / 2].0;
    ranked.sort_by(|a, b| (b.0 - median).abs().total_cmp(&(a.0 - median).abs()));
    ranked.sort_by_key(|row| !row.2.is_named);
    ranked.truncate(most);
    ranked.sort_by_key(|row| row.1);
    ranked.into_iter().map(|row| row.2).collect()
}
