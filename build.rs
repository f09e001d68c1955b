//! Generates the bindings to libpcp_pmda from the installed PCP headers, and what `hwperf`
//! carries: the files for `setup`, and the library for `trace`.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

fn main() -> io::Result<()> {
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    bindings().write_to_file(out.join("pcp.rs"))?;
    // For the agent alone, so that `hwperf` runs without PCP. Not a #[link] in the program: GNU ld,
    // which aarch64 uses, drops a library that comes before the code that needs it.
    println!("cargo::rustc-link-arg-bin=pmdahwperf=-lpcp_pmda");

    compile_cuda_library(&out.join("libhwperf_cuda.so"))?;

    println!("cargo::rerun-if-changed=config");
    let mut entries = Vec::new();
    embed(Path::new("config"), &mut entries)?;
    entries.sort();
    fs::write(out.join("config_files.rs"), format!("&[{}]", entries.join(",\n")))
}

/// Stable cargo cannot hand one crate's shared library to another, so this is a second build of it.
fn compile_cuda_library(output: &Path) -> io::Result<()> {
    println!("cargo::rerun-if-changed=cuda/src");
    let variable = |name| env::var(name).unwrap_or_default();
    let mut rustc = Command::new(variable("RUSTC"));
    rustc
        .args(["cuda/src/lib.rs", "--crate-name=hwperf_cuda", "--crate-type=cdylib"])
        .args(["--edition=2024", "--cap-lints=allow", "-Cstrip=symbols"])
        .arg(format!("--target={}", variable("TARGET")))
        .arg(format!("-Clink-arg={}", include_str!("cuda/link-args").trim()))
        .args(env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")))
        .args(variable("CARGO_ENCODED_RUSTFLAGS").split('\x1f').filter(|flag| !flag.is_empty()));
    if variable("PROFILE") == "release" {
        rustc.args(["-Copt-level=3", "-Clto", "-Ccodegen-units=1"]);
    }
    match rustc.arg("-o").arg(output).status()?.success() {
        true => Ok(()),
        false => Err(io::Error::other("cuda/ does not compile")),
    }
}

/// Adds a `(name, contents)` expression for each file under `directory`.
fn embed(directory: &Path, entries: &mut Vec<String>) -> io::Result<()> {
    for entry in fs::read_dir(directory)? {
        let path = entry?.path();
        if path.is_dir() {
            embed(&path, entries)?;
        } else {
            let file = format!(r#"concat!(env!("CARGO_MANIFEST_DIR"), "/", {path:?})"#);
            entries.push(format!("({path:?}, include_bytes!({file}))"));
        }
    }
    Ok(())
}

fn bindings() -> bindgen::Bindings {
    bindgen::Builder::default()
        .header("src/pcp/wrapper.h")
        .parse_callbacks(Box::new(bindgen::CargoCallbacks::new()))
        // Only libpcp_pmda's own functions: libpcp's soname changed in PCP 7.
        .allowlist_function("pmda(Daemon|Init|Connect|Main|Label|AddLabels|AddLabelFlags)")
        .allowlist_function("pmdaSet(ResultCallBack|EndContextCallBack|CommFlags)")
        .allowlist_type("hwperf_result|pmValueSet|pmInResult|pmProfile|pmInDomProfile")
        .allowlist_var("PM_(ERR|TYPE|SEM|VAL|TEXT|LABEL|PROFILE)_.*|PMCD_.*_CHANGE")
        .allowlist_var("PMNS_(LEAF|NONLEAF)_STATUS|PMDA_(INTERFACE_7|FLAG_AUTHORIZE|ATTR_.*ID)")
        .default_macro_constant_type(bindgen::MacroTypeVariation::Signed)
        .derive_default(true)
        .generate_comments(false)
        .generate()
        .expect("PCP's headers and libclang are needed (libpcp-pmda3-dev or pcp-libs-devel)")
}
