//! From an event as an admin writes it to what `perf_event_open` needs.
//!
//! `entry` and `syntax` parse, with no machine in mind. `resolve` finds the kernel's names and
//! `vendor` the others, through the `database` of perf, tracefs and libpfm.

mod database;
mod entry;
pub mod generic;
pub mod libpfm;
mod modifiers;
mod perf_tool;
mod processors;
mod resolve;
mod syntax;
mod terms;
mod tracepoints;
mod vendor;

use crate::os::cpulist::CpuList;
use perf_event_open_sys::bindings::perf_event_attr;

pub use database::{EventDatabase, InstalledNames};
pub use entry::{ConfigEntry, ListMember, WrittenGroup};
pub use perf_tool::{NoTable, PerfTable, PerfTool, VendorEvent};
pub use resolve::{NO_CORE_PMU, resolve};
pub use syntax::{EventSpec, EventTerm};
pub use terms::encode_terms;

#[cfg(any(test, fuzzing))]
pub use syntax::fuzz as fuzz_syntax;

/// The processor modes that an event does not count in.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct ExcludedModes {
    pub user: bool,
    pub kernel: bool,
    pub hypervisor: bool,
    pub host: bool,
    pub guest: bool,
    pub idle: bool,
}

/// The part of a `perf_event_attr` that says what to count.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Encoding {
    pub kind: u32,
    /// `config`, then `config1` to `config3`.
    pub config: [u64; 4],
    pub exclude: ExcludedModes,
}

impl Encoding {
    pub fn new(kind: u32, config: u64) -> Self {
        Self { kind, config: [config, 0, 0, 0], exclude: ExcludedModes::default() }
    }

    pub fn to_attr(self) -> perf_event_attr {
        let mut attr = perf_event_attr {
            type_: self.kind,
            size: size_of::<perf_event_attr>() as u32,
            ..Default::default()
        };
        [attr.config, attr.config1, attr.config2, attr.config3] = self.config;
        attr.set_exclude_user(self.exclude.user.into());
        attr.set_exclude_kernel(self.exclude.kernel.into());
        attr.set_exclude_hv(self.exclude.hypervisor.into());
        attr.set_exclude_host(self.exclude.host.into());
        attr.set_exclude_guest(self.exclude.guest.into());
        attr.set_exclude_idle(self.exclude.idle.into());
        attr
    }

    fn from_attr(attr: &perf_event_attr) -> Self {
        Self {
            kind: attr.type_,
            config: [attr.config, attr.config1, attr.config2, attr.config3],
            exclude: ExcludedModes {
                user: attr.exclude_user() != 0,
                kernel: attr.exclude_kernel() != 0,
                hypervisor: attr.exclude_hv() != 0,
                host: attr.exclude_host() != 0,
                guest: attr.exclude_guest() != 0,
                idle: attr.exclude_idle() != 0,
            },
        }
    }
}

/// One event on one PMU, to be opened once on each of `cpus`.
#[derive(Debug, Clone)]
pub struct PmuEvent {
    /// An index into the machine's PMUs.
    pub pmu: usize,
    pub encoding: Encoding,
    pub cpus: CpuList,
}

/// An event as this machine counts it.
#[derive(Debug, Clone, Default)]
pub struct ResolvedEvent {
    pub opens: Vec<PmuEvent>,
    pub scale: Option<f64>,
    pub unit: Option<String>,
    /// Whether the event is a gauge rather than a count.
    pub snapshot: bool,
}

/// Suggests the nearest of `known`, if one is near.
fn hint<'a>(name: &str, known: impl Iterator<Item = &'a str>) -> String {
    let near = crate::text::nearest(name, known);
    near.map(|known| format!(" (did you mean {known}?)")).unwrap_or_default()
}
