//! Memory traffic: streams a buffer that is far larger than the caches.

use std::hint::black_box;
use std::time::Duration;

use super::readings::{AgentReadings, wait_until};
use super::verdict::{Judgement, Tolerance, Verdict};
use crate::os::sysroot::Sysroot;

const TIME: &str = "hwperf.uncore.memory.enabled";
const TOTAL: &str = "hwperf.uncore.memory.total";
const TOLERANCE: Tolerance = Tolerance { unit: "bytes", percent: 20 };
const WORDS_IN_LINE: usize = 8;
const BUFFER_IN_CACHES: usize = 8;
const SMALLEST_BUFFER: usize = 64 << 20;
const LARGEST_BUFFER: usize = 4 << 30;
const LEAST_BYTES: usize = 4 << 30;
/// Channels that are rotated need this many times as long for a good estimate.
const LONGER_IF_ROTATED: usize = 8;
/// How long to watch the rest of the node's traffic.
const PAUSE: Duration = Duration::from_millis(300);

pub fn check(readings: &mut AgentReadings, sysroot: &Sysroot, cpu: usize) -> Vec<Verdict> {
    if readings.fetch(TIME).is_empty() {
        return vec![Verdict::skipped("memory", readings.why_not(&["memory", "read", "write"]))];
    }
    let size = buffer_size(sysroot, cpu);
    if available_bytes().is_some_and(|available| available / 2 < size) {
        return vec![Verdict::too_busy("memory", "it has too little free memory")];
    }
    let mut buffer = vec![1_u64; size / size_of::<u64>()];
    if !wait_until(5 * PAUSE, || !readings.fetch(TOTAL).is_empty()) {
        return vec![Verdict::failed("memory", readings.why_not(&["read", "write"]))];
    }
    let read = |buffer: &mut [u64]| {
        black_box(buffer.iter().step_by(WORDS_IN_LINE).fold(0_u64, |sum, word| sum ^ word));
    };
    let write = |buffer: &mut [u64]| {
        buffer.iter_mut().step_by(WORDS_IN_LINE).for_each(|word| *word += 1);
    };
    let has_directions = !readings.fetch("hwperf.uncore.memory.read").is_empty();
    let mut stream = |part: &str, passes: usize, pass: &dyn Fn(&mut [u64])| {
        judge(readings, part, (passes * size) as f64, || {
            (0..passes).for_each(|_| pass(black_box(&mut buffer)));
        })
    };
    let passes = LEAST_BYTES.div_ceil(size);
    match has_directions {
        true => vec![stream("read", passes, &read), stream("write", passes, &write)],
        false => vec![stream("total", passes * LONGER_IF_ROTATED, &read)],
    }
}

/// The counters see the whole node, so what it moves during a pause is taken off.
fn judge(readings: &mut AgentReadings, part: &str, bytes: f64, work: impl FnOnce()) -> Verdict {
    let (name, metric) = (format!("memory_{part}"), format!("hwperf.uncore.memory.{part}"));
    let idle = |readings: &mut AgentReadings| readings.gain(&metric, || std::thread::sleep(PAUSE));
    let (before, started) = (idle(readings), std::time::Instant::now());
    let gain = readings.gain(&metric, work);
    let pauses = started.elapsed().div_duration_f64(PAUSE);
    // An idle socket can be silent for a pause, and then has no value.
    let others = before.into_iter().chain(idle(readings)).fold(0.0, f64::max) * pauses;
    let Some(gain) = gain else { return Verdict::failed(name, readings.why_not(&[part])) };
    let verdict = Verdict::compare(&name, bytes, gain - others, TOLERANCE);
    // Other traffic cannot explain a count that is too low.
    let is_too_low = gain < bytes - TOLERANCE.of(bytes);
    if verdict.result == Judgement::Fail && !is_too_low && others > TOLERANCE.of(bytes) / 2.0 {
        return Verdict::too_busy(name, "other work was using the memory");
    }
    verdict
}

fn buffer_size(sysroot: &Sysroot, cpu: usize) -> usize {
    let size = sysroot.read(format!("/sys/devices/system/cpu/cpu{cpu}/cache/index3/size"));
    let cache = size.and_then(|text| text.strip_suffix('K')?.parse::<usize>().ok()).unwrap_or(0);
    (cache << 10).saturating_mul(BUFFER_IN_CACHES).clamp(SMALLEST_BUFFER, LARGEST_BUFFER)
}

fn available_bytes() -> Option<usize> {
    let info = Sysroot::default().read("/proc/meminfo")?;
    let line = info.lines().find_map(|line| line.strip_prefix("MemAvailable:"))?;
    Some(line.split_whitespace().next()?.parse::<usize>().ok()? << 10)
}
