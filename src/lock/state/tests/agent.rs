//! The watcher's thread as the simulation has it: the real `step` between a simulated observation
//! and simulated actions. Its look-ups and its sources move only when a test moves them.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::world::{Stage, User, World};
use crate::lock::locks::{LockSet, asked_by};
use crate::lock::observation::{
    Answer, EarlierHold, Extent, FileObservation, Observation, Revoked, Scan, ScanRequest,
};
use crate::lock::protocol::{FileRole, Inode, Marks, Resources, RevocationNotice};
use crate::lock::state::{Actions, State, step};
use crate::lock::ticket::Tickets;

#[derive(Default)]
pub struct OpenFile {
    /// The events that have not been read yet.
    pub opens: usize,
    pub closes: usize,
    /// The bytes that the agent has write-locked.
    pub marked: Resources,
    was_obsolete: bool,
    noticed: Resources,
    revoked_earlier: Resources,
}

/// A look-up under way. It sees the world at one moment, and its answer may arrive much later.
pub struct Run<Request, Found> {
    request: Request,
    targets: Vec<Inode>,
    found: Option<Found>,
}

/// What an agent leaves in its status for the next one.
#[derive(Default)]
pub struct Legacy {
    pub lockfiles: Vec<Inode>,
    holds: Vec<EarlierHold>,
}

pub struct Agent {
    pub state: State,
    pub files: BTreeMap<Inode, OpenFile>,
    /// The resources whose gates are open.
    pub counting: Resources,
    /// The resources that sources use, which they may go on doing after their gates have closed.
    pub in_use: Resources,
    pub answered: Tickets,
    pub max_hold: Option<Duration>,
    pub next: Observation,
    pub next_pass: Instant,
    pub table: Option<Run<(), LockSet>>,
    pub scan: Option<Run<ScanRequest, Scan>>,
    pub table_reads: usize,
    marks: Marks,
}

impl Agent {
    pub fn start(world: &World, legacy: Legacy, max_hold: Option<Duration>) -> Self {
        let mut agent = Self {
            state: State::new(world.now),
            files: BTreeMap::new(),
            counting: Resources::NONE,
            in_use: Resources::NONE,
            answered: Tickets::default(),
            max_hold,
            next: Observation { earlier_holds: legacy.holds, ..Observation::default() },
            next_pass: world.now,
            table: None,
            scan: None,
            table_reads: 0,
            marks: Marks::default(),
        };
        for lockfile in legacy.lockfiles {
            let noticed = world.noticed(lockfile);
            let is_open = world.users.iter().any(|user| user.lockfile == lockfile);
            if is_open && noticed != Resources::BOTH {
                let file = OpenFile { noticed, revoked_earlier: noticed, ..OpenFile::default() };
                agent.files.insert(lockfile, file);
            }
        }
        agent.open_current_files(world);
        agent
    }

    pub fn legacy(&self) -> Legacy {
        let hold = |holder: crate::lock::Holder| EarlierHold {
            pid: holder.process.as_ref().map(|process| process.pid),
            uid: holder.uid(),
            began: holder.began,
        };
        let lockfiles = self.files.keys().filter(|&&file| World::role(file) == FileRole::Lockfile);
        Legacy {
            lockfiles: lockfiles.copied().collect(),
            holds: self.state.holders.list().into_iter().map(hold).collect(),
        }
    }

    /// A new agent file is adopted with both marks, unless a user's lock is in the way.
    pub fn open_current_files(&mut self, world: &World) {
        self.files.entry(world.lockfile).or_default();
        let is_free = world.locks_on(world.agent_file).next().is_none();
        let marked = if is_free { Resources::BOTH } else { Resources::NONE };
        self.files.entry(world.agent_file).or_insert(OpenFile { marked, ..OpenFile::default() });
        self.wake(world);
    }

    pub fn wake(&mut self, world: &World) {
        self.next_pass = self.next_pass.min(world.now);
    }

    pub fn pass(&mut self, world: &mut World) {
        let seen = self.observe(world);
        world.now += Duration::from_micros(10);
        let actions = step(&mut self.state, seen, world.now);
        self.act(actions, world);
    }

    fn observe(&mut self, world: &mut World) -> Observation {
        self.reconcile(world);
        let mut seen = std::mem::take(&mut self.next);
        for (&inode, file) in &mut self.files {
            let role = World::role(inode);
            let mut refused_marks = Resources::NONE;
            if role == FileRole::AgentFile {
                let wanted = self.marks.for_file(inode);
                refused_marks = wanted.intersection(asked_by(&world.fcntl_locks(inode)));
                file.marked = file.marked.union(wanted.without(refused_marks));
            }
            seen.files.push(FileObservation {
                inode,
                role,
                is_current: world.is_current(inode),
                is_watched: true,
                opens: std::mem::take(&mut file.opens),
                closes: std::mem::take(&mut file.closes),
                refused_marks,
                locks: world.fcntl_locks(inode),
                tickets: world.tickets(inode),
                revoked_earlier: file.revoked_earlier,
            });
        }
        seen.vacated = Resources::BOTH.without(self.counting).without(self.in_use);
        seen.max_hold = self.max_hold;
        seen
    }

