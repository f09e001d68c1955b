//! `hwperf status`.

use std::cell::LazyCell;
use std::collections::BTreeSet;
use std::error::Error;
use std::path::Path;
use std::process::ExitCode;
use std::time::{Duration, UNIX_EPOCH};

use humantime::format_duration;
use nix::unistd::User;

use super::options::LockfileOption;
use super::output::{CommandResult, print_json, print_lines};
use crate::agent::status::{SourceStatus, Status};
use crate::lock::Resources;
use crate::lock::agent_file::{AgentFile, HolderStatus};
use crate::lock::client::visible_holders;
use crate::source::State;
use crate::text::wrap;

const NOT_RUNNING: u8 = 3;
/// As long as pmcd waits for an agent.
pub const PATIENCE: Duration = Duration::from_secs(5);
/// Somebody is waiting, and the last status is better than none.
const SHORT_PATIENCE: Duration = Duration::from_secs(2);
const TITLE_WIDTH: usize = 8;
const STATE_WIDTH: usize = 10;
const TEXT_WIDTH: usize = 100 - TITLE_WIDTH - STATE_WIDTH;
const MAX_COMMANDS: usize = 3;

/// Show the agent's sources, and who holds the lock
///
/// Exits with 0 if the agent is running, 3 if it is not, and 1 if there is no lockfile.
#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    lockfile: LockfileOption,

    /// Print JSON
    #[arg(long)]
    json: bool,

    /// Be a health check: print only what is wrong, and exit with 1 if the config is bad, a
    /// source has failed or is degraded, or the agent does not answer within 5 seconds
    #[arg(long)]
    check: bool,
}

/// What can be learnt of the agent through the files beside its lockfile.
pub struct AgentView {
    pub is_running: bool,
    pub answers: bool,
    pub status: Status,
}

impl AgentView {
    pub fn of(lockfile: &Path, patience: Duration) -> Result<Self, Box<dyn Error>> {
        let failed = |cause| format!("{}: {cause}; is the agent installed?", lockfile.display());
        if !lockfile.metadata().map_err(|error| failed(error.to_string()))?.is_file() {
            return Err(failed("not a regular file".into()).into());
        }
        let mut file = AgentFile::beside(lockfile).ok();
        let answers = file.as_mut().is_some_and(|file| file.refresh(patience));
        let is_running = file.as_ref().is_some_and(AgentFile::is_agent_running);
        // The agent writes in place, so a read may catch it half way.
        let read = |file: &AgentFile| (0..10).find_map(|_| file.read::<Status>());
        let mut status = file.as_ref().and_then(read).unwrap_or_default();
        if !is_running {
            let lockfiles = status.lock.lockfiles;
            status = Status::default();
            status.lock.lockfiles = lockfiles;
        }
        if !answers {
            status.lock.holders = visible_holders(lockfile)?;
        }
        Ok(Self { is_running, answers, status })
    }

    /// What makes the node unhealthy, a line for each.
    fn problems(&self) -> Vec<String> {
        if !self.answers {
            return vec![format!("the agent is {}", self.describe_agent())];
        } else if !self.status.config_error.is_empty() {
            return vec![format!("the config is bad: {}", self.status.config_error)];
        }
        let of_source = |SourceStatus { name, health }: &SourceStatus| {
            let fault = health.notes.iter().find(|note| note.is_fault).map(|note| &note.text);
            // A lock must not hide a fault, and is none itself.
            let state = match health.state {
                State::Failed => "has failed",
                State::Degraded => "is degraded",
                State::Released if fault.is_some() => "is degraded",
                _ => return None,
            };
            Some(format!("{name} {state}: {}", fault.unwrap_or(&health.reason)))
        };
        self.status.sources.iter().filter_map(of_source).collect()
    }

    fn describe_agent(&self) -> String {
        let Status { version, pid, .. } = &self.status;
        match (self.is_running, self.answers) {
            (false, _) => "not running".into(),
            _ if *pid == 0 => "running, but it has written no status".into(),
            (true, false) => {
                format!("running, but it does not answer; version {version}, pid {pid}")
            }
            (true, true) => format!("running, version {version}, pid {pid}"),
        }
    }

    fn describe(&self, path: &Path) -> Vec<String> {
        let (status, lock) = (&self.status, &self.status.lock);
        let mut lines = Vec::new();
        let mut rows = |title: &str, texts: Vec<String>| {
            let titles = std::iter::once(title).chain(std::iter::repeat(""));
            lines.extend(
                titles.zip(texts).map(|(title, text)| format!("{title:<TITLE_WIDTH$}{text}")),
            );
        };
        rows("agent", vec![self.describe_agent()]);
        // Left whole, as a compiler's message is.
        rows("config", status.config_error.lines().map(Into::into).collect());
        for SourceStatus { name, health } in &status.sources {
            let mut reasons: Vec<&str> = health.notes.iter().map(|note| &*note.text).collect();
            if reasons.is_empty() {
                reasons.push(&health.reason);
            }
            rows(name, after_state(health.state.name(), reasons));
        }
        let state = if lock.holders.is_empty() && !lock.held.any() { "free" } else { "held" };
        let group = lock.lock_group.as_ref().map(|group| format!("only for the group {group}"));
        let limit = lock.max_hold_seconds.and_then(|limit| Duration::try_from_secs_f64(limit).ok());
        let limit = limit.map(|limit| format!("for at most {}", format_duration(limit)));
        let mut of_lock = vec![format!("{state:<STATE_WIDTH$}{}", path.display())];
        of_lock.extend(
            group.into_iter().chain(limit).map(|rule| format!("{:STATE_WIDTH$}{rule}", "")),
        );
        rows("lock", of_lock);
        rows("warning", wrap(&status.lock_error, STATE_WIDTH + TEXT_WIDTH));
        describe_holders(&lock.holders).into_iter().for_each(|line| rows("holder", vec![line]));
        lines
    }
}

