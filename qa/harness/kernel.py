"""What the kernel says of a process, whatever its own metrics claim."""

import ctypes
import os
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

PIDFD_GETFD = 438
libc = ctypes.CDLL(None, use_errno=True)


def is_running(pid: int) -> bool:
    """False for a zombie too."""
    try:
        return ") Z " not in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return False


def descriptors(pid: int) -> dict[int, str]:
    found = {}
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            found[int(link.name)] = os.readlink(link)
    return found


@contextmanager
def perf_events(pid: int) -> Iterator[list[int]]:
    """Copies of a process's perf descriptors. They keep its events alive, so be brief."""
    numbers = [n for n, target in descriptors(pid).items() if "perf_event" in target]
    process = os.pidfd_open(pid)
    copies = [fd for n in numbers if (fd := libc.syscall(PIDFD_GETFD, process, n, 0)) >= 0]
    try:
        yield [fd for fd in copies if "perf_event" in os.readlink(f"/proc/self/fd/{fd}")]
    finally:
        for fd in [process, *copies]:
            os.close(fd)


def time_enabled(event: int) -> int:
    """In nanoseconds. It is the second word, whether or not the read is of a group."""
    return int(struct.unpack_from("QQ", os.read(event, 32768))[1])


def counting(pid: int, pause: float = 0.005) -> int:
    """How many of a process's perf events are switched on."""
    with perf_events(pid) as events:
        before = [time_enabled(event) for event in events]
        time.sleep(pause)
        return sum(time_enabled(event) != was for event, was in zip(events, before, strict=True))


def status(pid: int, name: str, thread: int | None = None) -> str:
    lines = Path(f"/proc/{pid}/task/{thread or pid}/status").read_text().splitlines()
    return next(line.split(":", 1)[1].strip() for line in lines if line.startswith(f"{name}:"))


def of_threads(pid: int, name: str) -> dict[int, str]:
    """A line of each thread's status, by its id. Threads that end meanwhile are left out."""
    found = {}
    for thread in map(int, os.listdir(f"/proc/{pid}/task")):
        with suppress(FileNotFoundError, ProcessLookupError):
            found[thread] = status(pid, name, thread)
    return found


def threads_named(pid: int, name: str) -> list[int]:
    return [thread for thread, own in of_threads(pid, "Name").items() if own == name]


def private_mb(pid: int) -> float:
    """Heap, stacks and written data, in millions of bytes. Code is the page cache's."""
    return sum(int(status(pid, part).split()[0]) for part in ("RssAnon", "VmSwap")) * 1024 / 1e6


def cpu_seconds(pid: int) -> float:
    clock = ctypes.c_int()
    if error := libc.clock_getcpuclockid(pid, ctypes.byref(clock)):
        raise OSError(error, os.strerror(error))
    return time.clock_gettime(clock.value)


def wakeups(pid: int) -> int:
    """How often the process's threads have gone to sleep, and so been woken."""
    return sum(map(int, of_threads(pid, "voluntary_ctxt_switches").values()))
