//! `pmdahwperf`: its command line and its start-up.

use std::error::Error;
use std::fs::{self, DirBuilder};
use std::io::{self, IsTerminal, Write};
use std::os::unix::fs::{DirBuilderExt, lchown};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use nix::unistd::{User, geteuid};

use super::{Agent, fixed_catalog, logging, privilege, sys};
use crate::config::ConfigFile;
use crate::os::fs::with_path;
use crate::os::sysroot::Sysroot;
use crate::os::{heap, open_files, pcp_env, trust};
use crate::pcp::{self, Pipe, Session, files};

/// Serve CPU, uncore, GPU and Jetson counters to pmcd
///
/// pmcd starts this program and talks to it over a pipe. To see readings without pmcd, use
/// `hwperf sample`.
#[derive(Parser)]
#[command(name = "pmdahwperf", version)]
pub struct Options {
    /// The agent's PCP domain number
    #[arg(short, long, default_value_t = pcp::DEFAULT_DOMAIN, value_parser = clap::value_parser!(u32).range(1..511))]
    domain: u32,

    /// The log file, or - for standard error
    #[arg(short, long, value_name = "LOG", default_value = "hwperf.log")]
    logfile: PathBuf,

    /// Run as this user, keeping only the capability that perf events need
    #[arg(short = 'U', long, value_name = "USER")]
    username: Option<String>,

    /// The config file [default: $PCP_SYSCONF_DIR/hwperf/hwperf.toml]
    #[arg(short, long)]
    config: Option<PathBuf>,

    /// Read /sys, /proc, /etc, /var and /dev under this directory
    #[arg(long, value_name = "DIR", default_value = "/")]
    sysroot: PathBuf,

    /// Print a file that is generated from the metric tables, and exit
    #[arg(long, value_name = "FILE")]
    print: Option<Generated>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Generated {
    Pmns,
    Help,
    Reference,
}

pub fn main() -> ExitCode {
    let options = Options::parse();
    if let Some(file) = options.print {
        let catalog = fixed_catalog();
        let text = match file {
            Generated::Pmns => files::pmns(&catalog),
            Generated::Help => files::help(&catalog),
            Generated::Reference => {
                files::reference(&catalog) + &crate::source::gpu::exporter::reference()
            }
        };
        let written = io::stdout().write_all(text.as_bytes());
        return if written.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE };
    }
    if io::stdout().is_terminal() {
        eprintln!("pmdahwperf: pmcd starts this program; to see readings, try `hwperf sample`");
        return ExitCode::FAILURE;
    }
    logging::start(&options.logfile);
    match run(options) {
        Ok(()) => sys::exit_now(),
        Err(error) => {
            log::error!("{error}");
            ExitCode::FAILURE
        }
    }
}

fn run(options: Options) -> Result<(), Box<dyn Error>> {
    heap::share_one_heap();
    nix::sys::stat::umask(nix::sys::stat::Mode::from_bits_truncate(0o022));
    let pipe = Pipe::take()?;
    let user = options.username.as_deref().map(find_user).transpose()?;
    if let Some(user) = &user {
        trust::will_run_as(user.uid.as_raw());
    }
    open_files::raise_limit();

    // Absolute, because DCGM may change the working directory.
    let sysroot = Sysroot::new(std::path::absolute(options.sysroot)?);
    let config = ConfigFile::new(options.config.map(std::path::absolute).transpose()?);
    let state_dir = prepare_state_dir(user.as_ref())
        .inspect_err(|error| log::warn!("nothing will be stored: {error}"))
        .ok();
    let uid = user.as_ref().map_or_else(geteuid, |user| user.uid).as_raw();
    let agent = Agent::for_pmcd(config, sysroot.clone(), state_dir, uid)?;
    let capabilities = privilege::reduce(user.as_ref(), &sysroot, agent.has_lock_group())?;
    log::info!(
        "pmdahwperf {} started: pid {}, domain {}, uid {}, capabilities [{}]",
        env!("CARGO_PKG_VERSION"),
        std::process::id(),
        options.domain,
        geteuid(),
        capabilities.join(", ")
    );

    let session = Session::open(pipe, options.domain)?;
    let running = agent.start()?;
    session.serve(Box::new(running.dispatcher()));
    log::info!("stopping, as pmcd has closed the pipe");
    Ok(())
}

fn find_user(name: &str) -> Result<User, Box<dyn Error>> {
    Ok(User::from_name(name)?.ok_or_else(|| format!("-U: there is no user {name:?}"))?)
}

/// The directory follows the user that the agent runs as. Files in it are replaced, never rewritten.
fn prepare_state_dir(user: Option<&User>) -> io::Result<PathBuf> {
    let directory = pcp_env::state_dir();
    let prepare = || {
        DirBuilder::new().recursive(true).mode(0o755).create(&directory)?;
        trust::check(directory.parent().unwrap_or(&directory))?;
        let owner = user.map_or_else(geteuid, |user| user.uid);
        // A read-only directory still has ids to read.
        lchown(&directory, Some(owner.as_raw()), None).ok();
        trust::check(&directory)?;
        fs::canonicalize(&directory)
    };
    prepare().map_err(with_path(&directory))
}
