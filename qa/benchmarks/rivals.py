"""Starts hwperf, PCP's C perfevent agent or the floor, each counting the same software events."""

import os
import re
import statistics
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from harness import REPO, compile_c, kernel, run, wait_for
from harness.pmcd import Pmcd

CPUS = os.cpu_count() or 1
HERE = REPO / "qa/benchmarks"
HWPERF, C_AGENT, FLOOR = "hwperf", "pmdaperfevent", "floor"


@dataclass
class Rival:
    pmcd: Pmcd
    pid: int
    metrics: list[str]
    lockfile: Path


def hwperf_config(events: int) -> str:
    entries = "".join(f'e{number} = "context-switches"\n' for number in range(events))
    return f'[perf]\npresets = []\nmin_interval = "0s"\n[perf.events]\n{entries}'


def spelling(number: int) -> str:
    """The C agent makes a metric of each spelling of an event, which gives it many."""
    bits = iter(f"{number:015b}")
    return re.sub(
        "[A-Z]", lambda m: m[0].lower() if next(bits) == "1" else m[0], "CONTEXT-SWITCHES"
    )


@contextmanager
def rival(name: str, counters: int) -> Iterator[Rival]:
    events = range(max(1, counters // CPUS))
    with Pmcd() as pmcd:
        lockfile = pmcd.lockfile
        if name == HWPERF:
            metrics = [f"hwperf.event.e{number}.value" for number in events]
        elif name == FLOOR:
            program = compile_c(HERE / "floor.c", "-lpcp_pmda", "-lpcp")
            add_agent(pmcd, "floor", 418, f"{program} {len(events)}")
            metrics = [f"floor.e{number}" for number in events]
        else:
            lockfile = pmcd.dir / "pmdas/perfevent/perflock"
            lockfile.parent.mkdir(parents=True)
            names = [f"perf::{spelling(number)}" for number in events]
            lockfile.with_name("perfevent.conf").write_text("\n".join(["[perf]", *names, ""]))
            installed = run("sh", "-c", '. /etc/pcp.env; printf %s "$PCP_PMDAS_DIR"').stdout
            add_agent(pmcd, "perfevent", 127, f"{installed}/perfevent/{C_AGENT} -d 127")
            metrics = [f"perfevent.hwcounters.{re.sub('[:-]', '_', n)}.value" for n in names]
        pmcd.start(hwperf_config(len(events) if name == HWPERF else 0))
        assert pmcd.process
        program_name = "pmdahwperf" if name == HWPERF else name
        pid = int(run("pgrep", "-x", "-P", pmcd.process.pid, program_name).stdout)
        wait_for(lambda: kernel.counting(pid), f"{name} to count")
        yield Rival(pmcd, pid, metrics, lockfile)


def add_agent(pmcd: Pmcd, name: str, domain: int, command: str) -> None:
    (pmcd.dir / "extra.conf").write_text(f"{name} {domain} pipe binary {command}\n")
    (pmcd.dir / "extra.pmns").write_text(f"    {name} {domain}:*:*\n")


def percentile_99(samples: Sequence[float]) -> float:
    return statistics.quantiles(samples, n=100, method="inclusive")[98]


def stolen_seconds() -> float:
    """Time for which a virtual machine's CPUs were ready but not run, which spoils latencies."""
    return int(Path("/proc/stat").read_text().split()[8]) / os.sysconf("SC_CLK_TCK")


def print_table(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n{title}\n\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    start, stolen = time.monotonic(), stolen_seconds()
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
    if stolen := stolen_seconds() - stolen:
        share = stolen / CPUS / (time.monotonic() - start)
        print(f"\nThe hypervisor withheld {share:.1%} of the CPUs.")
