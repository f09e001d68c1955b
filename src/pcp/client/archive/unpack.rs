//! Opens a file of an archive at any offset, however it is compressed.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};

use super::xz::{XzDecoder, XzFile};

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
const BUFFER_BYTES: usize = 64 << 10;

pub fn suffixes() -> impl Iterator<Item = &'static str> {
    ["xz"].into_iter().chain(UNPACKERS.map(|(suffix, _)| suffix))
}

pub fn is_packed(path: &Path) -> bool {
    path.extension().is_some_and(|last| suffixes().any(|suffix| last == suffix))
}

/// The name that it would have when unpacked.
pub fn plain_name(path: &Path) -> PathBuf {
    if is_packed(path) { path.with_extension("") } else { path.into() }
}

/// Its length when unpacked, if that can be told without unpacking it.
pub fn length(path: &Path) -> Option<u64> {
    match is_packed(path) {
        true => XzFile::open(path).ok().map(|file| file.length()),
        false => path.metadata().ok().map(|file| file.len()),
    }
}

pub fn open(path: &Path, offset: u64) -> io::Result<Box<dyn Read>> {
    let (mut file, last) = (File::open(path)?, path.extension().unwrap_or_default());
    if offset > 0 && length(path).is_some_and(|length| length < offset) {
        return Err(io::Error::other("it is shorter than its index says"));
    }
    let mut whole = if last == "xz" {
        // A file that is cut short has lost its list of blocks.
        if let Some(Ok(blocks)) = (offset > 0).then(|| XzFile::open(path)) {
            return Ok(buffered(blocks.read_from(offset)?));
        }
        buffered(XzDecoder::new(BufReader::with_capacity(BUFFER_BYTES, file))?)
    } else if let Some((_, program)) = UNPACKERS.iter().find(|(suffix, _)| last == *suffix) {
        buffered(Unpacker::start(program, file)?)
    } else {
        // A pipe can be read only from its start.
        if offset > 0 {
            file.seek(SeekFrom::Start(offset))?;
        }
        return Ok(buffered(file));
    };
    io::copy(&mut whole.by_ref().take(offset), &mut io::sink())?;
    Ok(whole)
}

fn buffered(file: impl Read + 'static) -> Box<dyn Read> {
    Box::new(BufReader::with_capacity(BUFFER_BYTES, file))
}

/// What a program makes of a file. If it fails, its message is the error that follows whatever it
/// did unpack, as with a plain file that is damaged part of the way through.
struct Unpacker {
    program: &'static str,
    child: Child,
    output: ChildStdout,
}

impl Unpacker {
    fn start(program: &'static str, file: File) -> io::Result<Self> {
        let mut command = Command::new(program);
        command.arg("-dc").stdin(file).stdout(Stdio::piped()).stderr(Stdio::piped());
        let child = command.spawn();
        let mut child = child.map_err(|cause| io::Error::other(format!("{program}: {cause}")))?;
        Ok(Self { program, output: child.stdout.take().expect("piped"), child })
    }
}

impl Read for Unpacker {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.output.read(buffer)?;
        if count > 0 || buffer.is_empty() {
            return Ok(count);
        }
        let mut message = Vec::new();
        if let Some(mut errors) = self.child.stderr.take() {
            errors.read_to_end(&mut message)?;
        }
        let (status, message) = (self.child.wait()?, String::from_utf8_lossy(&message));
        let cause = match Vec::from_iter(message.split_whitespace()).join(" ") {
            _ if status.success() => return Ok(0),
            line if line.is_empty() => status.to_string(),
            line => line,
        };
        Err(io::Error::other(format!("{} failed: {cause}", self.program)))
    }
}

impl Drop for Unpacker {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }
}
