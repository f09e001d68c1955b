"""The agent's end of the lock. Whether events count is asked of the kernel."""

import fcntl
import json
import os
import resource
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from harness import NOBODY, REPO, compile_c, kernel, run, wait_for
from harness.users import (
    CONFIG,
    HOLD,
    LATE,
    assert_released,
    fcntl_holder,
    holding,
    public_tool,
    wait_until_counting,
    ways_to_lock,
)

WAYS = ["hwperf", "hwperf-cpu", "flock-shared", "flock-exclusive", "flock-inherited"]
WAYS += ["fcntl-byte-0", "fcntl-byte-1", "fcntl-whole", "ofd-byte-0", "ofd-whole"]


@pytest.mark.parametrize("way", WAYS)
def test_each_way_stops_the_events_and_a_killed_holder_frees_them(agent, way):
    with holding(agent, ways_to_lock(agent)[way]) as holder:
        assert_released(agent)
        assert agent.value("hwperf.source.state", "perf") == "released"
        agent.wait_for_held(way not in ("hwperf-cpu", "fcntl-byte-1"), "gpu")
        wait_for(lambda: holder.pid in agent.values("hwperf.lock.holder.pid").values(), "a name")
        assert list(agent.values("hwperf.lock.holder.uid").values()) == [NOBODY]
        wait_for(lambda: f"pid {holder.pid} " in agent.log(), "the holder in the log")
    wait_until_counting(agent)
    wait_for(lambda: not agent.values("hwperf.lock.holder.pid"), "the holder to go")
    assert agent.value("hwperf.lock.count", "cpu") == 1
    assert agent.value("hwperf.lock.time", "cpu") >= 50_000


def test_an_inherited_flock_is_seen_in_a_container_too(root):
    test = f"{__file__}::{test_each_way_stops_the_events_and_a_killed_holder_frees_them.__name__}"
    container = "unshare", "--pid", "--fork", "--mount-proc"
    done = run(*container, sys.executable, "-m", "pytest", f"{test}[flock-inherited]")
    assert "1 passed" in done.stdout


def test_the_command_never_starts_before_the_events_are_off(agent):
    pid = agent.agent_pid()
    for _ in range(20):
        with holding(agent, ways_to_lock(agent)["hwperf"]):
            assert kernel.counting(pid) == 0
        wait_for(lambda: kernel.counting(pid), "events to count")


def test_the_gpu_byte_leaves_the_cpu_counters_alone(agent):
    with holding(agent, fcntl_holder(agent.lockfile, start=2)):
        agent.wait_for_held(True, "gpu")
        assert agent.value("hwperf.lock.held", "cpu") == 0
        assert kernel.counting(agent.agent_pid())


def test_time_counters_stand_still_and_totals_go_on(agent):
    before = agent.values("hwperf.event.clock.value")
    with agent.locked():
        enabled = agent.values("hwperf.event.clock.enabled")
        time.sleep(0.3)
        assert enabled and agent.values("hwperf.event.clock.enabled") == enabled
        rates = agent.run("pmval", "-s", 2, "-t", 0.1, "hwperf.event.clock.value").stdout
        assert "No values available" in rates
    after = agent.values("hwperf.event.clock.value")
    assert all(after[cpu] > count for cpu, count in before.items())


def test_counting_waits_for_the_last_of_several_holders(agent):
    ways = ways_to_lock(agent)
    with holding(agent, ways["flock-shared"], uid=60001):
        with holding(agent, ways["hwperf"], uid=60002), holding(agent, ways["ofd-whole"]):
            uids = {60001, 60002, NOBODY}
            wait_for(lambda: set(agent.values("hwperf.lock.holder.uid").values()) == uids, "all")
            status = json.loads(agent.tool("status", "--json").stdout)
            assert {holder["uid"] for holder in status["holders"]} == uids
        wait_for(lambda: len(agent.values("hwperf.lock.holder.uid")) == 1, "two to go")
        assert_released(agent)
    wait_until_counting(agent)
    assert agent.value("hwperf.lock.count", "cpu") == 1


