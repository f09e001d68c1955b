//! Puts the parts that have one id together: into jobs by cluster and owner, into runs by requeues,
//! and into one account for each node.

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashSet;

use super::Query;
use super::node::{PartAccounts, RecordedNode, RunPart};
use crate::report::account::{Account, Increment, Quantity};
use crate::report::run::{Caveat, Ending, Job, JobIdentity, NodeRun, PartKind, Run};
use crate::report::series::TimeSpan;

/// Nodes' clocks may differ by this much, so a short job's parts need not overlap.
const CLOCK_SKEW_SECONDS: f64 = 5.0;
/// A start before this much earlier than a job's first step is not the scheduler's.
const LONGEST_WAIT_SECONDS: f64 = 366.0 * 86_400.0;

/// With the place of its node.
#[derive(Clone)]
pub struct PlacedPart {
    pub node: usize,
    pub part: RunPart,
}

impl PlacedPart {
    fn job(&self) -> &JobIdentity {
        self.part.run.job.as_ref().expect("a part is of a job")
    }
}

/// The parts that belong together, so far.
struct PartGroup {
    job: JobIdentity,
    span: TimeSpan,
    nodes: BTreeSet<usize>,
    parts: Vec<PlacedPart>,
}

impl PartGroup {
    fn new(first: PlacedPart) -> Self {
        let (job, span) = (first.job().clone(), first.part.span);
        Self { job, span, nodes: BTreeSet::from([first.node]), parts: vec![first] }
    }

    fn add(&mut self, next: PlacedPart) {
        self.job = std::mem::take(&mut self.job).completed_by(next.job());
        self.span = self.span.join(next.part.span);
        self.nodes.insert(next.node);
        self.parts.push(next);
    }

    /// Less for the group that a part is more likely to be of.
    fn distance(&self, one: &PlacedPart) -> (u64, bool) {
        let common = self.span.within(one.part.span);
        let apart = (common.start - common.end).max(0.0);
        ((apart * 1e3) as u64, !self.nodes.contains(&one.node))
    }

    /// Adds each part to the nearest group that it may be of, or else begins one with it.
    fn gather(parts: Vec<PlacedPart>, may_be_of: impl Fn(&PlacedPart, &Self) -> bool) -> Vec<Self> {
        let mut groups: Vec<Self> = Vec::new();
        for one in parts {
            let possible = groups.iter_mut().filter(|group| may_be_of(&one, group));
            match possible.min_by_key(|group| group.distance(&one)) {
                Some(group) => group.add(one),
                None => groups.push(Self::new(one)),
            }
        }
        for group in &mut groups {
            sort_by_start(&mut group.parts);
        }
        groups.sort_by(|a, b| a.span.start.total_cmp(&b.span.start));
        groups
    }
}

fn sort_by_start(parts: &mut [PlacedPart]) {
    parts.sort_by(|a, b| a.part.span.start.total_cmp(&b.part.span.start).then(a.node.cmp(&b.node)));
}

fn agree<T: PartialEq>(a: &Option<T>, b: &Option<T>) -> bool {
    a.is_none() || b.is_none() || a == b
}

pub struct Joiner<'a> {
    pub query: &'a Query,
    pub nodes: &'a [RecordedNode],
}

