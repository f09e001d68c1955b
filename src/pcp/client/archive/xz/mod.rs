//! Reads an .xz file from any offset, decompressing only from the start of the block that holds it.

mod ffi;

use std::fs::File;
use std::io::{self, BufReader, Cursor, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::Path;

pub use ffi::XzDecoder;

/// Of a stream's header, and of its footer.
const EDGE_BYTES: u64 = 12;
const LARGEST_INDEX: u64 = 1 << 20;

/// Where a block begins.
#[derive(Clone, Copy)]
struct XzBlock {
    packed: u64,
    unpacked: u64,
}

pub struct XzFile {
    file: File,
    /// Each block, and then where another would begin.
    blocks: Vec<XzBlock>,
}

impl XzFile {
    /// Fails unless the file is one stream, as xz writes it.
    pub fn open(path: &Path) -> io::Result<Self> {
        let file = File::open(path)?;
        let blocks = read_blocks(&file).ok_or_else(|| io::Error::other("not one xz stream"))?;
        Ok(Self { file, blocks })
    }

    /// When decompressed.
    pub fn length(&self) -> u64 {
        self.blocks[self.blocks.len() - 1].unpacked
    }

    pub fn read_from(self, offset: u64) -> io::Result<impl Read + use<>> {
        let left = self.length().saturating_sub(offset);
        let block = self.blocks[self.blocks.partition_point(|block| block.unpacked <= offset) - 1];
        let (mut file, mut header) = (self.file, [0; EDGE_BYTES as usize]);
        file.read_exact_at(&mut header, 0)?;
        file.seek(SeekFrom::Start(block.packed))?;
        // Blocks are independent, so any may follow the header. The index would then be wrong.
        let blocks = file.take(self.blocks[self.blocks.len() - 1].packed - block.packed);
        let mut decoder = XzDecoder::new(Cursor::new(header).chain(BufReader::new(blocks)))?;
        io::copy(&mut decoder.by_ref().take(offset - block.unpacked), &mut io::sink())?;
        Ok(decoder.take(left))
    }
}

/// From the index, which the footer leads to (The .xz File Format, sections 2.1.2 and 4).
fn read_blocks(file: &File) -> Option<Vec<XzBlock>> {
    let footer_start = file.metadata().ok()?.len().checked_sub(EDGE_BYTES)?;
    let mut backward_size = [0; 4];
    file.read_exact_at(&mut backward_size, footer_start + 4).ok()?;
    let index_bytes = (u64::from(u32::from_le_bytes(backward_size)) + 1) * 4;
    let index_start =
        footer_start.checked_sub(index_bytes).filter(|_| index_bytes <= LARGEST_INDEX)?;
    let mut index = vec![0; index_bytes as usize];
    file.read_exact_at(&mut index, index_start).ok()?;

    let mut bytes = index.iter().skip(1);
    let mut number = || {
        let mut value = 0;
        for shift in (0..63).step_by(7) {
            let byte = bytes.next()?;
            value |= u64::from(byte & 0x7f) << shift;
            if byte & 0x80 == 0 {
                return Some(value);
            }
        }
        None
    };
    let mut next = XzBlock { packed: EDGE_BYTES, unpacked: 0 };
    let mut blocks = vec![next];
    for _ in 0..number()? {
        next.packed = next.packed.checked_add(number()?.next_multiple_of(4))?;
        next.unpacked = next.unpacked.checked_add(number()?)?;
        blocks.push(next);
    }
    (next.packed == index_start).then_some(blocks)
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn reads_any_range_of_what_xz_packed() {
        let directory = tempfile::tempdir().unwrap();
        let (plain, bytes) =
            (directory.path().join("f"), Vec::from_iter((0..9000).map(|n| (n / 7) as u8)));
        std::fs::write(&plain, &bytes).unwrap();
        assert!(
            Command::new("xz").arg("--block-size=4096").arg(&plain).status().unwrap().success()
        );
        let file = || XzFile::open(&plain.with_extension("xz")).unwrap();
        assert_eq!((file().length(), file().blocks.len()), (9000, 4));
        for range in [0..10, 4090..4100, 4096..9000, 8999..9000] {
            let mut read = vec![0; range.len()];
            file().read_from(range.start as u64).unwrap().read_exact(&mut read).unwrap();
            assert_eq!(read, bytes[range]);
        }
    }
}
