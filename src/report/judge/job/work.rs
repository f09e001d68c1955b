//! How a job's work was spread over its nodes and its time.

use serde::Serialize;

use crate::report::account::Quantity;
use crate::report::judge::finding::{Finding, Waste};
use crate::report::judge::totals::granted_cpu_time;
use crate::report::read::JUDGED_BINS;
use crate::report::run::{NodeRun, PartKind, Run};
use crate::report::series::{TimeBin, TimeGrid};
use crate::report::settings::{FindingCode, Settings};
use crate::report::words::{self, counted, duration, number, percent, scaled, some_of};

/// How far from the median an outlier is, at least.
const OUTLIER_SHARE: f64 = 0.1;
/// The share of a run that a collapse must last: a shorter one is taken for writing the results.
const SHORTEST_COLLAPSE: f64 = 0.15;

/// A way to tell how much work a node does, for each of its cores or GPUs.
struct WorkMeasure {
    quantity: Quantity,
    name: &'static str,
    /// Below this rate the job's work is of another kind, and differences are noise.
    least: f64,
    words: fn(f64) -> String,
}

const GPU_LOAD: WorkMeasure =
    WorkMeasure { quantity: Quantity::GpuBusy, name: "GPU load", least: 0.1, words: percent };
const CPU_LOAD: WorkMeasure =
    WorkMeasure { quantity: Quantity::CpuTime, name: "CPU load", least: 0.1, words: percent };
/// A task that waits for another spins at full load, but does no arithmetic.
const ARITHMETIC: WorkMeasure = WorkMeasure {
    quantity: Quantity::Flops,
    name: "arithmetic",
    least: 1e8,
    words: |rate| scaled(rate, "FLOP/s a core"),
};
const IPC: WorkMeasure =
    WorkMeasure { quantity: Quantity::Ipc, name: "IPC", least: 0.1, words: number };

impl WorkMeasure {
    fn of(run: &Run) -> &'static [Self] {
        if run.gpu_count() > 0 { &[GPU_LOAD] } else { &[CPU_LOAD, ARITHMETIC] }
    }

    /// What the node's rate is divided by. `None` if it says nothing of the job's work there.
    fn divisor(&self, node: &NodeRun) -> Option<f64> {
        match self.quantity {
            Quantity::Flops if node.job.is_some() => {
                // CPUs that it shared were not counted.
                let is_whole =
                    node.account.amount(Quantity::CpuShared).is_none_or(|time| time == 0.0);
                node.cores.filter(|_| is_whole).map(f64::from)
            }
            Quantity::Flops => None,
            Quantity::CpuTime => granted_cpu_time(node).and(Some(1.0)),
            _ => Some(1.0),
        }
    }

    fn is_used_on(&self, node: &NodeRun) -> bool {
        self.quantity != Quantity::GpuBusy || !node.gpus.is_empty()
    }

    /// A core is no more than busy, however many of its threads are.
    fn most(&self) -> f64 {
        if self.quantity == Quantity::CpuTime { 1.0 } else { f64::MAX }
    }

    fn bins(&self, node: &NodeRun, grid: TimeGrid) -> Option<Vec<TimeBin>> {
        let (divisor, bins) = (self.divisor(node)?, node.account.series(&self.quantity)?.on(grid));
        let each = bins.iter().map(|&bin| {
            let base = bin.base * divisor as f32;
            TimeBin { amount: bin.amount.min((f64::from(base) * self.most()) as f32), base, ..bin }
        });
        Some(each.collect())
    }

    /// What is lost if the node does nothing for so long.
    fn waste(&self, node: &NodeRun, seconds: f64) -> Waste {
        match self.quantity {
            Quantity::GpuBusy if !node.is_gpu_grant_known => Waste::default(),
            Quantity::GpuBusy => Waste::of_gpus(seconds * node.gpus.len() as f64),
            _ => Waste::of_cores(seconds * f64::from(node.cores.unwrap_or_default())),
        }
    }
}

fn over_time(bins: impl IntoIterator<Item = TimeBin>) -> TimeBin {
    bins.into_iter().fold(TimeBin::default(), TimeBin::then)
}

struct NodeWork<'a> {
    node: &'a NodeRun,
    bins: Vec<TimeBin>,
}

pub fn findings(run: &Run, settings: &Settings) -> Vec<Finding> {
    let grid = TimeGrid::over(run.span, JUDGED_BINS);
    let (mut uneven, mut collapsed, mut idle) = (Vec::new(), Vec::new(), Vec::new());
    for measure in WorkMeasure::of(run) {
        let work = |node| Some(NodeWork { node, bins: measure.bins(node, grid)? });
        let nodes: Vec<_> = run.nodes.iter().filter_map(work).collect();
        uneven.extend(imbalance(measure, &nodes, settings));
        let ending = collapse(measure, &nodes, grid, settings);
        // A job that does no arithmetic for a while need not be idle.
        if measure.quantity != Quantity::Flops {
            let stretch = IdleStretch::longest(measure, &nodes, ending.is_some(), settings);
            idle.extend(stretch.and_then(|it| it.finding(measure, run, &nodes, grid, settings)));
        }
        collapsed.extend(ending);
    }
    let worst = |found: Vec<Finding>| {
        found
            .into_iter()
            .max_by(|a, b| a.waste.weight(settings).total_cmp(&b.waste.weight(settings)))
    };
    [uneven, collapsed, idle].into_iter().filter_map(worst).collect()
}

