//! The `[lock]` section, and what it comes to for the watcher.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::unistd::Group;
use serde::de::Error;
use serde::{Deserialize, Deserializer};

use super::place;
use crate::os::fs;
use crate::settings::{self, FilePath};

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    path: Option<FilePath>,
    #[serde(deserialize_with = "settings::list")]
    also: Vec<FilePath>,
    pub keep_energy: bool,
    group: Option<LockGroup>,
    #[serde(deserialize_with = "max_hold")]
    max_hold: Option<Duration>,
}

fn max_hold<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Duration>, D::Error> {
    match settings::duration(deserializer)? {
        Duration::ZERO => Err(D::Error::custom("must be above 0; leave it out for no limit")),
        limit => Ok(Some(limit)),
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "GroupAsWritten")]
pub struct LockGroup {
    pub name: String,
    pub gid: u32,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a group's name in quotes, or its gid")]
enum GroupAsWritten {
    Name(String),
    Gid(u32),
}

impl TryFrom<GroupAsWritten> for LockGroup {
    type Error = String;

    /// A number needs no name service, which may be down.
    fn try_from(written: GroupAsWritten) -> Result<Self, String> {
        let name = match written {
            GroupAsWritten::Name(name) => name,
            GroupAsWritten::Gid(gid) => gid.to_string(),
        };
        if let Some(gid) = name.parse().ok().filter(|&gid| gid != u32::MAX) {
            return Ok(Self { name, gid });
        }
        let look_up = |name: &Path| Ok(Group::from_name(&name.to_string_lossy())?);
        match fs::with_time_limit(name.as_ref(), look_up) {
            Ok(Some(group)) => Ok(Self { name, gid: group.gid.as_raw() }),
            Ok(None) => Err(format!("there is no group {name:?}")),
            Err(error) if error.kind() == io::ErrorKind::TimedOut => Err(format!(
                "the name service does not answer for the group {name:?}; give its gid"
            )),
            Err(error) => Err(format!("cannot look up the group {name:?}: {error}")),
        }
    }
}

/// Who may open a lockfile, and so lock it.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum LockAccess {
    /// There is no good config, so whatever the last one set must stay.
    #[default]
    Unchanged,
    Anybody,
    Group(LockGroup),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct LockPolicy {
    /// Every lockfile to honour, the main one first.
    pub paths: Vec<PathBuf>,
    pub(super) access: LockAccess,
    pub max_hold: Option<Duration>,
}

impl LockPolicy {
    /// Honours these lockfiles, and governs nothing.
    pub fn watching(paths: Vec<PathBuf>) -> Self {
        Self { paths, ..Self::default() }
    }

    pub fn group(&self) -> Option<&LockGroup> {
        match &self.access {
            LockAccess::Group(group) => Some(group),
            _ => None,
        }
    }
}

impl Settings {
    /// The lockfile that a user's command takes, given the config's `path`.
    pub fn main_lockfile(path: Option<FilePath>) -> PathBuf {
        place::for_user(path.map_or_else(place::usual_lockfile, |path| path.0))
    }

    /// An agent that stands in for another one honours that one's lockfile too.
    pub fn policy(&self, replaced_agent: Option<&str>) -> LockPolicy {
        let main = self.path.clone().map_or_else(place::usual_lockfile, |path| path.0);
        let also = self.also.iter().map(|path| path.0.clone());
        let named = [main].into_iter().chain(also).chain(replaced_agent.map(place::lockfile_of));
        let mut paths = Vec::new();
        for path in named.map(place::for_agent) {
            if !paths.contains(&path) {
                paths.push(path);
            }
        }
        let access = self.group.clone().map_or(LockAccess::Anybody, LockAccess::Group);
        LockPolicy { paths, access, max_hold: self.max_hold }
    }
}
