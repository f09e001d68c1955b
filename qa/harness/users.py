"""Unprivileged users who take the lock."""

import fcntl
import itertools
import json
import os
import shutil
import signal
import subprocess
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from harness import NOBODY, TOOL, kernel, wait_for
from harness.pmcd import Pmcd

# Real events, so that the kernel can be asked whether they count.
CONFIG = """
[perf]
min_interval = "0s"
[perf.events]
clock = "cpu-clock"
switches = "context-switches"
"""
HOLD = "echo held; exec sleep 600"
FCNTL = """
import fcntl, struct, sys, time
path, call, start, length = sys.argv[1:]
file = open(path)
lock = struct.pack("hhqqi4x", fcntl.F_RDLCK, 0, int(start), int(length), 0)
fcntl.fcntl(file, getattr(fcntl, call), lock)
print("held", flush=True)
time.sleep(600)
"""
# Opens the file, and then locks and unlocks it as each line of its input says.
LATE = """
import fcntl, sys
file = open(sys.argv[1])
lock = getattr(fcntl, sys.argv[2])
print("open", flush=True)
for line in sys.stdin:
    lock(file, getattr(fcntl, line.strip()))
"""
# An OFD lock that a mapping keeps, so that no descriptor shows it.
MAPPED = """
import ctypes, fcntl, os, struct, sys, time
file = os.open(sys.argv[1], os.O_RDONLY)
ctypes.CDLL(None).mmap(None, ctypes.c_size_t(4096), 1, 1, file, ctypes.c_long(0))
fcntl.fcntl(file, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", fcntl.F_RDLCK, 0, 0, 1, 0))
os.close(file)
print("held", flush=True)
time.sleep(600)
"""
# Waits for each byte that the agent locks, and covers those through which it answers tickets.
AGENTS_BYTES = """
import fcntl, sys, time
file = open(sys.argv[1])
fcntl.lockf(file, fcntl.LOCK_SH, 1000, 5)
print(flush=True)
fcntl.lockf(file, fcntl.LOCK_SH, 0, 3)
time.sleep(600)
"""
# Byte locks on a user's own files, a hundred to a file.
UNRELATED = """
import fcntl, sys, tempfile, time
files = [tempfile.TemporaryFile() for _ in range(int(sys.argv[1]) // 100)]
for file in files:
    for byte in range(0, 200, 2):
        fcntl.lockf(file, fcntl.LOCK_SH, 1, byte)
print("locked", flush=True)
time.sleep(600)
"""


def public_tool(pmcd: Pmcd) -> Path:
    """A copy of `hwperf` that any user can run, wherever the checkout is."""
    copy = pmcd.dir / "hwperf"
    if not copy.exists():
        shutil.copy(TOOL, copy)
    return copy


def fcntl_holder(path: Path, call: str = "F_SETLK", start: int = 0, length: int = 1) -> list[str]:
    return ["/usr/bin/python3", "-Sc", FCNTL, str(path), call, str(start), str(length)]


def mapped_holder(path: Path) -> list[str]:
    return ["/usr/bin/python3", "-Sc", MAPPED, str(path)]


def agent_file_holder(lockfile: Path) -> list[str]:
    return ["/usr/bin/python3", "-Sc", AGENTS_BYTES, f"{lockfile}.agent"]


def unrelated_locks(count: int) -> list[str]:
    """Slows every reader of /proc/locks on the machine, so do not keep it running."""
    return ["/usr/bin/python3", "-Sc", UNRELATED, str(count)]


def ways_to_lock(pmcd: Pmcd) -> dict[str, list[str]]:
    """Commands that take the CPU counters, print a line and wait."""
    path, tool = pmcd.lockfile, str(public_tool(pmcd))
    return {
        "hwperf": [tool, "lock", "--", "sh", "-c", HOLD],
        "hwperf-cpu": [tool, "lock", "--only", "cpu", "--", "sh", "-c", HOLD],
        "flock-shared": ["flock", "-s", str(path), "sh", "-c", HOLD],
        "flock-exclusive": ["flock", "-x", str(path), "sh", "-c", HOLD],
        "flock-inherited": ["sh", "-c", f"exec 9<{path}; flock -s 9; {HOLD}"],
        "fcntl-byte-0": fcntl_holder(path),
        "fcntl-byte-1": fcntl_holder(path, start=1),
        "fcntl-whole": fcntl_holder(path, length=0),
        "ofd-byte-0": fcntl_holder(path, "F_OFD_SETLK"),
        "ofd-whole": fcntl_holder(path, "F_OFD_SETLK", length=0),
    }


@contextmanager
def holding(
    pmcd: Pmcd,
    command: list[str],
    uid: int = NOBODY,
    groups: Sequence[int] = (),
    errors: int | None = None,
) -> Iterator[subprocess.Popen[bytes]]:
    """Runs a command as a user until its first line, and kills it with -9 after the block."""
    with subprocess.Popen(
        command,
        env=pmcd.env,
        cwd="/",
        user=uid,
        group=uid,
        extra_groups=groups,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=errors,
        start_new_session=True,
    ) as process:
        try:
            assert process.stdout and process.stdout.readline(), f"{command} printed nothing"
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@contextmanager
def answering(lockfile: Path, status: dict[str, object]) -> Iterator[None]:
    """Stands in for an agent with this status, whose count of answers keeps rising."""
    done = threading.Event()
    with open(f"{lockfile}.agent", "wb") as file:
        fcntl.lockf(file, fcntl.LOCK_EX, 2, 3)

        def answer() -> None:
            for answers in itertools.count(1_000_000):
                os.pwrite(file.fileno(), json.dumps({**status, "answers": answers}).encode(), 0)
                if done.wait(0.02):
                    return

        thread = threading.Thread(target=answer)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()


def tool_as(
    pmcd: Pmcd, uid: int, *args: object, groups: Sequence[int] = ()
) -> subprocess.CompletedProcess[str]:
    identity = {"user": uid, "group": uid, "extra_groups": groups}
    return pmcd.run(public_tool(pmcd), *args, check=False, cwd="/", **identity)


def wait_until_counting(pmcd: Pmcd) -> None:
    pmcd.wait_for_held(False)
    wait_for(lambda: kernel.counting(pmcd.agent_pid()), "events to count")
    wait_for(lambda: pmcd.values("hwperf.event.clock.value"), "values")


def assert_released(pmcd: Pmcd) -> None:
    pmcd.wait_for_held(True)
    assert kernel.counting(pmcd.agent_pid(), 0.05) == 0
    assert pmcd.values("hwperf.event.clock.value") == {}
