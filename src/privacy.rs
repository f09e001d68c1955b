//! Who may learn the names of users' programs and jobs.
//!
//! Sources report every name. The agent applies this policy to all that leaves it: a metric's
//! values by the mark in its table, instances by `Instance::withhold_command`, and its files.
//!
//! Under `hidepid` no client gets such a name, not even root or its owner. The agent cannot tell
//! which client is a logger, whose archives everybody may read.

use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::Deserialize;

use crate::metric::PrivateName;
use crate::os::sysroot::Sysroot;

/// The mounts are read only when there is a name to show, and then at most this often.
const MOUNTS_INTERVAL: Duration = Duration::from_secs(1);

/// The `[privacy]` section of the config.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    show_under_hidepid: bool,
    show_without_credentials: bool,
}

struct Policy {
    settings: Settings,
    sysroot: Sysroot,
    /// Whether `/proc` hides other users' processes, and when that was read.
    hidepid: Option<(bool, Instant)>,
}

/// `None` in `hwperf`, where the kernel decides what its user may read.
static POLICY: Mutex<Option<Policy>> = Mutex::new(None);

/// Starts to apply the policy, with the default settings.
pub fn enforce(sysroot: Sysroot) {
    *POLICY.lock() = Some(Policy { settings: Settings::default(), sysroot, hidepid: None });
}

pub fn configure(settings: Settings) {
    POLICY.lock().iter_mut().for_each(|policy| policy.settings = settings);
}

/// Whether a client of pmcd may have such a name.
pub fn may_serve(name: PrivateName, has_credentials: bool) -> bool {
    let is_for_anybody = || {
        name == PrivateName::Job
            || POLICY.lock().as_ref().is_none_or(|policy| policy.settings.show_without_credentials)
    };
    (has_credentials || is_for_anybody()) && may_write_names()
}

/// Whether such names may go where every user of the node can read them.
pub fn may_write_names() -> bool {
    let now = Instant::now();
    let sysroot = match &*POLICY.lock() {
        None | Some(Policy { settings: Settings { show_under_hidepid: true, .. }, .. }) => {
            return true;
        }
        Some(Policy { hidepid: Some((is_on, read)), .. }) if now < *read + MOUNTS_INTERVAL => {
            return !is_on;
        }
        Some(policy) => policy.sysroot.clone(),
    };
    let is_on = has_hidepid(&sysroot);
    POLICY.lock().iter_mut().for_each(|policy| policy.hidepid = Some((is_on, now)));
    !is_on
}

/// A service or a container may have a `/proc` of its own, so that of init counts too.
fn has_hidepid(sysroot: &Sysroot) -> bool {
    Sysroot::default().read("/proc/self/mounts").is_none_or(|mounts| hides_processes(&mounts))
        || sysroot.read("/proc/1/mounts").is_some_and(|mounts| hides_processes(&mounts))
}

/// The last mount on `/proc` is the one that shows. The kernel lists `hidepid` only while it is on.
fn hides_processes(mounts: &str) -> bool {
    let options = mounts.lines().rev().find_map(|line| {
        let (_device, rest) = line.split_once(' ')?;
        rest.strip_prefix("/proc proc ")?.split(' ').next()
    });
    options.is_some_and(|options| options.split(',').any(|option| option.starts_with("hidepid=")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_top_mount_on_proc_itself_counts() {
        let open = "proc /proc proc rw,nosuid,relatime 0 0\n";
        for level in ["2", "invisible", "noaccess", "ptraceable"] {
            let hidden = format!("none /proc proc rw,relatime,gid=4,hidepid={level} 0 0\n");
            assert!(hides_processes(&format!("{open}{hidden}sysfs /sys sysfs rw 0 0\n")));
            assert!(!hides_processes(&format!("{hidden}{open}")));
            assert!(!hides_processes(&format!("{open}{}", hidden.replace("/proc", "/jail/proc"))));
        }
    }
}
