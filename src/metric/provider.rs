//! What pmcd and `hwperf sample` ask of an agent.

use super::{Catalog, Entry, Indom, Instance, Values};

/// What clients have yet to be told.
#[derive(Clone, Copy, Default)]
pub struct NamespaceChanges {
    pub names: bool,
    pub labels: bool,
    /// Some counters are about to have values again, and must not be interpolated back from them.
    pub gap_ended: bool,
}

/// Answers requests for names, instances and values.
pub trait Provider {
    /// Brings the catalog up to date. Called before each request.
    fn refresh(&mut self) -> NamespaceChanges;

    fn catalog(&self) -> &Catalog;

    /// `None` if no metric has this domain.
    fn instances(&self, indom: Indom) -> Option<Vec<Instance>>;

    /// The same, without what this client of pmcd may not have.
    fn instances_for(&self, client: i32, indom: Indom) -> Option<Vec<Instance>>;

    fn begin_fetch(&mut self, client: Option<i32>);

    fn read(&self, entry: &Entry, out: &mut Values);

    /// Call it after a fetch's last `read`. Until then a worker must copy what it publishes over.
    fn end_fetch(&mut self);

    /// pmcd vouches for the client's user. It says nothing of a client without credentials.
    fn client_has_user(&mut self, client: i32, uid: u32);

    /// pmcd knows the process of a client on its Unix socket. This may come before or after the user.
    fn client_has_pid(&mut self, client: i32, pid: u32);

    fn client_closed(&mut self, client: i32);
}
