//! Follows each run of a job on one node, from its first sample to its final totals.
//!
//! A run is known by its number. Its counters are totals since it appeared, so a record that comes
//! twice, or not at all, changes nothing.

mod charges;
mod clock;
mod follow;
mod values;

use std::rc::Rc;

use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};

use super::hardware::HardwareIncrement;
use super::sample::{Cadence, LoggedSample};
use super::sources::{self, QuantitySource};
use crate::report::read::archives::{JobSearch, job_name};
use crate::report::read::history::HistoryWriter;
use crate::report::read::{Query, fingerprint};
use crate::report::run::{Ending, NodeRun};
use crate::report::series::TimeSpan;
use charges::RecentIncrements;
use follow::{FollowContext, FollowedRun, JobReading};
pub use values::JobMetrics;
use values::{JobRecord, JobValues, LoggedLeaves};

/// How far apart the records of one sample may be, and a record from its readings.
const LAG_SECONDS: f64 = 1.0;
/// Every running job has a value for these, so a record with one of them lists all the jobs.
const LISTING_LEAVES: [&str; 3] = ["run", "id", "age"];

/// What the agent calls a run: with the prolog all of a job's time on a node, and without it one
/// life of its cgroup.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RunPart {
    /// As far as the period goes. It does not yet have the name of its node.
    pub run: NodeRun,
    /// All of it, also beyond the end of the period.
    pub span: TimeSpan,
    pub allocation_start: Option<f64>,
    pub has_batch_step: bool,
    /// Whether its records had anything to tell one run from another, such as its number or age.
    pub is_identified: bool,
    /// Two parts with the same are the same, read twice.
    pub key: u64,
    /// Whether no other machine can have a part with that key.
    pub(super) is_key_unique: bool,
}

/// The leaves that a quantity of a job is read from.
pub struct JobSource {
    source: QuantitySource,
    leaf: Box<str>,
    /// The first of these that has a value is the base. With none, elapsed time is.
    bases: Vec<Box<str>>,
    cadence: Cadence,
}

/// An instance of `hwperf.job.ended`, whose values may come in several records.
#[derive(Default)]
struct ServedRun {
    values: JobValues,
    /// Of the records that have been read. It never changes, so another like them adds nothing.
    signatures: Vec<u64>,
    /// `None` until a record has `end`, and if there are no final totals to count.
    run: Option<RunId>,
    is_placed: bool,
    last_time: f64,
}

/// Numbers the runs of a node in the order in which they were met.
type RunId = u64;

pub struct JobReader<'a> {
    query: &'a Query,
    search: Option<(JobSearch, u8)>,
    sources: Vec<JobSource>,
    /// Of running jobs, and of ended ones.
    logged: [LoggedLeaves; 2],
    /// Of the records that list the jobs.
    cadence: Cadence,
    recent: RecentIncrements,

    /// One that has gone stays, since its final totals may be served after a reboot.
    runs: FxHashMap<RunId, FollowedRun>,
    next_id: RunId,
    /// The latest run of each running job's instance, of each run number, and of each job that has
    /// no run numbers. They may name runs that are finished.
    by_instance: FxHashMap<u32, RunId>,
    by_number: FxHashMap<u32, RunId>,
    unnumbered: FxHashMap<Rc<str>, RunId>,
    /// The runs in the last record that listed the jobs, with their instances.
    listed: FxHashMap<RunId, u32>,
    /// The numbers of runs whose cgroups were seen to be abandoned.
    abandoned: FxHashSet<u32>,
    served: FxHashMap<u32, ServedRun>,
    /// The ended runs that have been counted, and may be served again.
    counted: FxHashSet<u64>,

    /// For the caller to take.
    pub finished: Vec<RunPart>,
    /// An interval between two records that final totals were seen to outlast.
    pub longest_served: f64,
}

impl<'a> JobReader<'a> {
    pub fn new(query: &'a Query, rank: u8) -> Self {
        let source = |source: QuantitySource| JobSource {
            leaf: source.metric.into(),
            bases: source.bases.iter().map(|&base| base.into()).collect(),
            cadence: Cadence::default(),
            source,
        };
        Self {
            query,
            search: query.subject.search().map(|search| (search, rank)),
            sources: sources::job().into_iter().map(source).collect(),
            logged: Default::default(),
            cadence: Cadence::default(),
            recent: RecentIncrements::default(),
            runs: FxHashMap::default(),
            next_id: 0,
            by_instance: FxHashMap::default(),
            by_number: FxHashMap::default(),
            unnumbered: FxHashMap::default(),
            listed: FxHashMap::default(),
            abandoned: FxHashSet::default(),
            served: FxHashMap::default(),
            counted: FxHashSet::default(),
            finished: Vec::new(),
            longest_served: 0.0,
        }
    }

    pub fn add_event(&mut self, name: &str) {
        self.sources.push(JobSource {
            source: sources::event(name),
            leaf: format!("event.{name}.value").into(),
            bases: [name, "all"].map(|name| format!("event.{name}.enabled").into()).into(),
            cadence: Cadence::default(),
        });
    }

