//! A simulated node: what users, root and time can do to the agent.

use std::time::Duration;

use super::agent::{Agent, Legacy};
use super::world::{Stage, User, Way, World};
use crate::lock::observation::Extent;
use crate::lock::protocol::{Inode, Resources};

/// More passes than this with no time between them would be a busy loop.
const MOST_PASSES_AT_ONCE: usize = 30;

/// How look-ups end while time passes. `None` is a look-up that hangs.
#[derive(Clone, Copy, Debug)]
pub struct Proc {
    pub table: Option<Extent>,
    pub scan: Option<Extent>,
}

impl Proc {
    pub const WORKS: Self = Self { table: Some(Extent::Whole), scan: Some(Extent::Whole) };
    pub const HANGS: Self = Self { table: None, scan: None };
}

pub struct Node {
    pub world: World,
    pub agent: Option<Agent>,
    max_hold: Option<Duration>,
    legacy: Legacy,
}

impl Node {
    /// The agent has only just been started.
    pub fn new(max_hold: Option<Duration>) -> Self {
        let mut node =
            Self { world: World::new(), agent: None, max_hold, legacy: Legacy::default() };
        node.start();
        node
    }

    pub fn with_agent(&mut self, act: impl FnOnce(&mut Agent, &mut World)) {
        if let Some(agent) = &mut self.agent {
            act(agent, &mut self.world);
        }
    }

    pub fn start(&mut self) {
        if self.agent.is_none() {
            let legacy = std::mem::take(&mut self.legacy);
            self.agent = Some(Agent::start(&self.world, legacy, self.max_hold));
        }
    }

    pub fn kill(&mut self) {
        if let Some(agent) = self.agent.take() {
            self.legacy = agent.legacy();
        }
    }

    pub fn set_max_hold(&mut self, max_hold: Option<Duration>) {
        self.max_hold = max_hold;
        self.with_agent(|agent, world| {
            agent.max_hold = max_hold;
            agent.wake(world);
        });
    }

    /// `lock.path` is changed. An agent that is not running is started on the new config.
    pub fn move_lockfile(&mut self) {
        self.legacy.lockfiles.push(self.world.lockfile);
        self.replace_files();
        self.with_agent(Agent::reconcile);
        self.start();
    }

    /// The lockfile is deleted, and the agent makes another.
    pub fn delete_lockfile(&mut self) {
        self.with_agent(|agent, world| {
            world.lockfile.number = world.new_number();
            agent.open_current_files(world);
            agent.reconcile(world);
        });
    }

    /// `hwperf unlock`, which waits until the agent has opened the new files.
    pub fn revoke(&mut self) {
        self.with_agent(Agent::reconcile);
        let old = self.world.lockfile;
        self.replace_files();
        self.world.post_notice(old, Resources::BOTH);
    }

    fn replace_files(&mut self) {
        self.world.lockfile.number = self.world.new_number();
        self.world.agent_file.number = self.world.new_number();
        self.with_agent(|agent, world| agent.open_current_files(world));
    }

    fn raise_event(&mut self, inode: Inode, is_open: bool) {
        self.with_agent(|agent, world| {
            if let Some(file) = agent.files.get_mut(&inode) {
                *(if is_open { &mut file.opens } else { &mut file.closes }) += 1;
                agent.wake(world);
            }
        });
    }

    /// inotify's queue overflows.
    pub fn lose_events(&mut self) {
        self.with_agent(|agent, world| {
            agent.files.values_mut().for_each(|file| (file.opens, file.closes) = (0, 0));
            agent.next.has_lost_events = true;
            agent.wake(world);
        });
    }

    /// A new user opens the lockfile. Returns the pid.
    pub fn open(&mut self, way: Way) -> i32 {
        let pid = self.world.new_number() as i32;
        let World { lockfile, now, .. } = self.world;
        let revoked = Resources::NONE;
        self.world.users.push(User {
            pid,
            opener: pid,
            way,
            stage: Stage::Opened,
            lockfile,
            locked_at: now,
            revoked,
        });
        self.raise_event(lockfile, true);
        pid
    }

