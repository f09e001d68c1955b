//! The traced processes that are listed, running or lately ended, within each user's quota.

use std::mem;
use std::time::{Duration, Instant};

use rustc_hash::{FxHashMap, FxHashSet};

use super::job::{JobSource, ProcessJob};
use super::metrics::{KERNEL_TIME, LONGEST_KERNEL, PROCESSES};
use super::process::{Liveness, ProgramId, TracedProcess};
use crate::ids::{free_id, stable_hash};
use crate::metric::{Indom, Instance, MetricId, Values};

#[derive(Clone, Copy)]
pub struct Quota {
    pub for_user: usize,
    pub for_all: usize,
}

pub const PROCESS_QUOTA: Quota = Quota { for_user: 128, for_all: 1024 };
pub const THREAD_QUOTA: Quota = Quota { for_user: 4096, for_all: 16384 };
/// What a client's first fetch of the longest kernels covers. It bridges the restart of a logger,
/// and the time between the scrapes of a client that connects anew for each.
const FIRST_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Roster {
    processes: Vec<TracedProcess>,
    /// The ids in use, in both instance domains.
    ids: FxHashSet<u32>,
    /// How many thread names are listed, by uid.
    threads_of: FxHashMap<u32, usize>,
    /// When each connected client last fetched the threads' times, and their longest kernels.
    totals_fetched: FxHashMap<i32, Instant>,
    longest_fetched: FxHashMap<i32, Instant>,
    /// How many programs' totals have not reached the clients for lack of room.
    pub dropped: u64,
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
        self.processes.push(TracedProcess::new(id, prefix, command, liveness, now));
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
                file.read(&mut bytes);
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

    /// Says whether there was one.
    fn remove_oldest_ended(&mut self, is_eligible: impl Fn(&TracedProcess) -> bool) -> bool {
        let eligible = self.processes.iter().filter(|process| is_eligible(process));
        let ended = eligible.filter_map(|process| Some((process.ended()?, process.id)));
        let Some((ended, oldest)) = ended.min_by_key(|&(ended, _)| ended) else { return false };
        if self.fetched_by_all().is_none_or(|fetched| fetched <= ended) {
            self.count_as_dropped(oldest);
        }
        self.retain(|process| process.id != oldest);
        true
    }

    fn retain(&mut self, keep: impl Fn(&TracedProcess) -> bool) {
        for gone in self.processes.extract_if(.., |process| !keep(process)) {
            gone.thread_ids.iter().chain(&gone.instance_id).for_each(|id| _ = self.ids.remove(id));
            let of_user = self.threads_of.entry(gone.id.peer.uid);
            of_user.and_modify(|count| *count -= gone.thread_ids.len());
        }
        self.threads_of.retain(|_, count| *count > 0);
    }

    /// Reads the running programs' tables, and lists what is new in any table.
    pub fn refresh(&mut self, now: Instant) {
        let (mut bytes, mut unlisted) = (Vec::new(), Vec::new());
        for process in &mut self.processes {
            if let Some(table) = process.final_table.take() {
                (process.table, process.changed) = (table, now);
            }
            if let Liveness::Running { file, .. } = &process.liveness {
                file.read(&mut bytes);
                process.update(&bytes, now);
            }
            if process.table.generation > 0 && process.instance_id.is_none() {
                process.instance_id = Some(take_id(&mut self.ids, process.id, &process.prefix));
            }
            if process.omitted() > 0 {
                unlisted.push((process.ended().is_some(), process.id));
            }
        }
        unlisted.sort_by_key(|&(has_ended, _)| has_ended);
        unlisted.into_iter().for_each(|(_, id)| self.list_threads(id));
    }

    /// Lists a process's new threads. Ended processes make room for them: all for one that runs,
    /// but otherwise only those whose totals have been fetched.
    fn list_threads(&mut self, id: ProgramId) {
        let uid = id.peer.uid;
        while let Some(process) = self.processes.iter_mut().find(|process| process.id == id) {
            let of_all: usize = self.threads_of.values().sum();
            let of_user = self.threads_of.entry(uid).or_default();
            let room = (THREAD_QUOTA.for_user - *of_user).min(THREAD_QUOTA.for_all - of_all);
            for _ in 0..process.omitted().min(room) {
                let name = process.thread_name(process.thread_ids.len());
                process.thread_ids.push(take_id(&mut self.ids, id, &name));
                *of_user += 1;
            }
            if process.omitted() == 0 {
                return;
            }
            let (is_running, is_user_full) =
                (process.ended().is_none(), *of_user == THREAD_QUOTA.for_user);
            let fetched_by_all = self.fetched_by_all();
            let may_go = |other: &TracedProcess| {
                (!is_user_full || other.id.peer.uid == uid)
                    && !other.thread_ids.is_empty()
                    && (is_running || other.id != id && other.ended() < fetched_by_all)
            };
            if !self.remove_oldest_ended(may_go) {
                return self.count_as_dropped(id);
            }
        }
    }

    /// When the client that is furthest behind last fetched the totals.
    fn fetched_by_all(&self) -> Option<Instant> {
        self.totals_fetched.values().min().copied()
    }

    fn count_as_dropped(&mut self, id: ProgramId) {
        if let Some(process) = self.processes.iter_mut().find(|process| process.id == id) {
            self.dropped += u64::from(!mem::replace(&mut process.is_counted_as_dropped, true));
        }
    }

    /// Removes every process. Those that run connect again when they can.
    pub fn clear(&mut self) {
        self.retain(|_| false);
    }

    pub fn is_empty(&self) -> bool {
        self.processes.is_empty()
    }

    /// How many thread names are left out for lack of quota.
    pub fn omitted(&self) -> usize {
        self.processes.iter().map(TracedProcess::omitted).sum()
    }

    pub fn instances(&self, indom: Indom) -> Vec<Instance> {
        match indom {
            PROCESSES => self.processes.iter().filter_map(TracedProcess::instance).collect(),
            _ => self.processes.iter().flat_map(TracedProcess::thread_instances).collect(),
        }
    }

    pub fn read(&mut self, metric: MetricId, client: Option<i32>, now: Instant, out: &mut Values) {
        match (metric, client) {
            (LONGEST_KERNEL, Some(client)) => {
                let earlier = self.longest_fetched.insert(client, now);
                let interval = earlier.map_or(FIRST_INTERVAL, |earlier| now - earlier);
                for process in &mut self.processes {
                    process.read_longest(client, interval, now, out);
                }
                return;
            }
            (KERNEL_TIME, Some(client)) => _ = self.totals_fetched.insert(client, now),
            _ => {}
        }
        self.processes.iter().for_each(|process| process.read(metric, now, out));
    }

    pub fn forget_client(&mut self, client: i32) {
        self.totals_fetched.remove(&client);
        if self.longest_fetched.remove(&client).is_some() {
            for process in &mut self.processes {
                process.longest_served_to.remove(&client);
            }
        }
    }
}

