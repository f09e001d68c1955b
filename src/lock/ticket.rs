//! How `hwperf lock` makes sure that its hold is recorded.
//!
//! `F_OFD_GETLK` shows only one of the locks on a byte, so beside another holder a short hold
//! would pass unseen. `hwperf lock` therefore also read-locks a byte of its own, far out in the
//! lockfile: its ticket. The agent answers by write-locking the same byte of the agent file.

use std::fs::File;
use std::ops::Range;
use std::time::{Duration, Instant};

use super::protocol::{ALIVE_BYTE, FIRST_TICKET_BYTE, Resources};
use super::sys;
use crate::os::backoff::Backoff;
use crate::os::clock;

const TICKET_BYTES: Range<u64> = FIRST_TICKET_BYTE..sys::END;
/// The kernel walks all of a file's locks to find each ticket, so a search stops at this many.
const MAX_TICKETS: usize = 256;
/// An agent that has stopped must not hold up a command for which the counters are already free.
const LONGEST_WAIT: Duration = Duration::from_secs(1);
const PAUSES: Backoff = Backoff::new(Duration::from_micros(50), Duration::from_millis(5));

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket {
    byte: u64,
}

impl Ticket {
    pub fn new(serial: u64, resources: Resources) -> Self {
        Self { byte: FIRST_TICKET_BYTE + ((serial % (1 << 56)) << 2 | resources.bits()) }
    }

    /// The clock makes the ticket unique, which a pid would not among containers.
    pub fn take(lockfile: &File, resources: Resources) -> Option<Self> {
        let ticket = Self::new(clock::monotonic().as_nanos() as u64, resources);
        sys::try_read_lock(lockfile, ticket.byte).ok().map(|()| ticket)
    }

    pub fn at(bytes: &Range<u64>) -> Option<Self> {
        let ticket = Self { byte: bytes.start };
        let is_one_byte = bytes.end.checked_sub(bytes.start) == Some(1);
        (TICKET_BYTES.contains(&bytes.start) && is_one_byte && ticket.resources().any())
            .then_some(ticket)
    }

    pub fn resources(self) -> Resources {
        Resources::from_bits(self.byte)
    }

    pub fn wait_for_answer(self, agent_file: &File) {
        let (start, mut pauses) = (Instant::now(), PAUSES);
        while sys::conflict(agent_file, sys::one(self.byte)).is_none()
            && sys::is_write_locked(agent_file, ALIVE_BYTE)
            && start.elapsed() < LONGEST_WAIT
        {
            std::thread::sleep(pauses.next_wait());
        }
    }
}

/// The tickets on one lockfile.
#[derive(Clone, Default, PartialEq)]
pub struct Tickets {
    /// The tickets in the order of their bytes, each with the pid of its process.
    pub found: Vec<(Ticket, i32)>,
    /// False if other locks, or the limit, may hide some.
    pub is_complete: bool,
}

impl Tickets {
    /// Each lock that the kernel reports splits the bytes that are still to be searched.
    pub fn search(lockfile: &File) -> Self {
        let mut tickets = Self { found: Vec::new(), is_complete: true };
        let mut unsearched = vec![TICKET_BYTES];
        while let Some(bytes) = unsearched.pop() {
            let Some(lock) = sys::conflict(lockfile, bytes.clone()) else { continue };
            let ticket = Ticket::at(&lock.bytes).filter(|_| tickets.found.len() < MAX_TICKETS);
            let Some(ticket) = ticket else {
                tickets.is_complete = false;
                break;
            };
            tickets.found.push((ticket, lock.pid));
            let sides = [bytes.start..lock.bytes.start, lock.bytes.end..bytes.end];
            unsearched.extend(sides.into_iter().filter(|side| !side.is_empty()));
        }
        tickets.found.sort();
        tickets
    }

    /// Answers these tickets. If some may be hidden it answers every possible one, so that nobody
    /// is kept waiting.
    pub fn answer(&self, agent_file: &File) {
        sys::unlock(agent_file, TICKET_BYTES).ok();
        if !self.is_complete && sys::try_write_lock(agent_file, TICKET_BYTES).is_ok() {
            return;
        }
        for (ticket, _) in &self.found {
            sys::try_write_lock(agent_file, sys::one(ticket.byte)).ok();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_ticket_is_found_unless_another_lock_hides_it() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let (user, agent) = (file.reopen().unwrap(), file.reopen().unwrap());
        let resources = [1, 3, 2, 3, 3].map(Resources::from_bits);
        let taken = resources.map(|resources| Ticket::take(&user, resources).unwrap());
        let tickets = Tickets::search(&agent);
        assert_eq!(tickets.found, taken.map(|ticket| (ticket, std::process::id() as i32)));
        assert!(tickets.is_complete);
        assert_eq!(taken.map(Ticket::resources), resources);

        sys::try_write_lock(&user, FIRST_TICKET_BYTE..FIRST_TICKET_BYTE + 9).unwrap();
        assert!(!Tickets::search(&agent).is_complete);
    }
}
