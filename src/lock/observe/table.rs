//! The kernel's table of locks, `/proc/locks`. flock(2) has no call to ask about a lock.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Seek};
use std::path::Path;

use super::target::{Target, parse_lock};
use crate::lock::locks::LockSet;
use crate::lock::observation::Extent;

/// The table is kept open, so that running out of descriptors does not hide a lock.
pub struct LockTable {
    file: io::Result<File>,
    /// Outside the first PID namespace, the table leaves out a flock whose taker has ended, as
    /// `flock -s 9` has in a script that goes on holding the descriptor.
    hides_inherited: bool,
}

impl LockTable {
    pub fn open() -> Self {
        const FIRST_NAMESPACE: &str = "pid:[4026531836]";
        let namespace = fs::read_link("/proc/self/ns/pid");
        let hides_inherited = namespace.is_ok_and(|name| name != Path::new(FIRST_NAMESPACE));
        Self { file: File::open("/proc/locks"), hides_inherited }
    }

    /// Why the table could not be opened, if it could not.
    pub fn error(&self) -> Option<&io::Error> {
        self.file.as_ref().err()
    }

    /// Takes milliseconds, because the kernel waits for an RCU grace period, and then grows with
    /// the square of all the locks on the machine, because each page walks their list anew.
    pub fn read(&mut self, targets: &[Target]) -> (LockSet, Extent) {
        let Ok(file) = &mut self.file else { return (LockSet::default(), Extent::Restricted) };
        match file.rewind().and_then(|()| read_locks(BufReader::new(file), targets)) {
            Ok(locks) if self.hides_inherited => (locks, Extent::Restricted),
            Ok(locks) => (locks, Extent::Whole),
            Err(_) => (LockSet::default(), Extent::Failed),
        }
    }
}

fn read_locks(mut table: impl BufRead, targets: &[Target]) -> io::Result<LockSet> {
    let mut locks = LockSet::default();
    let mut line = String::new();
    while table.read_line(&mut line)? > 0 {
        if let Some(lock) = parse_lock(&line, targets) {
            locks.add(lock);
        }
        line.clear();
    }
    Ok(locks)
}

/// Reads a table in which the lockfile has the inode 7, and the agent file 8.
#[cfg(any(test, fuzzing))]
fn parse(table: &[u8]) -> LockSet {
    use crate::lock::protocol::{FileRole, Inode};

    let targets = [(FileRole::Lockfile, 7), (FileRole::AgentFile, 8)].map(|(role, number)| {
        let keys = vec![format!("fe:00:{number}")];
        Target { role, inode: Inode { device: 0, number }, name: "".into(), keys }
    });
    read_locks(table, &targets).unwrap_or_default()
}

#[cfg(fuzzing)]
pub fn fuzz(data: &[u8]) {
    assert!(parse(data).iter().all(|lock| lock.pid >= 0 && lock.resources.any()));
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::lock::locks::LockKind::{Flock, Ofd, Posix, Ticket};

    #[test]
    fn reads_only_granted_locks_that_mean_something() {
        let locks = parse(
            b"1: POSIX  ADVISORY  READ 10 fe:00:7 1 1\n\
              2: OFDLCK ADVISORY  READ -1 fe:00:7 2 EOF\n\
              3: POSIX  ADVISORY  READ 11 fe:00:7 3 EOF\n\
              4: OFDLCK ADVISORY  WRITE -1 fe:00:8 1 3\n\
              4: -> POSIX  ADVISORY  READ 12 fe:00:8 1 1\n\
              5: POSIX  ADVISORY  READ 13 fe:00:8 0 0\n\
              6: FLOCK  ADVISORY  READ 14 fe:00:8 0 EOF\n\
              7: FLOCK  ADVISORY  READ 15 fe:00:77 0 EOF\n\
              8: FLOCK  ADVISORY  WRITE 16 fe:00:7 0 EOF\n\
              9: POSIX  ADVISORY  READ 17 fe:00:7 4294967298 4294967298\n",
        );
        let locks: Vec<_> = locks.iter().map(|l| (l.pid, l.kind, l.resources.name())).collect();
        let expected =
            [(10, Posix, "cpu"), (17, Ticket, "gpu"), (0, Ofd, "gpu"), (16, Flock, "cpu,gpu")];
        assert_eq!(locks, expected);
    }
}
