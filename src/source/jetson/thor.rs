//! Load and processes of a GPU that nvidia.ko drives, which only NVML knows.
//!
//! A call can block for a minute, so the sampler asks a thread and waits only briefly.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, SyncSender};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::board::{IntegratedGpu, Power, RuntimePm};
use super::process::ProcessTables;
use super::process::tables::ProcessMemory;
use super::read::DriverReader;
use crate::os::thread;
use crate::source::nvml::{self, Device, Nvml};

const REPLY_WAIT: Duration = Duration::from_millis(50);
const RETRY_PAUSE: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct ThorSample {
    /// Not known while the GPU is changing its power state.
    pub percent: Option<f64>,
    pub tables: ProcessTables,
}

struct ThorRequest {
    pm: RuntimePm,
    idle_gap: Duration,
}

#[derive(Default)]
struct ThorReply {
    latest: Mutex<Option<(Instant, Result<ThorSample, String>)>>,
    given: Condvar,
}

pub struct ThorPoller {
    requests: SyncSender<ThorRequest>,
    answer: Arc<ThorReply>,
    started: Instant,
}

impl ThorPoller {
    pub fn start() -> io::Result<Self> {
        let (requests, inbox) = mpsc::sync_channel(1);
        let answer = Arc::<ThorReply>::default();
        let outbox = answer.clone();
        thread::spawn("jetson-nvml", move || {
            let mut reader = ThorReader::default();
            for request in inbox {
                let asked = Instant::now();
                if let Some(result) = reader.answer(&request, asked).transpose() {
                    *outbox.latest.lock() = Some((asked, result));
                }
                outbox.given.notify_one();
            }
        })?;
        Ok(Self { requests, answer, started: Instant::now() })
    }

    /// The latest reading that is younger than `max_age`. Failing that, the cause, if any.
    pub fn ask(
        &self,
        gpu: &IntegratedGpu,
        max_age: Duration,
    ) -> Result<Option<ThorSample>, String> {
        let mut latest = self.answer.latest.lock();
        let request = ThorRequest { pm: gpu.pm.clone(), idle_gap: gpu.idle_gap };
        if self.requests.try_send(request).is_ok() {
            self.answer.given.wait_for(&mut latest, REPLY_WAIT);
        }
        let age = latest.as_ref().map_or(self.started, |(asked, _)| *asked).elapsed();
        match &*latest {
            Some((_, Err(cause))) => Err(cause.clone()),
            Some((_, Ok(reading))) if age < max_age => Ok(Some(reading.clone())),
            _ if age < max_age + gpu.idle_gap => Ok(None),
            _ => Err("NVML is not responding".into()),
        }
    }
}

#[derive(Default)]
struct ThorReader {
    device: Option<Device>,
    reader: DriverReader,
    /// No call is made before this: after a failure, and while an idle GPU is left to suspend.
    no_call_until: Option<Instant>,
    /// Whether a call wakes a suspended GPU is not documented, so it is noted if one ever does.
    calls_wake_it: bool,
    tables: ProcessTables,
    /// The time of the newest process sample, on NVML's clock.
    sampled: u64,
}

impl ThorReader {
    /// Asks NVML for a sample. `None` means that it was not asked, and that the last reply still
    /// stands.
    fn answer(
        &mut self,
        request: &ThorRequest,
        now: Instant,
    ) -> Result<Option<ThorSample>, String> {
        self.reader.faults.clear();
        let power = request.pm.power(&mut self.reader);
        if power == Some(Power::Changing) {
            // A pause for an idle GPU ends now that its state is changing, but a pause after a
            // failure stays.
            self.no_call_until.take_if(|_| self.device.is_some());
            let tables = ProcessTables { percent: BTreeMap::new(), ..self.tables.clone() };
            return Ok(Some(ThorSample { percent: None, tables }));
        }
        let is_asleep = power == Some(Power::Suspended);
        if is_asleep && self.calls_wake_it && self.device.is_some() {
            self.tables.percent.values_mut().for_each(|percent| *percent = 0.0);
            return Ok(Some(ThorSample { percent: Some(0.0), tables: self.tables.clone() }));
        }
        if self.no_call_until.is_some_and(|until| now < until) {
            return Ok(None);
        }
        let powered_before = request.pm.powered_microseconds(&mut self.reader);
        let percent = self.call().inspect_err(|_| self.no_call_until = Some(now + RETRY_PAUSE))?;
        if is_asleep && percent == 0.0 {
            self.calls_wake_it = request.pm.power(&mut self.reader) != Some(Power::Suspended)
                || request.pm.powered_microseconds(&mut self.reader) != powered_before;
        }
        self.no_call_until = (percent == 0.0).then(|| Instant::now() + request.idle_gap);
        Ok(Some(ThorSample { percent: Some(percent), tables: self.tables.clone() }))
    }

    fn call(&mut self) -> Result<f64, String> {
        let device = self.device.take().map_or_else(integrated_gpu, Ok)?;
        let percent = device.utilization().map_err(|error| error.to_string())?.gpu;
        self.tables = self.processes(&device).unwrap_or_default();
        self.device = Some(device);
        if percent > 100 {
            Err(format!("it reports a load of {percent}%"))
        } else {
            Ok(percent.into())
        }
    }

    fn processes(&mut self, device: &Device) -> nvml::Result<ProcessTables> {
        let mut processes = device.processes()?;
        processes.retain(|process| i32::try_from(process.pid).is_ok_and(|pid| pid > 0));
        let client = |bytes: u64| ProcessMemory { command: String::new(), kib: bytes >> 10 };
        let memory = processes.iter().filter_map(|p| Some((p.pid, client(p.memory?)))).collect();

        let mut percent = BTreeMap::new();
        // Each of the driver's samples names one process, so sharers' loads would be wrong.
        if processes.len() <= 1
            && let Ok(mut samples) = device.process_samples(self.sampled)
        {
            samples.sort_by_key(|sample| sample.timestamp);
            self.sampled = samples.last().map_or(self.sampled, |sample| sample.timestamp);
            percent
                .extend(samples.iter().map(|sample| (sample.pid, f64::from(sample.sm.min(100)))));
            // An idle process has no sample, but so has every process if the driver takes none.
            for process in processes.iter().filter(|_| self.sampled > 0) {
                percent.entry(process.pid).or_insert(0.0);
            }
        }
        let owners = processes.iter().map(|process| (process.pid, None)).collect();
        Ok(ProcessTables { memory: Some(memory), channels: Some(owners), percent })
    }
}

fn integrated_gpu() -> Result<Device, String> {
    let nvml = Nvml::open(nvml::DEFAULT_LIBRARY).map_err(|error| error.to_string())?;
    let count = nvml.device_count().map_err(|error| error.to_string())?;
    // A board may also hold a plug-in card.
    let is_integrated = |device: &Device| {
        count == 1
            || device.name().is_ok_and(|name| name.contains("Thor") || name.contains("Tegra"))
    };
    let mut devices = (0..count.min(16)).filter_map(|index| nvml.device(index).ok());
    devices.find(is_integrated).ok_or_else(|| "it lists no integrated GPU".into())
}
