//! Jobs' CPU time, memory and waits, from their cgroups.

mod exits;
pub mod files;
pub mod meter;
pub mod metered;
mod oom_kills;
pub mod requests;
pub mod total;
