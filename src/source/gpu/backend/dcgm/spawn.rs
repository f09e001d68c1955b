//! An nv-hostengine of our own, on a private socket.

use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, mkdtemp};

use super::{ffi, peer};
use crate::os::trust;
use crate::source::gpu::backend::{BackendError, Result};
use crate::source::gpu::settings::EngineAddress;

const PROGRAM_DIRECTORIES: [&str; 4] =
    ["/usr/bin", "/usr/sbin", "/usr/local/bin", "/usr/local/sbin"];
/// Attaching eight GPUs that nobody has open takes the driver many seconds.
const START_LIMIT: Duration = Duration::from_secs(120);
const STOP_LIMIT: Duration = Duration::from_millis(1500);
const POLL: Duration = Duration::from_millis(20);

pub fn find(program: &str) -> Option<PathBuf> {
    PROGRAM_DIRECTORIES
        .iter()
        .map(|directory| Path::new(directory).join(program))
        .find(|path| path.exists())
}

pub struct OwnEngine {
    child: Child,
    directory: PathBuf,
    pub address: EngineAddress,
}

impl OwnEngine {
    pub fn start(program: &str, state_dir: Option<&Path>) -> Result<Self> {
        let path =
            find(program).ok_or(BackendError::Absent(format!("{program} is not installed")))?;
        let broken = |cause| BackendError::Broken(format!("{}: {cause}", path.display()));
        trust::check(&path).map_err(broken)?;
        let directory = private_directory(state_dir).map_err(broken)?;
        let mut command = Command::new(&path);
        command.arg("-n").arg("-d").arg(directory.join("socket"));
        command.arg("--pid").arg(directory.join("pid")).arg("-f").arg(directory.join("log"));
        command.current_dir(&directory).stdin(Stdio::null()).stdout(Stdio::null());
        ffi::tie_to_this_thread(&mut command);
        let child =
            command.spawn().inspect_err(|_| drop(fs::remove_dir(&directory))).map_err(broken)?;

        let mut engine =
            Self { child, address: EngineAddress::Unix(directory.join("socket")), directory };
        let deadline = Instant::now() + START_LIMIT;
        while peer::verify_owner(&engine.address).is_err() {
            if let Some(status) = engine.child.try_wait().map_err(broken)? {
                return Err(BackendError::Broken(format!(
                    "{} ended at once, with {status}",
                    path.display()
                )));
            }
            if Instant::now() > deadline {
                return Err(BackendError::Broken(format!(
                    "{} did not open its socket",
                    path.display()
                )));
            }
            thread::sleep(POLL);
        }
        Ok(engine)
    }
}

impl Drop for OwnEngine {
    fn drop(&mut self) {
        let deadline = Instant::now() + STOP_LIMIT;
        if matches!(self.child.try_wait(), Ok(None)) {
            let _ = kill(Pid::from_raw(self.child.id() as i32), Signal::SIGTERM);
        }
        while matches!(self.child.try_wait(), Ok(None)) && Instant::now() < deadline {
            thread::sleep(POLL);
        }
        let _ = self.child.kill();
        let _ = self.child.wait();
        let _ = fs::remove_dir_all(&self.directory);
    }
}

/// Makes the engine's directory, under the state directory if possible. There the next agent clears
/// up after one that was killed.
fn private_directory(state_dir: Option<&Path>) -> std::io::Result<PathBuf> {
    let in_state = state_dir.map(|dir| dir.join("engine")).filter(|directory| {
        let is_short =
            EngineAddress::try_from(format!("unix:{}/socket", directory.display())).is_ok();
        is_short && directory.parent().is_some_and(|dir| trust::check(dir).is_ok()) && {
            let _ = fs::remove_dir_all(directory);
            fs::DirBuilder::new().mode(0o700).create(directory).is_ok()
        }
    });
    in_state.map_or_else(|| Ok(mkdtemp(&env::temp_dir().join("hwperf-engine.XXXXXX"))?), Ok)
}
