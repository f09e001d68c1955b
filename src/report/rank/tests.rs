use proptest::prelude::*;

use super::*;
use crate::report::judge::{JobFacts, Usage};

const DAY: f64 = 86400.0;

/// A job of 16 cores that is busy for this share of its time, with a finding if that is under half.
fn job(id: &str, start: f64, end: f64, busy: f64) -> JobBrief {
    let (seconds, user) = (Some(end - start), Some("ada".into()));
    let job =
        JobFacts { id: id.into(), user, start, end, seconds, nodes: 1, ..JobFacts::default() };
    let granted = 16.0 * (end - start);
    let (idle, has_finding) = (granted * (1.0 - busy), busy < 0.5 && end - start >= 300.0);
    let cores = Usage { granted, idle, wasted: if has_finding { idle } else { 0.0 } };
    let codes = if has_finding { "cpu_idle" } else { "" }.into();
    JobBrief { job, cores, codes, ..JobBrief::default() }
}

fn with(mut brief: JobBrief, change: impl FnOnce(&mut JobFacts)) -> JobBrief {
    change(&mut brief.job);
    brief
}

fn rank(files: &[Vec<JobBrief>], period: TimeSpan) -> Ranking {
    let mut builder = RankingBuilder::new(period, false).unwrap();
    for (number, jobs) in files.iter().enumerate() {
        for job in jobs {
            builder.add_saved(number as u32, job.clone(), b"").unwrap();
        }
    }
    builder.finish(false, &Settings::default()).unwrap()
}

fn rows(files: &[Vec<JobBrief>]) -> Vec<Row> {
    rank(files, TimeSpan::ALWAYS).rows
}

#[test]
fn a_small_idle_job_comes_before_a_large_busy_one() {
    let jobs = vec![job("1", 0.0, 100.0 * DAY, 0.96), job("2", 0.0, 600.0, 0.002)];
    assert_eq!(Vec::from_iter(rows(&[jobs]).iter().map(|row| &*row.id)), ["2", "1"]);
}

#[test]
fn one_id_is_another_job_for_another_owner_cluster_run_or_time() {
    let first = with(job("7", 0.0, 600.0, 0.9), |job| {
        (job.cluster, job.restarts) = (Some("north".into()), Some(0));
    });
    let count = |change: fn(&mut JobFacts)| {
        rows(&[vec![first.clone()], vec![with(first.clone(), change)]]).len()
    };
    assert_eq!(count(|_| {}), 1);
    assert_eq!(count(|job| (job.cluster, job.user, job.restarts) = (None, None, None)), 1);
    assert_eq!(count(|job| job.start += 3.0), 1);
    assert_eq!(count(|job| job.user = Some("bob".into())), 2);
    assert_eq!(count(|job| job.cluster = Some("south".into())), 2);
    assert_eq!(count(|job| job.restarts = Some(1)), 2);
    assert_eq!(count(|job| (job.start, job.end, job.restarts) = (598.0, 900.0, None)), 2);
}

#[test]
fn a_whole_job_replaces_its_part_and_the_steps_of_release_0_2() {
    let whole = with(job("7", 0.0, 900.0, 0.9), |job| job.nodes = 2);
    let step = |start| with(job("7", start, start + 100.0, 0.9), |job| job.seconds = None);
    let part = job("7", 0.0, 900.0, 0.9);
    let kept = rows(&[vec![step(0.0), step(400.0), step(800.0)], vec![whole], vec![part]]);
    assert_eq!(Vec::from_iter(kept.iter().map(|row| row.nodes)), [2]);
}

#[test]
fn short_jobs_are_judged_by_their_sum_once_they_are_many_or_an_array() {
    let short =
        |n: usize| job(&n.to_string(), n as f64 * 200.0, n as f64 * 200.0 + 160.0, 1.0 / 16.0);
    let task = |n| with(short(n), |job| job.array_id = Some(format!("0_{n}")));
    for (jobs, is_folded) in [
        (Vec::from_iter((0..4).map(short)), false),
        (Vec::from_iter((0..40).map(short)), true),
        (Vec::from_iter((0..2).map(task)), true),
    ] {
        let (idle, count) = (jobs.len() as f64 * 15.0 * 160.0, jobs.len());
        let ranking = rank(&[jobs], TimeSpan::ALWAYS);
        assert_eq!(ranking.folded().count(), if is_folded { 1 } else { count });
        assert_eq!(ranking.users[0].cores.wasted, if is_folded { idle } else { 0.0 });
        assert!(ranking.groups.iter().all(|group| group.codes == "cpu_serial"));
    }
}

