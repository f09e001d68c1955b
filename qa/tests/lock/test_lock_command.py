"""`hwperf lock` and `hwperf status`, as a job script sees them."""

import fcntl
import json
import os
import pty
import signal
import subprocess
from pathlib import Path

import pytest

from harness import TOOL, run, wait_for
from harness.users import answering


@pytest.fixture
def lockfile(tmp_path):
    (tmp_path / "perflock").touch()
    return tmp_path / "perflock"


def lock(lockfile, *args, **options):
    return run(TOOL, "lock", "-f", lockfile, *args, check=False, **options)


def start(lockfile, script):
    command = [TOOL, "lock", "-f", lockfile, "sh", "-c", script]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    return process, process.stdout.readline()


def is_locked(lockfile):
    with lockfile.open("w") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return True
    return False


def test_streams_options_and_status_are_the_commands(lockfile):
    script = 'cat; echo "$@" >&2; exit 42'
    done = lock(lockfile, "sh", "-c", script, "sh", "--only", "-f", "--", "--help", input="in")
    assert (done.returncode, done.stdout, done.stderr) == (42, "in", "--only -f -- --help\n")


def test_the_command_inherits_no_descriptor_mask_or_ignored_signal(lockfile):
    for command in ["ls", "/proc/self/fd"], ["grep", "^Sig[BI]", "/proc/self/status"]:
        assert lock(lockfile, *command).stdout == run(*command).stdout


@pytest.mark.parametrize(
    ("args", "code", "cause"),
    [
        (["no-such-command"], 127, "no-such-command: No such file"),
        (["/etc/passwd"], 126, "Permission denied"),
        (["--only", "tpu", "true"], 125, "tpu"),
        (["--timeout", "soon", "true"], 125, "not a duration"),
        (["--no-such-flag"], 125, "--no-such-flag"),
    ],
)
def test_its_own_failures_follow_timeout(lockfile, args, code, cause):
    done = lock(lockfile, *args)
    assert done.returncode == code and cause in done.stderr
    assert not is_locked(lockfile)


@pytest.mark.parametrize("timeout", ["0", "5", "1.5", "500ms", "1m30", "2m 30s"])
def test_a_timeout_may_leave_out_the_unit_of_its_seconds(lockfile, timeout):
    assert lock(lockfile, "--timeout", timeout, "echo", "ran").stdout == "ran\n"


def test_a_missing_lockfile_fails_unless_optional(tmp_path):
    done = lock(tmp_path / "none", "echo", "ran")
    assert (done.returncode, done.stdout) == (125, "") and "--optional" in done.stderr
    assert lock(tmp_path / "none", "--optional", "echo", "ran").stdout == "ran\n"


def test_no_holder_is_ever_left_behind(lockfile):
    for _ in range(200):
        assert lock(lockfile, "true").returncode == 0
        assert not is_locked(lockfile)


def test_what_the_command_leaves_running_holds_no_lock(lockfile):
    process, pid = start(lockfile, "sleep 600 >&- & echo $!")
    process.wait()
    assert not is_locked(lockfile)
    os.kill(int(pid), signal.SIGKILL)


@pytest.mark.parametrize("name", ["TERM", "INT", "HUP", "USR1", "QUIT"])
def test_signals_reach_the_command(lockfile, name):
    process, _ = start(lockfile, f"trap 'exit 7' {name}; echo; while :; do sleep 0.02; done")
    assert is_locked(lockfile)
    process.send_signal(signal.Signals[f"SIG{name}"])
    assert process.wait(30) == 7


def test_it_dies_of_the_signal_that_killed_the_command(lockfile):
    assert lock(lockfile, "sh", "-c", "kill -TERM $$").returncode == -signal.SIGTERM


def test_the_command_does_not_outlive_its_lock(lockfile):
    process, _ = start(lockfile, "echo; exec sleep 600")
    process.kill()
    assert process.communicate(timeout=30)[0] == ""


COUNT_INTERRUPTS = """
import signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
print("ready", flush=True)
signal.sigwait([signal.SIGINT])
raise SystemExit(12 if signal.sigtimedwait([signal.SIGINT], 0.5) else 11)
"""


def test_control_c_arrives_once(lockfile):
    pid, terminal = pty.fork()
    if pid == 0:
        os.execv(TOOL, [TOOL, "lock", "-f", lockfile, "/usr/bin/python3", "-c", COUNT_INTERRUPTS])
    assert b"ready" in os.read(terminal, 100)
    os.write(terminal, b"\x03")
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 11
    os.close(terminal)


def test_without_a_command_it_holds_until_killed(pmcd):
    pmcd.start()
    with subprocess.Popen([TOOL, "lock"], env=pmcd.env) as holder:
        pmcd.wait_for_held(True)
        assert f"pid {holder.pid} (hwperf)" in pmcd.tool("status").stdout
        holder.terminate()
    pmcd.wait_for_held(False)


def test_a_stuck_agent_times_out_and_a_dead_one_acknowledges(pmcd):
    agent = pmcd.start().agent_pid()
    os.kill(agent, signal.SIGSTOP)
    wait_for(lambda: ") T " in Path(f"/proc/{agent}/stat").read_text(), "the agent to stop")
    done = pmcd.tool("lock", "--timeout", "0.3", "echo", "ran", check=False)
    assert (done.returncode, done.stdout) == (124, "")
    with subprocess.Popen([TOOL, "lock", "true"], env=pmcd.env) as waiting:
        os.kill(agent, signal.SIGKILL)
        assert waiting.wait(30) == 0
    done = pmcd.tool("status", "--json", check=False)
    assert done.returncode == 3 and json.loads(done.stdout)["running"] is False


def test_status_reads_what_an_earlier_or_a_later_agent_wrote(lockfile):
    sources = [
        {"name": "perf", "state": "ok", "reason": ""},
        {"name": "later", "state": "degraded", "reason": "why", "added": "x" * 100_000},
    ]
    with answering(lockfile, {"version": "9", "pid": 7, "sources": sources, "added": 1}):
        lines = [line.split() for line in run(TOOL, "status", "-f", lockfile).stdout.splitlines()]
    assert lines[1:3] == [["perf", "ok"], ["later", "degraded", "why"]]


def test_a_slip_elsewhere_in_the_config_fails_no_job(lockfile, tmp_path):
    config = tmp_path / "hwperf.toml"
    config.write_text(f'[lock]\npath = "{lockfile}"\n[perf]\npresest = 1\n= broken\n')
    held = run(TOOL, "lock", "-c", config, TOOL, "status", "-f", lockfile, check=False)
    assert "(hwperf)" in held.stdout


def test_a_container_with_only_the_lockfile_is_told_so(pmcd, root, lockfile):
    pmcd.start()
    script = f"mount --bind {pmcd.lockfile} {lockfile} && {TOOL} lock -f {lockfile} true"
    done = run("unshare", "-m", "sh", "-c", script, check=False)
    assert done.returncode == 125 and "mount the lockfile's directory" in done.stderr
