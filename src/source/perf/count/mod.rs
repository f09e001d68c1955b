//! Keeps a plan's counters open, and their totals across every change of plan.
//!
//! Reading a group adds its scaled steps to the totals that it feeds. Totals are never reset or
//! recomputed, so groups can be closed, split and reopened under them.
//!
//! A change has three steps, of which only the second needs the counters: [`ChangeMaker::prepare`]
//! opens events, [`OpenCounters::apply`] swaps them in, and dropping its [`Leftovers`] closes the rest.

mod change;
mod freeze;
mod group;
mod open;
mod sys;
mod totals;

use std::time::{Duration, Instant};

use rustc_hash::{FxHashMap, FxHashSet};

use crate::metric::Values;
use crate::source::Fetch;
use change::FetchTables;
pub use change::{ChangeMaker, CounterChange, FailedCounter};
use freeze::ControllerWatch;
pub use group::GroupStatus;
use group::{EventGroup, MemberPosition};
pub use open::{PATIENCE, is_transient};
pub use sys::{CgroupRivals, EventOpener};
use totals::SeriesTotals;

/// What stands for `perf.min_interval` where that is not set. Counts that are close in time show
/// what other users' programs do, so only root gets them.
const INTERVAL_FOR_ROOT: Duration = Duration::from_millis(10);
const INTERVAL_FOR_OTHERS: Duration = Duration::from_millis(100);

/// Which of a series' numbers a metric serves.
#[derive(Clone, Copy, Debug)]
pub enum Statistic {
    Count,
    /// The count, even of groups that are switched off.
    CountSoFar,
    /// The count, as the signed type of the C perfevent agent.
    Signed,
    /// The count with its fraction.
    Real,
    Level(f64),
    Enabled,
    Running,
    Covered,
    /// Running over enabled, since the start.
    DutyCycle,
}

/// Which groups are switched on.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Counting {
    #[default]
    Nothing,
    EnergyOnly,
    Everything,
}

impl Counting {
    fn includes(self, group: &EventGroup) -> bool {
        self == Self::Everything || self == Self::EnergyOnly && group.traits.is_energy
    }
}

/// What a change has put out of use. Dropping it closes events, which takes tens of milliseconds
/// for a tracepoint.
pub struct Leftovers {
    /// The groups that were replaced or removed, all switched off.
    groups: Vec<EventGroup>,
    _tables: FetchTables,
}

impl Leftovers {
    pub fn has_events(&self) -> bool {
        !self.groups.is_empty()
    }
}

/// What the latest fetch found at its first metric. A hand-over cannot wait for a fetch to end, so
/// the rest of that fetch is served from this.
#[derive(Default)]
struct FetchStart {
    now: Option<Instant>,
    counting: Counting,
    min_interval: Duration,
    /// The earlier values of the totals that a hand-over has added to since.
    totals: FxHashMap<usize, SeriesTotals>,
}

#[derive(Default)]
pub struct OpenCounters {
    groups: Vec<EventGroup>,
    tables: FetchTables,
    totals: Vec<SeriesTotals>,
    buffer: Vec<u64>,
    counting: Counting,
    pub min_interval: Option<Duration>,
    fetch: FetchStart,
    /// The next fetch must read the groups again, whatever `min_interval` says.
    have_readings_expired: bool,
    /// A reading showed a group to have died, starved, frozen, recovered or stopped sharing.
    has_status_changed: bool,
}

impl OpenCounters {
    /// Moves to a new plan. It opens and closes nothing, and calls the kernel only for the groups
    /// that change. Those that are kept do not stop.
    pub fn apply(&mut self, change: CounterChange) -> Leftovers {
        let now = Instant::now();
        self.read_where(now, |group| group.is_controller || group.is_frozen);
        for group in &mut self.groups {
            group.watch = None;
            group.is_frozen = false;
        }
        self.totals.resize(change.totals_needed, SeriesTotals::default());
        let mut retired = Vec::new();
        for (mut group, feeds) in std::mem::take(&mut self.groups).into_iter().zip(change.kept) {
            let Some(feeds) = feeds else {
                retired.push(group);
                continue;
            };
            if group.feeds != feeds {
                // What has been counted so far belongs to the old feeds.
                group.read(now, &mut self.buffer, &mut self.totals);
                group.feeds = feeds;
                expire(&mut group);
            }
            self.groups.push(group);
        }

        let resting: FxHashSet<usize> = change
            .tables
            .rotations
            .iter()
            .flat_map(|groups| groups.iter().skip(1))
            .copied()
            .collect();
        for (index, group) in self.groups.iter_mut().enumerate() {
            group.rest(resting.contains(&index));
        }

        // Site by site, so that a group starts just after the one that it replaces has stopped.
        retired.sort_by_key(|group| group.traits.site);
        let mut stop = |group: &mut EventGroup| {
            group.switch(false);
            group.read(now, &mut self.buffer, &mut self.totals);
        };
        let mut running = retired.iter_mut().peekable();
        for mut group in change.opened {
            while let Some(old) = running.next_if(|old| old.traits.site <= group.traits.site) {
                stop(old);
            }
            group.rest(resting.contains(&self.groups.len()));
            group.switch(self.counting.includes(&group));
            self.groups.push(group);
        }
        running.for_each(stop);
        for &index in change.tables.uncores.iter().flat_map(|uncore| &uncore.controllers) {
            self.groups[index].watch = Some(ControllerWatch::default());
            expire(&mut self.groups[index]);
        }
        let _tables = std::mem::replace(&mut self.tables, change.tables);
        Leftovers { groups: retired, _tables }
    }

