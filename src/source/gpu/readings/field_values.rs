//! The value of each field, from its samples. Values expire, counters are kept from falling, and
//! gauges that have a total are added to it.

use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use crate::metric::{MetricId, Semantics, Value, Values};
use crate::source::gpu::backend::{FieldReading, FieldSample};
use crate::source::gpu::devices::inventory::Entity;
use crate::source::gpu::fields::entity_kind::{EntityKind, MetricVariant};
use crate::source::gpu::fields::{self, DcgmField, LOAD_FIELDS, SampleRate};
use crate::source::gpu::metrics;
use crate::source::gpu::selection::Selection;
use crate::source::snapshot::Snapshot;

/// One moment on both clocks: ours, and the one that stamps samples.
#[derive(Clone, Copy)]
pub struct Moment {
    pub now: Instant,
    pub stamp: i64,
}

/// What is remembered of one metric of one instance.
#[derive(Default)]
struct FieldState {
    /// The stamp of the last sample, if that had a value.
    stamp: Option<i64>,
    expires: Option<Instant>,
    value: Option<Value>,
    counter: RisingCounter,
    total: u64,
}

impl FieldState {
    /// Records a sample's stamp, and gives the time since the last one: `None` for the same sample,
    /// and zero if the last is too old to say what happened in between.
    fn advance(&mut self, stamp: i64, lifetime: Duration, at: Moment) -> Option<Duration> {
        let micros =
            |from: i64, to: i64| Duration::from_micros(to.saturating_sub(from).max(0) as u64);
        let last = self.stamp.replace(stamp);
        if last == Some(stamp) {
            return None;
        }
        // The expiry is on the monotonic clock, so that setting the wall clock back cannot defer
        // it.
        self.expires = Some(at.now + lifetime.saturating_sub(micros(stamp, at.stamp)));
        Some(
            last.map(|last| micros(last, stamp)).filter(|gap| *gap <= lifetime).unwrap_or_default(),
        )
    }

    fn clear_value(&mut self) {
        self.stamp = None;
        self.expires = None;
        self.value = None;
    }

    fn is_fresh(&self, now: Instant) -> bool {
        self.expires.is_some_and(|expires| now < expires)
    }
}

/// Carries a counter on when the driver's own starts again, as it does after a reset.
#[derive(Default)]
struct RisingCounter {
    last: u64,
    carried: u64,
    has_dipped: bool,
}

impl RisingCounter {
    /// One low reading may be a glitch, and taking it for a reset would count everything twice.
    /// So the first low reading gives no value, and only a second one is believed.
    fn update(&mut self, reading: u64) -> Option<u64> {
        if reading < self.last {
            if !std::mem::replace(&mut self.has_dipped, true) {
                return None;
            }
            self.carried = self.carried.saturating_add(self.last);
        }
        (self.last, self.has_dipped) = (reading, false);
        Some(self.carried.saturating_add(reading))
    }
}

/// What is remembered of every field, by metric and instance.
#[derive(Default)]
pub struct FieldValues {
    states: FxHashMap<(MetricId, u32), FieldState>,
    /// The stamp at which profiling started, if the backend's first values cover the time since
    /// then. Otherwise the first values only mark the start, and add nothing to the totals.
    pub profiled_from: Option<i64>,
}

impl FieldValues {
    /// Takes a round's samples and serves their values. `lifetime` says for how long each is good.
    pub fn record(
        &mut self,
        samples: &[FieldSample],
        entities: &[Entity],
        selection: &Selection,
        lifetime: impl Fn(&DcgmField) -> Duration,
        at: Moment,
        snapshot: &mut Snapshot,
    ) {
        let mut profiled_lifetime = Duration::ZERO;
        let mut profiled: FxHashMap<usize, Option<i64>> = FxHashMap::default();
        let is_measured = |s: &FieldSample| s.reading != FieldReading::Unsupported;
        let has_profiling = samples.iter().any(|s| fields::is_profiling(s.field) && is_measured(s));
        let profiled_from = self.profiled_from.take_if(|_| has_profiling);
        for sample in samples {
            let Some(field) = selection.fields.get(&sample.field) else { continue };
            let entity = &entities[sample.entity];
            let (kind, instance) = place(field, entity);
            let key = (kind.metric(MetricVariant::Value, field.id), instance);
            let state = self.states.entry(key).or_default();
            if fields::is_profiling(field.id) {
                state.stamp = state.stamp.or(profiled_from);
            }
            update(state, field, sample, lifetime(field), at);
            publish(state, field, kind, instance, snapshot);
            if selection.raw.contains(&field.id) && kind == EntityKind::Gpu {
                publish_raw(sample, state, instance, at.now, snapshot);
            }
            let stamp = state.value.as_ref().map(|_| sample.stamp);
            if fields::is_profiling(field.id) {
                let newest = profiled.entry(sample.entity).or_default();
                *newest = stamp.max(*newest);
                profiled_lifetime = lifetime(field);
            }
        }
        for (entity, stamp) in profiled {
            let (kind, instance) = (entities[entity].kind, entities[entity].instance.id);
            let key = (metrics::profiled_time(kind), instance);
            let state = self.states.entry(key).or_default();
            let Some(stamp) = stamp else {
                state.stamp = None;
                snapshot.remove(metrics::covered_time(kind), instance);
                continue;
            };
            state.stamp = state.stamp.or(profiled_from);
            let gap = state.advance(stamp, profiled_lifetime, at);
            let expires = state.expires;
            let total = self.add_time(key, gap.unwrap_or_default(), snapshot);
            snapshot.put(metrics::covered_time(kind), instance, total, expires);
        }
    }

