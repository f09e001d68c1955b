"""lock.max_hold, `hwperf unlock` and lock.group, with real users."""

import grp
import json
import os
import pwd
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from harness import NOBODY, TOOL, kernel, run, wait_for
from harness.users import (
    CONFIG,
    HOLD,
    LATE,
    assert_released,
    fcntl_holder,
    holding,
    mapped_holder,
    public_tool,
    tool_as,
    wait_until_counting,
    ways_to_lock,
)

KINDS = ["hwperf", "fcntl-whole", "ofd-byte-0", "flock-exclusive", "flock-inherited"]
ADA, BOB = 60001, 60002
GROUP = grp.getgrnam("daemon")


def set_lock(pmcd, text):
    pmcd.reload(f"{CONFIG}[lock]\n{text}\n")
    pmcd.tool("status")


def uids(pmcd):
    return sorted(pmcd.values("hwperf.lock.holder.uid").values())


@pytest.mark.parametrize("way", KINDS)
def test_unlock_kills_nothing_outlasts_a_restart_and_honours_a_new_lock(agent, way):
    with holding(agent, ways_to_lock(agent)[way], ADA) as holder:
        assert_released(agent)
        wait_for(lambda: uids(agent) == [ADA], "the holder")
        assert f"uid {ADA}, pid {holder.pid} " in agent.tool("unlock").stdout
        wait_until_counting(agent)
        assert agent.values("hwperf.lock.revoked") == {"cpu": 1, "gpu": 1}
        assert f"taken back from pid {holder.pid} " in agent.log()
        for _ in "before", "after":
            with holding(agent, ways_to_lock(agent)[way], BOB):
                assert_released(agent)
                wait_for(lambda: uids(agent) == [BOB], "the new holder alone")
            wait_until_counting(agent)
            agent.restart_agent()
            wait_until_counting(agent)
        assert holder.poll() is None


def test_unlock_that_ends_while_the_agent_looks_at_its_files_is_obeyed(start_agent):
    """The agent finds the new lockfile and the old agent file, and then the notice is posted."""
    slow = "/usr/bin/strace -qq -o /dev/null -e inject="
    agent = start_agent(launcher=f"{slow}pread64:delay_enter=200ms -f")
    with holding(agent, ways_to_lock(agent)["hwperf"], ADA):
        assert_released(agent)
        agent.run(*f"{slow}/^rename:delay_exit=100ms:when=1".split(), TOOL, "unlock")
        wait_until_counting(agent)


@pytest.mark.parametrize("way", KINDS)
def test_max_hold_counts_from_before_a_restart(start_agent, way):
    agent = start_agent('max_hold = "1h"')
    with holding(agent, ways_to_lock(agent)[way], ADA) as holder:
        wait_for(lambda: uids(agent) == [ADA], "the holder")
        known = time.monotonic()
        time.sleep(1)
        agent.tool("status")
        agent.restart_agent()
        wait_for(lambda: uids(agent) == [ADA], "the holder")
        at_least = time.monotonic() - known
        ages = agent.fetch(
            "hwperf.lock.holder.age", "hwperf.lock.duration", "hwperf.lock.user.duration"
        )
        assert all(values and min(values.values()) >= at_least for values in ages.values()), ages
        assert_released(agent)
        set_lock(agent, 'max_hold = "1s"')
        wait_until_counting(agent)
        assert holder.poll() is None and "after lock.max_hold (1s)" in agent.log()
        set_lock(agent, 'max_hold = "1h"')
        with holding(agent, ways_to_lock(agent)["hwperf"], BOB):
            assert kernel.counting(agent.agent_pid()) == 0


@pytest.mark.parametrize("way", ["hwperf", "fcntl-byte-0", "ofd-whole", "flock-shared"])
def test_a_younger_hold_has_all_its_time(agent, way):
    with holding(agent, ways_to_lock(agent)[way], ADA):
        time.sleep(1)
        before = time.monotonic()
        with holding(agent, ways_to_lock(agent)[way], BOB):
            wait_for(lambda: agent.value("hwperf.lock.user.count", str(BOB)), "the second hold")
            set_lock(agent, 'max_hold = "2s"')
            wait_until_counting(agent)
            assert time.monotonic() - before >= 2


