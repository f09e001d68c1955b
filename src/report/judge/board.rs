//! Findings about a Jetson's cooling and supply.

use super::finding::Finding;
use crate::report::account::Quantity::{BoardThrottle, Temperature, ThrottleState};
use crate::report::run::{NodeRun, PartKind, Run};
use crate::report::settings::{FindingCode, Settings};
use crate::report::words::{self, duration, number, percent, some_of};

pub fn findings(run: &Run, settings: &Settings) -> Vec<Finding> {
    // A finding tells of the worst board, and names the others.
    let worst = |judge: fn(&NodeRun, &Settings) -> Option<Finding>| {
        let found = run.nodes.iter().filter_map(|node| Some((&node.node, judge(node, settings)?)));
        let mut found: Vec<_> = found.collect();
        found.sort_by(|a, b| b.1.figure.total_cmp(&a.1.figure));
        let places = Vec::from_iter(found.iter().map(|(name, _)| (*name).clone()));
        let (name, mut finding) = found.into_iter().next()?;
        if places.len() > 1 {
            finding.text += &format!(" That was {name}; it also hit {}.", some_of(&places[1..]));
        } else if run.nodes.len() > 1 {
            finding.text += &format!(" That was {name}.");
        }
        Some(finding.at(places))
    };
    [worst(throttled), worst(sagged)].into_iter().flatten().collect()
}

fn throttled(node: &NodeRun, settings: &Settings) -> Option<Finding> {
    let (tally, threshold) = (node.account.get(&BoardThrottle)?, settings.thermal_throttled);
    let share = tally.rate().filter(|&share| share > threshold.share())?;
    let mut text = format!(
        "Slowed by heat for {}, {} of the time (threshold {}%)",
        duration(tally.amount),
        percent(share),
        threshold.0
    );
    if let Some(time) = node.board.as_ref().and_then(|board| board.first_throttled) {
        text += &format!(", first at {}", words::time(time, "%T"));
    }
    let devices = node.parts(PartKind::Throttle);
    let active = devices.filter(|device| device.account.peak(ThrottleState) > Some(0.0));
    let active = Vec::from_iter(active.map(|device| &device.name));
    if !active.is_empty() {
        text += &format!(": {}", some_of(&active));
    }
    let zones = node.parts(PartKind::Zone);
    let peaks = zones.filter_map(|zone| Some((&zone.name, zone.account.peak(Temperature)?)));
    if let Some((zone, peak)) = peaks.max_by(|a, b| a.1.total_cmp(&b.1)) {
        text += &format!(". {zone} reached {} C", number(peak));
    }
    Some(Finding::new(FindingCode::ThermalThrottled, text + ".", share * 100.0, threshold.0))
}

fn sagged(node: &NodeRun, settings: &Settings) -> Option<Finding> {
    let (supply, threshold) = (node.board.as_ref()?.supply.as_ref()?, settings.supply_sag);
    let sag = supply.deepest_sag.filter(|sag| sag.depth() > threshold.share())?;
    let outcome = match sag.has_recovered {
        true => format!("for {}", duration(sag.during.seconds())),
        false => "and had not recovered when the records end".into(),
    };
    let text = format!(
        "The supply, {}, sagged by {} (threshold {}%): from {} V to {} V at {}, {outcome}.",
        supply.rail,
        percent(sag.depth()),
        threshold.0,
        number(sag.from_volts),
        number(sag.to_volts),
        words::time(sag.during.start, "%T"),
    );
    Some(Finding::new(FindingCode::SupplySag, text, sag.depth() * 100.0, threshold.0))
}
