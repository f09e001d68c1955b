//! Picks the columns that the user has asked for.

use glob::{MatchOptions, Pattern};

use super::column::{Column, Divisor, all_columns};
use crate::metric::Catalog;
use crate::source::gpu::exporter::metrics_of_field;
use crate::text::nearest;

/// What scripts get without a filter, in this order.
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

/// What the overview's own tables are made from.
const SUMMARISED: &str = "
    hwrate.cpu.ipc hwrate.cpu.ghz hwrate.cpu.gflops hwrate.cpu.topdown.* hwrate.cpu.coverage
    hwrate.uncore.gbytes.* hwrate.uncore.watts.*
    gpu.utilization gpu.prof.sm_active gpu.prof.tensor_active gpu.prof.dram_active gpu.memory.used
    gpu.memory.total gpu.clock.sm gpu.power gpu.temperature gpu.throttle.active.*
    mig.prof.sm_active mig.prof.tensor_active mig.prof.dram_active mig.memory.used mig.memory.total
    jetson.*.load jetson.*.frequency jetson.power.total jetson.power.rail jetson.temperature
    jetson.throttle.state
    job.id job.array_id job.het_id job.user job.cpu.time job.cpu.granted job.cpu.cores
    hwrate.job.ipc hwrate.job.gflops job.memory.resident job.memory.limit job.wait.*
    job.gpu.list job.gpu.mig job.gpu.count hwrate.job.gpu.utilization";

/// What the overview shows below those, as it would for a filter.
const DETAILS: &str = "
    event.*.value event.*.level cpu.cache.references cpu.cache.*misses
    cpu.branch.instructions cpu.branch.misses jetson.proc.load jetson.proc.busy_time
    jetson.proc.memory cuda.thread.kernel_time cuda.thread.copy_time cuda.thread.kernels
    cuda.proc.busy_time";

const ANY_CASE: MatchOptions = MatchOptions {
    case_sensitive: false,
    require_literal_separator: false,
    require_literal_leading_dot: false,
};

pub struct MetricFilters {
    patterns: Vec<Pattern>,
    /// A table leaves out what its reader would not miss. Scripts get all that matches.
    is_for_table: bool,
}

impl MetricFilters {
    /// Each word may be a list, with commas or spaces in it.
    pub fn new(words: &[String], is_for_table: bool) -> Result<Self, String> {
        let words = words.iter().flat_map(|list| list.split([',', ' ']));
        let parse = |word| Pattern::new(word).map_err(|error| format!("{word:?}: {}", error.msg));
        let patterns =
            words.filter(|word| !word.is_empty()).map(parse).collect::<Result<_, _>>()?;
        Ok(Self { patterns, is_for_table })
    }

    pub fn is_overview(&self) -> bool {
        self.is_for_table && self.patterns.is_empty()
    }

    /// In the order of the filters. One that matches nothing is an error.
    pub fn columns(&self, catalog: &Catalog) -> Result<Vec<Column>, String> {
        let all = all_columns(catalog);
        let mut chosen = Vec::new();
        for pattern in &self.patterns {
            let mut found = matching(pattern, &all);
            if found.is_empty() {
                return Err(unknown(pattern.as_str(), &all));
            }
            if self.is_for_table {
                // `gpu` also matches a job's GPUs, whose table must not push the GPUs' own out.
                let start = pattern.as_str().to_lowercase();
                found = without_clutter(found);
                found.sort_by_key(|column| !column.short_name().starts_with(&start));
            }
            chosen.extend(found);
        }
        if self.patterns.is_empty() {
            let lists: &[_] = match self.is_for_table {
                true => &[SUMMARISED, DETAILS],
                false => &[MAIN_READINGS],
            };
            for pattern in lists.iter().flat_map(|list| patterns_in(list)) {
                chosen.extend(all.iter().filter(|column| matches(column, &pattern)));
            }
        }
        let mut names = rustc_hash::FxHashSet::default();
        Ok(chosen.into_iter().filter(|column| names.insert(&column.name)).cloned().collect())
    }
}

/// Whether the overview shows a column as it is.
pub fn is_detail(column: &Column) -> bool {
    patterns_in(DETAILS).any(|pattern| matches(column, &pattern))
}

fn patterns_in(list: &str) -> impl Iterator<Item = Pattern> {
    list.split_whitespace().filter_map(|word| Pattern::new(word).ok())
}

fn matches(column: &Column, pattern: &Pattern) -> bool {
    let mut names = [&*column.name].into_iter().chain(column.name.strip_prefix("hwperf."));
    names.any(|name| pattern.matches_with(name, ANY_CASE))
}

