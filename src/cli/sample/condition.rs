//! The state of the sources and of the lock, from the agent's own metrics.

use super::reader::{FetchedValues, MetricReader};
use crate::agent::SOURCES;
use crate::lock::Resource;
use crate::metric::{MetricId, Values};
use crate::source::State;

#[derive(Default)]
pub struct AgentCondition {
    /// Empty if the agent did not answer.
    pub sources: Vec<SourceCondition>,
    /// `None` if nothing is known of the lock.
    pub held: Option<Vec<Resource>>,
    /// The pid of each holder that has one, with its command if this user may see that.
    pub holders: Vec<String>,
}

pub struct SourceCondition {
    pub name: &'static str,
    pub is_hardware: bool,
    state: String,
    reason: String,
}

/// Where a source's state and reason are served.
struct HealthMetrics {
    state: Option<MetricId>,
    reason: Option<MetricId>,
    instance: u32,
}

/// The metrics that make up an [`AgentCondition`].
pub struct ConditionMetrics {
    /// In the order of [`SOURCES`].
    health: Vec<HealthMetrics>,
    held: Option<MetricId>,
    holder_pid: Option<MetricId>,
    holder_command: Option<MetricId>,
}

impl ConditionMetrics {
    pub fn new(reader: &dyn MetricReader, ignores_lock: bool) -> Self {
        let health = SOURCES.iter().zip(0..).map(|(source, row)| {
            let own = (source.fixed_metrics)().into_iter().find_map(|metric| {
                Some((metric.name.strip_suffix(".source.state")?.to_owned(), Values::SINGULAR))
            });
            let (subtree, instance) = own.unwrap_or(("hwperf".into(), row));
            let id = |leaf| reader.id(&format!("{subtree}.source.{leaf}"));
            HealthMetrics { state: id("state"), reason: id("reason"), instance }
        });
        Self {
            health: health.collect(),
            held: reader.id("hwperf.lock.held").filter(|_| !ignores_lock),
            holder_pid: reader.id("hwperf.lock.holder.pid"),
            holder_command: reader.id("hwperf.lock.holder.command"),
        }
    }

    pub fn ids(&self) -> impl Iterator<Item = MetricId> {
        let health = self.health.iter().flat_map(|health| [health.state, health.reason]);
        health.chain([self.held, self.holder_pid, self.holder_command]).flatten()
    }

    pub fn condition(&self, fetched: &FetchedValues) -> AgentCondition {
        let sources = SOURCES.iter().zip(&self.health).filter_map(|(source, health)| {
            Some(SourceCondition {
                name: source.name,
                is_hardware: source.is_hardware,
                state: fetched.text(health.state, health.instance)?.into(),
                reason: fetched.text(health.reason, health.instance)?.into(),
            })
        });
        let number = |metric, instance| fetched.get(metric, instance)?.as_u64();
        let is_held = |&resource: &Resource| number(self.held, resource as u32) == Some(1);
        let knows_lock = Resource::ALL.iter().all(|&one| number(self.held, one as u32).is_some());
        let holders = fetched.instances_of(self.holder_pid).into_iter().filter_map(|holder| {
            let pid = number(self.holder_pid, holder)?;
            let command = fetched.text(self.holder_command, holder);
            Some(command.map_or_else(|| format!("pid {pid}"), |command| format!("{pid} {command}")))
        });
        AgentCondition {
            sources: sources.collect(),
            held: knows_lock.then(|| Resource::ALL.into_iter().filter(is_held).collect()),
            holders: holders.collect(),
        }
    }
}

impl AgentCondition {
    pub fn is_held(&self, resource: Resource) -> Option<bool> {
        Some(self.held.as_ref()?.contains(&resource))
    }
}

impl SourceCondition {
    fn is_one_of(&self, states: &[State]) -> bool {
        states.iter().any(|state| state.name() == self.state)
    }

    pub fn has_fault(&self) -> bool {
        self.is_one_of(&[State::Degraded, State::Failed])
    }

    pub fn may_give_values(&self) -> bool {
        !self.is_one_of(&[State::Absent, State::Failed, State::Off])
    }

    pub fn is_stopped(&self) -> bool {
        self.is_one_of(&[State::Failed, State::Off])
    }

    pub fn describe(&self) -> String {
        let colon = if self.reason.is_empty() { "" } else { ": " };
        format!("{} ({}){colon}{}", self.name, self.state, self.reason)
    }
}
