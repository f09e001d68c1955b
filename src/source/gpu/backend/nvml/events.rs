//! XIDs from NVML's events.

use super::discover::NvmlDiscovery;
use crate::source::gpu::backend::{FELL_OFF_BUS, GSP_TIMEOUT, Xid, stamp_now};
use crate::source::gpu::devices::inventory::Entity;
use crate::source::gpu::fields::entity_kind::EntityKind;
use crate::source::nvml::constants::*;
use crate::source::nvml::{Device, Nvml, ffi, fill};

/// A round takes no more events than this, so that a storm of errors cannot delay a hand-over.
const MOST_EVENTS_AT_ONCE: usize = 1024;
const XID: u64 = nvmlEventTypeXidCriticalError;
/// Drivers from 570 on raise this event for XIDs 79 and 119. It is the only event for 119.
const UNAVAILABLE: u64 = nvmlEventTypeGpuUnavailableError;
/// Those drivers raise this one when they ask for a reset or a reboot, which they log as an XID.
const RECOVERY: u64 = nvmlEventTypeGpuRecoveryAction;
const RECOVERY_ACTION_CHANGED: u64 = 154;

pub struct XidEvents {
    nvml: Nvml,
    set: ffi::NvmlHandle,
    subscribed: Vec<ffi::NvmlHandle>,
}

impl XidEvents {
    pub fn new(nvml: &Nvml) -> Option<Self> {
        let set = fill(|set| nvml.api().new_event_set(set)).ok()?;
        Some(Self { nvml: nvml.clone(), set, subscribed: Vec::new() })
    }

    pub fn subscribe(&mut self, gpu: &Device) {
        let subscribe = |kinds| gpu.api().subscribe(gpu.handle, kinds, self.set).is_ok();
        if !self.subscribed.contains(&gpu.handle)
            && [XID | UNAVAILABLE | RECOVERY, XID | UNAVAILABLE, XID].into_iter().any(subscribe)
        {
            self.subscribed.push(gpu.handle);
        }
    }

    /// `None` if no GPU sends events.
    pub fn take(&self, devices: &NvmlDiscovery, entities: &[Entity]) -> Option<Vec<Xid>> {
        self.subscribed.first()?;
        let next = || fill(|event| self.nvml.api().next_event(self.set, event, 0)).ok();
        let events = std::iter::from_fn(next).take(MOST_EVENTS_AT_ONCE);
        let xids = events
            .filter(|event| event.kind & (XID | UNAVAILABLE | RECOVERY) != 0)
            .filter_map(|event| {
                let entity = entities.iter().position(|gpu| {
                    gpu.kind == EntityKind::Gpu
                        && devices.gpus[gpu.handle as usize].last_handle == event.device
                })?;
                let is_inferred = event.kind == UNAVAILABLE && event.data == 0;
                let code = match devices.gpus[entities[entity].handle as usize].device.as_ref() {
                    _ if event.kind == RECOVERY => RECOVERY_ACTION_CHANGED,
                    _ if !is_inferred => event.data,
                    Some(device) if !device.uuid().is_err_and(|error| error.is_lost()) => {
                        GSP_TIMEOUT
                    }
                    _ => FELL_OFF_BUS,
                };
                Some(Xid { entity, code, stamp: stamp_now(), is_inferred })
            });
        Some(xids.collect())
    }
}

impl Drop for XidEvents {
    fn drop(&mut self) {
        let _ = self.nvml.api().free_event_set(self.set);
    }
}
