"""The real agent on a machine that is not here: a sysfs tree, and qa/doubles/perf_shim.c.

    node = SimulatedNode(pmcd, "intel-spr-2s")
    node.set_rates({"ipc.cycles": 2e9, "ipc.instructions": 3e9})
    node.start()

or `steady_node(pmcd)`, which has the rates of STEADY.
"""

import ctypes
import mmap
from collections.abc import Mapping, Sequence
from typing import Any

from harness import REPO, compile_c
from harness.machine import Machine
from harness.pmcd import Pmcd

ANY = -1
HARDWARE, SOFTWARE, CACHE, RAW = 0, 1, 3, 4
RAPL_COUNTS_PER_JOULE = 2**32


def _integers(names: str) -> list[tuple[str, Any]]:
    return [(name, ctypes.c_int64) for name in names.split()]


class Rule(ctypes.Structure):
    _fields_ = [
        *_integers("type config cpu error cost gauge head_start fixed_only work_us"),
        ("rate", ctypes.c_double),
        ("step", ctypes.c_double),
    ]


class _Pmu(ctypes.Structure):
    _fields_ = _integers("counters core needs_slots")


class _Cpu(ctypes.Structure):
    _fields_ = _integers("offline generation pinned")


class _Control(ctypes.Structure):
    _fields_ = [
        *_integers("opens reads open_now on_now overbooked rule_count"),
        ("reads_of", ctypes.c_int64 * 256),
        ("rules", Rule * 512),
        ("pmus", _Pmu * 256),
        ("cpus", _Cpu * 4096),
    ]


class SimulatedNode(Machine):
    """`kernel` counts `opens` and `reads`, descriptors `open_now` and groups `on_now`.
    `overbooked` counts the groups that did not fit when they were enabled, for which Linux would
    have started its multiplexing timer.

    An event that no rule names counts a million a second.
    """

    def __init__(self, pmcd: Pmcd, name: str = "intel-spr-2s") -> None:
        super().__init__(pmcd.dir / "machine", name)
        self.pmcd = pmcd
        self.file = pmcd.dir / "perf_shim"
        self.file.write_bytes(bytes(ctypes.sizeof(_Control)))
        with self.file.open("r+b") as file:
            self.kernel = _Control.from_buffer(mmap.mmap(file.fileno(), 0))
        # Fixed counters included.
        self.set_core_counters(6 if name.startswith("amd") else 12)
        for pmu in self.pmus.iterdir():
            simulated = self.kernel.pmus[self.type_of(pmu.name)]
            simulated.needs_slots = (pmu / "events/slots").exists()
            if pmu.name.startswith(("uncore_", "amd_")) and "free_running" not in pmu.name:
                simulated.counters = 4

    def type_of(self, pmu: str) -> int:
        return int((self.pmus / pmu / "type").read_text())

    def set_core_counters(self, counters: int) -> None:
        hybrid = [self.type_of(pmu.name) for pmu in self.pmus.glob("cpu_*")]
        for kind in (HARDWARE, CACHE, RAW, *hybrid):
            self.kernel.pmus[kind].counters = counters
            self.kernel.pmus[kind].core = True

    def rule(self, kind: int, config: int = ANY, cpu: int = ANY, **fields: float) -> Rule:
        """For events opened from now on; the last rule that matches wins. Edit it at any time.

        `rate` is a second's count, or the level if `gauge`; `error` fails the open; `cost` is the
        counters taken; `head_start` is the first count; of the events that are `fixed_only`, a CPU
        counts one at a time. A reading adds `step`, if the reader has used `work_us` of CPU time
        since its last.
        """
        rule = Rule(kind, config, cpu, **{"cost": 1, "rate": 1e6, **fields})
        index = self.kernel.rule_count
        self.kernel.rules[index] = rule
        self.kernel.rule_count += 1
        stored: Rule = self.kernel.rules[index]
        return stored

    def set_rates(self, rates: Mapping[str, float], config: str = "") -> dict[str, list[Rule]]:
        """Raw counts a second of each counter of the events, named as `hwperf check` names them."""
        opens = {event["name"]: event["opens"] for event in self.check(config)["events"]}
        return {
            name: [self.rule(one["type"], one["config"], rate=rate) for one in opens[name]]
            for name, rate in rates.items()
        }

    def pin(self, counters: int, cpus: Sequence[int] | None = None) -> None:
        """Another program holds that many of each CPU's core counters."""
        for cpu in self.online() if cpus is None else cpus:
            self.kernel.cpus[cpu].pinned = counters

    def hotplug(self, cpu: int, online: bool) -> None:
        self.kernel.cpus[cpu].offline = not online
        self.kernel.cpus[cpu].generation += not online
        self.set_online({*self.online(), cpu} if online else {*self.online()} - {cpu})

    def environment(self) -> dict[str, str]:
        source = REPO / "qa/doubles/perf_shim.c"
        shim = compile_c(source, "-shared", "-fPIC", "-ldl", name="perf_shim.so")
        return {"LD_PRELOAD": str(shim), "HWPERF_PERF_SHIM": str(self.file)}

    def start(self, config: str = "", env: Mapping[str, str] | None = None) -> Pmcd:
        """Starts the pmcd. `env` goes to it and to the agent."""
        settings = " ".join(f"{name}={value}" for name, value in self.environment().items())
        self.pmcd.start(config, ["--sysroot", self.root], env, f"/usr/bin/env {settings}")
        self.pmcd.wait_for_state("perf", "ok", "degraded", "released", "failed", "absent", "off")
        return self.pmcd


# A second's worth, on each of 16 CPUs or 2 sockets.
STEADY = {
    "hwperf.cpu.cycles": 3e9,
    "hwperf.cpu.instructions": 4.5e9,
    "hwperf.cpu.ref_cycles": 2e9,
    "hwperf.cpu.flops": 10e9,
    "hwperf.uncore.memory.read": 64e9,
    "hwperf.uncore.memory.write": 32e9,
    "hwperf.uncore.memory.total": 96e9,
    "hwperf.uncore.energy.package": 200e6,
    "hwperf.uncore.energy.dram": 25e6,
}


def steady_node(pmcd: Pmcd) -> SimulatedNode:
    """A Sapphire Rapids node, not yet started, whose default presets grow as STEADY says."""
    node = SimulatedNode(pmcd)
    flops = {"scalar": 2e9, "2_wide": 0, "4_wide": 0, "8_wide": 1e9, "16_wide": 0}
    node.set_rates(
        {"ipc.cycles": 3e9, "ipc.instructions": 4.5e9, "ipc.ref_cycles": 2e9}
        | {f"flops.{width}": rate for width, rate in flops.items()}
        | {"memory.read": 5e8, "memory.write": 2.5e8}
        | {"energy.package": 200 * RAPL_COUNTS_PER_JOULE, "energy.dram": 25 * RAPL_COUNTS_PER_JOULE}
    )
    return node
