//! The time axis that a chart's shapes share, and the rows that they are drawn from.

use std::fmt::Write;

use super::axis::rounded;
use crate::report::series::{Extremes, TimeGrid, TimeSpan};

pub const WIDTH: f64 = 540.0;
pub const LEFT: f64 = 104.0;
pub const RIGHT: f64 = WIDTH - 24.0;
pub const TOP: f64 = 8.0;

/// A node, a GPU, a thread or the like, with an entry for each bin of the frame.
pub struct ChartRow {
    pub name: String,
    /// Whether a finding names it.
    pub is_named: bool,
    pub values: Vec<Option<f64>>,
    pub extremes: Vec<Extremes>,
    pub locked: Vec<bool>,
}

impl ChartRow {
    pub fn mean(&self) -> f64 {
        let values = self.values.iter().flatten();
        values.clone().sum::<f64>() / values.count().max(1) as f64
    }
}

#[derive(Clone, Copy)]
pub struct ChartFrame {
    pub span: TimeSpan,
    pub grid: TimeGrid,
}

impl ChartFrame {
    pub fn x(&self, time: f64) -> f64 {
        let share = ((time - self.span.start) / self.span.seconds()).clamp(0.0, 1.0);
        rounded(LEFT + share * (RIGHT - LEFT))
    }

    /// Of the start of a bin.
    pub fn edge(&self, bin: usize) -> f64 {
        self.x(self.grid.bin(bin).start)
    }

    /// Adds to an SVG path a rectangle for each stretch of bins.
    pub fn fill(
        &self,
        path: &mut String,
        top: f64,
        height: f64,
        is_filled: impl Fn(usize) -> bool,
    ) {
        let bins: Vec<_> = (0..self.grid.bins).filter(|&bin| is_filled(bin)).collect();
        for stretch in bins.chunk_by(|a, b| a + 1 == *b) {
            let (left, right) = (self.edge(stretch[0]), self.edge(stretch[0] + stretch.len()));
            write!(path, "M{left} {top}H{right}v{height}H{left}z").ok();
        }
    }
}
