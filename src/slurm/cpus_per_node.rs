//! Slurm's notation for a job's CPUs on each of its nodes, such as `72(x2),36`.

/// Pairs of a number of CPUs and of how many nodes in a row have it.
pub struct CpusPerNode(Vec<(u32, u32)>);

impl CpusPerNode {
    pub fn parse(text: &str) -> Option<Self> {
        let group = |text: &str| {
            let (cpus, nodes) = match text.split_once("(x") {
                Some((cpus, rest)) => (cpus, rest.strip_suffix(')')?),
                None => (text, "1"),
            };
            Some((cpus.parse().ok()?, nodes.parse().ok().filter(|&nodes| nodes > 0)?))
        };
        text.split(',').map(group).collect::<Option<_>>().map(Self)
    }

    pub fn nodes(&self) -> u64 {
        self.0.iter().map(|&(_, nodes)| u64::from(nodes)).sum()
    }

    /// The CPUs of each node, if all have as many.
    pub fn on_every_node(&self) -> Option<u32> {
        let &(first, _) = self.0.first()?;
        self.0.iter().all(|&(cpus, _)| cpus == first).then_some(first)
    }

    pub fn at(&self, mut position: u64) -> Option<u32> {
        for &(cpus, nodes) in &self.0 {
            match position.checked_sub(nodes.into()) {
                Some(rest) => position = rest,
                None => return Some(cpus),
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn refuses_what_slurm_does_not_write() {
        for text in ["", "4(x", "4(x0)", "4,", "-1", "4(x2)x"] {
            assert!(CpusPerNode::parse(text).is_none(), "{text}");
        }
    }

    #[test]
    fn counts_cpus_as_the_sbatch_manual_does() {
        let cpus = CpusPerNode::parse("72(x2),36").unwrap();
        assert_eq!((cpus.nodes(), cpus.on_every_node()), (3, None));
        assert_eq!([0, 1, 2, 3].map(|node| cpus.at(node)), [Some(72), Some(72), Some(36), None]);
    }
}
