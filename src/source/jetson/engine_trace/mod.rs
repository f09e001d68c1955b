//! Measured time per thread on the DLAs and video engines, from the drivers' job tracepoints.

pub mod decode;
mod instance;
mod threads;

use std::io;
use std::time::{Duration, Instant};

use super::metrics::{JOB_ENABLED, JOB_LOST, THREADS};
use super::process::TaskReader;
use super::settings::Settings;
use super::state::JetsonState;
use crate::metric::Values;
use crate::os::sysroot::Sysroot;
use crate::source::{Health, Inbox, Note, Publication, State};
use decode::EngineDecoder;
use instance::FtraceInstance;
use threads::ThreadTimes;

const MOUNTS: [&str; 2] = ["/sys/kernel/tracing", "/sys/kernel/debug/tracing"];
const SYSTEMS: [&str; 2] = ["nvdla_ftrace", "tegra"];
/// The trace buffer holds a second of the busiest engines' jobs with room to spare.
const READ_PAUSE: Duration = Duration::from_secs(1);
/// How often to look for a driver that has not been loaded yet.
const SEARCH_PAUSE: Duration = Duration::from_secs(10);
/// The most reads in a row. The kernel gives a page a read, so this is 16 MB of text.
const MAX_READS: usize = 4096;

struct TracedSystem {
    system: &'static str,
    instance: FtraceInstance,
    decoder: EngineDecoder,
}

/// The body of the trace's thread, which lasts until the agent ends so that its counters do.
pub fn run(state: &JetsonState, inbox: &Inbox<Settings>) {
    let sysroot = &state.context.sysroot;
    let mut threads = ThreadTimes::new(sysroot, TaskReader::new(sysroot, &state.files));
    let mut systems = Vec::new();
    let (mut traced, mut lost, mut fault) = (Duration::ZERO, 0_u64, None);
    let (mut last, mut search) = (Instant::now(), Instant::now());
    while let Some(settings) = inbox.settings() {
        let now = Instant::now();
        if !(settings.enabled && settings.engine_trace) {
            systems.clear();
            state.engines.update(|Publication { snapshot, health, fresh_until }| {
                snapshot.retain(|_, _| false);
                snapshot.set_instances(THREADS, Vec::new());
                *health = Health::new(State::Off, "");
                *fresh_until = None;
            });
            search = now;
            inbox.wait(None, None);
            continue;
        }
        if !systems.is_empty() {
            traced += now - last;
        }
        last = now;
        threads.prune(now);
        systems.retain_mut(|system: &mut TracedSystem| {
            let drained = system.drain();
            let (jobs, dropped) = system.decoder.finish_read();
            for job in jobs {
                threads.charge(job, now);
            }
            lost = lost.saturating_add(dropped);
            if let Err(error) = &drained {
                fault = Some(format!("the engine job trace failed: {error}"));
            }
            drained.is_ok()
        });
        if now >= search {
            fault = open_missing(sysroot, &mut systems).err();
            search = now + SEARCH_PAUSE;
        }

        let expires = Some(now + settings.max_age());
        state.engines.update(|Publication { snapshot, health, fresh_until }| {
            snapshot.retain(|_, _| false);
            snapshot.put(JOB_ENABLED, Values::SINGULAR, traced.as_micros() as u64, expires);
            if !systems.is_empty() {
                snapshot.put(JOB_LOST, Values::SINGULAR, lost, expires);
                threads.serve(snapshot, expires);
            }
            *health = Health::from_notes(State::Ok, fault.as_ref().map(Note::fault));
            *fresh_until = expires;
        });
        inbox.wait(None, now + settings.interval.clamp(READ_PAUSE / 4, READ_PAUSE));
    }
}

/// Starts to trace each system that the kernel has and `systems` lacks.
fn open_missing(sysroot: &Sysroot, systems: &mut Vec<TracedSystem>) -> Result<(), String> {
    let fault = |cause: &dyn std::fmt::Display| format!("no engine job trace: {cause}");
    let mounts = MOUNTS.map(|mount| sysroot.join(mount));
    // Looking into debugfs's `tracing` mounts tracefs there, so that path is tried last.
    let tracefs = mounts.iter().find_map(|mount| match mount.join("instances").try_exists() {
        Ok(found) => found.then_some(Ok(mount)),
        Err(error) => Some(Err(fault(&format_args!("{}: {error}", mount.display())))),
    });
    let tracefs = tracefs.ok_or_else(|| fault(&"tracefs is not mounted"))??;
    for system in SYSTEMS {
        let is_offered = tracefs.join(format!("events/{system}/job_timestamps")).exists();
        if is_offered && systems.iter().all(|traced| traced.system != system) {
            let instance = FtraceInstance::create(tracefs, system).map_err(|error| {
                fault(&format_args!("{}/instances/hwperf-{system}: {error}", tracefs.display()))
            })?;
            systems.push(TracedSystem { system, instance, decoder: EngineDecoder::default() });
        }
    }
    if systems.is_empty() {
        return Err(fault(&"this kernel has no job tracepoints; they came with L4T r36"));
    }
    Ok(())
}

impl TracedSystem {
    fn drain(&mut self) -> io::Result<()> {
        let mut buffer = [0; 8192];
        for _ in 0..MAX_READS {
            match self.instance.read(&mut buffer)? {
                0 => break,
                length => self.decoder.feed(&buffer[..length]),
            }
        }
        Ok(())
    }
}
