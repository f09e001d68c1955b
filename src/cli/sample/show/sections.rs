//! The tables of the overview, and the words for each of their cells.

use std::collections::BTreeMap;

use crate::cli::sample::builder::SampleCell;
use crate::report::words::{counted, prefix};

/// One row's cells, by their names below a subtree of its section. They are in base units.
#[derive(Default)]
pub struct Readings(pub BTreeMap<String, Option<SampleCell>>);

impl Readings {
    pub fn has(&self, key: &str) -> bool {
        self.0.contains_key(key)
    }

    fn number(&self, key: &str) -> Option<f64> {
        self.0.get(key)?.as_ref()?.number()
    }

    pub fn text(&self, key: &str) -> Option<&str> {
        match self.0.get(key)? {
            Some(SampleCell::Text(text)) => Some(text),
            _ => None,
        }
    }
}

pub struct Section {
    pub title: &'static str,
    /// The subtrees, below `hwperf` and `hwrate`, whose instances are the rows.
    pub subtrees: &'static [&'static str],
    pub fields: &'static [Field],
}

/// Gives the words for a row's reading with this key.
type Words = fn(&Readings, &str) -> Option<String>;

pub struct Field {
    pub heading: &'static str,
    pub key: &'static str,
    words: Words,
    /// The least width, so that columns stay where they are from sample to sample.
    pub width: usize,
    pub is_text: bool,
    /// The field of the highest rank is the first to go on a narrow terminal. One of rank 0 stays.
    pub rank: u8,
}

impl Field {
    const fn new(heading: &'static str, key: &'static str, width: usize, words: Words) -> Self {
        Self { heading, key, words, width, is_text: false, rank: 0 }
    }

    const fn percent(heading: &'static str, key: &'static str) -> Self {
        // A share of the sample's time may exceed it, since the two are read a moment apart.
        Self::new(heading, key, 4, |row, key| Some(format!("{:.0}%", row.number(key)?.min(100.0))))
    }

    const fn watts(heading: &'static str, key: &'static str) -> Self {
        Self::new(heading, key, 5, |row, key| Some(format!("{:.0} W", row.number(key)?)))
    }

    const fn megahertz(key: &'static str) -> Self {
        Self::new("MHz", key, 4, |row, key| Some(format!("{:.0}", row.number(key)? / 1e6)))
    }

    const fn tenths(heading: &'static str, key: &'static str) -> Self {
        Self::new(heading, key, 5, |row, key| Some(format!("{:.1}", row.number(key)?)))
    }

    const fn hundredths(heading: &'static str, key: &'static str) -> Self {
        Self::new(heading, key, 4, |row, key| Some(format!("{:.2}", row.number(key)?)))
    }

    const fn name(key: &'static str) -> Self {
        Self::new(key, key, 0, |row, key| row.text(key).map(String::from)).at_left()
    }

    const fn at_left(self) -> Self {
        Self { is_text: true, ..self }
    }

    const fn rank(self, rank: u8) -> Self {
        Self { rank, ..self }
    }

    /// Empty if the row is of a kind that has no such reading.
    pub fn text(&self, row: &Readings) -> String {
        let missing = if row.has(self.key) { "-" } else { "" };
        (self.words)(row, self.key).unwrap_or_else(|| missing.into())
    }
}

pub const CPUS: Section = Section {
    title: "cpu",
    subtrees: &["cpu", "uncore"],
    fields: &[
        Field::hundredths("IPC", "ipc"),
        Field::hundredths("GHz", "ghz"),
        Field::tenths("GFLOP/s", "gflops"),
        Field::percent("retiring", "topdown.retiring").rank(1),
        Field::percent("badspec", "topdown.bad_speculation").rank(4),
        Field::percent("front", "topdown.frontend_bound").rank(3),
        Field::percent("back", "topdown.backend_bound").rank(2),
        Field::tenths("GB/s", "gbytes.total"),
        Field::tenths("read", "gbytes.read").rank(7),
        Field::tenths("write", "gbytes.write").rank(8),
        Field::watts("power", "watts.package"),
        Field::watts("DRAM", "watts.dram").rank(6),
        Field::percent("coverage", "coverage").rank(5),
    ],
};

const GPU_FIELDS: &[Field] = &[
    Field::percent("load", "utilization"),
    Field::percent("SM", "prof.sm_active"),
    Field::percent("tensor", "prof.tensor_active").rank(1),
    Field::percent("DRAM", "prof.dram_active").rank(2),
    Field::new("memory", "memory.used", 13, |row, key| size_of(row, key, "memory.total")),
    Field::megahertz("clock.sm").rank(3),
    Field::watts("power", "power"),
    Field::new("temp", "temperature", 4, |row, key| Some(format!("{:.0} C", row.number(key)?))),
    Field::new("throttled", "throttle.active.sw_power_cap", 0, throttling).at_left(),
    Field::name("job"),
    Field::name("user"),
];

pub const GPUS: Section = Section { title: "gpu", subtrees: &["gpu"], fields: GPU_FIELDS };
pub const MIG: Section = Section { title: "mig", subtrees: &["mig"], fields: GPU_FIELDS };

pub const JOBS: Section = Section {
    title: "job",
    subtrees: &["job"],
    fields: &[
        Field::name("user"),
        Field::new("busy", "cpu.time", 14, busy_cores),
        Field::hundredths("IPC", "ipc").rank(2),
        Field::tenths("GFLOP/s", "gflops").rank(4),
        Field::new("memory", "memory.resident", 13, |row, key| size_of(row, key, "memory.limit")),
        Field::new("GPUs", "gpu.count", 0, gpu_use).rank(1),
        Field::new("waiting", "wait.cpu", 8, longest_wait).rank(3),
    ],
};

