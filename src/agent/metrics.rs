//! The agent's metrics about itself: its config, its sources and the lock.

use std::collections::BTreeSet;
use std::sync::LazyLock;
use std::time::Instant;

use super::AgentState;
use super::sources::SOURCES;
use crate::lock::{Holder, LockStats, Resource, UserRecord};
use crate::metric::{Catalog, Indom, Instance, MetricId, Unit, Value, Values, metrics};
use crate::os::clock;
use crate::source::State;

const HARDWARE: Indom = Indom(0);
const RESOURCES: Indom = Indom(1);
const HOLDERS: Indom = Indom(64);
const USERS: Indom = Indom(255);
/// The instance of the holders that cannot be named.
const UNKNOWN: &str = "unknown";

static BOOT_ID: LazyLock<Option<String>> =
    LazyLock::new(|| std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok());

metrics! {
    pub fn fixed_metrics() under "hwperf.";

    VERSION = (0, 0) "version" String Discrete Unit::NONE,
    "Version of the agent",
    "The release of pmdahwperf that is running.";
    PID = (0, 10) "pid" U32 Instant Unit::NONE,
    "Process id of the agent",
    "Changes when the agent restarts, which is when its counters start again from zero.";
    BOOT = (0, 11) "boot" String Instant Unit::NONE,
    "The kernel's id of this boot",
    "It tells the archives of one machine or flight from those of another that has the same host \
     name and the same times.";
    UPTIME = (0, 12) "uptime" U64 Counter Unit::MICROSECONDS,
    "Time since the machine booted",
    "By a clock that never steps, and that stands still while the machine sleeps. Beside the times \
     of an archive's records, it shows when the wall clock was set.";
    CONFIG_ERROR = (0, 1) "config.error" String Instant Unit::NONE,
    "What is wrong with the config file",
    "File, line and cause, or empty when the config is good. An agent that started on a \
     bad file counts nothing; one that reloaded it keeps its last good config.";
    CONFIG_FAILED = (0, 4) "config.failed" U32 Instant Unit::NONE,
    "1 while the config file is bad",
    "1 while hwperf.config.error is not empty, for tools that cannot test a string.";
    CONFIG_LOADS = (0, 6) "config.loads" U64 Counter Unit::COUNT,
    "Good configs put into effect",
    "Counts the config read at start, and each good one read since.";

    // pmcd shows an empty dynamic subtree as a broken metric, so each has one fixed leaf.
    EVENTS = (0, 7) "event.all.count" U32 Instant Unit::NONE,
    "Number of events under hwperf.event",
    "How many events the config has named, whether or not this machine can count them.";
    JOB_EVENTS = (0, 8) "job.event.all.count" U32 Instant Unit::NONE,
    "Number of events under hwperf.job.event",
    "How many of the config's events have a metric for each job.";
    RAW_FIELDS = (0, 9) "gpu.field.count" U32 Instant Unit::NONE,
    "Number of raw fields under hwperf.gpu.field",
    "How many DCGM fields the config has asked for by an id that is served raw.";

    STATE = (0, 2) "source.state" [HARDWARE] String Instant Unit::NONE,
    "State of each source of readings",
    "One of: ok; starting; degraded (some readings are missing); released (its counters \
     are with a user); absent (no such hardware); failed; off (by the config).";
    REASON = (0, 3) "source.reason" [HARDWARE] String Instant Unit::NONE,
    "Why each source is in its state",
    "What the source skipped or could not do, and the cure where there is one.";
    SOURCE_FAILED = (0, 5) "source.failed" [HARDWARE] U32 Instant Unit::NONE,
    "1 while a source has failed",
    "1 while hwperf.source.state is failed, for tools that cannot test a string.";

    HELD = (1, 0) "lock.held" [RESOURCES] U32 Instant Unit::NONE,
    "1 while these counters are released to a user",
    "Becomes 1 when the agent has released the counters, and 0 when it has taken them back.";
    COUNT = (1, 1) "lock.count" [RESOURCES] U64 Counter Unit::COUNT,
    "Hand-overs of the counters",
    "How often the agent has released them since it started. Locks that overlap are one \
     hand-over.";
    TIME = (1, 2) "lock.time" [RESOURCES] U64 Counter Unit::MICROSECONDS,
    "Time for which the counters were released",
    "The sum of all hand-overs since the agent started, with the one under way.";
    CPU_TIME = (1, 5) "lock.cpu.time" U64 Counter Unit::MICROSECONDS,
    "Time for which the CPU counters were released",
    "The instance cpu of hwperf.lock.time, for derived metrics to use with any domain.";
    CPU_ENDED_TIME = (1, 6) "lock.cpu.ended_time" U64 Counter Unit::MICROSECONDS,
    "Time of the CPU hand-overs that have ended",
    "Equal to hwperf.lock.cpu.time except during a hand-over. In a replayed archive the \
     two differ exactly where PCP interpolates across missing counts.";
    DURATION = (1, 4) "lock.duration" [RESOURCES] Double Instant Unit::SECONDS,
    "Length of the hand-over under way",
    "How long these counters have been released without a break; no value when they are \
     not. It goes on across a restart of the agent.";
    REVOKED = (1, 7) "lock.revoked" [RESOURCES] U64 Counter Unit::COUNT,
    "Times that the counters were taken back from their holders",
    "By lock.max_hold or by hwperf unlock, since the agent started.";
    LOCK_ERROR = (1, 3) "lock.error" String Instant Unit::NONE,
    "What keeps the lock from working",
    "Empty when all is well. Otherwise a lockfile cannot be made or opened, lies on a \
     network file system, or lies where ordinary users can replace it; or lock.group or \
     lock.max_hold cannot be enforced; or another agent has the lockfile.";

    HOLDER_PID = (1, 10) "lock.holder.pid" [HOLDERS] U32 Instant Unit::NONE,
    "Process id of each holder of the lock",
    "Holders that the agent cannot name share the instance \"unknown\", which \
     has no pid. At most 256 holders are listed.";
    HOLDER_UID = (1, 11) "lock.holder.uid" [HOLDERS] U32 Instant Unit::NONE,
    "User id of each holder of the lock",
    "The real uid of the holding process.";
    HOLDER_COMMAND = (1, 12) "lock.holder.command" [HOLDERS] String(Command) Instant Unit::NONE,
    "Command of each holder of the lock",
    "The kernel's short name for the holding process, or for the command that hwperf lock \
     runs. Arguments are never shown. By default there is no value under hidepid, nor for a \
     client without credentials.";
    HOLDER_AGE = (1, 13) "lock.holder.age" [HOLDERS] Double Instant Unit::SECONDS,
    "How long each holder has had the lock",
    "Counted from when an agent first saw this holder, so it goes on across a restart.";
    HOLDER_COUNTERS = (1, 14) "lock.holder.counters" [HOLDERS] String Instant Unit::NONE,
    "Which counters each holder asked for",
    "One of \"cpu\", \"gpu\" and \"cpu,gpu\".";
    HOLDER_JOB = (1, 15) "lock.holder.job" [HOLDERS] String Instant Unit::NONE,
    "Job id of each holder of the lock",
    "As in hwperf.job.id. Outside the jobs' cgroups, it is the SLURM_JOB_ID that hwperf \
     lock was started with; otherwise there is no value.";

    USER_COUNT = (1, 20) "lock.user.count" [USERS] U64 Counter Unit::COUNT,
    "Holds of the lock by each user",
    "Since the agent started. Each holding process counts once, and every run of hwperf \
     lock counts, however short. Holders that cannot be named share the instance \
     \"unknown\". The 1024 users who held the lock last are listed.";
    USER_TIME = (1, 21) "lock.user.time" [USERS] U64 Counter Unit::MICROSECONDS,
    "Time for which each user has held the lock",
    "Since the agent started, with the hold under way. A user's overlapping holds, such as \
     those of a job's ranks, count once.";
    USER_DURATION = (1, 22) "lock.user.duration" [USERS] Double Instant Unit::SECONDS,
    "How long each user has held the lock without a break",
    "No value for a user who does not hold it. It goes on across a restart of the agent.";
}