def restart_with_holds_over_the_limit(agent, pids, uid):
    """The last agent's status is made to say that these holds are older than `lock.max_hold`."""
    limit = int(time.monotonic() * 0.9)
    holders = [{"pid": pid, "uid": uid, "since_boot_ms": 0} for pid in pids]
    agent.halt()
    Path(f"{agent.lockfile}.agent").write_text(json.dumps({"holders": holders}))
    agent.start(f'{CONFIG}[lock]\nmax_hold = "{limit}s"\n')


@pytest.mark.parametrize("way", ["hwperf-cpu", "fcntl-byte-1"])
def test_one_resource_is_taken_back_while_a_younger_hold_keeps_the_other(agent, way):
    with (
        holding(agent, fcntl_holder(agent.lockfile, start=2), ADA) as old,
        holding(agent, ways_to_lock(agent)[way], BOB),
    ):
        before = time.monotonic()
        restart_with_holds_over_the_limit(agent, [old.pid], ADA)
        wait_for(lambda: agent.value("hwperf.lock.revoked", "gpu"), "the old hold's limit")
        assert agent.value("hwperf.lock.revoked", "cpu") == 0
        for _ in "before", "after":
            wait_for(lambda: uids(agent) == [BOB], "the younger hold alone")
            agent.wait_for_held(False, "gpu")
            assert_released(agent)
            assert not any(agent.values("hwperf.event.clock.enabled").values())
            # The next agent learns of the replaced lockfile from the status, which this waits for.
            agent.tool("status")
            agent.restart_agent()
        set_lock(agent, 'max_hold = "3s"')
        wait_until_counting(agent)
        assert time.monotonic() - before >= 3
        assert agent.values("hwperf.lock.revoked") == {"cpu": 1, "gpu": 0}


RANKS = """
import fcntl, os, sys, time
ready, is_ready = os.pipe()
for _ in range(300):
    if os.fork() == 0:
        fcntl.lockf(file := open(sys.argv[1]), fcntl.LOCK_SH)
        os.write(is_ready, b".")
        time.sleep(600)
    os.read(ready, 1)
print(flush=True)
time.sleep(600)
"""


@pytest.mark.serial
def test_a_young_hold_is_not_cut_short_beside_more_old_ones_than_are_listed(agent):
    with holding(agent, ["/usr/bin/python3", "-Sc", RANKS, str(agent.lockfile)], ADA) as job:
        ranks = [int(pid) for pid in run("pgrep", "-P", job.pid).stdout.split()]
        with holding(agent, fcntl_holder(agent.lockfile), BOB):
            restart_with_holds_over_the_limit(agent, ranks, ADA)
            counts = {str(ADA): 300, str(BOB): 1}
            wait_for(lambda: agent.values("hwperf.lock.user.count") == counts, "every hold")
            assert len(uids(agent)) == 256
            time.sleep(0.5)
            assert_released(agent)
        wait_until_counting(agent)


def test_a_holder_of_a_lockfile_that_has_left_the_config_is_told_too(agent):
    moved = agent.dir / "moved/lock"
    command = [str(public_tool(agent)), "lock", "sh", "-c", "echo; read line"]
    with holding(agent, command, errors=subprocess.PIPE) as user:
        agent.write_config(f'{CONFIG}[lock]\npath = "{moved}"\n')
        wait_for(lambda: str(moved) in agent.tool("status", check=False).stdout, "the move")
        agent.tool("unlock")
        wait_until_counting(agent)
        assert b"counters were taken back" in user.communicate(b"\n")[1]
    assert agent.lockfile.read_text() == ""


@pytest.mark.parametrize("cause", ["hwperf unlock", "lock.max_hold"])
def test_the_wrapper_tells_its_user_once_and_the_command_runs_on(start_agent, cause):
    agent = start_agent('max_hold = "1s"' if cause == "lock.max_hold" else "")
    command = [str(public_tool(agent)), "lock", "sh", "-c", "echo; read line; exit 7"]
    with holding(agent, command, errors=subprocess.PIPE) as user:
        if cause == "hwperf unlock":
            agent.tool("unlock")
        told = user.stderr.readline().decode()
        assert "counters were taken back" in told and cause in told
        assert user.communicate(b"\n")[1] == b"" and user.returncode == 7


