//! Each socket's rated power, from `/sys/class/powercap`.

use std::collections::BTreeMap;
use std::path::Path;

use super::files::SysfsReader;

/// A socket's rated power, in microwatts.
#[derive(Debug, Clone, Copy)]
pub struct PowerLimits {
    pub thermal_design: Option<u64>,
    pub maximum: Option<u64>,
}

pub(super) fn read(root: &Path, files: &SysfsReader) -> BTreeMap<u32, PowerLimits> {
    let zones = root.join("sys/class/powercap");
    let package = |zone: String| {
        let zone = zones.join(zone);
        let socket = files.text(&zone.join("name"))?.strip_prefix("package-")?.parse().ok()?;
        // The driver gives the two as the highest settings of its long-term and short-term limits.
        let highest = |limit: u32| {
            files
                .number(&zone.join(format!("constraint_{limit}_max_power_uw")))
                .filter(|&power| power > 0)
        };
        Some((socket, PowerLimits { thermal_design: highest(0), maximum: highest(1) }))
    };
    files
        .entries(&zones)
        .into_iter()
        .filter(|zone| zone.starts_with("intel-rapl:"))
        .filter_map(package)
        .collect()
}
