//! Turns each two fetches in a row into a sample.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rustc_hash::FxHashSet;

use super::column::{Column, Divisor};
use super::condition::{AgentCondition, ConditionMetrics};
use super::filters::MetricFilters;
use super::job::{JobFilter, JobPresence};
use super::reader::{FetchedValues, MetricReader};
use crate::agent::SOURCES;
use crate::lock::Resource;
use crate::metric::{Indom, Instance, MetricId, Value, Values};
use crate::report::words::natural_key;

const LOCK_TIME: &str = "hwperf.lock.time";
const PID: &str = "hwperf.pid";

pub struct LiveSample {
    pub time: SystemTime,
    pub elapsed: Duration,
    /// For how much of it each resource was released, if that is known.
    pub locked: [Option<Duration>; 2],
    pub tables: Vec<SampleTable>,
    /// The same with a row for each socket, if that may be shown where the CPUs do not fit.
    pub tables_by_socket: Option<Vec<SampleTable>>,
    pub condition: AgentCondition,
    /// `None` unless some jobs were asked for.
    pub jobs: Option<JobPresence>,
}

/// The columns of one instance domain that have ever had a value.
pub struct SampleTable {
    pub columns: Vec<Column>,
    pub rows: Vec<SampleRow>,
}

pub struct SampleRow {
    /// Empty where the metrics have no instances.
    pub name: String,
    pub cells: Vec<Option<SampleCell>>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum SampleCell {
    Whole(i128),
    Number(f64),
    Text(Arc<str>),
}

impl SampleCell {
    pub fn number(&self) -> Option<f64> {
        match *self {
            Self::Whole(number) => Some(number as f64),
            Self::Number(number) => Some(number),
            Self::Text(_) => None,
        }
    }
}

/// What to show.
pub struct SampleChoice {
    pub filters: MetricFilters,
    pub jobs: Vec<String>,
    /// With more CPUs than this in a table, each socket's make one row.
    pub most_cpus: usize,
    /// Whether fewer may also be shown by socket.
    pub may_group: bool,
    /// The sources in this process watch no lockfile, so nothing is known of the lock.
    pub ignores_lock: bool,
}

pub struct SampleBuilder {
    reader: Box<dyn MetricReader>,
    choice: SampleChoice,
    job: Option<JobFilter>,
    columns: Vec<Column>,
    condition: ConditionMetrics,
    last: FetchedValues,
    /// The metrics and instances that have had a value, of the instances that still exist.
    seen: FxHashSet<(MetricId, u32)>,
    has_read: bool,
}

impl SampleBuilder {
    pub fn new(reader: Box<dyn MetricReader>, choice: SampleChoice) -> Result<Self, String> {
        let mut builder = Self {
            columns: choice.filters.columns(reader.catalog())?,
            job: (!choice.jobs.is_empty()).then(|| JobFilter::new(choice.jobs.clone(), &*reader)),
            condition: ConditionMetrics::new(&*reader, choice.ignores_lock),
            last: FetchedValues::none(),
            seen: FxHashSet::default(),
            has_read: false,
            reader,
            choice,
        };
        builder.last = builder.read();
        Ok(builder)
    }

    /// Whether any sample so far has held a table.
    pub fn has_read(&self) -> bool {
        self.has_read
    }

    /// Whether the chosen metrics may come from this source.
    pub fn shows(&self, source: &str) -> bool {
        let entries = self.columns.iter().filter_map(|c| self.reader.catalog().get(c.metric));
        let mut owners = entries.map(|entry| entry.source(SOURCES));
        owners.any(|owner| owner.is_none_or(|owner| owner.name == source))
    }

    fn read(&mut self) -> FetchedValues {
        let mut wanted: FxHashSet<_> = self.condition.ids().collect();
        wanted.extend([LOCK_TIME, PID].into_iter().filter_map(|name| self.reader.id(name)));
        wanted.extend(self.job.iter().flat_map(JobFilter::ids));
        for column in &self.columns {
            wanted.insert(column.metric);
            match column.divisor {
                Divisor::Counter(divisor) => wanted.extend([divisor]),
                Divisor::PerDevice { time, all, shared } => wanted.extend([time, all, shared]),
                Divisor::Nothing | Divisor::Elapsed => {}
            }
        }
        let fetched = self.reader.fetch(&Vec::from_iter(wanted));
        self.seen.extend(fetched.values.keys());
        fetched
    }

