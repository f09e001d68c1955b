//! The code behind `pmdahwperf` and `hwperf`. See `docs/architecture.md`.

mod agent;
mod bell;
mod budget;
mod cli;
mod config;
#[cfg(fuzzing)]
pub mod fuzz;
mod ids;
mod lock;
mod metric;
mod pcp;
mod source;
mod state;
mod sysroot;
mod text;
mod trust;
mod vital;

/// The whole of `pmdahwperf`. The program that calls it links `libpcp_pmda`.
pub use agent::daemon::main as agent_main;
/// The whole of `hwperf`.
pub use cli::main as tool_main;