/// Each node against the fastest, over the time in which both were measured.
fn imbalance(measure: &WorkMeasure, nodes: &[NodeWork], settings: &Settings) -> Option<Finding> {
    let is_long = |all: &TimeBin| f64::from(all.seconds) >= settings.min_measured.as_secs_f64();
    let mean = |work: &NodeWork| Some(over_time(work.bins.iter().copied())).filter(is_long)?.rate();
    let rated = nodes.iter().filter_map(|work| Some((work, mean(work)?)));
    let (fastest, _) =
        rated.max_by(|a, b| a.1.total_cmp(&b.1)).filter(|best| best.1 >= measure.least)?;

    let (mut places, mut waste, mut slowest) = (Vec::new(), Waste::default(), None);
    for work in nodes {
        let (mut own, mut best, mut seconds) = (0.0, 0.0, 0.0);
        for (this, that) in work.bins.iter().zip(&fastest.bins) {
            let Some((rate, best_rate)) = this.rate().zip(that.rate()) else { continue };
            // The least that the two are sure to have in common.
            let both = f64::from(this.seconds.min(that.seconds));
            if both >= 0.9 * f64::from(this.seconds.max(that.seconds)) {
                (own, best, seconds) = (own + rate * both, best + best_rate * both, seconds + both);
            }
        }
        let behind = 1.0 - own / best;
        if seconds >= settings.min_measured.as_secs_f64() && behind > settings.imbalance.share() {
            places.push(work.node.node.clone());
            waste += measure.waste(work.node, behind * seconds);
            if slowest.is_none_or(|(most, _, _)| behind > most) {
                slowest = Some((behind, own / seconds, best / seconds));
            }
        }
    }
    let ((behind, own, best), threshold) = (slowest?, settings.imbalance.0);
    let text = format!(
        "{} behind in {}, by {}{} (threshold {threshold}%): {}, with {} against {} on {}.",
        counted(places.len(), "node"),
        measure.name,
        if places.len() > 1 { "up to " } else { "" },
        percent(behind),
        some_of(&places),
        (measure.words)(own),
        (measure.words)(best),
        fastest.node.node,
    );
    Some(
        Finding::new(FindingCode::Imbalance, text, behind * 100.0, threshold)
            .at(places)
            .wasting(waste),
    )
}

/// The first moment from which the whole job's work stayed far under what it had been.
fn collapse(
    measure: &WorkMeasure,
    nodes: &[NodeWork],
    grid: TimeGrid,
    settings: &Settings,
) -> Option<Finding> {
    let across =
        |index| nodes.iter().map(|work| work.bins[index]).fold(TimeBin::default(), TimeBin::beside);
    let bins: Vec<_> = (0..grid.bins).map(across).collect();
    let (least, threshold) = (settings.min_measured.as_secs_f64(), settings.collapse.share());
    (1..bins.len()).find_map(|split| {
        let [before, after] = [&bins[..split], &bins[split..]].map(|side| over_time(side.iter().copied()));
        let (was, is) = (before.rate().filter(|&rate| rate >= measure.least)?, after.rate()?);
        let (first, then) = (f64::from(before.seconds), f64::from(after.seconds));
        let is_long = first.min(then) >= least && then >= SHORTEST_COLLAPSE * (first + then);
        let has_begun = bins[split].rate()? < threshold * was;
        if !(is_long && has_begun && is < threshold * was) {
            return None;
        }
        let text = format!(
            "Work collapsed by {}: {} fell from {} to {} for the last {}, which is {} (threshold {}%).",
            words::time(grid.bin(split).start, "%F %T"),
            measure.name,
            (measure.words)(was),
            (measure.words)(is),
            duration(then),
            percent(is / was),
            settings.collapse.0,
        );
        let mut waste = Waste::default();
        nodes.iter().for_each(|work| waste += measure.waste(work.node, then * (1.0 - is / was)));
        Some(Finding::new(FindingCode::Collapse, text, 100.0 * is / was, settings.collapse.0).wasting(waste))
    })
}

/// Consecutive bins in which the whole job's load was far under its highest.
struct IdleStretch {
    first_bin: usize,
    during: TimeBin,
    /// All the time in which the job was not idle.
    otherwise: TimeBin,
}

