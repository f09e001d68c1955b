//! Turns one machine's records into the parts of its jobs, or into an account of the whole node.

use std::collections::BTreeSet;

use super::cursor::ArchiveCursor;
use super::hardware::HardwareReader;
use super::identity::{AgentIdentity, HostLinks, LEAST_STEP_SECONDS};
use super::jobs::{JobReader, RunPart};
use super::sample::LoggedSample;
use super::whole::WholeReader;
use super::{HostRequest, RecordedNode, sources};
use crate::pcp::client::archive::LoggedValue;
use crate::report::read::archives::SurveyedArchive;
use crate::report::read::history::HistoryWriter;
use crate::report::read::{Subject, fingerprint};
use crate::report::series::TimeSpan;

pub struct Recording<'a> {
    request: &'a HostRequest<'a>,
    /// The last that joined it.
    pub archive: &'a SurveyedArchive,
    pub agent: AgentIdentity,
    restarts: u32,
    /// The time of the last record with `hwperf.uptime`, and its value.
    last_uptime: Option<(f64, f64)>,
    pub history: HistoryWriter,
    events: BTreeSet<String>,
    hardware: HardwareReader,
    jobs: JobReader<'a>,
    /// For [`Subject::Nodes`].
    wholes: WholeReader<'a>,
}

impl<'a> Recording<'a> {
    pub fn new(request: &'a HostRequest<'a>, archive: &'a SurveyedArchive) -> Self {
        Self {
            request,
            archive,
            agent: AgentIdentity::default(),
            restarts: 0,
            last_uptime: None,
            history: HistoryWriter::default(),
            events: BTreeSet::new(),
            hardware: HardwareReader::default(),
            jobs: JobReader::new(request.query, request.rank),
            wholes: WholeReader::new(request.query),
        }
    }

    fn is_of_whole_node(&self) -> bool {
        self.request.query.subject == Subject::Nodes
    }

    pub fn go_on_with(&mut self, cursor: &ArchiveCursor<'a>) {
        self.archive = cursor.archive;
        let prefixes: &[_] =
            if self.is_of_whole_node() { &["event."] } else { &["job.event.", "job.ended.event."] };
        for name in prefixes.iter().flat_map(|prefix| sources::event_names(&cursor.metrics, prefix))
        {
            if self.events.insert(name.into()) {
                self.jobs.add_event(name);
            }
        }
    }

    /// Reads the cursor's next record.
    pub fn read(
        &mut self,
        cursor: &ArchiveCursor,
        links: &mut HostLinks,
        keep: &mut dyn FnMut(RunPart),
    ) {
        let Some(sample) = cursor.samples().next() else { return };
        if self.is_of_whole_node() && self.wholes.ends_before(cursor) {
            // What the counters did between two recordings is part of neither.
            (self.hardware, self.last_uptime) = Default::default();
        }
        self.follow_agent(&sample, links);
        links.note_runs(&sample);
        let mut increments = self.hardware.read(&cursor.hardware, &sample, self.restarts);
        increments
            .retain(|one| !one.increment.is_empty() && !self.history.note_dropped(&one.increment));
        if self.is_of_whole_node() {
            self.history.note_record(sample.time);
            self.wholes.add(cursor, increments, self.restarts);
        } else {
            self.jobs.read(&cursor.jobs, &sample, increments, &mut self.history);
        }
        self.follow_clock(&sample);
        self.hand_over(keep);
    }

    fn follow_agent(&mut self, sample: &LoggedSample, links: &mut HostLinks) {
        let now = AgentIdentity::of(sample);
        if now.differs_from(self.agent) {
            self.restarts += 1;
            self.last_uptime = None;
            // What this record does not say may have changed too, and that is no second restart.
            self.agent = now;
        }
        self.agent = now.or(self.agent);
        links.note_agent(self.agent);
    }

    fn follow_clock(&mut self, sample: &LoggedSample) {
        let Some((_, LoggedValue::Number(uptime))) = sample.named("uptime").next() else { return };
        let last = self.last_uptime.replace((sample.time, uptime));
        let Some((last_time, last)) = last.filter(|&(_, last)| last <= uptime) else { return };
        let step = (sample.time - last_time) - (uptime - last);
        if step.abs() >= LEAST_STEP_SECONDS {
            self.history.note_clock_step(TimeSpan { start: last_time, end: sample.time }, step);
            self.wholes.note_clock_step(step);
        }
    }

    fn hand_over(&mut self, keep: &mut dyn FnMut(RunPart)) {
        for mut part in self.jobs.finished.drain(..) {
            part.run.events.clone_from(&self.events);
            // Without its boot, a run is known to be the same only if the host and the agent are.
            if !part.is_key_unique {
                part.key =
                    fingerprint((part.key, &self.archive.label.host, self.agent.fingerprint()));
            }
            keep(part);
        }
    }

    pub fn finish(mut self, name: String, keep: &mut dyn FnMut(RunPart)) -> RecordedNode {
        self.jobs.finish(&mut self.history);
        self.hand_over(keep);
        let HostRequest { span, is_from_start, .. } = *self.request;
        let read = TimeSpan { start: if is_from_start { 0.0 } else { span.start }, ..span };
        let harmless = if self.is_of_whole_node() { f64::MAX } else { self.jobs.longest_served };
        let history = self.history.finish(read, harmless);
        let wholes = self.wholes.finish(&history, &self.events);
        RecordedNode { name, history, wholes }
    }
}
