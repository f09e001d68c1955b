//! Jobs' CPU time and memory, from their cgroups.

pub mod files;
pub mod meter;
mod metered;
pub mod requests;
pub mod total;
