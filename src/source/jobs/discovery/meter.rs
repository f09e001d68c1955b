//! Reads each job's CPU time and memory often enough to have them when the job ends.
//!
//! A cgroup's files go with it, so they are read when one of its processes ends. The scheduler may
//! remove the cgroup first, so they are also read whenever the job's CPU time has grown by a
//! fiftieth.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use parking_lot::Mutex;
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use super::owner;
use super::requests::{UsageRequests, Usages};
use super::scan::JobCgroups;
use super::tracker::{JobId, Tracker};
use super::usage::{CgroupUsage, UsageFiles};
use crate::os::rate_limit::RateLimit;
use crate::os::sysroot::Sysroot;
use crate::source::{Fetch, Inbox, Worker};

/// How many times a busy job is read in the time that its CPU time would take to double.
const READINGS_PER_DOUBLING: f64 = 50.0;
const SHORTEST_INTERVAL: Duration = Duration::from_millis(20);
/// An idle job is read ten times in its age, but no more often than this.
const SHORTEST_IDLE_INTERVAL: Duration = Duration::from_millis(200);
/// A job whose interval is this long gets no timed readings, since each scan reads it as often.
const LONGEST_INTERVAL: Duration = Duration::from_secs(10);
/// The thread is busy for a twentieth of the time at most, besides what clients ask for.
const DUTY: u32 = 20;
/// The most that one round of readings counts against [`DUTY`]. If a round seems to take longer,
/// the thread was not running for most of it.
const LONGEST_ROUND: Duration = Duration::from_millis(25);
/// The longest that a fetch waits for the jobs to be read. `Source` and docs/jobs.md promise it.
const FETCH_LIMIT: Duration = Duration::from_millis(50);

/// What is known of a job's usage when its cgroup has gone.
#[derive(Clone, Copy, Default)]
pub struct FinalUsage {
    pub usage: CgroupUsage,
    /// The time of the last reading, if the job still had a process then. What the job used after
    /// that is missing from `usage`.
    pub unread_since: Option<Instant>,
}

struct MeteredJob {
    cgroups: JobCgroups,
    files: UsageFiles,
    appeared: Instant,
    last: FinalUsage,
    read_at: Instant,
    interval: Duration,
    /// A pidfd for any one of the job's processes. When that process ends, the job is read and
    /// another is chosen.
    process: Option<OwnedFd>,
    /// When the job was last read because a fetch had asked.
    fetched_at: Option<Instant>,
}

#[derive(Default)]
struct MeterState {
    /// This mutex is held while files are read, so no fetch takes it.
    jobs: Mutex<BTreeMap<JobId, MeteredJob>>,
    requests: UsageRequests,
}

pub struct UsageMeter {
    sysroot: Sysroot,
    state: Arc<MeterState>,
    /// The thread, which runs only while there are jobs.
    thread: Mutex<Option<(Worker<()>, Arc<ProcessExits>)>>,
}

struct ProcessExits {
    epoll: Epoll,
    sysroot: Sysroot,
}

impl UsageMeter {
    pub fn new(sysroot: Sysroot) -> Self {
        Self { sysroot, state: Arc::default(), thread: Mutex::default() }
    }

    /// Reads the tracker's jobs, and follows them from now on.
    pub fn follow(&self, tracker: &Tracker) {
        let exits = if tracker.entries.is_empty() { None } else { self.start() };
        let mut jobs = self.state.jobs.lock();
        jobs.retain(|id, _| tracker.entries.contains_key(id) || tracker.ended.contains_key(id));
        for (&id, entry) in &tracker.entries {
            let job = jobs.entry(id).or_insert_with(|| MeteredJob::new(&entry.cgroups));
            job.cgroups.clone_from(&entry.cgroups);
            job.files.locate(&job.cgroups, &self.sysroot);
            job.read(id, exits.as_deref());
        }
        let is_due = jobs.values().any(|job| job.due().is_some());
        drop(jobs);
        match &mut *self.thread.lock() {
            thread if tracker.entries.is_empty() => *thread = None,
            Some((worker, _)) if is_due => worker.wake(),
            _ => {}
        }
    }

