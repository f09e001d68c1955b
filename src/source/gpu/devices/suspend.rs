//! Lets a laptop's GPU suspend. Any call to the driver wakes it, and keeps it awake for 10 s.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use super::driver;
use crate::os::backoff::Backoff;
use crate::os::sysroot::Sysroot;
use crate::source::gpu::settings::Interval;

/// For how long an idle GPU is left alone. The driver suspends it after two checks, 5 s apart.
const TIME_TO_SUSPEND: Duration = Duration::from_secs(20);
/// For how long a GPU that did not suspend is read before it is left alone again. Something else
/// is keeping it awake, such as a screen.
const RETRIES: Backoff = Backoff::new(Duration::from_secs(120), Duration::from_secs(1800));

#[derive(Clone, Copy)]
enum SuspendState {
    Read { at_least_until: Instant },
    LeftAlone { until: Instant },
    Suspended,
}

pub struct SuspendWatch {
    /// Each GPU's file `runtime_status`. The list is empty unless every GPU can suspend.
    statuses: Vec<PathBuf>,
    state: SuspendState,
    retries: Backoff,
}

impl SuspendWatch {
    pub fn new(sysroot: &Sysroot) -> Self {
        let statuses = driver::gpu_addresses(sysroot).into_iter().flatten().map(|address| {
            let power = format!("/sys/bus/pci/devices/{address}/power");
            let about = || sysroot.read(format!("/proc/driver/nvidia/gpus/{address}/power"));
            let status = format!("{power}/runtime_status");
            let can_suspend = sysroot.read(&status)? == "suspended"
                || sysroot.read(format!("{power}/control"))? == "auto"
                    && about().is_none_or(|about| has_runtime_d3(&about));
            can_suspend.then(|| status.into())
        });
        let statuses = statuses.collect::<Option<_>>().unwrap_or_default();
        Self { statuses, state: SuspendState::Suspended, retries: RETRIES }
    }

    /// Whether the driver has to be let go of, or not be opened.
    pub fn must_close_driver(
        &mut self,
        sysroot: &Sysroot,
        last_busy: Option<Instant>,
        interval: Interval,
    ) -> bool {
        if self.statuses.is_empty() {
            return false;
        }
        let (now, idle_limit) = (Instant::now(), interval.discovery());
        let is_suspended = |status| sysroot.read(status).is_some_and(|s| s.starts_with("suspend"));
        self.state = match self.state {
            _ if self.statuses.iter().all(is_suspended) => {
                self.retries.reset();
                SuspendState::Suspended
            }
            SuspendState::Suspended => SuspendState::Read { at_least_until: now + idle_limit },
            SuspendState::LeftAlone { until } if now >= until => {
                SuspendState::Read { at_least_until: now + self.retries.next_wait() }
            }
            SuspendState::Read { at_least_until }
                if now >= at_least_until && last_busy.is_none_or(|at| now - at > idle_limit) =>
            {
                SuspendState::LeftAlone { until: now + TIME_TO_SUSPEND }
            }
            state => state,
        };
        !matches!(self.state, SuspendState::Read { .. })
    }
}

fn has_runtime_d3(about: &str) -> bool {
    let status = about.lines().find_map(|line| line.strip_prefix("Runtime D3 status:"));
    status.is_none_or(|status| status.trim_start().starts_with("Enabled"))
}
