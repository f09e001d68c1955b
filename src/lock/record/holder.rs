//! One holder of the lock, as the log, the status and the metrics show it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::lock::observation::Process;
use crate::lock::protocol::Resources;

#[derive(Clone, Debug, PartialEq)]
pub struct Holder {
    /// Numbers holders in the order in which they were seen.
    pub serial: u32,
    /// `None` stands for all the holders that could not be named.
    pub process: Option<Arc<Process>>,
    pub resources: Resources,
    /// When this agent, or an earlier one, first saw the hold.
    pub began: Instant,
}

impl Holder {
    pub fn age(&self, now: Instant) -> Duration {
        now.saturating_duration_since(self.began)
    }

    pub fn uid(&self) -> Option<u32> {
        self.process.as_ref().map(|process| process.uid)
    }
}

/// The holders of some resources, as far as a line of the log names them.
pub struct HoldersInBrief {
    pub first: Option<Holder>,
    pub count: usize,
}
