//! A finding, its remedy, and what it wasted.

use serde::{Deserialize, Serialize};

use crate::report::settings::{FindingCode, Settings};

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Waste {
    #[serde(rename = "wasted_core_seconds")]
    pub core_seconds: f64,
    #[serde(rename = "wasted_gpu_seconds")]
    pub gpu_seconds: f64,
}

impl Waste {
    pub(super) fn of_cores(core_seconds: f64) -> Self {
        Self { core_seconds, gpu_seconds: 0.0 }
    }

    pub(super) fn of_gpus(gpu_seconds: f64) -> Self {
        Self { core_seconds: 0.0, gpu_seconds }
    }

    /// A job's waste, from the codes and the waste of its findings. Those about unused GPUs, little
    /// used ones and low SM activity are of different GPUs, so they add up. Any others may describe
    /// the same lost time, so the largest counts.
    pub(super) fn of_findings<'a>(findings: impl Iterator<Item = (&'a str, Self)>) -> Self {
        let (mut idle_gpus, mut most) = (Self::default(), Self::default());
        for (code, waste) in findings {
            match code {
                "gpu_unused" | "gpu_low" | "gpu_sm_low" => idle_gpus += waste,
                _ => most = most.larger(waste),
            }
        }
        most.larger(idle_gpus)
    }

    fn larger(self, other: Self) -> Self {
        Self {
            core_seconds: self.core_seconds.max(other.core_seconds),
            gpu_seconds: self.gpu_seconds.max(other.gpu_seconds),
        }
    }

    /// In core-seconds.
    pub fn weight(self, settings: &Settings) -> f64 {
        self.core_seconds + self.gpu_seconds * f64::from(settings.cores_per_gpu)
    }
}

impl std::ops::AddAssign for Waste {
    fn add_assign(&mut self, other: Self) {
        self.core_seconds += other.core_seconds;
        self.gpu_seconds += other.gpu_seconds;
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Finding {
    /// The name of a [`FindingCode`]. A ranking that a later release saved may have others.
    pub code: String,
    /// A sentence with the figure and the threshold.
    pub text: String,
    pub remedy: String,
    /// Both are percentages, or counts of errors.
    pub figure: f64,
    pub threshold: f64,
    pub machine_fault: bool,
    /// Nodes, or GPUs as `node1 gpu0`. None if it is about the whole job.
    pub places: Vec<String>,
    #[serde(flatten)]
    pub waste: Waste,
}

impl Finding {
    pub(super) fn new(code: FindingCode, text: String, figure: f64, threshold: f64) -> Self {
        let (remedy, machine_fault) = (remedy(code).into(), code.is_machine_fault());
        let (places, waste) = Default::default();
        Self { code: code.name(), text, remedy, figure, threshold, machine_fault, places, waste }
    }

    pub(super) fn is(&self, code: FindingCode) -> bool {
        self.code == code.name()
    }

    pub(super) fn at(self, places: Vec<String>) -> Self {
        Self { places, ..self }
    }

    pub(super) fn wasting(self, waste: Waste) -> Self {
        Self { waste, ..self }
    }

    pub(super) fn with_remedy(self, remedy: &str) -> Self {
        Self { remedy: remedy.into(), ..self }
    }
}

fn remedy(code: FindingCode) -> &'static str {
    use FindingCode::*;
    match code {
        GpuUnused => "Ask for fewer GPUs, or make the program use each one.",
        GpuLow => "Feed the GPU faster (larger batches, more loaders), or ask for a MIG slice.",
        CpuSerial => "Ask for one core, or start the program with threads or with srun.",
        CpuIdle => "Ask for fewer cores, or look for waits on files or other tasks.",
        Imbalance => "Share the work more evenly. If it is even, report the slow node.",
        Collapse => "Look in the job's output at that time for a hang or a dead task.",
        MemoryUnused => "Ask for less memory, and the job may start sooner.",
        OomKilled => "Ask for more memory, or use less.",
        CpuWait => "Start no more threads and tasks than the job has cores.",
        IoWait => "Read and write in larger pieces, sync less often, or use faster storage.",
        MemoryWait => "Ask for more memory, or work on less data at a time.",
        GpuSmLow => "Give each kernel more work (larger batches), or ask for a MIG slice.",
        GpuStarved => "Ask for more cores for each GPU, or move work from them to the GPU.",
        GpuImbalance => "Share the work more evenly among the GPUs, or ask for fewer.",
        IdleStretch => "Do what the job did then in a smaller job of its own.",
        GpuAppXid => "Look for a CUDA error in the job's output, and try compute-sanitizer.",
        GpuLost => "Report the node, and run the job again.",
        GpuXid => "Report the node, and check the job's results.",
        GpuEcc => "Report the node, and check the job's results.",
        GpuThrottled => "Report the node: its cooling needs a look.",
        Overcurrent => "Choose a lower power mode, or check the supply.",
        ThermalThrottled => "Check the fan and the airflow, or choose a lower power mode.",
        SupplySag => "Check the battery, its cables and what else draws on it at that time.",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lost_time_counts_once_however_many_findings_describe_it() {
        let of = |findings: &[(FindingCode, Waste)]| {
            let named = Vec::from_iter(findings.iter().map(|(code, waste)| (code.name(), *waste)));
            Waste::of_findings(named.iter().map(|(code, waste)| (&**code, *waste)))
        };
        use FindingCode::*;
        let (cores, gpus) = (Waste::of_cores, Waste::of_gpus);
        assert_eq!(of(&[(CpuIdle, cores(9.0)), (Imbalance, cores(4.0))]), cores(9.0));
        let idle = [(GpuUnused, gpus(3.0)), (GpuLow, gpus(2.0))];
        assert_eq!(of(&[idle[0], idle[1], (Imbalance, gpus(4.0))]), gpus(5.0));
        assert_eq!(of(&[idle[0], idle[1], (Collapse, gpus(7.0))]), gpus(7.0));
    }
}
