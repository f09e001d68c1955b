//! One step: takes in what a pass has observed, and decides what the watcher does next.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::actions::{Actions, Event};
use super::evidence::Evidence;
use super::files::Files;
use super::lookups::Lookups;
use super::max_hold::MaxHold;
use super::schedule::{self, Changes};
use super::switch::{Inputs, Switch};
use crate::lock::locks::{Lock, LockKind, by_pid};
use crate::lock::observation::{Extent, Observation, Revoked};
use crate::lock::protocol::{Marks, Resource, Resources, RevocationNotice};
use crate::lock::record::holders::{Holders, Named, Present};
use crate::lock::ticket::Tickets;
use crate::os::rate_limit::RateLimit;

/// However users treat the files, the agent resumes at most once in this time in the long run.
const RESUME_COST: Duration = Duration::from_millis(100);
/// In the long run the agent spends at most one part in this many on switching counters.
const SWITCH_SHARE: u32 = 100;
const RESUME_BURST: Duration = Duration::from_secs(5);
/// How long `hwperf status` is kept waiting for the names of new holders.
const STATUS_PATIENCE: Duration = Duration::from_millis(250);

pub struct State {
    files: Files,
    evidence: Evidence,
    lookups: Lookups,
    pub holders: Holders,
    /// One for each resource.
    switches: [Switch; 2],
    resumes: RateLimit,
    max_hold: MaxHold,
    changes: Changes,
    /// What users' locks asked for in the last step.
    asked: Resources,
    status_asked_at: Option<Instant>,
    started_at: Instant,
    last_step_at: Instant,
}

/// Decides everything about the lock. The result depends on nothing but the arguments.
pub fn step(state: &mut State, mut seen: Observation, now: Instant) -> Actions {
    // First the observation is taken in: the files, the revocations, and the look-ups' answers.
    let new_locks = state.files.update(std::mem::take(&mut seen.files), seen.has_lost_events, now);
    if !new_locks.is_empty() || state.files.iter().any(|file| file.used_at == now) {
        state.changes.note(&state.files, now);
    }
    let mut events = Vec::new();
    for revoked in std::mem::take(&mut seen.revocations) {
        events.extend(state.take_revocation(revoked, now));
    }
    let newest_file = state.files.iter().map(|file| file.added_at).max();
    let had_listed_all = newest_file.is_some_and(|added| state.lookups.table.has_seen(added));
    state.take_answers(&mut seen, now);

    // From that follows which locks there are, and who holds those that count.
    let shown = state.evidence.shown_locks(&state.files, now);
    let locks: Vec<_> =
        shown.iter().map(|(lock, _)| *lock).chain(state.evidence.named_locks()).collect();
    state.files.recount(&locks, &state.evidence.open_files, &state.lookups);
    let mut replace = Vec::new();
    if seen.has_group {
        replace = state.files.disregard_agent_files(&locks);
    } else {
        // Under `lock.group` an old lockfile may have been opened before the group was set.
        state.files.lift_revocations(&locks, &state.lookups);
    }
    let present = state.present(shown, &locks, had_listed_all);
    let shown_locks = present.shown.iter().map(|(lock, _)| *lock).collect();
    let mut hold_events = Vec::new();
    let has_record_changed =
        state.holders.follow(present, now, &mut hold_events) | !seen.user_names.is_empty();
    if state.lists_every_holder() {
        state.holders.earlier.clear();
    }

    // Then come the decisions, and last the look-ups and the time of the next pass.
    let was_counting = state.those(Switch::is_counting);
    state.follow_demand(&locks, &seen, now);
    events.extend(state.switch(&seen, now));
    let revoke = state.enforce_max_hold(&seen, now);
    let identify = state.to_identify(new_locks);
    let is_idle = !state.asked.any() && !state.files.may_be_open() && !seen.has_other_agent;
    let close = state.files.close(&locks, is_idle, seen.has_group);
    let answers_status = state.answer_status(seen.is_status_asked, now);

    let plan = schedule::plan(
        schedule::Inputs {
            files: &state.files,
            evidence: &state.evidence,
            holders: &state.holders,
            changes: &state.changes,
            locks: &locks,
            shown_locks,
            asked: state.asked,
            has_other_agent: seen.has_other_agent,
            awaits_flocks_since: state.awaits_flocks_since(),
            overdue_since: state.max_hold.overdue_since,
        },
        &mut state.lookups,
        now,
    );
    let counting = state.those(Switch::is_counting);
    let has_follow_up = was_counting.without(counting).any()
        || state.those(Switch::is_resuming).any()
        || !identify.is_empty()
        || revoke.is_some();
    let deadlines = [
        has_follow_up.then_some(now),
        state.confirmed_free().any().then(|| state.resumes.ready_at(now)),
        state.status_asked_at.map(|at| at + STATUS_PATIENCE),
        state.max_hold.next,
    ];
    state.last_step_at = now;
    Actions {
        counting,
        has_record_changed,
        hold_events,
        events,
        answered_tickets: state.recorded_tickets(&identify),
        marks: Marks {
            in_use: state.those(Switch::is_marked),
            except_in: state.files.revoked_agent_files(),
        },
        identify,
        replace,
        revoke,
        close,
        answers_status,
        reads_table: plan.reads_table,
        scan: plan.scan,
        nameless_users: state.holders.users.nameless(now),
        next_pass: deadlines.into_iter().flatten().fold(plan.next_pass, Instant::min),
    }
}

