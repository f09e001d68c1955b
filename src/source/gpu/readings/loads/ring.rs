//! The driver's ring of utilisation samples, and how far it has been counted.
//!
//! The stamps are of the GPU's own clock. That is set from the wall clock when the driver starts,
//! or not at all, and then drifts. So a place in the ring is an age: the time before its newest
//! stamp.

use std::time::{Duration, Instant};

use crate::source::gpu::backend::stamp_now;
use crate::source::nvml::{self, Device, UtilizationSample};

/// The driver cuts a share down to whole percents, so on average it is this much too low.
const TRUNCATED_PERCENT: f64 = 0.5;
/// A window is stamped a little after its end.
const LATENESS: Duration = Duration::from_millis(10);
const LONGEST_WINDOW: Duration = Duration::from_secs(2);

struct LoadWindow {
    stamp: i64,
    start_age: Duration,
    end_age: Duration,
    share: f64,
}

/// The windows of time that the driver's samples cover: at least one, the newest first, and with
/// no gaps between them.
pub struct LoadRing {
    windows: Vec<LoadWindow>,
    /// The median length of a window.
    window: Duration,
    /// The moment of the reading, by our clock and by the wall clock.
    read_at: (Instant, i64),
}

/// A stretch of a GPU's rings, by its ages before the stamp `newest`.
#[derive(Clone, Copy)]
pub struct RingSpan {
    newest: i64,
    start_age: Duration,
    end_age: Duration,
}

impl RingSpan {
    /// When it starts, by the GPU's clock.
    pub fn start_stamp(&self) -> u64 {
        (self.newest as u64).saturating_sub(self.start_age.as_micros() as u64)
    }
}

impl LoadRing {
    /// Reads the ring of one `nvmlSamplingType_t`. Gives `None` if it has fewer than two samples.
    pub fn read(device: &Device, kind: u32) -> nvml::Result<Option<Self>> {
        let samples = device.load_samples(kind)?;
        Ok(Self::new(&samples, (Instant::now(), stamp_now())))
    }

    /// A gap between two samples that is far from the usual one counts as one window. It is a step
    /// of the GPU's clock, or a time in which an idle GPU took no samples.
    fn new(samples: &[UtilizationSample], read_at: (Instant, i64)) -> Option<Self> {
        let gaps = || samples.windows(2).map(|pair| between(pair[0].stamp, pair[1].stamp));
        let mut sorted: Vec<Duration> = gaps().flatten().collect();
        sorted.sort_unstable();
        let window =
            *sorted.get(sorted.len().checked_sub(1)? / 2).filter(|&&gap| gap <= LONGEST_WINDOW)?;

        let (mut windows, mut end_age) = (Vec::with_capacity(samples.len()), Duration::ZERO);
        for (sample, gap) in samples.iter().rev().zip(gaps().rev().chain([None])) {
            let start_age = end_age + gap.filter(|&gap| gap <= window * 3 / 2).unwrap_or(window);
            let percent = match sample.percent {
                percent @ 1..100 => f64::from(percent) + TRUNCATED_PERCENT,
                percent @ (0 | 100) => f64::from(percent),
                _ => break,
            };
            let share = percent / 100.0;
            windows.push(LoadWindow { stamp: sample.stamp, start_age, end_age, share });
            end_age = start_age;
        }
        (!windows.is_empty()).then_some(Self { windows, window, read_at })
    }

    /// The longest time by which the end of the ring can trail the moment at which it is read.
    pub fn lag(&self) -> Duration {
        self.window + LATENESS
    }

    pub fn length(&self) -> Duration {
        self.windows[self.windows.len() - 1].start_age
    }

    /// By how many seconds the newest stamp is ahead of the wall clock.
    pub fn offset(&self) -> f64 {
        self.newest().saturating_sub(self.read_at.1) as f64 / 1e6
    }

    /// The busy time in a span, which may have been taken from another of the GPU's rings.
    pub fn busy(&self, span: &RingSpan) -> Duration {
        let later = self.age_of(span.newest).unwrap_or_default();
        let part = |window: &LoadWindow| {
            let start_age = window.start_age.min(span.start_age + later);
            start_age.saturating_sub(window.end_age.max(span.end_age + later)).mul_f64(window.share)
        };
        self.windows.iter().map(part).sum()
    }

    fn newest(&self) -> i64 {
        self.windows[0].stamp
    }

    fn age_of(&self, stamp: i64) -> Option<Duration> {
        self.windows.iter().find(|window| window.stamp == stamp).map(|window| window.end_age)
    }
}

fn between(from: i64, until: i64) -> Option<Duration> {
    u64::try_from(until.checked_sub(from)?).ok().map(Duration::from_micros)
}

/// How far a GPU's rings have been counted.
#[derive(Default)]
pub struct RingCursor {
    /// The newest stamp so far, and the round that first found it.
    newest: Option<(i64, Instant)>,
    /// The age, before that stamp, up to which all has been counted. `None` if the last span was
    /// not taken from the ring.
    counted_age: Option<Duration>,
}

impl RingCursor {
    /// Whether the ring has gone without a new sample for longer than it can while it is filled.
    pub fn has_stopped(&self, ring: &LoadRing, now: Instant) -> bool {
        self.newest.is_some_and(|(stamp, at)| stamp == ring.newest() && now - at > 2 * ring.lag())
    }

