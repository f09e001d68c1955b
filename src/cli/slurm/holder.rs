//! The process that holds the lock for a job that asks for it, from its prolog to its epilog.

use std::env;
use std::ffi::CString;
use std::fs::{self, File, OpenOptions};
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use nix::sys::stat::Mode;
use nix::unistd::{Gid, Uid, User, getgrouplist, mkfifo, setgid, setgroups, setsid, setuid};

use super::{number_in, remove, squeue};
use crate::cli::lock::name_holder;
use crate::config::ConfigFile;
use crate::lock::Resource;
use crate::lock::client::{Error, Hold};
use crate::os::fs::about;
use crate::os::thread;

/// The variable in which the prolog passes the job's word on to the holder.
const REQUEST: &str = "HWPERF_SLURM_REQUEST";
const HELD: &str = "held";
/// How often the holder asks whether its job has ended without an epilog.
const CHECK_INTERVAL: Duration = Duration::from_secs(300);
const NAME_SERVICE_TIME: Duration = Duration::from_secs(2);
const NO_GROUP: u32 = 65534;

/// The counters that a job asks for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Request {
    only: Option<Resource>,
}

impl Request {
    pub fn of_job(job: u32) -> Result<Option<Self>, String> {
        let value = |name| env::var_os(name).unwrap_or_default().to_string_lossy().into_owned();
        let (comment, constraints) = (value("SLURM_JOB_COMMENT"), value("SLURM_JOB_CONSTRAINTS"));
        let given = format!("{comment} {constraints}");
        // Slurm began to give a prolog these two in 22.05, the second always.
        if !comment.is_empty() || !value("SLURM_JOB_NUM_NODES").is_empty() {
            return Ok(Self::in_text(&given));
        }
        match squeue::comment_and_constraints(job) {
            Some(answer) => Ok(Self::in_text(&format!("{given} {answer}"))),
            None => Self::in_text(&given).map(Some).ok_or_else(|| {
                let cause = "Slurm before 22.05 does not pass it, and squeue failed";
                format!("--comment=perflock cannot work: {cause}")
            }),
        }
    }

    fn in_text(text: &str) -> Option<Self> {
        let words = || text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_' && c != '-');
        let asks_for = |only| words().any(|word| word == Self { only }.word());
        let only = match [None, Some(Resource::Cpu), Some(Resource::Gpu)].map(asks_for) {
            [true, _, _] | [_, true, true] => None,
            [_, true, _] => Some(Resource::Cpu),
            [_, _, true] => Some(Resource::Gpu),
            _ => return None,
        };
        Some(Self { only })
    }

    fn word(self) -> String {
        self.only.map_or("perflock".into(), |only| format!("perflock_{}", only.name()))
    }
}

/// The prolog's end of a holder that it has started.
pub struct Holder {
    job: u32,
    pid: u32,
    answer: Receiver<String>,
}

impl Holder {
    /// The holder's input is the FIFO, and it ends when anything is written there.
    pub fn start(job: u32, request: Request, fifo: &Path) -> Result<Self, String> {
        let start = || {
            mkfifo(fifo, Mode::S_IRUSR | Mode::S_IWUSR)?;
            let (reader, writer) = io::pipe()?;
            let mut command = Command::new(env::current_exe()?);
            command.arg0("hwperf").args(["slurm", "hold"]).env(REQUEST, request.word());
            command.current_dir("/").stdin(open_fifo(fifo)?);
            let pid = command.stdout(writer.try_clone()?).stderr(writer).spawn()?.id();
            let answer = in_background(move || {
                BufReader::new(reader).lines().map_while(Result::ok).next().unwrap_or_default()
            })?;
            Ok(Self { job, pid, answer })
        };
        start().map_err(|error: io::Error| format!("cannot start the lock's holder: {error}"))
    }

    pub fn wait(self, deadline: Instant) -> Result<(), String> {
        let (job, pid) = (self.job, self.pid);
        let moved = in_background(move || move_to_own_scope(job, pid)).ok();
        let time_left = || deadline.saturating_duration_since(Instant::now());
        match self.answer.recv_timeout(time_left()).as_deref() {
            Ok(HELD) => {}
            Ok("") => return Err("the lock's holder has ended".into()),
            Ok(fault) => return Err(fault.trim_start_matches("hwperf: ").into()),
            Err(_) => {
                return Err("the job starts before the agent has released the counters".into());
            }
        }
        let moved = moved.and_then(|moved| moved.recv_timeout(time_left()).ok());
        let moved = moved.unwrap_or(Err("systemd does not answer".into()));
        moved.map_err(|cause| format!("the lock's holder stays in slurmd's cgroup: {cause}"))
    }
}

