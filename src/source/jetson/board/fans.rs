//! Fans: NVIDIA's own driver on r32, and hwmon since.

use super::scan::{BoardScan, HwmonChip};
use crate::source::jetson::metrics::{FAN_PWM, FAN_RPM, FANS};
use crate::source::jetson::pass::BoardPass;
use crate::source::jetson::read::DriverFile;

const PURPOSE: &str = "fans";
const OLD_DRIVER: &str = "/sys/devices/pwm-fan";

#[derive(Default)]
pub struct Fan {
    instance: u32,
    pwm: Option<DriverFile>,
    rpm: Option<DriverFile>,
    /// The tachometer's switch. While it reads 0, so does `rpm`, whatever the fan does.
    tachometer_switch: Option<DriverFile>,
}

pub fn find(scan: &mut BoardScan, hwmon: &[HwmonChip]) -> Vec<Fan> {
    let mut fans = Vec::from_iter(old_fan(scan));
    for chip in hwmon.iter().filter(|chip| matches!(&*chip.driver, "pwmfan" | "pwm-fan")) {
        let pwm = scan.file(PURPOSE, format!("{}/pwm1", chip.directory));
        fans.push(Fan { pwm, rpm: speed(scan, chip), ..Fan::default() });
    }
    // A tachometer is a device of its own. Nothing ties it to a fan but their order.
    for (index, chip) in hwmon.iter().filter(|chip| chip.driver.contains("tach")).enumerate() {
        let Some(rpm) = speed(scan, chip) else { continue };
        match fans.get_mut(index) {
            Some(fan) => (fan.rpm, fan.tachometer_switch) = (Some(rpm), None),
            None => fans.push(Fan { rpm: Some(rpm), ..Fan::default() }),
        }
    }
    let listed =
        |(number, fan)| Some(Fan { instance: scan.numbered(FANS, "fan", number)?.id, ..fan });
    (0..).zip(fans).filter_map(listed).collect()
}

fn old_fan(scan: &mut BoardScan) -> Option<Fan> {
    let levels = ["cur_pwm", "target_pwm"].map(|name| format!("{OLD_DRIVER}/{name}"));
    Some(Fan {
        instance: 0,
        pwm: Some(scan.first_file(PURPOSE, levels)?),
        rpm: scan.file(PURPOSE, format!("{OLD_DRIVER}/rpm_measured")),
        tachometer_switch: scan.file(PURPOSE, format!("{OLD_DRIVER}/tach_enable")),
    })
}

fn speed(scan: &mut BoardScan, chip: &HwmonChip) -> Option<DriverFile> {
    scan.first_file(PURPOSE, ["rpm", "fan1_input"].map(|name| format!("{}/{name}", chip.directory)))
}

impl Fan {
    pub fn sample(&self, pass: &mut BoardPass) {
        pass.copy(FAN_PWM, self.instance, &self.pwm);
        let switch = self.tachometer_switch.as_ref();
        if switch.is_none_or(|switch| pass.reader.number(switch) == Some(1_u32)) {
            pass.copy(FAN_RPM, self.instance, &self.rpm);
        }
    }
}
