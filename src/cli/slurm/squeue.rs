//! What the prolog and its holder ask slurmctld, which they do as rarely as they can.

use std::process::{Command, Output, Stdio};

/// The states of a job that has left its nodes.
const ENDED: &[&str] = &[
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PENDING",
    "PREEMPTED",
    "REQUEUED",
    "REQUEUE_HOLD",
    "SPECIAL_EXIT",
    "TIMEOUT",
];

pub fn comment_and_constraints(job: u32) -> Option<String> {
    let output = ask(job, "2s", &["--format=%k %f"]).filter(|output| output.status.success())?;
    Some(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// A controller that does not answer has not said so.
pub fn has_ended(job: u32) -> bool {
    ask(job, "5m", &["--states=all", "--format=%A %T"]).is_some_and(|output| {
        String::from_utf8_lossy(&output.stderr).contains("Invalid job id")
            || output.status.success()
                && lists_as_ended(&String::from_utf8_lossy(&output.stdout), job)
    })
}

/// For the number of an array or of a heterogeneous job, squeue lists all of its parts. It goes on
/// doing so after it has forgotten the part that has this number.
fn lists_as_ended(listing: &str, job: u32) -> bool {
    let rows = || listing.lines().filter_map(|line| line.trim().split_once(' '));
    let mut jobs = rows().filter_map(|(number, state)| Some((number.parse::<u32>().ok()?, state)));
    let is_any_listed = jobs.clone().next().is_some();
    jobs.find(|&(number, _)| number == job)
        .map_or(is_any_listed, |(_, state)| ENDED.contains(&state))
}

fn ask(job: u32, time_limit: &str, options: &[&str]) -> Option<Output> {
    let mut command = Command::new("timeout");
    command.args(["--foreground", "--signal=KILL", time_limit, "squeue", "--noheader"]);
    command.arg(format!("--jobs={job}")).args(options).stdin(Stdio::null()).output().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_is_judged_by_its_own_line() {
        for (listing, has_ended) in [
            ("7 RUNNING\n", false),
            ("7 SUSPENDED\n", false),
            ("7 NODE_FAIL\n", true),
            ("8 COMPLETED\n7 RUNNING\n9 PENDING\n", false),
            ("8 RUNNING\n7 COMPLETED\n77 RUNNING\n", true),
            ("8 RUNNING\n", true),
            ("", false),
            ("a site's banner\n", false),
        ] {
            assert_eq!(lists_as_ended(listing, 7), has_ended, "{listing}");
        }
    }
}
