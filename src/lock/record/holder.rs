//! One holder of the lock, as the log, the status and the metrics show it.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::lock::observation::Process;
use crate::lock::protocol::Resources;
use crate::privacy;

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

impl fmt::Display for Holder {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Some(Process { pid, uid, command, job }) = self.process.as_deref() else {
            return write!(out, "an unnamed process");
        };
        match privacy::may_write_names() {
            true => write!(out, "pid {pid} ({command}) of uid {uid}")?,
            false => write!(out, "pid {pid} of uid {uid}")?,
        }
        job.iter().try_for_each(|job| write!(out, " in job {job}"))
    }
}
