//! Says in words what is not being counted, and why.

use std::collections::{BTreeMap, BTreeSet};

use nix::errno::Errno;

use super::count::{FailedCounter, GroupStatus, is_transient};
use super::live::AppliedPlan;
use super::plan::{CounterBatch, EventOrigin, Plan};
use crate::os::cpulist::CpuList;
use crate::source::{Health, Note, State};
use crate::text::first_few;

/// The reason is one line, so it names only the first few events of a cause.
const SHOWN: usize = 8;

/// An event that did not open.
pub struct FailedEvent<'a> {
    pub event: &'a str,
    pub cpus: CpuList,
    pub errno: Errno,
}

pub fn failures<'a>(plan: &'a Plan, failed: &[FailedCounter]) -> Vec<FailedEvent<'a>> {
    let mut cpus: BTreeMap<(usize, i32), Vec<u32>> = BTreeMap::new();
    for &FailedCounter { counter, errno } in failed {
        let counter = &plan.counters[counter];
        cpus.entry((counter.event, errno as i32)).or_default().push(counter.cpu);
    }
    let failure = |((event, errno), cpus): ((usize, i32), Vec<u32>)| FailedEvent {
        event: &plan.events[event].name,
        cpus: cpus.into_iter().collect(),
        errno: Errno::from_raw(errno),
    };
    cpus.into_iter().map(failure).collect()
}

pub fn is_refusal(errno: Errno) -> bool {
    matches!(errno, Errno::EACCES | Errno::EPERM)
}

/// What an error of perf_event_open means, and its cure.
pub fn explain(errno: Errno, plan: &Plan) -> String {
    match errno {
        _ if is_refusal(errno) => {
            let grant = match plan.machine.paranoid {
                Some(level @ 3..) => format!("CAP_SYS_ADMIN (perf_event_paranoid is {level})"),
                _ => "CAP_PERFMON".to_owned(),
            };
            format!(
                "permission denied: start as root, grant {grant} or set kernel.perf_event_paranoid to 0"
            )
        }
        Errno::EMFILE => format!(
            "the limit of {} open files is reached: raise RLIMIT_NOFILE",
            crate::os::open_files::limit()
        ),
        Errno::ENOENT | Errno::EOPNOTSUPP => "not supported by this processor or kernel".into(),
        Errno::EINVAL => "the kernel rejects the encoding or its modifiers".into(),
        Errno::E2BIG => "the kernel is too old for config3".into(),
        Errno::ENODEV => "the CPU is offline or lacks the feature".into(),
        Errno::EBUSY => "another user has the PMU to itself".into(),
        Errno::ENOSYS => "this kernel or sandbox has no perf_event_open".into(),
        _ => errno.desc().into(),
    }
}

/// The PMU families whose events do not all fit at once.
pub fn multiplexed<'a>(plan: &'a Plan, batches: &[CounterBatch]) -> BTreeSet<&'a str> {
    batches
        .iter()
        .filter(|batch| batch.mux_groups > 1)
        .map(|batch| plan.machine.pmus[batch.pmu].family())
        .collect()
}

/// Puts the names that share a cause before it: `a, b: cause`.
fn by_cause<'a>(items: impl Iterator<Item = (&'a str, String)>) -> Vec<String> {
    let mut causes: BTreeMap<String, Vec<&str>> = BTreeMap::new();
    for (name, cause) in items {
        causes.entry(cause).or_default().push(name);
    }
    causes
        .into_iter()
        .map(|(cause, names)| format!("{}: {cause}", first_few(&names, SHOWN)))
        .collect()
}

fn starvation(plan: &Plan, groups: &[GroupStatus]) -> Vec<String> {
    let mut starved: BTreeMap<&str, Vec<u32>> = BTreeMap::new();
    let sites = |is_chosen: fn(&GroupStatus) -> bool| -> BTreeSet<_> {
        groups.iter().filter(|group| is_chosen(group)).map(|group| group.traits.site).collect()
    };
    // The parts of a split group are not known to starve until they have been tried, so a report
    // before the last split would come and go.
    for site in sites(|group| group.is_starved).difference(&sites(GroupStatus::needs_split)) {
        let pmu = plan.machine.by_type(site.pmu_type).map_or("", |(_, pmu)| pmu.family());
        starved.entry(pmu).or_default().push(site.cpu);
    }
    let describe = |(pmu, cpus): (&str, Vec<u32>)| {
        let cpus: CpuList = cpus.into_iter().collect();
        format!(
            "starved on CPU {cpus}: another program's pinned or exclusive events hold the {pmu} counters"
        )
    };
    starved.into_iter().map(describe).collect()
}