    /// Switches groups on or off. What they have counted stays in the kernel until it is next read.
    pub fn switch(&mut self, counting: Counting) {
        if counting == Counting::Everything && self.counting != counting {
            self.keep_controller_totals();
            // What was counted before the lock must not pass for a sign of life after it.
            self.read_where(Instant::now(), |group| group.is_controller);
            self.groups
                .iter_mut()
                .flat_map(|group| &mut group.watch)
                .for_each(ControllerWatch::verify_again);
        }
        // The next fetch must show the times as they will stand.
        self.have_readings_expired |= self.counting != counting;
        self.counting = counting;
        for group in &mut self.groups {
            let on = counting.includes(group);
            if group.is_on() != on {
                group.switch(on);
            }
        }
    }

    /// Keeps the totals of the memory controllers that the latest fetch has a reading of.
    fn keep_controller_totals(&mut self) {
        let FetchStart { now: Some(now), min_interval, .. } = self.fetch else { return };
        let controllers = self.groups.iter().filter(|group| group.watch.is_some());
        let read = controllers.filter(|group| !group.is_due(now, min_interval));
        for index in read.flat_map(|group| &group.feeds).map(|feed| feed.totals as usize) {
            self.fetch.totals.entry(index).or_insert(self.totals[index]);
        }
    }

    /// Call it before each metric of a fetch. Says whether this is the first.
    pub fn note_fetch(&mut self, fetch: &Fetch) -> bool {
        if self.fetch.now == Some(fetch.now) {
            return false;
        }
        let by_default =
            if fetch.is_unprivileged { INTERVAL_FOR_OTHERS } else { INTERVAL_FOR_ROOT };
        self.fetch = FetchStart {
            now: Some(fetch.now),
            counting: self.counting,
            min_interval: self.min_interval.unwrap_or(by_default),
            totals: FxHashMap::default(),
        };
        if std::mem::take(&mut self.have_readings_expired) {
            self.groups.iter_mut().for_each(expire);
        }
        true
    }

    /// Whether all groups were on at the first metric of the latest fetch.
    pub fn was_counting(&self) -> bool {
        self.fetch.counting == Counting::Everything
    }

    /// On each site whose groups the agent rotates, rests the active group and starts the next.
    pub fn rotate(&mut self) {
        for groups in &self.tables.rotations {
            if let Some(active) = groups.iter().position(|&group| !self.groups[group].is_resting())
            {
                self.groups[groups[active]].rest(true);
                self.groups[groups[(active + 1) % groups.len()]].rest(false);
            }
        }
    }

    pub fn expire_readings(&mut self) {
        self.have_readings_expired = true;
    }

    /// Reads the chosen groups, however lately they were read.
    pub fn read_where(&mut self, now: Instant, chosen: impl Fn(GroupStatus) -> bool) {
        for group in self.groups.iter_mut().filter(|group| chosen(group.status())) {
            group.read(now, &mut self.buffer, &mut self.totals);
        }
        self.judge_uncores(now);
    }

    fn judge_uncores(&mut self, now: Instant) {
        for uncore in &self.tables.uncores {
            self.has_status_changed |=
                uncore.judge(&mut self.groups, now, &mut self.buffer, &mut self.totals);
        }
    }