impl AgentState {
    pub fn instances(&self, indom: Indom) -> Vec<Instance> {
        let numbered = |names: &[&str], label: &'static str| {
            let instance = |(id, &name)| Instance::new(id, name).label(label, name);
            (0..).zip(names).map(instance).collect()
        };
        match indom {
            HARDWARE => {
                let hardware = SOURCES.iter().filter(|source| source.is_hardware);
                numbered(&hardware.map(|source| source.name).collect::<Vec<_>>(), "source")
            }
            RESOURCES => numbered(&Resource::ALL.map(Resource::name), "counters"),
            USERS => user_instances(self.lock.lock().users.clone()),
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
            BOOT => BOOT_ID.iter().for_each(|boot| out.push_singular(boot.trim())),
            UPTIME => out.push_singular(clock::monotonic().as_micros() as u64),
            CONFIG_ERROR => out.push_singular(&*self.config.lock().error),
            CONFIG_FAILED => out.push_singular(!self.config.lock().error.is_empty()),
            CONFIG_LOADS => out.push_singular(self.config.lock().loads),
            LOCK_ERROR => out.push_singular(&*self.lock.lock().problem),
            STATE | REASON | SOURCE_FAILED => {
                let hardware = self.health().filter(|(source, _)| source.is_hardware);
                for (instance, (_, health)) in (0..).zip(hardware) {
                    match id {
                        STATE => out.push(instance, health.state.name()),
                        REASON => out.push(instance, health.reason),
                        _ => out.push(instance, health.state == State::Failed),
                    }
                }
            }
            CPU_TIME => out.push_singular(self.lock.lock().time(Resource::Cpu).as_micros() as u64),
            CPU_ENDED_TIME => {
                out.push_singular(self.lock.lock().ended_time(Resource::Cpu).as_micros() as u64);
            }
            USER_COUNT | USER_TIME | USER_DURATION => {
                let stats = self.lock.lock();
                for user in &stats.users {
                    if let Some(value) = user_value(id, user, &stats) {
                        out.push(user.id, value);
                    }
                }
            }
            HELD | COUNT | REVOKED | TIME | DURATION => {
                let stats = self.lock.lock();
                for resource in Resource::ALL {
                    let value: Option<Value> = match id {
                        HELD => Some(stats.held().has(resource).into()),
                        COUNT => Some(stats.count(resource).into()),
                        REVOKED => Some(stats.revocations(resource).into()),
                        TIME => Some((stats.time(resource).as_micros() as u64).into()),
                        _ => stats.duration(resource).map(|lasted| lasted.as_secs_f64().into()),
                    };
                    if let Some(value) = value {
                        out.push(resource as u32, value);
                    }
                }
            }
            _ => {
                for holder in &self.lock.lock().holders {
                    if let Some(value) = holder_value(id, holder) {
                        out.push(holder.serial, value);
                    }
                }
            }
        }
    }
}

