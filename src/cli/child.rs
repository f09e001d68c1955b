//! Runs the command of `hwperf lock` so that the two behave as one process.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitCode, ExitStatus};

use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::{SigSet, SigmaskHow, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::{getpid, getppid, getsid};

/// These keep their usual effect, so that job control stops and continues both processes.
const JOB_CONTROL: [Signal; 4] =
    [Signal::SIGTSTP, Signal::SIGTTIN, Signal::SIGTTOU, Signal::SIGCONT];

/// Passes signals on until the command ends. This process must have no other thread.
pub fn run(program: &OsStr, arguments: &[OsString]) -> io::Result<ExitStatus> {
    let mut caught = SigSet::all();
    JOB_CONTROL.into_iter().for_each(|signal| caught.remove(signal));
    let inherited_mask = caught.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    let signals = SignalFd::with_flags(&caught, SfdFlags::SFD_CLOEXEC)?;
    let (parent, mut command) = (getpid(), Command::new(program));
    // SAFETY: signal() is given no handler of ours, and the closure makes only calls that are
    // safe between fork and exec.
    unsafe {
        // An inherited SIG_IGN would discard the command's exit status.
        let inherited_action = libc::signal(libc::SIGCHLD, libc::SIG_DFL);
        command.args(arguments).pre_exec(move || {
            // SIGKILL cannot be passed on, and the command must not go on without its lock.
            nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
            if getppid() != parent {
                return Err(nix::Error::ESRCH.into());
            }
            libc::signal(libc::SIGCHLD, inherited_action);
            Ok(inherited_mask.thread_set_mask()?)
        });
    }
    let mut child = command.spawn()?;
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        let Ok(Some(signal)) = signals.read_signal() else { continue };
        let number = signal.ssi_signo as libc::c_int;
        // A terminal signals the whole process group, except that a hang-up goes to the session
        // leader alone.
        let reached_child = signal.ssi_code == libc::SI_KERNEL
            && !(number == libc::SIGHUP && getsid(None) == Ok(parent))
            && number != libc::SIGALRM;
        if number != libc::SIGCHLD && !reached_child {
            // SAFETY: the child has not been reaped, so the pid is still its own.
            unsafe { libc::kill(child.id() as libc::pid_t, number) };
        }
    }
}

/// Ends this process as the command ended, by the same signal if it was killed.
pub fn exit_like(status: ExitStatus) -> ExitCode {
    let Some(number) = status.signal() else { return (status.code().unwrap_or(1) as u8).into() };
    // A core dump of this process could overwrite the command's.
    setrlimit(Resource::RLIMIT_CORE, 0, 0).ok();
    // SAFETY: the set is initialised before use, and no handler of ours is installed.
    unsafe {
        let mut only = std::mem::zeroed();
        libc::sigemptyset(&mut only);
        libc::sigaddset(&mut only, number);
        libc::signal(number, libc::SIG_DFL);
        libc::raise(number);
        libc::sigprocmask(libc::SIG_UNBLOCK, &only, std::ptr::null_mut());
    }
    (128 + number as u8).into()
}
