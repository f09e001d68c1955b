"""A robot's flights, archived as examples/robot/pmlogger.conf has them logged."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from harness import REPO, archives
from harness.archives import SINGULAR, Instance, Sample
from harness.planted import GIB, MIDNIGHT

MEMORY = 16 * GIB
GPU, SUPPLY, SOC_RAIL, DETECTOR = (0, "gpu0"), (1, "VDD_IN"), (2, "VDD_SOC"), (1, "700.1 detector")


@dataclass(frozen=True)
class Second:
    """What the board does in one second."""

    volts: float = 12
    watts: float = 15
    celsius: float = 60
    throttle_state: int = 0
    gpu_load: float = 0.6
    gpu_hertz: float = 918e6
    cpu_loads: tuple[float, ...] = (0.9, 0.3, 0.2, 0.2)
    memory: float = 6 * GIB
    swap: float = 0
    mode: str = "25W"
    longest_kernel: float = 0.005


def troubled(age: int) -> Second:
    """For 66 s: it overheats from 21 to 50, its supply sags from 41 to 43, and it ends at 30 W."""
    now = Second(celsius=min(60 + 2 * age, 101), mode="25W" if age < 50 else "15W")
    if 20 < age <= 50:
        now = replace(now, throttle_state=6, gpu_hertz=306e6, gpu_load=0.95)
    if 40 < age <= 43:
        now = replace(now, volts=8.2)
    if age == 30:
        now = replace(now, longest_kernel=0.4)
    if age > 63:
        now = replace(now, watts=30, memory=15 * GIB, swap=GIB)
    return now


def intervals() -> dict[str, int]:
    """In seconds, by the names in the shipped config. What is logged once has a very long one."""
    groups = re.findall(
        r"on (?:once|every (\d+) seconds?) \{(.*?)\}",
        (REPO / "examples/robot/pmlogger.conf").read_text(),
        re.DOTALL,
    )
    return {
        name.removeprefix("hwperf."): int(seconds or 10**9)
        for seconds, names in groups
        for name in names.split()
    }


def samples(seconds: int, story: Callable[[int], Second], boot: str) -> Iterator[Sample]:
    """Every metric's values, for each second from 0."""
    total, idle = defaultdict[str, float](float), defaultdict[Instance, float](float)
    for age in range(seconds + 1):
        now = story(age)
        total["time"] += 1
        total["gpu"] += now.gpu_load
        total["joules"] += now.watts
        total["throttled"] += now.throttle_state > 0
        for cpu, load in enumerate(now.cpu_loads):
            idle[cpu, f"cpu{cpu}"] += 1 - load
        singular: dict[str, float | str] = {
            "boot": boot,
            "pid": 400,
            "uptime": (30 + age) * 1e6,
            "jetson.board.model": "NVIDIA Jetson Orin NX",
            "jetson.power.mode.name": now.mode,
            "jetson.power.total": now.watts * 1e3,
            "jetson.energy.total": total["joules"] * 1e3,
            "jetson.energy.total_enabled": total["time"] * 1e6,
            "jetson.throttle.time": total["throttled"] * 1e6,
            "jetson.throttle.enabled": total["time"] * 1e6,
            "mem.physmem": MEMORY / 1024,
            "mem.util.available": (MEMORY - now.memory) / 1024,
            "swap.used": now.swap,
        }
        yield {name: {SINGULAR: value} for name, value in singular.items()} | {
            "jetson.gpu.load": {GPU: now.gpu_load * 100},
            "jetson.gpu.frequency": {GPU: now.gpu_hertz},
            "jetson.gpu.busy_time": {GPU: total["gpu"] * 1e6},
            "jetson.gpu.enabled": {GPU: total["time"] * 1e6},
            "jetson.power.voltage": {SUPPLY: now.volts * 1e3, SOC_RAIL: 5000},
            "jetson.temperature": {(1, "gpu-thermal"): now.celsius, (2, "soc0-thermal"): 55},
            "jetson.throttle.state": {
                (1, "cpufreq-cpu0"): 0,
                (2, "devfreq-17000000.gpu"): now.throttle_state,
            },
            "jetson.fan.rpm": {(0, "fan0"): now.celsius * 50},
            "cuda.thread.kernel_time": {DETECTOR: total["gpu"] * 1e9},
            "cuda.thread.enabled": {DETECTOR: total["time"] * 1e9},
            "cuda.thread.longest_kernel": {DETECTOR: now.longest_kernel * 1e9},
            # A tenth of the idle time is spent waiting for the disk.
            "kernel.percpu.cpu.idle": {cpu: time * 900 for cpu, time in idle.items()},
            "kernel.percpu.cpu.wait.total": {cpu: time * 100 for cpu, time in idle.items()},
        }


def write(
    base: Path,
    seconds: int,
    story: Callable[[int], Second] = lambda age: Second(),
    start: float = MIDNIGHT,
    boot: str = "",
    without: Collection[str] = (),
    slow_groups_from: int = 0,
) -> Path:
    """One archive, of a boot of its own unless one is named. `without` are prefixes of names.

    pmlogger gives each group records of its own, so an archive need not begin with a slow group.
    """
    every = intervals()

    def is_due(name: str, age: int) -> bool:
        groups = (every[group] for group in every if f"{name}.".startswith(f"{group}."))
        is_its_turn = any((age - slow_groups_from) % step == 0 for step in groups)
        return is_its_turn and not name.startswith(tuple(without))

    logged = (
        (start + age, {name: values for name, values in sample.items() if is_due(name, age)})
        for age, sample in enumerate(samples(seconds, story, boot or base.name))
    )
    return archives.save(base, "robot", logged)
