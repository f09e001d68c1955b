//! Thousands of orders of events, held against three rules:
//!
//! 1. Nothing counts beside an acknowledged holder who has not been told.
//! 2. Counting always resumes.
//! 3. A user's attempt never fails or waits because of the agent.

use std::time::Duration;

use proptest::prelude::*;
use proptest::sample::Index;

use super::node::{Node, Proc};
use super::world::{Stage, User, Way};
use crate::lock::observation::Extent;
use crate::lock::protocol::Resources;

/// Long enough for the rarest poll, and for the longest wait after a look-up that has failed.
const SETTLING: Duration = Duration::from_secs(100);

#[derive(Clone, Debug)]
enum Happening {
    Open(Way),
    /// A new user goes as far as is possible before the agent next runs.
    Lock(Way),
    Advance(Index),
    AdvanceAll,
    LetGo(Index),
    PassOn(Index),
    End(Index),
    Pass,
    SourcesStop,
    AgentCatchesUp,
    TableIsRead,
    TableAnswers(Extent),
    DescriptorsAreRead,
    ScanAnswers(Extent),
    TimePasses(u64, Proc),
    EventsAreLost,
    ClosesAreMerged,
    Revoke,
    SetMaxHold(Option<u64>),
    MoveLockfile,
    DeleteLockfile,
    Kill,
    Start,
    Restart,
    Settle,
}

fn way() -> impl Strategy<Value = Way> {
    let resources = || (1..=3_u64).prop_map(Resources::from_bits);
    prop_oneof![
        4 => resources().prop_map(Way::Tool),
        2 => resources().prop_map(Way::Waiter),
        1 => resources().prop_map(Way::Posix),
        1 => resources().prop_map(Way::Ofd),
        2 => Just(Way::Flock),
    ]
}

fn happening() -> impl Strategy<Value = Happening> {
    use Happening::*;
    let extent = || prop_oneof![3 => Just(Extent::Whole), 1 => Just(Extent::Failed)];
    let proc = (prop::option::of(extent()), prop::option::of(extent()))
        .prop_map(|(table, scan)| Proc { table, scan });
    let by_users = prop_oneof![
        2 => way().prop_map(Open),
        4 => way().prop_map(Lock),
        4 => any::<Index>().prop_map(Advance),
        6 => Just(AdvanceAll),
        1 => any::<Index>().prop_map(LetGo),
        1 => any::<Index>().prop_map(PassOn),
        3 => any::<Index>().prop_map(End),
    ];
    let by_the_agent = prop_oneof![
        6 => Just(Pass),
        1 => Just(SourcesStop),
        4 => Just(AgentCatchesUp),
        1 => Just(TableIsRead),
        2 => extent().prop_map(TableAnswers),
        1 => Just(DescriptorsAreRead),
        2 => extent().prop_map(ScanAnswers),
        2 => (prop_oneof![1..100_u64, 100..2500_u64], proc).prop_map(|(ms, proc)| TimePasses(ms, proc)),
        1 => Just(Settle),
    ];
    let by_others = prop_oneof![
        Just(EventsAreLost),
        Just(ClosesAreMerged),
        Just(Revoke),
        prop::option::of(100..3000_u64).prop_map(SetMaxHold),
        Just(MoveLockfile),
        Just(DeleteLockfile),
        Just(Kill),
        Just(Start),
        Just(Restart),
    ];
    prop_oneof![4 => by_users, 4 => by_the_agent, 1 => by_others]
}

impl Node {
    fn pids(&self) -> Vec<i32> {
        self.world.users.iter().map(|user| user.pid).collect()
    }

