//! Gives jobs their owners' login names, as the name service answers.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::discovery::tracker::{JobId, JobInfo, Tracker};
use crate::os::users::UserNames;
use crate::os::waker::Waker;

/// How often the names of users without a job are forgotten. Until then, even a job that is too
/// short for a look-up gets its owner's name.
const FORGETTING_INTERVAL: Duration = Duration::from_secs(600);

pub struct JobUserNames {
    names: UserNames,
    /// By uid, the jobs that have no name for it yet.
    nameless: BTreeMap<u32, BTreeSet<JobId>>,
    forgotten_at: Instant,
}

impl JobUserNames {
    pub fn new(on_answer: Waker) -> Self {
        let names = UserNames::new(on_answer);
        Self { names, nameless: BTreeMap::new(), forgotten_at: Instant::now() }
    }

    /// Names the owners of the jobs that have changed, and of those whose answer has come.
    pub fn give(&mut self, tracker: &mut Tracker) {
        let answered = self.nameless.extract_if(.., |&uid, _| self.names.get(uid).is_some());
        let ids = Vec::from_iter(answered.flat_map(|(_, ids)| ids).chain(tracker.changed()));
        for id in ids {
            let Some(job) = tracker.entries.get_mut(&id) else { continue };
            job.info.user = job.info.uid.and_then(|uid| self.names.get(uid));
            if let Some(uid) = job.info.uid.filter(|_| job.info.user.is_none()) {
                self.nameless.entry(uid).or_default().insert(id);
            }
            tracker.note_change(id);
        }
        if self.forgotten_at.elapsed() > FORGETTING_INTERVAL {
            self.forgotten_at = Instant::now();
            let uids = BTreeSet::from_iter(tracker.entries.values().filter_map(|job| job.info.uid));
            self.names.retain(|uid| uids.contains(&uid));
        }
    }

    /// Stops waiting for a job that has gone, and gives it the name if that is known by now.
    pub fn forget(&mut self, id: JobId, info: &mut JobInfo) {
        info.user = info.uid.and_then(|uid| self.names.get(uid));
        self.nameless.retain(|_, ids| {
            ids.remove(&id);
            !ids.is_empty()
        });
    }
}
