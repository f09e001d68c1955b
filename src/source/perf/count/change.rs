//! The slow half of moving to a new plan: opens what is missing and builds the tables. It touches
//! no group that is in use, so it needs no mutex.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;

use nix::errno::Errno;
use rustc_hash::{FxHashMap, FxHashSet};

use super::super::event::Encoding;
use super::super::plan::{CounterBatch, Plan, PmuOnCpu, Series, SeriesKey, TimeFamily};
use super::super::presets::{GRACE_FABRIC, PresetQuantity};
use super::freeze::SocketUncore;
use super::group::{EventGroup, GroupStatus, MemberFeed, MemberPosition};
use super::open::OpenedBatch;
use super::sys::EventOpener;

/// One of the plan's counters that did not open.
#[derive(Clone, Copy)]
pub struct FailedCounter {
    pub counter: usize,
    pub errno: Errno,
}

/// An instance of a series whose counters are open.
pub(super) struct OpenRow {
    pub instance: u32,
    pub totals: usize,
    pub sources: Range<usize>,
}

/// A series' part of the rows and sources.
pub(super) struct SeriesRange {
    pub rows: Range<usize>,
    pub sources: Range<usize>,
}

/// What a fetch walks. The tables are flat, since a fetch mostly waits for memory.
#[derive(Default)]
pub(super) struct FetchTables {
    /// One for each series of the plan.
    pub series: Vec<SeriesRange>,
    pub rows: Vec<OpenRow>,
    pub sources: Vec<MemberPosition>,
    /// The groups that are rotated, for each PMU and CPU that has such.
    pub rotations: Vec<Vec<usize>>,
    pub uncores: Vec<SocketUncore>,
}

/// What two batches must have in common for one to keep the groups of the other.
#[derive(PartialEq, Eq, Hash)]
struct BatchKey {
    site: PmuOnCpu,
    events: Vec<Encoding>,
    is_divisible: bool,
}

impl BatchKey {
    fn new(batch: &CounterBatch, plan: &Plan) -> Self {
        let events = batch.counters.iter().map(|&counter| plan.counters[counter].encoding);
        Self { site: batch.site, events: events.collect(), is_divisible: batch.is_divisible }
    }
}

/// Where each counter of a batch or a plan is open, or `None` for one that is not.
type Positions = Vec<Option<MemberPosition>>;

/// All that [`super::OpenCounters::apply`] needs. The kept groups come first, then the new ones.
pub struct CounterChange {
    /// The new feeds of each group that is open now, or `None` for a group that is to be closed.
    pub(super) kept: Vec<Option<Vec<MemberFeed>>>,
    /// The new groups, switched off and in the order of their sites.
    pub(super) opened: Vec<EventGroup>,
    pub(super) tables: FetchTables,
    pub(super) totals_needed: usize,
    pub failures: Vec<FailedCounter>,
}

/// Prepares the changes of one [`super::OpenCounters`], each to be applied before the next is made.
#[derive(Default)]
pub struct ChangeMaker {
    /// The site of each open group.
    sites: Vec<PmuOnCpu>,
    /// The batches of the last plan. Several can have the same key.
    batches: FxHashMap<BatchKey, VecDeque<Positions>>,
    /// Where the totals are of each instance that a series has ever had.
    totals: FxHashMap<SeriesKey, BTreeMap<u32, usize>>,
    totals_needed: usize,
}

