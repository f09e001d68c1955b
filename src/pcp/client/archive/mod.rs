//! The files of an archive: finding them, and reading as little of them as a question allows.
//!
//! libpcp decodes every value. But just to open an archive it decompresses 10 MiB, so labels and
//! instance names are read here, and a compressed volume is cut down before libpcp sees it.

mod format;
mod xz;

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{self, BufReader, Cursor, Read};
use std::ops::Deref;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use super::{PcpContext, PcpError};
use format::IndexEntry;
pub use format::{ArchiveLabel, MetadataReader};
use xz::XzDecoder;

/// The suffixes that libpcp knows besides xz, with the programs that it runs for them.
const UNPACKERS: [(&str, &str); 7] = [
    ("zst", "zstd"),
    ("gz", "gzip"),
    ("z", "gzip"),
    ("Z", "gzip"),
    ("bz2", "bzip2"),
    ("bz", "bzip2"),
    ("lzma", "xz"),
];
/// Beyond this, libpcp's own cache of blocks takes less memory than an excerpt.
const LARGEST_EXCERPT: u64 = 32 << 20;

/// The files that share a base name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Archive(OsString);

impl Archive {
    /// The archive that `path` names, by its base name or by one of its files.
    pub fn named(path: &Path) -> Option<Self> {
        let by_base = Self(path.into());
        if by_base.file("meta").is_some() {
            return Some(by_base);
        }
        let (archive, part) = Self::split(path)?;
        let is_part = matches!(&*part, "meta" | "index") || part.parse::<u32>().is_ok();
        (is_part && path.exists()).then_some(archive)
    }

    /// The archives in a directory, and its subdirectories.
    pub fn list(directory: &Path) -> io::Result<(BTreeSet<Self>, BTreeSet<PathBuf>)> {
        let (mut archives, mut directories) = (BTreeSet::new(), BTreeSet::new());
        for entry in fs::read_dir(directory)? {
            let path = entry?.path();
            if path.is_dir() {
                directories.insert(path);
            } else if let Some((archive, part)) = Self::split(&path) {
                archives.extend(matches!(&*part, "meta" | "index").then_some(archive));
            }
        }
        Ok((archives, directories))
    }

    /// Takes `BASE.meta.xz` apart into the archive and `meta`.
    fn split(file: &Path) -> Option<(Self, String)> {
        let last = file.extension()?;
        let is_packed = last == "xz" || UNPACKERS.iter().any(|(suffix, _)| last == *suffix);
        let plain = if is_packed { file.with_extension("") } else { file.into() };
        Some((Self(plain.with_extension("").into()), plain.extension()?.to_str()?.into()))
    }

    pub fn path(&self) -> &Path {
        Path::new(&self.0)
    }

    /// `part` is `meta`, `index` or a volume's number.
    fn file(&self, part: &str) -> Option<PathBuf> {
        let plain = self.path().with_added_extension(part);
        let suffixes = ["", "xz"].into_iter().chain(UNPACKERS.map(|(suffix, _)| suffix));
        suffixes.map(|suffix| plain.with_added_extension(suffix)).find(|file| file.is_file())
    }

    fn read(&self, part: &str) -> io::Result<Box<dyn Read>> {
        let missing = || io::Error::other(format!("its .{part} file is missing"));
        let path = self.file(part).ok_or_else(missing)?;
        let (file, last) = (File::open(&path)?, path.extension().unwrap_or_default());
        if last == "xz" {
            return Ok(Box::new(BufReader::new(XzDecoder::new(BufReader::new(file))?)));
        }
        let Some((_, program)) = UNPACKERS.iter().find(|(suffix, _)| last == *suffix) else {
            return Ok(Box::new(BufReader::new(file)));
        };
        unpack(program, file)
    }

    pub fn metadata(&self) -> io::Result<MetadataReader<Box<dyn Read>>> {
        MetadataReader::new(self.read("meta")?)
    }

    /// The time of its last record, or a later one, in seconds since 1970.
    pub fn end(&self) -> Option<f64> {
        let last = format::read_index(self.read("index").ok()?).ok()?.pop()?;
        // The index lags behind a logger that is running, or was killed.
        let volume = fs::metadata(self.path().with_added_extension(last.volume.to_string()));
        let written = volume.ok().filter(|file| file.len() > last.offset);
        Some(written.map_or(last.time, |file| last.time.max(file.mtime() as f64 + 1.0)))
    }

    /// Opens it at `from`. Records after `until` may be left out.
    pub fn open(&self, from: f64, until: f64) -> Result<OpenArchive, PcpError> {
        let excerpt = self.excerpt(from, until);
        let base = excerpt.as_ref().map(|directory| directory.path().join("excerpt"));
        let context = PcpContext::archive(base.as_deref().unwrap_or(self.path()))?;
        context.seek(from)?;
        Ok(OpenArchive { context, _excerpt: excerpt })
    }

