//! What the kernel says about this machine's processors and their counters.

mod files;
mod format;
mod pmu;
mod powercap;
mod processor;
mod topology;

use std::collections::BTreeMap;
use std::path::Path;

use crate::os::sysroot::Sysroot;
use files::SysfsReader;
pub use pmu::{NamedEvent, Pmu, PmuRole, family_of, fold_name, same_name};
pub use processor::{Processor, Vendor};
use topology::ONLINE;
pub use topology::{Cpu, CpuTopology, Place, PmuScope};

/// A description of one machine. Plans are made from this alone.
#[derive(Debug, Clone, Default)]
pub struct Machine {
    pub inventory: MachineInventory,
    pub processor: Processor,
    pub topology: CpuTopology,
    /// The PMUs in natural order: `uncore_imc_2` comes before `uncore_imc_10`. Core PMUs are
    /// ordered by their first CPU.
    pub pmus: Vec<Pmu>,
    /// The NMI watchdog holds one counter on every CPU.
    pub watchdog: bool,
    pub paranoid: Option<i32>,
    /// The rated power of each socket.
    pub power_limits: BTreeMap<u32, powercap::PowerLimits>,
}

/// What changes when a CPU comes or goes, or a PMU's driver is loaded. It is cheap to read.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct MachineInventory {
    online: Option<String>,
    pmus: Vec<String>,
    /// KVM lends the core PMU to its guests, which it cannot while any event counts in guests.
    pub has_mediated_pmu: bool,
}

impl MachineInventory {
    fn read(root: &Path, files: &SysfsReader) -> Self {
        Self {
            online: files.text(&root.join(ONLINE)),
            pmus: files.entries(&root.join(pmu::DEVICES)),
            has_mediated_pmu: ["kvm_intel", "kvm_amd"].iter().any(|module| {
                let parameter = format!("sys/module/{module}/parameters/enable_mediated_pmu");
                files.text(&root.join(parameter)).is_some_and(|value| value == "Y")
            }),
        }
    }

    pub fn cpus_changed(&self, sysroot: &Sysroot) -> bool {
        let online = SysfsReader::new(sysroot).text(&sysroot.join(ONLINE));
        online.is_some() && online != self.online
    }

    pub fn pmus_changed(&self, sysroot: &Sysroot) -> bool {
        let files = SysfsReader::new(sysroot);
        Self::read(&sysroot.join("/"), &files) != *self && files.shortage().is_none()
    }
}

impl Machine {
    /// Describes the machine, leaving out what is missing or malformed. It fails only if the
    /// description might be incomplete, since a missing memory controller would make a socket's sum
    /// wrong.
    pub fn read(sysroot: &Sysroot) -> Result<Self, String> {
        const ATTEMPTS: usize = 3;
        let (root, files) = (&sysroot.join("/"), &SysfsReader::new(sysroot));
        for _ in 0..ATTEMPTS {
            let machine = Self::read_once(root, files);
            let held_still = machine.inventory == MachineInventory::read(root, files);
            if let Some(errno) = files.shortage() {
                return Err(format!("cannot read sysfs: {}", errno.desc()));
            } else if held_still {
                return Ok(machine);
            }
        }
        Err("cannot read sysfs while CPUs or PMUs come and go".into())
    }

    fn read_once(root: &Path, files: &SysfsReader) -> Self {
        let inventory = MachineInventory::read(root, files);
        let topology = CpuTopology::read(root, files);
        let processor = Processor::read(root, files);
        let sysctl = |name| files.number::<i32>(&root.join("proc/sys/kernel").join(name));
        Self {
            inventory,
            pmus: pmu::read_all(root, &processor, &topology, files),
            processor,
            topology,
            watchdog: sysctl("nmi_watchdog").is_some_and(|on| on != 0),
            paranoid: sysctl("perf_event_paranoid"),
            power_limits: powercap::read(root, files),
        }
    }

    /// The PMUs inside the cores, with their indexes: one, or one for each kind of core.
    pub fn cores(&self) -> impl Iterator<Item = (usize, &Pmu)> {
        self.pmus.iter().enumerate().filter(|(_, pmu)| pmu.role == PmuRole::Core)
    }

    pub fn by_type(&self, kind: u32) -> Option<(usize, &Pmu)> {
        self.pmus.iter().enumerate().find(|(_, pmu)| pmu.kind == kind)
    }

    /// The PMU of that name, or else every numbered PMU of the family of that name.
    pub fn family(&self, name: &str) -> Vec<(usize, &Pmu)> {
        let name = name.trim_end_matches('*').trim_end_matches('_');
        let all = || self.pmus.iter().enumerate();
        // perf lets the `uncore_` prefix be left out.
        for name in [name, &format!("uncore_{name}")] {
            let mut found: Vec<_> = all().filter(|(_, p)| same_name(&p.name, name)).collect();
            if found.is_empty() {
                found.extend(all().filter(|(_, p)| same_name(p.family(), name)));
            }
            if !found.is_empty() {
                return found;
            }
        }
        Vec::new()
    }
}

#[cfg(any(test, fuzzing))]
pub use format::fuzz as fuzz_format;