    /// Serves the profiled time of these entities, even if that time is still zero.
    pub fn serve_time_counters(&mut self, entities: &[Entity], snapshot: &mut Snapshot) {
        for Entity { kind, instance, .. } in entities {
            if metrics::PROFILED_KINDS.contains(kind) {
                self.add_time(
                    (metrics::profiled_time(*kind), instance.id),
                    Duration::ZERO,
                    snapshot,
                );
            }
        }
    }

    /// Drops the values of the metrics that `is_affected` picks, and makes sure that the time
    /// until their next samples is not taken for measured.
    pub fn interrupt(&mut self, is_affected: impl Fn(MetricId) -> bool, snapshot: &mut Snapshot) {
        self.states.retain(|&(metric, _), state| {
            if !is_affected(metric) {
                return true;
            }
            state.clear_value();
            state.total > 0 || state.counter.last > 0 || state.counter.carried > 0
        });
        snapshot.retain(|metric, _| !is_affected(metric) || metrics::is_time_counter(metric));
    }

    /// A field's value as it is being served.
    pub fn value(&self, field: &DcgmField, entity: &Entity, now: Instant) -> Option<&Value> {
        let (kind, instance) = place(field, entity);
        let state = self.states.get(&(kind.metric(MetricVariant::Value, field.id), instance))?;
        state.value.as_ref().filter(|_| state.is_fresh(now))
    }

    fn add_time(&mut self, key: (MetricId, u32), time: Duration, snapshot: &mut Snapshot) -> u64 {
        let state = self.states.entry(key).or_default();
        state.total = state.total.saturating_add(time.as_nanos() as u64);
        snapshot.put(key.0, key.1, state.total, None);
        state.total
    }
}

fn place(field: &DcgmField, entity: &Entity) -> (EntityKind, u32) {
    match field.kinds {
        [EntityKind::System] => (EntityKind::System, Values::SINGULAR),
        _ => (entity.kind, entity.instance.id),
    }
}

fn update(
    state: &mut FieldState,
    field: &DcgmField,
    sample: &FieldSample,
    lifetime: Duration,
    at: Moment,
) {
    let FieldReading::Value(reading) = &sample.reading else {
        state.clear_value();
        return;
    };
    let gap = if field.rate == SampleRate::Event {
        state.expires = Some(at.now + lifetime);
        Some(Duration::ZERO)
    } else {
        state.advance(sample.stamp, lifetime, at)
    };
    if !state.is_fresh(at.now) {
        state.value = None;
        return;
    }
    let Some(gap) = gap else { return };
    state.value = field.unit.convert(reading);
    if field.unit.semantics == Semantics::Counter {
        let count = state.value.as_ref().and_then(Value::as_u64);
        state.value = count.and_then(|count| state.counter.update(count)).map(Value::from);
    }
    if let (Some(_), Some(level)) = (field.total, state.value.as_ref().and_then(Value::as_f64)) {
        let per_second = if field.unit.is_share() { level * 1e7 } else { level };
        state.total = state.total.saturating_add((per_second * gap.as_secs_f64()).round() as u64);
    }
}

fn publish(
    state: &FieldState,
    field: &DcgmField,
    kind: EntityKind,
    instance: u32,
    snapshot: &mut Snapshot,
) {
    let mut set = |variant, value: Option<Value>| match value {
        Some(value) => snapshot.put(kind.metric(variant, field.id), instance, value, state.expires),
        None => snapshot.remove(kind.metric(variant, field.id), instance),
    };
    if field.is_in_table() {
        set(MetricVariant::Value, state.value.clone());
    }
    // A load's total is served by `loads`. Here it is only removed when its gauge has no value.
    if field.total.is_some() && (state.value.is_none() || !LOAD_FIELDS.contains(&field.id)) {
        set(MetricVariant::Total, state.value.as_ref().map(|_| state.total.into()));
    }
}

