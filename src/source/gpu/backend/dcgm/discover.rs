//! Asks an engine what the node has.

use std::collections::hash_map::Entry;

use rustc_hash::FxHashMap;

use super::abi::{self, DeviceTopology, EntityPair, MigEntry, NvLinkStatus, Versioned, filled};
use super::connection::{DcgmConnection, decode, non_fatal};
use super::constants::*;
use super::ffi::{Error, ReadFrom};
use crate::metric::Value;
use crate::os::library::Len;
use crate::source::gpu::backend::{FieldReading, Result};
use crate::source::gpu::devices::inventory::{
    GpuIdentity, GpuInventory, GpuPresence, PCIE_PATHS, readable,
};
use crate::source::gpu::fields::entity_kind::EntityKind;
use crate::source::gpu::fields::id::*;
use crate::source::gpu::selection::Selection;

/// A GPU's CPUs, and for each other GPU the bits that describe the path to it.
type GpuTopology = ([u64; 8], Vec<(u32, u64)>);
/// A kind of device, its number, and the states of its links.
type LinkStates = Vec<(EntityKind, u32, Vec<u32>)>;

/// Finds an engine's entities, and remembers the answers that are costly and do not change.
#[derive(Default)]
pub struct DcgmDiscovery {
    /// The GPUs that the engine itself takes to be working.
    working: Vec<u32>,
    identities: FxHashMap<u32, GpuIdentity>,
    topologies: FxHashMap<u32, GpuTopology>,
    numbered: FxHashMap<EntityKind, Vec<u32>>,
    mig: Vec<MigEntry>,
    profiles: FxHashMap<EntityPair, String>,
}

impl DcgmDiscovery {
    pub fn discover(
        &mut self,
        connection: &mut DcgmConnection,
        selection: &Selection,
    ) -> Result<GpuInventory> {
        let mut inventory = GpuInventory::default();
        self.add_gpus(connection, &mut inventory)?;
        self.add_mig(connection, &mut inventory)?;
        for (kind, word, group) in [
            (EntityKind::Switch, "nvswitch", DCGM_FE_SWITCH),
            (EntityKind::Cpu, "socket", DCGM_FE_CPU),
            (EntityKind::Core, "cpu", DCGM_FE_CPU_CORE),
            (EntityKind::Adapter, "connectx", DCGM_FE_CONNECTX),
        ] {
            // Asking makes the engine load a module, so we only ask for what is selected.
            if selection.wants(kind)
                || kind == EntityKind::Switch && selection.wants(EntityKind::SwitchPort)
            {
                if let Entry::Vacant(entry) = self.numbered.entry(kind) {
                    entry.insert(list(connection, group)?);
                }
                for &handle in self.numbered.get(&kind).into_iter().flatten() {
                    inventory.add_numbered(kind, word, handle);
                }
            }
        }
        for (kind, handle, states) in link_states(connection)? {
            let Some(device) = inventory.find(kind, handle) else { continue };
            for (link, state) in
                (0..).zip(states).filter(|&(_, state)| state != DcgmNvLinkLinkStateNotSupported)
            {
                inventory.add_link(device, link, state);
            }
        }
        let gpus: Vec<_> =
            readable(&inventory.entities, EntityKind::Gpu).map(|(i, e)| (i, e.handle)).collect();
        for (gpu, handle) in gpus {
            self.add_topology(connection, gpu, handle, &mut inventory)?;
            if selection.wants(EntityKind::Vgpu) {
                for vgpu in vgpus(connection, handle)? {
                    inventory.add_vgpu(gpu, vgpu);
                }
            }
        }
        Ok(inventory)
    }

    pub fn mig_changed(&self, connection: &DcgmConnection) -> Result<bool> {
        Ok(!self.mig.is_empty() && hierarchy(connection)? != self.mig)
    }

    /// Whether the engine calls its GPUs working and yet has no value for any, as after an XID 119.
    pub fn are_all_silent(&self, connection: &mut DcgmConnection) -> Result<bool> {
        let mut is_any_working = false;
        for &id in &self.working {
            if gpu_status(connection, id)? != DcgmEntityStatusOk {
                continue;
            }
            if ask(connection, EntityPair { group: DCGM_FE_GPU, id }, DCGM_FI_DEV_GPU_NAME)?
                .is_some()
            {
                return Ok(false);
            }
            is_any_working = true;
        }
        Ok(is_any_working)
    }

