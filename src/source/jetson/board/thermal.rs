//! Thermal zones. They go by type, since their numbers differ from boot to boot.

use std::ops::RangeInclusive;

use super::scan::BoardScan;
use crate::source::jetson::metrics::{TEMPERATURE, ZONES};
use crate::source::jetson::pass::BoardPass;
use crate::source::jetson::read::DriverFile;

/// The temperatures that can be real, in millidegrees. Outside this range lie only sentinels, such
/// as the -256 C of a gated zone.
const CREDIBLE: RangeInclusive<i64> = -100_000..=200_000;
/// This zone has no sensor behind it and always reads 100 C or 50 C.
const PLACEHOLDER: &str = "PMIC-Die";

pub struct ThermalZone {
    instance: u32,
    millidegrees: Option<DriverFile>,
}

pub fn find(scan: &mut BoardScan) -> Vec<ThermalZone> {
    let entries = scan.list("/sys/class/thermal");
    let zone = |entry: &String| {
        let number = entry.strip_prefix("thermal_zone")?;
        let kind = scan.text("temperatures", format!("/sys/class/thermal/{entry}/type"))?;
        let instance = scan.named(ZONES, &kind, number)?.id;
        let file = (kind != PLACEHOLDER).then(|| format!("/sys/class/thermal/{entry}/temp"));
        Some(ThermalZone {
            instance,
            millidegrees: file.map(|file| scan.needed_file("temperatures", file)),
        })
    };
    entries.iter().filter_map(zone).collect()
}

impl ThermalZone {
    pub fn sample(&self, pass: &mut BoardPass) {
        let reading = pass.reader.number(&self.millidegrees).filter(|t| CREDIBLE.contains(t));
        pass.put(TEMPERATURE, self.instance, reading.map(|reading| reading as f64 / 1000.0));
    }
}
