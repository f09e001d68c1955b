//! Findings about what a job was granted and left idle: GPUs and cores.

use super::waits::{self, Waits};
use crate::report::account::{Quantity, Tally};
use crate::report::judge::finding::{Finding, Waste};
use crate::report::judge::summary::Usage;
use crate::report::judge::totals::{granted_cpu_time, idle, pooled};
use crate::report::run::{NodeRun, PartKind, Run};
use crate::report::settings::{FindingCode, Settings};
use crate::report::words::{counted, duration, number, percent, some_of};

/// So many busy cores are one thread's work. The bounds are jobstats' own, with room for helpers.
const SERIAL_CORES: std::ops::RangeInclusive<f64> = 0.85..=1.05;

pub fn idle_gpus(run: &Run, settings: &Settings) -> Vec<Finding> {
    let gpus: Vec<_> = run.nodes.iter().flat_map(|node| gpu_loads(node, settings)).collect();
    let (unused, used): (Vec<_>, Vec<_>) =
        gpus.iter().partition(|gpu| gpu.share() < settings.gpu_unused.share());
    let is_low = |gpu: &&MeasuredGpus| {
        gpu.share() < settings.gpu_low.share()
            && gpu.seconds() >= settings.min_measured.as_secs_f64()
    };
    let low: Vec<_> = used.into_iter().filter(is_low).collect();
    let found = [
        gpu_finding(FindingCode::GpuUnused, &unused, run, settings.gpu_unused.0),
        gpu_finding(FindingCode::GpuLow, &low, run, settings.gpu_low.0),
    ];
    found.into_iter().flatten().collect()
}

/// Of one GPU, or of several that the samples are too few to tell apart.
struct MeasuredGpus<'a> {
    places: Vec<String>,
    busy: &'a Tally,
    /// If not, `busy` is only of the time in which the job had a process on them.
    is_granted: bool,
}

impl MeasuredGpus<'_> {
    fn share(&self) -> f64 {
        self.busy.amount / self.busy.base
    }

    /// For which each GPU was measured.
    fn seconds(&self) -> f64 {
        self.busy.base / self.places.len() as f64
    }
}

/// Those that were measured for half of the run, or else for long enough.
fn gpu_loads<'a>(node: &'a NodeRun, settings: &Settings) -> Vec<MeasuredGpus<'a>> {
    let place = |gpu: &String| node.place_of(gpu);
    let enough = settings.min_measured.as_secs_f64().min(node.active_seconds() / 2.0);
    let is_granted = node.is_gpu_grant_known;
    let is_measured = |load: &MeasuredGpus| load.busy.base > 0.0 && load.seconds() >= enough;
    let each = node.parts(PartKind::Gpu).filter_map(|gpu| {
        // SM activity is never more than the load, but it does show a MIG instance that ran nothing.
        let idle_sms = gpu.account.get(&Quantity::SmActive).filter(|sms| {
            node.mig_instances.contains(&gpu.name) && sms.rate() < Some(settings.gpu_unused.share())
        });
        Some(MeasuredGpus {
            places: vec![place(&gpu.name)],
            busy: gpu.account.get(&Quantity::GpuBusy).or(idle_sms)?,
            is_granted,
        })
    });
    let each: Vec<_> = each.filter(is_measured).collect();
    let all = node.account.get(&Quantity::GpuBusy).filter(|_| !node.gpus.is_empty());
    let all = all.map(|busy| MeasuredGpus {
        places: node.gpus.iter().map(place).collect(),
        busy,
        is_granted,
    });
    // The job's own total also has its first and last moments, in which all its work may lie.
    let is_unused = |load: &MeasuredGpus| load.share() < settings.gpu_unused.share();
    match all.filter(is_measured) {
        Some(all) if each.is_empty() || each.iter().all(is_unused) && !is_unused(&all) => vec![all],
        _ => each,
    }
}

