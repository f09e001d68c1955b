fn main() -> std::process::ExitCode {
    hwperf::tool_main()
}
