//! The processor's make and model, from `/proc/cpuinfo`.

use std::path::Path;

use super::files::SysfsReader;
use super::pmu::DEVICES;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Vendor {
    Intel,
    Amd,
    Arm,
    #[default]
    Other,
}

#[derive(Debug, Clone, Default)]
pub struct Processor {
    pub vendor: Vendor,
    /// On Arm, the implementer.
    pub family: u32,
    /// On Arm, the part number.
    pub model: u32,
    pub stepping: u32,
    /// The marketing name, where there is one.
    pub name: String,
    /// A Skylake core aborts TSX transactions while its general counter 3 is in use. Linux uses it
    /// all the same, unless the admin has cleared `allow_tsx_force_abort`.
    pub has_withheld_counter: bool,
}

impl Processor {
    /// What perf looks an x86 processor's events up by: `GenuineIntel-6-8F-8`.
    pub fn cpuid(&self) -> String {
        let vendor = match self.vendor {
            Vendor::Intel => "GenuineIntel",
            Vendor::Amd => "AuthenticAMD",
            Vendor::Arm | Vendor::Other => "unknown",
        };
        format!("{vendor}-{}-{:X}-{:X}", self.family, self.model, self.stepping)
    }

    /// Whether each die has energy counters of its own, as only those of Cascade Lake-AP do.
    pub fn counts_energy_by_die(&self) -> bool {
        (self.vendor, self.family, self.model) == (Vendor::Intel, 6, 0x55)
    }

    pub(super) fn read(root: &Path, files: &SysfsReader) -> Self {
        let cpuinfo = files.text(&root.join("proc/cpuinfo")).unwrap_or_default();
        let field = |name: &str| {
            let mut fields = cpuinfo.lines().filter_map(|line| line.split_once(':'));
            fields.find(|(key, _)| key.trim() == name).map(|(_, value)| value.trim())
        };
        let decimal = |name| field(name)?.parse().ok();
        let hex = |name| u32::from_str_radix(field(name)?.strip_prefix("0x")?, 16).ok();
        let may_abort = files.number::<u8>(&root.join(DEVICES).join("cpu/allow_tsx_force_abort"));
        Self {
            has_withheld_counter: may_abort == Some(0),
            vendor: match field("vendor_id") {
                Some("GenuineIntel") => Vendor::Intel,
                Some("AuthenticAMD") => Vendor::Amd,
                None if field("CPU implementer").is_some() => Vendor::Arm,
                _ => Vendor::Other,
            },
            family: decimal("cpu family").or_else(|| hex("CPU implementer")).unwrap_or(0),
            model: decimal("model").or_else(|| hex("CPU part")).unwrap_or(0),
            stepping: decimal("stepping").unwrap_or(0),
            name: field("model name").unwrap_or_default().replace(char::is_control, " "),
        }
    }
}