@pytest.mark.parametrize("call", ["lockf", "flock"])
@pytest.mark.parametrize("opened_first", [False, True])
def test_a_file_kept_open_is_locked_and_unlocked_later(agent, call, opened_first):
    with holding(agent, ["/usr/bin/python3", "-c", LATE, str(agent.lockfile), call]) as user:
        if opened_first:
            agent.halt()
            agent.start(CONFIG)
        time.sleep(1)
        assert kernel.counting(agent.agent_pid())
        os.write(user.stdin.fileno(), b"LOCK_SH\n")
        assert_released(agent)
        os.write(user.stdin.fileno(), b"LOCK_UN\n")
        wait_until_counting(agent)


@pytest.mark.parametrize("way", ["hwperf", "flock-shared", "ofd-whole"])
def test_an_agent_that_starts_under_the_lock_does_not_count(agent, way):
    agent.halt()
    with holding(agent, ways_to_lock(agent)[way]):
        agent.start(CONFIG)
        assert_released(agent)
        assert not any(agent.values("hwperf.event.clock.enabled").values())
    wait_until_counting(agent)


@pytest.mark.parametrize("change", ["delete", "replace", "delete-agent-file", "move-directory"])
def test_old_and_new_lockfiles_are_both_honoured(agent, change):
    agent_file = Path(f"{agent.lockfile}.agent")
    with holding(agent, ways_to_lock(agent)["flock-shared"]):
        assert_released(agent)
        if change == "replace":
            (agent.dir / "new").touch(0o600)
            (agent.dir / "new").replace(agent.lockfile)
        elif change == "move-directory":
            agent.lockfile.parent.rename(agent.dir / "moved")
        else:
            (agent.lockfile if change == "delete" else agent_file).unlink()
        wait_for(lambda: agent.lockfile.exists() and agent_file.exists(), "new files")
        wait_for(lambda: agent.lockfile.stat().st_mode & 0o777 == 0o644, "the mode")
        time.sleep(0.3)
        assert_released(agent)
    wait_until_counting(agent)
    with holding(agent, ways_to_lock(agent)["hwperf"]):
        assert kernel.counting(agent.agent_pid()) == 0


@pytest.mark.parametrize("way", ["hwperf", "flock-inherited"])
@pytest.mark.parametrize("change", ["delete", "move", "move-while-stopped", "move-directory"])
def test_a_restart_keeps_a_hold_on_a_lockfile_that_is_no_longer_in_use(agent, change, way):
    moved = agent.dir / "moved/lock"
    on_moved = f'{CONFIG}[lock]\npath = "{moved}"\n'
    with holding(agent, ways_to_lock(agent)[way]):
        wait_for(lambda: agent.values("hwperf.lock.holder.pid"), "the holder")
        if change == "delete":
            agent.lockfile.unlink()
        elif change == "move-directory":
            agent.lockfile.parent.rename(moved.parent)
        elif change == "move":
            agent.write_config(on_moved)
            wait_for(lambda: str(moved) in agent.tool("status", check=False).stdout, "the move")
        wait_for(lambda: agent.tool("status", check=False).returncode == 0, "the agent to answer")
        agent.halt()
        agent.start(on_moved if change == "move-while-stopped" else None)
        for _ in "first", "second":
            wait_for(lambda: NOBODY in agent.values("hwperf.lock.holder.uid").values(), "a name")
            assert_released(agent)
            assert not any(agent.values("hwperf.event.clock.enabled").values())
            agent.restart_agent()
    wait_until_counting(agent)


def test_further_lockfiles_come_with_a_reload(agent):
    other = agent.dir / "other/lock"
    agent.write_config(f'{CONFIG}[lock]\nalso = ["{other}"]\n')
    wait_for(Path(f"{other}.agent").exists, "the new lockfile")
    with holding(agent, [str(public_tool(agent)), "lock", "-f", str(other), "sh", "-c", HOLD]):
        assert_released(agent)
    wait_until_counting(agent)


TRIES = """
import fcntl, os, sys, time
failures = 0
for attempt in range(10000):
    for lock, mode in (fcntl.flock, fcntl.LOCK_EX), (fcntl.lockf, fcntl.LOCK_SH):
        try:
            file = os.open(sys.argv[1], os.O_RDONLY | os.O_NONBLOCK)
            lock(file, mode | fcntl.LOCK_NB)
            time.sleep(attempt % 4 * 0.00005)
            os.close(file)
        except OSError:
            failures += 1
    time.sleep(0.02 if attempt % 100 == 0 else 0)
print(failures)
"""


