"""What a reload that changes 1,500 events does to a lock and to a fetch.

A reload lasts from the agent's read of the config, seen by inotify, to its last open or close of
an event, seen by qa/doubles/stamp_perf.c. Each trial starts at a random point of one, and counts
only if the reload was still under way when a quiet trial would have ended.
"""

import ctypes
import mmap
import os
import random
import resource
import select
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median, quantiles

from benchmarks.common import CPUS, builds, client_command, print_table, time_lock_command
from harness import REPO, compile_c, kernel, wait_for
from harness.pmcd import Pmcd

CHANGED, UNCHANGED = 1500, 8
COUNTERS = (CHANGED + UNCHANGED) * CPUS
# A 0.2 agent, measured with --against, keeps a removed event open while that leads a group.
SPARE = 8
TRIALS = int(os.environ.get("HWPERF_BENCH_TRIALS", 30))
# These never occur, so that 1,500 of them do not slow the programs that are timed.
EVENTS = "alignment-faults", "emulation-faults"
UNCHANGED_METRICS = [f"hwperf.event.kept{number}.value" for number in range(UNCHANGED)]
CHANGED_METRICS = [f"hwperf.event.e{number}.value" for number in range(CHANGED)]
IN_ACCESS = 1
LOCK = "`hwperf lock -- true`"

# Does what is timed, and gives its start and end in monotonic nanoseconds.
Probe = Callable[[], tuple[int, int]]


class Stamps(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_int64)
        for name in ("opens", "closes", "first_change", "last_change", "last_start")
    ]


@dataclass
class Trial:
    ms: float
    # From the probe's end until the last event starts.
    resume_ms: float
    while_changing: bool = False


def config(event: str) -> str:
    kept = "".join(f'kept{number} = "cpu-migrations"\n' for number in range(UNCHANGED))
    changed = "".join(f'e{number} = "{event}"\n' for number in range(CHANGED))
    return f'[perf]\npresets = []\nmin_interval = "0s"\n[perf.events]\n{kept}{changed}'


class ReloadingAgent:
    def __init__(self, pmcd: Pmcd) -> None:
        source, file = REPO / "qa/doubles/stamp_perf.c", pmcd.dir / "stamps"
        shim = compile_c(source, "-shared", "-fPIC", "-ldl", name="stamp_perf.so")
        file.write_bytes(bytes(ctypes.sizeof(Stamps)))
        with file.open("r+b") as opened:
            self.stamps = Stamps.from_buffer(mmap.mmap(opened.fileno(), 0))
        launcher = f"/usr/bin/env STAMP_PERF={file} LD_PRELOAD={shim}"
        self.pmcd = pmcd.start(config(EVENTS[0]), launcher=launcher)
        self.pid = pmcd.agent_pid()
        self.reloads = 0
        self.settle(0)

    def settle(self, opens_before: int) -> None:
        """Waits for a reload's end without asking the agent anything."""
        stamps = self.stamps
        wait_for(
            lambda: (
                stamps.opens - opens_before >= (CHANGED - SPARE) * CPUS
                and 0 <= stamps.opens - stamps.closes - COUNTERS <= SPARE * CPUS
                and time.monotonic_ns() - max(stamps.last_change, stamps.last_start) > 100e6
            ),
            "the reload to end",
        )
        self.wait_until_counting()

    def wait_until_counting(self) -> None:
        def all_count() -> bool:
            still_open = int(self.stamps.opens - self.stamps.closes)
            return kernel.counting(self.pid, 0.001) == still_open >= COUNTERS

        wait_for(all_count, "every event to count")

    @contextmanager
    def reload(self) -> Iterator[int]:
        """Starts the block when the agent reads the new config, and gives that time."""
        self.reloads += 1
        self.stamps.first_change, opens = 0, self.stamps.opens
        draft = self.pmcd.dir / "next.toml"
        draft.write_text(config(EVENTS[self.reloads % 2]))
        with open(kernel.libc.inotify_init1(os.O_CLOEXEC), "rb", buffering=0) as inotify:
            assert kernel.libc.inotify_add_watch(inotify.fileno(), bytes(draft), IN_ACCESS) > 0
            draft.replace(self.pmcd.config)
            assert select.select([inotify], [], [], 30)[0], "the agent did not read the config"
            yield time.monotonic_ns()
            self.settle(opens)

    def reload_ms(self) -> float:
        with self.reload() as began:
            pass
        return float(self.stamps.last_change - began) / 1e6

    def first_after_reload_ms(self, probe: Probe) -> float:
        self.reload_ms()
        start, end = probe()
        return (end - start) / 1e6

    def quiet_trial(self, probe: Probe) -> Trial:
        changes = self.stamps.opens + self.stamps.closes
        # The first request after a reload may pay for it.
        self.pmcd.fetch("hwperf.version")
        time.sleep(0.1)
        start, end = probe()
        time.sleep(0.05)
        self.wait_until_counting()
        # Otherwise the last open or close would not mark the end of a reload.
        assert self.stamps.opens + self.stamps.closes == changes, "the probe reopened events"
        return Trial((end - start) / 1e6, (self.stamps.last_start - end) / 1e6)

    def reload_trial(self, probe: Probe, delay_ms: float, quiet_ms: float) -> Trial | None:
        """None if the reload ended too soon."""
        with self.reload():
            time.sleep(delay_ms / 1e3)
            start, end = probe()
        if self.stamps.last_change < start + quiet_ms * 1e6:
            return None
        resume_ms = (self.stamps.last_start - end) / 1e6
        return Trial((end - start) / 1e6, resume_ms, self.stamps.first_change <= start)


