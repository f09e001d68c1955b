//! One kernel event group: switched and read as a whole.

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use nix::errno::Errno;

use super::super::event::Encoding;
use super::super::plan::PmuOnCpu;
use super::freeze::ControllerWatch;
use super::sys::{self, CgroupRivals, EventOpener, HEADER};
use super::totals::{ScaledStep, Scaling, SeriesTotals};
use crate::os::stopwatch::Stopwatch;

/// A count at which a group is reopened. Before Linux 6.16, AMD's memory controller counters stop
/// for good near 2^48.
const NEAR_OVERFLOW: u64 = 1 << 46;

/// The least time between two readings of energy. RAPL is a side channel that grows with the
/// sampling rate.
const ENERGY_INTERVAL: Duration = Duration::from_millis(100);

/// A step that is scaled by more than this was multiplexed. Switching cgroups takes a group off its
/// counters for a moment even if all fit.
const LEAST_MULTIPLEXED: f64 = 1.005;

/// A counter's group, and its position in that group.
#[derive(Clone, Copy)]
pub struct MemberPosition {
    pub group: usize,
    pub member: usize,
}

/// Carries one member's counts, and the group's times, to the totals of a series.
#[derive(PartialEq)]
pub struct MemberFeed {
    pub member: u32,
    pub totals: u32,
    pub weight: f64,
    /// This feed's share of the totals' times, which are the mean over their feeds. It is 0 where
    /// no metric serves the times.
    pub share: f64,
}

/// What is known of a group before it is opened.
#[derive(Clone, Copy, Default)]
pub struct GroupTraits {
    pub site: PmuOnCpu,
    pub needs_counter: bool,
    pub is_divisible: bool,
    pub is_core: bool,
    pub is_energy: bool,
    /// The group's driver has no overflow timer, so the counters wrap or saturate unless they are
    /// read.
    pub overflows: bool,
}

/// How a group is doing, for those who must not hold the counters' mutex while they think.
#[derive(Clone, Copy, Default)]
pub struct GroupStatus {
    pub traits: GroupTraits,
    pub size: usize,
    pub is_starved: bool,
    pub is_unshared: bool,
    /// The group is on, but has shown neither that it can count nor that it cannot.
    pub is_unverified: bool,
    /// The group is on, but rotated out.
    pub awaits_rotation: bool,
    /// The group counts a memory controller for its socket's memory traffic.
    pub is_controller: bool,
    pub is_frozen: bool,
    pub is_biased: bool,
    /// The group has died or is about to saturate.
    pub needs_reopen: bool,
}

impl GroupStatus {
    /// Whether the group is starved, and may yet run in smaller parts.
    pub fn needs_split(&self) -> bool {
        self.is_starved && self.traits.is_divisible && self.size > 1
    }
}

pub struct EventGroup {
    pub traits: GroupTraits,
    /// The leader is first.
    members: Vec<OwnedFd>,
    counts: Vec<u64>,
    pub scaling: Scaling,
    pub feeds: Vec<MemberFeed>,
    /// Set for a memory controller's group.
    pub watch: Option<ControllerWatch>,
    /// The uncore of the group's socket runs but does not count, so its readings are thrown away.
    pub is_frozen: bool,
    /// Set for a group of the node that cgroups' groups may compete with.
    rivals: Option<CgroupRivals>,
    /// The group was multiplexed with cgroups' groups, which happens only while their CPU is busy.
    /// Scaling would take it for as idle as in the rest of the time, so the step is thrown away.
    pub is_biased: bool,
    on: bool,
    /// The agent has rotated the group out.
    is_resting: bool,
    /// The kernel has the group enabled, because it is on and not resting.
    is_enabled: bool,
    /// How long the group has been on but resting since the last reading.
    rested: Stopwatch,
    alive: bool,
    /// When the group was last read. `None` makes the next fetch read it.
    pub read_at: Option<Instant>,
    /// How long the group has surely been enabled since the last reading. It is `None` for a
    /// cgroup, whose time runs only while the cgroup does.
    expected: Option<Stopwatch>,
}

