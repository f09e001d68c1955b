//! The agent's end of the lock: a thread that observes, calls [`step`], and acts.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};
use std::time::{Duration, Instant};

use super::control::Control;
use super::files::upkeep::Upkeep;
use super::locks::{Lock, LockSet};
use super::log_lines::{log_event, log_hold};
use super::observation::{EarlierHold, Observation, Scan, ScanRequest};
use super::observe::descriptors::{self, JobOfProcess};
use super::observe::query::Query;
use super::observe::table::LockTable;
use super::observe::target::Target;
use super::protocol::{FileRole, Marks, Resource, Resources};
use super::record::users;
use super::state::{Actions, Event, State, step};
use crate::os::rate_limit::RateLimit;
use crate::os::thread;
use crate::os::users::UserNames;

/// However users treat the files, the watcher wakes at most once in this time in the long run.
const WAKE_COST: Duration = Duration::from_millis(5);
const WAKE_BURST: Duration = Duration::from_secs(5);
/// How often the files are held against the config without an event, if the watcher is awake.
const REPAIR_INTERVAL: Duration = Duration::from_secs(5);
/// Without inotify, this is how long it takes to notice `hwperf unlock`.
const UNWATCHED_REPAIR_INTERVAL: Duration = Duration::from_secs(1);

/// A watcher whose files are open, which may take privilege that its threads will not have.
pub struct Watcher {
    control: Control,
    upkeep: Upkeep,
    earlier_holds: Vec<EarlierHold>,
}

pub struct WatcherHooks {
    /// Called when a gate has opened or closed.
    pub on_gate: Box<dyn Fn() + Send>,
    /// Called when the [`Control::stats`] have changed.
    pub on_stats: Box<dyn Fn() + Send>,
    pub job_of: Arc<JobOfProcess>,
}

impl Watcher {
    /// `uid` is the user that the agent will run as.
    pub fn for_agent(control: Control, uid: u32) -> Self {
        Self::open(control, Some(uid))
    }

    /// A tool's watcher makes no file and acknowledges nothing.
    pub fn for_tool(control: Control) -> Self {
        Self::open(control, None)
    }

    fn open(control: Control, owner: Option<u32>) -> Self {
        let mut upkeep = Upkeep::new(owner, control.policy());
        upkeep.reconcile();
        let earlier_holds = upkeep.take_over();
        Self { control, upkeep, earlier_holds }
    }

    /// Starts watching, and waits a moment for the locks that are already there to be acted on.
    pub fn start(self, hooks: WatcherHooks) -> io::Result<()> {
        let Self { control, upkeep, earlier_holds } = self;
        let mut table = LockTable::open();
        let table_error =
            table.error().map(|e| format!("flock may go unnoticed: /proc/locks: {e}"));
        let read_table = move |targets: Vec<_>| table.read(&targets);
        let job_of = hooks.job_of.clone();
        let scan =
            move |(request, targets): (_, Vec<_>)| descriptors::scan(request, &targets, &*job_of);
        let (starting, started) = channel();
        let now = Instant::now();
        let watcher = WatcherThread {
            state: State::new(now),
            table: Query::spawn("lock-table", control.waker.clone(), read_table)?,
            table_error,
            scans: Query::spawn("lock-scan", control.waker.clone(), scan)?,
            user_names: UserNames::new(control.waker.clone()),
            nameless_users: Vec::new(),
            marks: Marks::default(),
            next: Observation { earlier_holds, ..Observation::default() },
            reconcile_at: now,
            starting: Some(starting),
            control,
            upkeep,
            hooks,
        };
        thread::spawn("lock", move || watcher.run())?;
        started.recv_timeout(Duration::from_secs(1)).ok();
        Ok(())
    }
}