impl State {
    /// Both resources stay released until the lock has been found free.
    pub fn new(now: Instant) -> Self {
        Self {
            files: Files::default(),
            evidence: Evidence::default(),
            lookups: Lookups::new(now),
            holders: Holders::default(),
            switches: Default::default(),
            resumes: RateLimit::starting(now, RESUME_BURST),
            max_hold: MaxHold::default(),
            changes: Changes::new(now),
            asked: Resources::NONE,
            status_asked_at: None,
            started_at: now,
            last_step_at: now,
        }
    }

    /// Whether the locks that were there at the start have been looked for and acted on.
    pub fn has_started(&self) -> bool {
        self.lookups.have_sought_flocks(self.started_at) && !self.those(Switch::is_resuming).any()
    }

    pub fn max_hold_error(&self) -> Option<&String> {
        self.max_hold.error.as_ref()
    }

    fn those(&self, is_so: impl Fn(&Switch) -> bool) -> Resources {
        Resources::those(|resource| is_so(&self.switches[resource as usize]))
    }

    /// Gives an event if the revocation takes anything back.
    fn take_revocation(&mut self, revoked: Revoked, now: Instant) -> Option<Event> {
        let Revoked { notice, lockfiles } = revoked;
        self.files.revoke(notice.revoked, &lockfiles, now);
        self.changes.note(&self.files, now);
        let resources = notice.revoked.intersection(self.asked);
        self.asked = self.asked.without(resources);
        let from = self.holders.in_brief(resources);
        resources.any().then_some(Event::Revoked { resources, from, cause: notice.cause })
    }

    fn take_answers(&mut self, seen: &mut Observation, now: Instant) {
        if let Some(answer) = seen.table.take()
            && let Some(as_of) = self.lookups.finish_table(&answer, now)
        {
            let has_lost_count = self.files.check_counts(&answer.found, as_of, now);
            if self.evidence.take_table(answer.found, as_of, now) || has_lost_count {
                self.changes.note(&self.files, now);
            }
        }
        if let Some(answer) = seen.scan.take()
            && let Some((as_of, is_of_all)) = self.lookups.finish_scan(&answer, now)
        {
            // A process may have been missed for want of a descriptor, and not of a lock.
            if answer.extent != Extent::Failed {
                self.holders.doubt(&answer.found.without_lock);
            }
            self.evidence.take_scan(answer.found, is_of_all, as_of, now);
        }
        for sighting in std::mem::take(&mut seen.identified) {
            self.evidence.take_identified(sighting, self.last_step_at);
        }
        self.evidence.forget_ended(&self.files, &self.lookups);
        self.holders.earlier.append(&mut seen.earlier_holds);
        for (uid, name) in &seen.user_names {
            self.holders.users.learn_name(*uid, name.clone());
        }
        if let Some(error) = seen.revocation_error.take() {
            self.max_hold.error = Some(format!("lock.max_hold: {error}"));
        }
    }

    /// The locks that count, and the processes that have them.
    fn present(&self, shown: Vec<(Lock, Instant)>, locks: &[Lock], are_new: bool) -> Present {
        // Whoever waits for a hand-over locks an agent file too, so such a lock is a hold only
        // where nothing else asks for the resource.
        let on_lockfiles = self.files.asked(locks, |lock| self.files.is_on_lockfile(lock));
        let not_asked = Resources::BOTH.without(on_lockfiles);
        let counted = |lock: Lock| {
            let lock = self.files.unrevoked(lock)?;
            if self.files.is_on_lockfile(&lock) { Some(lock) } else { lock.cut_to(not_asked) }
        };
        let named = self.evidence.processes.values().map(|report| Named {
            process: report.sighting.process.clone(),
            locks: report.sighting.locks.iter().copied().filter_map(counted).collect(),
            is_scanned: report.is_scanned,
        });
        Present {
            shown: shown.into_iter().filter_map(|(l, as_of)| Some((counted(l)?, as_of))).collect(),
            named: named.filter(|named| !named.locks.is_empty()).collect(),
            searched_as_of: self.lookups.all_processes.as_of,
            are_new,
        }
    }

    fn follow_demand(&mut self, locks: &[Lock], seen: &Observation, now: Instant) {
        let asked = self.files.asked(locks, |_| true);
        if asked != self.asked {
            self.asked = asked;
            self.changes.note(&self.files, now);
        }
        for resource in Resource::ALL {
            let is_wanted = asked.has(resource) || seen.has_other_agent;
            self.switches[resource as usize].follow_demand(is_wanted, now);
        }
    }

