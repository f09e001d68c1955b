//! Which instances may be the job that is asked for.
//!
//! An archive's metadata has only the names of instances, which are those of cgroups. The id of an
//! array's task, or the number of a job whose cgroup is named by its SLUID, is in the records. So
//! instances are ranked, and those of a rank are read only if the ranks before had no such job.

use crate::report::run::{Job, JobIdentity, split_step};

/// How far past an array's id the number of a task may lie, in each of the first ranks. Slurm gives
/// a task the next free number when it is about to start.
const TASK_DISTANCES: [u64; 3] = [100, 3_000, 100_000];

#[derive(Clone, Debug)]
pub struct JobSearch {
    /// As it was given.
    name: String,
}

impl JobSearch {
    pub const RANKS: std::ops::RangeInclusive<u8> = 0..=TASK_DISTANCES.len() as u8;

    pub fn new(name: &str) -> Self {
        Self { name: name.into() }
    }

    pub fn is_for(&self, job: &JobIdentity) -> bool {
        job.is_named(&self.name) || job.step_in(&self.name).is_some()
    }

    /// `None` if it is another job. A SLUID names one run of a job, and any other id all of them.
    pub fn narrow(&self, job: Job) -> Option<Job> {
        let is_sluid = |run: &JobIdentity| run.sluid.as_deref() == Some(self.without_step());
        if job.has_run(is_sluid) {
            return Some(job.with_only(is_sluid));
        }
        job.has_run(|run| self.is_for(run)).then_some(job)
    }

    /// Whether it is this job only by its place in an array.
    pub fn is_for_task(&self, job: &JobIdentity) -> bool {
        job.array_id.as_deref() == Some(self.without_step())
    }

    fn without_step(&self) -> &str {
        split_step(&self.name).map_or(&self.name, |(job, _)| job)
    }

    /// Of an instance of `hwperf.job` or `hwperf.job.ended`. `None` if it cannot be the job.
    pub fn rank(&self, instance: &str) -> Option<u8> {
        let (asked, last) = (self.without_step(), *Self::RANKS.end());
        let (wanted, listed) = (stem(asked), stem(instance));
        let number = |text: &str| text.parse::<u64>().ok();
        let part =
            asked.split_once(['_', '+']).and_then(|(job, part)| number(job).zip(number(part)));
        match (part, number(listed)) {
            (Some((job, part)), Some(listed)) => {
                let distance = listed.checked_sub(job).map(|ahead| ahead.saturating_sub(part));
                let rank =
                    TASK_DISTANCES.iter().position(|&most| distance.is_some_and(|d| d <= most));
                // The numbers may have wrapped round meanwhile.
                Some(rank.map_or(last, |rank| rank as u8))
            }
            _ if wanted == listed => Some(0),
            (_, None) if is_sluid(listed) && number(wanted).is_some() => Some(last),
            (None, Some(_)) if is_sluid(wanted) => Some(last),
            _ => None,
        }
    }
}

/// What a job's id has in common with its instance names, which may have escapes and suffixes.
fn stem(name: &str) -> &str {
    let name = name.strip_prefix("job_").unwrap_or(name);
    name.split(|c: char| !c.is_ascii_alphanumeric()).next().unwrap_or_default()
}

fn is_sluid(name: &str) -> bool {
    name.len() == 14 && name.starts_with('s')
}

/// The name of the job's cgroup without `job_`, and the start that an ended run's instance has.
pub fn job_name(instance: &str, is_ended: bool) -> (&str, Option<f64>) {
    let name = instance.strip_prefix("job_").unwrap_or(instance);
    match name.rsplit_once('@').filter(|_| is_ended) {
        Some((name, start)) => (
            name,
            start.split('#').next().and_then(|start| start.parse::<u32>().ok()).map(f64::from),
        ),
        None => (name, None),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_likeliest_instances_come_first() {
        const SLUID: &str = "s5K1KKYAYG5D00";
        for (asked, instance, rank) in [
            ("4711", "job_4711@1798200000#2", Some(0)),
            ("4711.batch", "job_4711", Some(0)),
            ("4711", "job_4712", None),
            ("4711", SLUID, Some(3)),
            (SLUID, SLUID, Some(0)),
            (SLUID, "s5K1KKYAYG5E00", None),
            (SLUID, "job_4711", Some(3)),
            ("4711+1", "job_4712", Some(0)),
            ("4711_900.0", "job_5700", Some(0)),
            ("4711_3", "job_6000", Some(1)),
            ("4711_3", "job_12", Some(3)),
            ("4711_3", SLUID, Some(3)),
            ("my job", "my\\x20job", Some(0)),
        ] {
            assert_eq!(JobSearch::new(asked).rank(instance), rank, "{asked} {instance}");
        }
    }
}
