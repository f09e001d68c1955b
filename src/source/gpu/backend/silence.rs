//! Notices a GPU that is still listed but gives no readings, and an engine that still answers but
//! has stopped reading its GPUs.

use std::collections::BTreeMap;
use std::time::Instant;

use super::local::LocalGpus;
use super::{Backend, FieldReading, FieldSample, Result};
use crate::source::gpu::devices::inventory::{Entity, readable};
use crate::source::gpu::fields::entity_kind::EntityKind;
use crate::source::gpu::fields::id::DCGM_FI_DEV_XID_ERROR;
use crate::source::gpu::fields::{self, SampleRate};
use crate::source::gpu::selection::Selection;
use crate::source::gpu::settings::Interval;
use crate::source::nvml::Device;

/// Why a GPU is not available, although the driver has not lost it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum GpuFault {
    NeedsReset,
    StoppedAnswering,
}

impl GpuFault {
    /// What the source's reason says after the GPU's name.
    pub fn description(self) -> &'static str {
        match self {
            Self::NeedsReset => "needs a reset",
            Self::StoppedAnswering => "has stopped answering",
        }
    }
}

/// What one round has found of the fields that a GPU gives at every interval.
#[derive(Clone, Copy, Default)]
struct RoundAnswers {
    newest_stamp: Option<i64>,
    has_missing: bool,
}

#[derive(Default)]
struct GpuAnswers {
    last_round: RoundAnswers,
    /// The first of the rounds in a row that have brought no new value.
    unanswered_since: Option<Instant>,
    fault: Option<GpuFault>,
}

pub struct SilenceCheck {
    interval: Interval,
    /// The selected fields that a GPU gives at every interval, in order.
    fast_fields: Vec<u16>,
    /// By each GPU's instance id.
    gpus: BTreeMap<u32, GpuAnswers>,
    has_given_up: bool,
    /// When the backend may next be asked whether it has given up.
    due: Instant,
}

impl SilenceCheck {
    pub fn new(selection: &Selection, interval: Interval, now: Instant) -> Self {
        let fast = selection.fields.values().filter(|field| field.rate == SampleRate::Fast);
        let fast_fields = fast.map(|field| field.id).filter(|&id| !fields::is_profiling(id));
        let fast_fields = fast_fields.collect();
        Self { interval, fast_fields, gpus: BTreeMap::new(), has_given_up: false, due: now }
    }

    /// Whether the engine was last found in the state of [`super::BackendError::EngineGaveUp`].
    pub fn has_given_up(&self) -> bool {
        self.has_given_up
    }

    /// The GPUs that are at fault, each with its index in the inventory.
    pub fn faults<'a>(
        &'a self,
        entities: &'a [Entity],
    ) -> impl Iterator<Item = (usize, &'a Entity, GpuFault)> {
        readable(entities, EntityKind::Gpu)
            .filter_map(|(index, gpu)| Some((index, gpu, self.gpus.get(&gpu.instance.id)?.fault?)))
    }

    /// Whether a GPU is at fault, or gave only errors when it was last asked.
    pub fn is_silent(&self, gpu: u32) -> bool {
        self.gpus.get(&gpu).is_some_and(|GpuAnswers { last_round, fault, .. }| {
            fault.is_some() || last_round.has_missing && last_round.newest_stamp.is_none()
        })
    }

    /// Takes a round's samples, and withdraws those of a GPU that needs a reset: the driver may
    /// still have old figures for it. Gives whether any GPU's fault has changed.
    pub fn inspect(
        &mut self,
        backend: &mut dyn Backend,
        local: &LocalGpus,
        samples: &mut [FieldSample],
        entities: &[Entity],
        now: Instant,
    ) -> Result<bool> {
        let rounds = self.answers_by_gpu(samples, entities);
        if rounds.values().any(|round| round.newest_stamp.is_some()) {
            (self.has_given_up, self.due) = (false, now);
        } else if now >= self.due {
            self.due = now + self.interval.discovery();
            self.has_given_up = backend.has_given_up()?;
        }
        // A discovery falls within this time, and it finds a GPU that is only paused or detached.
        let patience = self.interval.discovery() + self.interval.lifetime(SampleRate::Fast);
        self.gpus.retain(|&id, _| {
            readable(entities, EntityKind::Gpu).any(|gpu| gpu.1.instance.id == id)
        });
        let mut has_changed = false;
        for (index, round) in rounds {
            let gpu = self.gpus.entry(entities[index].instance.id).or_default();
            let last = std::mem::replace(&mut gpu.last_round, round);
            let has_answered = round.newest_stamp.is_some_and(|new| last.newest_stamp != Some(new));
            let is_excused = has_answered || self.has_given_up;
            gpu.unanswered_since = gpu.unanswered_since.or(Some(now)).filter(|_| !is_excused);
            let fault = if round.has_missing && local.device(index).is_some_and(Device::needs_reset)
            {
                let own = samples.iter_mut().filter(|s| entities[s.entity].device == index);
                own.filter(|s| {
                    s.field != DCGM_FI_DEV_XID_ERROR && matches!(s.reading, FieldReading::Value(_))
                })
                .for_each(|sample| sample.reading = FieldReading::Missing);
                Some(GpuFault::NeedsReset)
            } else {
                let has_stopped = gpu.unanswered_since.is_some_and(|since| now - since > patience);
                has_stopped.then_some(GpuFault::StoppedAnswering)
            };
            has_changed |= std::mem::replace(&mut gpu.fault, fault) != fault;
        }
        Ok(has_changed)
    }

    /// By index in the inventory, for the GPUs that have been asked for a field that they have.
    fn answers_by_gpu(
        &self,
        samples: &[FieldSample],
        entities: &[Entity],
    ) -> BTreeMap<usize, RoundAnswers> {
        let mut rounds: BTreeMap<usize, RoundAnswers> = BTreeMap::new();
        for sample in samples {
            if entities[sample.entity].kind == EntityKind::Gpu
                && !matches!(sample.reading, FieldReading::Unsupported)
                && self.fast_fields.binary_search(&sample.field).is_ok()
            {
                let round = rounds.entry(sample.entity).or_default();
                match sample.reading {
                    FieldReading::Missing => round.has_missing = true,
                    _ => round.newest_stamp = round.newest_stamp.max(Some(sample.stamp)),
                }
            }
        }
        rounds
    }
}
