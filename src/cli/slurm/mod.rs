//! `hwperf slurm`: the work of the prolog and epilog in `config/slurm`.
//!
//! A node may run the scripts of release 0.2 beside these commands, so both keep the same files in
//! `/run/hwperf-slurm`: a FIFO `JOB` that ends the job's hold, and a link `JOB.gpus` to the mapping
//! directory.

mod holder;
mod mapping;
mod squeue;

use std::fs::{self, DirBuilder};
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::str::FromStr;
use std::time::{Duration, Instant, SystemTime};

use nix::sys::stat::{Mode, umask};

use self::holder::{Holder, Request};
use super::output::{CommandResult, print_error};
use crate::config::ConfigFile;
use crate::os::fs::about;
use crate::os::sysroot::Sysroot;
use crate::slurm::facts::Facts;
use crate::slurm::gpus;
use crate::slurm::record::{self, Record};
use crate::slurm::variables::Variables;

/// Slurm gives a batch job 10 s to start by default, and the script stops the prolog after 9 s.
const HAND_OVER_TIME: Duration = Duration::from_secs(8);

/// Tell the agent of a Slurm job, from slurmd's Prolog and Epilog
///
/// The scripts hwperf-prolog and hwperf-epilog run this as root, with the variables that Slurm
/// gives them. Name those in slurm.conf, since this command can fail, and Slurm would then drain
/// the node.
#[derive(clap::Args)]
pub struct Options {
    stage: Stage,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Stage {
    /// Record the job and its GPUs, and hold the lock if it asks for perflock
    Prolog,
    /// Undo that
    Epilog,
    #[value(hide = true)]
    Hold,
}

struct Job {
    number: u32,
    variables: Variables,
    directory: PathBuf,
}

pub fn run(options: Options) -> CommandResult {
    umask(Mode::S_IWGRP | Mode::S_IWOTH);
    let Some((number, uid)) = number_in("SLURM_JOB_ID").zip(number_in("SLURM_JOB_UID")) else {
        return Err("SLURM_JOB_ID and SLURM_JOB_UID must be numbers".into());
    };
    let directory = std::env::var_os("HWPERF_SLURM_DIR").filter(|directory| !directory.is_empty());
    let directory = std::path::absolute(directory.unwrap_or("/run/hwperf-slurm".into()))?;
    let job = Job { number, variables: Variables::of_this_process(), directory };
    let outcomes = match options.stage {
        Stage::Prolog => job.prolog(uid),
        Stage::Epilog => job.epilog(),
        Stage::Hold => vec![holder::hold(number, uid)],
    };
    let faults = outcomes.into_iter().filter_map(Result::err).map(print_error).count();
    Ok(if faults == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

impl Job {
    /// The hand-over starts first, so that a stalled mapping directory does not keep it back.
    fn prolog(&self, uid: u32) -> Vec<Result<(), String>> {
        let deadline = Instant::now() + HAND_OVER_TIME;
        if let Err(fault) = make_directory(&self.directory) {
            return vec![Err(fault)];
        }
        // An earlier run of a requeued job may have had no epilog.
        let released = holder::release(&self.fifo());
        let holder = Request::of_job(self.number).and_then(|request| {
            request.map(|request| Holder::start(self.number, request, &self.fifo())).transpose()
        });
        let recorded = self.record(uid);
        let held = holder.and_then(|holder| holder.map_or(Ok(()), |holder| holder.wait(deadline)));
        vec![released, recorded, held]
    }

    fn epilog(&self) -> Vec<Result<(), String>> {
        let released = holder::release(&self.fifo());
        // The link says where the prolog wrote, whatever the config has become since.
        let written =
            fs::read_link(self.link()).or_else(|_| ConfigFile::new(None).mapping_directory());
        vec![released, written.and_then(|mapping_directory| self.forget(&mapping_directory))]
    }

    /// A job whose GPUs cannot be named is still recorded.
    fn record(&self, uid: u32) -> Result<(), String> {
        let mapping_directory = ConfigFile::new(None).mapping_directory()?;
        let records = record::directory(&mapping_directory);
        make_directory(&records)?;
        remove_ended(&records);
        let link = self.link();
        if let Ok(of_earlier_run) = fs::read_link(&link) {
            self.forget(&of_earlier_run)?;
        }
        symlink(&mapping_directory, &link).map_err(about(&link))?;

        let sysroot = Sysroot::default();
        let gpus = gpus::of_prolog(&self.variables, &sysroot);
        let facts = Facts { gpus: gpus.clone().ok(), ..Facts::of_prolog(&self.variables) };
        let time_limit = number_in("SLURM_JOB_END_TIME");
        let record = Record { uid, written: SystemTime::now(), time_limit, facts };
        let file = records.join(self.number.to_string());
        record.write(&file, &link).map_err(|error| error.to_string())?;

        let files = gpus.iter().flatten().filter_map(|gpu| gpus::mapping_file(gpu, &sysroot));
        self.map(&mapping_directory, &files.collect::<Vec<_>>())?;
        gpus.map(drop).map_err(|cause| format!("cannot record its GPUs: {cause}"))
    }

    fn forget(&self, mapping_directory: &Path) -> Result<(), String> {
        let recorded = remove(&record::directory(mapping_directory).join(self.number.to_string()));
        let mapped = self.map(mapping_directory, &[]);
        remove(&self.link()).and(recorded).and(mapped)
    }

    fn map(&self, directory: &Path, files: &[String]) -> Result<(), String> {
        let sluid = Facts::of_prolog(&self.variables).sluid;
        mapping::assign(directory, self.number, sluid.as_deref(), files).map_err(about(directory))
    }

    fn fifo(&self) -> PathBuf {
        self.directory.join(self.number.to_string())
    }

    fn link(&self) -> PathBuf {
        self.fifo().with_extension("gpus")
    }
}

/// Removes the records that a reboot or the epilog of release 0.2 has left behind.
fn remove_ended(records: &Path) {
    for file in fs::read_dir(records).into_iter().flatten().flatten().map(|entry| entry.path()) {
        let is_draft = file.extension().is_some();
        if !is_draft && Record::read(&file).is_err_and(|error| error.kind() == ErrorKind::NotFound)
        {
            fs::remove_file(file).ok();
        }
    }
}

fn number_in<T: FromStr>(variable: &str) -> Option<T> {
    std::env::var(variable).ok()?.parse().ok()
}

fn make_directory(path: &Path) -> Result<(), String> {
    DirBuilder::new().recursive(true).mode(0o755).create(path).map_err(about(path))
}

fn remove(file: &Path) -> Result<(), String> {
    match fs::remove_file(file) {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(about(file)(error)),
        _ => Ok(()),
    }
}
