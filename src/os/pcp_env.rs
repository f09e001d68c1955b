//! PCP's `$PCP_*` settings: from the environment, else from `pcp.conf`.

use std::env;
use std::path::{Path, PathBuf};

pub fn pmdas_dir() -> PathBuf {
    path("PCP_PMDAS_DIR", "/var/lib/pcp/pmdas")
}

pub fn sysconf_dir() -> PathBuf {
    path("PCP_SYSCONF_DIR", "/etc/pcp")
}

pub fn run_dir() -> PathBuf {
    path("PCP_RUN_DIR", "/run/pcp")
}

/// Where the agent keeps what must outlive it.
pub fn state_dir() -> PathBuf {
    path("PCP_VAR_DIR", "/var/lib/pcp").join("config/hwperf")
}

/// `fallback` serves where PCP is not installed, as in a container.
pub fn path(name: &str, fallback: &str) -> PathBuf {
    let from_env = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    from_env(name)
        .or_else(|| {
            let prefix = from_env("PCP_DIR").unwrap_or_else(|| "/".into());
            let file = from_env("PCP_CONF").unwrap_or_else(|| prefix.join("etc/pcp.conf"));
            from_file(&file, name)
        })
        .unwrap_or_else(|| fallback.into())
}

fn from_file(file: &Path, name: &str) -> Option<PathBuf> {
    let text = crate::text::read_file(file).ok()?;
    let value = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix('='))?;
    Some(value.trim().trim_matches(['"', '\'']).into())
}
