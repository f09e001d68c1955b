//! Replaces PCP's perfevent agent: reads its config and serves `perfevent.*`.

mod conf;
mod interruption;
mod planner;

use std::path::PathBuf;

use rustc_hash::FxHashMap;
use serde::Deserialize;

use super::count::{OpenCounters, Statistic};
use super::machine::Place;
use super::metrics;
use super::plan::{EventOrigin, Plan, PlanBuilder, SeriesKey};
use crate::ids::{IdMap, Slot, Space};
use crate::metric::{Indom, Instance, Metric, MetricId, Semantics, Type, Unit, Values};
use crate::os::pcp_env;
use crate::settings::Companions;
pub use conf::PerfeventConf;
#[cfg(any(test, fuzzing))]
pub use conf::fuzz as fuzz_conf;
pub use interruption::Interruption;
use planner::{PerfeventName, PerfeventValue};

const VERSION: MetricId = MetricId::new(5, 0);
pub const ACTIVE: MetricId = MetricId::new(5, 1);
const DERIVED_ACTIVE: MetricId = MetricId::new(5, 2);
const VALUE: u32 = 0;
const DUTY_CYCLE: u32 = 1;

/// The version of the C agent whose metrics these are.
const IMITATED_VERSION: &str = "1.0.1";

/// The `[perfevent]` section.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    conf: Option<crate::settings::FilePath>,
}

impl Settings {
    pub fn path(&self) -> PathBuf {
        let default = || pcp_env::pmdas_dir().join("perfevent/perfevent.conf");
        self.conf.clone().map_or_else(default, |path| path.0)
    }
}

/// The last good `perfevent.conf`, and what is wrong with the present one.
#[derive(Default)]
pub struct ConfState {
    conf: Option<PerfeventConf>,
    error: Option<String>,
}

impl ConfState {
    pub fn load(&mut self, settings: Option<&Settings>, companions: &Companions) {
        let Some(settings) = settings else {
            *self = Self::default();
            return;
        };
        match PerfeventConf::load(&settings.path(), companions) {
            Ok(conf) => *self = Self { conf: Some(conf), error: None },
            // With no events, `perfevent.active` is still there to say 0.
            Err(error) => {
                *self =
                    Self { conf: Some(self.conf.take().unwrap_or_default()), error: Some(error) }
            }
        }
    }

    pub fn current(&self) -> Option<&PerfeventConf> {
        self.conf.as_ref()
    }

    pub fn error(&self) -> Option<&str> {
        self.error.as_deref()
    }
}

pub struct PerfeventNames {
    names: Vec<(String, Slot, PerfeventName)>,
    by_indom: FxHashMap<Indom, usize>,
    constants: FxHashMap<MetricId, usize>,
}

impl PerfeventNames {
    pub fn plan(conf: &PerfeventConf, builder: &mut PlanBuilder, ids: &IdMap) -> Self {
        let mut served_names = Self {
            names: Vec::new(),
            by_indom: FxHashMap::default(),
            constants: FxHashMap::default(),
        };
        for (name, served) in planner::plan(conf, builder) {
            match ids.slot(Space::Perfevent, &name) {
                Ok(slot) => {
                    let index = served_names.names.len();
                    served_names.by_indom.insert(slot.indom(), index);
                    if matches!(served.kind, PerfeventValue::Constant(_)) {
                        served_names
                            .constants
                            .extend([VALUE, DUTY_CYCLE].map(|leaf| (slot.metric(leaf), index)));
                    }
                    served_names.names.push((name, slot, served));
                }
                Err(why) => builder.skip(format!("perfevent.{name}"), EventOrigin::Perfevent, why),
            }
        }
        served_names
    }

    /// The metrics that are read from the plan's series.
    pub fn statistics(&self) -> impl Iterator<Item = (MetricId, SeriesKey, Statistic)> {
        self.names.iter().flat_map(|(name, slot, served)| {
            let statistics: &[Statistic] = match served.kind {
                PerfeventValue::Counter => &[Statistic::Signed, Statistic::DutyCycle],
                PerfeventValue::Gauge => &[Statistic::Level(1.0), Statistic::DutyCycle],
                PerfeventValue::Derived => &[Statistic::Real],
                PerfeventValue::Constant(_) | PerfeventValue::Unused => &[],
            };
            [VALUE, DUTY_CYCLE].into_iter().zip(statistics).map(|(leaf, &statistic)| {
                (slot.metric(leaf), SeriesKey::Perfevent(name.clone()), statistic)
            })
        })
    }

