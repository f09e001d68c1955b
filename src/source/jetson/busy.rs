//! The GPU's busy time.
//!
//! Its load is an average over some 280 ms, so summing samples can miss work. Its cycle counters
//! miss nothing, but neither their clock nor whether they wrap is documented, and anyone can zero
//! them. They are therefore used only while they keep a steady pace and agree with the load.

use std::time::{Duration, Instant};

use super::integrate::{RateStep, Trapezoid};

const CYCLE_RANGE: u32 = 1 << 31;
/// The counters are used after this many steady steps in a row.
const STEADY_STEPS_NEEDED: u32 = 8;
const PACE_TOLERANCE: f64 = 0.1;
const SHARE_TOLERANCE: f64 = 0.1;
/// The weight that earlier steps keep in the comparison with the load.
const DECAY: f64 = 0.9;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct GpuCycles {
    pub busy: u32,
    pub total: u32,
}

#[derive(Default)]
pub struct BusyTime {
    load: Trapezoid,
    last: Option<(Instant, GpuCycles)>,
    hertz: f64,
    steady_steps: u32,
    /// How much more busy time the cycle counters have shown than the load, over recent steps.
    excess: RateStep,
    /// Seconds covered and seconds busy.
    pub total: RateStep,
}

impl BusyTime {
    /// Takes a sample, and gives the time since the last with how much of it was busy.
    pub fn step(
        &mut self,
        now: Instant,
        percent: Option<f64>,
        cycles: Option<GpuCycles>,
        longest: Duration,
    ) -> Option<RateStep> {
        let share = cycles.and_then(|cycles| self.steady_share(now, cycles));
        let mut step = self.load.step(now, percent.map(|percent| percent / 100.0), longest)?;
        if let Some(share) = share {
            self.excess.seconds = self.excess.seconds * DECAY + step.seconds;
            self.excess.amount = self.excess.amount * DECAY + share * step.seconds - step.amount;
            if self.trusts_counters() {
                step.amount = share * step.seconds;
            }
        }
        self.total += step;
        Some(step)
    }

    /// Whether samples this far apart would miss nothing.
    pub fn is_exact_at(&self, interval: Duration) -> bool {
        self.trusts_counters() && self.hertz * interval.as_secs_f64() < 0.9 * f64::from(CYCLE_RANGE)
    }

    fn trusts_counters(&self) -> bool {
        self.steady_steps >= STEADY_STEPS_NEEDED
            && self.excess.amount.abs() <= SHARE_TOLERANCE * self.excess.seconds
    }

    fn steady_share(&mut self, now: Instant, cycles: GpuCycles) -> Option<f64> {
        let (then, before) = self.last.replace((now, cycles))?;
        let advance = |to: u32, from: u32| f64::from(to.wrapping_sub(from) % CYCLE_RANGE);
        let (busy, total) =
            (advance(cycles.busy, before.busy), advance(cycles.total, before.total));
        let hertz = total / now.duration_since(then).as_secs_f64();
        let steady = (hertz / self.hertz - 1.0).abs() <= PACE_TOLERANCE && busy <= total;
        self.hertz = hertz;
        self.steady_steps = if steady { self.steady_steps.saturating_add(1) } else { 0 };
        steady.then(|| busy / total)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);
    const HERTZ: u64 = 204_000_000;

    /// The busy share of each of 40 seconds, for a load of 50% and the counters given.
    fn shares(counters: impl Fn(u64) -> (u64, u64)) -> (Vec<f64>, BusyTime) {
        let (start, mut busy) = (Instant::now(), BusyTime::default());
        let steps = (0..=40).filter_map(|second| {
            let (on, total) = counters(u64::from(second));
            let wrap = |count: u64| (count % u64::from(CYCLE_RANGE)) as u32;
            let cycles = GpuCycles { busy: wrap(on), total: wrap(total) };
            busy.step(start + SECOND * second, Some(50.0), Some(cycles), SECOND * 4)
        });
        (steps.map(|step| (step.amount * 100.0).round()).collect(), busy)
    }

    #[test]
    fn uses_steady_counters_across_their_wraps() {
        let (shares, busy) = shares(|t| (t * HERTZ * 55 / 100, t * HERTZ));
        assert_eq!(shares[..8], [50.0; 8]);
        assert_eq!(shares[8..], [55.0; 32]);
        assert!(busy.is_exact_at(SECOND) && !busy.is_exact_at(SECOND * 10));
    }

    #[test]
    fn keeps_to_the_load_when_counters_stick_or_disagree() {
        assert_eq!(shares(|_| (5, 10)).0, [50.0; 40]);
        assert_eq!(shares(|t| (t * HERTZ * 9 / 10, t * HERTZ)).0, [50.0; 40]);
        assert_eq!(shares(|t| (t * HERTZ, t * HERTZ / 2)).0, [50.0; 40]);
    }

    #[test]
    fn distrusts_counters_that_someone_zeroes() {
        let (shares, _) = shares(|t| (t % 25 * HERTZ * 55 / 100, t % 25 * HERTZ));
        assert_eq!((shares[23], shares[24], shares[30], shares[39]), (55.0, 50.0, 50.0, 55.0));
    }
}
