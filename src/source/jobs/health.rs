//! The state of the jobs source, and the jobs that its reason names.

use super::accounting::Accounting;
use super::accounting::exact_slots::ExactSlots;
use super::discovery::finder::JobFinder;
use super::gpu_follower::GpuFollower;
use crate::source::{Health, Note, State};
use crate::text::first_few_of;

const MAX_NAMES: usize = 8;

pub fn of_jobs(
    accounting: &Accounting,
    finder: &JobFinder,
    slots: &ExactSlots,
    gpus: &GpuFollower,
) -> Health {
    let name = |id| &finder.tracker.entries[id].info.instance_name;
    let mut notes: Vec<_> = finder.problems().iter().map(Note::fault).collect();
    notes.extend(gpus.problems().into_iter().map(Note::remark));
    if let Some((id, reason)) = slots.refusals.first_key_value() {
        let who = match slots.refusals.len() {
            1 => format!("{} is", name(id)),
            count => format!("{} and {} more are", name(id), count - 1),
        };
        notes.push(Note::fault(format!("{who} charged by cpuset, not exactly: {reason}")));
    }
    notes.extend(slots.remark().map(Note::remark));
    notes.extend(accounting.jobs_without_counts(MAX_NAMES).map(|names| {
        Note::remark(format!(
            "no counts for {names}, whose CPUs are all shared with other jobs, or not known; \
             give each job CPUs of its own (ConstrainCores=yes in Slurm), or set jobs.exact"
        ))
    }));
    let abandoned = &finder.cpu_use.abandoned;
    if !abandoned.is_empty() {
        let names = first_few_of(abandoned.iter().map(name), MAX_NAMES);
        notes.push(Note::remark(format!("left behind with no process, and given no CPU: {names}")));
    }
    match notes.is_empty() && finder.tracker.entries.is_empty() {
        true => Health::new(State::Absent, "no job is running: no cgroup matches jobs.cgroups"),
        false => Health::from_notes(State::Ok, notes),
    }
}
