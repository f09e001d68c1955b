fn main() -> std::process::ExitCode {
    hwperf::agent_main()
}