    pub fn read(
        &mut self,
        metrics: &JobMetrics,
        sample: &LoggedSample,
        increments: Vec<HardwareIncrement>,
        history: &mut HistoryWriter,
    ) {
        let time = sample.time;
        // The GPUs may be in an archive of their own, but they are of no use without any jobs.
        if !metrics.running.is_empty() || !self.listed.is_empty() {
            increments.into_iter().for_each(|increment| self.recent.push(increment));
        }
        let (running, ended) =
            (metrics.running.in_record(*sample), metrics.ended.in_record(*sample));
        if running.is_none() && ended.is_none() {
            return;
        }
        history.note_record(time);
        if let Some(record) = &running {
            self.read_running(record, time);
        }
        if let Some(record) = &ended {
            self.read_ended(record, time, history);
        }
        let Some(record) = running else { return };
        for source in self.sources.iter_mut().filter(|source| record.has(&source.leaf)) {
            source.cadence.note(time);
        }
        if self.lists_jobs(&record) {
            let before =
                self.cadence.last.unwrap_or(time).min(time - self.cadence.longest_interval());
            self.recent.drop_before(before - LAG_SECONDS);
            self.cadence.note(time);
        }
    }

    fn lists_jobs(&self, record: &JobRecord) -> bool {
        LISTING_LEAVES.iter().any(|leaf| record.has(leaf))
            || LISTING_LEAVES.iter().all(|&leaf| !self.logged[0].contains(leaf))
    }

    /// An instance whose name is lost with the metadata may be any job.
    fn is_wanted(&self, record: &JobRecord, instance: u32) -> bool {
        self.search.as_ref().is_none_or(|(search, rank)| {
            record.instance_name(instance).is_none_or(|name| search.rank(&name) == Some(*rank))
        })
    }

    fn begin(
        &mut self,
        record: &JobRecord,
        instance: u32,
        reading: &JobReading,
        is_ended: bool,
    ) -> RunId {
        let name = record.instance_name(instance).map(|name| job_name(&name, is_ended).0.into());
        self.next_id += 1;
        self.runs.insert(self.next_id, FollowedRun::new(name, reading.values, reading.time));
        self.next_id
    }

    fn read_running(&mut self, record: &JobRecord, time: f64) {
        record.add_leaves_to(&mut self.logged[0]);
        let mut jobs = record.jobs(|instance| self.is_wanted(record, instance));
        jobs.retain(|&instance, values| {
            let Some(values) = values else { return false };
            let is_abandoned = values.number("abandoned") == Some(1.0);
            let known = || self.runs.get(self.by_instance.get(&instance)?)?.number;
            self.abandoned.extend(values.count("run").or_else(known).filter(|_| is_abandoned));
            !is_abandoned
        });
        for (&instance, values) in &jobs {
            values.iter().for_each(|values| self.follow(record, instance, values, time));
        }
        if self.lists_jobs(record) {
            self.listed.retain(|id, instance| {
                let is_there =
                    jobs.contains_key(instance) && self.by_instance.get(instance) == Some(id);
                let run = self.runs.get_mut(id).filter(|run| run.ending == Ending::Running);
                if let Some(run) = run.filter(|_| !is_there) {
                    run.ending = Ending::MissingTail((time - run.span.end).max(0.0));
                }
                is_there
            });
        }
    }

    fn follow(&mut self, record: &JobRecord, instance: u32, values: &JobValues, time: f64) {
        let number = values.count("run");
        let start = values.time("start");
        // An archive that was merged across an upgrade from 0.1 has numbers only in later records.
        let is_numberless =
            !self.logged[0].contains("run") && (record.has("age") || !record.is_beside("job.run"));
        let is_identified = number.is_some() || start.is_some() || is_numberless;
        let latest = self.by_instance.get(&instance).copied();
        let continues = |id: &RunId| {
            self.runs.get(id).is_some_and(|run| match number.zip(run.number) {
                Some((theirs, ours)) => theirs == ours,
                None if !is_identified => run.ending == Ending::Running,
                None => {
                    let known = run.values.time("start");
                    start.zip(known).map_or(run.ending != Ending::Whole, |(a, b)| a == b)
                }
            })
        };
        let reading = JobReading { values, time, is_identified };
        let known = number.and_then(|number| self.by_number.get(&number).copied());
        let is_same_job =
            |id: &RunId| self.runs.get(id).is_some_and(|run| run.id() == values.text("id"));
        let id = match latest.filter(continues).or(known.filter(is_same_job)) {
            Some(id) => id,
            // Its counters are totals, so nothing is lost by waiting for a record that names it.
            None if !is_identified => return,
            None => self.begin(record, instance, &reading, false),
        };
        let Some(run) = self.runs.get_mut(&id).filter(|run| run.ending != Ending::Whole) else {
            return;
        };
        run.describe(values, &self.logged[0]);
        run.number = run.number.or(number);
        match (run.number, run.id()) {
            (Some(number), _) => self.by_number.insert(number, id),
            (None, job) => job.and_then(|job| self.unnumbered.insert(job.clone(), id)),
        };
        self.by_instance.insert(instance, id);
        self.listed.insert(id, instance);
        let context =
            FollowContext { query: self.query, sources: &self.sources, cadence: &self.cadence };
        run.add_sample(&reading, &|leaf| record.has(leaf), &context);
        run.take_charges(&mut self.recent, self.query);
    }

