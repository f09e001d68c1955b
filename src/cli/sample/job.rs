//! Keeps a sample to some jobs: their own rows, and those of their CPUs and GPUs.

use std::collections::BTreeSet;

use super::reader::{FetchedValues, MetricReader};
use crate::metric::{Indom, Instance, MetricId, Values};
use crate::os::cpulist::CpuList;
use crate::report::run::split_step;
use crate::report::words::{natural_key, some_of};

/// The metrics that give a job's names.
const NAMES: [&str; 4] =
    ["hwperf.job.id", "hwperf.job.array_id", "hwperf.job.het_id", "hwperf.job.sluid"];

pub struct JobFilter {
    /// Each is any of a job's [`NAMES`], the name of its instance, or that of one of its steps.
    wanted: Vec<String>,
    /// The runs that have been found. A new agent may list a job before it knows all its names.
    runs: BTreeSet<u64>,
    job_indom: Option<Indom>,
    gpu_indoms: [Option<Indom>; 2],
    names: [Option<MetricId>; 4],
    count: Option<MetricId>,
    run: Option<MetricId>,
    cpu_list: Option<MetricId>,
    gpu_list: Option<MetricId>,
    mig_list: Option<MetricId>,
}

/// Whether any of the jobs that were asked for is running.
#[derive(Debug, PartialEq)]
pub enum JobPresence {
    Running,
    /// With the ids of the tasks or components that are running, if their whole was asked for.
    Absent(Option<String>),
    /// The agent does not answer, or has yet to find the jobs.
    Unknown,
}

/// What the jobs have at one sample.
pub struct JobResources<'a> {
    filter: &'a JobFilter,
    instances: Vec<u32>,
    cpus: Vec<CpuList>,
    /// The instance names of whole GPUs and of MIG instances.
    gpus: Vec<&'a str>,
    pub presence: JobPresence,
}

impl JobFilter {
    pub fn new(wanted: Vec<String>, reader: &dyn MetricReader) -> Self {
        let indom = |name| reader.catalog().named(name)?.metric.indom;
        Self {
            wanted,
            runs: BTreeSet::new(),
            job_indom: indom("hwperf.job.id"),
            gpu_indoms: ["hwperf.gpu.memory.used", "hwperf.mig.memory.used"].map(indom),
            names: NAMES.map(|name| reader.id(name)),
            count: reader.id("hwperf.job.count"),
            run: reader.id("hwperf.job.run"),
            cpu_list: reader.id("hwperf.job.cpu.list"),
            gpu_list: reader.id("hwperf.job.gpu.list"),
            mig_list: reader.id("hwperf.job.gpu.mig"),
        }
    }

    pub fn ids(&self) -> impl Iterator<Item = MetricId> {
        let others = [self.count, self.run, self.cpu_list, self.gpu_list, self.mig_list];
        self.names.into_iter().chain(others).flatten()
    }

    fn is_wanted(&self, name: &str) -> bool {
        self.wanted.iter().any(|wanted| {
            let wanted = wanted.trim().to_lowercase();
            let mut forms = [&*wanted].into_iter().chain(split_step(&wanted).map(|(job, _)| job));
            let name = name.to_lowercase();
            forms.any(|form| form == name || form.strip_prefix("job_") == Some(&name))
        })
    }

    pub fn resources<'a>(&'a mut self, fetched: &'a FetchedValues) -> JobResources<'a> {
        let (all, metrics) = (fetched.instances_of(self.names[0]), self.names);
        let names = |job| metrics.into_iter().filter_map(move |metric| fetched.text(metric, job));
        let run = |job| fetched.get(self.run, job)?.as_u64();
        let instances = Vec::from_iter(all.iter().copied().filter(|&job| {
            names(job).any(|name| self.is_wanted(name))
                || run(job).is_some_and(|run| self.runs.contains(&run))
        }));
        let runs = Vec::from_iter(instances.iter().filter_map(|&job| run(job)));
        self.runs.extend(runs);

        let (mut cpus, mut gpus) = (Vec::new(), Vec::new());
        for &job in &instances {
            let list = |metric| fetched.text(metric, job).unwrap_or_default();
            cpus.extend(list(self.cpu_list).parse().ok());
            // A board's figures are also those of the jobs on its other MIG instances.
            let parts = || list(self.mig_list).split(',');
            let is_whole = |gpu: &&str| parts().all(|part| part.split('.').next() != Some(gpu));
            gpus.extend(list(self.gpu_list).split(',').filter(is_whole).chain(parts()));
        }
        let presence = if !instances.is_empty() {
            JobPresence::Running
        } else if fetched.get(self.count, Values::SINGULAR).is_none() {
            JobPresence::Unknown
        } else {
            let is_part = |name: &&str| {
                name.split_once(['_', '+']).is_some_and(|(whole, _)| self.is_wanted(whole))
            };
            let mut parts = Vec::from_iter(all.into_iter().flat_map(names).filter(is_part));
            parts.sort_by_cached_key(|name| natural_key(name));
            JobPresence::Absent((!parts.is_empty()).then(|| some_of(&parts)))
        };
        JobResources { filter: self, instances, cpus, gpus, presence }
    }
}

impl JobResources<'_> {
    pub fn includes(&self, indom: Option<Indom>, instance: &Instance) -> bool {
        if indom == self.filter.job_indom {
            self.instances.contains(&instance.id)
        } else if self.filter.gpu_indoms.contains(&indom) {
            self.gpus.contains(&&*instance.name)
        } else {
            let cpu = instance.label_value("cpu").and_then(|cpu| cpu.as_u64()?.try_into().ok());
            cpu.is_some_and(|cpu| self.cpus.iter().any(|cpus| cpus.contains(cpu)))
        }
    }
}
