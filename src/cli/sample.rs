//! `hwperf sample`.

/// Print live readings and rates, with no pmcd
#[derive(clap::Args)]
pub struct Options {}

pub fn run(_options: Options) -> super::Outcome {
    Err("not built yet".into())
}
