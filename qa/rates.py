"""Writes the derived metrics and the dstat plugins in config/. qa/generate runs it.

The rates are those of src/cli/sample/rates.tsv, so that `hwperf sample` shows the same ones.
PCP has no macros, and one derived metric cannot use another, so each definition repeats the
conditions under which it is true. They are stated here once.

Replay interpolates a count across a gap in one straight line, but its time counter sample by
sample. Their quotient is therefore true only if neither end of the interval lies in a gap.

Avoid novalue(), which does not parse before PCP 6.2.2, and scalar(), which crashes PCP 6.0's
clients when its operand has no values. Before PCP 6.2.2, an operand that an earlier release
lacked makes a rate fail on that release's archives, whatever defined() says. So only the file in
config/derived-6.2.2 has such operands.
"""

import re
from dataclasses import dataclass, replace
from pathlib import Path

REPO = Path(__file__).resolve().parents[1]
CONFIG = REPO / "config"
NOTICE = "# Written by qa/rates.py, which explains the conditions. See also docs/watching.md."


def agree(one: str, other: str) -> str:
    """That two counters are equal at both ends of the interval."""
    return f"hwperf.{one} == hwperf.{other} && delta(hwperf.{one}) == delta(hwperf.{other})"


def only_if(value: str, condition: str) -> str:
    """NaN otherwise."""
    return f"{value} * (1 + 0 * (1 / ({condition})))"


NOT_LOCKED = agree("lock.cpu.time", "lock.cpu.ended_time")
KEPT_ENERGY = "rate(hwperf.lock.cpu.time) > 0.9 && rate(hwperf.uncore.energy.enabled) > 0.5"
# A requeued job's counters start again under the same instance, as does its age.
SAME_RUN = "rate(hwperf.job.age) > 0.97 && rate(hwperf.job.age) < 2"

# By count. The divisor goes on while any preset is counted, and these only while the count does.
PRESET_TIMES = {
    "cpu.cycles": "cpu.ipc_enabled",
    "cpu.instructions": "cpu.ipc_enabled",
    "cpu.flops": "cpu.flops_enabled",
    "job.cpu.flops": "job.cpu.flops_enabled",
} | {f"uncore.memory.{part}": "uncore.memory.enabled" for part in ("read", "write", "total")}


@dataclass
class Rate:
    """A row of the table."""

    name: str
    count: str
    divisor: str
    factor: str
    cancels: str
    unit: str
    gap: str
    help: str

    def __post_init__(self) -> None:
        self.divisor, _, devices = self.divisor.partition("/")
        # The gauges whose difference is the number of devices that the divisor is summed over.
        self.devices = [f"hwperf.{name}" for name in devices.split("-") if name]

    def value(self) -> str:
        if not self.divisor:
            return f"{self.factor} * rate(hwperf.{self.count})"
        factor = f'mkconst({self.factor}, units="{self.cancels}")' if self.cancels else self.factor
        scale = "" if factor == "1" else f" * {factor}"
        if self.devices:
            scale = f" * ({' - '.join(self.devices)}){scale}"
        return f"delta(hwperf.{self.count}) / delta(hwperf.{self.divisor}){scale}"

    def is_valid(self) -> str:
        # Counters fall when the agent restarts, and PCP makes 0 of 0 / 0.
        rose = f"{self.divisor}) > 0" if self.divisor else f"{self.count}) >= 0"
        profiling = self.divisor.removesuffix(".enabled")
        no_gap = {
            "": "",
            "lock": NOT_LOCKED,
            "energy": f"(({NOT_LOCKED}) || ({KEPT_ENERGY}))",
            # Profiling resumes some time after the lock ends, so the lock's times would not do.
            "profiling": agree(f"{profiling}.enabled", f"{profiling}.covered"),
        }[self.gap]
        same_run = SAME_RUN if self.name.startswith("job.") else ""
        steady = [" > ".join(self.devices), *(f"delta({name}) == 0" for name in self.devices)]
        return " && ".join(filter(None, [f"delta(hwperf.{rose}", no_gap, same_run, *steady]))

    def formula(self, checks_preset: bool) -> str:
        plain = only_if(self.value(), self.is_valid())
        own_time = PRESET_TIMES.get(self.count)
        if not (checks_preset and own_time and self.divisor.endswith(".enabled")):
            return plain
        keeps_pace = f"delta(hwperf.{own_time}) > 0.98 * delta(hwperf.{self.divisor})"
        checked = only_if(self.value(), f"{self.is_valid()} && {keeps_pace}")
        return f"(defined(hwperf.{own_time}) ? {checked} : {plain})"

    def or_negative(self) -> str:
        """dstat cannot print NaN, but makes a dash of a negative number or total."""
        # PCP pairs a condition's instances with the value's by position: they must be the same.
        condition = f"delta(hwperf.{self.count}) >= 0 && {self.is_valid()}"
        formula = f"{condition} ? {self.value()} : mkconst(1000000.0, semantics=instant) * -1"
        return re.sub(r" (&&|\|\||\?|:) ", r" \1\n    ", formula)


