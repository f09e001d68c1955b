//! Reads what slurmstepd's title and the environment of a job's first task say of the job.
//!
//! The kernel reads both from the process's memory, which the process can keep locked for as long
//! as it likes. So each job is read on a thread of its own, for which nothing waits.

use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::owner::{self, Role};
use crate::os::cpulist::CpuList;
use crate::os::process::status_field;
use crate::os::sysroot::Sysroot;
use crate::os::thread;
use crate::os::waker::Waker;
use crate::slurm::facts::Facts;
use crate::slurm::gpus;
use crate::slurm::variables::Variables;
use crate::source::jobs::claims::JobId;
use crate::source::jobs::discovery::scan::JobCgroups;

/// How many processes are listed in search of the first task, and how many of them are read.
const MAX_LISTED: usize = 32;
const MAX_READ: usize = 4;
/// A process may be in its cgroup before it has executed the job's program, so it is tried again.
const ATTEMPTS_FOR_A_PROCESS: u32 = 6;
const ATTEMPTS_FOR_A_JOB: u32 = 30;
/// The most threads that read at a time, and the most together with those that seem to be stuck.
const MAX_BUSY_THREADS: usize = 4;
const MAX_THREADS: usize = 64;
const STUCK_AFTER: Duration = Duration::from_secs(1);

/// What a job's first task says. The user may have forged any of it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TaskFacts {
    pub facts: Facts,
    /// The CPUs to which the task is bound.
    pub affinity: Option<CpuList>,
}

/// The processes of one job that are to be read.
pub struct Question {
    job: JobId,
    number: Option<u32>,
    slurmstepd: Option<u32>,
    tasks: Vec<u32>,
}

pub struct Answer {
    pub job: JobId,
    /// The job's number by its cgroup or by slurmstepd, and so not by its user.
    pub number: Option<u32>,
    pub task: Option<TaskFacts>,
}

/// The attempts at one job's facts.
#[derive(Default)]
pub struct Attempts {
    total: u32,
    /// The process that was tried first in the latest attempts, and the number of those.
    latest: (u32, u32),
    pub is_pending: bool,
}

impl Attempts {
    /// What to read next, unless the job has no process that is worth another attempt.
    pub fn next(
        &mut self,
        job: JobId,
        number: Option<u32>,
        cgroups: &JobCgroups,
        sysroot: &Sysroot,
    ) -> Option<Question> {
        if self.is_pending || self.total == ATTEMPTS_FOR_A_JOB {
            return None;
        }
        let mut processes = Vec::from_iter(owner::processes(cgroups, sysroot).take(MAX_LISTED));
        processes.sort_by_key(|process| (process.role, process.pid));
        let users = processes.iter().filter(|process| process.role <= Role::Task);
        let tasks = Vec::from_iter(users.take(MAX_READ).map(|process| process.pid));
        let slurmstepd = processes.iter().find(|p| p.role == Role::Slurmstepd && p.uid == 0);
        let slurmstepd = slurmstepd.filter(|_| number.is_none()).map(|process| process.pid);
        let first = tasks.first().copied().or(slurmstepd)?;
        let earlier = if self.latest.0 == first { self.latest.1 } else { 0 };
        if earlier == ATTEMPTS_FOR_A_PROCESS {
            return None;
        }
        *self = Self { total: self.total + 1, latest: (first, earlier + 1), is_pending: true };
        Some(Question { job, number, slurmstepd, tasks })
    }
}

impl Question {
    fn answer(&self, sysroot: &Sysroot) -> Answer {
        let title = self.slurmstepd.and_then(|pid| sysroot.read(format!("/proc/{pid}/cmdline")));
        let number = self.number.or(title.as_deref().and_then(number_in_title));
        let task = self.tasks.iter().find_map(|&pid| read_task(pid, number, sysroot));
        Answer { job: self.job, number, task }
    }
}

/// slurmstepd's title is such as `slurmstepd: [4711.batch]`.
fn number_in_title(title: &str) -> Option<u32> {
    title.split_once('[')?.1.split_once('.')?.0.parse().ok()
}

fn read_task(pid: u32, number: Option<u32>, sysroot: &Sysroot) -> Option<TaskFacts> {
    let environment = File::open(sysroot.join(format!("/proc/{pid}/environ"))).ok()?;
    let variables = Variables::read(environment).ok()?;
    let facts = Facts::of_task(&variables, number)?;
    let status = sysroot.read(format!("/proc/{pid}/status")).unwrap_or_default();
    Some(TaskFacts {
        facts: Facts { gpus: gpus::of_task(&variables, sysroot), ..facts },
        affinity: status_field(&status, "Cpus_allowed_list").and_then(|list| list.parse().ok()),
    })
}

/// The threads that answer questions.
pub struct TaskReaders {
    pub waiting: VecDeque<Question>,
    /// When the thread for each job was started.
    started: BTreeMap<JobId, Instant>,
    answers: (Sender<Answer>, Receiver<Answer>),
}

impl Default for TaskReaders {
    fn default() -> Self {
        Self { waiting: VecDeque::new(), started: BTreeMap::new(), answers: channel() }
    }
}

impl TaskReaders {
    /// Starts as many threads as there is room for, the latest question first, since its job may
    /// be short. Each wakes the caller when it has answered.
    pub fn start(&mut self, sysroot: &Sysroot, waker: &Waker, now: Instant) {
        while self.started.len() < MAX_THREADS
            && self.started.values().filter(|&&at| now < at + STUCK_AFTER).count()
                < MAX_BUSY_THREADS
            && let Some(question) = self.waiting.pop_back()
        {
            let (job, sender) = (question.job, self.answers.0.clone());
            let (sysroot, waker) = (sysroot.clone(), waker.clone());
            let read = move || {
                sender.send(question.answer(&sysroot)).ok();
                waker.wake();
            };
            self.started.insert(job, now);
            if thread::spawn("job-facts", read).is_err() {
                self.answers.0.send(Answer { job, number: None, task: None }).ok();
            }
        }
    }

    pub fn take_answers(&mut self) -> Vec<Answer> {
        self.answers.1.try_iter().inspect(|answer| _ = self.started.remove(&answer.job)).collect()
    }

    /// Drops the question about a job that has gone.
    pub fn forget(&mut self, job: JobId) {
        self.waiting.retain(|question| question.job != job);
    }
}