    /// The user goes one stage further. Returns false if the agent keeps the user waiting.
    pub fn advance(&mut self, pid: i32) -> bool {
        let user = self.world.user(pid).clone();
        let agent = self.agent.as_ref();
        let stage = match (user.way, user.stage) {
            (_, Stage::Opened) => {
                self.world.user(pid).locked_at = self.world.now;
                Stage::Locked
            }
            (way, Stage::Locked) if way.waits() => {
                if user.lockfile != self.world.lockfile {
                    return self.start_again(user);
                }
                self.raise_event(self.world.agent_file, true);
                Stage::Waiting(self.world.agent_file)
            }
            (_, Stage::Waiting(file)) => {
                let open_file = agent.and_then(|agent| agent.files.get(&file));
                if open_file.is_some_and(|open| open.marked.intersection(user.resources()).any()) {
                    return false;
                }
                Stage::Granted(file)
            }
            (way, Stage::Granted(file)) => {
                let answering =
                    agent.filter(|agent| way.takes_ticket() && agent.files.contains_key(&file));
                let ticket = (user.ticket(), pid);
                if answering.is_some_and(|agent| !agent.answered.found.contains(&ticket)) {
                    return false;
                }
                if !self.world.is_current(file) || !self.world.is_current(user.lockfile) {
                    return self.start_again(user);
                }
                Stage::Running(file)
            }
            (_, stage) => stage,
        };
        self.world.user(pid).stage = stage;
        true
    }

    fn start_again(&mut self, user: User) -> bool {
        self.end(user.pid);
        self.open(user.way);
        true
    }

    /// A user who did not wait lets go of the lock, and keeps the file open.
    pub fn let_go(&mut self, pid: i32) {
        let user = self.world.user(pid);
        if !user.way.waits() {
            user.stage = Stage::Opened;
            user.revoked = Resources::NONE;
        }
    }

    /// A flock's holder forks and ends, which raises no event. Returns the child's pid.
    pub fn pass_on(&mut self, pid: i32) -> i32 {
        let child = self.world.new_number() as i32;
        let user = self.world.user(pid);
        if user.way == Way::Flock {
            user.pid = child;
        }
        user.pid
    }

    pub fn end(&mut self, pid: i32) {
        let user = self.world.user(pid).clone();
        self.world.users.retain(|other| other.pid != pid);
        for inode in user.agent_file().into_iter().chain([user.lockfile]) {
            self.raise_event(inode, false);
        }
    }

    /// Makes one pass, if one is due.
    pub fn pass(&mut self) -> bool {
        let is_due = self.agent.as_ref().is_some_and(|agent| agent.next_pass <= self.world.now);
        if is_due {
            self.with_agent(Agent::pass);
            self.assert_nothing_counts_beside_a_holder();
        }
        is_due
    }

    /// The sources stop when they are told to, and the agent runs until it has nothing to do now.
    pub fn run_now(&mut self) {
        for _ in 0..MOST_PASSES_AT_ONCE {
            self.with_agent(|agent, world| agent.stop_sources(world));
            if !self.pass() {
                return;
            }
        }
        panic!("the agent does not go to sleep");
    }

    /// Lets time pass until `is_done`, but for no longer than `limit`. Says whether it is done.
    pub fn run_until(
        &mut self,
        limit: Duration,
        proc: Proc,
        is_done: impl Fn(&Self) -> bool,
    ) -> bool {
        const LOOKUP_TIME: Duration = Duration::from_millis(10);
        let end = self.world.now + limit;
        loop {
            self.run_now();
            if is_done(self) || self.world.now >= end {
                return is_done(self);
            }
            let Some(agent) = &mut self.agent else {
                self.world.now = end;
                continue;
            };
            let table = proc.table.filter(|_| agent.table.is_some());
            let scan = proc.scan.filter(|_| agent.scan.is_some());
            let answers_at = table.or(scan).map(|_| self.world.now + LOOKUP_TIME);
            self.world.now = answers_at.unwrap_or(agent.next_pass).min(end);
            table.inspect(|&extent| agent.answer_table(extent, &self.world));
            scan.inspect(|&extent| agent.answer_scan(extent, &self.world));
        }
    }

    pub fn run_for(&mut self, time: Duration, proc: Proc) {
        self.run_until(time, proc, |_| false);
    }

    /// The resources that the agent's sources use.
    pub fn in_use(&self) -> Resources {
        self.agent.as_ref().map_or(Resources::NONE, |agent| agent.in_use)
    }

    /// The pids in the list of holders, in order. The unnamed holder has the pid 0.
    pub fn listed(&self) -> Vec<i32> {
        let holders = self.agent.iter().flat_map(|agent| agent.state.holders.list());
        let mut pids: Vec<_> =
            holders.map(|h| h.process.map_or(0, |process| process.pid)).collect();
        pids.sort();
        pids
    }

    /// The first rule: nothing counts beside an acknowledged holder who has not been told.
    pub fn assert_nothing_counts_beside_a_holder(&self) {
        for user in self.world.users.iter().filter(|user| matches!(user.stage, Stage::Running(_))) {
            let promised = user.resources().without(self.world.noticed(user.lockfile));
            assert!(
                !promised.intersection(self.in_use()).any(),
                "the agent counts beside {user:?}"
            );
        }
    }
}
