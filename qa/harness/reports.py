"""Runs `hwperf report`, and holds the cluster that its tests and its picture are made of."""

import json
import math
import os
import subprocess
from pathlib import Path
from typing import Any

from harness import TOOL, planted, run
from harness.planted import GIB, HOUR, MINUTE, Fault, Job, Load

# So that neither this machine's thresholds nor its time zone show.
ENV = {**os.environ, "TZ": "UTC", "PCP_SYSCONF_DIR": "/nonexistent"}
HOSTILE = '<img src=x onerror="document.title=1">\x1b[2J'


def report(*args: object, **options: Any) -> subprocess.CompletedProcess[str]:
    return run(TOOL, "report", *args, **{"env": ENV, **options})


def report_json(*args: object) -> Any:
    return json.loads(report("--json", *args).stdout)


def training(node: str, age: int) -> Load:
    """It loads its data, and then trains, with a checkpoint every 25 minutes."""
    phase = sum(node.encode())
    if age < 5 * MINUTE or age % (25 * MINUTE) < 2 * MINUTE:
        busy, cpu = 0.15, 0.8
    else:
        busy, cpu = (
            0.9 + 0.04 * math.sin(age / 300 + phase),
            0.3 + 0.05 * math.sin(age / 400 + phase),
        )
    gpus = [busy * (1 - 0.03 * gpu) for gpu in range(4)]
    if node == "dgx3":
        gpus[2] = 0
    memory = (20 + 30 * min(age / HOUR, 1) + phase % 4) * GIB
    return Load(cpu, 2e9, 1.1 + phase % 4 / 10, memory, gpus, math.sin(age / 900 + phase))


def always(load: Load) -> Any:
    return lambda node, age: load


def jobs() -> dict[str, Job]:
    """By the finding that each is to have, or by why it is to have none."""
    start, end = -HOUR + 20, HOUR + 35
    stall = Load(flops_a_core=1e6)

    def job(number: int, nodes: str, load: Any = None, **more: Any) -> Job:
        times = {"start": start, "end": end}
        return Job(str(number), nodes.split(), load=load or always(Load()), **{**times, **more})

    return {
        "healthy": job(100, "node1 node2"),
        "healthy_locked_and_restarted": job(101, "node3 node10"),
        "healthy_gpus": job(102, "dgx1", always(Load(cpu=0.1)), gpus=(0, 1), user="lin"),
        "healthy_writes_results": job(103, "node4", lambda _, age: stall if age > 6600 else Load()),
        "healthy_short": job(104, "node1", always(Load(cpu=0.01)), start=end + 30, end=end + 45),
        "healthy_on_shared_cpus": job(
            106, "node2", always(Load(cpu=0.1)), shares_cpus=True, user="kim"
        ),
        "gpu_unused": job(200, "dgx1", always(Load(gpus=(0, 0, 0.9, 0))), gpus=(2, 3), user="bob"),
        "gpu_low": job(
            201, "dgx2", always(Load(cpu=0.5, gpus=(0.15,) * 4)), gpus=(0, 1), user="bob"
        ),
        "cpu_serial": job(202, "node4", always(Load(cpu=1 / 16)), user="bob"),
        "cpu_idle": job(203, "node5", always(Load(cpu=0.4)), user="lin"),
        "imbalance": job(
            204,
            "node1 node2 node3",
            lambda node, _: Load(flops_a_core=4e9, ipc=0.8) if node == "node2" else Load(),
        ),
        "collapse": job(205, "node4 node5", lambda _, age: stall if age > HOUR else Load()),
        "memory_unused": job(206, "node1", always(Load(memory=4 * GIB)), user=HOSTILE),
        "gpu_throttled": job(300, "dgx2", gpus=(2,)),
        "gpu_xid": job(301, "dgx2", gpus=(3,)),
        "gpu_ecc": job(302, "dgx7", gpus=(0,)),
        "gpu_lost": job(303, "dgx7", gpus=(1,)),
        "training": job(4711, "dgx3 dgx4 dgx5 dgx6", training, gpus=range(4), cpus=32),
        "first_run": job(
            400, "node10", start=start, end=start + 10 * MINUTE, facts={"restarts": 0}
        ),
        "second_run": job(
            400,
            "node10",
            start=start + 10 * MINUTE + 10,
            end=start + HOUR // 2,
            facts={"restarts": 1},
        ),
    }


FAULTS = [
    Fault("lock", "node3", -40 * MINUTE + 10, -10 * MINUTE + 10),
    Fault("restart", "node10", 20 * MINUTE + 25),
    Fault("lock", "dgx1", -30 * MINUTE, 30 * MINUTE),
    Fault("hot", "dgx2", 0, 40 * MINUTE, gpu=2),
    # After the job's last sample.
    Fault("xid", "dgx2", HOUR + 25, gpu=3),
    Fault("ecc", "dgx7", 10 * MINUTE),
    Fault("lost", "dgx7", 50 * MINUTE, 2 * HOUR, gpu=1),
    Fault("lock", "dgx4", -22 * MINUTE, -10 * MINUTE),
    Fault("hot", "dgx5", 20 * MINUTE, 45 * MINUTE, gpu=1),
]


def write_cluster(directory: Path) -> dict[str, Job]:
    """Two hours around a midnight. Yesterday's archives are packed as pmlogger_daily packs them."""
    every = jobs()
    planted.write(
        directory, list(every.values()), FAULTS, (-HOUR - 10 * MINUTE, HOUR + 10 * MINUTE)
    )
    yesterday = [file for file in directory.glob("*/20260301.*") if file.suffix != ".index"]
    run("xz", "-0", "--block-size=50KiB", *yesterday)
    return every
