//! What one step tells the watcher to do, in the order in which it is to be done.

use std::collections::BTreeMap;
use std::time::Instant;

use crate::lock::locks::Lock;
use crate::lock::observation::ScanRequest;
use crate::lock::protocol::{Inode, Marks, Resources, RevocationNotice};
use crate::lock::record::holder::HoldersInBrief;
use crate::lock::record::holders::HoldEvent;
use crate::lock::ticket::Tickets;

pub struct Actions {
    /// The resources whose gates are to be open. The others' are to be closed.
    pub counting: Resources,
    /// Whether the list of holders or the users' totals have changed.
    pub has_record_changed: bool,
    pub hold_events: Vec<HoldEvent>,
    pub events: Vec<Event>,
    /// The tickets whose holds are recorded, and which may therefore be answered.
    pub answered_tickets: Tickets,
    /// The marks to set before the next observation. All others are to be removed now.
    pub marks: Marks,
    /// The processes to name before the next observation, each with the locks it has just taken.
    pub identify: BTreeMap<i32, Vec<Lock>>,
    /// The agent files to replace, so that users' locks on them mean nothing.
    pub replace: Vec<Inode>,
    /// The revocation to carry out, whose outcome belongs in the next observation.
    pub revoke: Option<RevocationNotice>,
    pub close: Vec<Inode>,
    /// Whether the status is now up to date for those who have asked for it.
    pub answers_status: bool,
    pub reads_table: bool,
    pub scan: Option<ScanRequest>,
    /// The users whose login names are wanted.
    pub nameless_users: Vec<u32>,
    /// When to make the next pass, unless an event or an answer comes first.
    pub next_pass: Instant,
}

/// Something for the statistics and the log.
pub enum Event {
    HandedOver { resources: Resources, to: HoldersInBrief },
    Resumed(Resources),
    Revoked { resources: Resources, from: HoldersInBrief, cause: String },
}
