//! Decides which of the GPUs that a job is said to have been given are its own. No I/O.

use std::collections::BTreeMap;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::devices::{Device, Devices};
use crate::source::jobs::discovery::tracker::JobId;

/// Who says what a job was given, the most trusted first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Origin {
    Prolog,
    Mapping,
    /// The job's own, which its user may have forged.
    Environment,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Grant {
    pub origin: Origin,
    pub devices: Devices,
    /// How many GPUs the job was given, if the origin says. It is more than there are `devices` if
    /// some could not be found on the node.
    pub count: Option<usize>,
}

impl Grant {
    fn is_complete(&self) -> bool {
        self.count == Some(self.devices.len())
    }
}

/// What has been found of a job's GPUs over its whole life.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct GpuPast {
    /// The devices that it has held by a grant that nothing has contradicted.
    pub reserved: Devices,
    pub opened: Devices,
    /// How many GPUs it was granted if that is known, and who was last heard on that.
    pub granted: Option<(Origin, Option<usize>)>,
    /// The devices that it has opened against a grant. No grant without them is believed.
    ungranted: Devices,
    /// The devices that a later job has had while this one had no process.
    ceded: Devices,
}

/// A job that is said to have been given GPUs, or that has a process on one.
#[derive(Clone, Debug, Default)]
pub struct Claimant {
    /// The grants, the most trusted first.
    pub grants: Vec<Grant>,
    /// The devices on which it has a process.
    pub in_use: Devices,
    pub has_cgroup: bool,
    /// Whether it has any process, on a GPU or not.
    pub has_process: bool,
    pub start: Option<SystemTime>,
    pub past: GpuPast,
}

#[derive(Debug, Default, PartialEq)]
pub struct Verdict {
    /// The devices that the job holds by a grant.
    pub reserved: Devices,
    /// The first grant that its processes contradict, and the devices on which they do.
    pub contradicted: Option<(Grant, Devices)>,
    /// The devices that its environment names, but that another job has.
    pub refused: Devices,
    believed: Option<Grant>,
}

impl Verdict {
    fn is_from_environment(&self) -> bool {
        self.believed.as_ref().is_some_and(|grant| grant.origin == Origin::Environment)
    }
}

type Claimants = BTreeMap<JobId, Claimant>;
type Verdicts = BTreeMap<JobId, Verdict>;

/// Gives each job's verdict, and brings its past up to date.
pub fn decide(jobs: &mut Claimants) -> Verdicts {
    let mut verdicts = jobs.iter_mut().map(|(&id, job)| (id, job.choose_grant())).collect();
    release_from_jobs_without_processes(jobs, &mut verdicts);
    refuse_taken_to_environments(jobs, &mut verdicts);
    for (job, verdict) in jobs.values_mut().zip(verdicts.values()) {
        job.past.reserved.extend(&verdict.reserved);
        job.past.granted = granted(job.past.granted, verdict);
    }
    verdicts
}

impl Claimant {
    /// Takes the most trusted grant that the job's own processes do not contradict.
    fn choose_grant(&mut self) -> Verdict {
        let (past, mut verdict) = (&mut self.past, Verdict::default());
        past.opened.extend(&self.in_use);
        for grant in &self.grants {
            let is_outside =
                |device: &&Device| grant.is_complete() && !device.overlaps(&grant.devices);
            // An epilog takes the job out of one file after another, and may do so before the GPU
            // source has seen its processes go.
            let outside = self.in_use.iter().filter(is_outside);
            past.ungranted.extend(outside.filter(|device| !device.overlaps(&past.reserved)));
            let against: Devices = past.ungranted.iter().filter(is_outside).copied().collect();
            if against.is_empty() {
                verdict.reserved.clone_from(&grant.devices);
                verdict.believed = Some(grant.clone());
                break;
            }
            past.reserved.retain(|device| !grant.devices.contains(device));
            verdict.contradicted.get_or_insert((grant.clone(), against));
        }
        verdict
    }
}

/// A job without a process may be over, with its epilog lost. It gives way to a job that uses its
/// GPU, or that the prolog or a mapping file has given the GPU to later.
fn release_from_jobs_without_processes(jobs: &mut Claimants, verdicts: &mut Verdicts) {
    let in_use: Devices = jobs.values().flat_map(|job| &job.in_use).copied().collect();
    let mut ceded = BTreeMap::<_, Devices>::new();
    for ((&id, job), verdict) in jobs.iter().zip(verdicts.values()) {
        if !job.has_process && job.in_use.is_empty() && !verdict.is_from_environment() {
            let of_later_jobs = devices_of_later_jobs(job, jobs, verdicts);
            let lost = verdict.reserved.iter().filter(|device| device.overlaps(&of_later_jobs));
            ceded.insert(id, lost.chain(&job.past.ceded).copied().collect());
        }
    }
    for ((id, job), verdict) in jobs.iter_mut().zip(verdicts.values_mut()) {
        let lost = ceded.remove(id);
        if let Some(lost) = &lost {
            verdict.reserved.retain(|device| !lost.contains(device) && !device.overlaps(&in_use));
        }
        job.past.ceded = lost.unwrap_or_default();
    }
}