impl Joiner<'_> {
    /// Those that have a run in the period.
    pub fn jobs(&self, mut parts: Vec<PlacedPart>) -> Vec<Job> {
        // Of a run that was read twice, the later reading has the totals of the earlier in it.
        parts.sort_by(|a, b| b.part.run.seconds.total_cmp(&a.part.run.seconds));
        let mut keys = FxHashSet::default();
        parts.retain(|one| keys.insert(one.part.key));

        // Nothing shows that the others are not of the same runs, logged under another host name.
        if parts.iter().any(|one| one.part.is_identified) {
            parts.retain(|one| one.part.is_identified);
        }

        // Those that say whose they are come first, so that the others have a choice.
        sort_by_start(&mut parts);
        parts.sort_by_key(|one| (one.job().uid.is_none(), one.job().cluster.is_none()));
        let jobs = PartGroup::gather(parts, |one, PartGroup { job, .. }| {
            let own = one.job();
            agree(&own.cluster, &job.cluster)
                && agree(&own.uid, &job.uid)
                && agree(&own.user, &job.user)
        });
        jobs.into_iter().filter_map(|group| self.job(group)).collect()
    }

    fn job(&self, PartGroup { job, parts, .. }: PartGroup) -> Option<Job> {
        let has_facts = parts
            .iter()
            .any(|one| one.job().restarts.is_some() || one.part.allocation_start.is_some());
        if has_facts || parts.iter().filter(|one| one.part.has_batch_step).count() > 1 {
            let runs =
                by_requeue(parts).into_iter().filter_map(|run| self.run(&job, run.parts, true));
            let runs: Vec<_> = runs.collect();
            return (!runs.is_empty()).then(|| Job::new(runs, None));
        }
        let stretches = by_time(parts);
        if stretches.len() == 1 {
            return Some(Job::new(
                vec![self.run(&job, stretches.into_iter().next()?, false)?],
                None,
            ));
        }
        let sum = self.run(&job, stretches.concat(), false)?;
        let whole =
            Query { window: TimeSpan { start: 0.0, ..self.query.window }, ..self.query.clone() };
        let joiner = Joiner { query: &whole, nodes: self.nodes };
        let runs = stretches.into_iter().filter_map(|parts| joiner.run(&job, parts, false));
        Some(Job::new(runs.collect(), Some(sum)))
    }

    /// `None` if it is not in the period. With `is_allocation`, the job is known to have had all its
    /// nodes from the first part to the last.
    fn run(
        &self,
        job: &JobIdentity,
        mut parts: Vec<PlacedPart>,
        is_allocation: bool,
    ) -> Option<Run> {
        let window = self.query.window;
        let whole = parts.iter().map(|one| one.part.span).reduce(TimeSpan::join)?;
        let allocated = parts.iter().filter_map(|one| one.part.allocation_start).reduce(f64::min);
        parts.retain(|one| one.part.span.start < window.end);
        if whole.end < window.start {
            return None;
        }
        let mut held = parts.iter().map(|one| one.part.run.span).reduce(TimeSpan::join)?;
        let is_plausible = |start: &f64| held.start - start < LONGEST_WAIT_SECONDS;
        held.start =
            allocated.filter(is_plausible).map_or(held.start, |start| start.min(held.start));
        // Times on either side of a step of the clock say nothing of how long a pause was.
        let has_pauses = is_allocation && parts.iter().all(|one| one.part.run.clock_step == 0.0);

        let mut own = parts.iter().map(PlacedPart::job);
        let own = own.next().map(|first| own.fold(first.clone(), JobIdentity::completed_by))?;
        let JobIdentity { id, cluster, user, uid, .. } = job.clone();
        let identity = JobIdentity { id, cluster, user, uid, ..own };
        let mut by_node = BTreeMap::<usize, Vec<NodeRun>>::new();
        for PlacedPart { node, part } in parts {
            by_node.entry(node).or_default().push(part.run);
        }
        let nodes = by_node.into_iter().filter_map(|(node, steps)| {
            let mut run = self.node_run(&self.nodes[node], steps, has_pauses.then_some(held))?;
            run.is_cut |= whole.end >= window.end;
            Some(NodeRun { job: Some(identity.clone()), ..run })
        });
        Run::of(nodes.collect())
    }

    /// `held` is the time for which the job had the node, if that is known.
    fn node_run(
        &self,
        node: &RecordedNode,
        steps: Vec<NodeRun>,
        held: Option<TimeSpan>,
    ) -> Option<NodeRun> {
        // Each with whether the part before it is known to have ended when the pause began.
        let mut pauses = Vec::new();
        let mut steps = steps.into_iter();
        let (mut run, mut parts) = (steps.next()?, PartAccounts::default());
        parts.merge(std::mem::take(&mut run.parts));
        for mut step in steps {
            let pause = TimeSpan { start: run.span.end, end: step.span.start };
            pauses.extend(held.map(|_| (pause, run.ending == Ending::Whole)));
            parts.merge(std::mem::take(&mut step.parts));
            append(&mut run, step);
        }
        run.parts = parts.finish();
        if let Some(held) = held {
            let before = Some(TimeSpan { end: run.span.start, ..held });
            let after = Some(TimeSpan { start: run.span.end, ..held })
                .filter(|_| run.ending == Ending::Whole);
            let edges =
                before.into_iter().chain(after).filter(|edge| edge.seconds() > CLOCK_SKEW_SECONDS);
            pauses.extend(edges.map(|edge| (edge, true)));
        }
        for (pause, is_certain) in pauses.into_iter().filter(|(pause, _)| pause.seconds() > 0.0) {
            run.span = run.span.join(pause);
            run.seconds += pause.seconds();
            if is_certain && node.history.is_complete(pause) {
                self.add_idle_time(&mut run, pause);
            } else {
                run.unread_seconds += pause.seconds();
            }
        }
        run.node.clone_from(&node.name);
        run.caveats.splice(..0, node.history.caveats(run.span));
        Some(run)
    }

    fn add_idle_time(&self, run: &mut NodeRun, during: TimeSpan) {
        let add = |account: &mut Account, quantity: Quantity, count: usize, bins| {
            // What has no rate while the job has a step, as on a GPU that it shares, gets none.
            if account.rate(quantity.clone()).is_some() {
                let base = during.seconds() * count as f64;
                account.add(
                    &Increment {
                        quantity,
                        during,
                        amount: 0.0,
                        base,
                        level: None,
                        is_placed: true,
                    },
                    bins,
                );
            }
        };
        run.pause_seconds += during.seconds();
        let cores = run.cores.unwrap_or_default() as usize;
        add(&mut run.account, Quantity::CpuTime, cores, self.query.bins(&Quantity::CpuTime));
        if run.is_gpu_grant_known {
            add(
                &mut run.account,
                Quantity::GpuBusy,
                run.gpus.len(),
                self.query.bins(&Quantity::GpuBusy),
            );
            for gpu in run.parts.iter_mut().filter(|part| part.kind == PartKind::Gpu) {
                add(
                    &mut gpu.account,
                    Quantity::GpuBusy,
                    1,
                    self.query.part_bins(&Quantity::GpuBusy),
                );
            }
        }
    }
}

