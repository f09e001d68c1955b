//! What Slurm says of a job, to its prolog and to its tasks.

pub mod facts;
pub mod gpus;
pub mod hostlist;
pub mod record;
pub mod variables;
