//! Runs the command of `hwperf lock` so that the two behave as one process.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitCode, ExitStatus};
use std::time::Duration;

use libc::c_int;
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::{SigSet, SigmaskHow};
use nix::sys::signalfd::{SfdFlags, SignalFd, siginfo};
use nix::unistd::{Pid, getpgid, getpgrp};

use super::guard::{Guard, Senders};
use super::sys;
use crate::os::process::{read_status, status_field};

/// Slurm and systemd signal a job's processes one by one, and get this long to reach the guard.
const SENDER_DELAY: Duration = Duration::from_millis(10);
/// Bounds the wait for a pause in a flood of signals.
const MAX_ROUNDS: usize = 8;

struct WrappedCommand {
    pid: Pid,
    guard: Guard,
    signals: SignalFd,
    /// Set while the command is stopped.
    stop: Option<CommandStop>,
}

struct CommandStop {
    signal: c_int,
    /// Whether a further SIGSTOP was waiting for it.
    had_stop_pending: bool,
    /// The terminal, if the command's own process group had it, as an interactive shell's does.
    terminal: Option<File>,
}

/// The exit code that a shell gives for a command that it cannot start.
pub fn code_if_not_run(error: &io::Error) -> u8 {
    const CANNOT_RUN: u8 = 126;
    const NOT_FOUND: u8 = 127;
    if error.kind() == io::ErrorKind::NotFound { NOT_FOUND } else { CANNOT_RUN }
}

/// Passes signals on until the command ends. Any other thread must have them all blocked.
pub fn run(program: &OsStr, arguments: &[OsString]) -> io::Result<ExitStatus> {
    let inherited_mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    let flags = SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK;
    let signals = SignalFd::with_flags(&SigSet::all(), flags)?;
    let guard = Guard::start(&signals)?;
    let mut command = Command::new(program);
    command.args(arguments);
    let pid = sys::spawn(command, inherited_mask, guard.announcer()?)?;
    WrappedCommand { pid, guard, signals, stop: None }.wait()
}

impl WrappedCommand {
    fn wait(mut self) -> io::Result<ExitStatus> {
        loop {
            self.pass_on_signals();
            while let Some(status) = sys::next_status(self.pid)? {
                match status.stopped_signal() {
                    Some(signal) => self.stop = Some(self.describe_stop(signal)),
                    None if status.continued() => self.stop = None,
                    None => return Ok(status),
                }
            }
            if let Some(stop) = &self.stop {
                self.guard.expect_stop();
                sys::raise_with_default_action(stop.signal);
                SigSet::all().thread_block()?;
            }
            sys::wait_until_readable(&self.signals, None);
        }
    }

    fn pass_on_signals(&mut self) {
        let (mut received, mut witnessed) = (Vec::<siginfo>::new(), Senders::default());
        for _ in 0..MAX_ROUNDS {
            let known = received.len();
            let pending = std::iter::from_fn(|| self.signals.read_signal().ok()?).take(1024);
            received.extend(pending.filter(|signal| {
                signal.ssi_signo != libc::SIGCHLD as u32 && !self.guard.has_sent(signal)
            }));
            if received.len() == known {
                break;
            }
            if received[known..].iter().any(|signal| signal.ssi_signo == libc::SIGCONT as u32) {
                self.guard.resume();
            }
            std::thread::sleep(SENDER_DELAY);
            self.guard.add_witnessed(&mut witnessed);
        }
        // The command has not been reaped, so the pid is still its own.
        let own_group = getpgid(Some(self.pid)).ok().filter(|&group| group != getpgrp());
        for (index, signal) in received.iter().enumerate() {
            let number = signal.ssi_signo as c_int;
            // The kernel has dropped the guard's copy of such a signal, which would then look like
            // one for the wrapper alone, and undo the later one.
            if is_cancelled(number, &received[index + 1..]) {
                continue;
            }
            let target = match (witnessed.include(signal), own_group) {
                // It went to our process group, or to the whole job, and so to the command too.
                (true, None) => continue,
                (true, Some(group)) if group == self.pid => Pid::from_raw(-group.as_raw()),
                _ => self.pid,
            };
            if number != libc::SIGCONT || self.prepare_to_continue() {
                sys::send_signal(target, number);
            }
        }
    }

    fn describe_stop(&self, signal: c_int) -> CommandStop {
        let has_terminal = |terminal: &File| sys::foreground_group(terminal) == self.pid;
        let terminal = File::open("/dev/tty").ok().filter(has_terminal);
        CommandStop { signal, had_stop_pending: self.has_stop_pending(), terminal }
    }

    /// Says no if the command has been told to stop again while the SIGCONT was on its way.
    fn prepare_to_continue(&mut self) -> bool {
        let has_stop_pending = self.has_stop_pending();
        let Some(stop) = &mut self.stop else { return true };
        if has_stop_pending && !std::mem::replace(&mut stop.had_stop_pending, true) {
            return false;
        }
        if let Some(terminal) = &stop.terminal
            && sys::foreground_group(terminal) == getpgrp()
        {
            sys::set_foreground_group(terminal, self.pid);
        }
        true
    }

    fn has_stop_pending(&self) -> bool {
        let status = read_status(self.pid.as_raw()).unwrap_or_default();
        let pending =
            status_field(&status, "ShdPnd").and_then(|set| u64::from_str_radix(set, 16).ok());
        pending.is_some_and(|set| set >> (libc::SIGSTOP - 1) & 1 != 0)
    }
}

/// Whether the kernel drops a `pending` signal when one of the `later` ones is sent: a signal to
/// stop drops SIGCONT, and the other way round.
fn is_cancelled(pending: c_int, later: &[siginfo]) -> bool {
    let stops = |signal| matches!(signal, libc::SIGTSTP | libc::SIGTTIN | libc::SIGTTOU);
    let mut later = later.iter().map(|signal| signal.ssi_signo as c_int);
    if pending == libc::SIGCONT {
        later.any(stops)
    } else {
        stops(pending) && later.any(|signal| signal == libc::SIGCONT)
    }
}

/// Ends this process as the command ended, by the same signal if it was killed.
pub fn exit_like(status: ExitStatus) -> ExitCode {
    let Some(number) = status.signal() else { return (status.code().unwrap_or(1) as u8).into() };
    // A core dump of this process could overwrite the command's.
    setrlimit(Resource::RLIMIT_CORE, 0, 0).ok();
    sys::raise_with_default_action(number);
    (128 + number as u8).into()
}
