//! Which of the other sources' counters each of a job's counters is made from.

use rustc_hash::FxHashMap;

use crate::ids::{IdMap, Space};
use crate::metric::{Metric, MetricId};
use crate::source::gpu::for_jobs as gpu;
use crate::source::jobs::metrics::{self, JOBS};
use crate::source::perf;

/// The metrics that a running job has for each event, with their numbers in the event's slot of
/// PMIDs.
const EVENT_LEAVES: [(&str, u32); 3] = [("value", 4), ("enabled", 6), ("running", 7)];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum InputKind {
    /// A count, which is summed over a job's CPUs or GPUs.
    Count,
    /// Elapsed time: averaged over a job's CPUs.
    Elapsed,
    /// The part of the elapsed time in which an event had a counter.
    Running { enabled: MetricId },
    /// Time that is summed over a job's GPUs. Unlike a count, it is served even while they cannot
    /// be read.
    DeviceTime,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Input {
    pub source: MetricId,
    pub target: MetricId,
    pub kind: InputKind,
    /// How many of the source's units make one of the target's.
    pub divisor: u64,
    /// For a count, the job's metric of the time for which it was measured.
    pub time: Option<MetricId>,
    pub is_of_sockets: bool,
}

impl Input {
    pub const fn new(source: MetricId, target: MetricId, kind: InputKind) -> Self {
        Self { source, target, kind, divisor: 1, time: None, is_of_sockets: false }
    }

    const fn elapsed(source: MetricId, target: MetricId) -> Self {
        Self::new(source, target, InputKind::Elapsed)
    }

    const fn count(source: MetricId, target: MetricId, time: MetricId) -> Self {
        Self { time: Some(time), ..Self::new(source, target, InputKind::Count) }
    }

    const fn in_microseconds(self) -> Self {
        Self { divisor: 1000, ..self }
    }
}

/// The time counter of each preset that jobs are charged with, and the counts that it covers.
#[rustfmt::skip]
const PRESETS: [(MetricId, &[MetricId]); 6] = {
    use metrics::*;
    [
        (CPU_ENABLED, &[]),
        (IPC_ENABLED, &[CYCLES, INSTRUCTIONS, REF_CYCLES]),
        (FLOPS_ENABLED, &[FLOPS, SCALAR_FLOPS]),
        (TOPDOWN_ENABLED, &[
            SLOTS, RETIRING, BAD_SPECULATION, FRONTEND_BOUND, BACKEND_BOUND, MEMORY_BOUND,
            FETCH_LATENCY, BRANCH_MISPREDICTS, HEAVY_OPERATIONS,
        ]),
        (TRAFFIC_ENABLED, &[TRAFFIC_READ, TRAFFIC_WRITE, TRAFFIC_TOTAL]),
        (ENERGY_ENABLED, &[ENERGY_PACKAGE, ENERGY_DRAM]),
    ]
};

/// The inputs of [`PRESETS`]. `hwperf.job.NAME` is made from `hwperf.NAME`.
fn preset_inputs() -> Vec<Input> {
    let (of_node, of_jobs) = (perf::fixed_metrics(), metrics::fixed_metrics());
    let input = |target: MetricId, time: MetricId| {
        let name = of_jobs.iter().find(|metric| metric.id == target)?.name.replacen(".job", "", 1);
        let source = of_node.iter().find(|metric| metric.name == name)?.id;
        let input = match target == time {
            true => Input::elapsed(source, target),
            false => Input::count(source, target, time),
        };
        Some(Input { is_of_sockets: name.starts_with("hwperf.uncore."), ..input })
    };
    let targets = PRESETS.iter().flat_map(|(time, counts)| {
        [time].into_iter().chain(*counts).map(move |&target| (target, *time))
    });
    targets.filter_map(|(target, time)| input(target, time)).collect()
}

pub const GPU_INPUTS: [Input; 3] = [
    Input::new(gpu::ENABLED, metrics::GPU_ENABLED, InputKind::DeviceTime).in_microseconds(),
    Input::count(gpu::BUSY_TIME, metrics::GPU_BUSY_TIME, metrics::GPU_ENABLED).in_microseconds(),
    Input::count(gpu::ENERGY, metrics::GPU_ENERGY, metrics::GPU_ENABLED),
];

/// The inputs that come from the perf source, by the job's metric that each feeds.
pub type CpuInputs = FxHashMap<MetricId, Input>;

/// The fixed CPU inputs, and those of the perf source's dynamic metrics. With thousands of events
/// this is slow, so call it outside any mutex.
pub fn of_cpus(events: &[Metric], ids: &IdMap) -> CpuInputs {
    let leaves: Vec<_> = event_leaves(events, ids).collect();
    let of_event = |leaves: &[EventLeaf]| {
        let enabled = leaves.iter().find(|leaf| leaf.leaf == "enabled");
        let input = |leaf: &EventLeaf| {
            let (source, target) = (leaf.source.id, leaf.target);
            Some(match leaf.leaf {
                "value" => Input::count(source, target, enabled?.target),
                "enabled" => Input::elapsed(source, target),
                _ => Input::new(source, target, InputKind::Running { enabled: enabled?.source.id }),
            })
        };
        leaves.iter().filter_map(input).collect::<Vec<_>>()
    };
    let of_events = leaves.chunk_by(|a, b| a.event == b.event).flat_map(of_event);
    preset_inputs().into_iter().chain(of_events).map(|input| (input.target, input)).collect()
}

struct EventLeaf<'a> {
    event: &'a str,
    leaf: &'static str,
    source: &'a Metric,
    target: MetricId,
}