LINES = (REPO / "src/cli/sample/rates.tsv").read_text().splitlines()
RATES = {row[0]: Rate(*row) for row in (line.split("\t") for line in LINES if line[0] != "#")}


def derived(checks_presets: bool) -> str:
    """The names are not under hwperf, or logging that subtree would archive them as gauges."""
    text = f"# Rates that stay true across a lock, live and in a replayed archive.\n{NOTICE}\n"
    for name, rate in sorted(RATES.items()):
        formula = rate.formula(checks_presets)
        # PCP 7 complains of a missing operand, unless it is guarded.
        operands = dict.fromkeys(re.findall(r"hwperf[\w.]+", rate.formula(checks_preset=False)))
        guard = " && ".join(f"defined({operand})" for operand in operands)
        text += (
            f"\nhwrate.{name} = {guard} ? {formula} : mkconst(0.0, semantics=instant) * (1 / 0)\n"
        )
        text += f"hwrate.{name}(oneline) = {rate.help}\n"
    return text


def dstat() -> str:
    each, total = "label = %I\ngrouptype = 1", "label = all cpus\ngrouptype = 2"
    # A column is a label, and a rate's name or a formula.
    plugins = {
        "cpu": (total, {"Gcyc/s": "cpu.ghz", "Gins/s": "cpu.gips"}),
        "flops": ("label = flops\ngrouptype = 2", {"GFLOPS": "cpu.gflops"}),
        "ipc": (each, {"ipc": "cpu.ipc"}),
        "socket": (each, {"GB/s": "uncore.gbytes.total", "pkg W": "uncore.watts.package"}),
        "gpu": (
            each,
            {
                "busy%": "hwperf.gpu.utilization",
                "sm%": "gpu.sm_active",
                "W": "hwperf.gpu.power / 1000",
                "C": "hwperf.gpu.temperature",
            },
        ),
        "jetson": (
            "label = jetson",
            {
                "gpu%": "hwperf.jetson.gpu.load",
                "emc%": "hwperf.jetson.emc.load",
                "W": "hwperf.jetson.power.total / 1000",
            },
        ),
        "job": (each, {"ipc": "job.ipc", "GFLOPS": "job.gflops", "gpu%": "job.gpu.utilization"}),
        "lock": (each, {"lock%": "lock"}),
    }
    text = f"# Plugins for pcp-dstat(1): pcp dstat --hwperf-cpu --hwperf-socket\n{NOTICE}\n"
    rates = RATES | {"lock": replace(RATES["lock.cpu"], count="lock.time")}
    for name, (heading, columns) in plugins.items():
        width = max(5, *map(len, columns))
        text += f"\n[hwperf-{name}]\n{heading}\nwidth = {width}\nprinttype = f\ncolorstep = 34\n"
        for number, (label, source) in enumerate(columns.items(), 1):
            formula = rates[source].or_negative() if source in rates else source
            text += f"column{number} = {formula}\ncolumn{number}.label = {label}\n"
    return text


FILES = {
    CONFIG / "derived/hwperf.conf": derived(checks_presets=False),
    CONFIG / "derived-6.2.2/hwperf.conf": derived(checks_presets=True),
    CONFIG / "dstat/hwperf": dstat(),
}

if __name__ == "__main__":
    for file, content in FILES.items():
        file.write_text(content)
