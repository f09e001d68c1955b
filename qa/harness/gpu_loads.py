"""Work that varies in time on a simulated GPU, which then behaves as an H100 was seen to.

    idle(world, 0)                                    # before the agent starts
    load = start(world, 0, period=1, busy=0.5, seconds=8, phase=0.3, pid=pid)
    load.wait()
    ... load.busy_seconds() is the truth

Utilisation is that of the last 200 ms window, and each window names one process. The profiling
READINGS become the values while a kernel runs, and PCIe's those while a copy does.
"""

import time
from dataclasses import dataclass

from harness.gpu import MIB, READINGS, World, now

SECOND, WINDOW = 1_000_000, 200_000
KERNELS, COPIES = 1, 2


@dataclass
class Load:
    """Busy at the start of each period. The times are microseconds, as `now` gives them."""

    pid: int
    kind: int
    start: int
    end: int
    period: int
    busy: int

    def busy_seconds(self, until: int | None = None) -> float:
        """What it has truly done by then, or in all."""
        end = self.end if until is None else max(self.start, min(until, self.end))
        periods, rest = divmod(end - self.start, self.period)
        return (periods * self.busy + min(rest, self.busy)) / SECOND

    def wait(self) -> None:
        """Waits until it has ended, and the driver has closed its last window."""
        time.sleep(max(0, self.end + WINDOW + 2000 - now()) / SECOND)

    def overlaps(self, other: "Load") -> bool:
        return any(
            other.busy_seconds(min(burst + self.busy, self.end)) > other.busy_seconds(burst)
            for burst in range(self.start, min(self.end, other.end), self.period)
        )


def idle(
    world: World, gpu: int, watts: float = 100, busy_watts: float = 400, throttled: float = 0
) -> None:
    """Makes a GPU follow loads, of which it has none yet, in place of its fixed readings.

    Energy and power follow them too, and it is at its power cap for `throttled` of its busy time.
    """
    world.keys[f"timed.{gpu}"] = 1
    world.set(gpu, gr_engine_active=100, sm_active=100)
    extra, energy = busy_watts - watts, READINGS["energy_joules"][4]
    world.formula(gpu, "power_watts", "{}%{}", watts, extra)
    world.formula(gpu, "energy_joules", f"{{}}+{{}}@{now()}*{{}}", energy, watts, extra)
    capped = READINGS["power_throttle_seconds"][4]
    world.formula(gpu, "power_throttle_seconds", "{}*{}", capped, throttled)


def set_clock(world: World, gpu: int, ahead: float | None = 0, drift: float = 0) -> None:
    """Sets a GPU's timer so many seconds ahead of the wall clock, or for None to count from boot.

    It gains `drift` seconds in each second.
    """
    offset = 0 if ahead is None else time.time_ns() // 1000 - now() + round(ahead * SECOND)
    world.script({f"clock.{gpu}": f"{offset} {round(drift * SECOND)} {now()}"})


def step_clock(world: World, gpu: int, seconds: float, at: int) -> None:
    world.script({f"clock.{gpu}.step": f"{round(seconds * SECOND)} {at}"})


def start(
    world: World,
    gpu: int,
    period: float = 1,
    busy: float = 1,
    seconds: float = 3600,
    *,
    phase: float = 0,
    at: int | None = None,
    pid: int = 0,
    copies: bool = False,
    listed: bool = True,
    exits: bool = False,
) -> Load:
    """Adds a load that is busy for `busy` seconds of each `period`.

    It begins `phase` seconds after `at`, which may be past, or else after the start of the GPU's
    next window. Its process is listed from now on, and if it `exits` until the load's end. One
    that is not `listed` shows only in the samples, as one in another PID namespace does.
    """
    if f"timed.{gpu}" not in world.keys:
        idle(world, gpu)
    if not 0 < busy <= period:
        raise ValueError(f"a load cannot be busy for {busy} s of each {period} s")
    first = (next_window(world, gpu) if at is None else at) + round(phase * SECOND)
    times = first, first + round(seconds * SECOND), round(period * SECOND), round(busy * SECOND)
    load = Load(pid, COPIES if copies else KERNELS, *times)
    if any(load.overlaps(Load(*map(int, other))) for other in _rows(world, f"load.{gpu}")):
        raise ValueError("the loads of one GPU must not overlap: give this one another phase")
    world.append(f"load.{gpu}", " ".join(map(str, (load.pid, load.kind, *times))))
    processes = f"nvml.{gpu}.process"
    if pid and listed and all(row[0] != str(pid) for row in _rows(world, processes)):
        world.append(processes, f"{pid} {1024 * MIB} -1 0 0 0 0 {load.end if exits else ''}")
    world.save()
    return load


def next_window(world: World, gpu: int) -> int:
    """When a window starts, late enough that the script is saved by then."""
    soon = now() + 50_000
    return soon + (int(str(world.keys[f"window.{gpu}"])) - soon) % WINDOW


def _rows(world: World, prefix: str) -> list[list[str]]:
    return [str(row).split() for key, row in world.keys.items() if key.startswith(f"{prefix}.")]