    /// An archive of the records between two times, if they lie in one volume that xz has packed.
    /// Whatever is wrong with the files is left for libpcp to find and say.
    fn excerpt(&self, from: f64, until: f64) -> Option<TempDir> {
        let index = format::read_index(self.read("index").ok()?).ok()?;
        // An entry's time may be that of the record before it, so take one more on each side.
        let first =
            index.get(index.partition_point(|entry| entry.time < from).saturating_sub(2))?;
        let after = index.get(index.partition_point(|entry| entry.time <= until) + 1);
        let is_in_volume = |entry: &IndexEntry| entry.volume == first.volume;
        if !is_in_volume(after.or(index.last())?) {
            return None;
        }
        let number = first.volume.to_string();
        let volume =
            self.file(&number).filter(|file| file.extension() == Some(OsStr::new("xz")))?;
        let volume = xz::XzFile::open(&volume).ok()?;
        let end = after.map_or(volume.length(), |entry| entry.offset);
        let length = end.checked_sub(first.offset).filter(|&length| length <= LARGEST_EXCERPT)?;
        let mut bytes = format::read_label_bytes(volume.read_from(0).ok()?).ok()?;
        let copied = volume.read_from(first.offset).ok()?.take(length).read_to_end(&mut bytes);
        (copied.ok()? as u64 == length).then_some(())?;

        let (directory, meta) = (TempDir::with_prefix("hwperf-").ok()?, self.file("meta")?);
        let suffix = meta.as_os_str().to_string_lossy().rsplit_once(".meta")?.1.to_owned();
        let link = directory.path().join(format!("excerpt.meta{suffix}"));
        symlink(std::path::absolute(meta).ok()?, link).ok()?;
        fs::write(directory.path().join(format!("excerpt.{number}")), bytes).ok()?;
        Some(directory)
    }
}

/// What an unpacker makes of a file. If it fails, its message is the error that follows whatever
/// it did unpack, as with a plain file that is damaged part of the way through.
fn unpack(program: &str, file: File) -> io::Result<Box<dyn Read>> {
    let output = Command::new(program).arg("-dc").stdin(file).output();
    let output = output.map_err(|cause| io::Error::other(format!("{program}: {cause}")))?;
    let unpacked = Cursor::new(output.stdout);
    if output.status.success() {
        return Ok(Box::new(unpacked));
    }
    let message = String::from_utf8_lossy(&output.stderr);
    let cause = match Vec::from_iter(message.split_whitespace()).join(" ") {
        line if line.is_empty() => output.status.to_string(),
        line => line,
    };
    Ok(Box::new(unpacked.chain(FailingReader(format!("{program} failed: {cause}")))))
}

/// Every read fails with this message.
struct FailingReader(String);

impl Read for FailingReader {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        Err(io::Error::other(self.0.clone()))
    }
}

pub struct OpenArchive {
    context: PcpContext,
    _excerpt: Option<TempDir>,
}

impl Deref for OpenArchive {
    type Target = PcpContext;

    fn deref(&self) -> &PcpContext {
        &self.context
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_file_of_an_archive_names_it() {
        let base = Path::new(env!("CARGO_MANIFEST_DIR")).join("qa/compat/0.1/archive");
        for suffix in ["", "index", "meta.xz", "0.xz"] {
            let named = Archive::named(&base.with_added_extension(suffix));
            assert_eq!(named.as_ref().map(Archive::path), Some(&*base), "{suffix}");
        }
        assert_eq!(Archive::named(&base.with_file_name("hwperf.toml")), None);
        assert_eq!(Archive::list(base.parent().unwrap()).unwrap().0.len(), 1);
    }

    #[test]
    fn an_excerpt_holds_what_libpcp_reads_from_the_whole() {
        let base = Path::new(env!("CARGO_MANIFEST_DIR")).join("qa/compat/0.1/archive");
        let archive = Archive::named(&base).unwrap();
        let times = |context: &PcpContext| -> Vec<f64> {
            std::iter::from_fn(|| Some(context.next_record().unwrap()?.time)).collect()
        };
        let (cut, whole) = (archive.open(0.0, f64::MAX).unwrap(), PcpContext::archive(&base));
        assert!(cut._excerpt.is_some());
        let expected = times(&whole.unwrap());
        assert!(expected.len() >= 3);
        assert_eq!(times(&cut), expected);
        let label = archive.metadata().unwrap().label;
        assert_eq!(label.host, "node1");
        assert!((label.start - expected[0]).abs() < 1e-3);
    }
}
