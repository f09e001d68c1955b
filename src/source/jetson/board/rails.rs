//! Power monitors, the module's total, and over-current alarms.

use std::sync::Arc;

use super::scan::{BoardScan, HwmonChip};
use crate::metric::Values;
use crate::source::jetson::integrate::RateSample;
use crate::source::jetson::metrics::*;
use crate::source::jetson::pass::BoardPass;
use crate::source::jetson::read::{DriverFile, ReadFault};

const PURPOSE: &str = "power rails";
const IIO_DRIVER: &str = "/sys/bus/i2c/drivers/ina3221x";

/// The rails that feed a whole module, on those boards that monitor one.
pub const INPUT_RAILS: [&str; 3] = ["POM_5V_IN", "VDD_IN", "VIN"];

/// The sets of rails that add up to a module's total. A board's total is the first set that it has
/// in full. Summing whatever is there would count a rail with the one that feeds it, or pass off a
/// part as the whole when a monitor is missing.
const TOTALS: [&[&str]; 5] = [
    &[INPUT_RAILS[0]],
    &[INPUT_RAILS[1]],
    &[INPUT_RAILS[2]],
    // AGX Xavier.
    &["GPU", "CPU", "SOC", "CV", "VDDRQ", "SYS5V"],
    // AGX Orin, whose VDDQ_VDD2_1V8AO is fed by VIN_SYS_5V0.
    &["VDD_GPU_SOC", "VDD_CPU_CV", "VIN_SYS_5V0"],
];

pub struct Rails {
    rails: Vec<Rail>,
    /// The names of the rails in the total, joined.
    pub total: Option<Arc<str>>,
    alarms: Vec<(u32, DriverFile)>,
}

struct Rail {
    instance: u32,
    name: String,
    in_total: bool,
    millivolts: DriverFile,
    milliamperes: DriverFile,
    /// The monitor's own reading of power, if it has one, and how many of its units make a
    /// milliwatt.
    power: Option<(DriverFile, f64)>,
}

/// Where a monitor keeps one rail.
struct RailChannel {
    label: String,
    voltage: String,
    current: String,
    power: Option<(String, f64)>,
}

impl Rails {
    pub fn find(scan: &mut BoardScan, hwmon: &[HwmonChip], chosen: &[String]) -> Self {
        let mut rails = Vec::new();
        for device in scan.list(IIO_DRIVER).iter().filter(|name| name.contains('-')) {
            let directory = format!("{IIO_DRIVER}/{device}");
            for iio in scan.list(&directory).iter().filter(|name| name.starts_with("iio")) {
                let channels =
                    (0..3).map(|number| iio_channel(&format!("{directory}/{iio}"), number));
                rails.extend(channels.filter_map(|channel| Rail::find(scan, device, channel)));
            }
        }
        for chip in hwmon {
            let channels = hwmon_channels(chip).into_iter();
            rails.extend(channels.filter_map(|channel| Rail::find(scan, &chip.device, channel)));
        }
        let total = choose_total(scan, &mut rails, chosen);
        Self { rails, total, alarms: alarms(scan, hwmon) }
    }

    pub fn sample(&self, pass: &mut BoardPass) {
        let mut total = self.total.as_ref().map(|_| 0.0);
        for rail in &self.rails {
            let milliwatts = rail.sample(pass);
            if rail.in_total {
                total = total.zip(milliwatts).map(|(sum, part)| sum + part);
            }
        }
        let instance = Values::SINGULAR;
        pass.put(TOTAL_POWER, instance, total);
        pass.put(TOTAL_RAILS, instance, self.total.clone());
        pass.rates.push(RateSample {
            counter: TOTAL_ENERGY,
            enabled: TOTAL_ENABLED,
            instance,
            rate: total,
        });
        for (instance, count) in &self.alarms {
            pass.copy(OVERCURRENT, *instance, count);
        }
    }
}

