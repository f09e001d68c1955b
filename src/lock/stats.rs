//! What the watcher tells the rest of the agent.

use std::fs::File;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::files::agent_file::{HolderStatus, LockStatus, WatchedLockfile};
use super::protocol::{Resource, Resources};
use super::record::holder::Holder;
use super::record::users::UserRecord;
use super::settings::LockPolicy;
use crate::os::stopwatch::Stopwatch;

#[derive(Default)]
pub struct LockStats {
    /// The number of hand-overs of each resource.
    counts: [u64; 2],
    /// The time for which each resource has been handed over.
    released: [Stopwatch; 2],
    revocations: [u64; 2],
    pub holders: Vec<Holder>,
    pub users: Vec<UserRecord>,
    /// The policy in effect.
    pub policy: Arc<LockPolicy>,
    /// Why this agent may not count, if another one answers for a lockfile.
    pub other_agent: Option<String>,
    /// Rises whenever the agent file has been opened, which tells `hwperf status` that we work.
    pub answers: u64,
    /// What keeps the lock from working as it should, or empty.
    pub problem: String,
    /// The lockfiles whose holders count, for the next agent.
    pub(super) watched: Vec<WatchedLockfile>,
    /// The main agent file, which `hwperf status` reads.
    pub status_file: Option<Arc<File>>,
}

impl LockStats {
    pub fn held(&self) -> Resources {
        let [cpu, gpu] = self.released.each_ref().map(Stopwatch::is_running);
        Resources { cpu, gpu }
    }

    pub fn count(&self, resource: Resource) -> u64 {
        self.counts[resource as usize]
    }

    pub fn time(&self, resource: Resource) -> Duration {
        self.released[resource as usize].total(Instant::now())
    }

    pub fn ended_time(&self, resource: Resource) -> Duration {
        self.released[resource as usize].ended()
    }

    pub fn revocations(&self, resource: Resource) -> u64 {
        self.revocations[resource as usize]
    }

    /// The length of the hand-over under way, which an earlier agent may have begun.
    pub fn duration(&self, resource: Resource) -> Option<Duration> {
        let now = Instant::now();
        let own = self.released[resource as usize].current(now)?;
        let holders = self.holders.iter().filter(|holder| holder.resources.has(resource));
        Some(holders.map(|holder| holder.age(now)).fold(own, Duration::max))
    }

    /// For how long a user has held the lock without a break.
    pub fn duration_of(&self, user: &UserRecord) -> Option<Duration> {
        let now = Instant::now();
        let own = user.time.current(now)?;
        let holders = self.holders.iter().filter(|holder| holder.uid() == user.uid);
        Some(holders.map(|holder| holder.age(now)).fold(own, Duration::max))
    }

    /// The lock's part of the agent's status.
    pub fn status(&self) -> LockStatus {
        let holder_status = |holder: &Holder| {
            HolderStatus::new(holder.process.as_deref(), holder.resources).since(holder.began)
        };
        let paths = self.policy.paths.iter();
        LockStatus {
            held: self.held(),
            holders: self.holders.iter().map(holder_status).collect(),
            lockfiles: paths.map(|path| path.to_string_lossy().into_owned()).collect(),
            watched: self.watched.clone(),
            lock_group: self.policy.group().map(|group| group.name.clone()),
            max_hold_seconds: self.policy.max_hold.map(|limit| limit.as_secs_f64()),
            answers: self.answers,
            moved_to: None,
        }
    }

    pub(super) fn count_revocation(&mut self, resources: Resources) {
        resources.iter().for_each(|resource| self.revocations[resource as usize] += 1);
    }

    pub(super) fn begin(&mut self, resource: Resource) {
        self.counts[resource as usize] += 1;
        self.released[resource as usize].start(Instant::now());
    }

    /// Returns how long the hand-over lasted, if there was one.
    pub(super) fn end(&mut self, resource: Resource) -> Option<Duration> {
        self.released[resource as usize].stop(Instant::now())
    }
}
