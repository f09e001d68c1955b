//! One traced process: its last good table, and the values that follow from it.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::job::{JobSource, ProcessJob};
use super::metrics::*;
use super::table::{Method, SharedTable, TableRow, Version};
use crate::metric::{Instance, MetricId, Values};
use crate::text::printable;

/// A program writes twice a second. After this long it is stopped, or stuck in the driver.
const STALE_AFTER: Duration = Duration::from_secs(10);

/// Who the kernel says has connected.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Peer {
    pub pid: i32,
    pub uid: u32,
}

/// The same when a program connects again, and different after an exec.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ProgramId {
    pub peer: Peer,
    /// That of its table's file.
    pub inode: u64,
}

/// The file in memory in which a program keeps its table.
pub struct TableFile {
    pub file: File,
    pub version: Version,
}

impl TableFile {
    /// Copied and not mapped, so that the bytes cannot change while they are checked.
    pub fn read(&self, bytes: &mut Vec<u8>) {
        bytes.resize(self.version.file_bytes(), 0);
        if self.file.read_exact_at(bytes, 0).is_err() {
            bytes.clear();
        }
    }
}

pub enum Liveness {
    Running { connection: u64, file: TableFile },
    Ended(Instant),
}

pub struct TracedProcess {
    pub id: ProgramId,
    /// What its instances' names begin with: the pid, made unique.
    pub prefix: String,
    pub command: String,
    pub job: Option<ProcessJob>,
    pub liveness: Liveness,
    pub table: SharedTable,
    /// The table that the program ended with. It waits for the next refresh, because the end may
    /// come in the middle of a fetch.
    pub final_table: Option<SharedTable>,
    /// When the table was first seen as it is.
    pub changed: Instant,
    /// `None` until there is a table.
    pub instance_id: Option<u32>,
    /// For the table's first rows, as far as the quotas go.
    pub thread_ids: Vec<u32>,
    /// By client, the table's microsecond up to which it has been served the longest kernels.
    pub longest_served_to: FxHashMap<i32, u64>,
    /// Whether `hwperf.cuda.dropped` has counted it.
    pub is_counted_as_dropped: bool,
}

impl TracedProcess {
    pub fn new(
        id: ProgramId,
        prefix: String,
        command: String,
        liveness: Liveness,
        now: Instant,
    ) -> Self {
        Self {
            id,
            prefix,
            command,
            job: None,
            liveness,
            table: SharedTable::default(),
            final_table: None,
            changed: now,
            instance_id: None,
            thread_ids: Vec::new(),
            longest_served_to: FxHashMap::default(),
            is_counted_as_dropped: false,
        }
    }

    /// Takes the table in a file's bytes, unless it would rename a row or make a counter fall.
    pub fn update(&mut self, file: &[u8], now: Instant) {
        if let Some(table) = self.next_table(file) {
            (self.table, self.changed) = (table, now);
        }
    }

    pub fn end(&mut self, file: &[u8], now: Instant) {
        self.final_table = Some(self.next_table(file).unwrap_or_else(|| self.table.clone()));
        self.liveness = Liveness::Ended(now);
    }

    pub fn has_traced(&self) -> bool {
        self.final_table.as_ref().unwrap_or(&self.table).generation > 0
    }

    fn next_table(&self, file: &[u8]) -> Option<SharedTable> {
        SharedTable::latest(file).filter(|table| follows(table, &self.table))
    }

    pub fn ended(&self) -> Option<Instant> {
        match self.liveness {
            Liveness::Running { .. } => None,
            Liveness::Ended(at) => Some(at),
        }
    }

    pub fn name(&self) -> String {
        instance_name(&self.prefix, &self.command)
    }

    pub fn thread_name(&self, row: usize) -> String {
        let name = String::from_utf8_lossy(self.table.rows[row].key.name());
        instance_name(&format!("{}.{row}", self.prefix), &name)
    }

    pub fn instance(&self) -> Option<Instance> {
        Some(self.labelled(Instance::new(self.instance_id?, self.name())))
    }

    pub fn thread_instances(&self) -> impl Iterator<Item = Instance> {
        self.threads().enumerate().map(|(index, (id, row))| {
            let method = match row.key.method {
                Method::Cupti => "cupti",
                Method::Events => "events",
            };
            self.labelled(Instance {
                is_name_public: true,
                ..Instance::new(id, self.thread_name(index))
            })
            .label("thread", String::from_utf8_lossy(row.key.name()))
            .label("method", method)
        })
    }

