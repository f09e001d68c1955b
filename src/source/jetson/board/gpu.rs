//! The integrated GPU: nvgpu's files up to Orin, and the little that sysfs says of Thor's.

use std::time::Duration;

use super::runtime_pm::{self, Power, RuntimePm};
use super::scan::Scan;
use crate::source::jetson::busy::Cycles;
use crate::source::jetson::metrics::{
    GPU_FREQUENCY, GPU_MAX_FREQUENCY, GPU_POWERED, GPU_POWERED_TIME, GPUS,
};
use crate::source::jetson::read::Node;
use crate::source::jetson::round::Round;

pub(super) const GPU_LINKS: [&str; 3] =
    ["/sys/devices/gpu.0", "/sys/devices/platform/gpu.0", "/sys/devices/platform/bus@0/gpu.0"];
/// Thor has several such clocks, but they belong to one GPU.
const PCI_CLOCK: &str = "/sys/class/devfreq/gpu-gpc-0";

pub struct Gpu {
    /// The device's folder in sysfs.
    pub folder: String,

    /// The table of who owns each channel.
    pub channels: Option<Node>,
    pub pm: RuntimePm,
    /// How long an idle GPU must be left alone to rail-gate.
    pub rest: Duration,
    load: Option<Node>,
    cycles: Option<Node>,
    powered_on: Option<Node>,
    frequency: Option<Node>,
    max_frequency: Option<Node>,
}

#[derive(Clone, Copy, Default)]
pub struct GpuSample {
    pub powered: Option<bool>,
    pub percent: Option<f64>,
    pub cycles: Option<Cycles>,
}

impl Gpu {
    pub const INSTANCE: u32 = 0;

    pub(super) fn find(scan: &mut Scan, platform: &[String]) -> Option<Self> {
        let (folder, name, on_pci) = match platform_gpu(scan, platform) {
            Some((folder, name)) => (folder, name, false),
            None => pci_gpu(scan).map(|(folder, name)| (folder, name, true))?,
        };

        scan.numbered(GPUS, "gpu", Self::INSTANCE)?
            .labels
            .push(("device".into(), name.clone().into()));

        let clocks = [
            format!("/sys/class/devfreq/{name}"),
            format!("{folder}/devfreq_dev"),
            format!("{folder}/devfreq/{name}"),
            PCI_CLOCK.into(),
        ];
        let clock = |file: &'static str| clocks.iter().map(move |clock| format!("{clock}/{file}"));
        let debugfs = [&name, "gpu.0"].map(|gpu| format!("/sys/kernel/debug/{gpu}/fifo/sched"));

        let delay = if on_pci { "power/autosuspend_delay_ms" } else { "railgate_delay" };
        Some(Self {
            channels: (!on_pci).then(|| scan.first_file("GPU time per process", debugfs)).flatten(),
            pm: RuntimePm::find(scan, &folder),
            rest: runtime_pm::rest(scan, format!("{folder}/{delay}")),
            load: (!on_pci).then(|| scan.needed_file("GPU load", format!("{folder}/load"))),
            cycles: scan.file("GPU load", format!("{folder}/counters")),
            powered_on: scan.file("power states", format!("{folder}/gpu_powered_on")),
            frequency: scan.first_file("the GPU clock", clock("cur_freq")),
            max_frequency: scan.first_file("the GPU clock", clock("max_freq")),

            folder,
        })
    }

    /// It is driven by nvidia.ko, which has no load file.
    pub fn needs_nvml(&self) -> bool {
        self.load.is_none()
    }

    /// The clock's files appear only with the first power-on.
    pub fn has_clock(&self) -> bool {
        self.frequency.is_some()
    }

    pub(super) fn sample(&self, round: &mut Round) -> GpuSample {
        let power = self.pm.power(&mut round.reader);
        let powered = round.reader.parse(&self.powered_on, parse_powered);
        let powered = powered.or(power.map(|power| power != Power::Suspended));
        let powered_time = self.pm.powered_microseconds(&mut round.reader);
        round.put(GPU_POWERED, Self::INSTANCE, powered);
        round.put(GPU_POWERED_TIME, Self::INSTANCE, powered_time);
        round.copy(GPU_FREQUENCY, Self::INSTANCE, &self.frequency);
        round.copy(GPU_MAX_FREQUENCY, Self::INSTANCE, &self.max_frequency);
        if power == Some(Power::Changing) {
            return GpuSample { powered, percent: self.load.as_ref().map(|_| 0.0), cycles: None };
        }
        self.sample_load(round, powered)
    }

    /// A read does not wake a gated GPU, but it keeps a powered one from gating. So once the
    /// load is zero, the GPU is left to rest.
    pub fn sample_load(&self, round: &mut Round, powered: Option<bool>) -> GpuSample {
        let Some(load) = &self.load else { return GpuSample { powered, ..GpuSample::default() } };
        let before = load.last_sample();
        let was_busy = before.and_then(|(_, percent)| percent).is_some_and(|percent| percent > 0.0);
        let gated = powered == Some(false);
        let rest = if was_busy || gated { Duration::ZERO } else { self.rest };
        let percent = round.paced(load, rest, parse_load);
        let just_read = load.last_sample() != before && percent.is_some();
        let counting = self.cycles.as_ref().filter(|_| just_read && !gated);
        GpuSample { powered, percent, cycles: round.reader.parse(counting, parse_cycles) }
    }
}

/// The folder and name of nvgpu's device.
fn platform_gpu(scan: &Scan, platform: &[String]) -> Option<(String, String)> {
    let is_folder = |path: &str| scan.sysroot.join(path).is_dir();
    let linked = GPU_LINKS.into_iter().find(|link| is_folder(link));
    let linked = linked.map(|link| (link.into(), scan.link_name(link).unwrap_or("gpu.0".into())));
    linked.or_else(|| {
        // The device is called "gpu", or after its chip: gm20b, gp10b, gv11b, ga10b.
        let is_gpu = |kind: &str| matches!(kind.as_bytes(), b"gpu" | [b'g', _, _, _, b'b']);
        let names = platform.iter().filter(|name| name.split('.').nth(1).is_some_and(is_gpu));
        names
            .map(|name| (format!("/sys/bus/platform/devices/{name}"), name.clone()))
            .find(|(folder, _)| is_folder(&format!("{folder}/power")))
    })
}

/// The folder and name of the PCI device that the chip's GPU clock hangs from. A plug-in card
/// has no such clock. If the device is out of sight, the clock stands in for it.
fn pci_gpu(scan: &Scan) -> Option<(String, String)> {
    let exists = |path: &str| scan.sysroot.join(path).exists();
    let ids = scan.list("/sys/bus/pci/devices").into_iter();
    ids.map(|id| (format!("/sys/bus/pci/devices/{id}"), id))
        .find(|(folder, _)| exists(&format!("{folder}/gpu-gpc-0")))
        .or_else(|| exists(PCI_CLOCK).then(|| (PCI_CLOCK.into(), "gpu-gpc-0".into())))
}

fn parse_powered(text: &str) -> Option<bool> {
    match text {
        "1" | "on" | "powering on" => Some(true),
        "0" | "off" => Some(false),
        _ => None,
    }
}

pub(super) fn parse_load(text: &str) -> Option<f64> {
    text.parse::<u32>().ok().filter(|load| *load <= 1000).map(|load| f64::from(load) / 10.0)
}

pub(super) fn parse_cycles(text: &str) -> Option<Cycles> {
    let (busy, total) = text.split_once(' ')?;
    Some(Cycles { busy: busy.parse().ok()?, total: total.parse().ok()? })
}
