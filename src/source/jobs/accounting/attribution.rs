//! Splits the growth of the counters of CPUs, sockets or GPUs among jobs. No I/O.
//!
//! Each step between two readings goes to whoever owned the device at the first of them. So a
//! reading at each change of owner is all that is needed, however seldom clients fetch.

use rustc_hash::{FxHashMap, FxHashSet};

use super::inputs::{Input, InputKind};
use crate::metric::{MetricId, Value};
use crate::source::jobs::discovery::tracker::JobId;

/// By the instance id of a CPU or GPU, the one job that is charged with it.
pub type Owners = FxHashMap<u32, JobId>;

struct LastReading {
    reading: u64,
    owner: Option<JobId>,
    /// Whether the latest reading of the input had this device.
    is_fresh: bool,
}

#[derive(Default)]
struct LastReadings {
    by_device: FxHashMap<u32, LastReading>,
    /// How many readings have had any value, up to 2. A counter that has just been opened may show
    /// on some devices before others, so a device counts as lacking it only after the second.
    readings_with_values: u8,
}

/// What one reading means for one job.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct JobShare {
    pub growth: u64,
    /// Some device of the job was read, and none has just gone missing.
    pub is_current: bool,
}

#[derive(Default)]
pub struct Attribution {
    owners: Owners,
    /// The devices of jobs that have counters of their own. Such a job is charged only with the
    /// inputs whose sources are `left_out` of those counters.
    exact_owners: Owners,
    left_out: FxHashSet<MetricId>,
    last_readings: FxHashMap<MetricId, LastReadings>,
}

impl Attribution {
    /// Sets the owners, and says whether any device changes hands. If so, every input must be read.
    pub fn assign(&mut self, owners: Owners) -> bool {
        std::mem::replace(&mut self.owners, owners) != self.owners
    }

    /// As [`Self::assign`], for the jobs that have counters of their own.
    pub fn assign_exact(&mut self, owners: Owners) -> bool {
        std::mem::replace(&mut self.exact_owners, owners) != self.exact_owners
    }

    /// Sets what jobs' own counters lack, and says whether that changes. If so, every input must be
    /// read.
    pub fn set_left_out(&mut self, sources: &FxHashSet<MetricId>) -> bool {
        let has_changed = self.left_out != *sources;
        if has_changed {
            self.left_out.clone_from(sources);
        }
        has_changed
    }

    pub fn is_left_out(&self, input: &Input) -> bool {
        self.left_out.contains(&input.source)
    }

    /// Forgets the jobs that are not kept. Call it when jobs have gone, since a later job may get
    /// the same id.
    pub fn retain_jobs(&mut self, is_kept: impl Fn(JobId) -> bool) {
        self.owners.retain(|_, job| is_kept(*job));
        self.exact_owners.retain(|_, job| is_kept(*job));
        for last in self.last_readings.values_mut().flat_map(|last| last.by_device.values_mut()) {
            last.owner = last.owner.filter(|&job| is_kept(job));
        }
    }

    /// Takes a reading, and gives each job its share of the growth since the last.
    pub fn split(&mut self, input: &Input, values: &[(u32, Value)]) -> FxHashMap<JobId, JobShare> {
        #[derive(Default)]
        struct StepSum {
            growth: u64,
            steps: u64,
            was_read: bool,
            has_lost: bool,
        }
        let exact_owners = self.is_left_out(input).then_some(&self.exact_owners);
        let owner_of = |device| self.owners.get(&device).or_else(|| exact_owners?.get(&device));
        let last_readings = self.last_readings.entry(input.source).or_default();
        last_readings.readings_with_values =
            (last_readings.readings_with_values + u8::from(!values.is_empty())).min(2);
        let mut missing: FxHashMap<u32, LastReading> = std::mem::take(&mut last_readings.by_device);
        let mut sums: FxHashMap<JobId, StepSum> = FxHashMap::default();
        last_readings.by_device.reserve(missing.len());
        for (device, reading) in
            values.iter().filter_map(|(id, value)| Some((*id, value.as_u64()?)))
        {
            if let Some(LastReading { reading: before, owner: Some(job), .. }) =
                missing.remove(&device)
            {
                let sum = sums.entry(job).or_default();
                sum.growth = sum.growth.saturating_add(reading.saturating_sub(before));
                sum.steps += 1;
            }
            let owner = owner_of(device).copied();
            if let Some(job) = owner {
                sums.entry(job).or_default().was_read = true;
            }
            last_readings.by_device.insert(device, LastReading { reading, owner, is_fresh: true });
        }
        for (device, last) in missing {
            if last.is_fresh
                && let Some(&job) = owner_of(device)
            {
                sums.entry(job).or_default().has_lost = true;
            }
            last_readings.by_device.insert(device, LastReading { is_fresh: false, ..last });
        }
        let is_mean = matches!(input.kind, InputKind::Elapsed | InputKind::Running { .. });
        let share = |sum: StepSum| JobShare {
            growth: if is_mean { sum.growth / sum.steps.max(1) } else { sum.growth },
            is_current: sum.was_read && !sum.has_lost,
        };
        sums.into_iter().map(|(job, sum)| (job, share(sum))).collect()
    }

