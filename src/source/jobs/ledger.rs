//! Splits the growth of per-CPU or per-GPU counters among jobs. No I/O.
//!
//! Each step between two readings goes to whoever owned the device at the first of them. So a
//! reading at each change of owner is all that is needed, however seldom clients fetch.

use rustc_hash::FxHashMap;

use super::meters::{Kind, Meter};
use crate::metric::{MetricId, Value};

/// A job's instance id.
pub type JobId = u32;

/// By the instance id of a CPU or GPU, the one job that is charged with it.
pub type Owners = FxHashMap<u32, JobId>;

struct Mark {
    reading: u64,
    owner: Option<JobId>,
    /// Whether the latest reading of the meter had this device.
    is_fresh: bool,
}

#[derive(Default)]
struct Marks {
    by_device: FxHashMap<u32, Mark>,
    /// A counter that has just been opened may show up on some devices before others.
    readings_with_values: u8,
}

/// What one reading means for one job.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Share {
    pub growth: u64,
    /// Some device of the job was read, and none has just gone missing.
    pub is_current: bool,
}

#[derive(Default)]
pub struct Ledger {
    owners: Owners,
    marks: FxHashMap<MetricId, Marks>,
}

impl Ledger {
    /// Says whether every meter must now be read: that is, unless only jobs that are gone lose.
    pub fn assign(&mut self, owners: Owners, is_alive: impl Fn(JobId) -> bool) -> bool {
        let before = std::mem::replace(&mut self.owners, owners);
        if before.values().any(|&job| !is_alive(job)) {
            // Its id may come back with a later job.
            for mark in self.marks.values_mut().flat_map(|marks| marks.by_device.values_mut()) {
                mark.owner = mark.owner.filter(|&job| is_alive(job));
            }
        }
        let gains = self.owners.iter().any(|(device, job)| before.get(device) != Some(job));
        gains
            || before
                .iter()
                .any(|(device, &job)| !self.owners.contains_key(device) && is_alive(job))
    }

    pub fn settle(&mut self, meter: &Meter, values: &[(u32, Value)]) -> FxHashMap<JobId, Share> {
        #[derive(Default)]
        struct Sum {
            growth: u64,
            steps: u64,
            was_read: bool,
            has_lost: bool,
        }
        let marks = self.marks.entry(meter.source).or_default();
        marks.readings_with_values =
            (marks.readings_with_values + u8::from(!values.is_empty())).min(2);
        let mut missing: FxHashMap<u32, Mark> = std::mem::take(&mut marks.by_device);
        let mut sums: FxHashMap<JobId, Sum> = FxHashMap::default();
        marks.by_device.reserve(missing.len());
        for (device, reading) in
            values.iter().filter_map(|(id, value)| Some((*id, value.as_u64()?)))
        {
            if let Some(Mark { reading: before, owner: Some(job), .. }) = missing.remove(&device) {
                let sum = sums.entry(job).or_default();
                sum.growth = sum.growth.saturating_add(reading.saturating_sub(before));
                sum.steps += 1;
            }
            let owner = self.owners.get(&device).copied();
            owner.into_iter().for_each(|job| sums.entry(job).or_default().was_read = true);
            marks.by_device.insert(device, Mark { reading, owner, is_fresh: true });
        }
        for (device, mark) in missing {
            if let (Some(&job), true) = (self.owners.get(&device), mark.is_fresh) {
                sums.entry(job).or_default().has_lost = true;
            }
            marks.by_device.insert(device, Mark { is_fresh: false, ..mark });
        }
        let is_mean = matches!(meter.kind, Kind::Elapsed | Kind::Running { .. });
        let share = |sum: Sum| Share {
            growth: if is_mean { sum.growth / sum.steps.max(1) } else { sum.growth },
            is_current: sum.was_read && !sum.has_lost,
        };
        sums.into_iter().map(|(job, sum)| (job, share(sum))).collect()
    }

    /// For counters that go on while they cannot be read: a step that spans a change of owner
    /// is charged to nobody. Others stand still, so such a step is all the earlier owner's.
    pub fn drop_split_steps(&mut self) {
        for (device, mark) in self.marks.values_mut().flat_map(|marks| &mut marks.by_device) {
            mark.owner = mark.owner.filter(|job| self.owners.get(device) == Some(job));
        }
    }

