//! When a node's archives fall short: gaps in its records, damage, and what the agent dropped.

use super::MARGIN_SECONDS;
use crate::report::account::{Account, Increment, Quantity};
use crate::report::run::Caveat;
use crate::report::series::TimeSpan;

/// Gaps that follow each other and differ by less than this factor are the logger's interval.
const LIKE_GAPS: f64 = 1.5;
/// The two times of an event are not read at quite the same moment.
const LEAST_UNMULTIPLEXED: f64 = 0.99;

#[derive(Clone, Copy, Debug, PartialEq)]
enum GapCause {
    LoggerDown,
    SparseRecords,
    /// Since this time.
    Damage(f64),
}

/// Things that happened, in the order of time.
#[derive(Default)]
struct Timeline<T>(Vec<(TimeSpan, T)>);

impl<T> Timeline<T> {
    fn during(&self, span: TimeSpan) -> impl Iterator<Item = &(TimeSpan, T)> {
        let first = self.0.partition_point(|(during, _)| during.end <= span.start);
        self.0[first..].iter().take_while(move |(during, _)| during.start <= span.end)
    }

    fn sorted(mut items: Vec<(TimeSpan, T)>) -> Self {
        items.sort_by(|a, b| a.0.end.total_cmp(&b.0.end));
        Self(items)
    }
}

/// Takes note while a node's records are read.
#[derive(Default)]
pub struct HistoryWriter {
    /// From the first record to the last.
    logged: Option<TimeSpan>,
    last_time: f64,
    /// Those longer than the margin. No job is lost in a shorter one.
    gaps: Vec<TimeSpan>,
    /// Each with the time in which it happened.
    clock_steps: Vec<(TimeSpan, f64)>,
    damaged_since: Vec<f64>,
    dropped_jobs: Vec<(TimeSpan, u64)>,
    dropped_threads: Vec<(TimeSpan, u64)>,
}

impl HistoryWriter {
    pub fn note_record(&mut self, time: f64) {
        let now = TimeSpan { start: time, end: time };
        if self.logged.is_some() && time - self.last_time > MARGIN_SECONDS {
            self.gaps.push(TimeSpan { start: self.last_time, end: time });
        }
        self.logged = Some(self.logged.map_or(now, |logged| logged.join(now)));
        self.last_time = time;
    }

    pub fn note_clock_step(&mut self, during: TimeSpan, seconds: f64) {
        self.clock_steps.push((during, seconds));
    }

    pub fn note_damage(&mut self, since: f64) {
        self.damaged_since.push(since);
    }

    /// Whether the increment was one of what the agent dropped.
    pub fn note_dropped(&mut self, increment: &Increment) -> bool {
        let list = match increment.quantity {
            Quantity::DroppedJobs => &mut self.dropped_jobs,
            Quantity::DroppedThreads => &mut self.dropped_threads,
            _ => return false,
        };
        list.extend(
            (increment.amount > 0.0).then_some((increment.during, increment.amount as u64)),
        );
        true
    }

    /// `read` is the time in which records were looked for. Records as far apart as `harmless` lose
    /// nothing, if that is the logger's interval.
    pub fn finish(mut self, read: TimeSpan, harmless: f64) -> NodeHistory {
        let logged = self.logged.unwrap_or(TimeSpan { start: read.end, end: read.end });
        let steps = Timeline::sorted(self.clock_steps);
        self.gaps.retain(|gap| {
            steps.during(*gap).all(|(_, seconds)| gap.seconds() - seconds > MARGIN_SECONDS)
        });
        let edges =
            [TimeSpan { end: logged.start, ..read }, TimeSpan { start: logged.end, ..read }];
        let all: Vec<_> = [&edges[..1], &self.gaps, &edges[1..]].concat();
        let cause = |index: usize| {
            let gap = all[index];
            let is_cut_by =
                |since: &&f64| gap.start - MARGIN_SECONDS < **since && **since < gap.end;
            if let Some(&since) = self.damaged_since.iter().find(is_cut_by) {
                return Some(GapCause::Damage(since));
            }
            let inner = 1..all.len() - 1;
            let mut beside =
                [index.wrapping_sub(1), index + 1].into_iter().filter(|i| inner.contains(i));
            let is_regular = beside.any(|other| {
                let (other, ratio) = (all[other], gap.seconds() / all[other].seconds());
                let is_like =
                    ratio < LIKE_GAPS && (ratio > 1.0 / LIKE_GAPS || !inner.contains(&index));
                is_like && gap.join(other).seconds() - gap.seconds() - other.seconds() < 1.0
            });
            match is_regular {
                true if inner.contains(&index) && gap.seconds() > harmless => {
                    Some(GapCause::SparseRecords)
                }
                true => None,
                false => Some(GapCause::LoggerDown),
            }
        };
        let gaps = (0..all.len()).filter(|&index| all[index].seconds() > 0.0);
        NodeHistory {
            gaps: Timeline::sorted(gaps.filter_map(|i| Some((all[i], cause(i)?))).collect()),
            dropped_jobs: Timeline::sorted(self.dropped_jobs),
            dropped_threads: Timeline::sorted(self.dropped_threads),
        }
    }
}

