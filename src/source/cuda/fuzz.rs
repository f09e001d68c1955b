//! Plays programs that write anything into their tables, and checks what would be served.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use nix::sys::memfd::{MFdFlags, memfd_create};

use super::metrics::{PROCESSES, THREADS, fixed_metrics};
use super::process::{Liveness, Peer, ProgramId, TableFile};
use super::roster::Roster;
use super::table::{self, Version};
use crate::metric::{Semantics, Values};

const PROGRAMS: [Version; 4] = [Version::One, Version::One, Version::Two, Version::Two];

/// Each step is a byte for the action and the program, then an offset, a length and bytes to write.
pub fn tables(mut data: &[u8]) {
    let files = PROGRAMS.map(|version| {
        let file = File::from(memfd_create("fuzz", MFdFlags::MFD_CLOEXEC).unwrap());
        file.set_len(version.file_bytes() as u64).unwrap();
        file
    });
    let (mut roster, mut now, mut served) = (Roster::default(), Instant::now(), HashMap::new());
    while let Some((&[step, low, high, length], rest)) = data.split_first_chunk() {
        let bytes;
        (bytes, data) = rest.split_at(rest.len().min(length.into()));
        let index = usize::from(step / 8) % PROGRAMS.len();
        let (file, version, connection) = (&files[index], PROGRAMS[index], index as u64);
        let offset = usize::from(u16::from_le_bytes([low, high]));
        let offset = offset % (version.file_bytes() - bytes.len());
        match step % 8 {
            0 => {
                // All have one pid, so their instances' names are as alike as they can be.
                let id = ProgramId { peer: Peer { pid: 7, uid: 0 }, inode: connection };
                let file = TableFile { file: file.try_clone().unwrap(), version };
                let liveness = Liveness::Running { connection, file };
                roster.admit(id, String::from_utf8_lossy(bytes).into(), liveness, now);
            }
            1 => roster.end(connection, now),
            2 => now += Duration::from_secs(low.into()),
            3 => file.write_all_at(bytes, offset as u64).unwrap(),
            _ => {
                // With a good checksum, which the fuzzer would never find by itself.
                file.write_all_at(bytes, offset as u64).unwrap();
                let size = version.copy_bytes();
                let (mut copy, start) = (vec![0; size], offset / size * size);
                file.read_exact_at(&mut copy, start as u64).unwrap();
                table::seal(&mut copy, version);
                file.write_all_at(&copy, start as u64).unwrap();
            }
        }
        roster.expire(Duration::from_secs(300), now);
        roster.refresh(now);
        served = check(&mut roster, now, &served);
    }
}

/// Counters by metric and instance.
type ServedCounters = HashMap<(u32, u32), u64>;

fn check(roster: &mut Roster, now: Instant, earlier: &ServedCounters) -> ServedCounters {
    let mut served = ServedCounters::new();
    for indom in [THREADS, PROCESSES] {
        let (mut ids, mut names) = (HashSet::new(), HashSet::new());
        for instance in roster.instances(indom) {
            assert!(instance.id < 1 << 31 && ids.insert(instance.id));
            assert!(!instance.name.contains(char::is_control), "{instance:?}");
            assert!(names.insert(instance.name.split(' ').next().unwrap().to_owned()));
        }
        for metric in fixed_metrics().iter().filter(|metric| metric.indom == Some(indom)) {
            let mut values = Values::default();
            roster.read(metric.id, Some(0), now, &mut values);
            assert!(values.iter().all(|(id, _)| ids.contains(id)));
            for (id, value) in values.iter().filter(|_| metric.semantics == Semantics::Counter) {
                let (key, value) = ((metric.id.bits(), *id), value.as_u64().unwrap());
                assert!(earlier.get(&key).is_none_or(|&before| value >= before));
                assert!(served.insert(key, value).is_none());
            }
        }
    }
    served
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_seeds_pass() {
        super::tables(include_bytes!("../../../qa/fuzzer/seeds/cuda-tables/two-programs"));
    }
}
