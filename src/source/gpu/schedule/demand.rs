//! Who wants the costly readings, and when they will next ask. Fetches write this; the worker reads
//! it.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::metric::MetricId;
use crate::os::waker::Waker;
use crate::source::Fetch;
use crate::source::gpu::fields::round::Round;
use crate::source::gpu::metrics;
use crate::source::gpu::settings::Interval;

/// How many histories are kept. Beyond this, a new client replaces the one that is longest quiet.
const MOST_CLIENTS: usize = 64;
/// Until a client has fetched twice, it is expected back after each of these seconds.
const USUAL_PERIODS: [u64; 6] = [1, 2, 5, 10, 30, 60];
/// A fetch may be early or late by a quarter of its period, up to this.
const MOST_JITTER: Duration = Duration::from_millis(500);
/// So many clients that pmcd gives the same number can be told apart by their turns.
const MOST_TURNS: usize = 3;

/// One client's fetches of one list of metrics, such as one of pmlogger's groups.
struct FetchHistory {
    /// pmcd's number for the client. pmcd reuses numbers, so a client that connects anew for each
    /// fetch usually keeps its history.
    client: Option<i32>,
    first_metric: MetricId,
    last: Instant,
    /// The latest times between fetches, the newest first.
    gaps: Vec<Duration>,
    /// The expected time until the next fetch.
    period: Option<Duration>,
    /// How old the last totals were that this connection was given. It is `None` if that fetch also
    /// had a time counter, with which the client can work out a true rate by itself.
    served: Option<ServedTotals>,
}

#[derive(Clone, Copy)]
struct ServedTotals {
    at: Instant,
    age: Duration,
}

impl FetchHistory {
    /// Several scrapers behind one pmproxy look like one client, whose gaps repeat in a cycle.
    fn note_gap(&mut self, gap: Duration) {
        self.gaps.insert(0, gap);
        self.gaps.truncate(2 * MOST_TURNS);
        let repeats_after = |&turns: &usize| {
            let mut pairs = self.gaps.iter().zip(&self.gaps[turns..]);
            pairs.all(|(&new, &old)| new.abs_diff(old) <= (old / 4).min(MOST_JITTER))
        };
        let turns = (1..self.gaps.len().min(MOST_TURNS + 1)).find(repeats_after).unwrap_or(1);
        self.period = Some(self.gaps[turns - 1]);
    }

    /// When this client next needs a whole round, given that the last one began at `read`.
    fn round_due(&self, read: Instant, interval: Interval) -> Option<Instant> {
        let regular = self.period.into_iter().flat_map(|period| [period, 2 * period]);
        let guesses = USUAL_PERIODS.map(Duration::from_secs).into_iter().chain([interval.0]);
        let guesses = guesses.filter(|_| self.steady_period(interval).is_none());
        let due_for = |gap: Duration| {
            // A short interval takes several rounds to cover the time in which the fetch may come.
            let early = (gap / 4).min(MOST_JITTER).max(interval.read_ahead());
            let latest = self.last + gap + (early - interval.read_ahead());
            (latest > read + interval.0).then(|| self.last + gap - early)
        };
        let due = regular.chain(guesses).chain([Duration::ZERO]).filter_map(due_for).min()?;
        Some(due.max(read + interval.nearly()))
    }

    fn steady_period(&self, interval: Interval) -> Option<Duration> {
        self.period.filter(|&period| period >= interval.nearly())
    }
}

/// How far the current session has got with its readings.
#[derive(Clone, Copy)]
struct SessionProgress {
    interval: Interval,
    all_read: Option<Instant>,
    /// The moment up to which the published totals include everything.
    covered_until: Option<Instant>,
    /// By how much the end of the measured busy time trails the round that reads it.
    lag: Duration,
}

#[derive(Default)]
struct DemandState {
    histories: Vec<FetchHistory>,
    /// The serial of the fetch that was noted last.
    serial: u64,
    /// Whether the fetch that was noted last must go without totals.
    withholds: bool,
    /// The index in `histories` for the fetch that was noted last.
    current: Option<usize>,
    progress: Option<SessionProgress>,
    /// The earliest request of the jobs source that the published totals do not yet cover.
    first_request: Option<Instant>,
    /// The latest request of the jobs source that the published totals do not yet cover.
    last_request: Option<Instant>,
    jobs: Option<Waker>,
    worker: Option<Waker>,
    sleeps_until: Option<Instant>,
}

