//! What a node has, under names and instance ids that need no stored state.

use std::collections::BTreeMap;

use crate::ids::{free_id, stable_hash};
use crate::metric::{Instance, MetricId, Value};
use crate::os::cpulist::CpuList;
use crate::source::gpu::fields::entity_kind::EntityKind;
use crate::source::gpu::metrics;

pub const GPU_LABEL: &str = "gpu";
pub const GPU_INSTANCE_LABEL: &str = "gpu_instance";

/// The labels that every part of a GPU inherits.
const INHERITED: [&str; 3] = [GPU_LABEL, "uuid", "bus_id"];

/// The values of `hwperf.gpu.topology.path`, in the order of both DCGM and NVML.
pub const PCIE_PATHS: [&str; 6] = ["board", "switch", "switches", "host_bridge", "node", "system"];

/// Values of `hwperf.nvlink.state`, which are those of `dcgmNvLinkLinkState_t`.
pub const LINK_DISABLED: u32 = 1;
pub const LINK_DOWN: u32 = 2;
pub const LINK_UP: u32 = 3;

/// What tells one GPU from another. A backend keeps it, because a lost GPU can no longer be asked.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct GpuIdentity {
    pub index: u32,
    pub minor: Option<u64>,
    pub uuid: Option<String>,
    pub model: Option<String>,
    /// Empty for a GPU that has no PCI address, and `None` until the GPU has answered.
    pub bus_id: Option<String>,
}

/// Whether a GPU can be read. Only `Lost` is a fault.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum GpuPresence {
    Readable,
    Lost,
    Forbidden,
    Paused,
    Detached,
    Unbound,
    Integrated,
}

impl GpuPresence {
    /// What the source's reason says after the GPU's name.
    pub fn description(self) -> Option<&'static str> {
        Some(match self {
            Self::Readable => return None,
            Self::Lost => "is lost",
            Self::Forbidden => "may not be opened, as under a device cgroup",
            Self::Paused => "is paused in DCGM, as during a diagnostic",
            Self::Detached => "has been detached from DCGM",
            Self::Unbound => "is not bound to NVIDIA's driver",
            Self::Integrated => "is the Jetson's own, which is in hwperf.jetson",
        })
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Entity {
    pub kind: EntityKind,
    /// The backend's own number for the entity. A link or port has the number of its device.
    pub handle: u32,
    /// A link's or port's number, or NVML's id of a MIG GPU instance.
    pub number: u32,
    /// The index in the inventory of the entity's GPU or switch. A device has its own index here.
    pub device: usize,
    pub presence: GpuPresence,
    pub instance: Instance,
}

impl Entity {
    pub fn is_readable(&self) -> bool {
        self.presence == GpuPresence::Readable
    }

    pub fn bus_id(&self) -> Option<&str> {
        self.label("bus_id")?.as_str()
    }

    pub fn label(&self, name: &str) -> Option<&serde_json::Value> {
        self.instance.label_value(name)
    }

