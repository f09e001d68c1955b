//! Reads the hosts on all CPUs, and reads again as one those that turn out to be one machine.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::archives::{ArchivedHost, SurveyedArchive};
use super::node::{self, HostReply, HostRequest, RunPart};
use super::progress::{self, ArchiveDone, ReadProgress};
use super::spool::{Spool, SpooledPart};
use super::{Query, fingerprint};
use crate::report::parallel;
use crate::report::series::TimeSpan;

/// Where a part of a job is kept.
#[derive(Clone, Copy)]
pub struct PartEntry {
    /// Of its id.
    pub job: u64,
    /// The place of its node, at first among those of its host.
    pub node: u32,
    pub place: SpooledPart,
}

/// What was read of one machine's archives, or of several that have one host name.
#[derive(Default)]
pub struct HostReading {
    /// The places of its hosts.
    pub hosts: Vec<usize>,
    pub reply: HostReply,
    pub parts: Vec<PartEntry>,
    /// The ids of the jobs that have a SLUID, by that. A part whose facts were never read has only
    /// the SLUID, if its cgroup is named by that.
    pub ids_by_sluid: Vec<(u64, u64)>,
    /// Whether one of the parts is known to be of the job that is asked for.
    pub has_wanted_job: bool,
}

/// One pass over the records.
pub struct ReadPlan {
    pub query: Query,
    pub rank: u8,
    pub hosts: Arc<Vec<ArchivedHost>>,
    /// The time to read of each host.
    pub spans: Vec<Option<TimeSpan>>,
    pub spool: Arc<Mutex<Spool>>,
}

impl ReadPlan {
    pub fn read(self, progress: &mut dyn FnMut(ReadProgress)) -> io::Result<Vec<HostReading>> {
        let plan = Arc::new(self);
        let wanted = (0..plan.hosts.len()).filter(|&host| plan.spans[host].is_some());
        let mut readings = plan.read_groups(wanted.map(|host| vec![host]).collect(), progress)?;
        let machines = machines(&readings, &plan.hosts);
        let renamed = machines.iter().filter(|machine| machine.len() > 1);
        let groups = renamed.map(|machine| {
            machine.iter().flat_map(|&place| std::mem::take(&mut readings[place]).hosts).collect()
        });
        let again = plan.read_groups(groups.collect(), progress)?;
        readings.retain(|reading| !reading.hosts.is_empty());
        readings.extend(again);
        readings.iter_mut().for_each(|reading| reading.reply.links = Default::default());
        Ok(readings)
    }

    fn read_groups(
        self: &Arc<Self>,
        groups: Vec<Vec<usize>>,
        progress: &mut dyn FnMut(ReadProgress),
    ) -> io::Result<Vec<HostReading>> {
        let total = groups.iter().map(|hosts| self.request(hosts).archives.len()).sum();
        let plan = self.clone();
        let work =
            move |hosts, tell: &dyn Fn(ArchiveDone)| plan.read_group(hosts, &|| tell(ArchiveDone));
        parallel::map(groups, work, progress::count("Reading", total, progress))
    }

    fn request(&self, hosts: &[usize]) -> HostRequest<'_> {
        let span = hosts.iter().filter_map(|&host| self.spans[host]).reduce(TimeSpan::join);
        let span = span.unwrap_or_default();
        let all = hosts.iter().flat_map(|&host| &self.hosts[host].archives);
        let mut archives: Vec<&SurveyedArchive> = all.filter(|one| one.logs_hwperf).collect();
        let is_from_start = archives.iter().all(|archive| archive.extent.start >= span.start);
        archives.retain(|archive| archive.span().overlaps(span));
        archives.sort_by(|a, b| a.extent.start.total_cmp(&b.extent.start));
        HostRequest { query: &self.query, rank: self.rank, archives, span, is_from_start }
    }

    fn read_group(&self, hosts: Vec<usize>, tick: &dyn Fn()) -> HostReading {
        let (mut reading, search) = (HostReading::default(), self.query.subject.search());
        let mut keep = |node: usize, part: RunPart| {
            let Some(job) = &part.run.job else { return };
            let id = fingerprint(&job.id);
            let sluid = job.sluid.as_ref().filter(|&sluid| *sluid != job.id);
            reading.ids_by_sluid.extend(sluid.map(|sluid| (fingerprint(sluid), id)));
            reading.has_wanted_job |= search.as_ref().is_some_and(|search| search.is_for(job));
            let place = self.spool.lock().push(&part);
            reading.parts.push(PartEntry { job: id, node: node as u32, place });
        };
        let reply = node::read_host(&self.request(&hosts), &mut keep, tick);
        HostReading { hosts, reply, ..reading }
    }
}

/// The places of the readings, in groups that are each of one machine.
fn machines(readings: &[HostReading], hosts: &[ArchivedHost]) -> Vec<Vec<usize>> {
    let mut leaders: Vec<usize> = (0..readings.len()).collect();
    let leader = |leaders: &[usize], mut place: usize| {
        while leaders[place] != place {
            place = leaders[place];
        }
        place
    };
    // While its host name changes, a machine may have a logger under each name for a time.
    let may_be_one = |a: &HostReading, b: &HostReading| {
        let short_name = |one: &HostReading| hosts[one.hosts[0]].name.split('.').next();
        let is_logged_by_b = |own: &TimeSpan| b.reply.spans.iter().any(|span| span.overlaps(*own));
        short_name(a) == short_name(b)
            && short_name(a).is_some_and(|name| name.parse::<u8>().is_err())
            || !a.reply.spans.iter().any(is_logged_by_b)
    };
    let mut judged = FxHashMap::default();
    for is_certain in [true, false] {
        let mut links = Vec::new();
        for (place, HostReading { reply, .. }) in (0_u32..).zip(readings) {
            let own = if is_certain { &reply.links.certain } else { &reply.links.likely };
            links.extend(own.iter().map(|&link| (link, place)));
        }
        links.sort_unstable();
        for pair in links.windows(2).filter(|pair| pair[0].0 == pair[1].0) {
            let (a, b) = (pair[0].1 as usize, pair[1].1 as usize);
            if is_certain
                || *judged.entry((a, b)).or_insert_with(|| may_be_one(&readings[a], &readings[b]))
            {
                let (a, b) = (leader(&leaders, a), leader(&leaders, b));
                leaders[a.max(b)] = a.min(b);
            }
        }
    }
    let mut machines = BTreeMap::<usize, Vec<usize>>::new();
    for place in 0..readings.len() {
        machines.entry(leader(&leaders, place)).or_default().push(place);
    }
    machines.into_values().collect()
}
