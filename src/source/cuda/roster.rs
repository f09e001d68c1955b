//! The traced processes that are listed, running or lately ended, within each user's quota.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use rustc_hash::{FxHashMap, FxHashSet};

use super::job::{JobSource, ProcessJob};
use super::metrics::PROCESSES;
use super::process::{Liveness, ProgramId, TracedProcess};
use super::table::{FILE_BYTES, SharedTable};
use crate::ids::{free_id, stable_hash};
use crate::metric::{Indom, Instance, MetricId, Values};

#[derive(Clone, Copy)]
pub struct Quota {
    pub for_user: usize,
    pub for_all: usize,
}

pub const PROCESS_QUOTA: Quota = Quota { for_user: 128, for_all: 1024 };
pub const THREAD_QUOTA: Quota = Quota { for_user: 4096, for_all: 16384 };

#[derive(Default)]
pub struct Roster {
    processes: Vec<TracedProcess>,
    /// The ids in use, in both instance domains.
    ids: FxHashSet<u32>,
}

impl Roster {
    /// The caller keeps running processes within [`PROCESS_QUOTA`]. Ended ones make room.
    pub fn admit(&mut self, id: ProgramId, command: String, liveness: Liveness, now: Instant) {
        if let Some(known) = self.processes.iter_mut().find(|process| process.id == id) {
            known.liveness = liveness;
            return;
        }
        let is_same_user = |process: &TracedProcess| process.id.peer.uid == id.peer.uid;
        if self.processes.iter().filter(|p| is_same_user(p)).count() >= PROCESS_QUOTA.for_user {
            self.remove_oldest_ended(is_same_user);
        } else if self.processes.len() >= PROCESS_QUOTA.for_all {
            self.remove_oldest_ended(|_| true);
        }
        let taken: FxHashSet<_> = self.processes.iter().map(|process| &process.prefix).collect();
        let mut prefix = id.peer.pid.to_string();
        for number in 2.. {
            if !taken.contains(&prefix) {
                break;
            }
            prefix = format!("{}-{number}", id.peer.pid);
        }
        let (table, instance_id, thread_ids) = (SharedTable::default(), None, Vec::new());
        let process = TracedProcess {
            id,
            prefix,
            command,
            job: None,
            liveness,
            table,
            final_table: None,
            changed: now,
            instance_id,
            thread_ids,
        };
        self.processes.push(process);
    }

    /// Gives a process its job. One that it has already yields only to the word of a cgroup.
    pub fn set_job(&mut self, id: ProgramId, job: ProcessJob) {
        let Some(process) = self.processes.iter_mut().find(|process| process.id == id) else {
            return;
        };
        let is_better = |known: &ProcessJob| {
            (known.source, job.source) == (JobSource::Owner, JobSource::Cgroup)
        };
        if process.job.as_ref().is_none_or(is_better) {
            process.job = Some(job);
        }
    }

    /// Reads the last table of the program on a connection, and closes its file.
    pub fn end(&mut self, ended: u64, now: Instant) {
        for process in &mut self.processes {
            if let Liveness::Running { connection, file } = &process.liveness
                && *connection == ended
            {
                let mut bytes = Vec::new();
                read_table_file(file, &mut bytes);
                process.end(&bytes, now);
            }
        }
        // One that never began to trace has nothing to show.
        self.retain(|process| process.ended().is_none() || process.has_traced());
    }

    /// Removes what ended more than `keep` ago, and says when that is next to be done.
    pub fn expire(&mut self, keep: Duration, now: Instant) -> Option<Instant> {
        self.retain(|process| process.ended().is_none_or(|ended| now < ended + keep));
        self.processes.iter().filter_map(TracedProcess::ended).min().map(|ended| ended + keep)
    }

    fn remove_oldest_ended(&mut self, is_eligible: impl Fn(&TracedProcess) -> bool) {
        let eligible = self.processes.iter().filter(|process| is_eligible(process));
        let ended = eligible.filter_map(|process| Some((process.ended()?, process.id)));
        if let Some((_, oldest)) = ended.min_by_key(|&(ended, _)| ended) {
            self.retain(|process| process.id != oldest);
        }
    }

    fn retain(&mut self, keep: impl Fn(&TracedProcess) -> bool) {
        for gone in self.processes.extract_if(.., |process| !keep(process)) {
            gone.thread_ids.iter().chain(&gone.instance_id).for_each(|id| _ = self.ids.remove(id));
        }
    }

