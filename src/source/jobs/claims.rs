//! Which CPUs or sockets are claimed by one job alone, at a cost that does not grow with the jobs.

use rustc_hash::FxHashMap;

/// Stands for one run of a job, within the agent. A later job has a higher one.
pub type JobId = u32;

#[derive(Clone, Copy, Default)]
struct Claim {
    jobs: u32,
    /// The exclusive or of the jobs' ids, which is the id itself when only one job is left.
    ids: JobId,
}

impl Claim {
    fn only_job(self) -> Option<JobId> {
        (self.jobs == 1).then_some(self.ids)
    }
}

#[derive(Default)]
pub struct Claims(FxHashMap<u32, Claim>);

impl Claims {
    /// Gives the job that had the device to itself until now, if there is one.
    pub fn add(&mut self, device: u32, job: JobId) -> Option<JobId> {
        let claim = self.0.entry(device).or_default();
        std::mem::replace(claim, Claim { jobs: claim.jobs + 1, ids: claim.ids ^ job }).only_job()
    }

    /// Withdraws a claim that was added. Gives the job that now has the device to itself, if any.
    pub fn remove(&mut self, device: u32, job: JobId) -> Option<JobId> {
        let claim = self.0.get_mut(&device)?;
        *claim = Claim { jobs: claim.jobs - 1, ids: claim.ids ^ job };
        claim.only_job()
    }

    pub fn count(&self, device: u32) -> u32 {
        self.0.get(&device).map_or(0, |claim| claim.jobs)
    }

    /// Each device that only one job claims, with that job.
    pub fn unshared(&self) -> impl Iterator<Item = (u32, JobId)> {
        self.0.iter().filter_map(|(&device, claim)| Some((device, claim.only_job()?)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_job_that_loses_or_gains_a_device_of_its_own_is_named() {
        let mut claims = Claims::default();
        assert_eq!([5, 6, 9].map(|job| claims.add(0, job)), [None, Some(5), None]);
        assert_eq!([5, 9].map(|job| claims.remove(0, job)), [None, Some(6)]);
        assert_eq!(Vec::from_iter(claims.unshared()), [(0, 6)]);
    }
}
