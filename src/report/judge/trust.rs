//! Why a run's figures may fall short of what it did, and why it was not judged.

use super::totals::{is_unconfined, is_whole};
use super::xid;
use crate::report::account::Quantity::{self, *};
use crate::report::run::{Caveat, Ending, NodeRun, PartKind, Run};
use crate::report::settings::Settings;
use crate::report::words::{self, count, counted, duration, percent, some_of};

/// Every job has moments before its first step and after its last reading. A smaller share of its
/// time than this is not worth a sentence.
const NOTABLE_SHARE: f64 = 0.01;

/// The nodes of which one thing is said, with the figure of each.
struct Affected<'a> {
    nodes: Vec<&'a str>,
    figures: Vec<f64>,
    is_everywhere: bool,
}

impl<'a> Affected<'a> {
    /// `None` if no node has a figure above 0. `all` is the number of nodes that there are.
    fn of(figures: impl Iterator<Item = (&'a str, f64)>, all: Option<usize>) -> Option<Self> {
        let (nodes, figures): (Vec<_>, Vec<_>) = figures.filter(|node| node.1 > 0.0).unzip();
        let is_everywhere = nodes.len() > 1 && Some(nodes.len()) == all;
        (!nodes.is_empty()).then_some(Self { nodes, figures, is_everywhere })
    }

    fn place(&self) -> String {
        if self.is_everywhere { "every node".into() } else { some_of(&self.nodes) }
    }

    fn sum(&self) -> f64 {
        self.figures.iter().sum()
    }

    fn most(&self) -> f64 {
        self.figures.iter().copied().fold(0.0, f64::max)
    }

    fn least(&self) -> f64 {
        self.figures.iter().copied().fold(f64::MAX, f64::min)
    }

    /// The longest time, with "up to" unless the nodes all have it.
    fn time(&self) -> String {
        let longest = duration(self.most());
        if duration(self.least()) == longest { longest } else { format!("up to {longest}") }
    }
}

struct RunCaveats<'a> {
    run: &'a Run,
    sentences: Vec<String>,
}

