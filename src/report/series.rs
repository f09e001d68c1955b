//! A quantity over time, in bounded memory.
//!
//! A bin is a power of two seconds wide, and begins at a multiple of that since 1970. So a series
//! shrinks by joining pairs of bins, and the series of different nodes line up.

use serde::{Deserialize, Serialize};

/// About one for each pixel of a chart. A series with so many also keeps the least and the most that
/// was read in each, so that a sag of a second still shows in a flight of hours.
pub const FINE_BINS: usize = 512;

/// Seconds since 1970.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TimeSpan {
    pub start: f64,
    pub end: f64,
}

impl TimeSpan {
    /// Finite, since JSON has no infinity.
    pub const ALWAYS: Self = Self { start: 0.0, end: 1e11 };

    pub fn seconds(self) -> f64 {
        (self.end - self.start).max(0.0)
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.start <= other.end && other.start <= self.end
    }

    /// What the two have in common. It has no seconds if they do not overlap.
    pub fn within(self, other: Self) -> Self {
        Self { start: self.start.max(other.start), end: self.end.min(other.end) }
    }

    pub fn join(self, other: Self) -> Self {
        Self { start: self.start.min(other.start), end: self.end.max(other.end) }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "[f32; 3]", into = "[f32; 3]")]
pub struct TimeBin {
    pub amount: f32,
    /// What the amount is divided by: mostly the time for which it was measured.
    pub base: f32,
    /// How much of the bin's own time has readings.
    pub seconds: f32,
}

impl From<[f32; 3]> for TimeBin {
    fn from([amount, base, seconds]: [f32; 3]) -> Self {
        Self { amount, base, seconds }
    }
}

impl From<TimeBin> for [f32; 3] {
    fn from(bin: TimeBin) -> Self {
        [bin.amount, bin.base, bin.seconds]
    }
}

impl TimeBin {
    pub fn rate(self) -> Option<f64> {
        (self.base > 0.0).then(|| f64::from(self.amount) / f64::from(self.base))
    }

    /// This and a later time.
    pub fn then(self, other: Self) -> Self {
        Self { seconds: self.seconds + other.seconds, ..self.beside(other) }
    }

    /// This and another node or GPU at the same time.
    pub fn beside(self, other: Self) -> Self {
        Self {
            amount: self.amount + other.amount,
            base: self.base + other.base,
            seconds: self.seconds.max(other.seconds),
        }
    }
}

/// A row of bins.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct TimeGrid {
    /// A bin is 2 to this power seconds wide.
    exponent: i32,
    first: i64,
    pub bins: usize,
}

impl TimeGrid {
    const FINEST: i32 = -4;

    /// The finest that covers `span` with up to `most_bins` bins, of at least 2.
    pub fn over(span: TimeSpan, most_bins: usize) -> Self {
        let mut exponent = Self::FINEST;
        loop {
            let width = 2_f64.powi(exponent);
            let first = (span.start / width).floor();
            let bins = ((span.end / width).ceil() - first).max(1.0);
            if bins <= most_bins as f64 {
                return Self { exponent, first: first as i64, bins: bins as usize };
            }
            exponent += 1;
        }
    }

    pub fn bin(self, index: usize) -> TimeSpan {
        let width = 2_f64.powi(self.exponent);
        let start = (self.first + index as i64) as f64 * width;
        TimeSpan { start, end: start + width }
    }

    fn span(self) -> TimeSpan {
        self.bin(0).join(self.bin(self.bins - 1))
    }

    /// The bins that a time overlaps, each with its share of that time.
    fn overlaps(self, during: TimeSpan) -> impl Iterator<Item = (usize, f32)> {
        let first = ((during.start - self.bin(0).start) / self.bin(0).seconds()) as usize;
        (first..self.bins).map_while(move |index| {
            let overlap = self.bin(index).within(during).seconds();
            (overlap > 0.0).then(|| (index, (overlap / during.seconds()) as f32))
        })
    }

    /// Shares a reading among the bins that it overlaps.
    fn spread(self, bins: &mut [TimeBin], during: TimeSpan, reading: TimeBin) {
        let width = self.bin(0).seconds() as f32;
        for (index, share) in self.overlaps(during) {
            let bin = &mut bins[index];
            *bin = bin.then(<[f32; 3]>::from(reading).map(|part| part * share).into());
            bin.seconds = bin.seconds.min(width);
        }
    }

    fn widen(self, bins: &mut [Extremes], during: TimeSpan, extremes: Extremes) {
        let Some([least, most]) = extremes else { return };
        for (index, _) in self.overlaps(during) {
            let [low, high] = bins[index].unwrap_or([least, most]);
            bins[index] = Some([low.min(least), high.max(most)]);
        }
    }
}

/// The least and the most rate of the readings in a bin, if it has any.
pub type Extremes = Option<[f32; 2]>;

