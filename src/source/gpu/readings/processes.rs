//! The processes on each GPU. They come from NVML even beside an engine, because DCGM gives a
//! process's load only after it has switched on accounting for the whole node.
//!
//! For each of its samples the driver names one process, which gets all the work in it. So a load
//! is known only for a process that has the GPU to itself.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::field_values::FieldValues;
use super::loads::LoadSpan;
use crate::ids::{free_id, stable_hash};
use crate::metric::{Instance, MetricId};
use crate::os::process::{Stat, parse_stat};
use crate::os::sysroot::Sysroot;
use crate::source::gpu::backend::{FieldReading, FieldSample};
use crate::source::gpu::devices::inventory::{Entity, GPU_INSTANCE_LABEL};
use crate::source::gpu::fields::id::DCGM_FI_DEV_FB_USED;
use crate::source::gpu::fields::round::Round;
use crate::source::gpu::fields::{ByLoad, DcgmField};
use crate::source::gpu::metrics;
use crate::source::nvml::{self, Device, GpuProcess, ProcessSample};
use crate::source::snapshot::Snapshot;
use crate::text::printable;

pub const PID_LABEL: &str = "pid";

const LOADS: ByLoad<MetricId> = [
    metrics::PROCESS_SM,
    metrics::PROCESS_MEMORY_LOAD,
    metrics::PROCESS_ENCODER,
    metrics::PROCESS_DECODER,
];

struct GpuProcessState {
    instance: Instance,
    /// The start time in clock ticks since boot, which tells the process from a later one with its
    /// pid.
    started: Option<u64>,
    memory: Option<u64>,
    loads: Option<ByLoad<f64>>,
    busy: Duration,
}

#[derive(Default)]
struct ProcessesOfGpu {
    by_pid: BTreeMap<u32, GpuProcessState>,
    /// Every process that has been listed since the last span was shared out.
    present: BTreeSet<u32>,
    /// The outcome of the last listing, or `None` if this session has yet to list the processes.
    listing: Option<nvml::Result<()>>,
    /// Whether the driver has ever given a sample of a process. Only then does the lack of one mean
    /// that a process is idle, since some drivers take no samples at all.
    has_samples: bool,
    /// The stamp of the newest such sample, which is of the GPU's clock, and when it was found.
    newest_sample: Option<(u64, Instant)>,
    unattributed: Option<Duration>,
}

#[derive(Default)]
pub struct GpuProcesses {
    /// The processes by each GPU's instance id.
    gpus: BTreeMap<u32, ProcessesOfGpu>,
    have_changed: bool,
}

impl GpuProcesses {
    /// Forgets the processes of the GPUs that are no longer read. The others' counters go on.
    pub fn keep_only(&mut self, is_read: impl Fn(u32) -> bool) {
        for (&gpu, processes) in &mut self.gpus {
            processes.listing = None;
            processes.by_pid.retain(|_, _| is_read(gpu));
        }
        self.have_changed = true;
    }

    /// Whether the instances differ from those that were published.
    pub fn have_changed(&self) -> bool {
        self.have_changed
    }

    /// Why some GPU's processes could not be listed, if so.
    pub fn error(&self) -> Option<nvml::Error> {
        self.gpus.values().find_map(|processes| processes.listing?.err())
    }

