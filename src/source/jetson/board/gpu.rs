//! The integrated GPU: nvgpu's files up to Orin, and the little that sysfs says of Thor's.

use std::time::Duration;

use super::runtime_pm::{self, Power, RuntimePm};
use super::scan::BoardScan;
use crate::source::jetson::busy::GpuCycles;
use crate::source::jetson::metrics::{
    GPU_FREQUENCY, GPU_MAX_FREQUENCY, GPU_POWERED, GPU_POWERED_TIME, GPUS,
};
use crate::source::jetson::pass::BoardPass;
use crate::source::jetson::read::DriverFile;

pub(super) const GPU_LINKS: [&str; 3] =
    ["/sys/devices/gpu.0", "/sys/devices/platform/gpu.0", "/sys/devices/platform/bus@0/gpu.0"];
/// nvgpu's name in sysfs.
const DRIVER: &str = "gk20a";
/// The clock by which a PCI GPU is found. Thor has several such clocks, but they belong to one GPU.
const PCI_CLOCK: &str = "/sys/class/devfreq/gpu-gpc-0";

pub struct IntegratedGpu {
    /// The device's directory in sysfs.
    pub directory: String,

    /// The table of who owns each channel.
    pub channels: Option<DriverFile>,
    pub pm: RuntimePm,
    /// How long an idle GPU must be left alone to rail-gate.
    pub idle_gap: Duration,
    load: Option<DriverFile>,
    cycles: Option<DriverFile>,
    powered_on: Option<DriverFile>,
    frequency: Option<DriverFile>,
    max_frequency: Option<DriverFile>,
}

#[derive(Clone, Copy, Default)]
pub struct LoadSample {
    pub powered: Option<bool>,
    pub percent: Option<f64>,
    pub cycles: Option<GpuCycles>,
}

impl IntegratedGpu {
    pub const INSTANCE: u32 = 0;

    pub(super) fn find(scan: &mut BoardScan, platform: &[String]) -> Option<Self> {
        let (directory, name, on_pci) = match platform_gpu(scan, platform) {
            Some((directory, name)) => (directory, name, false),
            None => pci_gpu(scan).map(|(directory, name)| (directory, name, true))?,
        };

        scan.numbered(GPUS, "gpu", Self::INSTANCE)?
            .labels
            .push(("device".into(), name.clone().into()));

        let clocks = [
            format!("/sys/class/devfreq/{name}"),
            format!("{directory}/devfreq_dev"),
            format!("{directory}/devfreq/{name}"),
            PCI_CLOCK.into(),
        ];
        let clock = |file: &'static str| clocks.iter().map(move |clock| format!("{clock}/{file}"));
        let debugfs = [&name, "gpu.0"].map(|gpu| format!("/sys/kernel/debug/{gpu}/fifo/sched"));

        let delay = if on_pci { "power/autosuspend_delay_ms" } else { "railgate_delay" };
        Some(Self {
            channels: (!on_pci).then(|| scan.first_file("GPU time per process", debugfs)).flatten(),
            pm: RuntimePm::find(scan, &directory),
            idle_gap: runtime_pm::idle_gap(scan, format!("{directory}/{delay}")),
            load: (!on_pci).then(|| scan.needed_file("GPU load", format!("{directory}/load"))),
            cycles: scan.file("GPU load", format!("{directory}/counters")),
            powered_on: scan.file("power states", format!("{directory}/gpu_powered_on")),
            frequency: scan.first_file("the GPU clock", clock("cur_freq")),
            max_frequency: scan.first_file("the GPU clock", clock("max_freq")),

            directory,
        })
    }

    /// Whether the GPU is driven by nvidia.ko, which has no load file.
    pub fn needs_nvml(&self) -> bool {
        self.load.is_none()
    }

    /// Whether the GPU's clock has been found. Its files appear only with the first power-on.
    pub fn has_clock(&self) -> bool {
        self.frequency.is_some()
    }