/// From Slurm 26.05 slurmd cannot start again while a process is left in its unit's cgroup.
fn move_to_own_scope(job: u32, pid: u32) -> Result<(), String> {
    if !Path::new("/run/systemd/system").is_dir() {
        return Ok(());
    }
    let call = format!(
        "call org.freedesktop.systemd1 /org/freedesktop/systemd1 org.freedesktop.systemd1.Manager \
         StartTransientUnit ssa(sv)a(sa(sv)) hwperf-job-{job}-{pid}.scope fail \
         2 PIDs au 1 {pid} CollectMode s inactive-or-failed 0"
    );
    match Command::new("busctl").args(call.split(' ')).stdin(Stdio::null()).output() {
        Ok(output) if output.status.success() => Ok(()),
        Ok(output) => Err(String::from_utf8_lossy(&output.stderr).trim().into()),
        Err(error) => Err(format!("busctl: {error}")),
    }
}

/// Ends the holder that reads this FIFO, if there is one.
pub fn release(fifo: &Path) -> Result<(), String> {
    if !fs::symlink_metadata(fifo).is_ok_and(|status| status.file_type().is_fifo()) {
        return Ok(());
    }
    open_fifo(fifo).and_then(|mut file| file.write_all(b"\n")).map_err(about(fifo))?;
    remove(fifo)
}

/// Opens both ends, so that this never waits for another process.
fn open_fifo(fifo: &Path) -> io::Result<File> {
    OpenOptions::new().read(true).write(true).open(fifo)
}

/// The whole of the holder. It runs as the job's user, so that `hwperf.lock.holder` names who asked.
pub fn hold(job: u32, uid: u32) -> Result<(), String> {
    // Slurm kills the prolog's process group when the prolog ends.
    setsid().ok();
    let request = env::var(REQUEST).ok().and_then(|word| Request::in_text(&word));
    let request = request.ok_or("only `hwperf slurm prolog` starts a holder")?;
    let lockfile = ConfigFile::new(None).main_lockfile()?;
    let end_with_epilog = || {
        io::stdin().read_exact(&mut [0]).ok();
        std::process::exit(0)
    };
    name_holder(&request.word())
        .and_then(|()| thread::spawn("epilog", end_with_epilog))
        .map_err(|error| format!("cannot start a thread: {error}"))?;
    become_user(uid.into(), number_in("SLURM_JOB_GID").unwrap_or(NO_GROUP).into())
        .map_err(|error| format!("cannot become user {uid}: {error}"))?;
    let _hold = match Hold::take(&lockfile, request.only, None) {
        // Where there is no agent the counters are free.
        Err(Error::Lockfile(_, cause)) if cause.kind() == ErrorKind::NotFound => None,
        hold => Some(hold.map_err(|error| error.to_string())?),
    };
    writeln!(io::stdout(), "{HELD}").ok();
    let interval =
        number_in("HWPERF_SLURM_CHECK").and_then(|s| Duration::try_from_secs_f64(s).ok());
    loop {
        std::thread::sleep(interval.unwrap_or(CHECK_INTERVAL));
        if squeue::has_ended(job) {
            return Ok(());
        }
    }
}

/// The user's other groups count too, if they can be had, since `lock.group` may name one of them.
fn become_user(uid: Uid, gid: Gid) -> io::Result<()> {
    let groups = in_background(move || {
        let name = CString::new(User::from_uid(uid).ok()??.name).ok()?;
        getgrouplist(&name, gid).ok()
    })?;
    setgroups(&groups.recv_timeout(NAME_SERVICE_TIME).ok().flatten().unwrap_or_default())?;
    setgid(gid)?;
    Ok(setuid(uid)?)
}

fn in_background<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<Receiver<T>> {
    let (sender, receiver) = mpsc::channel();
    thread::spawn("background", move || _ = sender.send(work()))?;
    Ok(receiver)
}
