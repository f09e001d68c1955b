//! Keeps a sample to one job: its own row, and those of its CPUs and GPUs.

use super::reader::{FetchedValues, MetricReader};
use crate::metric::{Indom, Instance, MetricId};
use crate::os::cpulist::CpuList;

/// The metrics that give a job's names.
const NAMES: [&str; 4] =
    ["hwperf.job.id", "hwperf.job.array_id", "hwperf.job.het_id", "hwperf.job.sluid"];

pub struct JobFilter {
    /// Any of the job's [`NAMES`], or the name of its instance.
    pub job: String,
    job_indom: Option<Indom>,
    gpu_indom: Option<Indom>,
    names: [Option<MetricId>; 4],
    cpu_list: Option<MetricId>,
    gpu_list: Option<MetricId>,
}

/// What the job has at one sample.
pub struct JobResources<'a> {
    filter: &'a JobFilter,
    instance: u32,
    cpus: CpuList,
    gpus: &'a str,
}

impl JobFilter {
    pub fn new(job: String, reader: &dyn MetricReader) -> Self {
        let indom = |name| reader.catalog().named(name)?.metric.indom;
        Self {
            job,
            job_indom: indom("hwperf.job.id"),
            gpu_indom: indom("hwperf.gpu.utilization"),
            names: NAMES.map(|name| reader.id(name)),
            cpu_list: reader.id("hwperf.job.cpu.list"),
            gpu_list: reader.id("hwperf.job.gpu.list"),
        }
    }

    pub fn ids(&self) -> impl Iterator<Item = MetricId> {
        self.names.into_iter().chain([self.cpu_list, self.gpu_list]).flatten()
    }

    /// `None` if the job is not running.
    pub fn share<'a>(&'a self, fetched: &'a FetchedValues) -> Option<JobResources<'a>> {
        let wanted = [&*self.job, self.job.trim_start_matches("job_")];
        let is_job = |&job: &u32| {
            let mut names = self.names.into_iter().filter_map(|metric| fetched.text(metric, job));
            names.any(|name| wanted.contains(&name))
        };
        let instance = fetched.instances_of(self.names[0]).into_iter().find(is_job)?;
        let list = |metric| fetched.text(metric, instance).unwrap_or_default();
        let cpus = list(self.cpu_list).parse().unwrap_or_default();
        Some(JobResources { filter: self, instance, cpus, gpus: list(self.gpu_list) })
    }
}

impl JobResources<'_> {
    pub fn includes(&self, indom: Option<Indom>, instance: &Instance) -> bool {
        if indom == self.filter.job_indom {
            instance.id == self.instance
        } else if indom == self.filter.gpu_indom {
            self.gpus.split(',').any(|gpu| gpu == instance.name)
        } else {
            let cpu = instance.label_value("cpu").and_then(|cpu| cpu.as_u64()?.try_into().ok());
            cpu.is_some_and(|cpu| self.cpus.contains(cpu))
        }
    }
}
