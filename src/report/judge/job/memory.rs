//! Findings about a job's memory: too little of it, or too much.

use crate::report::account::Quantity;
use crate::report::judge::finding::Finding;
use crate::report::judge::totals::NodeMemory;
use crate::report::run::{NodeRun, Run};
use crate::report::settings::{FindingCode, Settings};
use crate::report::words::{percent, scaled, some_of};

/// A peak of this share of the limit has reached it, since the kernel charges pages in batches.
const AT_LIMIT: f64 = 0.95;

pub fn oom_killed(run: &Run) -> Option<Finding> {
    let kills = |node: &NodeRun| node.account.amount(Quantity::OomKills).unwrap_or_default();
    let nodes = Vec::from_iter(run.nodes.iter().filter(|node| kills(node) > 0.0));
    let first = NodeMemory::of(nodes.first()?);
    let count: f64 = nodes.iter().map(|node| kills(node)).sum();
    let places = Vec::from_iter(nodes.iter().map(|node| node.node.clone()));
    let peak_and_limit = first.and_then(|it| Some((it.memory_peak_bytes, it.memory_limit_bytes?)));
    let figures = peak_and_limit.map(|(peak, limit)| {
        let place = if places.len() > 1 { format!(" on {}", places[0]) } else { String::new() };
        format!(
            ": memory peaked at {} of the {} granted{place}",
            scaled(peak, "B"),
            scaled(limit, "B")
        )
    });
    let text = format!(
        "Out of memory. The kernel killed {count} {} on {}{}.",
        if count == 1.0 { "process" } else { "processes" },
        some_of(&places),
        figures.unwrap_or_default(),
    );
    let finding = Finding::new(FindingCode::OomKilled, text, count, 0.0).at(places);
    Some(match peak_and_limit {
        Some((peak, limit)) if peak < AT_LIMIT * limit => finding.with_remedy(
            "The job was within its limit, so look at that of the step, or report the node.",
        ),
        _ => finding,
    })
}

/// Memory is asked for by the node, so the fullest one decides.
pub fn unused(run: &Run, settings: &Settings) -> Option<Finding> {
    let is_long = |node: &NodeRun| node.active_seconds() >= settings.min_measured.as_secs_f64();
    // A node that is missing, or whose share is not known, may be the fullest.
    let is_known = |node: &NodeRun| NodeMemory::of(node).and_then(|it| it.share()).is_some();
    if run.missing_nodes() > 0 || !run.nodes.iter().all(is_known) || !run.nodes.iter().any(is_long)
    {
        return None;
    }
    let (fullest, threshold) = (NodeMemory::fullest(&run.nodes)?, settings.memory_unused);
    let share = fullest.share().filter(|&share| share < threshold.share())?;
    let limit = fullest.memory_limit_bytes?;
    let text = format!(
        "{} peaked at {} of the {} granted{}: {} (threshold {}%).",
        if fullest.memory_resident_peak_bytes.is_some() { "Resident memory" } else { "Memory" },
        scaled(fullest.needed(), "B"),
        scaled(limit, "B"),
        if run.nodes.len() > 1 { " on a node" } else { "" },
        percent(share),
        threshold.0,
    );
    let finding = Finding::new(FindingCode::MemoryUnused, text, share * 100.0, threshold.0);
    // Resident memory is sampled, and only the kernel's own peak has what came between two samples.
    Some(match fullest.memory_peak_bytes < threshold.share() * limit {
        true => finding,
        false => finding.with_remedy(&format!(
            "Ask for less memory, but leave a margin: the rest of its peak of {} was page cache, \
             or too brief to be seen.",
            scaled(fullest.memory_peak_bytes, "B"),
        )),
    })
}