fn publish_raw(
    sample: &FieldSample,
    state: &FieldState,
    instance: u32,
    now: Instant,
    snapshot: &mut Snapshot,
) {
    for (variant, is_text) in [(MetricVariant::RawNumber, false), (MetricVariant::RawText, true)] {
        let metric = EntityKind::Gpu.metric(variant, sample.field);
        match &sample.reading {
            FieldReading::Value(value)
                if state.is_fresh(now) && matches!(value, Value::Text(_)) == is_text =>
            {
                snapshot.put(metric, instance, value.clone(), state.expires);
            }
            _ => snapshot.remove(metric, instance),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::source::gpu::devices::inventory::{GpuIdentity, GpuInventory, GpuPresence};
    use crate::source::gpu::fields::id::*;
    use crate::source::gpu::selection::GpuConfig;
    use crate::source::gpu::settings::Settings;

    /// One GPU, sampled once a second, on clocks that the test sets.
    struct SimulatedGpu {
        values: FieldValues,
        snapshot: Snapshot,
        entities: Vec<Entity>,
        start: Instant,
    }

    impl SimulatedGpu {
        fn new() -> Self {
            let mut inventory = GpuInventory::default();
            inventory.add_gpu(0, &GpuIdentity::default(), GpuPresence::Readable);
            let (values, snapshot) = Default::default();
            Self { values, snapshot, entities: inventory.entities, start: Instant::now() }
        }

        fn read_at(&mut self, second: u64, taken: i64, field: u16, value: impl Into<Value>) {
            let reading = FieldReading::Value(value.into());
            let sample = FieldSample { entity: 0, field, stamp: taken * 1_000_000, reading };
            let now = self.start + Duration::from_secs(second);
            let config = GpuConfig::new(&Settings::default(), &Default::default());
            let at = Moment { now, stamp: second as i64 * 1_000_000 };
            let lifetime = |field: &DcgmField| config.settings.interval.lifetime(field.rate);
            let Self { values, entities, snapshot, .. } = self;
            values.record(&[sample], entities, &config.selection, lifetime, at, snapshot);
        }

        fn served(&self, second: u64, metric: MetricId) -> Option<u64> {
            let mut values = Values::default();
            self.snapshot.read(metric, self.start + Duration::from_secs(second), &mut values);
            values.first().and_then(|(_, value)| value.as_u64())
        }
    }

    const LOAD: MetricId = EntityKind::Gpu.metric(MetricVariant::Value, DCGM_FI_DEV_GPU_UTIL_RATIO);

    #[test]
    fn accumulates_each_sample_once() {
        let mut gpu = SimulatedGpu::new();
        for (second, taken, load) in [(1, 1, 1.0), (2, 2, 0.5), (3, 2, 0.5), (4, 4, 0.25)] {
            gpu.read_at(second, taken, DCGM_FI_PROF_SM_UTIL_RATIO, load);
        }
        let active = EntityKind::Gpu.metric(MetricVariant::Total, DCGM_FI_PROF_SM_UTIL_RATIO);
        assert_eq!(gpu.served(4, active), Some(1_000_000_000));
        assert_eq!(gpu.served(4, metrics::profiled_time(EntityKind::Gpu)), Some(3_000_000_000));
    }

    #[test]
    fn does_not_accumulate_across_a_gap_or_an_interruption() {
        let mut gpu = SimulatedGpu::new();
        for second in [1, 2, 60] {
            gpu.read_at(second, second as i64, 1002, 1.0);
        }
        gpu.values.interrupt(|_| true, &mut gpu.snapshot);
        gpu.read_at(61, 61, 1002, 1.0);
        assert_eq!(
            gpu.served(61, EntityKind::Gpu.metric(MetricVariant::Total, 1002)),
            Some(1_000_000_000)
        );
        assert_eq!(gpu.served(999, metrics::profiled_time(EntityKind::Gpu)), Some(1_000_000_000));
    }

    #[test]
    fn a_value_goes_stale_even_if_it_is_stamped_in_the_future() {
        for taken in [1, 5000] {
            let mut gpu = SimulatedGpu::new();
            (1..=5).for_each(|second| gpu.read_at(second, taken, DCGM_FI_DEV_GPU_UTIL_RATIO, 9));
            assert_eq!((gpu.served(5, LOAD), gpu.served(6, LOAD)), (Some(9), None));
        }
    }

    #[test]
    fn a_counter_survives_a_reset_and_ignores_a_glitch() {
        let mut counter = RisingCounter::default();
        let served = [100, 0, 110, 5, 8, 9].map(|reading| counter.update(reading));
        assert_eq!(served, [Some(100), None, Some(110), None, Some(118), Some(119)]);
    }
}
