//! The time for which a GPU's kernels, memory, encoder and decoder were busy.
//!
//! The driver keeps a ring of its own samples of each load, which covers every moment. Where that
//! ring cannot be read, the time is estimated from the agent's samples of the load's gauge.

mod ring;

use std::time::{Duration, Instant};

use ring::{LoadRing, RingCursor, RingSpan};
use rustc_hash::FxHashMap;

use crate::source::gpu::backend::local::LocalGpus;
use crate::source::gpu::backend::{FieldReading, FieldSample};
use crate::source::gpu::devices::inventory::{Entity, readable};
use crate::source::gpu::fields::entity_kind::{EntityKind, MetricVariant};
use crate::source::gpu::fields::{ByLoad, LOAD_FIELDS, SampleRate};
use crate::source::gpu::metrics;
use crate::source::gpu::settings::Interval;
use crate::source::nvml::constants::*;
use crate::source::nvml::{Device, UNSUPPORTED};
use crate::source::snapshot::Snapshot;

const RINGS: ByLoad<u32> = [
    NVML_GPU_UTILIZATION_SAMPLES,
    NVML_MEMORY_UTILIZATION_SAMPLES,
    NVML_ENC_UTILIZATION_SAMPLES,
    NVML_DEC_UTILIZATION_SAMPLES,
];
const KERNELS: usize = 0;
const MEMORY: usize = 1;

/// A ring is read again when this much of it has been replaced.
const RING_SHARE: f64 = 0.88;
/// How soon a ring that has failed is read again. It fails for a moment when the driver has just
/// started.
const RETRY: Duration = Duration::from_millis(500);
const MOST_RETRIES: u32 = 3;

/// The time between two rounds of loads, as far as it was measured.
#[derive(Clone, Copy)]
pub struct LoadSpan {
    pub from: Instant,
    pub until: Instant,
    pub busy: Duration,
    /// Where the span lies in the GPU's rings. `None` if its busy time is sampled.
    pub in_ring: Option<RingSpan>,
}

impl LoadSpan {
    pub fn length(&self) -> Duration {
        self.until - self.from
    }
}

/// One load's gauge since the last round of loads, in percent.
#[derive(Clone, Copy, Default)]
struct GaugeSamples {
    sum: f64,
    count: u32,
    latest: Option<f64>,
}

impl GaugeSamples {
    fn share(&self) -> Option<f64> {
        let mean = (self.count > 0).then(|| self.sum / f64::from(self.count));
        Some(mean.or(self.latest)? / 100.0)
    }
}

/// The busy times of all GPUs.
#[derive(Default)]
pub struct Loads {
    /// The totals by each GPU's instance id.
    gpus: FxHashMap<u32, LoadTotals>,
    last_busy: Option<Instant>,
}

impl Loads {
    /// When any GPU was last seen to have work.
    pub fn last_busy(&self) -> Option<Instant> {
        self.last_busy
    }

    /// The longest time by which any GPU's totals trail the round that has read them.
    pub fn lag(&self) -> Duration {
        self.gpus.values().map(|totals| totals.lag).max().unwrap_or_default()
    }

    /// The indexes of the GPUs that have a load whose ring cannot be read.
    pub fn sampled_gpus(&self, entities: &[Entity]) -> Vec<usize> {
        let is_sampled = |gpu: &Entity| {
            let totals = self.gpus.get(&gpu.instance.id);
            gpu.kind == EntityKind::Gpu && totals.is_some_and(|own| own.lacks_ring.contains(&true))
        };
        (0..entities.len()).filter(|&index| is_sampled(&entities[index])).collect()
    }

    /// Takes the loads' gauges from the samples of any round.
    pub fn observe(&mut self, samples: &[FieldSample], entities: &[Entity], is_tick: bool) {
        for sample in samples {
            if let Some(load) = LOAD_FIELDS.iter().position(|&field| field == sample.field)
                && let FieldReading::Value(value) = &sample.reading
                && let Some(percent) = value.as_f64().filter(|p| (0.0..=100.0).contains(p))
            {
                let gpu = entities[sample.entity].instance.id;
                self.gpus.entry(gpu).or_default().observe(load, percent, is_tick);
                if percent > 0.0 {
                    self.last_busy = Some(Instant::now());
                }
            }
        }
    }

