//! The jobs that ended in the period, summed by user and by account.

use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::groups::Group;
use super::row::{Row, Weight};
use crate::report::judge::Usage;
use crate::report::settings::Settings;

#[derive(Clone, Debug, Default)]
pub struct Sum {
    /// The user or the account, if it is known.
    pub name: Option<Rc<str>>,
    pub jobs: usize,
    pub cores: Usage,
    pub gpus: Usage,
    /// In core-seconds and GPU-seconds: each job's idle time, or its waste if that is more.
    pub unused: [f64; 2],
}

/// The worst first.
pub fn by(
    name_of: fn(&Row) -> Option<Rc<str>>,
    rows: &[Row],
    groups: &[Group],
    settings: &Settings,
) -> Vec<Sum> {
    let mut sums = FxHashMap::<_, Sum>::default();
    for row in rows.iter().filter(|row| !row.is_running()) {
        let sum = sums.entry(name_of(row)).or_default();
        sum.jobs += 1;
        sum.cores += row.cores;
        sum.gpus += row.gpus;
        for (unused, usage) in sum.unused.iter_mut().zip([row.cores, row.gpus]) {
            *unused += usage.idle.max(usage.wasted);
        }
    }
    for group in groups.iter().filter(|group| !rows[group.members[0]].is_running()) {
        let sum = sums.entry(name_of(&rows[group.members[0]])).or_default();
        sum.cores.wasted += group.further_waste.core_seconds;
        sum.gpus.wasted += group.further_waste.gpu_seconds;
    }
    let mut sums = Vec::from_iter(sums.into_iter().map(|(name, sum)| Sum { name, ..sum }));
    let weight = |sum: &Sum| Weight::of([sum.cores, sum.gpus], settings);
    sums.sort_by(|a, b| weight(a).worst_first(weight(b)).then_with(|| a.name.cmp(&b.name)));
    sums
}