    /// As of when flocks have yet to be sought, before a resource that seems free may be used.
    fn awaits_flocks(&self, resource: Resource) -> Option<Instant> {
        let free_since = self.switches[resource as usize].free_since?;
        let doubtful = self.files.iter().filter(|f| f.may_hide_lock() && !f.revoked.has(resource));
        let moment = doubtful.map(|file| free_since.max(file.added_at)).max()?;
        (!self.lookups.have_sought_flocks(moment)).then_some(moment)
    }

    fn awaits_flocks_since(&self) -> Option<Instant> {
        Resource::ALL.into_iter().filter_map(|resource| self.awaits_flocks(resource)).max()
    }

    /// The resources that the agent is not using, although it is certain that nobody wants them.
    fn confirmed_free(&self) -> Resources {
        let seem_free = self.those(|switch| switch.free_since.is_some());
        Resources::those(|r| seem_free.has(r) && self.awaits_flocks(r).is_none())
    }

    fn switch(&mut self, seen: &Observation, now: Instant) -> Vec<Event> {
        self.resumes.spend(now, seen.switch_time.min(RESUME_COST) * SWITCH_SHARE);
        let may_resume =
            if self.resumes.is_ready(now) { self.confirmed_free() } else { Resources::NONE };
        let refusals = self.files.iter().map(|f| f.seen.refused_marks.without(f.revoked));
        let refused: Resources = refusals.collect();
        let was_handed_over = self.those(|switch| switch.is_handed_over);
        for resource in Resource::ALL {
            self.switches[resource as usize].advance(Inputs {
                is_asked: self.asked.has(resource),
                is_anothers: seen.has_other_agent,
                is_mark_refused: refused.has(resource),
                is_vacated: seen.vacated.has(resource),
                may_resume: may_resume.has(resource),
            });
        }
        if self.those(Switch::is_resuming).any() {
            self.resumes.spend(now, RESUME_COST);
        }
        let handed_over = self.those(|switch| switch.is_handed_over);
        let begun = handed_over.without(was_handed_over);
        let ended = was_handed_over.without(handed_over);
        let begins = || Event::HandedOver { resources: begun, to: self.holders.in_brief(begun) };
        let events = [begun.any().then(begins), ended.any().then_some(Event::Resumed(ended))];
        events.into_iter().flatten().collect()
    }

    fn enforce_max_hold(&mut self, seen: &Observation, now: Instant) -> Option<RevocationNotice> {
        let limit = seen.max_hold.filter(|_| !seen.has_other_agent);
        // A lock among those that are too many to follow may ask for either resource.
        let youngest = Resource::ALL.map(|resource| {
            let began = self.holders.youngest(resource)?;
            Some(began.max(self.evidence.excess_grew_at.unwrap_or(began)))
        });
        // Only a scan tells one anonymous lock from another.
        let has_anonymous = self.evidence.named_locks().any(|lock| lock.pid == 0);
        let has_looked = |moment| {
            !self.files.may_hide_lock()
                || (self.lookups.have_sought_flocks(moment)
                    && (!has_anonymous || self.lookups.all_processes.has_seen(moment)))
        };
        self.max_hold.decide(limit, youngest, has_looked, now)
    }

    /// The processes to name at once, while they wait for the agent. A ticket says all that there
    /// is to say of its process, so one that is known by its ticket is not named again.
    fn to_identify(&self, new_locks: Vec<Lock>) -> BTreeMap<i32, Vec<Lock>> {
        let is_known = |lock: &Lock| {
            let report = self.evidence.processes.get(&lock.pid);
            report.is_some_and(|r| r.sighting.locks.iter().any(|own| own.kind == LockKind::Ticket))
        };
        by_pid(new_locks.into_iter().filter(|lock| !is_known(lock)))
    }

    /// Every ticket but those of processes that have yet to be named.
    fn recorded_tickets(&self, identify: &BTreeMap<i32, Vec<Lock>>) -> Tickets {
        let all = self.files.lockfiles().flat_map(|file| &file.seen.tickets.found);
        Tickets {
            found: all.filter(|(_, pid)| !identify.contains_key(pid)).copied().collect(),
            is_complete: self.files.lockfiles().all(|file| file.seen.tickets.is_complete),
        }
    }

    fn lists_every_holder(&self) -> bool {
        self.lookups.have_sought_flocks(self.changes.last_in_doubt) && !self.holders.is_naming()
    }

    /// Says whether the status is to be answered now: when every holder is in it, or in good time.
    fn answer_status(&mut self, is_asked: bool, now: Instant) -> bool {
        if is_asked {
            self.status_asked_at.get_or_insert(now);
        }
        let is_settled = self.lists_every_holder();
        self.status_asked_at.take_if(|at| is_settled || now >= *at + STATUS_PATIENCE).is_some()
    }
}