    fn read_ended(&mut self, record: &JobRecord, time: f64, history: &mut HistoryWriter) {
        record.add_leaves_to(&mut self.logged[1]);
        let (signature, has_user) = (record.signature(), record.has("user"));
        let jobs = record.jobs(|instance| match self.served.get(&instance) {
            // The name service may answer only after the run has ended.
            Some(served) if served.signatures.contains(&signature) => {
                has_user && served.run.is_some() && served.values.text("user").is_none()
            }
            _ => self.is_wanted(record, instance),
        });
        if record.has("end") {
            let gone = self.served.extract_if(|instance, _| !jobs.contains_key(instance));
            let mut gone: Vec<_> = gone.map(|(_, served)| served).collect();
            gone.sort_by_key(|served| served.run);
            gone.into_iter().for_each(|served| self.count_final_totals(served, history));
        }
        for (instance, values) in jobs {
            let mut served = self
                .served
                .remove(&instance)
                .unwrap_or(ServedRun { last_time: time, ..ServedRun::default() });
            self.longest_served = self.longest_served.max(time - served.last_time + LAG_SECONDS);
            served.last_time = time;
            if !served.signatures.contains(&signature) {
                served.signatures.push(signature);
            }
            if let Some(values) = &values {
                served.values.update(values);
                self.place(record, instance, time, &mut served);
            }
            if let Some(run) = served.run.and_then(|id| self.runs.get_mut(&id)) {
                if values.is_some() {
                    run.describe(&served.values, &self.logged[1]);
                }
                // The last steps of its GPUs and threads may come in a later record.
                run.take_charges(&mut self.recent, self.query);
            }
            self.served.insert(instance, served);
        }
    }

    /// Finds the run that an instance of `hwperf.job.ended` is the end of.
    fn place(&mut self, record: &JobRecord, instance: u32, time: f64, served: &mut ServedRun) {
        let values = &served.values;
        if served.is_placed || !record.has("end") {
            return;
        }
        served.is_placed = true;
        let last_read = values.time("appeared").zip(values.number("age")).map(|(at, age)| at + age);
        let Some(end) = values.time("end").or(last_read).or(values.time("start")) else { return };
        if !self.counted.insert(fingerprint((instance, end.to_bits()))) {
            return;
        }
        let number = values.count("run").unwrap_or(instance);
        let is_its = |id: &RunId| {
            self.runs.get(id).is_some_and(|run| {
                let differ = |leaf| {
                    values.text(leaf).zip(run.values.text(leaf)).is_some_and(|(a, b)| a != b)
                };
                let start = values.time("start").unwrap_or(end);
                let is_in_time = start <= run.span.end && run.span.end <= end + LAG_SECONDS;
                run.ending != Ending::Whole
                    && !differ("boot")
                    && run.number.map_or(is_in_time, |own| own == number)
            })
        };
        let by_id =
            || values.text("id").and_then(|job| self.unnumbered.get(job)).copied().filter(is_its);
        let known = self.by_number.get(&number).copied().filter(is_its).or_else(by_id);
        let reading = JobReading { values, time: end, is_identified: true };
        let id = known.unwrap_or_else(|| self.begin(record, instance, &reading, true));
        let Some(run) = self.runs.get_mut(&id) else { return };
        run.number = Some(number);
        if values.time("end").is_some() {
            run.was_abandoned = self.abandoned.remove(&number);
            run.note_end(end);
            served.run = Some(id);
        } else {
            let context =
                FollowContext { query: self.query, sources: &self.sources, cadence: &self.cadence };
            run.describe(values, &self.logged[1]);
            run.add_last_reading(&reading, time, &context);
            run.take_charges(&mut self.recent, self.query);
        }
    }

    fn count_final_totals(&mut self, served: ServedRun, history: &mut HistoryWriter) {
        let Some((id, mut run)) = served.run.and_then(|id| self.runs.remove_entry(&id)) else {
            return;
        };
        if let Some(number) = run.number.filter(|number| self.by_number.get(number) == Some(&id)) {
            self.by_number.remove(&number);
        }
        let context =
            FollowContext { query: self.query, sources: &self.sources, cadence: &self.cadence };
        run.add_final_totals(&served.values, &context);
        self.finished.extend(run.finish(self.query, history));
    }

    pub fn finish(&mut self, history: &mut HistoryWriter) {
        for served in std::mem::take(&mut self.served).into_values() {
            self.count_final_totals(served, history);
        }
        let runs = std::mem::take(&mut self.runs).into_values();
        self.finished.extend(runs.filter_map(|run| run.finish(self.query, history)));
    }
}
