//! What the kernel says about this machine's processors and their counters.

mod format;
mod pmu;
mod powercap;
mod processor;
mod topology;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Read;
use std::path::Path;

use crate::sysroot::Sysroot;
pub use format::Field;
pub use pmu::{NamedEvent, Pmu, Role};
pub use processor::{Processor, Vendor};
pub use topology::{Cpu, ONLINE, Place, Scope, Topology};

/// A description of one machine. Plans are made from this alone.
#[derive(Debug, Clone, Default)]
pub struct Machine {
    pub processor: Processor,
    pub topology: Topology,
    /// In natural order: `uncore_imc_2` comes before `uncore_imc_10`. Core PMUs go by first CPU.
    pub pmus: Vec<Pmu>,
    /// The NMI watchdog holds one counter on every CPU.
    pub watchdog: bool,
    pub paranoid: Option<i32>,
    /// By socket.
    pub power_limits: BTreeMap<u32, powercap::PowerLimits>,
}

impl Machine {
    /// What cannot be read is left out.
    pub fn read(sysroot: &Sysroot) -> Self {
        let root = &sysroot.join("/");
        let topology = Topology::read(root);
        let sysctl = |name| number::<i32>(&root.join("proc/sys/kernel").join(name));
        Self {
            processor: Processor::read(root),
            pmus: pmu::read_all(root, &topology),
            topology,
            watchdog: sysctl("nmi_watchdog").is_some_and(|on| on != 0),
            paranoid: sysctl("perf_event_paranoid"),
            power_limits: powercap::read(root),
        }
    }

    /// The PMUs inside the cores, with their indexes: one, or one for each kind of core.
    pub fn cores(&self) -> impl Iterator<Item = (usize, &Pmu)> {
        self.pmus.iter().enumerate().filter(|(_, pmu)| pmu.role == Role::Core)
    }

    pub fn by_type(&self, kind: u32) -> Option<(usize, &Pmu)> {
        self.pmus.iter().enumerate().find(|(_, pmu)| pmu.kind == kind)
    }

    /// The PMU of that name, or else every numbered box of the family of that name.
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

/// Names match whatever their letter case, with `-` or `_`.
pub fn same_name(a: &str, b: &str) -> bool {
    let fold = |c: u8| if c == b'-' { b'_' } else { c.to_ascii_lowercase() };
    a.len() == b.len() && a.bytes().map(fold).eq(b.bytes().map(fold))
}

/// The trimmed start of a small text file.
fn text(path: &Path) -> Option<String> {
    const ENOUGH: u64 = 16 * 1024;
    let mut bytes = Vec::with_capacity(128);
    File::open(path).ok()?.take(ENOUGH).read_to_end(&mut bytes).ok()?;
    Some(String::from_utf8_lossy(&bytes).trim().to_owned())
}

fn number<T: std::str::FromStr>(path: &Path) -> Option<T> {
    text(path)?.parse().ok()
}

/// The sorted names in a folder, less any that a terminal could not show.
fn entries(folder: &Path) -> Vec<String> {
    let mut names: Vec<String> = fs::read_dir(folder)
        .into_iter()
        .flatten()
        .filter_map(|entry| entry.ok()?.file_name().into_string().ok())
        .filter(|name| name.bytes().all(|c| c.is_ascii_graphic()))
        .collect();
    names.sort();
    names
}

#[cfg(any(test, fuzzing))]
pub use format::fuzz as fuzz_format;
