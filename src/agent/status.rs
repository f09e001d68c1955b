//! What the agent writes in its file beside the lockfile, for `hwperf status` to read.

use serde::{Deserialize, Serialize};

use super::AgentState;
use crate::lock::agent_file::LockStatus;
use crate::privacy;
use crate::source::Health;

/// One line of JSON. Fields may be added, and readers ignore those that they do not know.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Status {
    pub version: String,
    pub pid: u32,
    pub config_error: String,
    pub sources: Vec<SourceStatus>,
    pub lock_error: String,
    #[serde(flatten)]
    pub lock: LockStatus,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SourceStatus {
    pub name: String,
    #[serde(flatten)]
    pub health: Health,
}

impl Status {
    pub(super) fn of(agent: &AgentState) -> Self {
        // The count of answers is read first, so that the rest is no older than the question.
        let answers = agent.lock.lock().answers;
        let sources = agent.health();
        let sources = sources
            .map(|(source, health)| SourceStatus { name: source.name.into(), health })
            .collect();
        let config_error = agent.config.lock().error.clone();
        let stats = agent.lock.lock();
        let (mut lock, lock_error) =
            (LockStatus { answers, ..stats.status() }, stats.problem.clone());
        drop(stats);
        if !lock.holders.is_empty() && !privacy::may_write_names() {
            lock.holders.iter_mut().for_each(|holder| holder.command = None);
        }
        Self {
            version: env!("CARGO_PKG_VERSION").into(),
            pid: std::process::id(),
            config_error,
            sources,
            lock_error,
            lock,
        }
    }
}
