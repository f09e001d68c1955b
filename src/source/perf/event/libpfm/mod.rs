//! libpfm4's event names, where it is installed.

mod faults;
mod ffi;

use std::sync::{Mutex, PoisonError};

use perf_event_open_sys::bindings::PERF_TYPE_RAW;

use super::super::machine::{Machine, Vendor};
use super::Encoding;
use ffi::Pfm;

/// libpfm4. It is loaded when the first name needs it, since its tables take a megabyte or two.
pub struct Libpfm;

/// An event that libpfm can encode here.
pub struct PfmEvent {
    pub pmu: String,
    pub name: String,
    pub description: String,
}

fn with<T>(work: impl FnOnce(&Pfm) -> Result<T, String>) -> Result<T, String> {
    static LOADED: Mutex<Option<Pfm>> = Mutex::new(None);
    let mut loaded = LOADED.lock().unwrap_or_else(PoisonError::into_inner);
    // A failure is not remembered, so a reload finds a library installed since.
    let pfm = match &mut *loaded {
        Some(pfm) => pfm,
        empty => empty.insert(Pfm::load()?),
    };
    work(pfm)
}

impl Libpfm {
    pub fn encode(name: &str, machine: &Machine) -> Result<Encoding, String> {
        with(|pfm| {
            // libpfm takes an uncore PMU's type from the real /sys, which is wrong under a system root.
            if let Some(kind) = uncore_type(name, machine) {
                let mut encoding = Encoding::new(kind, 0);
                match pfm.perf_attr(name) {
                    Ok(attr) => encoding.config = Encoding::from_attr(&attr).config,
                    Err(why) => match pfm.registers(name)?[..] {
                        [control] => encoding.config[0] = control,
                        // The event needs filter registers, whose place differs from one uncore PMU
                        // to the next.
                        _ => return Err(why),
                    },
                }
                return Ok(encoding);
            }
            let encoding = Encoding::from_attr(&pfm.perf_attr(name)?);
            let is_core = encoding.kind == PERF_TYPE_RAW
                || machine.cores().any(|(_, pmu)| pmu.kind == encoding.kind);
            if is_core && machine.processor.vendor == Vendor::Intel {
                faults::check(name, &encoding)?;
            }
            Ok(encoding)
        })
    }

    pub fn pmus() -> Result<Vec<String>, String> {
        with(|pfm| Ok(pfm.present_pmus().into_iter().map(|(name, _)| name).collect()))
    }

    /// Every event of the detected processor's PMUs, once for each unit mask.
    pub fn list() -> Result<Vec<PfmEvent>, String> {
        with(|pfm| {
            let mut listed = Vec::new();
            // The `perf` PMUs only repeat the kernel's own names.
            for (pmu, first) in
                pfm.present_pmus().into_iter().filter(|(pmu, _)| !pmu.starts_with("perf"))
            {
                for (event, masks) in pfm.events(first) {
                    let mut add = |name, description| {
                        listed.push(PfmEvent { pmu: pmu.clone(), name, description })
                    };
                    if masks.is_empty() {
                        add(format!("{pmu}::{}", event.name), event.description);
                    }
                    for mask in masks {
                        add(format!("{pmu}::{}:{}", event.name, mask.name), mask.description);
                    }
                }
            }
            Ok(listed)
        })
    }
}

/// The type of `uncore_imc_0`, for a name that begins `skx_unc_imc0::`.
fn uncore_type(name: &str, machine: &Machine) -> Option<u32> {
    let unit = name.split_once("::")?.0.to_ascii_lowercase();
    let unit = unit.split_once("_unc_")?.1;
    let family = unit.trim_end_matches(|c: char| c.is_ascii_digit());
    let number = &unit[family.len()..];
    let family = match family {
        "cbo" => "cbox",
        "sbo" => "sbox",
        "ubo" => "ubox",
        other => other,
    };
    let sysfs = if number.is_empty() {
        format!("uncore_{family}")
    } else {
        format!("uncore_{family}_{number}")
    };
    machine.pmus.iter().find(|pmu| pmu.name == sysfs).map(|pmu| pmu.kind)
}
