//! What sysfs does not tell about each processor: its counters and its own event codes.
//!
//! Intel's rows follow the lists in intel/perfmon, AMD's and Arm's the kernel's `pmu-events`.

use std::ops::RangeInclusive;

use super::super::machine::{Machine, Processor, Vendor};

/// An event's name, its terms, and what one count of it adds to the metric.
pub type WeightedEvent = (&'static str, &'static str, f64);

/// One kind of core.
#[derive(Debug)]
pub struct CoreModel {
    /// General counters of one thread: with SMT, and with it off in the firmware.
    counters: (usize, usize),
    flops: &'static [WeightedEvent],
    /// The kernel has a code for `L1-dcache-load-misses`.
    pub has_l1d_misses: bool,
    /// Slots a cycle, on AMD cores that can count where they go.
    pub dispatch_width: Option<f64>,
}

/// How to count DRAM traffic where sysfs names no event for it. Each count is 64 bytes.
#[derive(Debug, Clone, Copy)]
pub enum MemoryEvents {
    SysfsOnly,
    /// A PMU family, with the terms of its read events and of its write events.
    Controllers(&'static str, &'static [&'static str], &'static [&'static str]),
    /// The data fabric's eight DRAM channels, which do not tell reads from writes.
    Fabric,
}

#[derive(Debug)]
pub struct ProcessorModel {
    pub name: &'static str,
    vendor: Vendor,
    family: u32,
    models: &'static [RangeInclusive<u32>],
    /// The only kind of core, or the P-core of a hybrid.
    core: CoreModel,
    efficiency_core: Option<CoreModel>,
    pub memory: MemoryEvents,
}

// FP_ARITH_INST_RETIRED. Widths with the same number of operations share a counter,
// and the processor counts a fused multiply-add twice.
pub const SCALAR: WeightedEvent = ("scalar", "event=0xc7,umask=0x03", 1.0);
const TWO: WeightedEvent = ("2_wide", "event=0xc7,umask=0x04", 2.0);
const FOUR: WeightedEvent = ("4_wide", "event=0xc7,umask=0x18", 4.0);
const AVX2: &[WeightedEvent] = &[SCALAR, TWO, FOUR, ("8_wide", "event=0xc7,umask=0x20", 8.0)];
const AVX512: &[WeightedEvent] = &[
    SCALAR,
    TWO,
    FOUR,
    ("8_wide", "event=0xc7,umask=0x60", 8.0),
    ("16_wide", "event=0xc7,umask=0x80", 16.0),
];

/// The FLOPs of an AVX-512 core, from only four counters. A counter adds up the widths in its mask,
/// so each width gets the weights of the masks that hold it: 1, 2 = 7 - 5, 4 = 9 - 5, 8 = 1 + 7 and
/// 16 = 7 + 9.
const AVX512_ON_FOUR: &[WeightedEvent] = &[
    ("1_8_wide", "event=0xc7,umask=0x63", 1.0),
    ("2_4_wide", "event=0xc7,umask=0x1c", -5.0),
    ("2_8_16_wide", "event=0xc7,umask=0xe4", 7.0),
    ("4_16_wide", "event=0xc7,umask=0x98", 9.0),
];

impl CoreModel {
    pub fn general_counters(&self, machine: &Machine) -> usize {
        // The kernel sizes the PMU once, at boot, so a sibling that is offline keeps half of the
        // counters.
        let all = if machine.topology.firmware_smt { self.counters.0 } else { self.counters.1 };
        all - usize::from(machine.processor.has_withheld_counter)
    }

    pub fn flops(&self, machine: &Machine) -> &'static [WeightedEvent] {
        let has_four = self.general_counters(machine) == AVX512_ON_FOUR.len();
        if has_four && self.flops == AVX512 { AVX512_ON_FOUR } else { self.flops }
    }
}

const fn core(smt: usize, alone: usize, flops: &'static [WeightedEvent]) -> CoreModel {
    CoreModel { counters: (smt, alone), flops, has_l1d_misses: true, dispatch_width: None }
}

const fn atom(counters: usize, flops: &'static [WeightedEvent]) -> CoreModel {
    CoreModel { has_l1d_misses: false, ..core(counters, counters, flops) }
}

const GRACEMONT: CoreModel = atom(6, &[]);
/// Crestmont and later E-cores, which count FLOPs with FP_FLOPS_RETIRED.ALL.
const CRESTMONT: CoreModel = atom(8, &[("all", "event=0xc8,umask=0x03", 1.0)]);

const IMC_HASWELL: MemoryEvents =
    MemoryEvents::Controllers("uncore_imc", &["event=0x04,umask=0x03"], &["event=0x04,umask=0x0c"]);
const IMC_ICE_LAKE: MemoryEvents =
    MemoryEvents::Controllers("uncore_imc", &["event=0x04,umask=0x0f"], &["event=0x04,umask=0x30"]);
const IMC_SAPPHIRE: MemoryEvents =
    MemoryEvents::Controllers("uncore_imc", &["event=0x05,umask=0xcf"], &["event=0x05,umask=0xf0"]);
const IMC_GRANITE: MemoryEvents = MemoryEvents::Controllers(
    "uncore_imc",
    &["event=0x05,umask=0xcf", "event=0x06,umask=0xcf"],
    &["event=0x05,umask=0xf0", "event=0x06,umask=0xf0"],
);
const UMC: MemoryEvents =
    MemoryEvents::Controllers("amd_umc", &["event=0x0a,rdwrmask=1"], &["event=0x0a,rdwrmask=2"]);

const fn intel(
    name: &'static str,
    models: &'static [RangeInclusive<u32>],
    core: CoreModel,
    memory: MemoryEvents,
) -> ProcessorModel {
    ProcessorModel {
        name,
        vendor: Vendor::Intel,
        family: 6,
        models,
        core,
        efficiency_core: None,
        memory,
    }
}

const fn hybrid(
    name: &'static str,
    models: &'static [RangeInclusive<u32>],
    counters: usize,
    efficiency: CoreModel,
) -> ProcessorModel {
    ProcessorModel {
        efficiency_core: Some(efficiency),
        ..intel(name, models, core(counters, counters, AVX2), MemoryEvents::SysfsOnly)
    }
}

const fn zen(
    name: &'static str,
    (family, models): (u32, &'static [RangeInclusive<u32>]),
    flops: &'static [WeightedEvent],
    dispatch_width: Option<f64>,
    memory: MemoryEvents,
) -> ProcessorModel {
    let core = CoreModel { dispatch_width, ..core(6, 6, flops) };
    ProcessorModel {
        name,
        vendor: Vendor::Amd,
        family,
        models,
        core,
        efficiency_core: None,
        memory,
    }
}

// Retired SSE and AVX operations. Only Zen 4 has a mask bit for bfloat16; later ones use the high bits as a filter.
const ZEN_FLOPS: &[WeightedEvent] = &[("all", "event=0x03,umask=0x0f", 1.0)];
const ZEN4_FLOPS: &[WeightedEvent] = &[("all", "event=0x03,umask=0x1f", 1.0)];

/// The core of NVIDIA's Grace. FP_FIXED_OPS_SPEC counts the operations of scalar and NEON
/// instructions. FP_SCALE_OPS_SPEC counts those of SVE for each 128 bits, which is this core's width.
const NEOVERSE_V2: ProcessorModel = ProcessorModel {
    name: "Neoverse V2",
    vendor: Vendor::Arm,
    family: 0x41,
    models: &[0xd4f..=0xd4f],
    core: core(6, 6, &[("fixed", "event=0x80c1", 1.0), ("scalable", "event=0x80c0", 1.0)]),
    efficiency_core: None,
    memory: MemoryEvents::SysfsOnly,
};

const SAPPHIRE_RAPIDS: &[RangeInclusive<u32>] = &[0x8f..=0x8f];

/// The known processors. The first row that matches is the model.
#[rustfmt::skip]
const MODELS: &[ProcessorModel] = &[
    intel("Haswell", &[0x3c..=0x3c, 0x45..=0x46], core(4, 8, &[]), MemoryEvents::SysfsOnly),
    intel("Haswell-EP", &[0x3f..=0x3f], core(4, 8, &[]), IMC_HASWELL),
    intel("Broadwell", &[0x3d..=0x3d, 0x47..=0x47], core(4, 8, AVX2), MemoryEvents::SysfsOnly),
    intel("Broadwell-EP", &[0x4f..=0x4f, 0x56..=0x56], core(4, 8, AVX2), IMC_HASWELL),
    intel("Skylake to Comet Lake", &[0x4e..=0x4e, 0x5e..=0x5e, 0x8e..=0x8e, 0x9e..=0x9e, 0xa5..=0xa6], core(4, 8, AVX2), MemoryEvents::SysfsOnly),
    intel("Skylake-SP or Cascade Lake", &[0x55..=0x55], core(4, 8, AVX512), IMC_HASWELL),
    intel("Ice Lake to Rocket Lake", &[0x7d..=0x7e, 0x8c..=0x8d, 0xa7..=0xa7], core(8, 8, AVX512), MemoryEvents::SysfsOnly),
    intel("Ice Lake-SP", &[0x6a..=0x6a, 0x6c..=0x6c], core(8, 8, AVX512), IMC_ICE_LAKE),
    intel("Sapphire Rapids", SAPPHIRE_RAPIDS, core(8, 8, AVX512), IMC_SAPPHIRE),
    intel("Emerald Rapids", &[0xcf..=0xcf], core(8, 8, AVX512), IMC_SAPPHIRE),
    intel("Granite Rapids", &[0xad..=0xae], core(8, 8, AVX512), IMC_GRANITE),
    intel("Sierra Forest", &[0xaf..=0xaf], CRESTMONT, IMC_GRANITE),
    intel("Clearwater Forest", &[0xdd..=0xdd], CRESTMONT, IMC_GRANITE),
    intel("Goldmont to Tremont", &[0x5c..=0x5c, 0x5f..=0x5f, 0x7a..=0x7a, 0x86..=0x86, 0x96..=0x96, 0x9c..=0x9c], atom(4, &[]), MemoryEvents::SysfsOnly),
    intel("Grand Ridge", &[0xb6..=0xb6], CRESTMONT, IMC_GRANITE),
    intel("Alder Lake-N", &[0xbe..=0xbe], GRACEMONT, MemoryEvents::SysfsOnly),
    hybrid("Alder Lake or Raptor Lake", &[0x97..=0x97, 0x9a..=0x9a, 0xb7..=0xb7, 0xba..=0xba, 0xbf..=0xbf], 8, GRACEMONT),
    hybrid("Meteor Lake", &[0xaa..=0xaa, 0xac..=0xac, 0xb5..=0xb5], 8, CRESTMONT),
    hybrid("Lunar Lake or Arrow Lake", &[0xbd..=0xbd, 0xc5..=0xc6], 10, CRESTMONT),
    hybrid("Panther Lake", &[0xcc..=0xcc, 0xd5..=0xd5, 0xe5..=0xe5], 10, CRESTMONT),
    zen("Zen 2", (0x17, &[0x30..=0xff]), ZEN_FLOPS, None, MemoryEvents::Fabric),
    zen("Zen 3", (0x19, &[0x00..=0x0f, 0x20..=0x5f]), ZEN_FLOPS, None, MemoryEvents::Fabric),
    zen("Zen 4", (0x19, &[0x00..=0xff]), ZEN4_FLOPS, Some(6.0), UMC),
    zen("Zen 5", (0x1a, &[0x00..=0x2f, 0x40..=0x4f, 0x60..=0x7f, 0xd0..=0xd7]), ZEN_FLOPS, Some(8.0), UMC),
    zen("Zen 6", (0x1a, &[0x50..=0x5f, 0x80..=0xaf, 0xc0..=0xcf, 0xd8..=0xef]), ZEN_FLOPS, Some(8.0), UMC),
    NEOVERSE_V2,
];

impl ProcessorModel {
    pub fn of(processor: &Processor) -> Option<&'static Self> {
        MODELS.iter().find(|row| {
            (row.vendor, row.family) == (processor.vendor, processor.family)
                && row.models.iter().any(|models| models.contains(&processor.model))
        })
    }

    /// Xeon Max is a Sapphire Rapids with high-bandwidth memory.
    pub fn may_have_hbm(&self) -> bool {
        self.vendor == Vendor::Intel && self.models == SAPPHIRE_RAPIDS
    }

    pub fn may_be_grace(&self) -> bool {
        self.name == NEOVERSE_V2.name
    }

    /// From Zen 4 the data fabric has sixteen counters, not four.
    pub fn has_wide_fabric(&self) -> bool {
        self.vendor == Vendor::Amd && !matches!(self.memory, MemoryEvents::Fabric)
    }

    /// The kind of core behind the core PMU of that name.
    pub fn core(&self, pmu: &str) -> Option<&CoreModel> {
        match (pmu, &self.efficiency_core) {
            ("cpu_core", _) | ("cpu", None) => Some(&self.core),
            _ if self.vendor == Vendor::Arm => Some(&self.core),
            ("cpu_atom" | "cpu_lowpower", efficiency) => efficiency.as_ref(),
            // A hybrid that shows one PMU, as a VM may, could be running on either kind.
            _ => None,
        }
    }
}
