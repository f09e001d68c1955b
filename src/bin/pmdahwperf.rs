// Linked here and not in the library, so that `hwperf` runs without PCP.
#[link(name = "pcp_pmda")]
unsafe extern "C" {}

fn main() -> std::process::ExitCode {
    hwperf::agent_main()
}
