//! Which board this is. It is shown, and never used to decide what to read.

use std::sync::Arc;

use super::gpu::GPU_LINKS;
use super::scan::BoardScan;
use crate::metric::{Labels, MetricId, Values};
use crate::os::sysroot::Sysroot;
use crate::source::jetson::metrics::{L4T, MODEL, SOC};
use crate::source::jetson::pass::BoardPass;
use crate::source::jetson::read::{DriverFiles, DriverReader};
use crate::text;

pub const NOT_A_JETSON: &str = "this machine is not a Jetson";

const RELEASE_FILE: &str = "/etc/nv_tegra_release";

/// Whether the machine shows any sign of being a Jetson. One will do, since a container may hide
/// the others.
pub fn is_jetson(sysroot: &Sysroot) -> bool {
    let (files, mut reader) = (DriverFiles::default(), DriverReader::default());
    GPU_LINKS.iter().chain([&RELEASE_FILE]).any(|path| sysroot.join(path).exists())
        || soc(&mut BoardScan::new(sysroot, &files, &mut reader)).is_some()
}

pub struct BoardIdentity(Vec<(MetricId, &'static str, Arc<str>)>);

impl BoardIdentity {
    pub fn find(scan: &mut BoardScan) -> Self {
        let release = scan.text("the release", RELEASE_FILE).and_then(|text| parse_release(&text));
        let facts = [
            (MODEL, "model", device_tree(scan, "model")),
            (SOC, "soc", soc(scan)),
            (L4T, "l4t", release),
        ];
        let known = |(id, label, fact): (_, _, Option<String>)| {
            Some((id, label, text::shorten(&fact?, 200).into()))
        };
        Self(facts.into_iter().filter_map(known).collect())
    }

    pub fn labels(&self) -> Labels {
        self.0.iter().map(|(_, label, fact)| ((*label).into(), (**fact).into())).collect()
    }

    pub fn sample(&self, pass: &mut BoardPass) {
        for (id, _, fact) in &self.0 {
            pass.put(*id, Values::SINGULAR, Some(fact.clone()));
        }
    }
}

fn device_tree(scan: &mut BoardScan, property: &str) -> Option<String> {
    let directories = ["/sys/firmware/devicetree/base", "/proc/device-tree"];
    directories
        .iter()
        .find_map(|directory| scan.text("the board's name", format!("{directory}/{property}")))
}

fn soc(scan: &mut BoardScan) -> Option<String> {
    parse_soc(&device_tree(scan, "compatible")?)
}

pub fn parse_soc(compatible: &str) -> Option<String> {
    let chips = compatible.split(['\0', '\n']).filter_map(|entry| entry.strip_prefix("nvidia,"));
    let is_chip =
        |name: &&str| name.strip_prefix("tegra").is_some_and(|n| n.parse::<u32>().is_ok());
    chips.rev().find(is_chip).map(str::to_owned)
}

/// `# R36 (release), REVISION: 4.3, GCID: ...` is 36.4.3.
pub fn parse_release(text: &str) -> Option<String> {
    let line = text.lines().next()?;
    let major: u32 = line.split_once('R')?.1.split(' ').next()?.parse().ok()?;
    let revision = line.split_once("REVISION:")?.1.split(',').next()?.trim();
    Some(format!("{major}.{revision}"))
}