    pub(super) fn sample(&self, pass: &mut BoardPass) -> LoadSample {
        let power = self.pm.power(&mut pass.reader);
        let by_driver = pass.reader.parse(&self.powered_on, parse_power);
        let powered = by_driver.or(power).map(|power| power != Power::Suspended);
        let powered_time = power.and_then(|_| self.pm.powered_microseconds(&mut pass.reader));
        pass.put(GPU_POWERED, Self::INSTANCE, powered);
        pass.put(GPU_POWERED_TIME, Self::INSTANCE, powered_time);
        pass.copy(GPU_FREQUENCY, Self::INSTANCE, &self.frequency);
        pass.copy(GPU_MAX_FREQUENCY, Self::INSTANCE, &self.max_frequency);
        if [power, by_driver].contains(&Some(Power::Changing)) {
            // The 0 from before a wake-up must not be served after it.
            self.load.iter().for_each(DriverFile::forget_last_sample);
            return LoadSample { powered, ..LoadSample::default() };
        }
        self.sample_load(pass, powered)
    }

    /// Samples the GPU's load. A read does not wake a gated GPU, but it keeps a powered one from
    /// gating. So once the load is zero, the file is left unread for `idle_gap`.
    pub fn sample_load(&self, pass: &mut BoardPass, powered: Option<bool>) -> LoadSample {
        let Some(load) = &self.load else { return LoadSample { powered, ..LoadSample::default() } };
        let before = load.last_sample();
        let was_busy =
            before.as_ref().and_then(|last| last.value).is_some_and(|percent| percent > 0.0);
        let gated = powered == Some(false);
        let idle_gap = if was_busy || gated { Duration::ZERO } else { self.idle_gap };
        let percent = pass.paced(load, idle_gap, parse_load);
        let just_read = load.last_sample() != before && percent.is_some();
        let counting = self.cycles.as_ref().filter(|_| just_read && !gated);
        LoadSample { powered, percent, cycles: pass.reader.parse(counting, parse_cycles) }
    }
}

/// The directory and name of the device that nvgpu drives. The driver makes the links.
fn platform_gpu(scan: &mut BoardScan, platform: &[String]) -> Option<(String, String)> {
    let has_load = |scan: &BoardScan, device: &str| scan.exists(&format!("{device}/load"));
    let linked = GPU_LINKS.into_iter().find(|link| scan.exists(link));
    let linked = linked.filter(|link| has_load(scan, link) || !runtime_pm::is_unbound(scan, link));
    let linked = linked.map(|link| (link.into(), scan.link_name(link).unwrap_or("gpu.0".into())));
    linked.or_else(|| {
        // The device is called "gpu", or after its chip: gm20b, gp10b, gv11b, ga10b.
        let is_gpu = |kind: &str| matches!(kind.as_bytes(), b"gpu" | [b'g', _, _, _, b'b']);
        let names = platform.iter().filter(|name| name.split('.').nth(1).is_some_and(is_gpu));
        let is_driven = |device: &str| {
            let driver = scan.link_name(&format!("{device}/driver"));
            has_load(scan, device) || driver.is_some_and(|driver| driver == DRIVER)
        };
        names
            .map(|name| (format!("/sys/bus/platform/devices/{name}"), name.clone()))
            .find(|(directory, _)| is_driven(directory))
    })
}

/// The directory and name of the PCI device that the chip's GPU clock hangs from. A plug-in card
/// has no such clock. If the device is hidden, the clock's directory is used.
fn pci_gpu(scan: &BoardScan) -> Option<(String, String)> {
    let ids = scan.list("/sys/bus/pci/devices").into_iter();
    ids.map(|id| (format!("/sys/bus/pci/devices/{id}"), id))
        .find(|(directory, _)| scan.exists(&format!("{directory}/gpu-gpc-0")))
        .or_else(|| scan.exists(PCI_CLOCK).then(|| (PCI_CLOCK.into(), "gpu-gpc-0".into())))
}

fn parse_power(text: &str) -> Option<Power> {
    match text {
        "1" | "on" => Some(Power::Active),
        "powering on" => Some(Power::Changing),
        "0" | "off" => Some(Power::Suspended),
        _ => None,
    }
}

pub(super) fn parse_load(text: &str) -> Option<f64> {
    text.parse::<u32>().ok().filter(|load| *load <= 1000).map(|load| f64::from(load) / 10.0)
}

pub(super) fn parse_cycles(text: &str) -> Option<GpuCycles> {
    let (busy, total) = text.split_once(' ')?;
    Some(GpuCycles { busy: busy.parse().ok()?, total: total.parse().ok()? })
}