    /// Lists the processes of the GPUs that need it, and gives whether there were any such GPUs.
    ///
    /// A round of totals lists them all, and a round of loads those that are in use. Otherwise, a
    /// process that comes or goes shows as a change in the used memory, from the last of the
    /// `values` to this round's `samples`.
    pub fn list_where_due<'a>(
        &mut self,
        gpus: impl Iterator<Item = (usize, &'a Entity, &'a Device)>,
        round: Round,
        samples: &[FieldSample],
        values: &FieldValues,
        has_jobs: bool,
        sysroot: &Sysroot,
    ) -> bool {
        let now = Instant::now();
        let mut has_listed = false;
        for (index, gpu, device) in gpus {
            let is_memory = |s: &&FieldSample| s.entity == index && s.field == DCGM_FI_DEV_FB_USED;
            let before = values.value(&DcgmField::with_id(DCGM_FI_DEV_FB_USED), gpu, now);
            let may_have_changed = match (samples.iter().find(is_memory), before) {
                (Some(FieldSample { reading: FieldReading::Value(used), .. }), Some(before)) => {
                    used.as_u64() != before.as_u64()
                }
                _ => has_jobs || round >= Round::Loads,
            };
            let is_unused = self.gpus.get(&gpu.instance.id).is_none_or(|own| own.by_pid.is_empty());
            let least = if is_unused { Round::Totals } else { Round::Loads };
            if round >= least || may_have_changed || has_jobs && is_unused {
                self.list(gpu, device, sysroot);
                has_listed = true;
            }
        }
        has_listed
    }

    fn list(&mut self, gpu: &Entity, device: &Device, sysroot: &Sysroot) {
        let mut own = self.gpus.remove(&gpu.instance.id).unwrap_or_default();
        let listed = device.processes();
        own.listing = Some(listed.as_ref().map(drop).map_err(|&error| error));
        // After an error the processes are probably still there, so their counters are kept.
        let mut before = if listed.is_ok() { std::mem::take(&mut own.by_pid) } else { [].into() };
        for process in listed.unwrap_or_default() {
            let stat = sysroot.read(format!("/proc/{}/stat", process.pid));
            let stat = stat.as_deref().and_then(parse_stat);
            let started = stat.as_ref().map(|stat| stat.start_time);
            let known = before.remove(&process.pid);
            let known = known.filter(|old| started.is_none() || old.started == started);
            let state = known.unwrap_or_else(|| {
                self.have_changed = true;
                let mut instance = instance(gpu, &process, stat.as_ref());
                let others = self.states().chain(own.by_pid.values()).chain(before.values());
                instance.id =
                    free_id(instance.id, |id| others.clone().any(|other| other.instance.id == id));
                GpuProcessState {
                    instance,
                    started,
                    memory: None,
                    loads: None,
                    busy: Duration::ZERO,
                }
            });
            own.by_pid.insert(process.pid, GpuProcessState { memory: process.memory, ..state });
            own.present.insert(process.pid);
        }
        self.have_changed |= !before.is_empty();
        self.gpus.insert(gpu.instance.id, own);
    }

    /// Shares out a span's busy time. Gives the loads that any process had in it, if that is known.
    pub fn attribute(
        &mut self,
        gpu: u32,
        device: &Device,
        span: &LoadSpan,
    ) -> Option<ByLoad<bool>> {
        let own = self.gpus.get_mut(&gpu)?;
        let samples = if own.present.is_empty() && span.busy.is_zero() {
            Some(Vec::new())
        } else {
            own.read_samples(device, span)
        };
        let loads = samples.iter().flatten().map(loads_of);
        let seen = std::array::from_fn(|load| loads.clone().any(|loads| loads[load] > 0));

        own.by_pid.values_mut().for_each(|state| state.loads = None);
        let attributed = samples.as_deref().and_then(|samples| own.credit(samples, span));
        if samples.is_some() || !span.busy.is_zero() {
            *own.unattributed.get_or_insert_default() +=
                span.busy.saturating_sub(attributed.unwrap_or_default());
        }
        own.present = own.by_pid.keys().copied().collect();
        samples.map(|_| seen)
    }

    pub fn publish(&mut self, expires: Instant, snapshot: &mut Snapshot) {
        let expires = Some(expires);
        snapshot.retain(|metric, _| metric.cluster() != metrics::PROCESS_COUNT.cluster());
        if std::mem::take(&mut self.have_changed) {
            let instances = self.states().map(|state| state.instance.clone());
            snapshot.set_instances(metrics::PROCESSES, instances.collect());
        }
        for (&gpu, own) in self.gpus.iter().filter(|(_, own)| own.listing == Some(Ok(()))) {
            snapshot.put(metrics::PROCESS_COUNT, gpu, own.by_pid.len() as u64, expires);
            if let Some(time) = own.unattributed {
                snapshot.put(metrics::UNATTRIBUTED, gpu, time.as_nanos() as u64, expires);
            }
            for GpuProcessState { instance, memory, loads, busy, .. } in own.by_pid.values() {
                if let Some(bytes) = *memory {
                    snapshot.put(metrics::PROCESS_MEMORY, instance.id, bytes, expires);
                }
                let Some(loads) = *loads else { continue };
                snapshot.put(metrics::PROCESS_BUSY, instance.id, busy.as_nanos() as u64, expires);
                for (metric, load) in LOADS.into_iter().zip(loads) {
                    snapshot.put(metric, instance.id, load, expires);
                }
            }
        }
    }

    fn states(&self) -> impl Iterator<Item = &GpuProcessState> + Clone {
        self.gpus.values().flat_map(|own| own.by_pid.values())
    }
}

