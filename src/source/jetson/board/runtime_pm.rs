//! A device's power state, from files that the kernel answers without touching the device.

use std::time::Duration;

use super::scan::BoardScan;
use crate::source::jetson::read::{DriverFile, DriverReader};

/// The drivers' wait before they power an idle device off.
const USUAL_DELAY: Duration = Duration::from_millis(500);
/// The state of a device whose power the kernel does not manage. Its powered time stands still.
const UNMANAGED: &str = "unsupported";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Power {
    Active,
    /// The device is powering up or down. A read now could reverse that, so its load is not known.
    Changing,
    Suspended,
}

#[derive(Clone)]
pub struct RuntimePm {
    status: Option<DriverFile>,
    active_time: Option<DriverFile>,
}

impl RuntimePm {
    pub(super) fn find(scan: &mut BoardScan, device: &str) -> Self {
        let mut file = |name| scan.file("power states", format!("{device}/power/{name}"));
        Self { status: file("runtime_status"), active_time: file("runtime_active_time") }
    }

    pub fn power(&self, reader: &mut DriverReader) -> Option<Power> {
        reader.parse(&self.status, |status| match status {
            "active" => Some(Some(Power::Active)),
            "suspending" | "resuming" => Some(Some(Power::Changing)),
            "suspended" => Some(Some(Power::Suspended)),
            UNMANAGED => Some(None),
            _ => None,
        })?
    }

    pub fn powered_microseconds(&self, reader: &mut DriverReader) -> Option<u64> {
        reader.number::<u64>(&self.active_time)?.checked_mul(1000)
    }
}

/// Whether a device is without a driver of this machine's. Linux lists each device of the device
/// tree, and one with no driver has no power management.
pub(super) fn is_unbound(scan: &mut BoardScan, device: &str) -> bool {
    match scan.link_name(&format!("{device}/driver")) {
        // It has been handed to a virtual machine.
        Some(driver) => driver.starts_with("vfio"),
        None => scan
            .text("power states", format!("{device}/power/runtime_status"))
            .is_some_and(|status| status == UNMANAGED),
    }
}

/// How long a device must be left unread to power off, given the file with its delay in ms.
pub(super) fn idle_gap(scan: &mut BoardScan, delay_file: String) -> Duration {
    // The file fails with EIO where the device has no such delay, which is no fault.
    let faults = scan.reader.faults.len();
    let delay = scan.text("power states", delay_file).and_then(|text| text.parse::<u32>().ok());
    scan.reader.faults.truncate(faults);
    Duration::from_millis(delay.unwrap_or(0).into()).max(USUAL_DELAY) * 3 / 2
}
