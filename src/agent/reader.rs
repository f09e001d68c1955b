//! Routes each request for a metric to the source that owns it.

use std::time::UNIX_EPOCH;

use rustc_hash::FxHashMap;

use super::names::Names;
use super::sources::FIXED_TABLES;
use super::vitals::{self, Vitals};
use crate::metric::{Catalog, Entry, Indom, Instance, Standing, Values};
use crate::pcp::{Changes, Provider};
use crate::source::{Fetch, Revision};

/// Every metric that does not depend on the config.
pub fn fixed_catalog() -> Catalog {
    Catalog::new(FIXED_TABLES.map(|table| table()).into_iter().chain([vitals::fixed_metrics()]))
}

/// The catalog's tables are the sources', in order, and then the vitals'.
pub struct Reader {
    vitals: Vitals,
    names: Names,
    catalog: Catalog,
    indom_tables: FxHashMap<Indom, usize>,
    revisions: Option<[Revision; 4]>,
    fetch: Fetch,
}

impl Reader {
    pub fn new(vitals: Vitals, names: Names) -> Self {
        let (catalog, indom_tables) = Default::default();
        let fetch = Fetch::begin(None);
        let mut reader = Self { vitals, names, catalog, indom_tables, revisions: None, fetch };
        reader.refresh();
        reader
    }

    fn rebuild(&mut self) {
        let tables = FIXED_TABLES.iter().zip(self.vitals.sources.all()).map(|(fixed, source)| {
            let mut metrics = fixed();
            metrics.extend(source.lock().dynamic_metrics());
            metrics
        });
        let catalog = Catalog::new(tables.chain([vitals::fixed_metrics()]));
        let earlier = std::mem::replace(&mut self.catalog, catalog).into_entries();
        let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        self.catalog.retire(earlier.chain(self.names.take_loaded()), now);
        self.names.note(&self.catalog);
        self.indom_tables.clear();
        for entry in self.catalog.entries() {
            if let (Some(indom), Standing::Listed(table)) = (entry.metric.indom, entry.standing) {
                // A later source may borrow an earlier one's domain.
                self.indom_tables.entry(indom).and_modify(|t| *t = table.min(*t)).or_insert(table);
            }
        }
        super::sys::release_free_memory();
    }
}

impl Provider for Reader {
    fn refresh(&mut self) -> Changes {
        let revisions = self.vitals.sources.all().map(|source| source.lock().revision());
        let before = self.revisions.replace(revisions);
        let differs =
            |part: fn(Revision) -> u64| before.map(|r| r.map(part)) != Some(revisions.map(part));
        let names = differs(|revision| revision.metrics);
        if names {
            self.rebuild();
        }
        Changes {
            names,
            labels: before.is_some() && (names || differs(|revision| revision.labels)),
        }
    }

    fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    fn instances(&self, indom: Indom) -> Option<Vec<Instance>> {
        Some(match self.vitals.sources.all().get(*self.indom_tables.get(&indom)?) {
            Some(source) => source.lock().instances(indom),
            None => self.vitals.instances(indom),
        })
    }

    fn begin_fetch(&mut self, client: Option<i32>) {
        self.fetch = Fetch::begin(client);
    }

    fn read(&self, entry: &Entry, out: &mut Values) {
        let Standing::Listed(table) = entry.standing else { return };
        match self.vitals.sources.all().get(table) {
            Some(source) => source.lock().read(entry.metric.id, &self.fetch, out),
            None => self.vitals.read(entry.metric.id, &self.catalog, out),
        }
    }

    fn client_closed(&self, client: i32) {
        self.vitals.sources.all().iter().for_each(|source| source.lock().client_closed(client));
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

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
}