fn holder_instance(holder: &Holder) -> Instance {
    match &holder.process {
        Some(process) => {
            let name = format!("{} {}", process.pid, process.command);
            let mut instance = Instance::new(holder.serial, name)
                .label("pid", process.pid)
                .label("uid", process.uid);
            instance.labels.extend(process.job.as_deref().map(|job| ("jobid".into(), job.into())));
            instance
        }
        None => Instance::new(holder.serial, UNKNOWN),
    }
}

fn holder_value(id: MetricId, holder: &Holder) -> Option<Value> {
    let process = holder.process.as_ref();
    Some(match id {
        HOLDER_PID => process?.pid.into(),
        HOLDER_UID => process?.uid.into(),
        HOLDER_COMMAND => process?.command.as_str().into(),
        HOLDER_JOB => process?.job.clone()?.into(),
        HOLDER_AGE => holder.age(Instant::now()).as_secs_f64().into(),
        HOLDER_COUNTERS => holder.resources.name().into(),
        _ => return None,
    })
}

/// Named by login name, or by uid where that is unknown or would not be unique.
fn user_instances(users: Vec<UserRecord>) -> Vec<Instance> {
    let mut taken = BTreeSet::from([UNKNOWN.to_owned()]);
    let instance = |UserRecord { id, uid, name, .. }| {
        let Some(uid) = uid else { return Instance::new(id, UNKNOWN) };
        let word = name.as_ref().map(|name| name.replace(' ', "_"));
        let word = word.filter(|word| word.parse::<u32>().is_err() && taken.insert(word.clone()));
        let mut instance =
            Instance::new(id, word.unwrap_or_else(|| uid.to_string())).label("uid", uid);
        instance.labels.extend(name.as_deref().map(|name| ("user".into(), name.into())));
        instance
    };
    users.into_iter().map(instance).collect()
}

fn user_value(id: MetricId, user: &UserRecord, stats: &LockStats) -> Option<Value> {
    Some(match id {
        USER_COUNT => user.holds.into(),
        USER_TIME => (user.time.total(Instant::now()).as_micros() as u64).into(),
        _ => stats.duration_of(user)?.as_secs_f64().into(),
    })
}
