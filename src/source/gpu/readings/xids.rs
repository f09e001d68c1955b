//! Counts XID errors by GPU and code.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::kernel_log::KernelLog;
use crate::ids::free_id;
use crate::metric::Instance;
use crate::os::sysroot::Sysroot;
use crate::source::gpu::backend::{
    Backend, FATAL_XIDS, FieldReading, FieldSample, Result, Xid, stamp_now,
};
use crate::source::gpu::devices::inventory::Entity;
use crate::source::gpu::fields::entity_kind::EntityKind;
use crate::source::gpu::fields::id::DCGM_FI_DEV_XID_ERROR;
use crate::source::gpu::metrics;
use crate::source::gpu::settings::Interval;
use crate::source::snapshot::Snapshot;

/// The longest time between two reports of one fatal XID. DCGM takes one event a second from the
/// driver, for the whole node.
const REPEAT_GAP: Duration = Duration::from_millis(2500);
/// This allows for far more codes than the driver has, on far more GPUs than a node has.
const MAX_XID_INSTANCES: usize = 4096;

/// What a round has found of XIDs.
#[derive(Clone, Copy, PartialEq)]
pub enum XidNews {
    /// The backend has no way to learn of XIDs, and the kernel log had none.
    Unknown,
    None,
    Some,
}

/// Where one session finds its XIDs, besides its backend, and from when it counts them.
pub struct XidReader {
    kernel_log: Option<KernelLog>,
    /// XIDs from before this moment have been counted, or are older than the agent.
    since: Instant,
    /// The same moment by the wall clock, as that clock stood when the session began.
    since_stamp: i64,
}

impl XidReader {
    /// Goes on from where `counts` ends. The kernel log is read if there is a `log_root`.
    pub fn new(counts: &XidCounts, log_root: Option<&Sysroot>) -> Self {
        Self {
            kernel_log: log_root.and_then(KernelLog::open),
            since: counts.last_read,
            since_stamp: stamp_of(counts.last_read),
        }
    }

    /// Adds the new XIDs to `counts`, and writes each GPU's last code into its sample of that
    /// field.
    pub fn read(
        &mut self,
        backend: &mut dyn Backend,
        entities: &[Entity],
        interval: Interval,
        counts: &mut XidCounts,
        samples: &mut [FieldSample],
    ) -> Result<XidNews> {
        // The wall clock may have stepped either way, so the earlier of the two stamps is taken.
        let reported = backend.xids(entities, stamp_of(self.since).min(self.since_stamp))?;
        let now = Instant::now();
        let logged = self.kernel_log.as_mut().map(|log| log.fatal_xids(entities));
        let mut xids = logged.unwrap_or_default();
        xids.extend(reported.iter().flatten());
        xids.sort_by_key(|xid| xid.is_inferred);
        counts.count(&xids, entities, interval, now);

        for sample in samples.iter_mut().filter(|sample| sample.field == DCGM_FI_DEV_XID_ERROR) {
            let entity = &entities[sample.entity];
            if entity.kind == EntityKind::Gpu
                && let Some(&code) = counts.last_codes.get(&entity.instance.id)
            {
                sample.reading = FieldReading::Value(code.into());
            }
        }
        Ok(match reported {
            _ if !xids.is_empty() => XidNews::Some,
            Some(_) => XidNews::None,
            None => XidNews::Unknown,
        })
    }
}

/// The stamp of a past moment, by the wall clock as it stands now.
fn stamp_of(moment: Instant) -> i64 {
    stamp_now() - moment.elapsed().as_micros() as i64
}

struct XidCount {
    instance: Instance,
    count: u64,
    stamp: i64,
}

pub struct XidCounts {
    /// The count for each pair of a GPU's instance id and a code.
    counts: BTreeMap<(u32, u64), XidCount>,
    last_codes: FxHashMap<u32, u64>,
    /// The fatal XIDs that have been counted, and whose repeats may still be coming.
    repeating: BTreeSet<(u32, u64)>,
    /// After this moment, another report of a `repeating` XID is a new error.
    repeats_end: Option<Instant>,
    /// When XIDs were last asked for. A new session counts those that came after.
    last_read: Instant,
}

impl XidCounts {
    pub fn new() -> Self {
        Self {
            counts: BTreeMap::new(),
            last_codes: FxHashMap::default(),
            repeating: BTreeSet::new(),
            repeats_end: None,
            last_read: Instant::now(),
        }
    }

    fn count(&mut self, xids: &[Xid], entities: &[Entity], interval: Interval, now: Instant) {
        self.last_read = now;
        if self.repeats_end.take_if(|end| now > *end).is_some() {
            self.repeating.clear();
        }
        for xid in xids {
            let gpu = &entities[entities[xid.entity].device];
            let key = (gpu.instance.id, xid.code);
            if FATAL_XIDS.contains(&xid.code) {
                self.repeats_end = Some(now + interval.0 + REPEAT_GAP);
                let is_named = xid.is_inferred && self.repeating.iter().any(|old| old.0 == key.0);
                if is_named || !self.repeating.insert(key) {
                    continue;
                }
            }
            self.last_codes.insert(gpu.instance.id, xid.code);
            if !self.counts.contains_key(&key) && self.counts.len() < MAX_XID_INSTANCES {
                let mut instance = gpu.part(&format!("xid{}", xid.code)).label("xid", xid.code);
                let is_taken = |id| self.counts.values().any(|counted| counted.instance.id == id);
                instance.id = free_id(instance.id, is_taken);
                self.counts.insert(key, XidCount { instance, count: 0, stamp: 0 });
            }
            if let Some(counted) = self.counts.get_mut(&key) {
                (counted.count, counted.stamp) = (counted.count + 1, xid.stamp);
            }
        }
    }

    pub fn publish_instances(&self, snapshot: &mut Snapshot) {
        let instances = self.counts.values().map(|counted| counted.instance.clone());
        snapshot.set_instances(metrics::XIDS, instances.collect());
    }

    /// Serves one GPU's counts, and gives their sum. They are served for a lost GPU too, since its
    /// last XID tends to say why it was lost.
    pub fn publish(&self, gpu: u32, expires: Instant, snapshot: &mut Snapshot) -> u64 {
        let (mut total, expires) = (0, Some(expires));
        for (_, counted) in self.counts.range((gpu, 0)..=(gpu, u64::MAX)) {
            let id = counted.instance.id;
            snapshot.put(metrics::XID_COUNT, id, counted.count, expires);
            snapshot.put(metrics::XID_TIME, id, counted.stamp / 1_000_000, expires);
            total += counted.count;
        }
        snapshot.put(metrics::XID_TOTAL, gpu, total, expires);
        total
    }
}
