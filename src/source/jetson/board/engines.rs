//! The DLAs, the PVAs and the video engines.
//!
//! An engine's load and clock are read only while it is active: on some releases the read would
//! power it on, and on others it touches a register without checking for power.

use std::time::Duration;

use super::runtime_pm::{self, Power, RuntimePm};
use super::scan::BoardScan;
use crate::metric::MetricId;
use crate::source::jetson::integrate::RateSample;
use crate::source::jetson::metrics::*;
use crate::source::jetson::pass::BoardPass;
use crate::source::jetson::read::DriverFile;

const DEBUGFS: &str = "/sys/kernel/debug";

struct EngineMetrics {
    load: MetricId,
    frequency: MetricId,
    powered: MetricId,
    powered_time: MetricId,
    busy_time: MetricId,
    enabled: MetricId,
}

const DLA: EngineMetrics = EngineMetrics {
    load: DLA_LOAD,
    frequency: DLA_FREQUENCY,
    powered: DLA_POWERED,
    powered_time: DLA_POWERED_TIME,
    busy_time: DLA_BUSY_TIME,
    enabled: DLA_ENABLED,
};

const OTHER: EngineMetrics = EngineMetrics {
    load: ENGINE_LOAD,
    frequency: ENGINE_FREQUENCY,
    powered: ENGINE_POWERED,
    powered_time: ENGINE_POWERED_TIME,
    busy_time: ENGINE_BUSY_TIME,
    enabled: ENGINE_ENABLED,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum EngineKind {
    Dla,
    Pva,
    Video,
}

impl EngineKind {
    /// The kind, name and number of a platform device such as `15880000.nvdla0`.
    pub fn of(device: &str) -> Option<(Self, &str, Option<u8>)> {
        let (_address, name) = device.split_once('.')?;
        let stem = name.trim_end_matches(|c: char| c.is_ascii_digit());
        let kind = match stem {
            "nvdla" => Self::Dla,
            "pva" => Self::Pva,
            "nvenc" | "msenc" | "nvdec" | "nvjpg" | "vic" | "ofa" => Self::Video,
            _ => return None,
        };
        Some((kind, stem, name[stem.len()..].parse().ok()))
    }
}

pub struct BoardEngine {
    kind: EngineKind,
    instance: u32,
    pm: RuntimePm,
    idle_gap: Duration,
    load: Option<DriverFile>,
    frequency: Option<DriverFile>,
}

pub fn find(scan: &mut BoardScan, platform: &[String]) -> Vec<BoardEngine> {
    let mut engines = Vec::new();
    let mut stems = Vec::new();
    for device in platform {
        let Some((kind, stem, number)) = EngineKind::of(device) else { continue };
        // Twins that the device tree leaves unnumbered go by address, as in the driver.
        let twins = stems.iter().filter(|seen| **seen == stem).count() as u32;
        let name = match (number, kind) {
            (None, EngineKind::Video) if twins == 0 => stem.to_owned(),
            _ => format!("{stem}{}", number.map_or(twins, u32::from)),
        };
        stems.extend(number.is_none().then_some(stem));
        engines.extend(BoardEngine::find(
            scan,
            kind,
            device,
            &name,
            number.map_or(twins, u32::from),
        ));
    }
    engines
}

impl BoardEngine {
    fn find(
        scan: &mut BoardScan,
        kind: EngineKind,
        device: &str,
        name: &str,
        number: u32,
    ) -> Option<Self> {
        let directory = format!("/sys/bus/platform/devices/{device}");
        if runtime_pm::is_unbound(scan, &directory) {
            return None;
        }
        let instance = match kind {
            EngineKind::Dla => scan.numbered(DLAS, "nvdla", number)?,
            EngineKind::Pva | EngineKind::Video => scan.named(ENGINES, name, device)?,
        };
        instance.labels.push(("device".into(), device.into()));
        let instance = instance.id;

        let load = match kind {
            EngineKind::Dla => {
                scan.file("DLA load", format!("{DEBUGFS}/{name}/firmware/utilization_rate"))
            }
            EngineKind::Pva => pva_stats(scan, name),
            EngineKind::Video => {
                let actmon = format!("{DEBUGFS}/tegra-host1x/actmon/{name}/module0/usage");
                scan.first_file("engine load", [format!("{directory}/load"), actmon])
            }
        };
        let idle_gap = match (kind, &load) {
            (EngineKind::Video, _) | (_, None) => Duration::ZERO,
            _ => runtime_pm::idle_gap(scan, format!("{directory}/power/autosuspend_delay_ms")),
        };
        let debugfs =
            clock_names(kind, name, number).map(|c| format!("{DEBUGFS}/clk/{c}/clk_rate"));
        let clocks = [format!("/sys/class/devfreq/{device}/cur_freq")].into_iter().chain(debugfs);
        let frequency = scan.first_file("engine clocks", clocks);
        Some(Self {
            kind,
            instance,
            pm: RuntimePm::find(scan, &directory),
            idle_gap,
            load,
            frequency,
        })
    }

    pub fn sample(&self, pass: &mut BoardPass) {
        let (ids, parse): (_, fn(&str) -> _) = match self.kind {
            EngineKind::Dla => (DLA, parse_dla_load),
            EngineKind::Pva => (OTHER, parse_pva_load),
            EngineKind::Video => (OTHER, parse_per_mille),
        };
        let instance = self.instance;
        let powered_time = self.pm.powered_microseconds(&mut pass.reader);
        // The state comes last, to leave the engine least time to suspend before its load is read.
        let power = self.pm.power(&mut pass.reader);
        let percent = self.load.as_ref().zip(power).and_then(|(load, power)| match power {
            Power::Active => pass.paced(load, self.idle_gap, parse),
            Power::Changing => {
                load.forget_last_sample();
                None
            }
            Power::Suspended => Some(0.0),
        });
        if power == Some(Power::Active) {
            pass.copy(ids.frequency, instance, &self.frequency);
        }
        pass.put(ids.powered, instance, power.map(|power| power != Power::Suspended));
        pass.put(ids.powered_time, instance, power.and(powered_time));
        pass.put(ids.load, instance, percent);
        let rate = percent.map(|percent| percent * 1e4);
        pass.rates.push(RateSample {
            counter: ids.busy_time,
            enabled: ids.enabled,
            instance,
            rate,
        });
    }
}

/// The file with a PVA's load, if an admin has switched its statistics on. Until then they read as
/// zeros.
fn pva_stats(scan: &mut BoardScan, name: &str) -> Option<DriverFile> {
    let switch = scan.text("engine load", format!("{DEBUGFS}/{name}/stats_enabled"))?;
    let is_on = matches!(switch.as_str(), "Y" | "1");
    is_on.then(|| scan.file("engine load", format!("{DEBUGFS}/{name}/vpu_stats")))?
}

/// What the clock framework has called an engine's clock.
fn clock_names(kind: EngineKind, name: &str, number: u32) -> impl Iterator<Item = String> {
    let (usual, older) = match (kind, name) {
        (EngineKind::Dla, "nvdla0") => ("dla0_core".into(), Some("nafll_dla".into())),
        (EngineKind::Dla, _) => (format!("dla{number}_core"), Some(format!("nafll_dla{number}"))),
        (EngineKind::Pva, _) => (format!("{name}_vps"), Some(format!("{name}_vps0"))),
        (_, "nvenc") => (name.into(), Some("msenc".into())),
        (_, "vic") => (name.into(), Some("vic03".into())),
        _ => (name.into(), None),
    };
    [usual].into_iter().chain(older)
}

/// A percentage, from a file that counts in thousandths and may overshoot a little.
pub fn parse_per_mille(text: &str) -> Option<f64> {
    text.parse::<u32>().ok().map(|load| f64::from(load.min(1000)) / 10.0)
}

pub fn parse_dla_load(text: &str) -> Option<f64> {
    text.parse().ok().filter(|percent| (0.0..=100.0).contains(percent))
}

/// Parses a PVA's statistics: the window's start and end, then each vector unit's load in
/// hundredths of a percent.
pub fn parse_pva_load(text: &str) -> Option<f64> {
    let mut units =
        text.lines().skip(2).map(|line| line.parse::<u32>().ok().map(|n| n.min(10_000)));
    Some(f64::from(units.next()?? + units.next()??) / 200.0)
}