    /// An instance for something that belongs to this, such as `gpu0.link3`.
    pub fn part(&self, name: &str) -> Instance {
        let mut part = Instance::new(
            stable_hash(&format!("{}.{name}", self.instance.id)),
            format!("{}.{name}", self.instance.name),
        );
        let is_inherited = |name: &str| self.kind != EntityKind::Gpu || INHERITED.contains(&name);
        part.labels.extend(self.instance.labels.iter().filter(|l| is_inherited(&l.0)).cloned());
        part
    }
}

#[derive(Clone, Debug, Default)]
pub struct GpuInventory {
    pub entities: Vec<Entity>,
    /// Values that discovery itself finds, such as link states, each with its metric and instance.
    pub facts: Vec<(MetricId, u32, Value)>,
    /// For each link or port, its device's index and its state.
    links: Vec<(usize, u32)>,
}

impl GpuInventory {
    pub fn add_gpu(&mut self, handle: u32, identity: &GpuIdentity, presence: GpuPresence) -> usize {
        let is_silent = presence == GpuPresence::Readable && identity.bus_id.is_none();
        let presence = if is_silent { GpuPresence::Lost } else { presence };
        let name = format!("gpu{}", identity.index);
        let address = identity.bus_id.as_deref().and_then(PciAddress::parse);
        let id = address.map_or_else(|| stable_hash(&name), PciAddress::instance_id);
        let mut instance = Instance::new(id, name).label(GPU_LABEL, identity.index);
        let labels = [
            ("minor", identity.minor.map(Into::into)),
            ("uuid", identity.uuid.clone().map(Into::into)),
            ("model", identity.model.clone().map(Into::into)),
            ("bus_id", address.map(|address| address.to_string().into())),
        ];
        instance.labels.extend(labels.into_iter().filter_map(|(name, v)| Some((name.into(), v?))));
        let device = self.entities.len();
        self.add(Entity { kind: EntityKind::Gpu, handle, number: 0, device, presence, instance });
        device
    }

    /// Adds a switch, CPU, core or adapter, whose instance id is DCGM's own number for it.
    pub fn add_numbered(&mut self, kind: EntityKind, word: &'static str, handle: u32) -> usize {
        let instance = Instance::new(handle & i32::MAX as u32, format!("{word}{handle}"));
        let (instance, device) = (instance.label(word, handle), self.entities.len());
        self.add(Entity {
            kind,
            handle,
            number: 0,
            device,
            presence: GpuPresence::Readable,
            instance,
        })
    }

    /// Adds a MIG instance. One that is created again with another profile gets another instance
    /// id.
    pub fn add_mig(&mut self, parent: usize, handle: u32, id: u32, profile: &str) -> usize {
        let above = &self.entities[parent];
        let (kind, number, mut instance) = if above.kind == EntityKind::Gpu {
            let instance = above.part(&format!("gi{id}")).label(GPU_INSTANCE_LABEL, id);
            (EntityKind::GpuInstance, id, instance.label("profile", profile))
        } else {
            let instance = above.part(&format!("ci{id}")).label("compute_instance", id);
            (EntityKind::ComputeInstance, above.number, instance.label("compute_profile", profile))
        };
        instance.id = stable_hash(&format!("{} {profile}", instance.id));
        self.add_part(parent, kind, handle, number, instance)
    }

    pub fn add_vgpu(&mut self, gpu: usize, handle: u32) {
        let instance = self.entities[gpu].part(&format!("vgpu{handle}")).label("vgpu", handle);
        self.add_part(gpu, EntityKind::Vgpu, handle, 0, instance);
    }

    /// `state` is as in `hwperf.nvlink.state`.
    pub fn add_link(&mut self, device: usize, link: u32, state: u32) {
        let owner = &self.entities[device];
        let (kind, word, metric) = match owner.kind {
            EntityKind::Gpu => (EntityKind::Link, "link", metrics::LINK_STATE),
            _ => (EntityKind::SwitchPort, "port", metrics::PORT_STATE),
        };
        let instance = owner.part(&format!("{word}{link}")).label(word, link);
        let index = self.add_part(device, kind, owner.handle, link, instance);
        self.note(metric, index, state);
        self.links.push((device, state));
    }

    pub fn count_links(&self, device: usize, state: u32) -> usize {
        self.links.iter().filter(|&&link| link == (device, state)).count()
    }

    pub fn add_pair(&mut self, gpu: usize, peer: usize, path: Option<&str>, links: u32) {
        let (from, to) = (&self.entities[gpu], &self.entities[peer]);
        let mut instance = from.part(&to.instance.name).label("peer", to.label(GPU_LABEL).cloned());
        instance.id = stable_hash(&format!("{}-{}", from.instance.id, to.instance.id));
        let index = self.add_part(gpu, EntityKind::Pair, 0, 0, instance);
        self.note(metrics::PAIR_LINKS, index, links);
        if let Some(path) = path {
            self.note(metrics::PATH, index, path);
        }
    }

