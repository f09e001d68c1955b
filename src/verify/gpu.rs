//! GPU busy time: keeps every idle GPU busy for a known time.

use std::time::Duration;

use super::ffi::{CudaDevice, CudaDriver, DriverError, SpinKernel};
use super::readings::{AgentReadings, wait_until};
use super::verdict::{Tolerance, Verdict};

const NAME: &str = "gpu";
const TOLERANCE: Tolerance = Tolerance { unit: "ms", percent: 20 };
/// A burst is many short kernels, so that a GPU with a display stays responsive.
const KERNEL: Duration = Duration::from_millis(50);
const PAUSE: Duration = Duration::from_millis(400);
/// The agent's totals trail the GPU by less than this.
const LAG: Duration = Duration::from_millis(700);
const LONGEST_WAIT: Duration = Duration::from_secs(15);
/// A GPU that is busier than this beforehand is somebody's, and is left alone.
const MOST_IDLE_LOAD: f64 = 0.05;

#[derive(Clone, Copy)]
struct DutyCycle {
    bursts: u32,
    kernels_in_burst: u32,
}

const DISCRETE_DUTY: DutyCycle = DutyCycle { bursts: 2, kernels_in_burst: 20 };
/// The agent leaves an idle Jetson GPU unread until it could have powered off, and so can miss
/// the start of a burst.
const JETSON_DUTY: DutyCycle = DutyCycle { bursts: 1, kernels_in_burst: 120 };

/// The metrics of one of the two sources.
struct BusyMetrics {
    source: &'static str,
    busy: &'static str,
    enabled: &'static str,
    counts_in_second: f64,
}

const JETSON: BusyMetrics = BusyMetrics {
    source: "jetson",
    busy: "hwperf.jetson.gpu.busy_time",
    enabled: "hwperf.jetson.gpu.enabled",
    counts_in_second: 1e6,
};
const DISCRETE: BusyMetrics = BusyMetrics {
    source: "gpu",
    busy: "hwperf.gpu.time.busy",
    enabled: "hwperf.gpu.enabled",
    counts_in_second: 1e9,
};

/// A GPU that both the agent and CUDA know.
struct CheckedGpu<'a> {
    name: String,
    metrics: &'static BusyMetrics,
    instance: u32,
    device: &'a CudaDevice,
}

/// In seconds.
#[derive(Clone, Copy)]
struct GpuTimes {
    busy: f64,
    enabled: f64,
}

pub fn check(readings: &mut AgentReadings) -> Vec<Verdict> {
    let mut instances = Vec::new();
    for metrics in [&DISCRETE, &JETSON] {
        readings.wait_for_start(metrics.source);
        instances.extend(readings.instances(metrics.busy).into_iter().map(|one| (metrics, one)));
    }
    if instances.is_empty() {
        return vec![Verdict::skipped(NAME, readings.health(DISCRETE.source).reason)];
    }
    let loaded = CudaDriver::load()
        .and_then(|driver| Ok((driver.devices().map_err(|error| error.to_string())?, driver)));
    let (devices, driver) = match loaded {
        Ok(loaded) => loaded,
        Err(cause) => return vec![Verdict::skipped(NAME, cause)],
    };
    let (mut verdicts, mut gpus) = (Vec::new(), Vec::new());
    for (metrics, instance) in instances {
        let is_jetson = metrics.source == JETSON.source;
        let name = format!("{}{}_busy", if is_jetson { "jetson_" } else { "" }, instance.name);
        let bus_id = instance.label_value("bus_id").and_then(|id| id.as_str()).map(pci_address);
        let is_same = |device: &&CudaDevice| Some(pci_address(&device.bus_id)) == bus_id;
        // A Jetson's own GPU is CUDA's first.
        match if is_jetson { devices.first() } else { devices.iter().find(is_same) } {
            Some(device) => gpus.push(CheckedGpu { name, metrics, instance: instance.id, device }),
            None => verdicts.push(Verdict::skipped(name, "CUDA does not show this GPU")),
        }
    }
    verdicts.extend(check_gpus(readings, &driver, &gpus));
    verdicts.sort_by(|a, b| a.name.cmp(&b.name));
    verdicts
}