impl DemandState {
    fn clients_due(&self) -> Option<Instant> {
        let SessionProgress { interval, all_read, .. } = self.progress?;
        self.histories.iter().filter_map(|history| history.round_due(all_read?, interval)).min()
    }

    fn request_due(&self) -> Option<Instant> {
        Some(self.first_request? + self.progress?.lag)
    }

    fn wake_for(&mut self, due: Option<Instant>) {
        if self.sleeps_until.take_if(|until| due.is_some_and(|due| due < *until)).is_some() {
            self.worker.iter().for_each(Waker::wake);
        }
    }

    fn begin_fetch(&mut self, id: MetricId, fetch: &Fetch) -> bool {
        let Some(SessionProgress { interval, all_read, .. }) = self.progress else { return false };
        let history = self.history(id, fetch);
        let gap = fetch.now - history.last;
        // Fetches that follow at once belong to the same sample.
        if gap >= interval.read_ahead() / 2 {
            history.last = fetch.now;
            history.note_gap(gap);
        }
        let Some(read) = all_read else { return false };
        let age = fetch.now - read;
        let withholds = (history.served)
            .is_some_and(|served| served.age > age + interval.0.max((fetch.now - served.at) / 4));
        history.served = (!withholds).then_some(ServedTotals { at: fetch.now, age });
        let due = history.round_due(read, interval);
        self.wake_for(due);
        withholds
    }

    fn history(&mut self, id: MetricId, fetch: &Fetch) -> &mut FetchHistory {
        let is_same = |old: &FetchHistory| old.client == fetch.client && old.first_metric == id;
        let index = self.histories.iter().position(is_same).unwrap_or_else(|| {
            self.histories.sort_by_key(|history| std::cmp::Reverse(history.last));
            self.histories.truncate(MOST_CLIENTS - 1);
            self.histories.push(FetchHistory {
                client: fetch.client,
                first_metric: id,
                last: fetch.now,
                gaps: Vec::new(),
                period: None,
                served: None,
            });
            self.histories.len() - 1
        });
        &mut self.histories[*self.current.insert(index)]
    }
}

/// What clients and the jobs source ask of the worker. The mutex is never held with another, nor
/// across a call to the driver.
#[derive(Default)]
pub struct Demand(Mutex<DemandState>);

impl Demand {
    /// Notes that a fetch includes a metric that is read on demand. Gives true if the fetch must go
    /// without totals, because the client's previous totals were so old that the rate between the
    /// two would come out more than a quarter too high.
    pub fn note_fetch(&self, id: MetricId, fetch: &Fetch) -> bool {
        let mut state = self.0.lock();
        if std::mem::replace(&mut state.serial, fetch.serial) != fetch.serial {
            state.current = None;
            state.withholds = state.begin_fetch(id, fetch);
        }
        if let Some(index) = state.current.filter(|_| metrics::is_time_counter(id)) {
            state.histories[index].served = None;
        }
        state.withholds
    }

    pub fn client_closed(&self, client: i32) {
        let histories = &mut self.0.lock().histories;
        histories.iter_mut().filter(|h| h.client == Some(client)).for_each(|h| h.served = None);
    }

    pub fn follow_jobs(&self, waker: Option<Waker>) {
        self.0.lock().jobs = waker;
    }

    pub fn has_jobs(&self) -> bool {
        self.0.lock().jobs.is_some()
    }

    pub fn request_totals(&self, now: Instant) {
        let mut state = self.0.lock();
        state.first_request.get_or_insert(now);
        state.last_request = Some(now);
        let due = state.request_due();
        state.wake_for(due);
    }

    pub fn has_read_since(&self, moment: Instant) -> bool {
        let covered = self.0.lock().progress.and_then(|progress| progress.covered_until);
        covered.is_none_or(|until| until >= moment)
    }

    pub fn set_worker(&self, waker: Waker) {
        self.0.lock().worker = Some(waker);
    }

    /// Notes that a session begins, with nothing read yet.
    pub fn begin(&self, interval: Interval) {
        self.0.lock().progress = Some(SessionProgress {
            interval,
            all_read: None,
            covered_until: None,
            lag: Duration::ZERO,
        });
    }

    pub fn end(&self) {
        let mut state = self.0.lock();
        if state.progress.take().is_some() {
            state.jobs.iter().for_each(Waker::wake);
        }
    }

