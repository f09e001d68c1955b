//! The kernel's table of locks, `/proc/locks`. flock(2) has no call to ask about a lock.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hasher};
use std::io::{self, BufRead, BufReader, Seek};
use std::path::Path;

use super::target::{Target, parse_lock};
use crate::lock::locks::LockSet;
use crate::lock::observation::Extent;

/// A page has at least 4,096 bytes, but ends early where the next lock and its waiters do not fit.
const SURELY_ONE_PAGE: usize = 2048;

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
        let mut read_once =
            || file.rewind().and_then(|()| read_locks(BufReader::new(&*file), targets));
        let answer = if self.hides_inherited {
            read_once().map(|reading| (reading.locks, Extent::Restricted))
        } else {
            read_checked(read_once)
        };
        answer.unwrap_or_else(|_| (LockSet::default(), Extent::Failed))
    }
}

#[derive(Default)]
struct Reading {
    locks: LockSet,
    /// The length and the hash of all the lines, those of other files too.
    length: usize,
    hash: u64,
}

/// The kernel finds each page's first lock by its position. If earlier locks end between two pages,
/// as many are left out. So a long table is whole only if a second reading gives the same text.
fn read_checked(mut read: impl FnMut() -> io::Result<Reading>) -> io::Result<(LockSet, Extent)> {
    let first = read()?;
    if first.length <= SURELY_ONE_PAGE {
        return Ok((first.locks, Extent::Whole));
    }
    let second = read()?;
    Ok((second.locks, if second.hash == first.hash { Extent::Whole } else { Extent::Restricted }))
}

fn read_locks(mut table: impl BufRead, targets: &[Target]) -> io::Result<Reading> {
    let (mut reading, mut hasher) = (Reading::default(), DefaultHasher::new());
    let mut line = String::new();
    while table.read_line(&mut line)? > 0 {
        if let Some(lock) = parse_lock(&line, targets) {
            reading.locks.add(lock);
        }
        reading.length += line.len();
        hasher.write(line.as_bytes());
        line.clear();
    }
    Ok(Reading { hash: hasher.finish(), ..reading })
}

/// Reads a table in which the lockfile has the inode 7, and the agent file 8.
#[cfg(any(test, fuzzing))]
fn parse(table: &[u8]) -> LockSet {
    use crate::lock::protocol::{FileRole, Inode};

    let targets = [(FileRole::Lockfile, 7), (FileRole::AgentFile, 8)].map(|(role, number)| {
        let keys = vec![format!("fe:00:{number}")];
        Target { role, inode: Inode { device: 0, number }, name: "".into(), keys }
    });
    read_locks(table, &targets).unwrap_or_default().locks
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

    #[test]
    fn a_table_of_several_pages_is_whole_only_if_it_stands_still() {
        let extent = |lengths: &[usize]| {
            let mut tables = lengths.iter().map(|&locks| {
                io::Cursor::new("1: POSIX  ADVISORY  READ 10 fe:00:9 1 1\n".repeat(locks))
            });
            read_checked(|| read_locks(tables.next().unwrap(), &[])).unwrap().1
        };
        assert_eq!(extent(&[20]), Extent::Whole);
        assert_eq!(extent(&[200, 200]), Extent::Whole);
        assert_eq!(extent(&[200, 199]), Extent::Restricted);
    }
}