fn bias(groups: &[GroupStatus]) -> Option<String> {
    let biased = groups.iter().filter(|group| group.is_biased);
    let cpus: CpuList = biased.map(|group| group.traits.site.cpu).collect();
    (!cpus.is_empty()).then(|| {
        format!(
            "no counts on CPU {cpus}: another program's events leave too few counters for both the \
             node's and those of jobs.exact"
        )
    })
}

fn freeze(plan: &Plan, groups: &[GroupStatus]) -> Option<String> {
    let readers = groups.iter().filter(|group| group.is_frozen).map(|group| group.traits.site.cpu);
    let sockets: CpuList =
        readers.filter_map(|cpu| Some(plan.machine.topology.cpu(cpu)?.socket)).collect();
    (!sockets.is_empty()).then(|| {
        format!(
            "the memory controllers of socket {sockets} run but count nothing: a tool such as \
             LIKWID has left the uncore frozen, or the socket has no memory"
        )
    })
}

/// The state of a source that has its counters.
pub fn assess<'a>(
    applied: &AppliedPlan,
    groups: &[GroupStatus],
    errors: impl Iterator<Item = &'a str>,
) -> Health {
    let (plan, limits) = (&applied.layout.plan, &applied.limits);
    if plan.is_provisional {
        return Health::new(State::Starting, "waiting for perf to list the vendor's event names");
    }
    // Presets and perfevent.conf are written for every machine, so what they lack here is no fault.
    let skips = |at_fault: bool| {
        let chosen =
            plan.skipped.iter().filter(|skip| (skip.origin == EventOrigin::Config) == at_fault);
        let causes = by_cause(chosen.map(|skip| (skip.name.as_str(), skip.reason.clone())));
        causes.into_iter().map(|text| format!("skipped {text}"))
    };
    let unopened = |failed: &[FailedCounter]| {
        let failures = failures(plan, failed);
        let causes = by_cause(failures.iter().map(|f| (f.event, explain(f.errno, plan))));
        Vec::from_iter(causes.into_iter().map(|text| format!("cannot open {text}")))
    };
    // In a VM, older kernels name the top-down events whether or not the hypervisor gives them.
    let (absent, failed): (Vec<_>, Vec<_>) = (applied.failures.iter().copied())
        .partition(|f| plan.is_default_topdown(f.counter) && !is_transient(f.errno));
    let mut faults: Vec<String> = errors.map(str::to_owned).chain(unopened(&failed)).collect();
    let has_failed = !faults.is_empty();
    faults.extend(starvation(plan, groups));
    faults.extend(bias(groups));
    faults.extend(freeze(plan, groups));
    faults.extend(skips(true));

    let mut remarks = unopened(&absent);
    let fallbacks: Vec<&str> = plan
        .events
        .iter()
        .filter(|event| event.origin == EventOrigin::Fallback)
        .map(|event| event.name.as_str())
        .collect();
    if !fallbacks.is_empty() {
        remarks.push(format!(
            "no core PMU, so counting software events instead ({})",
            fallbacks.join(", ")
        ));
    }
    if !limits.is_empty() {
        let cpus: CpuList = limits.keys().map(|site| site.cpu).collect();
        remarks.push(format!(
            "split the groups on CPU {cpus}, which did not fit beside pinned events"
        ));
    }
    let multiplexed = |pmu| format!("the {pmu} events do not fit at once and are multiplexed");
    remarks.extend(applied.multiplexed.iter().map(multiplexed));
    remarks.extend(skips(false));

    let state = if !groups.is_empty() {
        State::Ok
    } else if has_failed {
        State::Failed
    } else if !plan.skipped.is_empty() {
        State::Absent
    } else {
        return Health::new(State::Off, "no presets or events are configured");
    };
    let faults = faults.into_iter().map(Note::fault);
    Health::from_notes(state, faults.chain(remarks.into_iter().map(Note::remark)))
}