impl EventGroup {
    pub fn new(traits: GroupTraits, opener: &EventOpener, patience: Duration) -> Self {
        Self {
            traits,
            members: Vec::new(),
            counts: Vec::new(),
            scaling: Scaling::new(patience.as_nanos() as u64),
            feeds: Vec::new(),
            watch: None,
            is_frozen: false,
            rivals: opener.rivals.clone().filter(|_| traits.is_core),
            is_biased: false,
            on: false,
            is_resting: false,
            is_enabled: false,
            rested: Stopwatch::default(),
            alive: true,
            read_at: None,
            expected: (!opener.is_for_cgroup()).then(Stopwatch::default),
        }
    }

    /// Adds all of `events` or none, and gives the position of the first.
    pub fn join(&mut self, opener: &EventOpener, events: &[Encoding]) -> Result<usize, Errno> {
        let first = self.members.len();
        for &event in events {
            match opener.open(event, self.traits.site.cpu, self.leader()) {
                Ok(member) => self.members.push(member),
                Err(errno) => {
                    self.close_down_to(first);
                    return Err(errno);
                }
            }
        }
        self.counts.resize(self.members.len(), 0);
        Ok(first)
    }

    fn leader(&self) -> Option<&OwnedFd> {
        self.members.first()
    }

    /// Closes the members past `length`. The leader goes last, since members that outlived it would
    /// start to count on their own.
    fn close_down_to(&mut self, length: usize) {
        while self.members.len() > length {
            self.members.pop();
        }
    }

    pub fn is_alive(&self) -> bool {
        self.alive
    }

    pub fn is_on(&self) -> bool {
        self.on
    }

    pub fn is_resting(&self) -> bool {
        self.is_resting
    }

    /// Whether a fetch that began at `now` has yet to read the group.
    pub fn is_due(&self, now: Instant, min_interval: Duration) -> bool {
        let interval =
            if self.traits.is_energy { min_interval.max(ENERGY_INTERVAL) } else { min_interval };
        self.read_at.is_none_or(|then| then < now && now - then >= interval)
    }

    /// Whether its counts may be served to a fetch that found it on.
    pub fn has_counts(&self) -> bool {
        let is_silent = self.watch.as_ref().is_some_and(ControllerWatch::is_silent);
        self.alive && self.scaling.is_current() && !self.is_frozen && !self.is_biased && !is_silent
    }

    pub fn status(&self) -> GroupStatus {
        let (traits, is_starved) = (self.traits, self.scaling.is_starved());
        let may_not_run = traits.needs_counter && !self.scaling.has_run();
        let may_be_frozen = self.watch.as_ref().is_some_and(ControllerWatch::may_be_frozen);
        GroupStatus {
            traits,
            size: self.members.len(),
            is_starved,
            is_unshared: self.scaling.is_unshared(),
            is_unverified: self.on
                && (may_not_run || may_be_frozen)
                && !is_starved
                && !self.is_frozen,
            awaits_rotation: self.on && self.is_resting,
            is_controller: self.watch.is_some(),
            is_frozen: self.is_frozen,
            is_biased: self.is_biased,
            needs_reopen: !self.alive
                || traits.overflows && self.counts.iter().any(|&count| count > NEAR_OVERFLOW),
        }
    }

    /// The last raw reading of each member.
    pub fn counts(&self) -> &[u64] {
        &self.counts
    }

    pub fn switch(&mut self, on: bool) {
        self.on = on && self.alive;
        self.tell_kernel();
    }

    /// Rotates the group out or in. A resting group takes no counter, and its counts are scaled up
    /// for that time.
    pub fn rest(&mut self, is_resting: bool) {
        self.is_resting = is_resting;
        self.tell_kernel();
    }