@contextmanager
def fetcher(pmcd: Pmcd, metrics: list[str]) -> Iterator[Probe]:
    command, pipe = client_command("each", pmcd, 0, metrics), subprocess.PIPE
    with subprocess.Popen(command, env=pmcd.env, stdin=pipe, stdout=pipe, bufsize=0) as client:
        assert client.stdin and client.stdout
        ask, answer = client.stdin.write, client.stdout.readline
        assert int(answer()) == len(metrics) * CPUS, "values are missing"

        def probe() -> tuple[int, int]:
            ask(b"\n")
            start, end, values = map(int, answer().split())
            assert values >= UNCHANGED * CPUS, "an unchanged event has no value"
            return start, end

        yield probe


def trials(agent: ReloadingAgent, probe: Probe, reload_ms: float) -> tuple[list[Trial], ...]:
    """Quiet trials and trials inside a reload, alternately."""
    chance = random.Random(417)
    quiet: list[Trial] = []
    inside: list[Trial] = []
    while len(inside) < TRIALS:
        assert len(quiet) < 4 * TRIALS, "too few trials fell inside a reload"
        quiet.append(agent.quiet_trial(probe))
        quiet_ms = median(trial.ms for trial in quiet)
        if trial := agent.reload_trial(probe, chance.uniform(0, reload_ms), quiet_ms):
            inside.append(trial)
    return quiet, inside


def spread(samples: list[float]) -> list[float]:
    return [median(samples), quantiles(samples, n=10, method="inclusive")[8], max(samples)]


def show(figures: list[float]) -> str:
    return " / ".join(f"{figure:.2f}" for figure in figures)


def report(title: str, build: Path) -> None:
    afterwards: list[list[object]] = []

    def rows(probes: dict[str, Probe]) -> Iterator[list[object]]:
        for name, probe in probes.items():
            quiet, inside = both = trials(agent, probe, reload_ms)
            before, during = (spread([trial.ms for trial in some]) for some in both)
            ratios = [slow / fast for slow, fast in zip(during, before, strict=True)]
            changing = sum(trial.while_changing for trial in inside)
            counts = f"{len(inside)} of {len(quiet)}", changing
            yield [name, show(before), show(during), show(ratios), *counts]
            if name == LOCK:
                for when, some in ("a quiet lock", quiet), ("a lock in a reload", inside):
                    resume = show(spread([trial.resume_ms for trial in some]))
                    afterwards.append([f"From the end of {when} until every event counts", resume])

    with Pmcd(build) as pmcd:
        agent = ReloadingAgent(pmcd)
        reload_ms = median(agent.reload_ms() for _ in range(6))
        with (
            fetcher(pmcd, UNCHANGED_METRICS) as fetch_unchanged,
            fetcher(pmcd, UNCHANGED_METRICS + CHANGED_METRICS) as fetch_all,
        ):
            probes: dict[str, Probe] = {
                LOCK: lambda: time_lock_command(pmcd),
                f"A fetch of {UNCHANGED} unchanged events": fetch_unchanged,
                "A fetch of every event": fetch_all,
            }
            print_table(
                f"{title}: a reload changes {CHANGED:,} events on {CPUS} CPUs in {reload_ms:.0f} ms"
                " (median / 90th percentile / maximum)",
                [
                    "",
                    "Quiet, ms",
                    "During a reload, ms",
                    "Ratio",
                    "Trials inside a reload",
                    "Begun after its first open or close",
                ],
                rows(probes),
            )
            first = [agent.first_after_reload_ms(fetch_unchanged) for _ in range(TRIALS)]
        assert pmcd.agent_pid() == agent.pid, "pmcd restarted the agent"
    afterwards.append(
        ["The first fetch of the unchanged events after a reload", show(spread(first))]
    )
    print_table(f"{title}: afterwards", ["", "ms"], afterwards)


def main() -> None:
    # kernel.counting copies every descriptor of the agent's.
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    for title, build in builds().items():
        report(title, build)


if __name__ == "__main__":
    main()
