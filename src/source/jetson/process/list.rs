//! The processes in the driver's tables, each identified through /proc.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::tables::{self, ProcessMemory, TaskIdentity};
use crate::os::sysroot::Sysroot;
use crate::source::jetson::read::{DriverFile, DriverFiles, DriverReader};

/// The most processes, and the most threads, that are listed at once.
pub const MAX_TASKS: usize = 256;

/// What the driver says of processes. `None` is a table that could not be read.
#[derive(Clone, Default)]
pub struct ProcessTables {
    pub memory: Option<BTreeMap<u32, ProcessMemory>>,
    /// Who can run work on the GPU, with how many channels if that is known.
    pub channels: Option<BTreeMap<u32, Option<u32>>>,
    pub percent: BTreeMap<u32, f64>,
}

pub struct ProcessList {
    pub(super) tables: ProcessTables,
    pub(super) listed: BTreeMap<u32, TaskIdentity>,
    pub(super) omitted: usize,
}

/// Looks tasks up in /proc, keeping their files open while they are of interest.
pub struct TaskReader<'a> {
    sysroot: &'a Sysroot,
    files: &'a DriverFiles,
    stats: BTreeMap<u32, DriverFile>,
}

impl<'a> TaskReader<'a> {
    pub fn new(sysroot: &'a Sysroot, files: &'a DriverFiles) -> Self {
        Self { sysroot, files, stats: BTreeMap::new() }
    }

    pub fn list(&mut self, reader: &mut DriverReader, tables: ProcessTables) -> ProcessList {
        let client = |pid: &u32| tables.memory.as_ref()?.get(pid);
        let owns =
            |pid: &u32| tables.channels.as_ref().is_some_and(|table| table.contains_key(pid));
        let holders = tables.memory.iter().flat_map(BTreeMap::keys).filter(|pid| !owns(pid));
        let mut pids: Vec<u32> =
            tables.channels.iter().flat_map(BTreeMap::keys).chain(holders).copied().collect();
        pids.sort_by_key(|pid| (!owns(pid), Reverse(client(pid).map(|client| client.kib))));
        let omitted = pids.drain(pids.len().min(MAX_TASKS)..).count();

        let mut identify = |pid: u32| {
            let task = self.task(reader, pid).unwrap_or_else(|| TaskIdentity {
                command: client(&pid).map(|client| client.command.clone()).unwrap_or_default(),
                start: None,
            });
            (pid, task)
        };
        let listed: BTreeMap<_, _> = pids.into_iter().map(&mut identify).collect();
        self.retain(|pid| listed.contains_key(&pid));
        ProcessList { tables, listed, omitted }
    }

    /// Identifies a process or a thread. A task that has ended is no fault.
    pub fn task(&mut self, reader: &mut DriverReader, id: u32) -> Option<TaskIdentity> {
        let stat = self.stats.entry(id).or_insert_with(|| {
            self.files.get(self.sysroot.join(format!("/proc/{id}/stat")), "processes")
        });
        tables::parse_stat(reader.bytes(stat).ok()?)
    }

    pub fn retain(&mut self, keep: impl Fn(u32) -> bool) {
        self.stats.retain(|id, _| keep(*id));
    }
}