    fn let_happen(&mut self, happening: Happening) {
        use Happening::*;
        let pids = self.pids();
        match happening {
            Advance(_) | LetGo(_) | PassOn(_) | End(_) if pids.is_empty() => {}
            Open(way) => _ = self.open(way),
            Lock(way) => {
                let pid = self.open(way);
                (0..4).for_each(|_| _ = self.advance(pid));
            }
            Advance(user) => _ = self.advance(*user.get(&pids)),
            AdvanceAll => pids.into_iter().for_each(|pid| _ = self.advance(pid)),
            LetGo(user) => self.let_go(*user.get(&pids)),
            PassOn(user) => _ = self.pass_on(*user.get(&pids)),
            End(user) => self.end(*user.get(&pids)),
            Pass => _ = self.pass(),
            SourcesStop => self.with_agent(|agent, world| agent.stop_sources(world)),
            AgentCatchesUp => self.assert_nobody_waits(),
            TableIsRead => self.with_agent(|agent, world| agent.read_table(world)),
            TableAnswers(extent) => {
                self.with_agent(|agent, world| agent.answer_table(extent, world))
            }
            DescriptorsAreRead => self.with_agent(|agent, world| agent.read_descriptors(world)),
            ScanAnswers(extent) => self.with_agent(|agent, world| agent.answer_scan(extent, world)),
            TimePasses(ms, proc) => self.run_for(Duration::from_millis(ms), proc),
            EventsAreLost => self.lose_events(),
            ClosesAreMerged => self.with_agent(|agent, _| {
                agent.files.values_mut().for_each(|file| file.closes = file.closes.min(1));
            }),
            Revoke => self.revoke(),
            SetMaxHold(ms) => self.set_max_hold(ms.map(Duration::from_millis)),
            MoveLockfile => self.move_lockfile(),
            DeleteLockfile => self.delete_lockfile(),
            Kill => self.kill(),
            Start => self.start(),
            Restart => {
                self.kill();
                self.start();
            }
            Settle => self.assert_counting_resumes(),
        }
        self.assert_nothing_counts_beside_a_holder();
    }

    /// The third rule. Once the sources have stopped, nothing keeps a user waiting: neither a
    /// look-up, for none is answered here, nor a timer, for no time passes.
    fn assert_nobody_waits(&mut self) {
        let is_waiting = |user: &&User| matches!(user.stage, Stage::Waiting(_) | Stage::Granted(_));
        loop {
            self.run_now();
            let Some(user) = self.world.users.iter().find(is_waiting).cloned() else { return };
            assert!(self.advance(user.pid), "the agent keeps {user:?} waiting");
        }
    }

    /// The second rule. Once look-ups work, the agent counts with what nobody holds, has stopped
    /// for every lock that counts, and lists just those who have one.
    fn assert_counting_resumes(&mut self) {
        self.start();
        let is_settled = |node: &Self| {
            let users = || node.world.users.iter();
            // A lock that was taken on a file after a revocation may or may not be honoured.
            let certain = |user: &User| user.resources().without(node.world.noticed(user.lockfile));
            let possible = |user: &User| user.resources().without(user.revoked);
            let listed = node.listed();
            let is_holder =
                |&pid: &i32| users().any(|user| user.pid == pid && possible(user).any());
            users().map(possible).collect::<Resources>().union(node.in_use()) == Resources::BOTH
                && !users().map(certain).collect::<Resources>().intersection(node.in_use()).any()
                && users().all(|user| !certain(user).any() || listed.contains(&user.pid))
                && listed.iter().all(is_holder)
        };
        assert!(
            self.run_until(SETTLING, Proc::WORKS, is_settled),
            "the agent uses {:?} and lists {:?} beside {:#?}",
            self.in_use(),
            self.listed(),
            self.world.users
        );
    }

    /// When all users have gone, the agent closes the old files and stops asking `/proc`.
    fn assert_it_goes_idle(&mut self) {
        self.pids().into_iter().for_each(|pid| self.end(pid));
        self.assert_counting_resumes();
        self.run_for(SETTLING, Proc::WORKS);
        self.run_for(10 * SETTLING, Proc::HANGS);
        let agent = self.agent.as_ref().unwrap();
        assert!(agent.table.is_none() && agent.scan.is_none(), "an idle agent asks /proc");
        assert_eq!((agent.files.len(), agent.counting), (2, Resources::BOTH));
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 3000, ..crate::seeded() })]

    #[test]
    fn the_rules_hold_in_every_order(
        max_hold in prop::option::of(500..3000_u64),
        starts_counting in any::<bool>(),
        happenings in prop::collection::vec(happening(), 0..60),
    ) {
        let mut node = Node::new(max_hold.map(Duration::from_millis));
        if starts_counting {
            node.assert_counting_resumes();
        }
        happenings.into_iter().for_each(|happening| node.let_happen(happening));
        node.assert_nobody_waits();
        node.assert_counting_resumes();
        node.assert_it_goes_idle();
    }
}
