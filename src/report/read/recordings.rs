//! Puts a robot's recordings in the order in which they were made.

use std::path::Path;

use super::node::WholeNode;
use crate::report::run::Run;

/// A run for each recording, or else one for all the nodes.
pub fn runs(mut wholes: Vec<WholeNode>) -> Vec<Run> {
    if !wholes.iter().all(|whole| whole.is_recording) {
        return Vec::from_iter(Run::of(wholes.into_iter().map(|whole| whole.run).collect()));
    }
    wholes.sort_by(|a, b| a.run.span.start.total_cmp(&b.run.span.start));
    // A robot's clock may be unset, but the recorder numbers the archives of a directory in order.
    let directory = wholes.first().and_then(|whole| whole.archive.parent());
    let is_numbered = |whole: &WholeNode| {
        whole.archive.parent() == directory && recorders_number(&whole.archive).is_some()
    };
    if wholes.iter().all(is_numbered) {
        wholes.sort_by_key(|whole| recorders_number(&whole.archive));
    }
    wholes.into_iter().filter_map(|whole| Run::of(vec![whole.run])).collect()
}

fn recorders_number(archive: &Path) -> Option<u32> {
    archive.file_name()?.to_str()?.strip_prefix("hwperf-")?.parse().ok()
}