    /// The round that the jobs source needs by `now`, or that a client needs by `horizon`.
    pub fn round_due(&self, now: Instant, horizon: Instant) -> Option<Round> {
        let state = self.0.lock();
        let for_clients = state.clients_due().filter(|&due| due <= horizon).map(|_| Round::All);
        for_clients.or(state.request_due().filter(|&due| due <= now).map(|_| Round::Totals))
    }

    pub fn has_regular_client(&self, now: Instant) -> bool {
        let is_regular = |history: &FetchHistory| {
            history.period.is_some_and(|period| now < history.last + 2 * period)
        };
        self.0.lock().histories.iter().any(is_regular)
    }

    /// Notes that a round has been published, whose busy time ends `lag` before it `began`.
    pub fn note_round(&self, round: Round, began: Instant, lag: Duration) {
        let state = &mut *self.0.lock();
        let Some(progress) = state.progress.as_mut().filter(|_| round >= Round::Totals) else {
            return;
        };
        if round == Round::All {
            progress.all_read = Some(began);
        }
        (progress.covered_until, progress.lag) = (began.checked_sub(lag), lag);
        state.last_request.take_if(|request| Some(*request) <= progress.covered_until);
        state.first_request = state.last_request;
        state.jobs.iter().for_each(Waker::wake);
    }

    /// Gives the moment until which the worker may sleep, which is no later than `latest`. The
    /// worker is woken if a fetch or a request then needs it sooner.
    pub fn sleep_until(&self, latest: Instant) -> Instant {
        let mut state = self.0.lock();
        let due = state.clients_due().into_iter().chain(state.request_due()).fold(latest, Ord::min);
        *state.sleeps_until.insert(due)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn read_at(start: Instant) -> Demand {
        let demand = Demand::default();
        demand.begin(Interval(SECOND));
        demand.note_round(Round::All, start, SECOND / 5);
        demand
    }

    #[test]
    fn totals_are_withheld_once_where_the_rate_would_be_far_too_high() {
        let cases = [(1, false, true), (1, true, false), (30, false, true), (60, false, false)];
        for (gap, is_closed, expected) in cases {
            let start = Instant::now();
            let demand = read_at(start);
            let fetch = |second| {
                let fetch = Fetch { now: start + second * SECOND, ..Fetch::begin(Some(3)) };
                demand.note_fetch(MetricId::new(64, 156), &fetch)
            };
            assert!(!fetch(10));
            if is_closed {
                demand.client_closed(3);
            }
            demand.note_round(Round::All, start + (10 + gap) * SECOND, Duration::ZERO);
            assert_eq!([fetch(10 + gap), fetch(11 + gap)], [expected, false]);
        }
    }

    #[test]
    fn nothing_is_withheld_from_a_client_that_can_divide_by_enabled() {
        let start = Instant::now();
        let demand = read_at(start);
        for second in [10, 11] {
            let fetch = Fetch { now: start + second * SECOND, ..Fetch::begin(Some(3)) };
            assert!(!demand.note_fetch(MetricId::new(64, 156), &fetch));
            assert!(!demand.note_fetch(metrics::ENABLED, &fetch));
            demand.note_round(Round::All, fetch.now + SECOND / 2, Duration::ZERO);
        }
    }

    #[test]
    fn a_short_interval_covers_a_fetch_that_is_early_or_late() {
        let (start, interval) = (Instant::now(), Interval(SECOND / 20));
        let history = FetchHistory {
            client: None,
            first_metric: metrics::ENABLED,
            last: start,
            gaps: Vec::new(),
            period: Some(SECOND),
            served: None,
        };
        let next = |&read: &Instant| history.round_due(read, interval);
        let rounds = std::iter::successors(next(&start), next).map(|at| (at - start).as_millis());
        let rounds = Vec::from_iter(rounds.take_while(|&ms| ms < 1400));
        assert_eq!(rounds, Vec::from_iter((750..=1200).step_by(45)));
    }

    #[test]
    fn a_request_is_met_only_once_the_ring_covers_it() {
        let start = Instant::now();
        let (demand, asked) = (read_at(start), start + SECOND);
        demand.request_totals(asked);
        demand.note_round(Round::All, asked + SECOND / 10, SECOND / 5);
        assert!(!demand.has_read_since(asked));
        let due = demand.sleep_until(asked + SECOND);
        assert_eq!((due, demand.round_due(due, due)), (asked + SECOND / 5, Some(Round::Totals)));
        demand.note_round(Round::Totals, due, SECOND / 5);
        assert!(demand.has_read_since(asked) && demand.round_due(due, due).is_none());
    }
}
