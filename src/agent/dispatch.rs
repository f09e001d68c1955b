//! Routes each request for a metric to the source that owns it, and withholds what the client may
//! not have.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::AgentState;
use super::namespace::Namespace;
use crate::metric::{
    Catalog, Entry, Indom, Instance, Listing, NamespaceChanges, PrivateName, Provider, Values,
};
use crate::os::process;
use crate::privacy;
use crate::source::Fetch;

pub struct Dispatcher {
    agent: Arc<AgentState>,
    namespace: Arc<Namespace>,
    /// The sum of the sources' revisions at the last request.
    label_revision: u64,
    gaps_ended: u64,
    fetch: Fetch,
    /// The connected clients of which pmcd has said anything.
    clients: FxHashMap<i32, Credentials>,
}

#[derive(Default)]
struct Credentials {
    uid: Option<u32>,
    /// pmproxy connects as its own user for any caller, so its uid says nothing of who is asking.
    /// A client whose name cannot be read may be pmproxy too.
    may_be_proxy: bool,
}

impl Dispatcher {
    pub(super) fn new(agent: Arc<AgentState>) -> Self {
        let namespace = agent.namespace.current();
        let (fetch, clients) = (Fetch::begin(None), FxHashMap::default());
        let mut dispatcher =
            Self { agent, namespace, label_revision: 0, gaps_ended: 0, fetch, clients };
        dispatcher.refresh();
        dispatcher
    }

    /// The user who is asking, if that is known.
    fn user_of(&self, client: i32) -> Option<u32> {
        self.clients.get(&client).filter(|credentials| !credentials.may_be_proxy)?.uid
    }

    fn may_serve(&self, name: PrivateName, client: i32) -> bool {
        privacy::may_serve(name, self.user_of(client).is_some())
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

    fn instances_for(&self, client: i32, indom: Indom) -> Option<Vec<Instance>> {
        let mut instances = self.instances(indom)?;
        if instances.iter().any(Instance::is_task) && !self.may_serve(PrivateName::Command, client)
        {
            instances.iter_mut().for_each(Instance::withhold_command);
        }
        Some(instances)
    }

    fn begin_fetch(&mut self, client: Option<i32>) {
        self.fetch = Fetch::begin(client);
        self.fetch.is_unprivileged = client.is_some_and(|client| self.user_of(client) != Some(0));
    }

    fn read(&self, entry: &Entry, out: &mut Values) {
        let Listing::Listed(table) = entry.listing else { return };
        match self.agent.sources.get(table) {
            Some(source) => source.read(entry.metric.id, &self.fetch, out),
            None => self.agent.read(entry.metric.id, self.catalog(), out),
        }
        if let (Some(name), Some(client)) = (entry.metric.private, self.fetch.client)
            && !out.is_empty()
            && !self.may_serve(name, client)
        {
            out.clear();
        }
    }

    fn end_fetch(&mut self) {
        self.fetch.end();
    }

    fn client_has_user(&mut self, client: i32, uid: u32) {
        self.clients.entry(client).or_default().uid = Some(uid);
    }

    fn client_has_pid(&mut self, client: i32, pid: u32) {
        let name = process::read_name(format!("/proc/{pid}"));
        self.clients.entry(client).or_default().may_be_proxy =
            !name.is_ok_and(|name| name != "pmproxy");
    }

    fn client_closed(&mut self, client: i32) {
        self.clients.remove(&client);
        self.agent.sources.iter().for_each(|source| source.client_closed(client));
    }
}
