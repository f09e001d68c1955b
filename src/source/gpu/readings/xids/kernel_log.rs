//! XIDs from the kernel log. Many raise no event, and show nowhere else.

use std::fs::File;
use std::io::{BufRead, BufReader, ErrorKind, Seek, SeekFrom};
use std::os::unix::fs::OpenOptionsExt;

use crate::os::sysroot::Sysroot;
use crate::source::gpu::backend::{Xid, stamp_now};
use crate::source::gpu::devices::inventory::Entity;

/// A round reads no more lines than this, so that a flood of messages cannot delay a hand-over.
const MOST_LINES_AT_ONCE: usize = 4096;
/// A line begins with its level plus 8 times its facility. Only the kernel's own lines have
/// facility 0, so a user cannot forge a line whose number is below this.
const LEVELS: u32 = 8;

pub struct KernelLog(BufReader<File>);

impl KernelLog {
    /// Opens the log at its end. Gives `None` if the agent has no right to read it.
    pub fn open(sysroot: &Sysroot) -> Option<Self> {
        let path = sysroot.join("/dev/kmsg");
        let mut file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path).ok()?;
        file.seek(SeekFrom::End(0)).ok()?;
        Some(Self(BufReader::new(file)))
    }

    /// The XIDs in the new lines.
    pub fn xids(&mut self, entities: &[Entity]) -> Vec<Xid> {
        let (mut xids, mut line) = (Vec::new(), Vec::new());
        for _ in 0..MOST_LINES_AT_ONCE {
            line.clear();
            match self.0.read_until(b'\n', &mut line) {
                // Some lines were overwritten before we came to them.
                Err(error) if error.kind() == ErrorKind::BrokenPipe => continue,
                Ok(0) | Err(_) => break,
                Ok(_) => {}
            }
            let line = String::from_utf8_lossy(&line);
            let Some((slot, code)) = parse(&line) else { continue };
            let is_source = |gpu: &Entity| gpu.bus_id().is_some_and(|id| id.starts_with(slot));
            let found = |entity| Xid { entity, code, stamp: stamp_now(), is_inferred: false };
            xids.extend(entities.iter().position(is_source).map(found));
        }
        xids
    }
}

/// Gives the PCI address, without its function, and the code of a line that reports an XID.
fn parse(line: &str) -> Option<(&str, u64)> {
    let (header, message) = line.split_once(';')?;
    header.split(',').next()?.parse().ok().filter(|&priority: &u32| priority < LEVELS)?;
    let (place, rest) = message.strip_prefix("NVRM: Xid (PCI:")?.split_once("): ")?;
    // In MIG mode the instance follows the address.
    Some((place.split(' ').next()?, rest.split([',', ' ', '\n']).next()?.parse().ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_only_the_kernels_own_xids() {
        let message = "NVRM: Xid (PCI:0000:3b:00): 119, pid=7, name=a, Timeout after 6s\n";
        assert_eq!(parse(&format!("4,9,100,-;{message}")), Some(("0000:3b:00", 119)));
        assert_eq!(parse(&format!("12,9,100,-;{message}")), None);
        assert_eq!(parse(&format!("4,9,100,-;audit: {message}")), None);
    }
}
