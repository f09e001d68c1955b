//! The agent's metrics about itself: its config, its sources and the lock.

use std::sync::Arc;

use parking_lot::Mutex;

use super::sources::{HARDWARE, Sources};
use crate::lock::holders::Holder;
use crate::lock::{Kind, Record};
use crate::metric::Semantics::{Counter, Discrete, Instant};
use crate::metric::{Catalog, Indom, Instance, Metric, MetricId, Type, Unit, Value, Values};
use crate::source::{Health, State};

const SOURCES: Indom = Indom(0);
const KINDS: Indom = Indom(1);
const HOLDERS: Indom = Indom(64);

const VERSION: MetricId = MetricId::new(0, 0);
const CONFIG_ERROR: MetricId = MetricId::new(0, 1);
const STATE: MetricId = MetricId::new(0, 2);
const REASON: MetricId = MetricId::new(0, 3);
const CONFIG_FAILED: MetricId = MetricId::new(0, 4);
const SOURCE_FAILED: MetricId = MetricId::new(0, 5);
const CONFIG_LOADS: MetricId = MetricId::new(0, 6);
const EVENTS: MetricId = MetricId::new(0, 7);
const JOB_EVENTS: MetricId = MetricId::new(0, 8);
const RAW_FIELDS: MetricId = MetricId::new(0, 9);
const PID: MetricId = MetricId::new(0, 10);
const HELD: MetricId = MetricId::new(1, 0);
const COUNT: MetricId = MetricId::new(1, 1);
const TIME: MetricId = MetricId::new(1, 2);
const LOCK_ERROR: MetricId = MetricId::new(1, 3);
const DURATION: MetricId = MetricId::new(1, 4);
const CPU_TIME: MetricId = MetricId::new(1, 5);
const CPU_ENDED_TIME: MetricId = MetricId::new(1, 6);
const HOLDER_PID: MetricId = MetricId::new(1, 10);
const HOLDER_UID: MetricId = MetricId::new(1, 11);
const HOLDER_COMMAND: MetricId = MetricId::new(1, 12);
const HOLDER_AGE: MetricId = MetricId::new(1, 13);
const HOLDER_COUNTERS: MetricId = MetricId::new(1, 14);

