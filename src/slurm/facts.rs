//! What a job is, and what it was granted on this node. What is not known is `None`.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::cpus_per_node::CpusPerNode;
use super::gpus::GpuName;
use super::hostlist;
use super::variables::{MAX_COMPONENTS, Variables};
use crate::text::{printable, shorten};

const MAX_TEXT_CHARACTERS: usize = 200;
/// Slurm counts a node's CPUs in 16 bits.
const MAX_CPUS: u32 = u16::MAX as u32;
/// The most nodes that a job can have. It bounds the work that forged lists of nodes cause.
const MAX_NODES: usize = 1 << 16;
const SLUID_CHARACTERS: usize = 14;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Facts {
    pub number: Option<u32>,
    pub sluid: Option<Arc<str>>,
    /// The id of an array's task, such as `4711_3`.
    pub array_id: Option<Arc<str>>,
    /// The id of a heterogeneous job's component, such as `4711+1`.
    pub het_id: Option<Arc<str>>,
    pub name: Option<Arc<str>>,
    pub account: Option<Arc<str>>,
    pub partition: Option<Arc<str>>,
    pub cluster: Option<Arc<str>>,
    /// How often the job had been requeued before this run.
    pub restarts: Option<u32>,
    pub nodes: Option<u32>,
    /// When Slurm started the job, in seconds since the epoch.
    pub start: Option<u64>,
    /// How many CPUs the job has on this node.
    pub cpus: Option<u32>,
    /// The job's GPUs on this node. An empty list says that it has none.
    pub gpus: Option<Vec<GpuName>>,
}

impl Facts {
    /// The facts in a task's environment, but for its GPUs. `number` is the job that the task is
    /// known to be in. The result is `None` if the environment is of another job, or of none.
    ///
    /// Slurm never clears a variable, so a job that another has submitted inherits that one's array
    /// id, account and restart count unless it has its own. `srun --job-name` replaces the name.
    /// Nothing in one environment shows either.
    pub fn of_task(variables: &Variables, number: Option<u32>) -> Option<Self> {
        let (number, offset) = identify(variables, number)?;
        let allocation = Allocation { variables, offset };
        // slurmstepd sets these two itself, from the job's credential.
        let certain = Self {
            number: Some(number),
            sluid: sluid(variables),
            start: variables.number("SLURM_JOB_START_TIME"),
            ..Self::default()
        };
        // `srun --jobid` in another job passes on what describes that one.
        if allocation.has_this_node() == Some(false) {
            return Some(certain);
        }
        // From outside any job it passes on its command as the name, and the CPUs as those of a
        // first component.
        if allocation.is_step() && variables.get("SLURM_JOB_NUM_NODES").is_none() {
            let Self { nodes, cpus, .. } = Allocation { variables, offset: Some(0) }.facts();
            return Some(certain.or(Self { nodes, cpus, ..allocation.facts() }));
        }
        let name = allocation.get("SLURM_JOB_NAME").or(variables.get("SLURM_JOB_NAME"));
        let restarts = variables.get("SLURM_RESTART_COUNT").unwrap_or("0").parse().ok();
        let leader = variables.of_component("SLURM_JOB_ID", 0).and_then(|id| id.parse().ok());
        Some(certain.or(Self {
            // No component of a heterogeneous job is an array.
            array_id: array_id(variables).filter(|_| offset.is_none()),
            het_id: leader.zip(offset).map(het_id),
            name: name.map(text),
            restarts,
            ..allocation.facts()
        }))
    }

    /// The facts in a prolog's environment, but for the GPUs. It has no name and no array id.
    pub fn of_prolog(variables: &Variables) -> Self {
        let number = variables.number::<u32>("SLURM_JOB_ID");
        // Slurm numbers a heterogeneous job's components in a row.
        let component =
            number.zip(variables.number("SLURM_HET_JOB_ID")).and_then(|(own, leader)| {
                Some((leader, own.checked_sub(leader).filter(|&offset| offset < MAX_COMPONENTS)?))
            });
        Self {
            number,
            sluid: sluid(variables),
            het_id: component.map(het_id),
            restarts: variables.number("SLURM_JOB_RESTART_COUNT"),
            start: variables.number("SLURM_JOB_START_TIME"),
            ..Allocation { variables, offset: None }.facts()
        }
    }

