//! The thread that reads the jobs' cgroups, when they are due and when a fetch asks.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollTimeout};
use parking_lot::Mutex;

use super::exits::ProcessExits;
use super::files::CgroupUsage;
use super::metered::{CgroupHistory, MeteredCgroup};
use super::requests::{UsageRequests, Usages};
use super::total::UsageTotal;
use crate::os::rate_limit::RateLimit;
use crate::os::sysroot::Sysroot;
use crate::os::waker::Waker;
use crate::source::jobs::claims::JobId;
use crate::source::jobs::discovery::job::TrackedJob;
use crate::source::{Fetch, Inbox, Worker};

/// So many of the latest jobs have timed readings even while they are idle.
const RECENT_JOBS: usize = 32;
/// The thread is busy for a twentieth of the time at most, besides what clients ask for.
const DUTY: u32 = 20;
/// The most that one round of readings counts against [`DUTY`]. If a round seems to take longer,
/// the thread was not running for most of it.
const LONGEST_ROUND: Duration = Duration::from_millis(25);
/// The longest that a fetch waits for the jobs to be read. The trait `Source` promises it.
const FETCH_LIMIT: Duration = Duration::from_millis(50);

struct MeteredJob {
    /// What the job used in the cgroups that it has had before.
    earlier: UsageTotal,
    cgroup: Option<MeteredCgroup>,
    /// When the job was last read because a fetch had asked.
    fetched_at: Option<Instant>,
}

#[derive(Default)]
struct MeteredJobs {
    all: BTreeMap<JobId, MeteredJob>,
    /// The jobs that have a timed reading to come.
    timed: BTreeSet<JobId>,
}

impl MeteredJobs {
    fn read(&mut self, id: JobId, exits: Option<&ProcessExits>) -> CgroupUsage {
        let is_recent = self.all.range(id..).nth(RECENT_JOBS).is_none();
        self.timed.remove(&id);
        let Some(job) = self.all.get_mut(&id) else { return CgroupUsage::default() };
        let Some(cgroup) = &mut job.cgroup else { return job.earlier.usage };
        let usage = cgroup.read(id, is_recent, exits);
        self.timed.extend(cgroup.due().and(Some(id)));
        job.earlier.with(usage)
    }

    fn cgroup(&self, id: JobId) -> Option<&MeteredCgroup> {
        self.all.get(&id)?.cgroup.as_ref()
    }

    fn next_due(&self) -> Option<Instant> {
        self.timed.iter().filter_map(|&id| self.cgroup(id)?.due()).min()
    }
}

#[derive(Default)]
struct MeterState {
    /// This mutex is held while files are read, so no fetch takes it.
    jobs: Mutex<MeteredJobs>,
    requests: UsageRequests,
    /// The jobs whose last process has ended, of which cgroup v1 gives no event.
    emptied: Mutex<BTreeSet<JobId>>,
}

pub struct UsageMeter {
    sysroot: Sysroot,
    state: Arc<MeterState>,
    /// The thread, which runs only while there are jobs.
    thread: Mutex<Option<(Worker<()>, Arc<ProcessExits>)>>,
}

impl UsageMeter {
    pub fn new(sysroot: Sysroot) -> Self {
        Self { sysroot, state: Arc::default(), thread: Mutex::default() }
    }

    /// Reads a job, and follows it from now on. `earlier` gives what a new job has used in cgroups
    /// that have gone. If one has just gone, the result is the new figure for that. `history` is
    /// what an earlier agent saw of its present cgroup.
    ///
    /// `on_emptied` is woken when there is something for [`Self::take_emptied`].
    pub fn follow(
        &self,
        id: JobId,
        tracked: &TrackedJob,
        earlier: impl FnOnce() -> UsageTotal,
        history: Option<CgroupHistory>,
        on_emptied: &Waker,
    ) -> Option<UsageTotal> {
        let exits = self.start(on_emptied);
        let mut jobs = self.state.jobs.lock();
        let next_due = jobs.next_due();
        let new = || MeteredJob { earlier: earlier(), cgroup: None, fetched_at: None };
        let job = jobs.all.entry(id).or_insert_with(new);
        let appeared = tracked.has_cgroup().then_some(tracked.cgroup_appeared);
        let gone = job.cgroup.take_if(|cgroup| Some(cgroup.appeared) != appeared);
        let total = gone.map(|gone| {
            job.earlier.add(&gone.total(Instant::now()));
            job.earlier
        });
        if let Some(appeared) = appeared {
            let cgroup = job.cgroup.get_or_insert_with(|| MeteredCgroup::new(appeared));
            cgroup.locate(&tracked.cgroups, &self.sysroot);
            history.into_iter().for_each(|history| cgroup.resume(history));
        }
        jobs.read(id, exits.as_deref());
        let due = jobs.cgroup(id).and_then(MeteredCgroup::due);
        drop(jobs);
        if due.is_some_and(|due| next_due.is_none_or(|next| due < next)) {
            self.wake();
        }
        total
    }