    /// Reads the running programs' tables, and lists what is new in any table.
    pub fn refresh(&mut self, now: Instant) {
        let (mut bytes, mut threads_of) = (Vec::new(), FxHashMap::<u32, usize>::default());
        for process in &mut self.processes {
            if let Some(table) = process.final_table.take() {
                (process.table, process.changed) = (table, now);
            }
            if let Liveness::Running { file, .. } = &process.liveness {
                read_table_file(file, &mut bytes);
                process.update(&bytes, now);
            }
            *threads_of.entry(process.id.peer.uid).or_default() += process.thread_ids.len();
        }
        let mut threads: usize = threads_of.values().sum();
        for process in self.processes.iter_mut().filter(|process| process.table.generation > 0) {
            let inode = process.id.inode;
            if process.instance_id.is_none() {
                process.instance_id = Some(take_id(&mut self.ids, inode, &process.name()));
            }
            let of_user = threads_of.entry(process.id.peer.uid).or_default();
            while process.thread_ids.len() < process.table.rows.len()
                && *of_user < THREAD_QUOTA.for_user
                && threads < THREAD_QUOTA.for_all
            {
                let name = process.thread_name(process.thread_ids.len());
                process.thread_ids.push(take_id(&mut self.ids, inode, &name));
                (*of_user, threads) = (*of_user + 1, threads + 1);
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.processes.is_empty()
    }

    /// How many thread names are left out for lack of quota.
    pub fn omitted(&self) -> usize {
        let listed = self.processes.iter().filter(|process| process.instance_id.is_some());
        listed.map(|process| process.table.rows.len() - process.thread_ids.len()).sum()
    }

    pub fn instances(&self, indom: Indom) -> Vec<Instance> {
        match indom {
            PROCESSES => self.processes.iter().filter_map(TracedProcess::instance).collect(),
            _ => self.processes.iter().flat_map(TracedProcess::thread_instances).collect(),
        }
    }

    pub fn read(&self, metric: MetricId, now: Instant, out: &mut Values) {
        self.processes.iter().for_each(|process| process.read(metric, now, out));
    }
}

/// Copied and not mapped, so that the bytes cannot change while they are checked.
fn read_table_file(file: &File, bytes: &mut Vec<u8>) {
    bytes.resize(FILE_BYTES, 0);
    if file.read_exact_at(bytes, 0).is_err() {
        bytes.clear();
    }
}

/// A restarted agent arrives at the same id, and a later process with the same pid at another.
fn take_id(taken: &mut FxHashSet<u32>, inode: u64, name: &str) -> u32 {
    let id = free_id(stable_hash(&format!("{inode} {name}")), |id| taken.contains(&id));
    taken.insert(id);
    id
}

#[cfg(test)]
mod tests {
    use nix::sys::memfd::{MFdFlags, memfd_create};

    use super::*;
    use crate::source::cuda::metrics::{BUSY_TIME, KERNEL_TIME, RUNNING, THREAD_ENABLED};
    use crate::source::cuda::process::Peer;
    use crate::source::cuda::table::{Method, RowKey, TableRow};

    const CONNECTION: u64 = 1;

    /// A roster with one running program, and that program's file.
    fn with_a_program(now: Instant) -> (Roster, File) {
        let file = File::from(memfd_create("table", MFdFlags::MFD_CLOEXEC).unwrap());
        file.set_len(FILE_BYTES as u64).unwrap();
        let id = ProgramId { peer: Peer { pid: 7, uid: 0 }, inode: 1 };
        let liveness =
            Liveness::Running { connection: CONNECTION, file: file.try_clone().unwrap() };
        let mut roster = Roster::default();
        roster.admit(id, "python3".into(), liveness, now);
        (roster, file)
    }

    /// Writes a table in which each time equals the generation.
    fn write(file: &File, generation: u64) {
        let key = RowKey::new(b"camera", Method::Cupti);
        let row = TableRow {
            key,
            kernel_time: generation,
            copy_time: 0,
            kernels: 1,
            enabled: generation,
        };
        let table = SharedTable {
            generation,
            has_cupti: true,
            busy_time: generation,
            rows: vec![row],
            ..SharedTable::default()
        };
        file.write_all_at(&table.encode(), table.offset()).unwrap();
    }

    /// The kernel time, busy time, thread's enabled time and running flag.
    fn served(roster: &Roster, now: Instant) -> [Option<u64>; 4] {
        [KERNEL_TIME, BUSY_TIME, THREAD_ENABLED, RUNNING].map(|metric| {
            let mut values = Values::default();
            roster.read(metric, now, &mut values);
            values.first()?.1.as_u64()
        })
    }

    #[test]
    fn a_stopped_program_has_no_values_but_its_times_until_it_goes_on() {
        let start = Instant::now();
        let (mut roster, file) = with_a_program(start);
        let mut fetch = |second| {
            let now = start + Duration::from_secs(second);
            roster.refresh(now);
            served(&roster, now)
        };
        write(&file, 1);
        assert_eq!([fetch(0), fetch(10)], [[Some(1); 4]; 2]);
        assert_eq!(fetch(11), [None, None, Some(1), Some(1)]);
        write(&file, 2);
        assert_eq!(fetch(12), [Some(2), Some(2), Some(2), Some(1)]);
    }

    #[test]
    fn an_end_in_the_middle_of_a_fetch_shows_only_in_the_next() {
        let now = Instant::now();
        let (mut roster, file) = with_a_program(now);
        write(&file, 1);
        roster.refresh(now);
        write(&file, 2);
        roster.end(CONNECTION, now);
        assert_eq!(served(&roster, now), [Some(1); 4]);
        roster.refresh(now);
        assert_eq!(served(&roster, now), [Some(2), Some(2), Some(2), Some(0)]);
    }
}