    fn tell_kernel(&mut self) {
        let enable = self.on && !self.is_resting;
        if let Some(leader) = self.leader().filter(|_| enable != self.is_enabled) {
            let before = Instant::now();
            if sys::switch(leader, enable).is_ok() {
                self.note_switch(enable, before);
            } else {
                if !enable {
                    // Closing is slow, but it is the only other way to free the counters.
                    self.close_down_to(0);
                }
                (self.alive, self.on, self.is_enabled) = (false, false, false);
            }
        }
        match (self.on && self.is_resting, self.rested.is_running()) {
            (true, false) => self.rested.start(Instant::now()),
            (false, true) => drop(self.rested.stop(Instant::now())),
            _ => {}
        }
    }

    /// Records that the kernel has switched the group, in a call that began at `before`.
    fn note_switch(&mut self, is_enabled: bool, before: Instant) {
        self.is_enabled = is_enabled;
        match &mut self.expected {
            Some(expected) if is_enabled => expected.start(Instant::now()),
            Some(expected) => drop(expected.stop(before)),
            None => {}
        }
    }

    /// Reads the group and adds what is new to `totals`.
    pub fn read(&mut self, now: Instant, buffer: &mut Vec<u64>, totals: &mut [SeriesTotals]) {
        self.read_at = Some(now);
        if !self.alive {
            return;
        }
        buffer.resize(HEADER + self.members.len(), 0);
        if self.read_living(buffer).is_none() {
            self.switch(false);
            self.alive = false;
            return;
        }
        let rested = self.take_rested();
        // A cgroup's group that needs no counter misses nothing, whatever its two times say.
        let always_runs = self.expected.is_none() && !self.traits.needs_counter;
        let (enabled, running) = (buffer[1], buffer[if always_runs { 1 } else { 2 }]);
        let step = self.scaling.advance(enabled, running, rested.as_nanos() as u64);
        if step.running > 0 {
            self.is_biased = step.scale > LEAST_MULTIPLEXED
                && self.rivals.as_ref().is_some_and(CgroupRivals::exist);
        }
        let counts = &buffer[HEADER..];
        if let Some(watch) = &mut self.watch {
            watch.note(step, counts != self.counts);
        }
        if !self.is_frozen && !self.is_biased {
            let has_times = self.watch.is_none();
            for feed in &self.feeds {
                let member = feed.member as usize;
                let gained = counts[member].wrapping_sub(self.counts[member]);
                let totals = &mut totals[feed.totals as usize];
                // A driver's count that steps back is not an enormous one.
                if gained.cast_signed() > 0 {
                    totals.count.add(gained, feed.weight * step.scale);
                }
                if has_times {
                    totals.add_times(step, feed.share);
                }
            }
        }
        self.counts.copy_from_slice(counts);
    }

    /// Adds to the totals the times that a memory controller's watch had held back.
    pub fn add_times(&self, step: ScaledStep, totals: &mut [SeriesTotals]) {
        for feed in &self.feeds {
            totals[feed.totals as usize].add_times(step, feed.share);
        }
    }

    fn take_rested(&mut self) -> Duration {
        if self.rested.is_running() {
            let now = Instant::now();
            let rested = std::mem::take(&mut self.rested).total(now);
            self.rested.start(now);
            return rested;
        }
        std::mem::take(&mut self.rested).ended()
    }

    /// Reads the group, and fails if it has died. Taking a CPU offline ends its events for good,
    /// and silently: the group falls apart and its time stands still. So a time that is short of
    /// the clock's is checked by a second reading.
    fn read_living(&mut self, words: &mut [u64]) -> Option<()> {
        let Some(expected) = self.expected else { return self.read_members(words) };
        let least = expected.total(Instant::now()).as_nanos() as u64;
        self.read_members(words)?;
        let enabled = words[1];
        // The two clocks may differ by the most that NTP slews.
        if self.is_enabled && enabled.saturating_sub(self.scaling.enabled()) <= least - least / 1000
        {
            self.read_members(words).filter(|()| words[1] != enabled)?;
        }
        let expected = self.expected.insert(Stopwatch::default());
        if self.is_enabled {
            expected.start(Instant::now());
        }
        Some(())
    }

    fn read_members(&self, words: &mut [u64]) -> Option<()> {
        sys::read(self.leader()?, words)
    }
}

impl Drop for EventGroup {
    fn drop(&mut self) {
        self.close_down_to(0);
    }
}
