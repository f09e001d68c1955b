//! Notices when profiling has stopped, or reads zero on a busy GPU. DCGM reports neither.

use std::time::{Duration, Instant};

use crate::source::gpu::backend::{FieldReading, FieldSample};
use crate::source::gpu::devices::inventory::Entity;
use crate::source::gpu::fields;
use crate::source::gpu::fields::id::*;

/// With kernels running for this share of the time, the compute engine cannot have been idle.
const CLEARLY_BUSY_PERCENT: f64 = 50.0;
/// Utilisation counts copies too, which leave the compute engine idle.
const COPYING_BYTES_PER_SECOND: f64 = 1e9;
const TRAFFIC: [u16; 4] = [
    DCGM_FI_PROF_PCIE_TX_BYTES,
    DCGM_FI_PROF_PCIE_RX_BYTES,
    DCGM_FI_PROF_NVLINK_TX_BYTES,
    DCGM_FI_PROF_NVLINK_RX_BYTES,
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ProfilingState {
    Fine,
    /// This GPU's samples have stopped or are wrong. Restarting the watch may fix it.
    Stalled(usize),
    /// Every GPU's samples are blank, as they are after `dcgmi profile --pause`.
    PausedByOthers,
}

struct ProfiledGpu {
    gpu: usize,
    stamp: i64,
    /// When the GPU last gave a new sample that its utilisation did not contradict.
    last_sample: Instant,
    /// When the GPU last gave a new sample that had a value.
    last_value: Instant,
    has_delivered: bool,
    is_blank: bool,
}

pub struct StallDetector(Vec<ProfiledGpu>);

impl StallDetector {
    pub fn new(gpus: &[usize], now: Instant) -> Self {
        Self(
            gpus.iter()
                .map(|&gpu| ProfiledGpu {
                    gpu,
                    stamp: 0,
                    last_sample: now,
                    last_value: now,
                    has_delivered: false,
                    is_blank: false,
                })
                .collect(),
        )
    }

    /// Blanks the profiling samples that the GPU's utilisation contradicts.
    pub fn inspect(&mut self, samples: &mut [FieldSample], entities: &[Entity], now: Instant) {
        for profiled in &mut self.0 {
            let number = |field| match &samples
                .iter()
                .find(|s| s.entity == profiled.gpu && s.field == field)?
                .reading
            {
                FieldReading::Value(value) => value.as_f64(),
                _ => None,
            };
            let is_wrong = number(DCGM_FI_PROF_GR_ENGINE_UTIL_RATIO) == Some(0.0)
                && number(DCGM_FI_DEV_GPU_UTIL_RATIO) >= Some(CLEARLY_BUSY_PERCENT)
                && TRAFFIC.into_iter().all(|field| number(field) < Some(COPYING_BYTES_PER_SECOND));
            let last = profiled.stamp;
            for sample in samples.iter_mut().filter(|sample| {
                fields::is_profiling(sample.field) && entities[sample.entity].device == profiled.gpu
            }) {
                if is_wrong {
                    sample.reading = FieldReading::Missing;
                } else if sample.stamp > last {
                    (profiled.stamp, profiled.last_sample) =
                        (profiled.stamp.max(sample.stamp), now);
                    if sample.reading != FieldReading::Missing {
                        (profiled.last_value, profiled.has_delivered) = (now, true);
                    }
                }
            }
            if profiled.stamp > last {
                profiled.is_blank = profiled.last_value != now;
            }
        }
    }

    /// Whether every GPU has delivered a value since the watch began.
    pub fn has_values(&self) -> bool {
        self.0.iter().all(|profiled| profiled.has_delivered)
    }

    pub fn state(&self, limit: Duration, now: Instant) -> ProfilingState {
        // The first samples of a watch are always blank.
        let is_paused = |profiled: &ProfiledGpu| {
            profiled.is_blank && (profiled.has_delivered || now - profiled.last_value > limit)
        };
        if let Some(stalled) = self.0.iter().find(|profiled| now - profiled.last_sample > limit) {
            ProfilingState::Stalled(stalled.gpu)
        } else if !self.0.is_empty() && self.0.iter().all(is_paused) {
            ProfilingState::PausedByOthers
        } else {
            ProfilingState::Fine
        }
    }
}
