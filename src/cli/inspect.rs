//! `hwperf check`: what this machine would count, without counting it.

use std::error::Error;
use std::ffi::CString;
use std::process::ExitCode;

use nix::unistd::{self, User};

use super::options::{ConfigOption, SysrootOption};
use super::output::{CommandResult, print_error, print_json, print_lines};
use crate::agent::SOURCES;
use crate::config::{Config, ConfigFile};
use crate::os::{fs, pcp_env, trust};
use crate::settings::Companions;
use crate::source::CheckReport;

/// Check the config, and say what would be collected here and why the rest would not
///
/// Exits with 1 if the agent would refuse the config or a file that it names: because it is
/// malformed, or because other users can change it. An ordinary user's draft may lie anywhere.
/// It also exits with 1 if there are more events than pmlogger can start with.
/// Hardware that this machine lacks is not an error.
#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    config: ConfigOption,

    #[command(flatten)]
    sysroot: SysrootOption,

    /// Also exit with 1 if an event or a GPU field that the config names is skipped
    #[arg(long)]
    strict: bool,

    /// The user that the agent runs as [default: as in pmcd.conf, else root]
    #[arg(short = 'U', long)]
    user: Option<String>,

    /// Print JSON, with every event's encoding
    #[arg(long)]
    json: bool,
}

/// The config and the files that it names.
struct ConfigFiles {
    config: Config,
    companions: Companions,
    /// Why the agent would refuse a draft where it lies.
    warnings: Vec<String>,
}

pub fn run(options: Options) -> CommandResult {
    let (file, sysroot) = (options.config.file(), options.sysroot.get()?);
    let ConfigFiles { config, companions, mut warnings } = match is_draft(&file) {
        true => load_draft(&file)?,
        false => load_as_agent(&file, agent_user(options.user)?)?,
    };
    if !sysroot.join("/sys").is_dir() {
        warnings.push(format!("warning: there is no {}", sysroot.join("/sys").display()));
    }
    let mut whole = CheckReport::default();
    for source in SOURCES {
        let part = (source.check)(&config, &companions, &sysroot);
        whole.lines.extend(part.lines);
        whole.json.extend(part.json);
        whole.errors.extend(part.errors);
        whole.skipped.extend(part.skipped);
    }
    if let Some(perfevent) = &config.perfevent {
        // `Install` learns from this line that the agent needs that namespace.
        whole.lines.push(format!("perfevent.* is served from {}", perfevent.path().display()));
    }
    let lockfiles: Vec<_> = config.lockfiles().iter().map(|p| p.display().to_string()).collect();
    whole.lines.push(format!("lock: {}", lockfiles.join(", ")));
    whole.json.insert("lockfiles".into(), lockfiles.into());
    let too_large = config.pmlogger.obstacle(config.perf.event_count());
    // A system root says nothing of how that machine logs.
    match sysroot.is_host() || options.strict {
        true => whole.errors.extend(too_large),
        false => warnings.extend(too_large.map(|cause| format!("warning: {cause}"))),
    }
    if options.strict {
        whole.errors.extend(whole.skipped.iter().map(|skipped| format!("skipped {skipped}")));
    }
    warnings.iter().chain(&whole.errors).for_each(print_error);
    if options.json { print_json(&whole.json) } else { print_lines(&whole.lines) }?;
    Ok(if whole.errors.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// A file that an ordinary user is working on, and that the agent does not read.
fn is_draft(file: &ConfigFile) -> bool {
    let real_path = |file: &ConfigFile| file.path.canonicalize().ok();
    !unistd::geteuid().is_root() && real_path(file) != real_path(&ConfigFile::new(None))
}

fn load_draft(file: &ConfigFile) -> Result<ConfigFiles, String> {
    let config = file.load()?;
    let paths = config.companions();
    let warning = |path: &std::path::PathBuf| {
        let cause = fs::with_time_limit(path, trust::check).err()?;
        (cause.kind() == std::io::ErrorKind::PermissionDenied)
            .then(|| format!("warning: the agent would refuse {}: {cause}", path.display()))
    };
    let warnings = [&file.path].into_iter().chain(&paths).filter_map(warning).collect();
    Ok(ConfigFiles { companions: Companions::load_unchecked(&paths), config, warnings })
}

/// The agent reads the config as root, and the files that it names as `user`.
fn load_as_agent(file: &ConfigFile, user: Option<User>) -> Result<ConfigFiles, Box<dyn Error>> {
    if let Some(user) = &user {
        trust::will_run_as(user.uid.as_raw());
    }
    let config = file.load_trusted()?;
    let paths = config.companions();
    let load = || Companions::load(&paths, &Companions::default());
    let companions = match user.filter(|_| unistd::geteuid().is_root() && !paths.is_empty()) {
        Some(user) => as_user(&user, load)
            .map_err(|error| format!("cannot read files as {}: {error}", user.name))?,
        None => load(),
    };
    Ok(ConfigFiles { config, companions, warnings: Vec::new() })
}

fn as_user<T>(user: &User, work: impl FnOnce() -> T) -> std::io::Result<T> {
    let (uid, gid, groups) = (unistd::geteuid(), unistd::getegid(), unistd::getgroups()?);
    unistd::initgroups(&CString::new(&*user.name)?, user.gid)?;
    unistd::setegid(user.gid)?;
    unistd::seteuid(user.uid)?;
    let outcome = work();
    unistd::seteuid(uid)?;
    unistd::setegid(gid)?;
    unistd::setgroups(&groups)?;
    Ok(outcome)
}

fn agent_user(given: Option<String>) -> Result<Option<User>, Box<dyn Error>> {
    let Some(name) = given else {
        let pmcd_conf = pcp_env::path("PCP_PMCDCONF_PATH", "/etc/pcp/pmcd/pmcd.conf");
        let text = crate::text::read_file(&pmcd_conf).unwrap_or_default();
        return Ok(installed_user(&text).and_then(|name| User::from_name(name).ok()?));
    };
    Ok(Some(User::from_name(&name)?.ok_or_else(|| format!("-U: there is no user {name:?}"))?))
}

/// The agent's `-U` in the text of `pmcd.conf`.
fn installed_user(pmcd_conf: &str) -> Option<&str> {
    let line = pmcd_conf.lines().find(|line| line.split_whitespace().next() == Some("hwperf"))?;
    let mut words = line.split_whitespace();
    let rest =
        words.find_map(|word| word.strip_prefix("-U").or(word.strip_prefix("--username")))?;
    Some(rest.trim_start_matches('=')).filter(|name| !name.is_empty()).or_else(|| words.next())
}

#[cfg(test)]
mod tests {
    use super::installed_user;

    #[test]
    fn finds_the_agents_user_and_no_other_agents() {
        let others = "proc 3 pipe binary /p -U ada\n#hwperf 417 pipe binary /h -U old\n";
        let user = |options| {
            let text = format!("{others}hwperf\t417\tpipe\tbinary\t/h -d 417 {options}\n");
            installed_user(&text).map(str::to_owned)
        };
        for options in ["-U pcp", "-Upcp -c /x", "--username pcp", "--username=pcp"] {
            assert_eq!(user(options).as_deref(), Some("pcp"), "{options}");
        }
        assert_eq!(user(""), None);
    }
}
