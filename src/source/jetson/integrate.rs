//! Counters that are summed from samples of a rate.

use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use crate::metric::{MetricId, Value};

pub fn microseconds(seconds: f64) -> u64 {
    (seconds * 1e6) as u64
}

pub struct RateSample {
    pub counter: MetricId,
    /// The time counter that says how much time `counter` covers.
    pub enabled: MetricId,
    pub instance: u32,
    /// In the counter's unit per second; `None` if it could not be read.
    pub rate: Option<f64>,
}

/// A stretch of time between two good samples, and the integral of the rate over it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct RateStep {
    pub seconds: f64,
    pub amount: f64,
}

/// Joins samples with straight lines, but never across a failed read or a long gap.
#[derive(Default)]
pub struct Trapezoid(Option<(Instant, f64)>);

impl Trapezoid {
    pub fn step(&mut self, now: Instant, rate: Option<f64>, longest: Duration) -> Option<RateStep> {
        let sample = rate.map(|rate| (now, rate.max(0.0)));
        let ((then, before), (_, after)) = std::mem::replace(&mut self.0, sample).zip(sample)?;
        let seconds = Some(now.duration_since(then)).filter(|gap| *gap <= longest)?.as_secs_f64();
        Some(RateStep { seconds, amount: seconds * (before + after) / 2.0 })
    }
}

impl std::ops::AddAssign for RateStep {
    fn add_assign(&mut self, other: Self) {
        self.seconds += other.seconds;
        self.amount += other.amount;
    }
}

/// The summed counters of all devices. A device that goes and comes back carries on where it was.
#[derive(Default)]
pub struct Integrals(FxHashMap<(MetricId, u32), (Trapezoid, RateStep)>);

impl Integrals {
    pub fn add(
        &mut self,
        sample: &RateSample,
        now: Instant,
        longest: Duration,
        out: &mut Vec<(MetricId, u32, Value)>,
    ) {
        let (line, total) = self.0.entry((sample.counter, sample.instance)).or_default();
        *total += line.step(now, sample.rate, longest).unwrap_or_default();
        out.push((sample.enabled, sample.instance, microseconds(total.seconds).into()));
        if sample.rate.is_some() {
            out.push((sample.counter, sample.instance, (total.amount as u64).into()));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sums_only_between_good_samples_that_are_close() {
        let (start, mut line) = (Instant::now(), Trapezoid::default());
        let mut step = |second, rate| {
            let step = line.step(start + Duration::from_secs(second), rate, Duration::from_secs(4));
            step.map(|step| (step.seconds, step.amount))
        };
        assert_eq!(step(0, Some(10.0)), None);
        assert_eq!(step(2, Some(20.0)), Some((2.0, 30.0)));
        assert_eq!(step(3, None), None);
        assert_eq!(step(4, Some(20.0)), None);
        assert_eq!(step(9, Some(-8.0)), None);
        assert_eq!(step(10, Some(-8.0)), Some((1.0, 0.0)), "a counter never falls");
    }
}