    fn add_gpus(
        &mut self,
        connection: &mut DcgmConnection,
        inventory: &mut GpuInventory,
    ) -> Result<()> {
        let (mut ids, mut count) = ([0; abi::MAX_ENTITIES], Len::up_to(0));
        match connection.api().gpus(connection.engine, &mut ids, &mut count) {
            // NVML is not loaded: the engine may still have switches or CPUs.
            Err(Error { code: DCGM_ST_NVML_NOT_LOADED, .. }) => return Ok(()),
            outcome => outcome?,
        }
        self.working.clear();
        for &gpu in &ids[..count.get()] {
            let status = gpu_status(connection, gpu)?;
            let presence = presence(status);
            self.working.extend((status == DcgmEntityStatusOk).then_some(gpu));
            let identity = self.identities.entry(gpu).or_default();
            identity.index = gpu;
            if identity.bus_id.is_none() && presence == GpuPresence::Readable {
                let mut ask =
                    |field| ask(connection, EntityPair { group: DCGM_FE_GPU, id: gpu }, field);
                identity.minor =
                    ask(DCGM_FI_DEV_GPU_MINOR_NUMBER)?.as_ref().and_then(Value::as_u64);
                identity.uuid = text(ask(DCGM_FI_DEV_GPU_UUID)?);
                identity.model = text(ask(DCGM_FI_DEV_GPU_NAME)?);
                let no_address = (status == DcgmEntityStatusFake).then(String::new);
                identity.bus_id = text(ask(DCGM_FI_DEV_PCI_BUS_ID)?).or(no_address);
            }
            inventory.add_gpu(gpu, identity, presence);
        }
        Ok(())
    }

    fn add_mig(
        &mut self,
        connection: &mut DcgmConnection,
        inventory: &mut GpuInventory,
    ) -> Result<()> {
        let entries = hierarchy(connection)?;
        if entries != self.mig {
            self.profiles.clear();
            for entry in &entries {
                let name = ask(connection, entry.entity, DCGM_FI_DEV_GPU_NAME)?;
                let name = text(name).and_then(|name| Some(name.rsplit(' ').next()?.to_owned()));
                self.profiles.insert(entry.entity, name.unwrap_or(format!("{}g", entry.slices)));
            }
            self.mig = entries;
        }
        for entry in &self.mig {
            let (above, id) = match entry.entity.group {
                DCGM_FE_GPU_I => (EntityKind::Gpu, entry.gpu_instance),
                _ => (EntityKind::GpuInstance, entry.compute_instance),
            };
            if let (Some(parent), Some(profile)) =
                (inventory.find(above, entry.parent.id), self.profiles.get(&entry.entity))
            {
                inventory.add_mig(parent, entry.entity.id, id, profile);
            }
        }
        Ok(())
    }

    fn add_topology(
        &mut self,
        connection: &DcgmConnection,
        gpu: usize,
        handle: u32,
        inventory: &mut GpuInventory,
    ) -> Result<()> {
        if let Entry::Vacant(entry) = self.topologies.entry(handle) {
            let found = match connection.library_release >= (4, 6) {
                true => topology::<u64>(connection, handle),
                false => topology::<u32>(connection, handle),
            };
            entry.insert(found?.unwrap_or_default());
        }
        let Some((cpus, paths)) = self.topologies.get(&handle) else { return Ok(()) };
        inventory.note_cpus(gpu, cpus);
        for &(peer, bits) in paths {
            if let Some(peer) = inventory.find(EntityKind::Gpu, peer) {
                let path = PCIE_PATHS.get((bits as u8).trailing_zeros() as usize);
                inventory.add_pair(
                    gpu,
                    peer,
                    path.copied(),
                    u64::BITS - (bits >> 8).leading_zeros(),
                );
            }
        }
        Ok(())
    }
}

/// An engine that cannot say is taken to have a working GPU.
fn gpu_status(connection: &DcgmConnection, gpu: u32) -> Result<u32> {
    let mut status = 0;
    let asked = non_fatal(connection.api().gpu_status(connection.engine, gpu, &mut status))?;
    Ok(asked.map_or(DcgmEntityStatusOk, |()| status))
}

