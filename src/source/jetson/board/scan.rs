//! Helpers for finding devices. Paths are those of the real machine.

use std::fs;
use std::io::ErrorKind;

use crate::ids::stable_hash;
use crate::metric::{Indom, Instance};
use crate::os::sysroot::Sysroot;
use crate::source::jetson::read::{DriverFile, DriverFiles, DriverReader, ReadFault};
use crate::text;

/// Far above any real board's count of rails, zones or engines.
const MAX_INSTANCES: usize = 128;

pub struct BoardScan<'a> {
    sysroot: Sysroot,
    files: &'a DriverFiles,
    pub reader: &'a mut DriverReader,
    pub found: Vec<DriverFile>,
    instances: Vec<(Indom, Instance)>,
}

pub struct HwmonChip {
    /// The name of the device behind it, which unlike the hwmon number is the same every boot.
    pub device: String,
    pub driver: String,
    pub directory: String,
}

impl<'a> BoardScan<'a> {
    pub fn new(sysroot: &Sysroot, files: &'a DriverFiles, reader: &'a mut DriverReader) -> Self {
        reader.faults.clear();
        let sysroot = sysroot.for_search();
        Self { sysroot, files, reader, found: Vec::new(), instances: Vec::new() }
    }

    pub fn exists(&self, path: &str) -> bool {
        self.sysroot.join(path).exists()
    }

    /// The names in a directory, sorted with `zone9` before `zone10`.
    pub fn list(&self, directory: &str) -> Vec<String> {
        let entries = fs::read_dir(self.sysroot.join(directory)).into_iter().flatten().flatten();
        let mut names: Vec<_> = entries.filter_map(|e| e.file_name().into_string().ok()).collect();
        names.sort_by(|a, b| (a.len(), a).cmp(&(b.len(), b)));
        names
    }

    /// Whether a directory has entries. One that we may not list is taken to have some.
    pub fn has_entries(&self, directory: &str) -> bool {
        match fs::read_dir(self.sysroot.join(directory)) {
            Ok(mut entries) => entries.next().is_some(),
            Err(error) => error.kind() == ErrorKind::PermissionDenied,
        }
    }

    /// The last name in a link's target.
    pub fn link_name(&self, link: &str) -> Option<String> {
        Some(self.sysroot.read_link(link).ok()?.file_name()?.to_str()?.to_owned())
    }

    /// A file to sample, if it is there. It is not opened until it is read.
    pub fn file(&mut self, purpose: &'static str, path: impl AsRef<str>) -> Option<DriverFile> {
        self.first_file(purpose, [path])
    }

    /// A file that its device always has, so that its absence is a fault.
    pub fn needed_file(&mut self, purpose: &'static str, path: impl AsRef<str>) -> DriverFile {
        let file = self.files.get(self.sysroot.join(path.as_ref()), purpose);
        self.found.push(file.clone());
        file
    }

    pub fn first_file(
        &mut self,
        purpose: &'static str,
        paths: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Option<DriverFile> {
        let mut denied = false;
        for path in paths.into_iter().map(|path| self.sysroot.join(path.as_ref())) {
            match fs::metadata(&path) {
                Ok(_) => {
                    self.found.push(self.files.get(path, purpose));
                    return self.found.last().cloned();
                }
                Err(error) => denied |= error.kind() == ErrorKind::PermissionDenied,
            }
        }
        self.reader.faults.extend(denied.then_some(ReadFault::Denied(purpose)));
        None
    }

    /// The text of a file that is read only while looking, such as a device's name.
    pub fn text(&mut self, purpose: &'static str, path: impl AsRef<str>) -> Option<String> {
        let file = self.files.get(self.sysroot.join(path.as_ref()), purpose);
        let result = self.reader.bytes(&file).map(text::decode);
        match result {
            Ok(text) => {
                // Holding it keeps it open for the next search.
                self.found.push(file);
                let text = text.trim_matches(|c: char| c.is_whitespace() || c == '\0');
                (!text.is_empty()).then(|| text.to_owned())
            }
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            Err(error) => {
                self.reader.note(purpose, file.path(), &error);
                None
            }
        }
    }

    pub fn hwmon_chips(&mut self) -> Vec<HwmonChip> {
        let mut chips = Vec::new();
        for entry in self.list("/sys/class/hwmon") {
            let directory = format!("/sys/class/hwmon/{entry}");
            if let Some(driver) = self.text("sensors", format!("{directory}/name")) {
                let device = self.link_name(&format!("{directory}/device")).unwrap_or(entry);
                chips.push(HwmonChip { device, driver, directory });
            }
        }
        chips.sort_by(|a, b| a.device.cmp(&b.device));
        chips
    }

    /// Adds an instance whose id is its number, such as `nvdla1`.
    pub fn numbered(&mut self, indom: Indom, prefix: &str, number: u32) -> Option<&mut Instance> {
        self.add(indom, Instance::new(number, format!("{prefix}{number}")))
    }

    /// Adds an instance whose id comes from its name. A second of one name becomes `name@place`.
    pub fn named(&mut self, indom: Indom, name: &str, place: &str) -> Option<&mut Instance> {
        let mut name = text::printable(&text::shorten(name, 64)).replace(' ', "_");
        if self.has(indom, stable_hash(&name)) {
            name = format!("{name}@{place}");
        }
        self.add(indom, Instance::new(stable_hash(&name), name))
    }

    pub fn take_instances(&mut self, indoms: &[Indom]) -> Vec<(Indom, Vec<Instance>)> {
        let mut members = |indom: Indom| {
            self.instances.extract_if(.., |(of, _)| *of == indom).map(|(_, one)| one).collect()
        };
        indoms.iter().map(|&indom| (indom, members(indom))).collect()
    }

    fn has(&self, indom: Indom, id: u32) -> bool {
        self.instances.iter().any(|(of, known)| (*of, known.id) == (indom, id))
    }

    fn add(&mut self, indom: Indom, instance: Instance) -> Option<&mut Instance> {
        let members = self.instances.iter().filter(|(of, _)| *of == indom).count();
        if members >= MAX_INSTANCES || self.has(indom, instance.id) {
            return None;
        }
        self.instances.push((indom, instance));
        self.instances.last_mut().map(|(_, instance)| instance)
    }
}
