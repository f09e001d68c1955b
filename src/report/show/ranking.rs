//! The document of many jobs, the most wasteful first.

use super::document::{Document, ReportCell, ReportTable, UNKNOWN};
use super::figures::{hours, percentage, period, resource_hours};
use crate::report::judge::Usage;
use crate::report::rank::{Group, Line, Ranking, Row, Sum};
use crate::report::series::TimeSpan;
use crate::report::words::{count, counted, duration};
use crate::text::shorten;

const LONGEST_NAME: usize = 20;

pub fn document(ranking: &Ranking, shown: usize, array: Option<&str>) -> Document {
    let Some(span) = ranking.rows.iter().map(|row| row.span).reduce(TimeSpan::join) else {
        return Document {
            title: "No job in these archives matches".into(),
            ..Document::default()
        };
    };
    let (Ranking { rows, total, .. }, jobs) = (ranking, ranking.rows.len());
    let mut clusters = rows.iter().filter_map(|row| row.cluster.as_ref());
    let has_clusters = clusters.next().is_some_and(|first| clusters.any(|other| other != first));
    let tables = Tables { ranking, shown, has_clusters };
    let (title, tables) = match array {
        Some(array) => (format!("Array {array}: {}", counted(jobs, "task")), tables.of_array()),
        None => (counted(jobs, "job"), tables.of_all()),
    };
    let mut identity = vec![period(span)];
    let usage = [total.cores, total.gpus];
    if let Some(wasted) = resource_hours(usage.map(Usage::known_waste)) {
        let granted = resource_hours(usage.map(Usage::known_grant));
        let of = granted.map(|granted| format!(", of {granted} granted")).unwrap_or_default();
        identity.push(format!("{wasted} were wasted{of}"));
    }
    Document {
        title: format!("{title}, the most wasteful first"),
        identity,
        trust: caveats(rows),
        tables: tables.into_iter().flatten().collect(),
        ..Document::default()
    }
}

fn caveats(rows: &[Row]) -> Vec<String> {
    let of = |holds: fn(&Row) -> bool, say: fn(String) -> String| {
        let jobs = rows.iter().filter(|row| holds(row)).count();
        (jobs > 0).then(|| say(counted(jobs, "job")))
    };
    let caveats = [
        of(Row::is_running, |jobs| {
            format!("The sums leave out {jobs} still running: a job counts when it ends.")
        }),
        of(
            |row| row.missing_nodes > 0,
            |jobs| {
                format!(
                    "Only some nodes are counted for {jobs}: the others ran no step, as when a \
                     script lacks srun, or are not in these archives."
                )
            },
        ),
        of(
            |row| row.cores.known_waste().is_none(),
            |jobs| {
                format!(
                    "Core-hours are unknown for {jobs}: no known grant, shared CPUs, or no CPU time."
                )
            },
        ),
        of(
            |row| row.gpu_count > 0 && row.gpus.known_waste().is_none(),
            |jobs| format!("GPU-hours are unknown for {jobs}: no known grant, or shared GPUs."),
        ),
    ];
    caveats.into_iter().flatten().collect()
}

struct Tables<'a> {
    ranking: &'a Ranking,
    shown: usize,
    has_clusters: bool,
}

/// What a job and a group of them have in common in a table.
struct ShownJob<'a> {
    label: String,
    /// The job itself, or the group's worst.
    row: &'a Row,
    name: Option<&'a str>,
    seconds: f64,
    usage: [Usage; 2],
    codes: &'a str,
    bottleneck: Option<&'a str>,
    /// Says that the figures are not those of all its nodes.
    part: Option<String>,
}