fn gpu_finding(
    code: FindingCode,
    loads: &[&MeasuredGpus],
    run: &Run,
    threshold: f64,
) -> Option<Finding> {
    let busy = pooled(loads.iter().map(|load| load.busy));
    let share = busy.rate()?;
    let places: Vec<_> = loads.iter().flat_map(|load| load.places.clone()).collect();
    let text = format!(
        "{} of {} {}: busy for {} of {}{} (threshold {threshold}%): {}.",
        places.len(),
        counted(run.gpu_count(), "GPU"),
        if code == FindingCode::GpuUnused { "unused" } else { "little used" },
        percent(share),
        duration(busy.base / places.len() as f64),
        if loads.iter().any(|load| load.is_granted) { "" } else { " with a process" },
        some_of(&places),
    );
    let finding = Finding::new(code, text, share * 100.0, threshold);
    let finding = match code {
        FindingCode::GpuUnused if places.len() == run.gpu_count() => finding
            .with_remedy("Check that the program is built and set to use a GPU, or ask for none."),
        FindingCode::GpuLow if run.has_mig_instances() => {
            finding.with_remedy("Feed the GPU faster (larger batches, more loaders).")
        }
        _ => finding,
    };
    let granted = pooled(loads.iter().filter(|load| load.is_granted).map(|load| load.busy));
    Some(finding.at(places).wasting(Waste::of_gpus(idle(&granted))))
}

/// A GPU job's cores are there to wait for its GPUs.
pub fn idle_cores(run: &Run, settings: &Settings) -> Option<Finding> {
    let each = run.nodes.iter().map(granted_cpu_time);
    let time = pooled(&each.collect::<Option<Vec<_>>>().filter(|_| run.gpu_count() == 0)?);
    let (share, cores, threshold) = (time.rate()?, run.core_count()?, settings.cpu_idle.0);
    let is_measured = time.base / f64::from(cores) >= settings.min_measured.as_secs_f64();
    if !is_measured || share >= settings.cpu_idle.share() {
        return None;
    }
    let busy_cores = share * f64::from(cores);
    let (code, used) = (idle_code(busy_cores, f64::from(cores)), percent(share));
    let what = match code {
        _ if cores == 1 => format!("Its one core was busy for {used} of the time"),
        FindingCode::CpuSerial => {
            format!("Serial work on {cores} cores: {used} of their time was used")
        }
        _ => {
            format!("{} of {cores} cores busy: {used} of their time was used", number(busy_cores))
        }
    };
    let text = format!("{what} (threshold {threshold}%).");
    let finding =
        Finding::new(code, text, share * 100.0, threshold).wasting(Waste::of_cores(idle(&time)));
    Some(match cores {
        1 => finding.with_remedy("Look for waits on files, the network or input."),
        _ => finding,
    })
}

fn idle_code(busy_cores: f64, cores: f64) -> FindingCode {
    let is_serial = cores >= 2.0 && SERIAL_CORES.contains(&busy_cores);
    if is_serial { FindingCode::CpuSerial } else { FindingCode::CpuIdle }
}

#[derive(Default)]
pub struct JobSum {
    pub seconds: f64,
    /// Of the cores and of the GPUs.
    pub usage: [Usage; 2],
    pub has_gpus: bool,
    pub wait_seconds: Waits<f64>,
}

/// Judges as one job several that were each too short. It gives the finding, and what that wastes
/// beyond the jobs' own findings.
pub fn judge_short_jobs(jobs: &JobSum, settings: &Settings) -> Option<(FindingCode, Waste)> {
    let &JobSum { seconds, usage: [cores, gpus], has_gpus, wait_seconds } = jobs;
    let usage = if has_gpus { gpus } else { cores };
    let busy = usage.busy_percent().filter(|_| seconds >= settings.min_measured.as_secs_f64())?;
    let further = (usage.idle - usage.wasted).max(0.0);
    if !has_gpus {
        let idle = idle_code((cores.granted - cores.idle) / seconds, cores.granted / seconds);
        let code = waits::longest(wait_seconds, seconds, settings).unwrap_or(idle);
        return (busy < settings.cpu_idle.0).then_some((code, Waste::of_cores(further)));
    }
    let thresholds =
        [(FindingCode::GpuUnused, settings.gpu_unused), (FindingCode::GpuLow, settings.gpu_low)];
    let (code, _) = thresholds.into_iter().find(|(_, threshold)| busy < threshold.0)?;
    Some((code, Waste::of_gpus(further)))
}
