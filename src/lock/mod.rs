//! Both ends of the lockfile protocol.

mod gate;

#[allow(unused_imports)]
pub use gate::{Gate, Permit};
