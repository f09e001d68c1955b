//! The GPU's context-switch trace, which tells the processes on a shared GPU apart.
//!
//! The device keeps the GPU from rail-gating and admits one reader, so it is open only while it
//! is needed, and never under the lock. It is opened, read and closed on a thread of its own and
//! under no mutex, so a hand-over waits for no other file, and a fetch not even for this one.

pub mod decode;
mod sys;

use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::integrate::RateStep;
use super::process::BusySplit;
use crate::lock::Gate;
use crate::os::sysroot::Sysroot;
use crate::os::{thread, trust};
use decode::SwitchDecoder;
use sys::ContextDevice;

const DEVICES: [&str; 2] = ["/dev/nvgpu/igpu0/ctxsw", "/dev/nvhost-ctxsw-gpu"];
const IDLE_LIMIT: Duration = Duration::from_secs(3);
const RETRY_PAUSE: Duration = Duration::from_secs(5);
/// The most reads for one request. With 1,024 records each, they cover the driver's ring twice.
const MAX_READS: usize = 32;

enum TraceRequest {
    /// Divide this busy time among those who were resident since the last request.
    Divide(RateStep),
    /// Close the device if the gate is closed.
    CheckGate,
    Close,
}

#[derive(Default)]
pub struct TraceTotals {
    /// What has been divided since it was last taken.
    pub split: BusySplit,
    pub seconds: f64,
    pub lost: u64,
    /// Why the device could not be used when it was last needed.
    pub fault: Option<String>,
}

pub struct ContextTrace {
    requests: SyncSender<TraceRequest>,
    gate: Gate,
    pub totals: Arc<Mutex<TraceTotals>>,
}

impl ContextTrace {
    /// Starts the thread, which sleeps until it is given work. `gpu` is its directory in sysfs.
    pub fn start(sysroot: Sysroot, gate: Gate, gpu: String) -> io::Result<Self> {
        let (requests, inbox) = mpsc::sync_channel(64);
        let totals = Arc::<Mutex<TraceTotals>>::default();
        let tracer = ContextTracer {
            sysroot,
            gate: gate.clone(),
            gpu,
            totals: totals.clone(),
            retry: Instant::now(),
        };
        thread::spawn("jetson-context", move || tracer.run(&inbox))?;
        Ok(Self { requests, gate, totals })
    }

    pub fn is_released(&self) -> bool {
        !self.gate.is_open()
    }

    pub fn divide(&self, step: RateStep) {
        if self.requests.try_send(TraceRequest::Divide(step)).is_err() {
            let mut totals = self.totals.lock();
            totals.split.unattributed += step.amount;
            totals.fault = Some("the driver is not responding".into());
        }
    }

    /// Has the device closed if a user holds the lock. A full queue may drop this request, since
    /// the gate is checked after every other request too.
    pub fn check_gate(&self) {
        self.requests.try_send(TraceRequest::CheckGate).ok();
    }

    /// Has the device closed. A full queue may drop this request, since a device without work is
    /// closed in time anyway.
    pub fn close(&self) {
        self.requests.try_send(TraceRequest::Close).ok();
    }
}

struct ContextTracer {
    sysroot: Sysroot,
    gate: Gate,
    gpu: String,
    totals: Arc<Mutex<TraceTotals>>,
    retry: Instant,
}

struct OpenTrace {
    device: ContextDevice,
    decoder: SwitchDecoder,
    last_busy: Instant,
}

impl ContextTracer {
    fn run(mut self, inbox: &Receiver<TraceRequest>) {
        let mut trace: Option<OpenTrace> = None;
        loop {
            let idle_left = |open: &OpenTrace| IDLE_LIMIT.saturating_sub(open.last_busy.elapsed());
            let request = inbox.recv_timeout(trace.as_ref().map_or(Duration::MAX, idle_left));
            if !self.gate.is_open() {
                trace = None;
            }
            match request {
                Ok(TraceRequest::Divide(step)) => trace = self.divide(trace, step),
                Ok(TraceRequest::CheckGate) => {}
                Ok(TraceRequest::Close) | Err(RecvTimeoutError::Timeout) => trace = None,
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    fn divide(&mut self, trace: Option<OpenTrace>, step: RateStep) -> Option<OpenTrace> {
        let Some(mut trace) = trace else {
            self.totals.lock().split.unattributed += step.amount;
            // Opening powers the GPU up, so wait until it has work anyway.
            if step.amount == 0.0 || Instant::now() < self.retry {
                return None;
            }
            return self.open().unwrap_or_else(|fault| self.fail(fault));
        };
        if let Err(error) = trace.drain() {
            self.totals.lock().split.unattributed += step.amount;
            return self.fail(error.to_string());
        }
        if step.amount > 0.0 {
            trace.last_busy = Instant::now();
        }
        let mut totals = self.totals.lock();
        totals.split.merge(trace.decoder.close_window(step));
        totals.lost += trace.decoder.take_lost();
        totals.seconds += step.seconds;
        Some(trace)
    }

    fn open(&self) -> Result<Option<OpenTrace>, String> {
        let path = DEVICES.map(|path| self.sysroot.join(path)).into_iter().find(|p| p.exists());
        let path = path.ok_or_else(|| format!("there is no {}", DEVICES.join(" or ")))?;
        let decoder = SwitchDecoder::new(self.seconds_per_tick());
        let describe = |error: io::Error| match error.raw_os_error() {
            Some(libc::EBUSY) => format!("another program has {} open", path.display()),
            _ => format!("{}: {error}", path.display()),
        };
        trust::check(&path).map_err(describe)?;
        let Some(permit) = self.gate.enter() else { return Ok(None) };
        let device = ContextDevice::open(&path, permit).map_err(describe)?;
        self.totals.lock().fault = None;
        Ok(Some(OpenTrace { device, decoder, last_busy: Instant::now() }))
    }

    fn fail(&mut self, fault: String) -> Option<OpenTrace> {
        self.totals.lock().fault = Some(fault);
        self.retry = Instant::now() + RETRY_PAUSE;
        None
    }

    /// The timer counts nanoseconds only if its source runs at the reference rate, which on the
    /// Nano it does not. The driver's own `ptimer_scale_factor` drops zeros after the point.
    fn seconds_per_tick(&self) -> f64 {
        let hertz = |name| {
            let text = self.sysroot.read(format!("{}/{name}", self.gpu))?;
            text.parse::<u32>().ok().filter(|hertz| *hertz > 0).map(f64::from)
        };
        let rates = hertz("ptimer_ref_freq").zip(hertz("ptimer_src_freq"));
        1e-9 * rates.map_or(1.0, |(reference, source)| reference / source)
    }
}

impl OpenTrace {
    fn drain(&mut self) -> io::Result<()> {
        let mut buffer = [0; 1024 * decode::RECORD_BYTES];
        for _ in 0..MAX_READS {
            match self.device.read(&mut buffer)? {
                0 => break,
                length => self.decoder.feed(&buffer[..length]),
            }
        }
        Ok(())
    }
}
