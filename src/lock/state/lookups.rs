//! When `/proc` is asked, and how recent its answers are.
//!
//! Other users decide how slow each look-up is: the lock table grows with their locks, and a scan
//! with their descriptors. So each has a share of the CPU, and either can stand in for the other.
//!
//! Whoever needs an answer names a moment, and a look-up is due once there is a moment that no
//! answer is as recent as.

use std::time::{Duration, Instant};

use crate::lock::observation::{Answer, Extent};
use crate::os::backoff::Backoff;
use crate::os::rate_limit::RateLimit;

/// In the long run a kind of look-up takes at most one part in this many of a core.
const CPU_SHARE: u32 = 100;
const CPU_BURST: Duration = Duration::from_secs(20);
/// What made a look-up slow may soon be gone, so one run delays the next by no more than this.
const LONGEST_WAIT: Duration = Duration::from_secs(60);
/// A look-up that is too slow for `LONGEST_WAIT` still takes at most one part in this many.
const CPU_SHARE_IF_SLOW: u32 = 10;
/// In the long run a kind of look-up runs at most once in this time.
const RUN_COST: Duration = Duration::from_millis(20);
const RUN_BURST: Duration = Duration::from_secs(2);
/// A look-up that keeps the watcher waiting for longer than this is behind.
const PATIENCE: Duration = Duration::from_millis(50);
const RETRIES: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(30));

/// The runs of one kind of look-up.
pub struct Lookup {
    running_since: Option<Instant>,
    /// When the last run that did not fail began. It may have missed what happened later.
    pub as_of: Option<Instant>,
    /// Whether that run could see everything.
    is_whole: bool,
    cpu_limit: RateLimit,
    run_limit: RateLimit,
    retries: Backoff,
    /// Set after a run that failed.
    retry_at: Option<Instant>,
}

impl Lookup {
    fn new(now: Instant) -> Self {
        Self {
            running_since: None,
            as_of: None,
            is_whole: true,
            cpu_limit: RateLimit::starting(now, CPU_BURST),
            run_limit: RateLimit::starting(now, RUN_BURST),
            retries: RETRIES,
            retry_at: None,
        }
    }

    /// Whether an answer is as recent as `moment`.
    pub fn has_seen(&self, moment: Instant) -> bool {
        self.as_of >= Some(moment)
    }

    /// Whether an answer that left nothing out is as recent as `moment`.
    pub fn has_seen_all(&self, moment: Instant) -> bool {
        self.is_whole && self.has_seen(moment)
    }

    /// Whether this look-up cannot be relied on to find every lock soon.
    fn needs_stand_in(&self, now: Instant) -> bool {
        !self.is_whole
            || self.retry_at.is_some()
            || self.running_since.is_some_and(|since| now > since + PATIENCE)
            || self.cpu_limit.ready_at(now) > now + PATIENCE
    }

    /// When the next run may start, if one of `moments` needs it.
    fn next_start(&self, moments: &[Instant], now: Instant) -> Option<Instant> {
        let due = moments.iter().copied().filter(|&moment| !self.has_seen(moment)).min()?;
        let allowed = self.cpu_limit.ready_at(now).max(self.run_limit.ready_at(now));
        Some(due.max(allowed).max(self.retry_at.unwrap_or(now)))
    }

    /// Ends the run under way, and says when it began.
    fn finish<T>(&mut self, answer: &Answer<T>, now: Instant) -> Option<Instant> {
        let began = self.running_since.take()?;
        let cost = (answer.cpu_time * CPU_SHARE).min(LONGEST_WAIT);
        self.cpu_limit.spend(now, cost.max(answer.cpu_time * CPU_SHARE_IF_SLOW));
        self.run_limit.spend(now, RUN_COST);
        if answer.extent == Extent::Failed {
            self.retry_at = Some(now + self.retries.next_wait());
        } else {
            self.as_of = Some(began);
            self.is_whole = answer.extent == Extent::Whole;
            self.retry_at = None;
            self.retries.reset();
        }
        Some(began)
    }
}

/// The moments as of which answers are wanted. Some may lie in the future.
#[derive(Default)]
pub struct Wanted {
    /// Flocks are to be sought, by the table or else by a scan of all processes.
    pub flocks: Vec<Instant>,
    pub table: Vec<Instant>,
    pub all_processes: Vec<Instant>,
    pub likely_processes: Vec<Instant>,
}

#[derive(Default)]
pub struct Started {
    pub table: bool,
    pub all_processes: bool,
    pub likely_processes: bool,
    /// When a look-up that has not been started is due.
    pub next: Option<Instant>,
}

pub struct Lookups {
    pub table: Lookup,
    /// The two kinds of scan share a thread, but each has its own share of the CPU.
    pub all_processes: Lookup,
    pub likely_processes: Lookup,
}

impl Lookups {
    pub fn new(now: Instant) -> Self {
        Self {
            table: Lookup::new(now),
            all_processes: Lookup::new(now),
            likely_processes: Lookup::new(now),
        }
    }

    /// Takes note of a reading of the table. Says when it began, unless it failed.
    pub fn finish_table<T>(&mut self, answer: &Answer<T>, now: Instant) -> Option<Instant> {
        self.table.finish(answer, now).filter(|_| answer.extent != Extent::Failed)
    }

    /// Takes note of a scan. Says when it began, and whether it has gone through all processes.
    pub fn finish_scan<T>(&mut self, answer: &Answer<T>, now: Instant) -> Option<(Instant, bool)> {
        let Some(began) = self.all_processes.finish(answer, now) else {
            return Some((self.likely_processes.finish(answer, now)?, false));
        };
        let has_failed = answer.extent == Extent::Failed;
        if !has_failed {
            self.likely_processes.as_of = Some(began);
        }
        Some((began, !has_failed))
    }

    /// Whether every flock that was there at `moment` has been looked for, as far as it can be.
    pub fn have_sought_flocks(&self, moment: Instant) -> bool {
        let Self { table, all_processes, .. } = self;
        table.has_seen_all(moment)
            || all_processes.has_seen_all(moment)
            || (table.has_seen(moment) && all_processes.has_seen(moment))
    }

    /// Starts the look-ups that are due.
    pub fn start(&mut self, mut wanted: Wanted, now: Instant) -> Started {
        wanted.table.extend(&wanted.flocks);
        if self.table.needs_stand_in(now) {
            wanted.flocks.retain(|&moment| !self.table.has_seen_all(moment));
            wanted.all_processes.extend(wanted.flocks);
        }
        let mut next = Vec::new();
        let mut start = |lookup: &mut Lookup, moments: &[Instant]| {
            let at = lookup.next_start(moments, now);
            let starts = at.is_some_and(|at| at <= now);
            if starts {
                lookup.running_since = Some(now);
            } else {
                next.extend(at);
            }
            starts
        };
        let mut started = Started::default();
        if self.table.running_since.is_none() {
            started.table = start(&mut self.table, &wanted.table);
        }
        let scan = self.all_processes.running_since.or(self.likely_processes.running_since);
        if scan.is_none() {
            started.all_processes = start(&mut self.all_processes, &wanted.all_processes);
            started.likely_processes = !started.all_processes
                && start(&mut self.likely_processes, &wanted.likely_processes);
        }
        Started { next: next.into_iter().min(), ..started }
    }
}