    /// Adds the time since the last round of loads to each GPU's totals, and gives how soon the
    /// rings have to be read again. `attribute` shares a span out among a GPU's processes, and
    /// gives the loads that they had in it, if that is known. No time is added for a GPU that
    /// `is_silent`.
    pub fn integrate(
        &mut self,
        entities: &[Entity],
        local: &LocalGpus,
        interval: Interval,
        now: Instant,
        is_silent: impl Fn(u32) -> bool,
        mut attribute: impl FnMut(u32, &Device, &LoadSpan) -> Option<ByLoad<bool>>,
    ) -> Duration {
        let longest_sampled = interval.loads() + interval.lifetime(SampleRate::Fast);
        let mut ring_period = Duration::MAX;
        for (index, gpu) in readable(entities, EntityKind::Gpu) {
            let device = local.device(index);
            let totals = self.gpus.entry(gpu.instance.id).or_default();
            if is_silent(gpu.instance.id) {
                totals.interrupt();
            } else if let Some(span) = totals.next_span(device, longest_sampled, now) {
                let seen = device.and_then(|device| attribute(gpu.instance.id, device, &span));
                totals.add(&span, device, seen);
                if !span.busy.is_zero() {
                    self.last_busy = self.last_busy.max(Some(span.until));
                }
            }
            ring_period = ring_period.min(totals.ring_period.unwrap_or(Duration::MAX));
        }
        ring_period
    }

    /// Serves the time for which a GPU has been measured, even if that is zero.
    pub fn publish_enabled(&mut self, gpu: u32, snapshot: &mut Snapshot) {
        let enabled = self.gpus.entry(gpu).or_default().enabled;
        snapshot.put(metrics::ENABLED, gpu, enabled.as_nanos() as u64, None);
    }

    /// Serves a GPU's totals. A load's total is served only while its field has a value.
    pub fn publish(
        &mut self,
        gpu: u32,
        has_value: impl Fn(u16) -> bool,
        expires: Instant,
        snapshot: &mut Snapshot,
    ) {
        self.publish_enabled(gpu, snapshot);
        match self.gpus[&gpu].ring_offset {
            Some(seconds) => snapshot.put(metrics::RING_OFFSET, gpu, seconds, Some(expires)),
            None => snapshot.remove(metrics::RING_OFFSET, gpu),
        }
        for (field, busy) in LOAD_FIELDS.into_iter().zip(self.gpus[&gpu].busy) {
            if has_value(field) {
                let metric = EntityKind::Gpu.metric(MetricVariant::Total, field);
                snapshot.put(metric, gpu, busy.as_nanos() as u64, Some(expires));
            }
        }
    }
}

/// One GPU's totals.
#[derive(Default)]
struct LoadTotals {
    counted_until: Option<Instant>,
    cursor: RingCursor,
    /// Whether the ring was empty in the last span, as that of an idle GB10 is.
    was_ring_empty: bool,
    /// Busy time that did not fit in its span, and goes into the next ones.
    carried: Duration,
    ring_offset: Option<f64>,
    enabled: Duration,
    busy: ByLoad<Duration>,
    gauges: ByLoad<GaugeSamples>,
    lacks_ring: ByLoad<bool>,
    failures: u32,
    /// By how much the totals trail their round.
    lag: Duration,
    /// For how long the ring can be left unread without losing samples, if the GPU has a ring.
    ring_period: Option<Duration>,
}

impl LoadTotals {
    /// Takes one sample of a load's gauge. Only the samples of ticks go into the mean, since the
    /// rounds that a client asks for may keep step with the workload.
    fn observe(&mut self, load: usize, percent: f64, is_tick: bool) {
        let gauge = &mut self.gauges[load];
        gauge.latest = Some(percent);
        if is_tick {
            (gauge.sum, gauge.count) = (gauge.sum + percent, gauge.count + 1);
        }
    }

    /// Leaves out the time since the last span, and the time until the next.
    fn interrupt(&mut self) {
        *self = Self {
            enabled: self.enabled,
            busy: self.busy,
            lacks_ring: self.lacks_ring,
            ..Self::default()
        };
    }

