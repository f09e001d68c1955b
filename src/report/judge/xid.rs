//! Tells the XID errors that programs cause from those that are faults of the GPU.

use std::collections::BTreeSet;

use super::finding::Finding;
use crate::report::account::Quantity;
use crate::report::run::{NodeRun, PartKind, Run, board_of};
use crate::report::settings::FindingCode;
use crate::report::words::{counted, some_of};

/// NVIDIA's device plug-in for Kubernetes takes these for errors of the application, and keeps the
/// GPU in service.
const PROGRAM_CODES: [u32; 6] = [13, 31, 43, 45, 68, 109];

/// Those of one GPU.
struct GpuXids {
    place: String,
    count: f64,
    codes: Vec<u32>,
    /// Not if any has another code or an unknown one, since a GPU that fails takes programs with it.
    is_of_programs: bool,
}

fn of_node(node: &NodeRun) -> impl Iterator<Item = GpuXids> {
    let raised = |kind| {
        node.parts(kind).filter_map(|part| {
            Some((&*part.name, part.account.amount(Quantity::Xids).filter(|&count| count > 0.0)?))
        })
    };
    raised(PartKind::Gpu).map(move |(gpu, count)| {
        let own = raised(PartKind::Xid).filter(|(name, _)| board_of(name) == board_of(gpu));
        let coded = own.filter_map(|(name, count)| {
            Some((name.split_once(".xid")?.1.parse::<u32>().ok()?, count))
        });
        let (codes, counts): (Vec<_>, Vec<f64>) = coded.unzip();
        let is_of_programs = counts.iter().sum::<f64>() >= count
            && codes.iter().all(|code| PROGRAM_CODES.contains(code));
        GpuXids { place: node.place_of(gpu), count, codes, is_of_programs }
    })
}

fn has_shared_gpus(node: &NodeRun) -> bool {
    !node.mig_instances.is_empty() || node.account.amount(Quantity::GpuShared) > Some(0.0)
}

fn finding(code: FindingCode, cause: &str, gpus: impl Iterator<Item = GpuXids>) -> Option<Finding> {
    let gpus: Vec<_> = gpus.collect();
    let count = gpus.iter().map(|gpu| gpu.count).reduce(|a, b| a + b)?;
    let codes = BTreeSet::from_iter(gpus.iter().flat_map(|gpu| &gpu.codes));
    let mut what = counted(count as usize, "XID error");
    if !codes.is_empty() {
        what += &format!(
            ", code {},",
            some_of(&Vec::from_iter(codes.iter().map(|code| code.to_string())))
        );
    }
    let places = Vec::from_iter(gpus.into_iter().map(|gpu| gpu.place));
    let text = format!("{what} on {} ({cause}).", some_of(&places));
    Some(Finding::new(code, text, count, 0.0).at(places))
}

pub fn of_machine(run: &Run) -> Option<Finding> {
    let gpus = run.nodes.iter().flat_map(of_node).filter(|gpu| !gpu.is_of_programs);
    finding(FindingCode::GpuXid, "any is a fault", gpus)
}

pub fn of_programs(run: &Run) -> Option<Finding> {
    let nodes = run.nodes.iter().filter(|node| !has_shared_gpus(node));
    let gpus = nodes.flat_map(of_node).filter(|gpu| gpu.is_of_programs);
    finding(FindingCode::GpuAppXid, "a program that fails or is killed causes those", gpus)
}

/// Whether a program caused one on a GPU that other jobs may have used too.
pub fn has_unknown_culprit(node: &NodeRun) -> bool {
    has_shared_gpus(node) && of_node(node).any(|gpu| gpu.is_of_programs)
}