impl RunCaveats<'_> {
    fn node_count(&self) -> usize {
        self.run.nodes.len() + self.run.missing_nodes()
    }

    fn add(&mut self, of: impl Fn(&NodeRun) -> Option<f64>, say: impl Fn(&Affected) -> String) {
        let figures = self.run.nodes.iter().filter_map(|node| Some((&*node.node, of(node)?)));
        self.sentences.extend(Affected::of(figures, Some(self.node_count())).as_ref().map(say));
    }

    fn add_where(&mut self, holds: impl Fn(&NodeRun) -> bool, say: impl Fn(String) -> String) {
        self.add(|node| holds(node).then_some(1.0), |nodes| say(nodes.place()));
    }

    fn add_time(&mut self, quantity: Quantity, say: impl Fn(String, String) -> String) {
        self.add(|node| node.account.amount(quantity.clone()), |on| say(on.time(), on.place()));
    }

    fn of_counters(&mut self) {
        self.add_time(CpuLock, |time, place| {
            format!("A user had the CPU counters for {time} on {place}; counts leave that out.")
        });
        self.add(
            |node| node.account.amount(GpuLock).filter(|_| !node.gpus.is_empty()),
            |on| format!("GPU profiling was paused for {} on {}.", on.time(), on.place()),
        );
        self.add_time(CpuShared, |time, place| {
            format!("CPUs were shared with other jobs for {time} on {place}.")
        });
        let has_boards =
            |node: &NodeRun| node.mig_instances.is_empty() || node.gpus != node.mig_instances;
        self.add(
            |node| node.account.amount(GpuShared).filter(|_| has_boards(node)),
            |on| {
                format!(
                    "GPUs were shared for {} on {}, and not counted then.",
                    on.time(),
                    on.place()
                )
            },
        );
        self.add_where(
            |node| !node.mig_instances.is_empty(),
            |_| {
                "A MIG instance counts as one GPU, and has no power or temperature of its own."
                    .into()
            },
        );
        self.add_where(xid::has_unknown_culprit, |place| {
            format!(
                "A program caused an XID error on a shared GPU of {place}; it may be this job's."
            )
        });
        self.add_where(
            |node| node.restarts > 0,
            |place| {
                format!(
                    "The agent restarted on {place}; counts since the sample before that are lost."
                )
            },
        );
        let lost = |node: &NodeRun| {
            let processes = node.parts(PartKind::CudaProcess);
            Some(processes.filter_map(|process| process.account.amount(LostRecords)).sum())
        };
        self.add(lost, |on| {
            let (records, place) = (count(on.sum()), on.place());
            format!("{records} trace records were lost on {place}, so threads' times are low.")
        });
    }

    fn of_grants(&mut self) {
        let has_cpu_time = |node: &NodeRun| node.account.get(&CpuTime).is_some();
        self.add_where(
            |node| has_cpu_time(node) && node.cpus.is_none(),
            |place| {
                format!("Its CPU load is not judged: the CPUs granted on {place} are not known.")
            },
        );
        self.add_where(
            |node| has_cpu_time(node) && node.cpus.is_some() && node.cores.is_none(),
            |place| {
                format!(
                    "Its CPU load is not judged: it was not bound to its CPUs on {place}, so it is \
                     not known how many cores they are."
                )
            },
        );
        let has_counts = |node: &NodeRun| {
            node.account
                .iter()
                .any(|(quantity, tally)| quantity.is_core_count() && tally.base > 0.0)
        };
        self.add_where(
            |node| is_unconfined(node) && !has_counts(node),
            |place| format!("It has no core counts, since it had no cpuset of its own on {place}."),
        );
        let with_process = |node: &NodeRun| {
            let base = node.account.base(GpuBusy).filter(|_| !node.is_gpu_grant_known)?;
            Some(base / node.gpus.len().max(1) as f64)
        };
        self.add(with_process, |on| {
            format!(
                "The GPUs granted on {} are not known, so GPU figures are of the time in which it \
                 had a process on them, {}, and none of that counts as waste.",
                on.place(),
                on.time(),
            )
        });
    }

    fn of_parts(&mut self) {
        let mut withheld: Vec<(&str, &NodeRun)> = Vec::new();
        for (quantity, name) in [
            (CpuEnergy, "CPU energy"),
            (DramEnergy, "DRAM energy"),
            (GpuEnergy, "GPU energy"),
            (MemoryTraffic, "memory traffic"),
        ] {
            let mut nodes = self.run.nodes.iter();
            if nodes.clone().any(|node| node.account.amount(quantity.clone()) > Some(0.0)) {
                withheld.extend(nodes.find(|node| !is_whole(node, &quantity)).map(|n| (name, n)));
            }
        }
        if let Some((_, node)) = withheld.first() {
            let names = Vec::from_iter(withheld.iter().map(|(name, _)| *name)).join(", ");
            let cause = match node.account.amount(SocketShared).filter(|&time| time > 0.0) {
                Some(time) => format!("a socket was shared for {}", duration(time)),
                None => "not all of it was measured".into(),
            };
            self.sentences.push(format!("There is no total of {names}: {cause} on {}.", node.node));
        }
    }

    fn of_time(&mut self, settings: &Settings) {
        self.add(
            |node| Some(node.pause_seconds).filter(|&time| time > NOTABLE_SHARE * node.seconds),
            |on| {
                let (time, place) = (on.time(), on.place());
                format!("It had no step for {time} on {place}; that is idle time, with no counts.")
            },
        );
        self.add(
            |node| Some(node.unread_seconds).filter(|&time| time > NOTABLE_SHARE * node.seconds),
            |on| format!("CPU time and memory peak may lack {} on {}.", on.time(), on.place()),
        );
        let tail = |node: &NodeRun| match node.ending {
            Ending::MissingTail(seconds) => Some(seconds),
            _ => None,
        };
        self.add(tail, |on| {
            let (place, time) = (on.place(), duration(on.most()));
            format!("No final totals on {place}: up to the last {time} is missing.")
        });
        self.add_where(
            |node| node.ending == Ending::Running,
            |place| {
                format!(
                    "The job is in the last sample on {place}: it still ran, or the logger stopped."
                )
            },
        );
        self.add_where(
            |node| node.is_start_estimated,
            |_| "The start is when the agent first saw the job.".into(),
        );
        let least = settings.min_measured.as_secs_f64();
        if self.run.nodes.iter().all(|node| node.active_seconds() < least) {
            let least = duration(least);
            self.sentences.push(format!("It ran for under {least}, too short to judge its load."));
        }
    }
}

