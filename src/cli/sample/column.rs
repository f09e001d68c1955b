//! Which metrics to show, and how each is worked out.

use glob::Pattern;

use super::rates::{self, RateDefinition};
use super::units::BaseUnit;
use crate::metric::{Catalog, Indom, Metric, MetricId, Semantics};
use crate::text::nearest;

/// What is shown without a filter, in this order.
const MAIN_READINGS: &str = "
    hwrate.cpu.ipc hwrate.cpu.clock cpu.instructions cpu.flops cpu.cache.* cpu.branch.*
    hwrate.cpu.topdown.* hwrate.cpu.coverage
    uncore.memory.* uncore.energy.package uncore.energy.dram hwrate.uncore.coverage
    event.*.value event.*.level
    gpu.utilization gpu.prof.sm_active gpu.prof.tensor_active gpu.prof.dram_active gpu.memory.used
    gpu.clock.sm gpu.power gpu.temperature
    mig.prof.sm_active mig.prof.tensor_active mig.memory.used
    jetson.gpu.load jetson.*.load jetson.*.frequency jetson.power.total jetson.power.rail jetson.temperature
    jetson.proc.busy_time jetson.proc.memory
    job.user job.cpu.count job.cpu.shared hwrate.job.ipc job.cpu.instructions job.cpu.flops
    job.gpu.count job.gpu.busy_time job.gpu.memory.used job.cpu.time job.memory.used
    job.cpu.granted
    cuda.thread.kernel_time cuda.thread.copy_time cuda.thread.kernels cuda.proc.busy_time";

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
const SHOWN_AS_THEY_ARE: [&str; 2] = ["hwperf.job.age", "hwperf.job.appeared"];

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
        let adds_up = divisor != Divisor::Nothing && base_unit.unit != "%";
        let name = metric.name.to_string();
        Self { name, indom: metric.indom, metric: metric.id, divisor, base_unit, adds_up }
    }

    /// `None` if the agent lacks one of its counters.
    fn of_rate(rate: &RateDefinition, catalog: &Catalog) -> Option<Self> {
        let find = |name| Some(&catalog.named(&format!("hwperf.{name}"))?.metric);
        let count = find(rate.count)?;
        let (divisor, factor) = match rate.divisor {
            Some(divisor) => (Divisor::Counter(find(divisor)?.id), rate.factor),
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

    fn matches(&self, pattern: &Pattern) -> bool {
        pattern.matches(&self.name)
            || self.name.strip_prefix("hwperf.").is_some_and(|rest| pattern.matches(rest))
    }
}

/// The counter of the time that `metric` covers: NAME_enabled, or the nearest `enabled` above it.
fn time_counter<'a>(metric: &Metric, catalog: &'a Catalog) -> Option<&'a Metric> {
    let name = &*metric.name;
    if OVER_ELAPSED_TIME.iter().any(|end| name.ends_with(end)) {
        return None;
    }
    let above = name.rmatch_indices('.').map(|(dot, _)| format!("{}.enabled", &name[..dot]));
    let names = [format!("{name}_enabled")].into_iter().chain(above);
    let mut candidates = names.filter_map(|name| Some(&catalog.named(&name)?.metric));
    candidates.find(|clock| clock.semantics == Semantics::Counter && clock.indom == metric.indom)
}

fn all_columns(catalog: &Catalog) -> Vec<Column> {
    let rates = rates::definitions().filter_map(|rate| Column::of_rate(&rate, catalog));
    let (shares, quotients): (Vec<_>, Vec<_>) = rates.partition(|c| c.divisor == Divisor::Elapsed);
    // These have a value on any machine, and would hide that a filter found no reading.
    let counts_names = |name: &str| name.ends_with(".all.count") || name.ends_with(".field.count");
    let metrics = catalog.entries().iter().filter(|entry| !counts_names(&entry.metric.name));
    let metrics = metrics.map(|entry| Column::of(&entry.metric, catalog));
    quotients.into_iter().chain(metrics).chain(shares).collect()
}

pub struct MetricFilters(Vec<Pattern>);

impl MetricFilters {
    pub fn new(words: &[String]) -> Result<Self, String> {
        let parse =
            |word: &String| Pattern::new(word).map_err(|error| format!("{word:?}: {}", error.msg));
        words.iter().map(parse).collect::<Result<_, _>>().map(Self)
    }

    /// In the order of the filters. One that matches nothing is an error.
    pub fn columns(&self, catalog: &Catalog) -> Result<Vec<Column>, String> {
        let all = all_columns(catalog);
        let matching = |is_wanted: &dyn Fn(&Column) -> bool| -> Vec<usize> {
            (0..all.len()).filter(|&index| is_wanted(&all[index])).collect()
        };
        let mut chosen = Vec::new();
        for pattern in &self.0 {
            let words = format!(".{pattern}.");
            let found =
                matching(&|c| c.matches(pattern) || format!(".{}.", c.name).contains(&words));
            if found.is_empty() {
                return Err(unknown(pattern.as_str(), &all));
            }
            chosen.extend(found);
        }
        if self.0.is_empty() {
            let patterns =
                MAIN_READINGS.split_whitespace().filter_map(|word| Pattern::new(word).ok());
            chosen
                .extend(patterns.flat_map(|pattern| matching(&|column| column.matches(&pattern))));
        }
        let mut unused: Vec<_> = all.into_iter().map(Some).collect();
        Ok(chosen.into_iter().filter_map(|index| unused[index].take()).collect())
    }
}

fn unknown(word: &str, all: &[Column]) -> String {
    let names =
        all.iter().flat_map(|c| [&c.name, c.short_name()].into_iter().chain(c.name.split('.')));
    let hint = nearest(word, names).map(|name| format!("; did you mean {name:?}?"));
    format!("no metric matches {word:?}{}", hint.unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::agent::fixed_catalog;

    fn columns(words: &[&str]) -> Result<Vec<Column>, String> {
        let words: Vec<String> = words.iter().map(ToString::to_string).collect();
        MetricFilters::new(&words)?.columns(&fixed_catalog())
    }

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
        assert_eq!(clock("hwperf.lock.time"), None);
    }

    #[test]
    fn filters_match_whole_words_or_globs_in_their_own_order() {
        let chosen = columns(&["lock.time", "hwperf.lock.h*ld", "lock.held"]).unwrap();
        let names: Vec<_> = chosen.iter().map(|column| &column.name).collect();
        assert_eq!(names, ["hwperf.lock.time", "hwperf.lock.held"]);
        assert!(columns(&["jetsn"]).unwrap_err().ends_with("did you mean \"jetson\"?"));
        assert!(columns(&["[a"]).is_err());
    }
}
