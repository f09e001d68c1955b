//! When each job is inspected. The cost follows the events, and not the number of jobs.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use crate::source::jobs::claims::JobId;

/// A job is set up in stages, not all of which raise an event. So an event is followed up, at waits
/// that double from the first of these until the second has passed.
const FIRST_FOLLOW_UP: Duration = Duration::from_millis(20);
const FOLLOW_UP_TIME: Duration = Duration::from_secs(5);
/// So often, so many jobs are inspected in turn, for what inotify does not report.
const ROUND_INTERVAL: Duration = Duration::from_secs(10);
pub const JOBS_IN_A_ROUND: usize = 32;

struct Plan {
    changed_at: Instant,
    due: Option<Instant>,
}

#[derive(Default)]
pub struct Schedule {
    plans: BTreeMap<JobId, Plan>,
    queue: BTreeSet<(Instant, JobId)>,
    /// When the next round is due, and the job with which it begins.
    next_round: Option<(Instant, JobId)>,
}

impl Schedule {
    /// Notes an event about a job, which the caller then inspects.
    pub fn note_change(&mut self, id: JobId, now: Instant) {
        self.plans.entry(id).or_insert(Plan { changed_at: now, due: None }).changed_at = now;
        self.next_round.get_or_insert((now + ROUND_INTERVAL, 0));
    }

    pub fn note_inspection(&mut self, id: JobId, now: Instant) {
        let Some(plan) = self.plans.get(&id) else { return };
        let age = now.saturating_duration_since(plan.changed_at);
        self.set_due(id, (age < FOLLOW_UP_TIME).then(|| now + age.max(FIRST_FOLLOW_UP)));
    }

    pub fn forget(&mut self, id: JobId) {
        self.set_due(id, None);
        self.plans.remove(&id);
        self.next_round.take_if(|_| self.plans.is_empty());
    }

    fn set_due(&mut self, id: JobId, due: Option<Instant>) {
        let Some(plan) = self.plans.get_mut(&id) else { return };
        if let Some(earlier) = std::mem::replace(&mut plan.due, due) {
            self.queue.remove(&(earlier, id));
        }
        self.queue.extend(due.map(|due| (due, id)));
    }

    /// Makes the next few jobs due if it is time for a round, and says whether it was.
    pub fn start_round(&mut self, now: Instant) -> bool {
        let Some((_, first)) = self.next_round.filter(|&(at, _)| at <= now) else { return false };
        let in_turn = self.plans.range(first..).chain(self.plans.range(..first));
        let ids = Vec::from_iter(in_turn.take(JOBS_IN_A_ROUND).map(|(&id, _)| id));
        ids.iter().for_each(|&id| self.make_due(id, now));
        self.next_round = ids.last().map(|last| (now + ROUND_INTERVAL, last.wrapping_add(1)));
        true
    }

    /// Makes a job due, unless it is already waiting.
    pub fn make_due(&mut self, id: JobId, now: Instant) {
        let due = self.plans.get(&id).and_then(|plan| plan.due);
        self.set_due(id, Some(due.map_or(now, |due| due.min(now))));
    }

    /// The job that has been due for longest.
    pub fn first_due(&self, now: Instant) -> Option<JobId> {
        self.queue.first().filter(|&&(due, _)| due <= now).map(|&(_, id)| id)
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.queue.first().into_iter().chain(&self.next_round).map(|&(at, _)| at).min()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The jobs that are inspected in the first hour, after one event about each, and when.
    fn inspections(jobs: JobId) -> Vec<(Duration, JobId)> {
        let (mut schedule, start) = (Schedule::default(), Instant::now());
        for id in 0..jobs {
            schedule.note_change(id, start);
            schedule.note_inspection(id, start);
        }
        let mut all = Vec::new();
        while let Some(now) = schedule.deadline().filter(|&at| (at - start).as_secs() < 3600) {
            schedule.start_round(now);
            while let Some(id) = schedule.first_due(now) {
                schedule.note_inspection(id, now);
                all.push((now - start, id));
            }
        }
        all
    }

    #[test]
    fn an_event_is_followed_up_less_and_less_often() {
        let times = inspections(1).into_iter().map(|(time, _)| time.as_millis());
        let expected = [20, 40, 80, 160, 320, 640, 1280, 2560, 5120, 10_000, 20_000];
        assert_eq!(Vec::from_iter(times.take(expected.len())), expected);
    }

    #[test]
    fn quiet_jobs_all_get_their_turn_at_a_cost_that_does_not_grow_with_their_number() {
        let late = |jobs| inspections(jobs).into_iter().filter(|(time, _)| time.as_secs() >= 60);
        assert_eq!(late(2000).count(), late(JOBS_IN_A_ROUND as JobId).count());
        assert_eq!(BTreeSet::from_iter(late(2000).map(|(_, id)| id)).len(), 2000);
    }
}
