//! The `[jobs]` section.

use std::fmt;
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use glob::Pattern;
use serde::{Deserialize, Deserializer, de::Error};

pub const MAX_JOBS: usize = 2048;
pub const DEFAULT_KEEP_ENDED: Duration = Duration::from_secs(300);
const MAX_GLOBS: usize = 64;
const MAX_GLOB_DEPTH: usize = 32;

/// Slurm's jobs below its scope: by number, or since 26.05 by SLUID.
pub const SLURM_V2_JOBS: [&str; 2] = ["job_*", "s[0-9A-F]????????????"];
pub const SLURM_V1_USERS: &str = "uid_*";
pub const SLURM_V1_JOBS: &str = "uid_*/job_*";
/// Slurm's usual cgroups, each with the pattern of its jobs. `discovery/slurm.rs` looks for others.
const SLURM: [(&str, &str); 4] = [
    ("/sys/fs/cgroup/system.slice/*slurmstepd.scope", SLURM_V2_JOBS[0]),
    ("/sys/fs/cgroup/system.slice/*slurmstepd.scope", SLURM_V2_JOBS[1]),
    ("/sys/fs/cgroup/cpuset/slurm*", SLURM_V1_JOBS),
    ("/sys/fs/cgroup/freezer/slurm*", SLURM_V1_JOBS),
];
/// Where config/slurm/hwperf-prolog writes, unless `gpu_mapping_dir` is set.
const PROLOG_MAPPING_DIR: &str = "/run/hwperf-gpus";

/// Whether a cgroup is named by a SLUID, which is `s` and 13 digits of base 32.
pub fn is_sluid(name: &str) -> bool {
    let is_digit = |c: char| c.is_ascii_digit() || c.is_ascii_uppercase();
    name.strip_prefix('s').is_some_and(|digits| digits.len() == 13 && digits.chars().all(is_digit))
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub cgroups: Globs,
    pub exact: bool,
    pub max_exact: ExactLimit,
    pub gpu_mapping_dir: Option<MappingDir>,
    #[serde(deserialize_with = "crate::settings::duration")]
    pub keep_ended: Duration,
}

impl Default for Settings {
    fn default() -> Self {
        let glob = |(place, jobs)| Glob::try_from(format!("{place}/{jobs}")).ok();
        Self {
            cgroups: Globs(SLURM.into_iter().filter_map(glob).collect()),
            exact: false,
            max_exact: ExactLimit(32),
            gpu_mapping_dir: None,
            keep_ended: DEFAULT_KEEP_ENDED,
        }
    }
}

impl Settings {
    pub fn seeks_slurm(&self) -> bool {
        self.cgroups == Self::default().cgroups
    }

    pub fn mapping_path(&self) -> &Path {
        self.gpu_mapping_dir.as_ref().map_or(Path::new(PROLOG_MAPPING_DIR), |dir| &dir.path)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Globs(pub Vec<Glob>);

impl<'de> Deserialize<'de> for Globs {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let globs = crate::settings::list(input)?;
        match globs.len() {
            ..=MAX_GLOBS => Ok(Self(globs)),
            count => Err(D::Error::custom(format!(
                "{count} patterns are too many; the limit is {MAX_GLOBS}"
            ))),
        }
    }
}

/// A path with wildcards, kept by components so that each level can be watched.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct Glob(pub Vec<GlobLevel>);

#[derive(Clone, Debug, PartialEq)]
pub enum GlobLevel {
    Named(String),
    Matching(Pattern),
}

impl GlobLevel {
    pub fn matches(&self, name: &str) -> bool {
        match self {
            Self::Named(own) => own == name,
            Self::Matching(pattern) => pattern.matches(name),
        }
    }
}

/// The components of an absolute path that stays below the root.
fn components(text: &str) -> Result<Vec<&str>, String> {
    let path = Path::new(text);
    let names: Vec<_> = path.iter().skip(1).filter_map(|name| name.to_str()).collect();
    if !path.is_absolute() || names.is_empty() {
        Err(format!("{text:?} is not the absolute path of a directory"))
    } else if path.components().any(|part| part == Component::ParentDir) {
        Err(format!("{text:?} must not hold `..`"))
    } else if names.len() > MAX_GLOB_DEPTH {
        Err(format!("a path may be at most {MAX_GLOB_DEPTH} directories deep"))
    } else {
        Ok(names)
    }
}

impl TryFrom<String> for Glob {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let level = |name: &str| {
            if name.contains("**") {
                Err(format!("{text:?} holds `**`; write a pattern for each depth"))
            } else if name.contains('{') && name.contains(',') {
                Err(format!("{text:?} holds braces; write a pattern for each choice"))
            } else if name.contains(['*', '?', '[']) {
                let pattern = Pattern::new(name);
                pattern.map(GlobLevel::Matching).map_err(|error| format!("{text:?}: {}", error.msg))
            } else {
                Ok(GlobLevel::Named(name.to_owned()))
            }
        };
        components(&text)?.into_iter().map(level).collect::<Result<_, _>>().map(Self)
    }
}

