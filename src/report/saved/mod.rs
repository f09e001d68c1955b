//! Reads saved rankings: files of `hwperf report --json`, of this release or of 0.2.

mod files;
mod stream;

use std::io::{self, Read};

use super::judge::JobBrief;
use super::read::ArchiveFault;
use super::series::TimeSpan;
use super::words::{self, some_of};
pub use files::{SavedJob, read_files};
use stream::JsonStream;

/// Of the JSON. Keys are only ever added while it stays the same.
pub const VERSION: u32 = 1;
/// PCP begins a day's archive some minutes after midnight.
const SHORTEST_MISSING_SECONDS: f64 = 1800.0;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// What a saved ranking says besides its jobs.
#[derive(Debug, Default)]
pub struct SavedRanking {
    /// Whether the file has shown itself to be a ranking, be it damaged further on or not.
    pub is_ranking: bool,
    pub since: Option<f64>,
    pub until: Option<f64>,
    pub caveats: Vec<String>,
    pub nodes_not_logged: Vec<String>,
    pub faults: Vec<ArchiveFault>,
}

impl SavedRanking {
    /// Gives `each` every job with its text, unless the ranking's period was over before `since`.
    /// After an error, it has had those that came before the damage.
    pub fn read(
        &mut self,
        input: impl Read,
        since: f64,
        each: &mut dyn FnMut(JobBrief, &[u8]),
    ) -> io::Result<()> {
        let mut stream = JsonStream::new(input);
        for &byte in BYTE_ORDER_MARK {
            stream.accept(byte)?;
        }
        stream.expect(b'{')?;
        let (mut version, mut has_jobs) = (None, false);
        loop {
            let (key, _) = stream.value::<String>()?;
            stream.expect(b':')?;
            match &*key {
                "version" => {
                    version = Some(stream.value::<u32>()?.0);
                    self.is_ranking |= has_jobs;
                }
                "since" => self.since = stream.value()?.0,
                "until" => self.until = stream.value()?.0,
                "jobs" => {
                    (self.is_ranking, has_jobs) = (version.is_some(), true);
                    if let Some(version) = version.filter(|&version| version != VERSION) {
                        return Err(io::Error::other(format!(
                            "it is a ranking of version {version}, and this hwperf reads {VERSION}"
                        )));
                    }
                    if self.is_ranking && self.until.is_some_and(|until| until <= since) {
                        return Ok(());
                    }
                    self.read_jobs(&mut stream, each)?;
                }
                "caveats" => self.caveats = stream.value()?.0,
                "nodes_not_logged" => self.nodes_not_logged = stream.value()?.0,
                "faults" => self.faults = stream.value()?.0,
                _ => stream.skip_value()?,
            }
            if !stream.accept(b',')? {
                stream.expect(b'}')?;
                return match stream.peek()? {
                    None => Ok(()),
                    Some(_) => Err(io::Error::other("more follows the ranking; give each a file")),
                };
            }
        }
    }

    fn read_jobs(
        &mut self,
        stream: &mut JsonStream<impl Read>,
        each: &mut dyn FnMut(JobBrief, &[u8]),
    ) -> io::Result<()> {
        stream.list(|stream| {
            let (brief, text) = stream.value()?;
            self.is_ranking = true;
            each(brief, text);
            Ok(())
        })
    }

    /// Release 0.2 did not say.
    fn period(&self) -> Option<TimeSpan> {
        Some(TimeSpan { start: self.since?, end: self.until.unwrap_or(TimeSpan::ALWAYS.end) })
    }

    /// Whether it may list jobs that ended in this period.
    pub fn is_of(&self, period: TimeSpan) -> bool {
        self.period().is_none_or(|own| own.start < period.end && period.start < own.end)
    }

    /// What the archives lacked when it was saved, a sentence each.
    pub fn gaps(&self) -> Vec<String> {
        let mut gaps = self.caveats.clone();
        if !self.nodes_not_logged.is_empty() {
            gaps.push(format!("Nothing was archived for {}.", some_of(&self.nodes_not_logged)));
        }
        gaps.extend(self.faults.iter().map(|fault| format!("Not read in full: {fault}.")));
        let since = self.since.filter(|&since| since > 0.0);
        let from = since.map(|since| format!(" from {}", words::time(since, "%F")));
        let place = format!("In the saved ranking{}: ", from.unwrap_or_default());
        let placed =
            |gap: String| if gap.starts_with("In the saved") { gap } else { place.clone() + &gap };
        gaps.into_iter().map(placed).collect()
    }
}

/// A sentence for each time within the period that lies between the rankings and the archives, so
/// that its jobs are in neither.
pub fn missing_times(
    rankings: &[SavedRanking],
    archived: Option<TimeSpan>,
    period: TimeSpan,
) -> Vec<String> {
    let known = rankings.iter().map(SavedRanking::period).collect::<Option<Vec<_>>>();
    let mut known = known.unwrap_or_default();
    known.extend(archived);
    known.sort_by(|a, b| a.start.total_cmp(&b.start));
    let mut covered = known.first().map_or(0.0, |first| first.end);
    let mut sentences = Vec::new();
    for span in known {
        let (start, end) = (covered.max(period.start), span.start.min(period.end));
        if end - start >= SHORTEST_MISSING_SECONDS {
            let [start, end] = [start, end].map(|time| words::time(time, "%F %R"));
            sentences.push(format!("Nothing is saved or archived from {start} to {end}."));
        }
        covered = covered.max(span.end);
    }
    sentences
}
