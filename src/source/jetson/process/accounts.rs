//! Charges the GPU's busy time to processes. No I/O.
//!
//! Time is charged to a process only if it alone owned channels at both ends of a pass, or if
//! the context-switch trace saw it resident. All the rest is unattributed.

use std::collections::{BTreeMap, BTreeSet};

use super::list::{MAX_TASKS, ProcessList};
use super::split::{BusySplit, ContextShare};
use super::tables::TaskIdentity;
use crate::metric::{Instance, Values};
use crate::source::jetson::integrate::microseconds;
use crate::source::jetson::metrics::*;
use crate::source::jetson::pass::BoardPass;

/// USER_HZ is 100 on every architecture that a Jetson or its tests run on.
const MILLISECONDS_PER_TICK: u64 = 10;

/// Whether the context-switch trace can divide the time of a shared GPU.
#[derive(Clone, Copy, PartialEq)]
pub enum TraceCoverage {
    Off,
    /// The trace has failed, or is released to the lock's holder.
    Unavailable,
    Available,
}

#[derive(Default)]
struct ProcessAccount {
    task: TaskIdentity,
    /// Seconds of busy time as the only user.
    alone: f64,
    traced: ContextShare,
    has_owned_channels: bool,
    /// The pass in which it was last listed.
    seen: u64,
}

#[derive(Default)]
pub struct ProcessAccounts {
    /// The accounts by pid. A process that leaves the driver's tables keeps its account, so that
    /// its counters do not fall if it returns.
    accounts: BTreeMap<u32, ProcessAccount>,
    pass: u64,
    /// Who owned channels when that was last known.
    owners: Option<BTreeSet<u32>>,
    /// Busy seconds since the last pass that were not sent to the trace.
    pending: f64,
    unattributed: f64,
    listed: Vec<u32>,
    /// The list of processes has changed since [`Self::new_instances`].
    relisted: bool,
}

impl ProcessAccounts {
    pub fn add_busy_time(&mut self, seconds: f64) {
        self.pending += seconds;
    }

    pub fn is_gpu_shared(&self) -> bool {
        self.owners.as_ref().is_some_and(|owners| owners.len() > 1)
    }

    /// Charges a pass's busy time. A GPU that is off keeps the owners that it had.
    pub fn charge(&mut self, list: &ProcessList, gpu_is_off: bool, split: BusySplit) {
        self.pass += 1;
        self.unattributed += split.unattributed;
        let pending = std::mem::take(&mut self.pending);
        let reused = self.add_new(list);

        let before = self.owners.take();
        self.owners = match &list.tables.channels {
            Some(channels) => Some(channels.keys().copied().collect()),
            None if gpu_is_off => before.clone().or(Some(BTreeSet::new())),
            None => None,
        };
        let users = before.as_ref().zip(self.owners.as_ref()).map(|(a, b)| a | b);
        let sole = users.filter(|users| users.len() == 1).and_then(|users| users.first().copied());
        match sole.filter(|pid| !reused.contains(pid)).and_then(|pid| self.accounts.get_mut(&pid)) {
            Some(account) => account.alone += pending,
            None => self.unattributed += pending,
        }
        for (pid, share) in split.shares {
            match self.accounts.get_mut(&pid).filter(|_| !reused.contains(&pid)) {
                Some(account) => account.traced += share,
                None => self.unattributed += share.busy,
            }
        }
        self.forget(list);
    }

    /// Opens accounts for newcomers, and gives the pids that now belong to another process.
    fn add_new(&mut self, list: &ProcessList) -> Vec<u32> {
        let mut reused = Vec::new();
        for (&pid, task) in &list.listed {
            let fresh = || ProcessAccount { task: task.clone(), ..ProcessAccount::default() };
            let account = self.accounts.entry(pid).or_insert_with(fresh);
            if !account.task.is_same_as(task) {
                *account = fresh();
                reused.push(pid);
            } else if account.task.command.is_empty() && !task.command.is_empty() {
                account.task.command.clone_from(&task.command);
                self.relisted = true;
            }
            account.task.start = account.task.start.or(task.start);
            account.seen = self.pass;
            account.has_owned_channels |=
                list.tables.channels.as_ref().is_some_and(|table| table.contains_key(&pid));
        }
        if !reused.is_empty() || !self.listed.iter().eq(list.listed.keys()) {
            self.listed = list.listed.keys().copied().collect();
            self.relisted = true;
        }
        reused
    }

    fn forget(&mut self, list: &ProcessList) {
        // Without a start time, only an unbroken presence shows that it is the same process.
        let tables_were_read = list.tables.memory.is_some();
        self.accounts.retain(|_, account| {
            account.seen == self.pass
                || account.has_owned_channels && (account.task.start.is_some() || !tables_were_read)
        });
        while self.accounts.len() > 2 * MAX_TASKS {
            let oldest = self.accounts.iter().min_by_key(|(_, account)| account.seen);
            let Some((&pid, _)) = oldest else { break };
            self.accounts.remove(&pid);
        }
    }

