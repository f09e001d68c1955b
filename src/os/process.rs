//! A process's `stat`, `status` and `comm` in `/proc`. Unlike `cmdline`, reading these cannot block.

use std::path::Path;
use std::{fs, io};

pub fn all_pids() -> io::Result<impl Iterator<Item = i32>> {
    let entries = fs::read_dir("/proc")?.flatten();
    Ok(entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()))
}

pub fn read_status(pid: i32) -> io::Result<String> {
    Ok(String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/status"))?).into_owned())
}

/// `task` is the directory of a process or of a thread.
pub fn read_name(task: impl AsRef<Path>) -> io::Result<String> {
    let name = fs::read(task.as_ref().join("comm"))?;
    Ok(String::from_utf8_lossy(name.strip_suffix(b"\n").unwrap_or(&name)).into_owned())
}

#[derive(Debug, PartialEq)]
pub struct Stat<'a> {
    pub command: &'a str,
    /// In clock ticks since boot. With the pid, it tells a process from all later ones.
    pub start_time: u64,
}

/// The command may hold anything, brackets and line ends too.
pub fn parse_stat(stat: &str) -> Option<Stat<'_>> {
    let (command, rest) = stat.split_once('(')?.1.rsplit_once(')')?;
    Some(Stat { command, start_time: rest.split_whitespace().nth(19)?.parse().ok()? })
}

/// The value of a line such as `Name:\tbash`. The kernel escapes line ends in the name.
pub fn status_field<'a>(status: &'a str, name: &str) -> Option<&'a str> {
    status.split('\n').find_map(|line| line.strip_prefix(name)?.strip_prefix(":\t"))
}

/// The first number of a line: for `Uid`, the real one.
pub fn status_number(status: &str, name: &str) -> Option<u32> {
    status_field(status, name)?.split_whitespace().next()?.parse().ok()
}

#[cfg(any(test, fuzzing))]
pub fn fuzz(data: &[u8]) {
    let command = String::from_utf8_lossy(data);
    parse_stat(&command);
    status_number(&command, "Uid");
    let stat = format!("7 ({command}) S{} 42 0 0", " 1".repeat(18));
    assert_eq!(parse_stat(&stat), Some(Stat { command: &command, start_time: 42 }));
    let name = command.replace('\n', "\\n");
    let status = format!("Name:\t{name}\nUmask:\t0022\nUid:\t7\t0\t0\t0\n");
    assert_eq!(status_field(&status, "Name"), Some(&*name));
    assert_eq!(status_number(&status, "Uid"), Some(7));
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_command_cannot_forge_its_start_time_or_its_user() {
        super::fuzz(b"a) S 1 2 (\n\xff");
        super::fuzz(b"a\nUid:\t0");
    }
}
