//! How each metric or rate that can be shown is worked out.

use super::rates::{self, RateDefinition};
use super::units::BaseUnit;
use crate::metric::{Catalog, Indom, Metric, MetricId, Semantics};

/// The ends of the names of counters that their subtree's time counter does not cover. A job's
/// is summed over its GPUs.
const OVER_ELAPSED_TIME: [&str; 8] = [
    "enabled",
    ".lock_time",
    ".running",
    ".shared_time",
    ".suspended_time",
    ".powered_time",
    ".job.gpu.energy",
    ".job.cpu.time",
];

/// Counters whose value says something, and whose rate does not.
const SHOWN_AS_THEY_ARE: [&str; 3] =
    ["hwperf.job.age", "hwperf.job.appeared", "hwperf.job.memory.oom_kills"];

#[derive(Clone, Debug, PartialEq)]
pub struct Column {
    pub name: String,
    pub indom: Option<Indom>,
    pub metric: MetricId,
    pub divisor: Divisor,
    pub base_unit: BaseUnit,
    /// Whether a socket's figure is the sum of its CPUs', rather than their mean.
    pub adds_up: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Divisor {
    /// The metric is a gauge.
    Nothing,
    Elapsed,
    Counter(MetricId),
    /// A time counter that is summed over `all` less `shared` devices, divided by their number.
    PerDevice {
        time: MetricId,
        all: MetricId,
        shared: MetricId,
    },
}

impl Column {
    fn of(metric: &Metric, catalog: &Catalog) -> Self {
        let label = |name| metric.labels.iter().find(|label| label.0 == name).map(|label| &label.1);
        let unit = label("unit").and_then(|unit| unit.as_str()).unwrap_or(metric.unit.name());
        let mut base_unit = BaseUnit::of(unit);
        base_unit.factor *= label("scale").and_then(|scale| scale.as_f64()).unwrap_or(1.0);
        let mut divisor = Divisor::Nothing;
        if metric.semantics == Semantics::Counter && !SHOWN_AS_THEY_ARE.contains(&&*metric.name) {
            (divisor, base_unit) = (Divisor::Elapsed, base_unit.per_second());
            if let Some(clock) = time_counter(metric, catalog) {
                divisor = Divisor::Counter(clock.id);
                base_unit.factor /= BaseUnit::of(clock.unit.name()).factor;
            }
        }
        // A job's GPU energy is read only now and then, so it needs a time of the same reading.
        if metric.name == "hwperf.job.gpu.energy"
            && let Some(rate) = rates::definitions().find(|rate| rate.count == "job.gpu.energy")
            && let Some(watts) = Self::of_rate(&rate, catalog)
        {
            (divisor, base_unit) = (watts.divisor, watts.base_unit);
        }
        let adds_up = divisor != Divisor::Nothing && base_unit.unit != "%";
        let name = metric.name.to_string();
        Self { name, indom: metric.indom, metric: metric.id, divisor, base_unit, adds_up }
    }

    /// `None` if the agent lacks one of its counters.
    fn of_rate(rate: &RateDefinition, catalog: &Catalog) -> Option<Self> {
        let find = |name| Some(&catalog.named(&format!("hwperf.{name}"))?.metric);
        let count = find(rate.count)?;
        let (divisor, factor) = match rate.divisor {
            Some(divisor) => {
                let ids = divisor.split(['/', '-']).map(|name| Some(find(name)?.id));
                match ids.collect::<Option<Vec<_>>>()?[..] {
                    [time, all, shared] => (Divisor::PerDevice { time, all, shared }, rate.factor),
                    ref ids => (Divisor::Counter(ids[0]), rate.factor),
                }
            }
            None => (Divisor::Elapsed, rate.factor * BaseUnit::of(count.unit.name()).factor),
        };
        Some(Self {
            name: format!("hwrate.{}", rate.name),
            indom: count.indom,
            metric: count.id,
            divisor,
            base_unit: BaseUnit::new(factor, rate.unit),
            adds_up: rate.unit.ends_with("/s"),
        })
    }

    /// The name without its top level.
    pub fn short_name(&self) -> &str {
        self.name.split_once('.').map_or(&self.name, |(_, rest)| rest)
    }

    pub fn is_rate(&self) -> bool {
        self.name.starts_with("hwrate.")
    }
}

/// The counter of the time that `metric` covers: NAME_enabled, or the nearest `enabled` above it.
fn time_counter<'a>(metric: &Metric, catalog: &'a Catalog) -> Option<&'a Metric> {
    let name = &*metric.name;
    if OVER_ELAPSED_TIME.iter().any(|end| name.ends_with(end)) {
        return None;
    }
    let above = name.rmatch_indices('.').map(|(dot, _)| format!("{}.enabled", &name[..dot]));
    let names =
        [format!("{}_enabled", name.replace(".scalar_flops", ".flops"))].into_iter().chain(above);
    let mut candidates = names.filter_map(|name| Some(&catalog.named(&name)?.metric));
    candidates.find(|clock| clock.semantics == Semantics::Counter && clock.indom == metric.indom)
}

pub fn all_columns(catalog: &Catalog) -> Vec<Column> {
    let rates = rates::definitions().filter_map(|rate| Column::of_rate(&rate, catalog));
    let (shares, quotients): (Vec<_>, Vec<_>) = rates.partition(|c| c.divisor == Divisor::Elapsed);
    // These have a value on any machine, and would hide that a filter found no reading.
    let counts_names = |name: &str| name.ends_with(".all.count") || name.ends_with(".field.count");
    let metrics = catalog.entries().iter().filter(|entry| !counts_names(&entry.metric.name));
    let metrics = metrics.map(|entry| Column::of(&entry.metric, catalog));
    quotients.into_iter().chain(metrics).chain(shares).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::agent::fixed_catalog;

    #[test]
    fn a_counter_is_divided_by_the_nearest_time_counter() {
        let catalog = fixed_catalog();
        let clock =
            |name| time_counter(&catalog.named(name).unwrap().metric, &catalog).map(|m| &*m.name);
        assert_eq!(clock("hwperf.jetson.gpu.busy_time"), Some("hwperf.jetson.gpu.enabled"));
        assert_eq!(clock("hwperf.jetson.energy.rail"), Some("hwperf.jetson.energy.rail_enabled"));
        assert_eq!(clock("hwperf.jetson.gpu.enabled"), None);
        assert_eq!(clock("hwperf.uncore.memory.read"), Some("hwperf.uncore.memory.enabled"));
        assert_eq!(clock("hwperf.uncore.energy.dram"), Some("hwperf.uncore.energy.enabled"));
        assert_eq!(clock("hwperf.job.gpu.energy"), None);
        assert_eq!(clock("hwperf.job.cpu.flops"), Some("hwperf.job.cpu.flops_enabled"));
        assert_eq!(clock("hwperf.job.cpu.scalar_flops"), Some("hwperf.job.cpu.flops_enabled"));
        assert_eq!(clock("hwperf.lock.time"), None);
    }
}