    pub fn take_emptied(&self) -> BTreeSet<JobId> {
        std::mem::take(&mut self.state.emptied.lock())
    }

    /// What a job has used in its earlier cgroups, and in its present one until the last reading.
    pub fn totals(&self, id: JobId) -> (UsageTotal, Option<UsageTotal>) {
        let jobs = self.state.jobs.lock();
        let earlier = jobs.all.get(&id).map(|job| job.earlier).unwrap_or_default();
        (earlier, jobs.cgroup(id).map(|cgroup| cgroup.total(Instant::now())))
    }

    /// What the next agent has to be told of a job's cgroup.
    pub fn history(&self, id: JobId) -> CgroupHistory {
        self.state.jobs.lock().cgroup(id).map(MeteredCgroup::history).unwrap_or_default()
    }

    pub fn read_now(&self, id: JobId) {
        self.state.jobs.lock().read(id, None);
    }

    /// Stops following a job.
    pub fn forget(&self, id: JobId) {
        let mut jobs = self.state.jobs.lock();
        jobs.all.remove(&id);
        jobs.timed.remove(&id);
        if jobs.all.is_empty() {
            *self.thread.lock() = None;
        }
    }

    /// Starts the thread unless it is running. If it cannot be started, the next call tries again.
    fn start(&self, on_emptied: &Waker) -> Option<Arc<ProcessExits>> {
        if let Some((_, exits)) = &*self.thread.lock() {
            return Some(exits.clone());
        }
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).ok()?;
        let exits = Arc::new(ProcessExits { epoll, sysroot: self.sysroot.clone() });
        let (state, theirs, waker) = (self.state.clone(), exits.clone(), on_emptied.clone());
        let run = move |inbox| state.run(&inbox, &theirs, &waker);
        *self.thread.lock() = Some((Worker::spawn("job-usage", (), run).ok()?, exits.clone()));
        Some(exits)
    }

    /// Wakes the thread, and says whether there is one.
    fn wake(&self) -> bool {
        self.thread.lock().as_ref().map(|(worker, _)| worker.wake()).is_some()
    }

    /// The usage of each job that could be read within [`FETCH_LIMIT`] of the fetch's first call.
    pub fn read_for(&self, fetch: &Fetch) -> Arc<Usages> {
        self.state.requests.ask(fetch.serial, Instant::now() + FETCH_LIMIT, || self.wake())
    }
}

impl MeterState {
    fn run(&self, inbox: &Inbox<()>, exits: &ProcessExits, on_emptied: &Waker) {
        let mut rounds = RateLimit::new(Duration::from_secs(1));
        while inbox.settings().is_some() {
            self.answer(exits);
            let start = Instant::now();
            let mut due = self.read_due(exits, on_emptied, start);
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
    fn read_due(&self, exits: &ProcessExits, on_emptied: &Waker, now: Instant) -> Option<Instant> {
        let mut jobs = self.jobs.lock();
        let mut events = [EpollEvent::empty(); 64];
        let count = exits.epoll.wait(&mut events, EpollTimeout::ZERO).unwrap_or(0);
        for id in events[..count].iter().map(|event| event.data() as JobId) {
            jobs.read(id, Some(exits));
            if jobs.cgroup(id).is_some_and(|cgroup| !cgroup.has_process()) {
                self.emptied.lock().insert(id);
                on_emptied.wake();
            }
        }
        let is_due = |id: &JobId| jobs.cgroup(*id).is_some_and(|cgroup| cgroup.is_nearly_due(now));
        for id in Vec::from_iter(jobs.timed.iter().copied().filter(is_due)) {
            jobs.read(id, Some(exits));
        }
        jobs.next_due()
    }

    /// Reads the jobs for a fetch that is waiting. Those that the last fetch had no time for come
    /// first, so that none goes without a value for long when there are very many.
    fn answer(&self, exits: &ProcessExits) {
        if !self.requests.is_open() {
            return;
        }
        let mut jobs = self.jobs.lock();
        let mut queue = Vec::from_iter(jobs.all.iter().map(|(&id, job)| (job.fetched_at, id)));
        queue.sort_unstable();
        self.requests.answer(queue.into_iter().map(|(_, id)| {
            jobs.all.entry(id).and_modify(|job| job.fetched_at = Some(Instant::now()));
            (id, jobs.read(id, Some(exits)))
        }));
    }
}