def test_no_try_of_a_user_fails_and_a_storm_is_bounded(agent):
    start, wakeups = time.monotonic(), kernel.wakeups(agent.agent_pid())
    done = run("/usr/bin/python3", "-c", TRIES, agent.lockfile, user=NOBODY, cwd="/")
    assert done.stdout == "0\n"
    seconds = time.monotonic() - start
    # These follow from the watcher's rate limits, however fast or slow the machine is.
    assert 0 < agent.value("hwperf.lock.count", "cpu") <= 52 + 10 * (seconds + 1)
    assert kernel.wakeups(agent.agent_pid()) - wakeups < 4000 + 800 * seconds
    assert agent.log().count("handed the") <= 31 + seconds / 10
    wait_until_counting(agent)


FLOOD = """
import os, sys
for turn in range(1 << 62):
    os.close(os.open(sys.argv[1], os.O_RDONLY))
    if turn == 100_000:
        print(flush=True)
"""


@pytest.mark.parametrize("way", ["hwperf", "flock-shared"])
def test_a_flood_of_opens_hides_no_lock(agent, way):
    with holding(agent, ["/usr/bin/python3", "-Sc", FLOOD, str(agent.lockfile)]):
        with holding(agent, ways_to_lock(agent)[way]):
            assert_released(agent)
        wait_until_counting(agent)
    with holding(agent, ways_to_lock(agent)[way]):
        assert_released(agent)


def test_a_lock_on_the_agent_file_is_reported_as_a_hold(agent):
    agent.halt()
    with holding(agent, fcntl_holder(Path(f"{agent.lockfile}.agent"), length=0)) as holder:
        agent.start(CONFIG)
        assert_released(agent)
        assert list(agent.values("hwperf.lock.holder.pid").values()) == [holder.pid]
    wait_until_counting(agent)
    wait_for(lambda: agent.tool("status", check=False).returncode == 0, "the agent to show")


def test_locks_that_mean_nothing_change_nothing(agent):
    agent_file = f"{agent.lockfile}.agent"
    with (
        holding(agent, fcntl_holder(agent.lockfile, start=3, length=0)),
        holding(agent, ["flock", "-x", agent_file, "sh", "-c", HOLD]),
        holding(agent, ["flock", "-x", str(agent.lockfile.parent), "sh", "-c", HOLD]),
    ):
        time.sleep(0.5)
        assert agent.values("hwperf.lock.count") == {"cpu": 0, "gpu": 0}
        with agent.locked():
            assert_released(agent)


@pytest.mark.serial
def test_thousands_of_byte_locks_do_not_hide_a_real_one(agent):
    with agent.lockfile.open() as file:
        for byte in range(10, 10000, 2):
            fcntl.lockf(file, fcntl.LOCK_SH, 1, byte)
        with holding(agent, ways_to_lock(agent)["flock-shared"]):
            assert_released(agent)
        wait_until_counting(agent)


def test_a_holder_with_a_hostile_name_stays_text(agent):
    name = os.fsdecode(b'a"\x1b[2J\n\xff\\,}')
    shutil.copy(shutil.which("flock"), agent.dir / name)
    with holding(agent, [str(agent.dir / name), "-s", str(agent.lockfile), "sh", "-c", HOLD]):
        commands = wait_for(lambda: agent.values("hwperf.lock.holder.command"), "the holder")
        shown = 'a"\\u{1b}[2J\\n\ufffd\\,}'
        assert list(commands.values()) == [shown]
        assert shown in agent.tool("status").stdout
        wait_for(lambda: shown in agent.log(), "the holder in the log")
        assert "\x1b" not in agent.pminfo("-fl", "hwperf.lock") + agent.log()


def test_a_lockfile_that_users_could_swap_is_reported_and_not_followed(pmcd, root):
    directory, victim = pmcd.dir / "open", pmcd.dir / "victim"
    directory.mkdir()
    directory.chmod(0o777)
    victim.touch(0o600)
    (directory / "lock.agent").symlink_to(victim)
    pmcd.start(f'[lock]\npath = "{directory}/lock"\n')
    assert "can be written by everyone" in pmcd.value("hwperf.lock.error")
    assert (victim.stat().st_size, victim.stat().st_mode & 0o777) == (0, 0o600)


