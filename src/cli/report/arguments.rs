//! The paths, user names and node names of `hwperf report`, as people type them.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use nix::unistd::User;

use crate::slurm::hostlist;

/// The shell makes several words of `-a nodes/gpu*`, and this gives each its own `-a`. The parser
/// cannot take them all as paths, since the job may follow as well.
pub fn flag_each_archive(words: Vec<OsString>) -> Vec<OsString> {
    if words.get(1).is_none_or(|command| command != "report") {
        return words;
    }
    let mut flagged: Vec<OsString> = Vec::new();
    for word in words {
        let follows_archive =
            matches!(&flagged[..], [.., flag, _] if flag == "-a" || flag == "--archive");
        if follows_archive && Path::new(&word).exists() && !is_flag_or_job(&word.to_string_lossy())
        {
            flagged.push("-a".into());
        }
        flagged.push(word);
    }
    flagged
}

fn is_flag_or_job(word: &str) -> bool {
    let id = word.strip_prefix("job_").unwrap_or(word);
    word.starts_with('-') || id.chars().all(|c| c.is_ascii_digit() || "_+".contains(c))
}

/// What a pattern matches, for one that no shell has seen. Any other path stands for itself.
pub fn matches(path: &Path) -> Vec<PathBuf> {
    let pattern = path.to_str().filter(|_| !path.exists()).and_then(|text| glob::glob(text).ok());
    let found = Vec::from_iter(pattern.into_iter().flatten().flatten());
    if found.is_empty() { vec![path.into()] } else { found }
}

/// Those of one `--node`.
pub type NodeNames = Vec<String>;

pub fn node_names(list: &str) -> Result<NodeNames, &'static str> {
    let names = hostlist::expand(list).filter(|names| !names.is_empty());
    names.ok_or("expected names as Slurm writes them, such as n1,gpu[01-04]")
}

/// `Ada` also stands for `ada`, unless it is a user of its own.
pub fn spellings(user: &str) -> Vec<String> {
    let (user, lower) = (user.trim(), user.trim().to_lowercase());
    let is_exact = user == lower
        || User::from_name(user).is_ok_and(|found| found.is_some_and(|found| found.name == user));
    if is_exact { vec![user.into()] } else { vec![user.into(), lower] }
}