pub struct NodeHistory {
    gaps: Timeline<GapCause>,
    dropped_jobs: Timeline<u64>,
    dropped_threads: Timeline<u64>,
}

impl NodeHistory {
    /// Whether a step that ran in this time would have been logged.
    pub fn is_complete(&self, span: TimeSpan) -> bool {
        // Final totals are served for long enough to outlast the end of a gap.
        let outlasts = |gap: &TimeSpan| gap.end - gap.within(span).start > MARGIN_SECONDS;
        !self.gaps.during(span).any(|(gap, _)| outlasts(gap))
            && self.dropped_jobs.during(span).next().is_none()
    }

    /// At most one of each kind.
    pub fn caveats(&self, span: TimeSpan) -> Vec<Caveat> {
        let (mut down, mut sparse, mut damage) = (0.0, None::<f64>, None);
        for &(gap, cause) in self.gaps.during(span) {
            let seconds = gap.within(span).seconds();
            match cause {
                GapCause::LoggerDown if seconds > MARGIN_SECONDS => down += seconds,
                GapCause::LoggerDown => {}
                GapCause::SparseRecords => {
                    sparse = Some(gap.seconds().max(sparse.unwrap_or_default()))
                }
                GapCause::Damage(since) => damage = damage.or(Some(since)),
            }
        }
        let dropped = |list: &Timeline<u64>| {
            list.during(span).map(|(_, count)| *count).reduce(u64::saturating_add)
        };
        let caveats = [
            (down > 0.0).then_some(Caveat::LoggerDown { seconds: down }),
            dropped(&self.dropped_jobs).map(|count| Caveat::DroppedJobs { count }),
            dropped(&self.dropped_threads).map(|count| Caveat::DroppedThreads { count }),
            sparse.map(|seconds| Caveat::SparseRecords { seconds }),
            damage.map(|since| Caveat::DamagedTail { since }),
        ];
        caveats.into_iter().flatten().collect()
    }
}

/// Takes the times for which events had a counter out of an account. They matter only for the
/// events that it has counts of.
pub fn multiplexing(account: &mut Account) -> Option<Caveat> {
    let scheduled = account.take(|quantity| matches!(quantity, Quantity::Scheduled(_)));
    let has = |quantity: Quantity| account.amount(quantity).is_some();
    let shares = scheduled.iter().filter_map(|(quantity, tally)| match quantity {
        Quantity::Scheduled(name) if name.is_empty() => tally
            .rate()
            .filter(|_| [Quantity::Cycles, Quantity::Flops, Quantity::Slots].into_iter().any(has)),
        Quantity::Scheduled(name) => tally.rate().filter(|_| has(Quantity::Event(name.clone()))),
        _ => None,
    });
    let share = shares.reduce(f64::min).filter(|&share| share < LEAST_UNMULTIPLEXED)?;
    Some(Caveat::Multiplexed { share })
}

#[cfg(test)]
mod tests {
    use super::*;

    const DAY: TimeSpan = TimeSpan { start: 0.0, end: 86_400.0 };

    fn written(times: impl IntoIterator<Item = u32>) -> HistoryWriter {
        let mut writer = HistoryWriter::default();
        times.into_iter().for_each(|time| writer.note_record(time.into()));
        writer
    }

    fn with_a_gap() -> HistoryWriter {
        written((0..=3600).step_by(60).chain((7200..=86_400).step_by(60)))
    }

    #[test]
    fn a_gap_concerns_only_its_own_time() {
        let history = with_a_gap().finish(DAY, 0.0);
        assert_eq!(history.caveats(DAY), [Caveat::LoggerDown { seconds: 3600.0 }]);
        assert_eq!(history.caveats(TimeSpan { start: 7200.0, ..DAY }), []);
        assert!(!history.is_complete(TimeSpan { start: 4000.0, end: 4001.0 }));
        assert!(history.is_complete(TimeSpan { start: 7000.0, end: 9000.0 }));
    }

    #[test]
    fn a_step_of_the_clock_is_no_gap() {
        let mut writer = with_a_gap();
        writer.note_clock_step(TimeSpan { start: 3600.0, end: 7200.0 }, 3540.0);
        assert_eq!(writer.finish(DAY, 0.0).caveats(DAY), []);
    }

    #[test]
    fn damage_that_a_copy_makes_good_is_no_caveat() {
        let caveats = |since| {
            let mut writer = with_a_gap();
            writer.note_damage(since);
            writer.finish(DAY, 0.0).caveats(DAY)
        };
        assert_eq!(caveats(3600.0), [Caveat::DamagedTail { since: 3600.0 }]);
        assert_eq!(caveats(9000.0), [Caveat::LoggerDown { seconds: 3600.0 }]);
    }

    #[test]
    fn a_long_interval_is_no_outage_and_harms_only_if_final_totals_do_not_outlast_it() {
        let caveats = |kept| written((600..86_400).step_by(600)).finish(DAY, kept).caveats(DAY);
        assert_eq!(caveats(0.0), [Caveat::SparseRecords { seconds: 600.0 }]);
        assert_eq!(caveats(601.0), []);
    }
}
