//! `[report]`: where the archives are, and the thresholds of the findings.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Deserializer, Serialize};

use crate::settings::AbsolutePath;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// What is read if the command line names nothing.
    #[serde(deserialize_with = "paths")]
    pub archives: Vec<PathBuf>,
    /// The least measured time on which a finding about load may rest.
    #[serde(deserialize_with = "crate::settings::duration")]
    pub min_measured: Duration,
    pub gpu_unused: Percent,
    pub gpu_low: Percent,
    pub cpu_idle: Percent,
    pub imbalance: Percent,
    pub collapse: Percent,
    pub memory_unused: Percent,
    pub cpu_wait: Percent,
    pub io_wait: Percent,
    pub memory_wait: Percent,
    pub gpu_sm_low: Percent,
    pub gpu_starved: Percent,
    pub gpu_imbalance: Percent,
    pub idle_stretch: Percent,
    pub gpu_throttled: Percent,
    pub thermal_throttled: Percent,
    pub supply_sag: Percent,
    /// What a GPU is worth when waste is sorted.
    pub cores_per_gpu: u32,
    /// The site's own words, in place of ours.
    pub remedies: BTreeMap<FindingCode, String>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            archives: Vec::new(),
            min_measured: Duration::from_secs(300),
            gpu_unused: Percent(1.0),
            gpu_low: Percent(25.0),
            cpu_idle: Percent(60.0),
            imbalance: Percent(25.0),
            collapse: Percent(10.0),
            memory_unused: Percent(35.0),
            cpu_wait: Percent(25.0),
            io_wait: Percent(25.0),
            memory_wait: Percent(10.0),
            // DCGM's user guide takes less than this for ineffective use.
            gpu_sm_low: Percent(50.0),
            gpu_starved: Percent(50.0),
            gpu_imbalance: Percent(25.0),
            idle_stretch: Percent(15.0),
            gpu_throttled: Percent(5.0),
            thermal_throttled: Percent(0.0),
            supply_sag: Percent(10.0),
            cores_per_gpu: 16,
            remedies: BTreeMap::new(),
        }
    }
}

fn paths<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<PathBuf>, D::Error> {
    Ok(crate::settings::list(deserializer)?.into_iter().map(|AbsolutePath(path)| path).collect())
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "f64")]
pub struct Percent(pub f64);

impl Percent {
    pub fn share(self) -> f64 {
        self.0 / 100.0
    }
}

impl TryFrom<f64> for Percent {
    type Error = &'static str;

    fn try_from(percent: f64) -> Result<Self, Self::Error> {
        let is_valid = (0.0..=100.0).contains(&percent);
        is_valid.then_some(Self(percent)).ok_or("must be a percentage from 0 to 100")
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FindingCode {
    GpuUnused,
    GpuLow,
    CpuSerial,
    CpuIdle,
    Imbalance,
    Collapse,
    MemoryUnused,
    OomKilled,
    CpuWait,
    IoWait,
    MemoryWait,
    GpuSmLow,
    GpuStarved,
    GpuImbalance,
    IdleStretch,
    GpuAppXid,
    GpuLost,
    GpuXid,
    GpuEcc,
    GpuThrottled,
    Overcurrent,
    ThermalThrottled,
    SupplySag,
}

impl FindingCode {
    /// As in the config and the JSON.
    pub fn name(self) -> String {
        serde_json::json!(self).as_str().unwrap_or_default().into()
    }

    pub fn is_machine_fault(self) -> bool {
        self >= Self::GpuLost
    }
}