    /// Measures the time since the last span, for [`Self::add`]. Without a ring, a time that is
    /// longer than `longest_sampled` is left out, since the few samples say nothing about it.
    fn next_span(
        &mut self,
        device: Option<&Device>,
        longest_sampled: Duration,
        now: Instant,
    ) -> Option<LoadSpan> {
        let share = self.gauges[KERNELS].share();
        // Some GPUs fill their rings only while they have work.
        let is_idle = share.is_none_or(|share| share == 0.0);
        let ring = device.ok_or(UNSUPPORTED).and_then(|gpu| LoadRing::read(gpu, RINGS[KERNELS]));
        let is_empty = matches!(ring, Ok(None)) && is_idle;
        match ring {
            Ok(Some(ring)) if is_idle || !self.cursor.has_stopped(&ring, now) => {
                return Some(self.span_of_ring(&ring, longest_sampled, now));
            }
            Ok(None) if is_idle => (self.failures, self.lacks_ring[KERNELS]) = (0, false),
            Err(error) if error.is_lost() || error.needs_reset() => return None,
            // A GPU in MIG mode has no utilisation of either kind.
            Err(error) if error.is_unsupported() && device.is_some() && share.is_none() => {
                self.lacks_ring = ByLoad::default();
            }
            Err(error) if error.is_unsupported() => {}
            _ if self.failures >= MOST_RETRIES => {}
            _ => {
                (self.failures, self.ring_period) = (self.failures + 1, Some(RETRY));
                return None;
            }
        }
        self.cursor.skip();
        (self.lag, self.ring_period, self.ring_offset) = (Duration::ZERO, None, None);
        self.was_ring_empty = is_empty;
        let from = self.counted_until.replace(now).filter(|&from| now - from <= longest_sampled);
        let from = from.unwrap_or(now);
        self.lacks_ring[KERNELS] |= share.is_some() && !is_empty;
        let busy = (now - from).mul_f64(share.unwrap_or(0.0));
        Some(LoadSpan { from, until: now, busy, in_ring: None })
    }

    /// The span that the ring has newly covered. It ends a fixed time before `now`, and not with
    /// the ring's last window, so that its length is the time between the two rounds.
    fn span_of_ring(&mut self, ring: &LoadRing, longest_idle: Duration, now: Instant) -> LoadSpan {
        (self.failures, self.lacks_ring[KERNELS], self.lag) = (0, false, ring.lag());
        self.ring_period = Some(ring.length().mul_f64(RING_SHARE).max(RETRY));
        self.ring_offset = Some(ring.offset());
        let last = self.counted_until.unwrap_or(now - self.lag);
        let until = *self.counted_until.insert(last.max(now - self.lag));
        let was_idle = std::mem::take(&mut self.was_ring_empty) && until - last <= longest_idle;
        // All that a ring holds after being empty is new.
        let elapsed = if was_idle { ring.length() } else { until - last };
        let (in_ring, covered) = self.cursor.advance(ring, elapsed, now);
        let from = if was_idle { last } else { until - covered };
        let found = self.carried + ring.busy(&in_ring);
        let busy = found.min(until - from);
        self.carried = (found - busy).min(3 * self.lag);
        LoadSpan { from, until, busy, in_ring: Some(in_ring) }
    }

    /// Adds a span to the totals of all four loads. Each further ring costs a call, so it is read
    /// only if its load showed in its gauge or in the processes' samples. `seen_in_processes` is
    /// `None` if the driver gave no such samples.
    fn add(
        &mut self,
        span: &LoadSpan,
        device: Option<&Device>,
        seen_in_processes: Option<ByLoad<bool>>,
    ) {
        let shares = std::mem::take(&mut self.gauges).map(|gauge| gauge.share());
        self.enabled += span.length();
        self.busy[KERNELS] += span.busy;
        for load in MEMORY..RINGS.len() {
            let Some(share) = shares[load] else { continue };
            let has_kernels = !span.busy.is_zero();
            let may_have_worked = share > 0.0
                || load == MEMORY && has_kernels
                || seen_in_processes.map_or(has_kernels, |seen| seen[load]);
            if !may_have_worked {
                continue;
            }
            let ring = span.in_ring.and(device).map(|gpu| LoadRing::read(gpu, RINGS[load]));
            self.lacks_ring[load] = matches!(ring, Some(Err(_)));
            self.busy[load] += match ring.zip(span.in_ring) {
                Some((Ok(Some(ring)), in_ring)) => ring.busy(&in_ring).min(span.length()),
                _ => span.length().mul_f64(share),
            };
        }
    }
}
