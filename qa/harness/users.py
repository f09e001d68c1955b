"""Unprivileged users who take the lock."""

import os
import shutil
import signal
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from harness import NOBODY, TOOL
from harness.pmcd import Pmcd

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


def public_tool(pmcd: Pmcd) -> Path:
    """A copy of `hwperf` that any user can run, wherever the checkout is."""
    copy = pmcd.dir / "hwperf"
    if not copy.exists():
        shutil.copy(TOOL, copy)
    return copy


def fcntl_holder(path: Path, call: str = "F_SETLK", start: int = 0, length: int = 1) -> list[str]:
    return ["/usr/bin/python3", "-Sc", FCNTL, str(path), call, str(start), str(length)]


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
def holding(pmcd: Pmcd, command: list[str], uid: int = NOBODY) -> Iterator[subprocess.Popen[bytes]]:
    """Runs a command as a user until its first line, and kills it with -9 after the block."""
    with subprocess.Popen(
        command,
        env=pmcd.env,
        cwd="/",
        user=uid,
        group=uid,
        extra_groups=[],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
    ) as process:
        try:
            assert process.stdout and process.stdout.readline(), f"{command} printed nothing"
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
