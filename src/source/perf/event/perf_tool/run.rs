//! Finds the installed perf, and runs it with no capability and a limit on time and size.

use std::env;
use std::ffi::{OsStr, OsString};
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant, SystemTime};

use caps::CapSet;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

use super::super::super::machine::{Machine, Vendor};
use crate::os::sysroot::Sysroot;
use crate::os::{fs, trust};

/// How long perf may run. It normally takes a tenth of a second.
pub const TIME_LIMIT: Duration = Duration::from_secs(10);
/// How much perf may print. The largest table is under 2 MiB.
const SIZE_LIMIT: usize = 16 << 20;
const EXIT_POLL: Duration = Duration::from_millis(2);
const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

/// All that perf's answer depends on.
#[derive(Clone, PartialEq)]
pub struct PerfQuery {
    pub program: PathBuf,
    installed_at: SystemTime,
    /// The machine's PMUs, since perf lists the events of only those that it finds.
    pmus: Vec<String>,
    /// The sysfs of another machine, for perf to read in place of this one's.
    sysfs: Option<PathBuf>,
    cpuid: Option<OsString>,
}

pub struct PerfOutput {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

fn search_path() -> OsString {
    env::var_os("PATH").unwrap_or_else(|| DEFAULT_PATH.into())
}

/// The first perf on the `PATH`, and when it was installed.
fn find_program() -> io::Result<(PathBuf, SystemTime)> {
    let program = env::split_paths(&search_path())
        .map(|directory| directory.join("perf"))
        .find(|path| path.is_absolute() && path.is_file())
        .ok_or(io::ErrorKind::NotFound)?;
    trust::check(&program)?;
    let installed_at = program.metadata()?.modified()?;
    Ok((program, installed_at))
}

impl PerfQuery {
    pub fn new(machine: &Machine, sysroot: &Sysroot) -> Result<Self, String> {
        let found = fs::with_time_limit(Path::new("perf"), |_| find_program());
        let (program, installed_at) = found.map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => {
                "perf, which knows the vendors' names, is not installed".into()
            }
            _ => format!("perf: {error}"),
        })?;
        // On Arm perf finds the processor in sysfs. On x86 it asks the one that it runs on.
        let finds_processor = sysroot.is_host()
            || cfg!(target_arch = "aarch64") && machine.processor.vendor == Vendor::Arm;
        Ok(Self {
            installed_at,
            program,
            pmus: machine.pmus.iter().map(|pmu| pmu.name.clone()).collect(),
            sysfs: (!sysroot.is_host()).then(|| sysroot.join("/sys")),
            cpuid: env::var_os("PERF_CPUID")
                .or_else(|| (!finds_processor).then(|| machine.processor.cpuid().into())),
        })
    }

    /// Runs perf. The calling thread gives up its capabilities for good, so that perf inherits
    /// none.
    pub fn run(&self, arguments: &[impl AsRef<OsStr>]) -> io::Result<PerfOutput> {
        self.run_within(TIME_LIMIT, arguments)
    }

    fn run_within(
        &self,
        limit: Duration,
        arguments: &[impl AsRef<OsStr>],
    ) -> io::Result<PerfOutput> {
        nix::sys::prctl::set_no_new_privs()?;
        for set in [CapSet::Effective, CapSet::Inheritable, CapSet::Permitted] {
            caps::clear(None, set).map_err(io::Error::other)?;
        }
        let (reader, writer) = io::pipe()?;
        let mut command = Command::new(&self.program);
        command.args(arguments);
        command.env_clear().env("PATH", search_path()).env("PERF_CONFIG", "/dev/null");
        command.envs(self.cpuid.as_ref().map(|cpuid| ("PERF_CPUID", cpuid)));
        if let Some(sysfs) = &self.sysfs {
            command.env("SYSFS_PATH", std::path::absolute(sysfs)?);
        }
        let (errors, error_writer) = io::pipe()?;
        command.stdin(Stdio::null()).stdout(writer).stderr(error_writer);
        // Distributions wrap perf in a script, so it gets a process group that can be killed as
        // one.
        let mut child = command.current_dir(Path::new("/")).process_group(0).spawn()?;
        drop(command);
        let outcome = collect(&mut child, [reader, errors], limit);
        if matches!(child.try_wait(), Ok(None)) {
            killpg(Pid::from_raw(child.id().cast_signed()), Signal::SIGKILL).ok();
            child.wait().ok();
        }
        outcome
    }
}

/// Reads the child's output and its errors, until it has ended.
fn collect(
    child: &mut Child,
    pipes: [io::PipeReader; 2],
    limit: Duration,
) -> io::Result<PerfOutput> {
    let deadline = Instant::now() + limit;
    let time_left = || {
        deadline.checked_duration_since(Instant::now()).ok_or_else(|| {
            io::Error::new(io::ErrorKind::TimedOut, format!("no answer in {limit:?}"))
        })
    };
    let mut texts = [Vec::new(), Vec::new()];
    let mut open: Vec<_> = pipes.into_iter().zip(&mut texts).collect();
    let mut chunk = [0; 16 << 10];
    while !open.is_empty() {
        let watch = open.iter().map(|(pipe, _)| PollFd::new(pipe.as_fd(), PollFlags::POLLIN));
        let mut watched: Vec<_> = watch.collect();
        // A signal only makes for another round.
        poll(&mut watched, PollTimeout::try_from(time_left()?).unwrap_or(PollTimeout::MAX)).ok();
        let Some(ready) = watched.iter().position(|pipe| pipe.any() == Some(true)) else {
            continue;
        };
        let (pipe, text) = &mut open[ready];
        match pipe.read(&mut chunk)? {
            0 => drop(open.remove(ready)),
            _ if text.len() > SIZE_LIMIT => {
                return Err(io::Error::other(format!("over {} MiB of output", SIZE_LIMIT >> 20)));
            }
            length => text.extend(&chunk[..length]),
        }
    }
    drop(open);
    let status = loop {
        match child.try_wait()? {
            Some(status) => break status,
            None => std::thread::sleep(time_left()?.min(EXIT_POLL)),
        }
    };
    let [stdout, stderr] = texts.map(|text| String::from_utf8_lossy(&text).into_owned());
    Ok(PerfOutput { status, stdout, stderr })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_perf_that_hangs_is_ended_with_all_that_it_started() {
        let shell = PerfQuery {
            program: "/bin/sh".into(),
            installed_at: SystemTime::UNIX_EPOCH,
            pmus: Vec::new(),
            sysfs: None,
            cpuid: None,
        };
        let file = tempfile::NamedTempFile::new().unwrap();
        let script = format!("sleep 300 & echo $$ $! >{}; wait", file.path().display());
        let mut limit = Duration::from_millis(50);
        let mut pids = String::new();
        // On a busy machine the time can run out before the script has begun.
        while pids.is_empty() {
            limit *= 2;
            let error = shell.run_within(limit, &["-c", &script]).err().unwrap();
            assert_eq!(error.to_string(), format!("no answer in {limit:?}"));
            assert_eq!(error.kind(), io::ErrorKind::TimedOut);
            pids = std::fs::read_to_string(file.path()).unwrap();
        }
        let deadline = Instant::now() + Duration::from_secs(30);
        for pid in pids.split_whitespace() {
            let stat = || std::fs::read_to_string(format!("/proc/{pid}/stat"));
            while stat().is_ok_and(|stat| !stat.contains(") Z ")) {
                assert!(Instant::now() < deadline, "process {pid} is still running");
                std::thread::sleep(EXIT_POLL);
            }
        }
    }
}