/// Adds a later part on the same node.
fn append(run: &mut NodeRun, later: NodeRun) {
    run.span = run.span.join(later.span);
    run.seconds += later.seconds;
    run.unread_seconds += later.unread_seconds;
    run.clock_step += later.clock_step;
    // That an earlier part lacks its final totals is not made good by a later one.
    run.ending = match (run.ending, later.ending) {
        (Ending::MissingTail(a), Ending::MissingTail(b)) => Ending::MissingTail(a + b),
        (missing @ Ending::MissingTail(_), Ending::Whole) => missing,
        (_, last) => last,
    };
    run.is_cut |= later.is_cut;
    run.restarts += later.restarts;
    run.cpus = run.cpus.max(later.cpus);
    run.usable_cpus = run.usable_cpus.max(later.usable_cpus);
    run.cores = run.cores.max(later.cores);
    run.memory_limit = later.memory_limit.or(run.memory_limit);
    run.gpus.extend(later.gpus);
    run.is_gpu_grant_known |= later.is_gpu_grant_known;
    run.mig_instances.extend(later.mig_instances);
    run.events.extend(later.events);
    let shares = run.caveats.iter().chain(&later.caveats).filter_map(|caveat| match caveat {
        Caveat::Multiplexed { share } => Some(*share),
        _ => None,
    });
    run.caveats =
        Vec::from_iter(shares.reduce(f64::min).map(|share| Caveat::Multiplexed { share }));
    run.account.merge(later.account);
}

/// The runs of a job of which the scheduler's facts are known, if not for every part.
fn by_requeue(mut parts: Vec<PlacedPart>) -> Vec<PartGroup> {
    parts.sort_by_key(|one| one.job().restarts.is_none() && one.part.allocation_start.is_none());
    PartGroup::gather(parts, |one, run| {
        // An id is used again once the scheduler's state is lost, and a count of restarts can be
        // inherited from the job that submitted this one. So the scheduler's start counts too.
        let starts = run.parts[0].part.allocation_start.zip(one.part.allocation_start);
        let is_later = starts.is_some_and(|(first, own)| {
            own > first + 1.0 && own > run.span.end - CLOCK_SKEW_SECONDS
        });
        // A script may end before its facts are read. Each run has one script, all the same.
        let is_another_script = one.part.has_batch_step
            && one.job().restarts.is_none()
            && run
                .parts
                .iter()
                .any(|other| other.part.has_batch_step && !other.part.span.overlaps(one.part.span));
        !is_later
            && !is_another_script
            && agree(&one.job().restarts, &run.job.restarts)
            && agree(&one.job().sluid, &run.job.sluid)
    })
}

/// The stretches in which a job had a part on some node, which is all that archives without the
/// scheduler's facts can tell. The parts are in the order of their starts.
fn by_time(parts: Vec<PlacedPart>) -> Vec<Vec<PlacedPart>> {
    let mut stretches: Vec<PartGroup> = Vec::new();
    for one in parts {
        let continues = |stretch: &&mut PartGroup| match stretch.nodes.contains(&one.node) {
            // A later step, if some other node has held the job meanwhile.
            true => one.part.span.start + CLOCK_SKEW_SECONDS < stretch.span.end,
            false => one.part.span.start < stretch.span.end + CLOCK_SKEW_SECONDS,
        };
        match stretches.last_mut().filter(continues) {
            Some(stretch) => stretch.add(one),
            None => stretches.push(PartGroup::new(one)),
        }
    }
    stretches.into_iter().map(|stretch| stretch.parts).collect()
}
