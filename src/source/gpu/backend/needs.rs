//! Whether `auto` has to start an engine. One wakes 600 times a second, so NVML is preferred
//! wherever it gives all that is selected.

use super::nvml::{has_field, has_gpm};
use crate::os::sysroot::Sysroot;
use crate::source::gpu::devices::driver;
use crate::source::gpu::fields::entity_kind::EntityKind;
use crate::source::gpu::fields::{self, DcgmField};
use crate::source::gpu::selection::Selection;
use crate::source::gpu::settings::Settings;
use crate::source::nvml::{Device, Nvml, fill};

/// The major compute capability of Volta, before which DCGM does not profile either.
const FIRST_PROFILED: u32 = 7;

/// What only an engine can give, of what the config asks of this node. Without `nvml` the GPUs'
/// profiling is left out of account.
pub fn engine_purpose(
    settings: &Settings,
    selection: &Selection,
    sysroot: &Sysroot,
    nvml: Option<&Nvml>,
) -> Option<String> {
    if settings.health == Some(true) {
        return Some("its health checks, since the config says health = true".into());
    }
    // The default fields of NVSwitches matter only on a node that has some.
    let is_of_switch = |field: &&DcgmField| {
        matches!(field.kinds[0], EntityKind::Switch | EntityKind::SwitchPort)
            && !selection.named.contains(&field.id)
    };
    let (of_switches, others): (Vec<&DcgmField>, Vec<&DcgmField>) =
        selection.fields.values().filter(|field| !has_field(field)).partition(is_of_switch);
    if let Some(field) = others.first() {
        return Some(format!("{}, which NVML lacks", fields::describe(field.id)));
    }
    if !of_switches.is_empty() && driver::has_switches(sysroot) {
        return Some("the fields of the node's NVSwitches".into());
    }
    let nvml = nvml.filter(|_| selection.fields.keys().any(|&id| fields::is_profiling(id)))?;
    let model = nvml.devices().find_map(|gpu| model_that_only_dcgm_profiles(&gpu))?;
    Some(format!("profiling on {model}, which is older than Hopper"))
}

fn model_that_only_dcgm_profiles(gpu: &Device) -> Option<String> {
    // A GPU that does not answer is no reason to start anything.
    let lacks_gpm = has_gpm(gpu).map_or_else(|error| error.is_unsupported(), |has_gpm| !has_gpm);
    let major = fill(|major| gpu.api().capability(gpu.handle, major, &mut 0));
    let is_too_old = major.is_ok_and(|major: u32| major < FIRST_PROFILED);
    let is_for_consumers = |model: &str| model.contains("GeForce") || model.contains("TITAN");
    gpu.name().ok().filter(|model| lacks_gpm && !is_too_old && !is_for_consumers(model))
}