fn check_gpus(
    readings: &mut AgentReadings,
    driver: &CudaDriver,
    gpus: &[CheckedGpu],
) -> Vec<Verdict> {
    let (mut verdicts, mut idle, mut kernels) = (Vec::new(), Vec::new(), Vec::new());
    for (gpu, times) in gpus.iter().zip(watch(readings, gpus.iter())) {
        let verdict = match times {
            None => Verdict::skipped(&gpu.name, no_busy_time(readings, gpu)),
            Some([old, new])
                if new.busy - old.busy > MOST_IDLE_LOAD * (new.enabled - old.enabled) =>
            {
                Verdict::too_busy(&gpu.name, "other work is using this GPU")
            }
            Some([_, before]) => match driver.prepare(gpu.device) {
                Err(error) => Verdict::skipped(&gpu.name, error.to_string()),
                Ok(kernel) => {
                    idle.push((gpu, before));
                    kernels.push(kernel);
                    continue;
                }
            },
        };
        verdicts.push(verdict);
    }
    let has_jetson = idle.iter().any(|(gpu, _)| gpu.metrics.source == JETSON.source);
    let duty = if has_jetson { JETSON_DUTY } else { DISCRETE_DUTY };
    if let Err(error) = run_bursts(&kernels, duty) {
        verdicts.extend(idle.iter().map(|(gpu, _)| Verdict::skipped(&gpu.name, error.to_string())));
        return verdicts;
    }
    let expected = (KERNEL * duty.kernels_in_burst * duty.bursts).as_millis() as f64;
    for ((gpu, before), times) in idle.iter().zip(watch(readings, idle.iter().map(|one| one.0))) {
        verdicts.push(match times {
            Some([_, after]) => Verdict {
                reason: gpu.method(readings),
                ..Verdict::compare(&gpu.name, expected, (after.busy - before.busy) * 1e3, TOLERANCE)
            },
            None => Verdict::failed(&gpu.name, no_busy_time(readings, gpu)),
        });
    }
    verdicts
}

fn run_bursts(kernels: &[SpinKernel], duty: DutyCycle) -> Result<(), DriverError> {
    for burst in 0..duty.bursts {
        if burst > 0 && !kernels.is_empty() {
            std::thread::sleep(PAUSE);
        }
        for _ in 0..duty.kernels_in_burst {
            kernels.iter().try_for_each(|kernel| kernel.launch(KERNEL))?;
        }
        kernels.iter().try_for_each(SpinKernel::wait)?;
    }
    Ok(())
}

/// Each GPU's times now, and once they have caught up with now.
fn watch<'a>(
    readings: &mut AgentReadings,
    gpus: impl Iterator<Item = &'a CheckedGpu<'a>>,
) -> Vec<Option<[GpuTimes; 2]>> {
    let mut spans: Vec<(_, Option<[GpuTimes; 2]>)> = gpus.map(|gpu| (gpu, None)).collect();
    let is_long = |[old, new]: &[GpuTimes; 2]| new.enabled - old.enabled >= LAG.as_secs_f64();
    let started = std::time::Instant::now();
    wait_until(LONGEST_WAIT, || {
        for (gpu, span) in &mut spans {
            if let Some(times) = gpu.times(readings) {
                // Until the agent has had time to read them afresh, they may be of any age.
                let is_stale = started.elapsed() < PAUSE;
                *span = Some([span.filter(|_| !is_stale).map_or(times, |[old, _]| old), times]);
            }
        }
        spans.iter().all(|(_, span)| span.as_ref().is_some_and(is_long))
    });
    spans.into_iter().map(|(_, span)| span.filter(is_long)).collect()
}

impl CheckedGpu<'_> {
    /// How a discrete GPU's busy time was found.
    fn method(&self, readings: &mut AgentReadings) -> String {
        match readings.fetch("hwperf.gpu.ring_offset").get(&self.instance) {
            _ if self.metrics.source != DISCRETE.source => String::new(),
            Some(seconds) => format!("from the driver's ring, whose offset is {seconds:+.2} s"),
            None => "busy time is sampled".into(),
        }
    }

    fn times(&self, readings: &mut AgentReadings) -> Option<GpuTimes> {
        let mut seconds = |metric| {
            Some(readings.fetch(metric).get(&self.instance)? / self.metrics.counts_in_second)
        };
        Some(GpuTimes {
            enabled: seconds(self.metrics.enabled)?,
            busy: seconds(self.metrics.busy)?,
        })
    }
}

fn no_busy_time(readings: &AgentReadings, gpu: &CheckedGpu) -> String {
    let reason = readings.health(gpu.metrics.source).reason;
    format!("{} has no value. {reason}", gpu.metrics.busy).trim_end().to_owned()
}

/// NVML and CUDA write the domain with different numbers of digits.
fn pci_address(text: &str) -> String {
    text.trim_start_matches('0').to_ascii_lowercase()
}
