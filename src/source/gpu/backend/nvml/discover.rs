//! Asks NVML what the node has.

use super::calls;
use crate::source::gpu::devices::inventory::{
    GpuIdentity, GpuInventory, GpuPresence, LINK_DISABLED, LINK_DOWN, LINK_UP, PCIE_PATHS,
};
use crate::source::gpu::fields::entity_kind::EntityKind;
use crate::source::nvml::constants::*;
use crate::source::nvml::{Device, Nvml, Result, ffi, fill};

/// The difference between one `nvmlGpuTopologyLevel_t` and the next.
const LEVEL_STEP: u32 = NVML_TOPOLOGY_SINGLE - NVML_TOPOLOGY_INTERNAL;

/// A GPU's handle is its index in `gpus`, and a MIG instance's its index in `mig`.
#[derive(Default)]
pub struct NvmlDiscovery {
    pub gpus: Vec<NvmlGpu>,
    pub mig: Vec<MigDevice>,
}

pub struct NvmlGpu {
    /// `None` while it does not answer.
    pub device: Option<Device>,
    /// The handle by which NVML's events name the GPU. It is kept when the GPU is lost.
    pub last_handle: ffi::NvmlHandle,
    identity: GpuIdentity,
    is_forbidden: bool,
}

pub struct MigDevice {
    pub device: Device,
    gpu: usize,
    gpu_instance: u32,
    compute_instance: u32,
    name: String,
}

/// Where an active link leads: to a switch, or to the GPU with this bus id.
type LinkRemote = Option<String>;

impl NvmlDiscovery {
    pub fn discover(&mut self, nvml: &Nvml) -> Result<GpuInventory> {
        self.find_gpus(nvml)?;
        self.mig = self.find_mig();
        let mut inventory = GpuInventory::default();
        for (handle, gpu) in (0..).zip(&self.gpus) {
            let presence = match gpu.device {
                Some(_) => GpuPresence::Readable,
                None if gpu.is_forbidden => GpuPresence::Forbidden,
                None => GpuPresence::Lost,
            };
            inventory.add_gpu(handle, &gpu.identity, presence);
        }
        self.add_mig(&mut inventory);
        let remotes: Vec<_> =
            self.working().map(|(gpu, device)| add_links(gpu, device, &mut inventory)).collect();
        for ((gpu, device), own) in self.working().zip(&remotes) {
            inventory.note_cpus(gpu, &calls::cpu_mask(device).unwrap_or_default());
            for ((peer, other), theirs) in
                self.working().zip(&remotes).filter(|((peer, _), _)| *peer != gpu)
            {
                let count = |remotes: &[LinkRemote], end: &LinkRemote| {
                    remotes.iter().filter(|r| *r == end).count()
                };
                let bus_id = &self.gpus[peer].identity.bus_id;
                let direct = if bus_id.is_some() { count(own, bus_id) } else { 0 };
                let links = direct + count(own, &None).min(count(theirs, &None));
                let level = fill(|level| device.api().ancestor(device.handle, other.handle, level));
                let path =
                    level.ok().and_then(|level| PCIE_PATHS.get((level / LEVEL_STEP) as usize));
                inventory.add_pair(gpu, peer, path.copied(), links as u32);
            }
        }
        Ok(inventory)
    }

    pub fn mig_changed(&self) -> bool {
        !self.mig.is_empty()
            && !self.find_mig().iter().map(MigDevice::key).eq(self.mig.iter().map(MigDevice::key))
    }

    fn working(&self) -> impl Iterator<Item = (usize, &Device)> {
        let known = self.gpus.iter().enumerate().filter(|(_, gpu)| gpu.identity.bus_id.is_some());
        known.filter_map(|(index, gpu)| Some((index, gpu.device.as_ref()?)))
    }

