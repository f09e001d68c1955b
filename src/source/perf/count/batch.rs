//! A planned batch, opened: one group, or several if the kernel would not take it whole.

use std::time::Duration;

use nix::errno::Errno;

use super::super::event::Encoding;
use super::super::plan::{Batch, Plan};
use super::group::Group;
use super::sys::Opener;

/// How long a group may wait for its first turn before it counts as starved.
pub const PATIENCE: Duration = Duration::from_secs(1);
/// Above the kernel's usual multiplexing interval of 1 to 10 ms.
const TURN: Duration = Duration::from_millis(20);
/// Before Linux 6.16, AMD's memory controller counters stop for good near 2^48.
const WORN: u64 = 1 << 46;

/// What makes an open batch reusable under a new plan.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Signature {
    pub pmu_type: u32,
    pub cpu: u32,
    events: Vec<Encoding>,
}

impl Signature {
    pub fn of(batch: &Batch, plan: &Plan) -> Self {
        let events =
            batch.counters.iter().map(|&counter| plan.counters[counter].encoding).collect();
        Self { pmu_type: plan.machine.pmus[batch.pmu].kind, cpu: batch.cpu, events }
    }
}

/// A counter's group within its batch, and its position in that group.
#[derive(Clone, Copy)]
pub struct Seat {
    pub group: usize,
    pub member: usize,
}

pub struct OpenBatch {
    pub signature: Signature,
    pub groups: Vec<Group>,
    /// For each of the batch's counters.
    pub seats: Vec<Result<Seat, Errno>>,
    pub scarce: bool,
    pub divisible: bool,
    pub energy: bool,
    /// Its driver has no overflow timer, so the counters wrap or saturate unless we read them.
    pub overflows: bool,
}

/// Whether an event that failed to open in this way may open later.
pub fn may_pass(errno: Errno) -> bool {
    !matches!(
        errno,
        Errno::ENOENT | Errno::EINVAL | Errno::EOPNOTSUPP | Errno::E2BIG | Errno::ENOSYS
    )
}

impl OpenBatch {
    pub fn open(batch: &Batch, plan: &Plan, opener: &Opener) -> Self {
        let pmu = &plan.machine.pmus[batch.pmu];
        let mut opened = Self {
            signature: Signature::of(batch, plan),
            groups: Vec::new(),
            seats: Vec::with_capacity(batch.counters.len()),
            scarce: batch.scarce,
            divisible: batch.divisible,
            energy: pmu.is_energy(),
            overflows: matches!(pmu.family(), "amd_umc" | "amd_df" | "amd_l3"),
        };
        for bundle in
            batch.counters.chunk_by(|&a, &b| plan.counters[a].bundle == plan.counters[b].bundle)
        {
            let events: Vec<Encoding> =
                bundle.iter().map(|&counter| plan.counters[counter].encoding).collect();
            if events.len() > 1 && opened.seat(batch, opener, &events).is_ok() {
                continue;
            }
            for event in events {
                if let Err(errno) = opened.seat(batch, opener, &[event]) {
                    opened.seats.push(Err(errno));
                }
            }
        }
        opened
    }

    /// Puts `events` together in the last group or, if the kernel finds no room there, in a new one.
    fn seat(&mut self, batch: &Batch, opener: &Opener, events: &[Encoding]) -> Result<(), Errno> {
        let first = match self.groups.last_mut().map(|group| group.join(opener, batch.cpu, events))
        {
            Some(Ok(first)) => first,
            Some(Err(errno)) if !matches!(errno, Errno::EINVAL | Errno::E2BIG | Errno::ENOSPC) => {
                return Err(errno);
            }
            _ => {
                let mut group = Group::new(opener, PATIENCE + TURN * batch.turns as u32);
                group.join(opener, batch.cpu, batch.leader.as_slice())?;
                let first = group.join(opener, batch.cpu, events)?;
                self.groups.push(group);
                first
            }
        };
        let group = self.groups.len() - 1;
        self.seats.extend((first..first + events.len()).map(|member| Ok(Seat { group, member })));
        Ok(())
    }

    /// A group is on, but has shown neither that it can run nor that it cannot.
    pub fn is_unproven(&self) -> bool {
        let unproven = |group: &Group| !group.meter.has_run() && !group.meter.is_starved();
        self.scarce && self.groups.iter().any(|group| group.is_on() && unproven(group))
    }

    pub fn is_starved(&self) -> bool {
        self.groups.iter().any(|group| group.meter.is_starved())
    }

    /// A group has died or is about to saturate.
    pub fn is_spent(&self) -> bool {
        let worn =
            |group: &Group| self.overflows && group.counts().iter().any(|&count| count > WORN);
        self.groups.iter().any(|group| !group.is_alive() || worn(group))
    }

    /// Opening it again might give more counters.
    pub fn is_incomplete(&self) -> bool {
        self.seats.iter().any(|seat| seat.is_err_and(may_pass))
    }
}
