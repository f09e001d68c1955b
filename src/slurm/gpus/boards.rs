//! The node's GPUs as NVIDIA's driver lists them under `/proc`. Reading that wakes no GPU.

use std::fs;

use crate::os::sysroot::Sysroot;

const DRIVER: &str = "/proc/driver/nvidia";

pub struct Board {
    /// The N of `/dev/nvidiaN`.
    pub minor: u32,
    pub uuid: Option<String>,
    /// The model as Slurm writes it, such as `nvidia_h100_pcie`.
    pub model: String,
    pub has_mig: bool,
}

/// The boards in PCI order, which is that of `nvidia-smi`. The list is empty if any is unreadable.
pub fn list(sysroot: &Sysroot) -> Vec<Board> {
    let mut addresses = names_in(&format!("{DRIVER}/gpus"), sysroot);
    // A PCI domain may have more than four digits.
    addresses.sort_by_key(|address| (address.len(), address.clone()));
    let mut boards = Vec::new();
    for address in addresses {
        let text = sysroot.read(format!("{DRIVER}/gpus/{address}/information")).unwrap_or_default();
        let field = |name| Some(text.lines().find_map(|line| line.strip_prefix(name))?.trim());
        let Some(minor) = field("Device Minor:").and_then(|minor| minor.parse().ok()) else {
            return Vec::new();
        };
        if field("GPU Excluded:") != Some("Yes") {
            let mig = names_in(&format!("{DRIVER}/capabilities/gpu{minor}/mig"), sysroot);
            boards.push(Board {
                minor,
                uuid: field("GPU UUID:").map(str::to_owned),
                model: field("Model:").unwrap_or_default().to_lowercase().replace(' ', "_"),
                has_mig: mig.iter().any(|name| name.starts_with("gi")),
            });
        }
    }
    boards
}

/// The board's minor and the GPU instance to which `/dev/nvidia-caps/nvidia-capN` gives access.
pub fn mig_of_capability(capability: u32, sysroot: &Sysroot) -> Option<(u32, u32)> {
    // A line is such as `gpu0/gi1/ci0/access 13`.
    let (table, ending) =
        (sysroot.read("/proc/driver/nvidia-caps/mig-minors")?, format!(" {capability}"));
    let mut path = table.lines().find_map(|line| line.strip_suffix(&ending))?.split('/');
    let mut number = |prefix| path.next()?.strip_prefix(prefix)?.parse().ok();
    number("gpu").zip(number("gi"))
}

fn names_in(directory: &str, sysroot: &Sysroot) -> Vec<String> {
    let entries = fs::read_dir(sysroot.join(directory)).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().into_string().ok()).collect()
}