    /// Brings `gpus` up to date. A GPU keeps its number even if NVML's indexes shift, as they may
    /// when another GPU is lost.
    fn find_gpus(&mut self, nvml: &Nvml) -> Result<()> {
        self.gpus.iter_mut().for_each(|gpu| (gpu.device, gpu.is_forbidden) = (None, false));
        let is_first = self.gpus.is_empty();
        for index in 0..nvml.device_count()? {
            let found = nvml.device(index).and_then(|device| match device.uuid() {
                Err(error) if !error.is_unsupported() => Err(error),
                uuid => Ok((device, uuid.ok())),
            });
            let next = self.gpus.len() as u32;
            let is_forbidden = found.as_ref().is_err_and(|error| error.is_forbidden());
            let Ok((device, uuid)) = found else {
                let unknown = NvmlGpu {
                    device: None,
                    last_handle: Default::default(),
                    identity: GpuIdentity { index: next, ..GpuIdentity::default() },
                    is_forbidden,
                };
                self.gpus.extend(is_first.then_some(unknown));
                if let Some(gpu) = self.gpus.get_mut(index as usize) {
                    gpu.is_forbidden = is_forbidden;
                }
                continue;
            };
            let same = self.gpus.iter().position(|gpu| uuid.is_some() && gpu.identity.uuid == uuid);
            let unnamed = self.gpus.get(index as usize).filter(|gpu| gpu.identity.uuid.is_none());
            match same.or(unnamed.map(|_| index as usize)).map(|known| &mut self.gpus[known]) {
                Some(gpu) if gpu.identity.bus_id.is_some() => {
                    (gpu.last_handle, gpu.device) = (device.handle, Some(device))
                }
                Some(gpu) => *gpu = identify(device, gpu.identity.index),
                None => self.gpus.push(identify(device, next)),
            }
        }
        Ok(())
    }

    fn find_mig(&self) -> Vec<MigDevice> {
        let mut found = Vec::new();
        for (gpu, parent) in self.working() {
            let api = parent.api();
            if !is_in_mig_mode(parent) {
                continue;
            }
            let capacity = fill(|count| api.mig_capacity(parent.handle, count)).unwrap_or(0);
            found.extend((0..capacity).filter_map(|index| {
                let device = parent.mig_device(index).ok()?;
                let gpu_instance = fill(|id| api.gpu_instance(device.handle, id)).ok()?;
                let compute_instance = fill(|id| api.compute_instance(device.handle, id)).ok()?;
                Some(MigDevice {
                    name: device.name().ok()?,
                    device,
                    gpu,
                    gpu_instance,
                    compute_instance,
                })
            }));
        }
        found
    }

    fn add_mig(&self, inventory: &mut GpuInventory) {
        for (handle, mig) in (0..).zip(&self.mig) {
            // The name ends in "3g.40gb", or in "1c.3g.40gb" for a part of a GPU instance.
            let profile = mig.name.rsplit(' ').next().unwrap_or_default();
            let whole = profile.split_once("c.").map_or(profile, |(_, whole)| whole);
            let known = inventory.entities.iter().position(|entity| {
                (entity.kind, entity.device, entity.number)
                    == (EntityKind::GpuInstance, mig.gpu, mig.gpu_instance)
            });
            let parent = known
                .unwrap_or_else(|| inventory.add_mig(mig.gpu, handle, mig.gpu_instance, whole));
            inventory.add_mig(parent, handle, mig.compute_instance, profile);
        }
    }
}

impl MigDevice {
    fn key(&self) -> (usize, u32, u32, &str) {
        (self.gpu, self.gpu_instance, self.compute_instance, &self.name)
    }
}

fn identify(device: Device, index: u32) -> NvmlGpu {
    let identity = GpuIdentity {
        index,
        minor: fill::<u32>(|minor| device.api().minor(device.handle, minor)).ok().map(u64::from),
        uuid: device.uuid().ok(),
        model: device.name().ok(),
        bus_id: match fill(|info| device.api().pci(device.handle, info)) {
            Ok(info) => Some(calls::bus_id(&info)),
            Err(error) => error.is_unsupported().then(String::new),
        },
    };
    NvmlGpu { last_handle: device.handle, device: Some(device), identity, is_forbidden: false }
}

fn is_in_mig_mode(gpu: &Device) -> bool {
    fill(|mode| gpu.api().mig_mode(gpu.handle, mode, &mut 0)) == Ok(NVML_DEVICE_MIG_ENABLE)
}

fn add_links(gpu: usize, device: &Device, inventory: &mut GpuInventory) -> Vec<LinkRemote> {
    let (api, handle) = (device.api(), device.handle);
    let mut remotes = Vec::new();
    // MIG switches the links off, and NVML then says that they are down.
    let inactive = if is_in_mig_mode(device) { LINK_DISABLED } else { LINK_DOWN };
    for link in 0..NVML_NVLINK_MAX_LINKS {
        let Ok(is_active) = fill::<u32>(|state| api.link_state(handle, link, state)) else {
            continue;
        };
        inventory.add_link(gpu, link, if is_active != 0 { LINK_UP } else { inactive });
        if is_active == 0 {
            continue;
        }
        if fill(|kind| api.link_remote_kind(handle, link, kind))
            == Ok(NVML_NVLINK_DEVICE_TYPE_SWITCH)
        {
            remotes.push(None);
        } else if let Ok(info) = fill(|info| api.link_remote(handle, link, info)) {
            remotes.push(Some(calls::bus_id(&info)));
        }
    }
    remotes
}
