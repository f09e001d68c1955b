//! The agent's log: one safe line a message, at a bounded rate.

use std::collections::BTreeMap;
use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;

use crate::os::rate_limit::RateLimit;
use crate::text::{printable, shorten};

/// Each place in the code may log 30 lines at once for each target, and then one every 10 s.
const LINE_COST: Duration = Duration::from_secs(10);
const BURST: Duration = Duration::from_secs(290);
const MAX_LINE_CHARS: usize = 2000;

struct Site {
    limit: RateLimit,
    suppressed: u64,
}

struct Logger(Mutex<BTreeMap<(&'static str, u32, String), Site>>);

impl log::Log for Logger {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    fn log(&self, record: &log::Record) {
        let file = record.file_static().unwrap_or_default();
        let place = (file, record.line().unwrap_or_default(), record.target().to_owned());
        let mut sites = self.0.lock();
        let site = sites
            .entry(place)
            .or_insert_with(|| Site { limit: RateLimit::new(BURST), suppressed: 0 });
        let now = Instant::now();
        if !site.limit.is_ready(now) {
            site.suppressed += 1;
            return;
        }
        site.limit.spend(now, LINE_COST);
        let note = match std::mem::take(&mut site.suppressed) {
            0 => String::new(),
            count => format!(" ({count} like it were not logged)"),
        };
        drop(sites);
        let time = humantime::format_rfc3339_millis(SystemTime::now());
        let message = record.args().to_string();
        let message = shorten(&message, MAX_LINE_CHARS);
        let line = format!("{time} {} {}{note}\n", record.level(), printable(&message));
        io::stderr().write_all(line.as_bytes()).ok();
    }

    fn flush(&self) {}
}

/// Points stderr at the log file, unless that is `-`, and logs there.
pub fn start(path: &Path) {
    static LOGGER: Logger = Logger(Mutex::new(BTreeMap::new()));
    log::set_logger(&LOGGER).ok();
    log::set_max_level(log::LevelFilter::Info);
    if path != Path::new("-")
        && let Err(error) = open(path).and_then(|file| Ok(nix::unistd::dup2_stderr(file)?))
    {
        log::warn!("{}: {error}; logging to stderr", path.display());
    }
}

/// The directory usually belongs to the pcp user, so a file or link found there is never written.
fn open(path: &Path) -> io::Result<File> {
    if path.starts_with("/dev") && !path.starts_with("/dev/shm") {
        return OpenOptions::new().append(true).open(path);
    }
    if fs::symlink_metadata(path).is_ok_and(|status| !status.is_dir()) {
        fs::rename(path, path.with_added_extension("prev"))?;
    }
    OpenOptions::new().append(true).create_new(true).mode(0o644).open(path)
}