pub fn fixed_metrics() -> Vec<Metric> {
    let text = |id, name| Metric::new(id, name, Type::String, Instant, Unit::NONE);
    let number = |id, name| Metric::new(id, name, Type::U32, Instant, Unit::NONE);
    let seconds = |id, name| Metric::new(id, name, Type::Double, Instant, Unit::SECONDS);
    let counter = |id, name, unit| Metric::new(id, name, Type::U64, Counter, unit);
    vec![
        Metric::new(VERSION, "hwperf.version", Type::String, Discrete, Unit::NONE)
            .help("Version of the agent", "The release of pmdahwperf that is running."),
        number(PID, "hwperf.pid").help(
            "Process id of the agent",
            "Changes when the agent restarts, which is when its counters start again from zero.",
        ),
        text(CONFIG_ERROR, "hwperf.config.error").help(
            "What is wrong with the config file",
            "File, line and cause, or empty when the config is good. An agent that started on a \
             bad file counts nothing; one that reloaded it keeps its last good config.",
        ),
        number(CONFIG_FAILED, "hwperf.config.failed").help(
            "1 while the config file is bad",
            "1 while hwperf.config.error is not empty, for tools that cannot test a string.",
        ),
        counter(CONFIG_LOADS, "hwperf.config.loads", Unit::COUNT).help(
            "Good configs put into effect",
            "Counts the config read at start, and each good one read since.",
        ),
        // pmcd shows an empty dynamic subtree as a broken metric, so each has one fixed leaf.
        number(EVENTS, "hwperf.event.all.count").help(
            "Number of events under hwperf.event",
            "How many events the config has named, whether or not this machine can count them.",
        ),
        number(JOB_EVENTS, "hwperf.job.event.all.count").help(
            "Number of events under hwperf.job.event",
            "How many of the config's events have a metric for each job.",
        ),
        number(RAW_FIELDS, "hwperf.gpu.field.count").help(
            "Number of raw fields under hwperf.gpu.field",
            "How many DCGM fields the config has asked for by an id that is served raw.",
        ),
        text(STATE, "hwperf.source.state").over(SOURCES).help(
            "State of each source of readings",
            "One of: ok; starting; degraded (some readings are missing); released (its counters \
             are with a user); absent (no such hardware); failed; off (by the config).",
        ),
        text(REASON, "hwperf.source.reason").over(SOURCES).help(
            "Why each source is in its state",
            "What the source skipped or could not do, and the cure where there is one.",
        ),
        number(SOURCE_FAILED, "hwperf.source.failed").over(SOURCES).help(
            "1 while a source has failed",
            "1 while hwperf.source.state is failed, for tools that cannot test a string.",
        ),
        number(HELD, "hwperf.lock.held").over(KINDS).help(
            "1 while these counters are given up to a user",
            "Becomes 1 when the agent has let go, and 0 when it has taken the counters back.",
        ),
        counter(COUNT, "hwperf.lock.count", Unit::COUNT).over(KINDS).help(
            "Hand-overs of the counters",
            "How often the agent has let go since it started. Locks that overlap are one \
             hand-over.",
        ),
        counter(TIME, "hwperf.lock.time", Unit::MICROSECONDS).over(KINDS).help(
            "Time for which the counters were given up",
            "The sum of all hand-overs since the agent started, with the one under way.",
        ),
        counter(CPU_TIME, "hwperf.lock.cpu.time", Unit::MICROSECONDS).help(
            "Time for which the CPU counters were given up",
            "The instance cpu of hwperf.lock.time, for derived metrics to use with any domain.",
        ),
        counter(CPU_ENDED_TIME, "hwperf.lock.cpu.ended_time", Unit::MICROSECONDS).help(
            "Time of the CPU hand-overs that have ended",
            "Equal to hwperf.lock.cpu.time except during a hand-over. In a replayed archive the \
             two differ exactly where PCP interpolates across missing counts.",
        ),
        seconds(DURATION, "hwperf.lock.duration").over(KINDS).help(
            "Length of the hand-over under way",
            "How long these counters have been given up without a break; no value when they are \
             not.",
        ),
        text(LOCK_ERROR, "hwperf.lock.error").help(
            "What keeps the lock from working",
            "Empty when all is well. Otherwise a lockfile cannot be made or opened, lies on a \
             network file system, or lies where ordinary users can replace it.",
        ),
        number(HOLDER_PID, "hwperf.lock.holder.pid").over(HOLDERS).help(
            "Process id of each holder of the lock",
            "Holders that the agent is not allowed to name share the instance \"unknown\", which \
             has no pid. At most 256 holders are listed.",
        ),
        number(HOLDER_UID, "hwperf.lock.holder.uid")
            .over(HOLDERS)
            .help("User id of each holder of the lock", "The real uid of the holding process."),
        text(HOLDER_COMMAND, "hwperf.lock.holder.command").over(HOLDERS).help(
            "Command of each holder of the lock",
            "The kernel's short name for the holding process. Arguments are never shown.",
        ),
        seconds(HOLDER_AGE, "hwperf.lock.holder.age").over(HOLDERS).help(
            "How long each holder has had the lock",
            "Counted from when the agent first saw this holder.",
        ),
        text(HOLDER_COUNTERS, "hwperf.lock.holder.counters").over(HOLDERS).help(
            "Which counters each holder asked for",
            "One of \"cpu\", \"gpu\" and \"cpu,gpu\".",
        ),
    ]
}

#[derive(Default)]
pub struct ConfigState {
    pub error: String,
    pub loads: u64,
}

#[derive(Clone)]
pub struct Vitals {
    pub sources: Sources,
    pub lock: Arc<Mutex<Record>>,
    pub config: Arc<Mutex<ConfigState>>,
}

impl Vitals {
    pub fn health(&self) -> [Health; 3] {
        if self.config.lock().loads == 0 {
            let reason = format!("the config is bad: {}", self.config.lock().error);
            return HARDWARE.map(|_| Health::new(State::Off, &reason));
        }
        self.sources.health()
    }

