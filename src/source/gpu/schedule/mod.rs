//! When the next round is due, and how much it reads.

pub mod demand;

use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant};

use super::fields::round::Round;
use super::settings::Interval;
use demand::Demand;

pub struct DueRound {
    pub round: Round,
    /// Whether this is the round that runs at every interval, whose moment no client has chosen.
    pub is_tick: bool,
}

pub struct Schedule {
    interval: Interval,
    /// The longest time between rounds of loads that loses nothing from any GPU's ring.
    pub ring_period: Duration,
    /// Whether ticks come at random times. They do while some GPU's busy time is sampled, because
    /// evenly spaced samples could always meet a periodic workload in the same phase.
    pub is_jittered: bool,
    tick_due: Instant,
    loads_read: Instant,
    totals_read: Instant,
    all_due: Instant,
    totals_wanted: Option<Instant>,
}

impl Schedule {
    pub fn new(interval: Interval, now: Instant) -> Self {
        Self {
            interval,
            ring_period: Duration::ZERO,
            is_jittered: false,
            tick_due: now,
            loads_read: now,
            totals_read: now,
            all_due: now,
            totals_wanted: None,
        }
    }

    pub fn want_totals(&mut self, at: Instant) {
        self.totals_wanted = Some(self.totals_wanted.map_or(at, |earlier| earlier.min(at)));
    }

    /// When the next round is due, unless a client asks for one sooner.
    pub fn due(&self) -> Instant {
        self.tick_due.min(self.loads_due()).min(self.totals_wanted.unwrap_or(self.tick_due))
    }

    /// Takes the round that is due, if any. The caller must then pass it to [`Self::note`].
    pub fn take(&mut self, demand: &Demand, now: Instant) -> Option<DueRound> {
        let is_tick = now >= self.tick_due;
        // A tick also does the work that is due a moment later, which saves a wake-up.
        let horizon = if is_tick { now + self.interval.read_ahead() / 5 } else { now };
        let asked = demand.round_due(now, horizon);
        let wanted = self.totals_wanted.take_if(|at| *at <= now).map(|_| Round::Totals);
        let drain = (horizon >= self.loads_due()).then_some(Round::Loads);
        let mut round = asked.max(wanted).max(drain).or(is_tick.then_some(Round::Gauges))?;
        if round >= Round::Loads {
            // Without a regular client a fetch may come at any time, so totals are kept fresher.
            let are_totals_old = now >= self.totals_read + self.interval.0;
            if now >= self.all_due {
                round = Round::All;
            } else if are_totals_old && !demand.has_regular_client(now) {
                round = round.max(Round::Totals);
            }
        }
        self.tick_due = self.next_tick(is_tick, now);
        Some(DueRound { round, is_tick })
    }

    /// Notes that a round has begun, which may be larger than the one that was due.
    pub fn note(&mut self, round: Round, now: Instant) {
        if round >= Round::Loads {
            self.loads_read = now;
        }
        if round >= Round::Totals {
            self.totals_read = now;
        }
        if round == Round::All {
            self.all_due = now + self.interval.unattended();
        }
    }

    fn loads_due(&self) -> Instant {
        self.loads_read + self.ring_period.min(self.interval.loads())
    }

    /// When the next tick is due. That is at most an interval away, so that none of an engine's
    /// samples is skipped.
    fn next_tick(&self, is_tick: bool, now: Instant) -> Instant {
        let interval = self.interval.0;
        match (self.is_jittered, is_tick) {
            (true, true) => {
                let random = RandomState::new().hash_one(now) as f64 / u64::MAX as f64;
                now + interval.mul_f64(0.25 + 0.7 * random)
            }
            (true, false) => self.tick_due,
            (false, true) if self.tick_due + interval > now => self.tick_due + interval,
            (false, _) => now + interval,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::metric::MetricId;
    use crate::source::Fetch;

    const INTERVAL: Interval = Interval(Duration::from_secs(1));
    const STEP_MS: u64 = 10;

    /// What happens in ten minutes, after two in which the clients have become known.
    #[derive(Default)]
    struct Observed {
        rounds: Vec<Round>,
        /// How old everything was at each fetch.
        ages: Vec<Duration>,
        longest_without_loads: Duration,
    }

    fn simulate(client_periods_ms: &[u64]) -> Observed {
        simulate_numbered(client_periods_ms, |client| client)
    }

    /// `number` gives pmcd's number for each client.
    fn simulate_numbered(client_periods_ms: &[u64], number: fn(i32) -> i32) -> Observed {
        let (start, demand) = (Instant::now(), Demand::default());
        let mut schedule = Schedule::new(INTERVAL, start);
        schedule.ring_period = Duration::MAX;
        demand.begin(INTERVAL);
        let (mut observed, mut all_read) = (Observed::default(), start);
        for ms in (0..720_000).step_by(STEP_MS as usize) {
            let now = start + Duration::from_millis(ms);
            if ms == 120_000 {
                observed = Observed::default();
            }
            observed.longest_without_loads =
                observed.longest_without_loads.max(now - schedule.loads_read);
            if let Some(DueRound { round, .. }) = schedule.take(&demand, now) {
                schedule.note(round, now);
                demand.note_round(round, now, Duration::ZERO);
                observed.rounds.push(round);
                all_read = if round == Round::All { now } else { all_read };
            }
            for (client, period) in (0..).zip(client_periods_ms) {
                if ms % period == (3330 + 7770 * client as u64) % period {
                    let fetch = Fetch { now, ..Fetch::begin(Some(number(client))) };
                    demand.note_fetch(MetricId::new(64, 156), &fetch);
                    observed.ages.push(now - all_read);
                }
            }
        }
        observed
    }

    fn count(observed: &Observed, least: Round) -> usize {
        observed.rounds.iter().filter(|&&round| round >= least).count()
    }

    #[test]
    fn a_logger_costs_one_whole_round_and_five_of_loads_a_minute() {
        let observed = simulate(&[60_000]);
        let counts = [Round::All, Round::Totals, Round::Loads].map(|least| count(&observed, least));
        assert_eq!(counts, [10, 10, 50]);
        assert!(observed.rounds.len() <= 650);
    }

    #[test]
    fn regular_clients_get_readings_that_are_at_most_an_interval_old() {
        let sets: [&[u64]; 6] =
            [&[100], &[1000], &[1500], &[7000], &[60_000], &[2000, 15_000, 60_000]];
        for periods in sets {
            let observed = simulate(periods);
            let oldest = observed.ages.iter().max().unwrap();
            assert!(*oldest <= INTERVAL.0, "{periods:?}: {oldest:?}");
            assert!(count(&observed, Round::All) <= 670, "{periods:?}");
        }
    }

    #[test]
    fn scrapers_that_pmcd_gives_one_number_are_each_read_ahead_of() {
        for periods in [&[30_000; 2][..], &[30_000; 3]] {
            let observed = simulate_numbered(periods, |_| 0);
            assert!(observed.ages.iter().all(|age| *age <= INTERVAL.0), "{:?}", observed.ages);
            assert_eq!(count(&observed, Round::All), observed.ages.len());
        }
    }

    #[test]
    fn the_ring_is_read_in_time_without_any_client() {
        let observed = simulate(&[]);
        assert!(observed.longest_without_loads < Duration::from_secs(13));
        assert!((8..=10).contains(&count(&observed, Round::All)));
    }
}