impl IdleStretch {
    /// With `has_collapsed`, the last stretch is left to that finding.
    fn longest(
        measure: &WorkMeasure,
        nodes: &[NodeWork],
        has_collapsed: bool,
        settings: &Settings,
    ) -> Option<Self> {
        // While one node was not measured, the others cannot speak for the job.
        let across = |index: usize| {
            let each = nodes.iter().map(|work| work.bins[index]);
            let seconds = each.clone().map(|bin| bin.seconds).fold(f32::MAX, f32::min);
            let all = TimeBin { seconds, ..each.fold(TimeBin::default(), TimeBin::beside) };
            (index, if seconds > 0.0 { all } else { TimeBin::default() })
        };
        let mut bins = Vec::from_iter((0..nodes.first()?.bins.len()).map(across));
        let rates = bins.iter().filter_map(|(_, bin)| bin.rate());
        let highest = rates.reduce(f64::max).filter(|&rate| rate >= measure.least)?;
        let is_idle = |(_, bin): &(usize, TimeBin)| {
            bin.rate().is_some_and(|rate| rate < settings.collapse.share() * highest)
        };
        let otherwise = over_time(bins.iter().filter(|bin| !is_idle(bin)).map(|&(_, bin)| bin));
        while bins
            .pop_if(|last| has_collapsed && (is_idle(last) || last.1.rate().is_none()))
            .is_some()
        {}
        let stretches = bins.chunk_by(|a, b| is_idle(a) == is_idle(b)).filter(|it| is_idle(&it[0]));
        let each = stretches.map(|stretch| Self {
            first_bin: stretch[0].0,
            during: over_time(stretch.iter().map(|&(_, bin)| bin)),
            otherwise,
        });
        each.max_by(|a, b| a.during.seconds.total_cmp(&b.during.seconds))
    }

    fn finding(
        &self,
        measure: &WorkMeasure,
        run: &Run,
        nodes: &[NodeWork],
        grid: TimeGrid,
        settings: &Settings,
    ) -> Option<Finding> {
        let (is, was) = (self.during.rate()?, self.otherwise.rate()?);
        let seconds = f64::from(self.during.seconds);
        let share = seconds / run.nodes.iter().map(NodeRun::active_seconds).fold(seconds, f64::max);
        let is_of_whole_job = run.missing_nodes() == 0
            && nodes.len() == run.nodes.iter().filter(|node| measure.is_used_on(node)).count();
        let is_long = seconds >= settings.min_measured.as_secs_f64()
            && share >= settings.idle_stretch.share();
        if !(is_of_whole_job && is_long && is < settings.collapse.share() * was) {
            return None;
        }
        let threshold = settings.idle_stretch.0;
        let text = format!(
            "Idle for {} from {}, which is {} of the run (threshold {threshold}%): {} was {}, against {} otherwise.",
            duration(seconds),
            words::time(grid.bin(self.first_bin).start.max(run.span.start), "%F %T"),
            percent(share),
            measure.name,
            (measure.words)(is),
            (measure.words)(was),
        );
        let mut waste = Waste::default();
        nodes.iter().for_each(|work| waste += measure.waste(work.node, seconds * (1.0 - is)));
        Some(Finding::new(FindingCode::IdleStretch, text, share * 100.0, threshold).wasting(waste))
    }
}

/// The node or GPU that is least like the others.
#[derive(Clone, Debug, Serialize)]
pub struct Outlier {
    pub place: String,
    pub text: String,
    /// From the median, as a share of the larger of the two.
    #[serde(skip)]
    distance: f64,
}

fn outlier(measure: &WorkMeasure, mut rates: Vec<(String, f64)>) -> Option<Outlier> {
    rates.sort_by(|a, b| a.1.total_cmp(&b.1));
    // Of two, this is the higher.
    let median = rates.get(rates.len() / 2)?.1;
    let [lowest, highest] = [rates.first()?, rates.last()?];
    let (place, rate) = if median - lowest.1 >= highest.1 - median { lowest } else { highest };
    let larger = median.max(*rate);
    let distance = (rate - median).abs() / larger;
    let (rate, median) = ((measure.words)(*rate), (measure.words)(median));
    let text =
        format!("{place} stands out: {} {rate}, against a median of {median}.", measure.name);
    let is_far = larger >= measure.least && distance >= OUTLIER_SHARE;
    is_far.then(|| Outlier { place: place.clone(), text, distance })
}

pub fn node_outlier(run: &Run) -> Option<Outlier> {
    let found = [GPU_LOAD, CPU_LOAD, ARITHMETIC, IPC].into_iter().filter_map(|measure| {
        let rate = |node: &NodeRun| {
            let rate = node.account.rate(measure.quantity.clone())? / measure.divisor(node)?;
            Some((node.node.clone(), rate.min(measure.most())))
        };
        outlier(&measure, run.nodes.iter().filter_map(rate).collect())
    });
    found.max_by(|a, b| a.distance.total_cmp(&b.distance))
}

pub fn gpu_outlier(run: &Run) -> Option<Outlier> {
    let rates = run.nodes.iter().flat_map(|node| {
        node.parts(PartKind::Gpu).filter_map(|gpu| {
            Some((node.place_of(&gpu.name), gpu.account.rate(Quantity::GpuBusy)?))
        })
    });
    outlier(&GPU_LOAD, rates.collect())
}
