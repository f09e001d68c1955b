//! Finds the jobs on the node, and their users, CPUs and GPUs. All of it may block.
//!
//! The `finder` takes the events of the `watch`es, and enters what a `scan` and the prolog's records
//! show in the `tracker`. The `schedule` says when each `job` is inspected.

mod announcements;
pub mod cgroup;
mod cpu_use;
pub mod finder;
pub mod gpus;
pub mod job;
pub mod mapping;
pub mod scan;
mod schedule;
pub mod slurm;
pub mod tracker;
pub mod watch;
