//! One kernel event group: switched, read and closed as a whole.

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use nix::errno::Errno;

use super::super::event::Encoding;
use super::sys::{self, HEADER, Opener};
use super::tally::{Meter, Tally};

/// Carries one member's counts, and the group's times, to a tally.
pub struct Feed {
    pub member: u32,
    pub tally: u32,
    pub weight: f64,
    /// A tally's times are the mean of its feeds'.
    pub share: f64,
}

pub struct Group {
    /// The leader is first. Empty once the group is dead.
    members: Vec<OwnedFd>,
    counts: Vec<u64>,
    pub meter: Meter,
    pub feeds: Vec<Feed>,
    on: bool,
    /// When it was last read. `None` makes the next fetch read it.
    pub read_at: Option<Instant>,
    /// How long it has surely been on since the last reading. A cgroup's time follows no clock.
    expected: Option<Stopwatch>,
}

#[derive(Default)]
struct Stopwatch {
    elapsed: Duration,
    since: Option<Instant>,
}

impl Stopwatch {
    fn stop(&mut self) {
        self.elapsed += self.since.take().map_or(Duration::ZERO, |since| since.elapsed());
    }
}

impl Group {
    pub fn new(opener: &Opener, patience: Duration) -> Self {
        Self {
            members: Vec::new(),
            counts: Vec::new(),
            meter: Meter::new(patience.as_nanos() as u64),
            feeds: Vec::new(),
            on: false,
            read_at: None,
            expected: (!opener.is_for_cgroup()).then(Stopwatch::default),
        }
    }

    /// Adds all of `events` or none, and gives the position of the first.
    pub fn join(&mut self, opener: &Opener, cpu: u32, events: &[Encoding]) -> Result<usize, Errno> {
        let first = self.members.len();
        for &event in events {
            match opener.open(event, cpu, self.members.first()) {
                Ok(member) => self.members.push(member),
                Err(errno) => {
                    self.close_down_to(first);
                    return Err(errno);
                }
            }
        }
        self.counts.resize(self.members.len(), 0);
        Ok(first)
    }

    /// The leader goes last: members that outlive it would start to count on their own.
    fn close_down_to(&mut self, length: usize) {
        while self.members.len() > length {
            self.members.pop();
        }
    }

    fn die(&mut self) {
        self.close_down_to(0);
        self.on = false;
    }

    pub fn size(&self) -> usize {
        self.members.len()
    }

    pub fn is_alive(&self) -> bool {
        !self.members.is_empty()
    }

    pub fn is_on(&self) -> bool {
        self.on
    }

    /// The last raw reading of each member.
    pub fn counts(&self) -> &[u64] {
        &self.counts
    }

    pub fn switch(&mut self, on: bool) {
        let Some(leader) = self.members.first().filter(|_| self.on != on) else { return };
        if let Some(expected) = &mut self.expected {
            expected.stop();
        }
        if sys::switch(leader, on).is_err() {
            // Closing frees the counters just as well.
            return self.die();
        }
        self.on = on;
        if let Some(expected) = &mut self.expected {
            expected.since = on.then(Instant::now);
        }
    }

    /// Reads the group and adds what is new to `tallies`.
    pub fn read(&mut self, now: Instant, buffer: &mut Vec<u64>, tallies: &mut [Tally]) {
        self.read_at = Some(now);
        buffer.resize(HEADER + self.members.len(), 0);
        if !self.read_living(buffer) {
            return self.die();
        }
        let step = self.meter.advance(buffer[1], buffer[2]);
        let counts = &buffer[HEADER..];
        for feed in &self.feeds {
            let gained =
                counts[feed.member as usize].wrapping_sub(self.counts[feed.member as usize]);
            let tally = &mut tallies[feed.tally as usize];
            // A driver's count that steps back is not an enormous one.
            if gained.cast_signed() > 0 {
                tally.count.add(gained, feed.weight * step.scale);
            }
            tally.enabled.add(step.enabled, feed.share);
            tally.running.add(step.running, feed.share);
            tally.covered.add(step.covered, feed.share);
        }
        self.counts.copy_from_slice(counts);
    }

    /// Taking a CPU offline ends its events for good, and silently: the group falls apart and its
    /// time stands still. So a time that is short of the clock's is checked by a second reading.
    fn read_living(&mut self, words: &mut [u64]) -> bool {
        let Some(leader) = self.members.first() else { return false };
        let Some(expected) = &mut self.expected else { return sys::read(leader, words) };
        expected.stop();
        let least = std::mem::take(&mut expected.elapsed).as_nanos() as u64;
        let mut alive = sys::read(leader, words);
        let gained = words[1].saturating_sub(self.meter.enabled());
        // The two clocks may differ by the most that NTP slews.
        if alive && self.on && gained <= least - least / 1000 {
            let first = words[1];
            alive = sys::read(leader, words) && words[1] != first;
        }
        expected.since = self.on.then(Instant::now);
        alive
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.close_down_to(0);
    }
}
