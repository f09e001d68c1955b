//! Thermal throttling, from the kernel's cooling devices. They go by type, as zones do.

use super::scan::BoardScan;
use crate::metric::Values;
use crate::source::jetson::integrate::RateSample;
use crate::source::jetson::metrics::{THROTTLE_ENABLED, THROTTLE_STATE, THROTTLE_TIME, THROTTLES};
use crate::source::jetson::pass::BoardPass;
use crate::source::jetson::read::DriverFile;

const PURPOSE: &str = "thermal throttling";

/// The cooling devices that lower a clock, each with its instance. Reading one's state copies a
/// variable of its driver, and wakes no hardware.
pub struct Throttles(Vec<(u32, DriverFile)>);

/// Linux names its own `cpufreq-cpu0` and `devfreq-17000000.gpu`, and before 5.13
/// `thermal-cpufreq-0` and `thermal-devfreq-0`. NVIDIA's tegra-thermal-throttle has `cpu-balanced`
/// and the like. A `gpu-throttle-alert` only wakes the programs that wait for it, and fans and
/// voltage limits are cooling devices too.
fn lowers_a_clock(kind: &str) -> bool {
    let own_name = kind.strip_prefix("thermal-").unwrap_or(kind);
    own_name.starts_with("cpufreq-")
        || own_name.starts_with("devfreq-")
        || kind.ends_with("-balanced")
}

impl Throttles {
    pub fn find(scan: &mut BoardScan) -> Self {
        let entries = scan.list("/sys/class/thermal");
        let device = |entry: &String| {
            let number = entry.strip_prefix("cooling_device")?;
            let kind = scan.text(PURPOSE, format!("/sys/class/thermal/{entry}/type"));
            let instance =
                scan.named(THROTTLES, &kind.filter(|it| lowers_a_clock(it))?, number)?.id;
            let state = scan.needed_file(PURPOSE, format!("/sys/class/thermal/{entry}/cur_state"));
            Some((instance, state))
        };
        Self(entries.iter().filter_map(device).collect())
    }

    pub fn sample(&self, pass: &mut BoardPass) {
        let (mut is_throttled, mut are_all_read) = (false, !self.0.is_empty());
        for (instance, file) in &self.0 {
            let state: Option<u32> = pass.reader.number(file);
            is_throttled |= state > Some(0);
            are_all_read &= state.is_some();
            pass.put(THROTTLE_STATE, *instance, state);
        }
        let microseconds_a_second = if is_throttled { 1e6 } else { 0.0 };
        pass.rates.push(RateSample {
            counter: THROTTLE_TIME,
            enabled: THROTTLE_ENABLED,
            instance: Values::SINGULAR,
            rate: (is_throttled || are_all_read).then_some(microseconds_a_second),
        });
    }
}
