//! Finds CUPTI, which belongs to the CUDA toolkit and not to the driver.
//!
//! All releases of one CUDA share a soname, so the loader gives the copy that is loaded here to
//! whatever the program loads later. A PyTorch that is imported after CUDA's first use fails on an
//! older one than its own. So the copy in the program's Python environment goes before the node's.

use std::env;
use std::path::{Path, PathBuf};

use super::python;
use crate::sys::Library;

const OVERRIDE: &str = "HWPERF_CUPTI";
/// Sonames had the minor version until CUDA 12.
const VERSIONS: [&str; 12] =
    ["13", "12", "11.8", "11.7", "11.6", "11.5", "11.4", "11.3", "11.2", "11.1", "11.0", "10.2"];

pub fn load() -> Result<Library, String> {
    if let Some(path) = env::var_os(OVERRIDE).filter(|path| !path.is_empty()) {
        return Library::load(Path::new(&path)).map_err(|error| format!("{OVERRIDE}: {error}"));
    }
    let names = VERSIONS.map(|version| PathBuf::from(format!("libcupti.so.{version}")));
    let toolkits = env::var_os("CUDA_HOME").into_iter().chain(["/usr/local/cuda".into()]);
    let in_toolkits = toolkits
        .flat_map(|toolkit| ["extras/CUPTI/lib64", "lib64"].map(|to| Path::new(&toolkit).join(to)));
    // The empty directory stands for the loader's own search.
    let mut directories =
        python::cupti_directories().into_iter().chain([PathBuf::new()]).chain(in_toolkits);
    let load_from = |directory: PathBuf| {
        names.iter().find_map(|name| Library::load(&directory.join(name)).ok())
    };
    // PyTorch brings its own, and two in one process would clash.
    let loaded = names.iter().find_map(|name| Library::already_loaded(name));
    loaded.or_else(|| directories.find_map(load_from)).ok_or_else(|| {
        format!(
            "libcupti was not found; install CUDA's CUPTI package, or set {OVERRIDE} to the file"
        )
    })
}
