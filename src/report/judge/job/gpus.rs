//! Findings about GPUs that a job did use: with few of their SMs, held back by its cores, or unevenly.

use super::FULL_LOAD;
use crate::report::account::{Quantity, Tally};
use crate::report::judge::finding::{Finding, Waste};
use crate::report::judge::totals::{granted_cpu_time, pooled};
use crate::report::read::JUDGED_BINS;
use crate::report::run::{NodePart, NodeRun, PartKind, Run};
use crate::report::series::{TimeBin, TimeGrid};
use crate::report::settings::{FindingCode, Settings};
use crate::report::words::{counted, percent, some_of};

/// Two GPUs are compared only if one was measured for at least this share of the other's time.
const LEAST_IN_COMMON: f64 = 0.98;

fn wasted(node: &NodeRun, gpu_seconds: f64) -> Waste {
    Waste::of_gpus(if node.is_gpu_grant_known { gpu_seconds.max(0.0) } else { 0.0 })
}

/// The node's GPUs that were used and measured for long enough, each with its busy time.
fn used_gpus<'a>(node: &'a NodeRun, settings: &Settings) -> Vec<(&'a str, &'a Tally)> {
    let each = node.parts(PartKind::Gpu).filter_map(|gpu| {
        let busy = gpu.account.get(&Quantity::GpuBusy)?;
        let is_measured = busy.base >= settings.min_measured.as_secs_f64();
        (is_measured && busy.rate()? >= settings.gpu_unused.share()).then_some((&*gpu.name, busy))
    });
    each.collect()
}

/// The time in which a GPU's SMs were active, over that in which it was busy and profiled. `None`
/// for a GPU that another finding calls little used.
fn sm_activity(node: &NodeRun, gpu: &NodePart, settings: &Settings) -> Option<Tally> {
    let sms = gpu.account.get(&Quantity::SmActive)?;
    let base = match gpu.account.get(&Quantity::GpuBusy) {
        // The lock stops only the profiling, and the GPU may have been fully busy meanwhile.
        Some(busy) => (busy.rate()? >= settings.gpu_low.share())
            .then(|| busy.amount - (busy.base - node.pause_seconds - sms.base).max(0.0))?,
        None => (sms.rate()? >= settings.gpu_unused.share()).then_some(sms.base)?,
    };
    (base >= settings.min_measured.as_secs_f64()).then(|| Tally {
        amount: sms.amount,
        base,
        ..Tally::default()
    })
}

pub fn low_sm_activity(run: &Run, settings: &Settings) -> Option<Finding> {
    let threshold = settings.gpu_sm_low;
    let (mut places, mut low, mut waste) = (Vec::new(), Vec::new(), Waste::default());
    for node in &run.nodes {
        for gpu in node.parts(PartKind::Gpu) {
            let is_low = |sms: &Tally| sms.amount < threshold.share() * sms.base;
            if let Some(sms) = sm_activity(node, gpu, settings).filter(is_low) {
                places.push(node.place_of(&gpu.name));
                waste += wasted(node, sms.base - sms.amount);
                low.push(sms);
            }
        }
    }
    let share = pooled(&low).rate()?;
    let text = format!(
        "{} of {} busy but mostly empty: SM activity was {} (threshold {}%): {}.",
        places.len(),
        counted(run.gpu_count(), "GPU"),
        percent(share),
        threshold.0,
        some_of(&places),
    );
    let finding = Finding::new(FindingCode::GpuSmLow, text, share * 100.0, threshold.0);
    let finding = finding.at(places).wasting(waste);
    Some(match run.has_mig_instances() {
        true => finding.with_remedy("Give each kernel more work (larger batches)."),
        false => finding,
    })
}

/// A node's loads while its GPUs had any work. Time in which they had none is an idle stretch.
struct WorkingLoads {
    cores: f64,
    busiest_gpu: f64,
    idle_gpu_seconds: f64,
}