impl Rail {
    fn find(scan: &mut BoardScan, device: &str, channel: RailChannel) -> Option<Self> {
        let label = scan.text(PURPOSE, channel.label).filter(|label| label != "NC")?;
        let instance = scan.named(RAILS, &label, device)?;
        instance.labels.push(("device".into(), device.into()));
        Some(Self {
            instance: instance.id,
            name: instance.name.clone(),
            in_total: false,
            millivolts: scan.needed_file(PURPOSE, channel.voltage),
            milliamperes: scan.needed_file(PURPOSE, channel.current),
            power: channel.power.and_then(|(path, unit)| Some((scan.file(PURPOSE, path)?, unit))),
        })
    }

    fn sample(&self, pass: &mut BoardPass) -> Option<f64> {
        let mut read = |file: &DriverFile| pass.reader.number::<i32>(file).map(f64::from);
        let (voltage, current) = (read(&self.millivolts), read(&self.milliamperes));
        let rate = match &self.power {
            Some((file, unit)) => read(file).map(|power| power / unit),
            None => voltage.zip(current).map(|(voltage, current)| voltage * current / 1000.0),
        };
        let instance = self.instance;
        pass.put(RAIL_VOLTAGE, instance, voltage);
        pass.put(RAIL_CURRENT, instance, current);
        pass.put(RAIL_POWER, instance, rate);
        pass.rates.push(RateSample { counter: RAIL_ENERGY, enabled: RAIL_ENABLED, instance, rate });
        rate
    }
}

fn iio_channel(directory: &str, number: u32) -> RailChannel {
    RailChannel {
        label: format!("{directory}/rail_name_{number}"),
        voltage: format!("{directory}/in_voltage{number}_input"),
        current: format!("{directory}/in_current{number}_input"),
        power: Some((format!("{directory}/in_power{number}_input"), 1.0)),
    }
}

/// The rails of one hwmon chip. Only INA monitors measure rails; a USB-C supply, for one, reports
/// what it could give.
fn hwmon_channels(HwmonChip { driver, directory, .. }: &HwmonChip) -> Vec<RailChannel> {
    let channel = |label: String, number: u32, power| RailChannel {
        label: format!("{directory}/{label}"),
        voltage: format!("{directory}/in{number}_input"),
        current: format!("{directory}/curr{number}_input"),
        power,
    };
    if driver == "ina3221" {
        // Higher numbers are shunt voltages and their sum.
        (1..=3).map(|number| channel(format!("in{number}_label"), number, None)).collect()
    } else if driver.starts_with("ina2") {
        vec![channel("label".into(), 1, Some((format!("{directory}/power1_input"), 1000.0)))]
    } else {
        Vec::new()
    }
}

fn choose_total(scan: &mut BoardScan, rails: &mut [Rail], chosen: &[String]) -> Option<Arc<str>> {
    let is_there = |name: &&str| rails.iter().any(|rail| rail.name == *name);
    let chosen: Vec<&str> = chosen.iter().map(String::as_str).collect();
    let parts = match chosen.iter().find(|name| !is_there(name)) {
        Some(name) => Err(format!("jetson.total_rails names {name:?}, but there is no such rail")),
        None if !chosen.is_empty() => Ok(&chosen[..]),
        None if rails.is_empty() => return None,
        None => TOTALS.into_iter().find(|parts| parts.iter().all(is_there)).ok_or_else(|| {
            "no known set of rails gives the total power: set jetson.total_rails".to_owned()
        }),
    };
    let parts = parts.map_err(|clause| scan.reader.faults.push(ReadFault::Broken(clause))).ok()?;
    for rail in rails {
        rail.in_total = parts.contains(&rail.name.as_str());
    }
    Some(parts.join("+").into())
}

fn alarms(scan: &mut BoardScan, hwmon: &[HwmonChip]) -> Vec<(u32, DriverFile)> {
    let Some(chip) = hwmon.iter().find(|chip| chip.driver == "soctherm_oc") else { return vec![] };
    let names = scan.list(&chip.directory);
    let alarm = |name: String| {
        let number: u8 = name.strip_prefix("oc")?.strip_suffix("_event_cnt")?.parse().ok()?;
        let instance = scan.numbered(ALARMS, "oc", number.into())?.id;
        Some((instance, scan.file("over-current events", format!("{}/{name}", chip.directory))?))
    };
    names.into_iter().filter_map(alarm).collect()
}
