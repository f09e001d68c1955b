"""Runs rounds of overlapping faults, with a pause after each in which all must have recovered."""

import argparse
import json
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from random import Random

import faults.users  # noqa: F401 (it adds to FAULTS)
from faults.catalog import FAULTS
from faults.site import Site, site
from harness import kernel, run, wait_for

# A kill hides a leak, so the agent is left alive for the rest of the run.
KILLING_SHARE = 0.4
GROWTH_LIMIT_MB = 1.0
# pmlogger exits if any agent dies between a fetch and the look-ups that follow it.
AGENT_DIED = (
    r"(pmGetInDom|pmLookupDesc|pmNameAll|add_metric).*: (No PMCD agent|IPC protocol|Broken pipe)"
)


def storm(node: Site, choose: Random, names: list[str], seen: Counter[str]) -> None:
    """Injects every fault once, in a random order and up to four at a time."""
    active: list[ExitStack] = []
    with ExitStack() as all_faults:
        for name in choose.sample(names, len(names)):
            active.append(all_faults.enter_context(ExitStack()))
            active[-1].enter_context(FAULTS[name](node, Random(choose.random())))
            seen[name] += 1
            time.sleep(choose.uniform(0, 0.8))
            while len(active) > choose.randint(0, 3):
                active.pop(choose.randrange(len(active))).close()


def recover(node: Site) -> tuple[float, int]:
    """Waits for the agent to recover on the first config, and gives its memory and descriptors."""
    pmcd = node.pmcd
    pmcd.reload(node.config())
    node.await_counting()
    pid = pmcd.agent_pid()

    def keeps_old_lockfile() -> bool:
        paths = kernel.descriptors(pid).values()
        return any("perflock" in path and path.endswith("(deleted)") for path in paths)

    # It must first count who has them open, which it may have had no descriptor for, and for which
    # the faults may have used up its share of the CPU.
    pmcd.tool("status")
    wait_for(lambda: not keeps_old_lockfile(), "replaced lockfiles to be closed", 180)
    counts = []
    for _ in range(10):
        counts.append(len(kernel.descriptors(pid)))
        time.sleep(0.1)
    return kernel.private_mb(pid), min(counts)


def check_flat(footprints: list[tuple[float, int]]) -> None:
    half = len(footprints) // 2
    for index, (what, slack) in enumerate(
        [("MB of heap and stacks", GROWTH_LIMIT_MB), ("descriptors", 0)]
    ):
        figures = [footprint[index] for footprint in footprints]
        early, late = max(figures[:half]), min(figures[-max(1, half // 2) :])
        print(
            f"{what}: at most {early:.1f} at first, {late:.1f} at the end, peak {max(figures):.1f}"
        )
        assert late <= early + slack, f"{what} grew: {figures}"


def check_archives(archives: list[Path]) -> None:
    merged = archives[0].with_name("merged")
    run("pmlogextract", *archives, merged, timeout=600)
    for archive in *archives, merged:
        done = run("pmlogcheck", "-w", archive, timeout=600)
        assert not done.stdout + done.stderr, f"pmlogcheck {archive}: {done.stdout}{done.stderr}"
    print(f"{len(archives)} archives pass pmlogcheck, and merge")


def soak(node: Site, seconds: float, choose: Random, fetch_limit: float) -> None:
    start, seen = time.monotonic(), Counter[str]()
    archives: list[Path] = []
    footprints: list[tuple[float, int]] = []
    node.await_counting()
    command = [sys.executable, "-m", "faults.observer", node.pmcd.host]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, env=node.pmcd.env, stdin=pipe, stdout=pipe) as observer:
        while observer.poll() is None:
            progress = (time.monotonic() - start) / seconds
            if progress >= 1 and len(footprints) >= 2:
                break
            is_killing = progress < KILLING_SHARE
            names = [name for name in FAULTS if is_killing or name != "killed_agent"]
            excuse = AGENT_DIED if is_killing else ""
            with node.pmcd.logger("hwperf", interval="500 msec", excuse=excuse) as archive:
                storm(node, choose, names, seen)
                footprint = recover(node)
            archives.append(archive)
            footprints += [] if is_killing else [footprint]
        report = json.loads(observer.communicate()[0])
    slowest = ", ".join(f"{seconds * 1e3:.1f}" for seconds in report["slowest"])
    print(
        f"{seen.total()} faults in {time.monotonic() - start:.0f} s: {dict(sorted(seen.items()))}"
    )
    print(
        f"{report['fetches']} fetches of {report['names']} metrics, {report['values']} counter "
        f"values; median {report['median'] * 1e3:.1f} ms, slowest {slowest} ms"
    )
    assert not report["violations"], report["violations"]
    assert "panicked" not in node.pmcd.log()
    check_flat(footprints)
    check_archives(archives)
    assert report["slowest"][0] <= fetch_limit, f"a fetch took over {fetch_limit} s"


def main() -> None:
    parser = argparse.ArgumentParser(prog="qa/soak")
    parser.add_argument("--short", action="store_true")
    parser.add_argument("--minutes", type=float)
    parser.add_argument("--seed", type=int, default=417)
    options = parser.parse_args()
    minutes = options.minutes or (1 if options.short else 30)
    # The short run is a test, on a debug build and any machine, so it only looks for a hang.
    fetch_limit = 2 if options.short else 0.1
    print(f"seed {options.seed}, {minutes:g} minutes", flush=True)
    with site() as node:
        try:
            soak(node, minutes * 60, Random(options.seed), fetch_limit)
        except BaseException:
            for name, lines in ("pmcd", 10), ("hwperf", 40):
                print(*node.pmcd.log(name).splitlines()[-lines:], sep="\n", file=sys.stderr)
            raise
    print("soak: 1 passed, 0 failed")


main()
