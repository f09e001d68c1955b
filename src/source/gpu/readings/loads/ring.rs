//! The driver's ring of utilisation samples, on our own clock.

use std::time::{Duration, Instant};

use crate::source::gpu::backend::stamp_now;
use crate::source::nvml::{self, Device, UtilizationSample};

/// The driver cuts a share down to whole percents, so on average it is this much too low.
const TRUNCATED_PERCENT: f64 = 0.5;
/// A window is stamped a little after its end.
const LATENESS: Duration = Duration::from_millis(10);
const LONGEST_WINDOW: Duration = Duration::from_secs(2);

struct LoadWindow {
    from: Instant,
    until: Instant,
    share: f64,
}

/// The windows of time that the driver's samples cover: at least one, the newest first, and with
/// no gaps between them.
pub struct LoadRing {
    windows: Vec<LoadWindow>,
    /// The median length of a window.
    window: Duration,
}

impl LoadRing {
    /// Reads the ring of one `nvmlSamplingType_t`. Gives `None` if it does not reach to the
    /// present.
    pub fn read(device: &Device, kind: u32) -> nvml::Result<Option<Self>> {
        let samples = device.load_samples(kind)?;
        Ok(Self::new(&samples, Instant::now(), stamp_now()))
    }

    /// `stamp` is `now` on the wall clock, which also stamps the samples. A gap between two samples
    /// that is far from the usual one is taken for a step of that clock, and counts as one window.
    fn new(samples: &[UtilizationSample], now: Instant, stamp: i64) -> Option<Self> {
        let between = |from: i64, until: i64| {
            u64::try_from(until.checked_sub(from)?).ok().map(Duration::from_micros)
        };
        let gaps = || samples.windows(2).map(|pair| between(pair[0].stamp, pair[1].stamp));
        let mut sorted: Vec<Duration> = gaps().flatten().collect();
        sorted.sort();
        let window = *sorted.get(sorted.len() / 2).filter(|&&gap| gap <= LONGEST_WINDOW)?;
        let is_plausible = |gap: &Duration| *gap <= 2 * window;
        let age = between(samples.last()?.stamp, stamp).filter(is_plausible)?;

        let (mut windows, mut until) = (Vec::with_capacity(samples.len()), now.checked_sub(age)?);
        for (sample, gap) in samples[1..].iter().rev().zip(gaps().rev()) {
            let from = until.checked_sub(gap.filter(is_plausible).unwrap_or(window))?;
            let percent = match sample.percent {
                percent @ 1..100 => f64::from(percent) + TRUNCATED_PERCENT,
                percent @ (0 | 100) => f64::from(percent),
                _ => break,
            };
            windows.push(LoadWindow { from, until, share: percent / 100.0 });
            until = from;
        }
        (!windows.is_empty()).then_some(Self { windows, window })
    }

    /// The longest time by which the end of the ring can trail the moment at which it is read.
    pub fn lag(&self) -> Duration {
        self.window + LATENESS
    }

    pub fn start(&self) -> Instant {
        self.windows[self.windows.len() - 1].from
    }

    pub fn end(&self) -> Instant {
        self.windows[0].until
    }

    pub fn busy(&self, from: Instant, until: Instant) -> Duration {
        let part = |window: &LoadWindow| {
            (window.until.min(until) - window.from.max(from)).mul_f64(window.share)
        };
        self.windows.iter().map(part).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn samples(rows: impl IntoIterator<Item = (i64, u32)>) -> Vec<UtilizationSample> {
        rows.into_iter()
            .map(|(ms, percent)| UtilizationSample { stamp: ms * 1000, percent })
            .collect()
    }

    #[test]
    #[ignore = "needs the ring that was recorded on an H100, under HWPERF_TEST_DATA"]
    fn a_real_ring_sums_to_the_work_that_was_done() {
        let data = std::env::var_os("HWPERF_TEST_DATA").expect("HWPERF_TEST_DATA is not set");
        let text = std::fs::read_to_string(std::path::Path::new(&data).join("h100/ring.txt"));
        let row = |line: &str| {
            let (ms, percent) = line.split_once('\t')?;
            Some((ms.parse().ok()?, percent.parse().ok()?))
        };
        let (samples, now) = (samples(text.unwrap().lines().filter_map(row)), Instant::now());
        let ring = LoadRing::new(&samples, now, 7_450_000).unwrap();
        assert!((ring.busy(ring.start(), now).as_secs_f64() - 3.501).abs() < 0.01);
    }

    #[test]
    fn a_step_of_the_clock_adds_and_loses_nothing() {
        for step in [-3_600_000, 0, 3_600_000] {
            let rows = (0..11).map(|n| (4_000_000 + 200 * n + i64::from(n > 5) * step, 100));
            let (samples, now) = (samples(rows), Instant::now());
            let ring = LoadRing::new(&samples, now, samples[10].stamp).unwrap();
            assert_eq!(ring.busy(ring.start(), now), Duration::from_secs(2));
            assert_eq!(ring.busy(now - Duration::from_millis(250), now).as_millis(), 250);
        }
    }

    #[test]
    fn a_ring_that_has_stopped_is_none() {
        let samples = samples([(0, 50), (200, 50), (400, 50)]);
        assert!(LoadRing::new(&samples, Instant::now(), 5_000_000).is_none());
        assert!(LoadRing::new(&samples[..1], Instant::now(), 0).is_none());
    }
}
