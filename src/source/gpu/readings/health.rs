//! Health incidents, as a state for each GPU, and a state and a message for each subsystem.

use std::time::Instant;

use crate::ids::free_id;
use crate::metric::Instance;
use crate::source::gpu::backend::dcgm::constants::DCGM_FR_CLOCKS_EVENT_POWER;
use crate::source::gpu::backend::dcgm::subsystems::subsystems;
use crate::source::gpu::backend::{FAILURE, Incident};
use crate::source::gpu::devices::inventory::{Entity, GpuPresence};
use crate::source::gpu::fields::entity_kind::EntityKind;
use crate::source::gpu::metrics;
use crate::source::snapshot::Snapshot;
use crate::text::printable;

/// Only DCGM checks every subsystem, so the others' incidents are not served `by_subsystem`.
pub fn publish(
    incidents: &[Incident],
    by_subsystem: bool,
    entities: &[Entity],
    expires: Instant,
    snapshot: &mut Snapshot,
) {
    let expires = Some(expires);
    let mut instances: Vec<Instance> = Vec::new();
    for (index, device) in entities.iter().enumerate() {
        let systems = if by_subsystem { subsystems(device.kind) } else { &[] };
        let is_lost = device.presence == GpuPresence::Lost;
        let is_checked = is_lost || device.is_readable();
        let lost = is_lost
            .then(|| Incident::of_gpu(index, FAILURE, "The GPU no longer answers the driver."));
        let own = incidents.iter().chain(&lost).filter(|incident| match incident.entity {
            Some(entity) => entities[entity].device == index,
            None => device.kind == EntityKind::Gpu,
        });
        let slot = |incident: &Incident| systems.iter().position(|s| s.1 == incident.system);
        for (position, (name, _)) in systems.iter().enumerate() {
            let mut instance = device.part(name).label("subsystem", *name);
            instance.id = free_id(instance.id, |id| instances.iter().any(|other| other.id == id));
            let here = own.clone().filter(|incident| slot(incident).unwrap_or(0) == position);
            let worst = here.max_by_key(|incident| incident.severity);
            if is_checked && (worst.is_some() || !is_lost) {
                let (state, code, message) =
                    worst.map_or((0, 0, ""), |worst| (worst.severity, worst.code, &worst.message));
                snapshot.put(metrics::HEALTH_STATE, instance.id, state, expires);
                snapshot.put(metrics::HEALTH_CODE, instance.id, code, expires);
                snapshot.put(metrics::HEALTH_MESSAGE, instance.id, &*printable(message), expires);
            }
            instances.push(instance);
        }
        if device.kind == EntityKind::Gpu && is_checked {
            // DCGM warns of any time at the power limit, which is where a busy GPU should be.
            let faults = own.filter(|incident| incident.code != DCGM_FR_CLOCKS_EVENT_POWER);
            let overall = faults.map(|incident| incident.severity).max().unwrap_or(0);
            snapshot.put(metrics::HEALTH, device.instance.id, overall, expires);
        }
    }
    snapshot.set_instances(metrics::SUBSYSTEMS, instances);
}
