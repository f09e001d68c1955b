//! The parsers that `qa/fuzz` drives. Each entry point asserts its own invariants.

use crate::source::{cuda, gpu, jetson, jobs, perf};

pub type Parser = fn(&[u8]);

/// The parsers of one fuzz target.
pub fn target(name: &str) -> Option<&'static [Parser]> {
    Some(match name {
        "event-syntax" => &[perf::fuzz_syntax],
        "sysfs-format" => &[perf::fuzz_format],
        "cpu-list" => &[crate::os::cpulist::fuzz],
        "perfevent-conf" => &[perf::fuzz_conf],
        "jetson-tables" => &[jetson::fuzz::board_files, jetson::fuzz::process_tables],
        "trace-records" => &[jetson::fuzz::context_records, jetson::fuzz::job_records],
        "cuda-tables" => &[cuda::fuzz::tables],
        "admin-files" => {
            &[crate::config::fuzz, gpu::counters_csv::fuzz, jobs::fuzz_glob, jobs::fuzz_mapping]
        }
        "job-environment" => &[crate::slurm::facts::fuzz],
        "system-text" => &[
            crate::ids::fuzz,
            crate::agent::retired::fuzz,
            crate::lock::fuzz,
            gpu::inventory::fuzz,
            crate::os::process::fuzz,
        ],
        _ => return None,
    })
}
