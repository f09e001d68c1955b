//! NVML's field ids from 251 to 273, which mean other things on some drivers.

use super::calls::{NvmlRoute, raw_field};
use crate::source::gpu::fields::DcgmField;
use crate::source::nvml::constants::*;
use crate::source::nvml::{self, Nvml};

const FIRST_SETTING: u32 = NVML_FI_PWR_SMOOTHING_ENABLED;
const LAST_SETTING: u32 = NVML_FI_PWR_SMOOTHING_ADMIN_OVERRIDE_RAMP_DOWN_HYST_VAL;
const FIRST_TIME: u32 = NVML_FI_DEV_CLOCKS_EVENT_REASON_SW_THERM_SLOWDOWN;
const LAST_TIME: u32 = NVML_FI_DEV_CLOCKS_EVENT_REASON_HW_POWER_BRAKE_SLOWDOWN;
/// The three throttle times and two more fields stand before the settings.
const SETTINGS_SHIFT: u32 = 5;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FieldNumbering {
    /// As in the field table: the settings of power smoothing, and then the throttle times.
    SettingsFirst,
    /// As in the headers of CUDA 12.9 and 13.0.
    TimesFirst,
}

impl FieldNumbering {
    /// The numbering of a driver's version. `None` for branch 580, within which it changed.
    pub fn of_driver(version: &str) -> Option<Self> {
        match version.split('.').next()?.parse::<u32>().ok()? {
            575..580 => Some(Self::TimesFirst),
            580..590 => None,
            _ => Some(Self::SettingsFirst),
        }
    }

    /// What a release of DCGM expects, whatever the driver is.
    pub fn of_dcgm(release: (u32, u32)) -> Self {
        if ((4, 2)..(4, 6)).contains(&release) { Self::TimesFirst } else { Self::SettingsFirst }
    }

    /// Finds the loaded driver's numbering. If its version does not tell, the type of the first
    /// disputed field does: a throttle time has 64 bits, and a smoothing setting 32.
    pub fn probe(nvml: &Nvml) -> Self {
        let version = nvml::text(|text, length| nvml.api().driver_version(text, length));
        Self::of_driver(&version.unwrap_or_default()).unwrap_or_else(|| {
            let mut replies =
                nvml.devices().flat_map(|device| raw_field(&device, FIRST_SETTING, 0));
            let has_time = replies.any(|reply| {
                reply.status == NVML_SUCCESS && reply.kind == NVML_VALUE_TYPE_UNSIGNED_LONG_LONG
            });
            if has_time { Self::TimesFirst } else { Self::SettingsFirst }
        })
    }

    pub fn affects(field: &DcgmField) -> bool {
        matches!(NvmlRoute::of(field), NvmlRoute::Field(FIRST_SETTING..=LAST_TIME))
    }

    /// The driver's id for one of the field table's.
    pub fn id(self, id: u32) -> u32 {
        match (self, id) {
            (Self::TimesFirst, FIRST_SETTING..=LAST_SETTING) => id + SETTINGS_SHIFT,
            (Self::TimesFirst, FIRST_TIME..=LAST_TIME) => id - FIRST_TIME + FIRST_SETTING,
            _ => id,
        }
    }
}