    /// These facts, and for each that is not known, that of a source which is trusted less.
    pub fn or(self, other: Self) -> Self {
        Self {
            number: self.number.or(other.number),
            sluid: self.sluid.or(other.sluid),
            array_id: self.array_id.or(other.array_id),
            het_id: self.het_id.or(other.het_id),
            name: self.name.or(other.name),
            account: self.account.or(other.account),
            partition: self.partition.or(other.partition),
            cluster: self.cluster.or(other.cluster),
            restarts: self.restarts.or(other.restarts),
            nodes: self.nodes.or(other.nodes),
            start: self.start.or(other.start),
            cpus: self.cpus.or(other.cpus),
            gpus: self.gpus.or(other.gpus),
        }
    }
}

/// The number of a task's job, and its offset if it is a component of a heterogeneous job.
///
/// In a step across components `SLURM_JOB_ID` is the first one's number, on every node. So unless
/// the number is known, the task is in the only component that has this node.
fn identify(variables: &Variables, known: Option<u32>) -> Option<(u32, Option<u32>)> {
    let stated = variables.number::<u32>("SLURM_JOB_ID")?;
    let component =
        |offset| Some((variables.of_component("SLURM_JOB_ID", offset)?.parse().ok()?, offset));
    let components: Vec<(u32, u32)> = (0..MAX_COMPONENTS).map_while(component).collect();
    // Components without the stated job are those of the job that submitted it.
    if components.iter().all(|&(number, _)| number != stated) {
        return known.is_none_or(|known| known == stated).then_some((stated, None));
    }
    if let Some(known) = known {
        let own = components.into_iter().find(|&(number, _)| number == known);
        return own.map(|(number, offset)| (number, Some(offset)));
    }
    let this_node = variables.get("SLURMD_NODENAME")?;
    let (mut own, mut room) = (None, MAX_NODES);
    for (number, offset) in components {
        let nodes = Allocation { variables, offset: Some(offset) }.nodes()?;
        room = room.checked_sub(nodes.len())?;
        let is_here = nodes.iter().any(|node| node == this_node);
        if is_here && own.replace((number, Some(offset))).is_some() {
            return None;
        }
    }
    own
}

/// The variables that describe the resources of a job, or of one component of it.
struct Allocation<'a> {
    variables: &'a Variables,
    offset: Option<u32>,
}

impl<'a> Allocation<'a> {
    /// What a task and a prolog are told alike.
    fn facts(&self) -> Facts {
        let stated = self.get("SLURM_JOB_NUM_NODES").and_then(|nodes| nodes.parse::<u32>().ok());
        let listed = self.cpus_per_node().and_then(|cpus| u32::try_from(cpus.nodes()).ok());
        let nodes = match stated.zip(listed) {
            // A step of several components inside a plain job states its own number of nodes.
            Some((stated, listed)) if stated < listed => None,
            _ => stated.or(listed),
        };
        Facts {
            account: self.get("SLURM_JOB_ACCOUNT").map(text),
            partition: self.get("SLURM_JOB_PARTITION").map(text),
            cluster: self.variables.get("SLURM_CLUSTER_NAME").map(text),
            nodes: nodes.filter(|&nodes| nodes > 0),
            cpus: self.cpus().filter(|cpus| (1..=MAX_CPUS).contains(cpus)),
            ..Facts::default()
        }
    }

