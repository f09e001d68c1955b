//! DCGM's health checks.

use std::time::Duration;

use super::abi::{self, EntityPair, HealthResponse, Versioned, filled};
use super::connection::{DcgmConnection, non_fatal};
use super::constants::{DCGM_FE_NONE, DCGM_HEALTH_RESULT_WARN};
use super::ffi;
use super::subsystems;
use super::watches::WatchSet;
use crate::os::library::c_text;
use crate::source::gpu::backend::{Incident, Result};
use crate::source::gpu::devices::inventory::Entity;
use crate::source::gpu::fields::SampleRate;
use crate::source::gpu::fields::entity_kind::EntityKind;
use crate::source::gpu::settings::Interval;

/// For how long the engine keeps the checks' samples. The checks compare values a minute apart.
const HISTORY: Duration = Duration::from_secs(120);

/// Starts the health checks. Gives the group that they cover, or `None` if there is no device.
pub fn watch(
    connection: &DcgmConnection,
    watch_set: &mut WatchSet,
    entities: &[Entity],
    interval: Interval,
) -> Result<ffi::Result<Option<usize>>> {
    let devices = entities
        .iter()
        .filter(|e| matches!(e.kind, EntityKind::Gpu | EntityKind::Switch) && e.is_readable());
    let devices: Vec<EntityPair> = devices.filter_map(|device| connection.pair(device)).collect();
    let Some(&group) = watch_set.group(connection, &devices)?.first() else {
        return Ok(Ok(None));
    };
    let mut params = abi::HealthParams::blank();
    (params.group, params.systems) = (group, subsystems::watched_bits());
    params.period_us = interval.slow().as_micros() as i64;
    params.keep_seconds = HISTORY.max(interval.lifetime(SampleRate::Slow)).as_secs_f64();
    non_fatal(connection.api().set_health(connection.engine, &mut params).map(|()| Some(group)))
}

pub fn check(
    connection: &DcgmConnection,
    group: usize,
    entities: &[Entity],
) -> Result<Option<Vec<Incident>>> {
    match connection.library_release {
        (3, _) => check_with_room_for::<64>(connection, group, entities),
        _ => check_with_room_for::<1024>(connection, group, entities),
    }
}

fn check_with_room_for<const N: usize>(
    connection: &DcgmConnection,
    group: usize,
    entities: &[Entity],
) -> Result<Option<Vec<Incident>>>
where
    HealthResponse<N>: Versioned,
{
    let read = |answer: &HealthResponse<N>| {
        let incidents = filled(&answer.incidents, answer.count).iter().filter_map(|incident| {
            let entity = match incident.entity.group {
                DCGM_FE_NONE => None,
                _ => Some(connection.place(incident.entity, entities)?),
            };
            Some(Incident {
                entity,
                system: incident.system,
                severity: incident.result / DCGM_HEALTH_RESULT_WARN,
                code: incident.code,
                message: c_text(&incident.message),
            })
        });
        incidents.collect()
    };
    let call = |api: &ffi::Api, room: &mut _| api.check_health(connection.engine, group, room);
    connection.ask_versioned("health", call, read)
}
