//! New XIDs, from the engine's history of them.

use rustc_hash::{FxHashMap, FxHashSet};

use super::abi::EntityPair;
use super::connection::{DcgmConnection, integer, non_fatal};
use crate::source::gpu::backend::{FieldReading, FieldSample, Result, Xid, stamp_now};
use crate::source::gpu::devices::inventory::Entity;
use crate::source::gpu::fields::id::DCGM_FI_DEV_XID_ERROR;

/// Tells new XIDs from old ones by remembering the old, since stamps follow a clock that may step.
#[derive(Default)]
pub struct XidHistory {
    /// Pairs of a group and a field group that watch XIDs.
    pub watches: Vec<(usize, usize)>,
    /// How often each entity, stamp and code was in the history.
    seen: FxHashMap<(EntityPair, i64, i64), usize>,
    /// By index in the inventory, the stamp of the latest XID.
    latest: FxHashMap<usize, i64>,
    /// New XIDs that have been read from the history, and not yet been taken, with their codes and
    /// stamps.
    unclaimed: Vec<(EntityPair, u64, i64)>,
    /// Whether the history may hold a new XID. Reading it takes a round trip for each entity.
    pub is_due: bool,
}

impl XidHistory {
    pub fn inspect(&mut self, samples: &[FieldSample]) {
        for sample in samples.iter().filter(|sample| sample.field == DCGM_FI_DEV_XID_ERROR) {
            let is_new = matches!(sample.reading, FieldReading::Value(_))
                && self.latest.insert(sample.entity, sample.stamp) != Some(sample.stamp);
            // After the clock is set back, the engine sorts new XIDs in before its latest, whose
            // stamp then lies in the future.
            self.is_due |= is_new || sample.stamp > stamp_now();
        }
    }

    pub fn take_new(
        &mut self,
        connection: &DcgmConnection,
        entities: &[Entity],
        since: i64,
    ) -> Result<Vec<Xid>> {
        if std::mem::take(&mut self.is_due) {
            self.read(connection)?;
        }
        let place = |(pair, code, stamp)| {
            Some(Xid { entity: connection.place(pair, entities)?, code, stamp, is_inferred: false })
        };
        Ok(self.unclaimed.drain(..).filter_map(place).filter(|xid| xid.stamp > since).collect())
    }

    /// Reads the history. Call it before the watches end, too: a lost GPU is not watched again, and
    /// its last XID tends to say why it was lost.
    pub fn read(&mut self, connection: &DcgmConnection) -> Result<()> {
        let mut present = FxHashMap::default();
        for &(group, fields) in &self.watches {
            let history =
                non_fatal(connection.library.history(connection.engine, group, fields, 0))?;
            for entry @ (pair, stamp, code) in history.unwrap_or_default() {
                let count: &mut usize = present.entry(entry).or_default();
                *count += 1;
                let is_new = *count > self.seen.get(&entry).copied().unwrap_or(0);
                if is_new
                    && let FieldReading::Value(code) = integer(code)
                    && let Some(code) = code.as_u64().filter(|&code| code != 0)
                {
                    self.unclaimed.push((pair, code, stamp));
                }
            }
        }
        // A GPU that is not watched just now may come back with its history.
        let answered: FxHashSet<EntityPair> = present.keys().map(|key| key.0).collect();
        self.seen.retain(|(pair, ..), _| !answered.contains(pair));
        self.seen.extend(present);
        Ok(())
    }
}
