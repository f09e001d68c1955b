//! The GPUs' part of the accounts. The GPU source serves copies, so reading it is cheap.

use std::time::Instant;

use rustc_hash::FxHashMap;

use super::accounts::{Accounts, Shares, count_claims};
use super::attribution::Owners;
use super::inputs::{GPU_INPUTS, Input, InputKind};
use crate::metric::{MetricId, Values};
use crate::source::Fetch;
use crate::source::gpu::for_jobs::{PROCESS_COUNT, PROCESS_MEMORY};
use crate::source::jobs::discovery::gpus::{GpuPast, GpuUse, GpuUses};
use crate::source::jobs::discovery::tracker::JobId;

/// The GPUs' processes, as the GPU source last listed them.
struct ListedGpuProcesses {
    /// How many processes each GPU has, by the GPU's instance id.
    counts: FxHashMap<u32, u64>,
    /// How much GPU memory each process holds, by the process's instance id.
    bytes: FxHashMap<u32, u64>,
}

impl ListedGpuProcesses {
    fn mebibytes(&self, used: &GpuUse) -> Option<u64> {
        let is_listed = used.gpus.iter().all(|gpu| self.counts.contains_key(&gpu.instance));
        let mut processes = used.processes.iter();
        let sum = processes.try_fold(0_u64, |sum, id| sum.checked_add(*self.bytes.get(id)?))?;
        (is_listed && !used.gpus.is_empty()).then_some(sum >> 20)
    }
}

#[derive(Default)]
pub struct GpuAccounts {
    /// The jobs that claim any GPU. No other has to be visited when GPUs change hands.
    claimants: Vec<JobId>,
    fetched: FetchedGpuCounters,
}

/// The jobs' GPU counters as one fetch is given them, whatever the worker charges meanwhile.
#[derive(Default)]
struct FetchedGpuCounters {
    serial: u64,
    by_metric: FxHashMap<MetricId, Values>,
}

impl Accounts {
    /// Records which GPUs each job holds, and gives the job that is to be charged with each GPU.
    /// `uses` is `None` while the GPUs cannot be read, and no job then holds any.
    pub fn set_gpus(&mut self, uses: Option<GpuUses>, now: Instant) -> Owners {
        if !std::mem::replace(&mut self.can_read_gpus, uses.is_some()) && self.can_read_gpus {
            self.jobs.values_mut().for_each(|job| _ = job.gpus.history.get_or_insert_default());
        }
        let uses = uses.unwrap_or_default();
        let claimants = uses.keys().copied().collect();
        for id in std::mem::replace(&mut self.gpu_accounts.claimants, claimants) {
            if let Some(job) = self.jobs.get_mut(&id).filter(|_| !uses.contains_key(&id)) {
                job.gpus.now = GpuUse::default();
                job.gpu_sharing.set(0, now);
            }
        }
        let processes = self.gpu_processes(&Fetch::begin(None));
        let held = uses.values().flat_map(|(used, _)| &used.gpus);
        let claims = count_claims(held.map(|gpu| gpu.instance));
        let mut owners = Owners::default();
        for (id, (used, past)) in uses {
            let Some(job) = self.jobs.get_mut(&id) else { continue };
            let gpus = used.gpus.iter();
            let (own, shared): (Vec<_>, Vec<_>) =
                gpus.partition(|gpu| claims[&gpu.instance] == 1 && !gpu.is_partial);
            owners.extend(own.iter().map(|gpu| (gpu.instance, id)));
            job.gpu_sharing.set(shared.len(), now);
            let history = job.gpus.history.get_or_insert_default();
            let listed =
                used.gpus.iter().filter(|gpu| processes.counts.contains_key(&gpu.instance));
            history.listed.extend(listed.map(|gpu| gpu.index));
            history.memory_peak = history.memory_peak.max(processes.mebibytes(&used));
            (history.past, job.gpus.now) = (past, used);
        }
        owners
    }

    pub fn gpu_past(&self, id: JobId) -> Option<GpuPast> {
        Some(self.jobs.get(&id)?.gpus.history.as_ref()?.past.clone())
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
        let mut fetched = std::mem::take(&mut self.gpu_accounts.fetched);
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
        self.gpu_accounts.fetched = fetched;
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
            if let Some(mebibytes) = processes.mebibytes(&job.gpus.now) {
                out.push(job.info.instance, mebibytes);
            }
        }
    }
}