    /// Stops following a job that has ended.
    pub fn take(&self, id: JobId) -> FinalUsage {
        self.state.jobs.lock().remove(&id).map(|job| job.last).unwrap_or_default()
    }

    /// Starts the thread unless it is running. If it cannot be started, the next scan tries again.
    fn start(&self) -> Option<Arc<ProcessExits>> {
        if let Some((_, exits)) = &*self.thread.lock() {
            return Some(exits.clone());
        }
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).ok()?;
        let exits = Arc::new(ProcessExits { epoll, sysroot: self.sysroot.clone() });
        let (state, theirs) = (self.state.clone(), exits.clone());
        let worker =
            Worker::spawn("job-usage", (), move |inbox| state.run(&inbox, &theirs)).ok()?;
        *self.thread.lock() = Some((worker, exits.clone()));
        Some(exits)
    }

    /// The usage of each job that could be read within [`FETCH_LIMIT`] of the fetch's first call.
    pub fn read_for(&self, fetch: &Fetch) -> Arc<Usages> {
        let wake = || self.thread.lock().as_ref().map(|(worker, _)| worker.wake()).is_some();
        self.state.requests.ask(fetch.serial, Instant::now() + FETCH_LIMIT, wake)
    }
}

impl MeterState {
    fn run(&self, inbox: &Inbox<()>, exits: &ProcessExits) {
        let mut rounds = RateLimit::new(Duration::from_secs(1));
        while inbox.settings().is_some() {
            self.answer(exits);
            let start = Instant::now();
            let mut due = self.read_due(exits, start);
            rounds.spend(start, start.elapsed().min(LONGEST_ROUND) * DUTY);
            let ready_at = rounds.ready_at(start);
            let is_ready = ready_at == start;
            due = if is_ready { due } else { Some(ready_at) };
            inbox.wait(is_ready.then(|| exits.epoll.0.as_fd()), due);
        }
        // A fetch may have asked just as the last job went, and must not be left waiting.
        self.answer(exits);
    }

    /// Reads the jobs that are due or whose watched process has ended, and says when the next is
    /// due.
    fn read_due(&self, exits: &ProcessExits, now: Instant) -> Option<Instant> {
        let mut jobs = self.jobs.lock();
        let mut events = [EpollEvent::empty(); 64];
        let count = exits.epoll.wait(&mut events, EpollTimeout::ZERO).unwrap_or(0);
        for id in events[..count].iter().map(|event| event.data() as JobId) {
            jobs.get_mut(&id).map(|job| job.read(id, Some(exits)));
        }
        for (&id, job) in jobs.iter_mut() {
            // A job is read up to half an interval early, so that several share one wake-up.
            if job.due().is_some_and(|due| due <= now + job.interval / 2) {
                job.read(id, Some(exits));
            }
        }
        jobs.values().filter_map(MeteredJob::due).min()
    }

    /// Reads the jobs for a fetch that is waiting. Those that the last fetch had no time for come
    /// first, so that none goes without a value for long when there are very many.
    fn answer(&self, exits: &ProcessExits) {
        let mut jobs = self.jobs.lock();
        let mut queue = Vec::from_iter(jobs.iter_mut());
        queue.sort_by_key(|(_, job)| job.fetched_at);
        self.requests.answer(queue.into_iter().map(|(&id, job)| {
            job.fetched_at = Some(Instant::now());
            (id, job.read(id, Some(exits)))
        }));
    }
}

impl MeteredJob {
    fn new(cgroups: &JobCgroups) -> Self {
        let now = Instant::now();
        Self {
            cgroups: cgroups.clone(),
            files: UsageFiles::default(),
            appeared: now,
            last: FinalUsage::default(),
            read_at: now,
            interval: LONGEST_INTERVAL,
            process: None,
            fetched_at: None,
        }
    }

    fn due(&self) -> Option<Instant> {
        (self.interval < LONGEST_INTERVAL).then(|| self.read_at + self.interval)
    }