pub const JETSON: [Section; 4] = [
    Section {
        title: "engine",
        subtrees: &["jetson.gpu", "jetson.emc", "jetson.dla", "jetson.engine"],
        fields: &[Field::percent("load", "load"), Field::megahertz("frequency")],
    },
    Section {
        title: "rail",
        subtrees: &["jetson.power.total", "jetson.power.rail"],
        fields: &[Field::hundredths("W", "")],
    },
    Section { title: "zone", subtrees: &["jetson.temperature"], fields: &[Field::tenths("C", "")] },
    Section {
        title: "cooling",
        subtrees: &["jetson.throttle"],
        fields: &[Field::new("throttled", "state", 0, |row, key| {
            let step = row.number(key)?;
            Some(if step == 0.0 { "no".into() } else { format!("step {step}") })
        })],
    },
];

/// Such as `2.0 of 80 GiB`, or without the whole if that is not known.
fn size_of(row: &Readings, part: &str, whole: &str) -> Option<String> {
    let (part, whole) = (row.number(part)?, row.number(whole));
    let (divisor, prefix) = prefix(whole.unwrap_or(part), "B");
    let of = whole.map(|whole| whole / divisor).map(|whole| match whole < 10.0 {
        true => format!(" of {whole:.1}"),
        false => format!(" of {whole:.0}"),
    });
    Some(format!("{:.1}{} {prefix}B", part / divisor, of.unwrap_or_default()))
}

/// Such as `6.9 of 8 cores`. A job that keeps several threads of a core busy is set against those.
fn busy_cores(row: &Readings, key: &str) -> Option<String> {
    /// The kernel adds to a job's time at its ticks, so a sample may have a little too much.
    const SLACK: f64 = 1.05;
    let busy = row.number(key)? / 100.0;
    let whole = match (row.number("cpu.cores"), row.number("cpu.granted")) {
        (Some(cores), Some(cpus)) if cpus > cores && busy > cores * SLACK => {
            counted(cpus as usize, "thread")
        }
        (Some(cores), _) => counted(cores as usize, "core"),
        (None, Some(cpus)) => counted(cpus as usize, "CPU"),
        (None, None) => return Some(format!("{busy:.1} cores")),
    };
    Some(format!("{busy:.1} of {whole}"))
}

/// Such as `2 at 95%`. A job has no load for a GPU that it shares.
fn gpu_use(row: &Readings, key: &str) -> Option<String> {
    if let Some(instances) = row.text("gpu.mig") {
        return Some(format!("{} MIG", instances.split(',').count()));
    }
    let load = row.number("gpu.utilization").map(|load| format!(" at {load:.0}%"));
    Some(format!("{}{}", row.number(key)?, load.unwrap_or_default()))
}

/// What the job waited for most, and for how much of the sample.
fn longest_wait(row: &Readings, _: &str) -> Option<String> {
    let waits = [("wait.memory", "mem"), ("wait.io", "I/O"), ("wait.cpu", "CPU")].into_iter();
    let known = waits.filter_map(|(key, word)| Some((row.number(key)?.min(100.0), word)));
    let (percent, word) = known.max_by(|a, b| a.0.total_cmp(&b.0))?;
    Some(if percent < 1.0 { "no".into() } else { format!("{word} {percent:.0}%") })
}

/// The gravest reason for which a GPU's clocks are low. Having no work is none.
fn throttling(row: &Readings, key: &str) -> Option<String> {
    const REASONS: [(&str, &str); 8] = [
        ("hw_thermal", "heat"),
        ("hw_power_brake", "brake"),
        ("hw_slowdown", "hardware"),
        ("sw_thermal", "heat"),
        ("sw_power_cap", "power cap"),
        ("sync_boost", "sync"),
        ("clock_setting", "setting"),
        ("display_clock", "setting"),
    ];
    row.number(key)?;
    let is_active = |reason: &str| row.number(&format!("throttle.active.{reason}")) == Some(1.0);
    Some(REASONS.iter().find(|(reason, _)| is_active(reason)).map_or("no", |found| found.1).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn row(numbers: &[(&str, f64)]) -> Readings {
        let cell = |&(key, number): &(&str, f64)| (key.into(), Some(SampleCell::Number(number)));
        Readings(numbers.iter().map(cell).collect())
    }

    #[test]
    fn a_job_is_set_against_what_it_is_known_to_have() {
        let busy = |numbers: &[_]| busy_cores(&row(numbers), "cpu.time").unwrap();
        let (cores, granted) = (("cpu.cores", 8.0), ("cpu.granted", 16.0));
        assert_eq!(busy(&[("cpu.time", 689.0), cores, granted]), "6.9 of 8 cores");
        assert_eq!(busy(&[("cpu.time", 1380.0), cores, granted]), "13.8 of 16 threads");
        assert_eq!(busy(&[("cpu.time", 689.0), granted]), "6.9 of 16 CPUs");
        assert_eq!(busy(&[("cpu.time", 689.0)]), "6.9 cores");
        assert_eq!(busy(&[("cpu.time", 50.0), ("cpu.cores", 1.0)]), "0.5 of 1 core");
    }

    #[test]
    fn a_job_is_said_to_wait_for_what_it_waits_for_most() {
        let wait = |numbers: &[_]| longest_wait(&row(numbers), "");
        assert_eq!(wait(&[("wait.cpu", 5.0), ("wait.io", 70.0)]).unwrap(), "I/O 70%");
        assert_eq!(wait(&[("wait.cpu", 0.2), ("wait.io", 0.0)]).unwrap(), "no");
        assert_eq!(wait(&[]), None);
    }
}
