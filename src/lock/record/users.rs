//! How often and for how long each user has held the lock.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::os::stopwatch::Stopwatch;

/// One user may command a range of uids. Beyond this many, the one who has been away longest goes.
const MAX_USERS: usize = 1024;
const LAST_ID: u32 = i32::MAX as u32;
/// How long after a hold the name service is still asked for the user's name.
const NAME_WAIT: Duration = Duration::from_secs(60);

#[derive(Clone, Debug)]
pub struct UserRecord {
    /// The uid, unless that is too large for an instance id.
    pub id: u32,
    /// `None` stands for all the holders that could not be named.
    pub uid: Option<u32>,
    pub name: Option<Arc<str>>,
    pub holds: u64,
    /// Runs while the user has any hold.
    pub time: Stopwatch,
    last_held: Instant,
}

#[derive(Default)]
pub struct UserRecords {
    pub list: Vec<UserRecord>,
}

impl UserRecords {
    /// Counts a hold, and says for how long the user had none before it.
    pub fn count(&mut self, uid: Option<u32>, now: Instant) -> Duration {
        let away = match self.list.iter().find(|record| record.uid == uid) {
            Some(record) if record.time.is_running() => Duration::ZERO,
            Some(record) => now - record.last_held,
            None => Duration::MAX,
        };
        self.record(uid, now).holds += 1;
        away
    }

    /// Starts a user's time as of `since`, unless it is running.
    pub fn start(&mut self, uid: Option<u32>, since: Instant, now: Instant) {
        let record = self.record(uid, now);
        // Time that an earlier hold has counted is not counted again.
        let is_first = record.time.ended().is_zero();
        record.time.start(if is_first { since } else { since.max(record.last_held) });
    }

    pub fn stop(&mut self, uid: Option<u32>, now: Instant) {
        let record = self.record(uid, now);
        record.time.stop(now);
        record.last_held = now;
    }

    fn record(&mut self, uid: Option<u32>, now: Instant) -> &mut UserRecord {
        if let Some(index) = self.list.iter().position(|record| record.uid == uid) {
            return &mut self.list[index];
        }
        if self.list.len() >= MAX_USERS {
            let idle = self.list.iter().filter(|record| !record.time.is_running());
            let gone = idle.min_by_key(|record| record.last_held).map(|record| record.id);
            self.list.retain(|record| Some(record.id) != gone);
        }
        let mut id = uid.map_or(LAST_ID, |uid| uid & LAST_ID);
        while self.list.iter().any(|record| record.id == id) {
            id = id.wrapping_sub(1) & LAST_ID;
        }
        let time = Stopwatch::default();
        self.list.push(UserRecord { id, uid, name: None, holds: 0, time, last_held: now });
        let last = self.list.len() - 1;
        &mut self.list[last]
    }

    pub fn learn_name(&mut self, uid: u32, name: Arc<str>) {
        if let Some(record) = self.list.iter_mut().find(|record| record.uid == Some(uid)) {
            record.name = Some(name);
        }
    }

    /// The users whose names are still worth asking the name service for.
    pub fn nameless(&self, now: Instant) -> Vec<u32> {
        let is_wanted = |record: &&UserRecord| {
            record.name.is_none()
                && (record.time.is_running() || now < record.last_held + NAME_WAIT)
        };
        self.list.iter().filter(is_wanted).filter_map(|record| record.uid).collect()
    }
}

/// Gives each user at least the time that the `served` records show `now`. A step ends a hold as of
/// its own start, and until its records are published, fetches see that hold's time running on.
pub fn keep_rising(records: &mut [UserRecord], served: &[UserRecord], now: Instant) {
    let served = BTreeMap::from_iter(served.iter().map(|user| (user.uid, user.time.total(now))));
    for record in records {
        if let Some(&least) = served.get(&record.uid) {
            record.time.raise_to(least, now);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_that_was_served_is_not_taken_back_when_the_end_of_its_hold_is_published() {
        let (start, user) = (Instant::now(), Some(1000));
        let at = |milliseconds| start + Duration::from_millis(milliseconds);
        let (mut records, mut served) = (UserRecords::default(), Vec::new());
        let mut publish = |records: &UserRecords, now| {
            let mut list = records.list.clone();
            keep_rising(&mut list, &served, now);
            served = list;
            served[0].time.total(now).as_millis()
        };
        records.start(user, at(0), at(0));
        assert_eq!(publish(&records, at(1)), 1);
        records.stop(user, at(100));
        assert_eq!(publish(&records, at(105)), 105);
        assert_eq!(publish(&records, at(150)), 105);
        // The excess does not add up over holds.
        records.start(user, at(200), at(200));
        assert_eq!(publish(&records, at(210)), 110);
    }
}
