//! Turns Slurm's numbers for a job's GPUs into names that identify the boards.

use serde::{Deserialize, Serialize};

use super::variables::Variables;
use crate::os::sysroot::Sysroot;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum GpuName {
    /// The number that `nvidia-smi` shows, which follows the PCI addresses.
    Index(u32),
}

/// The GPUs that a task's environment gives to its job on this node. This may read Slurm's config.
pub fn of_task(variables: &Variables, _sysroot: &Sysroot) -> Option<Vec<GpuName>> {
    let numbers = variables.get("SLURM_JOB_GPUS")?.split(',');
    numbers.map(|number| number.parse().ok().map(GpuName::Index)).collect()
}
