//! The code behind `pmdahwperf` and `hwperf`. See `docs/architecture.md`.

mod agent;
mod cli;
mod config;
#[cfg(fuzzing)]
pub mod fuzz;
mod ids;
mod lock;
mod metric;
mod os;
mod pcp;
mod privacy;
mod report;
mod settings;
mod slurm;
mod source;
mod text;
mod verify;

/// The whole of `pmdahwperf`. The program that calls it links `libpcp_pmda`.
pub use agent::daemon::main as agent_main;
/// The whole of `hwperf`.
pub use cli::main as tool_main;

/// Property tests try the same cases on every run.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(417), failure_persistence: None, ..Config::default() }
}
