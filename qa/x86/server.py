"""What each emulated server counts, by the rates that registers.c plants, and a test of them."""

import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TypeVar

import harness
from harness.pmcd import Pmcd

CPUS = ("cpu0", "cpu1", "cpu2", "cpu3")
SOCKETS = ("socket0", "socket1")
INSTRUCTIONS, FLOPS, SCALAR_FLOPS = 3.75e9, 2.77e9, 30e6
LEVEL_1 = {"retiring": 0.4, "bad_speculation": 0.1, "frontend_bound": 0.2, "backend_bound": 0.3}
LEVEL_2 = {
    "heavy_operations": 26 / 255,
    "branch_mispredicts": 13 / 255,
    "fetch_latency": 26 / 255,
    "memory_bound": 51 / 255,
}
TIME_COUNTERS = {
    "ipc": "cpu.ipc_enabled",
    "flops": "cpu.flops_enabled",
    "cache": "cpu.cache.enabled",
    "branch": "cpu.branch.enabled",
    "topdown": "cpu.topdown.enabled",
    "memory": "uncore.memory.enabled",
    "energy": "uncore.energy.enabled",
}
# Intel's shares have eight bits, which makes 10% into 10.2%.
TOLERANCE = 0.03
# Under emulation, swapping groups takes a few percent of the time.
MULTIPLEXED_TOLERANCE = 0.1

# Values by metric, less its `hwperf.`, and by instance.
Counts = dict[str, dict[str, float]]
T = TypeVar("T")


@dataclass(frozen=True)
class Server:
    is_amd: bool
    # The general counters of a CPU that the watchdog leaves.
    counters: int
    # Top-down's slots in a cycle, or 0 where they cannot be counted.
    width: int
    # How many levels of top-down take no general counter.
    free_levels: int = 0
    # Intel's uncore is not modelled, nor Granite Rapids' energy.
    memory: tuple[str, ...] = ()
    energy: tuple[str, ...] = ("package", "dram")

    def defaults(self) -> list[str]:
        return ["ipc", "flops", "memory", "energy"] + ["topdown"] * bool(self.free_levels)

    def shares(self) -> dict[str, float]:
        return (LEVEL_1 if self.width else {}) | (LEVEL_2 if self.free_levels == 2 else {})

    def rates(self, preset: str) -> Mapping[str, float]:
        """A second's worth of each metric that the preset has here."""
        slots = 2.5e9 * self.width
        shares = self.shares() | ({"slots": 1} if self.width else {})
        has_scalar = not self.is_amd and self.counters > 4
        traffic = {"total": 15.36e9}
        if "read" in self.memory:
            traffic = {"read": 15.36e9, "write": 7.68e9, "total": 23.04e9}
        microwatts = {"package": 200e6, "dram": 25e6}
        return {
            "ipc": {"cpu.cycles": 2.5e9, "cpu.instructions": INSTRUCTIONS, "cpu.ref_cycles": 2e9},
            "flops": {"cpu.flops": FLOPS}
            | ({"cpu.scalar_flops": SCALAR_FLOPS} if has_scalar else {}),
            "cache": {
                "cpu.cache.references": 40e6,
                "cpu.cache.misses": 10e6,
                "cpu.cache.l1d_misses": 90e6,
            },
            "branch": {"cpu.branch.instructions": 500e6, "cpu.branch.misses": 5e6},
            "topdown": {f"cpu.topdown.{name}": share * slots for name, share in shares.items()},
            "memory": {f"uncore.memory.{name}": traffic[name] for name in self.memory},
            "energy": {f"uncore.energy.{name}": microwatts[name] for name in self.energy},
        }[preset]


def _zen(width: int, *memory: str) -> Server:
    return Server(True, 5, width, memory=memory, energy=("package",))


SERVERS = {
    "skylake": Server(False, 4, 0),
    "cascade": Server(False, 4, 0),
    "cascade-nosmt": Server(False, 8, 4),
    "icelake": Server(False, 8, 5, free_levels=1),
    "sapphire": Server(False, 8, 6, free_levels=2),
    "granite": Server(False, 8, 6, free_levels=2, energy=()),
    "zen2": _zen(0, "total"),
    "zen3": _zen(0, "total"),
    "zen4": _zen(6, "read", "write", "total"),
    "zen5": _zen(8, "read", "write", "total"),
}


def wait_for(condition: Callable[[], T | None], what: str) -> T:
    """Looks seldom, since each look is a program that has to be emulated."""

    def look() -> T | None:
        if not (result := condition()):
            time.sleep(0.4)
        return result

    return harness.wait_for(look, what)


def fetch(pmcd: Pmcd, *names: str) -> Counts:
    fetched = pmcd.fetch(*(f"hwperf.{name}" for name in names or ("cpu", "uncore")))
    return {
        name.removeprefix("hwperf."): {where: float(value) for where, value in values.items()}
        for name, values in fetched.items()
        if values
    }


def growth(before: Counts, after: Counts) -> Counts:
    return {
        name: {at: value - before[name][at] for at, value in values.items() if at in before[name]}
        for name, values in after.items()
        if name in before
    }


def expect_rates(
    pmcd: Pmcd, server: Server, presets: Iterable[str], tolerance: float = TOLERANCE
) -> Counts:
    """Waits until just these presets' counters have values, and have grown at the planted rates.
    Gives that growth.

    The emulator may be paused between the kernel's readings of a count and of its time. That error
    shrinks as the interval grows, and an error of the agent's does not.
    """
    expected = {
        name: (TIME_COUNTERS[preset], rate)
        for preset in presets
        for name, rate in server.rates(preset).items()
    }
    faults: list[str] = []

    def whole() -> Counts | None:
        counts = fetch(pmcd)
        found = {n: tuple(of) for n, of in counts.items() if not n.endswith(("enabled", "running"))}
        wanted = {name: CPUS if name.startswith("cpu.") else SOCKETS for name in expected}
        faults[:] = [
            f"{n}: {found.get(n)}" for n in found | wanted if found.get(n) != wanted.get(n)
        ]
        return None if faults else counts

    def true_growth() -> Counts | None:
        grown = growth(before, whole() or {})
        for name, (clock, truth) in expected.items():
            for at, count in grown.get(name, {}).items():
                rate = count / max(grown[clock][at], 1) * 1e9
                if abs(rate / truth - 1) > tolerance:
                    faults.append(f"{name} of {at}: {rate:.4g} a second, not {truth:.4g}")
        return None if faults else grown

    try:
        before = wait_for(whole, "values")
        return wait_for(true_growth, "the planted rates")
    except TimeoutError as error:
        raise AssertionError(f"{error}: {faults}\n{pmcd.values('hwperf.source.reason')}") from None


def coverage(grown: Counts) -> float:
    """The least share of the time for which a CPU's events had counters."""
    return min(grown["cpu.running"][cpu] / grown["cpu.enabled"][cpu] for cpu in CPUS)