#[test]
fn short_jobs_that_waited_are_told_what_for_and_not_to_ask_for_fewer_cores() {
    let code_of_saved_jobs = |waits: &str, idle: f64| {
        let entry = |n: u32| {
            let (start, end) = (n * 200, n * 200 + 100);
            serde_json::from_str(&format!(
                r#"{{"job": {{"id": "{n}", "uid": 7, "start": {start}, "end": {end}, "nodes": 1}},
                    "totals": {{"granted_core_seconds": 800, "idle_core_seconds": {idle}, {waits}}},
                    "findings": []}}"#
            ))
            .unwrap()
        };
        rank(&[(0..5).map(entry).collect()], TimeSpan::ALWAYS).groups.remove(0).codes
    };
    let both = r#""io_wait_percent": 60, "memory_wait_percent": 20"#;
    assert_eq!(code_of_saved_jobs(both, 600.0), "io_wait");
    assert_eq!(code_of_saved_jobs(both, 10.0), "");
    assert_eq!(code_of_saved_jobs(r#""memory_wait_percent": 20"#, 600.0), "memory_wait");
    assert_eq!(code_of_saved_jobs(r#""io_wait_percent": 20"#, 600.0), "cpu_idle");
}

#[test]
fn jobs_of_other_names_or_findings_are_not_alike() {
    let named = |name: &str, n: usize, busy| {
        with(job(&format!("{name}{n}"), 0.0, 600.0, busy), |job| {
            job.name = Some(format!("{name}{n}"))
        })
    };
    let mut jobs = Vec::from_iter((0..5).map(|n| named("fold_", n, 0.9)));
    jobs.extend([named("fold_", 5, 0.1), named("dock_", 6, 0.9)]);
    let ranking = rank(&[jobs], TimeSpan::ALWAYS);
    let lines = ranking.folded().map(|line| match line {
        Line::Job(row) => row.name.as_deref(),
        Line::Group(group) => group.name.as_deref(),
    });
    assert_eq!(Vec::from_iter(lines.flatten()), ["fold_5", "fold_*", "dock_6"]);
}

/// What the timer saves of one day: the jobs that ended in it, and those running at its end.
fn saved_day(jobs: &[JobBrief], day: u32) -> Vec<JobBrief> {
    let (start, end) = (f64::from(day) * DAY, f64::from(day + 1) * DAY);
    let of_day = jobs.iter().filter(|it| it.job.end >= start && it.job.start < end);
    let so_far =
        |it: &JobBrief| with(job(&it.job.id, it.job.start, end, 0.9), |job| job.running = true);
    of_day.map(|it| if it.job.end < end { it.clone() } else { so_far(it) }).collect()
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn each_job_counts_once_in_the_period_of_its_end(
        times in prop::collection::vec((0..72_u32, 1..48_u32, 0..=4_u32), 1..30),
        days in Just(vec![0, 1, 2, 3, 4, 1, 3]).prop_shuffle(),
        cut_hour in 1..120_u32,
    ) {
        let hours = |count: u32| f64::from(count) * 3600.0;
        let jobs = Vec::from_iter(times.iter().enumerate().map(|(n, &(start, length, busy))| {
            job(&n.to_string(), hours(start), hours(start + length), f64::from(busy) / 4.0)
        }));
        let files = Vec::from_iter(days.iter().map(|&day| saved_day(&jobs, day)));
        let whole = rank(&files, TimeSpan::ALWAYS);
        prop_assert_eq!((whole.rows.len(), whole.total.jobs), (jobs.len(), jobs.len()));
        prop_assert_eq!(whole.total.cores.wasted, jobs.iter().map(|it| it.cores.wasted).sum::<f64>());
        prop_assert!(whole.rows.is_sorted_by(|a, b| a.cores.wasted >= b.cores.wasted));

        let cut = hours(cut_hour);
        let before = rank(&files, TimeSpan { start: 0.0, end: cut });
        let mut sum = rank(&files, TimeSpan { start: cut, ..TimeSpan::ALWAYS }).total.cores;
        sum += before.total.cores;
        prop_assert_eq!(sum, whole.total.cores);
        let running = jobs.iter().filter(|it| it.job.start < cut && cut <= it.job.end).count();
        prop_assert_eq!(before.rows.iter().filter(|row| row.is_running()).count(), running);
    }
}
