//! CPU load, memory and swap, from the metrics of PCP's own linux agent.

use rustc_hash::FxHashMap;

use crate::pcp::client::archive::LoggedValue;
use crate::report::account::{Increment, Quantity};
use crate::report::read::node::hardware::HardwareIncrement;
use crate::report::read::node::sample::{Cadence, LoggedSample};
use crate::report::run::PartKind;
use crate::report::series::TimeSpan;

const IDLE: &str = "kernel.percpu.cpu.idle";
/// The kernel leaves out of the idle time that in which some task waited for I/O.
const IDLE_FOR_IO: &str = "kernel.percpu.cpu.wait.total";
const MEMORY: &str = "mem.physmem";
const AVAILABLE: &str = "mem.util.available";
const SWAP: &str = "swap.used";
pub const HOST_METRICS: [&str; 5] = [IDLE, IDLE_FOR_IO, MEMORY, AVAILABLE, SWAP];

#[derive(Default)]
pub struct HostReader {
    /// All that the machine has, in bytes.
    pub memory: Option<f64>,
    /// In seconds, by instance, at the last record that had them.
    idle: FxHashMap<u32, f64>,
    cadences: FxHashMap<&'static str, Cadence>,
}

fn numbers<'a>(
    sample: &LoggedSample<'a>,
    name: &str,
) -> impl Iterator<Item = (u32, f64)> + use<'a> {
    sample.named(name).filter_map(|(instance, value)| match value {
        LoggedValue::Number(number) => Some((instance, number)),
        LoggedValue::Text(_) => None,
    })
}

impl HostReader {
    pub fn read(&mut self, sample: &LoggedSample, has_cpu_rows: bool) -> Vec<HardwareIncrement> {
        let only = |name| numbers(sample, name).next().map(|(_, bytes)| bytes);
        self.memory = only(MEMORY).or(self.memory);
        let used = self.memory.zip(only(AVAILABLE)).map(|(all, available)| all - available);
        let mut increments = self.read_cpus(sample, has_cpu_rows);
        for (quantity, name, level) in
            [(Quantity::HostMemory, AVAILABLE, used), (Quantity::HostSwap, SWAP, only(SWAP))]
        {
            let Some(bytes) = level else { continue };
            let during = self.step(sample, name).unwrap_or_default();
            let (amount, base) = (bytes * during.seconds(), during.seconds());
            let increment = Increment { quantity, during, amount, base, level, is_placed: true };
            increments.push(HardwareIncrement { part: None, owner: None, increment });
        }
        increments
    }

    /// The time since the metric was last logged, unless samples were missed.
    fn step(&mut self, sample: &LoggedSample, name: &'static str) -> Option<TimeSpan> {
        let end = sample.time_of(&sample.metrics.get(name)?)?;
        let cadence = self.cadences.entry(name).or_default();
        let during = cadence.last.map(|start| TimeSpan { start, end });
        let during = during.filter(|it| it.seconds() > 0.0 && cadence.is_one_step(it.seconds()));
        cadence.note(end);
        during
    }

    fn read_cpus(&mut self, sample: &LoggedSample, has_rows: bool) -> Vec<HardwareIncrement> {
        let mut now: FxHashMap<_, _> = numbers(sample, IDLE).collect();
        let Some(metric) = sample.metrics.get(IDLE).filter(|_| !now.is_empty()) else {
            return Vec::new();
        };
        for (cpu, seconds) in numbers(sample, IDLE_FOR_IO) {
            now.entry(cpu).and_modify(|idle| *idle += seconds);
        }
        let before = std::mem::replace(&mut self.idle, now);
        let Some(during) = self.step(sample, IDLE) else { return Vec::new() };
        let step = |part, amount, base| {
            let quantity = Quantity::HostCpuTime;
            let increment =
                Increment { quantity, during, amount, base, level: None, is_placed: true };
            HardwareIncrement { part, owner: None, increment }
        };
        let (mut increments, mut all) = (Vec::new(), (0.0, 0.0));
        for (&cpu, idle) in &self.idle {
            // A CPU that is switched off has no values, and a reboot makes them fall.
            let Some(before) = before.get(&cpu).filter(|&before| before <= idle) else { continue };
            // It is a little below 0 when a tick of idle time comes late, which the next makes up.
            let busy = during.seconds() - (idle - before);
            all = (all.0 + busy, all.1 + during.seconds());
            let name = has_rows.then(|| sample.instance_name(&metric, cpu)).flatten();
            increments
                .extend(name.map(|it| step(Some((PartKind::Cpu, it)), busy, during.seconds())));
        }
        increments.push(step(None, all.0, all.1));
        increments
    }
}