def test_a_fifo_for_a_lockfile_hangs_nothing(pmcd):
    pmcd.lockfile.parent.mkdir(parents=True)
    os.mkfifo(pmcd.lockfile)
    pmcd.start()
    assert "not a regular file" in pmcd.value("hwperf.lock.error")
    assert pmcd.tool("lock", "true", check=False).returncode == 125
    pmcd.lockfile.unlink()
    wait_for(lambda: pmcd.value("hwperf.lock.error") == "", "the repair")


def start_with_hanging_table(start_agent, pmcd):
    """The lock table does not answer while the file `hung` exists."""
    hung = compile_c(REPO / "qa/doubles/hung_table.c", "-shared", "-fPIC", name="hung_table.so")
    env = {"HWPERF_HUNG_WHILE": str(pmcd.dir / "hung")}
    return start_agent(env=env, launcher=f"/usr/bin/env LD_PRELOAD={hung}")


def test_a_lock_table_that_never_answers_delays_no_resuming_and_hides_no_flock(start_agent, pmcd):
    agent = start_with_hanging_table(start_agent, pmcd)
    (pmcd.dir / "hung").touch()
    for way in "hwperf", "flock-shared", "ofd-whole", "flock-inherited", "hwperf":
        with holding(agent, ways_to_lock(agent)[way]):
            assert_released(agent)
            wait_for(lambda: NOBODY in agent.values("hwperf.lock.holder.uid").values(), "a name")
        wait_until_counting(agent)


def test_a_lock_over_every_ticket_hides_no_holder(agent):
    with (
        holding(agent, fcntl_holder(agent.lockfile, length=0), uid=60001),
        holding(agent, ways_to_lock(agent)["hwperf"]),
    ):
        wait_for(lambda: "sh" in agent.values("hwperf.lock.holder.command").values(), "a name")
        assert sorted(agent.values("hwperf.lock.holder.uid").values()) == [60001, NOBODY]


def test_an_old_lockfile_is_closed_after_a_restart_under_a_hold(agent):
    """A new agent cannot know how many opens the holder's two descriptors are."""
    with holding(agent, ways_to_lock(agent)["flock-shared"]):
        agent.restart_agent()
        assert_released(agent)
        agent.lockfile.unlink()
    pid = agent.agent_pid()
    old = f"{agent.lockfile} (deleted)"
    wait_for(lambda: old not in kernel.descriptors(pid).values(), "the old file to be closed", 60)


def test_look_ups_that_found_no_descriptor_are_made_again(agent):
    pid = agent.agent_pid()
    old = f"{agent.lockfile} (deleted)"
    limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    # The file stays open, so only a scan of descriptors can show that the holder has let go.
    with holding(agent, ["/usr/bin/python3", "-c", LATE, str(agent.lockfile), "flock"]) as user:
        os.write(user.stdin.fileno(), b"LOCK_SH\n")
        wait_for(lambda: agent.values("hwperf.lock.holder.pid"), "the holder")
        agent.lockfile.unlink()
        wait_for(agent.lockfile.exists, "a new lockfile")
        agent.tool("status")
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (3, limits[1]))
        # A scan that is under way may have its descriptor already, and would see the lock end.
        (scanner,) = kernel.threads_named(pid, "lock-scan")
        wait_for(lambda: kernel.status(pid, "State", scanner).startswith("S"), "the scan to end")
        os.write(user.stdin.fileno(), b"LOCK_UN\n")
        time.sleep(1)
        assert_released(agent)
        resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)
        wait_until_counting(agent)
    wait_for(lambda: old not in kernel.descriptors(pid).values(), "the old file to be closed", 60)


def test_a_holder_whose_name_cannot_be_read_for_want_of_a_descriptor_stays_listed(agent):
    pid, trace = agent.agent_pid(), agent.dir / "strace"
    (scanner,) = kernel.threads_named(pid, "lock-scan")
    with holding(agent, ways_to_lock(agent)["flock-inherited"]) as user:
        holders = wait_for(lambda: agent.values("hwperf.lock.holder.pid"), "the holder")
        fault = "-P", f"/proc/{user.pid}/status", "-e", "inject=openat:error=EMFILE"
        trace.touch()
        with subprocess.Popen(["strace", "-qq", "-o", trace, "-p", str(scanner), *fault]) as strace:
            try:
                wait_for(lambda: trace.read_text().count("EMFILE") >= 2, "two scans to fail")
                assert agent.values("hwperf.lock.holder.pid") == holders
            finally:
                strace.terminate()
