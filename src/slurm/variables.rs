//! The few variables of an environment that describe a Slurm job. No other is kept.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read};
use std::str::FromStr;

/// The most that is read of an environment. Linux starts no program with more than 6 MiB.
const MAX_BYTES: u64 = 6 << 20;
/// The longest variable that is kept, which leaves room for the node list of a large job.
const MAX_VARIABLE_BYTES: u64 = 32 << 10;
/// Slurm's limit on the components of a heterogeneous job.
pub const MAX_COMPONENTS: u32 = 128;
/// `sbatch` and `salloc` name a component's variables in both ways, and `srun` in the second alone.
const COMPONENT_SUFFIXES: [&str; 2] = ["_HET_GROUP_", "_PACK_GROUP_"];

const NAMES: &[&str] = &[
    "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE",
    "CUDA_VISIBLE_DEVICES",
    "SLURMD_NODENAME",
    "SLURM_ARRAY_JOB_ID",
    "SLURM_ARRAY_TASK_ID",
    "SLURM_CLUSTER_NAME",
    "SLURM_CONF",
    "SLURM_CPUS_ON_NODE",
    "SLURM_GPUS_ON_NODE",
    "SLURM_HET_JOB_ID",
    "SLURM_JOB_ACCOUNT",
    "SLURM_JOB_CPUS_PER_NODE",
    "SLURM_JOB_GPUS",
    "SLURM_JOB_ID",
    "SLURM_JOB_NAME",
    "SLURM_JOB_NODELIST",
    "SLURM_JOB_NUM_NODES",
    "SLURM_JOB_PARTITION",
    "SLURM_JOB_RESTART_COUNT",
    "SLURM_JOB_SLUID",
    "SLURM_JOB_START_TIME",
    "SLURM_NODEID",
    "SLURM_NODELIST",
    "SLURM_RESTART_COUNT",
    "SLURM_SHARDS_ON_NODE",
    "SLURM_STEP_GPUS",
    "SLURM_STEP_ID",
];

/// These are also kept for each component of a heterogeneous job.
const NAMES_OF_COMPONENTS: &[&str] = &[
    "SLURM_JOB_ACCOUNT",
    "SLURM_JOB_CPUS_PER_NODE",
    "SLURM_JOB_ID",
    "SLURM_JOB_NAME",
    "SLURM_JOB_NODELIST",
    "SLURM_JOB_NUM_NODES",
    "SLURM_JOB_PARTITION",
];

#[derive(Debug, Default)]
pub struct Variables(BTreeMap<String, String>);

impl Variables {
    /// Reads an environment in the form of `/proc/PID/environ`.
    pub fn read(environment: impl Read) -> io::Result<Self> {
        let mut reader = BufReader::new(environment.take(MAX_BYTES));
        let (mut variables, mut entry) = (Self::default(), Vec::new());
        while reader.by_ref().take(MAX_VARIABLE_BYTES).read_until(0, &mut entry)? > 0 {
            // A value that one of the limits has cut short would be another value.
            let is_whole = entry.pop_if(|last| *last == 0).is_some()
                || reader.skip_until(0)? == 0 && reader.get_ref().limit() > 0;
            if is_whole && let Some((name, value)) = String::from_utf8_lossy(&entry).split_once('=')
            {
                variables.keep(name, value);
            }
            entry.clear();
        }
        Ok(variables)
    }

    pub fn of_this_process() -> Self {
        let mut variables = Self::default();
        for (name, value) in std::env::vars_os() {
            variables.keep(&name.to_string_lossy(), &value.to_string_lossy());
        }
        variables
    }

    /// Of two variables with one name the first counts, as for `getenv`.
    fn keep(&mut self, name: &str, value: &str) {
        let is_wanted = match COMPONENT_SUFFIXES.iter().find_map(|suffix| name.split_once(suffix)) {
            Some((name, offset)) => {
                let is_offset =
                    |number: u32| number < MAX_COMPONENTS && number.to_string() == offset;
                NAMES_OF_COMPONENTS.contains(&name) && offset.parse().is_ok_and(is_offset)
            }
            None => NAMES.contains(&name),
        };
        if is_wanted && !self.0.contains_key(name) {
            self.0.insert(name.to_owned(), value.to_owned());
        }
    }

    /// The value of a variable that is set and not empty.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }

    pub fn number<T: FromStr>(&self, name: &str) -> Option<T> {
        self.get(name)?.parse().ok()
    }

    /// As [`Self::get`], for the component of a heterogeneous job that has this offset.
    pub fn of_component(&self, name: &str, offset: u32) -> Option<&str> {
        COMPONENT_SUFFIXES.iter().find_map(|suffix| self.get(&format!("{name}{suffix}{offset}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kept(environment: &[u8]) -> Vec<String> {
        let Variables(kept) = Variables::read(environment).unwrap();
        kept.iter().map(|(name, value)| format!("{name}={value}")).collect()
    }

    #[test]
    fn keeps_the_first_of_each_of_slurms_variables_and_no_other() {
        let environment = b"TOKEN=secret\0SLURM_JWT=secret\0\0SLURM_JOB_ID=7\0SLURM_JOB_ID=8\0\
            SLURM_JOB_ID_HET_GROUP_1=8\0SLURM_JOB_ID_HET_GROUP_01=9\0SLURM_JOB_ID_HET_GROUP_128=9\0\
            TOKEN_HET_GROUP_1=secret\0SLURM_JOB_NAME=a=\xff";
        let expected =
            ["SLURM_JOB_ID=7", "SLURM_JOB_ID_HET_GROUP_1=8", "SLURM_JOB_NAME=a=\u{fffd}"];
        assert_eq!(kept(environment), expected);
    }

    #[test]
    fn passes_over_the_whole_of_a_long_variable() {
        let filler = "x".repeat(MAX_VARIABLE_BYTES as usize - "SLURM_JOB_NAME=".len());
        let environment = format!("SLURM_JOB_NAME={filler}SLURM_JOB_ID=8\0SLURM_JOB_ID=7\0");
        assert_eq!(kept(environment.as_bytes()), ["SLURM_JOB_ID=7"]);
    }

    #[test]
    fn stops_at_the_limit_and_keeps_no_part_of_a_number() {
        let filler = io::repeat(b'x').take(MAX_BYTES - "\0SLURM_JOB_ID=47".len() as u64);
        let endless = filler.chain(&b"\0SLURM_JOB_ID=4711\0"[..]).chain(io::repeat(0));
        assert_eq!(Variables::read(endless).unwrap().get("SLURM_JOB_ID"), None);
    }
}
