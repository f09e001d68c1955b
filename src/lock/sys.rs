//! fcntl's byte-range locks, ACLs, and what the kernel knows of a file.

use std::fs::File;
use std::io;
use std::ops::Range;

use nix::fcntl::{FcntlArg, fcntl};
use rustix::fs::{
    AtFlags, StatxAttributes, StatxFlags, XattrFlags, fremovexattr, fsetxattr, statx,
};

/// The end of a lock that runs to the end of the file.
pub const END: u64 = i64::MAX as u64;

pub fn one(byte: u64) -> Range<u64> {
    byte..byte + 1
}

fn request(lock_type: libc::c_int, bytes: Range<u64>) -> libc::flock {
    libc::flock {
        l_type: lock_type as libc::c_short,
        l_whence: libc::SEEK_SET as libc::c_short,
        l_start: bytes.start as libc::off_t,
        l_len: (bytes.end - bytes.start) as libc::off_t,
        l_pid: 0,
    }
}

pub struct LockConflict {
    /// -1 for an OFD lock, and 0 for a process outside this PID namespace.
    pub pid: i32,
    pub is_write: bool,
    pub bytes: Range<u64>,
}

/// One lock of somebody else's on `bytes`. Asking takes no lock, so it gets in nobody's way.
pub fn conflict(file: &File, bytes: Range<u64>) -> Option<LockConflict> {
    let mut lock = request(libc::F_WRLCK, bytes);
    fcntl(file, FcntlArg::F_OFD_GETLK(&mut lock)).ok()?;
    let (lock_type, start) = (libc::c_int::from(lock.l_type), lock.l_start as u64);
    (lock_type != libc::F_UNLCK).then(|| LockConflict {
        pid: lock.l_pid,
        is_write: lock_type == libc::F_WRLCK,
        bytes: start..if lock.l_len == 0 { END } else { start + lock.l_len as u64 },
    })
}

/// Only those who may write a file can write-lock it, so no user can feign this.
pub fn is_write_locked(file: &File, byte: u64) -> bool {
    conflict(file, one(byte)).is_some_and(|conflict| conflict.is_write)
}

/// Takes an OFD lock, because closing some other descriptor of the file would drop a POSIX one.
pub fn try_write_lock(file: &File, bytes: Range<u64>) -> nix::Result<()> {
    fcntl(file, FcntlArg::F_OFD_SETLK(&request(libc::F_WRLCK, bytes))).map(drop)
}

pub fn unlock(file: &File, bytes: Range<u64>) -> nix::Result<()> {
    fcntl(file, FcntlArg::F_OFD_SETLK(&request(libc::F_UNLCK, bytes))).map(drop)
}

/// Takes a POSIX lock, because that names its process and no child inherits it.
pub fn try_read_lock(file: &File, byte: u64) -> nix::Result<()> {
    fcntl(file, FcntlArg::F_SETLK(&request(libc::F_RDLCK, one(byte)))).map(drop)
}

pub fn wait_for_read_lock(file: &File, byte: u64) -> nix::Result<()> {
    fcntl(file, FcntlArg::F_SETLKW(&request(libc::F_RDLCK, one(byte)))).map(drop)
}

const ACCESS_ACL: &std::ffi::CStr = c"system.posix_acl_access";

/// Lets only the owner and this group read the file. Unlike chown, it takes no capability.
pub fn set_group_acl(file: &File, gid: u32) -> io::Result<()> {
    // The layout of linux/posix_acl_xattr.h: a version, then a tag, permissions and an id for each.
    const VERSION: u32 = 2;
    const NO_ID: u32 = u32::MAX;
    let [owner, owning_group, named_group, mask, others] = [0x01_u32, 0x04, 0x08, 0x10, 0x20];
    let (read, write) = (4 << 16, 2 << 16);
    let entries = [
        [owner | read | write, NO_ID],
        [owning_group, NO_ID],
        [named_group | read, gid],
        [mask | read, NO_ID],
        [others, NO_ID],
    ];
    let words = std::iter::once(&VERSION).chain(entries.as_flattened());
    let value: Vec<u8> = words.flat_map(|word| word.to_le_bytes()).collect();
    Ok(fsetxattr(file, ACCESS_ACL, &value, XattrFlags::empty())?)
}

pub fn remove_acl(file: &File) {
    fremovexattr(file, ACCESS_ACL).ok();
}

/// Whether this one file is mounted here, as a container may be given it.
pub fn is_mount_point(file: &File) -> bool {
    statx(file, c"", AtFlags::EMPTY_PATH, StatxFlags::empty())
        .is_ok_and(|status| status.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
}

/// The name of the file's file system, if other machines may share it.
pub fn network_file_system(file: &File) -> Option<&'static str> {
    match nix::sys::statfs::fstatfs(file).ok()?.filesystem_type().0 as u32 {
        0x6969 => Some("NFS"),
        0xff53_4d42 | 0xfe53_4d42 | 0x517b => Some("SMB"),
        0x0bd0_0bd0 => Some("Lustre"),
        0x4750_4653 => Some("GPFS"),
        0x1983_0326 => Some("BeeGFS"),
        0x00c3_6400 => Some("Ceph"),
        0x0102_1997 => Some("9P"),
        0x5346_414f | 0x6b41_4653 => Some("AFS"),
        0x0116_1970 => Some("GFS2"),
        0x7461_636f => Some("OCFS2"),
        0xaad7_aaea => Some("PanFS"),
        0x6573_5546 => Some("FUSE"),
        _ => None,
    }
}