    pub fn instances(&self, indom: Indom) -> Vec<Instance> {
        let numbered = |names: &[&str], label: &'static str| {
            let instance = |(id, &name)| Instance::new(id, name).label(label, name);
            (0..).zip(names).map(instance).collect()
        };
        match indom {
            SOURCES => numbered(&HARDWARE, "source"),
            KINDS => numbered(&Kind::ALL.map(Kind::name), "counters"),
            _ => self.lock.lock().holders.iter().map(holder_instance).collect(),
        }
    }

    pub fn read(&self, id: MetricId, catalog: &Catalog, out: &mut Values) {
        let raw_fields = |name| {
            let children = catalog.children(name).unwrap_or_default();
            children.iter().filter(|(child, _)| child.parse::<u16>().is_ok()).count() as u32
        };
        let events = |name| {
            let leaves = catalog.subtree(name).unwrap_or_default().iter();
            leaves.filter(|leaf| leaf.metric.name.ends_with(".value")).count() as u32
        };
        match id {
            EVENTS | JOB_EVENTS | RAW_FIELDS if self.config.lock().loads == 0 => {}
            EVENTS => out.push_singular(events("hwperf.event")),
            JOB_EVENTS => out.push_singular(events("hwperf.job.event")),
            RAW_FIELDS => out.push_singular(raw_fields("hwperf.gpu.field")),
            VERSION => out.push_singular(env!("CARGO_PKG_VERSION")),
            PID => out.push_singular(std::process::id()),
            CONFIG_ERROR => out.push_singular(&*self.config.lock().error),
            CONFIG_FAILED => out.push_singular(!self.config.lock().error.is_empty()),
            CONFIG_LOADS => out.push_singular(self.config.lock().loads),
            LOCK_ERROR => out.push_singular(&*self.lock.lock().problem),
            STATE | REASON | SOURCE_FAILED => {
                for (instance, health) in (0..).zip(self.health()) {
                    match id {
                        STATE => out.push(instance, health.state.name()),
                        REASON => out.push(instance, health.reason),
                        _ => out.push(instance, health.state == State::Failed),
                    }
                }
            }
            CPU_TIME => out.push_singular(self.lock.lock().time(Kind::Cpu).as_micros() as u64),
            CPU_ENDED_TIME => {
                out.push_singular(self.lock.lock().ended_time(Kind::Cpu).as_micros() as u64);
            }
            HELD | COUNT | TIME | DURATION => {
                let record = self.lock.lock();
                for kind in Kind::ALL {
                    let value: Option<Value> = match id {
                        HELD => Some(record.held().has(kind).into()),
                        COUNT => Some(record.count(kind).into()),
                        TIME => Some((record.time(kind).as_micros() as u64).into()),
                        _ => record.duration(kind).map(|lasted| lasted.as_secs_f64().into()),
                    };
                    value.into_iter().for_each(|value| out.push(kind as u32, value));
                }
            }
            _ => {
                for holder in &self.lock.lock().holders {
                    holder_value(id, holder).into_iter().for_each(|v| out.push(holder.serial, v));
                }
            }
        }
    }
}

fn holder_instance(holder: &Holder) -> Instance {
    match &holder.process {
        Some(process) => {
            Instance::new(holder.serial, format!("{} {}", process.pid, process.command))
                .label("pid", process.pid)
                .label("uid", process.uid)
        }
        None => Instance::new(holder.serial, "unknown"),
    }
}

fn holder_value(id: MetricId, holder: &Holder) -> Option<Value> {
    let process = holder.process.as_ref();
    Some(match id {
        HOLDER_PID => process?.pid.into(),
        HOLDER_UID => process?.uid.into(),
        HOLDER_COMMAND => process?.command.as_str().into(),
        HOLDER_AGE => holder.since.elapsed().as_secs_f64().into(),
        HOLDER_COUNTERS => holder.kinds.name().into(),
        _ => return None,
    })
}
