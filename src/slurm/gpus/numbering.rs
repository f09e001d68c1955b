//! Which device each of Slurm's numbers stands for on one node.
//!
//! Slurm counts the devices in the order of `gres.conf`, by their device files with
//! `AutoDetect=nvidia`, and by their PCI addresses with `AutoDetect=nvml`. The orders can differ.

use super::GpuName;
use super::boards::{self, Board};
use super::conf::{Device, GpuConf};
use crate::os::sysroot::Sysroot;

pub struct Numbering<'a> {
    /// It is `None` if no `gres.conf` was found.
    conf: Option<GpuConf>,
    boards: Vec<Board>,
    sysroot: &'a Sysroot,
}

impl<'a> Numbering<'a> {
    pub fn new(conf: Option<GpuConf>, sysroot: &'a Sysroot) -> Self {
        Self { conf, boards: boards::list(sysroot), sysroot }
    }

    /// How many GPUs Slurm has on the node, if that is known.
    pub fn count(&self) -> Option<usize> {
        let conf = self.conf.as_ref();
        let counted = conf.map(|conf| conf.counts.iter().map(|item| item.count).sum());
        let listed = conf.filter(|conf| conf.autodetect.is_none()).map(|conf| conf.devices.len());
        let present = self.boards.iter().all(|board| !board.has_mig).then_some(self.boards.len());
        [counted, listed, present].into_iter().flatten().find(|&count| count > 0)
    }

    /// The device that has `number`, which is one of a job's `numbers`.
    pub fn name(&self, number: u32, numbers: &[u32]) -> Result<GpuName, String> {
        let (index, conf) = (number as usize, self.conf.as_ref());
        let listed = conf.filter(|conf| conf.autodetect.is_none() && !conf.devices.is_empty());
        if let Some(conf) = listed {
            let devices = in_order_of_types(conf)?;
            let device = devices.get(index).ok_or(format!("gres.conf has no GPU {number}"))?;
            return self.name_of_files(number, &device.files);
        }
        let method = conf.and_then(|conf| conf.autodetect.as_deref());
        if self.boards.is_empty() {
            return Ok(match method {
                Some("nvml") => GpuName::Index(number),
                Some("nvidia") => GpuName::Minor(number),
                _ => GpuName::Number(number),
            });
        }
        let by_address = conf.map_or(self.boards.iter().collect(), |conf| self.configured(conf));
        let mut by_file = by_address.clone();
        by_file.sort_by_key(|board| board.minor);
        let minors = |order: &[&Board]| {
            let own = numbers.iter().map(|&number| Some(order.get(number as usize)?.minor));
            own.collect::<std::collections::BTreeSet<_>>()
        };
        let order = match method {
            Some("nvml") => by_address,
            Some("nvidia") => by_file,
            None | Some("full") if minors(&by_address) == minors(&by_file) => by_file,
            None | Some("full") => {
                return Err("the GPUs' device files are not in PCI order, and no gres.conf tells \
                            which order Slurm counts in"
                    .into());
            }
            Some(other) => return Err(format!("AutoDetect={other} is not for NVIDIA's GPUs")),
        };
        // Slurm's releases differ in where they count MIG instances, so only the boards before the
        // first of those have certain numbers.
        if method != Some("nvidia") && order.iter().take(index + 1).any(|board| board.has_mig) {
            return Err(format!("with MIG, Slurm's number {number} does not tell the GPU"));
        }
        let board = order.get(index).ok_or(format!("the node has no GPU {number}"))?;
        Ok(GpuName::Minor(board.minor))
    }

    fn name_of_files(&self, number: u32, files: &[String]) -> Result<GpuName, String> {
        let numbered = |prefix| {
            files
                .iter()
                .find_map(|file| file.rsplit('/').next()?.strip_prefix(prefix)?.parse().ok())
        };
        if let Some(capability) = numbered("nvidia-cap") {
            let unknown = || format!("the driver has no MIG instance for nvidia-cap{capability}");
            let (minor, gpu_instance) =
                boards::mig_of_capability(capability, self.sysroot).ok_or_else(unknown)?;
            return Ok(GpuName::Mig { minor, gpu_instance });
        }
        match numbered("nvidia") {
            Some(minor) => Ok(GpuName::Minor(minor)),
            None if self.boards.is_empty() => Ok(GpuName::Number(number)),
            None => Err(format!("{} is no device file of NVIDIA's driver", files.join(","))),
        }
    }

    /// The detected boards that slurmd keeps, in PCI order: those whose files `gres.conf` names,
    /// and the first by file of as many more as `slurm.conf` counts of each type.
    fn configured(&self, conf: &GpuConf) -> Vec<&Board> {
        let is_named = |board: &&Board| {
            let mut files = conf.devices.iter().flat_map(|device| &device.files);
            files.any(|file| *file == format!("/dev/nvidia{}", board.minor))
        };
        let (mut kept, mut others): (Vec<_>, Vec<_>) = self.boards.iter().partition(is_named);
        if conf.counts.is_empty() && kept.is_empty() || self.boards.iter().any(|b| b.has_mig) {
            return self.boards.iter().collect();
        }
        others.sort_by_key(|board| board.minor);
        for item in &conf.counts {
            let is_of_type = |board: &Board| board.model.contains(&item.kind);
            let missing = item.count.saturating_sub(kept.iter().filter(|b| is_of_type(b)).count());
            kept.extend(others.extract_if(.., |board| is_of_type(board)).take(missing));
        }
        self.boards.iter().filter(|board| kept.iter().any(|k| k.minor == board.minor)).collect()
    }
}

/// The devices of `gres.conf`, which slurmd takes type by type in the order of the node's `Gres`.
fn in_order_of_types(conf: &GpuConf) -> Result<Vec<&Device>, String> {
    let mut rest: Vec<_> = conf.devices.iter().collect();
    if rest.iter().all(|device| device.kind == rest[0].kind) {
        return Ok(rest);
    } else if conf.counts.is_empty() {
        return Err("gres.conf has several types of GPU, and slurm.conf does not order them".into());
    }
    let mut ordered = Vec::new();
    for item in &conf.counts {
        let is_of_type = |device: &mut &Device| item.kind.is_empty() || device.kind == item.kind;
        ordered.extend(rest.extract_if(.., is_of_type).take(item.count));
    }
    Ok(ordered)
}
