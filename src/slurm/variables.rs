//! The few variables of an environment that describe a Slurm job. No other is kept.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read};

/// The most that is read of an environment. Linux starts no program with more than 6 MiB.
const MAX_BYTES: u64 = 6 << 20;
/// The longest variable that is kept, which leaves room for the node list of a large job.
const MAX_VARIABLE_BYTES: usize = 32 << 10;

const NAMES: &[&str] = &[
    "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE",
    "CUDA_VISIBLE_DEVICES",
    "SLURMD_NODENAME",
    "SLURM_ARRAY_JOB_ID",
    "SLURM_ARRAY_TASK_ID",
    "SLURM_CLUSTER_NAME",
    "SLURM_CONF",
    "SLURM_CPUS_ON_NODE",
    "SLURM_GPUS_ON_NODE",
    "SLURM_JOB_ACCOUNT",
    "SLURM_JOB_GPUS",
    "SLURM_JOB_ID",
    "SLURM_JOB_NAME",
    "SLURM_JOB_NUM_NODES",
    "SLURM_JOB_PARTITION",
    "SLURM_JOB_SLUID",
    "SLURM_JOB_START_TIME",
    "SLURM_NODEID",
    "SLURM_RESTART_COUNT",
    "SLURM_SHARDS_ON_NODE",
    "SLURM_STEP_GPUS",
    "SLURM_STEP_ID",
];

#[derive(Debug, Default)]
pub struct Variables(BTreeMap<String, String>);

impl Variables {
    /// Reads an environment in the form of `/proc/PID/environ`.
    pub fn read(environment: impl Read) -> io::Result<Self> {
        let mut kept = BTreeMap::new();
        for entry in BufReader::new(environment.take(MAX_BYTES)).split(0) {
            let entry = entry?;
            if entry.len() <= MAX_VARIABLE_BYTES
                && let Some((name, value)) = String::from_utf8_lossy(&entry).split_once('=')
                && NAMES.contains(&name)
            {
                kept.entry(name.to_owned()).or_insert_with(|| value.to_owned());
            }
        }
        Ok(Self(kept))
    }

    /// The value of a variable that is set and not empty.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }
}
