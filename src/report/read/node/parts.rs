//! The accounts of a node's GPUs, rails, threads and the like while they are being added up.

use std::rc::Rc;

use rustc_hash::FxHashMap;

use crate::report::account::Account;
use crate::report::run::{NodePart, PartKind};
use crate::report::words::natural_key;

#[derive(Default)]
pub struct PartAccounts(FxHashMap<(PartKind, Rc<str>), Account>);

impl PartAccounts {
    pub fn of(&mut self, kind: PartKind, name: Rc<str>) -> &mut Account {
        self.0.entry((kind, name)).or_default()
    }

    pub fn merge(&mut self, parts: Vec<NodePart>) {
        for NodePart { kind, name, account } in parts {
            self.of(kind, name.into()).merge(account);
        }
    }

    /// In the order of their kinds and names.
    pub fn finish(self) -> Vec<NodePart> {
        let part = |((kind, name), account): ((_, Rc<str>), _)| NodePart {
            kind,
            name: name.to_string(),
            account,
        };
        let mut parts: Vec<_> = self.0.into_iter().map(part).collect();
        parts.sort_by_cached_key(|part| (part.kind, natural_key(&part.name)));
        parts
    }
}
