//! Where the program's Python environment keeps CUPTI, if NVIDIA's package is installed there.

use std::env;
use std::fs;
use std::path::{Path, PathBuf};

/// Where the wheels for CUDA 13, and those for 11 and 12, put the library.
const IN_WHEELS: [&str; 2] = ["nvidia/cu13/lib", "nvidia/cuda_cupti/lib"];

/// In the order in which Python looks for packages. A program that is not Python may embed it, and
/// gets those of the active environment.
pub fn cupti_directories() -> Vec<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let version = interpreter_name();
    let started_from = version.as_ref().and_then(|_| interpreter_prefix());
    let prefix = started_from.or(variable("VIRTUAL_ENV")).or(variable("CONDA_PREFIX"));
    let is_virtual = prefix.as_ref().is_some_and(|prefix| prefix.join("pyvenv.cfg").exists());
    let has_user_packages =
        version.is_some() && !is_virtual && variable("PYTHONNOUSERSITE").is_none();
    let of_user = variable("PYTHONUSERBASE").or(variable("HOME").map(|home| home.join(".local")));
    // A distribution's pip installs below /usr/local.
    let local = prefix.as_ref().map(|prefix| prefix.join("local"));
    let prefixes = [of_user.filter(|_| has_user_packages), local, prefix.clone()];

    let search_path = variable("PYTHONPATH").unwrap_or_default();
    // An empty or relative entry would load a library from wherever the program happens to be.
    let listed = env::split_paths(&search_path).filter(|path| path.is_absolute());
    let installed = prefixes.iter().flatten().flat_map(|at| packages(at, version.as_deref()));
    let wheels = listed.chain(installed).flat_map(|packages| IN_WHEELS.map(|to| packages.join(to)));
    let conda = prefix.filter(|prefix| prefix.join("conda-meta").exists());
    wheels.chain(conda.map(|prefix| prefix.join("lib"))).filter(|path| path.is_dir()).collect()
}

/// Such as `python3.12`, if that is what this program is.
fn interpreter_name() -> Option<String> {
    let name = env::current_exe().ok()?.file_name()?.to_str()?.to_owned();
    name.starts_with("python").then_some(name)
}

/// A virtual environment's interpreter is a link, so only the name that started it tells which.
fn interpreter_prefix() -> Option<PathBuf> {
    let name = PathBuf::from(env::args_os().next()?);
    let file = match name.components().count() {
        1 => {
            env::split_paths(&env::var_os("PATH")?).map(|at| at.join(&name)).find(|f| f.exists())?
        }
        _ => name,
    };
    // The program may have changed its directory, its PATH or its own name.
    (fs::canonicalize(&file).ok()? == env::current_exe().ok()?).then_some(())?;
    Some(fs::canonicalize(file.parent()?).ok()?.parent()?.into())
}

/// The directories of packages below a prefix, for that interpreter or else for any.
fn packages(prefix: &Path, interpreter: Option<&str>) -> Vec<PathBuf> {
    let entries = fs::read_dir(prefix.join("lib")).into_iter().flatten().flatten();
    // An environment that was made with copies calls its interpreter `python` or `python3`.
    let name = interpreter.unwrap_or("python");
    let own = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(name));
    own.flat_map(|entry| ["site-packages", "dist-packages"].map(|to| entry.path().join(to)))
        .collect()
}
