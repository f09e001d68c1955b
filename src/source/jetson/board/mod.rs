//! What a board has, found by probing: a file per kind of device, each with `find` and `sample`.
//!
//! Only files that are named here are ever opened. Some others do harm when read: the GPU's
//! `counters_reset` zeroes its counters for everyone, and several in debugfs power an engine on.

mod emc;
mod engines;
mod fans;
mod gpu;
mod identity;
mod mode;
mod rails;
mod runtime_pm;
mod scan;
mod thermal;
mod throttle;

pub use gpu::{IntegratedGpu, LoadSample};
pub use identity::{NOT_A_JETSON, is_jetson};
pub use rails::INPUT_RAILS;
pub use runtime_pm::{Power, RuntimePm};

use super::metrics::{ALARMS, DLAS, ENGINES, FANS, GPUS, RAILS, THROTTLES, ZONES};
use super::pass::BoardPass;
use super::read::{DriverFile, DriverFiles, DriverReader, ReadFault};
use super::settings::Settings;
use crate::metric::{Indom, Instance};
use crate::os::sysroot::Sysroot;
use scan::BoardScan;

pub struct Board {
    pub gpu: Option<IntegratedGpu>,
    /// The table of each process's GPU memory.
    pub nvmap: Option<DriverFile>,
    pub identity: identity::BoardIdentity,
    engines: Vec<engines::BoardEngine>,
    emc: emc::Emc,
    rails: rails::Rails,
    zones: Vec<thermal::ThermalZone>,
    throttles: throttle::Throttles,
    fans: Vec<fans::Fan>,
    mode: mode::PowerMode,
    pub instances: Vec<(Indom, Vec<Instance>)>,
    /// What the search itself was refused or could not read.
    pub faults: Vec<ReadFault>,
    /// Every file that may be sampled.
    pub files: Vec<DriverFile>,
}

impl Board {
    pub fn find(
        sysroot: &Sysroot,
        files: &DriverFiles,
        reader: &mut DriverReader,
        settings: &Settings,
    ) -> Self {
        let scan = &mut BoardScan::new(sysroot, files, reader);
        let platform = scan.list("/sys/bus/platform/devices");
        let hwmon = scan.hwmon_chips();
        if !scan.has_entries("/sys/kernel/debug") {
            let clause = "debugfs is not mounted, so DLA load, EMC and processes are missing";
            scan.reader.faults.push(ReadFault::Broken(clause.into()));
        }
        let mut board = Self {
            gpu: IntegratedGpu::find(scan, &platform),
            nvmap: scan.file("process memory", "/sys/kernel/debug/nvmap/iovmm/clients"),
            identity: identity::BoardIdentity::find(scan),
            engines: engines::find(scan, &platform),
            emc: emc::Emc::find(scan),
            rails: rails::Rails::find(scan, &hwmon, &settings.total_rails),
            zones: thermal::find(scan),
            throttles: throttle::Throttles::find(scan),
            fans: fans::find(scan, &hwmon),
            mode: mode::PowerMode::find(scan),
            instances: scan
                .take_instances(&[GPUS, DLAS, ENGINES, RAILS, ALARMS, ZONES, THROTTLES, FANS]),
            files: std::mem::take(&mut scan.found),
            faults: std::mem::take(&mut reader.faults),
        };
        let labels = board.identity.labels();
        for instance in board.instances.iter_mut().flat_map(|(_, members)| members) {
            instance.labels.extend_from_slice(&labels);
        }
        board
    }

    pub fn sample(&self, pass: &mut BoardPass) -> LoadSample {
        let gpu = self.gpu.as_ref().map(|gpu| gpu.sample(pass)).unwrap_or_default();
        self.identity.sample(pass);
        self.engines.iter().for_each(|engine| engine.sample(pass));
        self.emc.sample(pass);
        self.rails.sample(pass);
        self.zones.iter().for_each(|zone| zone.sample(pass));
        self.throttles.sample(pass);
        self.fans.iter().for_each(|fan| fan.sample(pass));
        self.mode.sample(pass);
        gpu
    }

    pub fn total_rails(&self) -> Option<&str> {
        self.rails.total.as_deref()
    }

    pub fn is_like(&self, other: &Self) -> bool {
        let paths = self.files.iter().map(DriverFile::path);
        self.instances == other.instances && paths.eq(other.files.iter().map(DriverFile::path))
    }
}

#[cfg(any(test, fuzzing))]
pub fn fuzz(data: &[u8]) {
    let text = String::from_utf8_lossy(data);
    let loads = [
        engines::parse_per_mille,
        gpu::parse_load,
        engines::parse_dla_load,
        engines::parse_pva_load,
    ];
    for load in loads.iter().filter_map(|parse| parse(&text)) {
        assert!((0.0..=100.0).contains(&load));
    }
    gpu::parse_cycles(&text);
    engines::EngineKind::of(&text);
    assert!(identity::parse_release(&text).is_none_or(|release| release.contains('.')));
    assert!(identity::parse_soc(&text).is_none_or(|soc| soc.starts_with("tegra")));
    mode::parse_status(&text);
    assert!(mode::parse_names(&text).iter().all(|(_, name)| !name.is_empty()));
}