    pub fn note_cpus(&mut self, gpu: usize, mask: &[u64]) {
        if mask.iter().any(|&word| word != 0) {
            self.note(metrics::NEAR_CPUS, gpu, cpu_list(mask));
        }
    }

    /// Gives a GPU that was lost before this connection the id and labels that it had in the last
    /// one. `known` has those by handle, and is brought up to date. A GPU that has never answered
    /// gets its PCI address from `bound`, which gives those that the kernel's driver has.
    pub fn recognise_lost(
        &mut self,
        known: &mut BTreeMap<u32, Instance>,
        bound: impl Fn() -> Option<Vec<String>>,
    ) {
        for index in 0..self.entities.len() {
            let gpu = &self.entities[index];
            if gpu.kind != EntityKind::Gpu {
                continue;
            }
            let is_free = |old: &&Instance| self.entities.iter().all(|e| e.instance.id != old.id);
            if gpu.is_readable() || gpu.bus_id().is_some() {
                known.insert(gpu.handle, gpu.instance.clone());
            } else if let Some(old) = known.get(&gpu.handle).filter(is_free) {
                self.entities[index].instance = old.clone();
            } else if gpu.presence == GpuPresence::Lost
                && let Some(address) = bound().and_then(|bound| self.address_among(index, &bound))
            {
                let instance = gpu.instance.clone().label("bus_id", address.to_string());
                self.entities[index].instance = Instance { id: address.instance_id(), ..instance };
            } else {
                // Any id would be the wrong one, so it is only mentioned in the source's reason.
                self.entities[index].kind = EntityKind::System;
            }
        }
    }

    /// GPUs are numbered in the order of their addresses. That gives one's address, provided that
    /// there are as many addresses as GPUs, and that it holds for all that have answered.
    fn address_among(&self, gpu: usize, bound: &[String]) -> Option<PciAddress> {
        let mut addresses = Vec::from_iter(bound.iter().filter_map(|text| PciAddress::parse(text)));
        addresses.sort();
        let is_gpu = |entity: &&Entity| matches!(entity.kind, EntityKind::Gpu | EntityKind::System);
        let own = Vec::from_iter(self.entities.iter().filter(is_gpu).map(Entity::bus_id));
        let agrees = |(own, address): (&Option<&str>, &PciAddress)| {
            own.is_none_or(|own| PciAddress::parse(own) == Some(*address))
        };
        let is_in_order = own.len() == addresses.len() && own.iter().zip(&addresses).all(agrees);
        addresses.get(gpu).copied().filter(|_| is_in_order)
    }

    /// Records `hwperf.gpu.available` for each GPU. First `presence` may correct what the backend
    /// has found, given the GPU's PCI address.
    pub fn note_availability(&mut self, presence: impl Fn(&str, GpuPresence) -> GpuPresence) {
        for index in 0..self.entities.len() {
            let gpu = &mut self.entities[index];
            if gpu.kind != EntityKind::Gpu {
                continue;
            }
            gpu.presence = gpu.bus_id().map_or(gpu.presence, |id| presence(id, gpu.presence));
            match gpu.presence {
                GpuPresence::Readable => self.note(metrics::AVAILABLE, index, true),
                GpuPresence::Lost => self.note(metrics::AVAILABLE, index, false),
                _ => {}
            }
        }
    }

    /// The index of the entity of this kind and handle, if it can be read.
    pub fn find(&self, kind: EntityKind, handle: u32) -> Option<usize> {
        self.entities.iter().position(|e| e.kind == kind && e.handle == handle && e.is_readable())
    }

    fn note(&mut self, metric: MetricId, entity: usize, value: impl Into<Value>) {
        self.facts.push((metric, self.entities[entity].instance.id, value.into()));
    }

