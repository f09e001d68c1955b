//! The GPUs' part of the accounts. The GPU source serves copies, so reading it is cheap.

use std::collections::BTreeMap;
use std::time::Instant;

use rustc_hash::FxHashMap;

use super::accounts::{Accounts, Shares, count_claims};
use super::attribution::Owners;
use super::inputs::{GPU_INPUTS, Input, InputKind};
use super::job::Job;
use crate::metric::{MetricId, Values};
use crate::source::Fetch;
use crate::source::gpu::for_jobs::{PROCESS_COUNT, PROCESS_MEMORY};
use crate::source::jobs::discovery::gpus::GpuUse;
use crate::source::jobs::discovery::tracker::JobId;

/// The GPUs' processes, as the GPU source last listed them.
struct ListedGpuProcesses {
    /// How many processes each GPU has, by the GPU's instance id.
    counts: FxHashMap<u32, u64>,
    /// How much GPU memory each process holds, by the process's instance id.
    bytes: FxHashMap<u32, u64>,
}

impl ListedGpuProcesses {
    fn mebibytes(&self, job: &Job) -> Option<u64> {
        let is_listed = job.gpus.instances().all(|gpu| self.counts.contains_key(&gpu));
        let mut processes = job.gpus.now.processes.iter();
        let sum = processes.try_fold(0_u64, |sum, id| sum.checked_add(*self.bytes.get(id)?))?;
        (is_listed && !job.gpus.now.gpus.is_empty()).then_some(sum >> 20)
    }
}

/// The jobs' GPU counters as one fetch is given them, whatever the worker charges meanwhile.
#[derive(Default)]
pub struct FetchedGpuCounters {
    serial: u64,
    by_metric: FxHashMap<MetricId, Values>,
}

impl Accounts {
    /// Records which GPUs each job holds, and gives the job that is to be charged with each GPU.
    /// `uses` is `None` while the GPUs cannot be read, and no job then holds any.
    pub fn set_gpus(&mut self, uses: Option<BTreeMap<JobId, GpuUse>>, now: Instant) -> Owners {
        self.can_read_gpus = uses.is_some();
        let mut uses = uses.unwrap_or_default();
        let processes = self.gpu_processes(&Fetch::begin(None));
        for (id, job) in &mut self.jobs {
            job.gpus.now = uses.remove(id).unwrap_or_default();
            if self.can_read_gpus {
                let memory = processes.mebibytes(job);
                let history = job.gpus.history.get_or_insert_default();
                history.memory_peak = history.memory_peak.max(memory);
                for gpu in &job.gpus.now.gpus {
                    history.record(gpu, processes.counts.contains_key(&gpu.instance));
                }
            }
        }
        let claims = count_claims(self.jobs.values().flat_map(|job| job.gpus.instances()));
        let mut owners = Owners::default();
        for (&id, job) in &mut self.jobs {
            let gpus = job.gpus.now.gpus.iter();
            let (own, shared): (Vec<_>, Vec<_>) =
                gpus.partition(|gpu| claims[&gpu.instance] == 1 && !gpu.is_partial);
            owners.extend(own.iter().map(|gpu| (gpu.instance, id)));
            job.gpu_sharing.set(shared.len(), now);
        }
        owners
    }

    fn read_published(&mut self, id: MetricId, fetch: &Fetch) {
        self.buffer.clear();
        self.gpu.read_published(id, fetch, &mut self.buffer);
    }

    fn gpu_processes(&mut self, fetch: &Fetch) -> ListedGpuProcesses {
        let mut numbers = |id| {
            self.read_published(id, fetch);
            self.buffer.iter().filter_map(|(id, value)| Some((*id, value.as_u64()?))).collect()
        };
        ListedGpuProcesses { counts: numbers(PROCESS_COUNT), bytes: numbers(PROCESS_MEMORY) }
    }

    pub fn charge_gpus(&mut self) {
        let latest = Fetch::begin(None);
        for input in &GPU_INPUTS {
            self.charge_gpu_counter(input, &latest);
        }
    }

    fn charge_gpu_counter(&mut self, input: &Input, fetch: &Fetch) -> Shares {
        self.read_published(input.source, fetch);
        let shares = self.gpus.split(input, &self.buffer);
        self.charge(input, &shares);
        shares
    }

    pub fn read_gpu_counter(&mut self, input: &Input, fetch: &Fetch, out: &mut Values) {
        let mut fetched = std::mem::take(&mut self.fetched_gpu_counters);
        if fetched.serial != fetch.serial {
            fetched.serial = fetch.serial;
            // The client's fetch may hold an older round than the worker has already charged.
            let latest = Fetch::begin(None);
            for input in &GPU_INPUTS {
                let shares = self.charge_gpu_counter(input, &latest);
                let values = fetched.by_metric.entry(input.target).or_default();
                values.clear();
                self.list_gpu_totals(input, &shares, values);
            }
        }
        for (instance, value) in fetched.by_metric[&input.target].iter() {
            out.push(*instance, value.clone());
        }
        self.fetched_gpu_counters = fetched;
    }

    fn list_gpu_totals(&self, input: &Input, shares: &Shares, out: &mut Values) {
        for (id, job) in &self.jobs {
            let total = job.totals.get(&input.target).copied();
            let value = if input.kind == InputKind::Count {
                // A job that has left its GPUs keeps its total.
                let has_left = self.can_read_gpus && job.gpus.now.gpus.is_empty();
                total.filter(|_| has_left || shares.get(id).is_some_and(|share| share.is_current))
            } else {
                total.or_else(|| self.gpus.has_read(input, job.gpus.instances()).then_some(0))
            };
            if let Some(value) = value {
                out.push(job.info.instance, value / input.divisor);
            }
        }
    }

    pub fn read_gpu_memory(&mut self, fetch: &Fetch, out: &mut Values) {
        let processes = self.gpu_processes(fetch);
        for job in self.jobs.values() {
            if let Some(mebibytes) = processes.mebibytes(job) {
                out.push(job.info.instance, mebibytes);
            }
        }
    }
}
