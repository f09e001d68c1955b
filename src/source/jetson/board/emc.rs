//! The external memory controller.

use super::scan::BoardScan;
use crate::metric::Values;
use crate::source::jetson::metrics::{EMC_FREQUENCY, EMC_LOAD, EMC_RAW_ACTIVITY};
use crate::source::jetson::pass::BoardPass;
use crate::source::jetson::read::DriverFile;

const CLOCKS: [&str; 4] = [
    "/sys/class/devfreq/bwmgr/cur_freq",
    "/sys/kernel/debug/bpmp/debug/clk/emc/rate",
    "/sys/kernel/debug/clk/override.emc/clk_rate",
    "/sys/kernel/debug/clk/emc/clk_rate",
];
/// The files that give the controller's busy cycles, in kHz.
const ACTIVITY: [&str; 2] =
    ["/sys/kernel/actmon_avg_activity/mc_all", "/sys/kernel/debug/cactmon/mc_all"];
const RAW_ACTIVITY: &str = "/sys/kernel/debug/bpmp/debug/actmon/mc_all_avg_activity";

pub struct Emc {
    clock: Option<DriverFile>,
    activity: Option<DriverFile>,
    raw_activity: Option<DriverFile>,
}

impl Emc {
    pub fn find(scan: &mut BoardScan) -> Self {
        Self {
            clock: scan.first_file("the EMC clock", CLOCKS),
            activity: scan.first_file("EMC load", ACTIVITY),
            raw_activity: scan.file("EMC load", RAW_ACTIVITY),
        }
    }

    pub fn sample(&self, pass: &mut BoardPass) {
        let hertz = pass.reader.number::<u64>(&self.clock).filter(|hertz| *hertz > 0);
        let busy_khz = hertz.and_then(|_| pass.reader.number::<u64>(&self.activity));
        // The activity is an average, so it can exceed a clock that has just been lowered.
        let percent =
            busy_khz.zip(hertz).map(|(khz, hz)| (khz as f64 * 1e5 / hz as f64).min(100.0));
        pass.put(EMC_FREQUENCY, Values::SINGULAR, hertz);
        pass.put(EMC_LOAD, Values::SINGULAR, percent);
        pass.copy(EMC_RAW_ACTIVITY, Values::SINGULAR, &self.raw_activity);
    }
}
