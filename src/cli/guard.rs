//! A process beside the command of `hwperf lock`, which does what the wrapper cannot.
//!
//! - Nothing tells a signal to a process group from one to a process. One that the guard has had
//!   too has reached the command already, and must not be passed on.
//! - If the wrapper is killed, the guard kills the command and its descendants, which would
//!   otherwise go on without their counters.
//! - If the command is continued behind the stopped wrapper's back, the guard continues that too.

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use nix::sys::prctl;
use nix::sys::signal::{Signal, kill};
use nix::sys::signalfd::{SignalFd, siginfo};
use nix::sys::wait::waitpid;
use nix::unistd::{Pid, getpid, getppid};

use super::sys;
use crate::os::process::{all_pids, read_status, status_field, status_number};

/// Without "hwperf" in it, so that `pkill hwperf` does not look like a signal to the group.
const NAME: &std::ffi::CStr = c"lock-guard";
/// The wrapper's messages. A positive one is the command's pid.
const REPORT_SIGNALS: i32 = 0;
const STOPPING: i32 = -1;
const PATIENCE: Duration = Duration::from_secs(1);
const STOPPED_POLL: Duration = Duration::from_millis(200);
const SIGNALS: usize = 65;
const NO_SENDER: [u8; 4] = [0xff; 4];

/// For each signal, the pid that last sent it.
pub struct Senders([[u8; 4]; SIGNALS]);

impl Default for Senders {
    fn default() -> Self {
        Self([NO_SENDER; SIGNALS])
    }
}

impl Senders {
    pub fn include(&self, signal: &siginfo) -> bool {
        self.0.get(signal.ssi_signo as usize) == Some(&signal.ssi_pid.to_ne_bytes())
    }
}

/// The wrapper's end. Dropping it ends the guard, and leaves the command's children alone.
pub struct Guard {
    pid: Pid,
    socket: UnixStream,
}

impl Guard {
    /// All signals must be blocked. A signalfd gives each process its own signals.
    pub fn start(signals: &SignalFd) -> io::Result<Self> {
        let ((socket, far_end), wrapper) = (UnixStream::pair()?, getpid());
        socket.set_read_timeout(Some(PATIENCE))?;
        let Some(pid) = sys::fork(NAME)? else {
            drop(socket);
            serve(&far_end, signals, wrapper);
            sys::exit_at_once();
        };
        Ok(Self { pid, socket })
    }

    /// The command's process writes its pid here before it runs anything.
    pub fn announcer(&self) -> io::Result<UnixStream> {
        self.socket.try_clone()
    }

    pub fn has_sent(&self, signal: &siginfo) -> bool {
        signal.ssi_pid == self.pid.as_raw() as u32
    }

    /// In case it was stopped with the group, and only the wrapper has been continued.
    pub fn resume(&self) {
        kill(self.pid, Signal::SIGCONT).ok();
    }

    pub fn expect_stop(&self) {
        (&self.socket).write_all(&STOPPING.to_ne_bytes()).ok();
    }

    /// Adds the signals that the guard has had since it was last asked.
    pub fn add_witnessed(&self, senders: &mut Senders) {
        let (mut socket, mut new) = (&self.socket, Senders::default());
        let asked = socket.write_all(&REPORT_SIGNALS.to_ne_bytes());
        if asked.and_then(|()| socket.read_exact(new.0.as_flattened_mut())).is_ok() {
            let pairs = senders.0.iter_mut().zip(new.0);
            pairs.filter(|(_, new)| *new != NO_SENDER).for_each(|(known, new)| *known = new);
        }
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        kill(self.pid, Signal::SIGKILL).ok();
        waitpid(self.pid, None).ok();
    }
}

fn serve(mut socket: &UnixStream, signals: &SignalFd, wrapper: Pid) {
    // It may have been stopped with the rest.
    prctl::set_pdeathsig(Signal::SIGCONT).ok();
    let (mut command, mut is_stopped, mut message) = (None, false, [0; 4]);
    loop {
        if !sys::wait_until_readable(socket, is_stopped.then_some(STOPPED_POLL)) {
            if is_stopped && command.is_some_and(|pid| has_gone_on(pid) && !has_gone_on(wrapper)) {
                kill(wrapper, Signal::SIGCONT).ok();
            }
            is_stopped &= !command.is_some_and(|pid| has_gone_on(pid) && has_gone_on(wrapper));
            continue;
        }
        if socket.read_exact(&mut message).is_err() {
            wait_for_end_of(wrapper);
            return command.into_iter().for_each(kill_with_descendants);
        }
        match i32::from_ne_bytes(message) {
            STOPPING => is_stopped = true,
            REPORT_SIGNALS => {
                let mut senders = Senders::default();
                while let Ok(Some(signal)) = signals.read_signal() {
                    if let Some(sender) = senders.0.get_mut(signal.ssi_signo as usize) {
                        *sender = signal.ssi_pid.to_ne_bytes();
                    }
                }
                socket.write_all(senders.0.as_flattened()).ok();
            }
            pid => command = Some(Pid::from_raw(pid)),
        }
    }
}

/// The socket closes before the wrapper's exit is complete. If that exit then orphans a process
/// group with a stopped member, the kernel hangs the group up, and its descendants get away.
fn wait_for_end_of(wrapper: Pid) {
    let limit = Instant::now() + PATIENCE;
    while getppid() == wrapper && Instant::now() < limit {
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// `None` also where `/proc` is that of another PID namespace, and so tells of other processes.
fn status_of(pid: Pid) -> Option<String> {
    let own = fs::read_link("/proc/self").ok()?;
    read_status(pid.as_raw()).ok().filter(|_| own.as_os_str() == &*getpid().to_string())
}

fn has_gone_on(pid: Pid) -> bool {
    status_of(pid)
        .is_some_and(|status| status_field(&status, "State").is_some_and(|s| !s.starts_with('T')))
}

/// Stops each process before it looks for its children, so that none gets away.
fn kill_with_descendants(command: Pid) {
    let (mut found, mut new) = (BTreeSet::new(), vec![command]);
    while !new.is_empty() {
        new.iter().for_each(|&pid| _ = kill(pid, Signal::SIGSTOP));
        found.extend(new);
        let parent = |pid| Some(Pid::from_raw(status_number(&status_of(pid)?, "PPid")? as i32));
        let is_new =
            |&pid: &Pid| !found.contains(&pid) && parent(pid).is_some_and(|p| found.contains(&p));
        new = all_pids().into_iter().flatten().map(Pid::from_raw).filter(is_new).collect();
    }
    found.into_iter().for_each(|pid| _ = kill(pid, Signal::SIGKILL));
}