    fn labelled(&self, instance: Instance) -> Instance {
        let Peer { pid, uid } = self.id.peer;
        instance.label("pid", pid).label("uid", uid).label("command", &*self.command)
    }

    fn threads(&self) -> impl Iterator<Item = (u32, &TableRow)> {
        self.thread_ids.iter().copied().zip(&self.table.rows)
    }

    /// How many of its thread names have no instance.
    pub fn omitted(&self) -> usize {
        self.table.rows.len() - self.thread_ids.len()
    }

    fn is_running(&self) -> bool {
        self.ended().is_none() || self.final_table.is_some()
    }

    fn is_stale(&self, now: Instant) -> bool {
        self.is_running() && now.duration_since(self.changed) > STALE_AFTER
    }

    /// Serves the longest kernels since the client last had them. If it has never had this
    /// process's, they are those of the last `interval`.
    pub fn read_longest(
        &mut self,
        client: i32,
        interval: Duration,
        now: Instant,
        out: &mut Values,
    ) {
        let since_end = self.ended().map_or(Duration::ZERO, |ended| now - ended);
        let while_running = interval.saturating_sub(since_end).as_micros() as u64;
        let (latest, is_stale) = (self.table.microsecond(), self.is_stale(now));
        let served_to =
            self.longest_served_to.entry(client).or_insert(latest.saturating_sub(while_running));
        if !is_stale && let Some(longest) = self.table.longest_kernels(*served_to) {
            *served_to = latest;
            self.thread_ids.iter().zip(longest).for_each(|(&id, value)| out.push(id, value));
        }
    }

    pub fn read(&self, metric: MetricId, now: Instant, out: &mut Values) {
        let (Some(id), table) = (self.instance_id, &self.table) else { return };
        let mut of_threads = |value: fn(&TableRow) -> Option<u64>| {
            let values = self.threads().filter_map(|(id, row)| Some((id, value(row)?)));
            values.for_each(|(id, value)| out.push(id, value));
        };
        match metric {
            THREAD_ENABLED => of_threads(|row| Some(row.enabled)),
            PROCESS_ENABLED => out.push(id, table.enabled),
            RUNNING => out.push(id, self.is_running()),
            PROCESS_JOB | THREAD_JOB | JOB_SOURCE => self.read_job(metric, id, out),
            _ if self.is_stale(now) => {}
            KERNEL_TIME => of_threads(|row| Some(row.kernel_time)),
            COPY_TIME => {
                of_threads(|row| (row.key.method == Method::Cupti).then_some(row.copy_time))
            }
            KERNELS => of_threads(|row| Some(row.kernels)),
            BUSY_TIME if table.has_cupti => out.push(id, table.busy_time),
            UNATTRIBUTED if table.has_cupti => out.push(id, table.unattributed_time),
            LOST => out.push(id, table.lost),
            _ => {}
        }
    }

    fn read_job(&self, metric: MetricId, instance: u32, out: &mut Values) {
        let Some(job) = &self.job else { return };
        match (metric, job.source) {
            (JOB_SOURCE, JobSource::Cgroup) => out.push(instance, "cgroup"),
            (JOB_SOURCE, JobSource::Owner) => out.push(instance, "owner"),
            (PROCESS_JOB, _) => out.push(instance, job.id.clone()),
            _ => self.thread_ids.iter().for_each(|&thread| out.push(thread, job.id.clone())),
        }
    }
}

fn instance_name(unique: &str, text: &str) -> String {
    format!("{unique} {}", printable(text)).trim_end().into()
}

fn follows(new: &SharedTable, old: &SharedTable) -> bool {
    let none_fell =
        |new: [u64; 4], old: [u64; 4]| new.iter().zip(&old).all(|(new, old)| new >= old);
    let is_same_row = |(new, old): (&TableRow, &TableRow)| {
        new.key == old.key && none_fell(new.counters(), old.counters())
    };
    new.generation > old.generation
        && none_fell(new.counters(), old.counters())
        && new.rows.len() >= old.rows.len()
        && new.rows.iter().zip(&old.rows).all(is_same_row)
}