    pub fn sample(&mut self) -> LiveSample {
        if self.reader.refresh()
            && let Ok(columns) = self.choice.filters.columns(self.reader.catalog())
        {
            self.columns = columns;
        }
        let (now, pid) = (self.read(), self.reader.id(PID));
        if now.get(pid, Values::SINGULAR) != self.last.get(pid, Values::SINGULAR) {
            // A new agent counts from 0.
            self.last.values.clear();
        }
        let jobs = self.job.as_mut().map(|job| job.resources(&now));
        let pair = FetchPair { before: &self.last, now: &now };
        let (mut tables, mut tables_by_socket) = (Vec::new(), Vec::new());
        let mut seen = FxHashSet::default();
        for (indom, columns) in by_domain(&self.columns) {
            let singular = || vec![Instance::new(Values::SINGULAR, "")];
            let mut instances = indom.map_or_else(singular, |i| self.reader.instances(i));
            instances.retain(|i| jobs.as_ref().is_none_or(|jobs| jobs.includes(indom, i)));
            let was_seen = |column: &Column, instance: &Instance| {
                self.seen.contains(&(column.metric, instance.id))
            };
            instances.retain(|instance| columns.iter().any(|column| was_seen(column, instance)));
            instances.sort_by_cached_key(|instance| natural_key(&instance.name));
            let is_shown =
                |column: &&Column| instances.iter().any(|instance| was_seen(column, instance));
            let columns: Vec<Column> = columns.into_iter().filter(is_shown).cloned().collect();
            let mut table = |most_cpus| {
                let mut rows = Vec::new();
                for (name, members) in by_row(&instances, most_cpus) {
                    let mut cell = |column: &Column| {
                        let members = members.iter().filter(|instance| was_seen(column, instance));
                        let ids: Vec<u32> = members.map(|instance| instance.id).collect();
                        seen.extend(ids.iter().map(|&id| (column.metric, id)));
                        pair.cell(column, &ids)
                    };
                    rows.push(SampleRow { name, cells: columns.iter().map(&mut cell).collect() });
                }
                (!rows.is_empty()).then(|| SampleTable { columns: columns.clone(), rows })
            };
            tables.extend(table(self.choice.most_cpus));
            if self.choice.may_group {
                tables_by_socket.extend(table(0));
            }
        }
        let lock_time = self.reader.id(LOCK_TIME).filter(|_| !self.choice.ignores_lock);
        let locked = Resource::ALL.map(|resource| {
            Some(Duration::from_micros(pair.growth(lock_time?, resource as u32)? as u64))
        });
        let sample = LiveSample {
            time: SystemTime::now(),
            elapsed: pair.elapsed(),
            locked,
            tables,
            tables_by_socket: self.choice.may_group.then_some(tables_by_socket),
            condition: self.condition.condition(&now),
            jobs: jobs.map(|jobs| jobs.presence),
        };
        (self.last, self.seen) = (now, seen);
        self.has_read |= !sample.tables.is_empty();
        sample
    }
}

/// In the order in which the domains first appear.
fn by_domain(columns: &[Column]) -> Vec<(Option<Indom>, Vec<&Column>)> {
    let mut domains: Vec<(_, Vec<_>)> = Vec::new();
    for column in columns {
        match domains.iter_mut().find(|(indom, _)| *indom == column.indom) {
            Some((_, members)) => members.push(column),
            None => domains.push((column.indom, vec![column])),
        }
    }
    domains
}

fn by_row(instances: &[Instance], most_cpus: usize) -> Vec<(String, Vec<&Instance>)> {
    let socket_of_cpu = |instance: &Instance| {
        let label = |name| instance.label_value(name)?.as_u64();
        label("cpu").and(label("socket"))
    };
    let is_big = instances.iter().filter_map(socket_of_cpu).count() > most_cpus;
    let (mut sockets, mut others) = (BTreeMap::<u64, Vec<_>>::new(), Vec::new());
    for instance in instances {
        match socket_of_cpu(instance).filter(|_| is_big) {
            Some(socket) => sockets.entry(socket).or_default().push(instance),
            None => others.push((instance.name.clone(), vec![instance])),
        }
    }
    let mut rows: Vec<_> =
        sockets.into_iter().map(|(id, cpus)| (format!("socket{id}"), cpus)).collect();
    for (name, members) in others {
        // Uncore events already have an instance for each socket.
        match rows.iter_mut().find(|row| is_big && row.0 == name) {
            Some(row) => row.1.extend(members),
            None => rows.push((name, members)),
        }
    }
    rows
}

struct FetchPair<'a> {
    before: &'a FetchedValues,
    now: &'a FetchedValues,
}

