//! From runs to totals and findings. Nothing here rests on time that was not measured, or on a
//! grant that is not known.

mod board;
mod bottleneck;
mod finding;
mod job;
mod machine;
mod summary;
mod topdown;
mod totals;
mod trust;
mod xid;

use super::run::Run;
use super::settings::Settings;
pub use finding::{Finding, Waste};
pub use job::{JobSum, Outlier, judge_short_jobs};
pub use summary::{JobBrief, JobFacts, Summary, Usage, WaitPercents};
pub use topdown::Topdown;
pub use totals::Totals;
pub use trust::archive_caveats;

pub struct Assessment {
    pub run: Run,
    pub summary: Summary,
    pub node_outlier: Option<Outlier>,
    pub gpu_outlier: Option<Outlier>,
}

impl Assessment {
    pub fn of(run: Run, settings: &Settings) -> Self {
        Self {
            summary: summarise(&run, settings),
            node_outlier: job::node_outlier(&run),
            gpu_outlier: job::gpu_outlier(&run),
            run,
        }
    }
}

pub fn summarise(run: &Run, settings: &Settings) -> Summary {
    let mut findings = match run.job {
        Some(_) => job::findings(run, settings),
        None => Vec::from_iter(xid::of_programs(run)),
    };
    findings.extend(machine::findings(run, settings));
    findings.extend(board::findings(run, settings));
    for (code, remedy) in &settings.remedies {
        for finding in findings.iter_mut().filter(|finding| finding.is(*code)) {
            finding.remedy.clone_from(remedy);
        }
    }
    let bottleneck = bottleneck::of(run, &findings, settings);
    Summary::new(run, findings, bottleneck, trust::caveats(run, settings))
}
