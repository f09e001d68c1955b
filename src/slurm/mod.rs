//! What Slurm says of a job, to its prolog and to its tasks.

mod cpus_per_node;
pub mod facts;
pub mod gpus;
pub mod hostlist;
pub mod record;
pub mod variables;
