"""What a day of the default pmlogconf groups takes on disk and in Redis, on simulated nodes, and
what each job that ends adds. With `qa/bench --against`, it sets two builds' days side by side.

A day is 1,440 samples. They are taken in quick succession, and for the sake of compression the
counters of the CPUs and the jobs grow by a minute's worth each time, at random rates. The GPUs'
counters do not. Each build is logged with its own groups, and with its default presets.
"""

import os
import random
import re
import shutil
import socket
import subprocess
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks.common import builds, print_table
from harness import BIN, dropins, run, wait_for
from harness.fullnode import JOB, FullNode
from harness.pmcd import Pmcd
from harness.pmu import HARDWARE, RAW

DAY, MINUTE = 1440, 60
# jobs.keep_ended, which is 5 minutes by default.
SAMPLES_OF_AN_ENDED_JOB = 5
CYCLES, INSTRUCTIONS = 0, 1
GPU_READINGS = "utilization", "sm_active", "tensor_active", "dram_active", "celsius", "power_watts"
JOBS = "sys/fs/cgroup/batch"


@dataclass(frozen=True)
class Shape:
    cpus: int
    gpus: int = 0
    jobs: int = 1

    def __str__(self) -> str:
        gpus = f", {self.gpus} GPUs" if self.gpus else ""
        return f"{self.cpus} CPUs{gpus}, {self.jobs} job{'s' * (self.jobs > 1)}"


SHAPES = Shape(16), Shape(128), Shape(128, gpus=8), Shape(128, jobs=32)


class Job:
    """Has all the files of cgroup v2 that the agent reads, and a task with Slurm's variables."""

    def __init__(self, node: FullNode, number: int, cpus: range) -> None:
        self.write, self.root, self.cpus = node.cpus.write, node.cpus.root, cpus
        self.cgroup, self.chance, self.used = "new-job", random.Random(number), [0, 0, 0, 0]
        variables = {"JOB_ID": number, "JOB_NAME": "relax-structure", "JOB_ACCOUNT": "chemistry"}
        variables |= {"JOB_PARTITION": "compute", "CLUSTER_NAME": "north", "JOB_NUM_NODES": 1}
        environment = "".join(f"SLURM_{name}={value}\0" for name, value in variables.items())
        self.write(f"proc/{number}/environ", environment)
        self.write(f"proc/{number}/status", "Name:\ta.out\nUid:\t65534\t0\t0\t0")
        self.write(f"{self.cgroup}/step_batch/user/task_0/cgroup.procs", number)
        for name in "cpuset.cpus", "cpuset.cpus.effective":
            self.write(f"{self.cgroup}/{name}", f"{cpus[0]}-{cpus[-1]}")
        for name in "memory.peak", "memory.max":
            self.write(f"{self.cgroup}/{name}", 8 << 30)
        self.write(f"{self.cgroup}/memory.events", "oom_kill 0")
        self.work()
        self.cgroup = f"{JOBS}/job_{number}"
        (self.root / "new-job").rename(self.root / self.cgroup)

    def work(self) -> None:
        self.used = [total + self.chance.randrange(MINUTE * 10**6) for total in self.used]
        resident = self.chance.randrange(1 << 20) << 12
        self.overwrite("cpu.stat", f"usage_usec {self.used[0]:016}")
        for name, total in zip(("cpu", "io", "memory"), self.used[1:], strict=True):
            self.overwrite(f"{name}.pressure", f"some total={total // 100:016}")
        self.overwrite("memory.stat", f"anon {resident:016}\nshmem 0")
        self.overwrite("memory.current", f"{2 * resident:016}")

    def overwrite(self, name: str, text: str) -> None:
        """Takes text of a fixed length. Replacing so many files would outlast a sample."""
        file = os.open(f"{self.root}/{self.cgroup}/{name}", os.O_WRONLY | os.O_CREAT, 0o644)
        os.write(file, text.encode())
        os.close(file)

    def end(self) -> None:
        shutil.rmtree((self.root / self.cgroup).rename(self.root / "ended-job"))


def use_own_groups(pmcd: Pmcd) -> None:
    run(pmcd.build / "hwperf", "setup", pmcd.dir / "setup/hwperf")
    groups = pmcd.dir / "var/config/pmlogconf/hwperf"
    shutil.rmtree(groups)
    shutil.copytree(pmcd.dir / "setup/hwperf/shipped/config/pmlogconf/hwperf", groups)


def record(
    pmcd: Pmcd, shape: Shape, samples: int, interval: float, churn: bool
) -> tuple[Path, int]:
    """Gives the archive and how many jobs ended. With `churn`, one does at each sample."""
    chance = random.Random(417)
    keep = f'keep_ended = "{SAMPLES_OF_AN_ENDED_JOB * interval}s"\n'
    node = FullNode(pmcd, shape.cpus, shape.gpus, keep)
    use_own_groups(pmcd)
    pmcd.halt()
    shutil.rmtree(node.cpus.root / JOBS / JOB)
    size = shape.cpus // shape.jobs
    first = int(JOB.removeprefix("job_"))
    jobs = deque(Job(node, first + n, range(n * size, (n + 1) * size)) for n in range(shape.jobs))
    kinds = (HARDWARE, CYCLES), (HARDWARE, INSTRUCTIONS), (RAW, -1)
    for cpu in range(shape.cpus):
        for kind, config in kinds:
            node.cpus.rule(kind, config, cpu)
    rules = node.cpus.kernel.rules[: node.cpus.kernel.rule_count]
    node.cpus.start(node.config)
    wait_for(lambda: len(pmcd.values("hwperf.job.cpu.cycles")) == shape.jobs, "the jobs' counts")
    ended = 0
    with dropins.default_logger(pmcd, interval) as archive:
        start = time.monotonic()
        for sample in range(samples):
            for rule in rules:
                rule.rate = chance.uniform(0.2e9, 3e9) * MINUTE / interval
            for gpu in range(shape.gpus):
                node.gpus.set(gpu, **{name: chance.uniform(20, 80) for name in GPU_READINGS})
            for job in jobs:
                job.work()
            if churn:
                (oldest := jobs.popleft()).end()
                jobs.append(Job(node, first + shape.jobs + ended, oldest.cpus))
                ended += 1
            time.sleep(max(0, start + (sample + 1) * interval - time.monotonic()))
    return archive, ended


