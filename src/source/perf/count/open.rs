//! Opens counters of a batch, switched off: as one group, or several if the kernel refuses that.

use std::time::Duration;

use nix::errno::Errno;
use perf_event_open_sys::bindings::{PERF_COUNT_SW_DUMMY, PERF_TYPE_SOFTWARE};

use super::super::event::Encoding;
use super::super::machine::PmuRole;
use super::super::plan::{CounterBatch, Plan};
use super::group::{EventGroup, GroupTraits, MemberPosition};
use super::sys::EventOpener;

/// How long a group may wait to run before it counts as starved.
pub const PATIENCE: Duration = Duration::from_secs(1);
/// The wait allowed for each multiplexed group. The kernel's usual interval is 1 to 10 ms.
const MUX_INTERVAL: Duration = Duration::from_millis(20);

/// Whether an event that failed to open in this way may open later.
pub fn is_transient(errno: Errno) -> bool {
    !matches!(
        errno,
        Errno::ENOENT | Errno::EINVAL | Errno::EOPNOTSUPP | Errno::E2BIG | Errno::ENOSYS
    )
}

pub struct OpenedBatch {
    pub groups: Vec<EventGroup>,
    /// Where each of the requested counters was opened, or why it was not.
    pub positions: Vec<Result<MemberPosition, Errno>>,
    traits: GroupTraits,
    patience: Duration,
    /// An event that nobody asked for, to lead each group.
    leader: Option<Encoding>,
}

impl OpenedBatch {
    /// Opens `counters`: all of the batch's, or those that failed or died since it was first opened.
    pub fn open(
        counters: &[usize],
        batch: &CounterBatch,
        plan: &Plan,
        opener: &EventOpener,
    ) -> Self {
        let pmu = &plan.machine.pmus[batch.pmu];
        let mut opened = Self {
            groups: Vec::new(),
            positions: Vec::with_capacity(counters.len()),
            traits: GroupTraits {
                site: batch.site,
                needs_counter: batch.needs_counter,
                is_divisible: batch.is_divisible,
                is_core: pmu.role == PmuRole::Core,
                is_energy: pmu.is_energy(),
                overflows: matches!(pmu.family(), "amd_umc" | "amd_df" | "amd_l3"),
            },
            patience: PATIENCE + MUX_INTERVAL * batch.mux_groups as u32,
            leader: batch.leader,
        };
        for bundle in counters.chunk_by(|&a, &b| plan.counters[a].bundle == plan.counters[b].bundle)
        {
            let events: Vec<Encoding> =
                bundle.iter().map(|&counter| plan.counters[counter].encoding).collect();
            match (events.len() > 1).then(|| opened.add(opener, &events)) {
                Some(Ok(())) => continue,
                Some(Err(errno)) if plan.counters[bundle[0]].is_grouped => {
                    opened.positions.extend(bundle.iter().map(|_| Err(errno)));
                    continue;
                }
                _ => {}
            }
            for event in events {
                if let Err(errno) = opened.add(opener, &[event]) {
                    opened.positions.push(Err(errno));
                }
            }
        }
        opened
    }

    /// Puts `events` together in the last group or, if the kernel finds no room there, in a new one.
    fn add(&mut self, opener: &EventOpener, events: &[Encoding]) -> Result<(), Errno> {
        let first = match self.groups.last_mut().map(|group| group.join(opener, events)) {
            Some(Ok(first)) => first,
            Some(Err(errno)) if !matches!(errno, Errno::EINVAL | Errno::E2BIG | Errno::ENOSPC) => {
                return Err(errno);
            }
            _ => {
                let mut group = EventGroup::new(self.traits, opener, self.patience);
                group.join(opener, self.leader.as_slice())?;
                let first = group.join(opener, events)?;
                if opener.is_for_cgroup() {
                    // When a CPU's last cgroup event is disabled, Linux stops keeping the cgroup's
                    // time, which then jumps. A member stays enabled when its leader is not.
                    let dummy = Encoding::new(PERF_TYPE_SOFTWARE, PERF_COUNT_SW_DUMMY.into());
                    group.join(opener, &[dummy])?;
                }
                self.groups.push(group);
                first
            }
        };
        let group = self.groups.len() - 1;
        let members = first..first + events.len();
        self.positions.extend(members.map(|member| Ok(MemberPosition { group, member })));
        Ok(())
    }
}
