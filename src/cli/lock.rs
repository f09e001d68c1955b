//! `hwperf lock`.

use std::ffi::{OsStr, OsString};
use std::io::{self, ErrorKind};
use std::path::Path;
use std::process::{ExitCode, ExitStatus};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use caps::{CapSet, Capability};
use nix::sys::signal::{SigSet, SigmaskHow};
use parking_lot::Mutex;

use super::child;
use super::options::LockfileOption;
use super::output::print_error;
use crate::lock::client::{Error, Hold};
use crate::lock::{JOB_THREAD_PREFIX, Resource};
use crate::os::thread;
use crate::settings::parse_duration_or_seconds;

const SHORTEST_WATCH: Duration = Duration::from_millis(250);
const LONGEST_WATCH: Duration = Duration::from_secs(30);

/// Above this `perf_event_paranoid`, the kernels of Debian and Ubuntu keep perf from ordinary users.
const MOST_PARANOID: i32 = 2;

const TIMED_OUT: u8 = 124;
pub const FAILED: u8 = 125;

/// Take the counters from the agent, for as long as a command runs
///
/// Waits until the agent has released them, then runs COMMAND. Without a command it holds the
/// counters until it is killed. Several users may hold them at once. If the agent takes them back
/// (lock.max_hold, hwperf unlock), this says so on stderr, and COMMAND runs on.
#[derive(clap::Args)]
#[command(after_long_help = "\
Exit status:
  124  the agent did not release the counters in time
  125  hwperf lock itself failed, or you are not in lock.group
  126  COMMAND could not be run
  127  COMMAND was not found
  otherwise that of COMMAND

Examples:
  hwperf lock -- perf stat ./a.out
  hwperf lock --only gpu -- ncu ./a.out")]
pub struct Options {
    #[command(flatten)]
    lockfile: LockfileOption,

    /// Take only these counters
    #[arg(long, value_name = "COUNTERS", value_delimiter = ',')]
    only: Vec<Resource>,

    /// How long to wait for the agent, such as 500ms or 2m; 0 waits for ever
    #[arg(long, value_name = "D", default_value = "30s", value_parser = parse_duration_or_seconds)]
    timeout: Duration,

    /// Run the command even if there is no lockfile
    #[arg(long)]
    optional: bool,

