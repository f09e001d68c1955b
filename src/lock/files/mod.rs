//! The lock's files on disk: making, opening, governing, replacing and closing them.

mod access;
pub mod agent_file;
mod former;
mod pointers;
pub mod revoke;
pub mod upkeep;
pub mod watched;
