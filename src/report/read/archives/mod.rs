//! Which archives there are, and which of their times a query needs.
//!
//! `files` finds them, and `survey` reads from each one's metadata when it lists which jobs. From
//! that, a host gets one stretch of time to read, which holds the whole of each job that is wanted.

mod files;
mod search;
mod survey;

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::MARGIN_SECONDS;
use crate::report::series::TimeSpan;
use crate::report::words::some_of;
pub use files::{FoundFiles, find};
pub use search::{JobSearch, job_name};
pub use survey::{SurveyedArchive, survey};

/// The archives whose labels have one host name. They need not be of one machine, nor all of its.
pub struct ArchivedHost {
    pub name: String,
    /// In the order of their starts.
    pub archives: Vec<SurveyedArchive>,
}

impl ArchivedHost {
    pub fn group(archives: Vec<SurveyedArchive>) -> Vec<Self> {
        let mut hosts = BTreeMap::<String, Vec<_>>::new();
        for archive in archives {
            hosts.entry(archive.label.host.clone()).or_default().push(archive);
        }
        let host = |(name, mut archives): (_, Vec<SurveyedArchive>)| {
            archives.sort_by(|a, b| a.extent.start.total_cmp(&b.extent.start));
            let mut host = Self { name, archives };
            host.extend_open_listings();
            host
        };
        hosts.into_iter().map(host).collect()
    }

    /// Keeps all if there are no `names`. Each must be that of a host, with or without its domain.
    pub fn keep_only(hosts: &mut Vec<Self>, names: &[String]) -> Result<(), String> {
        let is_named = |host: &Self, name: &String| {
            let is_short_for = |short: &str, long: &str| {
                long.split('.').next().is_some_and(|first| first.eq_ignore_ascii_case(short))
            };
            host.name.eq_ignore_ascii_case(name)
                || is_short_for(name, &host.name)
                || is_short_for(&host.name, name)
        };
        hosts.retain(|host| names.is_empty() || names.iter().any(|name| is_named(host, name)));
        let is_absent = |name: &&String| !hosts.iter().any(|host| is_named(host, name));
        match &Vec::from_iter(names.iter().filter(is_absent))[..] {
            [] => Ok(()),
            absent => Err(format!("there is no archive of {}", some_of(absent))),
        }
    }

    /// A job that is in an archive's last record may be gone from the next one's first, which is
    /// then all that tells that it has ended.
    fn extend_open_listings(&mut self) {
        let of_jobs = self.archives.iter().filter(|archive| archive.logs_jobs);
        let starts: Vec<_> = of_jobs.map(|archive| archive.extent.start).collect();
        for SurveyedArchive { extent, listings, .. } in &mut self.archives {
            let is_before = |start: &f64| *start < extent.known_end || *start <= extent.start;
            let next = starts.get(starts.partition_point(is_before)).copied();
            let end = next.unwrap_or_default().max(extent.latest_end) + MARGIN_SECONDS;
            for listing in listings.iter_mut().filter(|listing| listing.is_open) {
                listing.span.end = listing.span.end.max(end);
            }
        }
    }

    /// Whether what happened on it in this time would be in its archives. `None` if they never log
    /// such things, as those of a login node do not.
    pub fn has_logged(&self, span: TimeSpan, needs_jobs: bool) -> Option<bool> {
        let is_of_use = |archive: &&SurveyedArchive| match needs_jobs {
            true => archive.logs_jobs,
            false => archive.logs_hwperf,
        };
        let span = TimeSpan { end: span.end + MARGIN_SECONDS, ..span };
        let mut useful = self.archives.iter().filter(is_of_use).peekable();
        useful.peek().is_some().then(|| useful.any(|archive| archive.has_record_in(span)))
    }
}

/// For each host, the time that holds all of each job that may be in the window, on any of its
/// nodes. Only the jobs of this rank count; see [`JobSearch`].
pub fn times_of_jobs(hosts: &[ArchivedHost], window: TimeSpan, rank: u8) -> Vec<Option<TimeSpan>> {
    let mut jobs = FxHashMap::<u64, TimeSpan>::default();
    let archives = hosts.iter().flat_map(|host| &host.archives);
    for listing in archives.flat_map(|archive| &archive.listings).filter(|one| one.rank == rank) {
        let span = jobs.entry(listing.job).or_insert(listing.span);
        *span = span.join(listing.span);
    }
    let of_host = |host: &ArchivedHost| {
        let listings = host.archives.iter().flat_map(|archive| &archive.listings);
        let spans = listings.filter_map(|listing| jobs.get(&listing.job).copied());
        // Any job may be in the part of an archive whose metadata is lost.
        let unlisted = host.archives.iter().filter_map(|archive| archive.unlisted);
        spans.chain(unlisted).filter(|span| span.overlaps(window)).reduce(TimeSpan::join)
    };
    hosts.iter().map(of_host).collect()
}