    /// `SLURM_CPUS_ON_NODE` counts the CPUs of the step, which may be fewer than the job's.
    fn cpus(&self) -> Option<u32> {
        let of_step = self.variables.number::<u32>("SLURM_CPUS_ON_NODE");
        if self.offset.is_none() && self.get("SLURM_JOB_CPUS_PER_NODE").is_none() {
            return of_step;
        }
        let per_node = self.cpus_per_node()?;
        let by_position = || {
            let nodes = self.nodes().filter(|nodes| nodes.len() as u64 == per_node.nodes())?;
            let this_node = self.variables.get("SLURMD_NODENAME")?;
            per_node.at(nodes.iter().position(|node| node == this_node)? as u64)
        };
        let cpus = per_node.on_every_node().or_else(by_position)?;
        // A step with more than its job shows that the list is inherited from another job.
        (!self.is_step() || of_step.is_none_or(|of_step| of_step <= cpus)).then_some(cpus)
    }

    /// Some releases give a batch script a negative step number, and the others none.
    fn is_step(&self) -> bool {
        self.variables.number::<u32>("SLURM_STEP_ID").is_some()
    }

    fn has_this_node(&self) -> Option<bool> {
        let this_node = self.variables.get("SLURMD_NODENAME")?;
        Some(self.nodes()?.iter().any(|node| node == this_node))
    }

    /// The prolog of Slurm 22.05 has only the second name.
    fn nodes(&self) -> Option<Vec<String>> {
        hostlist::expand(self.get("SLURM_JOB_NODELIST").or_else(|| self.get("SLURM_NODELIST"))?)
    }

    fn cpus_per_node(&self) -> Option<CpusPerNode> {
        CpusPerNode::parse(self.get("SLURM_JOB_CPUS_PER_NODE")?)
    }

    fn get(&self, name: &str) -> Option<&'a str> {
        match self.offset {
            Some(offset) => self.variables.of_component(name, offset),
            None => self.variables.get(name),
        }
    }
}

fn text(value: &str) -> Arc<str> {
    printable(&shorten(value, MAX_TEXT_CHARACTERS)).as_ref().into()
}

fn sluid(variables: &Variables) -> Option<Arc<str>> {
    let sluid = variables.get("SLURM_JOB_SLUID").filter(|sluid| sluid.len() == SLUID_CHARACTERS)?;
    let is_digit = |c: char| c.is_ascii_digit() || c.is_ascii_uppercase();
    sluid.strip_prefix('s')?.chars().all(is_digit).then(|| sluid.into())
}

fn array_id(variables: &Variables) -> Option<Arc<str>> {
    let array = variables.number::<u32>("SLURM_ARRAY_JOB_ID")?;
    Some(format!("{array}_{}", variables.number::<u32>("SLURM_ARRAY_TASK_ID")?).into())
}

fn het_id((leader, offset): (u32, u32)) -> Arc<str> {
    format!("{leader}+{offset}").into()
}

