"""Compares what the agent serves with the `# expect` lines of a board tree."""

import math
import re
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path

from harness import tree
from harness.pmcd import Value

Readings = Mapping[str, Mapping[str, Value]]

# For each kind of line: the metric, its instance ("*" if the line names it) and the unit's size.
DIRECT = {
    "model": ("board.model", "", 1),
    "soc": ("board.soc", "", 1),
    "l4t": ("board.l4t", "", 1),
    "gpu.load_percent": ("gpu.load", "gpu0", 1),
    "gpu.powered": ("gpu.powered", "gpu0", 1),
    "gpu.freq_mhz": ("gpu.frequency", "gpu0", 10**6),
    "emc.freq_mhz": ("emc.frequency", "", 10**6),
    "emc.load_percent": ("emc.load", "", 1),
    "dla.utilization": ("dla.load", "*", 1),
    "engine.load_percent": ("engine.load", "*", 1),
    "power_mw": ("power.rail", "*", 1),
    "power_total_mw": ("power.total", "", 1),
    "temp_c": ("temperature", "*", 1),
    "throttle.state": ("throttle.state", "*", 1),
    "fan.pwm": ("fan.pwm", "fan0", 1),
    "fan.rpm": ("fan.rpm", "fan0", 1),
    "overcurrent_events": ("power.overcurrent", "*", 1),
    "proc.gpu_mem_kib": ("proc.memory", "*", 1),
}
# A tree lists all of these, so one more is as wrong as one less.
COMPLETE = {
    "power_mw": "power.rail",
    "temp_c": "temperature",
    "throttle.state": "throttle.state",
    "proc.gpu_mem_kib": "proc.memory",
}


def mismatches(board: Path, served: Readings, devices: Mapping[str, str]) -> list[str]:
    """`served` is by metric, less `hwperf.jetson.`; `devices` maps `device` labels to instances."""
    # As PCP does, know an instance by its first word.
    readings = {
        metric: {instance.split(" ")[0]: value for instance, value in values.items()}
        for metric, values in served.items()
    }
    remarks = tree.remarks(board, "expect")
    lines = [shlex.split(re.sub(r" \(.*", "", remark)) for remark in remarks]
    assert len(lines) > 20, f"{board} has lost its expectations"
    wrong = []
    for kind, *words in lines:
        words = [devices.get(word, word) for word in words]
        for found, expected in _comparisons(kind, words, readings):
            if not _agree(found, expected):
                wrong.append(f"{kind} {words}: got {found}")
    for kind, metric in COMPLETE.items():
        extra = set(readings.get(metric, {})) - {line[1] for line in lines if line[0] == kind}
        wrong += [f"{metric}: unexpected {instance}" for instance in sorted(extra)]
    return wrong


def _comparisons(
    kind: str, words: list[str], readings: Readings
) -> Iterator[tuple[Value | None, str]]:
    def values(metric: str) -> Mapping[str, Value]:
        return readings.get(metric, {})

    if kind in DIRECT:
        metric, instance, unit = DIRECT[kind]
        found = values(metric).get(words[0] if instance == "*" else instance)
        yield (found / unit if isinstance(found, int | float) else found), words[-1]
    elif kind in ("gpu.count", "dla.count"):
        yield len(values(kind.replace("count", "enabled"))), words[0]
    elif kind == "engine":
        powered = {**values("dla.powered"), **values("engine.powered")}
        yield powered.get(words[0]), {"active": "1", "suspended": "0"}[words[1]]
    elif kind == "gpu.channel_owner_pids":
        owners = [pid for pid, count in values("proc.channels").items() if count]
        yield " ".join(owners), " ".join(words)
    elif kind == "nvpmodel":
        yield values("power.mode.id").get(""), words[0]
        yield values("power.mode.name").get(""), words[1]
    else:
        raise ValueError(f"unknown kind of expectation: {kind}")


def _agree(found: Value | None, expected: str) -> bool:
    if found is None or expected == "none":
        return found is None and expected == "none"
    if isinstance(found, str):
        return found == expected
    return math.isclose(found, float(expected), rel_tol=1e-9)


def devices_in(labels: str) -> dict[str, str]:
    """The instance for each `device` label in the output of `pminfo -l`."""
    pairs = re.findall(r'inst \[\d+ or "(\w+)"\] labels .*"device":"([^"]+)"', labels)
    return {device: instance for instance, device in pairs}