    /// Notes that the time until now has been accounted for without the ring.
    pub fn skip(&mut self) {
        self.counted_age = None;
    }

    /// Moves on by the time that has `elapsed` since the last span, as far as the ring allows, so
    /// that each part of each window is counted once. Gives the span, and how much of that time
    /// the ring accounts for. The span ends about [`LoadRing::lag`] before the round, which began
    /// `now`.
    pub fn advance(
        &mut self,
        ring: &LoadRing,
        elapsed: Duration,
        now: Instant,
    ) -> (RingSpan, Duration) {
        let newest = ring.newest();
        let most_uncounted = ring.lag() + (ring.read_at.0 - now);
        let counted = self.newest.zip(self.counted_age);
        let (start_age, end_age, covered) =
            match counted.and_then(|((stamp, _), age)| Some(ring.age_of(stamp)? + age)) {
                Some(age) => (age, age.saturating_sub(elapsed).min(most_uncounted), elapsed),
                None => {
                    // The wall clock only serves to place the first span, and only if it fits.
                    let trail = between(newest, ring.read_at.1).unwrap_or(Duration::MAX);
                    let end_age = most_uncounted.saturating_sub(trail);
                    let covered = elapsed.min(ring.length().saturating_sub(end_age));
                    (end_age + covered, end_age, covered)
                }
            };
        if self.newest.is_none_or(|(stamp, _)| stamp != newest) {
            self.newest = Some((newest, ring.read_at.0));
        }
        self.counted_age = Some(end_age);
        (RingSpan { newest, start_age, end_age }, covered)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WALL_MS: i64 = 1_800_000_000_000;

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
        let ring = LoadRing::new(&samples, (now, 7_450_000)).unwrap();
        let (span, _) = RingCursor::default().advance(&ring, ring.length(), now);
        assert!((ring.busy(&span).as_secs_f64() - 3.501).abs() < 0.01);
    }

    /// The seconds that are counted of a GPU that is busy for half of each second from minute 1 to
    /// minute 4, when it is read after each of `gaps_ms` in turn. `clock` stamps its windows.
    fn counted(gaps_ms: &[i64], clock: impl Fn(i64) -> i64) -> f64 {
        let percent = |n: i64| u32::from((300..1200).contains(&n) && n % 10 < 5) * 100;
        let (start, mut cursor) = (Instant::now(), RingCursor::default());
        let (mut ms, mut busy) = (20_000, Duration::ZERO);
        for &gap in gaps_ms.iter().cycle() {
            ms += gap;
            let rows = (ms / 200 - 70..=ms / 200).map(|n| (clock(200 * n), percent(n)));
            let now = start + Duration::from_millis(ms as u64);
            let ring = LoadRing::new(&samples(rows), (now, (WALL_MS + ms) * 1000)).unwrap();
            assert!(!cursor.has_stopped(&ring, now));
            busy += ring.busy(&cursor.advance(&ring, Duration::from_millis(gap as u64), now).0);
            if ms > 260_000 {
                break;
            }
        }
        busy.as_secs_f64()
    }

    #[test]
    fn each_window_counts_once_whatever_the_gpus_clock_says() {
        for gaps in [&[170][..], &[1000], &[12_300], &[30, 7770, 410, 12_300, 190]] {
            for offset in [0, -3000, -100, 150, 3_600_000, 7_200_000 - WALL_MS] {
                for step in [0, -3_600_000, -3000, 3000] {
                    let clock = |ms| WALL_MS + offset + ms;
                    let seconds = counted(gaps, |ms| clock(ms) + step * i64::from(ms > 100_000));
                    assert!((seconds - 90.0).abs() < 1e-6, "{gaps:?} {offset} {step}: {seconds}");
                }
            }
            for drift in [-200, 200] {
                let seconds = counted(gaps, |ms| WALL_MS + ms + ms / drift);
                assert!((seconds - 90.0).abs() < 0.46, "{gaps:?} {drift}: {seconds}");
            }
        }
    }

    #[test]
    fn a_ring_that_skips_idle_windows_counts_each_sample_as_one() {
        let (samples, now) =
            (samples([0, 200, 600, 800, 5000].map(|ms| (ms, 100))), Instant::now());
        let ring = LoadRing::new(&samples, (now, WALL_MS * 1000)).unwrap();
        let (span, _) = RingCursor::default().advance(&ring, Duration::from_secs(10), now);
        assert_eq!(ring.busy(&span), Duration::from_secs(1));
    }

    #[test]
    fn a_ring_whose_newest_stamp_stays_has_stopped() {
        let (samples, start) = (samples([(0, 50), (200, 50), (400, 50)]), Instant::now());
        let (ring, mut cursor) =
            (LoadRing::new(&samples, (start, 0)).unwrap(), RingCursor::default());
        cursor.advance(&ring, Duration::ZERO, start);
        let has_stopped = |ms| cursor.has_stopped(&ring, start + Duration::from_millis(ms));
        assert_eq!([has_stopped(300), has_stopped(500)], [false, true]);
        assert!(LoadRing::new(&samples[..1], (start, 0)).is_none());
    }
}