fn event_leaves<'a>(events: &'a [Metric], ids: &IdMap) -> impl Iterator<Item = EventLeaf<'a>> {
    events.iter().filter_map(|source| {
        let (event, leaf) = source.name.strip_prefix("hwperf.event.")?.rsplit_once('.')?;
        let (leaf, number) = EVENT_LEAVES.into_iter().find(|known| known.0 == leaf)?;
        let target = ids.slot(Space::Event, event).ok()?.metric(number);
        Some(EventLeaf { event, leaf, source, target })
    })
}

/// `hwperf.job.event` and `hwperf.job.ended.event`, given the perf source's dynamic metrics.
pub fn event_metrics(events: &[Metric], ids: &IdMap) -> Vec<Metric> {
    let describe = |EventLeaf { event, leaf, source, target }| {
        let (summary, help) = match leaf {
            "value" => (
                format!("Count of {event} charged to the job"),
                "The job's part of hwperf.event.{name}.value, since it appeared. An event \
                 that is not counted for each CPU has no value.",
            ),
            "enabled" => (
                format!("Time for which {event} has been measured for the job"),
                "Elapsed time, which stands still under the lock and while the job has no CPU \
                 to be charged with. Divide hwperf.job.event.{name}.value by it.",
            ),
            _ => (
                format!("Time for which {event} really had a counter for the job"),
                "Where it grows more slowly than hwperf.job.event.{name}.enabled, events \
                 are multiplexed and the rest of the count is an estimate.",
            ),
        };
        let name = format!("hwperf.job.event.{event}.{leaf}");
        let metric = Metric::new(target, name, source.ty, source.semantics, source.unit);
        let metric =
            Metric { labels: source.labels.clone(), ..metric.over(JOBS).help(summary, help) };
        let help =
            "The final value of hwperf.job.event.{name}.value. It is served for jobs.keep_ended.";
        let ended = (leaf == "value").then(|| metrics::final_metric(&metric, help));
        ended.into_iter().chain([metric])
    };
    event_leaves(events, ids).flat_map(describe).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::metric::Unit;

    #[test]
    fn every_fixed_input_has_a_source_in_the_unit_that_it_expects() {
        let all =
            [perf::fixed_metrics(), crate::source::gpu::fixed_metrics(), metrics::fixed_metrics()]
                .concat();
        let unit = |id| all.iter().find(|metric| metric.id == id).unwrap().unit;
        for input in preset_inputs().into_iter().chain(GPU_INPUTS) {
            let units = (unit(input.source), unit(input.target));
            match input.divisor {
                1 => assert_eq!(units.0, units.1),
                _ => assert_eq!(units, (Unit::NANOSECONDS, Unit::MICROSECONDS)),
            }
        }
    }
}