impl ProcessesOfGpu {
    /// The driver's samples of a span. Without a ring, only earlier samples tell the GPU's clock.
    fn read_samples(&mut self, device: &Device, span: &LoadSpan) -> Option<Vec<ProcessSample>> {
        let by_samples = self
            .newest_sample
            .map(|(stamp, at)| stamp.saturating_add((span.from - at).as_micros() as u64));
        let since = span.in_ring.map(|span| span.start_stamp()).or(by_samples);
        let samples = device.process_samples(since.unwrap_or(0)).ok()?;
        let newest = samples.iter().map(|sample| sample.timestamp).max();
        // If a busy GPU has no later sample, its clock may have been set back.
        if newest.is_some() || !span.busy.is_zero() {
            self.newest_sample = newest.map(|stamp| (stamp, Instant::now()));
        }
        Some(samples)
    }

    /// Gives a process that was alone its part of the span, and says how much that is.
    fn credit(&mut self, samples: &[ProcessSample], span: &LoadSpan) -> Option<Duration> {
        self.has_samples |= !samples.is_empty();
        let &pid = self.present.first().filter(|_| self.present.len() == 1)?;
        // The samples may name another process, which came and went or is in another PID namespace.
        let is_own = |sample| loads_of(sample).iter().all(|&load| load <= 100) && sample.pid == pid;
        let is_idle = self.has_samples && (span.in_ring.is_none() || span.busy.is_zero());
        if !samples.iter().all(is_own) || samples.is_empty() && !is_idle {
            return None;
        }
        let loads: ByLoad<f64> = std::array::from_fn(|load| {
            let sum: f64 = samples.iter().map(|sample| f64::from(loads_of(sample)[load])).sum();
            sum / samples.len().max(1) as f64
        });
        // The process gets the GPU's own figure, so that the parts never exceed the whole.
        let busy = if samples.is_empty() { Duration::ZERO } else { span.busy };
        if let Some(state) = self.by_pid.get_mut(&pid) {
            (state.loads, state.busy) = (Some(loads), state.busy + busy);
        }
        Some(busy)
    }
}

fn loads_of(sample: &ProcessSample) -> ByLoad<u32> {
    [sample.sm, sample.memory, sample.encoder, sample.decoder]
}

fn instance(gpu: &Entity, process: &GpuProcess, stat: Option<&Stat>) -> Instance {
    let pid = process.pid;
    let mut instance = gpu.part(&pid.to_string()).label(PID_LABEL, pid);
    instance.id =
        stable_hash(&format!("{} {}", instance.id, stat.map_or(0, |stat| stat.start_time)));
    if let Some(&Stat { command, .. }) = stat {
        instance.name = format!("{} {}", instance.name, printable(command));
        instance = instance.label("command", command);
    }
    if let Some((gpu_instance, compute_instance)) = process.mig {
        instance = instance
            .label(GPU_INSTANCE_LABEL, gpu_instance)
            .label("compute_instance", compute_instance);
    }
    instance
}
