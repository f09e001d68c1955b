//! The `[cuda]` section, and its part of `hwperf check`.

use std::path::Path;
use std::time::Duration;

use serde::Deserialize;
use serde_json::json;

use super::protocol::socket_path;
use crate::os::sysroot::Sysroot;
use crate::source::{CheckReport, gpu, jetson};

pub const NO_GPU: &str = "this node has no NVIDIA GPU, so there is no socket for traced programs";

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// Unless it is written, the hardware decides.
    pub enabled: Option<bool>,
    #[serde(deserialize_with = "crate::settings::duration")]
    pub keep_ended: Duration,
}

impl Default for Settings {
    fn default() -> Self {
        Self { enabled: None, keep_ended: Duration::from_secs(5 * 60) }
    }
}

impl Settings {
    /// Any user may connect to the socket, so it is made only where it can be of use.
    pub fn wants_socket(&self, sysroot: &Sysroot) -> bool {
        self.enabled.unwrap_or_else(|| gpu::has_card(sysroot) || jetson::is_jetson(sysroot))
    }
}

pub fn check(settings: &Settings, lockfile: &Path, sysroot: &Sysroot) -> CheckReport {
    let socket =
        settings.wants_socket(sysroot).then(|| socket_path(lockfile).display().to_string());
    let line = match &socket {
        Some(socket) => format!("cuda: programs under `hwperf trace` report through {socket}"),
        None if settings.enabled.is_none() => format!("cuda: {NO_GPU}"),
        None => "cuda: off".into(),
    };
    let json = [("cuda".into(), json!({ "socket": socket }))].into_iter().collect();
    CheckReport { lines: vec![line], json, ..CheckReport::default() }
}
