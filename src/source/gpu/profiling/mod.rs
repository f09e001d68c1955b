//! The profiling hardware, which the agent shares with users' profilers.

pub mod handover;
mod stall;