    /// Reads the groups behind a series, unless they were read at `now` or too shortly before.
    fn refresh(&mut self, series: usize, now: Instant) {
        let condition = |group: &EventGroup| {
            (
                group.is_alive(),
                group.scaling.is_starved(),
                group.scaling.is_unshared(),
                group.is_biased,
            )
        };
        let mut has_read_controller = false;
        for source in &self.tables.sources[self.tables.series[series].sources.clone()] {
            let group = &mut self.groups[source.group];
            if group.is_due(now, self.fetch.min_interval) {
                let before = condition(group);
                group.read(now, &mut self.buffer, &mut self.totals);
                self.has_status_changed |= condition(group) != before;
                has_read_controller |= group.watch.is_some();
            }
        }
        if has_read_controller {
            self.judge_uncores(now);
        }
    }

    /// Appends the values of one metric. `now` is the same throughout a fetch.
    pub fn read(&mut self, series: usize, statistic: Statistic, now: Instant, out: &mut Values) {
        self.refresh(series, now);
        let is_valid = |group: &EventGroup| match statistic {
            // Times are served under the lock too, standing still.
            Statistic::Enabled | Statistic::Running | Statistic::Covered => group.is_alive(),
            Statistic::CountSoFar => {
                group.is_alive() && !group.scaling.is_starved() && !group.is_frozen
            }
            _ => self.fetch.counting.includes(group) && group.has_counts(),
        };
        for row in &self.tables.rows[self.tables.series[series].rows.clone()] {
            let sources = &self.tables.sources[row.sources.clone()];
            if !sources.iter().all(|source| is_valid(&self.groups[source.group])) {
                continue;
            }
            let totals = self.fetch.totals.get(&row.totals).unwrap_or(&self.totals[row.totals]);
            match statistic {
                Statistic::Count | Statistic::CountSoFar => {
                    out.push(row.instance, totals.count.whole())
                }
                Statistic::Signed => out.push(row.instance, totals.count.whole().cast_signed()),
                Statistic::Real => out.push(row.instance, totals.count.real()),
                Statistic::Enabled => out.push(row.instance, totals.enabled.whole()),
                Statistic::Running => out.push(row.instance, totals.running.whole()),
                Statistic::Covered => out.push(row.instance, totals.covered.whole()),
                Statistic::DutyCycle if totals.enabled.whole() == 0 => {}
                Statistic::DutyCycle => {
                    out.push(row.instance, totals.running.real() / totals.enabled.real())
                }
                Statistic::Level(scale) => {
                    if let Some(raw) = sources.iter().map(|s| self.level(s)).sum::<Option<f64>>() {
                        out.push(row.instance, raw * scale);
                    }
                }
            }
        }
    }

    fn level(&self, source: &MemberPosition) -> Option<f64> {
        let raw = self.groups[source.group].counts()[source.member].cast_signed();
        // A driver marks a reading that is not valid as -1.
        (raw != -1).then_some(raw as f64)
    }

    /// The sum of some `totals` of a series, for a cgroup's counters. A CPU on which the cgroup has
    /// never run adds 0, so the count is unknown only if a group is starved.
    pub fn sum(
        &mut self,
        series: usize,
        totals: impl Iterator<Item = usize>,
        statistic: Statistic,
        fetch: &Fetch,
    ) -> Option<u64> {
        self.note_fetch(fetch);
        self.refresh(series, fetch.now);
        let sources = &self.tables.sources[self.tables.series[series].sources.clone()];
        let mut groups = sources.iter().map(|source| &self.groups[source.group]).peekable();
        groups.peek()?;
        let part: fn(&SeriesTotals) -> u64 = match statistic {
            Statistic::Count if groups.all(|group| !group.scaling.is_starved()) => {
                |totals| totals.count.whole()
            }
            Statistic::Enabled => |totals| totals.enabled.whole(),
            Statistic::Running => |totals| totals.running.whole(),
            Statistic::Covered => |totals| totals.covered.whole(),
            _ => return None,
        };
        Some(totals.fold(0, |sum, index| sum.wrapping_add(part(&self.totals[index]))))
    }

    /// The instances of a series whose counters are open.
    pub fn open_rows(&self, series: usize) -> usize {
        self.tables.series[series].rows.len()
    }

    pub fn statuses(&self) -> Vec<GroupStatus> {
        self.groups.iter().map(EventGroup::status).collect()
    }

    pub fn take_status_change(&mut self) -> bool {
        std::mem::take(&mut self.has_status_changed)
    }
}

/// Makes the next fetch read a group. Energy is exempt, or any user could have it read at will by
/// taking the lock.
fn expire(group: &mut EventGroup) {
    if !group.traits.is_energy {
        group.read_at = None;
    }
}
