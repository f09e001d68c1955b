//! Generates the bindings to libpcp_pmda from the installed PCP headers.

use std::{env, path::PathBuf};

fn main() {
    let bindings = bindgen::Builder::default()
        .header("src/pcp/wrapper.h")
        .parse_callbacks(Box::new(bindgen::CargoCallbacks::new()))
        // Only libpcp_pmda's own functions: libpcp's soname changed in PCP 7.
        .allowlist_function("pmda(Daemon|Init|Connect|Main|Label|AddLabels|AddLabelFlags)")
        .allowlist_function("pmdaSet(Result|EndContext)CallBack")
        .allowlist_type("hwperf_result|pmValueSet|pmInResult|pmProfile|pmInDomProfile")
        .allowlist_var("PM_(ERR|TYPE|SEM|VAL|TEXT|LABEL|PROFILE)_.*|PMCD_.*_CHANGE")
        .allowlist_var("PMNS_(LEAF|NONLEAF)_STATUS|PMDA_INTERFACE_7")
        .default_macro_constant_type(bindgen::MacroTypeVariation::Signed)
        .derive_default(true)
        .generate_comments(false)
        .generate()
        .expect("PCP's headers and libclang are needed (libpcp-pmda3-dev or pcp-libs-devel)");
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    bindings.write_to_file(out.join("pcp.rs")).expect("OUT_DIR is writable");
}
