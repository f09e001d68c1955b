//! What became of the slots of a job's pipelines.

use serde::{Deserialize, Serialize};

use super::totals::pooled;
use crate::report::account::Quantity::{self, *};
use crate::report::run::NodeRun;

/// Level 2 splits the shares of level 1 only if it was counted for this share of their slots. It is
/// not, on a job whose nodes are of two generations.
const LEAST_SPLIT: f64 = 0.99;

/// Shares of all slots. The optional ones are level 2, and each is a part of one of the others.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Topdown {
    pub retiring_percent: f64,
    pub bad_speculation_percent: f64,
    pub frontend_bound_percent: f64,
    pub backend_bound_percent: f64,
    pub heavy_operations_percent: Option<f64>,
    pub branch_mispredicts_percent: Option<f64>,
    pub fetch_latency_percent: Option<f64>,
    pub memory_bound_percent: Option<f64>,
    pub core_bound_percent: Option<f64>,
}

impl Topdown {
    pub(super) fn of(nodes: &[NodeRun]) -> Option<Self> {
        let all = |quantity: Quantity| {
            pooled(nodes.iter().filter_map(|node| node.account.get(&quantity)))
        };
        let backend = all(BackendBound);
        let backend_bound_percent = backend.rate()? * 100.0;
        let percent = |quantity| {
            let slots = Some(all(quantity)).filter(|part| part.base >= LEAST_SPLIT * backend.base);
            Some(slots?.rate()? * 100.0)
        };
        let memory_bound_percent = percent(MemoryBound);
        Some(Self {
            retiring_percent: percent(Retiring)?,
            bad_speculation_percent: percent(BadSpeculation)?,
            frontend_bound_percent: percent(FrontendBound)?,
            backend_bound_percent,
            heavy_operations_percent: percent(HeavyOperations),
            branch_mispredicts_percent: percent(BranchMispredicts),
            fetch_latency_percent: percent(FetchLatency),
            memory_bound_percent,
            core_bound_percent: memory_bound_percent
                .map(|memory| (backend_bound_percent - memory).max(0.0)),
        })
    }
}
