//! The findings about a job itself, and which of them stand where one explains another.

mod gpus;
mod load;
mod memory;
mod waits;
mod work;

use super::finding::Finding;
use super::xid;
use crate::report::run::Run;
use crate::report::settings::{FindingCode, Settings};
pub use load::{JobSum, judge_short_jobs};
pub use waits::Waits;
pub use work::{Outlier, gpu_outlier, node_outlier};

/// A core or a GPU with this load is as busy as real programs keep it.
const FULL_LOAD: f64 = 0.9;

/// First what may have ended the job, and then the others by what they wasted.
pub fn findings(run: &Run, settings: &Settings) -> Vec<Finding> {
    let killed = memory::oom_killed(run);
    let mut found = waits::findings(run, settings);
    let lacks_memory = killed.is_some() || found.iter().any(|it| it.is(FindingCode::MemoryWait));
    // Cores that stood idle while the job waited are not too many, so the longest wait is the finding.
    match (found.first_mut(), load::idle_cores(run, settings)) {
        (Some(wait), Some(idle)) => wait.waste = idle.waste,
        (_, idle) => found.extend(idle),
    }
    found.extend(gpus::starved(run, settings));
    let has_cause = !found.is_empty();
    found.extend(load::idle_gpus(run, settings).into_iter().map(|finding| {
        match has_cause && finding.is(FindingCode::GpuLow) {
            true => finding.with_remedy("Another finding here names the cause."),
            false => finding,
        }
    }));
    found.extend(gpus::low_sm_activity(run, settings));
    found.extend(gpus::imbalance(run, settings));
    found.extend(memory::unused(run, settings).filter(|_| !lacks_memory));
    found.extend(work::findings(run, settings));
    found.sort_by(|a, b| b.waste.weight(settings).total_cmp(&a.waste.weight(settings)));
    killed.into_iter().chain(xid::of_programs(run)).chain(found).collect()
}