impl Glob {
    /// `pattern` below a directory, whose own name is taken as it is.
    pub fn below(directory: &Path, pattern: &str) -> Option<Self> {
        let names = components(directory.to_str()?).ok()?;
        let levels = names.into_iter().map(|name| GlobLevel::Named(name.to_owned()));
        Some(Self(levels.chain(Self::try_from(format!("/{pattern}")).ok()?.0).collect()))
    }
}

impl fmt::Display for Glob {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.0.iter().try_for_each(|level| match level {
            GlobLevel::Named(name) => write!(out, "/{name}"),
            GlobLevel::Matching(pattern) => write!(out, "/{pattern}"),
        })
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct MappingDir {
    pub path: PathBuf,
}

impl TryFrom<String> for MappingDir {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        components(&text)?;
        Ok(Self { path: text.into() })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "i64")]
pub struct ExactLimit(pub usize);

impl TryFrom<i64> for ExactLimit {
    type Error = String;

    fn try_from(limit: i64) -> Result<Self, String> {
        let fitting = usize::try_from(limit).ok().filter(|limit| (1..=MAX_JOBS).contains(limit));
        fitting.map(Self).ok_or(format!("max_exact must be from 1 to {MAX_JOBS}, not {limit}"))
    }
}

#[cfg(any(test, fuzzing))]
pub fn fuzz(data: &[u8]) {
    if let Ok(glob) = Glob::try_from(String::from_utf8_lossy(data).into_owned()) {
        assert_eq!(Glob::try_from(glob.to_string()), Ok(glob));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_defaults_take_slurms_jobs_and_not_its_daemons() {
        let Globs(globs) = Settings::default().cgroups;
        assert_eq!(globs.len(), SLURM.len());
        let is_job = |name| globs.iter().any(|glob| glob.0.last().unwrap().matches(name));
        assert!(is_job("job_7") && is_job("sEKNKTV3WPV500"));
        assert!(!is_job("system") && !is_job("slurmd"));
    }

    #[test]
    fn a_bad_pattern_is_refused_with_its_cause() {
        for (text, cause) in [
            ("job_*", "absolute"),
            ("/", "absolute"),
            ("/a/../b", "`..`"),
            ("/a/**/b", "each depth"),
            ("/a/{b,c}", "each choice"),
            ("/a/[b", "invalid range"),
        ] {
            let error = Glob::try_from(text.to_owned()).unwrap_err();
            assert!(error.contains(cause), "{error}");
        }
    }

    #[test]
    fn spare_slashes_change_nothing() {
        let glob = Glob::try_from("/a//./job_*/".to_owned()).unwrap();
        assert_eq!(glob.to_string(), "/a/job_*");
        fuzz(b"/a//./job_[0-9]*/");
    }
}
