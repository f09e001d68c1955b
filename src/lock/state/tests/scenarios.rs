//! Single orders of events, most of which would take a real agent many seconds.

use std::time::Duration;

use super::node::{Node, Proc};
use super::world::{Stage, Way};
use crate::lock::locks::MAX_LOCKS;
use crate::lock::observation::Extent;
use crate::lock::protocol::Resources;

const CPU: Resources = Resources { cpu: true, gpu: false };
const GPU: Resources = Resources { cpu: false, gpu: true };
const BOTH: Resources = Resources::BOTH;
const NONE: Resources = Resources::NONE;
const WAYS: [Way; 4] = [Way::Tool(BOTH), Way::Posix(BOTH), Way::Ofd(BOTH), Way::Flock];
const SECOND: Duration = Duration::from_secs(1);
const NO_DESCRIPTORS: Proc = Proc { scan: Some(Extent::Failed), ..Proc::WORKS };
const HUNG_TABLE: Proc = Proc { table: None, ..Proc::WORKS };

impl Node {
    fn counting(max_hold: Option<Duration>) -> Self {
        let mut node = Self::new(max_hold);
        node.wait(1);
        assert_eq!(node.in_use(), BOTH);
        node
    }

    fn wait(&mut self, seconds: u32) {
        self.run_for(seconds * SECOND, Proc::WORKS);
    }

    /// A new user locks, and `hwperf lock` goes on until its command runs.
    fn hold(&mut self, way: Way) -> i32 {
        let pid = self.open(way);
        for _ in 0..4 {
            assert!(self.advance(pid));
            self.run_now();
        }
        pid
    }

    fn restart(&mut self) {
        self.kill();
        self.start();
    }

    fn open_files(&self) -> usize {
        self.agent.as_ref().unwrap().files.len()
    }

    fn table_reads(&self) -> usize {
        self.agent.as_ref().unwrap().table_reads
    }

    /// Each user's uid, with 0 for the unknown user, and count of holds.
    fn counts(&self) -> Vec<(i32, u64)> {
        let users = self.agent.as_ref().unwrap().state.holders.users.list.iter();
        users.map(|user| (user.uid.unwrap_or(0) as i32, user.holds)).collect()
    }
}

#[test]
fn an_idle_agent_reads_the_table_once_and_a_tools_hold_once_after_each_end_of_it() {
    let mut node = Node::counting(None);
    node.wait(86_400);
    assert_eq!(node.table_reads(), 1);
    let pid = node.open(Way::Tool(BOTH));
    (0..2).for_each(|_| _ = node.advance(pid));
    node.wait(3600);
    node.end(pid);
    node.run_for(SECOND, Proc::HANGS);
    assert_eq!(node.in_use(), BOTH);
    node.wait(3600);
    assert_eq!(node.table_reads(), 3);
}

#[test]
fn a_young_hold_has_all_its_time_after_an_old_one_is_revoked_and_the_agent_restarts() {
    let mut node = Node::counting(Some(25 * SECOND));
    node.hold(Way::Tool(GPU));
    node.wait(19);
    node.hold(Way::Tool(CPU));
    node.wait(7);
    assert_eq!(node.in_use(), GPU);
    node.restart();
    node.wait(17);
    assert_eq!(node.in_use(), GPU);
    node.wait(2);
    assert_eq!(node.in_use(), BOTH);
}

#[test]
fn a_young_hold_has_all_its_time_beside_any_number_of_old_ones() {
    let many = [(Way::Posix(BOTH), 300), (Way::Posix(BOTH), MAX_LOCKS + 1)];
    for (way, old_holds) in WAYS.map(|way| (way, 1)).into_iter().chain(many) {
        let mut node = Node::counting(Some(20 * SECOND));
        for _ in 0..old_holds {
            let pid = node.open(way);
            node.advance(pid);
        }
        // A lock on a file that has long been open raises no event.
        let young = node.open(way);
        node.wait(14);
        assert_eq!(node.listed().len(), old_holds.min(256));
        node.advance(young);
        node.wait(19);
        assert_eq!(node.in_use(), NONE, "{way:?} beside {old_holds}");
        node.wait(8);
        assert_eq!(node.in_use(), BOTH, "{way:?} beside {old_holds}");
    }
}

#[test]
fn max_hold_does_not_wait_for_ever_on_look_ups_that_hang() {
    let mut node = Node::counting(Some(10 * SECOND));
    node.hold(Way::Posix(BOTH));
    node.run_for(13 * SECOND, Proc::HANGS);
    assert_eq!(node.world.users[0].revoked, BOTH);
}

#[test]
fn a_holder_that_could_not_be_scanned_for_want_of_descriptors_is_scanned_again() {
    let mut node = Node::counting(None);
    node.open(Way::Flock);
    let holder = node.hold(Way::Flock);
    node.wait(1);
    assert_eq!(node.listed(), [holder]);
    node.end(holder);
    node.run_for(8 * SECOND, NO_DESCRIPTORS);
    node.wait(31);
    assert_eq!((node.in_use(), node.listed()), (BOTH, vec![]));
}