    /// Serves the metrics that are not read from a series.
    pub fn read(
        &self,
        id: MetricId,
        plan: &Plan,
        counters: &OpenCounters,
        is_active: bool,
        out: &mut Values,
    ) {
        let open_rows = |branch: &'static str| {
            let in_branch = move |key: &SeriesKey| matches!(key, SeriesKey::Perfevent(name) if name.starts_with(branch));
            plan.series
                .iter()
                .enumerate()
                .filter(move |(_, series)| in_branch(&series.key))
                .map(|(index, _)| counters.open_rows(index))
        };
        match id {
            VERSION => out.push_singular(IMITATED_VERSION),
            ACTIVE if is_active => {
                out.push_singular(open_rows("hwcounters.").sum::<usize>() as u64)
            }
            ACTIVE => out.push_singular(0),
            DERIVED_ACTIVE => {
                out.push_singular(open_rows("derived.").filter(|&rows| rows > 0).count() as u64)
            }
            _ => {
                if let Some((
                    _,
                    slot,
                    PerfeventName { kind: PerfeventValue::Constant(values), .. },
                )) = self.constants.get(&id).map(|&index| &self.names[index])
                {
                    values.iter().for_each(|&(cpu, value)| {
                        out.push(cpu, if id == slot.metric(VALUE) { value } else { 1 })
                    });
                }
            }
        }
    }

    /// The instances of a `perfevent` instance domain, or `None` for any other domain.
    pub fn instances(&self, indom: Indom, plan: &Plan) -> Option<Vec<Instance>> {
        let (.., served) = &self.names[*self.by_indom.get(&indom)?];
        let instance = |cpu| {
            metrics::labelled(cpu, Place::Cpu(cpu), plan)
                .label("device_type", "cpu")
                .label("indom_name", "per cpu")
        };
        Some(served.cpus.iter().map(instance).collect())
    }

    pub fn metrics(&self) -> Vec<Metric> {
        let discrete = |id, name, ty| Metric::new(id, name, ty, Semantics::Discrete, Unit::NONE);
        let mut metrics = vec![
            discrete(VERSION, "perfevent.version", Type::String).help(
                "Version of the perfevent agent that hwperf replaces",
                "The perfevent metrics are served by hwperf, whose own version is hwperf.version.",
            ),
            discrete(ACTIVE, "perfevent.active", Type::I32).help(
                "Number of perfevent counters that are counting",
                "It is 0 while a user holds the lock, and the first time that any client fetches it afterwards.",
            ),
            discrete(DERIVED_ACTIVE, "perfevent.derived.active", Type::I32).help(
                "Number of derived events that are served",
                "The [NAME:derived] sections of perfevent.conf whose events are all counted on this machine.",
            ),
        ];
        for (name, slot, PerfeventName { event, kind, .. }) in &self.names {
            let metric = |leaf, end, ty, semantics, unit| {
                Metric::new(
                    slot.metric(leaf),
                    format!("perfevent.{name}.{end}"),
                    ty,
                    semantics,
                    unit,
                )
                .over(slot.indom())
            };
            if *kind == PerfeventValue::Derived {
                let help = format!(
                    "The weighted sum that the section [{event}:derived] of perfevent.conf defines."
                );
                metrics.push(
                    metric(VALUE, "value", Type::Double, Semantics::Counter, Unit::COUNT)
                        .help(format!("Derived event {event}"), help),
                );
                continue;
            }
            metrics.push(metric(VALUE, "value", Type::I64, Semantics::Counter, Unit::COUNT).help(
                format!("Count of {event}"),
                format!("The count of {event}, without its sysfs scale. It has values if perfevent.conf asks for it and no user holds the lock."),
            ));
            metrics.push(metric(DUTY_CYCLE, "dutycycle", Type::Double, Semantics::Instant, Unit::NONE).help(
                format!("Share of the time that {event} had a counter"),
                format!("From 0 to 1, since the agent started. The count of {event} is scaled up to estimate the rest."),
            ));
        }
        metrics
    }
}
