//! What an archive's label, index and metadata say, before any record is unpacked.

use std::io::{self, Read};

use rustc_hash::FxHashMap;

use super::search::{JobSearch, job_name};
use crate::metric::Indom;
use crate::pcp::client::archive::{
    Archive, ArchiveExtent, ArchiveLabel, IndomChange, MetadataEntry, MetadataReader,
};
use crate::report::read::{ArchiveFault, MARGIN_SECONDS, Subject, fingerprint};
use crate::report::series::TimeSpan;
use crate::source::jobs::{ENDED_JOBS, RUNNING_JOBS};

/// From before the first record of an archive that may hold a job, until after the last.
#[derive(Clone, Copy)]
pub struct JobListing {
    /// Of the name of its cgroup.
    pub job: u64,
    pub span: TimeSpan,
    pub rank: u8,
    /// It is still listed as running at the archive's end. pmlogger does not record that an instance
    /// domain has emptied, so that is also true of a job that no other has followed.
    pub is_open: bool,
}

pub struct SurveyedArchive {
    pub archive: Archive,
    pub label: ArchiveLabel,
    pub extent: ArchiveExtent,
    pub logs_hwperf: bool,
    pub logs_jobs: bool,
    /// Of the jobs that the query may want.
    pub listings: Vec<JobListing>,
    /// The time for which its metadata is lost.
    pub unlisted: Option<TimeSpan>,
    /// What is wrong with its metadata.
    pub fault: Option<ArchiveFault>,
}

impl SurveyedArchive {
    /// All the time in which it may have records.
    pub fn span(&self) -> TimeSpan {
        match self.extent.is_ordered {
            true => TimeSpan { start: self.extent.start, end: self.extent.latest_end },
            false => TimeSpan::ALWAYS,
        }
    }

    /// It reads records only where the index leaves room for a gap, as in a merged archive.
    pub fn has_record_in(&self, span: TimeSpan) -> bool {
        if !self.span().overlaps(span) {
            return false;
        }
        let is_inside = |time: f64| span.start <= time && time <= span.end;
        if self.archive.indexed_times().into_iter().any(is_inside) {
            return true;
        }
        let mut records = self.archive.records_from(&self.label, span.start);
        let records = std::iter::from_fn(|| records.next_record().ok().flatten());
        let mut times =
            records.filter(|record| record.metric_count() > 0).map(|record| record.time);
        times.find(|&time| time >= span.start).is_some_and(is_inside)
    }
}

pub fn survey(archive: Archive, subject: &Subject) -> Result<SurveyedArchive, ArchiveFault> {
    let mut metadata =
        archive.metadata().map_err(|cause| ArchiveFault::new(archive.path(), cause))?;
    let (extent, mut lister) = (archive.extent(&metadata.label), JobLister::new(subject));
    let fault =
        lister.read(&mut metadata).err().map(|cause| ArchiveFault::new(archive.path(), cause));
    let start = lister.last_change.unwrap_or(extent.start) - MARGIN_SECONDS;
    Ok(SurveyedArchive {
        unlisted: fault.as_ref().map(|_| TimeSpan { start, end: extent.latest_end }),
        logs_hwperf: lister.logs_hwperf,
        logs_jobs: !lister.indoms.is_empty(),
        listings: lister.finish(),
        label: metadata.label,
        archive,
        extent,
        fault,
    })
}

/// An instance that a domain holds at present.
struct ListedInstance {
    name: Box<[u8]>,
    /// `None` if the query does not want it.
    job: Option<u64>,
}

#[derive(Default)]
struct JobLister {
    is_listing: bool,
    search: Option<JobSearch>,
    logs_hwperf: bool,
    /// Those of running and of ended jobs, each with its instances by id.
    indoms: FxHashMap<u32, FxHashMap<u32, ListedInstance>>,
    listings: FxHashMap<u64, JobListing>,
    last_change: Option<f64>,
}

/// An archive's instance domain without the agent's domain number, which is in its upper bits.
fn serial(indom: u32) -> Indom {
    Indom(indom & ((1 << 22) - 1))
}

impl JobLister {
    fn new(subject: &Subject) -> Self {
        Self { is_listing: *subject != Subject::Nodes, search: subject.search(), ..Self::default() }
    }

    fn read(&mut self, metadata: &mut MetadataReader<impl Read>) -> io::Result<()> {
        while let Some(entry) = metadata.next_entry()? {
            match entry {
                MetadataEntry::Metric(info, names)
                    if names.iter().any(|n| n.starts_with("hwperf.")) =>
                {
                    self.logs_hwperf = true;
                    let is_of_jobs =
                        |indom: &u32| [RUNNING_JOBS, ENDED_JOBS].contains(&serial(*indom));
                    info.indom
                        .filter(is_of_jobs)
                        .map(|indom| self.indoms.entry(indom).or_default());
                }
                MetadataEntry::Instances(change) if self.is_listing => self.apply(&change),
                _ => {}
            }
        }
        Ok(())
    }

    fn apply(&mut self, change: &IndomChange) {
        let Some(listed) = self.indoms.get_mut(&change.indom) else { return };
        self.last_change = Some(change.time);
        let is_ended = serial(change.indom) == ENDED_JOBS;
        let now =
            TimeSpan { start: change.time - MARGIN_SECONDS, end: change.time + MARGIN_SECONDS };
        let mut gone = if change.is_delta { FxHashMap::default() } else { std::mem::take(listed) };
        for (id, name) in change.instances() {
            gone.extend(listed.remove_entry(&id));
            let Some(name) = name else { continue };
            if gone.get(&id).is_some_and(|known| *known.name == *name) {
                listed.extend(gone.remove_entry(&id));
                continue;
            }
            let text = String::from_utf8_lossy(name);
            let rank = self.search.as_ref().map_or(Some(0), |search| search.rank(&text));
            let job = rank.map(|rank| {
                let (name, start) = job_name(&text, is_ended);
                // Final totals may be served again long after the end, as after a reboot.
                let start = start.map_or(now.start, |start| now.start.min(start - MARGIN_SECONDS));
                let (job, span) = (fingerprint(name), TimeSpan { start, ..now });
                let new = JobListing { job, span, rank, is_open: false };
                let listing = self.listings.entry(job).or_insert(new);
                listing.span = listing.span.join(span);
                job
            });
            listed.insert(id, ListedInstance { name: name.into(), job });
        }
        // An ended run's values never change, so its going is of no interest.
        for job in gone.values().filter_map(|instance| instance.job).filter(|_| !is_ended) {
            self.listings.entry(job).and_modify(|listing| listing.span = listing.span.join(now));
        }
    }

    fn finish(mut self) -> Vec<JobListing> {
        let running = self.indoms.iter().filter(|(indom, _)| serial(**indom) == RUNNING_JOBS);
        for job in running.flat_map(|(_, listed)| listed.values()).filter_map(|one| one.job) {
            self.listings.entry(job).and_modify(|listing| listing.is_open = true);
        }
        self.listings.into_values().collect()
    }
}
