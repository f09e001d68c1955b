//! Which nodes there are, and which parts of their archives a query needs.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use super::node::ArchiveVisit;
use super::parallel::{self, ReadProgress};
use super::{ArchiveFault, Query, Subject};
use crate::metric::Indom;
use crate::pcp::client::archive::{Archive, ArchiveLabel, MetadataReader};
use crate::report::series::TimeSpan;
use crate::report::words::natural_key;
use crate::source::jobs::{DEFAULT_KEEP_ENDED, ENDED_JOBS, RUNNING_JOBS};

/// How far to read on each side of a job, for the sample before it and for its final totals.
const MARGIN_SECONDS: f64 = DEFAULT_KEEP_ENDED.as_secs_f64();
/// Reaches from a directory of nodes to the archives, also where those are filed by year.
const DEEPEST: usize = 2;

struct SurveyedArchive {
    archive: Archive,
    label: ArchiveLabel,
    /// When it lists the job that is asked for.
    listed: Option<TimeSpan>,
}

pub struct ArchivedNode {
    pub name: String,
    /// In the order of time.
    archives: Vec<SurveyedArchive>,
}

impl ArchivedNode {
    /// From the start of each archive to that of the next.
    fn spans(&self) -> impl Iterator<Item = (&SurveyedArchive, TimeSpan)> {
        self.archives.iter().enumerate().map(|(index, this)| {
            let next = self.archives.get(index + 1);
            let end = next.map_or(TimeSpan::ALWAYS.end, |next| next.label.start);
            (this, TimeSpan { start: this.label.start, end })
        })
    }

    pub fn may_cover(&self, span: TimeSpan) -> bool {
        let near = self.spans().filter(|(_, until_next)| until_next.overlaps(span));
        near.map(|(this, _)| this.archive.end()).any(|end| end.is_none_or(|end| end >= span.start))
    }

    pub fn span(&self) -> TimeSpan {
        let (first, last) = (&self.archives[0], &self.archives[self.archives.len() - 1]);
        TimeSpan { start: first.label.start, end: last.archive.end().unwrap_or(last.label.start) }
    }

    pub fn visits(&self, query: &Query) -> Vec<ArchiveVisit> {
        let mut window = query.window;
        if query.subject != Subject::Nodes {
            window.end += MARGIN_SECONDS;
        }
        let (mut visits, mut was_listed_last) = (Vec::new(), false);
        for (this, until_next) in self.spans() {
            let start = until_next.start;
            let wanted = match query.subject {
                // A job that is in an archive's last record may be gone from the next one's first.
                Subject::Job(_) => {
                    let beginning = TimeSpan { start, end: start + MARGIN_SECONDS };
                    let spans = this.listed.into_iter().chain(was_listed_last.then_some(beginning));
                    spans.reduce(TimeSpan::join).filter(|_| until_next.overlaps(window))
                }
                _ => Some(window).filter(|_| until_next.overlaps(window)),
            };
            was_listed_last = this.listed.is_some_and(|span| span.end == TimeSpan::ALWAYS.end);
            visits.extend(wanted.map(|span| ArchiveVisit {
                archive: this.archive.clone(),
                span: TimeSpan { start: span.start, end: span.end.min(window.end) },
            }));
        }
        visits
    }
}

pub fn find(
    paths: &[PathBuf],
    query: &Query,
    faults: &mut Vec<ArchiveFault>,
    progress: &mut dyn FnMut(ReadProgress),
) -> Result<Vec<ArchivedNode>, Box<dyn std::error::Error>> {
    let mut archives = BTreeSet::new();
    for path in paths {
        let found = match Archive::named(path).filter(|_| !path.is_dir()) {
            Some(archive) => BTreeSet::from([archive]),
            None if path.is_file() => BTreeSet::new(),
            None => search(path, DEEPEST, faults)
                .map_err(|cause| ArchiveFault::new(path, cause).to_string())?,
        };
        if found.is_empty() {
            let cause = faults.first().map(|fault| format!("; {fault}")).unwrap_or_default();
            let advice = "name pmlogger's archives with -a";
            return Err(format!("{}: no PCP archive there{cause}; {advice}", path.display()).into());
        }
        archives.extend(found);
    }
    let (searching, query) = (ReadProgress::new("Searching", archives.len()), query.clone());
    let work = move |archive, tick: &dyn Fn()| (survey(archive, &query), tick()).0;
    let mut surveyed = Vec::new();
    for (archive, fault) in parallel::map(Vec::from_iter(archives), work, searching, progress)? {
        surveyed.extend(archive);
        faults.extend(fault);
    }
    Ok(group(surveyed))
}