struct WatcherThread {
    state: State,
    control: Control,
    hooks: WatcherHooks,
    upkeep: Upkeep,
    reconcile_at: Instant,
    table: Query<Vec<Target>, LockSet>,
    table_error: Option<String>,
    scans: Query<(ScanRequest, Vec<Target>), Scan>,
    user_names: UserNames,
    nameless_users: Vec<u32>,
    marks: Marks,
    /// The outcomes of the last pass's actions, with which the next observation begins.
    next: Observation,
    /// Dropped once the state has started, which lets [`Watcher::start`] return.
    starting: Option<Sender<()>>,
}

impl WatcherThread {
    fn run(mut self) {
        let mut wakes = RateLimit::new(WAKE_BURST);
        loop {
            let (mut next_pass, is_urgent) = self.pass();
            // A hand-over and a resumption each take two passes, and the second must not wait.
            if is_urgent {
                (next_pass, _) = self.pass();
            }
            if self.upkeep.condition.is_incomplete {
                next_pass = next_pass.min(self.reconcile_at);
            }
            let now = Instant::now();
            wakes.spend(now, WAKE_COST);
            std::thread::sleep(wakes.ready_at(now) - now);
            self.control.waker.wait(self.upkeep.files.watches.readiness(), next_pass);
        }
    }

    /// Says when the next pass is due, and whether that is at once.
    fn pass(&mut self) -> (Instant, bool) {
        let seen = self.observe();
        let now = Instant::now();
        let actions = step(&mut self.state, seen, now);
        let next_pass = actions.next_pass;
        self.act(actions);
        (next_pass, next_pass <= now)
    }

    fn observe(&mut self) -> Observation {
        let mut seen = std::mem::take(&mut self.next);
        // The answers come first, so that every event which they may reflect is read too.
        seen.table = self.table.answer();
        seen.scan = self.scans.answer();
        let now = Instant::now();
        let events = self.upkeep.files.watches.read(now);
        let policy = self.control.policy();
        if events.has_path_changed
            || now >= self.reconcile_at
            || policy != self.upkeep.policy
            || self.upkeep.condition.other_agent.is_some()
        {
            self.upkeep.set_policy(policy);
            // A notice is posted after the files have been replaced. Reading it first makes sure
            // that every file which it concerns is then found to be no longer current.
            let notices = self.upkeep.read_notices();
            self.upkeep.reconcile();
            seen.earlier_holds.extend(self.upkeep.take_over());
            seen.revocations.extend(self.upkeep.new_revocations(notices));
            let is_unwatched = self.upkeep.files.lacks_events();
            self.reconcile_at =
                now + if is_unwatched { UNWATCHED_REPAIR_INTERVAL } else { REPAIR_INTERVAL };
        }
        seen.files = self.upkeep.files.mark_and_observe(&self.marks, &events);
        seen.has_lost_events = events.is_incomplete;
        seen.is_status_asked = events.is_incomplete
            || self.upkeep.files.lacks_events()
            || seen.files.iter().any(|file| file.role == FileRole::AgentFile && file.opens > 0);
        seen.vacated = Resources::those(|resource| self.control.gate(resource).is_vacated());
        seen.has_other_agent = self.upkeep.condition.other_agent.is_some();
        seen.has_group = self.upkeep.policy.group().is_some();
        seen.max_hold = self.upkeep.policy.max_hold;
        let name = |&uid: &u32| Some((uid, self.user_names.get(uid)?));
        seen.user_names.extend(self.nameless_users.iter().filter_map(name));
        seen
    }

