//! The counters of one CPU.
//!
//! They count whatever runs there. So the work is done in runs of about a millisecond, those in
//! which this thread lost the CPU are thrown away, and the median of the rest is judged.

use std::time::{Duration, Instant};

use super::readings::{AgentReadings, wait_until};
use super::sys;
use super::verdict::{Tolerance, Verdict};
use crate::os::clock::thread_cpu_time;

pub const CPU_CLOCK: &str = "hwperf.event.cpu_clock.value";
const INSTRUCTIONS: &str = "hwperf.cpu.instructions";
const FLOPS: &str = "hwperf.cpu.flops";

const PAGES: usize = 400;
const SPIN: Duration = Duration::from_millis(1);
const RUNS: usize = 21;
/// The length of a run where groups share counters: long enough for each group to have a turn.
const SHARED_RUN: Duration = Duration::from_millis(500);
/// A run counts if this thread had the CPU for this much of it.
const LEAST_SHARE: f64 = 0.98;
const TIME_LIMIT: Duration = Duration::from_secs(5);
/// By then, each rotated group has had the counters.
const FIRST_VALUE: Duration = Duration::from_millis(700);

/// A check's name, its metric, and what the perf source calls that when it says why it lacks it.
struct CpuCheck<'a> {
    name: &'a str,
    metric: &'a str,
    subjects: &'a [&'a str],
    tolerance: Tolerance,
}

pub fn page_faults(readings: &mut AgentReadings) -> Verdict {
    let (name, tolerance) = ("page_faults", Tolerance { unit: "faults", percent: 5 });
    let check =
        CpuCheck { name, metric: "hwperf.event.page_faults.value", subjects: &[name], tolerance };
    check.run(readings, || sys::fault_pages(PAGES) as f64)
}

pub fn cpu_time(readings: &mut AgentReadings) -> Verdict {
    // What a fetch takes varies, most of all on a slow machine.
    let tolerance = Tolerance { unit: "ns", percent: 20 };
    let check =
        CpuCheck { name: "cpu_time", metric: CPU_CLOCK, subjects: &["cpu_clock"], tolerance };
    check.run(readings, || {
        let start = thread_cpu_time();
        sys::run_instructions();
        (thread_cpu_time() - start).as_nanos() as f64
    })
}

pub fn instructions(readings: &mut AgentReadings) -> Verdict {
    let (name, tolerance) = ("instructions", Tolerance { unit: "instructions", percent: 5 });
    let check = CpuCheck { name, metric: INSTRUCTIONS, subjects: &[name, "ipc"], tolerance };
    check.run(readings, || sys::run_instructions() as f64)
}

pub fn cycles(readings: &mut AgentReadings) -> Verdict {
    // A busy sibling thread holds up the additions.
    let (name, tolerance) = ("cycles", Tolerance { unit: "cycles", percent: 25 });
    let check = CpuCheck { name, metric: "hwperf.cpu.cycles", subjects: &[name, "ipc"], tolerance };
    if has_value(readings, check.metric) && !has_value(readings, INSTRUCTIONS) {
        let reason = "a PMU without instructions is an emulator's, whose cycles follow the clock";
        return Verdict::skipped(name, reason);
    }
    check.run(readings, || sys::run_cycles() as f64)
}

pub fn ref_cycles(readings: &mut AgentReadings) -> Verdict {
    let (name, tolerance) = ("ref_cycles", Tolerance { unit: "cycles", percent: 10 });
    let check =
        CpuCheck { name, metric: "hwperf.cpu.ref_cycles", subjects: &[name, "ipc"], tolerance };
    check.run(readings, || {
        let start = sys::base_clock();
        spin(SPIN);
        (sys::base_clock() - start) as f64
    })
}

pub fn flops(readings: &mut AgentReadings) -> Vec<Verdict> {
    if !has_value(readings, FLOPS) {
        return vec![Verdict::skipped("flops", readings.why_not(&["flops"]))];
    }
    let tolerance = Tolerance { unit: "FLOPs", percent: 5 };
    let check = |work: sys::FloatWork| {
        let name = &format!("flops_{}", work.name);
        CpuCheck { name, metric: FLOPS, subjects: &["flops"], tolerance }
            .run(readings, || work.run() as f64)
    };
    sys::float_work().into_iter().map(check).collect()
}

impl CpuCheck<'_> {
    /// `work` gives its own size.
    fn run(&self, readings: &mut AgentReadings, mut work: impl FnMut() -> f64) -> Verdict {
        if !has_value(readings, self.metric) {
            return Verdict::skipped(self.name, readings.why_not(self.subjects));
        }
        let is_shared = self.metric.starts_with("hwperf.cpu.") && are_counters_shared(readings);
        let (runs, length) = if is_shared { (1, SHARED_RUN) } else { (RUNS, Duration::ZERO) };
        // The fetches themselves are counted too.
        let empty_runs = (0..RUNS).filter_map(|_| readings.gain(self.metric, || ()));
        let overhead = empty_runs.reduce(f64::min).unwrap_or(0.0);

        let mut repeat = || {
            let (started, mut size) = (Instant::now(), work());
            while started.elapsed() < length {
                size += work();
            }
            size
        };
        let (mut results, deadline) = (Vec::new(), Instant::now() + TIME_LIMIT);
        while results.len() < runs && Instant::now() < deadline {
            if is_shared {
                // A group that has had no turn since the last fetch would have that time estimated
                // from the work.
                repeat();
            }
            let (started, cpu_before, mut expected) = (Instant::now(), thread_cpu_time(), 0.0_f64);
            let gain = readings.gain(self.metric, || expected = repeat());
            let share = (thread_cpu_time() - cpu_before).div_duration_f64(started.elapsed());
            match gain {
                Some(gain) if share >= LEAST_SHARE => results.push((expected, gain - overhead)),
                // A thread that wakes up gets a new time slice.
                _ => std::thread::sleep(SPIN),
            }
        }
        results.sort_by(|a, b| (a.1 / a.0).total_cmp(&(b.1 / b.0)));
        match results.get(results.len() / 2) {
            Some(&(expected, measured)) if results.len() > runs / 4 => {
                Verdict::compare(self.name, expected, measured, self.tolerance)
            }
            _ => Verdict::too_busy(self.name, "other work kept taking the CPU or its counters"),
        }
    }
}

fn has_value(readings: &mut AgentReadings, metric: &str) -> bool {
    let may_come = !readings.fetch("hwperf.cpu.enabled").is_empty();
    let limit = if may_come { FIRST_VALUE } else { Duration::ZERO };
    wait_until(limit, || !readings.fetch(metric).is_empty())
}

/// Whether the presets have had their counters for less than all of the time.
fn are_counters_shared(readings: &mut AgentReadings) -> bool {
    // In this order, a delay between the two cannot make it seem so.
    let [enabled, running] = ["hwperf.cpu.enabled", "hwperf.cpu.running"]
        .map(|metric| readings.fetch(metric).values().sum::<f64>());
    running < LEAST_SHARE * enabled
}

/// Keeps the CPU out of its idle states.
pub fn spin(length: Duration) {
    let started = Instant::now();
    while started.elapsed() < length {}
}