impl FetchPair<'_> {
    fn elapsed(&self) -> Duration {
        self.now.at - self.before.at
    }

    /// `None` also for a counter that went back, as when a job's id is used again.
    fn growth(&self, metric: MetricId, instance: u32) -> Option<f64> {
        let key = (metric, instance);
        match (self.before.values.get(&key)?, self.now.values.get(&key)?) {
            (Value::Unsigned(before), Value::Unsigned(now)) => {
                Some(now.checked_sub(*before)? as f64)
            }
            (before, now) => Some(now.as_f64()? - before.as_f64()?).filter(|growth| *growth >= 0.0),
        }
    }

    fn fraction(&self, column: &Column, instance: u32) -> Option<(f64, f64)> {
        let growth = || self.growth(column.metric, instance);
        Some(match column.divisor {
            Divisor::Nothing => (self.now.values.get(&(column.metric, instance))?.as_f64()?, 1.0),
            Divisor::Elapsed => (growth()?, self.elapsed().as_secs_f64()),
            Divisor::Counter(divisor) => (growth()?, self.growth(divisor, instance)?),
            Divisor::PerDevice { time, all, shared } => {
                let devices = |fetched: &FetchedValues| {
                    let count = |metric| fetched.values.get(&(metric, instance))?.as_f64();
                    Some(count(all)? - count(shared)?).filter(|&devices| devices > 0.0)
                };
                let steady = devices(self.now).filter(|&now| devices(self.before) == Some(now))?;
                (growth()?, self.growth(time, instance)? / steady)
            }
        })
    }

    /// A sum that lacks one of its parts would be a wrong number, so it is none.
    fn cell(&self, column: &Column, instances: &[u32]) -> Option<SampleCell> {
        if let (Divisor::Nothing, &[only]) = (column.divisor, instances) {
            match *self.now.values.get(&(column.metric, only))? {
                Value::Text(ref text) => return Some(SampleCell::Text(text.clone())),
                Value::Unsigned(n) if column.base_unit.factor == 1.0 => {
                    return Some(SampleCell::Whole(n.into()));
                }
                Value::Signed(n) if column.base_unit.factor == 1.0 => {
                    return Some(SampleCell::Whole(n.into()));
                }
                _ => {}
            }
        }
        let parts = instances.iter().map(|&instance| self.fraction(column, instance));
        let parts = parts.collect::<Option<Vec<_>>>().filter(|parts| !parts.is_empty())?;
        let number = if column.adds_up {
            parts.iter().map(|(dividend, divisor)| dividend / divisor).sum()
        } else {
            parts.iter().map(|part| part.0).sum::<f64>()
                / parts.iter().map(|part| part.1).sum::<f64>()
        };
        number.is_finite().then_some(SampleCell::Number(number * column.base_unit.factor))
    }
}

#[cfg(test)]
mod tests {
    use super::super::units::BaseUnit;
    use super::*;

    const COUNT: MetricId = MetricId::new(0, 1);
    const CLOCK: MetricId = MetricId::new(0, 2);

    /// Each CPU's count, if it has one, and its time counter.
    type CpuCounts<'a> = &'a [(Option<u64>, u64)];

    fn cell(before: CpuCounts, now: CpuCounts, adds_up: bool) -> Option<SampleCell> {
        let fetched = |cpus: CpuCounts| {
            let FetchedValues { at, mut values } = FetchedValues::none();
            for (cpu, &(count, clock)) in (0..).zip(cpus) {
                values.extend(count.map(|count| ((COUNT, cpu), count.into())));
                values.insert((CLOCK, cpu), clock.into());
            }
            FetchedValues { at, values }
        };
        let (divisor, base_unit) = (Divisor::Counter(CLOCK), BaseUnit::new(1.0, "/s"));
        let column =
            Column { name: "a.b".into(), indom: None, metric: COUNT, divisor, base_unit, adds_up };
        let cpus: Vec<u32> = (0..now.len() as u32).collect();
        FetchPair { before: &fetched(before), now: &fetched(now) }.cell(&column, &cpus)
    }

    #[test]
    fn a_rate_is_over_the_time_measured() {
        let huge = u64::MAX - 30;
        assert_eq!(
            cell(&[(Some(huge), 5)], &[(Some(huge + 30), 8)], true),
            Some(SampleCell::Number(10.0))
        );
    }

    #[test]
    fn no_rate_without_two_counts_that_rose_and_time_between_them() {
        assert_eq!(cell(&[(None, 5)], &[(Some(9), 8)], true), None);
        assert_eq!(cell(&[(Some(9), 5)], &[(Some(9), 5)], true), None);
        assert_eq!(cell(&[(Some(9), 5)], &[(Some(1), 8)], true), None);
    }

    #[test]
    fn a_socket_sums_rates_weights_ratios_and_needs_every_cpu() {
        let (start, end) = ([(Some(0), 0); 2], [(Some(90), 9), (Some(2), 1)]);
        assert_eq!(cell(&start, &end, true), Some(SampleCell::Number(12.0)));
        assert_eq!(cell(&start, &end, false), Some(SampleCell::Number(9.2)));
        assert_eq!(cell(&start, &[end[0], (None, 1)], true), None);
    }
}