/// A cgroup is a sign of life, so a job that has one gives way only to a job that has a process.
fn devices_of_later_jobs(job: &Claimant, jobs: &Claimants, verdicts: &Verdicts) -> Devices {
    let mut devices = Devices::new();
    for (other, verdict) in jobs.values().zip(verdicts.values()) {
        if other.start > job.start && (other.has_process || !job.has_cgroup) {
            devices.extend(&other.in_use);
            devices.extend(verdict.reserved.iter().filter(|_| !verdict.is_from_environment()));
        }
    }
    devices
}

/// An environment gives a job only a GPU that no other job has. Of two that name the same GPU, that
/// of a job which has used it counts, and else that of the earlier job.
fn refuse_taken_to_environments(jobs: &Claimants, verdicts: &mut Verdicts) {
    let in_use: Devices = jobs.values().flat_map(|job| &job.in_use).copied().collect();
    let (mut taken, mut claims) = (Devices::new(), Vec::new());
    for ((&id, job), verdict) in jobs.iter().zip(verdicts.values()) {
        if verdict.is_from_environment() {
            let rank = |device: Device| (!device.overlaps(&job.past.opened), job.start);
            claims.extend(verdict.reserved.iter().map(|&device| (rank(device), id, device)));
        } else {
            taken.extend(&verdict.reserved);
        }
    }
    claims.sort_unstable();
    for (_, id, device) in claims {
        let is_used_by_another = device.overlaps(&in_use) && !device.overlaps(&jobs[&id].in_use);
        if !is_used_by_another && !device.overlaps(&taken) {
            taken.insert(device);
        } else if let Some(verdict) = verdicts.get_mut(&id) {
            verdict.reserved.remove(&device);
            verdict.refused.insert(device);
        }
    }
}

