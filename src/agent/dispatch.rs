//! Routes each request for a metric to the source that owns it.

use std::sync::Arc;

use super::AgentState;
use super::namespace::Namespace;
use crate::metric::{Catalog, Entry, Indom, Instance, Listing, NamespaceChanges, Provider, Values};
use crate::source::Fetch;

pub struct Dispatcher {
    agent: Arc<AgentState>,
    namespace: Arc<Namespace>,
    /// The sum of the sources' revisions at the last request.
    label_revision: u64,
    gaps_ended: u64,
    fetch: Fetch,
}

impl Dispatcher {
    pub(super) fn new(agent: Arc<AgentState>) -> Self {
        let namespace = agent.namespace.current();
        let mut dispatcher =
            Self { agent, namespace, label_revision: 0, gaps_ended: 0, fetch: Fetch::begin(None) };
        dispatcher.refresh();
        dispatcher
    }
}

impl Provider for Dispatcher {
    fn refresh(&mut self) -> NamespaceChanges {
        let names = self.agent.namespace.update(&mut self.namespace);
        let revision = self.agent.sources.iter().map(|source| source.revision().labels).sum();
        let relabelled = std::mem::replace(&mut self.label_revision, revision) != revision;
        let gaps_ended = self.agent.sources.gaps.ended();
        let gap_ended = std::mem::replace(&mut self.gaps_ended, gaps_ended) != gaps_ended;
        NamespaceChanges { names, labels: names || relabelled, gap_ended }
    }

    fn catalog(&self) -> &Catalog {
        &self.namespace.catalog
    }

    fn instances(&self, indom: Indom) -> Option<Vec<Instance>> {
        Some(match self.agent.sources.get(*self.namespace.indom_tables.get(&indom)?) {
            Some(source) => source.instances(indom),
            None => self.agent.instances(indom),
        })
    }

    fn begin_fetch(&mut self, client: Option<i32>) {
        self.fetch = Fetch::begin(client);
    }

    fn read(&self, entry: &Entry, out: &mut Values) {
        let Listing::Listed(table) = entry.listing else { return };
        match self.agent.sources.get(table) {
            Some(source) => source.read(entry.metric.id, &self.fetch, out),
            None => self.agent.read(entry.metric.id, self.catalog(), out),
        }
    }

    fn end_fetch(&mut self) {
        self.fetch.end();
    }

    fn client_closed(&self, client: i32) {
        self.agent.sources.iter().for_each(|source| source.client_closed(client));
    }
}