#[test]
fn an_old_lockfile_is_closed_after_a_restart_under_a_hold_whatever_became_of_the_look_ups() {
    for trouble in [Proc::WORKS, NO_DESCRIPTORS, HUNG_TABLE, Proc::HANGS] {
        let mut node = Node::counting(None);
        let holder = node.hold(Way::Flock);
        node.restart();
        node.delete_lockfile();
        node.wait(60);
        assert_eq!((node.in_use(), node.open_files()), (NONE, 3));
        node.end(holder);
        node.run_for(8 * SECOND, trouble);
        node.wait(31);
        assert_eq!((node.in_use(), node.open_files()), (BOTH, 2), "{trouble:?}");
    }
}

#[test]
fn a_scan_stands_in_for_a_table_that_hangs() {
    let mut node = Node::counting(None);
    for way in WAYS {
        let holder = node.hold(way);
        node.run_for(SECOND, HUNG_TABLE);
        assert_eq!((node.in_use(), node.listed()), (NONE, vec![holder]), "{way:?}");
        node.end(holder);
        node.run_for(SECOND, HUNG_TABLE);
        assert_eq!(node.in_use(), BOTH, "{way:?}");
    }
}

#[test]
fn a_flock_that_a_child_inherits_stays_one_hold_with_its_age() {
    for proc in [Proc::WORKS, HUNG_TABLE] {
        let mut node = Node::counting(Some(60 * SECOND));
        let parent = node.hold(Way::Flock);
        node.run_for(30 * SECOND, proc);
        let child = node.pass_on(parent);
        node.run_for(20 * SECOND, proc);
        assert_eq!((node.listed(), node.counts()), (vec![child], vec![(parent, 1)]), "{proc:?}");
        node.run_for(12 * SECOND, proc);
        assert_eq!(node.in_use(), BOTH, "{proc:?}");
    }
}

#[test]
fn a_late_answer_brings_no_ended_hold_back() {
    for way in WAYS {
        let mut node = Node::counting(None);
        let first = node.hold(way);
        node.wait(1);
        node.open(Way::Flock);
        node.run_now();
        node.with_agent(|agent, world| {
            agent.read_table(world);
            agent.read_descriptors(world);
        });
        node.world
            .users
            .iter()
            .map(|u| u.pid)
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|p| node.end(p));
        node.run_now();
        let second = node.hold(Way::Tool(BOTH));
        node.wait(10);
        assert_eq!(node.counts(), [(first, 1), (second, 1)], "{way:?}");
    }
}

#[test]
fn a_table_that_outlasts_a_whole_flock_causes_no_second_hand_over() {
    let mut node = Node::counting(None);
    let holder = node.hold(Way::Flock);
    node.with_agent(|agent, world| agent.read_table(world));
    node.run_for(SECOND, HUNG_TABLE);
    node.end(holder);
    node.lose_events();
    node.run_for(SECOND, HUNG_TABLE);
    assert_eq!(node.in_use(), BOTH);

    node.with_agent(|agent, world| agent.answer_table(Extent::Whole, world));
    node.run_now();
    assert_eq!((node.in_use(), node.counts()), (BOTH, vec![(holder, 1)]));
}

#[test]
fn a_flock_whose_open_inotify_merged_with_another_is_found() {
    let mut node = Node::counting(None);
    let [brief, holder] = [Way::Flock; 2].map(|way| node.open(way));
    node.with_agent(|agent, world| agent.files.get_mut(&world.lockfile).unwrap().opens = 1);
    node.end(brief);
    node.advance(holder);
    node.wait(3);
    assert_eq!((node.in_use(), node.listed()), (NONE, vec![holder]));
}

#[test]
fn a_holder_that_no_descriptor_shows_is_listed_without_a_name_and_limited() {
    let mut node = Node::counting(Some(60 * SECOND));
    node.hold(Way::MappedFlock);
    node.wait(59);
    assert_eq!((node.in_use(), node.listed(), node.counts()), (NONE, vec![0], vec![(0, 1)]));
    node.wait(3);
    assert_eq!(node.in_use(), BOTH);
}

#[test]
fn a_source_that_is_stuck_delays_the_acknowledgement_but_not_the_resumption() {
    let mut node = Node::counting(None);
    let pid = node.open(Way::Tool(GPU));
    (0..2).for_each(|_| _ = node.advance(pid));
    while node.pass() {}
    assert!(!node.advance(pid) && matches!(node.world.user(pid).stage, Stage::Waiting(_)));
    node.end(pid);
    while node.pass() {}
    assert_eq!(node.agent.unwrap().counting, BOTH);
}
