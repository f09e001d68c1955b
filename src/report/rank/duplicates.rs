//! Leaves one row for each run, of all that the archives and the saved rankings have of it,
//! and one job for each task of an array.

use std::cmp::Reverse;
use std::hash::{BuildHasher, Hash};

use rustc_hash::FxBuildHasher;

use super::row::{Origin, Row, may_be_same};

pub fn remove(rows: &mut Vec<Row>) {
    let mut is_duplicate = vec![false; rows.len()];
    for mut indexes in sharing(rows.iter().map(|row| Some(&row.id))) {
        indexes.sort_by(|&a, &b| rows[a].span.start.total_cmp(&rows[b].span.start));
        for rivals in overlapping(&mut indexes, rows) {
            rivals.sort_by_key(|&index| Reverse(preference(&rows[index])));
            let mut kept: Vec<&Row> = Vec::new();
            for &index in &*rivals {
                is_duplicate[index] = kept.iter().any(|kept| is_same_run(kept, &rows[index]));
                kept.extend((!is_duplicate[index]).then_some(&rows[index]));
            }
        }
    }
    let mut is_duplicate = is_duplicate.into_iter();
    rows.retain(|_| is_duplicate.next() == Some(false));
}

/// A job that an array's task submits inherits the task's environment, and so its array id. It has
/// a higher number than the task, which alone keeps the id.
pub fn drop_inherited_array_ids(rows: &mut [Row]) {
    fn claim(row: &Row) -> Option<impl Hash + Eq> {
        Some((row.array_id.as_ref()?, &row.cluster, row.uid))
    }
    for indexes in sharing(rows.iter().map(claim)) {
        let number = |index: usize| rows[index].id.parse::<u64>().ok();
        let is_heir = |&index: &usize| {
            let rivals =
                indexes.iter().filter(|&&other| claim(&rows[other]) == claim(&rows[index]));
            rivals.filter_map(|&other| number(other)).any(|other| Some(other) < number(index))
        };
        for index in Vec::from_iter(indexes.iter().copied().filter(is_heir)) {
            (rows[index].array_id, rows[index].has_inherited_array_id) = (None, true);
        }
    }
}

/// The indexes of the rows that have one key, for each key that several have. Now and then two keys
/// are taken for one. Sorting hashes takes a fraction of the memory of a map.
fn sharing(keys: impl Iterator<Item = Option<impl Hash>>) -> Vec<Vec<usize>> {
    let hashed = |(index, key): (usize, Option<_>)| Some((FxBuildHasher.hash_one(key?), index));
    let mut hashes = Vec::from_iter(keys.enumerate().filter_map(hashed));
    hashes.sort_unstable();
    let shared = hashes.chunk_by(|a, b| a.0 == b.0).filter(|same| same.len() > 1);
    shared.map(|same| same.iter().map(|&(_, index)| index).collect()).collect()
}

/// Cuts rows that are in the order of their starts wherever no row spans the cut. An id that
/// recurs a great many times then costs no more than as many different ids.
fn overlapping<'a>(mut indexes: &'a mut [usize], rows: &[Row]) -> Vec<&'a mut [usize]> {
    let mut groups = Vec::new();
    while let Some(&first) = indexes.first() {
        let mut end = rows[first].span.end;
        let later = indexes[1..].iter().map(|&index| rows[index].span).take_while(|span| {
            let overlaps = span.start <= end;
            end = end.max(span.end);
            overlaps
        });
        let count = 1 + later.count();
        let (group, rest) = indexes.split_at_mut(count);
        groups.push(group);
        indexes = rest;
    }
    groups
}

/// The row that knows most of the job is the best.
fn preference(row: &Row) -> impl Ord + use<> {
    let is_recent = !matches!(row.origin, Origin::SavedByRelease02(_));
    let seconds = row.span.seconds().round() as u64;
    (row.standing, row.nodes, is_recent, seconds, Reverse(row.caveats), row.origin)
}

/// The archives list each run once, and so does each saved ranking. Between those, an id names one
/// run only at one time, since a scheduler uses its ids again, and for each run of a requeued job.
fn is_same_run(one: &Row, other: &Row) -> bool {
    let (a, b) = (one.span, other.span);
    let common = a.end.min(b.end) - a.start.max(b.start);
    one.origin.file() != other.origin.file()
        && one.is_of_same_job(other)
        && may_be_same(&one.restarts, &other.restarts)
        && common >= a.seconds().min(b.seconds()) / 2.0
}