    fn act(&mut self, actions: Actions, world: &mut World) {
        self.next_pass = actions.next_pass;
        self.counting = actions.counting;
        self.in_use = self.in_use.union(actions.counting);
        self.answered = actions.answered_tickets;
        self.marks = actions.marks;
        for (&inode, file) in &mut self.files {
            file.marked = file.marked.intersection(self.marks.for_file(inode));
        }
        for (pid, locks) in actions.identify {
            self.next.identified.push(world.user(pid).sighting(locks));
        }
        self.files.retain(|inode, _| !actions.close.contains(inode));
        if let Some(notice) = actions.revoke {
            self.assert_all_had_their_time(notice.revoked, world);
            world.lockfile.number = world.new_number();
            world.agent_file.number = world.new_number();
            self.open_current_files(world);
            self.tell_holders(notice, |_, _| true, world);
        }
        let targets = || self.files.keys().copied().collect();
        if actions.reads_table {
            let run = Run { request: (), targets: targets(), found: None };
            assert!(self.table.replace(run).is_none(), "the table is read twice at once");
            self.table_reads += 1;
        }
        if let Some(request) = actions.scan {
            let run = Run { request, targets: targets(), found: None };
            assert!(self.scan.replace(run).is_none(), "there are two scans at once");
        }
    }

    fn assert_all_had_their_time(&self, revoked: Resources, world: &World) {
        // Other locks can be hidden for as long as look-ups hang, which max_hold does not wait for.
        let is_recorded =
            |user: &&User| user.way.takes_ticket() && matches!(user.stage, Stage::Running(_));
        for user in world.users.iter().filter(is_recorded) {
            if user.resources().without(user.revoked).intersection(revoked).any() {
                let age = world.now - user.locked_at;
                assert!(Some(age) >= self.max_hold, "a hold of {age:?} is cut short: {user:?}");
            }
        }
    }

    /// Finds the files that have been replaced, and the notices in them.
    pub fn reconcile(&mut self, world: &mut World) {
        for inode in self.files.keys().copied().collect::<Vec<_>>() {
            let revoked = world.noticed(inode).without(self.files[&inode].noticed);
            if revoked.any() {
                let notice = RevocationNotice { revoked, cause: "by root".into() };
                self.tell_holders(notice, |own, file| file.was_obsolete || own == inode, world);
            }
        }
        self.files.iter_mut().for_each(|(&own, file)| file.was_obsolete = !world.is_current(own));
    }

    fn tell_holders(
        &mut self,
        notice: RevocationNotice,
        is_concerned: impl Fn(Inode, &OpenFile) -> bool,
        world: &mut World,
    ) {
        let mut lockfiles = Vec::new();
        for (&inode, file) in &mut self.files {
            let is_old_lockfile =
                World::role(inode) == FileRole::Lockfile && !world.is_current(inode);
            if is_old_lockfile && is_concerned(inode, file) {
                file.noticed = file.noticed.union(notice.revoked);
                world.post_notice(inode, notice.revoked);
                lockfiles.push(inode);
            }
        }
        self.next.revocations.push(Revoked { notice, lockfiles });
    }

    /// The sources notice the gates that have closed.
    pub fn stop_sources(&mut self, world: &World) {
        if std::mem::replace(&mut self.in_use, self.counting) != self.counting {
            self.wake(world);
        }
    }

    pub fn read_table(&mut self, world: &World) {
        if let Some(Run { targets, found, .. }) = &mut self.table {
            found.get_or_insert_with(|| world.table(targets));
        }
    }

    pub fn read_descriptors(&mut self, world: &World) {
        if let Some(Run { request, targets, found }) = &mut self.scan {
            found.get_or_insert_with(|| world.scan(request, targets));
        }
    }

    pub fn answer_table(&mut self, extent: Extent, world: &World) {
        self.read_table(world);
        if let Some(run) = self.table.take() {
            self.next.table = Some(answer(run.found, extent));
            self.wake(world);
        }
    }

    pub fn answer_scan(&mut self, extent: Extent, world: &World) {
        self.read_descriptors(world);
        if let Some(run) = self.scan.take() {
            self.next.scan = Some(answer(run.found, extent));
            self.wake(world);
        }
    }
}

/// A look-up that has failed has found nothing.
fn answer<T: Default>(found: Option<T>, extent: Extent) -> Answer<T> {
    let found = found.filter(|_| extent != Extent::Failed).unwrap_or_default();
    Answer { found, extent, cpu_time: Duration::from_micros(100) }
}
