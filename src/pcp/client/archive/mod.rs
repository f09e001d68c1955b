//! The files of an archive: finding them, and reading as little of them as a question allows.
//!
//! They are decoded here, as LOGARCHIVE(5) describes them, and not by libpcp. That library refuses
//! a whole archive for a damaged tail, splits paths at commas, can crash on a damaged record, and
//! decompresses 10 MiB just to open a volume.

mod format;
mod metadata;
mod record;
pub mod unpack;
mod volumes;
mod xz;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

pub use format::ArchiveLabel;
pub use metadata::{IndomChange, InstanceLabels, MetadataEntry, MetadataReader};
pub use record::{ArchiveRecord, LoggedValue};
pub use volumes::{ArchiveExtent, RecordReader};

/// The files that share a base name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Archive {
    base: PathBuf,
    /// Their numbers, in order.
    volumes: Vec<u32>,
}

impl Archive {
    /// The archive that `path` names, by its base name or by one of its files.
    pub fn named(path: &Path) -> Option<Self> {
        let mut archive = Self { base: path.into(), volumes: Vec::new() };
        if archive.file("meta").is_none() {
            let (base, part) = split(path).filter(|_| path.exists())?;
            archive.base = base;
            let is_volume = part.parse::<u32>().is_ok() && archive.file("meta").is_some();
            (is_volume || matches!(&*part, "meta" | "index")).then_some(())?;
        }
        let directory = Path::new(".").join(archive.base.parent()?);
        archive.volumes = match fs::read_dir(directory) {
            Ok(entries) => {
                let parts = entries.filter_map(|entry| split(Path::new(&entry.ok()?.file_name())));
                let own = parts.filter(|(base, _)| base.file_name() == archive.base.file_name());
                Vec::from_iter(BTreeSet::from_iter(own.filter_map(|(_, part)| part.parse().ok())))
            }
            // A directory may be closed to listing, and its files still be open to reading.
            Err(_) => (0..).take_while(|n: &u32| archive.file(&n.to_string()).is_some()).collect(),
        };
        Some(archive)
    }

    /// The archives that these files make up.
    pub fn among(files: &[PathBuf]) -> Vec<Self> {
        let mut parts = BTreeMap::<PathBuf, (bool, BTreeSet<u32>)>::new();
        for (base, part) in files.iter().filter_map(|file| split(file)) {
            let (is_archive, volumes) = parts.entry(base).or_default();
            *is_archive |= matches!(&*part, "meta" | "index");
            volumes.extend(part.parse::<u32>());
        }
        let archives = parts.into_iter().filter(|(_, (is_archive, _))| *is_archive);
        archives
            .map(|(base, (_, volumes))| Self { base, volumes: Vec::from_iter(volumes) })
            .collect()
    }

    pub fn path(&self) -> &Path {
        &self.base
    }

    /// `part` is `meta`, `index` or a volume's number. A plain file comes first, since a packed one
    /// beside it may be only half written.
    fn file(&self, part: &str) -> Option<PathBuf> {
        let plain = self.base.with_added_extension(part);
        let suffixes = [""].into_iter().chain(unpack::suffixes());
        suffixes.map(|suffix| plain.with_added_extension(suffix)).find(|file| file.is_file())
    }

    fn read(&self, part: &str) -> io::Result<Box<dyn Read>> {
        self.read_from(part, None)
    }

    fn read_from(&self, part: &str, offset: Option<u64>) -> io::Result<Box<dyn Read>> {
        let missing = || io::Error::other(format!("its .{part} file is missing"));
        unpack::open(&self.file(part).ok_or_else(missing)?, offset.unwrap_or_default())
    }

    pub fn metadata(&self) -> io::Result<MetadataReader<Box<dyn Read>>> {
        MetadataReader::new(self.read("meta")?)
    }
}

/// Takes `BASE.meta.xz` apart into `BASE` and `meta`.
fn split(file: &Path) -> Option<(PathBuf, String)> {
    let plain = unpack::plain_name(file);
    Some((plain.with_extension(""), plain.extension()?.to_str()?.into()))
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use proptest::prelude::*;

    use super::*;
    use crate::pcp::client::MetricInfo;

    fn release(number: &str) -> PathBuf {
        Path::new(env!("CARGO_MANIFEST_DIR")).join("qa/compat").join(number).join("archive")
    }

    fn metrics(archive: &Archive) -> (ArchiveLabel, Vec<MetricInfo>) {
        let (mut metadata, mut metrics) = (archive.metadata().unwrap(), Vec::new());
        while let Some(entry) = metadata.next_entry().unwrap() {
            if let MetadataEntry::Metric(info, _) = entry {
                metrics.push(info);
            }
        }
        (metadata.label, metrics)
    }

    #[test]
    fn every_file_of_an_archive_names_it() {
        let base = release("0.1");
        let expected = Archive { base: base.clone(), volumes: vec![0] };
        for suffix in ["", "index", "meta.xz", "0.xz"] {
            let named = Archive::named(&base.with_added_extension(suffix));
            assert_eq!(named.as_ref(), Some(&expected), "{suffix}");
        }
        assert_eq!(Archive::named(&base.with_file_name("hwperf.toml")), None);
        let files = fs::read_dir(base.parent().unwrap()).unwrap().map(|file| file.unwrap().path());
        assert_eq!(Archive::among(&Vec::from_iter(files)), [expected]);
    }

    #[test]
    fn the_values_are_those_that_pmdumplog_prints() {
        for base in ["0.1", "0.2"].map(release) {
            let archive = Archive::named(&base).unwrap();
            let (label, metrics) = metrics(&archive);
            let (mut records, mut ours) = (archive.records_from(&label, 0.0), Vec::new());
            while let Some(record) = records.next_record().unwrap() {
                let values = metrics.iter().filter_map(|metric| record.values(metric)).flatten();
                ours.extend(values.map(|(_, value)| match value {
                    LoggedValue::Number(number) => format!("{number:.5e}"),
                    LoggedValue::Text(text) => format!("\"{}\"", String::from_utf8_lossy(text)),
                }));
            }
            let printed = Command::new("pmdumplog").arg(&base).output().unwrap().stdout;
            let printed = String::from_utf8(printed).unwrap();
            let theirs = printed.lines().filter_map(|line| {
                let (_, value) = line.split_once("] value ").or(line.split_once("): value "))?;
                Some(value.parse().map_or(value.into(), |number: f64| format!("{number:.5e}")))
            });
            let mut theirs: Vec<String> = theirs.collect();
            ours.sort();
            theirs.sort();
            assert!(ours.len() > 100);
            assert_eq!(ours, theirs);
        }
    }

    #[test]
    fn no_changed_byte_makes_a_record_panic() {
        let archive = Archive::named(&release("0.2")).unwrap();
        let ((label, metrics), mut file) = (metrics(&archive), archive.read("0").unwrap());
        let records = std::iter::from_fn(|| format::read_record(&mut file).unwrap());
        let record = records.max_by_key(Vec::len).unwrap();
        proptest!(crate::seeded(), |(at in 0..record.len(), byte: u8)| {
            let mut bytes = record.clone();
            bytes[at] = byte;
            if let Some(changed) = ArchiveRecord::parse(bytes, label.is_v3) {
                metrics.iter().filter_map(|metric| changed.values(metric)).flatten().for_each(drop);
            }
        });
    }
}
