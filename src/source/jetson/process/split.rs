//! What the context-switch trace has found out about each process.

use std::collections::BTreeMap;

use super::list::MAX_TASKS;

/// Stands for a context that the driver no longer knows, and for no context at all.
pub const NO_PROCESS: u32 = 0;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ContextShare {
    /// The seconds for which the process was resident on the GPU, as measured.
    pub resident: f64,
    /// The process's share of the GPU's busy seconds, as estimated from its residency.
    pub busy: f64,
    pub switches: u64,
}

impl std::ops::AddAssign for ContextShare {
    fn add_assign(&mut self, other: Self) {
        self.resident += other.resident;
        self.busy += other.busy;
        self.switches += other.switches;
    }
}

/// Busy time, divided by pid.
#[derive(Debug, Default)]
pub struct BusySplit {
    pub shares: BTreeMap<u32, ContextShare>,
    pub unattributed: f64,
}

impl BusySplit {
    pub fn add(&mut self, pid: u32, share: ContextShare) {
        let has_room = self.shares.len() < MAX_TASKS || self.shares.contains_key(&pid);
        if pid != NO_PROCESS && has_room {
            *self.shares.entry(pid).or_default() += share;
        } else {
            self.unattributed += share.busy;
        }
    }

    pub fn merge(&mut self, other: Self) {
        self.unattributed += other.unattributed;
        for (pid, share) in other.shares {
            self.add(pid, share);
        }
    }
}
