//! This node's GPUs in NVML, which has what no engine gives: the ring of loads, and processes.

use rustc_hash::FxHashMap;

use super::FieldSample;
use super::nvml::{DeviceBatch, FieldNumbering};
use crate::source::gpu::devices::inventory::{Entity, GpuPresence, readable};
use crate::source::gpu::fields::DcgmField;
use crate::source::gpu::fields::entity_kind::EntityKind;
use crate::source::nvml::{Device, Nvml, fill};

const DETACHED: &str = "the engine has let go of the driver";

/// The UUID by which CUDA and Slurm know a MIG device, and the GPU instance that the device is in.
#[derive(Clone)]
pub struct MigIdentity {
    pub uuid: String,
    /// The instance id of the board.
    pub gpu: u32,
    pub gpu_instance: u32,
}

pub struct LocalGpus {
    /// This node's NVML, or why it is not open.
    nvml: Result<Nvml, String>,
    /// NVML's device for each GPU, by the GPU's index in the inventory.
    devices: FxHashMap<usize, Device>,
    numbering: Option<FieldNumbering>,
}

impl LocalGpus {
    pub fn new(nvml: Result<Nvml, String>) -> Self {
        Self { nvml, devices: FxHashMap::default(), numbering: None }
    }

    /// Pairs the engine's GPUs with NVML's. An engine detaches so that the driver can be unloaded,
    /// which we must then not keep open.
    pub fn pair(&mut self, entities: &[Entity]) {
        if entities.iter().any(|entity| entity.presence == GpuPresence::Detached) {
            self.nvml = Err(DETACHED.into());
        }
        let paired = all_devices(&self.nvml).filter_map(|device| {
            let uuid = device.uuid().ok()?.into();
            let mut gpus = readable(entities, EntityKind::Gpu);
            Some((gpus.find(|(_, gpu)| gpu.label("uuid") == Some(&uuid))?.0, device))
        });
        self.devices = paired.collect();
    }

    pub fn device(&self, entity: usize) -> Option<&Device> {
        self.devices.get(&entity)
    }

    /// The GPUs that can be read through NVML, each with its index in the inventory.
    pub fn paired<'a>(
        &'a self,
        entities: &'a [Entity],
    ) -> impl Iterator<Item = (usize, &'a Entity, &'a Device)> {
        readable(entities, EntityKind::Gpu)
            .filter_map(|(index, gpu)| Some((index, gpu, self.device(index)?)))
    }

    pub fn mig_identities(&self, entities: &[Entity]) -> Vec<MigIdentity> {
        let mut identities = Vec::new();
        for (index, gpu, board) in self.paired(entities) {
            if !readable(entities, EntityKind::GpuInstance).any(|(_, mig)| mig.device == index) {
                continue;
            }
            let api = board.api();
            let capacity = fill(|count| api.mig_capacity(board.handle, count)).unwrap_or(0);
            identities.extend((0..capacity).filter_map(|position| {
                let device = board.mig_device(position).ok()?;
                let gpu_instance = fill(|id| api.gpu_instance(device.handle, id)).ok()?;
                Some(MigIdentity { uuid: device.uuid().ok()?, gpu: gpu.instance.id, gpu_instance })
            }));
        }
        identities
    }

    /// Why NVML is not open, if so.
    pub fn obstacle(&self) -> Option<&str> {
        self.nvml.as_ref().err().map(String::as_str)
    }

    pub fn has_working_gpu(&self) -> bool {
        all_devices(&self.nvml).any(|device| device.name().is_ok())
    }

    /// Appends the fields of each paired GPU, in place of any samples that there are of them.
    pub fn read(&mut self, fields: &[DcgmField], stamp: i64, samples: &mut Vec<FieldSample>) {
        let Ok(nvml) = &self.nvml else { return };
        let numbering = *self.numbering.get_or_insert_with(|| FieldNumbering::probe(nvml));
        for (&entity, device) in &self.devices {
            samples
                .retain(|s| s.entity != entity || fields.iter().all(|field| field.id != s.field));
            let batch = DeviceBatch::new(device, numbering, fields.iter());
            samples.extend(fields.iter().map(|field| FieldSample {
                entity,
                field: field.id,
                stamp,
                reading: batch.read(field).into(),
            }));
        }
    }
}

fn all_devices(nvml: &Result<Nvml, String>) -> impl Iterator<Item = Device> {
    nvml.iter().flat_map(Nvml::devices)
}
