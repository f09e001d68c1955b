//! Keeps the agent from relying on paths that an ordinary user can change.

use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Component, Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};

/// The kernel's own limit on symbolic links in one path.
const MAX_LINKS: usize = 40;

static NEXT_USER: AtomicU32 = AtomicU32::new(0);

/// Succeeds if only root and this process's user can change what `path` is or holds.
///
/// The error is `PermissionDenied` and names the weak link, or is that of looking the path up.
pub fn check(path: &Path) -> io::Result<()> {
    let mut links_left = MAX_LINKS;
    walk(&mut PathBuf::new(), &std::path::absolute(path)?, &mut links_left)
}

/// Reads a file that users write, if [`check`] passes.
pub fn read(path: &Path) -> io::Result<String> {
    check(path).and_then(|()| crate::text::read_file(path))
}

/// Trusts the user that this process is about to become.
pub fn will_run_as(uid: u32) {
    NEXT_USER.store(uid, Ordering::Relaxed);
}

pub fn is_trusted_user(uid: u32) -> bool {
    uid == 0 || uid == NEXT_USER.load(Ordering::Relaxed) || uid == nix::unistd::geteuid().as_raw()
}

/// Follows `path` from `reached` as the kernel would, checking every step on the way.
fn walk(reached: &mut PathBuf, path: &Path, links_left: &mut usize) -> io::Result<()> {
    for component in path.components() {
        match component {
            Component::CurDir => continue,
            Component::ParentDir => drop(reached.pop()),
            _ => reached.push(component),
        }
        let metadata = fs::symlink_metadata(&reached)?;
        if let Some(weakness) = weakness(&metadata).filter(|_| !is_run_dir(&metadata)) {
            let message = format!("not trusted, because {} {weakness}", reached.display());
            return Err(io::Error::new(io::ErrorKind::PermissionDenied, message));
        }
        if metadata.is_symlink() {
            *links_left = links_left.checked_sub(1).ok_or(nix::Error::ELOOP)?;
            let target = fs::read_link(&reached)?;
            reached.pop();
            walk(reached, &target, links_left)?;
        }
    }
    Ok(())
}

/// PCP's run directory belongs to PCP's own account, which is no ordinary user, and SELinux allows
/// the lockfile nowhere else under `/run`. So it may be passed through. What lies in it is checked.
fn is_run_dir(metadata: &Metadata) -> bool {
    let is_same = |other: Metadata| (other.dev(), other.ino()) == (metadata.dev(), metadata.ino());
    metadata.is_dir()
        && metadata.mode() & libc::S_IWOTH == 0
        && fs::metadata(super::pcp_env::run_dir()).is_ok_and(is_same)
}

fn weakness(metadata: &Metadata) -> Option<String> {
    let (mode, kind) = (metadata.mode(), metadata.file_type());
    // Write permission on these lets nobody replace what we would find there.
    let harmless = kind.is_symlink()
        || kind.is_socket()
        || kind.is_char_device()
        || kind.is_dir() && mode & libc::S_ISVTX != 0;
    let own_group = metadata.gid() == 0 || metadata.gid() == nix::unistd::getegid().as_raw();
    if !is_trusted_user(metadata.uid()) {
        Some(format!("belongs to uid {}", metadata.uid()))
    } else if !harmless && mode & libc::S_IWOTH != 0 {
        Some("can be written by everyone".into())
    } else if !harmless && !own_group && mode & libc::S_IWGRP != 0 {
        Some(format!("can be written by group {}", metadata.gid()))
    } else {
        None
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{PermissionsExt, symlink};

    use super::*;

    #[test]
    fn finds_a_weak_directory_behind_a_link() {
        let root = tempfile::tempdir().unwrap();
        let (directory, link) = (root.path().join("lib"), root.path().join("link"));
        fs::create_dir(&directory).unwrap();
        fs::write(directory.join("a.so"), "").unwrap();
        symlink("lib/../lib/a.so", &link).unwrap();
        check(&link).unwrap();

        fs::set_permissions(&directory, fs::Permissions::from_mode(0o777)).unwrap();
        let error = check(&link).unwrap_err().to_string();
        assert!(error.ends_with("lib can be written by everyone"), "{error}");
    }

    #[test]
    fn ends_on_a_loop_of_links() {
        let root = tempfile::tempdir().unwrap();
        symlink("loop", root.path().join("loop")).unwrap();
        let error = check(&root.path().join("loop")).unwrap_err();
        assert_eq!(error.raw_os_error(), Some(libc::ELOOP));
    }
}
