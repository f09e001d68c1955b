//! From runs to totals and findings. Nothing here rests on time that was not measured, or on a
//! grant that is not known.

mod finding;
mod load;
mod machine;
mod summary;
mod totals;
mod trust;
mod work;

use super::run::Run;
use super::settings::Settings;
pub use finding::{Finding, Waste};
pub use load::judge_short_jobs;
pub use summary::{JobBrief, JobFacts, Summary, Usage};
pub use totals::Totals;
pub use trust::archive_caveats;
pub use work::Outlier;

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
            node_outlier: work::node_outlier(&run),
            gpu_outlier: work::gpu_outlier(&run),
            run,
        }
    }
}

pub fn summarise(run: &Run, settings: &Settings) -> Summary {
    let mut findings = Vec::new();
    if run.job.is_some() {
        findings.extend(load::findings(run, settings));
        findings.extend(work::findings(run, settings));
        findings.sort_by(|a, b| b.waste.weight(settings).total_cmp(&a.waste.weight(settings)));
    }
    findings.extend(machine::findings(run, settings));
    for (code, remedy) in &settings.remedies {
        for finding in findings.iter_mut().filter(|finding| finding.code == code.name()) {
            finding.remedy.clone_from(remedy);
        }
    }
    Summary::new(run, findings, trust::caveats(run, settings))
}
