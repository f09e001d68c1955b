//! Finds the jobs on the node, and their users, CPUs and GPUs. All of it may block.

pub mod cgroup;
pub mod gpus;
pub mod mapping;
pub mod meter;
mod occupancy;
pub mod owner;
pub mod requests;
pub mod scan;
pub mod slurm;
mod start;
pub mod tracker;
pub mod usage;
pub mod watch;
