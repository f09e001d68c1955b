//! A place in one archive, with a view of the samples that come next.

use std::collections::VecDeque;
use std::io;

use super::hardware::HardwareMetrics;
use super::jobs::JobMetrics;
use super::sample::{ArchivedMetrics, LoggedSample, SampleRecords};
use super::whole::HOST_METRICS;
use crate::pcp::client::archive::RecordReader;
use crate::report::read::archives::SurveyedArchive;
use crate::report::read::{Query, Subject};
use crate::report::series::TimeSpan;

pub struct ArchiveCursor<'a> {
    pub archive: &'a SurveyedArchive,
    pub metrics: ArchivedMetrics,
    pub hardware: HardwareMetrics,
    pub jobs: JobMetrics,
    /// `None` once it has no more.
    records: Option<RecordReader>,
    wanted: TimeSpan,
    /// Of the records that hold a metric of ours. Until there are no more, the last may lack some.
    ahead: VecDeque<SampleRecords>,
    /// Of the last record that could be decoded.
    last_time: f64,
    /// Each with the time up to which the archive could be read.
    pub damage: Vec<(f64, io::Error)>,
}

impl<'a> ArchiveCursor<'a> {
    pub fn open(archive: &'a SurveyedArchive, span: TimeSpan, query: &Query) -> io::Result<Self> {
        let is_of_nodes = query.subject == Subject::Nodes;
        let others: &[_] = if is_of_nodes { &HOST_METRICS } else { &[] };
        let metrics = ArchivedMetrics::read(&mut archive.archive.metadata()?, others);
        // The records of a job may have any times if the clock was set back while it ran.
        let is_cut = archive.extent.is_ordered || is_of_nodes;
        let mut cursor = Self {
            archive,
            hardware: HardwareMetrics::bind(query, &metrics),
            jobs: JobMetrics::bind(&metrics),
            metrics,
            records: Some(archive.archive.records_from(&archive.label, span.start)),
            wanted: if is_cut { span } else { TimeSpan::ALWAYS },
            ahead: VecDeque::new(),
            last_time: archive.extent.start,
            damage: Vec::new(),
        };
        cursor.look_ahead(1);
        Ok(cursor)
    }

    /// Makes [`Self::samples`] have so many, if the archive has.
    pub fn look_ahead(&mut self, count: usize) {
        while let Some(records) = self.records.as_mut().filter(|_| self.ahead.len() <= count) {
            match records.next_record() {
                Ok(Some(record)) if record.time <= self.wanted.end => {
                    self.last_time = record.time;
                    if record.time >= self.wanted.start && self.metrics.is_in(&record) {
                        match self.ahead.back_mut().filter(|last| last.goes_on_with(&record)) {
                            Some(last) => last.push(record),
                            None => self.ahead.push_back(SampleRecords::new(record)),
                        }
                    }
                }
                Ok(Some(_)) if !self.archive.extent.is_ordered => {}
                Ok(_) => self.records = None,
                Err(cause) => self.damage.push((self.last_time, cause)),
            }
        }
    }

    /// The next, and those that have been looked ahead at. There is none at the end.
    pub fn samples(&self) -> impl Iterator<Item = LoggedSample<'_>> {
        self.ahead.iter().map(|sample| LoggedSample::new(&self.metrics, sample))
    }

    pub fn next_time(&self) -> Option<f64> {
        self.ahead.front().map(|sample| sample.time)
    }

    pub fn advance(&mut self) {
        self.ahead.pop_front();
        self.look_ahead(1);
    }
}
