//! How a fetch gets fresh readings of the jobs' cgroups without reading a file itself.
//!
//! The kernel may keep a reader of a cgroup waiting, so a fetch asks the meter's thread and gives
//! up at a deadline. A job that was not read by then has no value. An older CPU time would be
//! wrong, since clients divide its growth by the time between their fetches.

use std::sync::Arc;
use std::time::Instant;

use parking_lot::{Condvar, Mutex, MutexGuard};
use rustc_hash::FxHashMap;

use super::files::CgroupUsage;
use crate::source::jobs::claims::JobId;

pub type Usages = FxHashMap<JobId, CgroupUsage>;

#[derive(Clone, Copy, Default, PartialEq)]
enum Stage {
    #[default]
    Idle,
    /// A fetch is waiting for readings.
    Awaited,
    /// The fetch has given up, and the thread has not yet noticed.
    Overdue,
}

#[derive(Default)]
struct Request {
    stage: Stage,
    /// The serial of the latest fetch that has asked.
    serial: u64,
    /// The readings that came in time for that fetch.
    usages: Arc<Usages>,
}

#[derive(Default)]
pub struct UsageRequests {
    request: Mutex<Request>,
    answered: Condvar,
}

impl UsageRequests {
    /// Gives the readings taken between a fetch's first call and the deadline of that call, so all
    /// the metrics of one fetch see the same. `wake` wakes the thread, and says if there is one.
    ///
    /// While the thread is still busy with an overdue request, later fetches get nothing at once.
    pub fn ask(&self, serial: u64, deadline: Instant, wake: impl FnOnce() -> bool) -> Arc<Usages> {
        let mut request = self.request.lock();
        if request.serial != serial {
            request.serial = serial;
            request.usages = Arc::default();
            if request.stage == Stage::Idle && wake() {
                request.stage = Stage::Awaited;
                let is_awaited = |request: &mut Request| request.stage == Stage::Awaited;
                self.answered.wait_while_until(&mut request, is_awaited, deadline);
                if is_awaited(&mut request) {
                    request.stage = Stage::Overdue;
                }
            }
        }
        request.usages.clone()
    }

    /// Whether a fetch has asked, and [`Self::answer`] has not been called since.
    pub fn is_open(&self) -> bool {
        self.request.lock().stage != Stage::Idle
    }

    /// Takes readings one by one for as long as a fetch waits. Only one thread at a time may call it.
    pub fn answer(&self, mut readings: impl Iterator<Item = (JobId, CgroupUsage)>) {
        let mut request = self.request.lock();
        while request.stage == Stage::Awaited {
            let reading = MutexGuard::unlocked(&mut request, || readings.next());
            let Some((id, usage)) = reading else { break };
            if request.stage == Stage::Awaited {
                Arc::make_mut(&mut request.usages).insert(id, usage);
            }
        }
        request.stage = Stage::Idle;
        self.answered.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use std::thread;
    use std::time::Duration;

    use super::*;

    fn jobs_in(usages: &Usages) -> Vec<JobId> {
        let mut jobs = Vec::from_iter(usages.keys().copied());
        jobs.sort();
        jobs
    }

    fn far_off() -> Instant {
        Instant::now() + Duration::from_secs(60)
    }

    /// Makes a fetch whose request is answered by another thread with these readings.
    fn fetch(
        requests: &UsageRequests,
        serial: u64,
        jobs: impl Iterator<Item = JobId> + Send,
    ) -> Vec<JobId> {
        thread::scope(|scope| {
            let wake = || {
                scope.spawn(|| requests.answer(jobs.map(|id| (id, CgroupUsage::default()))));
                true
            };
            jobs_in(&requests.ask(serial, far_off(), wake))
        })
    }

    #[test]
    fn each_fetch_gets_readings_of_its_own_once() {
        let requests = UsageRequests::default();
        assert_eq!(fetch(&requests, 1, 1..=3), [1, 2, 3]);
        assert_eq!(fetch(&requests, 1, 4..=5), [1, 2, 3]);
        assert_eq!(fetch(&requests, 2, 4..=5), [4, 5]);
        assert!(requests.ask(3, far_off(), || false).is_empty());
    }

    #[test]
    fn a_fetch_keeps_what_came_before_it_gave_up_and_nothing_later() {
        let requests = UsageRequests::default();
        requests.request.lock().serial = 1;
        requests.request.lock().stage = Stage::Awaited;
        let mut jobs_read = 0;
        let readings = (1..=5).map(|id| {
            jobs_read += 1;
            if id == 3 {
                requests.request.lock().stage = Stage::Overdue;
            }
            (id, CgroupUsage::default())
        });
        requests.answer(readings);
        assert_eq!(jobs_read, 3);
        assert_eq!(jobs_in(&requests.ask(1, far_off(), || unreachable!())), [1, 2]);
    }

    #[test]
    fn a_thread_that_does_not_answer_is_waited_for_only_once() {
        let requests = UsageRequests::default();
        assert_eq!(fetch(&requests, 1, 1..=2), [1, 2]);
        assert!(requests.ask(2, Instant::now(), || true).is_empty());
        assert!(requests.ask(3, far_off(), || unreachable!()).is_empty());
        requests.answer(std::iter::from_fn(|| unreachable!()));
        assert_eq!(fetch(&requests, 4, 1..=2), [1, 2]);
    }
}