/// The columns that match a glob or have these whole words, or else those of a DCGM field.
fn matching<'a>(pattern: &Pattern, all: &'a [Column]) -> Vec<&'a Column> {
    let words = format!(".{pattern}.").to_lowercase();
    let has_words = |column: &Column| format!(".{}.", column.name).to_lowercase().contains(&words);
    let found = Vec::from_iter(all.iter().filter(|c| matches(c, pattern) || has_words(c)));
    if !found.is_empty() {
        return found;
    }
    let of_field = metrics_of_field(pattern.as_str());
    all.iter().filter(|column| of_field.contains(&column.name)).collect()
}

/// Leaves out the time counters that other columns are divided by. Of a metric and a rate of the
/// same name it keeps the metric if that is a gauge, and else the rate.
fn without_clutter(found: Vec<&Column>) -> Vec<&Column> {
    let is_clutter = |column: &Column| {
        let is_twin =
            |other: &&&Column| **other != column && other.short_name() == column.short_name();
        match found.iter().find(is_twin) {
            Some(metric) if column.is_rate() => metric.divisor == Divisor::Nothing,
            Some(_) => column.divisor != Divisor::Nothing,
            None => {
                let divides = |other: &&Column| other.divisor == Divisor::Counter(column.metric);
                column.name.ends_with("enabled") && found.iter().any(divides)
            }
        }
    };
    found.iter().copied().filter(|column| !is_clutter(column)).collect()
}

/// A name that the word is the start of is a better guess than one that is spelt much like it.
fn unknown(word: &str, all: &[Column]) -> String {
    let names =
        || all.iter().flat_map(|c| [&c.name, c.short_name()].into_iter().chain(c.name.split('.')));
    let start = word.to_lowercase();
    let completion = names().filter(|name| name.starts_with(&start)).min_by_key(|name| name.len());
    let hint = completion.or_else(|| nearest(word, names()));
    let hint = hint.map(|name| format!("; did you mean {name:?}?"));
    format!("no metric matches {word:?}{}", hint.unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::agent::fixed_catalog;

    fn names(words: &[&str], is_for_table: bool) -> Result<Vec<String>, String> {
        let words: Vec<String> = words.iter().map(ToString::to_string).collect();
        let columns = MetricFilters::new(&words, is_for_table)?.columns(&fixed_catalog())?;
        Ok(columns.into_iter().map(|column| column.name).collect())
    }

    #[test]
    fn filters_match_whole_words_or_globs_in_their_own_order() {
        let chosen = names(&["lock.time", "hwperf.lock.h*ld", "lock.held"], false).unwrap();
        assert_eq!(chosen, ["hwperf.lock.time", "hwperf.lock.held"]);
        assert!(names(&["[a"], false).is_err());
    }

    #[test]
    fn a_filter_as_people_type_it_gives_what_the_clean_one_does() {
        for (typed, clean) in [
            ("GPU", &["gpu"][..]),
            ("*.ENERGY.*", &["*.energy.*"]),
            ("flops,IPC", &["flops", "ipc"]),
            ("flops, ipc,", &["flops", "ipc"]),
            ("DCGM_FI_DEV_GPU_TEMP", &["hwperf.gpu.temperature"]),
            ("dcgm_fi_dev_gpu_temp", &["hwperf.gpu.temperature"]),
        ] {
            assert_eq!(names(&[typed], false).unwrap(), names(clean, false).unwrap(), "{typed}");
        }
    }

    #[test]
    fn an_unknown_word_is_completed_or_corrected() {
        for (word, hint) in [("jetsn", "jetson"), ("gpu.temp", "gpu.temperature")] {
            let error = names(&[word], true).unwrap_err();
            assert!(error.ends_with(&format!("did you mean {hint:?}?")), "{error}");
        }
    }

    #[test]
    fn a_table_has_no_time_counter_and_no_name_twice_unless_they_are_asked_for() {
        let branches =
            ["instructions", "misses", "enabled"].map(|n| format!("hwperf.cpu.branch.{n}"));
        let has = |words, is_for_table, name: &str| {
            names(&[words], is_for_table).unwrap().iter().any(|other| other == name)
        };
        assert_eq!(branches.each_ref().map(|name| has("branch", true, name)), [true, true, false]);
        assert!(has("branch", false, &branches[2]) && has("branch.enabled", true, &branches[2]));
        assert_eq!(names(&["gpu.utilization"], true).unwrap()[0], "hwperf.gpu.utilization");
        assert!(!has("gpu.utilization", true, "hwrate.gpu.utilization"));
        assert!(has("retiring", true, "hwrate.cpu.topdown.retiring"));
        assert!(!has("retiring", true, "hwperf.cpu.topdown.retiring"));
    }

    #[test]
    fn each_reading_of_the_overview_exists() {
        let all = all_columns(&fixed_catalog());
        for pattern in patterns_in(SUMMARISED) {
            assert!(all.iter().any(|column| matches(column, &pattern)), "{pattern}");
        }
    }
}