impl WorkingLoads {
    fn of(node: &NodeRun, grid: TimeGrid, settings: &Settings) -> Option<Self> {
        let (used, account) = (used_gpus(node, settings), &node.account);
        let busiest = used.iter().filter_map(|(_, busy)| busy.rate()).reduce(f64::max)?;
        granted_cpu_time(node)?;
        let [gpus, cores] = [Quantity::GpuBusy, Quantity::CpuTime]
            .map(|quantity| account.series(&quantity).map(|series| series.on(grid)));
        let (mut gpu_seconds, mut working_seconds, mut on_cores) = (0.0, 0.0, TimeBin::default());
        for (gpus, cores) in gpus?.into_iter().zip(cores?) {
            gpu_seconds += f64::from(gpus.base);
            if gpus.rate() >= Some(settings.gpu_unused.share()) {
                working_seconds += f64::from(gpus.base);
                on_cores = on_cores.then(TimeBin { amount: cores.amount.min(cores.base), ..cores });
            }
        }
        let working = working_seconds / gpu_seconds;
        let cores = on_cores.rate()?;
        (f64::from(on_cores.seconds) >= settings.min_measured.as_secs_f64()).then(|| Self {
            cores,
            busiest_gpu: busiest / working,
            idle_gpu_seconds: used.iter().map(|(_, busy)| busy.base * working - busy.amount).sum(),
        })
    }
}

pub fn starved(run: &Run, settings: &Settings) -> Option<Finding> {
    let (grid, threshold) = (TimeGrid::over(run.span, JUDGED_BINS), settings.gpu_starved);
    let each =
        run.nodes.iter().filter_map(|node| Some((node, WorkingLoads::of(node, grid, settings)?)));
    let starved: Vec<_> = each
        .filter(|(_, loads)| loads.cores >= FULL_LOAD && loads.busiest_gpu < threshold.share())
        .collect();
    let (node, worst) =
        starved.iter().min_by(|a, b| a.1.busiest_gpu.total_cmp(&b.1.busiest_gpu))?;
    let (mut places, mut waste) = (Vec::new(), Waste::default());
    for (node, loads) in &starved {
        places.push(node.node.clone());
        waste += wasted(node, loads.idle_gpu_seconds);
    }
    let text = format!(
        "The CPU holds the GPU back on {}: {} {} busy, and {} {} (threshold {}%).",
        some_of(&places),
        counted(node.cores? as usize, "core"),
        percent(worst.cores),
        if node.gpus.len() > 1 { "the busiest GPU" } else { "the GPU" },
        percent(worst.busiest_gpu),
        threshold.0,
    );
    let finding =
        Finding::new(FindingCode::GpuStarved, text, worst.busiest_gpu * 100.0, threshold.0);
    Some(finding.at(places).wasting(waste))
}

/// Each GPU against the busiest of its node. Unused and little used ones have findings of their own.
pub fn imbalance(run: &Run, settings: &Settings) -> Option<Finding> {
    let threshold = settings.gpu_imbalance;
    let (mut places, mut waste) = (Vec::new(), Waste::default());
    let mut furthest: Option<(f64, f64, f64, String)> = None;
    let load = |busy: &Tally| busy.amount / busy.base;
    for node in &run.nodes {
        let used = used_gpus(node, settings);
        let busiest = used.iter().max_by(|a, b| load(a.1).total_cmp(&load(b.1)));
        let Some(&(leader, best)) = busiest.filter(|it| load(it.1) >= settings.gpu_low.share())
        else {
            continue;
        };
        for &(name, busy) in &used {
            let is_comparable =
                busy.base.min(best.base) >= LEAST_IN_COMMON * busy.base.max(best.base);
            let behind = 1.0 - load(busy) / load(best);
            if is_comparable && behind > threshold.share() {
                places.push(node.place_of(name));
                waste += wasted(node, (load(best) - load(busy)) * busy.base);
                if furthest.as_ref().is_none_or(|&(most, ..)| behind > most) {
                    furthest = Some((behind, load(busy), load(best), node.place_of(leader)));
                }
            }
        }
    }
    let (behind, own, best, leader) = furthest?;
    let text = format!(
        "{} behind the busiest of the node, by {}{} (threshold {}%): {}, with {} against {} on {leader}.",
        counted(places.len(), "GPU"),
        if places.len() > 1 { "up to " } else { "" },
        percent(behind),
        threshold.0,
        some_of(&places),
        percent(own),
        percent(best),
    );
    let finding = Finding::new(FindingCode::GpuImbalance, text, behind * 100.0, threshold.0);
    Some(finding.at(places).wasting(waste))
}
