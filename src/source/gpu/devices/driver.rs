//! Whether the node has GPUs under NVIDIA's driver, and what using it takes.

use std::fs;

use caps::Capability;

use crate::os::sysroot::Sysroot;

const NO_DRIVER: &str = "NVIDIA's driver for discrete GPUs is not loaded";
const NONE_BOUND: &str = "no GPU is bound to NVIDIA's driver";
const ONLY_INTEGRATED: &str = "the only GPU is the Jetson's own, which is in hwperf.jetson";
const NVIDIA_VENDOR: &str = "0x10de";
/// Tegra's PCIe root ports have NVIDIA's vendor id too.
const DISPLAY_CLASS: &str = "0x03";
const PCI_DEVICES: &str = "/sys/bus/pci/devices";
/// A link into the PCI device of a Jetson's own GPU. No other GPU under nvidia.ko has one.
const INTEGRATED_CLOCK: &str = "/sys/class/devfreq/gpu-gpc-0";

/// Checks that the node has a GPU for this source. The error says why it has none.
pub fn find_gpus(sysroot: &Sysroot) -> Result<(), &'static str> {
    let has = |path| sysroot.join(path).exists();
    // A Jetson with nvgpu loads the driver only for its display.
    if !has("/proc/driver/nvidia") && !has("/dev/nvidiactl") || has("/sys/module/nvgpu") {
        return Err(NO_DRIVER);
    }
    let bound = gpu_addresses(sysroot);
    if bound.as_ref().is_some_and(Vec::is_empty) {
        return Err(NONE_BOUND);
    }
    let gpus = bound.unwrap_or_else(|| pci_gpus(sysroot));
    if has(INTEGRATED_CLOCK) && gpus.iter().all(|gpu| is_integrated(sysroot, gpu)) {
        return Err(ONLY_INTEGRATED);
    }
    Ok(())
}

/// The PCI addresses of the GPUs that the driver has, unless a container hides the list.
pub fn gpu_addresses(sysroot: &Sysroot) -> Option<Vec<String>> {
    names_in(sysroot, "/proc/driver/nvidia/gpus")
}

/// Whether the driver has NVSwitches on this node's own PCI bus.
pub fn has_switches(sysroot: &Sysroot) -> bool {
    names_in(sysroot, "/proc/driver/nvidia-nvswitch/devices").is_some_and(|names| !names.is_empty())
}

/// Whether this is a Jetson's own GPU, such as Thor's, which the Jetson source reads.
pub fn is_integrated(sysroot: &Sysroot, address: &str) -> bool {
    let clock = fs::canonicalize(sysroot.join(INTEGRATED_CLOCK));
    clock.is_ok_and(|path| path.iter().any(|part| part == address))
}

/// Whether the device is there, but has been taken from the driver, as for a virtual machine.
pub fn is_unbound(sysroot: &Sysroot, address: &str) -> bool {
    gpu_addresses(sysroot).is_some_and(|bound| !bound.iter().any(|gpu| gpu == address))
        && sysroot.join(format!("{PCI_DEVICES}/{address}")).exists()
}

/// The capabilities that the agent keeps on a node with GPUs. An engine of its own needs them for
/// profiling and MIG, and to make the driver's device files. `CAP_SYSLOG` is for the kernel log's
/// XIDs.
pub fn capabilities(sysroot: &Sysroot) -> Vec<Capability> {
    if has_card(sysroot) {
        vec![Capability::CAP_SYS_ADMIN, Capability::CAP_SYSLOG, Capability::CAP_MKNOD]
    } else {
        Vec::new()
    }
}

/// Whether the node has a discrete GPU, although its driver may not have been loaded yet.
pub fn has_card(sysroot: &Sysroot) -> bool {
    find_gpus(sysroot).is_ok() || pci_gpus(sysroot).iter().any(|gpu| !is_integrated(sysroot, gpu))
}

fn pci_gpus(sysroot: &Sysroot) -> Vec<String> {
    let mut addresses = names_in(sysroot, PCI_DEVICES).unwrap_or_default();
    addresses.retain(|address| {
        let read = |file| sysroot.read(format!("{PCI_DEVICES}/{address}/{file}"));
        read("vendor").is_some_and(|vendor| vendor == NVIDIA_VENDOR)
            && read("class").is_some_and(|class| class.starts_with(DISPLAY_CLASS))
    });
    addresses
}

fn names_in(sysroot: &Sysroot, directory: &str) -> Option<Vec<String>> {
    let entries = fs::read_dir(sysroot.join(directory)).ok()?.flatten();
    Some(entries.filter_map(|entry| entry.file_name().into_string().ok()).collect())
}
