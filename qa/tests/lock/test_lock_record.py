"""Who is named for a hold: in the metrics, the log and `hwperf status`."""

import json
import os
import pwd
import shutil
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from harness import NOBODY, cgroups, run, wait_for
from harness.users import (
    CONFIG,
    HOLD,
    holding,
    mapped_holder,
    public_tool,
    tool_as,
    wait_until_counting,
    ways_to_lock,
)

ADA, BOB = pwd.getpwnam("daemon"), pwd.getpwnam("bin")


def wait_for_counts(pmcd, **expected):
    try:
        wait_for(lambda: pmcd.values("hwperf.lock.user.count") == expected, f"{expected}", 10)
    except TimeoutError as error:
        raise AssertionError(f"{error}: {pmcd.fetch('hwperf.lock')}\n{pmcd.log()}") from None


def holder_lines(pmcd):
    return [line for line in pmcd.tool("status").stdout.splitlines() if line.startswith("holder")]


@pytest.mark.parametrize("beside", [None, "hwperf", "flock-shared"])
def test_the_shortest_holds_are_all_counted_and_every_user_is_logged(agent, beside):
    with ExitStack() as other:
        if beside:
            other.enter_context(holding(agent, ways_to_lock(agent)[beside]))
            wait_for_counts(agent, nobody=1)
        for user, times in (ADA, 50), (BOB, 1):
            for _ in range(times):
                assert tool_as(agent, user.pw_uid, "lock", "true").returncode == 0
    wait_until_counting(agent)
    wait_for_counts(agent, daemon=50, bin=1, **({"nobody": 1} if beside else {}))
    assert f"(true) of uid {BOB.pw_uid} holds" in agent.log()
    assert agent.log().count(f"of uid {ADA.pw_uid} holds") < 50
    assert not agent.values("hwperf.lock.user.duration")


@pytest.mark.parametrize("way", ["hwperf", "fcntl-byte-1", "ofd-whole", "flock-shared"])
def test_each_user_has_a_count_and_a_time(agent, way):
    start = time.monotonic()
    with holding(agent, ways_to_lock(agent)[way], ADA.pw_uid):
        wait_for_counts(agent, daemon=1)
        with holding(agent, ways_to_lock(agent)[way], BOB.pw_uid) as second:
            wait_for_counts(agent, daemon=1, bin=1)
            time.sleep(0.2)
        wait_for(lambda: len(agent.values("hwperf.lock.holder.pid")) == 1, "one to go")
    wait_until_counting(agent)
    times = agent.values("hwperf.lock.user.time")
    assert 200_000 <= times["bin"] < times["daemon"] <= (time.monotonic() - start) * 1e6
    assert agent.values("hwperf.lock.user.time") == times
    wait_for_counts(agent, daemon=1, bin=1)
    assert f"pid {second.pid} " in agent.log()
    assert f'"uid":{BOB.pw_uid},"user":"bin"' in agent.pminfo("-fl", "hwperf.lock.user.count")


def test_a_hold_between_two_samples_reaches_the_archive(agent):
    with agent.logger("hwperf.lock", interval="1 sec") as archive:
        tool_as(agent, ADA.pw_uid, "lock", "true")
        dump = "pmdumplog", archive, "hwperf.lock.user.count"
        wait_for(lambda: "value 1" in run(*dump, check=False).stdout, "the record")


def test_a_lock_that_children_inherit_is_one_hold_and_keeps_its_age(agent):
    script = f"exec 9<{agent.lockfile}; flock -s 9; sleep 600 & sleep 600 & echo; read line"
    with holding(agent, ["sh", "-c", script], ADA.pw_uid) as shell:
        wait_for(lambda: list(agent.values("hwperf.lock.holder.pid").values()) == [shell.pid], "sh")
        known = time.monotonic()
        shell.kill()
        shell.wait()
        wait_for(lambda: "sleep" in agent.values("hwperf.lock.holder.command").values(), "a child")
        at_least = time.monotonic() - known
        [age] = agent.values("hwperf.lock.holder.age").values()
        assert age >= at_least
        wait_for_counts(agent, daemon=1)


# clone3 with set_tid does at once what a wrap of the pid counter does in time.
AS_PID = """
import ctypes, os, signal, sys, time
pid, uid = ctypes.c_int(int(sys.argv[1])), int(sys.argv[2])
arguments = (ctypes.c_uint64 * 10)(0, 0, 0, 0, signal.SIGCHLD, 0, 0, 0, ctypes.addressof(pid), 1)
child = ctypes.PyDLL(None).syscall(435, arguments, ctypes.sizeof(arguments))
assert child >= 0
if child == 0:
    os.setuid(uid)
    print(flush=True)
time.sleep(600)
"""