/// A restarted agent arrives at the same id, and a later process with the same pid at another.
/// Every client sees the id, so `name` must not hold the command.
fn take_id(taken: &mut FxHashSet<u32>, program: ProgramId, name: &str) -> u32 {
    let id = free_id(stable_hash(&format!("{} {name}", program.inode)), |id| taken.contains(&id));
    taken.insert(id);
    id
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::os::unix::fs::FileExt;

    use nix::sys::memfd::{MFdFlags, memfd_create};

    use super::*;
    use crate::source::cuda::metrics::{BUSY_TIME, RUNNING, THREAD_ENABLED};
    use crate::source::cuda::process::{Peer, TableFile};
    use crate::source::cuda::table::{Method, Peak, RowKey, SharedTable, TableRow, Version};

    const CONNECTION: u64 = 1;

    /// A roster with one running program, and that program's file.
    fn with_a_program(now: Instant) -> (Roster, File) {
        let file = File::from(memfd_create("table", MFdFlags::MFD_CLOEXEC).unwrap());
        file.set_len(Version::Two.file_bytes() as u64).unwrap();
        let id = ProgramId { peer: Peer { pid: 7, uid: 0 }, inode: 1 };
        let shared = TableFile { file: file.try_clone().unwrap(), version: Version::Two };
        let liveness = Liveness::Running { connection: CONNECTION, file: shared };
        let mut roster = Roster::default();
        roster.admit(id, "python3".into(), liveness, now);
        (roster, file)
    }

    /// Writes a table in which each time equals the generation, which is also its second.
    /// `peaks` are seconds and durations.
    fn write(file: &File, generation: u64, peaks: &[(u64, u64)]) {
        let peak = |&(second, duration)| Peak { row: 0, microsecond: second * 1_000_000, duration };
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
            enabled: generation * 1_000_000_000,
            rows: vec![row],
            peaks: Some(peaks.iter().map(peak).collect()),
            ..SharedTable::default()
        };
        file.write_all_at(&table.encode(), table.offset()).unwrap();
    }

    /// The kernel time, busy time, thread's enabled time and running flag.
    fn served(roster: &mut Roster, now: Instant) -> [Option<u64>; 4] {
        [KERNEL_TIME, BUSY_TIME, THREAD_ENABLED, RUNNING].map(|metric| {
            let mut values = Values::default();
            roster.read(metric, None, now, &mut values);
            values.first()?.1.as_u64()
        })
    }

    fn longest(roster: &mut Roster, client: i32, now: Instant) -> Option<u64> {
        let mut values = Values::default();
        roster.refresh(now);
        roster.read(LONGEST_KERNEL, Some(client), now, &mut values);
        values.first()?.1.as_u64()
    }

    #[test]
    fn a_first_fetch_of_the_longest_kernel_covers_a_minute_also_after_the_end() {
        let now = Instant::now();
        let (mut roster, file) = with_a_program(now);
        write(&file, 100, &[(39, 900), (41, 800), (90, 700)]);
        assert_eq!(
            [1, 1, 2].map(|client| longest(&mut roster, client, now)),
            [800, 0, 800].map(Some)
        );
        roster.end(CONNECTION, now);
        for (seconds, expected) in [(30, 700), (55, 0)] {
            roster.forget_client(1);
            assert_eq!(longest(&mut roster, 1, now + Duration::from_secs(seconds)), Some(expected));
        }
    }

    #[test]
    fn a_kernel_is_kept_for_a_client_that_found_the_program_stopped() {
        let start = Instant::now();
        let (mut roster, file) = with_a_program(start);
        assert_eq!(longest(&mut roster, 1, start), None);
        write(&file, 1, &[(1, 900)]);
        assert_eq!(longest(&mut roster, 2, start), Some(900));
        let later = start + Duration::from_secs(600);
        assert_eq!(longest(&mut roster, 1, later), None);
        write(&file, 600, &[(1, 900), (600, 5)]);
        assert_eq!([1, 2].map(|client| longest(&mut roster, client, later)), [900, 5].map(Some));
    }

    #[test]
    fn a_stopped_program_has_no_values_but_its_times_until_it_goes_on() {
        let start = Instant::now();
        let (mut roster, file) = with_a_program(start);
        let mut fetch = |second| {
            let now = start + Duration::from_secs(second);
            roster.refresh(now);
            served(&mut roster, now)
        };
        write(&file, 1, &[]);
        assert_eq!([fetch(0), fetch(10)], [[Some(1); 4]; 2]);
        assert_eq!(fetch(11), [None, None, Some(1), Some(1)]);
        write(&file, 2, &[]);
        assert_eq!(fetch(12), [Some(2), Some(2), Some(2), Some(1)]);
    }

    #[test]
    fn an_end_in_the_middle_of_a_fetch_shows_only_in_the_next() {
        let now = Instant::now();
        let (mut roster, file) = with_a_program(now);
        write(&file, 1, &[]);
        roster.refresh(now);
        write(&file, 2, &[]);
        roster.end(CONNECTION, now);
        assert_eq!(served(&mut roster, now), [Some(1); 4]);
        roster.refresh(now);
        assert_eq!(served(&mut roster, now), [Some(2), Some(2), Some(2), Some(0)]);
    }
}