fn extremes_of(reading: TimeBin) -> Extremes {
    reading.rate().map(|rate| [rate as f32; 2])
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TimeSeries {
    readings: Readings,
    most_bins: usize,
    /// How many readings went into it.
    count: u32,
    /// Of each bin. Empty unless it may have [`FINE_BINS`].
    extremes: Vec<Extremes>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum Readings {
    /// Most jobs are too short for a second reading, and bins would be most of their size.
    One(TimeSpan, TimeBin),
    Binned(TimeGrid, Vec<TimeBin>),
}

impl TimeSeries {
    pub fn new(during: TimeSpan, reading: TimeBin, most_bins: usize) -> Self {
        Self { readings: Readings::One(during, reading), most_bins, count: 1, extremes: Vec::new() }
    }

    pub fn reading_count(&self) -> u32 {
        self.count
    }

    pub fn add(&mut self, during: TimeSpan, reading: TimeBin) {
        self.count += 1;
        self.place(during, reading, extremes_of(reading));
    }

    fn place(&mut self, during: TimeSpan, reading: TimeBin, extremes: Extremes) {
        let span = match &self.readings {
            Readings::One(span, _) => *span,
            Readings::Binned(grid, _) => grid.span(),
        };
        let grid = TimeGrid::over(span.join(during), self.most_bins);
        let is_in_place = matches!(self.readings,
            Readings::Binned(old, _) if (old.exponent, old.first) == (grid.exponent, grid.first));
        if self.most_bins >= FINE_BINS {
            if !is_in_place {
                self.extremes = self.extremes_on(grid);
            }
            self.extremes.resize(grid.bins, None);
            grid.widen(&mut self.extremes, during, extremes);
        }
        let mut bins = match &mut self.readings {
            Readings::Binned(_, bins) if is_in_place => std::mem::take(bins),
            _ => self.on(grid),
        };
        bins.resize(grid.bins, TimeBin::default());
        grid.spread(&mut bins, during, reading);
        self.readings = Readings::Binned(grid, bins);
    }

    fn for_each(&self, mut take: impl FnMut(TimeSpan, TimeBin, Extremes)) {
        match &self.readings {
            Readings::One(during, reading) => take(*during, *reading, extremes_of(*reading)),
            Readings::Binned(grid, bins) => {
                for (index, &bin) in bins.iter().enumerate() {
                    let kept = self.extremes.get(index).copied();
                    take(grid.bin(index), bin, kept.unwrap_or_else(|| extremes_of(bin)));
                }
            }
        }
    }

    pub fn merge(&mut self, other: &Self) {
        self.count += other.count;
        other.for_each(|during, reading, extremes| self.place(during, reading, extremes));
    }

    pub fn on(&self, grid: TimeGrid) -> Vec<TimeBin> {
        let mut bins = vec![TimeBin::default(); grid.bins];
        self.for_each(|during, reading, _| grid.spread(&mut bins, during, reading));
        bins
    }

    /// Of the readings if it has kept theirs, and otherwise of its own bins.
    pub fn extremes_on(&self, grid: TimeGrid) -> Vec<Extremes> {
        let mut bins = vec![None; grid.bins];
        self.for_each(|during, _, extremes| grid.widen(&mut bins, during, extremes));
        bins
    }

    pub(super) fn scale_base(&mut self, factor: f32) {
        self.extremes.iter_mut().flatten().flatten().for_each(|rate| *rate /= factor);
        match &mut self.readings {
            Readings::One(_, reading) => reading.base *= factor,
            Readings::Binned(_, bins) => bins.iter_mut().for_each(|bin| bin.base *= factor),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn reading(amount: f32, seconds: f64) -> TimeBin {
        TimeBin { amount, base: seconds as f32, seconds: seconds as f32 }
    }

    #[test]
    fn a_gap_stays_empty() {
        let mut series = TimeSeries::new(TimeSpan { start: 0.0, end: 8.0 }, reading(16.0, 8.0), 8);
        series.add(TimeSpan { start: 24.0, end: 32.0 }, reading(8.0, 8.0));
        let bins = series.on(TimeGrid::over(TimeSpan { start: 0.0, end: 32.0 }, 4));
        let rates: Vec<_> = bins.iter().map(|bin| bin.rate()).collect();
        assert_eq!(rates, [Some(2.0), None, None, Some(1.0)]);
    }

    #[test]
    fn a_fine_series_keeps_a_dip_of_a_second_in_a_day() {
        let second = |n: u32| TimeSpan { start: n.into(), end: f64::from(n + 1) };
        let mut series = TimeSeries::new(second(0), reading(12.0, 1.0), FINE_BINS);
        for n in 1..86_400 {
            series.add(second(n), reading(if n == 100 { 8.0 } else { 12.0 }, 1.0));
        }
        let bins = series.extremes_on(TimeGrid::over(second(0).join(second(86_399)), FINE_BINS));
        assert_eq!(bins[..2], [Some([8.0, 12.0]), Some([12.0, 12.0])]);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn shrinking_keeps_the_total(steps in prop::collection::vec((0.1..500.0, 0.0..900.0), 1..99)) {
            let mut span = TimeSpan { start: 1.8e9, end: 1.8e9 + 0.1 };
            let mut series = TimeSeries::new(span, reading(0.0, 0.1), 16);
            for &(length, gap) in &steps {
                span = TimeSpan { start: span.end + gap, end: span.end + gap + length };
                series.add(span, reading(1.0, length));
            }
            let Readings::Binned(_, bins) = series.readings else { panic!() };
            let total: f32 = bins.iter().map(|bin| bin.amount).sum();
            prop_assert!(bins.len() <= 16 && (total - steps.len() as f32).abs() < 1e-2);
        }
    }
}
