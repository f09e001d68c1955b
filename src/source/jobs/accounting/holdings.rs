//! An instance for each pair of a job and a GPU that it holds. Prometheus takes no strings such as
//! `gpu.list`, but it can join on these instances' labels.

use std::collections::BTreeMap;

use super::accounts::Accounts;
use super::job::labelled;
use crate::ids::{free_id, stable_hash};
use crate::metric::Instance;
use crate::source::gpu::for_jobs::{GPU_INSTANCE_LABEL, GPU_LABEL};

impl Accounts {
    pub fn holdings(&self) -> Vec<Instance> {
        let mut by_id = BTreeMap::new();
        for job in self.jobs.values() {
            for device in &job.gpus.now.devices {
                let name = format!("{}.{device}", job.info.instance_name);
                let id = free_id(stable_hash(&name), |id| by_id.contains_key(&id));
                let mut instance = Instance::new(id, name).label(GPU_LABEL, device.gpu);
                if let Some(id) = device.gpu_instance {
                    instance = instance.label(GPU_INSTANCE_LABEL, id);
                }
                by_id.insert(instance.id, labelled(instance, &job.info.scheduler_id, None, None));
            }
        }
        by_id.into_values().collect()
    }
}