fn search(
    directory: &Path,
    depth: usize,
    faults: &mut Vec<ArchiveFault>,
) -> io::Result<BTreeSet<Archive>> {
    let (mut archives, directories) = Archive::list(directory)?;
    for directory in directories.iter().filter(|_| depth > 0) {
        match search(directory, depth - 1, faults) {
            Ok(found) => archives.extend(found),
            Err(cause) => faults.push(ArchiveFault::new(directory, cause)),
        }
    }
    Ok(archives)
}

fn survey(archive: Archive, query: &Query) -> (Option<SurveyedArchive>, Option<ArchiveFault>) {
    let mut metadata = match archive.metadata() {
        Ok(metadata) => metadata,
        Err(cause) => return (None, Some(ArchiveFault::new(archive.path(), cause))),
    };
    let (mut listed, mut fault) = (None, None);
    if let Subject::Job(id) = &query.subject {
        match find_job(&mut metadata, id) {
            Ok(span) => listed = span,
            Err(cause) => fault = Some(ArchiveFault::new(archive.path(), cause)),
        }
    }
    (Some(SurveyedArchive { archive, label: metadata.label, listed }), fault)
}

/// What a job's id has in common with its instance names, which may have escapes and suffixes.
fn stem(name: &str) -> &str {
    let name = name.strip_prefix("job_").unwrap_or(name);
    name.split(|c: char| !c.is_ascii_alphanumeric()).next().unwrap_or_default()
}

/// An archive's instance domain without the agent's domain number, which is in its upper bits.
fn serial(indom: u32) -> Indom {
    Indom(indom & ((1 << 22) - 1))
}

/// From the first sample that may hold the job to the last.
///
/// pmlogger does not record that an instance domain has emptied. So a job that none has followed
/// stays listed, and the span then has no end.
fn find_job(metadata: &mut MetadataReader<impl Read>, id: &str) -> io::Result<Option<TimeSpan>> {
    let (mut span, mut listed) = (None::<TimeSpan>, BTreeSet::new());
    let is_of_jobs = |indom| [RUNNING_JOBS, ENDED_JOBS].contains(&serial(indom));
    while let Some(change) = metadata.next_change(is_of_jobs)? {
        let before = listed.clone();
        listed.retain(|&(indom, _)| change.is_delta || indom != change.indom);
        for (instance, name) in change.instances {
            if name.is_some_and(|name| stem(&name) == stem(id)) {
                listed.insert((change.indom, instance));
            } else {
                listed.remove(&(change.indom, instance));
            }
        }
        let has_come = !listed.is_subset(&before);
        // An ended run's values never change, so its going is of no interest.
        let has_stopped = serial(change.indom) == RUNNING_JOBS && !before.is_subset(&listed);
        if has_come || has_stopped {
            let now =
                TimeSpan { start: change.time - MARGIN_SECONDS, end: change.time + MARGIN_SECONDS };
            span = Some(span.map_or(now, |span| span.join(now)));
        }
    }
    let is_open = listed.iter().any(|&(indom, _)| serial(indom) == RUNNING_JOBS);
    Ok(span.map(|span| if is_open { TimeSpan { end: TimeSpan::ALWAYS.end, ..span } } else { span }))
}

/// A node is a host name. Where archives of one name and one time lie in several directories, as
/// those of machines that are all called localhost do, it is a directory.
fn group(mut archives: Vec<SurveyedArchive>) -> Vec<ArchivedNode> {
    archives.sort_by(|a, b| a.label.start.total_cmp(&b.label.start));
    let mut hosts: BTreeMap<String, BTreeMap<PathBuf, Vec<SurveyedArchive>>> = BTreeMap::new();
    for this in archives {
        let directories = hosts.entry(this.label.host.clone()).or_default();
        // A copy, or the same files by another path.
        if !directories.values().any(|known| known.last().is_some_and(|k| k.label == this.label)) {
            let directory = this.archive.path().parent().unwrap_or(Path::new("")).into();
            directories.entry(directory).or_default().push(this);
        }
    }
    let mut nodes = Vec::new();
    for (host, directories) in hosts {
        let named = directories.into_iter().map(|(directory, archives)| ArchivedNode {
            name: directory.file_name().unwrap_or(directory.as_os_str()).display().to_string(),
            archives,
        });
        let mut apart: Vec<_> = named.collect();
        apart.sort_by(|a, b| a.archives[0].label.start.total_cmp(&b.archives[0].label.start));
        if apart.windows(2).any(|pair| pair[1].archives[0].label.start < pair[0].span().end) {
            nodes.extend(apart);
        } else {
            let archives = apart.into_iter().flat_map(|node| node.archives).collect();
            nodes.push(ArchivedNode { name: host, archives });
        }
    }
    nodes.sort_by_cached_key(|node| natural_key(&node.name));
    let mut uses = BTreeMap::new();
    for node in &mut nodes {
        if let again @ 2.. = *uses.entry(node.name.clone()).and_modify(|n| *n += 1).or_insert(1) {
            node.name += &format!("#{again}");
        }
    }
    nodes
}
