//! Reads the archives of one host as one stream of records in the order of time.
//!
//! So it does not matter how they were split, merged or copied: a record that comes twice is a step
//! of no time. Archives whose records contradict each other are kept apart as several recordings.

mod cursor;
mod hardware;
mod identity;
mod jobs;
mod parts;
mod recording;
mod sample;
mod sources;
mod whole;

use std::path::Path;

use super::archives::SurveyedArchive;
use super::history::NodeHistory;
use super::{ArchiveFault, Query};
use crate::report::series::TimeSpan;
use cursor::ArchiveCursor;
pub use identity::HostLinks;
use identity::{AgentIdentity, contradict};
pub use jobs::RunPart;
pub use parts::PartAccounts;
use recording::Recording;
pub use whole::WholeNode;

/// What is to be read of a host, under any of its names.
pub struct HostRequest<'a> {
    pub query: &'a Query,
    /// The jobs that are wanted; see [`JobSearch`](super::archives::JobSearch).
    pub rank: u8,
    /// In the order of their starts.
    pub archives: Vec<&'a SurveyedArchive>,
    pub span: TimeSpan,
    /// Whether the host has no records before `span`.
    pub is_from_start: bool,
}

/// One machine, or one of a robot's flights that overlap.
pub struct RecordedNode {
    pub name: String,
    pub history: NodeHistory,
    /// For [`Subject::Nodes`](super::Subject::Nodes).
    pub wholes: Vec<WholeNode>,
}

#[derive(Default)]
pub struct HostReply {
    pub nodes: Vec<RecordedNode>,
    pub faults: Vec<ArchiveFault>,
    pub links: HostLinks,
    /// From the first record to the last, of each archive.
    pub spans: Vec<TimeSpan>,
}

struct OpenArchive<'a> {
    cursor: ArchiveCursor<'a>,
    /// Its place among the recordings and the time of its first record, once that has been read.
    joined: Option<(usize, f64)>,
}

struct HostReader<'a> {
    request: &'a HostRequest<'a>,
    open: Vec<OpenArchive<'a>>,
    recordings: Vec<Recording<'a>>,
    /// Since when archives are unreadable of which no record could be read at all.
    lost_since: Vec<f64>,
    reply: HostReply,
}

/// Hands each part of a job to `keep` as soon as it is complete, with the place of its node in the
/// reply. It calls `tick` for each archive.
pub fn read_host(
    request: &HostRequest,
    keep: &mut dyn FnMut(usize, RunPart),
    tick: &dyn Fn(),
) -> HostReply {
    let (open, recordings, lost_since, reply) = Default::default();
    let mut reader = HostReader { request, open, recordings, lost_since, reply };
    let mut waiting = request.archives.iter().peekable();
    loop {
        let times = reader.open.iter().map(|open| open.cursor.next_time().unwrap_or(f64::MIN));
        let next = times.enumerate().min_by(|a, b| a.1.total_cmp(&b.1));
        let is_due =
            |archive: &&&SurveyedArchive| next.is_none_or(|(_, time)| archive.extent.start <= time);
        if let Some(archive) = waiting.next_if(is_due) {
            reader.open(archive);
            tick();
        } else if let Some((index, _)) = next {
            reader.advance(index, keep);
        } else {
            return reader.finish(keep);
        }
    }
}

impl<'a> HostReader<'a> {
    fn open(&mut self, archive: &'a SurveyedArchive) {
        match ArchiveCursor::open(archive, self.request.span, self.request.query) {
            Ok(cursor) => self.open.push(OpenArchive { cursor, joined: None }),
            Err(cause) => self.reply.faults.push(ArchiveFault::new(archive.archive.path(), cause)),
        }
    }

    /// Reads the next record of an open archive, and closes it after its last.
    fn advance(&mut self, index: usize, keep: &mut dyn FnMut(usize, RunPart)) {
        let Some(time) = self.open[index].cursor.next_time() else { return self.close(index) };
        let (place, first) = self.open[index].joined.unwrap_or_else(|| (self.join(index), time));
        let OpenArchive { cursor, joined } = &mut self.open[index];
        *joined = Some((place, first));
        self.recordings[place].read(cursor, &mut self.reply.links, &mut |part| keep(place, part));
        cursor.advance();
        if cursor.next_time().is_none() {
            self.reply.spans.push(TimeSpan { start: first, end: time });
            self.close(index);
        }
    }

    fn close(&mut self, index: usize) {
        let OpenArchive { cursor, joined } = self.open.remove(index);
        for (since, cause) in cursor.damage {
            self.reply.faults.push(ArchiveFault::new(cursor.archive.archive.path(), cause));
            match joined {
                Some((place, _)) => self.recordings[place].history.note_damage(since),
                None => self.lost_since.push(since),
            }
        }
    }

    /// Finds the recording that an archive goes on with, or begins one.
    fn join(&mut self, index: usize) -> usize {
        let mut is_contradicted = vec![false; self.recordings.len()];
        for other in 0..self.open.len() {
            if let Ok([new, old]) = self.open.get_disjoint_mut([index, other])
                && let Some((place, _)) = old.joined
            {
                is_contradicted[place] =
                    is_contradicted[place] || contradict(&mut new.cursor, &mut old.cursor);
            }
        }
        let cursor = &self.open[index].cursor;
        let agent =
            cursor.samples().map(|sample| AgentIdentity::of(&sample)).reduce(AgentIdentity::or);
        // Only where the records do not tell does the place of the files.
        let likeness = |&place: &usize| {
            let Recording { agent: known, archive, .. } = &self.recordings[place];
            let is_same_agent = agent.is_some_and(|agent| agent.is_same_as(*known));
            let path = |archive: &'a SurveyedArchive| archive.archive.path().components();
            let in_common = path(archive).zip(path(cursor.archive)).take_while(|(a, b)| a == b);
            (is_same_agent, in_common.count(), archive.label.host == cursor.archive.label.host)
        };
        let possible = (0..self.recordings.len()).filter(|&place| !is_contradicted[place]);
        let place = possible.max_by_key(likeness).unwrap_or_else(|| {
            self.recordings.push(Recording::new(self.request, cursor.archive));
            self.recordings.len() - 1
        });
        self.recordings[place].go_on_with(cursor);
        place
    }

    fn finish(mut self, keep: &mut dyn FnMut(usize, RunPart)) -> HostReply {
        let directory = |recording: &Recording<'a>| {
            let parent = recording.archive.archive.path().parent();
            parent.and_then(Path::file_name).map(|name| name.display().to_string())
        };
        let directories: Vec<_> = self.recordings.iter().map(directory).collect();
        let are_filed_apart = directories.iter().any(|one| *one != directories[0]);
        for (place, (mut recording, directory)) in
            self.recordings.into_iter().zip(directories).enumerate()
        {
            self.lost_since.iter().for_each(|&since| recording.history.note_damage(since));
            let host = &recording.archive.label.host;
            let name = directory.filter(|_| are_filed_apart).unwrap_or_else(|| host.clone());
            self.reply.nodes.push(recording.finish(name, &mut |part| keep(place, part)));
        }
        self.reply
    }
}
