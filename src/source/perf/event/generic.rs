//! The events that the kernel names alike on every processor.

use std::sync::LazyLock;

use perf_event_open_sys::bindings::{PERF_TYPE_HARDWARE, PERF_TYPE_HW_CACHE, PERF_TYPE_SOFTWARE};

use super::super::machine::same_name;
use super::Encoding;

/// Spellings, the usual one first. A row's position is its `config`.
type Spellings = &'static [&'static [&'static str]];

pub const HARDWARE: Spellings = &[
    &["cpu-cycles", "cycles"],
    &["instructions"],
    &["cache-references"],
    &["cache-misses"],
    &["branch-instructions", "branches"],
    &["branch-misses"],
    &["bus-cycles"],
    &["stalled-cycles-frontend", "idle-cycles-frontend"],
    &["stalled-cycles-backend", "idle-cycles-backend"],
    &["ref-cycles"],
];

pub const SOFTWARE: Spellings = &[
    &["cpu-clock"],
    &["task-clock"],
    &["page-faults", "faults"],
    &["context-switches", "cs"],
    &["cpu-migrations", "migrations"],
    &["minor-faults"],
    &["major-faults"],
    &["alignment-faults"],
    &["emulation-faults"],
    &["dummy"],
    &["bpf-output"],
    &["cgroup-switches"],
];

const CACHES: Spellings = &[
    &["L1-dcache", "l1-d", "l1d", "L1-data"],
    &["L1-icache", "l1-i", "l1i", "L1-instruction"],
    &["LLC", "L2"],
    &["dTLB", "d-tlb", "Data-TLB"],
    &["iTLB", "i-tlb", "Instruction-TLB"],
    &["branch", "branches", "bpu", "btb", "bpc"],
    &["node"],
];
const OPERATIONS: Spellings = &[
    &["load", "loads", "read"],
    &["store", "stores", "write"],
    &["prefetch", "prefetches", "speculative-read", "speculative-load"],
];
const RESULTS: Spellings = &[&["refs", "Reference", "ops", "access"], &["misses", "miss"]];

/// The usual name of every cache event: `L1-dcache-loads`, `L1-dcache-load-misses`.
pub fn cache_events() -> impl Iterator<Item = String> {
    CACHES.iter().flat_map(|cache| {
        OPERATIONS.iter().flat_map(|operation| {
            [
                format!("{}-{}", cache[0], operation[1]),
                format!("{}-{}-misses", cache[0], operation[0]),
            ]
        })
    })
}

/// What a misspelt name may have meant.
pub fn names<'a>() -> impl Iterator<Item = &'a str> {
    static CACHE_EVENTS: LazyLock<Vec<String>> = LazyLock::new(|| cache_events().collect());
    let others = HARDWARE.iter().chain(SOFTWARE).flat_map(|names| names.iter().copied());
    others.chain(CACHE_EVENTS.iter().map(String::as_str))
}

/// The row that has the first words of `name`, and the words after them.
fn take_words(rows: Spellings, name: &str) -> Option<(u64, &str)> {
    let after = |spelling: &&str| {
        let (_, rest) =
            name.split_at_checked(spelling.len()).filter(|p| same_name(p.0, spelling))?;
        match rest {
            "" => Some(rest),
            _ => rest.strip_prefix(['-', '_']).filter(|rest| !rest.is_empty()),
        }
    };
    (0..).zip(rows).find_map(|(row, spellings)| Some((row, spellings.iter().find_map(after)?)))
}

/// Encodes a cache event's name: a cache, then an operation and a result in either order. The
/// operation defaults to loads, and the result to accesses.
fn cache_config(name: &str) -> Option<u64> {
    // Only the usual names match loosely: `L1D` and `ITLB_MISSES` are vendors' events.
    let is_perfs = if name.contains('-') {
        !name.contains('_')
    } else {
        CACHES.iter().any(|spellings| spellings.contains(&name))
    };
    if !is_perfs && !names().any(|usual| same_name(usual, name)) {
        return None;
    }
    let (cache, mut rest) = take_words(CACHES, name)?;
    let (mut operation, mut result) = (None, None);
    for _ in 0..2 {
        for (part, rows) in [(&mut operation, OPERATIONS), (&mut result, RESULTS)] {
            if let (None, Some((row, after))) = (*part, take_words(rows, rest)) {
                (*part, rest) = (Some(row), after);
            }
        }
    }
    rest.is_empty().then(|| cache | operation.unwrap_or(0) << 8 | result.unwrap_or(0) << 16)
}

pub fn find(name: &str) -> Option<Encoding> {
    let among = |kind, rows: Spellings| {
        let row = rows.iter().position(|names| names.iter().any(|known| same_name(known, name)))?;
        Some(Encoding::new(kind, row as u64))
    };
    among(PERF_TYPE_HARDWARE, HARDWARE)
        .or_else(|| among(PERF_TYPE_SOFTWARE, SOFTWARE))
        .or_else(|| Some(Encoding::new(PERF_TYPE_HW_CACHE, cache_config(name)?)))
}

/// `cpu-clock` and `task-clock`, which count nanoseconds.
pub fn is_clock(encoding: &Encoding) -> bool {
    encoding.kind == PERF_TYPE_SOFTWARE && encoding.config[0] <= 1
}
