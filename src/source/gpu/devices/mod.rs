//! Which GPUs a node has, what their instances are called, and whether they may be read.

pub mod driver;
pub mod inventory;
pub mod suspend;