/// The new value of [`GpuPast::granted`]. What an epilog takes away does not lower it.
fn granted(
    before: Option<(Origin, Option<usize>)>,
    verdict: &Verdict,
) -> Option<(Origin, Option<usize>)> {
    let before = match verdict.contradicted {
        Some(_) => Some((Origin::Environment, None)),
        None => before,
    };
    let Some(grant) = &verdict.believed else { return before };
    let is_doubtful =
        verdict.is_from_environment() && !(grant.is_complete() && verdict.refused.is_empty());
    let count = grant.count.filter(|_| !is_doubtful);
    match before {
        Some((origin, _)) if origin < grant.origin => before,
        Some((Origin::Mapping, most)) if grant.origin == Origin::Mapping => {
            Some((Origin::Mapping, most.max(count)))
        }
        _ => Some((grant.origin, count)),
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::Origin::{Environment, Mapping, Prolog};
    use super::*;
    use crate::source::jobs::discovery::gpus::devices::names;

    fn boards(gpus: &[u32]) -> Devices {
        gpus.iter().map(|&gpu| Device { gpu, gpu_instance: None }).collect()
    }

    fn grant(origin: Origin, gpus: &[u32]) -> Grant {
        let devices = boards(gpus);
        Grant { origin, count: Some(devices.len()), devices }
    }

    /// Jobs with processes and these grants, numbered from 1 in the order of their starts.
    fn jobs(grants: impl IntoIterator<Item = Vec<Grant>>) -> Claimants {
        let job = |(id, grants)| {
            let start = Some(SystemTime::UNIX_EPOCH + Duration::from_secs(u64::from(id)));
            (id, Claimant { grants, has_process: true, start, ..Claimant::default() })
        };
        (1..).zip(grants).map(job).collect()
    }

    fn job(jobs: &mut Claimants, id: JobId) -> &mut Claimant {
        jobs.get_mut(&id).unwrap()
    }

    fn reserved(jobs: &mut Claimants) -> Vec<String> {
        decide(jobs).values().map(|verdict| names(&verdict.reserved)).collect()
    }

    fn counts(jobs: &Claimants) -> Vec<Option<usize>> {
        jobs.values().map(|job| job.past.granted?.1).collect()
    }

    #[test]
    fn a_contradicted_grant_leaves_no_trace_and_the_next_is_tried() {
        let mut jobs = jobs([vec![grant(Mapping, &[0, 1])]]);
        assert_eq!(reserved(&mut jobs), ["gpu0,gpu1"]);
        job(&mut jobs, 1).in_use = boards(&[1, 2]);
        assert_eq!(
            decide(&mut jobs)[&1].contradicted,
            Some((grant(Mapping, &[0, 1]), boards(&[2])))
        );
        job(&mut jobs, 1).in_use.clear();
        job(&mut jobs, 1).grants = vec![grant(Mapping, &[0])];
        assert_eq!(reserved(&mut jobs), [""]);
        assert_eq!((&jobs[&1].past.reserved, counts(&jobs)), (&boards(&[]), vec![None]));
        job(&mut jobs, 1).grants.push(grant(Environment, &[1, 2]));
        assert_eq!((reserved(&mut jobs), counts(&jobs)), (vec!["gpu1,gpu2".into()], vec![Some(2)]));
    }

    #[test]
    fn neither_a_part_of_a_grant_nor_an_epilog_is_contradicted() {
        let part = Grant { count: None, ..grant(Environment, &[2]) };
        let mut jobs = jobs([vec![grant(Mapping, &[0, 1])], vec![part]]);
        job(&mut jobs, 1).in_use = boards(&[0]);
        job(&mut jobs, 2).in_use = boards(&[3]);
        assert_eq!(reserved(&mut jobs), ["gpu0,gpu1", "gpu2"]);
        for grants in [vec![grant(Mapping, &[1])], vec![grant(Environment, &[])], vec![]] {
            job(&mut jobs, 1).grants = grants;
            assert_eq!(decide(&mut jobs)[&1].contradicted, None);
            assert_eq!(jobs[&1].past.reserved, boards(&[0, 1]));
            assert_eq!(counts(&jobs), [Some(2), None]);
        }
    }

    #[test]
    fn a_job_without_processes_gives_way_for_good_to_a_later_one_only() {
        let mut jobs = jobs([&[0, 1][..], &[1]].map(|gpus| vec![grant(Prolog, gpus)]));
        assert_eq!(reserved(&mut jobs), ["gpu0,gpu1", "gpu1"], "both run, as with shards");
        job(&mut jobs, 2).has_process = false;
        job(&mut jobs, 1).in_use = boards(&[1]);
        assert_eq!(reserved(&mut jobs), ["gpu0,gpu1", ""]);
        job(&mut jobs, 1).in_use.clear();
        job(&mut jobs, 1).has_process = false;
        job(&mut jobs, 1).has_cgroup = true;
        assert_eq!(reserved(&mut jobs), ["gpu0,gpu1", "gpu1"]);
        job(&mut jobs, 1).has_cgroup = false;
        assert_eq!(reserved(&mut jobs), ["gpu0", "gpu1"]);
        jobs.remove(&2);
        assert_eq!(reserved(&mut jobs), ["gpu0"]);
        job(&mut jobs, 1).has_process = true;
        assert_eq!(reserved(&mut jobs), ["gpu0,gpu1"]);
    }

    #[test]
    fn of_two_environments_the_earlier_counts_until_the_other_job_uses_the_gpu() {
        let mut jobs = jobs([&[0][..], &[0, 1]].map(|gpus| vec![grant(Environment, gpus)]));
        assert_eq!(reserved(&mut jobs), ["gpu0", "gpu1"]);
        assert_eq!(counts(&jobs), [Some(1), None]);
        for in_use in [&[0][..], &[]] {
            job(&mut jobs, 2).in_use = boards(in_use);
            assert_eq!(reserved(&mut jobs), ["", "gpu0,gpu1"]);
            assert_eq!(counts(&jobs), [None, Some(2)]);
        }
    }

    #[test]
    fn an_environment_gets_a_free_mig_instance_but_not_the_board() {
        let of = |origin, gpu_instance| {
            vec![Grant {
                origin,
                devices: [Device { gpu: 0, gpu_instance }].into(),
                count: Some(1),
            }]
        };
        let claims = [None, Some(1), Some(2)].map(|instance| of(Environment, instance));
        let mut jobs = jobs(claims.into_iter().chain([of(Prolog, Some(1))]));
        assert_eq!(reserved(&mut jobs), ["", "", "gpu0.gi2", "gpu0.gi1"]);
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(21), ..Config::default() })]

        #[test]
        fn a_later_jobs_environment_changes_nothing_for_the_others(
            others in prop::collection::vec(
                (
                    prop::sample::select(&[Prolog, Mapping, Environment][..]),
                    prop::collection::vec(0..4_u32, 0..3),
                    prop::collection::vec(0..4_u32, 0..2),
                    any::<bool>(),
                ),
                0..4,
            ),
            forged in prop::collection::vec(0..4_u32, 1..4),
        ) {
            let grants = others.iter().map(|(origin, gpus, ..)| vec![grant(*origin, gpus)]);
            let mut with = jobs(grants.chain([vec![grant(Environment, &forged)]]));
            for (job, (_, _, in_use, has_process)) in with.values_mut().zip(&others) {
                (job.in_use, job.has_process) = (boards(in_use), *has_process);
            }
            let mut without = with.clone();
            without.pop_last();
            let mut verdicts = decide(&mut with);
            let (_, forgers) = verdicts.pop_last().unwrap();
            prop_assert_eq!(&verdicts, &decide(&mut without));
            for (job, verdict) in without.values().zip(verdicts.values()) {
                prop_assert!(forgers.reserved.is_disjoint(&(&job.in_use | &verdict.reserved)));
            }
        }
    }
}
