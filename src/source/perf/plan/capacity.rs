//! How many events a PMU can count at once.
//!
//! The kernel does not say, so these are estimates. Too low a one costs an interrupt; too high a
//! one is caught when the group is opened or fails to run.

use perf_event_open_sys::bindings::{PERF_TYPE_HARDWARE, PERF_TYPE_HW_CACHE, PERF_TYPE_RAW};

use super::super::event::{Encoding, EventTerm, encode_terms, generic};
use super::super::machine::{Machine, Pmu, PmuRole, Vendor};
use super::super::presets::ProcessorModel;

/// The counters of one PMU that are ours to use.
pub struct PmuCapacity {
    pub general: usize,
    /// The PMU's type. Another PMU's event in one of its groups takes no counter.
    kind: u32,
    /// The codes of the events that have a fixed counter. Each counter serves one such event.
    fixed: Vec<u64>,
    /// AMD's FLOPs event takes a pair of counters.
    paired: bool,
}

/// How an event on a core PMU takes part in Intel's top-down metrics.
#[derive(PartialEq)]
pub enum TopdownPart {
    Slots,
    /// A top-down metric, which counts only in a group that `slots` leads.
    Metric,
}

pub const SLOTS: u64 = 0x0400;
/// Intel's code for `ref-cycles` that only its fixed counter can count.
const FIXED_REF_CYCLES: u64 = 0x0300;

impl PmuCapacity {
    /// The capacity of a PMU, or `None` if its events take no counter.
    pub fn of(pmu: &Pmu, machine: &Machine) -> Option<Self> {
        let free_running =
            pmu.is_energy() || pmu.name.contains("free_running") || pmu.name.starts_with("cstate_");
        let model = ProcessorModel::of(&machine.processor);
        let general = match (pmu.role, pmu.family()) {
            (PmuRole::Core, _) => return Some(Self::of_core(pmu, model, machine)),
            (PmuRole::PerCpu, _) => return None,
            _ if free_running => return None,
            (_, "amd_l3") => 6,
            (_, "amd_df") if model.is_some_and(ProcessorModel::has_wide_fabric) => 16,
            _ => 4,
        };
        Some(Self { general, kind: pmu.kind, fixed: Vec::new(), paired: false })
    }

    fn of_core(pmu: &Pmu, model: Option<&ProcessorModel>, machine: &Machine) -> Self {
        let vendor = machine.processor.vendor;
        let core = model.and_then(|model| model.core(&pmu.name));
        let mut general = match core {
            Some(core) => core.general_counters(machine),
            None if matches!(vendor, Vendor::Amd | Vendor::Arm) => 6,
            None if pmu.event("topdown-retiring").is_some() => 6,
            None => 4,
        };
        // Cycles come first, for the watchdog to take.
        let fixed: &[&str] = match vendor {
            Vendor::Intel => &["cpu-cycles", "instructions", "ref-cycles"],
            Vendor::Arm => &["cpu-cycles"],
            Vendor::Amd | Vendor::Other => &[],
        };
        let code = |name: &&str| Some(plain_form(generic::find(name)?, pmu).config[0]);
        let mut fixed: Vec<u64> = fixed.iter().filter_map(code).collect();
        match (machine.watchdog, fixed.is_empty()) {
            (false, _) => {}
            (true, false) => drop(fixed.remove(0)),
            (true, true) => general -= 1,
        }
        Self {
            general,
            kind: pmu.kind,
            fixed,
            paired: vendor == Vendor::Amd && machine.processor.family >= 0x17,
        }
    }

    /// The general counters that these events, in their [`plain_form`], take together.
    pub fn cost(&self, events: impl Iterator<Item = Encoding>) -> usize {
        const AMD_EVENT_SELECT: u64 = 0xf_0000_00ff;
        let mut taken = 0_u8;
        let cost =
            |event: Encoding| match self.fixed.iter().position(|&code| code == event.config[0]) {
                _ if ![self.kind, PERF_TYPE_HARDWARE, PERF_TYPE_HW_CACHE].contains(&event.kind) => {
                    0
                }
                Some(fixed) if taken >> fixed & 1 == 0 => {
                    taken |= 1 << fixed;
                    0
                }
                Some(_) if event.config[0] == FIXED_REF_CYCLES => self.general + 1,
                _ if self.paired && event.config[0] & AMD_EVENT_SELECT == 0x03 => 2,
                _ => 1,
            };
        events.map(cost).sum()
    }
}

/// The PMU's own code for a generic event, so that two spellings of one event compare equal.
pub fn plain_form(encoding: Encoding, pmu: &Pmu) -> Encoding {
    if pmu.role != PmuRole::Core {
        return encoding;
    }
    let own = || {
        let generic = generic::HARDWARE.get(encoding.config[0] as u32 as usize)?;
        encode_terms(pmu, &[EventTerm { name: pmu.event(generic[0])?.name.clone(), value: None }])
            .ok()
    };
    match encoding.kind {
        PERF_TYPE_HARDWARE => {
            own().map_or(encoding, |own| Encoding { exclude: encoding.exclude, ..own })
        }
        PERF_TYPE_RAW => Encoding { kind: pmu.kind, ..encoding },
        _ => encoding,
    }
}

pub fn topdown(encoding: Encoding, pmu: &Pmu) -> Option<TopdownPart> {
    // On E-cores and before Ice Lake, the same names and codes are ordinary events.
    if pmu.role != PmuRole::Core || encoding.kind != pmu.kind || pmu.event("slots").is_none() {
        return None;
    }
    match encoding.config[0].to_le_bytes() {
        [0, 0x04, ..] => Some(TopdownPart::Slots),
        [0, 0x80..=0x87, ..] => Some(TopdownPart::Metric),
        _ => None,
    }
}
