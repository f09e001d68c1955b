"""Why a test was skipped. With HWPERF_STRICT set, only two causes excuse a skip."""

import os
import platform
import re
from pathlib import Path

OPT_IN, HARDWARE, NEEDLESS = "opt-in", "for this machine's hardware", "for want of something else"
VARIABLE = re.compile(r"HWPERF_(?:TEST_[A-Z_]+|DCGM_HEADERS)")


def hardware_reasons() -> dict[str, bool]:
    """What no installation can change: words of a skip's reason, and whether they are true here."""
    pmus = [path.name for path in Path("/sys/bus/event_source/devices").glob("*")]
    has_core_pmu = any(name.startswith(("cpu", "armv")) for name in pmus)
    mounted = {line.split()[2] for line in Path("/proc/mounts").read_text().splitlines()}
    has_gpu = Path("/dev/nvidiactl").exists() or Path("/etc/nv_tegra_release").exists()
    return {
        "no (core|hardware) PMU": not has_core_pmu,
        "has a core PMU": has_core_pmu,
        "no msr PMU": "msr" not in pmus,
        "needs (x86's instructions|a time stamp counter)": platform.machine() != "x86_64",
        "this machine('s GPU| has a driver)": has_gpu,
        "needs cgroup v1$": "cgroup" not in mounted,
        "that version of cgroups is not mounted": not {"cgroup", "cgroup2"} <= mounted,
    }


def cause(reason: str) -> str:
    # A test that was asked for, and skips all the same, lacks something else.
    if any(not os.environ.get(name) for name in VARIABLE.findall(reason)):
        return OPT_IN
    if any(is_true and re.search(words, reason) for words, is_true in hardware_reasons().items()):
        return HARDWARE
    return NEEDLESS
