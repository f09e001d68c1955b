"""Slurm's files under cgroup v2, as plain directories below a sysroot. They follow those of a real
Slurm 24.11, which `qa/check node` runs."""

import json
import shutil
import time
from pathlib import Path

SCOPE = "sys/fs/cgroup/system.slice/slurmstepd.scope"


class FakeSlurm:
    """A node of four cores with two threads each: CPUs n and n + 4."""

    def __init__(self, root: Path) -> None:
        self.root, self.scope = root, root / SCOPE
        self.write("sys/devices/system/cpu/online", "0-7")
        for cpu in range(8):
            siblings = f"{cpu % 4},{cpu % 4 + 4}"
            self.write(f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list", siblings)
        self.write(f"{SCOPE}/cpuset.cpus.effective", "0-7")

    def write(self, name: str | Path, text: object) -> None:
        file = self.root / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.with_name(".draft").write_text(f"{text}\n")
        file.with_name(".draft").replace(file)

    def process(self, pid: int, name: str, uid: int, affinity: str = "0-7") -> Path:
        status = f"Name:\t{name}\nUid:\t{uid}\t0\t0\t0\nCpus_allowed_list:\t{affinity}"
        self.write(f"proc/{pid}/status", status)
        return self.root / f"proc/{pid}"

    def task(self, pid: int, variables: dict[str, object], affinity: str = "0-7") -> int:
        """A process of uid 1000 with this environment."""
        entries = "".join(f"{name}={value}\0" for name, value in variables.items())
        (self.process(pid, "a.out", 1000, affinity) / "environ").write_text(entries)
        return pid

    def start(
        self, name: str, task: int, cpuset: str = "", stepd: int = 0, cpu_seconds: float = 0
    ) -> Path:
        """Makes a job's cgroup with a batch step. Without a cpuset it inherits the node's CPUs."""
        files = {
            "cpuset.cpus": cpuset,
            "cpuset.cpus.effective": cpuset or "0-7",
            "cpu.stat": f"usage_usec {cpu_seconds * 1e6:.0f}",
            "step_batch/slurm/cgroup.procs": stepd or "",
            "step_batch/user/cgroup.freeze": 0,
            "step_batch/user/task_0/cgroup.procs": task,
        }
        for file, text in files.items():
            self.write(Path("draft", file), text)
        return (self.root / "draft").rename(self.scope / name)

    def end(self, name: str) -> None:
        shutil.rmtree((self.scope / name).rename(self.root / "gone"))

    def prolog(self, number: int, uid: int, time_limit: int | None = None, **facts: object) -> Path:
        """Leaves a record as `hwperf slurm prolog` does."""
        # A cgroup's stamp is that of the kernel's last tick, and must come after this one.
        seconds, nanoseconds = divmod(time.time_ns() - 50_000_000, 10**9)
        written = {"secs_since_epoch": seconds, "nanos_since_epoch": nanoseconds}
        record = {"uid": uid, "written": written, "time_limit": time_limit, "facts": facts}
        self.write(f"run/hwperf-gpus/jobs/{number}", json.dumps(record))
        return self.root / f"run/hwperf-gpus/jobs/{number}"
