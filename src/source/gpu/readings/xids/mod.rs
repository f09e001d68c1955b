//! Counts XID errors by GPU and code.

mod kernel_log;
mod reports;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use kernel_log::KernelLog;
use reports::{XidReports, XidRoute};
use rustc_hash::FxHashMap;

use crate::ids::free_id;
use crate::metric::Instance;
use crate::os::sysroot::Sysroot;
use crate::source::gpu::backend::{Backend, FieldReading, FieldSample, Result, Xid, stamp_now};
use crate::source::gpu::devices::inventory::Entity;
use crate::source::gpu::fields::entity_kind::EntityKind;
use crate::source::gpu::fields::id::DCGM_FI_DEV_XID_ERROR;
use crate::source::gpu::metrics;
use crate::source::gpu::settings::Interval;
use crate::source::snapshot::Snapshot;

/// The longest time between two reports of one XID. DCGM takes one event a second from the
/// driver, for the whole node.
const REPEAT_GAP: Duration = Duration::from_millis(2500);
/// This allows for far more codes than the driver has, on far more GPUs than a node has.
const MAX_XID_INSTANCES: usize = 4096;

/// What a round has found of XIDs.
#[derive(Clone, Copy, PartialEq)]
pub enum XidNews {
    /// Neither the backend nor the kernel log can tell of XIDs.
    Unknown,
    None,
    Some,
}

/// Where one session finds its XIDs, besides its backend, and from when it counts them.
pub struct XidReader {
    reads_log: bool,
    /// XIDs from before this moment have been counted, or are older than the agent.
    since: Instant,
    /// The same moment by the wall clock, as that clock stood when the session began.
    since_stamp: i64,
}

impl XidReader {
    /// Goes on from where `counts` ends. The kernel log is read if there is a `log_root`.
    pub fn new(counts: &mut XidCounts, log_root: Option<&Sysroot>) -> Self {
        if counts.kernel_log.is_none() {
            counts.kernel_log = log_root.and_then(KernelLog::open);
        }
        Self {
            reads_log: log_root.is_some() && counts.kernel_log.is_some(),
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
        let log = counts.kernel_log.as_mut().filter(|_| self.reads_log);
        let logged = log.map(|log| log.xids(entities)).unwrap_or_default();
        let is_known = self.reads_log || reported.is_some();
        let mut xids = Vec::from_iter(logged.into_iter().map(|xid| (xid, XidRoute::KernelLog)));
        xids.extend(reported.into_iter().flatten().map(|xid| (xid, XidRoute::Backend)));
        xids.sort_by_key(|(xid, _)| xid.is_inferred);
        counts.last_read = now;
        for (xid, route) in &xids {
            let gpu = entities[xid.entity].device;
            let repeats_end = now + interval.0 + REPEAT_GAP;
            if counts.reports.is_new(entities[gpu].instance.id, xid, *route, now..repeats_end) {
                counts.count(&entities[gpu], xid);
                backend.note_xid(gpu, xid.code);
            }
        }

        for sample in samples.iter_mut().filter(|sample| sample.field == DCGM_FI_DEV_XID_ERROR) {
            let entity = &entities[sample.entity];
            if entity.kind == EntityKind::Gpu
                && let Some(&code) = counts.last_codes.get(&entity.instance.id)
            {
                sample.reading = FieldReading::Value(code.into());
            }
        }
        Ok(match is_known {
            _ if !xids.is_empty() => XidNews::Some,
            true => XidNews::None,
            false => XidNews::Unknown,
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
    reports: XidReports,
    /// This outlives sessions, since the XID that ends one is often followed by more.
    kernel_log: Option<KernelLog>,
    /// When XIDs were last asked for. A new session counts those that came after.
    last_read: Instant,
}

impl XidCounts {
    pub fn new() -> Self {
        Self {
            counts: BTreeMap::new(),
            last_codes: FxHashMap::default(),
            reports: XidReports::default(),
            kernel_log: None,
            last_read: Instant::now(),
        }
    }

    fn count(&mut self, gpu: &Entity, xid: &Xid) {
        let key = (gpu.instance.id, xid.code);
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