    /// Reads the job's cgroup. The result has only what could be read just now, while `self.last`
    /// also keeps what earlier readings found.
    fn read(&mut self, id: JobId, exits: Option<&ProcessExits>) -> CgroupUsage {
        let (usage, now) = (self.files.read(), Instant::now());
        self.process.take_if(|process| has_exited(process));
        let is_unreadable = usage.cpu_time.is_none() && usage.memory.is_none();
        if is_unreadable || self.cgroups.directories[0].is_replaced() {
            self.interval = LONGEST_INTERVAL;
            return CgroupUsage::default();
        }
        self.plan_next_reading(&usage, now);
        self.last.usage.update(&usage);
        let is_running =
            self.process.is_some() || exits.is_none_or(|exits| self.watch_process(id, exits));
        self.last.unread_since = is_running.then_some(now);
        CgroupUsage { memory_peak: usage.memory.and(self.last.usage.memory_peak), ..usage }
    }

    fn plan_next_reading(&mut self, usage: &CgroupUsage, now: Instant) {
        let passed = now - std::mem::replace(&mut self.read_at, now);
        let total = usage.cpu_time.unwrap_or_default();
        let grown = total.saturating_sub(self.last.usage.cpu_time.unwrap_or(total));
        // The kernel adds to a running job's time at its tick, so a short step shows no rate.
        if passed < SHORTEST_INTERVAL / 2 && self.due().is_some() {
            return;
        }
        let doubling = total.as_secs_f64() * passed.as_secs_f64() / grown.as_secs_f64();
        let busy = Duration::try_from_secs_f64(doubling / READINGS_PER_DOUBLING);
        let idle = ((now - self.appeared) / 10).max(SHORTEST_IDLE_INTERVAL);
        self.interval = busy.map_or(idle, |busy| busy.clamp(SHORTEST_INTERVAL, idle));
    }

    /// Watches for the end of one of the job's processes, and says whether it has any. Linux before
    /// 5.3 has no pidfds, so there the timed readings have to do.
    fn watch_process(&mut self, id: JobId, exits: &ProcessExits) -> bool {
        for process in owner::users_processes(&self.cgroups, &exits.sysroot) {
            let Some(pid) = process.pid.try_into().ok().and_then(Pid::from_raw) else { continue };
            match pidfd_open(pid, PidfdFlags::empty()) {
                Err(Errno::SRCH) => {}
                Ok(pidfd) if has_exited(&pidfd) => {}
                Err(_) => return true,
                Ok(pidfd) => {
                    let event = EpollEvent::new(EpollFlags::EPOLLIN, id.into());
                    self.process = exits.epoll.add(&pidfd, event).ok().map(|()| pidfd);
                    return true;
                }
            }
        }
        false
    }
}

/// A pidfd becomes readable when its process ends.
fn has_exited(pidfd: &OwnedFd) -> bool {
    poll(&mut [PollFd::new(pidfd.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO) == Ok(1)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The wait for the next reading of a job of this age, which has used so many seconds of CPU
    /// time by its last reading and by now, a second later.
    fn interval(age: u64, used_before: f64, used: f64) -> Duration {
        let usage = |seconds| CgroupUsage {
            cpu_time: Some(Duration::from_secs_f64(seconds)),
            ..CgroupUsage::default()
        };
        let mut job = MeteredJob::new(&JobCgroups { name: String::new(), directories: Vec::new() });
        let now = job.appeared + Duration::from_secs(age);
        job.read_at = now - Duration::from_secs(1);
        job.last.usage = usage(used_before);
        job.plan_next_reading(&usage(used), now);
        job.interval
    }

    #[test]
    fn a_job_is_read_before_much_of_its_cpu_time_or_its_age_can_be_missed() {
        assert_eq!(interval(1, 0.0, 0.0), SHORTEST_IDLE_INTERVAL);
        assert_eq!(interval(3, 0.0, 0.0), Duration::from_millis(300));
        assert_eq!(interval(3, 0.0, 0.5), SHORTEST_INTERVAL);
        assert_eq!(interval(100, 49.0, 50.0), Duration::from_secs(1));
        assert_eq!(interval(3, 49.0, 50.0), Duration::from_millis(300));
    }
}
