//! Folds the tasks of an array, and a user's many like jobs, and judges them by their sum.

use std::hash::{Hash, Hasher};
use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::row::Row;
use crate::report::judge::{JobSum, Usage, Waste, judge_short_jobs};
use crate::report::settings::Settings;

const FEWEST_TASKS: usize = 2;
const FEWEST_LIKE_JOBS: usize = 5;

pub struct Group {
    /// The places of its jobs in the ranking, the worst first.
    pub members: Vec<usize>,
    /// The jobs' name, or the start of their names and `*`.
    pub name: Option<String>,
    pub seconds: f64,
    pub cores: Usage,
    pub gpus: Usage,
    /// The part of its waste that no job's own finding has, since the jobs were too short.
    pub further_waste: Waste,
    /// Of the findings of its jobs and of its own, with spaces between them.
    pub codes: String,
    /// The code of the bottleneck, if all its jobs have the same.
    pub bottleneck: Option<Rc<str>>,
    pub lacks_nodes: bool,
}

/// Compares rows by what makes them fold together.
struct Likeness<'a>(&'a Row);

impl Likeness<'_> {
    fn key(&self) -> impl Hash + Eq {
        let row = self.0;
        let size = (row.nodes, row.missing_nodes, row.cpu_count, row.gpu_count);
        let kind = row.array().ok_or((row.name.as_deref().map(stem), size, &row.codes));
        (&row.user, row.uid, &row.cluster, &row.account, row.is_running(), kind)
    }
}

impl Hash for Likeness<'_> {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.key().hash(hasher);
    }
}

impl PartialEq for Likeness<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.key() == other.key()
    }
}

impl Eq for Likeness<'_> {}

/// People number their jobs, so a name counts up to its first digit.
fn stem(name: &str) -> &str {
    name.split(|c: char| c.is_ascii_digit()).next().unwrap_or(name)
}

/// The rows are in the order of the ranking, and the groups come in that of their worst jobs.
pub fn fold(rows: &[Row], settings: &Settings) -> Vec<Group> {
    let mut alike = FxHashMap::<_, Vec<usize>>::default();
    // Jobs whose owner is not known may be anybody's.
    let is_owned = |row: &Row| row.user.is_some() || row.uid.is_some() || row.array_id.is_some();
    for (place, row) in rows.iter().enumerate().filter(|(_, row)| is_owned(row)) {
        alike.entry(Likeness(row)).or_default().push(place);
    }
    let fewest = |row: &Row| if row.array().is_some() { FEWEST_TASKS } else { FEWEST_LIKE_JOBS };
    let many = alike.into_iter().filter(|(first, members)| members.len() >= fewest(first.0));
    let mut groups = Vec::from_iter(many.map(|(_, members)| Group::of(members, rows, settings)));
    groups.sort_unstable_by_key(|group| group.members[0]);
    groups
}

impl Group {
    fn of(members: Vec<usize>, rows: &[Row], settings: &Settings) -> Self {
        let (mut all, mut short) = (JobSum::default(), JobSum::default());
        let (mut codes, mut lacks_nodes) = (Vec::new(), false);
        let (first, mut has_one_name) = (&rows[members[0]], true);
        let mut bottleneck = first.bottleneck.clone();
        for row in members.iter().map(|&place| &rows[place]) {
            add(&mut all, row);
            if row.seconds < settings.min_measured.as_secs_f64() {
                add(&mut short, row);
            }
            for code in row.codes.split_whitespace() {
                codes.extend((!codes.contains(&code)).then_some(code));
            }
            bottleneck.take_if(|code| row.bottleneck.as_ref() != Some(code));
            lacks_nodes |= row.missing_nodes > 0;
            has_one_name &= row.name == first.name;
        }
        let found = judge_short_jobs(&short, settings);
        let (code, further_waste) = found.map(|(code, waste)| (code.name(), waste)).unzip();
        codes.extend(code.as_deref().filter(|code| !codes.contains(code)));
        let ([mut cores, mut gpus], further_waste) = (all.usage, further_waste.unwrap_or_default());
        cores.wasted += further_waste.core_seconds;
        gpus.wasted += further_waste.gpu_seconds;
        let name = first.name.as_deref().map(|name| match has_one_name {
            true => name.into(),
            false => format!("{}*", stem(name)),
        });
        let (seconds, codes) = (all.seconds, codes.join(" "));
        Self { members, name, seconds, cores, gpus, further_waste, codes, bottleneck, lacks_nodes }
    }
}

fn add(sum: &mut JobSum, row: &Row) {
    sum.seconds += row.seconds;
    sum.usage[0] += row.cores;
    sum.usage[1] += row.gpus;
    sum.has_gpus |= row.gpu_count > 0;
    let seconds = |percent| row.seconds * f64::from(percent) / 100.0;
    sum.wait_seconds.cpu += seconds(row.waits.cpu);
    sum.wait_seconds.io += seconds(row.waits.io);
    sum.wait_seconds.memory += seconds(row.waits.memory);
}