@pytest.mark.parametrize("args", [[], ["-U", "pcp"]], ids=["root", "pcp"])
def test_a_pid_that_is_used_again_names_nobody_new(start_agent, args):
    agent = start_agent(args=args)
    with holding(agent, ways_to_lock(agent)["flock-inherited"], ADA.pw_uid):
        wait_for(lambda: agent.values("hwperf.lock.holder.age"), "the holder")
        inode = f":{agent.lockfile.stat().st_ino} "
        lines = [line for line in Path("/proc/locks").read_text().splitlines() if inode in line]
        if not lines:
            pytest.skip("in a PID namespace the lock table leaves out an inherited flock")
        bystander = ["/usr/bin/python3", "-Sc", AS_PID, lines[0].split()[4], str(BOB.pw_uid)]
        with holding(agent, bystander, uid=0):
            for _ in "before", "after":
                wait_for(lambda: agent.values("hwperf.lock.holder.age"), "the holder")
                time.sleep(0.6)
                [line] = holder_lines(agent)
                assert ("cannot be named" if args else "daemon, pid") in line
                assert "bin" not in agent.values("hwperf.lock.user.count")
                agent.restart_agent()
            agent.halt()
            assert "bin, " not in tool_as(agent, NOBODY, "status").stdout


def test_a_holder_that_cannot_be_named_is_shown_as_such_beside_one_that_can(agent):
    with (
        holding(agent, mapped_holder(agent.lockfile)),
        holding(agent, ways_to_lock(agent)["hwperf"]),
    ):
        wait_for(lambda: "unknown" in agent.values("hwperf.lock.holder.age"), "the holder")
        assert any("cannot be named" in line for line in holder_lines(agent))
        assert agent.value("hwperf.lock.user.count", "unknown") == 1
        assert "an unnamed process holds" in agent.log()


def test_a_job_of_64_ranks_is_one_line_with_its_id_and_command(pmcd, root):
    if not cgroups.cpuset_hierarchy():
        pytest.skip("needs a cpuset hierarchy")
    shutil.copy(shutil.which("sleep"), pmcd.dir / "a.out")
    rank = f"{public_tool(pmcd)} lock {pmcd.dir}/a.out 600"
    ranks = f"echo; read go; for _ in $(seq 64); do {rank} & done; wait"
    with cgroups.Batch() as batch:
        batch.add("job_4711")
        pmcd.start(CONFIG + batch.config())
        wait_for(lambda: pmcd.values("hwperf.job.id"), "the job")
        with holding(pmcd, ["sh", "-c", ranks], ADA.pw_uid) as shell:
            (batch.tops[0] / "job_4711/cgroup.procs").write_text(str(shell.pid))
            os.write(shell.stdin.fileno(), b"\n")
            jobs = "hwperf.lock.holder.job"
            wait_for(lambda: list(pmcd.values(jobs).values()) == ["4711"] * 64, "the ranks", 60)
            [line] = holder_lines(pmcd)
            assert "daemon, job 4711, 64 processes" in line and "(a.out)" in line
            assert len(json.loads(pmcd.tool("status", "--json").stdout)["holders"]) == 64
            assert "(a.out) of uid 1 in job 4711 holds" in pmcd.log()
            wait_for_counts(pmcd, daemon=64)


def test_a_holder_outside_its_jobs_cgroup_gives_the_job_itself(agent):
    command = ["env", "SLURM_JOB_ID=4294967291", str(public_tool(agent)), "lock", "sh", "-c", HOLD]
    with holding(agent, command) as holder:
        assert agent.values("hwperf.lock.holder.job") == {f"{holder.pid} sh": "4294967291"}


def test_status_in_a_pid_namespace_lists_a_holder_once(agent):
    tool, container = public_tool(agent), ["unshare", "--pid", "--fork", "--mount-proc"]
    assert agent.run(*container, tool, "lock", tool, "status").stdout.count("holder ") == 1


def test_a_name_that_is_not_ascii_keeps_its_letters_but_travels_as_ascii(agent):
    """pmproxy writes labels out byte by byte, and prefers an `instname` label to the name."""
    shutil.copy("/bin/sh", agent.dir / "débit")
    command = [str(public_tool(agent)), "lock", str(agent.dir / "débit"), "-c", HOLD]
    with holding(agent, command) as holder:
        assert agent.values("hwperf.lock.holder.command") == {f"{holder.pid} débit": "débit"}
        listing = agent.pminfo("-fl", "hwperf.lock.holder.pid")
    labels = listing.rsplit(" labels ", 1)[1].splitlines()[0]
    assert labels.isascii() and json.loads(labels)["instname"] == f"{holder.pid} débit"
