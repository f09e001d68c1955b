//! What a Jetson's records say that is no amount over time.

use serde::{Deserialize, Serialize};

use super::series::TimeSpan;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct BoardRecord {
    pub model: Option<String>,
    /// In the order of time.
    pub power_modes: Vec<PowerMode>,
    pub supply: Option<Supply>,
    /// When the first sample with a lowered clock was taken.
    pub first_throttled: Option<f64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PowerMode {
    pub name: String,
    /// When it was first logged.
    pub since: f64,
}

/// The rail that feeds the module.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Supply {
    pub rail: String,
    pub least_volts: f64,
    pub most_volts: f64,
    pub deepest_sag: Option<VoltageSag>,
}

/// A fall below the voltage of the time just before. A battery that runs down slowly has none to
/// speak of.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct VoltageSag {
    pub from_volts: f64,
    pub to_volts: f64,
    /// From its first reading to the first that was back above half its depth, or else to the last.
    pub during: TimeSpan,
    pub has_recovered: bool,
}

impl VoltageSag {
    /// As a share of the voltage before it.
    pub fn depth(&self) -> f64 {
        1.0 - self.to_volts / self.from_volts
    }
}