    fn act(&mut self, actions: Actions) {
        self.set_gates(actions.counting);
        // The statistics come before the acknowledgement, so that a user finds the hold in them.
        let has_new_stats = actions.has_record_changed || !actions.events.is_empty();
        if actions.has_record_changed {
            self.publish_record();
        }
        let lengths: Vec<_> = actions.events.iter().map(|event| self.count(event)).collect();
        self.upkeep.files.answer_tickets(actions.answered_tickets);
        self.marks = actions.marks;
        self.upkeep.files.unmark_all_but(&self.marks);
        for (event, lasted) in actions.events.into_iter().zip(lengths) {
            log_event(event, lasted);
        }
        actions.hold_events.into_iter().for_each(log_hold);

        self.identify(actions.identify);
        if !actions.close.is_empty() {
            self.upkeep.close(&actions.close);
        }
        if !actions.replace.is_empty() {
            self.upkeep.replace_agent_files(&actions.replace);
        }
        if let Some(notice) = actions.revoke {
            let (revoked, error) = self.upkeep.revoke(notice);
            self.next.revocations.push(revoked);
            self.next.revocation_error = error.map(|error| error.to_string());
        }
        if actions.reads_table {
            self.table.ask(self.upkeep.files.targets());
        }
        if let Some(request) = actions.scan {
            self.scans.ask((request, self.upkeep.files.targets()));
        }
        self.ask_for_names(actions.nameless_users);
        if self.publish_condition(actions.answers_status) || has_new_stats {
            (self.hooks.on_stats)();
        }
        if self.state.has_started() {
            self.starting = None;
        }
    }

    fn set_gates(&mut self, counting: Resources) {
        let open = Resources::those(|resource| self.control.gate(resource).is_open());
        if open == counting {
            return;
        }
        let start = Instant::now();
        for resource in Resource::ALL {
            let gate = self.control.gate(resource);
            if counting.has(resource) { gate.open() } else { gate.close() }
        }
        (self.hooks.on_gate)();
        (self.hooks.on_stats)();
        self.next.switch_time = start.elapsed();
    }

    fn identify(&mut self, processes: BTreeMap<i32, Vec<Lock>>) {
        let identify = |(pid, locks)| descriptors::identify(pid, locks).ok();
        self.next.identified = processes.into_iter().filter_map(identify).collect();
    }

    /// The name service answers on another thread, which then wakes the watcher.
    fn ask_for_names(&mut self, uids: Vec<u32>) {
        self.user_names.retain(|uid| uids.contains(&uid));
        uids.iter().for_each(|&uid| _ = self.user_names.get(uid));
        self.nameless_users = uids;
    }

    /// Enters an event in the statistics. Gives the length of the hand-over that it ends, if any.
    fn count(&self, event: &Event) -> Option<Duration> {
        let mut stats = self.control.stats.lock();
        match *event {
            Event::HandedOver { resources, .. } => resources.iter().for_each(|r| stats.begin(r)),
            Event::Revoked { resources, .. } => stats.count_revocation(resources),
            Event::Resumed(resources) => {
                return resources.iter().filter_map(|r| stats.end(r)).max();
            }
        }
        None
    }

    fn publish_record(&self) {
        let mut holders = self.state.holders.list();
        let mut users = self.state.holders.users.list.clone();
        // Fetches wait for this mutex, so the old lists are freed after it is unlocked.
        let mut stats = self.control.stats.lock();
        std::mem::swap(&mut stats.holders, &mut holders);
        users::keep_rising(&mut users, &stats.users, Instant::now());
        std::mem::swap(&mut stats.users, &mut users);
    }

    /// Publishes the policy and the state of the files, and says whether anything has changed.
    fn publish_condition(&self, answers_status: bool) -> bool {
        let Upkeep { policy, condition, files, .. } = &self.upkeep;
        let problems = condition.problems.iter().chain(&self.table_error);
        let problems: Vec<_> = problems.chain(self.state.max_hold_error()).cloned().collect();
        let problem = problems.join("; ");
        let watched = files.lockfiles();
        let address = |file: &Option<_>| file.as_ref().map(Arc::as_ptr);
        let mut stats = self.control.stats.lock();
        let has_changed = answers_status
            || stats.problem != problem
            || stats.policy != *policy
            || stats.watched != watched
            || address(&stats.status_file) != address(&condition.status_file);
        stats.answers += u64::from(answers_status);
        stats.other_agent.clone_from(&condition.other_agent);
        stats.problem = problem;
        stats.policy = policy.clone();
        stats.watched = watched;
        let earlier_file = std::mem::replace(&mut stats.status_file, condition.status_file.clone());
        // Closing a file can be slow, and fetches wait for the mutex.
        drop(stats);
        drop(earlier_file);
        has_changed
    }
}