impl ChangeMaker {
    /// `statuses` are those of the groups that are open now.
    pub fn prepare(
        &mut self,
        plan: &Plan,
        batches: &[CounterBatch],
        statuses: &[GroupStatus],
        opener: &EventOpener,
    ) -> CounterChange {
        let mut positions = self.find_open(plan, batches, statuses);
        let mut change = CounterChange {
            kept: self.keep_groups(&mut positions),
            opened: Vec::new(),
            tables: FetchTables::default(),
            totals_needed: 0,
            failures: Vec::new(),
        };
        let mut batches: Vec<&CounterBatch> = batches.iter().collect();
        batches.sort_by_key(|batch| batch.site);
        for &batch in &batches {
            let mut missing = batch.counters.clone();
            missing.retain(|&counter| positions[counter].is_none());
            let opened = OpenedBatch::open(&missing, batch, plan, opener);
            for (counter, position) in missing.into_iter().zip(opened.positions) {
                match position {
                    Ok(MemberPosition { group, member }) => {
                        let group = self.sites.len() + group;
                        positions[counter] = Some(MemberPosition { group, member });
                    }
                    Err(errno) => change.failures.push(FailedCounter { counter, errno }),
                }
            }
            self.sites.extend(opened.groups.iter().map(|group| group.traits.site));
            change.opened.extend(opened.groups);
            let own = batch.counters.iter().map(|&counter| positions[counter]).collect();
            self.batches.entry(BatchKey::new(batch, plan)).or_default().push_back(own);
        }
        self.connect(plan, &positions, &mut change);
        change.tables.rotations = self.rotations(&batches);
        change.tables.uncores = self.uncores(plan, &change.tables);
        change
    }

    fn rotations(&self, batches: &[&CounterBatch]) -> Vec<Vec<usize>> {
        let sharing = batches.iter().filter(|batch| batch.is_rotated);
        let mut sites: BTreeMap<_, _> = sharing.map(|batch| (batch.site, Vec::new())).collect();
        for (group, &site) in self.sites.iter().enumerate() {
            sites.entry(site).and_modify(|groups| groups.push(group));
        }
        sites.into_values().collect()
    }

    fn uncores(&self, plan: &Plan, tables: &FetchTables) -> Vec<SocketUncore> {
        let key = SeriesKey::Quantity(PresetQuantity::MemoryTotal);
        let Some(series) = plan.series.iter().position(|series| series.key == key) else {
            return Vec::new();
        };
        let machine = &plan.machine;
        // Grace counts only its CPUs' traffic, so an idle socket is silent without being frozen.
        if !machine.family(GRACE_FABRIC).is_empty() {
            return Vec::new();
        }
        let boxes: FxHashSet<u32> = (machine.pmus.iter())
            .filter(|pmu| pmu.name.starts_with("uncore_") && !pmu.name.contains("free_running"))
            .map(|pmu| pmu.kind)
            .collect();
        let uncore = |row: &OpenRow| {
            let controllers: BTreeSet<usize> =
                tables.sources[row.sources.clone()].iter().map(|source| source.group).collect();
            let is_other = |group: &usize| {
                let site = self.sites[*group];
                boxes.contains(&site.pmu_type)
                    && !controllers.contains(group)
                    && machine.topology.cpu(site.cpu).is_some_and(|cpu| cpu.socket == row.instance)
            };
            let others = (0..self.sites.len()).filter(is_other).collect();
            SocketUncore { controllers: controllers.into_iter().collect(), others }
        };
        tables.rows[tables.series[series].rows.clone()].iter().map(uncore).collect()
    }

    /// Finds the plan's counters that are open already: those of a batch whose list of events is
    /// the same as in the last plan, unless their group has to be reopened.
    fn find_open(
        &mut self,
        plan: &Plan,
        batches: &[CounterBatch],
        statuses: &[GroupStatus],
    ) -> Positions {
        let mut earlier = std::mem::take(&mut self.batches);
        let mut positions = vec![None; plan.counters.len()];
        for batch in batches {
            let same = earlier.get_mut(&BatchKey::new(batch, plan));
            let Some(mut open) = same.and_then(VecDeque::pop_front) else { continue };
            for position in &mut open {
                position.take_if(|position| statuses[position.group].needs_reopen);
            }
            // The missing counters will form a group of their own, which not every batch allows.
            if batch.is_divisible && !batch.is_led_by_slots || open.iter().all(Option::is_some) {
                for (&counter, position) in batch.counters.iter().zip(open) {
                    positions[counter] = position;
                }
            }
        }
        positions
    }

