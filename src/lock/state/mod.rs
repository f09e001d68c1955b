//! All the decisions of the agent's end of the lock, as one pure function: [`step`].
//!
//! Nothing here does I/O or reads a clock, so `tests` can run it through thousands of orders of
//! events in simulated time.

mod actions;
mod evidence;
mod file;
mod files;
mod lookups;
mod max_hold;
mod poll;
mod schedule;
mod step;
mod switch;
#[cfg(test)]
mod tests;

pub use actions::{Actions, Event};
pub use step::{State, step};
