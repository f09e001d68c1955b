//! The code behind `pmdahwperf` and `hwperf`. See `docs/architecture.md`.
#![allow(dead_code)]

mod config;
mod ids;
mod lock;
mod metric;
mod source;
mod sysroot;
mod text;
mod trust;

pub fn agent_main() -> std::process::ExitCode {
    std::process::ExitCode::FAILURE
}

pub fn tool_main() -> std::process::ExitCode {
    std::process::ExitCode::FAILURE
}
