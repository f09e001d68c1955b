//! `hwperf verify`: runs work of known size, and holds an agent's readings against it.
//!
//! The agent runs inside this process and is read as pmcd reads it. Each kind of work has a file.

pub mod capture;
mod cpu;
mod energy;
mod ffi;
mod gpu;
mod hand_over;
mod memory;
mod readings;
mod sys;
mod verdict;

use std::error::Error;
use std::io::ErrorKind;
use std::path::Path;
use std::time::{Duration, Instant};

use nix::sched::{CpuSet, sched_getcpu, sched_setaffinity};
use nix::unistd::Pid;

use crate::agent::Agent;
use crate::config::Config;
use crate::lock::agent_file::{AgentFile, LockStatus};
use crate::lock::client::{self, Hold};
use crate::os::sysroot::Sysroot;
use readings::AgentReadings;
pub use verdict::{Judgement, Verdict};

/// How long a running agent may take to let go, as for `hwperf lock`.
const LOCK_TIMEOUT: Duration = Duration::from_secs(30);

/// A kind of work, which gives one or more checks.
#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum Workload {
    #[value(alias = "page-faults")]
    PageFaults,
    #[value(alias = "cpu-time")]
    CpuTime,
    Instructions,
    Cycles,
    #[value(alias = "ref-cycles")]
    RefCycles,
    Flops,
    Memory,
    Energy,
    #[value(alias = "hand-over")]
    HandOver,
    Gpu,
}

impl Workload {
    fn name(self) -> String {
        let value = clap::ValueEnum::to_possible_value(&self);
        value.map(|value| value.get_name().to_owned()).unwrap_or_default()
    }
}

pub struct Verification<'a> {
    pub config: &'a Config,
    pub sysroot: Sysroot,
    pub workloads: &'a [Workload],
    /// Where the work runs. By default, where this thread is now.
    pub cpu: Option<usize>,
}

impl Verification<'_> {
    pub fn run(&self) -> Result<Vec<Verdict>, Box<dyn Error>> {
        let lockfile = self.config.lockfiles().remove(0);
        if is_held(&lockfile) {
            let reason = "a user holds the lock, and counting would spoil their profile";
            return Ok(self.workloads.iter().map(|w| Verdict::skipped(w.name(), reason)).collect());
        }
        // A running agent would compete for the counters.
        let _hold = match Hold::take(&lockfile, None, Some(Instant::now() + LOCK_TIMEOUT)) {
            Ok(hold) => Some(hold),
            Err(client::Error::Lockfile(_, cause)) if cause.kind() == ErrorKind::NotFound => None,
            Err(error @ client::Error::TimedOut(_)) => {
                return Ok(vec![Verdict::failed(Workload::HandOver.name(), error.to_string())]);
            }
            Err(error) => return Err(error.into()),
        };
        let cpu = self.cpu.map_or_else(sched_getcpu, Ok)?;
        let own_lockfile = tempfile::NamedTempFile::with_prefix("hwperf-verify-")?;
        let honoured = vec![own_lockfile.path().to_owned()];
        let agent = Agent::start_in_tool(&self.agent_config(cpu)?, self.sysroot.clone(), honoured)?;
        let mut readings = AgentReadings::new(&agent);
        // Only now, or the agent's threads would share the CPU.
        pin_to(cpu).map_err(|errno| format!("cannot run on CPU {cpu}: {}", errno.desc()))?;

        let mut verdicts = Vec::new();
        for workload in self.workloads {
            let readings = &mut readings;
            match workload {
                Workload::PageFaults => verdicts.push(cpu::page_faults(readings)),
                Workload::CpuTime => verdicts.push(cpu::cpu_time(readings)),
                Workload::Instructions => verdicts.push(cpu::instructions(readings)),
                Workload::Cycles => verdicts.push(cpu::cycles(readings)),
                Workload::RefCycles => verdicts.push(cpu::ref_cycles(readings)),
                Workload::Flops => verdicts.extend(cpu::flops(readings)),
                Workload::Memory => verdicts.extend(memory::check(readings, &self.sysroot, cpu)),
                Workload::Energy => verdicts.extend(energy::check(readings, &self.sysroot)),
                Workload::HandOver => {
                    verdicts.push(hand_over::check(readings, own_lockfile.path())?)
                }
                Workload::Gpu => verdicts.extend(gpu::check(readings)),
            }
        }
        Ok(verdicts)
    }

    /// The default presets, read afresh each time. Of the site's config, only the way to the GPUs.
    fn agent_config(&self, cpu: usize) -> Result<Config, String> {
        let text = format!(
            r#"
            perf.cpus = [{cpu}]
            perf.min_interval = "0s"
            perf.events = {{ page_faults = "page-faults", cpu_clock = "cpu-clock" }}
            gpu = {{ engine = "off", interval = "200ms" }}
            jetson = {{ interval = "100ms", busy_interval = "100ms" }}
            jobs.cgroups = []
            cuda.enabled = false
            "#
        );
        let mut config = Config::parse(&text, Path::new("--cpu"))?;
        if self.workloads.contains(&Workload::Gpu) {
            let interval = config.gpu.interval;
            config.gpu = self.config.gpu.clone();
            (config.gpu.interval, config.gpu.fields, config.gpu.fields_csv) =
                (interval, None, None);
        }
        Ok(config)
    }
}

fn is_held(lockfile: &Path) -> bool {
    let running = AgentFile::beside(lockfile).ok().filter(AgentFile::is_agent_running);
    let status = running.and_then(|file| file.read::<LockStatus>());
    status.is_some_and(|status| !status.holders.is_empty())
}

fn pin_to(cpu: usize) -> nix::Result<()> {
    let mut set = CpuSet::new();
    set.set(cpu)?;
    sched_setaffinity(Pid::from_raw(0), &set)
}
