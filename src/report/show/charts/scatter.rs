//! What limits the GPUs: the activity of their busiest pipe against that of their memory.

use std::collections::BTreeSet;

use super::axis::{Tick, ValueAxis, rounded};
use super::frame::{LEFT, RIGHT, TOP};
use crate::report::account::Quantity::{
    DramActive, Fp16Active, Fp32Active, Fp64Active, TensorActive,
};
use crate::report::read::CHART_BINS;
use crate::report::run::{PartKind, Run};
use crate::report::series::TimeGrid;

pub const BOTTOM: f64 = TOP + 200.0;

pub struct Scatter {
    /// An SVG path with a dot for each GPU and moment.
    pub dots: String,
    pub memory_ticks: Vec<Tick>,
    pub pipe_ticks: Vec<Tick>,
}

pub fn scatter(run: &Run) -> Option<Scatter> {
    let grid = TimeGrid::over(run.span, CHART_BINS);
    let (x, y) = (|share| LEFT + share * (RIGHT - LEFT), |share| BOTTOM - share * (BOTTOM - TOP));
    // In whole percent, so that a thousand GPUs make no more than 10,000 dots.
    let mut dots = BTreeSet::new();
    for gpu in run.nodes.iter().flat_map(|node| node.parts(PartKind::Gpu)) {
        let bins = |quantity| Some(gpu.account.series(&quantity)?.on(grid));
        let pipes = [TensorActive, Fp64Active, Fp32Active, Fp16Active].map(bins);
        for (bin, memory) in bins(DramActive).into_iter().flatten().enumerate() {
            let busiest =
                pipes.iter().flatten().filter_map(|pipe| pipe[bin].rate()).reduce(f64::max);
            let percent = |share: f64| (share * 100.0).clamp(0.0, 100.0).round() as u8;
            dots.extend(memory.rate().map(percent).zip(busiest.map(percent)));
        }
    }
    let dot = |&(memory, pipe): &(u8, u8)| {
        format!(
            "M{} {}h0",
            rounded(x(f64::from(memory) / 100.0)),
            rounded(y(f64::from(pipe) / 100.0))
        )
    };
    let axis = ValueAxis::between(0.0, 1.0, "%");
    let (memory_ticks, pipe_ticks) = (axis.ticks(x), axis.ticks(y));
    (!dots.is_empty()).then(|| Scatter {
        dots: dots.iter().map(dot).collect(),
        memory_ticks,
        pipe_ticks,
    })
}
