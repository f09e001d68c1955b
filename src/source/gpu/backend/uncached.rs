//! The fields that are not taken from an engine's cache, but from the driver when they are needed.
//!
//! The cache is up to an interval old, and is filled at even steps. That will not do for energy,
//! which has to be of the same moment as the busy time. Nor will it do for loads that are sampled,
//! since even steps could always meet a periodic workload in the same phase.

use super::local::LocalGpus;
use super::{Backend, FieldSample, Result};
use crate::source::gpu::devices::inventory::{Entity, readable};
use crate::source::gpu::fields::entity_kind::EntityKind;
use crate::source::gpu::fields::id::DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION;
use crate::source::gpu::fields::round::Round;
use crate::source::gpu::fields::{DcgmField, LOAD_FIELDS};
use crate::source::gpu::selection::Selection;

const ENERGY: u16 = DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION;

/// Whether a backend reads a field only in some rounds, so that a sample has to last for longer.
pub fn is_read_on_demand(backend: &dyn Backend, field: &DcgmField) -> bool {
    if backend.costs().has_cache {
        field.id == ENERGY || backend.misread_fields().contains(&field.id)
    } else {
        Round::of(field) > Round::Gauges
    }
}

/// Replaces those of a cache's samples that will not do. Energy is left out of the smaller rounds.
pub fn replace_samples(
    backend: &mut dyn Backend,
    local: &mut LocalGpus,
    selection: &Selection,
    entities: &[Entity],
    round: Round,
    are_loads_sampled: bool,
    samples: &mut Vec<FieldSample>,
) -> Result<()> {
    let mut through_engine = Vec::new();
    let mut through_nvml = Vec::new();
    if are_loads_sampled {
        through_engine.extend(LOAD_FIELDS);
    }
    if round < Round::Totals {
        samples.retain(|sample| sample.field != ENERGY);
    } else if readable(entities, EntityKind::Gpu).all(|(index, _)| local.device(index).is_some()) {
        through_nvml.push(ENERGY);
    } else {
        through_engine.push(ENERGY);
    }
    if round == Round::All {
        through_nvml.extend(backend.misread_fields());
    }
    backend.refresh(&through_engine, samples)?;
    let selected = through_nvml.iter().filter_map(|id| selection.fields.get(id).copied());
    local.read(&Vec::from_iter(selected), backend.stamp(), samples);
    Ok(())
}