    /// Charges to nobody each step that spans a change of owner. Call it if the counters went on
    /// between the change and the next reading. Under the lock they stand still, and the step is
    /// rightly the earlier owner's.
    pub fn drop_split_steps(&mut self) {
        for (device, last) in
            self.last_readings.values_mut().flat_map(|last_readings| &mut last_readings.by_device)
        {
            let owner = self.owners.get(device).or(self.exact_owners.get(device));
            last.owner = last.owner.filter(|job| owner == Some(job));
        }
    }

    /// Whether some job's charge cannot begin until the input is read again.
    pub fn is_behind(&self, input: &Input) -> bool {
        let exact_owners = self.is_left_out(input).then_some(&self.exact_owners);
        let mut owners = self.owners.iter().chain(exact_owners.into_iter().flatten());
        let Some(last_readings) = self.last_readings.get(&input.source) else {
            return owners.next().is_some();
        };
        owners.any(|(device, &job)| match last_readings.by_device.get(device) {
            Some(last) => last.owner != Some(job),
            None => last_readings.readings_with_values < 2,
        })
    }

    /// Whether the latest reading had a value for one of these devices.
    pub fn has_read(&self, input: &Input, mut devices: impl Iterator<Item = u32>) -> bool {
        let Some(last_readings) = self.last_readings.get(&input.source) else { return false };
        devices.any(|device| last_readings.by_device.get(&device).is_some_and(|last| last.is_fresh))
    }

    /// Forgets the other inputs. The result holds their memory, to be freed outside any mutex.
    #[must_use]
    pub fn retain(&mut self, is_kept: impl Fn(MetricId) -> bool) -> Self {
        let last_readings = self.last_readings.extract_if(|&source, _| !is_kept(source)).collect();
        Self { last_readings, ..Self::default() }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    const ID: MetricId = MetricId::new(2, 0);
    const COUNT: Input = Input::new(ID, ID, InputKind::Count);

    fn split(attribution: &mut Attribution, input: &Input, values: &[u64], job: JobId) -> JobShare {
        let values: Vec<_> = (0..).zip(values.iter().map(|&value| value.into())).collect();
        attribution.split(input, &values).get(&job).copied().unwrap_or_default()
    }

    fn assign(attribution: &mut Attribution, owners: &[(u32, JobId)]) -> bool {
        attribution.assign(owners.iter().copied().collect())
    }

    #[test]
    fn time_is_averaged_and_a_partial_reading_is_not_current() {
        let (mut attribution, time) =
            (Attribution::default(), Input { kind: InputKind::Elapsed, ..COUNT });
        assign(&mut attribution, &[(0, 1), (1, 1)]);
        split(&mut attribution, &time, &[500, 700], 1);
        assert_eq!(
            split(&mut attribution, &time, &[510, 730], 1),
            JobShare { growth: 20, is_current: true }
        );
        assert!(!split(&mut attribution, &time, &[520], 1).is_current);
    }

    #[test]
    fn a_step_across_an_unread_change_of_owner_never_goes_to_the_newcomer() {
        for (goes_on_unread, expected) in [(false, 50), (true, 0)] {
            let mut attribution = Attribution::default();
            assign(&mut attribution, &[(0, 1)]);
            split(&mut attribution, &COUNT, &[100], 1);
            assert!(assign(&mut attribution, &[(0, 2)]));
            split(&mut attribution, &COUNT, &[], 1);
            if goes_on_unread {
                attribution.drop_split_steps();
            }
            assert!(attribution.is_behind(&COUNT));
            let shares = attribution.split(&COUNT, &[(0, 150_u64.into())]);
            assert_eq!(shares.get(&1).map_or(0, |share| share.growth), expected);
            assert_eq!(shares[&2], JobShare { growth: 0, is_current: true });
            assert!(!attribution.is_behind(&COUNT));
        }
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
            let (mut attribution, mut counters) = (Attribution::default(), [7_u64; 4]);
            let (mut owed, mut charged) = ([0; 4], [0; 4]);
            let mut read = |attribution: &mut Attribution, counters: [u64; 4]| {
                let values: Vec<_> = (0..).zip(counters.map(Value::from)).collect();
                for (job, share) in attribution.split(&COUNT, &values) {
                    charged[job as usize] += share.growth;
                }
            };
            for (devices, is_fetched) in rounds {
                let owners: Vec<_> = (0..).zip(devices).filter_map(|(n, d)| Some((n, d.0?))).collect();
                if assign(&mut attribution, &owners) || is_fetched {
                    read(&mut attribution, counters);
                }
                for (counter, (owner, growth)) in counters.iter_mut().zip(devices) {
                    *counter += growth;
                    if let Some(job) = owner {
                        owed[job as usize] += growth;
                    }
                }
            }
            read(&mut attribution, counters);
            prop_assert_eq!(charged, owed);
        }
    }
}