impl Tables<'_> {
    fn of_all(&self) -> Vec<Option<ReportTable>> {
        let ranking = self.ranking;
        let folded: usize = ranking.groups.iter().map(|group| group.members.len() - 1).sum();
        let mut jobs = self.jobs("By job", ranking.folded(), ranking.rows.len() - folded);
        if let Some(table) = &mut jobs {
            let mut note =
                "Core-h and GPU-h are the hours granted. Findings say what was wasted.".to_owned();
            if folded > 0 {
                note += " --array lists an array's tasks, and --csv every job.";
            }
            table.note = Some(note);
        }
        let users = self.sums("By user", "User", &ranking.users);
        vec![jobs, users, self.sums("By account", "Account", &ranking.accounts)]
    }

    fn of_array(&self) -> Vec<Option<ReportTable>> {
        let Ranking { rows, groups, .. } = self.ranking;
        vec![
            self.jobs("Together", groups.iter().map(Line::Group), groups.len()),
            self.jobs("By task", rows.iter().map(Line::Job), rows.len()),
        ]
    }

    fn table(
        &self,
        title: &str,
        rows: impl Iterator<Item = Vec<ReportCell>>,
        all: usize,
    ) -> Option<ReportTable> {
        let title = match all > self.shown {
            true => format!("{title}: the first {} of {all}", self.shown),
            false => title.into(),
        };
        ReportTable::new(
            &title,
            None,
            rows.take(self.shown).map(|it| (String::new(), it)).collect(),
        )
    }

    fn jobs<'a>(
        &'a self,
        title: &str,
        lines: impl Iterator<Item = Line<'a>>,
        all: usize,
    ) -> Option<ReportTable> {
        let jobs = lines.map(|line| match line {
            Line::Job(row) => ShownJob::of_job(row),
            Line::Group(group) => ShownJob::of_group(group, &self.ranking.rows[group.members[0]]),
        });
        self.table(title, jobs.map(|job| self.job_cells(job)), all)
    }

    fn job_cells(&self, job: ShownJob) -> Vec<ReportCell> {
        let text = |heading, text: Option<&str>| ReportCell::text(heading, text.unwrap_or(UNKNOWN));
        let mut cells = vec![
            ReportCell::text("Job", &job.label),
            text("Cluster", job.row.cluster.as_deref().filter(|_| self.has_clusters)),
            text("User", job.row.owner().as_deref()),
            text("Name", job.name.map(|name| shorten(name, LONGEST_NAME)).as_deref()).optional(),
            text("Account", job.row.account.as_deref()).optional(),
            ReportCell::figure("Time", Some(job.seconds), duration).optional(),
        ];
        cells.extend(self.usage_cells(job.usage, [None; 2]));
        cells.push(text("Bottleneck", job.bottleneck).optional());
        let marks = job.row.is_running().then_some("running".into()).into_iter().chain(job.part);
        let marks = marks.map(|mark| format!("({mark})"));
        let words = Vec::from_iter(marks.chain([job.codes.into()]));
        cells.push(ReportCell::text("Findings", words.join(" ").trim_end()));
        cells
    }

    fn sums(&self, title: &str, heading: &'static str, sums: &[Sum]) -> Option<ReportTable> {
        let Sum { cores, gpus, .. } = self.ranking.total;
        cores.known_waste().or(gpus.known_waste())?;
        sums.iter().find(|sum| sum.name.is_some())?;
        let rows = sums.iter().map(|sum| {
            let mut cells = vec![
                ReportCell::text(heading, sum.name.as_deref().unwrap_or(UNKNOWN)),
                ReportCell::figure("Jobs", Some(sum.jobs as f64), count),
            ];
            cells.extend(self.usage_cells([sum.cores, sum.gpus], sum.unused.map(Some)));
            cells
        });
        self.table(title, rows, sums.len())
    }

    /// The bar of the waste is its share of all that was wasted.
    fn usage_cells(&self, usage: [Usage; 2], unused: [Option<f64>; 2]) -> Vec<ReportCell> {
        let total = &self.ranking.total;
        let kinds = [("Core-h", total.cores), ("GPU-h", total.gpus)];
        let each =
            kinds.into_iter().zip(usage).zip(unused).map(|(((heading, all), own), unused)| {
                let wasted = own.known_waste();
                let share = wasted.filter(|_| all.wasted > 0.0).map(|wasted| wasted / all.wasted);
                [
                    ReportCell::figure(heading, own.known_grant(), hours),
                    ReportCell::figure("Busy", own.busy_percent(), percentage),
                    ReportCell::figure("Unused", wasted.and(unused), hours),
                    ReportCell::figure("Wasted", wasted, hours).with_bar(share),
                ]
            });
        each.flatten().collect()
    }
}

impl<'a> ShownJob<'a> {
    fn of_job(row: &'a Row) -> Self {
        let allocated = row.nodes + row.missing_nodes;
        Self {
            label: row.array_id.as_deref().unwrap_or(&row.id).into(),
            row,
            name: row.name.as_deref(),
            seconds: row.seconds,
            usage: [row.cores, row.gpus],
            codes: &row.codes,
            bottleneck: row.bottleneck.as_deref(),
            part: (row.missing_nodes > 0).then(|| format!("{} of {allocated} nodes", row.nodes)),
        }
    }

    fn of_group(group: &'a Group, worst: &'a Row) -> Self {
        let jobs = group.members.len();
        Self {
            label: match worst.array() {
                Some(array) => format!("{jobs} of {array}_*"),
                None => format!("{jobs} like {}", worst.id),
            },
            row: worst,
            name: group.name.as_deref(),
            seconds: group.seconds,
            usage: [group.cores, group.gpus],
            codes: &group.codes,
            bottleneck: group.bottleneck.as_deref(),
            part: group.lacks_nodes.then(|| "nodes missing".into()),
        }
    }
}