    /// Forgets the groups that no position refers to, and renumbers the rest in `positions`.
    fn keep_groups(&mut self, positions: &mut Positions) -> Vec<Option<Vec<MemberFeed>>> {
        let mut kept: Vec<_> = self.sites.iter().map(|_| None).collect();
        for position in positions.iter().flatten() {
            kept[position.group] = Some(Vec::new());
        }
        let mut new_numbers = Vec::new();
        for (site, feeds) in std::mem::take(&mut self.sites).into_iter().zip(&kept) {
            new_numbers.push(self.sites.len());
            if feeds.is_some() {
                self.sites.push(site);
            }
        }
        for position in positions.iter_mut().flatten() {
            position.group = new_numbers[position.group];
        }
        kept
    }

    /// Fills in the tables and each group's feeds.
    fn connect(
        &mut self,
        plan: &Plan,
        positions: &[Option<MemberPosition>],
        change: &mut CounterChange,
    ) {
        let kept = change.kept.iter_mut().flatten();
        let mut feeds: Vec<_> =
            kept.chain(change.opened.iter_mut().map(|group| &mut group.feeds)).collect();
        for series in &plan.series {
            self.connect_series(series, positions, &mut feeds, &mut change.tables);
        }
        for feeds in feeds {
            // Subtracting first keeps a difference from running ahead of itself.
            feeds.sort_by_key(|feed| feed.weight >= 0.0);
        }
        change.totals_needed = self.totals_needed;
    }

    fn connect_series(
        &mut self,
        series: &Series,
        positions: &[Option<MemberPosition>],
        feeds: &mut [&mut Vec<MemberFeed>],
        tables: &mut FetchTables,
    ) {
        let known = self.totals.entry(series.key.clone()).or_default();
        let (first_row, first_source) = (tables.rows.len(), tables.sources.len());
        let is_time = matches!(series.key, SeriesKey::Enabled(_) | SeriesKey::Running(_));
        let has_times = !matches!(series.key, SeriesKey::Quantity(_));
        for row in &series.rows {
            let mut terms: Vec<_> = row
                .terms
                .iter()
                .filter_map(|&(counter, weight)| Some((positions[counter]?, weight)))
                .collect();
            match series.key {
                _ if terms.is_empty() => continue,
                SeriesKey::Enabled(TimeFamily::Preset(_)) | SeriesKey::Running(_) => {}
                SeriesKey::Enabled(_) => terms.truncate(1),
                // Part of a sum would be a wrong number.
                _ if terms.len() < row.terms.len() => continue,
                _ => {}
            }
            let instance = series.key.instance(row.place);
            let totals = *known.entry(instance).or_insert_with(|| {
                self.totals_needed += 1;
                self.totals_needed - 1
            });
            let start = tables.sources.len();
            // A group's members have the same times, so one of them can stand for all.
            for alike in terms.chunk_by(|a, b| is_time && a.0.group == b.0.group) {
                let (position, weight) = alike[0];
                let share = if has_times { alike.len() as f64 / terms.len() as f64 } else { 0.0 };
                let (member, totals) = (position.member as u32, totals as u32);
                feeds[position.group].push(MemberFeed { member, totals, weight, share });
                tables.sources.push(position);
            }
            tables.rows.push(OpenRow { instance, totals, sources: start..tables.sources.len() });
        }
        tables.series.push(SeriesRange {
            rows: first_row..tables.rows.len(),
            sources: first_source..tables.sources.len(),
        });
    }

    /// Where the totals are of every instance that a series has had.
    pub fn totals_of(&self, key: &SeriesKey) -> impl Iterator<Item = usize> {
        self.totals.get(key).into_iter().flat_map(|instances| instances.values().copied())
    }
}