def test_a_command_that_ends_at_once_is_told_too(agent):
    assert "taken back" in agent.tool("lock", public_tool(agent), "unlock").stderr


def test_a_holder_that_cannot_be_named_is_limited_too(start_agent):
    agent = start_agent('max_hold = "1s"')
    with holding(agent, mapped_holder(agent.lockfile)):
        wait_for(lambda: agent.value("hwperf.lock.revoked", "cpu"), "the limit")
        wait_until_counting(agent)


@pytest.mark.parametrize("call", ["lockf", "flock"])
def test_a_revoked_holder_may_lock_the_same_descriptor_again(agent, call):
    with holding(agent, ["/usr/bin/python3", "-c", LATE, str(agent.lockfile), call]) as user:
        os.write(user.stdin.fileno(), b"LOCK_SH\n")
        assert_released(agent)
        agent.tool("unlock")
        wait_until_counting(agent)

        def is_honoured_again():
            for order in b"LOCK_UN\n", b"LOCK_SH\n":
                os.write(user.stdin.fileno(), order)
                time.sleep(0.6)
            return agent.value("hwperf.lock.held", "cpu")

        wait_for(is_honoured_again, "the new lock")


def test_unlock_reaches_further_and_deleted_lockfiles(start_agent, pmcd):
    other = pmcd.dir / "other/lock"
    agent = start_agent(f'also = ["{other}"]')
    with holding(agent, fcntl_holder(other)), holding(agent, fcntl_holder(agent.lockfile)):
        assert_released(agent)
        agent.lockfile.unlink()
        wait_for(agent.lockfile.exists, "a new lockfile")
        agent.tool("unlock")
        wait_until_counting(agent)
    assert sorted(file.name for file in other.parent.iterdir()) == ["lock", "lock.agent"]


def test_unlock_is_for_root_and_needs_no_agent(agent):
    with holding(agent, ways_to_lock(agent)["flock-shared"]):
        done = tool_as(agent, NOBODY, "unlock")
        assert done.returncode == 1 and "only root" in done.stderr
        assert_released(agent)
        agent.halt()
        assert "nobody, pid" in agent.tool("unlock").stdout
        agent.start(CONFIG)
        wait_until_counting(agent)
        assert agent.tool("unlock").stdout == "nobody held the lock\n"


def test_an_agent_that_is_not_root_follows_unlock_and_says_what_it_cannot_do(start_agent):
    agent = start_agent(f'max_hold = "1h"\ngroup = "{GROUP.gr_name}"', args=["-U", "pcp"])
    assert "lock.max_hold is not in force" in agent.value("hwperf.lock.error")
    with ExitStack() as holders:
        for _ in range(2):
            holders.enter_context(
                holding(agent, ways_to_lock(agent)["hwperf"], ADA, [GROUP.gr_gid])
            )
            assert kernel.counting(agent.agent_pid()) == 0 and uids(agent) == [ADA]
            agent.tool("unlock")
            wait_until_counting(agent)
    assert Path(f"{agent.lockfile}.agent").stat().st_uid == pwd.getpwnam("pcp").pw_uid


def assert_kept_to_group(agent):
    done = tool_as(agent, BOB, "lock", "--optional", "echo", "ran")
    assert (done.returncode, done.stdout) == (125, "")
    assert f"group {GROUP.gr_name} " in done.stderr
    for way in "fcntl-whole", "ofd-whole", "flock-shared":
        command = ways_to_lock(agent)[way]
        done = run(*command, user=BOB, group=BOB, extra_groups=[], cwd="/", check=False)
        assert "Permission denied" in done.stderr
        with holding(agent, command, ADA, [GROUP.gr_gid]):
            assert_released(agent)
        wait_until_counting(agent)
    assert tool_as(agent, ADA, "lock", "true", groups=[GROUP.gr_gid]).returncode == 0
    assert f"only for the group {GROUP.gr_name}" in tool_as(agent, BOB, "status").stdout