pub fn caveats(run: &Run, settings: &Settings) -> Vec<String> {
    let mut caveats = RunCaveats { run, sentences: Vec::new() };
    if let missing @ 1.. = run.missing_nodes() {
        caveats.sentences.push(format!(
            "Nothing is known of {missing} of its {}, so no figure is that of the whole job.",
            counted(caveats.node_count(), "node"),
        ));
    }
    caveats.of_counters();
    let of_archives =
        run.nodes.iter().flat_map(|node| node.caveats.iter().map(|caveat| (&*node.node, *caveat)));
    caveats.sentences.extend(archive_caveats(&Vec::from_iter(of_archives)));
    if run.job.is_some() {
        caveats.of_grants();
        caveats.of_parts();
        caveats.of_time(settings);
    }
    caveats.sentences
}

/// A sentence for each kind of caveat that any of the named nodes has.
pub fn archive_caveats(caveats: &[(&str, Caveat)]) -> Vec<String> {
    let mut kinds = Vec::new();
    for (_, caveat) in caveats {
        if !kinds.iter().any(|kind| is_same_kind(kind, caveat)) {
            kinds.push(*caveat);
        }
    }
    let say = |kind: Caveat| {
        let alike = caveats.iter().filter(|(_, caveat)| is_same_kind(&kind, caveat));
        Some(sentence(kind, &Affected::of(alike.map(|&(node, it)| (node, figure(it))), None)?))
    };
    kinds.into_iter().filter_map(say).collect()
}

fn is_same_kind(one: &Caveat, other: &Caveat) -> bool {
    std::mem::discriminant(one) == std::mem::discriminant(other)
}

fn figure(caveat: Caveat) -> f64 {
    match caveat {
        Caveat::LoggerDown { seconds } | Caveat::SparseRecords { seconds } => seconds,
        Caveat::DroppedJobs { count } | Caveat::DroppedThreads { count } => count as f64,
        Caveat::Multiplexed { share } => 1.0 - share,
        Caveat::DamagedTail { since } => since,
    }
}

fn sentence(kind: Caveat, on: &Affected) -> String {
    let place = on.place();
    match kind {
        Caveat::LoggerDown { .. } => format!(
            "Nothing was logged for {} on {place}; what began and ended meanwhile may be missing.",
            on.time()
        ),
        Caveat::DroppedJobs { .. } => format!(
            "The agent dropped the final totals of {} on {place}, perhaps before they were logged.",
            counted(on.sum() as usize, "job")
        ),
        Caveat::DroppedThreads { .. } => format!(
            "The agent dropped {} traced programs or threads on {place}, so their GPU time is missing.",
            count(on.sum())
        ),
        Caveat::SparseRecords { .. } => format!(
            "Records are {} apart on {place}, which is longer than jobs.keep_ended, so short jobs \
             and the ends of others are missing.",
            on.time()
        ),
        Caveat::Multiplexed { .. } => format!(
            "Events were multiplexed on {place}, so counts are estimates from as little as {} of \
             the time.",
            percent(1.0 - on.most())
        ),
        Caveat::DamagedTail { .. } => format!(
            "An archive of {place} is damaged from {} on, and what followed in it is missing.",
            words::time(on.least(), "%F %T")
        ),
    }
}
