//! The state of the jobs source, and the jobs that its reason names.

use super::accounting::Accounting;
use super::accounting::exact_slots::ExactSlots;
use super::discovery::tracker::Tracker;
use crate::source::{Health, Note, State};
use crate::text::first_few;

const MAX_NAMES: usize = 8;

/// The first few names in order, or `None` if there are none.
fn list(mut names: Vec<String>) -> Option<String> {
    names.sort();
    (!names.is_empty()).then(|| first_few(&names, MAX_NAMES))
}

/// The health of the source. `faults` is what the last scan found wrong.
pub fn of_jobs(
    accounting: &Accounting,
    tracker: &Tracker,
    slots: &ExactSlots,
    faults: &[String],
    remarks: Vec<String>,
) -> Health {
    let mut notes: Vec<_> = faults.iter().map(Note::fault).collect();
    notes.extend(remarks.into_iter().map(Note::remark));
    if let Some((id, reason)) = slots.refusals().next() {
        let name = &tracker.entries[&id].info.instance_name;
        let who = match slots.refusals().count() {
            1 => format!("{name} is"),
            count => format!("{name} and {} more are", count - 1),
        };
        notes.push(Note::fault(format!("{who} charged by cpuset, not exactly: {reason}")));
    }
    notes.extend(list(accounting.jobs_without_counts()).map(|names| {
        Note::remark(format!(
            "no counts for {names}, whose CPUs are all shared with other jobs; \
             give each job CPUs of its own (ConstrainCores=yes in Slurm), or set jobs.exact"
        ))
    }));
    let abandoned = tracker.entries.values().map(|job| &job.info).filter(|info| info.is_abandoned);
    notes.extend(list(abandoned.map(|info| info.instance_name.clone()).collect()).map(|names| {
        Note::remark(format!("left behind with no process, and given no CPU: {names}"))
    }));
    match notes.is_empty() && tracker.entries.is_empty() {
        true => Health::new(State::Absent, "no job is running: no cgroup matches jobs.cgroups"),
        false => Health::from_notes(State::Ok, notes),
    }
}
