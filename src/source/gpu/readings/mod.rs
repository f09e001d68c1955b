//! Turns the samples of each round into the values that are served.

mod events;
pub mod field_values;
pub mod health;
pub mod labels;
mod loads;
pub mod processes;
pub mod reason;
pub mod unsupported;
pub mod xids;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use events::EventCounts;
use field_values::FieldValues;
use loads::Loads;
use processes::GpuProcesses;
use xids::{XidCounts, XidNews};

use super::devices::inventory::Entity;
use super::fields::SampleRate;
use super::fields::entity_kind::EntityKind;
use super::fields::round::Round;
use super::metrics;
use super::selection::GpuConfig;
use crate::metric::{Instance, Values};
use crate::source::snapshot::Snapshot;

/// All that has been read so far. It outlives sessions and reloads, so that no counter falls while
/// the agent lives.
pub struct Readings {
    pub values: FieldValues,
    pub loads: Loads,
    pub processes: GpuProcesses,
    pub xids: XidCounts,
    events: EventCounts,
    /// Each GPU's last instance, by the backend's handle. A GPU that is lost keeps it.
    pub known_gpus: BTreeMap<u32, Instance>,
    pub connections: u64,
    rounds: u64,
    read_time: Duration,
}

impl Readings {
    pub fn new() -> Self {
        Self {
            values: FieldValues::default(),
            loads: Loads::default(),
            processes: GpuProcesses::default(),
            xids: XidCounts::new(),
            events: EventCounts::default(),
            known_gpus: BTreeMap::new(),
            connections: 0,
            rounds: 0,
            read_time: Duration::ZERO,
        }
    }

    /// Withdraws every value when the inventory has changed, and serves the new time counters.
    pub fn restart(&mut self, entities: &[Entity], snapshot: &mut Snapshot) {
        self.values.interrupt(|_| true, snapshot);
        snapshot.retain(|_, _| false);
        self.values.serve_time_counters(entities, snapshot);
        for gpu in entities.iter().filter(|entity| entity.kind == EntityKind::Gpu) {
            self.loads.publish_enabled(gpu.instance.id, snapshot);
        }
    }

    /// Counts a round and the time that its calls took, and serves both counters.
    pub fn count_round(&mut self, read_time: Duration, snapshot: &mut Snapshot) {
        self.rounds += 1;
        self.read_time += read_time;
        snapshot.put(metrics::SAMPLES, Values::SINGULAR, self.rounds, None);
        snapshot.put(metrics::READ_TIME, Values::SINGULAR, self.read_time.as_nanos() as u64, None);
    }

    /// Serves each GPU's events, XIDs and busy time. The round's `values` must have been recorded.
    pub fn publish_gpus(
        &mut self,
        entities: &[Entity],
        config: &GpuConfig,
        round: Round,
        xid_news: XidNews,
        now: Instant,
        snapshot: &mut Snapshot,
    ) {
        let GpuConfig { settings, selection } = config;
        let Self { values, events, loads, xids, .. } = self;
        let expires = now + settings.interval.lifetime(SampleRate::Fast);
        if xid_news == XidNews::Some {
            xids.publish_instances(snapshot);
        }
        for gpu in entities.iter().filter(|entity| entity.kind == EntityKind::Gpu) {
            let id = gpu.instance.id;
            let value = |field| values.value(selection.fields.get(&field)?, gpu, now)?.as_u64();
            events.judge(id, value, settings.policy, expires, snapshot);
            if xid_news != XidNews::Unknown {
                events.judge_xids(id, xids.publish(id, expires, snapshot), expires, snapshot);
            }
            if round >= Round::Totals {
                let expires = now + settings.interval.on_demand_lifetime();
                loads.publish(id, |field| value(field).is_some(), expires, snapshot);
            }
        }
    }
}