    pub fn serve(
        &self,
        list: &ProcessList,
        busy_is_known: bool,
        coverage: TraceCoverage,
        out: &mut BoardPass,
    ) {
        let tables = &list.tables;
        let is_followed = busy_is_known && self.owners.is_some();
        for (pid, account) in self.listed() {
            let memory = tables.memory.as_ref().and_then(|table| table.get(&pid));
            let channels =
                tables.channels.as_ref().and_then(|table| *table.get(&pid).unwrap_or(&Some(0)));
            let start =
                account.task.start.and_then(|start| start.checked_mul(MILLISECONDS_PER_TICK));
            out.put(PROC_MEMORY, pid, memory.map(|client| client.kib));
            out.put(PROC_CHANNELS, pid, channels);
            out.put(PROC_LOAD, pid, tables.percent.get(&pid).copied());
            out.put(PROC_START_TIME, pid, start);
            if !is_followed || !account.has_owned_channels {
                continue;
            }
            let shares = self.is_gpu_shared() && channels != Some(0);
            out.put(PROC_BUSY_TIME, pid, (!shares).then(|| microseconds(account.alone)));
            if coverage == TraceCoverage::Available
                || coverage == TraceCoverage::Unavailable && !shares
            {
                let traced = account.traced;
                out.put(PROC_BUSY_ESTIMATE, pid, Some(microseconds(account.alone + traced.busy)));
                out.put(PROC_RESIDENT_TIME, pid, Some(microseconds(traced.resident)));
                out.put(PROC_SWITCHES, pid, Some(traced.switches));
            }
        }
        let has_tables = tables.memory.is_some() || tables.channels.is_some();
        out.put(PROC_OMITTED, Values::SINGULAR, has_tables.then_some(list.omitted as u64));
        let unattributed = busy_is_known.then(|| microseconds(self.unattributed));
        out.put(PROC_UNATTRIBUTED, Values::SINGULAR, unattributed);
    }

    /// The listed processes, if they are not those of the last call.
    pub fn new_instances(&mut self) -> Option<Vec<Instance>> {
        let instance =
            |(pid, account): (_, &ProcessAccount)| account.task.instance(pid).label("pid", pid);
        std::mem::take(&mut self.relisted).then(|| self.listed().map(instance).collect())
    }

    fn listed(&self) -> impl Iterator<Item = (u32, &ProcessAccount)> {
        self.listed.iter().filter_map(|pid| Some((*pid, self.accounts.get(pid)?)))
    }
}

#[cfg(test)]
mod tests {
    use super::super::ProcessTables;
    use super::*;

    /// A pass with one busy second, after which these (pid, start time) own channels.
    fn pass(accounts: &mut ProcessAccounts, owners: &[(u32, u64)]) {
        let task =
            |&(pid, start)| (pid, TaskIdentity { command: "app".into(), start: Some(start) });
        let channels = Some(owners.iter().map(|(pid, _)| (*pid, Some(1))).collect());
        let tables = ProcessTables { channels, ..ProcessTables::default() };
        let list = ProcessList { tables, listed: owners.iter().map(task).collect(), omitted: 0 };
        accounts.add_busy_time(1.0);
        accounts.charge(&list, false, BusySplit::default());
    }

    #[test]
    fn charges_only_passes_with_one_owner_at_both_ends() {
        let mut accounts = ProcessAccounts::default();
        let (a, b) = ((1, 10), (2, 20));
        for owners in [&[a][..], &[a], &[a], &[a, b], &[a, b], &[b], &[b], &[a], &[a]] {
            pass(&mut accounts, owners);
        }
        let alone = [1, 2].map(|pid| accounts.accounts[&pid].alone);
        assert_eq!((alone, accounts.unattributed), ([3.0, 1.0], 5.0));
    }

    #[test]
    fn a_reused_pid_inherits_nothing() {
        let mut accounts = ProcessAccounts::default();
        for start in [10, 10, 10, 99] {
            pass(&mut accounts, &[(1, start)]);
        }
        assert_eq!((accounts.accounts[&1].alone, accounts.unattributed), (0.0, 2.0));
    }

    #[test]
    fn keeps_a_bounded_number_of_accounts() {
        let mut accounts = ProcessAccounts::default();
        (1..2000).for_each(|pid| pass(&mut accounts, &[(pid, 1)]));
        assert_eq!(accounts.accounts.len(), 2 * MAX_TASKS);
        assert!(accounts.accounts.contains_key(&1999));
    }
}
