//! One traced process: its last good table, and the values that follow from it.

use std::fs::File;
use std::time::{Duration, Instant};

use super::job::{JobSource, ProcessJob};
use super::metrics::*;
use super::table::{Method, SharedTable, TableRow};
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

pub enum Liveness {
    Running { connection: u64, file: File },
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
}

impl TracedProcess {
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
            self.labelled(Instance::new(id, self.thread_name(index)))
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

    pub fn read(&self, metric: MetricId, now: Instant, out: &mut Values) {
        let (Some(id), table) = (self.instance_id, &self.table) else { return };
        let is_running = self.ended().is_none() || self.final_table.is_some();
        let is_stale = is_running && now.duration_since(self.changed) > STALE_AFTER;
        let mut of_threads = |value: fn(&TableRow) -> Option<u64>| {
            let values = self.threads().filter_map(|(id, row)| Some((id, value(row)?)));
            values.for_each(|(id, value)| out.push(id, value));
        };
        match metric {
            THREAD_ENABLED => of_threads(|row| Some(row.enabled)),
            PROCESS_ENABLED => out.push(id, table.enabled),
            RUNNING => out.push(id, is_running),
            PROCESS_JOB | THREAD_JOB | JOB_SOURCE => self.read_job(metric, id, out),
            _ if is_stale => {}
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
