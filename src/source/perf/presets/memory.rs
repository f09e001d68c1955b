//! The `memory` preset: DRAM traffic, summed over a socket's memory controllers.

use super::super::machine::Machine;
use super::models::{MemoryEvents, ProcessorModel};
use super::{PresetQuantity, PresetResolver, UnresolvedEvent};

const CACHE_LINE: f64 = 64.0;

/// The kernel's own names, best first: a PMU family, its read events and its write events.
const NAMED: [(&str, &[&str], &[&str]); 5] = [
    ("uncore_imc", &["cas_count_read"], &["cas_count_write"]),
    (
        "uncore_imc",
        &["cas_count_read_sch0", "cas_count_read_sch1"],
        &["cas_count_write_sch0", "cas_count_write_sch1"],
    ),
    ("uncore_imc_free_running", &["data_read"], &["data_write"]),
    ("uncore_imc_free_running", &["read"], &["write"]),
    ("uncore_imc", &["data_reads"], &["data_writes"]),
];

/// Xeon Max's HBM controllers, which have a name only from Linux 6.11.
const HBM_FAMILIES: [&str; 2] = ["uncore_hbm", "uncore_type_14"];
/// UNC_MCHBM_CAS_COUNT.RD and .WR. A command moves half a cache line.
const HBM_EVENTS: [(&str, PresetQuantity, &str); 2] = [
    ("hbm_read", PresetQuantity::MemoryRead, "event=0x05,umask=0xcf"),
    ("hbm_write", PresetQuantity::MemoryWrite, "event=0x05,umask=0xf0"),
];
const HBM_BYTES: f64 = 32.0;

/// The fabric of NVIDIA's Grace, which counts the CPUs' traffic to a socket's LPDDR. The GPU's and
/// most of PCIe's take other ways.
pub const GRACE_FABRIC: &str = "nvidia_scf_pmu";
/// Its events and the bytes in each count, for which sysfs has no scale.
const GRACE_EVENTS: [(&str, PresetQuantity, &str, f64); 2] = [
    ("read", PresetQuantity::MemoryRead, "cmem_rd_data", 32.0),
    ("write", PresetQuantity::MemoryWrite, "cmem_wr_total_bytes", 1.0),
];

pub(super) fn add(resolver: &mut PresetResolver) {
    if !resolver.machine.family(GRACE_FABRIC).is_empty() {
        let events = GRACE_EVENTS.map(|(name, quantity, event, bytes)| {
            traffic(name.to_owned(), format!("{GRACE_FABRIC}/{event}/"), quantity, bytes)
        });
        return resolver.add_all("", events);
    }
    let has = |family| !resolver.machine.family(family).is_empty();
    let known = resolver.model.map(|model| model.memory);
    // Many kernels give Granite Rapids a `cas_count_read` that is only one of its two sub-channels.
    let least_events = match known {
        Some(MemoryEvents::Controllers(_, reads, _)) => reads.len(),
        _ => 1,
    };
    let named = NAMED.iter().find(|(family, reads, _)| {
        reads.len() >= least_events && resolver.offers(family, reads[0])
    });
    let mut events = match (named, known) {
        (Some(&(family, reads, writes)), _) => directions(resolver, family, reads, writes),
        (None, Some(MemoryEvents::Controllers(family, reads, writes))) if has(family) => {
            directions(resolver, family, reads, writes)
        }
        (None, Some(MemoryEvents::Controllers(family, ..))) => {
            return resolver.skip("", no_pmu(family, resolver.machine));
        }
        (None, Some(MemoryEvents::Fabric)) if has("amd_df") => (0..8).map(fabric_channel).collect(),
        (None, Some(MemoryEvents::Fabric)) => {
            return resolver.skip("", no_pmu("amd_df", resolver.machine));
        }
        _ if resolver.model.is_some_and(ProcessorModel::may_be_grace) => {
            let why = format!(
                "this machine has no {GRACE_FABRIC} PMU, which on NVIDIA Grace needs Linux 6.2 and \
                 the arm_cspmu_module and nvidia_cspmu modules"
            );
            return resolver.skip("", why);
        }
        (None, _) => return resolver.skip("", "this machine shows no memory controller events"),
    };
    if resolver.model.is_some_and(ProcessorModel::may_have_hbm)
        && let Some(family) = HBM_FAMILIES.into_iter().find(|family| has(family))
    {
        events.extend(HBM_EVENTS.map(|(name, quantity, terms)| {
            traffic(name.to_owned(), format!("{family}/{terms}/"), quantity, HBM_BYTES)
        }));
    }
    if !events.iter().any(|(_, _, feeds)| {
        feeds.iter().any(|(quantity, _)| *quantity == PresetQuantity::MemoryRead)
    }) {
        resolver.skip("read_write", "the data fabric counts reads and writes together");
    }
    resolver.add_all("", events);
}

fn no_pmu(family: &str, machine: &Machine) -> String {
    // What intel_uncore calls the boxes of a processor that it does not know.
    if machine.pmus.iter().any(|pmu| pmu.name.starts_with("uncore_type_")) {
        return format!(
            "this kernel is older than the processor, and has no {family} PMU for it: upgrade Linux"
        );
    }
    let cure = match family {
        "amd_umc" => "Linux 6.7 and the amd_uncore module",
        "amd_df" => "the amd_uncore module",
        _ => "the intel_uncore module of a kernel that knows this processor",
    };
    format!("this machine has no {family} PMU, which on bare metal needs {cure}")
}

fn directions(
    resolver: &PresetResolver,
    family: &str,
    reads: &[&str],
    writes: &[&str],
) -> Vec<UnresolvedEvent> {
    let pmus = resolver.machine.family(family);
    let mut found = Vec::new();
    for (name, quantity, events) in [
        ("read", PresetQuantity::MemoryRead, reads),
        ("write", PresetQuantity::MemoryWrite, writes),
    ] {
        for (index, event) in events.iter().enumerate() {
            let described = pmus.iter().find_map(|(_, pmu)| pmu.event(event));
            let mebibytes = described
                .filter(|event| event.unit.as_deref() == Some("MiB"))
                .and_then(|event| event.scale);
            let bytes = mebibytes.map_or(CACHE_LINE, |scale| (scale * 1_048_576.0).round());
            let name = if events.len() == 1 { name.to_owned() } else { format!("{name}{index}") };
            found.push(traffic(name, format!("{family}/{event}/"), quantity, bytes));
        }
    }
    found
}

fn traffic(name: String, event: String, direction: PresetQuantity, bytes: f64) -> UnresolvedEvent {
    (name, event, vec![(direction, bytes), (PresetQuantity::MemoryTotal, bytes)])
}

fn fabric_channel(channel: u32) -> UnresolvedEvent {
    let event = format!("amd_df/event={:#x},umask=0x38/", 0x07 + 0x40 * channel);
    (format!("channel{channel}"), event, vec![(PresetQuantity::MemoryTotal, CACHE_LINE)])
}