@pytest.mark.parametrize("when", ["at start", "by a reload"])
def test_only_the_group_may_lock_whatever_becomes_of_the_file(start_agent, when):
    setting = f'group = "{GROUP.gr_name}"'
    agent = start_agent(setting if when == "at start" else "")
    set_lock(agent, setting)
    assert_kept_to_group(agent)
    agent.tool("unlock")
    assert_kept_to_group(agent)
    agent.lockfile.chmod(0o644)
    wait_for(lambda: agent.lockfile.stat().st_mode & 0o777 == 0o640, "the mode")
    agent.restart_agent()
    assert_kept_to_group(agent)
    assert agent.lockfile.stat().st_gid == GROUP.gr_gid
    set_lock(agent, "")
    assert tool_as(agent, BOB, "lock", "true").returncode == 0


def test_a_bad_config_does_not_open_the_lock_to_everybody(start_agent):
    agent = start_agent(f'group = "{GROUP.gr_gid}"')
    agent.halt()
    agent.start("[perf\n")

    def refusal():
        done = tool_as(agent, BOB, "lock", "true")
        assert done.returncode == 125
        return done.stderr

    # Until the new agent has written its status, that of the old one gives the group's number.
    wait_for(lambda: f"group {GROUP.gr_name} " in refusal(), "the new agent's status")


WAIT_ON_AGENT_FILE = """
import fcntl, sys, time
file = open(sys.argv[1])
print(flush=True)
fcntl.lockf(file, fcntl.LOCK_SH, 2, 1)
print("granted", flush=True)
time.sleep(600)
"""


def test_the_agent_file_is_no_way_round_the_group(start_agent):
    agent = start_agent(f'group = "{GROUP.gr_name}"')
    waiter = ["/usr/bin/python3", "-Sc", WAIT_ON_AGENT_FILE, f"{agent.lockfile}.agent"]
    member = [str(public_tool(agent)), "lock", "sh", "-c", HOLD], ADA, [GROUP.gr_gid]
    with holding(agent, waiter, BOB) as outsider:
        with holding(agent, *member):
            assert outsider.stdout.readline() == b"granted\n"
        wait_until_counting(agent)
        with holding(agent, *member):
            assert kernel.counting(agent.agent_pid()) == 0


def test_a_chmod_is_undone_aloud(agent):
    agent.lockfile.chmod(0o640)
    wait_for(lambda: "from 640 to 644" in agent.log(), "the warning")
    assert "lock.group" in agent.log() and agent.lockfile.stat().st_mode & 0o777 == 0o644


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('group = "no-such-group"', 'there is no group "no-such-group"'),
        ('max_hold = "0s"', "leave it out"),
        ("max_hold = 5", "a duration in quotes"),
    ],
)
def test_check_refuses_what_the_agent_would(pmcd, line, cause):
    pmcd.start(f"[lock]\n{line}\n")
    error, done = pmcd.value("hwperf.config.error"), pmcd.tool("check", check=False)
    assert "hwperf.toml:2: " in error and cause in error
    assert done.returncode == 1 and error in done.stderr


def test_a_users_drafts_in_a_sticky_directory_are_no_way_round_the_group(pmcd, root):
    (directory := pmcd.dir / "sticky").mkdir()
    directory.chmod(0o1777)
    lockfile = directory / "perflock"
    drafts = [directory / "perflock.new", directory / "perflock.agent.new"]
    run("touch", *drafts, user=ADA, cwd="/")
    pmcd.start(f'{CONFIG}[lock]\npath = "{lockfile}"\ngroup = "{GROUP.gr_name}"\n')
    wait_until_counting(pmcd)
    assert lockfile.stat().st_gid == GROUP.gr_gid
    assert [draft.stat().st_uid for draft in drafts] == [ADA, ADA]
    opened = set(kernel.descriptors(pmcd.agent_pid()).values())
    assert str(lockfile) in opened and not opened & set(map(str, drafts))


def test_a_file_that_a_user_can_pass_off_as_the_agents_is_never_written(pmcd, root):
    (directory := pmcd.dir / "open").mkdir()
    directory.chmod(0o777)
    (planted := directory / "perflock.agent").write_text("root's own\n")
    pmcd.start(f'{CONFIG}[lock]\npath = "{directory}/perflock"\n')
    planted.rename(moved := directory / "moved")
    wait_for(planted.exists, "a new agent file")
    pid = pmcd.agent_pid()
    wait_for(lambda: str(moved) not in kernel.descriptors(pid).values(), "it to be closed", 90)
    assert moved.read_text() == "root's own\n"
