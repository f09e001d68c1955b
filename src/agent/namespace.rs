//! Builds the catalog on the housekeeping thread: with thousands of events that takes far longer
//! than a fetch, as does freeing the old one.

use std::sync::Arc;
use std::time::UNIX_EPOCH;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::metrics;
use super::retired::NamesFile;
use super::sources::{SOURCES, Sources};
use crate::metric::{Catalog, Indom, Listing};
use crate::os::waker::Waker;

/// Every metric that does not depend on the config.
pub fn fixed_catalog() -> Catalog {
    let tables = SOURCES.iter().map(|source| (source.fixed_metrics)());
    Catalog::new(tables.chain([metrics::fixed_metrics()]))
}

/// The catalog's tables are those of [`SOURCES`], and then the agent's own.
#[derive(Default)]
pub struct Namespace {
    pub catalog: Catalog,
    pub indom_tables: FxHashMap<Indom, usize>,
}

/// Passes each new namespace to pmcd's thread, and the old one back.
pub struct Exchange {
    current: Mutex<Arc<Namespace>>,
    unused: Mutex<Vec<Arc<Namespace>>>,
    housekeeping: Waker,
}

impl Exchange {
    pub fn new(housekeeping: Waker) -> Self {
        Self { current: Mutex::default(), unused: Mutex::default(), housekeeping }
    }

    pub fn current(&self) -> Arc<Namespace> {
        self.current.lock().clone()
    }

    /// Replaces `held` if it is out of date, and says whether it was.
    pub fn update(&self, held: &mut Arc<Namespace>) -> bool {
        let current = self.current.lock();
        let is_old = !Arc::ptr_eq(held, &current);
        if is_old {
            self.unused.lock().push(std::mem::replace(held, current.clone()));
            self.housekeeping.wake();
        }
        is_old
    }
}

pub struct NamespaceBuilder {
    pub names: NamesFile,
    /// The sum of the sources' revisions at the last build.
    revision: Option<u64>,
}

impl NamespaceBuilder {
    pub fn new(names: NamesFile) -> Self {
        Self { names, revision: None }
    }

    /// Publishes a new namespace if a source's metrics have changed. Says whether it freed memory.
    pub fn follow(&mut self, sources: &Sources, exchange: &Exchange) -> bool {
        let unused = std::mem::take(&mut *exchange.unused.lock());
        let revision = Some(sources.iter().map(|source| source.revision().metrics).sum());
        let has_changed = std::mem::replace(&mut self.revision, revision) != revision;
        if has_changed {
            let earlier = exchange.current();
            let namespace = Arc::new(self.build(sources, &earlier.catalog));
            *exchange.current.lock() = namespace;
        }
        has_changed || !unused.is_empty()
    }

    fn build(&mut self, sources: &Sources, earlier: &Catalog) -> Namespace {
        let tables = SOURCES.iter().zip(sources.iter()).map(|(row, source)| {
            let mut metrics = (row.fixed_metrics)();
            metrics.extend(source.dynamic_metrics());
            metrics
        });
        let mut catalog = Catalog::new(tables.chain([metrics::fixed_metrics()]));
        let earlier = earlier.entries().iter().chain(earlier.retired()).cloned();
        let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        catalog.retire(earlier.chain(self.names.take_loaded()), now);
        self.names.note(&catalog);
        let mut indom_tables = FxHashMap::default();
        for entry in catalog.entries() {
            if let (Some(indom), Listing::Listed(table)) = (entry.metric.indom, entry.listing) {
                // A later source may use an earlier one's domain.
                indom_tables.entry(indom).and_modify(|t| *t = table.min(*t)).or_insert(table);
            }
        }
        Namespace { catalog, indom_tables }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::metric::Entry;

    #[test]
    fn every_metric_has_an_id_a_name_and_help_of_its_own() {
        let catalog = fixed_catalog();
        let (mut ids, mut summaries) = (BTreeSet::new(), BTreeSet::new());
        for Entry { metric, .. } in catalog.entries() {
            let name = &metric.name;
            assert!(ids.insert(metric.id), "{name} shares its id");
            assert!(summaries.insert(&metric.summary), "{name} shares its one-line help");
            assert!(!metric.summary.is_empty() && !metric.help.is_empty(), "{name} lacks help");
            let prefix = format!("{name}.");
            let is_parent = catalog.entries().iter().any(|e| e.metric.name.starts_with(&prefix));
            assert!(!is_parent, "{name} is both a metric and a subtree");
        }
        assert!(catalog.entries().is_sorted_by(|a, b| a.metric.name < b.metric.name));
    }

    #[test]
    fn every_name_of_a_process_a_thread_or_a_job_is_marked_as_private() {
        let is_users_name = |name: &str| {
            let (family, leaf) = name.rsplit_once('.').unwrap();
            let is_users = |part| ["job", "proc", "thread", "holder"].contains(&part);
            ["name", "command", "comm"].contains(&leaf) && family.split('.').any(is_users)
        };
        for Entry { metric, .. } in fixed_catalog().entries() {
            assert_eq!(metric.private.is_some(), is_users_name(&metric.name), "{}", metric.name);
        }
    }
}
