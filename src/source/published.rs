//! What a worker publishes for fetches to copy: readings, health, and how long both hold.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;

use super::snapshot::Snapshot;
use super::{Context, Fetch, Health, State};
use crate::metric::{Indom, Instance, MetricId, Values};

#[derive(Clone, Default)]
pub struct Publication {
    pub snapshot: Snapshot,
    pub health: Health,
    /// If nothing more has been published by then, the worker is stuck. `None` while it is idle.
    pub fresh_until: Option<Instant>,
}

impl Publication {
    pub fn is_stale(&self, now: Instant) -> bool {
        self.fresh_until.is_some_and(|limit| now >= limit)
    }
}

/// The publications that one fetch has read from, each under the address of its [`Published`].
#[derive(Default)]
pub(super) struct SeenPublications(RefCell<Vec<(usize, Arc<Publication>)>>);

impl SeenPublications {
    pub(super) fn clear(&mut self) {
        self.0.get_mut().clear();
    }
}

/// A fetch reads one metric at a time, and the worker may publish in between. A total and the time
/// that it is divided by must be of one moment, so a fetch keeps the publication that it first saw.
#[derive(Clone)]
pub struct Published {
    publication: Arc<Mutex<Arc<Publication>>>,
    wake: Arc<dyn Fn() + Send + Sync>,
    stuck_reason: &'static str,
}

impl Published {
    /// `stuck_reason` is why the source is degraded while the publication is stale.
    pub fn new(context: &Context, stuck_reason: &'static str) -> Self {
        Self { publication: Arc::default(), wake: context.wake.clone(), stuck_reason }
    }

    /// Fetches wait for `edit`, so it does no I/O. The agent is told if the health has changed.
    /// The publication is edited in place, unless a fetch is reading it: then it is copied first.
    pub fn update<T>(&self, edit: impl FnOnce(&mut Publication) -> T) -> T {
        let mut publication = self.publication.lock();
        let (before, was_stale) =
            (publication.health.clone(), publication.is_stale(Instant::now()));
        let outcome = edit(Arc::make_mut(&mut publication));
        let has_changed =
            publication.health != before || was_stale && !publication.is_stale(Instant::now());
        drop(publication);
        if has_changed {
            (self.wake)();
        }
        outcome
    }

    /// Lets `look` see the publication as it was when this fetch first read from it.
    pub fn seen_by<T>(&self, fetch: &Fetch, look: impl FnOnce(&Publication) -> T) -> T {
        let address = Arc::as_ptr(&self.publication).addr();
        let mut seen = fetch.seen.0.borrow_mut();
        let index = seen.iter().position(|(other, _)| *other == address).unwrap_or_else(|| {
            seen.push((address, self.publication.lock().clone()));
            seen.len() - 1
        });
        look(&seen[index].1)
    }

    /// Each value has its own expiry, since time counters and totals outlast a stuck worker.
    pub fn read(&self, id: MetricId, fetch: &Fetch, out: &mut Values) {
        self.seen_by(fetch, |publication| publication.snapshot.read(id, fetch.now, out));
    }

    pub fn instances(&self, indom: Indom) -> Vec<Instance> {
        self.publication.lock().snapshot.instances(indom)
    }

    pub fn label_revision(&self) -> u64 {
        self.publication.lock().snapshot.label_revision()
    }

    pub fn health(&self) -> Health {
        let publication = self.publication.lock();
        match publication.is_stale(Instant::now()) {
            true => Health::new(State::Degraded, self.stuck_reason),
            false => publication.health.clone(),
        }
    }

    /// When the worker will count as stuck, unless it publishes first.
    pub fn fresh_until(&self) -> Option<Instant> {
        self.publication.lock().fresh_until
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const COUNT: MetricId = MetricId::new(16, 0);
    const TIME: MetricId = MetricId::new(16, 1);

    fn published(value: u64) -> Published {
        let published =
            Published { publication: Arc::default(), wake: Arc::new(|| {}), stuck_reason: "" };
        publish(&published, value);
        published
    }

    fn publish(published: &Published, value: u64) {
        published.update(|publication| {
            for id in [COUNT, TIME] {
                publication.snapshot.put(id, Values::SINGULAR, value, None);
            }
        });
    }

    fn read(published: &Published, id: MetricId, fetch: &Fetch) -> u64 {
        let mut values = Values::default();
        published.read(id, fetch, &mut values);
        values[0].1.as_u64().unwrap()
    }

    #[test]
    fn a_fetch_keeps_its_publication_while_the_worker_and_another_fetch_move_on() {
        let published = published(1);
        let first = Fetch::begin(Some(0));
        assert_eq!(read(&published, COUNT, &first), 1);
        publish(&published, 2);
        let second = Fetch::begin(None);
        assert_eq!(read(&published, COUNT, &second), 2);
        publish(&published, 3);
        assert_eq!([&first, &second].map(|fetch| read(&published, TIME, fetch)), [1, 2]);
    }

    #[test]
    fn a_fetch_keeps_the_publications_of_two_workers_apart() {
        let fetch = Fetch::begin(None);
        let workers = [published(1), published(2)];
        assert_eq!(workers.each_ref().map(|published| read(published, COUNT, &fetch)), [1, 2]);
    }

    #[test]
    fn nothing_is_copied_for_a_fetch_that_has_ended() {
        let published = published(1);
        let place = || published.update(std::ptr::from_mut);
        let before = place();
        let mut fetch = Fetch::begin(None);
        read(&published, COUNT, &fetch);
        fetch.end();
        assert_eq!(place(), before);
    }
}
