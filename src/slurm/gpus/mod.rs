//! Turns Slurm's numbers for a job's GPUs into names that identify the boards.

mod boards;
mod conf;
mod numbering;
#[cfg(test)]
mod tests;

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::variables::Variables;
use crate::os::sysroot::Sysroot;
use crate::text::{printable, shorten};
use conf::GpuConf;
use numbering::Numbering;

/// Where `slurm.conf` may be. Only a slurmd that is configless makes the first, and then uses it.
const CONF_DIRECTORIES: [&str; 5] =
    ["/run/slurm/conf", "/etc/slurm", "/etc/slurm-llnl", "/usr/local/etc", "/opt/slurm/etc"];
/// Ids from here on are those of the batch, extern and interactive steps.
const FIRST_SPECIAL_STEP: u32 = 0xffff_fff0;
const MAX_GPUS: usize = 1024;
const MAX_UUID_BYTES: usize = 80;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum GpuName {
    /// The number that `nvidia-smi` shows, which follows the PCI addresses.
    Index(u32),
    /// The N of `/dev/nvidiaN`.
    Minor(u32),
    /// The UUID of a board or a MIG instance, as `nvidia-smi -L` shows it.
    Uuid(Arc<str>),
    /// A MIG instance of the board `/dev/nvidiaN`.
    Mig { minor: u32, gpu_instance: u32 },
    /// Slurm's own number, where neither its config nor the driver's list can be read. It names a
    /// board only if that has it both as its index and as its minor.
    Number(u32),
    /// Ends a list that may be only a part of the job's GPUs, and stands for the rest.
    Others,
}

impl GpuName {
    pub fn from_uuid(text: &str) -> Option<Self> {
        let is_valid = (text.starts_with("GPU-") || text.starts_with("MIG-"))
            && text.len() <= MAX_UUID_BYTES
            && text.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '-' | '/'));
        is_valid.then(|| Self::Uuid(text.into()))
    }
}

impl fmt::Display for GpuName {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Index(index) => write!(f, "gpu{index}"),
            Self::Minor(minor) => write!(f, "/dev/nvidia{minor}"),
            Self::Uuid(uuid) => write!(f, "{}", printable(uuid)),
            Self::Mig { minor, gpu_instance } => write!(f, "/dev/nvidia{minor}.gi{gpu_instance}"),
            Self::Number(number) => write!(f, "Slurm's GPU {number}"),
            Self::Others => write!(f, "perhaps others"),
        }
    }
}

/// The GPUs that the prolog's own environment gives to its job on this node.
pub fn of_prolog(variables: &Variables, sysroot: &Sysroot) -> Result<Vec<GpuName>, String> {
    let Some(list) = variables.get("SLURM_JOB_GPUS") else { return Ok(Vec::new()) };
    let malformed = || format!("SLURM_JOB_GPUS is no list of numbers: {}", shorten(list, 40));
    let numbers = parse_numbers(list).ok_or_else(|| printable(&malformed()).into_owned())?;
    let slurm_conf = variables.get("SLURM_CONF").map(Path::new);
    name_all(&numbers, variables, &read_numbering(slurm_conf, variables, sysroot))
}

/// The GPUs that a task's environment gives to its job on this node. This may read Slurm's config,
/// but never from a path in that environment.
pub fn of_task(variables: &Variables, sysroot: &Sysroot) -> Option<Vec<GpuName>> {
    let (numbers, is_whole) = numbers_of_task(variables)?;
    if numbers.is_empty() {
        return is_whole.then(Vec::new);
    }
    let slurm_conf = std::env::var_os("SLURM_CONF").map(PathBuf::from);
    let numbering = read_numbering(slurm_conf.as_deref(), variables, sysroot);
    let mut names = name_all(&numbers, variables, &numbering).ok()?;
    if !is_whole && numbering.ok().and_then(|numbering| numbering.count()) != Some(names.len()) {
        names.push(GpuName::Others);
    }
    Some(names)
}

