//! Findings about the hardware, which are no fault of the job's.

use super::finding::Finding;
use super::xid;
use crate::report::account::{Quantity, Tally};
use crate::report::run::{PartKind, Run};
use crate::report::settings::{FindingCode, Settings};
use crate::report::words::{counted, percent, some_of};

pub fn findings(run: &Run, settings: &Settings) -> Vec<Finding> {
    let found =
        [lost(run), xid::of_machine(run), ecc(run), throttled(run, settings), overcurrent(run)];
    found.into_iter().flatten().collect()
}

/// The GPUs whose tally shows a fault, if there are any.
fn faulty(
    run: &Run,
    quantity: Quantity,
    is_faulty: impl Fn(&Tally) -> bool,
) -> Option<(Vec<String>, Vec<&Tally>)> {
    let mut found = (Vec::new(), Vec::new());
    for node in &run.nodes {
        for gpu in node.parts(PartKind::Gpu) {
            let tally = gpu.account.get(&quantity).filter(|tally| is_faulty(tally));
            found.extend(tally.map(|tally| (format!("{} {}", node.node, gpu.name), tally)));
        }
    }
    (!found.0.is_empty()).then_some(found)
}

fn errors(code: FindingCode, what: &str, count: f64, places: Vec<String>) -> Finding {
    let text = format!("{what} on {} (any is a fault).", some_of(&places));
    Finding::new(code, text, count, 0.0).at(places)
}

fn total(tallies: &[&Tally]) -> f64 {
    tallies.iter().map(|tally| tally.amount).sum()
}

fn lost(run: &Run) -> Option<Finding> {
    let (places, _) = faulty(run, Quantity::Available, |tally| tally.amount < tally.base)?;
    let what = format!("{} that stopped answering", counted(places.len(), "GPU"));
    Some(errors(FindingCode::GpuLost, &what, places.len() as f64, places))
}

fn ecc(run: &Run) -> Option<Finding> {
    let (places, tallies) = faulty(run, Quantity::EccErrors, |tally| tally.amount > 0.0)?;
    let what = counted(total(&tallies) as usize, "uncorrectable ECC error");
    Some(errors(FindingCode::GpuEcc, &what, total(&tallies), places))
}

/// By heat only: a busy GPU is meant to run at its power limit.
fn throttled(run: &Run, settings: &Settings) -> Option<Finding> {
    let threshold = settings.gpu_throttled;
    let is_slowed = |tally: &Tally| tally.rate() > Some(threshold.share());
    let (places, tallies) = faulty(run, Quantity::ThermalThrottle, is_slowed)?;
    let worst = tallies.iter().filter_map(|tally| tally.rate()).fold(0.0, f64::max);
    let text = format!(
        "Slowed by heat for {}{} of the time (threshold {}%): {}.",
        if places.len() > 1 { "up to " } else { "" },
        percent(worst),
        threshold.0,
        some_of(&places),
    );
    let finding = Finding::new(FindingCode::GpuThrottled, text, worst * 100.0, threshold.0);
    Some(finding.at(places))
}

fn overcurrent(run: &Run) -> Option<Finding> {
    let counts = run.nodes.iter().filter_map(|node| {
        Some((
            node.node.clone(),
            node.account.get(&Quantity::Overcurrent).filter(|t| t.amount > 0.0)?,
        ))
    });
    let (places, tallies): (Vec<_>, Vec<_>) = counts.unzip();
    let what = counted(total(&tallies) as usize, "over-current event");
    (!places.is_empty()).then(|| errors(FindingCode::Overcurrent, &what, total(&tallies), places))
}