    /// Whether some job's charge cannot begin until the meter is read again.
    pub fn is_behind(&self, meter: &Meter) -> bool {
        let Some(marks) = self.marks.get(&meter.source) else { return !self.owners.is_empty() };
        self.owners.iter().any(|(device, &job)| match marks.by_device.get(device) {
            Some(mark) => mark.owner != Some(job),
            None => marks.readings_with_values < 2,
        })
    }

    /// Whether the latest reading had a value for one of these devices.
    pub fn has_read(&self, meter: &Meter, mut devices: impl Iterator<Item = u32>) -> bool {
        let Some(marks) = self.marks.get(&meter.source) else { return false };
        devices.any(|device| marks.by_device.get(&device).is_some_and(|mark| mark.is_fresh))
    }

    pub fn retain(&mut self, is_kept: impl Fn(MetricId) -> bool) {
        self.marks.retain(|&source, _| is_kept(source));
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    const ID: MetricId = MetricId::new(2, 0);
    const COUNT: Meter = Meter { source: ID, target: ID, kind: Kind::Count, divisor: 1 };

    fn settle(ledger: &mut Ledger, meter: &Meter, values: &[u64], job: JobId) -> Share {
        let values: Vec<_> = (0..).zip(values.iter().map(|&value| value.into())).collect();
        ledger.settle(meter, &values).get(&job).copied().unwrap_or_default()
    }

    fn assign(ledger: &mut Ledger, owners: &[(u32, JobId)]) -> bool {
        ledger.assign(owners.iter().copied().collect(), |job| job != 0)
    }

    #[test]
    fn time_is_averaged_and_a_partial_reading_is_not_current() {
        let (mut ledger, time) = (Ledger::default(), Meter { kind: Kind::Elapsed, ..COUNT });
        assign(&mut ledger, &[(0, 1), (1, 1)]);
        settle(&mut ledger, &time, &[500, 700], 1);
        assert_eq!(
            settle(&mut ledger, &time, &[510, 730], 1),
            Share { growth: 20, is_current: true }
        );
        assert!(!settle(&mut ledger, &time, &[520], 1).is_current);
    }

    #[test]
    fn a_step_across_an_unread_change_of_owner_never_goes_to_the_newcomer() {
        for (goes_on_unread, expected) in [(false, 50), (true, 0)] {
            let mut ledger = Ledger::default();
            assign(&mut ledger, &[(0, 1)]);
            settle(&mut ledger, &COUNT, &[100], 1);
            assert!(assign(&mut ledger, &[(0, 2)]));
            settle(&mut ledger, &COUNT, &[], 1);
            if goes_on_unread {
                ledger.drop_split_steps();
            }
            assert!(ledger.is_behind(&COUNT));
            let shares = ledger.settle(&COUNT, &[(0, 150_u64.into())]);
            assert_eq!(shares.get(&1).map_or(0, |share| share.growth), expected);
            assert_eq!(shares[&2], Share { growth: 0, is_current: true });
            assert!(!ledger.is_behind(&COUNT));
        }
    }

    #[test]
    fn the_end_of_a_job_needs_no_reading() {
        let mut ledger = Ledger::default();
        assign(&mut ledger, &[(0, 0), (1, 1)]);
        assert!(!assign(&mut ledger, &[(1, 1)]));
        assert!(assign(&mut ledger, &[]));
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(417), failure_persistence: None, ..Config::default() })]
        #[test]
        fn each_job_gets_just_what_grew_while_it_owned_a_device(
            rounds in prop::collection::vec(
                (prop::array::uniform4((prop::option::of(1..4_u32), 0..1000_u64)), any::<bool>()),
                1..40,
            ),
        ) {
            let (mut ledger, mut counters) = (Ledger::default(), [7_u64; 4]);
            let (mut owed, mut charged) = ([0; 4], [0; 4]);
            let mut read = |ledger: &mut Ledger, counters: [u64; 4]| {
                let values: Vec<_> = (0..).zip(counters.map(Value::from)).collect();
                for (job, share) in ledger.settle(&COUNT, &values) {
                    charged[job as usize] += share.growth;
                }
            };
            for (devices, is_fetched) in rounds {
                let owners: Vec<_> = (0..).zip(devices).filter_map(|(n, d)| Some((n, d.0?))).collect();
                if assign(&mut ledger, &owners) || is_fetched {
                    read(&mut ledger, counters);
                }
                for (counter, (owner, growth)) in counters.iter_mut().zip(devices) {
                    *counter += growth;
                    owner.into_iter().for_each(|job| owed[job as usize] += growth);
                }
            }
            read(&mut ledger, counters);
            prop_assert_eq!(charged, owed);
        }
    }
}