#[expect(non_upper_case_globals)]
fn presence(status: u32) -> GpuPresence {
    match status {
        // Also a model that DCGM only half supports, and one made by `dcgmCreateFakeEntities`.
        DcgmEntityStatusOk | DcgmEntityStatusUnsupported | DcgmEntityStatusFake => {
            GpuPresence::Readable
        }
        DcgmEntityStatusInaccessible => GpuPresence::Forbidden,
        DcgmEntityStatusDisabled => GpuPresence::Paused,
        DcgmEntityStatusDetached => GpuPresence::Detached,
        _ => GpuPresence::Lost,
    }
}

/// Reads a field from the driver, without a watch. One at a time, as any may fail a whole read.
pub fn ask(
    connection: &mut DcgmConnection,
    entity: EntityPair,
    field: u16,
) -> Result<Option<Value>> {
    let values =
        non_fatal(connection.latest(&[entity], &[field], ReadFrom::Driver))?.unwrap_or_default();
    Ok(match values.first().map(decode) {
        Some(FieldReading::Value(value)) => Some(value),
        _ => None,
    })
}

pub fn text(value: Option<Value>) -> Option<String> {
    match value? {
        Value::Text(text) => Some(text.to_string()),
        _ => None,
    }
}

fn list(connection: &DcgmConnection, group: u32) -> Result<Vec<u32>> {
    let (mut ids, mut count) = ([0; abi::MAX_ENTITIES], Len::FULL);
    let outcome =
        non_fatal(connection.api().entities(connection.engine, group, &mut ids, &mut count, 0))?;
    Ok(outcome.map(|()| ids[..count.get()].to_vec()).unwrap_or_default())
}

fn hierarchy(connection: &DcgmConnection) -> Result<Vec<MigEntry>> {
    let mut tree = abi::MigHierarchy::blank();
    let outcome = non_fatal(connection.api().mig_hierarchy(connection.engine, &mut tree))?;
    Ok(outcome.map(|()| filled(&tree.entries, tree.count).to_vec()).unwrap_or_default())
}

/// Reads a GPU's vGPU ids from a field of 32-bit words, which has a count and then the ids.
fn vgpus(connection: &mut DcgmConnection, gpu: u32) -> Result<Vec<u32>> {
    let entity = EntityPair { group: DCGM_FE_GPU, id: gpu };
    let values = non_fatal(connection.latest(
        &[entity],
        &[DCGM_FI_DEV_VGPU_INSTANCE_INFO],
        ReadFrom::Driver,
    ))?
    .unwrap_or_default();
    let blobs = values
        .iter()
        .filter(|value| value.status == DCGM_ST_OK && value.kind == u16::from(DCGM_FT_BINARY));
    let mut words =
        blobs.flat_map(|blob| blob.bytes.as_chunks().0).map(|word| u32::from_ne_bytes(*word));
    let count = words.next().unwrap_or(0);
    Ok(words.take(count as usize).take_while(|&id| id != 0).collect())
}

fn link_states(connection: &DcgmConnection) -> Result<LinkStates> {
    let found = match connection.library_release {
        (4, 6..) => links::<36, 256>(connection),
        (4, _) => links::<18, 256>(connection),
        _ => links::<18, 64>(connection),
    };
    Ok(found?.unwrap_or_default())
}

fn links<const G: usize, const S: usize>(connection: &DcgmConnection) -> Result<Option<LinkStates>>
where
    NvLinkStatus<G, S>: Versioned,
{
    let read = |links: &NvLinkStatus<G, S>| {
        let gpus = filled(&links.gpus, links.gpu_count).iter();
        let switches = filled(&links.switches, links.switch_count).iter();
        (gpus.map(|row| (EntityKind::Gpu, row.id, row.states.to_vec())))
            .chain(switches.map(|row| (EntityKind::Switch, row.id, row.states.to_vec())))
            .collect()
    };
    connection.ask_versioned("links", |api, room| api.links(connection.engine, room), read)
}

fn topology<Bits: Copy + Into<u64>>(
    connection: &DcgmConnection,
    gpu: u32,
) -> Result<Option<GpuTopology>>
where
    DeviceTopology<Bits>: Versioned,
{
    let read = |topology: &DeviceTopology<Bits>| {
        let paths = filled(&topology.paths, topology.count).iter();
        (topology.cpus, paths.map(|path| (path.gpu, path.bits.into())).collect())
    };
    connection.ask_versioned(
        "topology",
        |api, room| api.topology(connection.engine, gpu, room),
        read,
    )
}
