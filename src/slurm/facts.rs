//! What a job is, and what it was granted on this node. What is not known is `None`.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::gpus::GpuName;
use super::variables::Variables;
use crate::text::{printable, shorten};

const MAX_TEXT_CHARACTERS: usize = 200;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Facts {
    pub number: Option<u32>,
    pub sluid: Option<Arc<str>>,
    /// The id of an array's task, such as `4711_3`.
    pub array_id: Option<Arc<str>>,
    /// The id of a heterogeneous job's component, such as `4711+1`.
    pub het_id: Option<Arc<str>>,
    pub name: Option<Arc<str>>,
    pub account: Option<Arc<str>>,
    pub partition: Option<Arc<str>>,
    pub cluster: Option<Arc<str>>,
    /// How often the job had been requeued before this run.
    pub restarts: Option<u32>,
    pub nodes: Option<u32>,
    /// When Slurm started the job, in seconds since the epoch.
    pub start: Option<u64>,
    /// How many CPUs the job has on this node.
    pub cpus: Option<u32>,
    /// The job's GPUs on this node. An empty list says that it has none.
    pub gpus: Option<Vec<GpuName>>,
}

impl Facts {
    /// The facts in a task's environment, but for its GPUs. `number` is the job that the task is
    /// known to be in. The result is `None` if the environment is of another job, or of none.
    pub fn of_task(variables: &Variables, number: Option<u32>) -> Option<Self> {
        let count = |name| variables.get(name)?.parse::<u32>().ok();
        let text = |name| {
            Some(printable(&shorten(variables.get(name)?, MAX_TEXT_CHARACTERS)).as_ref().into())
        };
        let own_number = count("SLURM_JOB_ID").filter(|&own| number.is_none_or(|n| n == own))?;
        let array = count("SLURM_ARRAY_JOB_ID").zip(count("SLURM_ARRAY_TASK_ID"));
        Some(Self {
            number: Some(own_number),
            sluid: text("SLURM_JOB_SLUID"),
            array_id: array.map(|(array, task)| format!("{array}_{task}").into()),
            het_id: None,
            name: text("SLURM_JOB_NAME"),
            account: text("SLURM_JOB_ACCOUNT"),
            partition: text("SLURM_JOB_PARTITION"),
            cluster: text("SLURM_CLUSTER_NAME"),
            restarts: count("SLURM_RESTART_COUNT").or(Some(0)),
            nodes: count("SLURM_JOB_NUM_NODES"),
            start: variables.get("SLURM_JOB_START_TIME").and_then(|time| time.parse().ok()),
            cpus: count("SLURM_CPUS_ON_NODE"),
            gpus: None,
        })
    }

    /// These facts, and for each that is not known, that of a source which is trusted less.
    pub fn or(self, other: Self) -> Self {
        Self {
            number: self.number.or(other.number),
            sluid: self.sluid.or(other.sluid),
            array_id: self.array_id.or(other.array_id),
            het_id: self.het_id.or(other.het_id),
            name: self.name.or(other.name),
            account: self.account.or(other.account),
            partition: self.partition.or(other.partition),
            cluster: self.cluster.or(other.cluster),
            restarts: self.restarts.or(other.restarts),
            nodes: self.nodes.or(other.nodes),
            start: self.start.or(other.start),
            cpus: self.cpus.or(other.cpus),
            gpus: self.gpus.or(other.gpus),
        }
    }
}