def compressed(file: Path) -> int:
    """As pmlogger_daily does it."""
    return len(subprocess.check_output(["xz", "-0", "--block-size=10MiB", "-c", file]))


def redis_bytes(pmcd: Pmcd, archive: Path) -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])

    def used() -> int:
        info = run("redis-cli", "-h", "127.0.0.1", "-p", port, "info", "memory", check=False).stdout
        return int(match[1]) if (match := re.search(r"used_memory:(\d+)", info)) else 0

    command = ["redis-server", "--bind", "127.0.0.1", "--port", port, "--save", ""]
    with subprocess.Popen(command, cwd=pmcd.dir, stdout=subprocess.DEVNULL) as redis:
        try:
            before = wait_for(used, "Redis")
            pmcd.run("pmseries", "-h", "127.0.0.1", "-p", port, "--load", archive, timeout=900)
            return used() - before
        finally:
            redis.terminate()


@dataclass
class Day:
    """The sizes are in bytes."""

    values_a_sample: int
    raw: float
    packed: float
    in_redis: float | None


def measure(
    shape: Shape,
    build: Path = BIN,
    samples: int = DAY // 4,
    interval: float = 0.1,
    churn: bool = False,
) -> Day:
    """Redis has fixed costs, so it is measured only on a whole day's samples."""
    with Pmcd(build) as pmcd:
        archive, ended = record(pmcd, shape, samples, interval, churn)
        names = re.findall(r"(?m)^\t(hwperf\S+)", dropins.logger_config(pmcd).read_text())
        values = sum(map(len, pmcd.fetch(*names).values()))
        pmcd.halt()
        # On a busy machine pmlogger misses some samples. Only new jobs make the metadata grow.
        scale, meta_scale = DAY / dropins.samples_in(pmcd, archive), DAY / ended if ended else 1
        data, meta = archive.with_suffix(".0"), archive.with_suffix(".meta")
        fixed = first_metadata(pmcd, archive) if ended else (0, 0)
        raw = data.stat().st_size * scale + (meta.stat().st_size - fixed[0]) * meta_scale + fixed[0]
        packed = compressed(data) * scale + (compressed(meta) - fixed[1]) * meta_scale + fixed[1]
        has_redis = samples == DAY and shutil.which("redis-server")
        return Day(values, raw, packed, redis_bytes(pmcd, archive) * scale if has_redis else None)


def first_metadata(pmcd: Pmcd, archive: Path) -> tuple[int, int]:
    """The size of the metadata of an archive's first samples, before and after compression."""
    pmcd.run("pmlogextract", "-s", 3, archive, pmcd.dir / "first")
    return (pmcd.dir / "first.meta").stat().st_size, compressed(pmcd.dir / "first.meta")


def megabytes(*sizes: float | None) -> list[str]:
    return ["needs redis-server" if size is None else f"{size / 1e6:.1f}" for size in sizes]


def day_rows() -> Iterator[list[object]]:
    for shape in SHAPES:
        day = measure(shape, samples=DAY, interval=0.05)
        yield [shape, day.values_a_sample, *megabytes(day.raw, day.packed, day.in_redis)]


def churn_rows() -> Iterator[list[object]]:
    """The samples are far enough apart for the agent to have followed each job's start and end."""
    for shape in Shape(16, jobs=4), Shape(128, jobs=32):
        steady, busy = (measure(shape, BIN, 120, 0.4, churn) for churn in (False, True))
        added = busy.raw - steady.raw, busy.packed - steady.packed
        yield [shape, *(f"{size / DAY / 1e3:.1f}" for size in added), *megabytes(*added)]


def comparison_rows(other: Path) -> Iterator[list[object]]:
    for shape in SHAPES:
        before, now = measure(shape, other), measure(shape)
        row: list[object] = [shape]
        for was, size in (before.raw, now.raw), (before.packed, now.packed):
            row += [*megabytes(was, size), f"{size / was - 1:+.0%}"]
        yield row


def print_churn() -> None:
    columns = "Node", "kB a job", "Compressed kB a job", "MB a day", "Compressed MB a day"
    print_table("What it adds if a job ends and one starts each minute", columns, churn_rows())


def main() -> None:
    title = "A day of the default groups, sampled every 60 s"
    if other := builds().get("The other build"):
        sizes = "The other build, MB", "This build, MB", "Growth"
        columns = ["Node", *sizes, *(f"{size}, compressed" for size in sizes)]
        print_table(title, columns, comparison_rows(other))
        return
    print_table(
        title, ["Node", "Values a sample", "Archive MB", "Compressed MB", "Redis MB"], day_rows()
    )
    print_churn()


if __name__ == "__main__":
    main()
