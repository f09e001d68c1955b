//! [`super::step`] on a simulated node, in simulated time.

mod agent;
mod node;
mod orders;
mod scenarios;
mod world;
