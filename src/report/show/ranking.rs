//! The document of many jobs, the most wasteful first.

use super::document::{Document, ReportCell, ReportTable, UNKNOWN};
use super::figures::{hours, percentage, period};
use crate::report::judge::{Assessment, UserWaste, Waste};
use crate::report::series::TimeSpan;
use crate::report::words::{count, counted, duration};

pub fn document(jobs: &[Assessment], users: &[UserWaste], shown: usize) -> Document {
    let Some(span) = jobs.iter().map(|job| job.run.span).reduce(TimeSpan::join) else {
        return Document {
            title: "No job in these archives matches".into(),
            ..Document::default()
        };
    };
    let sum = |of: fn(Waste) -> f64| jobs.iter().map(|job| of(job.waste())).sum::<f64>();
    let (cores, gpus) = (sum(|waste| waste.core_seconds), sum(|waste| waste.gpu_seconds));
    let has_cores = jobs.iter().any(|job| job.known_waste()[0].is_some());
    let has_gpus = jobs.iter().any(|job| job.known_waste()[1].is_some());
    // The bar is the row's share of all the waste.
    let wasted = |[core_seconds, gpu_seconds]: [Option<f64>; 2]| {
        [("Core-hours", core_seconds, cores), ("GPU-hours", gpu_seconds, gpus)].map(
            |(heading, own, all)| {
                ReportCell::figure(heading, own, hours)
                    .with_bar(own.filter(|_| all > 0.0).map(|own| own / all))
            },
        )
    };
    let job_row = |job: &Assessment| {
        let (identity, totals) = (job.run.job.clone().unwrap_or_default(), &job.totals);
        let codes: Vec<_> = job.findings.iter().map(|finding| finding.code.name()).collect();
        let mut cells = vec![
            ReportCell::text("Job", &identity.id),
            ReportCell::text("User", identity.owner().as_deref().unwrap_or(UNKNOWN)),
            ReportCell::figure("Time", Some(job.run.span.seconds()), duration),
            ReportCell::figure("CPU", totals.cpu_percent, percentage),
            ReportCell::figure("GPU", totals.gpu_busy_percent, percentage),
        ];
        cells.extend(wasted(job.known_waste()));
        cells.push(ReportCell::text("Findings", &codes.join(" ")));
        (identity.id, cells)
    };
    let user_row = |sum: &UserWaste| {
        let user = sum.user.as_deref().unwrap_or(UNKNOWN);
        let mut cells = vec![
            ReportCell::text("User", user),
            ReportCell::figure("Jobs", Some(sum.jobs as f64), count),
        ];
        cells.extend(wasted([sum.wasted_core_seconds, sum.wasted_gpu_seconds]));
        (user.into(), cells)
    };
    let title = |what: &str, all: usize| match all > shown {
        true => format!("{what}: the first {shown} of {all}"),
        false => what.into(),
    };
    let has_owners = users.iter().any(|sum| sum.user.is_some());
    let tables = [
        ReportTable::new(
            &title("Wasted, by job", jobs.len()),
            None,
            jobs.iter().take(shown).map(job_row).collect(),
        ),
        ReportTable::new(
            &title("Wasted, by user", users.len()),
            None,
            users.iter().take(shown).map(user_row).collect(),
        )
        .filter(|_| has_owners && (has_cores || has_gpus)),
    ];
    let amounts = [(has_cores, cores, "core-hours"), (has_gpus, gpus, "GPU-hours")];
    let amounts = amounts
        .iter()
        .filter(|known| known.0)
        .map(|(_, all, unit)| format!("{} {unit}", hours(*all)));
    let mut identity = vec![period(span)];
    identity.extend(
        amounts.reduce(|a, b| format!("{a} and {b}")).map(|all| format!("{all} were wasted")),
    );
    let unknown = jobs.iter().filter(|job| job.known_waste()[0].is_none()).count();
    let unknown = (unknown > 0).then(|| {
        format!(
            "Wasted core-hours are unknown for {}: shared CPUs, or no CPU time.",
            counted(unknown, "job")
        )
    });
    Document {
        title: format!("{}, the most wasteful first", counted(jobs.len(), "job")),
        identity,
        trust: unknown.into_iter().collect(),
        tables: tables.into_iter().flatten().collect(),
        ..Document::default()
    }
}
