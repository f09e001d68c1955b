"""Real cgroups with a name of their own, and workloads of a known size to put in them."""

import os
import re
import secrets
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from harness import kernel, wait_for
from harness.pmcd import Pmcd, Value, parse_value

MOUNTS = Path("/sys/fs/cgroup")
WORKLOAD = """
import contextlib, mmap, os, sys, time
os.setuid(int(sys.argv[1]))
for line in sys.stdin:
    if line.startswith("spin"):
        until = time.process_time() + float(line[4:])
        while time.process_time() < until:
            pass
    elif pages := int(line):
        with mmap.mmap(-1, pages * mmap.PAGESIZE, mmap.MAP_PRIVATE) as memory:
            with contextlib.suppress(OSError):  # A kernel without huge pages refuses it.
                memory.madvise(mmap.MADV_NOHUGEPAGE)
            for page in range(pages):
                memory[page * mmap.PAGESIZE] = 1
    print(flush=True)
"""


def v1(controller: str) -> Path | None:
    return MOUNTS / controller if (MOUNTS / controller / "tasks").exists() else None


def v2() -> Path | None:
    mounts = (MOUNTS, MOUNTS / "unified")
    return next((mount for mount in mounts if (mount / "cgroup.controllers").exists()), None)


def cpuset_hierarchy() -> Path | None:
    root = v2()
    if root and "cpuset" in (root / "cgroup.subtree_control").read_text().split():
        return root
    return v1("cpuset")


def make(directory: Path, cpus: object = None) -> None:
    """Makes a cgroup. A v1 cpuset gets its parent's CPUs unless `cpus` names some."""
    directory.mkdir()
    if (directory / "cpuset.effective_cpus").exists():
        (directory / "cpuset.mems").write_text((directory.parent / "cpuset.mems").read_text())
        cpus = (directory.parent / "cpuset.cpus").read_text() if cpus is None else cpus
    if cpus is not None and (directory / "cpuset.cpus").exists():
        (directory / "cpuset.cpus").write_text(str(cpus))


def remove(top: Path) -> None:
    """Removes a cgroup that `make` made, with the cgroups and processes in it."""

    def is_gone() -> bool:
        for directory, _, _ in os.walk(top, topdown=False):
            with suppress(OSError):
                for pid in Path(directory, "cgroup.procs").read_text().split():
                    os.kill(int(pid), signal.SIGKILL)
                os.rmdir(directory)
        return not top.exists()

    wait_for(is_gone, f"{top} to go")


class Workload:
    """A process that sleeps until it is told to cause page faults or to use CPU time."""

    def __init__(self, uid: int = 0) -> None:
        command = [sys.executable, "-c", WORKLOAD, str(uid)]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.pid = self.process.pid
        self.fault(1)

    def fault(self, pages: int) -> None:
        self._do(b"%d" % pages)

    def spin(self, cpu_seconds: float) -> None:
        self._do(b"spin %f" % cpu_seconds)

    def cpu_seconds(self) -> float:
        return kernel.cpu_seconds(self.pid)

    def _do(self, order: bytes) -> None:
        assert self.process.stdin and self.process.stdout
        self.process.stdin.write(order + b"\n")
        self.process.stdin.flush()
        assert self.process.stdout.readline() == b"\n"

    def stop(self) -> None:
        self.process.kill()
        self.process.communicate()


