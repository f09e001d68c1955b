//! Which of the other sources' counters each of a job's counters is made from.

use super::metrics::{self, JOBS};
use crate::ids::{IdMap, Space};
use crate::metric::{Indom, Metric, MetricId};
use crate::source::{gpu, perf};

/// The leaves of an event's slot that are the jobs'. 5 is spare.
const EVENT_LEAVES: [(&str, u32); 3] = [("value", 4), ("enabled", 6), ("running", 7)];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// Summed over a job's CPUs or GPUs.
    Count,
    /// Elapsed time: averaged over a job's CPUs.
    Elapsed,
    /// The part of the elapsed time in which an event had a counter.
    Running { enabled: MetricId },
    /// Summed like a count, but always served, as time counters are.
    DeviceTime,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Meter {
    pub source: MetricId,
    pub target: MetricId,
    pub kind: Kind,
    /// How many of the source's units make one of the target's.
    pub divisor: u64,
}

fn id_of(table: &[Metric], name: &str) -> Option<MetricId> {
    table.iter().find(|metric| metric.name == name).map(|metric| metric.id)
}

/// The meters over CPUs, given the perf source's dynamic metrics.
pub fn of_cpus(events: &[Metric], ids: &IdMap) -> Vec<Meter> {
    let table = perf::fixed_metrics();
    let fixed = [
        ("hwperf.cpu.enabled", metrics::CPU_ENABLED, Kind::Elapsed),
        ("hwperf.cpu.cycles", metrics::CYCLES, Kind::Count),
        ("hwperf.cpu.instructions", metrics::INSTRUCTIONS, Kind::Count),
        ("hwperf.cpu.ref_cycles", metrics::REF_CYCLES, Kind::Count),
        ("hwperf.cpu.flops", metrics::FLOPS, Kind::Count),
    ];
    let fixed = fixed.into_iter().filter_map(|(name, target, kind)| {
        Some(Meter { source: id_of(&table, name)?, target, kind, divisor: 1 })
    });
    let leaves: Vec<_> = event_leaves(events, ids).collect();
    let of_event = |leaves: &[EventLeaf]| {
        let enabled = leaves.iter().find(|leaf| leaf.leaf == "enabled").map(|leaf| leaf.source.id);
        let meter = |leaf: &EventLeaf| {
            let kind = match leaf.leaf {
                "value" => Kind::Count,
                "enabled" => Kind::Elapsed,
                _ => Kind::Running { enabled: enabled? },
            };
            Some(Meter { source: leaf.source.id, target: leaf.target, kind, divisor: 1 })
        };
        leaves.iter().filter_map(meter).collect::<Vec<_>>()
    };
    fixed.chain(leaves.chunk_by(|a, b| a.event == b.event).flat_map(of_event)).collect()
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

/// `hwperf.job.event`, given the perf source's dynamic metrics.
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
                 take turns on the hardware and the rest of the count is an estimate.",
            ),
        };
        let name = format!("hwperf.job.event.{event}.{leaf}");
        let metric = Metric::new(target, name, source.ty, source.semantics, source.unit);
        Metric { labels: source.labels.clone(), ..metric.over(JOBS).help(summary, help) }
    };
    event_leaves(events, ids).map(describe).collect()
}

/// What is read from the GPU source.
#[derive(Clone)]
pub struct GpuTable {
    pub gpus: Indom,
    pub processes: Indom,
    pub process_count: MetricId,
    pub process_memory: MetricId,
    pub meters: [Meter; 3],
}

impl GpuTable {
    pub fn look_up() -> Option<Self> {
        let table = gpu::fixed_metrics();
        let find = |name: &str| table.iter().find(|metric| metric.name == name);
        let meter = |name, target, kind, divisor| {
            Some(Meter { source: id_of(&table, name)?, target, kind, divisor })
        };
        let (count, memory) = (find("hwperf.gpu.processes")?, find("hwperf.gpu.proc.memory.used")?);
        Some(Self {
            gpus: count.indom?,
            processes: memory.indom?,
            process_count: count.id,
            process_memory: memory.id,
            meters: [
                meter("hwperf.gpu.enabled", metrics::GPU_ENABLED, Kind::DeviceTime, 1000)?,
                meter("hwperf.gpu.time.busy", metrics::GPU_BUSY_TIME, Kind::Count, 1000)?,
                meter("hwperf.gpu.energy", metrics::GPU_ENERGY, Kind::Count, 1)?,
            ],
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::metric::Unit;

    #[test]
    fn every_fixed_meter_has_a_source_in_the_unit_that_it_expects() {
        let gpu_meters = GpuTable::look_up().unwrap().meters;
        let meters = [&of_cpus(&[], &IdMap::default())[..], &gpu_meters].concat();
        assert_eq!(meters.len(), 8);
        let all = [perf::fixed_metrics(), gpu::fixed_metrics(), metrics::fixed_metrics()].concat();
        let unit = |id| all.iter().find(|metric| metric.id == id).unwrap().unit;
        for meter in meters {
            let units = (unit(meter.source), unit(meter.target));
            match meter.divisor {
                1 => assert_eq!(units.0, units.1),
                _ => assert_eq!(units, (Unit::NANOSECONDS, Unit::MICROSECONDS)),
            }
        }
    }
}