/// The name of dcgm-exporter's mapping file for a GPU, which has the index that `nvidia-smi` shows.
pub fn mapping_file(gpu: &GpuName, sysroot: &Sysroot) -> Option<String> {
    let index =
        |is_it: &dyn Fn(&boards::Board) -> bool| boards::list(sysroot).iter().position(is_it);
    Some(match gpu {
        GpuName::Index(index) | GpuName::Number(index) => index.to_string(),
        GpuName::Minor(minor) => index(&|board| board.minor == *minor)?.to_string(),
        GpuName::Uuid(uuid) => index(&|board| board.uuid.as_deref() == Some(uuid))?.to_string(),
        GpuName::Mig { minor, gpu_instance } => {
            format!("{}.{gpu_instance}", index(&|board| board.minor == *minor)?)
        }
        GpuName::Others => return None,
    })
}

/// Slurm's numbers for GPUs of the task's job on this node, and whether they are all that it has.
///
/// Slurm sets `SLURM_JOB_GPUS` for a batch script or `salloc`'s shell, and `SLURM_STEP_GPUS` for any
/// other step. It clears neither for the other kind, so each may be left over: from the job's
/// first node, or from the step in which the job was submitted.
fn numbers_of_task(variables: &Variables) -> Option<(Vec<u32>, bool)> {
    let is_set = |name| variables.get(name).is_some();
    // A share of a GPU is no grant of it.
    if is_set("SLURM_SHARDS_ON_NODE") || is_set("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE") {
        return None;
    }
    let list = |name| variables.get(name).map_or(Some(Vec::new()), parse_numbers);
    let (job, step) = (list("SLURM_JOB_GPUS")?, list("SLURM_STEP_GPUS")?);
    let step_id = variables.get("SLURM_STEP_ID").and_then(|id| id.parse::<u32>().ok());
    if step_id.map_or(step.is_empty(), |id| id >= FIRST_SPECIAL_STEP) {
        // A login that the job has adopted is told little more than the job's id.
        return (!job.is_empty() || is_set("SLURM_JOB_NUM_NODES")).then_some((job, true));
    }
    // Slurm clears these two for a task that has no GPU.
    if !is_set("SLURM_GPUS_ON_NODE") && !is_set("CUDA_VISIBLE_DEVICES") {
        return None;
    }
    let may_be_batch = variables.get("SLURM_NODEID").is_none_or(|node| node == "0");
    if job.is_empty() {
        Some((step, false))
    } else if step.is_empty() || step == job {
        Some((job, true))
    } else if may_be_batch {
        Some((step.into_iter().filter(|number| job.contains(number)).collect(), false))
    } else {
        Some((step, false))
    }
}

fn parse_numbers(list: &str) -> Option<Vec<u32>> {
    let numbers = list.split(',').map(|number| number.trim().parse().ok());
    let mut numbers: Vec<_> = numbers.collect::<Option<_>>()?;
    numbers.sort_unstable();
    numbers.dedup();
    (numbers.len() <= MAX_GPUS).then_some(numbers)
}

/// Names each GPU by its UUID where Slurm has put that in `CUDA_VISIBLE_DEVICES`. A number there is
/// of no use, since it may count only the job's own GPUs.
fn name_all(
    numbers: &[u32],
    variables: &Variables,
    numbering: &Result<Numbering, String>,
) -> Result<Vec<GpuName>, String> {
    let visible = variables.get("CUDA_VISIBLE_DEVICES").unwrap_or_default().split(',');
    let mut uuids: Vec<_> = visible.map(GpuName::from_uuid).collect();
    if uuids.len() != numbers.len() {
        uuids = vec![None; numbers.len()];
    }
    let name = |(&number, uuid): (&u32, Option<GpuName>)| match uuid {
        Some(uuid) => Ok(uuid),
        None => numbering.as_ref()?.name(number, numbers),
    };
    numbers.iter().zip(uuids).map(name).collect()
}

fn read_numbering<'a>(
    slurm_conf: Option<&Path>,
    variables: &Variables,
    sysroot: &'a Sysroot,
) -> Result<Numbering<'a>, String> {
    let host = sysroot.read("/proc/sys/kernel/hostname").unwrap_or_default();
    let node = variables.get("SLURMD_NODENAME").or(host.split('.').next()).unwrap_or_default();
    let files = match slurm_conf {
        Some(file) => vec![file.to_owned()],
        None => CONF_DIRECTORIES.map(|directory| Path::new(directory).join("slurm.conf")).into(),
    };
    let conf = files.iter().find_map(|file| GpuConf::read(file, node, sysroot).transpose());
    Ok(Numbering::new(conf.transpose()?, sysroot))
}