class Batch:
    """Jobs as a scheduler makes them: in the hierarchies of cpuset, perf_event, cpuacct and memory.

    `controllers` names the v1 hierarchies, besides the first two, that are used where mounted.
    """

    def __init__(self, controllers: tuple[str, ...] = ("cpuacct", "memory")) -> None:
        name = f"hwperf-test-{secrets.token_hex(4)}"
        hierarchies = dict.fromkeys(
            [cpuset_hierarchy(), v1("perf_event") or v2(), *map(v1, controllers)]
        )
        self.tops = [hierarchy / name for hierarchy in hierarchies if hierarchy]
        self.workloads: list[Workload] = []

    def __enter__(self) -> "Batch":
        for top in self.tops:
            make(top)
            if (top / "cpuset.cpus.effective").exists():
                (top / "cgroup.subtree_control").write_text("+cpuset")
            if (top / "memory.current").exists():
                (top / "cgroup.subtree_control").write_text("+memory")
        return self

    def __exit__(self, *_: object) -> None:
        for workload in self.workloads:
            workload.stop()
        for top in self.tops:
            remove(top)

    def config(self, extra: str = "") -> str:
        return f'[jobs]\ncgroups = ["{self.tops[0]}/job_*"]\n{extra}\n'

    def add(self, name: str, cpus: object = None) -> None:
        for top in self.tops:
            make(top / name, cpus)

    def set_cpus(self, name: str, cpus: object) -> None:
        (self.tops[0] / name / "cpuset.cpus").write_text(str(cpus))

    def limit_memory(self, name: str, size: int) -> None:
        names = "memory.max", "memory.limit_in_bytes"
        [file] = (f for top in self.tops for n in names if (f := top / name / n).exists())
        file.write_text(str(size))

    def run(self, name: str, uid: int = 0) -> Workload:
        self.workloads.append(workload := Workload(uid))
        for top in self.tops:
            (top / name / "cgroup.procs").write_text(str(workload.pid))
        return workload

    def end(self, name: str) -> None:
        for top in self.tops:
            remove(top / name)


def fake_job(directory: Path, cpus: object = 0, pids: tuple[int, ...] = ()) -> Path:
    """A plain directory that reads as a job's cgroup, for tests that need no kernel behind it."""
    draft = directory.parent / ".draft"
    draft.mkdir(parents=True)
    (draft / "cpuset.cpus.effective").write_text(f"{cpus}\n")
    (draft / "cgroup.procs").write_text("".join(f"{pid}\n" for pid in pids))
    return draft.rename(directory)


def wait_for_values(pmcd: Pmcd, name: str, expected: dict[str, Value]) -> None:
    """Waits until a metric below hwperf.job has just these values."""

    def has_them() -> bool:
        try:
            return pmcd.values(f"hwperf.job.{name}") == expected
        except RuntimeError as error:
            # pminfo asks for names after it has fetched, and a job may end in between.
            if "illegal instance" not in str(error):
                raise
            return False

    wait_for(has_them, f"hwperf.job.{name} to be {expected}")


def wait_for_usage(pmcd: Pmcd, job: str, name: str = "cpu.time") -> dict[str, Value | None]:
    """All of a job's metrics, from the first fetch in which the one that is named has a value.

    On a busy machine, the job's cgroup may not be read within the time that a fetch waits for it.
    """

    def fetch() -> dict[str, Value | None] | None:
        fetched = pmcd.fetch("hwperf.job").items()
        values = {metric.removeprefix("hwperf.job."): of.get(job) for metric, of in fetched}
        return None if values[name] is None else values

    return wait_for(fetch, f"hwperf.job.{name} of {job}")


def let_agent_catch_up(pmcd: Pmcd) -> None:
    """Gives the jobs' threads their turn, for a test that must not prompt them with a fetch.

    Other threads are not waited for: one that reads a long /proc/locks may be busy for minutes.
    """
    pid = pmcd.agent_pid()

    def is_asleep() -> bool:
        names, states = kernel.of_threads(pid, "Name"), kernel.of_threads(pid, "State")
        ours = (thread for thread, name in names.items() if name.startswith("job"))
        return all(states.get(thread, "").startswith("S") for thread in ours)

    wait_for(is_asleep, "the jobs' threads to sleep")
    # The longest that the jobs' threads pause to bound their share of a CPU.
    time.sleep(0.5)
    wait_for(is_asleep, "the jobs' threads to sleep again")


def ended_runs(pmcd: Pmcd, archive: Path) -> list[dict[str, Value]]:
    """What an archive holds below hwperf.job.ended, for each run in the order of their ends."""
    runs: dict[str, dict[str, Value]] = {}
    dump = pmcd.run("pmdumplog", archive, "hwperf.job.ended", check=False).stdout
    name = ""
    for line in dump.splitlines():
        if metric := re.search(r"\(hwperf\.job\.ended\.([\w.]+)\):", line):
            name = metric[1]
        if value := re.search(r'inst \[(\d+) or ".*?"\] value (.*)', line):
            runs.setdefault(value[1], {})[name] = parse_value(value[2])
    return sorted(runs.values(), key=lambda run: float(run["end"]))
