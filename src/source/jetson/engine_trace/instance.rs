//! A private ftrace instance, which leaves the settings and buffer of other tracers alone.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use crate::os::trust;

const EVENTS: [&str; 2] = ["job_submit", "job_timestamps"];
/// The size of each CPU's buffer, which holds some 7,000 records.
const BUFFER_KIB: &str = "256";

pub struct FtraceInstance {
    pipe: File,
    /// Closing this stops the trace and frees its buffer, even if the agent is killed.
    _free_buffer: File,
    /// Declared last, since the kernel removes no instance that has files open.
    _directory: InstanceDirectory,
}

struct InstanceDirectory(PathBuf);

impl Drop for InstanceDirectory {
    fn drop(&mut self) {
        fs::remove_dir(&self.0).ok();
    }
}

impl FtraceInstance {
    /// Traces the job events of one trace system. Their text does not name the system, and job
    /// ids are unique only within one, so each system needs an instance.
    pub fn create(tracefs: &Path, system: &str) -> io::Result<Self> {
        let instances = tracefs.join("instances");
        trust::check(&instances)?;
        let path = instances.join(format!("hwperf-{system}"));
        // This clears what a killed agent left, and fails if a living one has it open.
        match fs::remove_dir(&path) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            _ => fs::create_dir(&path)?,
        }
        let directory = InstanceDirectory(path);
        let open_to_write =
            |name: &str| OpenOptions::new().write(true).open(directory.0.join(name));
        let set = |name: &str, value: &str| open_to_write(name)?.write_all(value.as_bytes());

        set("buffer_size_kb", BUFFER_KIB)?;
        set("options/disable_on_free", "1")?;

        let _free_buffer = open_to_write("free_buffer")?;
        let mut nonblocking = OpenOptions::new();
        nonblocking.read(true).custom_flags(libc::O_NONBLOCK);
        let pipe = nonblocking.open(directory.0.join("trace_pipe"))?;
        for event in EVENTS {
            set(&format!("events/{system}/{event}/enable"), "1")?;
        }
        Ok(Self { pipe, _free_buffer, _directory: directory })
    }

    /// Gives 0 when no record is waiting.
    pub fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.pipe.read(buffer) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(0),
            result => result,
        }
    }
}