#[cfg(any(test, fuzzing))]
pub fn fuzz(data: &[u8]) {
    let variables = Variables::read(data).expect("memory can be read");
    let of_tasks = [None, Some(7)].map(|number| Facts::of_task(&variables, number));
    assert!(of_tasks[1].as_ref().is_none_or(|facts| facts.number == Some(7)));
    for facts in of_tasks.into_iter().flatten().chain([Facts::of_prolog(&variables)]) {
        assert!(facts.nodes != Some(0) && facts.cpus != Some(0));
        let Facts { sluid, array_id, het_id, name, account, partition, cluster, .. } = facts;
        for text in [sluid, array_id, het_id, name, account, partition, cluster].iter().flatten() {
            assert!(text.len() < 12 * MAX_TEXT_CHARACTERS && !text.contains(char::is_control));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A batch script of a job with two CPUs on node1 and one on node2.
    const BATCH: &str = "SLURM_JOB_ID=7 SLURM_JOB_NAME=fold SLURM_JOB_ACCOUNT=chem \
        SLURM_JOB_PARTITION=all SLURM_CLUSTER_NAME=north SLURM_JOB_NUM_NODES=2 \
        SLURM_JOB_NODELIST=node[1-2] SLURM_JOB_CPUS_PER_NODE=2,1 SLURM_CPUS_ON_NODE=2 \
        SLURMD_NODENAME=node1 SLURM_JOB_START_TIME=1798200000";
    /// A step across a heterogeneous job, on the node of its second component.
    const HET_STEP: &str = "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_JOB_NAME=both \
        SLURM_JOB_NUM_NODES=3 SLURM_JOB_NODELIST=node[1-3] SLURM_JOB_CPUS_PER_NODE=4(x2),1 \
        SLURM_JOB_PARTITION=cpu SLURMD_NODENAME=node3 SLURM_CPUS_ON_NODE=1 \
        SLURM_JOB_ID_HET_GROUP_0=7 SLURM_JOB_NODELIST_HET_GROUP_0=node[1-2] \
        SLURM_JOB_CPUS_PER_NODE_HET_GROUP_0=4(x2) SLURM_JOB_PARTITION_HET_GROUP_0=cpu \
        SLURM_JOB_ID_HET_GROUP_1=8 SLURM_JOB_NODELIST_HET_GROUP_1=node3 \
        SLURM_JOB_CPUS_PER_NODE_HET_GROUP_1=1 SLURM_JOB_PARTITION_HET_GROUP_1=gpu";

    /// `changes` override `inherited`. An empty value stands for a variable that is not set.
    fn variables(changes: &str, inherited: &str) -> Variables {
        let environment = format!("{changes} {inherited}").replace(' ', "\0");
        fuzz(environment.as_bytes());
        Variables::read(environment.as_bytes()).unwrap()
    }

    fn task(changes: &str, inherited: &str) -> Facts {
        Facts::of_task(&variables(changes, inherited), None).unwrap()
    }

    fn batch() -> Facts {
        Facts {
            number: Some(7),
            name: Some("fold".into()),
            account: Some("chem".into()),
            partition: Some("all".into()),
            cluster: Some("north".into()),
            restarts: Some(0),
            nodes: Some(2),
            start: Some(1_798_200_000),
            cpus: Some(2),
            ..Facts::default()
        }
    }

    #[test]
    fn a_batch_script_is_told_all_of_its_job() {
        assert_eq!(task("", BATCH), batch());
        let changes = "SLURM_ARRAY_JOB_ID=5 SLURM_ARRAY_TASK_ID=3 SLURM_RESTART_COUNT=2 \
            SLURM_JOB_SLUID=sEKNKTV3WPV500 SLURM_STEP_ID=-5";
        let (array_id, sluid) = (Some("5_3".into()), Some("sEKNKTV3WPV500".into()));
        assert_eq!(task(changes, BATCH), Facts { array_id, sluid, restarts: Some(2), ..batch() });
    }

    #[test]
    fn a_few_variables_give_their_facts() {
        for cpus in ["SLURM_CPUS_ON_NODE=4", "SLURM_JOB_CPUS_PER_NODE=4"] {
            let facts = task(cpus, "SLURM_JOB_ID=7 SLURM_JOB_NAME=fold SLURM_JOB_NUM_NODES=1");
            assert_eq!((facts.name, facts.nodes, facts.cpus), (batch().name, Some(1), Some(4)));
        }
    }

    #[test]
    fn a_step_gives_the_jobs_cpus_on_its_own_node() {
        let cpus = |changes| task(&format!("{changes} SLURM_STEP_ID=0"), BATCH).cpus;
        assert_eq!(cpus("SLURM_CPUS_ON_NODE=1"), Some(2));
        assert_eq!(cpus("SLURM_CPUS_ON_NODE=1 SLURMD_NODENAME=node2"), Some(1));
        assert_eq!(cpus("SLURM_JOB_NODELIST=node1"), None);
        assert_eq!(cpus("SLURM_JOB_NODELIST=node1 SLURM_JOB_CPUS_PER_NODE=4(x2)"), Some(4));
        assert_eq!(cpus("SLURM_CPUS_ON_NODE=3"), None);
    }

    #[test]
    fn a_step_of_components_on_one_node_does_not_shrink_its_job() {
        assert_eq!(task("SLURM_STEP_ID=0 SLURM_JOB_NUM_NODES=1", BATCH).nodes, None);
    }

    #[test]
    fn a_step_that_was_started_from_elsewhere_gives_only_what_is_of_its_job() {
        let in_another_job = task("SLURM_JOB_ID=9 SLURM_STEP_ID=0 SLURMD_NODENAME=node5", BATCH);
        assert_eq!(
            in_another_job,
            Facts { number: Some(9), start: batch().start, ..Facts::default() }
        );
        let in_no_job = "SLURM_JOB_ID=7 SLURM_JOB_NAME=top SLURM_STEP_ID=0 SLURM_CPUS_ON_NODE=1 \
            SLURM_JOB_CPUS_PER_NODE_PACK_GROUP_0=4(x3) SLURM_JOB_NODELIST=node2 SLURMD_NODENAME=node2";
        let expected = Facts { number: Some(7), nodes: Some(3), cpus: Some(4), ..Facts::default() };
        assert_eq!(task("", in_no_job), expected);
    }

    #[test]
    fn a_component_has_its_own_number_and_resources() {
        let expected = Facts {
            number: Some(8),
            het_id: Some("7+1".into()),
            name: Some("both".into()),
            partition: Some("gpu".into()),
            restarts: Some(0),
            nodes: Some(1),
            cpus: Some(1),
            ..Facts::default()
        };
        assert_eq!(task("", HET_STEP), expected);
        assert_eq!(task("", &HET_STEP.replace("_HET_", "_PACK_")), expected);
        let first = task("SLURMD_NODENAME=node2", HET_STEP);
        assert_eq!((first.het_id, first.nodes, first.cpus), (Some("7+0".into()), Some(2), Some(4)));

        let on_one_node = variables("SLURM_JOB_NODELIST_HET_GROUP_0=node[2-3]", HET_STEP);
        assert_eq!(Facts::of_task(&on_one_node, None), None);
        assert_eq!(Facts::of_task(&on_one_node, Some(8)), Some(expected));
        assert_eq!(Facts::of_task(&on_one_node, Some(9)), None);
    }

    #[test]
    fn a_job_is_no_component_of_the_job_that_submitted_it() {
        let submitted = task(&format!("SLURM_JOB_ID=20 SLURM_STEP_ID= {BATCH}"), HET_STEP);
        assert_eq!(submitted, Facts { number: Some(20), ..batch() });
    }

    #[test]
    fn the_environment_of_another_job_or_of_none_gives_nothing() {
        assert_eq!(Facts::of_task(&variables("", BATCH), Some(8)), None);
        assert_eq!(Facts::of_task(&variables("SLURM_JOB_ID=x", BATCH), None), None);
    }

    #[test]
    fn forged_values_are_bounded() {
        let name = format!("\u{1b}[2J{}", "x".repeat(1000));
        let changes = format!(
            "SLURM_JOB_NAME={name} SLURM_JOB_CPUS_PER_NODE=70000(x2) SLURM_JOB_SLUID=../../../../.. \
             SLURM_RESTART_COUNT=-1 SLURM_ARRAY_JOB_ID=<b> SLURM_ARRAY_TASK_ID=1"
        );
        let name = Some(format!("\\u{{1b}}[2J{}...", "x".repeat(196)).into());
        assert_eq!(task(&changes, BATCH), Facts { name, cpus: None, restarts: None, ..batch() });
    }

    #[test]
    fn a_prolog_is_told_all_but_the_name() {
        let of_22_05 = "SLURM_JOB_NODELIST= SLURM_NODELIST=node[1-2] SLURM_CPUS_ON_NODE= \
            SLURMD_NODENAME=node2 SLURM_JOB_RESTART_COUNT=1 SLURM_HET_JOB_ID=6";
        let (restarts, het_id) = (Some(1), Some("6+1".into()));
        let expected = Facts { name: None, cpus: Some(1), restarts, het_id, ..batch() };
        assert_eq!(Facts::of_prolog(&variables(of_22_05, BATCH)), expected);
        let of_21_08 = variables("SLURM_JOB_ID=7", "");
        assert_eq!(Facts::of_prolog(&of_21_08), Facts { number: Some(7), ..Facts::default() });
    }
}