pub fn run(options: Options) -> CommandResult {
    let path = options.lockfile.path()?;
    let mut view = AgentView::of(&path, if options.check { PATIENCE } else { SHORT_PATIENCE })?;
    if !options.check {
        add_visible_commands(&mut view.status.lock.holders, &path);
    }
    let problems = view.problems();
    if options.json {
        let mut json = serde_json::to_value(&view.status)?;
        json["running"] = view.is_running.into();
        json["answers"] = view.answers.into();
        json["problems"] = problems.clone().into();
        json["lockfile"] = path.to_string_lossy().into();
        print_json(&json)?;
    } else if options.check {
        print_lines(&problems)?;
    } else {
        print_lines(&view.describe(&path))?;
    }
    Ok(match options.check {
        true if !problems.is_empty() => ExitCode::FAILURE,
        false if !view.is_running => NOT_RUNNING.into(),
        _ => ExitCode::SUCCESS,
    })
}

/// Under `hidepid` the agent's file has no commands. The kernel still shows users their own, and
/// root all.
fn add_visible_commands(holders: &mut [HolderStatus], lockfile: &Path) {
    let visible = LazyCell::new(|| visible_holders(lockfile).unwrap_or_default());
    for holder in holders.iter_mut().filter(|h| h.pid.is_some() && h.command.is_none()) {
        let seen = visible.iter().find(|seen| seen.pid == holder.pid);
        holder.command = seen.and_then(|seen| seen.command.clone());
    }
}

/// Each reason starts a line, and the rest of a long one is indented.
fn after_state(state: &str, reasons: Vec<&str>) -> Vec<String> {
    let indented = |(index, line)| if index == 0 { line } else { format!("  {line}") };
    let of_reason = |reason| wrap(reason, TEXT_WIDTH - 2).into_iter().enumerate().map(indented);
    let mut texts = reasons.into_iter().flat_map(of_reason);
    let first = format!("{state:<STATE_WIDTH$}{}", texts.next().unwrap_or_default());
    std::iter::once(first).chain(texts.map(|text| format!("{:STATE_WIDTH$}{text}", ""))).collect()
}

/// A line for each job, and outside jobs for each user's command.
pub fn describe_holders(holders: &[HolderStatus]) -> Vec<String> {
    let mut groups: Vec<Vec<&HolderStatus>> = Vec::new();
    for holder in holders {
        let is_alike = |other: &HolderStatus| {
            (other.uid, &other.job) == (holder.uid, &holder.job)
                && (holder.job.is_some() || other.command == holder.command)
        };
        match groups.iter_mut().find(|group| is_alike(group[0])) {
            Some(group) => group.push(holder),
            None => groups.push(vec![holder]),
        }
    }
    groups.iter().map(|group| describe_group(group)).collect()
}

fn describe_group(group: &[&HolderStatus]) -> String {
    let mut parts = Vec::new();
    if let (Some(uid), Some(pid)) = (group[0].uid, group.iter().filter_map(|h| h.pid).min()) {
        let user = User::from_uid(uid.into()).ok().flatten();
        parts.push(user.map_or_else(|| format!("uid {uid}"), |user| user.name));
        parts.extend(group[0].job.as_ref().map(|job| format!("job {job}")));
        let commands: BTreeSet<_> = group.iter().filter_map(|h| h.command.as_deref()).collect();
        let commands = commands.into_iter().take(MAX_COMMANDS).collect::<Vec<_>>().join(", ");
        let commands = if commands.is_empty() { commands } else { format!(" ({commands})") };
        parts.push(match group.len() {
            1 => format!("pid {pid}{commands}"),
            count => format!("{count} processes from pid {pid}{commands}"),
        });
    } else {
        parts.push("a process that cannot be named".into());
    }
    let since = group.iter().filter_map(|holder| holder.since).min();
    let age =
        since.and_then(|since| UNIX_EPOCH.checked_add(Duration::from_secs(since))?.elapsed().ok());
    parts.extend(
        age.map(|age| format!("for {}", format_duration(Duration::from_secs(age.as_secs())))),
    );
    let counters: Resources = group.iter().map(|holder| holder.counters).collect();
    format!("{:<STATE_WIDTH$}{}", counters.name(), parts.join(", "))
}
