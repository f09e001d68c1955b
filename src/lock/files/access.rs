//! Who may use the files: their directory, and the owner, group and mode that the config says.

use std::fs::{DirBuilder, File, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, fchown};
use std::path::Path;

use crate::lock::settings::{LockAccess, LockGroup};
use crate::lock::sys;
use crate::os::trust;

pub const FOR_ANYBODY: u32 = 0o644;
pub const FOR_GROUP: u32 = 0o640;

/// How a group was given its access, which by an ACL does not show in the file's own group.
#[derive(Clone, Copy, PartialEq)]
pub struct GroupGrant {
    group: u32,
    file_group: u32,
}

/// Makes a file's directory if `create` is set. Fails only if users could change what is there.
pub fn make_directory(file: &Path, create: bool) -> io::Result<()> {
    let directory = file.parent().unwrap_or(file);
    trust::check(file.ancestors().find(|ancestor| ancestor.exists()).unwrap_or(file))?;
    if create {
        // If this fails, so does opening the file, with the better message.
        DirBuilder::new().recursive(true).mode(0o755).create(directory).ok();
    }
    Ok(())
}

/// Gives a lockfile the mode and group that `access` asks for. `owner` is the user that the agent
/// runs as, who has to be able to open the file again.
pub fn govern_lockfile(
    file: &File,
    path: &Path,
    access: &LockAccess,
    owner: u32,
    grant: &mut Option<GroupGrant>,
) -> io::Result<()> {
    let status = file.metadata()?;
    // A file with content or a second name is not a lockfile of ours, and is left as it is.
    let is_ours = status.len() == 0 && status.nlink() <= 1;
    let (wanted, reason) = match access {
        LockAccess::Group(_) if !is_ours => {
            return Err(io::Error::other("it has content, or a second name"));
        }
        LockAccess::Group(group) => {
            let is_granted =
                *grant == Some(GroupGrant { group: group.gid, file_group: status.gid() });
            if !is_granted {
                *grant = Some(grant_to(group, file, owner)?);
            }
            (FOR_GROUP, format!("lock.group is {}", group.name))
        }
        LockAccess::Anybody if is_ours => {
            *grant = None;
            (FOR_ANYBODY, "to keep the lock to a group, set lock.group in the config".into())
        }
        _ => return Ok(()),
    };
    let found = status.mode() & 0o777;
    if found & 0o666 != wanted {
        file.set_permissions(Permissions::from_mode(wanted))?;
        log::warn!("changed the mode of {} from {found:o} to {wanted:o}; {reason}", path.display());
    }
    Ok(())
}

/// Lets a group read a file, by chown or else by an ACL: an agent that was started without
/// `lock.group` has given up the capability to chown.
pub fn grant_to(group: &LockGroup, file: &File, owner: u32) -> io::Result<GroupGrant> {
    match fchown(file, Some(owner), Some(group.gid)) {
        Ok(()) => sys::remove_acl(file),
        Err(error) => sys::set_group_acl(file, group.gid).or(Err(error))?,
    }
    Ok(GroupGrant { group: group.gid, file_group: file.metadata()?.gid() })
}

/// Lets anybody read an agent file, whatever `lock.group` says, and only the agent write it.
pub fn govern_agent_file(file: &File, path: &Path, owner: Option<u32>) -> io::Result<()> {
    let status = file.metadata()?;
    if status.nlink() != 1 {
        return Ok(());
    }
    if owner.is_some_and(|owner| owner != status.uid()) {
        // Its successor gets the same owner, so an agent that is not root can open that too.
        fchown(file, owner, None).ok();
    }
    let found = status.mode() & 0o777;
    if found & 0o666 != FOR_ANYBODY {
        file.set_permissions(Permissions::from_mode(FOR_ANYBODY))?;
        let advice = "to keep the lock to a group, set lock.group in the config";
        log::warn!("changed the mode of {} from {found:o} to 644; {advice}", path.display());
    }
    Ok(())
}