    /// The command, with its own options
    #[arg(trailing_var_arg = true, value_hint = clap::ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

impl Options {
    /// It is `None` for all the counters.
    fn only(&self) -> Option<Resource> {
        self.only.first().copied().filter(|first| self.only.iter().all(|other| other == first))
    }
}

struct LockFailure {
    exit_code: u8,
    message: String,
}

impl LockFailure {
    fn new(exit_code: u8, message: String) -> Self {
        Self { exit_code, message }
    }
}

pub fn run(options: Options) -> ExitCode {
    match run_held(&options) {
        Ok(status) => child::exit_like(status),
        Err(LockFailure { exit_code, message }) => {
            print_error(message);
            exit_code.into()
        }
    }
}

fn run_held(options: &Options) -> Result<ExitStatus, LockFailure> {
    let command = options.command.split_first();
    let watch = Arc::new(Mutex::new(HoldWatch::default()));
    let name = command.and_then(|(program, _)| Path::new(program).file_name());
    start_threads(&name.map_or("hwperf".into(), OsStr::to_string_lossy), watch.clone())
        .map_err(|error| LockFailure::new(FAILED, format!("cannot start a thread: {error}")))?;
    let hold = acquire(options)?;
    watch.lock().hold = hold;
    if options.only() != Some(Resource::Gpu) {
        profiling_obstacle().inspect(|obstacle| print_error(obstacle));
    }
    let Some((program, arguments)) = command else {
        loop {
            std::thread::park();
        }
    };
    let outcome = child::run(program, arguments).map_err(|error| {
        let code = child::code_if_not_run(&error);
        LockFailure::new(code, format!("{}: {error}", program.display()))
    });
    let mut watch = watch.lock();
    watch.tell_of_revocations();
    watch.hold = None;
    outcome
}

/// Says so if the kernel will refuse this user's profiler. Of a job's tasks, only the first does.
fn profiling_obstacle() -> Option<String> {
    let setting = std::fs::read_to_string("/proc/sys/kernel/perf_event_paranoid").ok()?;
    let level = setting.trim().parse::<i32>().ok().filter(|&level| level > MOST_PARANOID)?;
    let has = |capability| caps::has_cap(None, CapSet::Effective, capability).unwrap_or(false);
    let is_exempt = has(Capability::CAP_PERFMON) || has(Capability::CAP_SYS_ADMIN);
    let is_first_task = std::env::var("SLURM_PROCID").ok().is_none_or(|task| task == "0");
    (is_first_task && !is_exempt).then(|| {
        format!(
            "warning: kernel.perf_event_paranoid is {level}, so expect the kernel to refuse perf and \
             other CPU profilers; root can allow them with `sysctl kernel.perf_event_paranoid={MOST_PARANOID}`"
        )
    })
}

#[derive(Default)]
struct HoldWatch {
    hold: Option<Hold>,
    told: usize,
}

impl HoldWatch {
    fn tell_of_revocations(&mut self) {
        for notice in self.hold.iter().flat_map(Hold::revocations).skip(self.told) {
            let (counters, cause) = (notice.revoked.in_words(), notice.cause);
            print_error(format!(
                "the {counters} counters were taken back {cause}; a profile may be spoilt"
            ));
            self.told += 1;
        }
    }
}

/// Lets the agent name this process by `command` and its job. No other thread may have started.
pub fn name_holder(command: &str) -> io::Result<()> {
    start_threads(command, Arc::default())
}

/// Starts the threads whose names tell the agent the command and the job. The first also watches
/// the hold, ever more rarely, since there may be one beside each rank of a job.
fn start_threads(command: &str, watch: Arc<Mutex<HoldWatch>>) -> io::Result<()> {
    let inherited_mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    // Each thread drops its sender once it runs, and so has its name.
    let (unnamed, all_named) = mpsc::channel::<()>();
    let (watcher_unnamed, start) = (unnamed.clone(), Instant::now());
    thread::spawn(command, move || {
        drop(watcher_unnamed);
        loop {
            std::thread::sleep((start.elapsed() / 10).clamp(SHORTEST_WATCH, LONGEST_WATCH));
            watch.lock().tell_of_revocations();
        }
    })?;
    // A prolog's holder is outside its job's cgroup. A name has room for 11 digits.
    match std::env::var("SLURM_JOB_ID").ok().and_then(|id| id.parse::<u32>().ok()) {
        Some(id) => thread::spawn(&format!("{JOB_THREAD_PREFIX}{id}"), move || {
            drop(unnamed);
            loop {
                std::thread::park();
            }
        })?,
        None => drop(unnamed),
    }
    all_named.recv().ok();
    Ok(inherited_mask.thread_set_mask()?)
}

fn acquire(options: &Options) -> Result<Option<Hold>, LockFailure> {
    let deadline = (!options.timeout.is_zero()).then(|| Instant::now() + options.timeout);
    let path = options.lockfile.named().map_err(|message| LockFailure::new(FAILED, message))?;
    match Hold::take(&path, options.only(), deadline) {
        Ok(hold) => match options.lockfile.unreadable_config() {
            Some(config) if !hold.is_known_to_agent() => {
                let (config, path) = (config.display(), path.display());
                let cause = format!("cannot read {config}, and no agent has used {path}");
                Err(LockFailure::new(FAILED, format!("{cause}; name the lockfile with -f")))
            }
            _ => Ok(Some(hold)),
        },
        Err(Error::Lockfile(path, cause)) if cause.kind() == ErrorKind::NotFound => {
            let advice = "if the agent does not run on this machine, pass --optional";
            let message = format!("there is no lockfile at {}; {advice}", path.display());
            if options.optional { Ok(None) } else { Err(LockFailure::new(FAILED, message)) }
        }
        Err(error @ Error::TimedOut(_)) => {
            Err(LockFailure::new(TIMED_OUT, format!("{error}; see `hwperf status`")))
        }
        Err(error) => Err(LockFailure::new(FAILED, error.to_string())),
    }
}
