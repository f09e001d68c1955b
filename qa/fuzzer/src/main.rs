//! Gives each input to every parser of the target that `HWPERF_FUZZ_TARGET` names.
#![no_main]

use std::sync::LazyLock;

static PARSERS: LazyLock<&[hwperf::fuzz::Parser]> = LazyLock::new(|| {
    let name = std::env::var("HWPERF_FUZZ_TARGET").unwrap_or_default();
    hwperf::fuzz::target(&name).unwrap_or_else(|| panic!("there is no fuzz target {name:?}"))
});

libfuzzer_sys::fuzz_target!(|data: &[u8]| PARSERS.iter().for_each(|parse| parse(data)));
