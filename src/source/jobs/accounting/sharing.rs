//! Which job has which CPUs and sockets to itself. A change to one job costs work only for that job,
//! and for those that thereby gain or lose a CPU or a socket of their own.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use super::attribution::Owners;
use super::job::Job;
use crate::os::cpulist::CpuList;
use crate::source::jobs::claims::{Claims, JobId};

#[derive(Default)]
pub struct Sharing {
    /// The online CPUs of each socket.
    topology: BTreeMap<u32, CpuList>,
    cpus: Claims,
    sockets: Claims,
    /// The jobs whose sharing has to be worked out again.
    affected: BTreeSet<JobId>,
    /// The names of the jobs that have no counts, because no CPU is known to be their own.
    pub without_own_cpus: BTreeSet<String>,
}

impl Sharing {
    pub fn set_topology(
        &mut self,
        topology: BTreeMap<u32, CpuList>,
        jobs: &mut BTreeMap<JobId, Job>,
    ) {
        if topology != self.topology {
            self.topology = topology;
            jobs.iter_mut().for_each(|(&id, job)| self.enter(id, job));
        }
    }

    /// Enters what a job's info claims, in place of what it claimed before.
    pub fn enter(&mut self, id: JobId, job: &mut Job) {
        self.withdraw(id, job);
        let cpus = job.info.claimed_cpus();
        let is_touched = |own: &CpuList| cpus.iter().any(|cpu| own.contains(cpu));
        let touched = self.topology.iter().filter(|(_, own)| is_touched(own));
        job.claimed_sockets = touched.map(|(&socket, _)| socket).collect();
        self.affected.extend(cpus.iter().filter_map(|cpu| self.cpus.add(cpu, id)));
        self.affected.extend(job.claimed_sockets.iter().filter_map(|&s| self.sockets.add(s, id)));
        self.affected.insert(id);
        job.claimed_cpus = cpus;
    }

    pub fn withdraw(&mut self, id: JobId, job: &Job) {
        self.affected.extend(job.claimed_cpus.iter().filter_map(|cpu| self.cpus.remove(cpu, id)));
        self.affected
            .extend(job.claimed_sockets.iter().filter_map(|&s| self.sockets.remove(s, id)));
        self.without_own_cpus.remove(&job.info.instance_name);
    }

    /// Tells the jobs what they now share. Gives the jobs to be charged with the CPUs and sockets.
    pub fn settle(&mut self, jobs: &mut BTreeMap<JobId, Job>, now: Instant) -> (Owners, Owners) {
        for id in std::mem::take(&mut self.affected) {
            let Some(job) = jobs.get_mut(&id) else { continue };
            let cpus = job.claimed_cpus.iter().filter(|&cpu| self.cpus.count(cpu) > 1).count();
            let sockets =
                job.claimed_sockets.iter().filter(|&&s| self.sockets.count(s) > 1).count();
            job.set_sharing(cpus, sockets, now);
            let name = &job.info.instance_name;
            self.without_own_cpus.remove(name);
            self.without_own_cpus.extend(job.lacks_own_cpus().then(|| name.clone()));
        }
        let has_own_sockets = |job: &Job| job.own_sockets() > 0;
        let cpu_owners = owners(&self.cpus, jobs, Job::is_charged_by_cpuset);
        (cpu_owners, owners(&self.sockets, jobs, has_own_sockets))
    }

    /// The exact jobs to be charged with CPUs, for what their own counters lack. One that shares
    /// any CPU gets none, since a part would pass for the whole job's beside its exact counts.
    pub fn exact_owners(&self, jobs: &BTreeMap<JobId, Job>) -> Owners {
        owners(&self.cpus, jobs, |job| {
            job.info.is_exact && job.info.are_cpus_granted && job.cpu_sharing.devices == 0
        })
    }
}

fn owners(claims: &Claims, jobs: &BTreeMap<JobId, Job>, is_charged: fn(&Job) -> bool) -> Owners {
    claims.unshared().filter(|(_, id)| jobs.get(id).is_some_and(is_charged)).collect()
}
