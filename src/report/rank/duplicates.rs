//! Leaves one row for each run, of all that the archives and the saved rankings have of it.

use std::cmp::Reverse;
use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;

use super::row::{Origin, Row, may_be_same};

pub fn remove(rows: &mut Vec<Row>) {
    let key = |(index, row): (usize, &Row)| (FxBuildHasher.hash_one(&row.id), index);
    let mut by_id: Vec<_> = rows.iter().enumerate().map(key).collect();
    by_id.sort_unstable();
    let mut is_duplicate = vec![false; rows.len()];
    for of_one_id in by_id.chunk_by(|a, b| a.0 == b.0).filter(|rows| rows.len() > 1) {
        let mut indexes = Vec::from_iter(of_one_id.iter().map(|&(_, index)| index));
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
    (row.standing, row.nodes, is_recent, row.span.seconds().round() as u64, row.origin)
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
