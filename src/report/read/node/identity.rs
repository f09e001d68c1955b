//! Tells from the records themselves which archives are of one machine, whatever their labels say.

use rustc_hash::{FxHashMap, FxHashSet};

use super::cursor::ArchiveCursor;
use super::sample::{LoggedSample, SAME_TIME_SECONDS};
use crate::pcp::client::archive::LoggedValue;
use crate::report::read::{MARGIN_SECONDS, fingerprint};

/// Enough for a few samples of metrics that are logged ten times less often than others.
const COMPARED_SAMPLES: usize = 40;
/// These change only at a restart, and do not come back.
const IDENTIFIERS: [&str; 4] = ["boot", "pid", "job.run", "job.boot"];
/// These fall only at a restart.
const COUNTERS: [&str; 9] = [
    "uptime",
    "lock.time",
    "cpu.enabled",
    "cpu.cycles",
    "gpu.enabled",
    "gpu.energy",
    "jetson.gpu.enabled",
    "jetson.gpu.busy_time",
    "jetson.energy.total",
];
/// A clock that differs from the monotonic one by less has only been slewed, or read a little later.
pub const LEAST_STEP_SECONDS: f64 = 5.0;

/// A text becomes a number that is good only for telling it from others.
fn as_number(value: LoggedValue) -> f64 {
    match value {
        LoggedValue::Number(number) => number,
        LoggedValue::Text(text) => fingerprint(text) as f64,
    }
}

/// Times and values, by instance.
type Readings = FxHashMap<u32, Vec<(f64, f64)>>;

fn readings(cursor: &ArchiveCursor, name: &str) -> Readings {
    let mut readings = Readings::default();
    for sample in cursor.samples() {
        let Some(time) = sample.metrics.get(name).and_then(|metric| sample.time_of(&metric)) else {
            continue;
        };
        for (instance, value) in sample.named(name) {
            readings.entry(instance).or_default().push((time, as_number(value)));
        }
    }
    readings
}

/// What one archive's readings of a metric say of another's.
#[derive(Default)]
struct Comparison {
    /// Readings of the same moment that are the same.
    copies: usize,
    /// Readings that lie between two of the other's in time, and in value.
    fitting: usize,
    misfits: usize,
}

impl Comparison {
    fn add(&mut self, ours: &[(f64, f64)], theirs: &[(f64, f64)], is_identifier: bool) {
        for &(time, value) in ours {
            let after = theirs.partition_point(|(other, _)| *other < time - SAME_TIME_SECONDS);
            let Some(&(next_time, next)) = theirs.get(after) else { continue };
            let count = if next_time <= time + SAME_TIME_SECONDS {
                if value == next { &mut self.copies } else { &mut self.misfits }
            } else {
                let Some(before) = after.checked_sub(1) else { continue };
                let (last_time, last) = theirs[before];
                // In a long gap a counter may have begun again, and then passed its former value.
                let is_unbroken = match is_identifier {
                    true => last == next,
                    false => last <= next && next_time - last_time <= MARGIN_SECONDS,
                };
                if !is_unbroken {
                    continue;
                }
                if (last..=next).contains(&value) { &mut self.fitting } else { &mut self.misfits }
            };
            *count += 1;
        }
    }

    fn of(a: &ArchiveCursor, b: &ArchiveCursor, names: &[&str], is_identifier: bool) -> Self {
        let mut comparison = Self::default();
        for name in names {
            let theirs = readings(b, name);
            for (instance, ours) in readings(a, name) {
                let Some(theirs) = theirs.get(&instance) else { continue };
                comparison.add(&ours, theirs, is_identifier);
                comparison.add(theirs, &ours, is_identifier);
            }
        }
        comparison
    }
}

/// Whether two archives that have records of the same time cannot both be of one running machine,
/// as those of two called localhost, or of two flights of a robot with no clock.
pub fn contradict(a: &mut ArchiveCursor, b: &mut ArchiveCursor) -> bool {
    a.look_ahead(COMPARED_SAMPLES);
    b.look_ahead(COMPARED_SAMPLES);
    let identifiers = Comparison::of(a, b, &IDENTIFIERS, true);
    let counters = Comparison::of(a, b, &COUNTERS, false);
    // A young agent that restarts can make one reading seem out of place.
    if identifiers.misfits > 0 || counters.misfits > counters.fitting / 4 {
        return true;
    }
    // Releases 0.1 and 0.2 logged no identifier on a robot, whose flights may start alike. But no
    // machine is logged twice at once by the same config.
    let is_shown_to_be_one = identifiers.fitting + identifiers.copies + counters.copies > 0;
    !is_shown_to_be_one
        && counters.fitting > 0
        && !a.archive.logs_jobs
        && a.metrics.has_same_names(&b.metrics)
}

/// Which process the agent is, as far as that is logged.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct AgentIdentity {
    boot: Option<u64>,
    pid: Option<u64>,
}

impl AgentIdentity {
    pub fn of(sample: &LoggedSample) -> Self {
        let [boot, pid] = ["boot", "pid"]
            .map(|name| sample.named(name).next().map(|(_, value)| as_number(value).to_bits()));
        Self { boot, pid }
    }

    pub fn or(self, other: Self) -> Self {
        Self { boot: self.boot.or(other.boot), pid: self.pid.or(other.pid) }
    }

    pub fn differs_from(self, other: Self) -> bool {
        let differ = |a: Option<u64>, b: Option<u64>| a.zip(b).is_some_and(|(a, b)| a != b);
        differ(self.boot, other.boot) || differ(self.pid, other.pid)
    }

    pub fn is_of_other_boot(self, other: Self) -> bool {
        self.boot.zip(other.boot).is_some_and(|(a, b)| a != b)
    }

    pub fn is_same_as(self, other: Self) -> bool {
        self.pid.is_some() && self.pid == other.pid && !self.differs_from(other)
    }

    pub fn fingerprint(self) -> u64 {
        fingerprint((self.boot, self.pid))
    }
}

/// What a host's records would have in common with those of the same machine under another name.
#[derive(Default)]
pub struct HostLinks {
    /// Runs by their boot and number, which no other machine has.
    pub certain: FxHashSet<u64>,
    /// Runs by their number and start, and the boots themselves. Another machine, or another
    /// container of this one, may have the same at the same time.
    pub likely: FxHashSet<u64>,
}

impl HostLinks {
    pub fn note_agent(&mut self, agent: AgentIdentity) {
        self.likely.extend(agent.boot);
    }

    pub fn note_runs(&mut self, sample: &LoggedSample) {
        let number = |(instance, value)| (instance, as_number(value) as u32);
        let numbers: FxHashMap<_, _> = sample.named("job.run").map(number).collect();
        for (boots, starts, numbers) in
            [("job.boot", "job.start", Some(&numbers)), ("job.ended.boot", "job.ended.start", None)]
        {
            // An ended run's instance id is its number.
            let link = |(instance, value)| {
                let number = numbers.map_or(Some(instance), |all| all.get(&instance).copied())?;
                Some(fingerprint((number, as_number(value).to_bits())))
            };
            let mut boots = sample.named(boots).peekable();
            match boots.peek() {
                Some(_) => self.certain.extend(boots.filter_map(link)),
                None => self.likely.extend(sample.named(starts).filter_map(link)),
            }
        }
    }
}
