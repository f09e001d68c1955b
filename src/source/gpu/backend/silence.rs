//! Notices an engine that still answers, but has stopped reading its GPUs.

use std::time::Instant;

use super::{Backend, FieldReading, FieldSample, Result};
use crate::source::gpu::devices::inventory::Entity;
use crate::source::gpu::fields::entity_kind::EntityKind;
use crate::source::gpu::fields::{self, DcgmField, SampleRate};
use crate::source::gpu::settings::Interval;

pub struct SilenceCheck {
    interval: Interval,
    has_given_up: bool,
    /// When the backend may next be asked whether it has given up.
    due: Instant,
}

impl SilenceCheck {
    pub fn new(interval: Interval, now: Instant) -> Self {
        Self { interval, has_given_up: false, due: now }
    }

    /// Whether the engine was last found in the state of [`super::BackendError::EngineGaveUp`].
    pub fn has_given_up(&self) -> bool {
        self.has_given_up
    }

    /// Takes a round's samples, and asks the backend for the cause if no GPU has a fast field.
    pub fn inspect(
        &mut self,
        backend: &mut dyn Backend,
        samples: &[FieldSample],
        entities: &[Entity],
        now: Instant,
    ) -> Result<()> {
        let is_fresh_value = |sample: &FieldSample| {
            matches!(sample.reading, FieldReading::Value(_))
                && entities[sample.entity].kind == EntityKind::Gpu
                && !fields::is_profiling(sample.field)
                && DcgmField::with_id(sample.field).rate == SampleRate::Fast
        };
        if samples.iter().any(is_fresh_value) {
            self.has_given_up = false;
            self.due = now;
        } else if now >= self.due {
            self.due = now + self.interval.discovery();
            self.has_given_up = backend.has_given_up()?;
        }
        Ok(())
    }
}
