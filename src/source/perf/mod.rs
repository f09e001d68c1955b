//! Core and uncore counters, through perf_event_open.
//!
//! `machine` describes the node, `event` and `presets` say what to count on it, `plan` turns that
//! into groups, and `count` opens and reads them. `upkeep` follows the config and time, `worker`
//! opens and closes events, and `live` is all that a fetch or a hand-over touches.

mod cgroup;
mod check;
mod count;
mod event;
mod health;
mod layout;
mod list;
mod live;
mod machine;
mod metrics;
mod perfevent;
mod plan;
mod presets;
mod settings;
mod splits;
mod timers;
mod upkeep;
mod worker;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use caps::Capability;
use parking_lot::Mutex;

use super::{Context, Fetch, Health, Revision, Source};
use crate::metric::{Indom, Instance, Metric, MetricId, Values};
use crate::os::cpulist::CpuList;
use crate::os::sysroot::Sysroot;
use crate::settings::Companions;
pub use cgroup::{CgroupCounters, CgroupPlan};
pub use check::check;
pub use list::list;
use live::Live;
pub use perfevent::Settings as PerfeventSettings;
pub use settings::Settings;
use upkeep::PerfUpkeep;

#[cfg(fuzzing)]
pub use {event::fuzz_syntax, machine::fuzz_format, perfevent::fuzz_conf};

pub fn fixed_metrics() -> Vec<Metric> {
    metrics::fixed().map(|(metric, ..)| metric).chain(metrics::of_config()).collect()
}

pub fn counts_energy_by_die(sysroot: &Sysroot) -> bool {
    machine::Machine::read(sysroot).is_ok_and(|machine| machine.processor.counts_energy_by_die())
}

pub fn capabilities(sysroot: &Sysroot) -> Vec<Capability> {
    // The kernel that answers our calls is the host's, whatever the system root shows.
    let setting = |name: &str| {
        let read =
            |root: &Sysroot| root.read(format!("/proc/sys/kernel/{name}"))?.parse::<i32>().ok();
        read(&Sysroot::default()).or_else(|| read(sysroot))
    };
    // Debian's and Ubuntu's levels above 2 refuse CAP_PERFMON, and Linux before 5.8 lacks it.
    let perfmon_will_do = setting("perf_event_paranoid").is_some_and(|level| level <= 2)
        && setting("cap_last_cap")
            .is_some_and(|last| last >= Capability::CAP_PERFMON.index().into());
    vec![if perfmon_will_do { Capability::CAP_PERFMON } else { Capability::CAP_SYS_ADMIN }]
}

pub struct Perf {
    context: Context,
    /// Taken only by `configure` and `tick`, and before the mutex of `live`.
    upkeep: Mutex<PerfUpkeep>,
    live: Arc<Live>,
}

impl Perf {
    pub fn new(context: Context) -> Self {
        let live = Arc::<Live>::default();
        Self { upkeep: PerfUpkeep::new(context.clone(), live.clone()).into(), context, live }
    }

    /// Applies a config. The new names are served when this returns, but if the kernel is slow
    /// their values come later.
    pub fn configure(
        &self,
        settings: &Settings,
        perfevent: Option<&PerfeventSettings>,
        keep_energy: bool,
        companions: &Companions,
    ) {
        let mut state = self.live.state.lock();
        state.keep_energy = keep_energy;
        state.counters.min_interval = settings.min_interval;
        state.follow_gate(&self.context.cpu_gate);
        drop(state);
        // Cgroups open their counters again for the new plan.
        self.live.rivals.set(false);
        self.upkeep.lock().configure(settings, perfevent, companions);
    }

    /// The per-CPU events as they are now, for counting them in a cgroup.
    pub fn cgroup_plan(&self) -> CgroupPlan {
        let state = self.live.state.lock();
        CgroupPlan {
            layout: state.planned.clone(),
            min_interval: state.counters.min_interval,
            rivals: self.live.rivals.clone(),
        }
    }

    /// The online CPUs of each socket, by its instance id.
    pub fn sockets(&self) -> BTreeMap<u32, CpuList> {
        let applied = self.live.state.lock().applied.clone();
        let mut sockets: BTreeMap<u32, Vec<u32>> = BTreeMap::new();
        for cpu in &applied.layout.plan.machine.topology.cpus {
            sockets.entry(cpu.socket).or_default().push(cpu.id);
        }
        sockets.into_iter().map(|(socket, cpus)| (socket, cpus.into_iter().collect())).collect()
    }

    /// As [`Source::read`], for a caller that already keeps other readers out.
    pub fn read_current(&self, id: MetricId, fetch: &Fetch, out: &mut Values) {
        self.live.state.lock().read(id, fetch, &self.context, out);
    }

    /// As [`Self::read_current`], but a count is given under the lock too, as it stood when that began.
    pub fn read_totals(&self, id: MetricId, fetch: &Fetch, out: &mut Values) {
        self.live.state.lock().read_totals(id, fetch, &self.context, out);
    }

    /// Whether the config and the machine give this metric, whatever the lock says.
    pub fn serves(&self, id: MetricId) -> bool {
        self.live.state.lock().applied.layout.served.contains_key(&id)
    }

    /// Makes the next fetch read again, whatever `min_interval` says. Energy still waits.
    pub fn expire_readings(&self) {
        self.live.state.lock().counters.expire_readings();
    }
}

impl Source for Perf {
    fn dynamic_metrics(&self) -> Vec<Metric> {
        let layout = self.live.state.lock().planned.clone();
        layout.dynamic_metrics()
    }

    fn revision(&self) -> Revision {
        Revision { metrics: self.live.state.lock().metrics_revision, labels: 0 }
    }

    fn instances(&self, indom: Indom) -> Vec<Instance> {
        let mut state = self.live.state.lock();
        state.request_machine_check(Instant::now());
        let layout = state.applied.layout.clone();
        drop(state);
        layout.instances(indom)
    }

    fn read(&self, id: MetricId, fetch: &Fetch, out: &mut Values) {
        if id == metrics::PRESETS {
            return out.push_singular(metrics::named_presets(&self.live.state.lock().planned.plan));
        }
        fetch.exclude_workers();
        self.read_current(id, fetch, out);
    }

    fn health(&self) -> Health {
        self.live.state.lock().health()
    }

    fn lock_changed(&self) {
        self.live.state.lock().follow_gate(&self.context.cpu_gate);
    }

    fn tick(&self, now: Instant) -> Option<Instant> {
        self.upkeep.lock().tick(now)
    }
}