    fn add_part(
        &mut self,
        parent: usize,
        kind: EntityKind,
        handle: u32,
        number: u32,
        instance: Instance,
    ) -> usize {
        let device = self.entities[parent].device;
        self.add(Entity { kind, handle, number, device, presence: GpuPresence::Readable, instance })
    }

    fn add(&mut self, mut entity: Entity) -> usize {
        let peers = self.entities.iter().filter(|other| other.kind == entity.kind);
        let is_taken = |id| peers.clone().any(|other| other.instance.id == id);
        entity.instance.id = free_id(entity.instance.id, is_taken);
        self.entities.push(entity);
        self.entities.len() - 1
    }
}

/// The members of a kind that can be read, with their indexes in the inventory.
pub fn readable(entities: &[Entity], kind: EntityKind) -> impl Iterator<Item = (usize, &Entity)> {
    entities
        .iter()
        .enumerate()
        .filter(move |(_, entity)| entity.kind == kind && entity.is_readable())
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct PciAddress {
    domain: u32,
    bus: u8,
    device: u8,
    function: u8,
}

impl PciAddress {
    fn parse(text: &str) -> Option<Self> {
        let parts: Vec<_> =
            text.split([':', '.']).map(|p| u32::from_str_radix(p, 16).ok()).collect();
        let &[Some(domain), Some(bus @ ..256), Some(device @ ..32), Some(function @ ..8)] = &*parts
        else {
            return None;
        };
        Some(Self { domain, bus: bus as u8, device: device as u8, function: function as u8 })
    }

    fn instance_id(self) -> u32 {
        let slot = u16::from_be_bytes([self.bus, self.device << 3 | self.function]);
        (self.domain & 0x7fff) << 16 | u32::from(slot)
    }
}

/// Writes the address as sysfs and lspci do. NVIDIA's own form has a longer domain and capitals.
impl std::fmt::Display for PciAddress {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{:04x}:{:02x}:{:02x}.{}", self.domain, self.bus, self.device, self.function)
    }
}

fn cpu_list(mask: &[u64]) -> String {
    let is_set = |&cpu: &u32| mask[cpu as usize / 64] >> (cpu % 64) & 1 == 1;
    (0..mask.len() as u32 * 64).filter(is_set).collect::<CpuList>().to_string()
}

#[cfg(any(test, fuzzing))]
pub fn fuzz(data: &[u8]) {
    if let Some(address) = PciAddress::parse(&String::from_utf8_lossy(data)) {
        assert_eq!(PciAddress::parse(&address.to_string()), Some(address));
        assert!(address.instance_id() < 1 << 31);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ids(bus_ids: &[&str]) -> Vec<u32> {
        let mut inventory = GpuInventory::default();
        for (index, bus_id) in (0..).zip(bus_ids) {
            fuzz(bus_id.as_bytes());
            let identity =
                GpuIdentity { index, bus_id: Some(bus_id.to_string()), ..GpuIdentity::default() };
            inventory.add_gpu(index, &identity, GpuPresence::Readable);
        }
        inventory.entities.iter().map(|entity| entity.instance.id).collect()
    }

    #[test]
    fn an_id_follows_the_slot_and_not_the_order() {
        assert_eq!(ids(&["00000000:3B:00.0", "00000009:01:02.1"]), [0x3b00, 0x9_0111]);
        assert_eq!(ids(&["0009:01:02.1"]), [0x9_0111]);
    }

    #[test]
    fn odd_addresses_still_get_ids_of_their_own() {
        let found = ids(&["0000:01:00.0", "8000:01:00.0", "", "0:100:0.0"]);
        assert_eq!(found, [0x100, 0x101, stable_hash("gpu2"), stable_hash("gpu3")]);
    }

    #[test]
    fn writes_cpus_as_ranges() {
        assert_eq!(cpu_list(&[0b1011 | 1 << 63, 1]), "0-1,3,63-64");
    }
}
